"""Steps a second: robowb with logging and guards, beside a bare torch loop and Lightning's Trainer.

The model is a perceptron of 200,000 weights, and the batch sets the length of a step. With two
ranks, each has that batch, and the peers use DistributedDataParallel.
"""

import contextlib
import functools
import math
import tempfile
from pathlib import Path

from _rounds import alternate, conclude, middle, ratios, spread
from _trainers import COMPARED_AT, batch_for, command
from _turns import warmed_up

CONTENDERS, ROUNDS = ("ours", "bare", "lightning", "deterministic"), 16
#: For a step of so many milliseconds, the seconds of a turn.
TURNS = {1: 0.5, 10: 1.0, 100: 1.6}


def race(size: int, ranks: int, seconds: float) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        ready = {
            who: running.enter_context(
                warmed_up(command(who, size * ranks, ranks), Path(folder, who), COMPARED_AT)
            )
            for who in CONTENDERS
        }
        losses = {who: own.ticks()[COMPARED_AT][1] for who, own in ready.items()}
        if not all(math.isclose(loss, losses["bare"], rel_tol=1e-4) for loss in losses.values()):
            raise SystemExit(f"The trainers do not reach the same loss: {losses}.")
        turns = {k: functools.partial(own.steps_per_second, seconds) for k, own in ready.items()}
        return alternate(turns, ROUNDS)


def main() -> None:
    cases = {}
    for milliseconds, seconds in TURNS.items():
        size = batch_for(milliseconds)
        for ranks in (1, 2):
            rates, name = race(size, ranks, seconds), f"{milliseconds} ms, {ranks} rank(s)"
            against = {
                "to_bare": ratios(rates["ours"], rates["bare"]),
                "to_lightning": ratios(rates["ours"], rates["lightning"]),
                "deterministic_to_ours": ratios(rates["deterministic"], rates["ours"]),
            }
            pairs = zip(rates["ours"], rates["bare"], strict=True)
            overhead = {"overhead_ms": [1000 / ours - 1000 / bare for ours, bare in pairs]}
            print(f"{name}, {size} samples each: steps a second, and ratios")
            for label, values in (rates | against | overhead).items():
                print(f"  {label:22} {spread(values)}", flush=True)
            cases[name] = {k: middle(v) for k, v in (rates | against | overhead).items()}
    judged = [case for name, case in cases.items() if not name.startswith("1 ms")]
    worst = min(judged, key=lambda case: case["to_bare"])
    conclude(worst["ours"], worst["bare"], "steps/s", worst["to_bare"], cases=cases)


if __name__ == "__main__":
    main()
