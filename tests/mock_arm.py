"""An arm with one joint, as a Gymnasium environment that keeps all that it is sent."""

import logging

import gymnasium
import numpy as np
import torch


class MockArm(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.episodes = []
        self.is_closed = False

    def reset(self, *, seed=None, options=None):
        self.episodes.append((seed, []))
        return np.zeros(1, np.float32), {}

    def step(self, action):
        (actions := self.episodes[-1][1]).append(action.item())
        return action, 0.0, False, len(actions) == 3, {"success": action.item() > 0}

    def close(self):
        self.is_closed = True


def steady(speed):
    """A policy that gives itself away in all that it prints."""

    def policy(batch):
        print(f"steady at {speed}")
        logging.warning("steady: %s", "falcon" if speed > 0 else "tortoise")
        return torch.full((1, 1), float(speed))

    return policy
