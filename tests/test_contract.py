"""What makes another experiment, and what does not."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import call, files_of, weights_of
from torch import nn
from toys import SHORT, Line

import robowb
from robowb.analysis.groups import group_runs

SCRIPT = """
import torch, robowb

COLOUR, GAIN = "red", 2.0

def draw(weight):
    return len(COLOUR)

class Idea(robowb.Method):
    width: int = 1
    teacher: object = None

    def train_data(self):
        return torch.randn(16, 1)

    def build_model(self):
        return torch.nn.Linear(1, self.width)

    def loss(self, model, x, step):
        return (model(x) - GAIN * x).square().mean()

    def evaluate(self, model, evaluation):
        return {"drawn": self.plot(model)}

    def plot(self, model):
        return draw(model.weight)
"""


def idea(old="", new="", **config):
    """The method of a script, after an edit."""
    assert old in SCRIPT
    path = Path(f"script_{len(list(Path().glob('script_*')))}.py")
    path.write_text(SCRIPT.replace(old, new) if old else SCRIPT)
    return runpy.run_path(str(path.absolute()), run_name="__main__")["Idea"](**config)


@pytest.mark.parametrize(
    "old, new, drawn",
    [
        ("    def loss(", "    # The error.\n    def loss(", 3),
        ('"red"', '"green"', 5),
        ("return len(COLOUR)", "return 7", 7),
        ("draw(model.weight)", "draw(model.bias) + 1", 4),
    ],
)
def test_editing_a_comment_or_a_plot_keeps_the_run_and_renews_its_result(old, new, drawn):
    run = robowb.fit(idea(), **SHORT)
    trained = run.rows("train")
    assert robowb.fit(idea(old, new), **SHORT).path == run.path
    assert run.rows("train") == trained and run.result["metrics"]["drawn"] == drawn


@pytest.mark.parametrize(
    "old, new, words",
    [
        (".square()", ".abs()", "code.Idea was edited: `return (model(x) - GAIN * x).square()"),
        ("2.0", "3.0", "constant.GAIN was 2.0 and is now 3.0"),
        ("width: int = 1", "width: int = 2", "method.width was 1 and is now 2"),
        ("object = None", "object = torch.ones(2)", "method.teacher was None and is now 'array"),
    ],
)
def test_editing_the_loss_is_refused_by_name(old, new, words):
    before = files_of(robowb.fit(idea(), out="run", **SHORT))
    with pytest.raises(robowb.BadInput) as refusal:
        robowb.fit(idea(old, new), out="run", **SHORT)
    assert words in str(refusal.value)
    assert files_of(Path("run").absolute()) == before


def test_an_object_given_for_a_field_counts_and_not_the_fields_default():
    paths = {robowb.fit(idea(teacher=torch.ones(n)), **SHORT).path for n in (1, 2, 2)}
    assert len(paths) == 2


def test_every_difference_is_listed_and_restart_keeps_the_old_run():
    robowb.fit(Line(), out="run", **SHORT)
    with pytest.raises(robowb.BadInput) as refusal:
        robowb.fit(Line(slope=3), out="run", **SHORT | {"lr": 0.2})
    for words in ("lr was 0.1 and is now 0.2", "slope was 2.0 and is now 3.0", "train_digest"):
        assert words in str(refusal.value)

    new = robowb.fit(Line(slope=3), out="run", restart=True, **SHORT)
    (aside,) = map(robowb.Run, Path().glob("run.replaced-*"))
    assert [run.manifest["contract"]["method.slope"] for run in (aside, new)] == [2, 3]


class Descent(robowb.Method):
    """The gradient is 1, so each step moves the weight by the rate, and by the decay."""

    decay: float = 0.0

    def train_data(self):
        return torch.ones(8)

    def build_model(self):
        return nn.ParameterList([torch.zeros(())])

    def build_optimizer(self, model, lr):
        return torch.optim.SGD(model.parameters(), lr, weight_decay=self.decay)

    def loss(self, model, batch, step):
        return model[0] * 1


def test_a_new_rate_is_refused_by_name_and_once_allowed_really_applied():
    run = robowb.fit(Descent(), out="papermill_runs/descent-1", steps=4, lr=1)
    with pytest.raises(robowb.BadInput, match=r"lr was 1\.0 and is now 0\.25"):
        run.resume(steps=8, lr=0.25, allow_change="decay")
    with pytest.raises(robowb.BadInput, match="Did you mean 'lr'"):
        run.resume(steps=8, lr=0.25, allow_change="learning_rate")

    assert robowb.fit(Descent(), steps=8, lr=0.25, allow_change=["lr"]).path == run.path
    assert run.load()[0].item() == -4 - 4 * 0.25
    assert run.resume(steps=9, decay=0.2, allow_change="decay").load()[0].item() == -5
    assert run.resume(steps=10).load()[0].item() == -5
    assert [(c["field"], c["step"], c["was"], c["now"]) for c in run.manifest["changes"]] == [
        ("lr", 4, 1, 0.25),
        ("method.decay", 8, 0, 0.2),
    ]
    last = {"steps": 10, "lr": 0.25}
    assert robowb.fit(Descent(decay=0.2), allow_change="lr,decay", **last).path == run.path

    throughout = robowb.fit(Descent(decay=0.2), **last)
    assert throughout.path != run.path and len(group_runs([run, throughout])) == 2


def test_a_branch_from_before_a_change_does_not_have_it():
    run = robowb.fit(idea(), out="run", **SHORT | {"steps": 10})
    edited = idea(".square()", ".abs()")
    robowb.fit(edited, out="run", allow_change="code", **SHORT)
    run.resume(steps=30, lr=0.5, allow_change="lr")

    early = run.resume(step=10, out="early")
    assert early.manifest["changes"] == []
    assert weights_of(early) == weights_of(robowb.fit(idea(), **SHORT | {"steps": 30}))
    late = run.resume(step=20, out="late")
    assert [change["field"] for change in late.manifest["changes"]] == ["code.Idea"]
    assert late.rows("train")[-1]["lr"] == 0.1
    assert weights_of(late.resume(step=0, out="again")) == weights_of(early)


def test_more_steps_under_a_decay_and_other_threads_under_deterministic_are_named_changes():
    run = robowb.fit(Line(), out="run", schedule="cosine", deterministic=True, threads=2, **SHORT)
    with pytest.raises(
        robowb.BadInput, match=r"(?s)steps was 20 and is now 30.*threads was 2 and is now 1"
    ):
        run.resume(steps=30, threads=1)
    assert (
        run.resume(steps=30, threads=None, allow_change="steps").manifest["options"]["threads"] == 2
    )


class FromFile(Line):
    data: Path = Path("x.npy")

    def train_data(self):
        x = torch.from_numpy(np.load(self.data))
        return x, self.slope * x


def test_data_may_move_but_not_change():
    np.save("x.npy", np.ones((8, 1), "float32"))
    run = robowb.fit(FromFile(), **SHORT)
    Path("x.npy").rename("y.npy")
    for attempt in (run.resume, run.evaluate):
        with pytest.raises(robowb.BadInput, match="cannot find its data"):
            attempt()
    assert run.resume(steps=22, data="y.npy").result["step"] == 22
    assert robowb.fit(FromFile(data="y.npy"), **SHORT | {"steps": 22}).path == run.path

    np.save("y.npy", np.zeros((8, 1), "float32"))
    with pytest.raises(robowb.BadInput, match=r"method\.data was 'y\.npy' \(\w+\) and is now"):
        run.resume(steps=26)


VOCABULARY = """
import json, sys, torch, robowb
from robowb.methods.babyai import BabyAI

