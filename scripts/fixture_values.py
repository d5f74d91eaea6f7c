"""What a user gets from the things that `store_fixtures.py` has made in the working directory.

That script records these values, and the tests ask a later robowb for them again.
"""

import functools
import json
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

import robowb
from robowb.base.files import digest


def weights_digest(model: torch.nn.Module) -> str:
    tensors = filter(torch.is_tensor, model.state_dict().values())
    return digest(sorted(digest(tensor.to(torch.float64).numpy()) for tensor in tensors))


def of_run(path: Path) -> dict[str, Any]:
    run = robowb.Run(path, trust=True)
    return {
        "weights": weights_digest(run.load()),
        "rows": len(run.metrics),
        "checkpoints": run.checkpoints,
        "metrics": (run.result or {})["metrics"],
    }


def observed() -> dict[str, Any]:
    """The values in `expected.json`, which must come back exactly."""
    runs = [Path("run"), *sorted(Path("methods").iterdir())]
    found: dict[str, Any] = {str(path): of_run(path) for path in runs}
    windows = robowb.Windows(robowb.open_dataset("dataset"), size=8)
    found["frames"] = digest(windows.take(range(len(windows)))["images"]["pixels"].numpy())
    found["sweep"] = robowb.compare("sweep").results["value"].tolist()
    return found


def of_policy(path: str, *columns: str) -> dict[str, Any]:
    """A policy's actions along a recorded episode. `columns` are given the episode's goal."""
    policy: Any = robowb.load_policy(path, trust=True)
    episode = robowb.open_dataset("dataset")[0]
    cameras = list(policy.spec.cameras)
    policy.reset(seed=0)
    actions = []
    for step, frame in enumerate(episode.frames(steps=[0, 1, 2])):
        images = dict.fromkeys(cameras, frame)
        seen = {"images": images, "state": episode.state[step], "task": episode.task}
        seen |= dict.fromkeys(columns, episode["goal"][step])
        actions.append(policy.select_action(seen).tolist())
    return {
        "actions": actions,
        "cameras": cameras,
        "execute": policy.execute,
        "fps": policy.spec.fps,
    }


def of_world_model(path: str) -> list[Any]:
    from robowb.methods.world_model import load_lewm

    model = load_lewm(path)
    episode = robowb.open_dataset("dataset")[0]
    with torch.no_grad():
        return list(model.predict(episode.frames(steps=[0])[0], episode.action[:10]).tolist())


def of_dataset(path: str) -> dict[str, Any]:
    episodes = robowb.open_dataset(path)
    return {
        "lengths": [len(episode) for episode in episodes],
        "tasks": [episode.task for episode in episodes],
        "pieces": episodes.pieces,
        "fps": episodes.fps,
        "frames": digest(np.concatenate([episode.frames() for episode in episodes])),
        **{name: digest(episodes.values(name)) for name in ("state", "action", "speed")},
    }


def _results(study: robowb.Comparison, metric: str) -> list[float]:
    return list(study.results["value"][study.results["metric"] == metric])


def of_rollouts(path: str) -> dict[str, Any]:
    rollouts = robowb.Rollouts.read(path)
    columns = ("policy", "seed", "success", "steps", "max_reward", "note")
    return {
        "rows": [[row.get(name) for name in columns] for row in rollouts.records],
        "compared": _results(robowb.compare(path), "success"),
    }


def of_search(path: str) -> dict[str, Any]:
    study = robowb.compare(path)
    return {
        "best": study.best,
        "trials": study.trials[["lr", "state", "value"]].to_numpy().tolist(),
        "winner": _results(study, "error"),
    }


def of_pack(path: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
        (run,) = robowb.list_runs(Path(folder, Path(path).stem))["run"]
        return of_run(Path(run))


def of_codes(path: str) -> dict[str, Any]:
    table = pq.read_table(path)
    about = json.loads(table.schema.metadata[b"robowb"])
    return {"rows": len(table), "width": about["code_width"], "first": table.to_pylist()[0]}


def of_evaluations(path: str) -> list[Any]:
    return list(robowb.Run(path, trust=True).evaluate_all().to_dict("records"))


def of_training(run: robowb.Run) -> dict[str, Any]:
    """Where training has led: its curve, which shows the method's state, and the EMA's weights."""
    weights = run.load().state_dict()
    return {
        "losses": [row["loss"] for row in run.rows("train")],
        "weights": {name: tensor.tolist() for name, tensor in weights.items()},
    }


#: For each value in `values.json`, what reads it. Floats may differ between processors.
READINGS: dict[str, Callable[[], Any]] = {
    name: functools.partial(read, name, *more)
    for name, read, *more in list[Any](
        [
            ("own/dagger", of_policy),
            ("methods/imitation", of_policy),
            ("methods/lerobot", of_policy, "environment_state"),
            ("policies/dagger", of_policy),
            ("policies/imitation", of_policy),
            ("policies/lerobot", of_policy, "environment_state"),
            ("policies/vla", of_policy),
            ("policies/world_model", of_world_model),
            ("edited/hdf5", of_dataset),
            ("edited/lerobot", of_dataset),
            ("edited/webdataset", of_dataset),
            ("played", of_rollouts),
            ("trials", of_rollouts),
            ("search", of_search),
            ("pack.zip", of_pack),
            ("codes.parquet", of_codes),
            ("run", of_evaluations),
        ]
    )
}
