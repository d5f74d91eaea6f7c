"""Two ranks beside one, and a long run beside a short one.

The ranks have one thread each, and share a global batch that takes one rank 200 ms. The peer is the
bare loop with DistributedDataParallel, which shows what this machine allows. The long run has ten
times the steps of the short one, under `robowb run`.
"""

import contextlib
import functools
import math
import tempfile
from pathlib import Path

from _notebooks import timed, write_notebook
from _rounds import alternate, conclude, middle, ratios, spread
from _trainers import COMPARED_AT, batch_for, command
from _turns import rates, warmed_up

import robowb

LENGTHS = (5_000, 50_000)
CELL = """
import pathlib, psutil, torch, robowb

class Regression(robowb.Method):
    def train_data(self):
        return torch.randn(4096, 32, generator=torch.Generator().manual_seed(0))

    def validation_data(self):
        return torch.randn(256, 32, generator=torch.Generator().manual_seed(1))

    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))

    def loss(self, model, x, step):
        if step.training and step.number == step.steps - 1:
            kernel = psutil.Process()
            held = kernel.memory_info().rss + kernel.parent().memory_info().rss
            pathlib.Path("memory").write_text(str(held))
        return (model(x) - x[:, :1].sin()).square().mean()

run = robowb.fit(Regression(), out="run", steps=steps, threads=1, log_every=50, device="cpu")
"""


def speedups() -> dict[str, list[float]]:
    """For robowb and the bare loop, the steps a second of two ranks over those of one."""
    size = 2 * batch_for(100)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        ready = {
            f"{who} {ranks}": running.enter_context(
                warmed_up(command(who, size, ranks), Path(folder, f"{who}_{ranks}"), COMPARED_AT)
            )
            for who in ("ours", "bare")
            for ranks in (1, 2)
        }
        # Rank 0 of two reports the loss of its half of the batch, which is close.
        losses = [own.loss() for own in ready.values()]
        if not all(math.isclose(loss, losses[0], rel_tol=0.05) for loss in losses):
            raise SystemExit(f"The trainers do not reach the same loss: {losses}.")
        found = rates(ready, rounds=9, turns=30)
    return {who: ratios(found[f"{who} 2"], found[f"{who} 1"]) for who in ("ours", "bare")}


def costs(steps: int) -> dict[str, float]:
    """What a run of this length takes. The memory is the kernel's and the command's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        notebook = write_notebook(folder / "regression.ipynb", f"steps = {steps}", CELL)
        timed("robowb", "run", notebook, folder=folder)
        run = robowb.Run(folder / "run")
        executed = run.path / "notebook.ipynb"
        return {
            "seconds": (run.result or {})["seconds"]["total"],
            "megabytes at the last step": int((folder / "memory").read_text()) / 1e6,
            "kilobytes of the notebook": executed.stat().st_size / 1e3,
        }


def main() -> None:
    gains = speedups()
    print("Two ranks over one", *(f"  {k} {spread(v)}" for k, v in gains.items()), sep="\n")
    short, long = alternate({str(n): functools.partial(costs, n) for n in LENGTHS}, 3).values()
    growth = {}
    for label in short[0]:
        before, after = ([own[label] for own in runs] for runs in (short, long))
        growth[label] = middle(ratios(after, before))
        print(f"{label}: {spread(before)}, and at ten times the steps {spread(after)}")
    mine, theirs = map(middle, gains.values())
    conclude(mine, theirs, "times one rank", mine / theirs, at_ten_times_the_steps=growth)


if __name__ == "__main__":
    main()
