"""What a file says about itself is obeyed, and nothing is chosen without a word."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from commands import cli
from files import demos, everything, flat, isaac_demo, wandering
from recordings import edit_info, edit_table, real, record, write_table

from robowb import BadInput, Mixture, Windows, open_dataset
from robowb.data.windows import WholeEpisodes
from robowb.methods.cte.networks import Pixels

FORMATS = ["hdf5", "lerobot", "webdataset"]
JOINTS = "states/articulation/robot/joint_position"


def test_no_column_hides_another_and_each_is_named_by_its_path():
    demo = isaac_demo(0)
    episodes = open_dataset(demos("isaac.hdf5", [demo]))
    assert np.array_equal(everything(Windows(episodes))["action"][:, 0], demo["actions"])
    assert np.array_equal(episodes[0].state, demo["obs/joint_pos"])
    for path in ("actions", "obs/actions", "obs/joint_pos", JOINTS):
        assert np.array_equal(episodes[0][path], demo[path])
    chosen = open_dataset("isaac.hdf5", state=f"{JOINTS}[1:]", action="obs/joint_pos[:1]")[0]
    assert np.array_equal(chosen.state, demo[JOINTS][:, 1:])
    assert np.array_equal(chosen.action, demo["obs/joint_pos"][:, :1])
    assert episodes.info()["not_read"] == [f"initial_{JOINTS.replace('states', 'state')}"]


def test_cameras_of_one_name_stay_apart_wherever_they_lie():
    paths = {"front": 1, "obs/front": 2, "obs/side": 3, "obs/rgb/top": 4}
    pictures = {path: np.full((8, 4, 4, 3), value, np.uint8) for path, value in paths.items()}
    episode = open_dataset(demos("demos.hdf5", [isaac_demo(0) | pictures]))[0]
    assert {path: episode.frames(path).max() for path in paths} == paths


def test_groups_of_a_flat_file_and_structs_of_parquet_are_columns():
    episodes = flat("flat.h5", [4, 4], **{"extra/force": np.arange(8.0), "meta/origin": [1, 2, 3]})
    assert episodes[1]["extra/force"].ravel().tolist() == [4, 5, 6, 7]
    assert episodes.info()["not_read"] == ["meta/origin"]

    root = record("set", {0: 3}, cameras=())
    sensors = lambda row: row | {"sensors": {"wrist": {"force": [row["frame_index"], 7.0]}}}  # noqa: E731
    edit_table(root / "data/chunk-000/file-000.parquet", sensors)
    assert open_dataset(root)[0]["sensors.wrist.force"].tolist() == [[0, 7], [1, 7], [2, 7]]


def test_integers_of_a_later_demo_do_not_wrap_around():
    each = [{"actions": np.array([[n]], kind)} for n, kind in [(1, "i1"), (2, "i8"), (300, "i8")]]
    with pytest.raises(BadInput, match=r"episode 2.*actions is int64"):
        open_dataset(demos("demos.hdf5", each))


@pytest.mark.parametrize("to", [None, *FORMATS])
def test_the_real_isaac_lab_actions_are_h5pys(to):
    folder = real("../formats/isaaclab_stack")
    with h5py.File(folder / "generated_dataset_small.hdf5") as file:
        expected = np.concatenate([file[f"data/demo_{n}/actions"] for n in range(10)])
    # The file has no frame rate, which LeRobot's format needs.
    episodes = open_dataset(folder, fps=20 if to == "lerobot" else None)
    episodes = open_dataset(episodes.convert("copy", to)) if to else episodes
    batch = everything(Windows(episodes))
    assert np.array_equal(batch["action"][:, 0], expected) and batch["state"].shape[-1] == 9


def test_failed_demos_are_left_out_unless_they_are_asked_for(capsys):
    Path("set").mkdir()
    demos("set/stack.hdf5", map(isaac_demo, range(3)))
    demos("set/stack_failed.hdf5", map(isaac_demo, range(3, 5)), failed=[0, 1])
    assert open_dataset("set").ids == [0, 1, 2]
    assert "episodes 3-4: marked as failed, and left out" in capsys.readouterr().err
    assert open_dataset("set", episodes="failed").ids == [3, 4]
    assert open_dataset("set", episodes="all").ids == [0, 1, 2, 3, 4]
    assert open_dataset("set", episodes=[2, 3]).ids == [2, 3]
    assert open_dataset("set", episodes="all", exclude="failed").ids == [0, 1, 2]
    assert len(open_dataset("set/stack_failed.hdf5")) == 2
    assert "A policy would learn to fail" in capsys.readouterr().err


def libero(path, **attributes):
    """The state and the picture in row t show the sum of the actions up to and including t's."""
    actions = np.arange(1.0, 10)[:, None]
    pictures = np.broadcast_to(actions.cumsum().astype(np.uint8)[:, None, None, None], (9, 8, 8, 3))
    demo = {
        "actions": actions,
        "obs/agentview_rgb": pictures,
        "states": actions.cumsum(0) - actions,
    }
    demo |= {"obs/joint_states": actions.cumsum(0), "obs/gripper_states": 0 * actions}
    return open_dataset(demos(path, [demo], attributes), fps=20)


