"""`robowb data collect`: what it stores, and that it can be stopped anywhere."""

import json
import signal
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from commands import ROBOWB, children_left, cli, ends, files_of, started, wait_until
from simulated import Walk

import robowb


def assert_replays(env, episodes):
    """The stored actions lead from the stored start through all that is stored."""
    for episode in episodes:
        observation, _ = env.reset(options={"state": episode["sim_state"][0]})
        frames = {camera: episode.frames(camera) for camera in env.cameras}
        assert observation["task"] == episode.task
        for step, action in enumerate(episode.action):
            assert np.array_equal(env.save_state(), episode["sim_state"][step])
            assert np.array_equal(observation["state"], episode.state[step])
            assert all(np.array_equal(observation["images"][c], frames[c][step]) for c in frames)
            if np.isfinite(action).all():
                observation, _, terminated, truncated, _ = env.step(action)
                assert terminated == episode["success"][step]
        assert terminated or truncated


@pytest.mark.parametrize("name", ["two_room", "pusht", "tabletop", "metaworld/drawer-close"])
def test_a_collection_passes_its_check_and_replays(name):
    told = json.loads(
        cli("data", "collect", name, "--episodes", 3, "--out", "set", "--json").stdout
    )
    episodes = robowb.open_dataset("set")
    assert told["episodes"] == len(episodes) == 3 and episodes.check().ok
    assert [path.name for path in Path().iterdir()] == ["set"]
    assert_replays(robowb.make_env(name), episodes)


@pytest.mark.xdist_group("lerobot")
def test_lerobot_opens_a_collection_which_replays():
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    env = robowb.make_env("tabletop", body="arm3", size=32)
    episodes = robowb.collect(env, 2, "set", to="lerobot", noise=0.2)
    assert episodes.format == "lerobot-v3.0" and episodes.check().ok
    assert_replays(env, episodes)
    assert robowb.collect(env, 2, "set", to="lerobot", noise=0.2).path == episodes.path

    theirs, last = LeRobotDataset("local/set", root="set"), episodes[1]
    assert theirs.fps == 20 and theirs[len(theirs) - 1]["task"] == last.task
    assert theirs[len(theirs) - 1]["action"].tolist() == last.action[-1].tolist()


def test_noise_keeps_the_experts_own_action_and_the_published_layout():
    env = robowb.make_env("tabletop", size=16)
    episode = robowb.collect(env, 1, "noisy.h5", noise=0.3, seed=7)[0]
    for state, clean in zip(episode["sim_state"][:-1], episode["clean_action"], strict=False):
        env.reset(options={"state": state})
        assert np.array_equal(env.expert_action(), clean)
    assert 0.1 < np.nanstd(episode.action - episode["clean_action"]) < 0.4
    with h5py.File("noisy.h5") as file:
        assert np.array_equal(file["pixels"], episode.frames("overhead")) and file["seed"][0] == 7
        assert np.isnan(file["action"][-1]).all() and file["ep_len"][0] == len(episode)


def contents(path):
    with h5py.File(Path(path, "data.h5")) as file:
        return {key: values[()].tobytes() for key, values in file.items()} | dict(file.attrs)


def test_stopped_and_killed_it_continues_to_the_unbroken_dataset():
    # With so few steps many episodes fail, and later seeds must replace them.
    words = ["data", "collect", "pusht", "--episodes", 12, "-p", "size", 16, "-p", "max_steps", 70]
    work = Path(".broken.collecting")

    def pieces():
        return len(list(work.glob("*.h5")))

    for number, code in [(signal.SIGINT, 75), (signal.SIGKILL, -signal.SIGKILL)]:
        before = pieces()
        with started(ROBOWB, *words, "--out", "broken", "--workers", 2) as command:
            wait_until(lambda before=before: pieces() > before)
            command.send_signal(number)
            said = ends(command, code)
        assert not Path("broken").exists() and (code != 75 or "same command continues" in said)

    with pytest.raises(robowb.BadInput, match="unfinished collection"):
        robowb.open_dataset("broken")
    # The killed command's claim to the lock goes, and nothing else.
    kept = {path: content for path, content in files_of(work).items() if "@" not in path.name}
    refused = cli(*words, "--out", "broken", "--noise", 0.1, code=2).stderr
    assert "noise 0.0 and not 0.1" in refused and files_of(work) == kept
    assert "Continuing after" in cli(*words, "--out", "broken").stderr and not work.exists()

    env = robowb.make_env("pusht", size=16, max_steps=70)
    whole = robowb.collect(env, 12, "whole", workers=0)
    assert contents("broken") == contents("whole") and whole[-1]["seed"][0] > 11
    with pytest.raises(robowb.BadInput, match="finished collection with episodes 12 and not 13"):
        robowb.collect(env, 13, "whole")


def test_episodes_that_crash_are_named_and_replaced(capsys):
    mishaps = {1: "segfault", 2: "raise"}
    env = robowb.make_env(Walk, max_steps=12, mishaps=mishaps, expert=lambda _: [1.0])
    episodes = robowb.collect(env, 3, "set")
    assert [episode["seed"][0] for episode in episodes] == [0, 3, 4] and not children_left()
    assert "crashed or hung in 2 episodes" in capsys.readouterr().err


