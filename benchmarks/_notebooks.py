"""Notebooks for the benchmarks to run, and the commands that run them."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import nbformat
from nbformat import v4

BIN = Path(sys.executable).parent


def write_notebook(path: Path, parameters: str, *cells: str) -> Path:
    first = v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = v4.new_notebook(
        cells=[first, *map(v4.new_code_cell, cells)], metadata={"kernelspec": kernel}
    )
    nbformat.write(notebook, path)
    return path


def timed(
    tool: str, *arguments: object, folder: Path, env: Mapping[str, str] | None = None, code: int = 0
) -> tuple[float, str]:
    """The seconds that an installed command takes in `folder`, and all that it prints."""
    paths = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    paths["PYTHONPATH"] = str(Path(__file__).resolve().parent)
    began = time.perf_counter()
    done = subprocess.run(
        [BIN / tool, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **paths, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode != code:
        raise SystemExit(f"{tool} ended with {done.returncode}:\n{done.stdout[-3000:]}")
    return time.perf_counter() - began, done.stdout
