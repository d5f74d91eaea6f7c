"""A masked loss with 8 micro-batches on one rank, beside a bare loop that accumulates gradients.

The model and the turns are those of `loop`. The bare loop counts the mask over the whole batch
before it starts, so it runs each micro-batch once. In the last case the loss also has a plain mean.
"""

import contextlib
import math
import sys
import tempfile
from pathlib import Path

import torch
from _rounds import conclude, middle, ratios, spread
from _trainers import COMPARED_AT, LOG_EVERY, Regression, Ticks, batch_for, batches, network
from _turns import rates, warmed_up
from torch import Tensor, nn

import robowb

SHARDS = 8
ROUNDS = 5
TURNS = 25
#: The milliseconds of a micro-batch, and the weight of the second term.
CASES = {"10 ms": (10, 0.0), "2 ms": (2, 0.0), "10 ms, with a mean": (10, 0.1)}


def counted(x: Tensor) -> Tensor:
    return x[:, :8] > -0.5


def masked_error(predicted: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ((predicted - y).square() * counted(x)).sum()


class Masked(Regression):
    penalty: float
    _noted = 0

    def loss(  # type: ignore[override]
        self, model: nn.Module, batch: tuple[Tensor, Tensor], step: robowb.Step
    ) -> dict[str, robowb.Term]:
        predicted = model(batch[0])
        error = masked_error(predicted, *batch)
        terms = {"error": robowb.Term(error, counted(batch[0]).sum())}
        if self.penalty:
            terms["size"] = robowb.Term(predicted.square().mean(), weight=self.penalty)
        # Once in a hundred steps, robowb runs a micro-batch twice.
        if step.shard == 0 and step.number > self._noted:
            self._noted = step.number
            self._ticks.note(step.number, error)
        return terms


def bare(size: int, penalty: float) -> None:
    model = network()
    ticks = Ticks()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step, (x, y) in enumerate(batches(size, 1)):
        optimizer.zero_grad()
        count = counted(x).sum()
        for shard, part in enumerate(zip(x.chunk(SHARDS), y.chunk(SHARDS), strict=True)):
            predicted = model(part[0])
            loss = (error := masked_error(predicted, *part)) / count
            if penalty:
                loss = loss + predicted.square().mean() * (penalty / SHARDS)
            loss.backward()
            if shard == 0:
                ticks.note(step, error)
        optimizer.step()
        if step % LOG_EVERY == 0:
            print(step, loss.item(), flush=True)


def train(who: str, size: int, penalty: float) -> None:
    torch.set_num_threads(1)
    if who == "bare":
        bare(size, penalty)
    options = {"steps": 10**9, "shards": SHARDS, "threads": 1, "log_every": LOG_EVERY}
    robowb.fit(Masked(penalty=penalty), out="run", batch_size=size, device="cpu", **options)


def race(size: int, penalty: float) -> dict[str, list[float]]:
    program = [sys.executable, str(Path(__file__).resolve())]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        ready = {
            who: running.enter_context(
                warmed_up([*program, who, str(size), str(penalty)], Path(folder, who), COMPARED_AT)
            )
            for who in ("ours", "bare")
        }
        if not math.isclose(*(losses := [own.loss() for own in ready.values()]), rel_tol=1e-4):
            raise SystemExit(f"The two do not reach the same loss: {losses}.")
        return rates(ready, ROUNDS, TURNS)


def main() -> None:
    cases = {}
    for name, (milliseconds, penalty) in CASES.items():
        found = race(SHARDS * batch_for(milliseconds), penalty)
        found["ratio"] = ratios(found["ours"], found["bare"])
        print(name, *(f"  {k:6} {spread(v)}" for k, v in found.items()), sep="\n", flush=True)
        cases[name] = {label: middle(values) for label, values in found.items()}
    judged = cases["10 ms"]
    conclude(judged["ours"], judged["bare"], "steps/s", judged["ratio"], cases=cases)


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
    else:
        main()
