"""The real LIBERO simulator. These tests need the `libero` extra and the assets of one kitchen."""

import importlib.util
import os
import sys

import numpy as np
import pytest
from commands import ROOT, call

import robowb
from robowb.base.seeds import CURVE_SEEDS, FINAL_SEEDS

ASSETS = os.environ.get("ROBOWB_LIBERO_ASSETS") or ROOT.parent / "shared/data/libero/assets"
STOVE = "libero/libero_90/20"
pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("libero"), reason="needs the libero extra"),
    pytest.mark.skipif(not os.path.isdir(ASSETS), reason="needs ROBOWB_LIBERO_ASSETS"),
    pytest.mark.draws,
    pytest.mark.xdist_group("libero"),
]


@pytest.fixture(autouse=True)
def assets(monkeypatch):
    monkeypatch.setenv("ROBOWB_LIBERO_ASSETS", str(ASSETS))


def test_an_episode_is_the_benchmarks_and_its_goal_is_reported():
    env = robowb.make_env(STOVE)
    mine, _ = env.reset(seed=FINAL_SEEDS[3])
    start, first = env.save_state(), mine
    assert (mine["task"], env.max_steps) == ("turn on the stove", 400)

    from libero.libero import benchmark
    from libero.libero.envs import OffScreenRenderEnv

    suite = benchmark.get_benchmark_dict()["libero_90"]()
    original = OffScreenRenderEnv(bddl_file_name=suite.get_task_bddl_file_path(20))
    original.seed(FINAL_SEEDS[3])
    original.reset()
    original.set_init_state(suite.get_task_init_states(20)[3])
    for _ in range(10):
        theirs, *_ = original.step([0, 0, 0, 0, 0, 0, -1])
    for action in np.float32([[0.5, 0.25, -0.5, 0, 0, 0.25, 1]] * 3):
        state = np.r_[theirs["robot0_gripper_qpos"], theirs["robot0_joint_pos"]]
        assert np.array_equal(mine["state"], state.astype(np.float32))
        assert np.array_equal(mine["images"]["agentview_rgb"], theirs["agentview_image"])
        assert np.array_equal(mine["images"]["eye_in_hand_rgb"], theirs["robot0_eye_in_hand_image"])
        original.sim._render_context_offscreen.gl_ctx.make_current()
        theirs, *_ = original.step(action)
        mine, _, terminated, _, info = env.step(action)
        assert not terminated and info == {"success": False}
    original.close()

    env.inner.sim.data.set_joint_qpos("flat_stove_1_button", 1)
    assert env.step(env.idle_action())[1:] == (1.0, True, False, {"success": True})

    again, _ = env.reset(options={"state": start})
    assert np.array_equal(again["images"]["agentview_rgb"], first["images"]["agentview_rgb"])

    # The curve does not use up the benchmark's initial states: its objects stand elsewhere.
    env.reset(seed=CURVE_SEEDS[3])
    objects = env.initial_states()[:, 10:12]
    assert np.abs(objects - start[12:14]).max(1).argmin() == 3
    assert np.abs(objects - env.save_state()[12:14]).max(1).min() > 1e-4
    env.close()


def test_a_policy_plays_in_workers_in_lerobots_convention():
    seen = []

    def policy(batch):
        seen.append(batch)
        return np.zeros((len(batch["task"]), 2, 7))

    env = robowb.make_env(STOVE, convention="lerobot", size=64, max_steps=4)
    played = robowb.roll_out(env, policy, episodes=2, workers=1)
    assert played.rows["outcome"].tolist() == ["failure"] * 6 and "no expert" in repr(played)
    assert played._repr_html_().count("<video") == 1 and seen[-1]["state"].shape == (2, 1, 8)
    # Two environments in one process both draw, with the bright table below the dark wall.
    for picture in seen[-1]["images"]["agentview_rgb"][:, 0].float():
        assert picture[:, -16:].mean() > 150 > picture[:, :8].mean() > 20


def test_what_cannot_be_played_is_refused(monkeypatch, tmp_path):
    for name, advice in [("libero_100/0", "no suite"), ("libero_10/10", "numbers are 0 to 9")]:
        with pytest.raises(robowb.BadInput, match=advice):
            robowb.make_env(f"libero/{name}")
    with pytest.raises(robowb.BadInput, match="has 50 episodes"):
        robowb.roll_out(STOVE, episodes=51)
    monkeypatch.setenv("ROBOWB_LIBERO_ASSETS", str(tmp_path))
    with pytest.raises(robowb.BadInput, match="hf download"):
        robowb.roll_out(STOVE, episodes=1)


def test_it_starts_where_a_sweep_has_named_its_gpu_by_uuid(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aaaa,GPU-bbbb")
    call(sys.executable, "-c", f"import robowb; robowb.make_env({STOVE!r}).reset(seed=0)")
