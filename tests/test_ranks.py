"""Real torchrun. A launch costs seconds, so each one answers several questions."""

import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from commands import ROBOWB, call, outputs, wait_until, weights_of, write_notebook
from toys import Everything

import robowb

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


def test_one_rank_and_two_end_on_the_same_bits():
    options = {"steps": 7, "batch_size": 11, "shards": 4, "deterministic": True, "device": "cpu"}
    options |= {"lr": 0.05, "clip": 0.5, "eval_every": 0}
    one = robowb.fit(Everything(), out="one", **options)
    two = robowb.fit(Everything(), out="two", nproc=2, workers=1, **options)

    assert weights_of(one) == weights_of(two)
    assert [row["loss"] for row in one.rows("train")] == [row["loss"] for row in two.rows("train")]
    alone, shared = one.result["metrics"], two.result["metrics"]
    assert all(alone[name] == shared[name] for name in ("validation_loss", "draws"))
    assert (alone["processes"], shared["processes"]) == (1, 2)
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
    call(ROBOWB, "run", notebook, "--nproc", 2)
    call(ROBOWB, "run", notebook, "--out", "alone")

    run, alone = robowb.Run("run"), robowb.Run("alone")
    assert run.rows("event")[0].items() >= {"nproc": 2, "launcher": "torchrun"}.items()
    assert run.load().weight.item() == pytest.approx(2, abs=0.05)
    for name in ("loss", "grad_norm"):
        assert run.rows("train")[0][name] == pytest.approx(alone.rows("train")[0][name])
    assert "finished" in outputs("run/notebook.ipynb", "robowb.fit")[-1].data["text/html"]


def test_an_error_on_rank_1_is_one_traceback_with_the_cells_line(notebook):
    done = call(ROBOWB, "run", notebook, "--nproc", 2, "-p", "failing_shard", 1, code=1)

    assert done.stderr.count("Traceback") == 1
    for words in ("Rank 1 failed", "Cell In[3], line 12, in loss", "x = x.no_such_attribute"):
        assert words in done.stderr
    assert "Connection" not in done.stderr
    assert "no_such_attribute" in robowb.Run("run").status["reason"]
    assert not Path("later_cell").exists()


@pytest.mark.parametrize(
    "nproc, number, code",
    [(1, signal.SIGINT, 75), (2, signal.SIGTERM, 75), (2, signal.SIGKILL, -signal.SIGKILL)],
)
def test_a_signal_to_the_command_saves_the_run_and_leaves_no_process(notebook, nproc, number, code):
    status = Path("run/status.json")
    words = [ROBOWB, "run", notebook, "--nproc", str(nproc), "-p", "steps", "1e7"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as command:
        try:
            wait_until(lambda: status.exists() and json.loads(status.read_text())["step"] > 0)
            assert robowb.Run("run").status["state"] == "running"
            family = psutil.Process(command.pid).children(recursive=True)
            command.send_signal(number)
            _, said = command.communicate(timeout=120)
        finally:
            command.kill()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(alive, family)))
    run = robowb.Run("run")
    assert command.returncode == code and "Traceback" not in said
    assert len(family) == (1 if nproc == 1 else 4)
    assert run.status["state"] == "stopped" and run.checkpoints[-1] == run.status["step"] > 0
    assert not Path("later_cell").exists()


def test_the_same_error_in_the_kernel_is_shown_without_the_engines_frames(notebook):
    said = call(ROBOWB, "run", notebook, "-p", "failing_shard", 1, code=1).stderr
    assert "x = x.no_such_attribute" in said and "robowb/engine" not in said
