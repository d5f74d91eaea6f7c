"""The training loop's speed on a device, beside a bare loop with the same model and batches."""

import math
import statistics
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import robowb
from robowb.data.rng import stream_indices

ROWS = 16_384
BATCH = 256
LOG_EVERY = 50
STEPS = 6 * LOG_EVERY


class Regression(robowb.Method):
    width: int

    def train_data(self) -> Tensor:
        return torch.randn(ROWS, 64, generator=torch.Generator().manual_seed(0))

    def build_model(self) -> nn.Module:
        torch.manual_seed(0)
        hidden = [own for _ in range(6) for own in (nn.Linear(self.width, self.width), nn.GELU())]
        return nn.Sequential(nn.Linear(64, self.width), *hidden, nn.Linear(self.width, 64))

    def loss(self, model: nn.Module, batch: Tensor, step: robowb.Step | None) -> Tensor:
        return nn.functional.mse_loss(model(batch), batch.sin())


def bare(method: Regression, device: str) -> list[tuple[float, float]]:
    """The steps a second and the mean loss of each interval."""
    model = method.build_model().to(device)
    optimizer = method.build_optimizer(model, 1e-4)
    data = method.train_data()
    rows = []
    for first in range(0, STEPS, LOG_EVERY):
        began = time.perf_counter()
        total = torch.zeros((), device=device)
        for step in range(first, first + LOG_EVERY):
            batch = data.index_select(0, torch.from_numpy(stream_indices(0, step, BATCH, ROWS)))
            batch = batch.pin_memory().to(device, non_blocking=True) if device != "cpu" else batch
            optimizer.zero_grad()
            (loss := method.loss(model, batch, None)).backward()
            optimizer.step()
            total += loss.detach()
        mean = total.item() / LOG_EVERY
        rows.append((LOG_EVERY / (time.perf_counter() - began), mean))
    return rows


def beside_a_bare_loop(device: str, folder: Path) -> tuple[float, float]:
    """The steps a second of `fit` and of the bare loop, after a first interval to warm up."""
    method = Regression(width=128 if device == "cpu" else 2048)
    theirs = bare(method, device)
    rarely = {"log_every": LOG_EVERY, "eval_every": 0, "save_every": 0}
    run = robowb.fit(
        method, out=folder / "run", steps=STEPS, batch_size=BATCH, lr=1e-4, device=device, **rarely
    )
    ours = [(row["steps_per_second"], row["loss"]) for row in run.rows("train")]
    if not math.isclose(ours[0][1], theirs[0][1], rel_tol=1e-3):
        raise RuntimeError(f"The loops' losses differ: {ours[0][1]} and {theirs[0][1]}.")
    return statistics.median(r for r, _ in ours[1:]), statistics.median(r for r, _ in theirs[1:])
