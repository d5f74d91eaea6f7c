"""Collecting with a learned policy, and training data that grows between rounds."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import cli, curves_of, weights_of
from toys import Line

import robowb
from robowb.methods.imitation import Imitation

OPTIONS = {"steps": 12, "batch_size": 16, "shards": 2, "device": "cpu", "threads": 1}
OPTIONS |= {"deterministic": True, "eval_every": 0, "save_every": 0, "ema": 0.5}


def room():
    return robowb.make_env("two_room", size=16, max_steps=6)


class Online(robowb.Method):
    round_steps: int = 4

    def train_data(self):
        return robowb.Windows(robowb.collect(room(), 3), normalize="standard", columns="goal")

    def build_model(self):
        return torch.nn.Linear(2, 2)

    def predict_actions(self, model, batch):
        return model(batch["state"]) + batch["images"]["pixels"].float().mean() / 255

    def loss(self, model, batch, step):
        if os.environ.get("ROBOWB_STOP") == str(step.number) and step.shard == 0:
            signal.raise_signal(signal.SIGTERM)
        error = (self.predict_actions(model, batch) - batch["action"]).square()
        return error.mean() + 0 * batch["columns"]["goal"].sum()

    def more_data(self, model, evaluation):
        print(evaluation.step, file=open(os.environ["ROBOWB_ASKED"], "a"), flush=True)  # noqa: SIM115
        policy = evaluation.policy()
        return robowb.collect(room(), 2, policy=policy, label=True, seed=evaluation.step)


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    monkeypatch.setenv("ROBOWB_ASKED", os.path.abspath("asked"))
    return lambda: list(map(int, Path("asked").read_text().split()))


def stopped_at(step, monkeypatch, **options):
    monkeypatch.setenv("ROBOWB_STOP", str(step - 1))
    with pytest.raises(robowb.Stopped, match=f"step {step} "):
        robowb.fit(Online(), out="broken", **OPTIONS | options)
    monkeypatch.delenv("ROBOWB_STOP")


def test_a_run_with_rounds_resumes_to_the_same_bits_and_gathers_nothing_twice(monkeypatch, asked):
    whole = robowb.fit(Online(), out="whole", **OPTIONS)
    for step in (4, 6, 9):
        stopped_at(step, monkeypatch)
    monkeypatch.setenv("ROBOWB_CACHE_DIR", os.path.abspath("another cache"))
    broken = robowb.fit(Online(), out="broken", **OPTIONS | {"workers": 1})
    assert weights_of(broken) == weights_of(whole) and curves_of(broken) == curves_of(whole)
    assert asked() == [4, 8, 4, 8]

    branch = whole.resume(step=8, out="branch")
    assert weights_of(branch) == weights_of(whole) and asked()[4:] == [8]
    shutil.rmtree("branch/rounds/step_000000004")
    with pytest.raises(robowb.BadInput, match="missing or damaged"):
        branch.resume(steps=13)

    class Edited(Online):
        def predict_actions(self, model, batch):
            return super().predict_actions(model, batch)

    assert "predict_actions" in robowb.fit(Edited(), steps=1).manifest["contract"]["code.Edited"]


@pytest.mark.exhaustive
def test_rounds_are_the_same_on_two_ranks(asked):
    one, two = (robowb.fit(Online(), out=f"run{n}", nproc=n, **OPTIONS) for n in (1, 2))
    assert weights_of(one) == weights_of(two) and asked() == [4, 8, 4, 8]


def test_added_samples_are_drawn_by_their_share_from_their_round_on():
    class Marked(robowb.Method):
        round_steps: int = 10

        def train_data(self):
            return torch.zeros(10, 1), ["old"] * 10

        def more_data(self, model, evaluation):
            return (np.ones((30, 1), np.float32), ["new"] * 30) if evaluation.step == 10 else None

        def build_model(self):
            return torch.nn.Linear(1, 1)

        def loss(self, model, batch, step):
            assert [text == "new" for text in batch[1]] == batch[0].ravel().bool().tolist()
            return {"loss": model(batch[0]).square().mean(), "new": batch[0].mean()}

    run = robowb.fit(Marked(), steps=30, batch_size=8, log_every=10, device="cpu")
    assert [row["new"] for row in run.rows("train")] == [0, 0.75, 0.75]


def test_added_episodes_keep_the_first_scales_and_the_experts_labels():
    windows = robowb.Windows(robowb.collect(room(), 3), normalize="standard")
    added = robowb.collect(room(), 2, policy="random", label=True, seed=50)
    batch = windows.like(added).take(range(4))
    scales = windows.normalizers
    np.testing.assert_allclose(
        scales["state"].restore(batch["state"][:, 0]), added[0].state[:4], 1e-5
    )
    labels = scales["action"].restore(batch["action"][:, 0])
    np.testing.assert_allclose(labels, added[0]["expert_action"][:4], atol=1e-6)
    with pytest.raises(robowb.BadInput, match="differ from the training data in their cameras"):
        windows.like(robowb.collect(robowb.make_env("two_room", size=24), 1))


@pytest.mark.parametrize("hook", ["append", "replace"])
def test_data_that_grows_in_another_way_is_refused(hook):
    class Appending(Line):
        def prepare(self):
            self.rows = [(torch.ones(1), torch.ones(1))] * 5

        def train_data(self):
            return self.rows

        def after_step(self, model, step):
            if step.number == 3 and hook == "append":
                self.rows.append(self.rows[0])
            elif step.number == 3:
                self.rows = 2 * self.rows

    with pytest.raises(robowb.BadInput, match=r"self\.rows has changed its length.*more_data"):
        robowb.fit(Appending(), steps=9, device="cpu")


def test_a_shipped_method_gets_rounds_from_a_subclass_and_its_policy_is_collected():
    class Corrected(Imitation):
        round_steps: int = 5

        def more_data(self, model, evaluation):
            return robowb.collect(room(), 2, policy=evaluation.policy(1), label=True)

    options = {"env": "two_room", "env_options": {"size": 16, "max_steps": 6}, "size": 16}
    run = robowb.fit(Corrected(preset="smoke", **options), device="cpu", out="run")
    assert [row["samples"] for row in run.rows() if row.get("event") == "more_data"] == [14]

    words = ["data", "collect", "two_room", "--episodes", 3, "-p", "max_steps", 6, "--label"]
    cli(*words, "--policy", "run", "--out", "own", "--workers", 1)
    policy = robowb.load_policy("run")
    played = robowb.roll_out(room(), policy, seeds=range(3), controls=False, videos=0)
    env = room()
    for episode, actions in zip(robowb.open_dataset("own"), played.actions, strict=True):
        np.testing.assert_array_equal(episode.action[:-1], actions)
        for state, label in zip(episode["sim_state"], episode["expert_action"][:-1], strict=False):
            env.reset(options={"state": state})
            np.testing.assert_array_equal(label, env.expert_action())

    paths = [
        robowb.collect(room(), 1, policy=robowb.load_policy("run", n)).path for n in (0, 10, 0)
    ]
    assert paths[0] == paths[2] != paths[1]
    assert "Or name a run" in cli(*words, "--policy", "exprt", "--out", "no", code=2).stderr


def test_a_function_is_never_taken_for_another():
    def going(speed):
        return lambda batch: torch.full((len(batch["step"]), 2), speed)

    for speed in (0.25, 0.5):
        assert (robowb.collect(room(), 1, policy=going(speed))[0].action[0] == speed).all()
    robowb.collect(room(), 1, "kept", policy=going(0.25))
    with pytest.raises(robowb.BadInput, match="cannot tell whether this function made it"):
        robowb.collect(room(), 1, "kept", policy=going(0.5))
