"""A success rate counts true flags among all episodes, and its interval needs different ones."""

import json
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import robowb
from robowb import BadInput, make_env, roll_out


class Toy(gymnasium.Env):
    """The start is one of `starts` values in [0, 1), and `info` judges it."""

    observation_space, action_space = Box(-9, 9, (1,), np.float64), Box(-1, 1, (1,))

    def __init__(self, info=lambda x, action: {"success": True}, starts=1000, slip=0.0):
        self.info, self.starts, self.slip = info, starts, slip

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.integers(self.starts, size=1) / self.starts
        return self.x, {}

    def step(self, action):
        self.x = self.x + self.slip * self.np_random.normal()
        return self.x, 0.0, False, False, self.info(self.x[0], action[0])


def still(batch):
    return torch.zeros(len(batch["step"]), 1)


def played(policy=still, how=(), **options):
    how = {"workers": 0, "videos": 0, "controls": False} | (dict(how) or {"episodes": 20})
    return roll_out(make_env(Toy, max_steps=2, **options), policy, **how)


@pytest.mark.parametrize(
    ("flag", "rate"),
    [({"task": False, "grasp": True}, 0), ({"task": np.True_}, 1), (1.0, 1), (np.array([0]), 0)],
)
def test_a_flag_in_any_of_its_forms_counts(flag, rate):
    assert played(info=lambda *_: {"is_success": flag}).metrics["success"] == rate


@pytest.mark.parametrize("value", [math.nan, 0.3, 2, "False", None, {"grasp": True}, np.ones(2)])
def test_what_is_no_flag_is_refused(value):
    with pytest.raises(BadInput, match=r"info\['success'\] of Toy is .* no flag"):
        played(info=lambda *_: {"success": value})


def test_an_environment_that_reports_only_successes_does_not_score_all():
    rollouts = played(info=lambda x, _: {"success": True} if x < 0.5 else {})
    expected = played(info=lambda x, _: {"success": x < 0.5}).metrics
    assert rollouts.metrics == expected and 0 < expected["success"] < 1


def unstable(x, action):
    if action > 0.5 and x > 0.2:
        raise RuntimeError("the simulation is unstable")
    return {"success": x < 0.7}


class Pushing(robowb.Method):
    force: float = 0.0

    def train_data(self):
        return torch.ones(8, 1)

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, step):
        return model(batch).square().mean()

    def evaluate(self, model, evaluation):
        how = {"evaluation": evaluation, "seeds": [100 * evaluation.seed + n for n in range(30)]}
        return played(lambda batch: still(batch) + self.force, how, info=unstable).metrics


def test_a_policy_that_crashes_its_simulator_is_worse_and_every_table_says_why():
    runs = [
        robowb.fit(Pushing(force=force), steps=1, eval_every=0, seed=seed)
        for force in (0.0, 1.0)
        for seed in range(3)
    ]
    metrics = runs[3].result["metrics"]
    assert metrics["success_count"] + metrics["success_errors"] == metrics["success_episodes"] == 30
    assert metrics["success"] == metrics["success_count"] / 30
    assert f"{metrics['success_errors']} crashed or hung" in runs[3]._repr_html_()

    assert "The second crashed or hung in" in repr(runs[0].rollouts().compare(runs[3].rollouts()))

    study = robowb.compare(runs)
    assert study.improvement()["verdict"][0].startswith("worse; ")
    assert (study.paired()["episodes"] == 30).all() and (study.paired()["difference"] < 0).all()
    tables = [path for path in study.export("paper") if path.suffix in (".csv", ".md", ".tex")]
    assert len(tables) == 13 and all("crashed or hung" in path.read_text() for path in tables)
    assert "crashed or hung" in study.plot_summary().get_suptitle()

    # Release 0.1 stored the rate of the episodes that did not crash.
    for run in runs[3:]:
        result = json.loads((file := run.path / "result.json").read_text())
        del result["rules"]
        result["metrics"] |= {
            "success": 1.0,
            "success_episodes": result["metrics"]["success_count"],
        }
        file.write_text(json.dumps(result))
    assert robowb.compare(runs).summary()["mean"].tolist() == study.summary()["mean"].tolist()


@pytest.mark.parametrize("workers", [0, 1])
def test_one_episode_played_many_times_has_no_interval(workers, capsys):
    rollouts = played(how={"episodes": 20, "controls": True, "workers": workers}, starts=1)
    metrics = rollouts.metrics
    assert metrics["success"] == 1 and math.isnan(metrics["success_low"])
    assert math.isnan(metrics["nothing_success_p"])
    assert "policy, do nothing: the seed has no effect" in capsys.readouterr().err
    assert "(20/20), no interval" in repr(robowb.Rollouts.read(rollouts.save("rows")))
    # Random actions differ from episode to episode.
    assert metrics["random_success_low"] > 0.8


def test_starts_that_repeat_by_chance_random_dynamics_and_a_noisy_policy_still_count():
    alike = [seed for seed in range(20) if Toy(starts=2).reset(seed=seed)[0] == 0][:4]
    for rollouts in [
        played(how={"seeds": alike}, starts=2),
        played(starts=1, slip=0.1),
        played(lambda batch: batch.randn(1), starts=1),
    ]:
        assert 0 < rollouts.metrics["success_low"] < 1


def test_one_saved_state_for_every_episode_has_no_interval():
    (env := make_env("two_room")).reset(seed=0)
    starts = [{"state": env.save_state()}] * 3
    metrics = roll_out(
        env, lambda batch: still(batch).repeat(1, 2), starts=starts, videos=0
    ).metrics
    assert math.isnan(metrics["success_low"]) and metrics["random_success_low"] >= 0


class OnTensors(gymnasium.Env):
    observation_space = Dict(joints=Box(-9, 9, (1, 3)), rgb=Box(0, 255, (1, 8, 8, 3), np.uint8))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.joints = torch.tensor(self.np_random.random((1, 3)), dtype=torch.bfloat16)
        return self.seen(), {}

    def seen(self):
        return {"joints": self.joints, "rgb": torch.full((1, 8, 8, 3), 7, dtype=torch.uint8)}

    def step(self, action):
        done = action.clamp(0, 1) > 0.5
        return self.seen(), torch.ones(1), done, torch.tensor([False]), {"success": done}


def test_an_environment_may_answer_in_tensors():
    def policy(batch):
        assert batch["state"].shape[1:] == (1, 3) and batch["images"]["rgb"].shape[1:] == (
            1,
            3,
            8,
            8,
        )
        return still(batch) + 1

    metrics = roll_out(make_env(OnTensors, max_steps=3), policy, episodes=3, workers=0).metrics
    assert (metrics["success"], metrics["nothing_success"], metrics["nothing_mean_return"]) == (
        1,
        0,
        3,
    )
