"""The controls and the summaries of the VLA's experiments on the beacon."""

import numpy as np
import pytest
import torch
from robots import QUICK

import robowb
from robowb.methods.vla import VLA, plots, tables
from robowb.methods.vla.config import SLOTS
from robowb.methods.vla.evaluate import _player, other_body
from robowb.reporting import group_runs

pytestmark = pytest.mark.xdist_group("vla_controls")

TINY = {"preset": "smoke", "architecture": "tinyvla", "image_size": 16, "width": 8, "heads": 2}
TINY |= {"flow_steps": 1, "eval_samples": 2, "eval_ages": []}


def bodies(trained, held_out=0):
    return [
        {"collect": "beacon", "options": {"body": f"wiring{number}", "max_steps": 20}}
        | {"episodes": 3, "weight": int(number < trained)}
        for number in range(trained + held_out)
    ]


def test_each_control_changes_only_the_input_that_it_names(monkeypatch):
    method = VLA(**TINY, datasets=bodies(2), use_demo_conditioning=True, demo_only=True)
    method.facts = method.prepare()
    model = method.build_model()
    first, second = sources = method._mixing.sources
    assert [other_body(source, sources) for source in sources] == [second, first]

    def inputs(**variant):
        given = {}
        for name in ("slow", "_chunks"):

            def spy(batch, *more, name=name):
                given.setdefault(name, batch)
                return getattr(type(model), name)(model, batch, *more)

            monkeypatch.setattr(model, name, spy)
        env = first.opened.env
        robowb.roll_out(env, _player(model, first, env, **variant), episodes=3, controls=False)
        return given["slow"][SLOTS[0]], given["_chunks"][SLOTS[0]], given["slow"]["support"]

    present, fast, own = inputs()
    assert torch.equal(present, fast)

    slow, fast, support = inputs(shuffled=True)
    recorded = first.pictures(first.rows_of(first.train))[SLOTS[0]]
    assert torch.equal(fast, present) and torch.equal(support["action"], own["action"])
    for picture, true in zip(slow, present, strict=True):
        assert not torch.equal(picture, true) and (recorded == picture).flatten(1).all(1).any()

    slow, fast, support = inputs(body=second)
    other = model._embodiment("wiring1")
    assert torch.equal(slow, present) and torch.equal(fast, present)
    torch.testing.assert_close(other.restored(support["action"][0]), other.shown_action[:3])
    assert not torch.allclose(support["action"], own["action"])


def test_another_body_is_asked_for_before_training():
    with pytest.raises(robowb.BadInput, match="needs a second robot"):
        VLA(**TINY, datasets=bodies(1), eval_controls=["other_body"]).prepare()


def test_many_bodies_are_summed_up_as_trained_and_held_out():
    config = TINY | {"datasets": bodies(7, 2), "conditioning": "morph", "chunk_size": 10}
    config |= {"n_action_steps": 10, "eval_controls": ["other_body", "shuffled_slow"]}
    run = robowb.fit(VLA(**config), **QUICK)
    metrics = run.result["metrics"]
    for player in ("", "other_body_", "shuffled_slow_", "random_", "expert_"):
        own = [metrics[f"{player}wiring{number}_success"] for number in range(9)]
        assert metrics[f"{player}trained_bodies_success"] == pytest.approx(np.mean(own[:7]))
        assert metrics[f"{player}held_out_bodies_success"] == pytest.approx(np.mean(own[7:]))
    assert metrics["expert_held_out_bodies_success"] == 1
    assert metrics["held_out_bodies_success_episodes"] == 2

    groups = group_runs([run])
    table = tables.success_table(groups).text
    assert "2 held-out bodies" in table and "told another body" in table and "wiring" not in table
    assert "wiring7" in plots.videos(groups).text and "wiring8" not in plots.videos(groups).text
