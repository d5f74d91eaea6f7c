"""Kill a run again and again, and check that it ends as an unbroken run does. `make chaos`."""

import argparse
import collections
import contextlib
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import psutil
from nbformat import v4

from robowb.base.files import file_digest
from robowb.runs.checkpoints import checkpoint_folder, damage, fragments
from robowb.runs.folder import RunFolder
from robowb.runs.job_record import is_held
from robowb.runs.metrics import TIMING_KEYS

VICTIMS = ("rank", "torchrun", "kernel", "command", "all")
MOMENTS = ("starting", "training", "saving", "evaluating")
ROBOWB = str(Path(sys.executable).with_name("robowb"))
# Each role by a word of its command line. torchrun's own has the ranks' in it.
SIGNS = {"torchrun": "distributed.run", "rank": "launch.worker", "kernel": "ipykernel_launcher"}
FIT = """import chaos_method, robowb

robowb.fit(
    chaos_method.Chaos(), out=out, steps=steps, nproc=nproc, workers=workers, device="cpu",
    shards=4, batch_size=16, deterministic=True, schedule="cosine", warmup=5, lr=0.01,
    log_every=1, save_every=7, eval_every=10, keep_last=3,
);"""


class Failed(Exception):
    """A guarantee did not hold."""


@dataclass
class Kill:
    """Whom to kill in one launch and when. `chance` draws the delay, and which rank it is."""

    victim: str
    moment: str
    nproc: int
    chance: float
    command: str = "run"


def plan(count: int, seed: int) -> list[Kill]:
    """Random kills, among which every victim meets every moment before any pair is repeated."""
    draw = random.Random(seed)
    pairs = list(itertools.product(VICTIMS, MOMENTS))
    order = [pair for _ in range(count) for pair in draw.sample(pairs, len(pairs))][:count]
    return [
        Kill(
            victim,
            moment,
            draw.choice([2, 4] if victim in ("rank", "torchrun") else [1, 2, 4]),
            draw.random(),
            draw.choice(["run", "resume"]),
        )
        for victim, moment in order
    ]


