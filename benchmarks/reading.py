"""`robowb status` on 1,000 runs, and a log of a million rows read and plotted.

The runs are copies of a real one, in one sweep. The log has training and validation rows, NaN, and
steps that a restart has logged again. Its peer is `pandas.read_json` and a plain plot. Each time is
that of a new process, from its start to its end.
"""

import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RUNS = 1000
ROWS = 1_000_000
ROUNDS = 5
ROBOWB = str(Path(sys.executable).with_name("robowb"))
OURS = """
import sys, robowb
frame = robowb.read_metrics(sys.argv[1])
robowb.plot_metrics(frame).savefig(sys.argv[1] + ".png")
print(len(frame))
"""
PEER = """
import sys, pandas as pd, matplotlib.pyplot as plt
frame = pd.read_json(sys.argv[1], lines=True).drop_duplicates(["kind", "step"], keep="last")
for axis, name in zip(plt.subplots(1, 4)[1], ["loss", "lr", "grad_norm", "accuracy"]):
    for _, rows in frame.groupby("kind"):
        axis.plot(rows["step"], rows[name])
plt.savefig(sys.argv[1] + ".peer.png")
print(len(frame))
"""


def timed(*words: Any) -> tuple[float, str]:
    began = time.perf_counter()
    said = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - began, said


def write_runs(folder: Path) -> None:
    spec = folder.with_suffix(".yaml")
    spec.write_text("notebook: babyai\nparameters: {preset: smoke}\ngrid: {seed: [0]}")
    timed(ROBOWB, "sweep", spec, "--out", folder)
    # `status` opens none of these.
    bulk = shutil.ignore_patterns("*.safetensors", "*.ipynb", "media")
    for seed in range(1, RUNS):
        shutil.copytree(folder / "seed=0", folder / f"seed={seed}", ignore=bulk)


def write_log(file: Path) -> None:
    steps = [*range(ROWS // 2), *range(ROWS // 2 - 1000, ROWS - 1000)]
    with file.open("w") as log:
        for step in steps:
            loss = math.nan if step % 997 == 7 else 100 / (100 + step) + math.sin(step) ** 2 / 50
            row = {"step": step, "timestamp": 1.7e9 + step / 10, "loss": loss}
            if step % 1000 == 999:
                row |= {"kind": "validation", "accuracy": step / ROWS}
            else:
                row |= {"kind": "train", "lr": 1e-3 * (1 - step / ROWS), "grad_norm": 1 + loss}
            log.write(json.dumps(row) + "\n")


def spread(seconds: list[float]) -> dict[str, float]:
    figures = {"median": statistics.median(seconds), "least": min(seconds), "most": max(seconds)}
    return {name: round(value, 2) for name, value in figures.items()}


def main(folder: Path) -> None:
    write_runs(folder / "sweep")
    write_log(log := folder / "log.jsonl")
    status = []
    ours = []
    peer = []
    for _ in range(ROUNDS):
        status.append(timed(ROBOWB, "status", folder / "sweep"))
        ours.append(timed(sys.executable, "-c", OURS, log))
        peer.append(timed(sys.executable, "-c", PEER, log))
    if {said.count(" finished ") for _, said in status} != {RUNS}:
        raise SystemExit("status has not found every run.")
    if len(counts := {said for _, said in [*ours, *peer]}) != 1:
        raise SystemExit(f"The two sides kept different numbers of rows: {counts}")
    times = {"status": status, "ours": ours, "peer": peer}
    found = {name: spread([seconds for seconds, _ in own]) for name, own in times.items()}
    print(json.dumps(found))
    last = {name: found[name]["median"] for name in ("ours", "peer")}
    ratio = round(last["peer"] / last["ours"], 1)
    print(json.dumps(last | {"unit": "seconds to read and plot a million rows", "ratio": ratio}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
