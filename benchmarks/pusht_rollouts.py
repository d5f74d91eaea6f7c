"""200 PushT episodes of a chunked policy: `roll_out` beside `lerobot-eval`, each in a new process.

Both play the same export of a small convolutional policy, which sees the picture and the agent's
position, and plans 8 actions at a time. They play the same seeds, and film at least ten episodes.
`lerobot-eval` has its best batch size, threads and kind of vector environment.
"""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _notebooks import timed
from _rounds import alternate, conclude, middle, ratios, spread
from torch import Tensor, nn

import robowb
from robowb.base.processes import cores
from robowb.base.seeds import FINAL_SEEDS

EPISODES = 200
ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 3
CHUNK = 8
VIDEOS = 10
#: `lerobot-eval`'s batch size, whether its environments are processes, and its threads. Each such
#: process takes seconds to start, so many more of them than cores only lose time.
SETTINGS = [(20, False, cores()), (2 * cores(), True, 1)]


class Chunked(robowb.Method):
    data: str

    def train_data(self) -> robowb.Windows:
        return robowb.Windows(robowb.open_dataset(self.data), chunk=CHUNK, normalize="standard")

    def build_model(self) -> nn.Module:
        sees = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 4), nn.ReLU(), nn.Flatten()
        acts = nn.Linear(32 * 36 + 2, 256), nn.ReLU(), nn.Linear(256, CHUNK * 2)
        return nn.ModuleList([nn.Sequential(*sees), nn.Sequential(*acts)])

    def predict_actions(self, model: Any, batch: Any) -> Tensor:
        seen = model[0](1 - batch["images"]["pixels"][:, 0] / 255)
        actions: Tensor = model[1](torch.cat([seen, batch["state"][:, 0]], 1))
        return actions.view(-1, CHUNK, 2)

    def loss(self, model: Any, batch: Any, step: robowb.Step) -> Tensor:
        return nn.functional.l1_loss(self.predict_actions(model, batch), batch["action"])


def ours(folder: Path) -> tuple[float, list[float]]:
    script = f"""
import pathlib, robowb
policy = robowb.load_policy("policy")
played = robowb.roll_out("pusht", policy, episodes={EPISODES}, controls=False, videos={VIDEOS})
pathlib.Path("rewards.json").write_text(played.rows["max_reward"].to_json(orient="values"))
"""
    seconds, _ = timed("python", "-c", script, folder=folder)
    return seconds, json.loads((folder / "rewards.json").read_text())


def theirs(folder: Path, batch: int, parallel: bool, threads: int) -> tuple[float, list[float]]:
    with tempfile.TemporaryDirectory() as out:
        flags = {
            "policy.path": "policy",
            "policy.device": "cpu",
            "env.type": "pusht",
            "eval.n_episodes": EPISODES,
            "eval.batch_size": batch,
            "eval.use_async_envs": str(parallel).lower(),
            "seed": FINAL_SEEDS[0],
            "output_dir": out,
        }
        arguments = [f"--{flag}={value}" for flag, value in flags.items()]
        env = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(threads)}
        seconds, _ = timed("lerobot-eval", *arguments, folder=folder, env=env)
        (task,) = json.loads(Path(out, "eval_info.json").read_text())["per_task"]
        return seconds, task["metrics"]["max_rewards"]


def main(folder: Path) -> None:
    os.environ["ROBOWB_CACHE_DIR"] = str(folder / "cache")
    data = robowb.collect(robowb.make_env("pusht"), 20, folder / "data").path
    run = robowb.fit(Chunked(data=str(data)), out=folder / "run", steps=500, device="cpu")
    robowb.load_policy(run).save_pretrained(folder / "policy")

    contenders = {"ours": functools.partial(ours, folder)}
    for own in SETTINGS:
        contenders[str(own)] = functools.partial(theirs, folder, *own)
    every = alternate(contenders, ROUNDS)
    peers = {str(own): middle([seconds for seconds, _ in every[str(own)]]) for own in SETTINGS}
    print(f"lerobot-eval's seconds, by (batch, parallel, threads): {peers}")
    runs = {"ours": every["ours"], "peer": every[min(peers, key=peers.__getitem__)]}
    # A batch rounds otherwise than another, and contacts can amplify that.
    alike = np.isclose(runs["ours"][0][1], runs["peer"][0][1], atol=0.01).mean()
    if alike < 0.9:
        raise SystemExit(f"Only {alike:.0%} of the episodes reached the same reward on both sides.")
    found = {who: [seconds for seconds, _ in own] for who, own in runs.items()}
    found["ratio"] = ratios(found["peer"], found["ours"])
    print(*(f"{name:6} {spread(own)}" for name, own in found.items()), sep="\n")
    mine, peer, ratio = map(middle, found.values())
    conclude(mine, peer, "seconds", ratio, same_reward=float(alike))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