def test_another_environment_of_the_same_name_does_not_get_the_old_data():
    robowb.collect(lambda: gymnasium.make("CartPole-v1"), 1, "set", workers=0)
    with pytest.raises(robowb.BadInput, match="finished collection with spaces"):
        robowb.collect(lambda: gymnasium.make("Pendulum-v1"), 1, "set", workers=0)


def test_an_expert_that_never_succeeds_is_given_up():
    with pytest.raises(robowb.BadInput, match="keep='all'"):
        robowb.collect(robowb.make_env("tabletop", max_steps=2), 1000, "set", workers=0)
    assert not any(Path().iterdir())


def test_a_full_disk_keeps_what_was_collected(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(robowb.RunFailed, match="Free some space"):
        patch.setenv("ROBOWB_DISK_FLOOR_GB", "1e9")
        robowb.collect("two_room", 2, "set")
    assert (
        list(Path(".set.collecting").glob("*.h5"))
        and len(robowb.collect("two_room", 2, "set")) == 2
    )


def test_exploring_moves_pushts_block_and_an_id_needs_no_expert():
    env = robowb.make_env("pusht", cameras=[], max_steps=60)
    for episode in robowb.collect(env, 4, policy="explore", workers=0):
        assert np.ptp(episode["block"][:, :2], 0).max() > 20
    cart = robowb.collect("CartPole-v1", 2, "cart", workers=0)
    assert set(cart[0].action[:-1, 0]) <= {0, 1} and cart[0].state.shape[1] == 4


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["tabletop", "--body", "arm2"], "option is set with `-p body VALUE`"),
        (["tabletop", "-p", "noise", "1"], "Write --noise"),
        (["two_room", "--noise", "0,1"], "must be a finite number"),
    ],
)
def test_a_slip_is_one_message_and_leaves_nothing(words, advice):
    assert advice in cli("data", "collect", *words, "--episodes", 1, "--out", "set", code=2).stderr
    assert not any(Path().iterdir())


@pytest.mark.parametrize(("name", "options"), [("tabletop", {}), ("pusht", {"max_steps": 30})])
def test_a_replay_repeats_its_episode_and_with_noise_leaves_it(name, options):
    env = robowb.make_env(name, cameras=[], **options)
    recorded = robowb.collect(env, 2, noise=0.02, keep="all", workers=0)
    exact = robowb.collect(env, 3, replay=recorded.path, workers=0)
    for replay, number in zip(exact, [0, 1, 0], strict=True):
        np.testing.assert_array_equal(replay["sim_state"], recorded[number]["sim_state"])

    noisy = robowb.collect(env, 3, replay=recorded, noise=0.05, workers=0)
    first, _, again = (replay.state for replay in noisy)
    assert np.array_equal(first[0], again[0]) and not np.array_equal(first[1], again[1])
    assert len(noisy[0]) <= len(recorded[0])
    assert robowb.collect(env, 3, replay=recorded[1:], workers=0).path != exact.path


def test_absolute_pusht_actions_are_replayed_as_relative_ones():
    absolute, relative = (
        robowb.make_env("pusht", cameras=[], max_steps=6, actions=own)
        for own in ("absolute", "relative")
    )
    recorded = robowb.collect(absolute, 1, policy="explore", workers=0)
    replayed = robowb.collect(relative, 1, replay=recorded, workers=0)
    assert np.nanmax(abs(replayed[0].action)) <= 1
    np.testing.assert_allclose(replayed[0].state, recorded[0].state, atol=1e-2)
    with pytest.raises(robowb.BadInput, match="A state of two_room is 4"):
        robowb.collect("two_room", 1, replay=recorded)


@pytest.mark.parametrize(
    "name",
    ["two_room", "tabletop", "beacon", "pusht", "metaworld/drawer-close", "babyai/GoToLocal"],
)
def test_humanlike_demonstrations_take_longer_and_store_the_stage(name):
    env = robowb.make_env(name, **{} if name.startswith("babyai") else {"cameras": []})
    expert, people = (
        robowb.collect(env, 4, policy=policy, noise=0, keep="successes", workers=0)
        for policy in ("expert", "humanlike")
    )
    assert people.lengths.sum() > 1.15 * expert.lengths.sum() and people.check().ok
    for episode in people:
        stage = episode["stage"].ravel()
        assert episode["success"][-1] and 0 <= stage[0] < 0.95 < stage[-1] <= 1


def test_a_humanlike_episode_depends_on_its_seed_alone_and_can_be_labelled():
    env = robowb.make_env("tabletop", size=32, tasks=["sweep"])
    together = robowb.collect(env, 3, policy="humanlike", keep="all", label=True)
    alone = robowb.collect(env, 1, "set", policy="humanlike", keep="all", seed=2, to="lerobot")
    assert_replays(env, alone)
    for column in ("/action", "stage"):
        assert np.array_equal(together[2][column][:-1].ravel(), alone[0][column].ravel())

    episode = together[0]
    for state, label in zip(episode["sim_state"], episode["expert_action"][:-1], strict=False):
        env.reset(options={"state": state})
        assert np.array_equal(env.expert_action(), label)
