"""A network gets the same tensors in training, in `roll_out` and in `select_action`."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import robowb
from nbs.examples import example
from robowb.policy.trained import TrainedPolicy

STEPS = 9
SEEN = ("images", "state", "columns", "observation_valid", "task", "step")


@functools.cache
def collected(size):
    env = robowb.make_env("two_room", size=size, max_steps=STEPS)
    return robowb.collect(env, 3, policy="explore", noise=0, workers=0)


def replaying(windows, execute, seen):
    """A policy that notes its inputs, and predicts the training chunk of its episode and step."""
    starts = windows.episodes.lengths.cumsum() - windows.episodes.lengths

    def predict(model, batch):
        rows = starts[batch["seed"].numpy()] + batch["step"].numpy()
        training = windows.take(rows)
        seen.append([{key: own[key] for key in SEEN if key in own} for own in (batch, training)])
        return training["action"]

    policy = TrainedPolicy(predict, nn.Identity(), *windows.policy_specs(), execute)
    seen.clear()
    return policy


def assert_same_bits(seen):
    for live, training in seen:
        assert live.pop("task") == training.pop("task")
        torch.testing.assert_close(live, training, rtol=0, atol=0)


@settings(max_examples=60, deadline=None)
@given(
    recorded=st.sampled_from([16, 30]),
    size=st.none() | st.tuples(st.integers(1, 40), st.integers(1, 40)),
    history=st.integers(1, 4),
    stride=st.integers(1, 3),
    normalize=st.sampled_from([None, "standard", "quantile"]),
    state=st.sampled_from([None, ["goal", "proprio"], ["proprio[1:]", "proprio[:1]"]]),
    columns=st.sampled_from([(), "goal[1:]"]),
    offset=st.integers(-2, 0),
    execute=st.integers(1, 3),
    relative=st.sampled_from([False, True, [None, 0]]),
)
def test_the_same_state_gives_the_same_tensors(recorded, state, offset, execute, **how):
    episodes = robowb.open_dataset(collected(recorded).path, state=state)
    windows = robowb.Windows(episodes, chunk=5, action_offset=offset, **how)
    policy = replaying(windows, execute, seen := [])

    # The recorded actions are executed, so that rounding cannot lead the simulator elsewhere.
    def checked(batch):
        planned = policy(batch)
        where = zip(batch["seed"].tolist(), batch["step"].tolist(), strict=True)
        wanted = np.nan_to_num([episodes[n].action[step:][:1] for n, step in where])
        assert planned[:, :1] == pytest.approx(wanted, abs=1e-4)
        return wanted

    env = robowb.make_env("two_room", size=recorded, max_steps=STEPS)
    robowb.roll_out(env, checked, seeds=[0, 1, 2], history=policy.history, controls=False, videos=0)
    for number in (0, 2):
        observation, _ = env.reset(seed=number)
        policy.reset(seed=number)
        for action in episodes[number].action[:-1]:
            assert policy.select_action(observation) == pytest.approx(action, abs=1e-4)
            observation = env.step(action)[0]
    assert len(seen) >= STEPS + 2
    assert_same_bits(seen)


@settings(max_examples=25, deadline=None)
@given(
    recorded=st.sampled_from([16, 30]),
    size=st.none() | st.integers(1, 40),
    history=st.integers(1, 4),
    stride=st.integers(1, 3),
    execute=st.integers(1, 5),
)
def test_roll_out_draws_at_the_datas_size_and_skips_no_needed_frame(recorded, execute, **how):
    windows = robowb.Windows(collected(recorded), chunk=5, **how)
    policy = replaying(windows, execute, seen := [])
    env = robowb.make_env("two_room", max_steps=STEPS)
    robowb.roll_out(env, policy, seeds=[0, 1, 2], controls=False, videos=0)
    assert len(seen) == -(-STEPS // execute)
    assert_same_bits(seen)


def test_a_lerobot_copy_names_the_camera_otherwise_and_gives_the_same_tensors():
    env = robowb.make_env("two_room", size=16, max_steps=STEPS)
    robowb.collect(env, 3, "data", policy="explore", noise=0, to="lerobot", workers=0)
    episodes = robowb.open_dataset("data")
    assert episodes.cameras == ["observation.images.pixels"]

    policy = replaying(robowb.Windows(episodes, history=2, chunk=2, size=8), 2, seen := [])
    robowb.roll_out(env, policy, seeds=[0, 1, 2], controls=False, videos=0)
    policy.reset(seed=1)
    policy.select_action(env.reset(seed=1)[0])
    assert len(seen) == 6
    assert_same_bits(seen)


def test_each_source_of_a_mixture_has_its_own_scales_order_and_padding():
    with example([6, 6], width=3) as wide, example([4, 9]) as narrow:
        both = [robowb.open_dataset(path, cameras=[]) for path in (wide, narrow)]
        how = {"chunk": 2, "normalize": "standard"}
        mixture = robowb.Mixture([robowb.Windows(own, **how) for own in both], pad=True)
        training = mixture.take([12 + 4 + 3])

        def predict(model, batch):
            seen.append(dict(batch))
            return training["action"].expand(len(batch["step"]), -1, -1)

        seen = []
        policy = TrainedPolicy(predict, nn.Identity(), mixture.policy_specs()[1])
        assert policy.select_action({"state": [1, 3]}) == pytest.approx([103, 0.3], abs=1e-4)
    for key in ("state", "source", "state_dims", "action_dims"):
        assert torch.equal(seen[-1][key], training[key])
