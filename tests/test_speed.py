"""Where a run's time goes, and that the tuned path changes no number. Benchmarks time it."""

import collections
import json
import os
import re
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from commands import ROBOWB, ROOT, call, curves_of, weights_of, write_notebook
from toys import SHORT, Everything, Line

import robowb
from robowb.base.processes import cores
from robowb.engine import checkpoint, distributed, kept_graphs
from robowb.engine.distributed import Ranks
from robowb.engine.logger import RunLogger
from robowb.engine.step import Pass
from robowb.runs.metrics import PHASES, seconds_spent


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.ones(1), torch.ones(1)

    def __getitems__(self, indices):
        time.sleep(0.2)
        return [self[index] for index in indices]


def test_time_counts_for_the_phase_that_took_it_and_a_starved_run_is_told_once(capsys):
    class Starved(Line):
        def train_data(self):
            return Slow()

        def validation_data(self):
            return None

        def evaluate(self, model, evaluation):
            time.sleep(0.5)
            return {}

    run = robowb.fit(Starved(), **SHORT | {"shards": 1, "eval_every": 0})
    spent, said = seconds_spent(run.rows()), capsys.readouterr().err
    assert spent["data"] >= 4 and spent["evaluation"] >= 0.5 and spent["communication"] == 0
    assert spent == pytest.approx({k: run.result["seconds"][k] for k in PHASES}, abs=0.5)
    assert said.count("Training waits for data") == 1 and "Set workers to 4" in said

    robowb.fit(Line(), **SHORT)
    assert "waits for data" not in capsys.readouterr().err


def test_a_profile_has_five_steps_by_phase_and_changes_nothing():
    run, plain = robowb.fit(Line(), out="a", profile=True, **SHORT), robowb.fit(Line(), **SHORT)
    (trace,) = run.path.glob("profile/*")
    names = [event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]]
    assert trace.name == "step_000000005_rank_0.json" and "aten::addmm" in names
    assert names.count("Optimizer.step#AdamW.step") == 5 and "robowb: waiting for data" in names
    assert weights_of(run) == weights_of(plain) and not (plain.path / "profile").exists()


def test_steps_wait_neither_for_the_disk_nor_for_a_checkpoints_memory(monkeypatch):
    synced, new_memory, copy = [], [], checkpoint._copy
    monkeypatch.setattr(os, "fsync", lambda _: synced.append(threading.current_thread()))
    monkeypatch.setattr(RunLogger, "SECONDS_BETWEEN_STATUSES", 0)

    def watched_copy(tensor, spare):
        new_memory.append(spare is None)
        return copy(tensor, spare)

    monkeypatch.setattr(checkpoint, "_copy", watched_copy)

    class Watched(Line):
        def after_step(self, model, step):
            if step.number == 0:
                synced.clear()
                new_memory.clear()
                # The untrained weights are on their way to the disk.
                while not Path("run/latest_checkpoint.json").exists():
                    time.sleep(0.01)
            time.sleep(0.05)
            assert threading.main_thread() not in synced

    robowb.fit(Watched(), out="run", steps=20, save_every=15, eval_every=0, device="cpu")
    assert synced and new_memory and not any(new_memory)


def test_small_graphs_are_kept_and_give_the_bits_of_a_replay(monkeypatch):
    calls = collections.Counter()
    forward = Pass.forward

    def counted(self, batch, shard, number):
        calls[number] += self.step.training
        return forward(self, batch, shard, number)

    monkeypatch.setattr(Pass, "forward", counted)
    options = {"steps": 5, "batch_size": 12, "shards": 4, "device": "cpu", "eval_every": 0}
    kept = robowb.fit(Everything(), out="kept", **options)
    assert calls[4] == 4
    monkeypatch.setattr(kept_graphs, "MOST_BYTES", 1000)
    calls.clear()
    assert weights_of(robowb.fit(Everything(), out="replayed", **options)) == weights_of(kept)
    assert calls[4] == 8


class Masked(Line):
    def loss(self, model, batch, step):
        errors, valid = (model(batch[0]) - batch[1]).square(), batch[0] > 0.5
        return {"error": robowb.Term((errors * valid).sum(), valid.sum())}


def test_a_lone_masked_term_has_the_same_bits_on_any_ranks():
    options = SHORT | {"shards": 4, "deterministic": True, "clip": 0.5}
    one = robowb.fit(Masked(), out="one", **options)
    two = robowb.fit(Masked(), out="two", **options | {"steps": 9}).resume(steps=20, nproc=2)
    assert weights_of(one) == weights_of(two)
    assert one.rows("validation")[-1]["loss"] < one.rows("validation")[0]["loss"] / 2


def test_a_finished_run_says_that_it_has_nothing_to_profile(capsys):
    robowb.fit(Line(), out="done", **SHORT)
    run = robowb.fit(Line(), out="done", profile=True, **SHORT)
    assert "no step left to profile" in capsys.readouterr().err
    assert not (run.path / "profile").exists()


def test_more_threads_than_cores_get_a_warning(capsys):
    robowb.fit(Line(), out="many", threads=cores() + 1, **SHORT)
    assert f"Set threads to {cores()} or less" in capsys.readouterr().err
    robowb.fit(Line(), out="usual", **SHORT)
    assert "Warning" not in capsys.readouterr().err


