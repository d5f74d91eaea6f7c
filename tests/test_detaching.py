"""Runs and commands that go on without their caller."""

import functools
import os
import signal
import sys
from pathlib import Path

import pytest
import toys
from commands import ROBOWB, call, cli, started, step_of, wait_until, weights_of, write_notebook

import robowb
from robowb.launch.detach import detach

METHOD = """
import os, time
import robowb, toys

class Waiting(toys.Line):
    def after_step(self, model, step):
        while step.number == 5 and not os.path.exists("go"):
            time.sleep(0.05)
        if os.path.exists("break"):
            raise KeyError("no such joint")
"""
OPTIONS = "steps=12, log_every=1, device='cpu', threads=1, deterministic=True"


@pytest.fixture(autouse=True)
def nothing_keeps_waiting(empty_working_directory):
    yield
    Path("go").touch()


def test_a_detached_run_outlives_its_caller_and_the_same_call_comes_back_to_it():
    Path("train.py").write_text(f"{METHOD}\nrobowb.fit(Waiting(), {OPTIONS}, detach=True).attach()")
    with started(sys.executable, "train.py") as first:
        assert "Starting" in first.stdout.readline() and "attach()" in first.stdout.readline()
        os.killpg(first.pid, signal.SIGKILL)
        (run,) = map(robowb.Run, Path("papermill_runs").iterdir())
        with started(sys.executable, "train.py") as second:
            assert "is already training" in second.stdout.readline()
            assert "training: " in second.stdout.readline()
            second.send_signal(signal.SIGINT)
            assert "goes on training" in second.stdout.read() and second.wait() == 75
        with pytest.raises(robowb.BadInput, match=r"attach\(\)"):
            run.resume()

        Path("go").touch()
        assert run.attach().result["step"] == 12 and len(run.manifest["launches"]) == 1
    here = robowb.fit(toys.Line(), steps=12, device="cpu", threads=1, deterministic=True)
    assert weights_of(run) == weights_of(here)


def test_attach_shows_why_a_detached_run_failed():
    Path("break").touch()
    Path("train.py").write_text(f"{METHOD}\nrobowb.fit(Waiting(), out='run', detach=True)")
    call(sys.executable, "train.py")
    wait_until(lambda: "KeyError" in Path("run/logs/detached.log").read_text())
    with pytest.raises(robowb.RunFailed, match=r'(?s)has failed.*raise KeyError\("no such joint'):
        robowb.Run("run").attach()


def test_a_detached_command_refuses_in_front_and_works_behind():
    fit = f"robowb.fit(Waiting(), out=out, seed=seed, {OPTIONS})"
    write_notebook("wait.ipynb", "out = None\nseed = 0", METHOD, fit)
    said = cli("run", "wait.ipynb", "-p", "seed", -1, "--detach", code=2).stderr
    assert "seed is -1" in said

    with started(ROBOWB, "run", "wait.ipynb", "--out", "run", "--detach") as command:
        assert "robowb status run" in command.stdout.read() and command.wait() == 0
        assert "running" in cli("status", "run").stdout
        wait_until(lambda: step_of("run") >= 0)
        Path("go").touch()
    assert robowb.Run("run").result and Path("run/notebook.ipynb").exists()


def test_refused_work_has_not_begun_however_long_its_process_takes_to_end():
    code = (
        "import atexit, time, robowb; atexit.register(time.sleep, 1);"
        "raise robowb.BadInput('no such joint')"
    )
    with pytest.raises(robowb.BadInput, match="no such joint"):
        detach(functools.partial(exec, code, {}), begun=any)
