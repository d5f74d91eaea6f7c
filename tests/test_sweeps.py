"""Sweeps of real notebooks on this machine."""

import csv
import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest
from commands import (
    ROBOWB,
    ROOT,
    cli,
    files_of,
    started,
    step_of,
    wait_until,
    weights_of,
    write_notebook,
)
from toys import Line

import robowb
from robowb.jobs.grid import make_grid, read_spec

ODD = "<b>=1+1_&"
PARAMETERS = "out: str = 'run'\nlabel = 'plain'\nseed = 0\nsteps = 30\ndevice = 'cpu'"
CELL = """
import os, time
open("started", "a").write(f"{label} {seed}\\n")
if label != "plain" and not os.path.exists("mended"):
    raise KeyError("no such label")

import robowb, toys

class Held(toys.Line):
    def after_step(self, model, step):
        while step.number > 20 and os.path.exists(f"hold {seed}"):
            time.sleep(0.1)

robowb.fit(Held(), out=out, seed=seed, steps=steps, save_every=10, device=device, threads=1)
"""


def write_sweep(text):
    write_notebook("mine.ipynb", PARAMETERS, CELL)
    Path("study.yaml").write_text(f"notebook: mine\n{text}")


def states(*paths):
    listed = json.loads(cli("status", "--json", *paths).stdout)
    return {Path(run["path"]).name: run["state"] for run in listed}


def starts():
    """The notebooks that have been started since the last call."""
    lines = Path("started").read_text().splitlines()
    Path("started").write_text("")
    return sorted(lines)


def test_a_killed_sweep_does_only_what_is_missing_and_shows_its_failure():
    write_sweep(f"grid:\n  seed: [0, 1]\ninclude:\n  - label: '{ODD}'\nmetric: weight")
    folder = Path("papermill_runs/study")
    Path("hold 1").touch()
    with started(ROBOWB, "sweep", "study.yaml", "--jobs", 1) as command:
        wait_until(lambda: step_of(folder / "seed=1") > 0)
        wait_until(lambda: 20 in robowb.Run(folder / "seed=1").checkpoints)
        odd = next(name for name in states() if name.startswith("label="))
        assert states() == {"seed=0": "finished", "seed=1": "running", odd: "queued"}
        assert "another process" in cli("sweep", "study.yaml", code=2).stderr
        for process in command.family():
            process.kill()
    # The system frees a killed process's lock a moment after the process has gone from its list.
    wait_until(lambda: states() == {"seed=0": "finished", "seed=1": "failed", odd: "stopped"}, 10)
    assert starts() == ["plain 0", "plain 1"]

    Path("hold 1").unlink()
    finished = files_of(folder / "seed=0")
    done = cli("sweep", "study.yaml", code=1)
    assert starts() == [f"{ODD} 0", "plain 1"] and files_of(folder / "seed=0") == finished
    assert "1 finished, 2 to do" in done.stderr and "KeyError: 'no such label'" in done.stderr
    assert "\r" not in done.stderr and "An interval over seeds needs 3" in done.stdout
    unbroken = robowb.fit(Line(), seed=1, steps=30, device="cpu", threads=1)
    assert weights_of(folder / "seed=1") == weights_of(unbroken)

    page = (folder / "report.html").read_text()
    assert "&lt;b&gt;=1+1_&amp;" in page and "<b>" not in page and "1 failed" in page
    with (folder / "exports/runs.csv").open() as file:
        rows = [(row["label"], row["state"]) for row in csv.DictReader(file)]
    assert rows == [("plain", "finished"), ("plain", "finished"), (ODD, "failed")]
    assert "no such label" in (folder / odd / "notebook.ipynb").read_text()

    # A grid that has gained a value and a name finds its runs where they are.
    write_sweep("grid:\n  label: [plain]\n  seed: [1, 2, 0]")
    listed = cli("sweep", "study.yaml", "--dry-run").stdout.splitlines()[1:]
    assert [line.split()[::3] for line in listed] == [
        ["seed=1", "finished"],
        ["label=plain,seed=2", "new"],
        ["seed=0", "finished"],
    ]
    assert not starts()


