"""Every simulator through the one interface, and the wrapped ones beside their originals."""

import sys

import gymnasium
import numpy as np
import pytest
from commands import call
from gymnasium.utils.env_checker import check_env, data_equivalence

import robowb
from robowb.envs.tabletop import BODIES, KINDS

SIMULATORS = [
    ("two_room", {}),
    ("tabletop", {}),
    ("tabletop", {"body": "arm3"}),
    ("beacon", {"body": "wiring7", "goals": 2}),
    ("pusht", {}),
    pytest.param(
        "metaworld/pick-place", {"cameras": "corner", "size": 32}, marks=pytest.mark.draws
    ),
]


@pytest.mark.parametrize(
    ("name", "options"), [*SIMULATORS, ("babyai/GoToObjS6", {}), ("MountainCar-v0", {})]
)
def test_gymnasiums_checker_passes(name, options):
    with pytest.warns(UserWarning) as warned:
        check_env(robowb.make_env(name, **options))
    # They are not in Gymnasium's registry, and PushT's actions are pixels.
    harmless = ["not having a spec", *["normalized space"] * (name == "pusht")]
    # The garbage collector may warn at any time of what an earlier test has left.
    said = [str(w.message) for w in warned if w.category is not ResourceWarning]
    assert not [text for text in said if not any(part in text for part in harmless)]


@pytest.mark.parametrize(("name", "options"), SIMULATORS)
def test_a_saved_state_goes_on_as_its_episode_did(name, options):
    env, other = robowb.make_env(name, **options), robowb.make_env(name, **options)
    env.reset(seed=3)
    other.reset(seed=4)
    for _ in range(2):
        before, *_ = env.step(env.expert_action())
    restored, _ = other.reset(options={"state": env.save_state()})
    assert data_equivalence(restored, before)
    for _ in range(8):
        action = env.expert_action()
        assert data_equivalence(env.step(action), other.step(action))


@pytest.mark.parametrize(("name", "options"), SIMULATORS[:3])
def test_a_world_is_the_same_to_the_bit_alone_and_in_a_batch(name, options):
    together = robowb.make_env(name, num_envs=19, **options)
    together.reset(seed=0)
    for _ in range(12):
        observations, *_ = together.step(together.expert_action())
    alone, compared = robowb.make_env(name, **options), 0
    for seed, batched in enumerate(together.envs):
        if batched.steps == 12:
            alone.reset(seed=seed)
            for _ in range(12):
                observation, *_ = alone.step(alone.expert_action())
            assert np.array_equal(alone.save_state(), batched.save_state())
            for camera, picture in observation["images"].items():
                assert np.array_equal(picture, observations["images"][camera][seed])
            compared += 1
    assert compared > 10


@pytest.mark.parametrize("body", BODIES)
def test_on_the_tabletop_the_expert_succeeds_and_luck_does_not(body):
    env = robowb.make_env("tabletop", body=body)
    rows = robowb.roll_out(env, seeds=range(160), videos=0, batch_size=160).rows
    rates = rows.groupby(["policy", rows["task"].str.split().str[0]])["success"].mean()
    assert len(rates["expert"]) == len(KINDS) and rates["expert"].min() >= 0.95
    assert rates["random"].max() < 0.1 and rates["nothing"].max() == 0


def test_a_state_of_another_body_or_task_is_refused():
    for source, target in [
        (robowb.make_env("tabletop", body="arm2"), "tabletop"),
        (robowb.make_env("metaworld/drawer-open"), "metaworld/drawer-close"),
    ]:
        source.reset(seed=0)
        with pytest.raises(robowb.BadInput, match="the task and body that the state came from"):
            robowb.make_env(target).reset(options={"state": source.save_state()})


def test_pictures_with_their_channels_first_are_pictures():
    picture = np.arange(3 * 8 * 10, dtype=np.uint8).reshape(3, 8, 10)
    space = gymnasium.spaces.Box(0, 255, picture.shape, np.uint8)
    cart = gymnasium.make("CartPole-v1")
    env = robowb.make_env(
        lambda: gymnasium.wrappers.TransformObservation(cart, lambda _: picture, space)
    )
    assert np.array_equal(env.reset(seed=0)[0]["images"]["pixels"], picture.transpose(1, 2, 0))


