"""The frame and feature cache, across processes."""

import copy
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROBOWB, cli, wait_until
from recordings import TOP, marked, record, write_video
from toys import Encoder

import robowb
from robowb import Windows, open_dataset
from robowb.data import features
from robowb.data.cache import clear, entries
from robowb.data.video import Video
from robowb.engine.dataloader import Batches, Samples

LENGTHS = {0: 20, 1: 14, 2: 17}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOWB_CACHE_DIR", str(tmp_path / "cache"))


def everything(windows, key="images"):
    return windows.take(np.arange(len(windows))[::-1])[key][TOP]


def sizes(kind):
    return [os.path.getsize(path) for path in Path("cache", kind).glob("*/rows.bin")]


def test_what_does_not_fit_is_streamed_with_the_same_samples(monkeypatch, capsys):
    episodes = open_dataset(record("set", LENGTHS))
    monkeypatch.setenv("ROBOWB_CACHE_BUDGET_GB", "3e-5")
    streamed = Windows(episodes, size=24, history=3, stride=4)
    assert "take 88.1 kB, which do not fit" in capsys.readouterr().err and sizes("frames") == []

    monkeypatch.setenv("ROBOWB_CACHE_BUDGET_GB", "1")
    cached = Windows(episodes, size=24, history=3, stride=4)
    assert capsys.readouterr().err.startswith("51 frames of set") and sizes("frames") == [88128]
    assert "streamed" in repr(streamed) and "cached" in repr(cached)
    assert torch.equal(everything(streamed), everything(cached))
    assert streamed.digest() == cached.digest()


def test_the_cache_is_keyed_by_content(capsys):
    root = record("set", LENGTHS, "v2.1")
    train, validation = map(Windows, open_dataset(root).split(0.3))
    whole, _ = Windows(open_dataset(root)), capsys.readouterr()
    moved = Windows(open_dataset(shutil.copytree(root, "moved")))
    assert sizes("frames") == [(len(train) + len(validation)) * 3 * 32 * 64]
    assert capsys.readouterr().err == "" and moved.digest() == whole.digest()

    video = root / f"videos/chunk-000/{TOP}/episode_000001.mp4"
    times = video.stat()
    write_video(video, [marked(9, 9)] * 14)
    os.utime(video, ns=(times.st_atime_ns, times.st_mtime_ns))
    changed = Windows(open_dataset(root))
    assert len(sizes("frames")) == 2 and changed.digest() != whole.digest()
    assert not torch.equal(everything(changed), everything(whole))
    assert changed.episodes.select([0, 2]).digest() == whole.episodes.select([0, 2]).digest()


def test_another_process_is_sent_no_frames_and_clearing_hurts_no_reader():
    windows = Windows(open_dataset(record("set", LENGTHS)))
    before, sent = everything(windows), pickle.dumps(windows)
    assert len(sent) < 5000 and clear() and not entries()
    assert torch.equal(everything(windows), before)
    assert torch.equal(everything(pickle.loads(sent)), before)


def test_forked_workers_stream_beside_their_parent():
    windows = Windows(open_dataset(record("set", LENGTHS)), cache=False)
    expected = everything(windows).flip(0)
    loader = torch.utils.data.DataLoader(windows, 4, num_workers=2, multiprocessing_context="fork")
    assert torch.equal(torch.cat([batch["images"][TOP] for batch in loader]), expected)
    assert torch.equal(everything(windows).flip(0), expected)


