"""Scales are bounded and continuous, and every figure of a run is in the model's own."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from commands import cli
from files import everything, flat
from torch.utils.data import ConcatDataset, random_split

import robowb
from robowb import Mixture, Normalizer, Windows, open_dataset

MODES = ["standard", "quantile"]
NOISE = np.random.default_rng(0).normal(size=(2000, 1))


@pytest.mark.parametrize("mode", MODES)
def test_a_joint_at_rest_does_not_explode_when_it_moves(mode):
    joint = 1.5 + 3e-4 * NOISE
    # Whether it moves in the training data, or only later.
    assert abs(Normalizer(joint, mode)([0.0])) < 30
    joint[500:502] = 0
    scaled = (normalizer := Normalizer(joint, mode))(joint)
    assert scaled.abs().max() == pytest.approx({"standard": 15, "quantile": 10}[mode])
    assert normalizer.restore(scaled).numpy() == pytest.approx(joint, abs=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_scaling_is_continuous_in_the_data(mode):
    found = []
    for change in [0, *np.geomspace(1e-9, 10, 2000)]:
        rows = np.r_[np.full(999, 0.3), 0.3 + change]
        found.append(Normalizer(rows, mode)([[0.3], [0.3 + change]]).ravel().numpy())
    assert np.abs(np.array(found)[:, 0]).max() < 0.02
    assert np.abs(np.diff(found, axis=0)).max() < 1.5


@pytest.mark.parametrize(("center", "size"), [(0, 1), (0, 1e-4), (256, 100), (1000, 1)])
def test_a_healthy_dimension_has_the_textbook_scales(center, size):
    rows = center + size * NOISE
    low, high = np.quantile(rows, [0.01, 0.99])
    assert Normalizer(rows).scale.item() == pytest.approx(rows.std())
    assert Normalizer(rows, "quantile").scale.item() == pytest.approx((high - low) / 2)


def test_a_normalizer_takes_values_or_statistics():
    rows, statistics = [[1.0, 10.0], [3.0, 30.0]], {"mean": [2, 20], "std": torch.tensor([1, 10])}
    for given in (
        rows,
        np.array(rows),
        torch.tensor([rows]),
        statistics,
        SimpleNamespace(**statistics),
    ):
        assert Normalizer(given)([3.0, 0.0]).tolist() == [1, -2]
    assert Normalizer({"q01": [0], "q99": [4]}, "quantile")([4.0]).item() == 1
    for wrong, advice in [({"mean": [0]}, "needs mean and std"), ("action", "array of numbers")]:
        with pytest.raises(robowb.BadInput, match=advice):
            Normalizer(wrong)


class Cloning(robowb.Method):
    data: str = "a.h5"
    form: str = "windows"

    def prepare(self):
        episodes = open_dataset(self.data)
        self.train, self.held_out = (
            Windows(part, normalize="standard") for part in (episodes[:8], episodes[8:])
        )

    def wrapped(self, windows):
        return {
            "windows": windows,
            "mixture": Mixture([windows]),
            "torch": ConcatDataset([windows]),
        }[self.form]

    def train_data(self):
        return self.wrapped(self.train)

    def validation_data(self):
        return self.wrapped(self.held_out)

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, step):
        return (model(batch["state"]) - batch["action"]).square().mean()

    def evaluate(self, model, evaluation):
        batch = everything(Windows(open_dataset(self.data)[8:], normalize="standard"))
        return {"error": self.loss(model, batch, None)}


def true_loss(run, path):
    """On the last two episodes, in the scales of the first eight of a.h5."""
    known, scaled = open_dataset("a.h5")[:8], []
    for column in ("state", "action"):
        values = known.values(column)
        scaled.append((open_dataset(path)[8:].values(column) - values.mean()) / values.std())
    predicted = run.load()(torch.tensor(scaled[0]).float()).detach().numpy()
    return np.square(predicted - scaled[1]).mean()


@pytest.mark.parametrize("form", ["windows", "mixture", "torch"])
def test_validation_and_later_evaluation_have_the_training_scales(form):
    state = NOISE[:400]
    action = np.where(np.arange(400)[:, None] < 320, state, 3 * state + 5)
    flat("a.h5", [40] * 10, proprio=state, action=action)
    flat("b.h5", [40] * 10, proprio=state, action=state + 5)
    run = robowb.fit(Cloning(form=form), steps=40, lr=0.1)
    assert "validation_overlap" not in run.result
    for path, metrics in [
        ("a.h5", run.result["metrics"]),
        ("b.h5", run.evaluate(data="b.h5")["metrics"]),
    ]:
        expected = true_loss(run, path)
        assert expected > 15
        assert [metrics["validation_loss"], metrics["error"]] == pytest.approx(
            [expected] * 2, rel=1e-4
        )


class Leaking(Cloning):
    def prepare(self):
        episodes = open_dataset(self.data)
        self.train, self.held_out = Windows(episodes), Windows(episodes[8:])
        if self.form == "copy":
            self.held_out = Windows(open_dataset("copy.h5")[7:])
        if self.form == "torch":
            self.train, self.held_out = random_split(self.train, [0.5, 0.5])

    def wrapped(self, windows):
        return windows

    def evaluate(self, model, evaluation):
        return {}


@pytest.mark.parametrize(("form", "seen"), [("windows", 2), ("copy", 3), ("torch", 10)])
def test_validation_that_is_trained_on_is_marked_wherever_it_shows(form, seen, capsys):
    flat("a.h5", [40] * 10, proprio=NOISE[:400], action=NOISE[400:800])
    shutil.copy("a.h5", "copy.h5")
    run, words = robowb.fit(Leaking(form=form), steps=2), f"trained on {seen} of its {seen}"
    assert words in capsys.readouterr().err
    stored = json.loads((run.path / "result.json").read_text())
    assert (
        stored["validation_overlap"]
        == run.evaluate()["validation_overlap"]
        == {"episodes": seen, "of": seen}
    )
    assert words in run._repr_html_() and words in robowb.compare([run]).summary().to_csv()
    if form == "windows":
        cli("report", run.path, "--out", "report.html")
        assert words in Path("report.html").read_text()
