"""Agreement with LeRobot's own loader, and with a plain decode of real recordings."""

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from commands import files_of
from recordings import TOP, real, record, write_video

from robowb import Windows, open_dataset

REAL = {
    "gr1_pick_place_v20": ("v2.0", 20, "observation.images.ego_view", [416, 470, 470, 412, 328]),
    "franka_sim_v21": ("v2.1", 30, "video.ego_view", [412, 411, 398, 446]),
    "bridge_widowx_v30": ("v3.0", 5, "observation.images.image_0", [29]),
    "so101_v30": ("v3.0", 30, "observation.images.wrist", [383, 386, 379, 382, 90, 162]),
}


def assert_same_as_lerobot(root):
    """At the edges and in the middle of each episode: frames, states, actions and padding."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    ours = Windows(open_dataset(root), history=2, future=1, stride=2, chunk=4, cache=False)
    fps, cameras, lengths = ours.episodes.fps, ours.episodes.cameras, ours.episodes.lengths
    times = dict.fromkeys([*cameras, "observation.state"], (-2 / fps, 0, 2 / fps))
    times["action"] = [n / fps for n in range(4)]
    theirs = LeRobotDataset("local/x", root=root, delta_timestamps=times, video_backend="pyav")
    assert len(theirs) == len(ours)
    for end, length in zip(lengths.cumsum().tolist(), lengths.tolist(), strict=True):
        for row in (end - length, end - length + 1, end - length // 2, end - 2, end - 1):
            mine, other = ours[row], theirs[row]
            assert (mine["task"], mine["episode"]) == (other["task"], other["episode_index"])
            assert torch.equal(mine["state"], other["observation.state"].float())
            assert torch.equal(mine["action"], other["action"].float())
            assert torch.equal(mine["action_valid"], ~other["action_is_pad"])
            for camera in cameras:
                assert torch.equal(mine["images"][camera], (other[camera] * 255).round().byte())
                assert torch.equal(mine["observation_valid"], ~other[f"{camera}_is_pad"])


@pytest.mark.xdist_group("lerobot")
@pytest.mark.parametrize("codec", ["av1", "h264", "png"])
def test_what_we_write_opens_in_lerobot_and_reads_the_same(codec, capfd):
    source = open_dataset(record("set", {0: 9, 2: 7, 5: 12}, "v2.0"))
    capfd.readouterr()
    written = source.convert("written", "lerobot", codec=codec)
    assert all(line.startswith("converting") for line in capfd.readouterr().err.splitlines())
    assert_same_as_lerobot(written)


@pytest.mark.xdist_group("lerobot")
def test_a_real_recording_reads_as_in_lerobot():
    assert_same_as_lerobot(real("so101_v30"))


@pytest.mark.parametrize("name", REAL)
def test_real_recordings_equal_a_plain_decode(name):
    root, (version, fps, camera, lengths) = real(name), REAL[name]
    action, before = "action.joints" if "franka" in name else "action", files_of(root)
    episodes = open_dataset(root, action=action)
    info = episodes.info()
    assert (info["format"], info["fps"], info["cameras"]) == (f"lerobot-{version}", fps, [camera])
    assert (info["episodes"], info["frames"]) == (len(lengths), sum(lengths))
    assert episodes.check(decode=False).ok and all(len(task) > 10 for task in episodes.tasks)

    tables = [pq.read_table(file, columns=[action]) for file in sorted(root.glob("data/*/*"))]
    assert episodes.values("action").tolist() == [a for t in tables for a in t[0].to_pylist()]

    steps = [(e, n) for e, length in enumerate(lengths) for n in range(length)]
    frames = (f for path in sorted(root.glob("videos/*/*/*")) for f in av.open(path).decode())
    for (episode, step), frame in zip(steps, frames, strict=True):
        if step in (0, 1, lengths[episode] // 2, lengths[episode] - 1):
            ours = episodes[episode].frames(steps=[step])[0]
            assert np.array_equal(ours, frame.to_ndarray(format="rgb24"))
    assert files_of(root) == before


@pytest.mark.parametrize(("matrix", "full_range"), [(1, 0), (1, 1), (6, 1), (2, 0), (9, 0)])
def test_a_videos_colour_tags_are_obeyed(matrix, full_range):
    """The same luma and chroma are another colour under BT.709 than under BT.601."""
    root = record("set", {0: 2}, "v2.1")
    path = root / f"videos/chunk-000/{TOP}/episode_000000.mp4"
    planes = np.repeat(np.array([100, 90, 180], np.uint8), [32, 8, 8])[:, None].repeat(64, 1)
    tags = {"colorspace": matrix, "color_range": 1 + full_range}
    write_video(path, [planes] * 2, pixels="yuv420p", **tags)

    red, blue = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}.get(matrix, (0.299, 0.114))
    luma, scale = (100, 1) if full_range else ((100 - 16) * 255 / 219, 255 / 224)
    r, b = luma + 2 * (1 - red) * 52 * scale, luma - 2 * (1 - blue) * 38 * scale
    expected = [r, (luma - red * r - blue * b) / (1 - red - blue), b]
    assert open_dataset(root)[0].frames()[0, 16, 32] == pytest.approx(expected, abs=3)
