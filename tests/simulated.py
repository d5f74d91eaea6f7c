"""A simulator that misbehaves on request. Workers import this, so it leaves torch alone."""

import ctypes
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """Walk to 1 from a start below it. `mishaps` maps a seed to what happens at its third step."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, mishaps=None, unseeded=False, pause=0):
        self.mishaps, self.unseeded, self.pause = mishaps or {}, unseeded, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mishap, self.steps = self.mishaps.get(seed), 0
        self.place = (np.random.default_rng() if self.unseeded else self.np_random).uniform(0, 0.5)
        if self.mishap == "reset":
            raise LookupError("no such layout")
        return np.array([self.place]), {}

    def step(self, action):
        time.sleep(self.pause)
        self.steps += 1
        # From the global generator, as careless simulators draw.
        self.place += 0.1 * float(action[0]) + np.random.uniform(-1e-3, 1e-3)
        mishap = self.mishap if self.steps == 3 else None
        if mishap == "raise":
            raise ZeroDivisionError("the solver gave up")
        if mishap == "nan":
            self.place = np.nan
        if mishap == "segfault":
            print("about to fall", flush=True)
            os.kill(os.getpid(), signal.SIGSEGV)
        if mishap == "hang":
            Path("hanging").touch()
            # In C, and without letting go of Python's lock.
            while True:
                ctypes.PyDLL(None).sleep(600)
        return np.array([self.place]), 1.0, False, False, {"is_success": self.place >= 1}


def forwards(batch):
    return np.ones((len(batch["task"]), 1))
