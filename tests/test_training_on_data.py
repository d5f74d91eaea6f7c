"""Datasets in the engine: ranks, workers, the contract and the run's records."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from commands import files_of, weights_of
from recordings import TOP, edit_table, record
from torch import nn

import robowb

OPTIONS = {"steps": 12, "batch_size": 8, "shards": 2, "deterministic": True, "threads": 1}
OPTIONS |= {"device": "cpu", "log_every": 1}


class Clone(robowb.Method):
    data: str = "set"
    cache: bool = True
    outside_contract = ("cache",)

    def prepare(self):
        episodes = robowb.open_dataset(self.data, skip_bad=True)
        options = {"chunk": 2, "size": 8, "normalize": "standard", "cache": self.cache}
        self.train, self.held_out = (robowb.Windows(e, **options) for e in episodes.split(0.25))

    def train_data(self):
        return self.train

    def validation_data(self):
        return self.held_out

    def build_model(self):
        return nn.ModuleDict({"net": nn.Linear(192, 4), "scale": self.train.normalizers["action"]})

    def loss(self, model, batch, step):
        guess = model.net(batch["images"][TOP].flatten(1) / 255).view(-1, 2, 2)
        error, valid = (guess - batch["action"]).abs().mean(-1), batch["action_valid"]
        return {"l1": robowb.Term(error[valid].sum(), count=valid.sum())}


def test_ranks_workers_and_the_cache_change_no_bit():
    root = record("set", dict.fromkeys(range(5), 9), per_file=1)
    (root / "data/chunk-000/file-003.parquet").unlink()
    cached = robowb.fit(Clone(), out="cached", **OPTIONS)
    robowb.fit(Clone(cache=False), out="streamed", **OPTIONS | {"steps": 5})
    moved = Clone(data=str(shutil.move(root, "moved")), cache=False)
    streamed = robowb.fit(moved, out="streamed", nproc=2, workers=1, **OPTIONS)
    assert weights_of(streamed) == weights_of(cached)

    split = json.loads(Path("cached/split.json").read_text())
    assert len(split["validation"]) == 1
    assert sorted(split["train"] + split["validation"]) == [0, 1, 2, 4]
    (dataset,) = cached.manifest["datasets"]
    assert dataset["skipped"][0]["episodes"] == [3]
    mean = torch.tensor([100.0 * sum(split["train"]) / 3 + 4, 0.3])
    assert torch.allclose(streamed.load().scale.restore(torch.zeros(2)), mean)

    before = files_of(Path("streamed"))
    edit_table(Path("moved/data/chunk-000/file-000.parquet"), lambda r: r | {"action": [1.0, 2.0]})
    with pytest.raises(robowb.BadInput, match=r"data\.\w+_digest"):
        robowb.fit(moved, out="streamed", **OPTIONS | {"steps": 20})
    assert files_of(Path("streamed")) == before


class Shares(robowb.Method):
    samples: object = None

    def train_data(self):
        return self.samples

    def build_model(self):
        return nn.Linear(1, 1)

    def loss(self, model, batch, step):
        return {"loss": model.bias.sum(), "second": batch["source"].float().mean()}


def test_the_engine_draws_a_mixture_by_its_weights():
    sets = [record(name, {0: rows}, cameras=()) for name, rows in [("large", 200), ("small", 3)]]
    sources = [robowb.Windows(robowb.open_dataset(root)) for root in sets]
    run = robowb.fit(Shares(samples=robowb.Mixture(sources, [1, 3])), **OPTIONS)
    assert run.metrics["second"].mean() == pytest.approx(0.75, abs=0.02)
    assert json.loads((run.path / "split.json").read_text()) == {"train": [[0], [0]]}

    # An object from a cell is part of the experiment by its content.
    assert robowb.fit(Shares(samples=robowb.Mixture(sources, [2, 6])), **OPTIONS).path == run.path
    assert robowb.fit(Shares(samples=robowb.Mixture(sources, [1, 1])), **OPTIONS).path != run.path
    with pytest.raises(robowb.BadInput, match=r"Return robowb\.Windows"):
        robowb.fit(Shares(samples=sources[0].episodes), **OPTIONS)


def test_weights_from_other_data_leave_one_set_of_statistics(capsys):
    record("set", dict.fromkeys(range(4), 9))
    record("shifted", dict.fromkeys(range(20, 24), 9))
    first = robowb.fit(Clone(), out="first", **OPTIONS)
    scratch = robowb.fit(Clone(data="shifted"), out="scratch", **OPTIONS)
    assert "other statistics" not in capsys.readouterr().err

    tuned = robowb.fit(Clone(data="shifted"), out="tuned", init_from="first", **OPTIONS)
    assert "The model now has this data's" in capsys.readouterr().err
    assert tuned.metrics["loss"].max() < 3
    assert torch.equal(tuned.load().scale.center, scratch.load().scale.center)

    shifted = first.evaluate(data="shifted")["metrics"]["validation_loss"]
    assert shifted > 5 * first.result["metrics"]["validation_loss"]
    assert first.load().scale.center[0] < 400

    shutil.rmtree("set")
    with pytest.raises(robowb.BadInput, match=r"no dataset at .* last started in"):
        first.load()
