"""Steps a second: robowb with logging and guards, beside a bare torch loop and Lightning's Trainer.

The model is a perceptron of 200,000 weights, and the batch sets the length of a step. With two
ranks, each has that batch, and the peers use DistributedDataParallel. `loop.py 1` runs only the
steps of 1 ms.
"""

import contextlib
import math
import sys
import tempfile
from pathlib import Path

from _rounds import conclude, middle, ratios, spread
from _trainers import COMPARED_AT, batch_for, command
from _turns import rates, warmed_up

CONTENDERS = ("ours", "bare", "lightning", "deterministic")
ROUNDS = 9
#: For a step of so many milliseconds, each contender's turns in a round.
TURNS = {1: 8, 10: 20, 100: 40}


def race(size: int, ranks: int, turns: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        ready = {
            who: running.enter_context(
                warmed_up(command(who, size * ranks, ranks), Path(folder, who), COMPARED_AT)
            )
            for who in CONTENDERS
        }
        losses = {who: own.loss() for who, own in ready.items()}
        if not all(math.isclose(loss, losses["bare"], rel_tol=1e-4) for loss in losses.values()):
            raise SystemExit(f"The trainers do not reach the same loss: {losses}.")
        return rates(ready, ROUNDS, turns)


def main() -> None:
    cases = {}
    for milliseconds in map(int, sys.argv[1:] or TURNS):
        turns = TURNS[milliseconds]
        size = batch_for(milliseconds)
        for ranks in (1, 2):
            found = race(size, ranks, turns)
            name = f"{milliseconds} ms, {ranks} rank(s)"
            against = {
                "to_bare": ratios(found["ours"], found["bare"]),
                "to_lightning": ratios(found["ours"], found["lightning"]),
                "deterministic_to_ours": ratios(found["deterministic"], found["ours"]),
            }
            pairs = zip(found["ours"], found["bare"], strict=True)
            overhead = {"overhead_ms": [1000 / ours - 1000 / bare for ours, bare in pairs]}
            print(f"{name}, {size} samples each: steps a second, and ratios")
            for label, values in (found | against | overhead).items():
                print(f"  {label:22} {spread(values)}", flush=True)
            cases[name] = {k: middle(v) for k, v in (found | against | overhead).items()}
    worst = min(cases.values(), key=lambda case: case["to_bare"])
    conclude(worst["ours"], worst["bare"], "steps/s", worst["to_bare"], cases=cases)


if __name__ == "__main__":
    main()
