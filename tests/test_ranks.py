"""Real torchrun. A launch costs seconds, so each one answers several questions."""

import os
import time
from pathlib import Path

import pytest
import torch
from commands import children_left, cli, outputs, weights_of, write_notebook
from toys import SHORT, Everything, Line

import robowb
from robowb.experiment.preflight import options_for_machine

PARAMETERS = "out = 'run'\nnproc = 1\nsteps = 200\nfailing_shard = -1"
CELL = """
import torch, robowb

class Doubling(robowb.Method):
    def train_data(self):
        return torch.randn(64, 1)

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, x, step):
        if step.number == 3 and step.shard == failing_shard:
            x = x.no_such_attribute
        return (model(x) - 2 * x).square().mean()
"""
FIT = "robowb.fit(Doubling(), out=out, steps=steps, lr=0.1, shards=2, nproc=nproc, device='cpu')"


@pytest.fixture
def notebook():
    return write_notebook("mine.ipynb", PARAMETERS, CELL, FIT, "open('later_cell', 'w')")


def test_a_run_goes_from_two_ranks_to_one_to_four_and_ends_on_the_same_bits(monkeypatch):
    options = {"steps": 7, "batch_size": 11, "shards": 4, "deterministic": True, "device": "cpu"}
    options |= {"lr": 0.05, "clip": 0.5, "eval_every": 0, "schedule": "cosine", "log_every": 2}
    one = robowb.fit(Everything(), out="one", **options)

    for nproc, last in [(2, 1), (1, 3)]:
        monkeypatch.setenv("ROBOWB_MISHAP", f"SIGTERM after {last}")
        with pytest.raises(robowb.Stopped, match=rf"at step {last + 2} of 7 \(SIGTERM\)"):
            robowb.fit(Everything(), out="two", nproc=nproc, workers=1, **options)
    monkeypatch.delenv("ROBOWB_MISHAP")
    with pytest.raises(robowb.BadInput, match="Choose nproc from 1, 2, 4"):
        robowb.Run("two").resume(nproc=3)
    two = robowb.Run("two").resume(nproc=4)

    assert [(at["step"], at["nproc"]) for at in two.manifest["launches"]] == [
        (0, 2),
        (3, 1),
        (5, 4),
    ]
    assert weights_of(one) == weights_of(two)
    assert [row["loss"] for row in one.rows("train")] == [row["loss"] for row in two.rows("train")]
    alone, shared = one.result["metrics"], two.result["metrics"]
    assert all(alone[name] == shared[name] for name in ("validation_loss", "draws"))
    assert (alone["processes"], shared["processes"]) == (1, 4)
    assert sorted(path.name for path in two.path.glob("media/*/*")) == ["0.txt", "1.txt"]
    assert shared["ports"] > 0 and shared["public_ports"] == 0

    start, end = two.load(step=0), two.load()
    assert end.usage.sum() == 5 * 11 + 2 * 2
    assert end.online[1].num_batches_tracked == 7
    assert not torch.equal(start.rare.weight, end.rare.weight)
    # AdamW would have decayed this weight, had it been given a gradient of zeros.
    assert torch.equal(start.idle.weight, end.idle.weight)


def test_a_method_from_a_cell_trains_on_two_ranks(notebook):
    assert len(CELL.splitlines()) < 25
    cli("run", notebook, "--nproc", 2)
    cli("run", notebook, "--out", "alone")

    run, alone = robowb.Run("run"), robowb.Run("alone")
    assert run.rows("event")[0].items() >= {"nproc": 2, "launcher": "torchrun"}.items()
    assert run.load().weight.item() == pytest.approx(2, abs=0.05)
    for name in ("loss", "grad_norm"):
        assert run.rows("train")[0][name] == pytest.approx(alone.rows("train")[0][name])
    assert "finished" in outputs("run/notebook.ipynb", "robowb.fit")[-1].data["text/html"]


def test_an_error_on_rank_1_is_one_traceback_with_the_cells_line(notebook):
    done = cli("run", notebook, "--nproc", 2, "-p", "failing_shard", 1, code=1)

    assert done.stderr.count("Traceback") == 1
    for words in ("Rank 1 failed", "Cell In[3], line 12, in loss", "x = x.no_such_attribute"):
        assert words in done.stderr
    assert "Connection" not in done.stderr
    assert "no_such_attribute" in robowb.Run("run").status["reason"]
    assert not Path("later_cell").exists()


def test_ranks_are_fresh_may_evaluate_at_length_and_are_named_when_they_hang(monkeypatch):
    class Stuck(Line):
        def evaluate(self, model, evaluation):
            # Rank 1 waits here for longer than a step may take.
            time.sleep(7 if os.environ["RANK"] == "0" else 0)
            return {"forked": hasattr(torch, "touched_by_an_earlier_cell")}

        def after_step(self, model, step):
            while step.number == 4 and os.environ["RANK"] == "1":
                time.sleep(1)

    monkeypatch.setattr(torch, "touched_by_an_earlier_cell", True, raising=False)
    monkeypatch.setenv("ROBOWB_HANG_MINUTES", "0.1")
    with pytest.raises(robowb.RunFailed, match=r"^Rank 1 hung.*checkpoint at step 4 is kept"):
        robowb.fit(Stuck(), out="run", nproc=2, eval_every=10, **SHORT)

    run = robowb.Run("run")
    assert run.rows("eval")[0]["forked"] == 0
    assert run.status["state"] == "failed" and run.status["reason"].startswith("Rank 1 hung")
    assert "in after_step" in (run.path / "logs/rank_1.log").read_text()
    assert not children_left()


def test_a_non_finite_gradient_on_rank_1_stops_both_ranks_and_names_its_sample():
    class Rooted(Line):
        def train_data(self):
            return torch.arange(50.0)[:, None] - 37

        def validation_data(self):
            return None

        def indices(self, size, step):
            return range(8 * step.number, 8 * step.number + 8)

        def loss(self, model, x, step):
            return {"root": robowb.Term((model[1].weight * x).abs().sqrt().mean())}

    words = "step 5: the gradient of the term 'root' .* in shard 1, because of sample 37 "
    with pytest.raises(robowb.RunFailed, match=words):
        robowb.fit(Rooted(), out="run", nproc=2, **SHORT)
    assert robowb.Run("run").checkpoints == [0, 2, 4] and not children_left()


def test_an_explicit_device_wins_over_the_gpus_that_are_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    options = robowb.fit(Line(), **SHORT | {"shards": 8}).manifest["options"]
    assert (options["device"], options["nproc"], options["launcher"]) == ("cpu", 1, "kernel")
    for given, devices in [({}, list(range(8))), ({"nproc": 1}, [0]), ({"devices": [5]}, [5])]:
        assert options_for_machine({"shards": 8, **given}).devices == devices


def test_the_same_error_in_the_kernel_is_shown_without_the_engines_frames(notebook):
    said = cli("run", notebook, "-p", "failing_shard", 1, code=1).stderr
    assert "x = x.no_such_attribute" in said and "robowb/engine" not in said
