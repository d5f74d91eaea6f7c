"""Sharded runs on real ranks, each beside the same run in one process."""

import os
import signal
import sys

import pytest
import torch
from commands import curves_of
from demonstrations import TINY, saved_bert, three_tasks
from large import Large
from robots import saved_vlm, two_robots
from safetensors.torch import load_file

import robowb
from robowb.engine.fsdp import OLDEST_TORCH
from robowb.methods.babyai import BabyAI
from robowb.methods.cte import CTE
from robowb.methods.imitation import Imitation
from robowb.methods.prise import Pretrain
from robowb.methods.vla import VLA
from robowb.methods.world_model import WorldModel
from robowb.runs.checkpoints import fragments

pytestmark = pytest.mark.skipif(torch.__version__ < OLDEST_TORCH, reason="torch is too old")
slow = pytest.mark.exhaustive
OPTIONS = {"batch_size": 16, "shards": 4, "clip": 0.5, "ema": 0.9, "log_every": 1, "device": "cpu"}


def assert_same_curves(sharded, alone, rel=1e-4):
    for ours, theirs in zip(curves_of(sharded), curves_of(alone), strict=True):
        assert ours.pop("kind") == theirs.pop("kind")
        assert ours == pytest.approx(theirs, rel=rel, abs=1e-6)


