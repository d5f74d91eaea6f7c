"""The policy's tables and mixtures on real recordings, which differ in every way."""

import numpy as np
import pytest
from recordings import real
from robots import fit, prepared
from scipy.spatial.transform import Rotation

import robowb
from robowb.methods.vla import VLA
from robowb.methods.vla.backbone import SMOLVLM
from robowb.methods.vla.sources import TABLES, Table, chunks_at, motions_of

NAMES = ("gr1_pick_place_v20", "franka_sim_v21", "bridge_widowx_v30", "so101_v30")


def motions(name, table):
    return motions_of(robowb.open_dataset(real(name))[:1], table, lambda joints: None)


def test_frankas_targets_give_the_motions_that_it_records_and_its_gripper_starts_open():
    ours = motions(NAMES[1], TABLES["franka_robotiq"])
    recorded = Table(
        "motion", "action.delta_eef_position", 1, "action.delta_eef_quaternion", "quat_wxyz"
    )
    theirs = motions(NAMES[1], recorded)[1:]
    np.testing.assert_allclose(ours[1:, 3:6], theirs[:, 3:6], atol=1e-9)
    # It records the transform from one pose to the next, whose rotation is about the base.
    before = robowb.open_dataset(real(NAMES[1]))[0]["action.eef_position"][:-1]
    after = Rotation.from_rotvec(theirs[:, 3:6]).apply(before.copy()) + theirs[:, :3]
    np.testing.assert_allclose(ours[1:, :3], after - before, atol=1e-6)
    assert ours[0, 6] == 1 and set(ours[:, 6]) == {0, 1}


def test_bridges_motions_at_twice_its_rate_reach_its_last_pose():
    state = robowb.open_dataset(real(NAMES[2]))[0].state
    chunk = chunks_at(motions(NAMES[2], TABLES["bridge"]), 0.5, 2 * (len(state) - 1))[0]
    np.testing.assert_allclose(state[0, :3] + chunk[:, :3].sum(0), state[-1, :3], atol=1e-6)
    first, last = Rotation.from_euler("xyz", state[[0, -1], 3:6])
    for turn in chunk[:, 3:6]:
        first = Rotation.from_rotvec(turn) * first
    assert (first * last.inv()).magnitude() < 1e-6


class Sliding(VLA):
    def kinematics(self, robot, joints):
        poses = np.tile(np.eye(4), (len(joints), 1, 1))
        poses[:, :3, 3] = joints[:, :3]
        return poses


def test_tables_are_found_by_robot_and_joints_need_kinematics():
    entries = [{"root": real(name), "episodes": 1} for name in NAMES]
    for entry in (entries[0], entries[3]):
        with pytest.raises(robowb.BadInput, match="joint space and no pose column"):
            prepared(datasets=[entry], action_space="canonical")
    method = prepared(Sliding, datasets=entries[:3:2], action_space="canonical")
    assert [(row["action"], row["Hz"]) for row in method.sources()] == [("7 canonical", 10)] * 2


@pytest.mark.pretrained
def test_all_four_train_on_real_smolvlm_and_dinov2_cached_as_live(pretrained):
    config = {"datasets": [{"root": real(name), "episodes": 1} for name in NAMES]}
    config |= {"lm_model_name": pretrained(SMOLVLM), "image_size": 64, "spatial_weight": 0.1}
    config |= {"spatial_teacher": pretrained("facebook/dinov2-small"), "spatial_grid": 4}
    cached = fit({"out": "cached", "steps": 6}, **config)
    live = fit({"out": "live", "steps": 6}, **config, cache_features=False)
    assert [robot["action_width"] for robot in cached.manifest["facts"]["robots"]] == [44, 8, 7, 6]
    ours, theirs = ([row["loss"] for row in run.rows("train")] for run in (cached, live))
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert cached.rows("train")[-1]["spatial"] < cached.rows("train")[0]["spatial"]