def wait_for(condition: Callable[[], Any], what: str, seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise Failed(f"Waited {seconds} s in vain for {what}.")
        time.sleep(0.005)


def _has_log(torchrun: psutil.Process) -> bool:
    return any(file.path.endswith("torchrun.log") for file in torchrun.open_files())


class KillTrial:
    """A folder with the notebook. All that is started in it carries a mark in its environment."""

    def __init__(self, folder: Path, steps: int) -> None:
        self.folder = folder
        self.run = folder / "killed"
        shutil.copy(Path(__file__).with_name("chaos_method.py"), folder)
        parameters = f"out = 'killed'\nsteps = {steps}\nnproc = 1\nworkers = 1"
        cells = [v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})]
        notebook = v4.new_notebook(cells=[*cells, v4.new_code_cell(FIT)])
        nbformat.write(notebook, folder / "chaos.ipynb")

    def start(self, *words: object, paced: bool = False) -> subprocess.Popen[bytes]:
        marks = {"CHAOS_ARENA": str(self.folder), "ROBOWB_CHAOS_PACED": "1" * paced}
        with (self.folder / "said.txt").open("wb") as said:
            return subprocess.Popen(
                [ROBOWB, *map(str, words)],
                cwd=self.folder,
                env=os.environ | marks,
                stdout=said,
                stderr=said,
            )

    @property
    def said(self) -> str:
        return (self.folder / "said.txt").read_text()

    def processes(self) -> list[psutil.Process]:
        """The living processes that were started here, whoever their parent is by now."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("CHAOS_ARENA") == str(self.folder)
        ]

    def with_role(self, role: str) -> list[psutil.Process]:
        """The processes in a role, without the loader workers that they have forked."""
        roles = {}
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                line = " ".join(process.cmdline())
                own = next((name for name, sign in SIGNS.items() if sign in line), "command")
                # One that only stands by is no part of a launch. If it dies, another is started.
                if own != "torchrun" or _has_log(process):
                    roles[process.pid] = (process, own, process.ppid())
        found = {pid for pid, (_, own, _) in roles.items() if own == role}
        return [roles[pid][0] for pid in sorted(found) if roles[pid][2] not in found]

    def status(self) -> dict[str, Any]:
        return RunFolder(self.run).status if (self.run / "manifest.json").exists() else {}

    def finish(self, *words: object) -> None:
        if self.start(*words).wait():
            raise Failed(f"robowb {words[0]} did not finish:\n{self.said}")
        wait_for(lambda: not self.processes(), "the last processes to end", 30)

    def _wait_for_moment(self, kill: Kill, command: subprocess.Popen[bytes]) -> None:
        def until(condition: Callable[[], Any]) -> None:
            wait_for(lambda: command.poll() is not None or condition(), kill.moment)

        def phase() -> str | None:
            return (
                status.get("phase") if (status := self.status()).get("state") == "running" else None
            )

        if kill.moment == "starting":
            until(lambda: self.with_role("kernel" if kill.victim == "all" else kill.victim))
            time.sleep(kill.chance * (2 if kill.victim in ("rank", "torchrun") else 6))
            return
        until(lambda: phase() in ("training", "evaluating"))
        first = self.status().get("step", 0)
        until(lambda: self.status()["step"] > first)
        if kill.moment == "training":
            time.sleep(kill.chance)
        else:
            until(
                lambda: fragments(self.run) if kill.moment == "saving" else phase() == "evaluating"
            )

    def strike(self, kill: Kill) -> str:
        """Launch the run and kill it. Returns what came of that."""
        resumes = kill.command == "resume" and self.status()
        words = ["resume", "killed"] if resumes else ["run", "chaos.ipynb"]
        command = self.start(*words, "--nproc", kill.nproc, paced=True)
        self._wait_for_moment(kill, command)
        if command.poll() is not None:
            raise Failed(f"The launch ended before it could be killed:\n{self.said}")
        if kill.victim == "all":
            victims = [psutil.Process(command.pid), *psutil.Process(command.pid).children(True)]
        else:
            candidates = self.with_role(kill.victim)
            victims = [candidates[int(1000 * kill.chance) % len(candidates)]]
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()

        wait_for(lambda: command.poll() is not None, "the command to end", 60)
        wait_for(lambda: not self.processes(), "the other processes to end", 60)
        # A dying process loses its environment an instant before its locks.
        wait_for(lambda: not is_held(self.run), "the lock to be free", 5)
        state = self.status().get("state", "not begun")
        saved = self.status() and RunFolder(self.run).checkpoints
        if state in ("running", "finished") or "Traceback" in self.said:
            raise Failed(f"After the kill the run is {state}, and the command said:\n{self.said}")
        for step in saved or []:
            if fault := damage(checkpoint_folder(self.run, step)):
                raise Failed(f"The checkpoint at step {step} is damaged: {fault}.")
        torn = ", a save was cut off" if fragments(self.run) else ""
        return f"exit {command.returncode}, {state}, saved at {saved[-1] if saved else None}{torn}"


def _outcome(path: Path) -> dict[str, Any]:
    """All that must not depend on the kills."""
    run = RunFolder(path)
    rows = [row for row in run.rows() if row["kind"] != "event"]
    last = checkpoint_folder(path, run.checkpoints[-1])
    return {
        "model.safetensors": file_digest(last / "model.safetensors"),
        "optimizer.safetensors": file_digest(last / "optimizer.safetensors"),
        "metrics.jsonl": [{k: v for k, v in row.items() if k not in TIMING_KEYS} for row in rows],
        "result": (run.result or {})["metrics"],
    }


def chaos(kills: Sequence[Kill], folder: Path, tell: Callable[[str], None]) -> None:
    """Put a run through the kills, and compare it with an unbroken one. Raises `Failed`."""
    steps = 40 * len(kills) + 40
    trial = KillTrial(folder, steps)
    try:
        trial.finish("run", "chaos.ipynb", "--out", "unbroken", "-p", "workers", 0)
        for number, kill in enumerate(kills, start=1):
            what = f"{number:2} {kill.victim} while {kill.moment} (nproc {kill.nproc})"
            tell(f"{what}: {trial.strike(kill)}")
            if kill.victim == "rank":
                tell(f"   {trial.said.splitlines()[-1].partition('. ')[0]}")
        trial.finish("resume", "killed", "--nproc", 1)
    finally:
        for process in trial.processes():
            process.kill()

    ours = _outcome(trial.run)
    unbroken = _outcome(folder / "unbroken")
    if differing := [name for name in ours if ours[name] != unbroken[name]]:
        raise Failed(f"The killed run differs from the unbroken one in {', '.join(differing)}.")
    logged = collections.Counter(row["step"] for row in RunFolder(trial.run).rows("train"))
    if logged != collections.Counter(range(1, steps + 1)):
        raise Failed("metrics.jsonl does not have each step once.")
    tell(
        f"After {len(kills)} kills: model.safetensors is the unbroken run's "
        f"({ours['model.safetensors'][:16]}), and so are the optimiser, the rows and the result. "
        f"Each of {steps} steps is in metrics.jsonl once. No process is left."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    try:
        chaos(plan(arguments.kills, arguments.seed), folder, lambda line: print(line, flush=True))
    except Failed as failure:
        print(f"FAILED: {failure}\nThe runs are in {folder}.", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
