"""Faults that are caught before they cost a run."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import call, curves_of, files_of, weights_of
from toys import SHORT, Line

import robowb
from robowb.base import progress
from robowb.runs.job_record import hold


def test_a_non_finite_loss_names_the_step_the_term_and_the_sample_and_spares_the_weights():
    seen = []

    class Spoilt(Line):
        def train_data(self):
            x, y = super().train_data()
            return x, y.index_fill(0, torch.tensor(37), torch.nan)

        def indices(self, size, step):
            return range(8 * step.number, 8 * step.number + 8)

        def before_step(self, model, step):
            seen.append((model, model[1].weight.clone()))

    words = r"step 5: the term 'error' is nan in shard 1, because of sample 37 of train_data\(\)"
    with pytest.raises(robowb.RunFailed, match=words):
        robowb.fit(Spoilt(), out="run", **SHORT)
    model, before = seen[-1]
    assert torch.equal(model[1].weight, before)
    assert (
        robowb.Run("run").status["step"] == 4 and "sample 37" in robowb.Run("run").status["reason"]
    )


def test_the_disk_floor_is_checked_before_the_start(monkeypatch):
    run = robowb.fit(Line(), out="run", **SHORT)
    before = files_of(run)
    monkeypatch.setenv("ROBOWB_DISK_FLOOR_GB", "1e9")
    for attempt in (
        lambda: run.resume(steps=30),
        lambda: run.resume(step=2, out="new"),
        lambda: robowb.fit(Line(), out="new"),
    ):
        with pytest.raises(robowb.BadInput, match=r"too full.*disk_floor_gb"):
            attempt()
    assert files_of(run) == before and not Path("new").exists()
    assert run.resume().result


def test_the_disk_floor_is_checked_before_each_save(monkeypatch):
    unbroken = robowb.fit(Line(), out="unbroken", **SHORT)
    with monkeypatch.context() as patch:
        full = Path("run/checkpoints/step_000000006").exists
        patch.setattr(progress, "free_bytes", lambda path: 10**6 if full() else 10**12)
        with pytest.raises(
            robowb.RunFailed, match=r"Step 8 was not saved.*too full.*step 6 is kept"
        ):
            robowb.fit(Line(), out="run", **SHORT)
    run = robowb.Run("run")
    assert run.checkpoints == [0, 2, 4, 6] and run.status["state"] == "failed"
    assert weights_of(run.resume()) == weights_of(unbroken)


def test_a_quota_that_cuts_a_row_in_half_loses_nothing(capsys):
    unbroken = robowb.fit(Line(), out="unbroken", **SHORT | {"steps": 400})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (24_000, limits[1]))
    try:
        with pytest.raises(robowb.RunFailed, match=r"disk or its quota is full.*is kept"):
            robowb.fit(Line(), out="run", **SHORT | {"steps": 400})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run = robowb.Run("run").resume()
    assert weights_of(run) == weights_of(unbroken) and curves_of(run) == curves_of(unbroken)


FILLING = """
import contextlib, os, shutil, robowb, toys

class Filling(toys.Line):
    def before_step(self, model, step):
        if step.number == 9 and not os.path.exists("filled"):
            open("filled", "w").close()
            while len(robowb.Run("small/run").checkpoints) < 5:
                pass
            with contextlib.suppress(OSError), open("small/filler", "wb", buffering=0) as file:
                while True:
                    file.write(bytes(4096))

try:
    robowb.fit(Filling(), out="small/run", **toys.SHORT)
except robowb.RunFailed as error:
    print(error, robowb.Run("small/run").status["reason"], sep="\\n")
os.remove("small/filler")
shutil.copytree(robowb.Run("small/run").resume(), "run")
"""


def test_a_disk_that_is_really_full_is_named_and_loses_nothing(monkeypatch):
    Path("small").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount += ['mount -t tmpfs -o size=2m tmpfs small && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("cannot mount a small file system here")
    Path("filling.py").write_text(FILLING)
    monkeypatch.setenv("ROBOWB_DISK_FLOOR_GB", "0")
    message, reason = call(*mount, sys.executable, "filling.py").stdout.splitlines()

    assert "full" in message and "checkpoint at step 8 is kept" in message
    assert "died" not in reason and reason in message
    assert weights_of("run") == weights_of(robowb.fit(Line(), out="unbroken", **SHORT))


def test_running_out_of_memory_names_shards_and_more_of_them_cure_it():
    class Greedy(Line):
        def loss(self, model, batch, step):
            torch.empty(2**60 if len(batch[0]) > 2 else 1, dtype=torch.uint8)
            return super().loss(model, batch, step)

    with pytest.raises(robowb.RunFailed, match=r"ran out of memory.*Raise shards from 2 to 4"):
        robowb.fit(Greedy(), out="run", **SHORT)
    assert robowb.fit(Greedy(), out="run", **SHORT | {"shards": 4}).result


def test_a_loader_worker_that_is_killed_is_named():
    class Killing(Line):
        def after_step(self, model, step):
            for worker in multiprocessing.active_children() if step.number == 4 else ():
                worker.kill()

    with pytest.raises(robowb.RunFailed, match="A loader worker died"):
        robowb.fit(Killing(), workers=1, **SHORT)


def test_an_operation_with_no_deterministic_kernel_is_named():
    class Putting(Line):
        def loss(self, model, batch, step):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            return super().loss(model, batch, step)

    with pytest.raises(robowb.BadInput, match="no deterministic kernel for put_"):
        robowb.fit(Putting(), deterministic=True, **SHORT)


def test_a_second_writer_is_refused_even_with_restart():
    run = robowb.fit(Line(), out="run", **SHORT)
    before = files_of(run)
    with hold(run.path), pytest.raises(robowb.BadInput, match="being trained by another process"):
        robowb.fit(Line(), out="run", restart=True, **SHORT)
    assert files_of(run) == before


def test_a_run_that_is_moved_while_it_trains_says_so_and_goes_on_in_its_new_place():
    class Moving(Line):
        def after_step(self, model, step):
            with contextlib.suppress(FileNotFoundError):
                os.rename("run", "moved") if step.number == 9 else None

    with pytest.raises(robowb.RunFailed, match="moved or deleted while it trained"):
        robowb.fit(Moving(), out="run", **SHORT)
    assert not Path("run").exists()
    assert weights_of(robowb.Run("moved").resume()) == weights_of(robowb.fit(Line(), **SHORT))
