"""Seconds for a training step of the transition encoder, with DINOv2's features cached and live.

Both sides are the same method on the same batches, with the published network and DINOv2's real
weights. The peer has no room in its cache, so it decodes and encodes every kept frame of each
batch, as the published training does. Their losses are checked to agree at every step. The
data is `tabletop`, or the dataset that `DATA=PATH` names.
"""

import json
import os
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import torch

import robowb
from robowb.base.processes import cores
from robowb.base.signals import StopRequest
from robowb.engine.devices import torch_settings
from robowb.engine.distributed import Ranks
from robowb.engine.method_data import PreparedMethod
from robowb.engine.step import Learner
from robowb.experiment.preflight import options_for_machine
from robowb.methods.cte import CTE

EPISODES = 32
BATCH = 8
ROUNDS = 5
TOLERANCE = 1e-3


class Side:
    """A method that is trained one step at a time."""

    def __init__(self, data: str, budget_gb: str, options: Any, device: torch.device) -> None:
        published: dict[str, Any] = {"preset": "reference", "action_convention": "quantile"}
        method = CTE(**published, data=data, encoder="dinov2", validation=0, standardize=False)
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, ROBOWB_CACHE_DIR=cache, ROBOWB_CACHE_BUDGET_GB=budget_gb),
        ):
            method.frame_encoder(None)
            began = time.perf_counter()
            self.prepared = PreparedMethod(method)
            self.preparing = time.perf_counter() - began
        self.samples: Any = self.prepared.train.data
        self.learner = Learner(self.prepared, options, Ranks(device))
        self.batches = self.learner.training_batches(0)
        self.done = 0

    def step(self) -> tuple[float, float]:
        """The next step's seconds, its data included, and its loss."""
        began = time.perf_counter()
        step = self.learner.step_at(self.done)
        loss = self.learner.update(step, next(self.batches), StopRequest())["loss"]
        self.done += 1
        return time.perf_counter() - began, loss


def main() -> None:
    data = os.environ.get("DATA")
    if not data:
        env = robowb.make_env("tabletop", body="arm3", cameras=["overhead"], size=112)
        data = str(robowb.collect(env, EPISODES).path)
    chosen = {"batch_size": BATCH, "shards": 1, "lr": 1e-4, "clip": 1.0, "launcher": "kernel"}
    options = options_for_machine(chosen)
    with torch_settings(options) as device:
        sides = {
            "ours": Side(data, "100", options, device),
            "peer": Side(data, "0", options, device),
        }
        assert [bool(side.samples.whole.features.stored) for side in sides.values()] == [
            True,
            False,
        ]
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        apart = 0.0
        for number in range(1 + ROUNDS):
            losses = []
            for name in list(sides)[:: -1 if number % 2 else 1]:
                took, loss = sides[name].step()
                losses.append(loss)
                # The first step also chooses kernels.
                seconds[name] += [took] * bool(number)
            apart = max(apart, abs(losses[0] / losses[1] - 1))
            assert apart < TOLERANCE, f"At step {number} the losses are {losses}."
            print(f"step {number}: losses {losses[0]:.6f} and {losses[1]:.6f}", flush=True)

    ours, peer = (statistics.median(seconds[name]) for name in sides)
    filling = sides["ours"].preparing - sides["peer"].preparing
    result = {
        "ours": round(ours, 3),
        "peer": round(peer, 3),
        "unit": "seconds a step",
        "ratio": round(peer / ours, 2),
        "ranges": {name: [round(min(s), 3), round(max(s), 3)] for name, s in seconds.items()},
        "losses_apart": apart,
        "kept_frames": int(sides["ours"].samples.whole.kept.sum()),
        "filling_seconds": round(filling, 1),
        "device": str(device),
        "cores": cores(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