def test_pusht_is_gym_pushts_and_our_expert_solves_it():
    env = robowb.make_env("pusht")
    original = gymnasium.make("gym_pusht/PushT-v0", obs_type="pixels_agent_pos")
    successes = 0
    for seed in range(2, 7):
        (mine, _), (theirs, _) = env.reset(seed=seed), original.reset(seed=seed)
        ended = False
        while not ended:
            assert np.array_equal(mine["images"]["pixels"], theirs["pixels"])
            action = env.expert_action()
            mine, reward, terminated, truncated, _ = env.step(action)
            theirs, *outcome, info = original.step(action)
            assert outcome == [pytest.approx(reward, abs=1e-12), terminated, truncated]
            ended = terminated or truncated
        successes += info["is_success"]
    assert successes >= 4


@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_meta_worlds_tasks_are_its_own_also_when_two_share_a_model(every):
    from robowb.envs.metaworld import metaworld, task_names

    assert len(task_names()) == 50
    for task in task_names()[::every]:
        env, neighbour = (robowb.make_env(f"metaworld/{task}") for _ in range(2))
        classes = metaworld.env_dict.ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE
        original = classes[f"{task}-v3-goal-observable"](seed=0)
        original._freeze_rand_vec, original.seeded_rand_vec = False, True
        env.reset(seed=9)
        original.seed(1)
        (theirs, _), (mine, _) = original.reset(), env.reset(seed=1)
        neighbour.reset(seed=2)
        for _ in range(70):
            assert np.array_equal(mine["state"], theirs.astype(np.float32)), task
            neighbour.step(action := env.expert_action())
            theirs, reward, _, _, info = original.step(action)
            mine, *outcome, _, _ = env.step(action)
            assert outcome == [reward, info["success"]], task


@pytest.mark.draws
def test_meta_worlds_first_picture_is_that_of_its_state():
    env = robowb.make_env("metaworld/drawer-close", cameras="topview")
    first, _ = env.reset(seed=0)
    assert np.array_equal(env.inner.data.site("goal").xpos.astype(np.float32), first["state"][36:])
    assert data_equivalence(env.reset(options={"state": env.save_state()})[0], first, exact=True)


@pytest.mark.draws
def test_closing_one_meta_world_leaves_anothers_pictures():
    first, second = (robowb.make_env(f"metaworld/{t}", cameras="corner") for t in ("reach", "push"))
    before = first.reset(seed=0)[0]["images"]["corner"]
    second.reset(seed=0)
    second.close()
    del second
    assert np.array_equal(first.reset(seed=0)[0]["images"]["corner"], before) and before.std() > 10


@pytest.mark.draws
def test_training_can_begin_after_drawing():
    code = "import robowb; robowb.make_env('metaworld/reach', cameras='corner').reset(seed=0); "
    code += "import torch; torch.optim.AdamW([torch.zeros(1)]); print('alive')"
    assert call(sys.executable, "-c", code).stdout == "alive\n"


def test_pushts_rewards_repeat_to_the_bit():
    def rewards(env):
        env.reset(seed=2)
        return tuple(env.step(env.expert_action())[1] for _ in range(30))

    envs = [robowb.make_env("pusht", cameras=[]) for _ in range(12)]
    assert len(set(map(rewards, envs))) == 1


def test_mujocos_silent_restart_is_an_error():
    env = robowb.make_env("metaworld/reach")
    env.reset(seed=0)
    env.inner.data.qvel[0] = np.inf
    with pytest.raises(FloatingPointError, match="unstable"):
        env.step(env.idle_action())


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        ("metaworld/drawer-clos", {}, "Did you mean 'drawer-close'"),
        ("metaworld/reach", {"max_steps": 501}, "allows 500"),
        ("pusht", {"cameras": "top"}, "Choose from: pixels"),
    ],
)
def test_a_slip_is_refused_before_anything_is_built(name, options, advice):
    with pytest.raises(robowb.BadInput, match=advice):
        robowb.make_env(name, **options)
