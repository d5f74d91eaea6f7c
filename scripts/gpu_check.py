"""`make gpu-check`: the CUDA tests, the loop's speed and each method's `reference` model.

Usage: gpu_check.py [PART ...], where a part is `tests`, `loop` or a method. The table is also
written to gpu_check.md. Without a GPU, the methods' steps are done on fake tensors.
"""

import functools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch
from fake_gpu import waits_in_a_step
from loop_speed import beside_a_bare_loop
from reference_methods import METHODS

import robowb
from robowb.base.errors import check_names
from robowb.base.processes import cores
from robowb.cli import exit_code
from robowb.data.driver import check_driver

STEPS = 12
WARM_UP = 4
TESTS = Path(__file__).parent.parent / "tests"
TABLE = Path("gpu_check.md")
GPUS = torch.cuda.device_count()


class Row(NamedTuple):
    check: str
    result: str
    seconds: float
    found: str = ""


def test_rows(folder: Path) -> list[Row]:
    """The tests share the card, as most of their time goes into starting processes."""
    files = [file for file in TESTS.glob("test_*.py") if "mark.gpu" in file.read_text()]
    workers = min(6, max(1, cores() // 2))
    report = folder / "report.xml"
    command = [sys.executable, "-m", "pytest", "-qm", "gpu", f"-n{workers}", f"--junitxml={report}"]
    if (code := subprocess.run([*command, *map(str, files)]).returncode) > 1:
        raise RuntimeError(f"pytest has ended with the code {code}")
    rows = []
    for case in ElementTree.parse(report).iter("testcase"):
        name = case.attrib["name"].removeprefix("test_").replace("_", " ")
        ending = next(iter(case), None)
        result = "ok" if ending is None else "not run" if ending.tag == "skipped" else "FAILED"
        said = "" if ending is None else ending.get("message", "").partition("\n")[0][:80]
        rows.append(Row(name, result, float(case.attrib["time"]), said))
    return rows


def on_gpus(method: robowb.Method, folder: Path) -> str:
    """Fresh ranks, so that one method's memory is not the next one's."""
    rarely = {"log_every": WARM_UP, "eval_every": 0, "save_every": 0, "warmup": 0}
    run = robowb.fit(
        method, out=folder / "run", steps=STEPS, device="cuda", launcher="torchrun", **rarely
    )
    rate = statistics.median(row["steps_per_second"] for row in run.rows("train")[1:])
    options = run.manifest["options"]
    peak = (run.result or {})["peak_gpu_bytes"]
    return (
        f"{rate:.3g} steps/s of {options['batch_size']} samples in {options['precision']}, "
        f"nproc {options['nproc']}, peak {peak / 1e9:.2f} GB"
    )


def on_fake_tensors(method: robowb.Method) -> str:
    waits = waits_in_a_step(method, shards=2, batch_size=8, steps=1000, precision="fp32")
    places = f", in {', '.join(sorted({at.partition(':')[0] for at in waits}))}" if waits else ""
    return f"every tensor is on its device; a step waits for it {waits.total()} times{places}"


def method_rows(name: str, folder: Path) -> list[Row]:
    began = time.monotonic()
    method = METHODS[name](folder)
    found = on_gpus(method, folder) if GPUS else on_fake_tensors(method)
    result = "ok" if GPUS else "faked"
    return [Row(f"{name}: its reference model", result, time.monotonic() - began, found)]


def loop_rows(folder: Path) -> list[Row]:
    began = time.monotonic()
    ours, bare = beside_a_bare_loop("cuda" if GPUS else "cpu", folder)
    found = f"{ours:.0f} steps/s, and a bare loop {bare:.0f}: a ratio of {ours / bare:.2f}"
    return [
        Row("the loop's speed", "ok" if GPUS else "on the CPU", time.monotonic() - began, found)
    ]


PARTS: dict[str, Callable[[Path], list[Row]]] = {
    "tests": test_rows,
    "loop": loop_rows,
    **{name: functools.partial(method_rows, name) for name in METHODS},
}


def checked(part: str) -> list[Row]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROBOWB_CACHE_DIR"] = f"{scratch}/cache"
        try:
            return PARTS[part](Path(scratch))
        except Exception as error:
            traceback.print_exc()
            return [Row(part, "FAILED", time.monotonic() - began, type(error).__name__)]


def table(rows: list[Row], seconds: float) -> str:
    machine = f"{GPUS} × {torch.cuda.get_device_name(0)}" if GPUS else "No GPU"
    lines = [f"{machine}, torch {torch.__version__}, {seconds / 60:.1f} minutes.", ""]
    lines += ["| check | result | seconds | found |", "| --- | --- | --- | --- |"]
    for check, result, taken, found in rows:
        lines.append(f"| {check} | {result} | {math.ceil(taken)} | {found.replace('|', '/')} |")
    if not GPUS:
        lines += ["", "This has NOT run on hardware, and says nothing of speed or memory."]
    return "\n".join(lines) + "\n"


def main(names: list[str]) -> None:
    check_names(names, PARTS, "There is no part")
    if GPUS:
        check_driver()
    os.environ |= {"ROBOWB_WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}
    began = time.monotonic()
    rows = [row for part in names or PARTS for row in checked(part)]
    TABLE.write_text(text := table(rows, time.monotonic() - began))
    print(f"\n{text}\nThis is also in {TABLE}.")
    if failed := sum(row.result == "FAILED" for row in rows):
        raise robowb.RunFailed(f"{failed} of {len(rows)} checks failed. Their errors are above.")


if __name__ == "__main__":
    sys.exit(exit_code(lambda: main(sys.argv[1:])))
