"""Shuffled batches from a video dataset: robowb, cached and streaming, beside `LeRobotDataset`.

The dataset is written by LeRobot with its defaults: AV1, with a keyframe every second frame. Its
pictures are a camera that pans over a textured scene, or with DATA=PATH those of that dataset.
All loaders give 256 px frames as bytes, with state and action. Each runs at its best number of
workers, after a warm-up, with the files in the page cache.
"""

import functools
import itertools
import json
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from _rounds import alternate
from PIL import Image
from torch.utils.data import DataLoader

import robowb
from robowb.base.processes import cores
from robowb.data import cache
from robowb.engine.dataloader import Batches, Samples

SIZE = 256
BATCH = 64
EPISODES = 40
LENGTH = 200
ROUNDS = 5
SECONDS = 3.0
type Loader = Callable[[int], Iterator[Any]]


def panning_scenes(path: Path) -> Path:
    """Noise at several scales, which costs a decoder about what a photograph does."""
    generator = np.random.default_rng(0)
    rows = EPISODES * LENGTH
    with h5py.File(path, "w") as file:
        file.attrs["fps"] = 20
        file["ep_len"] = [LENGTH] * EPISODES
        file["action"], file["proprio"] = generator.normal(size=(2, rows, 7)).astype(np.float32)
        pixels = file.create_dataset("pixels", (rows, SIZE, SIZE, 3), np.uint8)
        for episode in range(EPISODES):
            scene = np.zeros((512, 512, 3))
            for side, weight in [(4, 0.55), (16, 0.3), (64, 0.1), (256, 0.05)]:
                noise = Image.fromarray(generator.integers(0, 256, (side, side, 3), np.uint8))
                scene += weight * np.asarray(noise.resize((512, 512)))
            for step in range(LENGTH):
                pixels[episode * LENGTH + step] = scene[step // 2 :, step:][:SIZE, :SIZE]
    return path


def ours(windows: robowb.Windows) -> Loader:
    """The path that `fit` takes."""
    batches = Batches(Samples(windows), lambda n: windows.indices(0, n, BATCH), 1, range(1), (0,))
    return lambda workers: batches.load(range(10**9), workers)


def theirs(dataset: Any) -> Loader:
    from lerobot.datasets.video_utils import _default_decoder_cache

    def load(workers: int) -> Iterator[Any]:
        order = torch.utils.data.RandomSampler(dataset, num_samples=10**9)
        # Forked workers must not share the decoders that this process has opened.
        _default_decoder_cache.clear()
        return iter(DataLoader(dataset, BATCH, sampler=order, num_workers=workers))

    return load


def samples_per_second(loader: Loader, workers: int) -> float:
    batches = loader(workers)
    # The first batches were prepared while the workers started.
    for _ in itertools.islice(batches, 2 * workers + 2):
        pass
    count = 0
    began = time.perf_counter()
    while time.perf_counter() - began < SECONDS:
        next(batches)
        count += BATCH
    return count / (time.perf_counter() - began)


def check_same_work(dataset: Any, *contenders: robowb.Windows) -> None:
    rows = contenders[0].indices(0, 0, BATCH)
    expected = torch.utils.data.default_collate([dataset[row] for row in rows.tolist()])
    for batch in (windows.take(rows) for windows in contenders):
        mine = batch["images"] | {"action": batch["action"], "observation.state": batch["state"]}
        for name, values in mine.items():
            if values.dtype != expected[name].dtype or not values[:, 0].equal(expected[name]):
                raise SystemExit(f"The loaders give different values for {name}.")


def require_torchcodec() -> None:
    try:
        import torchcodec.decoders  # noqa: F401
    except (ImportError, OSError, RuntimeError):
        raise SystemExit("The peer needs FFmpeg's libraries: apt install ffmpeg") from None


def video_dataset(folder: Path) -> Path:
    """The dataset, in a folder that also gets an empty cache."""
    os.environ["ROBOWB_CACHE_DIR"] = str(folder / "cache")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    require_torchcodec()
    source = robowb.open_dataset(os.environ.get("DATA") or panning_scenes(folder / "scenes.h5"))
    root = source.convert(folder / "dataset", "lerobot", size=SIZE, codec="av1")
    (folder / "scenes.h5").unlink(missing_ok=True)
    os.sync()
    return root


def lerobots(root: Path) -> Any:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset("local/x", root=root, video_backend="torchcodec", return_uint8=True)


def race(
    loaders: Mapping[str, Loader], rounds: int = ROUNDS
) -> tuple[dict[str, list[float]], dict[str, int]]:
    """Each loader's samples a second in each round, and its best number of workers."""
    counts = sorted({0, cores(), cores() + 1})
    trials = {
        name: {count: round(samples_per_second(loader, count)) for count in counts}
        for name, loader in loaders.items()
    }
    print("samples a second, by workers:", trials)
    best = {name: max(trial, key=trial.__getitem__) for name, trial in trials.items()}
    timed = {k: functools.partial(samples_per_second, v, best[k]) for k, v in loaders.items()}
    return alternate(timed, rounds), best


def main(folder: Path) -> None:
    root = video_dataset(folder)
    began = time.perf_counter()
    cached = robowb.Windows(robowb.open_dataset(root))
    build_seconds = time.perf_counter() - began
    streamed = robowb.Windows(cached.episodes, cache=False)
    dataset = lerobots(root)
    check_same_work(dataset, cached, streamed)

    loaders = {"cached": ours(cached), "streamed": ours(streamed), "peer": theirs(dataset)}
    rates, best = race(loaders)
    rounds = {name: list(map(round, own)) for name, own in rates.items()}
    fast, slow, peer = (statistics.median(rates) for rates in rounds.values())
    figures = {"ours": fast, "peer": peer, "unit": "samples/s", "ratio": round(fast / peer, 1)}
    figures |= {"streamed": slow, "streamed_ratio": round(slow / peer, 2)}
    costs = {
        "frames": len(cached),
        "video_bytes": sum(file.stat().st_size for file in root.glob("videos/*/*/*")),
        "cache_bytes": sum(entry["bytes"] for entry in cache.entries(root)),
        "build_seconds": round(build_seconds, 1),
        "epochs_to_pay_off": round(build_seconds / (len(cached) * (1 / peer - 1 / fast)), 2),
    }
    print(json.dumps(figures | costs | {"workers": best, "cores": cores(), "rounds": rounds}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