@pytest.mark.parametrize("to", [None, *FORMATS])
def test_in_libero_dynamics_get_the_action_between_two_observations(to):
    episodes = libero("libero.hdf5", problem_info="{}")
    episodes = open_dataset(episodes.convert("copy", to)) if to else episodes
    batch = everything(Windows(episodes, future=1, stride=2, chunk=2, pad=False))
    assert len(batch["step"]) == 7
    assert batch["state"][..., 1].diff().ravel().tolist() == batch["action"].sum((1, 2)).tolist()
    whole = WholeEpisodes(episodes, episodes.cameras[0], Pixels(), stride=4, size=(8, 8))
    assert whole.take([0])["action"].ravel().tolist() == [*range(2, 10)]
    assert Windows(episodes, future=1)[8]["action_valid"].tolist() == [False]
    # Cloning, and whoever says so, keep the rows' own pairing.
    for windows in (Windows(episodes), Windows(episodes, future=1, action_offset=0)):
        assert windows[0]["action"].item() == 1


def test_observations_that_precede_their_action_are_not_shifted():
    assert Windows(libero("robomimic.hdf5"), future=1)[0]["action"].item() == 1
    libero("libero.hdf5", problem_info="{}")
    before = open_dataset("libero.hdf5", state="states", cameras=[])
    assert Windows(before, future=1)[0]["action"].item() == 1
    mixed = open_dataset("libero.hdf5", state="states").check()
    assert "mixed order" in [finding.kind for finding in mixed.findings]


def test_masks_are_shown_checked_selectable_and_the_default_split(capsys):
    masks = {"train": range(7), "valid": [6, 7], "20_percent": [1, 2, 50]}
    episodes = open_dataset(demos("demos.hdf5", map(isaac_demo, range(9)), **masks))
    assert episodes.subsets["valid"] == episodes.info()["subsets"]["valid"] == [6, 7]
    assert "valid: episodes 6-7" in cli("data", "info", "demos.hdf5").stdout
    found = {finding.kind: finding for finding in episodes.check().findings}
    assert found["overlapping subsets"].episodes == [6] and "demo_50" in str(
        found["wrong metadata"]
    )
    assert episodes.select("20_percent").ids == [1, 2]
    assert open_dataset("demos.hdf5", episodes="mask/valid").ids == [6, 7]
    with pytest.raises(BadInput, match="Did you mean 'valid'"):
        episodes.select("vaild")

    assert [part.ids for part in episodes.split()] == [[0, 1, 2, 3, 4, 5], [6, 7]]
    assert "6 episodes for training, 2 for validation, 1 unused" in capsys.readouterr().err
    assert list(map(len, episodes.split(0.34))) == [6, 3]
    assert "has its own split" in capsys.readouterr().err


@pytest.mark.parametrize("to", FORMATS)
def test_a_conversion_keeps_the_subsets(to):
    path = demos("demos.hdf5", map(isaac_demo, range(5)), failed=[4], train=[1, 2], valid=[3])
    source = open_dataset(path, episodes="1-4", fps=10)
    copy = open_dataset(source.convert("copy", to))
    assert len(copy) == 3
    for ours, theirs in zip(copy.split(), source.split(), strict=True):
        assert np.array_equal(ours.values("action"), theirs.values("action"))


def test_lerobots_splits_are_subsets_and_test_episodes_are_not_trained_on():
    root = record("set", dict.fromkeys(range(6), 3), cameras=())
    edit_info(root, lambda info: info.update(splits={"train": "0:4", "test": "4:6"}))
    train, held_out = open_dataset(root).split()
    assert sorted(train.ids + held_out.ids) == [0, 1, 2, 3]


SENTENCE = "put the cup on the shelf"


def labelled(column, value):
    """Rows whose `task_index` gives a label."""
    root = record("set", {0: 3}, cameras=())
    tasks = [{"task_index": 0, "task": "MoveItem"}, {"task_index": 1, "task": SENTENCE}]
    write_table(root / "meta/tasks.parquet", tasks)
    edit_table(root / "data/chunk-000/file-000.parquet", lambda row: row | {column: value})
    edit_info(root, lambda info: info["features"].update({column: {"shape": [1]}}))
    return root


