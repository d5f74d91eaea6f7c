"""A comparison never says more than its runs show, in a cell or in an export."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from experiments import fit, idea
from toys import Line, Steering

import robowb

ON_FILE = {
    "body": "width: int = 1\ndef validation_data(self):\n    return self.train_data()",
    "after": "Idea.train_data = lambda self: 2 * (torch.from_numpy(np.load('x.npy')),)",
}


def test_groups_that_also_differ_in_their_data_say_so_in_every_export():
    for width in (1, 2):
        np.save("x.npy", np.full((8, 1), width, "float32"))
        for seed in range(3):
            (method := idea(**ON_FILE)).width = width
            fit(method, seed=seed)
    study, caveat = robowb.compare(baseline="width=1"), "also differs from width=1 in data"
    assert sorted(study.summary()["group"]) == ["width=1", "width=2"] and caveat in repr(study)
    files = [file for file in study.export("paper") if file.suffix not in (".png", ".pdf")]
    assert len(files) == 12 and all(caveat in file.read_text() for file in files)


class Scored(Line):
    def evaluate(self, model, evaluation):
        gap = abs(model[1].weight.item() - self.slope)
        return {"rmse": gap, "chamfer": gap}


def test_only_a_metric_whose_direction_is_known_makes_a_group_better():
    runs = [fit(Scored(), lr=lr, seed=seed, steps=30) for lr in (0.1, 1e-5) for seed in range(4)]
    verdicts = {
        name: robowb.compare(runs, metric=name).improvement().iloc[0]
        for name in ("rmse", "chamfer", "-chamfer", "+chamfer")
    }
    assert [verdicts[name].verdict for name in ("rmse", "-chamfer", "+chamfer")] == [
        "worse",
        "worse",
        "better",
    ]
    assert verdicts["chamfer"].verdict.startswith("higher; ")
    assert "better" not in repr(robowb.compare(runs, metric="chamfer"))


class Limited(Steering):
    limit: int = 40
    outside_contract = ("limit",)

    def evaluate(self, model, evaluation):
        env = robowb.make_env("two_room", cameras=[], max_steps=self.limit)
        played = robowb.roll_out(
            env, lambda batch: batch.randn(2), evaluation, episodes=3, controls=False, workers=0
        )
        return played.metrics | {"episodes": 3}


def test_the_headline_is_the_rate_and_another_step_limit_travels_with_the_paired_test():
    runs = [fit(Limited(limit=limit), lr=lr) for limit, lr in [(5, 0.1), (10, 0.2)]]
    study = robowb.compare(runs)
    assert study.metric == "success"
    study.export("paper")
    for name in ("paired.md", "paired.csv", "improvement.csv", "summary.md"):
        assert "the simulator's max" in Path("paper", name).read_text()

    pooled = robowb.compare([runs[0], fit(Limited(limit=10), seed=1)])
    assert "its runs differ in limit, the simulator's max_steps" in pooled.summary()["note"][0]


def test_a_failed_run_is_no_baseline(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("ROBOWB_MISHAP", "bug at 1")
        fit(Line(), out="runs/a", lr=0.3)
    for name, lr in [("b", 0.1), ("c", 0.2)]:
        fit(Line(), out=f"runs/{name}", lr=lr)
    against = robowb.compare("runs").improvement()
    assert set(against["baseline"]) == {"lr=0.1"}
    assert against["verdict"][0].startswith("not comparable: this group has no value")


class Silent(Line):
    def validation_data(self):
        return None

    def evaluate(self, model, evaluation):
        return {}

    def build_optimizer(self, model, lr):
        backbone = {"params": [model[1].weight], "lr": lr / 10, "name": "backbone"}
        return torch.optim.SGD([backbone, {"params": [model[1].bias]}], lr)


def test_a_finished_run_without_metrics_is_not_said_to_have_no_result():
    said = repr(robowb.compare([fit(Silent())]))
    assert "finished runs have no metrics" in said and "a result" not in said


def test_each_groups_rate_is_logged():
    row = fit(Silent(), lr=1.0).rows("train")[-1]
    assert (row["lr"], row["lr_backbone"], row["lr_1"]) == (1, 0.1, 1)


def test_versions_has_a_library_that_only_evaluate_imports(monkeypatch):
    monkeypatch.delitem(sys.modules, "jupytext", raising=False)
    for name in [name for name in sys.modules if name.startswith("jupytext.")]:
        monkeypatch.delitem(sys.modules, name)
    manifest = fit(idea(score="len(__import__('jupytext').__version__)")).manifest
    assert manifest["versions"]["jupytext"] == sys.modules["jupytext"].__version__
    assert {"torch", "h5py", "safetensors"} <= manifest["launches"][0]["versions"].keys()
