"""`robowb resume`, branches and `init_from`."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from commands import (
    ROBOWB,
    cli,
    curves_of,
    ends,
    files_of,
    outputs,
    signal_every_process,
    started,
    step_of,
    wait_until,
    weights_of,
    write_notebook,
)
from torch import nn
from toys import SHORT, Line

import robowb
from robowb.methods.babyai import BabyAI
from robowb.methods.babyai.data import collect


@pytest.mark.exhaustive
@pytest.mark.parametrize("last", [1, 4])
def test_babyai_is_stopped_twice_goes_on_with_other_ranks_and_ends_on_the_same_bits(last):
    words = ["-p", "preset", "smoke", "-p", "shards", 4, "-p", "deterministic", "true"]
    words += ["-p", "device", "cpu", "-p", "eval_every", 0, "-p", "save_every", 0]

    # With no end in sight, both stops come in time on any machine.
    with started(
        ROBOWB, "run", "babyai", *words, "-p", "steps", "1e7", "--nproc", 2, "--out", "run"
    ) as command:
        wait_until(lambda: step_of("run") > 0)
        signal_every_process(command, signal.SIGUSR1)
        ends(command, 75)
    first = robowb.Run("run").status["step"]
    with started(ROBOWB, "resume", "run", "--nproc", 1) as command:
        wait_until(lambda: step_of("run") > first)
        assert "run: stopped at step" in cli("stop", "run").stdout
        ends(command, 75)
    second = robowb.Run("run").status["step"]

    Path("run").rename("renamed")
    steps = second + 10
    assert (
        "renamed: finished"
        in cli("resume", "renamed", "--nproc", last, "-p", "steps", steps).stdout
    )

    run = robowb.Run("renamed")
    assert [(at["step"], at["nproc"]) for at in run.manifest["launches"]] == [
        (0, 2),
        (first, 1),
        (second, last),
    ]
    unbroken = robowb.fit(
        BabyAI(preset="smoke"),
        steps=steps,
        shards=4,
        deterministic=True,
        device="cpu",
        eval_every=0,
    )
    assert weights_of(run) == weights_of(unbroken)
    assert run.result["metrics"] == unbroken.result["metrics"]
    assert outputs("renamed/notebook.ipynb", "plot_success")[0].data["image/png"]


def test_another_rate_or_other_data_exits_2_and_changes_no_byte_but_moved_data_goes_on():
    demonstrations = collect("GoToLocalS5N2", 100, 20)
    demonstrations.write("demos.npz")
    run = robowb.fit(
        BabyAI(preset="smoke", data="demos.npz", eval_episodes=2), out="run", steps=4, device="cpu"
    )
    before, digest = files_of("run"), run.manifest["contract"]["data.train_digest"]

    said = cli("resume", "run", "-p", "lr", 0.5, "-p", "steps", 8, code=2).stderr
    assert "lr was 0.03 and is now 0.5" in said and "-p allow_change lr" in said

    shutil.move("demos.npz", "elsewhere.npz")
    demonstrations.train.action[7] += 1
    demonstrations.write("demos.npz")
    said = cli("resume", "run", "-p", "steps", 8, code=2).stderr
    assert f"data.train_digest was '{digest}' and is now '" in said
    assert files_of("run") == before

    assert run.resume(steps=8, data="elsewhere.npz").result["step"] == 8


CELL = """
import os, signal, torch, robowb, helper

class Mine(robowb.Method):
    width: int = 3

    def train_data(self):
        return DATA

    def build_model(self):
        return torch.nn.Linear(1, self.width)

    def loss(self, model, x, step):
        if step.number == 4 and not os.path.exists("stopped"):
            open("stopped", "w").close()
            signal.raise_signal(signal.SIGTERM)
        return helper.error(model(x), x)