@pytest.mark.parametrize(
    ("column", "value"), [("annotation.human.task_description", 1), ("prompt", SENTENCE)]
)
def test_the_instruction_is_the_sentence_and_not_the_label(column, value, capsys):
    episodes = open_dataset(root := labelled(column, value))
    assert Windows(episodes)[0]["task"] == SENTENCE and column in capsys.readouterr().err
    label = open_dataset(root, instruction="task_index")
    assert label.tasks == ["MoveItem"] and label.digest() != episodes.digest()


def test_any_text_column_can_be_named_and_gr00ts_map_is_followed():
    root = labelled("what_was_said", 1)
    said = {"annotation": {"human.task_description": {"original_key": "what_was_said"}}}
    (root / "meta/modality.json").write_text(json.dumps(said))
    assert open_dataset(root).tasks == [SENTENCE]

    episodes = flat("flat.h5", [2, 2], task="go", language_instruction=SENTENCE, hint=[b"a", b"b"])
    assert episodes.tasks == [SENTENCE] * 2
    assert open_dataset("flat.h5", instruction="hint").tasks == ["a", "b"]
    with pytest.raises(BadInput, match=r"no text column 'hnit'.*hint"):
        open_dataset("flat.h5", instruction="hnit")


@pytest.mark.parametrize("to", FORMATS)
def test_a_conversion_keeps_other_texts_and_an_uneven_clock(to):
    times = np.array([0, 0.1, 0.5, 0, 0.1])
    source = flat("flat.h5", [3, 2], operator=[b"left", b"right"], timestamp=times)
    copy = open_dataset(path := source.convert("copy", to))
    assert copy.tasks == ["go", "go"] and np.array_equal(
        copy.values("source_timestamp")[:, 0], times
    )
    assert open_dataset(path, instruction="operator").tasks == ["left", "right"]


@pytest.mark.parametrize("to", FORMATS)
def test_a_conversion_invents_no_target_and_changes_no_pixel(to):
    action = wandering(10, 3)
    action[[4, 9]], action[1, 0] = np.nan, np.inf
    pixels = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8)
    source = flat("flat.h5", [5, 5], action=action, pixels=pixels)
    copy = open_dataset(source.convert("copy", to))
    assert np.array_equal(copy.values("action"), action, equal_nan=True)
    assert np.array_equal(np.concatenate([episode.frames() for episode in copy]), pixels)
    assert everything(Windows(copy))["action_valid"].sum() == 7
    if to == "lerobot":
        stored = json.loads(Path("copy/meta/stats.json").read_text())["action"]
        assert stored["mean"] == pytest.approx(np.delete(action, [1, 4, 9], 0).mean(0))


def test_zeros_that_release_0_1_has_invented_are_reported():
    root = record("set", {0: 3}, cameras=())
    (root / "meta/robowb.json").write_text('{"format": 1, "zeroed_values": 6}')
    assert "0 for 6 values" in str(open_dataset(root).check())


def named(path, names, values):
    root = record(path, {0: 4}, cameras=(), width=len(names))
    change = lambda row: row | {"action": [v + row["frame_index"] for v in values]}  # noqa: E731
    edit_table(root / "data/chunk-000/file-000.parquet", change)
    edit_info(root, lambda info: info["features"]["action"].update(names=names))
    return open_dataset(root)


def test_a_mixture_matches_dimensions_by_name():
    first = named("a", ["elbow", "gripper"], [10.0, 20.0])
    second = named("b", ["gripper", "elbow"], [40.0, 30.0])
    mixed = Mixture([Windows(first), Windows(second)]).take([0, 4])
    assert mixed["action"][:, 0].tolist() == [[10, 20], [30, 40]]
    scaled = Mixture([Windows(own, normalize="standard") for own in (first, second)])
    restored = scaled.restore("action", scaled.take([4])["action"], source=1)
    assert restored.ravel().tolist() == pytest.approx([40, 30])

    wider = Windows(named("c", ["elbow", "wrist", "gripper"], [1.0, 2.0, 3.0]))
    padded = Mixture([Windows(second), wider], pad=True).take([0, 4])
    assert padded["action"][:, 0].tolist() == [[30, 0, 40], [1, 2, 3]]
    assert padded["action_dims"][0].tolist() == [True, False, True]
    with pytest.raises(BadInput, match="gripper in another place"):
        Mixture([Windows(first), Windows(named("d", ["gripper", "wrist"], [1.0, 2.0]))])


def test_a_split_keeps_every_task_with_several_episodes_in_training(capsys):
    tasks = [f"job {number // 2}".encode() for number in range(20)]
    episodes = flat("pairs.h5", [3] * 20, task=tasks)
    for seed in range(20):
        train, held_out = episodes.split(0.4, seed)
        assert len(held_out) == 8 and set(train.tasks) == set(episodes.tasks)
    assert not capsys.readouterr().err

    flat("single.h5", [3] * 20, task=[f"job {n}".encode() for n in range(20)]).split(0.2)
    assert "4 of the 20 instructions" in capsys.readouterr().err
