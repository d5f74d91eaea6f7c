"""The whole SDIL experiment: robowb beside a plain loop in torch and minigrid.

The experiment is training, then validation and 500 rollouts, each intact and lesioned. Both sides
read the same file, start from the same weights, take the same batches and have one thread. Imports
are not timed. The last line's ratio is for the original's defaults, the `reference` preset.

`preset` is robowb as it comes, which does more than the plain loop: a learning curve, diagnostics,
ten checkpoints, the shuffled-mission, idle, random and expert controls, and two animations.
"""

import functools
import math
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from _plain_babyai import Experiment
from _rounds import alternate, conclude, middle, ratios, spread

import robowb
from robowb.data.rng import epoch_order
from robowb.envs.babyai import Level
from robowb.methods.babyai.data import collect
from robowb.methods.babyai.evaluate import control_validation, greedy_policy
from robowb.methods.babyai.method import BabyAI
from robowb.methods.babyai.model import Network

ROUNDS = 5
SCORES = ("validation_accuracy", "lesion_validation_accuracy", "success", "lesion_success")


class Done(NamedTuple):
    seconds: float
    losses: list[float]
    scores: list[float]


class SameWork(BabyAI):
    def evaluate(self, model: Network, evaluation: robowb.Evaluation) -> dict[str, float]:
        if not evaluation.final:
            return {}
        policy = functools.partial(greedy_policy, model, self.facts["vocabulary"])
        played = robowb.roll_out(
            Level(self.facts["level"]),
            {"policy": policy(), "lesion": policy(lesion=True)},
            evaluation,
            episodes=len(self.demonstrations.rollout_seeds),
            controls=False,
            videos=0,
        )
        return played.metrics | control_validation(model, self.validation_data())


def ours(method: BabyAI, **options: Any) -> Done:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = robowb.fit(method, out=Path(folder, "run"), device="cpu", **options)
        seconds = time.perf_counter() - began
        result = run.result or {}
        losses = [row["train_loss"] for row in result["epoch_history"]]
    metrics = {name.replace("rollout_", ""): value for name, value in result["metrics"].items()}
    return Done(seconds, losses, [metrics[name] for name in SCORES])


def plain(file: Path, start: dict[str, torch.Tensor], size: int, steps: int, seed: int) -> Done:
    began = time.perf_counter()
    experiment = Experiment(file, start)
    rows = len(experiment.arrays["train_action"])
    cuts = range(size, rows, size)
    losses = experiment.train(
        np.split(epoch_order(seed, epoch, rows), cuts)[: steps - first]
        for epoch, first in enumerate(range(0, steps, len(cuts) + 1))
    )
    looks = (experiment.accuracy, experiment.success)
    scores = [look(lesion) for look in looks for lesion in (False, True)]
    return Done(time.perf_counter() - began, losses, scores)


def race(preset: str, file: Path) -> dict[str, list[float]]:
    own: dict[str, Any] = BabyAI.presets[preset]
    demonstrations = collect(own["level"], own["episodes"], own["validation_episodes"])
    demonstrations.write(file)
    epoch = math.ceil(len(demonstrations.train.action) / own["batch_size"])
    steps = own.get("steps") or own["epochs"] * epoch
    config = {"preset": preset, "data": str(file)}
    # This run also does the imports.
    first = robowb.fit(BabyAI(**config, eval_episodes=4), out=file.parent / preset, steps=1)
    lean = {"shards": 1, "eval_every": 0, "save_every": 0, "log_every": steps}
    work = (file, first.load(0).state_dict(), own["batch_size"], steps, own["seed"])
    contenders = {
        "ours": lambda: ours(SameWork(**config), **lean),
        "plain": lambda: plain(*work),
        "preset": lambda: ours(BabyAI(**config)),
    }
    runs = alternate(contenders, ROUNDS)
    expected = runs["plain"][0]
    for done in (*runs["ours"], *runs["preset"]):
        # Sums in another order drift apart over thousands of steps, but not within five epochs.
        begins_alike = np.allclose(done.losses[:5], expected.losses[:5], rtol=1e-3)
        if not (begins_alike and np.allclose(done.scores, expected.scores, atol=0.03)):
            raise SystemExit(f"The experiments differ:\n{done}\n{expected}")
    return {who: [done.seconds for done in own] for who, own in runs.items()}


def main() -> None:
    torch.set_num_threads(1)
    cases = {}
    for preset in ("reference", "cpu"):
        with tempfile.TemporaryDirectory() as folder:
            found = race(preset, Path(folder, "demonstrations.npz"))
        found |= {f"{who}_ratio": ratios(found["plain"], found[who]) for who in ("ours", "preset")}
        print(f"{preset}, seconds", *(f"  {k:12} {spread(v)}" for k, v in found.items()), sep="\n")
        cases[preset] = {label: middle(values) for label, values in found.items()}
    judged = cases["reference"]
    conclude(judged["ours"], judged["plain"], "seconds", judged["ours_ratio"], cases=cases)


if __name__ == "__main__":
    main()
