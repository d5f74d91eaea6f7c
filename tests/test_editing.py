"""The table of episodes, and edits: what they give, what they share, and what a run records."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from recordings import marked, marks, real

import robowb
from robowb.data import cache
from robowb.methods.imitation import Imitation

QUICK = {"steps": 2, "device": "cpu", "threads": 1, "out": "run"}


def pausing(count=4, **choices):
    """Each episode rests at its start, and in the steps 20 to 29. The gripper closes at step 22."""
    speed = np.r_[[0] * 3, [1] * 18, [0] * 9, [1] * 10]
    episodes = []
    for n in range(count):
        action = np.c_[speed.cumsum() * (1 + n / 7) + n, np.arange(40) >= 22]
        images = np.array([marked(n, step) for step in range(40)])
        state = np.r_[action[:1], action[:-1]]
        episodes.append({"state": state, "action": action, "top": images, "task": f"task {n % 2}"})
    path = robowb.open_arrays(episodes, fps=20).convert("set.h5", "hdf5")
    return robowb.open_dataset(path, **choices)


def seen(windows):
    """The mark of each frame of each window."""
    (images,) = windows.take(np.arange(len(windows)))["images"].values()
    return [marks(own.permute(0, 2, 3, 1).numpy()) for own in images]


def assert_same_batches(ours, theirs):
    first, second = (
        robowb.Windows(own, history=2, chunk=4, size=16, normalize="standard")
        for own in (ours, theirs)
    )
    assert first.digest() == second.digest()
    first, second = (own.take(np.arange(len(own))) for own in (first, second))
    assert first.pop("task") == second.pop("task")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("cached", [True, False])
def test_no_window_crosses_a_cut_and_the_cache_is_the_sources(cached):
    episodes = pausing(2)
    robowb.Windows(episodes)
    before = [own for own in cache.entries() if own["kind"] == "frames"], episodes.digest()
    trimmed = episodes.trim_idle()
    windows = pickle.loads(pickle.dumps(robowb.Windows(trimmed, future=1, pad=False, cache=cached)))
    steps = [*range(3, 22), *range(30, 39)]
    assert seen(windows) == [
        [[n, step], [n, step + 1]]
        for own in (steps[:19], steps[19:])
        for n in (0, 1)
        for step in own
    ]
    assert trimmed[0].action[-1, 1] == 1 and trimmed.pieces == [[0, 10], [1, 11]]
    assert episodes.table()["idle"].tolist() == [0.25] * 2
    assert episodes.trim_idle(ends_only=True).lengths.tolist() == [37] * 2
    assert episodes.trim_idle(seconds=0.3).lengths.tolist() == [23, 23, 10, 10]
    assert (
        [own for own in cache.entries() if own["kind"] == "frames"],
        episodes.digest(),
    ) == before


def test_a_split_keeps_a_recordings_pieces_together_also_after_converting():
    trimmed = pausing(6).trim_idle()
    converted = robowb.open_dataset(trimmed.convert("trimmed.h5", "hdf5"))
    assert np.array_equal(converted[-1].frames(), trimmed[-1].frames())
    for episodes in (trimmed, converted):
        for seed in range(5):
            train, held_out = episodes.split(0.3, seed)
            assert not {n % 10 for n in train.ids} & {n % 10 for n in held_out.ids}


def test_edited_validation_episodes_keep_the_training_statistics():
    train, held_out = (
        part.trim_idle().derive("state", lambda episode: episode.state[:, :1] ** 2)
        for part in pausing().split(0.5)
    )
    assert held_out.statistics("state").mean == pytest.approx(train.values("state").mean())


def test_halves_join_into_the_whole_and_other_datasets_by_their_names():
    episodes = pausing()
    assert_same_batches(robowb.concat([episodes[2:], episodes[:2]]), episodes)

    named = episodes[:1].derive("action", lambda episode: episode.action, ["x", "grip"])
    images = np.array([marked(9, step) for step in range(3)])
    other = [{"pose": np.ones((3, 2)), "action": [[1, 70]] * 3, "side": images, "task": "new"}]
    choices = {"fps": 20, "state": "pose", "cameras": {"pixels": "side"}}
    swapped = robowb.open_arrays(other, names={"action": ["grip", "x"]}, **choices)
    both = robowb.concat([named, swapped])
    assert (both.ids, both.tasks) == ([0, 1], ["task 0", "new"])
    assert both[1].action.tolist() == [[70, 1]] * 3 and both.statistics("action").max[0] == 70
    assert seen(robowb.Windows(both))[39:41] == [[[0, 39]], [[9, 0]]]
    assert both.check().ok
    with pytest.raises(robowb.BadInput, match=r"differ in their rate: 20\.0 and 10"):
        robowb.concat([episodes, episodes.resample(10)])


def test_joining_other_units_and_cutting_into_scraps_are_told(capsys):
    episodes = pausing(2)
    robowb.concat([episodes, episodes.derive("action", lambda episode: 1000 * episode.action)])
    assert "1,000 times as much in dataset 1" in capsys.readouterr().err
    rests = np.arange(90.0) - np.arange(90) % 6 * (np.arange(90) % 6 < 2)
    unrated = robowb.open_arrays([{"state": rests, "action": rests}])
    assert len(unrated.trim_idle()) == 15 and "under 10 steps" in capsys.readouterr().err
    with pytest.raises(robowb.BadInput, match="fps="):
        unrated.trim_idle(seconds=1)


def test_resampling_keeps_where_the_robot_goes():
    episodes = pausing(2)
    slower = episodes.resample(5)
    assert slower.fps == 5 and seen(robowb.Windows(slower))[:3] == [[[0, 0]], [[0, 4]], [[0, 8]]]
    assert np.array_equal(slower[1].action[:-1], slower[1].state[1:])

    steps = np.random.default_rng(0).normal(size=(50, 1))
    rows = {"state": steps.cumsum(0) - steps, "action": np.c_[steps, np.arange(50) > 20]}
    driven = robowb.open_arrays([rows], fps=30)
    with pytest.raises(robowb.BadInput, match=r"look like differences.*action\[0\]"):
        driven.resample(20)
    (episode,) = driven.resample(20, combine=["sum", "last"])
    assert np.allclose(np.diff(episode.state[:, 0]), episode.action[:-1, 0])
    assert len(episode) == 33 and set(episode.action[:, 1]) == {0, 1}
    with pytest.raises(robowb.BadInput, match="not clearly target positions"):
        driven.without_state().resample(20)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda e: e.filter([0, 1]), "select"),
        (lambda e: e.filter("idel < 1"), "no condition on the table"),
        (lambda e: e.filter("unusual < 5"), "three episodes"),
        (lambda e: e.filter("length > 99"), "leaves none"),
        (lambda e: e.relabel({"task 7": "lift"}), "no instruction 'task 7'"),
        (lambda e: e.relabel({7: "lift"}), "no episode 7"),
        (lambda e: e.relabel(lambda episode: None), "must be a text"),
        (lambda e: e.resample(40), "never invented"),
        (lambda e: e.resample(10, ["sum"]), "1 entries"),
        (lambda e: e.derive("proprio", len), "is taken"),
        (lambda e: e.derive("speed", lambda episode: np.diff(episode.state, axis=0)), "40 steps"),
        (lambda e: robowb.concat(e), "a list of Episodes"),
    ],
)
def test_a_slip_is_refused(edit, said):
    with pytest.raises(robowb.BadInput, match=said):
        edit(pausing(2))


def test_filters_agree_and_relabelling_replaces_every_row():
    episodes = pausing()
    table = episodes.table().sort_index(ascending=False)
    ways = [lambda e: e.task == "task 1", "instruction == 'task 1'", table.instruction == "task 1"]
    assert [episodes.filter(way).ids for way in ways] == [[1, 3]] * 3
    relabelled = episodes.relabel({"task 0": "lift", 3: "drop"})
    assert relabelled.tasks == ["lift", "task 1", "lift", "drop"]
    assert robowb.Windows(relabelled)[159]["task"] == "drop"


class Cleaned(Imitation):
    def edit_data(self, episodes):
        return episodes.filter(lambda episode: episode.id != 2).trim_idle()


def test_a_run_records_its_edits_and_is_another_experiment_without_them():
    pausing()
    run = robowb.fit(Cleaned(preset="smoke", data="set.h5"), **QUICK)
    edits = run.manifest["datasets"][-1]["edits"]
    assert edits[0] == {"edit": "filter", "removed": [2]} and edits[1]["removed_rows"] == 30
    split = json.loads(Path("run/split.json").read_text())
    assert sorted(split["train"] + split["validation"]) == [0, 1, 3, 10, 11, 13]
    plain = robowb.fit(Imitation(preset="smoke", data="set.h5"), **QUICK | {"out": "plain"})
    key = "data.train_digest"
    assert run.manifest["contract"][key] != plain.manifest["contract"][key]


class Leaky(robowb.Method):
    def train_data(self):
        return robowb.Windows(robowb.open_dataset("set.h5", cameras=[]).trim_idle())

    def validation_data(self):
        return robowb.Windows(robowb.open_dataset("set.h5", cameras=[], episodes=[1]))

    def build_model(self):
        return torch.nn.Linear(2, 2)

    def loss(self, model, batch, step):
        return model(batch["state"]).square().mean()


def test_an_edit_does_not_hide_that_validation_episodes_are_trained_on():
    pausing()
    assert "trained on 1 of its 1 validation" in robowb.fit(Leaky(), **QUICK)._repr_html_()


def test_the_real_frankas_idle_steps_are_trimmed():
    episodes = robowb.open_dataset(real("franka_sim_v21"))
    assert episodes.table()["idle"].between(0.1, 0.12).all()
    trimmed = episodes.trim_idle()
    assert 0.88 < trimmed.lengths.sum() / episodes.lengths.sum() < 0.9
    assert all((np.diff(episode["frame_index"], axis=0) == 1).all() for episode in trimmed)
    assert "late start" not in repr(trimmed.check(decode=False))


def test_the_real_gr1s_halves_join_and_planted_faults_sort_first():
    episodes = robowb.open_dataset(real("gr1_pick_place_v20"))
    assert_same_batches(robowb.concat([episodes[:2], episodes[2:]]), episodes)
    faults = {1: lambda action: 0 * action + action[0], 3: lambda action: 57.3 * action}
    faulty = episodes.derive("action", lambda e: faults.get(e.id, np.copy)(e.action))
    assert set(faulty.table().sort_values("unusual", ascending=False).index[:2]) == {1, 3}
    assert episodes.statistics("action").table().index[7] == "left_hand: motor_7"