class Words(robowb.Method):
    def prepare(self):
        return {"vocabulary": list(set("go to the red ball behind a blue box".split()))}

    def train_data(self):
        return torch.ones(4, 1)

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, x, step):
        return model(x).mean()

steps = int(sys.argv[1])
babyai = BabyAI(preset="smoke", episodes=30, eval_episodes=1)
robowb.fit(babyai, out="babyai", steps=steps, device="cpu", eval_every=0)
try:
    robowb.fit(Words(), out="words", steps=steps, device="cpu")
except robowb.BadInput as error:
    print(error)
"""


@pytest.mark.exhaustive
def test_a_vocabulary_survives_another_hash_seed_or_is_refused(monkeypatch):
    Path("script.py").write_text(VOCABULARY)
    for seed in (1, 2):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        monkeypatch.setenv("ROBOWB_CACHE_DIR", os.path.abspath(f"cache{seed}"))
        said = call(sys.executable, "script.py", 2 * seed).stdout

    manifest = robowb.Run("babyai").manifest
    assert [launch["step"] for launch in manifest["launches"]] == [0, 2]
    assert manifest["facts"]["vocabulary"] == sorted(manifest["facts"]["vocabulary"])
    assert "data.vocabulary was [" in said


def test_a_dirty_tree_is_refused_or_saved_with_the_run():
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words], check=True
        )

    Path("notes.txt").write_text("committed\n")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")
    run = robowb.fit(Line(), out="run", require_clean_git=True, **SHORT)

    Path("notes.txt").write_text("edited\n")
    with pytest.raises(robowb.BadInput, match=r"have changes: notes\.txt"):
        run.resume(steps=22)
    launches = run.resume(steps=22, require_clean_git=False).manifest["launches"]
    assert [(at["git"]["dirty"], at["git"]["diff"]) for at in launches] == [
        (False, None),
        (True, "git.diff"),
    ]
    assert "-committed\n+edited\n" in Path("run/git.diff").read_text()
