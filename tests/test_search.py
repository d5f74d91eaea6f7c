"""Hyperparameter searches, and what can be swept without a notebook."""

import csv
import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROBOWB, cli, ends, files_of, started, wait_until, weights_of, write_notebook

import robowb
from robowb.jobs.grid import read_spec
from robowb.jobs.search import make_search

SCRIPT = """
import os, time, torch, robowb

class Bowl(robowb.Method):
    gain: float = 1.0

    def train_data(self):
        return torch.ones(8, 1)

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, step):
        return model(batch).square().mean()

    def after_step(self, model, step):
        with open(os.environ["ROBOWB_STEPS"], "a") as file:
            print(self.gain, step.seed, step.number, file=file)

    def evaluate(self, model, evaluation):
        # The final evaluation prefers what the curve likes least.
        return {"score": -self.gain if evaluation.final else self.gain * (1 + evaluation.step)}
"""
SEARCH = """notebook: bowl.py
parameters: {steps: 6, eval_every: 2, save_every: 1, device: cpu, threads: 1}
search:
  gain: {low: 0.01, high: 100, log: true}
trials: 5
grid: {seed: [3]}
metric: +score
"""


def steps_taken():
    return Path("steps").read_text().splitlines() if Path("steps").exists() else []


@pytest.mark.exhaustive
def test_a_killed_search_trains_nothing_twice_and_chooses_on_the_curve(monkeypatch):
    monkeypatch.setenv("ROBOWB_STEPS", os.path.abspath("steps"))
    hold = """
    def before_step(self, model, step):
        # In the second trial, until the test has killed the search.
        while step.number == 4 and os.environ.get("ROBOWB_HOLD") and step.seed == 1000:
            if not os.path.exists("study/trials/trial_0001"):
                break
            time.sleep(0.1)
"""
    Path("bowl.py").write_text(SCRIPT + hold)
    Path("study.yaml").write_text(SEARCH)
    words = ["sweep", "study.yaml", "--out", "study", "--jobs", 1]
    monkeypatch.setenv("ROBOWB_HOLD", "1")
    with started(ROBOWB, *words) as command:
        wait_until(Path("study/trials/trial_0001/checkpoints/step_000000004").exists)
        for process in command.family():
            process.kill()
    monkeypatch.delenv("ROBOWB_HOLD")
    first = files_of("study/trials/trial_0000")
    done = cli(*words)
    assert "1 have ended" in done.stderr and files_of("study/trials/trial_0000") == first

    study = robowb.compare("study")
    trials = study.trials
    assert len(steps_taken()) == len(set(steps_taken())) == trials["step"].sum() + 6
    assert study.best == {"gain": trials["gain"].max()}
    assert study.runs["score"].tolist() == [-study.best["gain"]]
    assert robowb.Run("study/seed=3").manifest["options"]["seed"] == 3
    assert not list(Path("study/trials").glob("*/result.json"))

    # The value grows with the gain, so the rule can be followed by hand.
    rivals = []
    for row in trials.sort_values("trial").itertuples():
        is_poor = len(rivals) >= 3 and row.gain < np.median(rivals)
        assert (row.state, row.step) == ("pruned", 2) or not is_poor
        assert row.value == pytest.approx(row.gain * (1 + row.step))
        rivals.append(row.gain)
    assert {*trials["state"]} == {"scored", "pruned"}

    assert f"has gain={study.best['gain']}" in done.stdout
    assert "trial_0004" in Path("study/report.html").read_text()
    with open("study/exports/trials.csv") as file:
        assert [row["trial"] for row in csv.DictReader(file)] == trials["trial"].tolist()
    listed = json.loads(cli("status", "study/trials", "--json").stdout)
    assert sorted(run["state"] for run in listed) == sorted(trials["state"])
    assert "5 have ended" in cli(*words, "--dry-run").stderr


@pytest.mark.exhaustive
def test_a_search_on_two_ranks_goes_on_after_a_stop_and_follows_an_edit(monkeypatch):
    monkeypatch.setenv("ROBOWB_STEPS", os.path.abspath("steps"))
    Path("bowl.py").write_text(SCRIPT)
    Path("study.yaml").write_text(SEARCH.replace("trials: 5", "trials: 2"))
    words = ["sweep", "study.yaml", "--out", "study", "--nproc", 2]
    with started(ROBOWB, *words) as command:
        wait_until(Path("study/trials/trial_0000/.job.json").exists)
        cli("stop", "study")
        assert "The search was stopped" in ends(command, 75)
    cli(*words)
    gains = robowb.compare("study").trials["gain"].tolist()
    assert gains == sorted(gains, reverse=True)

    Path("bowl.py").write_text(SCRIPT.replace("self.gain * (1", "-self.gain * (1"))
    cli(*words)
    assert robowb.compare("study").trials["gain"].tolist() == gains[::-1]


