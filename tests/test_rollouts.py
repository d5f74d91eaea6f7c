"""The harness with real worker processes, and with simulators that raise, die and hang."""

import os
import signal
import sys
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
import torch
from commands import children_left, started, wait_until
from simulated import Walk, forwards

import robowb


def walk(max_steps=12, **options):
    return robowb.make_env(Walk, max_steps=max_steps, **options)


def test_batches_and_workers_change_neither_the_episodes_nor_their_noise():
    def noisy(batch):
        for memory in batch["memory"]:
            memory["calls"] = memory.get("calls", 0) + 1
        assert [2 * (memory["calls"] - 1) for memory in batch["memory"]] == batch["step"].tolist()
        return 2 + batch.randn(2, 1)

    def rows(**options):
        return robowb.roll_out(walk(), noisy, episodes=11, **options).rows

    first = rows(workers=0)
    assert first.query("policy == 'policy'")["steps"].nunique() > 2
    for options in [
        {"workers": 0, "batch_size": 1},
        {"workers": 3},
        {"workers": 2, "batch_size": 4},
    ]:
        assert rows(**options).equals(first)
    assert not children_left()


def test_the_policy_is_asked_once_for_all_episodes_that_go_on():
    sizes = []

    def policy(batch):
        sizes.append(len(batch["task"]))
        return forwards(batch)

    steps = robowb.roll_out(walk(), policy, episodes=9, controls=False, workers=0).rows["steps"]
    assert sizes == [(steps > step).sum() for step in range(steps.max())]


def test_success_on_the_last_step_counts():
    def played(max_steps):
        env = walk(max_steps)
        return robowb.roll_out(env, forwards, episodes=1, controls=False, workers=0).rows.iloc[0]

    needed = int(played(12)["steps"])
    assert (played(needed)["outcome"], played(needed - 1)["outcome"]) == ("success", "failure")


def test_each_mishap_is_laid_to_its_episode_and_spares_the_others(capfd):
    mishaps = {1: "raise", 2: "segfault", 4: "hang", 5: "nan", 6: "reset"}
    options = {"seeds": range(9), "timeout": 1.5, "workers": 1, "videos": 0}
    played = robowb.roll_out(walk(mishaps=mishaps), forwards, **options)
    sound = robowb.roll_out(walk(), forwards, **options | {"workers": 0}).rows

    rows = played.rows
    broken = rows["seed"].isin(mishaps)
    columns = ["policy", "seed", "outcome", "steps", "return"]
    assert rows[~broken][columns].equals(sound[~broken][columns])
    for _, own in rows[broken].groupby("policy"):
        assert own["outcome"].tolist() == ["crashed", "crashed", "hung", "crashed", "crashed"]
        assert own["steps"].tolist() == [2, 2, 2, 3, 0]
        causes = ["solver gave up", "about to fall\nThe simulator's process was killed by SIGSEGV"]
        causes += ["did not answer for 1.5 s", "not finite", "no such layout"]
        assert all(cause in error for cause, error in zip(causes, own["error"], strict=True))
    assert not rows[broken]["success"].any()

    metrics = played.metrics
    assert [metrics[f"success{part}"] for part in ("", "_episodes", "_errors")] == [4 / 9, 9, 5]
    said = "policy: the simulator crashed or hung in 5 of 9 episodes"
    assert said in repr(played) and said in capfd.readouterr().err
    assert not children_left()


def test_an_episode_that_cannot_be_repeated_is_lost_with_its_worker():
    env = walk(mishaps={1: "segfault"}, unseeded=True)
    rows = robowb.roll_out(env, forwards, seeds=[0, 1], controls=False, workers=1).rows
    assert rows["outcome"].tolist() == ["crashed"] * 2 and "led elsewhere" in rows["error"][0]


def test_a_policys_own_fault_is_raised_and_ends_the_workers():
    with pytest.raises(KeyError, match="Did you mean 'state'"):
        robowb.roll_out(walk(), lambda batch: batch["stat"])
    assert not children_left()


def test_a_simulator_that_cannot_start_in_a_worker_fails_the_call():
    def dies_elsewhere(parent):
        return Walk() if os.getpid() == parent else os._exit(7)

    with pytest.raises(robowb.RunFailed, match=r"outside any episode(.|\n)*exited with code 7"):
        robowb.roll_out(robowb.make_env(dies_elsewhere, parent=os.getpid()), episodes=2)


def test_a_hung_worker_does_not_outlive_a_killed_parent():
    code = "import robowb, simulated; "
    code += "robowb.roll_out(robowb.make_env(simulated.Walk, mishaps={0: 'hang'}), seeds=[0])"
    with started(sys.executable, "-c", code) as command:
        wait_until(Path("hanging").exists)
        assert len(command.family()) == 2
        command.send_signal(signal.SIGKILL)


def test_an_id_that_was_registered_here_plays_in_workers():
    class Local(Walk):
        pass

    gymnasium.register("Local-v0", Local, max_episode_steps=12)
    assert robowb.roll_out("Local-v0", forwards, episodes=3).metrics["success"] == 1


