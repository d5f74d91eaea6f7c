"""Listing and sorting 2,000 runs, each a copy of one real run with 11 checkpoints.

Each listing is a new process, whose time includes its imports. The peer is `du`, which only adds
up the sizes of the same folders.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _rounds import conclude

RUNS = 2000
ROUNDS = 5
ROBOWB = str(Path(sys.executable).with_name("robowb"))
CALL = f"""import sys, robowb
assert len(robowb.list_runs("runs", sort="-value")) == {RUNS} and "torch" not in sys.modules
"""


def seconds(*command: str) -> float:
    """The median time of a command."""
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return sorted(times)[ROUNDS // 2]


def main() -> None:
    train = [ROBOWB, "run", "babyai", "-p", "preset", "smoke", "-p", "save_every", "4"]
    subprocess.run([*train, "--out", "run"], check=True, capture_output=True)
    for number in range(RUNS):
        shutil.copytree("run", f"runs/{number}", copy_function=os.link)
    status = seconds(ROBOWB, "status", "runs", "--sort", "-value")
    frame = seconds(sys.executable, "-c", CALL)
    peer = seconds("du", "-sl", "runs")
    print(f"robowb status: {status:.2f} s. list_runs: {frame:.2f} s. du: {peer:.2f} s.")
    conclude(status, peer, "seconds", peer / status, list_runs=round(frame, 2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
