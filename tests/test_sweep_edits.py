"""A sweep follows the same rule as `fit`: an edit gives new runs beside the old."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import files_of, write_notebook

import robowb

TOKEN = "hf_" + "MadeUp" * 6
PARAMETERS = "out = None\nseed = 0\nsteps = 4\nhf_token = ''"
CELL = """
import numpy as np, torch, robowb
TARGET = float(np.load("target.npy"))

class Idea(robowb.Method):
    hf_token: str = ""

    def train_data(self):
        return torch.ones(4, 1)

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, x, step):
        return (model(x) - TARGET).square().mean()

    def evaluate(self, model, evaluation):
        return {"target": TARGET, "steps_done": evaluation.step}

print(hf_token, my_token := hf_token[3:-1].swapcase())
robowb.fit(Idea(hf_token=hf_token), out=out, seed=seed, steps=steps, device="cpu", eval_every=0)
"""
ITS_OWN_SWEEP = "study = robowb.sweep('study.yaml')\nprint(study.summary()['mean'])"
FOLDER = Path("papermill_runs/study")


def write_study(cell=CELL, seeds="[0]"):
    write_notebook("mine.ipynb", PARAMETERS, cell, ITS_OWN_SWEEP)
    fixed = f"parameters: {{hf_token: {TOKEN}}}"
    Path("study.yaml").write_text(
        f"notebook: mine\n{fixed}\ngrid: {{seed: {seeds}}}\nmetric: target"
    )


@pytest.fixture
def without_reports(monkeypatch):
    """Each report costs a kernel. Other tests read them."""
    monkeypatch.setattr("robowb.jobs.sweep.write_report", lambda runs, out: out)


def test_changed_data_gives_new_runs_and_the_old_ones_stay(capsys, without_reports):
    np.save("target.npy", 1)
    write_study()
    assert robowb.sweep("study.yaml").runs["note"].tolist() == [""]
    assert "mine.ipynb as it was saved at 20" in capsys.readouterr().err
    assert "this call of sweep is skipped" in (FOLDER / "seed=0/notebook.ipynb").read_text()
    old = files_of(FOLDER / "seed=0")
    robowb.sweep("study.yaml", dry_run=True)
    assert "study: 1 finished." in capsys.readouterr().err

    np.save("target.npy", 2)
    write_study(seeds="[0, 1]")
    runs = robowb.sweep("study.yaml").runs
    assert runs[["run", "target"]].values.tolist() == [["seed=0@2", 2], ["seed=1", 2]]
    assert files_of(FOLDER / "seed=0") == old
    every = robowb.compare(sorted(FOLDER.glob("seed=*")), metric="target").summary()
    assert every[["seeds", "mean"]].values.tolist() == [[1, 1], [2, 2]]
    for secret in (TOKEN, TOKEN[3:-1].swapcase()):
        assert not any(secret.encode() in content for content in files_of(FOLDER).values())


@pytest.mark.exhaustive
def test_an_edit_never_fails_a_finished_run_and_a_look_leaves_the_study_alone(without_reports):
    np.save("target.npy", 1)
    write_study()
    robowb.sweep("study.yaml")
    first, study = robowb.Run(FOLDER / "seed=0"), files_of(FOLDER / "exports")

    look = robowb.sweep("study.yaml", parameters={"steps": 1})
    assert look.runs["step"].tolist() == [1] and (FOLDER / "looks/steps=1/exports").is_dir()
    assert files_of(FOLDER / "exports") == study
    assert json.loads((FOLDER / "sweep.json").read_text())["current"] == ["seed=0"]

    write_study("raise KeyError('a slip')")
    with pytest.raises(robowb.RunFailed, match="a slip"):
        robowb.sweep("study.yaml")
    assert robowb.compare([first]).runs["state"].tolist() == ["finished"]

    write_study(CELL.replace(".square()", ".abs()"))
    assert robowb.sweep("study.yaml").runs[["run", "state"]].values.tolist() == [
        ["seed=0@2", "finished"]
    ]
    write_study(f"# Undone.\n{CELL}")
    assert robowb.sweep("study.yaml").runs["run"].tolist() == ["seed=0"]
    assert len(first.manifest["launches"]) == 1
