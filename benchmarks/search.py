"""A search with early stopping beside a full grid, on BabyAI's `bp`, in training steps.

Both choose on the curve's seeds, and then train their winner with the same new seeds. The grid is a
search among choices that tries every combination and stops none. The search is repeated with
several seeds of its own.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from _rounds import conclude

import robowb

STEPS = 2000
RANGES = {"lr": (1e-4, 1.0), "input_scale": (0.02, 5.0)}
POINTS = 5
TRIALS = 14
REPEATS = 5
SEEDS = range(4)


def study(out: Path, seed: int, **search: Any) -> dict[str, Any]:
    """A search's winner, its result on new seeds, and the steps that its trials have taken."""
    parameters = {"steps": STEPS, "eval_every": STEPS // 5, "seed": seed, "device": "cpu"}
    parameters |= {"condition": "bp", "schedule": "cosine"}
    found = robowb.sweep(
        notebook="babyai",
        parameters=parameters,
        grid={"seed": SEEDS},
        metric="rollout_success",
        out=out,
        **search,
    )
    assert found
    (row,) = found.summary().to_dict("records")
    result = {name: round(row[name], 4) for name in ("mean", "mean_low", "mean_high")}
    return found.best | result | {"steps": int(found.trials["step"].sum())}


def main(folder: Path) -> None:
    axes = {k: [float(f"{v:.2g}") for v in np.geomspace(*own, POINTS)] for k, own in RANGES.items()}
    grid = study(folder / "grid", 1000, search=axes, trials=POINTS**2, early_stopping=False)
    # An interval that reaches down to chance would let any search pass.
    assert grid["mean"] - grid["mean_low"] < 0.05, grid
    print(f"grid: {grid}", flush=True)
    space = {name: {"low": low, "high": high, "log": True} for name, (low, high) in RANGES.items()}
    searches = []
    for seed in range(1001, 1001 + REPEATS):
        searches.append(study(folder / str(seed), seed, search=space, trials=TRIALS))
        print(f"search {seed}: {searches[-1]}", flush=True)
    steps = float(np.mean([own["steps"] for own in searches]))
    as_good = sum(own["mean"] >= grid["mean_low"] for own in searches)
    conclude(steps, grid["steps"], "steps", grid["steps"] / steps, as_good=f"{as_good}/{REPEATS}")


if __name__ == "__main__":
    # A folder as the argument keeps the runs, so that a stopped benchmark goes on.
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
