"""A subclass changes one part of a shipped method, and that part is used everywhere."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import robots
import torch
from commands import ROOT
from demonstrations import made_up, write_hdf5
from torch import nn

import robowb
from robowb.methods.babyai import BabyAI
from robowb.methods.cte import CTE
from robowb.methods.prise import Adapt, Pretrain, learn_vocabulary
from robowb.methods.vla import VLA
from robowb.methods.world_model import WorldModel

GRU_EXAMPLE, TERM_EXAMPLE = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/changing-methods.md").read_text(), re.S
)
QUICK = {"steps": 2, "eval_every": 0, "device": "cpu"}


def assert_plans_with_its_predictor(model):
    start, goal = torch.randn(2, 1, model.embedding_width)
    actions = torch.randn(5, 4 * model.frameskip, model.action_width)
    costs = model.cost(start, goal)(model.blocks(model.normalize("action", actions))[None])[0]
    expected = (model.predict(start[0], actions)[:, -1] - goal).square().sum(-1)
    torch.testing.assert_close(costs, expected)


def test_the_manuals_gru_trains_and_plans(capsys):
    Path("gru.py").write_text(GRU_EXAMPLE)
    run = runpy.run_path("gru.py", run_name="__main__")["run"]
    assert (
        run.result["metrics"]["success_episodes"] and "never calls" not in capsys.readouterr().err
    )
    assert "imported(" not in robowb.compare(run.path.parent).finding
    model = robowb.Run(run.path).load()
    assert not model.predictor.gru.weight_ih_l0.equal(run.load(0).predictor.gru.weight_ih_l0)
    assert_plans_with_its_predictor(model)


def test_the_manuals_loss_term_is_logged_and_minimised():
    imports = "import robowb\nfrom robowb.methods.world_model import WorldModel\n"
    Path("term.py").write_text(imports + TERM_EXAMPLE)
    method = runpy.run_path("term.py", run_name="__main__")["Sparse"](preset="smoke", sparsity=2)
    row = robowb.fit(method, **QUICK).rows("train")[0]
    usual = row["prediction"] + method.sigreg_weight * row["sigreg"]
    assert row["l1"] > 0 and row["loss"] == pytest.approx(usual + 2 * row["l1"])


@pytest.mark.parametrize("change", ["subclass", "hook", "layer"])
def test_the_planner_follows_any_change_of_the_usual_predictor(change):
    method = WorldModel(preset="smoke")
    method.facts = {"widths": {"action": 2}}
    predictor = (model := method.build_model().eval()).predictor

    class Residual(type(predictor)):
        def forward(self, embeddings, blocks):
            return embeddings + super().forward(embeddings, blocks)

    if change == "subclass":
        predictor.__class__ = Residual
    elif change == "hook":
        predictor.norm.register_forward_hook(lambda _, given, output: 2 * output)
    else:
        predictor.head[2] = nn.SiLU()
    assert_plans_with_its_predictor(model)


class Pooling(CTE):
    def build_stem(self, channels, width):
        return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, width))


def test_the_transition_encoder_streams_through_a_changed_stem():
    method = Pooling(preset="smoke", width=16, code_width=8, layers=1, size=16)
    model, rng = robowb.fit(method, **QUICK).load(), np.random.default_rng(0)
    assert isinstance(model.network.target, nn.Sequential)
    frames = rng.integers(0, 256, (5, 16, 16, 3), np.uint8)
    actions, stream = rng.normal(size=(5, len(model.controls.center))), model.stream()
    *_, last = map(stream.step, frames, [None, *actions[:4]])
    whole = model.encode(frames, actions)
    torch.testing.assert_close(last.phase[0], whole.phase[1], atol=1e-5, rtol=0)


class Centred(nn.Module):
    def __init__(self, design):
        super().__init__()
        self.chunk = nn.Parameter(torch.zeros(design.chunk_size, design.max_action_dim))

    def forward(self, context, dims, noise=None):
        return self.chunk.expand(len(context), -1, -1)

    def error(self, context, action, dims, steps):
        return (self(context, dims) - action).abs().mean((1, 2))


class Blind(VLA):
    def build_head(self, design):
        return Centred(design)


def test_the_vla_acts_with_a_changed_head_and_is_not_exported_without_it(tmp_path):
    model = robots.fit(cls=Blind, datasets=robots.two_robots(tmp_path)).load()
    first, second = (model.actor("arm").select_action(robots.observation(n)) for n in (0, 1))
    assert np.array_equal(first, second) and model.head.chunk.any()
    with pytest.raises(robowb.BadInput, match="parts of your own"):
        model.save_pretrained("exported", "arm")


class Squashing(Pretrain):
    def build_observer(self, design, shapes):
        observer = super().build_observer(design, shapes)
        observer.state.append(nn.Tanh())
        return observer


def test_prises_later_stages_keep_a_changed_observer():
    write_hdf5("data", "HALL_SCENE1_open_the_door", [made_up(n, 9) for n in range(3)])
    first = robowb.fit(Squashing(preset="smoke", data="data", cameras=[]), **QUICK)
    learn_vocabulary(first, clips=0)
    third = robowb.fit(Adapt(preset="smoke", pretrained=first, eval_episodes=0), **QUICK)
    model = robowb.Run(third.path).load()
    for observer in (model.skills.observer, model.head(arm="bc").observer):
        assert isinstance(observer.state[-1], nn.Tanh)


class Deaf(BabyAI):
    def learning_signal(self, model, layer, teaching, activity):
        return 0 * teaching


def test_babyai_learns_from_a_changed_signal():
    run = robowb.fit(Deaf(preset="smoke", episodes=8, eval_episodes=2, width=4), **QUICK)
    before, after = run.load(0).b, run.load().b
    assert before[0].equal(after[0]) and not before[-1].equal(after[-1])
