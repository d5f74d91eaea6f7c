"""Seconds for `fit` to find a finished run, beside the least that any such check must do.

The peer runs the data hooks, builds the model, and asks the file system about each of the data's
files. The cases are the README's example, and a torch dataset of 100,000 small files.
"""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _rounds import alternate, conclude, middle, spread
from torch import Tensor, nn
from torch.utils.data import Dataset

import robowb

ROUNDS = 5
FILES = 100_000


class Sine(robowb.Method):
    def train_data(self) -> Any:
        x = 6 * torch.rand(1024, 1) - 3
        return x, x.sin()

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))

    def loss(self, model: nn.Module, batch: list[Tensor], step: robowb.Step) -> Any:
        return (model(batch[0]) - batch[1]).square().mean()


class Files(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self) -> None:
        self.names = sorted(os.listdir("samples"))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x = torch.from_numpy(np.load(f"samples/{self.names[index]}"))
        return x, x.sin()


class FromFiles(Sine):
    def train_data(self) -> Files:
        return Files()


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        work()
    return time.perf_counter() - began


def race(method: Sine) -> dict[str, float]:
    def ours() -> None:
        if len(robowb.fit(method, steps=500, device="cpu").manifest["launches"]) > 1:
            raise SystemExit("The finished run was launched again.")

    def peer() -> None:
        method.build_model()
        for name in getattr(method.train_data(), "names", ()):
            os.stat(f"samples/{name}")

    first = seconds(ours)
    found = alternate({"ours": lambda: seconds(ours), "peer": lambda: seconds(peer)}, ROUNDS)
    print(type(method).__name__, *(f"  {k} {spread(v)}" for k, v in found.items()), sep="\n")
    return {"first_fit": round(first, 2)} | {who: middle(own) for who, own in found.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["ROBOWB_CACHE_DIR"] = f"{folder}/cache"
        Path("samples").mkdir()
        for index in range(FILES):
            np.save(f"samples/{index}.npy", np.full(1, index / FILES, np.float32))
        cases = {"readme": race(Sine()), "files": race(FromFiles())}
    ours = cases["files"]["ours"]
    peer = cases["files"]["peer"]
    conclude(ours, peer, "seconds", peer / ours, cases=cases)


if __name__ == "__main__":
    main()
