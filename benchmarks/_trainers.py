"""One model, trained without end by robowb, by a bare loop or by Lightning.

Usage: _trainers.py WHO BATCH RANKS. All take the same batches, use fused AdamW and one thread for
each rank, and log the loss every 10 steps. Only robowb has guards.
"""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from _turns import STEADY
from torch import Tensor, nn

import robowb
from robowb.data.rng import stream_indices

WIDTH = 256
ROWS = 65_536
LOG_EVERY = 10
COMPARED_AT = 12
DDP: dict[str, Any] = {"gradient_as_bucket_view": True}


def network() -> nn.Module:
    torch.manual_seed(0)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 8))


def samples() -> tuple[Tensor, Tensor]:
    x = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    return x, x[:, :8].sin()


class Ticks:
    """Rank 0's note of each step, for the process that times it."""

    def __init__(self) -> None:
        first = os.environ.get("RANK", "0") == "0"
        self._file = os.open("ticks" if first else os.devnull, os.O_WRONLY | os.O_APPEND)

    def note(self, step: int, loss: Tensor) -> None:
        """Count a step. robowb's probe also takes the loss of step 0, before training."""
        if step:
            compared = loss.item() if step == COMPARED_AT else ""
            os.write(self._file, f"{time.perf_counter()} {compared}\n".encode())

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor], step: int) -> Tensor:
        self.note(step, loss := nn.functional.mse_loss(model(batch[0]), batch[1]))
        return loss


class Regression(robowb.Method):
    def prepare(self) -> None:
        self._ticks = Ticks()

    def train_data(self) -> tuple[Tensor, Tensor]:
        return samples()

    def build_model(self) -> nn.Module:
        return network()

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor], step: robowb.Step) -> Tensor:
        return self._ticks.loss(model, batch, step.number)


def batches(size: int, ranks: int) -> Iterator[tuple[Tensor, Tensor]]:
    (x, y) = samples()
    rank = int(os.environ.get("RANK", 0))
    for step in itertools.count():
        rows = torch.from_numpy(stream_indices(0, step, size, ROWS)).chunk(ranks)[rank]
        yield x.index_select(0, rows), y.index_select(0, rows)


def bare(size: int, ranks: int) -> None:
    model = network()
    ticks = Ticks()
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model, **DDP)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step, batch in enumerate(batches(size, ranks)):
        optimizer.zero_grad()
        (loss := ticks.loss(model, batch, step)).backward()
        optimizer.step()
        if step % LOG_EVERY == 0:
            print(step, loss.item(), flush=True)


def lightning(size: int, ranks: int) -> None:
    import lightning as L

    class Module(L.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = network()
            self.ticks = Ticks()

        def training_step(self, batch: tuple[Tensor, Tensor], step: int) -> Tensor:
            loss = self.ticks.loss(self.model, batch, step)
            if (step + 1) % LOG_EVERY == 0:
                self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), fused=True)

    L.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=L.pytorch.strategies.DDPStrategy(**DDP) if ranks > 1 else "auto",
        max_epochs=1,
        logger=L.pytorch.loggers.CSVLogger("."),
        log_every_n_steps=LOG_EVERY,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    ).fit(Module(), batches(size, ranks))


def command(who: str, size: int, ranks: int) -> list[str]:
    """What starts a trainer on a global batch of `size`."""
    launched = ranks > 1 and who in ("bare", "lightning")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] * launched
    return [sys.executable, *launcher, str(Path(__file__).resolve()), who, str(size), str(ranks)]


def batch_for(milliseconds: float) -> int:
    """The samples with which a bare step on one thread takes this long."""
    said = subprocess.check_output(
        command("calibrate", round(milliseconds * 1000), 1), env=os.environ | STEADY
    )
    return int(said)


def calibrate(microseconds: int) -> None:
    model = network()
    size = 64
    (x, y) = samples()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(6):
        times = []
        for _ in range(max(9, 500_000 // microseconds)):
            began = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[:size].clone()), y[:size]).backward()
            optimizer.step()
            times.append(time.perf_counter() - began)
        size = max(2, min(ROWS // 2, round(size * microseconds / 1e6 / statistics.median(times))))
    print(size)


if __name__ == "__main__":
    who = sys.argv[1]
    size = int(sys.argv[2])
    ranks = int(sys.argv[3])
    torch.set_num_threads(1)
    if who == "calibrate":
        calibrate(size)
    elif who in ("bare", "lightning"):
        {"bare": bare, "lightning": lightning}[who](size, ranks)
    else:
        robowb.fit(
            Regression(),
            out="run",
            steps=10**9,
            batch_size=size,
            nproc=ranks,
            threads=1,
            device="cpu",
            log_every=LOG_EVERY,
            deterministic=who == "deterministic",
        )
