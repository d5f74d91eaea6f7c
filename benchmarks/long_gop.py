"""Streaming shuffled batches from H.264 with a keyframe every 250 frames, beside `LeRobotDataset`.

The dataset is that of `loader`, encoded again, and nothing is cached. robowb decodes ahead, into a
memory of fixed size, so it gains less on more data. The case `32 times the data` has a 32nd of
that memory. Our time is that of four whole stretches of batches, after the first.
"""

import itertools
import tempfile
import time
from pathlib import Path
from unittest import mock

import av
from _rounds import alternate, conclude, middle, ratios, spread
from loader import (
    BATCH,
    SIZE,
    check_same_work,
    lerobots,
    ours,
    race,
    samples_per_second,
    theirs,
    video_dataset,
)

import robowb
from robowb.data.streaming import AHEAD_BYTES

KEYFRAMES = {"g": "250", "keyint_min": "250", "sc_threshold": "0"}
ROUNDS = 3


def encode_again(file: Path) -> None:
    new = file.with_name("new.mp4")
    with av.open(file) as source, av.open(new, "w") as target:
        stream = target.add_stream("h264", source.streams.video[0].average_rate, KEYFRAMES)
        stream.height = stream.width = SIZE
        for frame in source.decode(video=0):
            # A fresh frame, or the encoder would keep the old one's keyframes.
            planes = av.VideoFrame.from_ndarray(frame.to_ndarray(), frame.format.name)
            target.mux(stream.encode(planes))
        target.mux(stream.encode())
    new.replace(file)


def our_rate(windows: robowb.Windows, memory: int) -> float:
    """Frames come in bursts, so a few seconds could hold one burst more or less."""
    stretch = max(1, memory // (2 * BATCH * len(windows.camera_frames) * 3 * SIZE**2))
    # The stretches begin with one batch, and grow fourfold.
    warm_up = sum(4**power for power in range(9) if 4**power < stretch) + stretch
    with mock.patch("robowb.engine.dataloader.AHEAD_BYTES", memory):
        batches = ours(windows)(0)
        for _ in itertools.islice(batches, warm_up):
            pass
        began = time.perf_counter()
        count = sum(BATCH for _ in itertools.islice(batches, 4 * stretch))
        return count / (time.perf_counter() - began)


def main(folder: Path) -> None:
    root = video_dataset(folder)
    for file in [*root.glob("videos/*/*/*.mp4")]:
        encode_again(file)
    windows = robowb.Windows(robowb.open_dataset(root), cache=False)
    check_same_work(dataset := lerobots(root), windows)
    for number, batch in enumerate(itertools.islice(ours(windows)(0), 3)):
        alone = windows.take(windows.indices(0, number, BATCH))["images"]
        if not all(batch.shards[0]["images"][name].equal(alone[name]) for name in alone):
            raise SystemExit("Frames that were decoded ahead differ.")

    peer = theirs(dataset)
    workers = race({"peer": peer}, rounds=0)[1]["peer"]
    rates = alternate(
        {
            "ours": lambda: our_rate(windows, AHEAD_BYTES),
            "peer": lambda: samples_per_second(peer, workers),
            "32 times the data": lambda: our_rate(windows, AHEAD_BYTES // 32),
        },
        ROUNDS,
    )
    rates["ratio"] = ratios(rates["ours"], rates["peer"])
    rates["its ratio"] = ratios(rates["32 times the data"], rates["peer"])
    print(*(f"{name:18} {spread(own)}" for name, own in rates.items()), sep="\n")
    mine, other, _, ratio, with_more = map(middle, rates.values())
    conclude(mine, other, "samples/s", ratio, ratio_with_32_times_the_data=with_more)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