def test_without_a_test_of_success_there_is_no_rate():
    played = robowb.roll_out(robowb.make_env("Pendulum-v1", max_steps=5), episodes=2, workers=0)
    assert set(played.rows["outcome"]) == {"unscored"} and "reports no success" in repr(played)
    assert played.metrics["random_mean_return"] < 0 and "random_success" not in played.metrics


def test_videos_show_the_episodes_that_they_name(tmp_path):
    def straight(batch):
        return torch.nn.functional.normalize(batch["goal"][:, -1] - batch["state"][:, -1])

    played = robowb.roll_out("two_room", straight, episodes=12, controls=False)
    played.save(tmp_path / "kept")
    for outcome in ("success", "failure"):
        row = played.rows.query("outcome == @outcome").iloc[0]
        with av.open(tmp_path / f"kept/rollouts.final.{outcome}-{row['episode']}.mp4") as video:
            frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode()]
        assert len(frames) == 1 + row["steps"] + 10
        red = frames[-1][..., 0] - frames[-1][..., 1]
        agent = np.unravel_index(red.argmax(), red.shape)[::-1]
        goal = robowb.make_env("two_room").reset(seed=int(row["seed"]))[0]["goal"]
        assert (np.linalg.norm(agent - goal) < 19) == (outcome == "success")


def test_starts_replace_the_seeds_layout_and_take_part_in_pairing():
    def played(*targets):
        starts = [{"state": np.array([50, 150, x, 150])} for x in targets]
        return robowb.roll_out("two_room", starts=starts, videos=0)

    assert played(60, 180).rows.query("policy == 'nothing'")["success"].tolist() == [True, False]
    with pytest.raises(robowb.BadInput, match="needs the same episodes"):
        played(60, 180).compare(played(60, 181))


def test_global_noise_is_pointed_out_and_the_users_generator_is_left_alone(capsys):
    before = torch.get_rng_state()
    robowb.roll_out(walk(), lambda batch: torch.rand(len(batch["task"]), 1), workers=0, episodes=2)
    assert capsys.readouterr().err.count("draws from a global generator") == 1
    assert torch.equal(torch.get_rng_state(), before)


def test_a_module_plays_in_eval_mode_and_gets_its_mode_back():
    class Net(torch.nn.BatchNorm1d):
        def forward(self, batch):
            return 1 + super().forward(batch["state"][:, -1])

    net = Net(1)
    assert robowb.roll_out(walk(), net, episodes=3, workers=0).metrics["success"] == 1
    assert net.training and net.running_mean == 0


def test_episodes_that_are_not_the_same_are_pointed_out(capsys):
    short, long = (robowb.roll_out(walk(n), forwards, episodes=2, workers=0) for n in (3, 12))
    assert long.compare(short).only_first == 2
    assert capsys.readouterr().err.startswith("Warning: the environments differ in max_steps,")
    robowb.roll_out(walk(unseeded=True), forwards, episodes=2, workers=0)
    assert "One seed gave different starts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        ({"reset": lambda self, **_: np.ones(2)}, r"returns \(observation, info\)"),
        ({"step": lambda self, _: (np.ones(1), 0, False, {})}, "terminated, truncated, info"),
        ({"reset": lambda self, **_: (np.ones(2), {})}, r"observation_space says \[1\]"),
    ],
)
def test_a_slip_in_an_environment_of_ones_own_is_named(slip, advice):
    with pytest.raises(robowb.BadInput, match=advice):
        robowb.roll_out(type("Mine", (Walk,), slip), forwards, episodes=1, workers=0)


def test_a_rollouts_batch_is_a_training_batch():
    env = robowb.make_env("tabletop", body="arm2", size=16)
    episodes = robowb.collect(env, 1)
    windows, actions, seen = robowb.Windows(episodes, history=3), episodes[0].action, []

    def repeat(batch):
        seen.append(batch)
        return actions[batch["step"].numpy()]

    rows = robowb.roll_out(env, repeat, seeds=[0], history=3, controls=False, videos=0).rows
    assert rows["outcome"].tolist() == ["success"] and len(seen) == len(actions) - 1
    for step, batch in enumerate(seen):
        trained = windows.take(np.array([step]))
        assert batch["task"] == trained["task"] and list(batch["images"]) == list(trained["images"])
        for key in ("state", "observation_valid", "step"):
            assert torch.equal(batch[key], trained[key])
        assert all(map(torch.equal, batch["images"].values(), trained["images"].values()))


@pytest.mark.gpu
def test_a_policy_on_the_gpu_gets_its_batch_and_the_same_noise_there():
    def policy(batch):
        devices.add((batch["images"]["pixels"].device.type, batch.randn(1).device.type))
        return (batch["goal"][:, -1] - batch["state"][:, -1]).sign() + batch.randn(2)

    devices = set()
    rows = [robowb.roll_out("two_room", policy, device=on).rows for on in ("cpu", "cuda")]
    assert rows[0].equals(rows[1]) and devices == {("cpu", "cpu"), ("cuda", "cuda")}
