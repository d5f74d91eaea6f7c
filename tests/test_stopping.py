"""Every way to stop a run, on real processes."""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from commands import (
    PAPERMILL,
    ROBOWB,
    cli,
    ends,
    signal_every_process,
    started,
    step_of,
    wait_until,
    weights_of,
    write_notebook,
)
from jupyter_client.manager import run_kernel
from toys import SHORT, Line

import robowb

CELL = """
import os, time, robowb, toys

class Slow(toys.Line):
    def prepare(self):
        open("preparing", "w").close()
        time.sleep(1000 if os.environ.get("ROBOWB_STUCK") == "prepare" else 0)

    def after_step(self, model, step):
        if step.number == 30 and os.environ.get("ROBOWB_STUCK") == "step":
            open("stuck", "w").close()
            time.sleep(1000)
"""
FIT = """robowb.fit(
    Slow(), out=out, steps=10**7, save_every=save_every, nproc=nproc, workers=1, device="cpu"
)"""


@pytest.fixture
def notebook():
    parameters = "out = 'run'\nnproc = 1\nsave_every = 0"
    return write_notebook("mine.ipynb", parameters, CELL, FIT, "open('later_cell', 'w')")


def assert_saved_and_stopped(reason):
    status = (run := robowb.Run("run")).status
    assert (status["state"], status["reason"]) == ("stopped", reason)
    assert run.checkpoints[-1] == status["step"] > 0
    assert not Path("later_cell").exists()


@pytest.mark.parametrize(
    "number, whom, reason",
    [
        (signal.SIGINT, "group", "interrupt"),
        (signal.SIGHUP, "command", "SIGHUP"),
        (signal.SIGTERM, "every process", "SIGTERM"),
    ],
)
def test_a_signal_saves_the_run_and_leaves_no_process(notebook, number, whom, reason):
    with started(ROBOWB, "run", notebook) as command:
        wait_until(lambda: step_of("run") > 0)
        if whom == "every process":
            signal_every_process(command, number)
            assert "robowb resume run" in ends(command, 75)
        else:
            # The same signal ends the `tee`, or the terminal, that the command prints to.
            command.stdout.close()
            (os.killpg if whom == "group" else os.kill)(command.pid, number)
            assert command.wait(180) == 75
    assert_saved_and_stopped(reason)


def test_ranks_save_and_leave_when_a_scheduler_terminates_papermill(notebook):
    with started(PAPERMILL, notebook, "out.ipynb", "-p", "nproc", 2) as command:
        wait_until(lambda: step_of("run") > 0)
        command.terminate()
    status = robowb.Run("run").status
    assert_saved_and_stopped(status["reason"])
    assert status["reason"] in ("its launcher ended", "interrupt")


def test_the_kernels_interrupt_saves_and_the_same_cell_continues():
    with run_kernel(kernel_name="python3") as client:
        client.execute_interactive(f"{CELL}\nout, nproc, save_every = 'run', 1, 0", timeout=120)

        def run_cell_until(stop):
            before = robowb.Run("run").checkpoints[-1] if Path("run").exists() else 0
            client.execute(FIT)
            wait_until(lambda: step_of("run") > before)
            stop()
            reply = client.get_shell_msg(timeout=120)["content"]
            assert " ".join(reply["traceback"]) == f"Stopped: {reply['evalue']}"
            return robowb.Run("run").status["step"]

        first = run_cell_until(client.parent.interrupt_kernel)
        assert_saved_and_stopped("interrupt")
        time.sleep(0.5)  # a kernel drops requests that come right after an error
        run_cell_until(lambda: cli("stop", "run"))
        assert_saved_and_stopped("robowb stop")
    assert [launch["step"] for launch in robowb.Run("run").manifest["launches"]] == [0, first]


def test_a_second_ctrl_c_leaves_at_once(notebook, monkeypatch):
    monkeypatch.setenv("ROBOWB_STUCK", "step")
    with started(ROBOWB, "run", notebook, "-p", "save_every", 20) as command:
        wait_until(lambda: Path("stuck").exists() and 20 in robowb.Run("run").checkpoints)
        assert "another process" in cli("resume", "run", code=2).stderr
        for _ in range(2):
            command.send_signal(signal.SIGINT)
            time.sleep(0.5)
        assert "last checkpoint" in ends(command, 75)
    assert_saved_and_stopped("interrupt")


