"""Evaluating a small network on 200 Meta-World episodes: `roll_out` beside the usual loop.

The usual loop has one environment, and calls the network once for each step. Both sides have
compiled the MuJoCo model before, as in every evaluation of a run but the first. Ours pays for
starting its workers and making their environments. The network is cloned from the expert first,
so that episodes end as they do in a real evaluation.
"""

import functools
import json
import statistics
import sys
import time
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

import robowb
from robowb.base.processes import cores
from robowb.base.seeds import FINAL_SEEDS

TASK = sys.argv[1] if sys.argv[1:] else "drawer-close"
EPISODES = 200
MAX_STEPS = 200
ROUNDS = 7
type Outcomes = list[tuple[bool, int]]


def cloned_network() -> nn.Module:
    env = robowb.make_env(f"metaworld/{TASK}", max_steps=MAX_STEPS)
    data = robowb.open_dataset(robowb.collect(env, 50, noise=0.1).path, action="clean_action")
    states, actions = (torch.tensor(data.values(name)) for name in ("state", "action"))
    acted = actions.isfinite().all(1)
    states = states[acted]
    actions = actions[acted]
    torch.manual_seed(0)
    layers = nn.Linear(39, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4)
    network = nn.Sequential(robowb.Normalizer(data.statistics("state")), *layers)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for rows in torch.randint(len(states), (2000, 128)):
        optimizer.zero_grad()
        (network(states[rows]) - actions[rows]).abs().mean().backward()
        optimizer.step()
    # In float32 a batch rounds otherwise than one row does, and contacts amplify that.
    return network.double().eval()


def ours(network: nn.Module) -> Outcomes:
    env = robowb.make_env(f"metaworld/{TASK}", max_steps=MAX_STEPS)

    def policy(batch: Any) -> Any:
        return network(batch["state"][:, -1].double())

    rows = robowb.roll_out(env, policy, episodes=EPISODES, controls=False, videos=0).rows
    return list(zip(rows["success"], rows["steps"], strict=True))


@functools.cache
def usual_env() -> Any:
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

    env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{TASK}-v3-goal-observable"](seed=0)
    env._freeze_rand_vec = False
    env.seeded_rand_vec = True
    return env


@torch.no_grad()
def peer(network: nn.Module) -> Outcomes:
    env = usual_env()
    outcomes = []
    for seed in FINAL_SEEDS[:EPISODES]:
        env.seed(seed)
        (observation, _) = env.reset()
        success = False
        steps = 0
        while not success and steps < MAX_STEPS:
            action = network(torch.tensor(observation, dtype=torch.float32).double()).numpy()
            observation, _, _, _, info = env.step(np.clip(action, -1, 1).astype(np.float32))
            success = bool(info["success"])
            steps = steps + 1
        outcomes.append((success, steps))
    return outcomes


def main() -> None:
    warnings.simplefilter("ignore")
    network = cloned_network()
    usual_env()
    seconds = dict[str, list[float]]()
    found = []
    for _ in range(ROUNDS):
        for contender in (ours, peer):
            began = time.perf_counter()
            found.append(contender(network))
            seconds.setdefault(contender.__name__, []).append(round(time.perf_counter() - began, 2))
    if any(outcomes != found[0] for outcomes in found):
        raise SystemExit("The two did not end the same episodes in the same way at the same step.")
    mine, theirs = map(statistics.median, seconds.values())
    successes, steps = np.sum(found[0], 0).tolist()
    figures = {"ours": mine, "peer": theirs, "unit": "seconds", "ratio": round(theirs / mine, 2)}
    about = {"task": TASK, "successes": successes, "steps": steps, "cores": cores()}
    print(json.dumps(figures | about | {"rounds": seconds}))


if __name__ == "__main__":
    main()
