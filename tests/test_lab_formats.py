"""RLDS, ALOHA, ManiSkill, Minari, D4RL, zarr from real robots, and arrays in memory."""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from lab_formats import actions, aloha, jpeg, rlds, with_videos
from recordings import cut, marked, marks, real

import robowb
from robowb.methods.imitation import Imitation

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=12)
some_lengths = st.lists(st.integers(1, 5), min_size=1, max_size=3)


def assert_whole(episodes, lengths):
    assert dict(zip(episodes.ids, episodes.lengths.tolist(), strict=True)) == lengths
    for episode in episodes:
        assert np.array_equal(episode.action, actions(episode.id, len(episode)))
        if episodes.cameras:
            assert marks(episode.frames()) == [[episode.id, n] for n in range(len(episode))]


def groups(prefix, state, path, lengths):
    """ManiSkill's and Minari's layout, with an observation after the last action."""
    path.mkdir()
    with h5py.File(path / "main_data.hdf5", "w") as file:
        for number, length in enumerate(lengths):
            group = file.create_group(f"{prefix}{number}")
            group["actions"], group[state] = actions(number, length), actions(number, length + 1)
            files = group.create_dataset("image", (length + 1,), h5py.vlen_dtype(np.uint8))
            for step in range(length + 1):
                files[step] = np.frombuffer(jpeg(marked(number, step)), np.uint8)
    return path


def d4rl(path, lengths):
    path.mkdir()
    rows = np.concatenate([actions(*own) for own in enumerate(lengths)])
    is_last = np.isin(np.arange(len(rows)), np.cumsum(lengths)[:-1] - 1)
    with h5py.File(path / "set.hdf5", "w") as file:
        file["observations"] = file["actions"] = rows
        file["terminals"], file["timeouts"] = (is_last & (rows[:, 0] % 2 == n) for n in (0, 1))
        file["metadata/policy/fc0/weight"] = np.zeros((32, 2))
    return path


WRITERS = {
    "rlds": lambda path, lengths: rlds(path, {"train": [lengths[:1], lengths[1:]]}),
    "aloha": lambda path, lengths: aloha(path, dict(enumerate(lengths))),
    "maniskill": lambda *given: groups("traj_", "obs", *given),
    "minari": lambda *given: groups("episode_", "observations", *given),
    "d4rl": d4rl,
    "zarr": with_videos,
}


@pytest.mark.parametrize("name", WRITERS)
@seeded
@given(some_lengths, st.integers(0, 99), st.floats(0, 0.99))
def test_any_episodes_are_read_whole_and_a_cut_file_gives_no_other_values(name, lengths, n, share):
    with tempfile.TemporaryDirectory() as folder:
        path = WRITERS[name](Path(folder, "set"), lengths)
        episodes = robowb.open_dataset(path)
        assert episodes.format == name and episodes.has("state")
        assert_whole(episodes, dict(enumerate(lengths)))

        files = sorted(own for own in path.rglob("*") if own.is_file())
        cut(files[n % len(files)], share)
        try:
            left = robowb.open_dataset(path, skip_bad=True)
            assert_whole(left, {number: lengths[number] for number in left.ids})
        except robowb.BadInput as error:
            assert folder in str(error)


def test_rlds_has_its_splits_and_features_and_loses_only_what_is_damaged():
    root = rlds("arm/1.10.0", {"train": [[2, 3], [4]], "test": [[2]], "val": [[3]]})
    rlds("arm/1.9.0", {"train": [[1]]})
    episodes = robowb.open_dataset("arm")
    assert episodes.subsets == {"train": [0, 1, 2], "test": [3], "val": [4]}
    assert [part.ids for part in episodes.split()] == [[0, 1, 2], [4]]
    assert episodes.tasks[2] == "task 2" and episodes.info()["not_read"] == ["observation.cloud"]
    assert np.array_equal(episodes[1].state, actions(1, 3) / np.float64(3))
    assert episodes[1]["episode_metadata/scene"].tolist() == [[-1]] * 3

    content = bytearray((first := root / "arm-train.tfrecord-00000-of-00002").read_bytes())
    content[200] ^= 1
    first.write_bytes(content)
    (root / "arm-train.tfrecord-00001-of-00002").unlink()
    with pytest.raises(robowb.BadInput, match=r"wrong checksum[\s\S]*episode 2.*is not there"):
        robowb.open_dataset("arm")
    assert_whole(robowb.open_dataset("arm", skip_bad=True), {1: 3, 3: 2, 4: 3})


def test_a_column_with_image_in_its_name_converts_to_lerobot():
    pytest.importorskip("lerobot")
    episodes = robowb.open_arrays([{"action": [1.0, 2], "has_image": [True, False]}] * 2, fps=5)
    assert robowb.open_dataset(episodes.convert("out", "lerobot"))[1]["has_img"].tolist() == [
        [1],
        [0],
    ]


def test_alohas_jpeg_has_the_colours_that_its_own_trainer_sees():
    cv2 = pytest.importorskip("cv2")

    def encode(image):
        return cv2.imencode(".jpg", image)[1].tobytes()

    episodes = robowb.open_dataset(aloha("set", {2: 3, 10: 4}, encode))
    assert_whole(episodes, {2: 3, 10: 4})
    red = np.full((32, 32, 3), (250, 120, 0), np.uint8)
    (episode,) = robowb.open_dataset(aloha("red", {0: 1}, lambda _: encode(red)))
    assert np.allclose(episode.frames()[0], red, atol=4)
    assert episodes.cameras == ["cam_high"] and not episodes.info()["not_read"]


