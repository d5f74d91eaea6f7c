"""The world model beside stable-worldmodel: its checkpoints, solvers and evaluation loop."""

import json
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from safetensors.torch import load_file

import robowb
from nbs.examples import scrambled
from robowb.engine.pretrained import as_imagenet
from robowb.methods.world_model import WorldModel, load_lewm

with warnings.catch_warnings(action="ignore"):
    import stable_worldmodel as swm
    from hydra.utils import instantiate
    from omegaconf import OmegaConf
    from stable_worldmodel.solver import CEMSolver, MPPISolver
    from stable_worldmodel.wm import utils

pytestmark = pytest.mark.xdist_group("world_model_checkpoints")

QUICK = {"device": "cpu", "eval_every": 0, "steps": 2}
MODULE = "stable_worldmodel.wm.lewm.module"
NORM = {"_target_": "torch.nn.BatchNorm1d", "_partial_": True}
MLP = {"_target_": f"{MODULE}.MLP", "input_dim": 12, "hidden_dim": 20, "norm_fn": NORM}
VIT = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
VIT |= {"intermediate_size": 48, "image_size": 32, "patch_size": 8}
THEIRS = {
    "_target_": "stable_worldmodel.wm.lewm.LeWM",
    "encoder": {"_target_": "transformers.ViTModel", "add_pooling_layer": False}
    | {"config": {"_target_": "transformers.ViTConfig", **VIT}},
    "predictor": {"_target_": f"{MODULE}.Predictor", "num_frames": 3, "depth": 2, "heads": 2}
    | {"input_dim": 12, "hidden_dim": 12, "mlp_dim": 16, "dim_head": 4, "dropout": 0.1},
    "action_encoder": {"_target_": f"{MODULE}.Embedder", "input_dim": 10, "emb_dim": 12},
    "projector": MLP,
    "pred_proj": MLP,
}


@pytest.fixture
def rooms():
    return robowb.collect(robowb.make_env("two_room", size=32), 30)


def written_by_them():
    torch.manual_seed(0)
    model = scrambled(instantiate(THEIRS)).eval()
    utils.save_pretrained(model, "theirs", OmegaConf.create(THEIRS), cache_dir=str(Path.cwd()))
    return model, Path("checkpoints/theirs")


def loaded_by_them(folder):
    return utils.load_pretrained(str(folder), cache_dir=str(Path.cwd())).eval()


def as_given(start, goal, candidates):
    pixels, goals = (as_imagenet(own)[None, None, None] for own in (start, goal))
    info = {"pixels": pixels, "goal": goals, "action": torch.zeros(1, 1, 1, 10)}
    return {key: own.expand(1, candidates, *own.shape[2:]) for key, own in info.items()}


@torch.no_grad()
def assert_alike(ours, theirs, rooms):
    frames = torch.from_numpy(rooms[0].frames(steps=[0, 9])).permute(0, 3, 1, 2)
    embeddings = theirs.encode({"pixels": as_imagenet(frames)[None]})["emb"][0]
    torch.testing.assert_close(ours.encode(frames), embeddings, rtol=0, atol=1e-5)
    plans = torch.randn(1, 7, 5, 10)
    costs = theirs.get_cost(as_given(*frames, 7), plans)
    assert costs.std() > 1e-3 * costs.mean()
    found = ours.cost(*ours.encode(frames)[:, None])(plans)
    torch.testing.assert_close(found, costs, rtol=1e-5, atol=0)


def test_their_checkpoint_gives_their_embeddings_and_costs_also_as_published(rooms):
    theirs, folder = written_by_them()
    assert_alike(load_lewm(folder, rooms), theirs, rooms)

    # transformers saves a model under the names of its version 4.
    theirs.encoder.save_pretrained("vit")
    old = {f"encoder.{name}": own for name, own in load_file("vit/model.safetensors").items()}
    assert "encoder.encoder.layer.1.attention.attention.query.weight" in old
    rest = {k: v for k, v in theirs.state_dict().items() if not k.startswith("encoder.")}
    torch.save(old | rest, folder / "weights.pt")
    named = {"_target_": "stable_pretraining.backbone.utils.vit_hf", "size": "tiny", **VIT}
    (folder / "config.json").write_text(json.dumps(THEIRS | {"encoder": named}))
    assert_alike(load_lewm(folder / "weights.pt", rooms.path), theirs, rooms)


def test_a_checkpoint_that_cannot_give_right_plans_is_refused(rooms):
    theirs, folder = written_by_them()
    with pytest.raises(robowb.BadInput, match="does not say how its actions were scaled"):
        load_lewm(folder)
    with pytest.raises(robowb.BadInput, match="blocks of 10 numbers, and 2 actions"):
        load_lewm(folder, rooms, frameskip=2)
    whole = theirs.state_dict()
    for saved, advice in [
        ({k: v for k, v in whole.items() if k != "encoder.layernorm.bias"}, "layernorm.bias"),
        (whole | {"encoder.pooler.dense.bias": torch.zeros(12)}, "pooler.dense.bias"),
        (whole | {"encoder.layernorm.bias": torch.zeros(3)}, "layernorm.bias"),
        (whole | {"projector.net.0.bias": torch.zeros(3)}, "projector.net.0.bias"),
        (theirs.projector, "could run code"),
    ]:
        torch.save(saved, folder / "weights.pt")
        with pytest.raises(robowb.BadInput, match=re.escape(advice)):
            load_lewm(folder, rooms)
    with pytest.raises(robowb.BadInput, match="is no checkpoint of stable-worldmodel"):
        load_lewm("checkpoints", rooms)