run = robowb.fit(Mine(), steps=10, lr=lr, device="cpu")
open("later_cell", "w").close()
"""
HELPER = "def error(y, x):\n    return (y - x).square().mean()\n"


def test_resume_uses_the_stored_method_whatever_became_of_the_notebook(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    Path("helper.py").write_text(HELPER)
    write_notebook(
        "mine.ipynb", "lr = 0.1", "import torch; DATA = torch.arange(9.0)[:, None]", CELL
    )
    cli("run", "mine.ipynb", code=75)
    (stopped,) = Path("papermill_runs").iterdir()
    moved = shutil.copytree(stopped, "moved")
    cli("run", "mine.ipynb")

    Path("mine.ipynb").unlink()
    Path("helper.py").write_text(HELPER.replace("square", "abs"))
    before = files_of(moved)
    said = cli("resume", moved, "-p", "width", 4, "-p", "allow_change", "width", code=2).stderr
    assert "does not fit" in said and "init_from" in said and files_of(moved) == before
    assert "Did you mean 'width'" in cli("resume", moved, "-p", "widht", 4, code=2).stderr

    cli("resume", moved)
    assert weights_of(moved) == weights_of(stopped)


def test_a_method_that_could_not_be_stored_is_resumed_through_its_notebook():
    Path("helper.py").write_text(HELPER)
    data = "import torch; DATA = torch.utils.data.Subset(torch.arange(9.0)[:, None], range(8))"
    cli(
        "run",
        write_notebook("mine.ipynb", "lr = 0.1", data, CELL),
        "-p",
        "lr",
        0.2,
        code=75,
    )
    (stopped,) = Path("papermill_runs").iterdir()
    run = robowb.Run(stopped.rename("moved"))
    with pytest.raises(robowb.BadInput, match="run its cell or its command again"):
        run.resume()

    cli("resume", "moved", "-p", "keep_last", 1)
    assert run.checkpoints == [10] and run.rows("train")[-1]["lr"] == 0.2
    assert Path("later_cell").exists() and not list(Path("papermill_runs").iterdir())


def test_a_branch_repeats_its_parent_unless_it_is_changed():
    parent = robowb.fit(Line(), out="parent", **SHORT)
    before = files_of(parent)

    same = parent.resume(step=8, out="same")
    assert weights_of(same) == weights_of(parent) and curves_of(same) == curves_of(parent)
    assert same.manifest["id"] != parent.manifest["id"] == same.manifest["branched_from"]["id"]
    assert parent.resume(step=8, out="same").manifest == same.manifest

    cli(
        "resume",
        "parent",
        "--step",
        8,
        "--out",
        "other",
        "-p",
        "lr",
        0.01,
        "-p",
        "slope",
        2,
    )
    other = robowb.Run("other")
    assert {row["lr"] for row in other.rows("train") if row["step"] > 8} == {0.01}
    assert other.manifest["changes"] == [{"field": "lr", "step": 8, "was": 0.1, "now": 0.01}]

    for how, advice in [
        ({"step": 8}, "Name its folder"),
        ({"step": 7, "out": "new"}, "Choose from: 0, 2, 4"),
        ({"step": 6, "out": "same"}, "holds another run"),
        ({"step": 8, "out": "new", "nproc": 3}, "Choose nproc from 1, 2"),
        ({"out": "new", "lr": 0.3}, "Raise steps"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            parent.resume(**how)
    assert not Path("new").exists() and files_of(parent) == before


class Deeper(Line):
    def build_model(self):
        return nn.Sequential(*super().build_model(), nn.Linear(1, 1))


def test_init_from_takes_the_weights_that_fit_and_is_not_needed_again(capsys, monkeypatch):
    first = robowb.fit(Line(), out="first", **SHORT)
    trained = first.load()[1].weight
    monkeypatch.setenv("ROBOWB_MISHAP", "SIGINT at 3")
    with pytest.raises(robowb.Stopped):
        robowb.fit(Deeper(), out="second", init_from=first, **SHORT)
    monkeypatch.delenv("ROBOWB_MISHAP")

    second = robowb.Run("second")
    assert torch.equal(second.load(step=0)[1].weight, trained)
    assert "Missing, and left as built: 2.bias, 2.weight." in capsys.readouterr().err
    back = robowb.fit(Line(), init_from="second/checkpoints/step_000000000", **SHORT)
    assert back.manifest["model"]["init_from"]["unexpected"] == ["2.bias", "2.weight"]

    with pytest.raises(robowb.BadInput, match="init_from is inside"):
        robowb.fit(Line(), out="first", init_from="first", restart=True, **SHORT)
    first.resume(steps=30)
    with pytest.raises(
        robowb.BadInput, match=r"init_from was .*step_000000020.* is now .*step_000000030"
    ):
        robowb.fit(Deeper(), out="second", init_from=first, **SHORT)
    assert second.resume().result["step"] == 20
    shutil.rmtree("first")
    assert robowb.fit(Deeper(), out="second", init_from="first", **SHORT | {"steps": 25}).result


def test_another_kind_of_device_is_mentioned_when_the_bits_matter(capsys):
    run = robowb.fit(Line(), out="run", deterministic=True, **SHORT)
    manifest = run.resume(steps=22).manifest
    assert "Warning" not in capsys.readouterr().err

    manifest["launches"][-1]["device"] = "another GPU"
    Path("run/manifest.json").write_text(json.dumps(manifest))
    run.resume(steps=24)
    assert "was on another GPU" in capsys.readouterr().err
