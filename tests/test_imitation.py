"""The shipped baseline: its heads, inputs and encoders, from a dataset to a report."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROOT, cli
from reference_methods import resnet
from torch import nn

import robowb
from robowb.base.values import parse_yaml
from robowb.methods.imitation import Imitation

QUICK = {"device": "cpu", "eval_every": 0}
ROOM = {"env": "two_room", "env_options": {"size": 16, "max_steps": 60}, "size": 16}


def smoke(**fields):
    return Imitation(preset="smoke", **fields)


@pytest.mark.parametrize("head", ["flow", "diffusion", "l1", "mse"])
def test_each_head_learns_from_states_beside_its_controls(head):
    fields = {"inputs": "state", "episodes": 100, "eval_episodes": 40, "chunk": 4, "execute": 2}
    method = smoke(head=head, width=64, **ROOM | fields)
    run = robowb.fit(method, steps=500, batch_size=64, lr=5e-3, **QUICK)
    metrics = run.result["metrics"]
    assert metrics["success_low"] > max(0.4, metrics["random_success_high"])
    assert metrics["action_error"] < metrics["mean_action_error"]


@pytest.mark.parametrize(
    "inputs, uses", [("state", {"state"}), ("images", {"images"}), ("both", {"images", "state"})]
)
def test_the_policy_asks_for_its_inputs_and_loads_without_the_data(inputs, uses):
    robowb.collect(robowb.make_env("two_room", size=24, max_steps=9), 4, "data", keep="all")
    run = robowb.fit(smoke(data="data", inputs=inputs, jitter=0.2, execute=3), **QUICK)
    assert run.rollouts().rows["steps"].max() == 9
    assert run.evaluate()["metrics"] == run.result["metrics"]
    shutil.rmtree("data")
    policy = robowb.load_policy(run.path)
    assert (policy.uses, policy.execute) == (uses, 3)
    whole = {"images": {"pixels": np.zeros((50, 70, 3), np.uint8)}, "state": [1, 2]}
    assert policy.select_action({key: whole[key] for key in uses}).shape == (2,)


def test_a_resnet_keeps_its_pretrained_statistics_and_is_trained():
    Path("resnet").mkdir()
    run = robowb.fit(
        smoke(encoder="resnet", resnet=resnet(Path("resnet")), **ROOM), steps=2, **QUICK
    )
    before, after = (run.load(step).cameras[0].resnet.embedder.embedder for step in (0, 2))
    assert torch.equal(before.normalization.running_mean, after.normalization.running_mean)
    assert not torch.equal(before.convolution.weight, after.convolution.weight)


def test_each_instruction_has_its_own_embedding_and_a_new_one_is_refused():
    options = {"tasks": "reach", "cameras": "overhead", "size": 16}
    run = robowb.fit(smoke(env="tabletop", env_options=options, episodes=60), **QUICK)
    policy = robowb.load_policy(run)
    observation, _ = robowb.make_env("tabletop", **options).reset(seed=0)
    actions = []
    for colour in ("red", "blue"):
        policy.reset(seed=0)
        actions.append(policy.select_action(observation | {"task": f"go to the {colour} block"}))
    assert (actions[0] != actions[1]).any()
    for task, advice in [("dance", "has no instruction"), ("", "several instructions")]:
        with pytest.raises(robowb.BadInput, match=advice):
            policy.select_action(observation | {"task": task})


class Flattened(Imitation):
    def build_encoder(self):
        return nn.Sequential(Scaled(), nn.Flatten(), nn.Linear(2 * 3 * 16 * 16, self.width))


class Decayed(Imitation):
    def loss(self, model, batch, step):
        size = model.head.embed.weight.square().sum()
        return super().loss(model, batch, step) | {"size": robowb.Term(size)}


def test_an_added_loss_term_is_minimised_in_a_run_shorter_than_the_usual_warm_up():
    fields = ROOM | {"inputs": "state", "episodes": 4, "eval_episodes": 0}
    usual, decayed = (
        robowb.fit(cls(**fields), steps=20, **QUICK).load().head.embed.weight.norm()
        for cls in (Imitation, Decayed)
    )
    assert decayed < 0.9 * usual


class Scaled(nn.Module):
    def forward(self, images):
        return images / 255


def test_a_changed_encoder_trains_plays_and_loads():
    run = robowb.fit(Flattened(preset="smoke", **ROOM), **QUICK)
    policy = robowb.load_policy(run.path)
    assert isinstance(policy.model.cameras[0][2], nn.Linear)
    assert run.result["metrics"]["success_episodes"] == 2


def test_the_benchmarks_file_runs_on_a_zarr_and_a_plain_gym_loop_gets_the_same_score():
    import gym_pusht  # noqa: F401
    import gymnasium
    import zarr

    collected = robowb.collect(robowb.make_env("pusht", cameras=[]), 4, workers=0)
    episodes = robowb.open_dataset(collected.path, state=["proprio", "block"])
    group = zarr.open_group("pusht.zarr", zarr_format=2)
    for name in ("state", "action"):
        group[f"data/{name}"] = episodes.values(name)
    group["meta/episode_ends"] = episodes.lengths.cumsum()

    file = ROOT / "papermill_runs/imitation_pusht.yaml"
    given = parse_yaml(file.read_text(), file) | {"preset": "smoke", "data": "pusht.zarr"}
    given |= {"episodes": 3, "steps": 100, "eval_episodes": 3}
    method, options = robowb.configure(Imitation, given | {"env_options": {"max_steps": 30}})
    run = robowb.fit(method, out="run", device="cpu", **options)
    played = run.rollouts().rows.query("policy == 'policy'")

    robowb.open_dataset("pusht.zarr").convert("copy", "hdf5")
    method.data = "copy"
    again = robowb.fit(method, out="again", device="cpu", **options)
    assert again.rollouts().rows["max_reward"].equals(run.rollouts().rows["max_reward"])

    policy = robowb.load_policy("run")
    env = gymnasium.make("gym_pusht/PushT-v0", obs_type="state")
    for seed, best, total in zip(
        *(played[c] for c in ("seed", "max_reward", "return")), strict=True
    ):
        state, _ = env.reset(seed=seed)
        policy.reset(seed=seed)
        rewards = []
        for _ in range(30):
            state, reward, *_ = env.step(policy.select_action({"state": state}).clip(0, 512))
            rewards.append(reward)
        assert (max(rewards), sum(rewards)) == pytest.approx((best, total), abs=0.01)
    assert played["return"].sum() > 0

    cli("report", "run", "--out", "report.html")
    page = Path("report.html").read_text()
    assert all(part in page for part in ("mean_max_reward", "do nothing", "<video", "action error"))


@pytest.mark.parametrize(
    "options, anchors", [({"max_steps": 400}, [0, 1]), ({"actions": "relative"}, None)]
)
def test_collected_pusht_has_relative_actions_unless_they_are_relative_already(options, anchors):
    method = smoke(env_options=options, episodes=2, state_noise=0)
    method.resolve({})
    assert method.train_data().policy_specs()[0].relative == anchors
