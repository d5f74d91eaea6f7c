"""Whole runs inside one process."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from commands import curves_of, files_of, weights_of
from toys import SHORT, Everything, Line

import robowb


def steps_of(run, kind):
    return [row["step"] for row in run.rows(kind)]


def test_the_run_folder():
    run = robowb.fit(Line(), out="run", log_every=8, eval_every=10, save_every=16, **SHORT)

    assert {path.name for path in run.path.glob("[!.]*")} == {
        *("manifest.json", "status.json", "metrics.jsonl", "result.json"),
        *("latest_checkpoint.json", "checkpoints", "method", "logs", "inputs.json"),
    }
    assert run.checkpoints == [0, 16, 20]
    latest = json.loads((run.path / "latest_checkpoint.json").read_text())
    assert latest == {"step": 20, "path": "checkpoints/step_000000020"}
    assert {path.suffix for path in (run.path / latest["path"]).iterdir()} == {
        ".json",
        ".safetensors",
    }

    assert steps_of(run, "train") == [8, 16, 20]
    assert steps_of(run, "validation") == steps_of(run, "eval") == [0, 10, 20]
    assert run.status.items() >= {"state": "finished", "step": 20, "steps": 20}.items()
    assert run.result["metrics"]["weight"] == run.load()[1].weight.item()
    assert run.result["metrics"]["validation_loss"] < run.rows("validation")[0]["loss"] / 4
    assert run.manifest["parameters"].items() >= {"slope": 2.0, "lr": 0.1}.items()
    assert run.manifest["versions"]["torch"] in torch.__version__
    assert "train step 16: " in (run.path / "logs/rank_0.log").read_text()


def test_an_unbroken_run_only_appends_to_its_metrics():
    class Tailing(Line):
        def before_step(self, model, step):
            if step.number == 0:
                os.link("run/metrics.jsonl", "tail")

    robowb.fit(Tailing(), out="run", eval_every=5, **SHORT)
    assert Path("tail").samefile("run/metrics.jsonl")


def test_a_train_row_is_the_mean_since_the_row_before():
    fine = robowb.fit(Line(), out="fine", log_every=1, **SHORT).metrics.query("kind == 'train'")
    coarse = robowb.fit(Line(), out="coarse", log_every=10, save_every=0, **SHORT)
    assert coarse.rows("train")[1]["loss"] == pytest.approx(fine["loss"][10:].mean())


def test_looking_saving_and_loader_workers_never_change_training():
    common = SHORT | {"steps": 7, "shards": 4}
    quiet = robowb.fit(Everything(), out="quiet", eval_every=0, save_every=0, **common)
    busy = robowb.fit(Everything(), out="busy", eval_every=2, save_every=1, workers=2, **common)
    other_seed = robowb.fit(Everything(), out="other", seed=1, eval_every=0, **common)
    assert weights_of(quiet) == weights_of(busy) != weights_of(other_seed)
    assert quiet.result["metrics"] == busy.result["metrics"]


def test_fit_leaves_the_callers_process_as_it_was():
    torch.manual_seed(3)
    method = Line()
    before = torch.get_rng_state().tolist(), signal.getsignal(signal.SIGINT), dict(vars(method))
    robowb.fit(method, **SHORT).load()
    assert before == (torch.get_rng_state().tolist(), signal.getsignal(signal.SIGINT), vars(method))


@pytest.mark.parametrize(
    "mishap, error, state, saved",
    [
        ("SIGINT at 6", robowb.Stopped, "stopped", 7),
        ("SIGUSR1 at 6", robowb.Stopped, "stopped", 7),
        ("SIGTERM in evaluate", robowb.Stopped, "stopped", 20),
        ("bug at 13", ZeroDivisionError, "failed", 10),
        ("nan at 13", robowb.RunFailed, "failed", 10),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_broken_run_continues_to_the_unbroken_runs_bits(
    monkeypatch, precision, mishap, error, state, saved
):
    options = SHORT | {
        "schedule": "cosine",
        "warmup": 3,
        "log_every": 3,
        "save_every": 10,
        "precision": precision,
    }
    unbroken = robowb.fit(Line(), out="unbroken", **options)

    monkeypatch.setenv("ROBOWB_MISHAP", mishap)
    with pytest.raises(error):
        robowb.fit(Line(), out="broken", **options)
    run = robowb.Run("broken")
    assert (run.status["state"], run.checkpoints[-1], run.result) == (state, saved, None)

    monkeypatch.delenv("ROBOWB_MISHAP")
    robowb.fit(Line(), out="broken", **options)
    assert weights_of(run) == weights_of(unbroken)
    assert run.result["metrics"] == unbroken.result["metrics"]
    assert curves_of(run) == curves_of(unbroken)


def test_without_out_the_same_call_finds_its_run_and_an_edit_starts_another():
    first = robowb.fit(Line(), **SHORT)
    before = files_of(first)
    assert first.path.parent == Path("papermill_runs").absolute()
    assert robowb.fit(Line(), **SHORT, log_every=3).path == first.path

    others = [robowb.fit(Line(slope=3), **SHORT), robowb.fit(Line(), **SHORT | {"steps": 5})]
    assert len({run.path for run in [first, *others]}) == 3
    assert files_of(first) == before


def test_more_steps_extend_a_finished_run():
    short = robowb.fit(Line(), **SHORT)
    extended = robowb.fit(Line(), out=short.path, **SHORT | {"steps": 30})
    assert extended.path == short.path and extended.result["step"] == 30
    assert weights_of(extended) == weights_of(robowb.fit(Line(), out="x", **SHORT | {"steps": 30}))


def test_a_changed_evaluation_is_redone_without_training():
    run = robowb.fit(Line(), **SHORT)
    trained = run.rows("train")
    assert robowb.fit(Line(probes=5), **SHORT).path == run.path
    assert run.result["metrics"]["probes"] == 5
    assert run.rows("train") == trained and steps_of(run, "eval").count(20) == 1


def test_a_run_that_failed_at_once_does_not_block_its_fix(monkeypatch):
    monkeypatch.setenv("ROBOWB_MISHAP", "bug at 0")
    with pytest.raises(ZeroDivisionError):
        robowb.fit(Line(), out="run", **SHORT)
    assert robowb.Run("run").status["reason"] == "ZeroDivisionError: a bug in the loss"
    monkeypatch.delenv("ROBOWB_MISHAP")
    with pytest.raises(robowb.BadInput, match="slope was"):
        robowb.Run("run").resume(slope=1)
    assert robowb.fit(Line(slope=1), out="run", **SHORT).result


@pytest.mark.parametrize(
    "options, advice",
    [
        ({"stepz": 3}, "Did you mean 'steps'"),
        ({"shards": 4, "nproc": 3}, "from 1, 2, 4"),
        ({"nproc": 2, "launcher": "kernel", "device": "cpu"}, "one process"),
        ({"require_clean_git": True}, "no git commit"),
        ({"init_from": "nowhere"}, "init_from must be a run"),
        ({"wandb_mode": "on"}, "wandb_mode cannot be 'on'"),
        ({"out": "notes.txt"}, "is a file"),
        ({"out": "notes.txt/run"}, "is a file"),
        ({"out": "."}, "already holds 'notes.txt'"),
    ],
)
def test_bad_options_are_refused_before_the_data_is_prepared(options, advice):
    class Costly(Line):
        def prepare(self):
            raise AssertionError("the work has begun")

    Path("notes.txt").touch()
    with pytest.raises(robowb.BadInput, match=advice):
        robowb.fit(Costly(), **options)
    assert [path.name for path in Path().iterdir()] == ["notes.txt"]


def test_evaluating_again_gives_the_result_and_changes_nothing():
    run = robowb.fit(Line(), **SHORT)
    before = files_of(run)
    assert run.evaluate(device="cpu") == {"step": 20, "metrics": run.result["metrics"]}
    assert run.evaluate(step=0, probes="7")["metrics"]["probes"] == 7
    with pytest.raises(robowb.BadInput, match="Did you mean 'probes'"):
        run.evaluate(probe=7)
    assert files_of(run) == before


def test_a_later_format_is_refused():
    manifest = robowb.fit(Line(), out="run", **SHORT).manifest
    Path("run/manifest.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(robowb.BadInput, match="Upgrade robowb"):
        robowb.fit(Line(), out="run", **SHORT)


def test_a_run_with_no_recorded_call_is_read_but_not_continued():
    run = robowb.fit(Line(), out="run", **SHORT)
    kept = {k: v for k, v in run.manifest.items() if k not in ("call", "changes", "launches", "id")}
    Path("run/manifest.json").write_text(json.dumps(kept))
    assert run.load()[1].weight.item() == run.result["metrics"]["weight"]
    for attempt in (run.resume, lambda: robowb.fit(Line(), out="run", **SHORT)):
        with pytest.raises(robowb.BadInput, match="read but not continued"):
            attempt()
    assert robowb.fit(Line(), out="run", restart=True, **SHORT).manifest["call"]