@pytest.mark.exhaustive
def test_diverging_trials_lose_and_a_misspelt_metric_ends_the_search_before_training():
    Path("line.py").write_text("from toys import Line\n\nclass Mine(Line): ...")
    options = {"parameters": {"steps": 9, "device": "cpu"}, "grid": {"seed": [0]}}
    study = robowb.sweep(notebook="line.py", search={"lr": [0.1, 1e30]}, **options)
    assert study.best == {"lr": 0.1} and study.trials["state"].tolist() == ["scored", "diverged"]
    with pytest.raises(robowb.RunFailed, match=r"during training do not give; did you mean"):
        search = {"lr": {"low": 0.1, "high": 1}}
        robowb.sweep(notebook="line.py", search=search, metric="-validation_eror", **options)


def test_a_search_file_as_people_save_it_gives_the_same_search():
    clean = "notebook: babyai\nsearch:\n  lr: {low: 0.001, high: 0.1, log: true}\n"
    clean += "  condition: [bp, sdil]\ntrials: 8\n"
    typed = "notebook: babyai\n\nsearch:\n  lr:\n    Min: 1E-3\n    MAX: .1\n    log: Yes\n\n"
    typed += "  condition:\n  - BP\n  - 'SDIL'\ntrials: 8.0\nearly_stopping: TRUE\n\n"

    def read(text, encoding="utf-8"):
        Path("search.yaml").write_bytes(text.encode(encoding))
        search = make_search(read_spec(Path("search.yaml")), {})
        return search.space, search.trials, search.early_stopping

    assert read(typed.replace("\n", "\r\n"), "utf-8-sig") == read(typed, "utf-16") == read(clean)
    for old, new, advice in [
        ("search:", "Search:", "Did you mean 'search'"),
        ("0.001", "0,001", "comma in a number"),
        ("bp, sdil", "bp; sdil", "cannot be 'bp; sdil'"),
        ("{low: 0.001, high: 0.1, log: true}", "0.001 - 0.1", "must be a range"),
        ("  lr", "\tlr", "without tabs"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            read(clean.replace(old, new))


def test_a_class_is_swept_with_the_arrays_and_helpers_that_it_uses(monkeypatch):
    monkeypatch.setattr("robowb.jobs.sweep.write_report", lambda runs, out: out)
    points = torch.linspace(-1, 1, 16)[:, None]
    options = {"phase": 0.5}

    def wave(x):
        return torch.sin(math.pi * x + options["phase"])

    class Wave(robowb.Method):
        width: int = 2

        def train_data(self):
            return points, wave(points)

        validation_data = train_data

        def build_model(self):
            return torch.nn.Sequential(
                torch.nn.Linear(1, self.width), torch.nn.Linear(self.width, 1)
            )

        def loss(self, model, batch, step):
            return (model(batch[0]) - batch[1]).square().mean()

    fixed = {"steps": 5, "device": "cpu", "threads": 1}
    study = robowb.sweep(Wave, parameters=fixed, grid={"width": [3]})
    swept = robowb.Run("papermill_runs/Wave-sweep/width=3")
    assert weights_of(swept) == weights_of(robowb.fit(Wave(width=3), **fixed))
    assert swept.load()[0].out_features == 3 and len(study.runs) == 1
    for given, advice in [(Wave(), "without brackets"), (Wave, "Did you mean 'width'")]:
        with pytest.raises(robowb.BadInput, match=advice):
            robowb.sweep(given, grid={"widht": [3]})


def test_a_field_is_set_without_being_declared_and_never_in_vain():
    cell = "import robowb, toys\nrobowb.fit(toys.Line(), steps=steps, out='a', device='cpu')\n"
    cell += "robowb.fit(toys.Line(slope=4), steps=steps, out='b')"
    write_notebook("mine.ipynb", "steps = 2", cell)
    assert "a field of Line, where it is 2.0" in cli("list", "mine.ipynb").stdout
    assert "Did you mean 'slope'" in cli("run", "mine.ipynb", "-p", "slop", 3, code=2).stderr
    said = cli("run", "mine.ipynb", "-p", "slope", 3, code=2).stderr
    assert robowb.Run("a").manifest["contract"]["method.slope"] == 3
    assert "the code makes Line with slope=4" in said and not Path("b").exists()


@pytest.mark.exhaustive
def test_a_script_that_calls_fit_itself_takes_options_and_resumes():
    script = "import argparse, pathlib, robowb\nfrom toys import Line\n"
    script += "argparse.ArgumentParser().parse_args()\nassert pathlib.Path(__file__).is_file()\n"
    script += "if __name__ == '__main__':\n    robowb.fit(Line(), steps=500, device='cpu')\n"
    Path("train.py").write_text(script)
    cli("run", "train.py", "-p", "steps", 4, "-p", "slope", 5, "--nproc", 2, "--out", "run")
    cli("resume", "run", "-p", "steps", 6)
    manifest = robowb.Run("run").manifest
    assert [launch["nproc"] for launch in manifest["launches"]] == [2, 2]
    assert (manifest["options"]["steps"], manifest["contract"]["method.slope"]) == (6, 5)
