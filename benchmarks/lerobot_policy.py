"""Wall time from the command to the saved policy: ACT under `robowb run` and `lerobot-train`.

Both train on one AV1 dataset, with LeRobot's batch size, in float32, with a fused optimiser and a
ResNet from random weights. Each run starts with an empty cache, and with the dataset out of the
page cache. `lerobot-train` has torchcodec, and its best workers and threads. robowb has its
defaults. The two draw other weights and batches, so their losses must only be near each other.
"""

import functools
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from _notebooks import timed
from _rounds import alternate, conclude, middle, ratios, spread
from end_to_end import evict
from loader import LENGTH, panning_scenes, require_torchcodec
from safetensors.torch import load_file

import robowb
from robowb.base.processes import cores

EPISODES = 4
SIZE = 96
BATCH = 8
EPOCH = EPISODES * LENGTH // BATCH
ROUNDS = int(os.environ.get("ROUNDS", 3))
USUAL: dict[str, Any] = {"pretrained_backbone_weights": None, "optimizer_fused": True}
SMALL = {"dim_model": 64, "n_heads": 4, "dim_feedforward": 128, "n_encoder_layers": 1}
SMALL |= {"n_vae_encoder_layers": 1, "chunk_size": 16, "n_action_steps": 16}
CASES = {"default": (USUAL, EPOCH), "small": (USUAL | SMALL, 6 * EPOCH)}


class Trained(NamedTuple):
    seconds: float
    step_seconds: float
    data_seconds: float
    loss: float
    weights: int


def _weights(file: Path) -> int:
    return sum(tensor.numel() for tensor in load_file(file).values())


def ours(dataset: Path, options: dict[str, Any], steps: int) -> Trained:
    words = ["-p", "data", dataset, "-p", "policy_options", json.dumps(options)]
    words += ["-p", "steps", steps, "-p", "log_every", 10, "-p", "device", "cpu", "--out", "run"]
    with tempfile.TemporaryDirectory() as name:
        evict(dataset)
        cache = {"ROBOWB_CACHE_DIR": f"{name}/cache"}
        seconds, _ = timed("robowb", "run", "lerobot", *words, folder=Path(name), env=cache)
        run = robowb.Run(Path(name, "run"))
        assert run.result
        spent = run.result["seconds"]
        weights = _weights(max(run.path.glob("checkpoints/step_*/model.safetensors")))
        loss = middle([row["loss"] for row in run.rows("train")[-3:]])
        return Trained(seconds, spent["training"], spent["data"], loss, weights)


def theirs(
    dataset: Path, options: dict[str, Any], steps: int, workers: int, threads: int
) -> Trained:
    flags: dict[str, Any] = {f"policy.{name}": json.dumps(own) for name, own in options.items()}
    flags |= {"policy.type": "act", "policy.device": "cpu", "policy.push_to_hub": "false"}
    flags |= {"dataset.repo_id": "local/scenes", "dataset.root": dataset}
    flags |= {"dataset.video_backend": "torchcodec", "trackio.enable": "false"}
    flags |= {"output_dir": "run", "steps": steps, "batch_size": BATCH, "log_freq": 10}
    flags |= {"num_workers": workers, "dataloader_multiprocessing_context": "fork"}
    with tempfile.TemporaryDirectory() as name:
        evict(dataset)
        env = {"HF_HOME": f"{name}/cache", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(threads)}
        arguments = [f"--{flag}={value}" for flag, value in flags.items()]
        seconds, said = timed("lerobot-train", *arguments, folder=Path(name), env=env)

        def logged(key: str) -> list[float]:
            return list(map(float, re.findall(rf"(?<!\w){key}:([\d.]+)", said)))

        weights = _weights(Path(name, "run/checkpoints/last/pretrained_model/model.safetensors"))
        stepping, waiting = (10 * sum(logged(key)) for key in ("step_s", "data_s"))
        return Trained(seconds, stepping, waiting, middle(logged("loss")[-3:]), weights)


def best_settings(dataset: Path) -> tuple[int, int]:
    """The workers and threads with which `lerobot-train` takes the small policy's steps fastest."""
    tried = sorted({(0, cores()), (1, cores()), (cores(), cores())})
    trials = {own: theirs(dataset, CASES["small"][0], 60, *own).step_seconds for own in tried}
    print(f"lerobot-train's seconds for 60 small steps, by (workers, threads): {trials}")
    return min(trials, key=trials.__getitem__)


def main(folder: Path) -> None:
    require_torchcodec()
    os.environ["ROBOWB_CACHE_DIR"] = str(folder / "cache")
    scenes = robowb.open_dataset(panning_scenes(folder / "scenes.h5"), episodes=range(EPISODES))
    dataset = scenes.convert(folder / "dataset", "lerobot", size=SIZE, codec="av1")
    (folder / "scenes.h5").unlink()
    best = best_settings(dataset)
    cases = dict[str, Any]()
    for name, work in CASES.items():
        contenders = {
            "ours": functools.partial(ours, dataset, *work),
            "peer": functools.partial(theirs, dataset, *work, *best),
        }
        runs = alternate(contenders, ROUNDS)
        for mine, other in zip(*runs.values(), strict=True):
            if mine.weights != other.weights or not 2 / 3 < mine.loss / other.loss < 3 / 2:
                raise SystemExit(f"The two did not do the same work: {mine} and {other}.")
        found = {who: [run.seconds for run in own] for who, own in runs.items()}
        found["ratio"] = ratios(found["peer"], found["ours"])
        for who, own in runs.items():
            found[f"{who}_in_steps"] = [run.step_seconds for run in own]
            found[f"{who}_for_data"] = [run.data_seconds for run in own]
        lines = (f"  {label:14} {spread(values)}" for label, values in found.items())
        print(f"{name} ACT, {work[1]} steps", *lines, sep="\n", flush=True)
        cases[name] = {label: middle(values) for label, values in found.items()}
    judged = cases["small"]
    conclude(judged["ours"], judged["peer"], "seconds", judged["ratio"], cases=cases)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
