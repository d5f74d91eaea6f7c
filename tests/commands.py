"""Helpers for tests that drive real commands and notebooks."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import nbformat
import psutil
from nbformat import v4

import robowb
from robowb.base.progress import note_once
from robowb.cli import run_command
from robowb.runs.metrics import TIMING_KEYS

ROOT = Path(__file__).resolve().parent.parent
ROBOWB, PAPERMILL = (str(Path(sys.executable).with_name(n)) for n in ("robowb", "papermill"))


def call(*words, code=0):
    """Run a command, and require its exit code."""
    for _ in range(2):
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=600)
        # Plain papermill picks its kernel's ports before it binds them, and a parallel test may
        # take one. No cell has run by then.
        if words[0] != PAPERMILL or "ZMQError: Address already in use" not in done.stderr:
            break
    assert done.returncode == code, done.stdout + done.stderr
    return done


def cli(*words, code=0):
    """The same for `robowb WORDS` in this process, which has imported torch already."""
    stdout, stderr = io.StringIO(), io.StringIO()
    note_once.cache_clear()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        ended = run_command(list(map(str, words)))
    done = subprocess.CompletedProcess(words, ended, stdout.getvalue(), stderr.getvalue())
    assert ended == code, done.stdout + done.stderr
    return done


def write_notebook(path, parameters, *cells):
    """A notebook with a tagged parameters cell, and then `cells`."""
    first = v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = [first, *(v4.new_code_cell(cell.strip()) for cell in cells)]
    nbformat.write(v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


def outputs(path, containing=""):
    """The outputs of the executed notebook's code cells whose source has `containing`."""
    cells = nbformat.read(path, as_version=4).cells
    return [out for cell in cells if containing in cell.source for out in cell.get("outputs", [])]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def files_of(folder):
    """The content of every file in a folder."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights_of(run):
    """The bytes of a run's latest weights."""
    return max(Path(run).glob("checkpoints/step_*/model.safetensors")).read_bytes()


def curves_of(run):
    """A run's rows without their timing, and without the events of its launches."""
    rows = [row for row in run.rows() if row["kind"] != "event"]
    return [{k: row[k] for k in row.keys() - TIMING_KEYS} for row in rows]


def step_of(run):
    """The step that a run is training at, or -1."""
    status = robowb.Run(run).status if Path(run, "manifest.json").exists() else {}
    return status["step"] if status.get("state") == "running" else -1


@contextlib.contextmanager
def started(*words):
    """A command in a process group of its own. None of its processes may outlive the block."""
    mark = uuid.uuid4().hex

    def family(more=()):
        everyone = psutil.process_iter(["environ", *more])
        return [p for p in everyone if (p.info["environ"] or {}).get("TEST_MARK") == mark]

    with subprocess.Popen(
        list(map(str, words)),
        env=os.environ | {"TEST_MARK": mark},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # Under nohup, the command would inherit that SIGHUP is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as command:
        command.family = family
        try:
            yield command
            wait_until(lambda: not family(), seconds=60)
        finally:
            for process in family():
                process.kill()


def ends(command, code):
    """Wait for a started command, require its exit code, and return what it said."""
    said, _ = command.communicate(timeout=180)
    assert command.returncode == code and "Traceback" not in said, said
    return said


def children_left():
    """This process's descendants, apart from the helpers that multiprocessing keeps for good."""
    children = psutil.Process().children(recursive=True)
    return [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]


def signal_every_process(command, number):
    """Signal all that a started command has become, as a scheduler does."""
    for process in command.family():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def places_that_wait(package, method, config):
    """Where a step would wait for a GPU. Faking one needs a process of its own."""
    cell = f"""
import sys
sys.path.insert(0, {str(ROOT / "scripts")!r})
from fake_gpu import waits_in_a_step
from robowb.methods.{package} import {method}
print(*waits_in_a_step({method}(**{config!r}), shards=2, batch_size=8, steps=10), sep="\\n")
"""
    return call(sys.executable, "-c", cell).stdout.split()
