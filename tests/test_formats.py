"""The HDF5 layouts, and paths that are no dataset."""

import json
import os
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from recordings import assert_aligned, cut, marked, marks, record

from robowb import BadInput, Windows, open_dataset


def write_published(path, lengths):
    """The world model's layout: Blosc pixels, no instructions, and NaN as each last action."""
    steps = np.array([(e, n) for e, length in enumerate(lengths) for n in range(length)])
    actions = np.where(steps[:, 1] == np.repeat(lengths, lengths) - 1, np.nan, steps @ [100, 1])
    with h5py.File(path, "w") as file:
        file["ep_len"], file["ep_offset"] = np.int32(lengths), np.cumsum(lengths) - lengths
        file["ep_idx"], file["step_idx"] = steps.T
        file["action"], file["proprio"] = np.float32(actions[:, None]), np.float32(steps)
        file["state"] = np.float32(-steps)
        file.create_dataset("pixels", data=[marked(*s) for s in steps], **hdf5plugin.Blosc())
    return path


def write_demos(path, lengths, state=("gripper_states", "joint_states"), **attributes):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update({k: json.dumps(v) for k, v in attributes.items()})
        for number, length in lengths.items():
            demo, steps = file.create_group(f"data/demo_{number}"), np.arange(length)[:, None]
            demo["actions"], demo["states"] = 100.0 * number + steps, np.zeros((length, len(path)))
            for name, values in zip(state, [0 * steps + number, steps, steps], strict=False):
                demo[f"obs/{name}"] = np.float64(values)
            for camera in ("agentview_rgb", "eye_in_hand_rgb"):
                demo[f"obs/{camera}"] = [marked(number, step) for step in range(length)]
    return path


def test_the_published_flat_layout():
    episodes = open_dataset(write_published("pusht.h5", [5, 22]))
    assert (episodes.format, episodes.fps, episodes.cameras) == ("hdf5", None, ["pixels"])
    assert episodes.check().findings == []
    assert episodes[1].state[3].tolist() == [1, 3] and episodes[1]["/state"][3].tolist() == [-1, -3]
    assert open_dataset(".", state="state")[1].state[3].tolist() == [-1, -3]
    assert episodes.statistics("action").max.tolist() == [120]

    windows = Windows(episodes, future=3, stride=5, chunk=20, pad=False, normalize="standard")
    last = windows[-1]
    assert len(windows) == 3
    assert marks(last["images"]["pixels"].movedim(1, 3)) == [[1, 2], [1, 7], [1, 12], [1, 17]]
    assert last["action_valid"].tolist() == [True] * 19 + [False] and last["action"][-1] == 0


def test_a_flat_file_as_people_write_it():
    with h5py.File("set.h5", "w") as file:
        file.attrs["fps"], file["ep_len"], file["episode_idx"] = [10], [2, 3], [7, 3]
        file["task"], file["action"] = ["lift", "push"], np.arange(5)
        file["pixels"] = np.zeros((5, 64, 64, 3), np.float32)
    episodes = open_dataset("set.h5")
    assert (episodes.fps, episodes.ids, episodes.tasks) == (10, [3, 7], ["push", "lift"])
    assert episodes[0].action[:, 0].tolist() == [2, 3, 4]
    assert "store them as uint8" in repr(episodes.check())

    with h5py.File("set.h5", "r+") as file:
        file["ep_offset"] = [0, 1]
    with pytest.raises(BadInput, match=r"episodes 3, 7, set\.h5: claim the same rows"):
        open_dataset("set.h5")


def test_a_flat_file_can_be_written_again_after_it_was_looked_at():
    open_dataset(write_published("set.h5", [3]))[0].frames()
    assert open_dataset(write_published("set.h5", [4, 2])).lengths.tolist() == [4, 2]


def test_a_flat_file_with_fewer_rows_than_it_lists():
    with h5py.File(write_published("set.h5", [5, 6]), "r+") as file:
        file["ep_len"][1] = 9
    with pytest.raises(BadInput, match=r"episode 1, set\.h5: action has 11 rows.* asks for 14"):
        open_dataset("set.h5")
    assert open_dataset("set.h5", skip_bad=True).ids == [0]

    cut(Path("set.h5"))
    with pytest.raises(BadInput, match=r"set\.h5 is damaged or cut short"):
        open_dataset("set.h5")


def test_a_libero_file_has_its_demos_in_the_order_of_their_numbers():
    lengths = {0: 4, 2: 5, 10: 3}
    about = {"problem_info": {"language_instruction": "task 0"}}
    path = write_demos("a.hdf5", lengths, env_args={"env_kwargs": {"control_freq": 20}}, **about)
    episodes = open_dataset(path)
    assert (episodes.format, episodes.fps) == ("robomimic", 20)
    assert episodes.cameras == ["agentview_rgb", "eye_in_hand_rgb"]
    assert episodes[2].action[:, 0].tolist() == [1000, 1001, 1002]
    assert_aligned(episodes, lengths)


def test_a_folder_of_libero_tasks_is_one_dataset():
    write_demos("suite/KITCHEN_SCENE3_turn_on_the_stove_demo.hdf5", {0: 3, 1: 4})
    write_demos("suite/open_the_top_drawer_demo.hdf5", {0: 5})
    episodes = open_dataset("suite")
    assert episodes.tasks == ["turn on the stove"] * 2 + ["open the top drawer"]
    assert episodes.ids == [0, 1, 2] and marks(episodes[2].frames("eye_in_hand_rgb"))[4] == [0, 4]

    # The simulator's state has another width in each scene, which matters only if it is used.
    with pytest.raises(BadInput, match=r"episode 2, open_the.*states is float64 \[35\]\. In most"):
        episodes.values("states")
    assert episodes.select([0, 1]).values("states").shape[0] == 7

    cut(Path("suite/open_the_top_drawer_demo.hdf5"))
    with pytest.raises(BadInput, match=r"open_the_top_drawer_demo\.hdf5: is damaged"):
        open_dataset("suite")
    assert open_dataset("suite", skip_bad=True).skipped[0]["file"].startswith("open_the")


def test_robomimics_own_state():
    names = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
    assert open_dataset(write_demos("lift.hdf5", {7: 3}, names))[0].state[2].tolist() == [7, 2, 2]


def test_what_is_no_dataset_is_explained():
    record("sets/one", {0: 3})
    with h5py.File("weights.h5", "w") as file:
        file["layer"] = [1]
    Path("notes.txt").write_text("hello")
    for path, advice in [
        ("sets", "Did you mean sets/one"),
        ("sets/one/meta/info.json", "Did you mean sets/one"),
        ("sets/onw", r"no dataset at .*sets/onw"),
        ("weights.h5", "needs `ep_len`"),
        ("notes.txt", "no dataset that robowb reads"),
        ("", "path is empty"),
    ]:
        with pytest.raises(BadInput, match=advice):
            open_dataset(path)
    assert os.listdir("sets") == ["one"]


@pytest.mark.parametrize("to", ["hdf5", "webdataset", "lerobot"])
def test_a_later_format_is_refused(to):
    out = open_dataset(record("set", {0: 3})).convert("out", to)
    if to == "hdf5":
        with h5py.File(out / "data.h5", "r+") as file:
            file.attrs["robowb"] = '{"format": 2}'
    else:
        file = out / ("meta/robowb.json" if to == "lerobot" else "manifest.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    with pytest.raises(BadInput, match="Upgrade robowb"):
        open_dataset(out)
