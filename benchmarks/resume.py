"""Continuing a run early and late, and how long saving 100 million weights holds training up.

One notebook is trained to step 100 and to step 100,000. Each round continues a fresh copy of either
run with `robowb resume`, and takes the time at its second new forward pass.
"""

import functools
import shutil
import tempfile
import time
from pathlib import Path

from _notebooks import timed, write_notebook
from _rounds import alternate, conclude, middle, ratios, spread
from saving import compare_saving

STOPS = (100, 100_000)
ROUNDS = 9
CELL = """
import os, pathlib, time, torch, robowb

class Line(robowb.Method):
    def train_data(self):
        return torch.randn(50_000, 16, generator=torch.Generator().manual_seed(0))

    def build_model(self):
        return torch.nn.Linear(16, 1)

    def loss(self, model, x, step):
        if step.number == step.steps - 1:
            pathlib.Path(os.environ["STEPPED"]).write_text(f"{time.time()} {step.number}")
        return (model(x) - x[:, :1]).square().mean()

run = robowb.fit(Line(), out=out, steps=steps, device="cpu")
"""


def train(folder: Path, *arguments: object) -> tuple[float, int]:
    """The seconds until a command begins its last step, and that step's number."""
    began = time.time()
    stepped = folder / "stepped"
    timed("robowb", *arguments, folder=folder, env={"STEPPED": str(stepped)})
    moment, number = stepped.read_text().split()
    return float(moment) - began, int(number)


def resume(folder: Path, stop: int) -> float:
    shutil.rmtree(folder / "copy", ignore_errors=True)
    shutil.copytree(folder / str(stop), folder / "copy", symlinks=True)
    seconds, number = train(folder, "resume", "copy", "-p", "steps", stop + 2)
    if number != stop + 1:
        raise SystemExit(f"The run at step {stop} went on at step {number - 1}.")
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        notebook = write_notebook(folder / "line.ipynb", "steps = 1\nout = None", CELL)
        for stop in STOPS:
            train(folder, "run", notebook, "-p", "steps", stop, "-p", "out", folder / str(stop))
        copies = {f"at step {stop}": functools.partial(resume, folder, stop) for stop in STOPS}
        found = alternate(copies, ROUNDS)
    early, late = found.values()
    found["late to early"] = ratios(late, early)
    print("Seconds to the first new step")
    print(*(f"  {label:15} {spread(values)}" for label, values in found.items()), sep="\n")
    mine, theirs = compare_saving(100)
    resuming = {label: middle(values) for label, values in found.items()}
    conclude(mine, theirs, "seconds held for each checkpoint", theirs / mine, resuming=resuming)


if __name__ == "__main__":
    main()