def test_stop_ends_a_sweep_and_a_terminal_gets_a_table():
    write_sweep("parameters: {steps: 1e7}\ngrid: {seed: [0, 1]}")
    screen, terminal = pty.openpty()
    subprocess.run(["stty", "rows", "24", "cols", "80"], stdin=terminal, check=True)
    words = [ROBOWB, "sweep", "study.yaml", "--jobs", "1", "--out", "study"]
    with subprocess.Popen(words, stdout=terminal, stderr=terminal) as command:
        try:
            drawn = ""
            while "loss" not in drawn:
                drawn += os.read(screen, 2**16).decode(errors="replace")
                assert "robowb:" not in drawn
            said = cli("stop", "study").stdout
            assert command.wait(60) == 75
        finally:
            command.send_signal(signal.SIGTERM)
    assert "1 running, 1 queued" in drawn and "\x1b[A" in drawn
    assert "seed=1 was stopped before any training" in said and starts() == ["plain 0"]
    assert states("study") == {"seed=0": "stopped", "seed=1": "stopped"}


def test_a_sweep_from_python_gives_each_run_its_gpus(monkeypatch):
    cell = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], file=open(f'{out}.gpu', 'w'))"
    write_notebook("mine.ipynb", "out = ''\nseed = 0\nnproc = 2", cell)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    grid = {"seed": range(2)}
    # A notebook that ends well without a run has not done what was asked.
    with pytest.raises(robowb.RunFailed, match="seed=0 seed=1: The notebook made no run"):
        robowb.sweep(notebook="mine.ipynb", parameters={"nproc": 2}, grid=grid, out="study")
    assert [Path(f"study/seed={n}.gpu").read_text() for n in range(2)] == ["4,5\n", "6,7\n"]
    assert robowb.compare("study").summary()["runs"].tolist() == ["2 failed"]


@pytest.mark.parametrize(
    "text, advice",
    [
        (f"grid: {{seed: {list(range(40))}, steps: {list(range(1, 41))}}}", "1,600 runs"),
        ("Grid: {seed: [0]}", "Did you mean 'grid'"),
        ("grid: {seed: [0, 1.5]}", "whole number"),
        ("grid:\n  seed: [0]\n  seed: [1]", "seed is given twice"),
    ],
)
def test_a_bad_file_is_refused_before_anything_starts(text, advice):
    write_sweep(text)
    with pytest.raises(robowb.BadInput, match=advice):
        robowb.sweep("study.yaml")
    assert sorted(os.listdir()) == ["mine.ipynb", "study.yaml"]


def test_the_last_combination_is_checked_by_its_method_before_the_first_starts():
    Path("study.yaml").write_text("notebook: babyai\ngrid: {width: [64, 0]}")
    said = cli("sweep", "study.yaml", code=2).stderr
    assert "because of width=0" in said and os.listdir() == ["study.yaml"]


def test_a_file_as_people_save_it_is_the_same_sweep():
    clean = "notebook: babyai\ngrid:\n  lr: [0.01, 0.1]\n  steps: [1000]\n"
    typed = "\ufeffnotebook : babyai  \r\n\r\ngrid:\r\n  lr:  [1E-2 , .10,]\r\n  steps:\r\n  - 1e3"
    found = []
    for text in (clean, typed):
        Path("study.yaml").write_bytes(text.encode())
        found.append(make_grid(read_spec(Path("study.yaml")), {}).points)
    assert found[0] == found[1] == [{"lr": 0.01, "steps": 1000}, {"lr": 0.1, "steps": 1000}]


def test_each_method_has_a_sweep_that_it_accepts():
    from robowb.jobs.job import _first_fault
    from robowb.jobs.notebooks import shipped

    files = {name: name for name in shipped("train")} | {"vla_staleness": "vla"}
    files |= {"prise_skills": "prise", "cte_stages": "cte"}
    for file, name in files.items():
        grid = make_grid(read_spec(ROOT / f"papermill_runs/{file}_sweep.yaml"), {})
        each = [grid.fixed | point for point in grid.points]
        assert grid.notebook.name == name and _first_fault(grid.notebook, each) is None
        assert None not in [value for point in grid.points for value in point.values()]
        assert len({point["seed"] for point in grid.points}) >= 3
