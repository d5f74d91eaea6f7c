"""`make gpu-check`: each method's `reference` model for a few steps, on this machine's GPUs.

Usage: gpu_check.py [METHOD ...]. Without a GPU, the steps are done on fake tensors.
"""

import os
import statistics
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from fake_gpu import waits_in_a_step
from reference_methods import METHODS

import robowb
from robowb.base.errors import check_names
from robowb.cli import exit_code

STEPS = 12
WARM_UP = 4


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
        f"{rate:.3g} steps/s of {options['batch_size']} samples in {options['precision']}, on "
        f"{options['nproc']} × {run.manifest['hardware']['gpu']}; peak {peak / 1e9:.2f} GB"
    )


def on_fake_tensors(method: robowb.Method) -> str:
    waits = waits_in_a_step(method, shards=2, batch_size=8, steps=1000, precision="fp32")
    places = f", in {', '.join(sorted({at.partition(':')[0] for at in waits}))}" if waits else ""
    return f"every tensor is on its device; a step waits for it {waits.total()} times{places}"


def main(names: list[str]) -> None:
    check_names(names, METHODS, "There is no method")
    lines = []
    failed = False
    real = torch.cuda.is_available()
    for name in names or METHODS:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ |= {"ROBOWB_CACHE_DIR": f"{scratch}/cache", "ROBOWB_WANDB_MODE": "disabled"}
            try:
                method = METHODS[name](Path(scratch))
                found = on_gpus(method, Path(scratch)) if real else on_fake_tensors(method)
            except Exception as error:
                traceback.print_exc()
                found = f"FAILED with the {type(error).__name__} above"
                failed = True
        lines.append(f"{name:12} {found}")
    print("", *lines, sep="\n")
    if not real:
        print(
            "torch sees no GPU. This has NOT run on hardware, and says nothing of speed or memory."
        )
    if failed:
        raise robowb.RunFailed("A method has failed. Its traceback is above.")


if __name__ == "__main__":
    sys.exit(exit_code(lambda: main(sys.argv[1:])))