def test_a_fused_optimiser_goes_on_with_weights_that_are_channels_last():
    class Convolution(robowb.Method):
        def train_data(self):
            return torch.randn(16, 3, 8, 8)

        def build_model(self):
            return torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

        def loss(self, model, x, step):
            return (model(x) - 1).square().mean()

    unbroken = robowb.fit(Convolution(), out="unbroken", **SHORT)
    broken = robowb.fit(Convolution(), out="broken", **SHORT | {"steps": 7}).resume(steps=20)
    assert weights_of(broken) == weights_of(unbroken)


class AsOnAGpu(Everything):
    """Makes the engine treat the CPU as a device that it must not wait for, in each process."""

    def prepare(self):
        Ranks.queued, distributed.BUCKET_BYTES = property(lambda _: True), 16


@pytest.fixture
def restored(monkeypatch):
    monkeypatch.setattr(Ranks, "queued", Ranks.queued)
    monkeypatch.setattr(distributed, "BUCKET_BYTES", distributed.BUCKET_BYTES)


def test_unread_numbers_and_overlapped_sums_train_the_same_model(restored):
    options = {"steps": 9, "batch_size": 11, "shards": 4, "device": "cpu", "log_every": 4}
    usual = robowb.fit(Everything(), out="usual", **options)
    for nproc in (1, 2):
        run = robowb.fit(AsOnAGpu(), out=f"on{nproc}", nproc=nproc, **options)
        torch.testing.assert_close(run.load().state_dict(), usual.load().state_dict())
        for ours, expected in zip(run.rows("train"), usual.rows("train"), strict=True):
            assert ours["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        assert (seconds_spent(run.rows())["communication"] > 0) == (nproc > 1)


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_bad_step_that_is_noticed_late_has_not_touched_the_weights(restored, monkeypatch, nproc):
    class Diverging(Line):
        divergence_is_result = True

    class Late(Diverging):
        def prepare(self):
            AsOnAGpu.prepare(self)

    monkeypatch.setenv("ROBOWB_MISHAP", "nan at 6")
    options = SHORT | {"log_every": 10, "eval_every": 0, "save_every": 0, "deterministic": True}
    at_once = robowb.fit(Diverging(), out="at_once", **options)
    late = robowb.fit(Late(), out="late", nproc=nproc, **options)
    assert late.result["diverged"] == at_once.result["diverged"]
    assert late.result["step"] == 6 and "diverged at step 7" in late.result["diverged"]
    assert weights_of(late) == weights_of(at_once) and curves_of(late) == curves_of(at_once)


@pytest.mark.exhaustive
def test_compiling_trains_the_same_model():
    options = {"steps": 7, "batch_size": 12, "shards": 2, "device": "cpu"}
    eager, fast = (
        robowb.fit(Everything(), out=str(on), compile=on, **options) for on in (False, True)
    )
    torch.testing.assert_close(
        fast.load().state_dict(), eager.load().state_dict(), atol=1e-4, rtol=0
    )


@pytest.mark.exhaustive
def test_compiling_without_a_compiler_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    script = "import robowb, toys; robowb.fit(toys.Line(), compile=True, **toys.SHORT)"
    assert "Set compile to false" in call(sys.executable, "-c", script, code=1).stderr


@pytest.mark.parametrize(
    "names",
    [
        ("babyai",),
        pytest.param(
            ("world_model", "prise", "cte", "vla", "imitation"), marks=pytest.mark.exhaustive
        ),
    ],
    ids="-".join,
)
def test_reference_models_keep_to_their_device_and_the_engine_never_waits(monkeypatch, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    said = call(sys.executable, ROOT / "scripts/gpu_check.py", "loop", *names).stdout
    table = Path("gpu_check.md").read_text()
    assert table in said and "NOT run on hardware" in table
    never = re.findall(r"(?m)^\| (\w+): .*waits for it 0 times", table)
    assert set(never) == set(names) - {"cte", "vla"} and "and a bare loop" in table


def test_no_process_has_imported_what_it_does_not_use_by_the_first_step():
    cell = """
import sys, psutil, robowb, toys

class Looking(toys.Line):
    def diagnostics(self, model, step):
        names = ["torch", "pandas", "matplotlib", "scipy", "h5py", "av", "mujoco", "zmq"]
        rank = psutil.Process()
        family = zip(["rank", "torchrun", "kernel", "command"], [rank, *rank.parents()])
        loaded = {who: " ".join(part.path for part in own.memory_maps()) for who, own in family}
        return {f"{k} {n}": 1 for k in loaded for n in names if f"/site-packages/{n}/" in loaded[k]}

robowb.fit(Looking(), out="run", nproc=nproc, **toys.SHORT | {"eval_every": 0, "steps": 2})
"""
    call(ROBOWB, "run", write_notebook("look.ipynb", "nproc = 2", cell))
    found = {name for name in robowb.Run("run").rows("train")[0] if " " in name}
    torch_users = {f"{who} torch" for who in ("rank", "torchrun", "kernel")}
    assert found == torch_users | {"kernel zmq", "command zmq"}
