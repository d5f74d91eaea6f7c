"""Listing, comparing, cleaning and packing real runs."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from commands import call, cli, files_of, weights_of
from toys import Line

import robowb
from robowb.runs.job_record import hold

QUICK = {"steps": 8, "save_every": 2, "device": "cpu", "threads": 1}


def line(power):
    """The same class, before and after an edit of its loss."""
    if power == 2:

        class Idea(Line):
            def loss(self, model, batch, step):
                return (model(batch[0]) - batch[1]).square().mean()

    else:

        class Idea(Line):
            def loss(self, model, batch, step):
                return (model(batch[0]) - batch[1]).abs().mean()

    return Idea()


def test_runs_are_listed_with_their_headline_and_sorted_without_torch():
    runs = {
        lr: robowb.fit(Line(), lr=lr, out=f"papermill_runs/lr{lr}", **QUICK) for lr in (0.1, 0.3, 0)
    }
    losses = {lr: run.result["metrics"]["validation_error"] for lr, run in runs.items()}
    table = robowb.list_runs(sort="value", where="lr>0")
    assert table["value"].tolist() == sorted([losses[0.1], losses[0.3]])
    for row in table.itertuples():
        run = runs[row.lr]
        assert row.size == sum(map(len, files_of(run).values()))
        assert row.duration == run.result["seconds"]["total"]
        assert row.started.isoformat() == run.manifest["created"][:19]

    code = "import sys, robowb; from robowb.cli import run_command; robowb.list_runs(sort='size')\n"
    code += "run_command(['status', '--sort', '-lr']); assert 'torch' not in sys.modules"
    head, *lines = (row.split() for row in call(sys.executable, "-c", code).stdout.splitlines())
    assert head == ["run", "state", "step", "metric", "value", "lr", "started", "duration", "size"]
    assert [row[3:6] for row in lines] == [
        ["validation_error", f"{losses[lr]:.4g}", f"{lr:g}"] for lr in (0.3, 0.1, 0)
    ]
    assert "None of 3 runs" in cli("status", "--where", "state=failed").stdout
    assert "Did you mean 'duration'" in cli("status", "--sort", "durtion", code=2).stderr
    assert robowb.list_runs(where="state=failed").empty


def test_a_label_leads_to_its_run_and_diff_to_the_edited_line():
    first = robowb.fit(line(2), out="papermill_runs/a", **QUICK)
    second = robowb.fit(line(1), out="papermill_runs/b", **QUICK)
    study = robowb.compare(baseline="b")
    assert study.runs["group"].tolist() == ["code=as in a", "code=loss edited in b"]
    assert study.improvement()["baseline"].tolist() == ["code=loss edited in b"]

    said = cli("diff", "a", "b").stdout
    assert [own for own in said.splitlines() if own[:2] in ("- ", "+ ")] == [
        "-        return (model(batch[0]) - batch[1]).square().mean()",
        "+        return (model(batch[0]) - batch[1]).abs().mean()",
    ]
    assert "parameters" not in said and repr(first.diff(second)) == said.rstrip()
    robowb.fit(Line(slope=3), lr=0.5, out="c", **QUICK)
    rows = [own.split() for own in cli("diff", "a", "c").stdout.splitlines()]
    assert ["lr", "0.001", "0.5"] in rows and ["slope", "2.0", "3.0"] in rows
    assert "data.train_digest" in [own[0] for own in rows if own]
    assert "differ in nothing" in cli("diff", "a", "a").stdout


def test_clean_deletes_only_when_told_and_only_what_no_result_needs(monkeypatch):
    class Scored(Line):
        def evaluate(self, model, evaluation):
            return {"success": evaluation.step == 4}

    def fit(name, mishap="", **options):
        monkeypatch.setenv("ROBOWB_MISHAP", mishap)
        return robowb.fit(Scored(), out=f"papermill_runs/{name}", **QUICK | options)

    fit("done")
    done = fit("done", restart=True)
    fit("busy")
    for name, mishap in [("stopped", "SIGTERM at 6"), ("late", "nan at 7"), ("early", "nan at 1")]:
        with pytest.raises((robowb.Stopped, robowb.RunFailed)):
            fit(name, mishap)
    shutil.copytree(done, "elsewhere")
    Path("papermill_runs/link").symlink_to(Path("elsewhere").absolute())
    kept = ["elsewhere", "papermill_runs/stopped", "papermill_runs/late"]
    before = files_of(".")
    untouched = [files_of(name) for name in kept]

    said = cli("clean").stdout
    assert files_of(".") == before and "Nothing was deleted" in said and "2 checkpoints" in said
    with hold(Path("papermill_runs/busy").absolute()):
        cli("clean", "--delete", "--only", "checkpoints")
        assert Path("papermill_runs/early").exists()
        cli("clean", "--delete")
    left = {path.name for path in Path("papermill_runs").iterdir()}
    assert left == {"done", "busy", "stopped", "late", "link"}
    assert [files_of(name) for name in kept] == untouched and len(
        robowb.Run("busy").checkpoints
    ) == 5
    assert done.checkpoints == [0, 4, 8] and weights_of(fit("done", steps=10)) == weights_of(
        fit("whole", steps=10)
    )


def test_a_pack_opens_on_another_account_and_leaves_private_files_behind(monkeypatch):
    run = robowb.fit(line(2), out="idea", **QUICK)
    Path("idea/notes.txt").write_text("private")
    Path("diary").write_text("private")
    Path("idea/logs/link.log").symlink_to(Path("diary").absolute())
    with hold(Path.cwd()):
        assert "still going" in cli("pack", "idea", code=2).stderr
    cli("pack", "idea")
    assert "replaces nothing" in cli("pack", "idea", code=2).stderr
    with zipfile.ZipFile("idea.zip") as archive:
        archive.extractall("theirs")
    assert b"private" not in files_of("theirs").values()
    assert json.loads(Path("theirs/idea/pack.json").read_text())["format"] == 1
    assert "validation_loss" in Path("theirs/idea/report.html").read_text()

    theirs = robowb.Run("theirs/idea/idea", trust=True)
    assert theirs.checkpoints == [0, 8] and theirs.result == run.result
    assert torch.equal(theirs.load()[1].weight, run.load()[1].weight)
    assert weights_of(theirs.resume(steps=10)) == weights_of(run.resume(steps=10))

    Path("idea/logs/old.log").write_text("hf_" + "Ab3" * 12)
    assert "old.log holds a token" in cli("pack", "idea", "--out", "new.zip", code=2).stderr
    assert not Path("new.zip").exists()
