"""Methods from scripts and from the user's modules: their contract, and loading them again."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from commands import call
from toys import Line

import robowb
from robowb.experiment.capture import Capture
from robowb.runs.contract import differences

HELPER = """
GAIN = 2.0

def amplify(x):
    return GAIN * x

def plot():
    return "red"
"""
IDEA = """
import enum, functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import helper
import robowb

TARGETS = np.linspace(0, 1, 8, dtype=np.float32)[:, None]
squash = lambda x: x.tanh()

class Norm(enum.Enum):
    L1 = 1

@dataclass(frozen=True)
class Sizes:
    hidden: int = 4

class Net(nn.Module):
    def __init__(self, sizes, activation):
        super().__init__()
        width = sizes.hidden
        self.layers = nn.Sequential(nn.Linear(1, width), activation(), nn.Linear(width, 1))

    def forward(self, x):
        return squash(self.layers(helper.amplify(x)))

@torch.no_grad()
def size_of(model):
    return sum(p.numel() for p in model.parameters())

class Idea(robowb.Method):
    def __init__(self, sizes, activation=functools.partial(nn.LeakyReLU, 0.3), norm=Norm.L1):
        self.sizes, self.activation, self.norm = sizes, activation, norm

    def train_data(self):
        return TARGETS

    def build_model(self):
        return Net(self.sizes, self.activation)

    def loss(self, model, y, step):
        return F.l1_loss(model(y), y)  # the loss

    def evaluate(self, model, evaluation):
        return {"size": size_of(model), "at_one": model(torch.ones(1, device=evaluation.device))}

METHOD = Idea(Sizes(hidden=3))
"""


@pytest.mark.parametrize(
    "old, new, changed",
    [
        ("# the loss", "# a better comment", set()),
        ('"red"', '"blue"', set()),
        ("F.l1_loss", "F.mse_loss", {"code.idea.Idea"}),
        ("GAIN * x", "GAIN + x", {"code.helper.amplify"}),
        ("GAIN = 2.0", "GAIN = 3.0", {"constant.helper.GAIN"}),
        ("x.tanh()", "x.sin()", {"code.idea.squash"}),
        ("linspace(0, 1", "linspace(0, 2", {"constant.idea.TARGETS"}),
        ("hidden=3", "hidden=5", {"method.sizes"}),
        ("p.numel()", "p.ndim", {"code.idea.size_of"}),
    ],
)
def test_only_edits_that_the_method_can_reach_change_its_contract(monkeypatch, old, new, changed):
    def contract(folder, edit):
        Path(folder).mkdir()
        for name, text in [("helper", HELPER), ("idea", IDEA)]:
            Path(folder, f"{name}.py").write_text(edit(text))
        monkeypatch.syspath_prepend(Path(folder).absolute())
        try:
            return Capture(importlib.import_module("idea").METHOD).contract
        finally:
            del sys.modules["idea"], sys.modules["helper"]

    assert old in HELPER + IDEA
    before, after = contract("a", str), contract("b", lambda text: text.replace(old, new))
    assert set(differences(before, after)) == changed


def test_a_method_from_a_script_loads_after_its_files_are_gone():
    Path("helper.py").write_text(HELPER)
    Path("train.py").write_text(IDEA + "robowb.fit(METHOD, out='run', steps=5, device='cpu')")
    call(sys.executable, "train.py")
    Path("helper.py").unlink()
    Path("train.py").unlink()

    run = robowb.Run(Path("run").rename("renamed"))
    try:
        assert run.evaluate(device="cpu")["metrics"] == run.result["metrics"]
        assert run.result["metrics"]["size"] == 10
    finally:
        sys.modules.pop("helper", None)


def test_a_network_from_outside_the_method_is_trained_and_then_left_as_it_was():
    network = torch.nn.Linear(1, 1)
    before = network.weight.item()

    class Borrowing(robowb.Method):
        def train_data(self):
            return torch.ones(4, 1)

        def build_model(self):
            return network

        def loss(self, model, x, step):
            return model(x).mean()

    run = robowb.fit(Borrowing(), steps=3, device="cpu")
    assert run.evaluate(device="cpu")["step"] == 3
    assert run.load().weight.item() < before == network.weight.item()
    assert robowb.fit(Borrowing(), steps=3, device="cpu").path == run.path

    with pytest.raises(robowb.BadInput, match=r"uses a Linear.*run\.load\(method="):
        robowb.Run(run).load()
    assert robowb.Run(run).load(method=Borrowing()).weight.item() == run.load().weight.item()


@pytest.mark.parametrize("old, new", [("GAIN * x", "GAIN + x"), ("2.0", "30.0")])
def test_a_module_that_was_edited_after_its_import_is_refused(monkeypatch, old, new):
    Path("helper.py").write_text(HELPER)
    Path("idea.py").write_text(IDEA)
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        method = importlib.import_module("idea").METHOD
        before = Capture(method).contract
        Path("helper.py").write_text("# a comment\n\n\n" + HELPER)
        assert not differences(before, Capture(method).contract)

        Path("helper.py").write_text(HELPER.replace(old, new))
        with pytest.raises(robowb.BadInput, match=r"importlib\.reload\(helper\)"):
            robowb.fit(method)
        importlib.reload(sys.modules["helper"])
        assert differences(before, Capture(method).contract)
    finally:
        del sys.modules["idea"], sys.modules["helper"]


def test_a_model_that_needs_what_train_data_found_still_loads():
    class Sized(Line):
        def train_data(self):
            self.inputs = 1
            return super().train_data()

        def build_model(self):
            return torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(self.inputs, 1))

    class Rescored(Sized):
        def evaluate(self, model, evaluation):
            (evaluation.media() / "plot.png").touch()
            return {"inputs": self.inputs}

    run = robowb.Run(robowb.fit(Sized(), steps=2, device="cpu"))
    assert run.load()[1].weight.item() == run.result["metrics"]["weight"]
    assert run.evaluate(method=Rescored())["metrics"]["inputs"] == 1
    assert not (run.path / "media").exists()


@pytest.mark.parametrize("hook", ["evaluate", "build_optimizer", "build_model", "train_data"])
def test_a_hook_that_forgets_to_return_is_named(hook):
    forgetful = type("Forgetful", (Line,), {hook: lambda self, *arguments: None})
    with pytest.raises(robowb.BadInput, match=rf"{hook}\(\)"):
        robowb.fit(forgetful(), steps=2, device="cpu")
