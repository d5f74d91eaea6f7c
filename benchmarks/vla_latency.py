"""Milliseconds for a control step of the vision-language-action policy, on SmolVLM2's real weights.

Ours refreshes the slow path on a thread, and the peer runs both paths at each step. Both are the
compact network at its `reference` size with two cameras, plan a new chunk at every step, and are
asked for one ten times a second, or as often as they can answer. The peer has all the cores for its
one job, and each of our two paths half of them. The head is untrained, which does not change its
time.
"""

import json
import statistics
import time
from typing import Any

import numpy as np
import torch

import robowb
from robowb.base.processes import cores
from robowb.data.rng import threads
from robowb.methods.vla import VLA, Actor
from robowb.methods.vla.compact import Compact
from robowb.methods.vla.config import PolicyConfig, Robot

ROUNDS = 5
FPS = 10
STEPS = {"ours": 100, "peer": 20}


def observations(size: int) -> list[dict[str, Any]]:
    """An arm that moves about the tabletop."""
    env = robowb.make_env("tabletop", body="arm2", size=size, tasks=["push"], max_steps=1000)
    seen = [env.reset(seed=0)[0]]
    env.action_space.seed(0)
    return seen + [env.step(env.action_space.sample())[0] for _ in range(max(STEPS.values()))]


def episode(actor: Actor, seen: list[dict[str, Any]], noise: Any) -> tuple[Any, list[Any]]:
    """The first action, and each later step's milliseconds and tokens' age.

    An episode's first step waits for the slow path on both sides, and is not counted.
    """
    first = actor.select_action(seen[0], noise)
    steps = []
    for observation in seen[1:]:
        began = time.perf_counter()
        actor.select_action(observation, noise)
        took = time.perf_counter() - began
        steps.append((1000 * took, actor.age))
        time.sleep(max(0, 1 / FPS - took))
    actor.reset()
    return first, steps


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    design = PolicyConfig.of(
        VLA(preset="reference", architecture="compact", backbone="frozen").config
    )
    robot = Robot("arm2", 0, ["overhead", "wrist"], 5, 3, FPS)
    policy = Compact(design, [robot]).to(device).eval()
    seen = observations(design.image_size)
    noise = torch.randn(design.chunk_size, 3)
    steps: dict[str, list[Any]] = {name: [] for name in STEPS}
    for number in range(ROUNDS):
        firsts = []
        for name in list(STEPS)[:: -1 if number % 2 else 1]:
            with threads(max(1, cores() // 2) if name == "ours" else cores()):
                actor = policy.actor(background=name == "ours", n_action_steps=1)
                first, timed = episode(actor, seen[: STEPS[name] + 1], noise)
            firsts.append(first)
            steps[name] += timed
            median = statistics.median(took for took, _ in timed)
            print(f"round {number}, {name}: {median:.1f} ms", flush=True)
        np.testing.assert_allclose(firsts[0], firsts[1], atol=1e-3)

    (ours, ages), (peer, _) = (np.array(steps[name]).T for name in STEPS)
    refreshes = int((np.diff(ages.reshape(ROUNDS, -1)) < 1e-9).sum())
    assert refreshes >= ROUNDS, "The slow path did not deliver in the background."
    result = {
        "ours": round(float(np.median(ours)), 1),
        "peer": round(float(np.median(peer)), 1),
        "unit": "milliseconds a step",
        "ratio": round(float(np.median(peer) / np.median(ours)), 1),
        "p99": {
            name: round(float(np.percentile(took, 99)), 1)
            for name, took in zip(STEPS, (ours, peer), strict=True)
        },
        "steps": {"ours": len(ours), "peer": len(peer)},
        "token_age_s": {"median": round(float(np.median(ages)), 2), "most": round(ages.max(), 2)},
        "refreshes": refreshes,
        "device": device,
        "cores": cores(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
