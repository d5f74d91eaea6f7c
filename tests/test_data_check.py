"""`check` names what goes wrong while people record, and nothing that did not."""

import numpy as np
import pytest
from files import flat, wandering
from recordings import TOP, real, record, write_video

from robowb import open_arrays, open_dataset

ROWS, THIRD = 200, slice(80, 120)


def found_in(episodes):
    found = {}
    for finding in episodes.check().findings:
        found.setdefault(finding.kind, []).extend(finding.episodes)
    return found


def black(arrays):
    arrays["pixels"][90:100] //= 40


def frozen_camera(arrays):
    arrays["pixels"][95:120] = arrays["pixels"][95]


def frozen_actions(arrays):
    arrays["action"][THIRD] = arrays["action"][80]


def frozen_state(arrays):
    arrays["proprio"][THIRD] = 0


def glitch(arrays):
    arrays["action"][90] = 9999


def copied(arrays):
    arrays["action"][THIRD, :2] = arrays["proprio"][THIRD, 1:].astype(np.float32)


def degrees(arrays):
    arrays["action"][THIRD] *= 57.3


def metres(arrays):
    arrays["proprio"][: THIRD.start] *= 1000
    arrays["proprio"][THIRD.stop :] *= 1000


def twice(arrays):
    for values in arrays.values():
        values[160:] = values[THIRD]


def waiting(arrays):
    for values in arrays.values():
        values[80:105] = values[105]
    arrays["proprio"][80:105] += np.random.default_rng(0).normal(0, 1e-3, (25, 3))


@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (len, {}),
        (black, {"black camera": [2]}),
        (frozen_camera, {"frozen camera": [2]}),
        (frozen_actions, {"frozen actions": [2]}),
        (frozen_state, {"frozen state": [2]}),
        (glitch, {}),
        (copied, {"action copies state": [2]}),
        (degrees, {"other units": [2]}),
        (metres, {"other units": [2]}),
        (twice, {"duplicate episodes": [2, 4]}),
        (waiting, {"idle stretch": [2]}),
    ],
)
def test_each_fault_is_found_in_its_episode_and_nothing_else_is(plant, expected):
    arrays = {"proprio": wandering(ROWS, 3), "action": wandering(ROWS, 3, seed=1)}
    arrays["pixels"] = np.random.default_rng(0).integers(0, 256, (ROWS, 16, 16, 3), np.uint8)
    plant(arrays)
    assert found_in(flat("set.h5", [40] * 5, **arrays)) == expected


def test_an_action_that_is_the_next_state_and_a_hand_that_one_episode_uses_are_healthy():
    state = wandering(ROWS + 1, 3)
    hand = np.zeros((ROWS, 3))
    hand[THIRD] = wandering(40, 3, seed=2)
    assert not found_in(flat("set.h5", [40] * 5, proprio=state[:-1], action=np.c_[state[1:], hand]))


@pytest.mark.parametrize(("speed", "expected"), [(0, {"idle stretch": [1]}), (0.7, {})])
def test_a_velocity_that_rests_is_a_pause_only_at_zero(speed, expected):
    action = wandering(ROWS, 3)
    action[50:61] = 0, speed, 0
    found = found_in(
        flat(
            "set.h5",
            [40] * 5,
            proprio=np.c_[action.cumsum(0) - action, 0.9 * action],
            action=action,
        )
    )
    assert {kind: ids for kind, ids in found.items() if kind != "frozen actions"} == expected


def test_slow_steady_motion_and_held_discrete_actions_are_healthy():
    place = np.linspace(0, 1, 6001)[:, None] * [1, 2]
    assert not found_in(flat("slow.h5", [6000], proprio=place[:-1], action=place[1:]))
    flat("held.h5", [60] * 3, action=np.tile(np.repeat([1, 2, 3], 20), 3))
    assert not found_in(open_dataset("held.h5", state=[]))


@pytest.mark.parametrize("codec", ["h264", "mpeg4"])
def test_a_camera_that_freezes_is_found_through_a_lossy_codec(codec):
    root = record("set", {0: 30, 1: 30}, "v2.1", codec=codec)
    scene = (127 + 100 * wandering(32, 200 * 3).reshape(32, 200, 3)).astype(np.uint8)
    scene = scene[:, np.arange(200) // 8]
    for number, places in enumerate([range(30), np.minimum(range(30), 10)]):
        pictures = [scene[:, 3 * place :][:, :64].copy() for place in places]
        write_video(root / f"videos/chunk-000/{TOP}/episode_{number:06d}.mp4", pictures, 10, codec)
    assert found_in(open_dataset(root))["frozen camera"] == [1]


def test_motion_along_one_axis_is_not_in_other_units():
    wave = np.sin(np.arange(50) / 5)[:, None]
    sizes = [[1, 1], [1.1, 0.9], [0.9, 1.2], [1.2, 1.1], [1, 0.001], [0.001, 0.001]]
    episodes = open_arrays([{"action": wave * size} for size in sizes])
    assert found_in(episodes)["other units"] == [5]


NEW_KINDS = {"black camera", "frozen camera", "frozen actions", "action copies state"}
NEW_KINDS |= {"frozen state", "other units", "duplicate episodes", "idle stretch", "no motion"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("so101_v30", {"no motion": [0, 1, 2, 3, 4, 5]}),
        ("franka_sim_v21", {"idle stretch": [0, 1, 2, 3]}),
        ("gr1_pick_place_v20", {}),
        ("bridge_widowx_v30", {}),
        ("../formats/isaaclab_stack", {}),
    ],
)
def test_the_findings_on_real_recordings(name, expected):
    found = found_in(open_dataset(real(name)))
    assert {kind: ids for kind, ids in found.items() if kind in NEW_KINDS} == expected
