"""Wall time from the command to the saved policy: `robowb run` beside `lerobot-train`.

Both train the same network for whole epochs on the video dataset of the `loader` benchmark. Each
run starts with an empty cache and with the dataset out of the page cache. `lerobot-train` has
torchcodec, a fused optimiser, no normalising, and its best workers and threads. robowb has its
defaults. `end_to_end.py small 10` runs only that case.
"""

import functools
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from _notebooks import timed, write_notebook
from _rounds import alternate, conclude, middle, ratios, spread
from loader import BATCH, EPISODES, LENGTH, video_dataset
from safetensors.torch import load_file

import robowb
from robowb.base.processes import cores

EPOCH = EPISODES * LENGTH // BATCH
ROUNDS = 3
CASES = [("small", 1), ("large", 1), ("small", 10)]
CELL = f"""
import pathlib, time, robowb
from _policy import Network

class Cloning(robowb.Method):
    def train_data(self):
        began = time.perf_counter()
        windows = robowb.Windows(robowb.open_dataset(data))
        pathlib.Path("opened").write_text(str(time.perf_counter() - began))
        return windows

    def build_model(self):
        return Network(size)

    def loss(self, model, batch, step):
        (image,) = batch["images"].values()
        return model(image[:, 0], batch["state"][:, 0], batch["action"][:, 0])

run = robowb.fit(Cloning(), out="run", steps=steps, batch_size={BATCH}, device="cpu")
"""


class Trained(NamedTuple):
    seconds: float
    data_seconds: float
    seen: torch.Tensor


def evict(dataset: Path) -> None:
    os.sync()
    for file in filter(Path.is_file, dataset.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # type: ignore[attr-defined]


def ours(dataset: Path, size: str, steps: int) -> Trained:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parameters = f"data = {str(dataset)!r}\nsize = {size!r}\nsteps = {steps}"
        notebook = write_notebook(folder / "cloning.ipynb", parameters, CELL)
        evict(dataset)
        cache = {"ROBOWB_CACHE_DIR": str(folder / "cache")}
        seconds, _ = timed("robowb", "run", notebook, folder=folder, env=cache)
        run = robowb.Run(folder / "run")
        data = float((folder / "opened").read_text()) + run.metrics["seconds_data"].sum()
        weights = load_file(max(run.path.glob("checkpoints/step_*/model.safetensors")))
        return Trained(seconds, data, weights["seen"].clone())


def theirs(dataset: Path, size: str, steps: int, workers: int, threads: int) -> Trained:
    flags = {
        "policy.discover_packages_path": "_lerobot_plugin",
        "policy.type": "plain",
        "policy.size": size,
        "policy.device": "cpu",
        "policy.push_to_hub": "false",
        "dataset.repo_id": "local/scenes",
        "dataset.root": dataset,
        "dataset.video_backend": "torchcodec",
        "trackio.enable": "false",
        "output_dir": "run",
        "steps": steps,
        "batch_size": BATCH,
        "log_freq": 5,
        "num_workers": workers,
        "dataloader_multiprocessing_context": "fork",
    }
    with tempfile.TemporaryDirectory() as name:
        evict(dataset)
        env = {"HF_HOME": f"{name}/cache", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(threads)}
        arguments = [f"--{flag}={value}" for flag, value in flags.items()]
        seconds, said = timed("lerobot-train", *arguments, folder=Path(name), env=env)
        # Its log has the mean wait for a batch, and the time that it takes to make floats of it.
        data = 5 * sum(map(float, re.findall(r"(?:data|prep)_s:([\d.]+)", said)))
        weights = load_file(Path(name, "run/checkpoints/last/pretrained_model/model.safetensors"))
        return Trained(seconds, data, weights["network.seen"].clone())


def best_settings(dataset: Path, size: str) -> tuple[int, int]:
    """The workers and threads with which `lerobot-train` is fastest on a short run."""
    every = cores()
    steps = 100 if size == "small" else 20
    tried = {(0, every), (every // 2, every), (every, every), (every, 1), (every + 1, 1)}
    trials = {own: round(theirs(dataset, size, steps, *own).seconds, 1) for own in sorted(tried)}
    print(f"lerobot-train's seconds for {steps} {size} steps, by (workers, threads): {trials}")
    return min(trials, key=trials.__getitem__)


def main(folder: Path) -> None:
    dataset = video_dataset(folder)
    best = functools.cache(functools.partial(best_settings, dataset))
    cases = dict[str, Any]()
    for size, epochs in [(sys.argv[1], int(sys.argv[2]))] if sys.argv[1:] else CASES:
        work = (dataset, size, epochs * EPOCH)
        name = f"{size} policy, {epochs} epoch(s)"
        contenders = {
            "ours": functools.partial(ours, *work),
            "peer": functools.partial(theirs, *work, *best(size)),
        }
        runs = alternate(contenders, ROUNDS)
        for mine, other in zip(*runs.values(), strict=True):
            if not torch.allclose(mine.seen, other.seen, rtol=1e-6):
                raise SystemExit(f"The two saw different data: {mine.seen} and {other.seen}.")
        found = {who: [run.seconds for run in own] for who, own in runs.items()}
        found["ratio"] = ratios(found["peer"], found["ours"])
        for who, own in runs.items():
            found[f"{who}_data_share"] = [run.data_seconds / run.seconds for run in own]
        print(name, *(f"  {k:16} {spread(v)}" for k, v in found.items()), sep="\n", flush=True)
        cases[name] = {label: middle(values) for label, values in found.items()}
    judged = cases[name]
    conclude(judged["ours"], judged["peer"], "seconds", judged["ratio"], cases=cases)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
