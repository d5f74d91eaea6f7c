"""Each rank's peak memory for a model of 200 million weights: `fsdp` beside data parallelism.

The peak is the most resident memory that a rank has had, less what it had before it built the
model. It covers the building, the steps, an evaluation and the checkpoints, with AdamW and an EMA.
The batch is so small that activations take next to nothing. An unsharded rank needs the same on
any number of ranks, so two are started, which fit into 16 GB.
"""

import atexit
import importlib
import math
import os
import re
import statistics
import tempfile
from pathlib import Path

import torch
from _rounds import conclude
from torch import Tensor, nn

import robowb

WIDTH = 2048
DEPTH = 24
#: A weight, its gradient, AdamW's two moments and the EMA.
BYTES_EACH = 20


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


class Deep(robowb.Method):
    folder: str

    def train_data(self) -> Tensor:
        return torch.randn(64, WIDTH)

    def validation_data(self) -> Tensor:
        return torch.randn(16, WIDTH)

    def build_model(self) -> nn.Module:
        if rank := os.environ.get("RANK"):
            # Code that torch imports late is no part of the model's state.
            for module in ("torch._dynamo", "torch.distributed.fsdp"):
                importlib.import_module(module)
            before = resident("VmRSS")
            file = Path(self.folder, f"peak_{rank}")
            atexit.register(lambda: file.write_text(str(resident("VmHWM") - before)))
        blocks = (
            nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
            )
            for _ in range(DEPTH)
        )
        return nn.Sequential(*blocks)

    def loss(self, model: nn.Module, batch: Tensor, step: robowb.Step) -> Tensor:
        return nn.functional.mse_loss(model(batch), batch)


def trained(nproc: int, fsdp: bool) -> tuple[list[float], list[dict[str, float]], int]:
    """Each rank's peak in GB, the run's rows, and the number of its weights."""
    with tempfile.TemporaryDirectory() as folder:
        run = robowb.fit(
            Deep(folder=folder),
            out=Path(folder, "run"),
            steps=4,
            batch_size=16,
            lr=1e-5,
            shards=4,
            clip=1.0,
            ema=0.9,
            device="cpu",
            nproc=nproc,
            fsdp=fsdp,
            log_every=1,
            eval_every=0,
            save_every=0,
            keep_last=1,
        )
        peaks = [int(Path(folder, f"peak_{rank}").read_text()) / 1e9 for rank in range(nproc)]
        return peaks, run.rows("train"), run.manifest["model"]["parameters"]


def main() -> None:
    sharded, ours, weights = trained(4, fsdp=True)
    unsharded, theirs, _ = trained(2, fsdp=False)
    for one, other in zip(ours, theirs, strict=True):
        if not math.isclose(one["loss"], other["loss"], rel_tol=1e-4):
            raise SystemExit(f"The runs do not have the same loss: {one} and {other}.")
    state = weights * BYTES_EACH / 1e9
    print(f"{weights:,} weights, whose state is {state:.2f} GB. Peak GB of each rank:")
    for name, peaks, rows in [("fsdp", sharded, ours), ("unsharded", unsharded, theirs)]:
        seconds = 1 / statistics.median(row["steps_per_second"] for row in rows)
        print(f"  {name:10} {', '.join(f'{peak:.2f}' for peak in peaks)}; {seconds:.1f} s a step")
    worst, best = max(sharded), min(unsharded)
    shares = {"of_unsharded": round(worst / best, 3), "of_state": round(worst / state, 3)}
    conclude(worst, best, "GB", best / worst, **shares)


if __name__ == "__main__":
    main()
