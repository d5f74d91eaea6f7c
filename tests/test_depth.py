"""Depth keeps its values and its unit, wherever it goes."""

import io
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from files import demos, everything, flat, isaac_demo
from PIL import Image
from recordings import TOP, edit_info, edit_table, record

from robowb import BadInput, Mixture, Windows, open_dataset
from robowb.data.dataset import with_one_camera
from robowb.methods.cte.networks import Pixels

DEPTH = "observation.images.depth"
MILLIMETRES = np.tile(np.linspace(300, 1500, 64).astype(np.uint16), (64, 1))[..., None]


def with_png_depth(path="set", unit="mm"):
    """The depth camera is declared first, and row t is t mm further away."""

    def add(row):
        Image.fromarray(MILLIMETRES[..., 0] + row["frame_index"]).save(png := io.BytesIO(), "PNG")
        return row | {DEPTH: {"bytes": png.getvalue(), "path": None}}

    root = record(path, {0: 3}, codec="png")
    edit_table(root / "data/chunk-000/file-000.parquet", add)
    info = {"is_depth_map": True, "depth_unit": unit}
    feature = {DEPTH: {"dtype": "image", "shape": [64, 64, 1], "info": info}}
    edit_info(root, lambda info: info.update(features=feature | info["features"]))
    return open_dataset(root), np.stack([MILLIMETRES + step for step in range(3)])


def with_float_depth():
    metres = np.random.default_rng(0).uniform(0.3, 2, (8, 70, 70, 1)).astype(np.float32)
    metres[:, 0, :2, 0] = np.inf, np.nan
    return open_dataset(
        demos("d.hdf5", [isaac_demo(0) | {"obs/wrist_depth": metres}]), fps=10
    ), metres


def test_frames_windows_and_the_cache_have_the_same_depths():
    episodes, expected = with_png_depth()
    assert episodes.cameras == [TOP, DEPTH] and episodes.depth_units == {DEPTH: "mm"}
    assert np.array_equal(episodes[0].frames("depth"), expected)
    for cache in (True, True, False):
        batch = everything(Windows(episodes, cache=cache))["images"][DEPTH]
        assert np.array_equal(batch[:, 0].permute(0, 2, 3, 1), expected)
    small = Windows(episodes, size=10, encoder=Pixels())[0]
    assert list(small["features"]) == [TOP] and small["images"][DEPTH].shape == (1, 1, 10, 10)
    assert np.isin(small["images"][DEPTH], MILLIMETRES).all()
    assert "depth in mm, from 3" in episodes[0]._repr_html_()
    assert "64x64, depth in mm" in episodes._repr_html_()


@pytest.mark.parametrize("to", ["hdf5", "lerobot", "webdataset"])
@pytest.mark.parametrize("source", [with_png_depth, with_float_depth])
def test_a_conversion_keeps_the_depths_and_invents_no_unit(source, to):
    episodes, expected = source()
    copy = open_dataset(episodes.convert("copy", to, codec="jpeg" if to == "webdataset" else None))
    assert list(copy.depth_units.values()) == list(episodes.depth_units.values())
    assert np.array_equal(copy[0].frames(copy.cameras[-1]), expected, equal_nan=True)


@pytest.mark.parametrize("recorded", [MILLIMETRES, MILLIMETRES.astype(np.float32) / 1000])
def test_lerobots_depth_video_gives_what_lerobot_reads(recorded):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    feature = {"dtype": "video", "shape": (64, 64, 1), "names": ["height", "width", "channels"]}
    features = {DEPTH: feature | {"info": {"is_depth_map": True}}}
    writer = LeRobotDataset.create("local/depth", 10, features, root="set", video_backend="pyav")
    for _ in range(3):
        writer.add_frame({DEPTH: recorded, "task": "look"})
    writer.save_episode(parallel_encoding=False)
    writer.finalize()

    episodes, unit = open_dataset("set"), "mm" if recorded.dtype == np.uint16 else "m"
    theirs = LeRobotDataset("local/depth", "set", video_backend="pyav", depth_output_unit=unit)
    ours = episodes[0].frames()[1]
    assert episodes.depth_units == {DEPTH: unit}
    assert ours[..., 0] == pytest.approx(theirs[1][DEPTH][0].numpy(), rel=1e-5, abs=unit == "mm")
    assert ours == pytest.approx(recorded, rel=0.004)
    # Other limits give other depths for the same video, and so are not found in the cache.
    cached = Windows(episodes, chunk=0)[0]["images"][DEPTH]
    edit_info(
        Path("set"), lambda info: info["features"][DEPTH]["info"].update({"video.depth_max": 20})
    )
    assert Windows(open_dataset("set"), chunk=0)[0]["images"][DEPTH].min() > cached.min()


def test_a_unit_in_hdf5_is_kept_and_small_depth_is_still_a_column():
    flat("flat.h5", [3], depth=np.arange(3 * 16, dtype=np.float32).reshape(3, 4, 4))
    with h5py.File("flat.h5", "r+") as file:
        file["depth"].attrs["units"] = "m"
    episodes = open_dataset("flat.h5")
    assert episodes.depth_units == {"depth": "m"}
    assert episodes[0]["depth"].ravel().tolist() == episodes[0].frames().ravel().tolist()
    assert json.dumps(episodes.info()["depth_units"]) == '{"depth": "m"}'


def test_what_needs_colour_or_one_unit_refuses():
    millimetres, metres = with_png_depth()[0], with_png_depth("other", "m")[0]
    assert with_one_camera("set", None).cameras == [TOP]
    with pytest.raises(BadInput, match="is a depth camera"):
        with_one_camera("set", "depth")
    with pytest.raises(BadInput, match="the unit of depth"):
        Mixture([Windows(millimetres), Windows(metres)])
