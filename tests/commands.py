"""Helpers for tests that drive real commands and notebooks."""

import subprocess
import sys
import time
from pathlib import Path

import nbformat
from nbformat import v4

ROOT = Path(__file__).resolve().parent.parent
ROBOWB, PAPERMILL = (str(Path(sys.executable).with_name(n)) for n in ("robowb", "papermill"))


def call(*words, code=0):
    """Run a command, and require its exit code."""
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=600)
    assert done.returncode == code, done.stdout + done.stderr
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