def untrained(rooms, cls=WorldModel, **config):
    method = cls(preset="smoke", data=str(rooms.path), **config)
    method.facts = method.prepare()
    return scrambled(method.build_model()).eval()


@pytest.mark.parametrize(
    "config", [{}, {"encoder": "keypoints"}, {"encoder": "vit", "patch": 8, "encoder_heads": 2}]
)
def test_ours_loads_in_stable_worldmodel_and_here(rooms, config):
    ours = untrained(rooms, **config)
    assert_alike(ours, loaded_by_them(folder := ours.save_pretrained("ours")), rooms)
    frames = rooms[0].frames(steps=[0, 9])
    brief = {"candidates": 8, "elites": 2, "iterations": 2}
    assert torch.equal(load_lewm(folder).plan(*frames, **brief), ours.plan(*frames, **brief))


def test_a_model_with_a_part_of_its_own_is_not_written(rooms):
    class Tanh(WorldModel):
        def build_encoder(self):
            return super().build_encoder().append(torch.nn.Tanh())

    with pytest.raises(robowb.BadInput, match="has one of its own"):
        untrained(rooms, Tanh).save_pretrained("ours")
    assert not Path("ours").exists()


def test_mppi_finds_their_plan(rooms):
    theirs, folder = written_by_them()
    ours = load_lewm(folder, rooms, solver="mppi", candidates=16, iterations=3, elites=4)
    frames = torch.from_numpy(rooms[0].frames(steps=[0, 9])).permute(0, 3, 1, 2)
    solver = MPPISolver(theirs, num_samples=16, n_steps=3, topk=4, seed=5)
    space = robowb.make_env("two_room", num_envs=1).action_space
    solver.configure(action_space=space, n_envs=1, config=swm.PlanConfig(5, 5, action_block=5))
    expected = solver.solve({k: v[:, 0] for k, v in as_given(*frames, 1).items()})["actions"]
    found = ours.normalize("action", ours.plan(*frames, noise=5))
    torch.testing.assert_close(found, expected.view(25, 2), rtol=0, atol=1e-3)


def test_gradient_descent_lowers_the_cost_and_leaves_the_model_alone(rooms):
    model = untrained(rooms)
    start, goal = model.encode(rooms[0].frames(steps=[0, 9]))

    def cost(iterations):
        plan = model.plan(start, goal, solver="gradient", candidates=1, iterations=iterations)
        return (model.predict(start, plan)[-1] - goal).square().sum()

    assert cost(30) < 0.9 * cost(1)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_run_starts_from_their_checkpoint_on_a_compressed_dataset(rooms):
    theirs, folder = written_by_them()
    with pyarrow.output_stream("rooms.h5.zst", compression="zstd") as stream:
        stream.write(next(rooms.path.glob("*.h5")).read_bytes())
    method = WorldModel(preset="smoke", pretrained=str(folder), data="rooms.h5.zst", videos=0)
    run = robowb.fit(method, **QUICK)
    assert run.result["metrics"]["recorded_success"] == 1

    class Seeded:
        seed, device = 0, "cpu"

    method.facts = method.prepare()
    control = method.untrained_model(Seeded)
    assert not control.predictor.blocks[0].modulation.weight.any()
    shutil.rmtree(folder)
    assert_alike(robowb.Run(run.path).load(step=0), theirs, rooms)


class Scaler:
    def __init__(self, folder):
        stored = json.loads((folder / "robowb.json").read_text())["action"]
        self.mean, self.std = np.array(stored["mean"]), np.array(stored["std"])

    def transform(self, actions):
        return (actions - self.mean) / self.std

    def inverse_transform(self, scores):
        return scores * self.std + self.mean


def solved_in_their_loop(model, name, episodes):
    folder = model.save_pretrained(name)
    solver = CEMSolver(loaded_by_them(folder), num_samples=100, n_steps=10, topk=10)
    pixels = dict.fromkeys(["pixels", "goal"], as_imagenet)
    plans = swm.PlanConfig(horizon=5, receding_horizon=5, action_block=5)
    world = swm.World("swm/TwoRoom-v1", num_envs=len(episodes), image_shape=(32, 32))
    world.set_policy(swm.policy.WorldModelPolicy(solver, plans, {"action": Scaler(folder)}, pixels))
    file = next(episodes.path.glob("*.h5"))
    return world.evaluate(
        dataset=swm.data.HDF5Dataset(path=file, keys_to_load=["pixels", "action", "proprio"]),
        episodes_idx=episodes.ids,
        start_steps=[0] * len(episodes),
        goal_offset=25,
        eval_budget=50,
        callables=[
            {"method": "_set_state", "args": {"state": {"value": "proprio"}}},
            {"method": "_set_goal_state", "args": {"goal_state": {"value": "goal_proprio"}}},
        ],
    )["success_rate"]


@pytest.mark.exhaustive
def test_ours_plans_in_their_evaluation_loop():
    method = WorldModel(pairs=2, videos=0)
    run = robowb.fit(method, device="cpu", eval_every=0)
    method.prepare()
    long = method.held_out.select([own.id for own in method.held_out if len(own) > 26][:20])
    trained, new = (
        solved_in_their_loop(run.load(step=step), f"at-{step}", long) for step in (1000, 0)
    )
    print(f"Solved: {trained}% when trained, {new}% untrained")
    assert trained >= 75 and trained >= new + 30
