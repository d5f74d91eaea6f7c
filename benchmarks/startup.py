"""Seconds from the command to the first step: `robowb run` beside a minimal papermill notebook.

With one rank both train in the kernel. With two, the minimal notebook only starts torchrun on a
script, so its kernel never imports torch. Both take AdamW steps on the same line fit, and the time
is that of the second forward pass, when the first step is complete.
"""

import functools
import tempfile
import time
from pathlib import Path
from typing import Any

from _notebooks import timed, write_notebook
from _rounds import alternate, conclude, middle, spread

ROUNDS = 7
SHARED = """
import os, time, torch

def network():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1)

def error(model, x, step):
    loss = (model(x) - 1).square().mean()
    if step == 1 and os.environ.get("RANK", "0") == "0":
        with open("stepped", "w") as file:
            file.write(f"{time.time()} {loss.item():.5f}")
    return loss
"""
OURS = """
import robowb

class Line(robowb.Method):
    def train_data(self):
        return torch.ones(8, 4)

    def build_model(self):
        return network()

    def loss(self, model, x, step):
        return error(model, x, step.number)

run = robowb.fit(Line(), out="run", steps=2, batch_size=8, nproc=nproc, device="cpu")
"""
BARE = """
model = network()
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for step in range(2):
    optimizer.zero_grad()
    error(model, torch.ones(8, 4), step).backward()
    optimizer.step()
if "RANK" in os.environ:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""
LAUNCH = """
import subprocess, sys
torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
subprocess.run([*torchrun, f"--nproc-per-node={nproc}", "train.py"], check=True)
"""


def first_step(who: str, ranks: int) -> tuple[float, str]:
    """The seconds until the first step is done, and the loss after it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(SHARED + BARE)
        cell = SHARED + OURS if who == "ours" else SHARED + BARE if ranks == 1 else LAUNCH
        notebook = write_notebook(folder / "line.ipynb", f"nproc = {ranks}", cell)
        began = time.time()
        if who == "ours":
            timed("robowb", "run", notebook, folder=folder)
        else:
            timed("papermill", notebook, "out.ipynb", "--no-progress-bar", folder=folder)
        moment, loss = (folder / "stepped").read_text().split()
        return float(moment) - began, loss


def main() -> None:
    cases = dict[str, Any]()
    for ranks in (1, 2):
        contenders = {who: functools.partial(first_step, who, ranks) for who in ("ours", "peer")}
        runs = alternate(contenders, ROUNDS)
        if len(losses := {loss for own in runs.values() for _, loss in own}) > 1:
            raise SystemExit(f"The first steps end on different losses: {losses}.")
        found = {who: [seconds for seconds, _ in own] for who, own in runs.items()}
        found["more"] = [mine - other for mine, other in zip(*found.values(), strict=True)]
        print(
            f"{ranks} rank(s), seconds", *(f"  {k} {spread(v)}" for k, v in found.items()), sep="\n"
        )
        cases[f"{ranks} rank(s)"] = {label: middle(values) for label, values in found.items()}
    worst = max(cases.values(), key=lambda case: case["more"])
    conclude(worst["ours"], worst["peer"], "seconds", worst["peer"] / worst["ours"], cases=cases)


if __name__ == "__main__":
    main()