def test_a_killed_build_continues_and_runs_share_one_build():
    lengths = dict.fromkeys(range(12), 10)
    episodes = open_dataset(record("set", lengths))
    slowly = """
import os, time, robowb.cli, robowb.data.frames
robowb.data.frames.SECONDS_BETWEEN_COMMITS = 0
decoded = robowb.data.frames.Frames.decoded
def until_the_fifth(self, position, most):
    time.sleep(600 * (position >= 4))
    return decoded(self, position, most)
robowb.data.frames.Frames.decoded = until_the_fifth
robowb.cli.main()
"""

    def cached():
        return sum((np.load(path) >= 0).sum() for path in Path("cache").glob("*/*/starts.npy"))

    with subprocess.Popen([sys.executable, "-c", slowly, "data", "cache", "set"]) as first:
        wait_until(lambda: cached() == 4)
        command, pipes = [ROBOWB, "data", "cache", "set"], {"stderr": subprocess.PIPE, "text": True}
        others = [subprocess.Popen(command, **pipes) for _ in range(2)]
        assert all(other.stderr.readline().startswith("Waiting for another") for other in others)
        removed = json.loads(cli("data", "cache", "--clear", "--json").stdout)
        first.send_signal(signal.SIGKILL)
    told = "".join(other.communicate(timeout=120)[1] for other in others)

    assert "frames" not in [entry["kind"] for entry in removed]
    assert [other.returncode for other in others] == [0, 0]
    assert told.count(" in the cache.") == 1 and "80 frames of set" in told
    assert torch.equal(everything(Windows(episodes)), everything(Windows(episodes, cache=False)))


def test_features_are_computed_once_for_each_encoder(capsys):
    episodes, encoder = open_dataset(record("set", LENGTHS)), Encoder()
    cached = Windows(episodes, encoder=encoder, encoder_device="cpu")
    assert encoder.training and sizes("features") == [51 * 4 * 4 * 8 * 4] and not sizes("frames")

    expected = copy.deepcopy(encoder).eval()(everything(Windows(episodes, cache=False))[:, 0])
    live = Windows(episodes, encoder=encoder, encoder_device="cpu", cache=False)
    for windows in (cached, live):
        assert torch.allclose(everything(windows, "features")[:, 0], expected, atol=1e-6)

    capsys.readouterr()
    again = Windows(episodes, encoder=copy.deepcopy(encoder), encoder_device="cpu")
    assert capsys.readouterr().err == "" and again.digest() == cached.digest()
    encoder[0].bias.data[0] += 1e-7
    assert Windows(episodes, encoder=encoder, encoder_device="cpu").digest() != cached.digest()
    assert len(sizes("features")) == 2


def test_features_from_other_processes():
    """The way to the GPUs, with the CPU as the device."""
    episodes, encoder = open_dataset(record("set", LENGTHS)), Encoder().eval()
    where = np.array([2, 0]), np.array([16, 3])
    weights = features.encoder_digest(encoder)
    encoded = features.Features(episodes, TOP, None, encoder, weights, ["cpu:0"])
    live = encoded.take(*where)
    encoded.cache()
    assert encoded.stored and np.allclose(encoded.take(*where), live, atol=1e-6)


def test_as_many_episodes_as_fit_are_cached_and_a_second_opening_adds_none(monkeypatch, capsys):
    episodes = open_dataset(record("set", LENGTHS))
    streamed = Windows(episodes, history=3, stride=4, cache=False)
    monkeypatch.setenv("ROBOWB_CACHE_BUDGET_GB", "2.7e-4")
    for _ in range(2):
        partly = Windows(episodes, history=3, stride=4)
        assert "67% of them are cached" in capsys.readouterr().err
        assert sizes("frames") == [34 * 3 * 32 * 64] and "partly cached" in repr(partly)
    assert torch.equal(everything(partly), everything(streamed))


@pytest.mark.parametrize("workers", [0, 2])
def test_frames_far_from_a_keyframe_are_decoded_ahead_and_less_often(workers, monkeypatch):
    windows = Windows(open_dataset(record("set", {0: 60, 1: 60})), history=2, cache=False)
    mixed = robowb.Mixture([windows, Windows(windows.episodes, history=2, cache=False)])
    batches = Batches(Samples(mixed), lambda n: mixed.indices(0, n, 4), 2, range(2), (0,))
    decoded = multiprocessing.Value("i", 0)
    picture = Video.picture

    def counted(*arguments):
        with decoded.get_lock():
            decoded.value += 1
        return picture(*arguments)

    monkeypatch.setattr(Video, "picture", counted)
    ahead = list(batches.load(range(85), workers))
    with_foresight, decoded.value = decoded.value, 0
    for number, batch in enumerate(ahead):
        for shard, alone in batches[number].shards.items():
            assert torch.equal(batch.shards[shard]["images"][TOP], alone["images"][TOP])
    assert len(ahead) == 85 and with_foresight < 0.9 * decoded.value
