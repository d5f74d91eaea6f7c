"""Training programs that take turns on the machine, in slices of a tenth of a second.

A shared machine's speed changes from second to second, by far more than the differences sought. In
such short turns, it changes alike for all. All but one program are suspended, with every process
that they have started, so a launcher's polling is paid for by its own ranks alone. What a program
does by the clock, such as to write its status, comes more often for each step than it would alone.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import psutil

TURN = 0.1
# Whether glibc hands freed activations back to the system depends on the heap's layout, and moves
# a step by several percent. Here it never does, for any contender.
STEADY = {"MALLOC_TRIM_THRESHOLD_": str(2**33), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
_LOCAL = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class Contender:
    """A program that adds a line to `ticks` at each step: the time, and sometimes its loss."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        folder.mkdir()
        self._ticks = folder / "ticks"
        self._log = folder / "log"
        self._ticks.touch()
        self.family: list[psutil.Process] = []
        self._turns: list[tuple[float, float]] = []
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=folder, stdout=log, stderr=log, env=os.environ | STEADY | _LOCAL
            )

    def signal(self, number: int) -> None:
        for process in self.family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def find_family(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            first = psutil.Process(self._process.pid)
            self.family = [first, *first.children(recursive=True)]

    def ticks(self) -> list[list[float]]:
        if self._process.poll() is not None:
            raise SystemExit(f"A contender has ended:\n{self._log.read_text()[-3000:]}")
        return [list(map(float, line.split())) for line in self._ticks.read_text().split("\n")[:-1]]

    def loss(self) -> float:
        return next(tick[1] for tick in self.ticks() if tick[1:])

    def take_turn(self) -> None:
        began = time.perf_counter()
        self.signal(signal.SIGCONT)
        time.sleep(TURN)
        self.signal(signal.SIGSTOP)
        self._turns.append((began, time.perf_counter()))

    def steps_per_second(self) -> float:
        """Over the turns since the last call, from their first tick to their last."""
        turns = np.array(self._turns)
        self._turns = []
        ticks = np.array([tick[0] for tick in self.ticks() if tick[0] > turns[0, 0]])
        first, last = (
            np.clip(tick - turns[:, 0], 0, np.diff(turns)[:, 0]) for tick in ticks[[0, -1]]
        )
        return float((len(ticks) - 1) / (last - first).sum())


def rates(ready: Mapping[str, Contender], rounds: int, turns: int) -> dict[str, list[float]]:
    """Each contender's steps a second in each round of so many turns, in a shuffled order."""
    found = {name: list[float]() for name in ready}
    order = [*ready.values()]
    rng = random.Random(0)
    for _ in range(rounds):
        for _ in range(turns):
            rng.shuffle(order)
            for contender in order:
                contender.take_turn()
        for name, contender in ready.items():
            found[name].append(contender.steps_per_second())
    return found


@contextlib.contextmanager
def warmed_up(command: Sequence[str], folder: Path, steps: int) -> Iterator[Contender]:
    """A contender that has done some steps, and waits for its turn."""
    contender = Contender(command, folder)
    try:
        while len(contender.ticks()) <= steps:
            time.sleep(0.2)
        contender.find_family()
        contender.signal(signal.SIGSTOP)
        yield contender
    finally:
        contender.find_family()
        contender.signal(signal.SIGKILL)