def test_rows_after_a_videos_end_are_left_out_or_refused():
    path = with_videos("set", [6, 6, 20], frames=[18, 10, 12])
    with pytest.raises(robowb.BadInput, match=r"videos/2/0\.mp4: ends at 0\.4 s"):
        robowb.open_dataset(path)
    episodes = robowb.open_dataset(path / "replay_buffer.zarr", exclude=[2])
    assert_whole(episodes, {0: 6, 1: 4})
    assert episodes.fps == 10 and "last 2 of 6 rows" in repr(episodes.check())


def test_umis_zip_with_jpeg_xl_images():
    codecs = pytest.importorskip("imagecodecs.numcodecs")
    codecs.register_codecs(verbose=False)
    group = zarr.open_group("umi", mode="w", zarr_format=2)
    images = np.array([marked(1, step) for step in range(4)])
    compressor = codecs.Jpegxl(level=99, numthreads=1)
    chunks = (1, *images.shape[1:])
    group.create_array("data/camera0_rgb", data=images, chunks=chunks, compressors=compressor)
    for name, width in [("eef_pos", 3), ("eef_rot_axis_angle", 3), ("gripper_width", 1)]:
        group.create_array(f"data/robot0_{name}", data=np.ones((4, width)))
    group.create_array("meta/episode_ends", data=np.array([4]))
    (episode,) = robowb.open_dataset(shutil.make_archive("umi.zarr", "zip", "umi"))
    assert marks(episode.frames()) == [[1, step] for step in range(4)]
    assert episode.state.shape == episode.action.shape == (4, 7)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("run.bag", "a ROS bag"),
        ("rosbag2/run_0.db3", "a ROS bag"),
        ("set/arm-train.tfrecord-00000-of-00001", "beside features.json"),
        ("set/0/part-0.arrow", "For Minari"),
        ("demos.pkl", "a pickle"),
        ("set/.zgroup", "zarr without"),
    ],
)
def test_a_refusal_names_what_the_file_looks_like(name, said):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).touch()
    with pytest.raises(robowb.BadInput, match=said):
        robowb.open_dataset(Path(name).parts[0])


def test_arrays_are_a_dataset_that_later_changes_do_not_reach():
    given = [
        {"state": rows, "action": rows, "top": np.array([marked(n, s) for s in range(len(rows))])}
        for n, rows in enumerate([actions(0, 3), actions(1, 4)])
    ]
    episodes = robowb.open_arrays(given, fps=10, names={"action": ["x", "y"]})
    given[0]["top"][:] = 0
    windows = pickle.loads(pickle.dumps(robowb.Windows(episodes)))
    assert marks(windows[1]["images"]["top"].permute(0, 2, 3, 1).numpy()) == [[0, 1]]
    assert list(episodes.statistics("action").table().index) == ["x", "y"]
    assert_whole(robowb.open_dataset(episodes.convert("set.h5", "hdf5")), {0: 3, 1: 4})
    for wrong, said in [
        (given[0], "a dict for each episode"),
        ([given[0], {"action": np.ones((2, 3))}], "the same arrays"),
        ([{"top": np.ones((2, 8, 8, 3))}], "must be uint8"),
    ]:
        with pytest.raises(robowb.BadInput, match=said):
            robowb.open_arrays(wrong)


REAL = {
    "isaaclab_stack/generated_dataset_small.hdf5": (10, 2328, [0.01131, 0.0056, 0.00087]),
    "isaaclab_stack/generated_dataset_small_failed.hdf5": (16, 3736, [0.00641, -0.00226, -0.00322]),
    "maniskill_panda": (2, 100, [-0.60281, -0.08812, 0.36419]),
    "d4rl_style_soccer": (20, 10_000, [0.94936, 0.04846, 0.99883]),
    "rlds_bridge": (50, 500, []),
}


@pytest.mark.parametrize("name", REAL)
def test_real_files_have_their_counts_and_values(name):
    count, rows, action = REAL[name]
    episodes = robowb.open_dataset(real(name, "formats"))
    assert (len(episodes), episodes.lengths.sum()) == (count, rows) and episodes.check().ok
    assert np.allclose(episodes[0].action[0, : len(action)], action, atol=1e-5)
    if name == "rlds_bridge":
        assert episodes.tasks[0] == "put cup from counter or drying rack into sink"
        colour = episodes[0].frames("image_0")[0].mean((0, 1))
        assert np.allclose(colour, [124.3, 122.8, 116.0], atol=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REAL)
def test_real_files_train_and_convert_to_lerobot(name):
    path = real(name, "formats")
    run = robowb.fit(Imitation(preset="smoke", data=str(path)), steps=3, device="cpu")
    assert np.isfinite([row["loss"] for row in run.rows("train")]).all()
    episodes = robowb.open_dataset(path, fps=10)
    again = robowb.open_dataset(episodes.convert("out", "lerobot"), episodes="all")
    assert np.array_equal(again.values("action"), episodes.values("action"))
    assert json.loads(Path("out/meta/info.json").read_text())["total_episodes"] == len(episodes)
