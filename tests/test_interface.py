"""The public interface is what docs/interface.md lists."""

import re

import interface

import robowb
from robowb.methods.babyai import BabyAI
from robowb.methods.cte import CTE
from robowb.methods.prise import Pretrain, Stages
from robowb.methods.world_model import WorldModel


def test_the_code_has_exactly_the_listed_names_and_signatures():
    listed = interface.PAGE.read_text().partition(interface.MARK)[2]
    assert interface.listing().splitlines() == listed.splitlines(), (
        "Nothing that is listed may go or change. For an addition: scripts/interface.py --write"
    )


def test_shipped_notebooks_use_no_internal_module():
    allowed = r"robowb(\.reporting|\.methods\.\w+(\.(plots|tables|behaviour))?)?"
    assert [name for name in interface.public_names() if not re.fullmatch(allowed, name)] == []


def prepared(cls, **parameters):
    method, options = robowb.configure(cls, {"preset": "smoke", "device": "cpu", **parameters})
    method.resolve(options)
    return method


def test_attributes_that_copies_of_the_training_notebooks_read_are_kept():
    """They are set at run time, so the listing cannot see them."""
    assert prepared(BabyAI).demonstrations.train.episodes == 100

    world = prepared(WorldModel, validation=0.1)
    assert (len(world.training), len(world.held_out)) == (27, 3)

    samples = prepared(CTE).train_data()
    assert samples.counts().total() == len(samples) == len(samples.whole.kept)
    assert len(samples[0]["features"]) == samples.whole.kept[0]

    stages = Stages.configure({"preset": "smoke", "device": "cpu", "stage": 1})
    assert isinstance(stages.pretrain, Pretrain) and not (stages.pretrained or stages.adapts)
    ((task, _),) = stages.look().values()
    assert task.dataset.select(task.train).ids == task.train
