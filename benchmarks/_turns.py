"""Training programs that take turns on the machine, so that a round needs no start-up.

All but one are suspended, with every process that they have started. So a launcher's polling is
paid for by its own ranks alone.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

# Whether glibc hands freed activations back to the system depends on the heap's layout, and moves
# a step by several percent. Here it never does, for any contender.
_STEADY = {"MALLOC_TRIM_THRESHOLD_": str(2**33), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
_LOCAL = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class Contender:
    """A program that adds a line to `ticks` at each step: the time, and sometimes its loss."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        folder.mkdir()
        self._ticks, self._log = folder / "ticks", folder / "log"
        self._ticks.touch()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=folder, stdout=log, stderr=log, env=os.environ | _STEADY | _LOCAL
            )

    def signal(self, number: int) -> None:
        if self._process.poll() is None:
            first = psutil.Process(self._process.pid)
            for process in [first, *first.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def ticks(self) -> list[list[float]]:
        if self._process.poll() is not None:
            raise SystemExit(f"A contender has ended:\n{self._log.read_text()[-3000:]}")
        return [list(map(float, line.split())) for line in self._ticks.read_text().split("\n")[:-1]]

    def steps_per_second(self, seconds: float) -> float:
        """Take a turn. The step that was cut in two and the one after it do not count."""
        before = len(self.ticks())
        self.signal(signal.SIGCONT)
        time.sleep(seconds)
        self.signal(signal.SIGSTOP)
        times = [tick[0] for tick in self.ticks()[before + 2 :]]
        return (len(times) - 1) / (times[-1] - times[0])


@contextlib.contextmanager
def warmed_up(command: Sequence[str], folder: Path, steps: int) -> Iterator[Contender]:
    """A contender that has done some steps, and waits for its turn."""
    contender = Contender(command, folder)
    try:
        while len(contender.ticks()) <= steps:
            time.sleep(0.2)
        contender.signal(signal.SIGSTOP)
        yield contender
    finally:
        contender.signal(signal.SIGKILL)