def test_a_stop_that_outlasts_the_grace_keeps_the_last_checkpoint(notebook, monkeypatch):
    monkeypatch.setenv("ROBOWB_STUCK", "step")
    monkeypatch.setenv("ROBOWB_GRACE_SECONDS", "1")
    with started(ROBOWB, "run", notebook, "-p", "save_every", 20) as command:
        wait_until(lambda: Path("stuck").exists() and 20 in robowb.Run("run").checkpoints)
        command.terminate()
        assert "more than grace_seconds" in ends(command, 75)
    assert_saved_and_stopped("SIGTERM")


def test_stop_reaches_a_command_that_is_still_collecting(notebook, monkeypatch):
    monkeypatch.setenv("ROBOWB_STUCK", "prepare")
    with started(ROBOWB, "run", notebook, "--out", "run") as command:
        wait_until(Path("preparing").exists)
        assert "before any training" in cli("stop", "run").stdout
        assert "(robowb stop)" in ends(command, 75)
    assert not Path("run").exists()


@pytest.mark.parametrize("deaf", [False, True])
def test_a_cell_that_does_not_train_is_interrupted_and_if_need_be_killed(deaf):
    cell = f"""
import signal, time
{"signal.signal(signal.SIGINT, signal.SIG_IGN)" if deaf else ""}
try:
    open("waiting", "w").close()
    time.sleep(1000)
finally:
    open("cleaned_up", "w").close()
"""
    with started(ROBOWB, "run", write_notebook("mine.ipynb", "", cell)) as command:
        wait_until(Path("waiting").exists)
        command.terminate()
        assert "was interrupted" in ends(command, 75)
    assert Path("cleaned_up").exists() != deaf


def test_a_script_is_stopped_by_a_signal_to_its_group_and_shown_when_it_is_not_running():
    script = f"{CELL}\nout, nproc, save_every = 'run', 1, 0\n"
    Path("script.py").write_text(script + FIT)
    with started("nohup", sys.executable, "script.py") as command:
        wait_until(lambda: step_of("run") > 0)
        os.killpg(command.pid, signal.SIGHUP)
        os.killpg(command.pid, signal.SIGUSR1)
        ends(command, 75)
    assert_saved_and_stopped("SIGUSR1")
    assert "run is not running: stopped at step" in cli("stop", "run").stdout
    assert not Path("run/.stop").exists()


def test_a_stop_ends_an_evaluation_that_never_polls_and_saves_the_weights_from_before_it():
    class Swapping(Line):
        def evaluate(self, model, evaluation):
            kept = model[1].weight.clone()
            model[1].weight.zero_()
            if evaluation.step == 12 and os.path.exists("broken") and not os.path.exists("asked"):
                Path("asked").touch()
                threading.Thread(target=robowb.Run("broken").stop).start()
                with contextlib.suppress(Exception):
                    time.sleep(1000)
            model[1].weight.copy_(kept)
            return {"weight": kept}

    options = SHORT | {"eval_every": 6, "save_every": 0}
    unbroken = robowb.fit(Swapping(), out="unbroken", **options)
    with pytest.raises(robowb.Stopped, match=r"saved at step 12 of 20 \(robowb stop\)"):
        robowb.fit(Swapping(), out="broken", **options)
    broken = robowb.fit(Swapping(), out="broken", **options)
    assert weights_of(broken) == weights_of(unbroken)
    assert [row["step"] for row in broken.rows("eval")] == [0, 6, 12, 18, 20]


class Paced(Line):
    def after_step(self, model, step):
        time.sleep(0.02)


def test_max_minutes_stops_by_itself_and_each_launch_gets_further():
    with pytest.raises(robowb.Stopped, match=r"\(max_minutes\)"):
        robowb.fit(Paced(), out="long", **SHORT | {"steps": 10**7}, max_minutes=0.02)
    assert robowb.Run("long").checkpoints[-1] == robowb.Run("long").status["step"] > 0

    launches, run = 0, None
    while run is None:
        launches += 1
        assert launches <= 21
        with contextlib.suppress(robowb.Stopped):
            run = robowb.fit(Paced(), out="run", **SHORT, max_minutes=1e-6)
    assert launches > 1 and weights_of(run) == weights_of(robowb.fit(Paced(), out="x", **SHORT))


def test_save_minutes_saves_between_the_steps_that_save_every_names():
    options = SHORT | {"save_every": 0}
    timed = robowb.fit(Paced(), out="timed", save_minutes=0.001, **options)
    plain = robowb.fit(Paced(), out="plain", **options)
    assert len(timed.checkpoints) > 2 and plain.checkpoints == [0, 20]
    assert torch.equal(timed.load()[1].weight, plain.load()[1].weight)