class Killed(Large):
    """Rank 0 is killed in a save, between the weights and the optimiser's state."""

    def loss(self, model, x, step):
        if step.training and os.environ.get("ROBOWB_MISHAP") == f"killed saving {step.number + 1}":
            sys.addaudithook(self.kill)
        return super().loss(model, x, step)

    @staticmethod
    def kill(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".partial/optimizer.safetensors"):
            signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize(
    "size", [{}, pytest.param({"width": 1447, "depth": 24}, marks=slow)], ids=["small", "200M"]
)
def test_four_ranks_are_killed_in_a_save_and_two_go_on_as_one_process_does(size, monkeypatch):
    options = OPTIONS | {"steps": 6, "lr": 1e-5 if size else 1e-3, "eval_every": 3}
    # Through 24 layers, BatchNorm over few samples would amplify the rounding.
    options |= {"save_every": 2, "keep_last": 1, "batch_size": 128 if size else 16}
    alone = robowb.fit(Killed(**size), out="alone", **options)
    assert alone.manifest["model"]["trained_parameters"] > 2e8 * bool(size)
    assert all(row["grad_norm"] > options["clip"] for row in alone.rows("train"))

    monkeypatch.setenv("ROBOWB_MISHAP", "killed saving 4")
    with pytest.raises(robowb.RunFailed, match=r"Rank 0 died.*checkpoint at step 3 is kept"):
        robowb.fit(Killed(**size), out="run", nproc=4, fsdp=True, **options)
    (half,) = fragments((run := robowb.Run("run")).path)
    assert [file.name for file in half.iterdir()] == ["model.safetensors"]
    monkeypatch.delenv("ROBOWB_MISHAP")
    run = run.resume(nproc=2, activation_checkpointing=True)

    # Sums over millions of numbers round more.
    assert_same_curves(run, alone, rel := 1e-3 if size else 1e-4)
    assert run.result["head"] == pytest.approx(alone.result["head"], rel=rel)
    assert run.checkpoints == alone.checkpoints
    torch.testing.assert_close(
        run.load().state_dict(), alone.load().state_dict(), atol=rel / 10, rtol=rel
    )
    ours, theirs = (
        load_file(own.path / "checkpoints/step_000000006/optimizer.safetensors")
        for own in (run, alone)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_a_run_takes_up_fsdp_is_stopped_in_an_evaluation_and_goes_on_without(monkeypatch):
    options = OPTIONS | {"eval_every": 2, "save_every": 0}
    alone = robowb.fit(Large(), out="alone", steps=6, **options)
    run = robowb.fit(Large(), out="run", steps=2, **options)
    monkeypatch.setenv("ROBOWB_MISHAP", "SIGTERM in evaluate 4")
    with pytest.raises(robowb.Stopped, match="saved at step 4 of 6"):
        run.resume(steps=6, nproc=2, fsdp=True)
    monkeypatch.delenv("ROBOWB_MISHAP")
    assert_same_curves(run.resume(nproc=1, fsdp=False), alone)


class Skipping(Large):
    def loss(self, model, x, step):
        return model.blocks[step.shard](model.stem(x)).sum()


class Reaching(Large):
    def loss(self, model, x, step):
        return (model.stem(x) @ model.blocks[0].narrow.weight).sum()


class Penalised(Large):
    def loss(self, model, x, step):
        squares = sum(weight.square().sum() for weight in model.parameters())
        return {"fit": robowb.Term(model.encode(x).mean()), "l2": robowb.Term(squares)}


class Factoring(Large):
    def build_optimizer(self, model, lr):
        return torch.optim.Adafactor(model.parameters(), lr)


class Keeping(Large):
    def build_model(self):
        model = super().build_model()
        model.decayed = [model.stem.weight]
        return model

    def loss(self, model, x, step):
        return model.stem(x).sum() + model.decayed[0].sum()

    def evaluate(self, model, evaluation):
        return {}


class Peeking(Large):
    def diagnostics(self, model, step):
        return {"seen": sum(p.grad is not None for p in model.parameters())}


class Diverging(Large):
    def train_data(self):
        return super().train_data().index_fill(0, torch.tensor(37), torch.nan)


@pytest.mark.parametrize(
    "cls, words",
    [
        (Skipping, r"Rank 0 came to the weights of blocks.0, and rank 1 to .* blocks.1.*layers_to"),
        pytest.param(Reaching, r"loss\(\) at line \d+ of test_fsdp.py uses a layer", marks=slow),
        pytest.param(Penalised, "The term 'l2' uses a layer's weights", marks=slow),
        pytest.param(Factoring, "Adafactor cannot update weights that fsdp", marks=slow),
        pytest.param(Keeping, "still uses an old one", marks=slow),
        pytest.param(Peeking, "cannot read .grad", marks=slow),
        pytest.param(Diverging, "because of sample 37 ", marks=slow),
    ],
)
def test_what_would_hang_or_give_wrong_numbers_is_named(cls, words):
    with pytest.raises((robowb.BadInput, robowb.RunFailed), match=words):
        robowb.fit(cls(), nproc=2, fsdp=True, steps=20, **OPTIONS | {"shards": 2})


def test_a_rule_in_place_of_autograd_is_refused_at_once():
    with pytest.raises(robowb.BadInput, match=r"BabyAI has its own gradients\(\)"):
        robowb.fit(BabyAI(preset="smoke"), fsdp=True)


def vla(folder, family="qwen3.5", **config):
    files = {"datasets": two_robots(folder), "lm_model_name": saved_vlm(folder / "vlm", family)}
    if config.get("conditioning"):
        (folder / "words.yaml").write_text("arm: an arm\ncrane: a crane\n")
        files["robot_prompts"] = "words.yaml"
    return VLA(preset="smoke", image_size=16, **files, **config)


def prise(folder):
    fields = {"data": three_tasks("data"), "language": saved_bert("bert"), "pretrain_demos": 2}
    return Pretrain(**TINY, **fields, revive_every=2, revive_until=4)


METHODS = {
    "vla": lambda f: vla(f, architecture="tinyvla", backbone="whole", width=8, heads=2),
    "world_model": lambda _: WorldModel(preset="smoke", optimizer="muon"),
    "vla_described": lambda f: vla(f, "smolvlm", backbone="lora", conditioning="morph_text"),
    "vla_frozen": lambda f: vla(f, "smolvlm", backbone="frozen"),
    "cte": lambda _: CTE(preset="smoke"),
    "imitation": lambda _: Imitation(preset="smoke"),
    "prise": prise,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (n > 1)) for n, name in enumerate(METHODS)]
)
def test_a_shipped_method_trains_sharded_and_can_be_exported(name, tmp_path):
    method = METHODS[name](tmp_path)
    options = {"steps": 3, "batch_size": 8, "shards": 2, "log_every": 1, "eval_every": 0}
    options |= {"warmup": 0, "device": "cpu", "precision": "fp32"}
    alone = robowb.fit(method, out="alone", **options)
    run = robowb.fit(method, out="run", nproc=2, fsdp=True, **options)

    for key in ("loss", "grad_norm"):
        found, expected = ([row[key] for row in own.rows("train")] for own in (run, alone))
        assert found == pytest.approx(expected, rel=1e-3)
    assert run.result["metrics"].keys() == alone.result["metrics"].keys()
    assert run.load().state_dict().keys() == alone.load().state_dict().keys()
    if name == "vla":
        exported, whole = (
            load_file(
                own.load().save_pretrained(f"{own.path.name}_export", "arm") / "model.safetensors"
            )
            for own in (run, alone)
        )
        assert exported.keys() == whole.keys()
