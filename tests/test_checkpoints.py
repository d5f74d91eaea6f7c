"""Saving in the background, and what is left after damage."""

import copy
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from commands import cli, curves_of, files_of, weights_of
from safetensors.torch import load_file
from torch import nn
from toys import SHORT, Line

import robowb
from robowb.analysis.run_summary import plot_weights, weight_history
from robowb.engine.checkpoint import Snapshot
from robowb.engine.step import Learner


def cut_short(file):
    os.truncate(file, Path(file).stat().st_size // 2)


def test_training_goes_on_while_a_snapshot_is_written(monkeypatch):
    reference = robowb.fit(Line(), out="reference", save_every=10, **SHORT)
    moved_on, write = threading.Event(), Snapshot.write

    def slow_disk(snapshot, folder):
        assert snapshot.step != 10 or moved_on.wait(60)
        write(snapshot, folder)

    def update(learner, step, *more, original=Learner.update):
        moved_on.set() if step.number == 18 else None
        return original(learner, step, *more)

    monkeypatch.setattr(Snapshot, "write", slow_disk)
    monkeypatch.setattr(Learner, "update", update)
    run = robowb.fit(Line(), out="run", save_every=10, **SHORT)
    for name in ("model", "optimizer"):
        file = f"checkpoints/step_000000010/{name}.safetensors"
        assert (run.path / file).read_bytes() == (reference.path / file).read_bytes()


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.safetensors", "config.json", "checksums.json"]
)
def test_a_truncated_checkpoint_falls_back_to_the_one_before(name, capsys):
    unbroken = robowb.fit(Line(), out="unbroken", **SHORT)
    run = robowb.Run(shutil.copytree("unbroken", "run"))
    cut_short(f"run/checkpoints/step_000000020/{name}")

    assert torch.equal(run.load()[1].weight, unbroken.load(step=18)[1].weight)
    assert 20 not in set(weight_history(run)["step"])
    capsys.readouterr()
    run.resume()
    assert (
        f"at step 20 is damaged: {name} is cut short or altered. Falling back to step 18."
        in capsys.readouterr().err
    )
    assert weights_of(run) == weights_of(unbroken) and curves_of(run) == curves_of(unbroken)
    assert Path("run/damaged/step_000000020", name).exists()


def test_what_a_kill_leaves_behind_is_explained_and_replaced(monkeypatch):
    unbroken = robowb.fit(Line(), out="unbroken", **SHORT)
    monkeypatch.setenv("ROBOWB_MISHAP", "bug at 13")
    with pytest.raises(ZeroDivisionError):
        robowb.fit(Line(), out="run", **SHORT)
    monkeypatch.delenv("ROBOWB_MISHAP")
    fragment = shutil.copytree("run/checkpoints/step_000000012", "run/checkpoints/.1.partial")
    cut_short(f"{fragment}/model.safetensors")
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"kind": "train", "st')
    Path("run/latest_checkpoint.json").write_text("")
    Path("run/status.json").write_text("")

    assert "The half-written last line of run/metrics.jsonl" in cli("resume", "run").stderr
    run = robowb.Run("run")
    assert weights_of(run) == weights_of(unbroken) and curves_of(run) == curves_of(unbroken)
    assert not Path(fragment).exists()


def test_a_run_with_no_whole_checkpoint_is_refused_and_left_alone():
    run = robowb.fit(Line(), out="run", keep_last=1, **SHORT)
    cut_short("run/checkpoints/step_000000020/model.safetensors")
    before = files_of(run)
    with pytest.raises(robowb.BadInput, match="no other that is whole"):
        run.resume()
    assert files_of(run) == before and run.resume(restart=True).result


def test_deleted_checkpoints_cost_no_rows_and_no_result(capsys):
    run = robowb.fit(Line(), out="run", **SHORT)
    rows = Path("run/metrics.jsonl").read_bytes()
    shutil.rmtree("run/checkpoints/step_000000020")
    run.resume()
    assert "at step 20 is gone. Falling back to step 18." in capsys.readouterr().err
    assert Path("run/damaged/metrics-before-fallback").read_bytes() == rows

    shutil.rmtree("run/checkpoints")
    before = files_of(run)
    with pytest.raises(robowb.BadInput, match="checkpoints of run are gone"):
        run.resume(steps=30)
    assert run.resume().result and files_of(run) == before
    assert plot_weights(weight_history(run)).png()


def test_keep_last_counts_only_good_checkpoints():
    run = robowb.fit(Line(), out="run", keep_last=2, **SHORT)
    assert run.checkpoints == [18, 20]
    cut_short("run/checkpoints/step_000000020/model.safetensors")
    assert run.resume(keep_last=1).checkpoints == [20]

    class Overflowing(Line):
        def after_step(self, model, step):
            model[1].weight.mul_(torch.inf if step.number == 5 else 1)

    with pytest.raises(robowb.RunFailed, match="left weights that are not finite"):
        robowb.fit(Overflowing(), out="overflow", keep_last=1, **SHORT)
    assert robowb.Run("overflow").checkpoints == [4, 6]


class Probe(Line):
    """A frozen encoder from a file, a trained head, and the head's moving average."""

    def build_model(self):
        encoder, head = nn.Linear(1, 1000).requires_grad_(False), nn.Linear(1000, 1)
        encoder.load_state_dict(
            {
                "weight": torch.ones(1000, 1) * float(Path("gain").read_text()),
                "bias": torch.zeros(1000),
            }
        )
        return nn.ModuleDict(
            {"encoder": encoder, "head": head, "average": copy.deepcopy(head).requires_grad_(False)}
        )

    def loss(self, model, batch, step):
        return (model.head(model.encoder(batch[0])) - batch[1]).square().mean()

    def after_step(self, model, step):
        model.average.weight.data.lerp_(model.head.weight, 0.5)

    def evaluate(self, model, evaluation):
        return {}


def test_frozen_weights_are_stored_once_and_belong_to_the_contract(capsys):
    Path("gain").write_text("0.01")
    unbroken = robowb.fit(Probe(), out="unbroken", **SHORT)
    saved = load_file("unbroken/checkpoints/step_000000020/model.safetensors")
    assert set(saved) == {"head.weight", "head.bias", "average.weight"}
    assert "encoder.weight" in set(weight_history(unbroken)["tensor"])

    run = unbroken.resume(step=10, out="run", steps=12)
    cut_short("run/frozen.safetensors")
    assert weights_of(run.resume(steps=20)) == weights_of(unbroken)
    assert "made again from the method" in capsys.readouterr().err

    Path("gain").write_text("0.02")
    assert run.load().encoder.weight[0].item() == pytest.approx(0.01)
    with pytest.raises(robowb.BadInput, match="frozen_weights was"):
        run.resume(steps=22)
    changed = run.resume(steps=22, allow_change="frozen_weights")
    assert [changed.load(step).encoder.weight[0].item() for step in (20, 22)] == pytest.approx(
        [0.01, 0.02]
    )
