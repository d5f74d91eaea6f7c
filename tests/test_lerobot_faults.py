"""The faults that users of LeRobot datasets report, each on a tiny dataset."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from recordings import (
    TOP,
    WRIST,
    assert_aligned,
    cut,
    edit_info,
    edit_table,
    marked,
    marks,
    record,
    write_table,
    write_video,
)

from robowb import BadInput, Mixture, Windows, open_dataset
from robowb.data.formats import RawDataset
from robowb.data.readers import reader

THREE = {0: 20, 1: 14, 2: 17}
EPISODES, ROWS = "meta/episodes/chunk-000/file-000.parquet", "data/chunk-000/file-000.parquet"


def found(episodes, kind):
    return [finding for finding in episodes.check().findings if finding.kind == kind]


def refusal(root, **options):
    with pytest.raises(BadInput) as raised:
        open_dataset(root, **options)
    return str(raised.value)


def edit_episode(root, number, changes):
    edit_table(root / EPISODES, lambda r: r | changes if r["episode_index"] == number else r)


def time_range(start, end):
    return {f"videos/{TOP}/from_timestamp": start, f"videos/{TOP}/to_timestamp": end}


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("codec", ["h264", "mpeg4", "png"])
def test_every_version_and_codec_reads_without_complaint(version, codec):
    episodes = open_dataset(record("set", THREE, version, (WRIST, TOP), codec, per_file=2))
    assert (episodes.format, episodes.cameras) == (f"lerobot-{version}", [WRIST, TOP])
    assert_aligned(episodes, THREE)
    assert [finding.kind for finding in episodes.check().findings] == ["constant dimensions"]


def test_drifting_offsets():
    lengths = {number: 7 + number * 3 % 11 for number in range(50)}
    assert_aligned(open_dataset(record("set", lengths, fps=30)), lengths)


def test_clock_timestamps():
    root, jitter = record("set", THREE, fps=30), np.random.default_rng(0)

    def clocked(row):
        late = 4 / 30 * (row["episode_index"] == 1 and row["frame_index"] >= 6)
        last = 0.018 * (row["index"] == 50)
        return row | {"timestamp": row["timestamp"] + (last or jitter.uniform(-5e-3, 5e-3)) + late}

    edit_table(root / ROWS, clocked)
    assert_aligned(episodes := open_dataset(root), THREE)
    (gap,) = found(episodes, "timestamp gap")
    assert (gap.episodes, gap.file) == ([1], ROWS) and "at step 6" in gap.problem


def test_timestamps_that_start_late_shift_nothing():
    root = record("set", THREE)
    edit_table(root / ROWS, lambda row: row | {"timestamp": row["timestamp"] + 0.1})
    assert_aligned(episodes := open_dataset(root), THREE)
    (late,) = found(episodes, "late start")
    assert late.episodes == [0, 1, 2] and late.problem == "time starts at 0.100 s, and not at 0."


@pytest.mark.parametrize("late", [0, 0.1])
@pytest.mark.parametrize("dropped", [(20, 21, 22), (23, 24, 25), (31, 32, 33)])
def test_rows_that_were_dropped_keep_the_rest_with_their_frames(dropped, late):
    root = record("set", THREE)
    edit_table(root / ROWS, lambda row: row | {"timestamp": row["timestamp"] + late})
    edit_table(root / ROWS, lambda row: row if row["index"] not in dropped else None)
    episode = (episodes := open_dataset(root))[1]
    assert len(episode) == 11 and marks(episode.frames()) == episode.state.tolist()
    assert found(episodes, "long video")[0].episodes == [1]

    edit_table(root / ROWS, lambda row: row | {"timestamp": 0.0})
    assert "14 frames for the episode's 11 rows" in refusal(root)


def test_the_odd_episode_is_blamed_even_if_it_comes_first():
    root = record("set", THREE, per_file=1)
    edit_table(root / ROWS, lambda row: row | {"action": row["action"][:1]})
    assert f"episode 0, {ROWS}: action is float64 [1]. In most" in refusal(root)
    assert open_dataset(root, skip_bad=True)[0].action[2].tolist() == [102, 0.3]


def test_a_truncated_video_is_named_with_both_counts():
    root = record("set", THREE, "v2.1")
    open_dataset(root)
    cut(root / (file := f"videos/chunk-000/{TOP}/episode_000002.mp4"), 0.9)
    message = refusal(root)
    assert f"episode 2, {file}: has " in message and "for the episode's 17 rows" in message
    assert_aligned(open_dataset(root, exclude=[2]), {0: 20, 1: 14})
    assert len(open_dataset(root, cameras=[])) == 3

    cut(root / file, 0.05)
    assert "0 frames for 17 rows" in refusal(root)


def test_a_shared_video_that_is_cut_loses_only_its_last_episodes():
    root = record("set", THREE)
    cut(root / f"videos/{TOP}/chunk-000/file-000.mp4", 0.96)
    assert "episode 2 cannot be read" in refusal(root)
    assert_aligned(open_dataset(root, skip_bad=True), {0: 20, 1: 14})


def test_a_time_range_beyond_its_video():
    edit_episode(root := record("set", THREE), 1, time_range(4.5, 5.9))
    assert "overlapping videos" in refusal(root)
    edit_episode(root, 1, time_range(60.0, 61.4))
    assert (
        f"episode 1, videos/{TOP}/chunk-000/file-000.mp4: has 0 frames for the episode's 14 rows"
        in refusal(root)
    )
    assert_aligned(open_dataset(root, skip_bad=True), {0: 20, 2: 17})


def test_a_video_that_is_damaged_inside_gives_no_stand_in_frames():
    root = record("set", THREE, "v2.1")
    noise = np.random.default_rng(0).integers(0, 256, (14, 32, 64, 3), np.uint8)
    write_video(path := root / f"videos/chunk-000/{TOP}/episode_000001.mp4", noise)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1500] = bytes(1500)
    path.write_bytes(content)

    episodes = open_dataset(root)
    assert not episodes.check().ok and found(episodes, "unreadable file")[0].episodes == [1]
    with pytest.raises(BadInput, match=r"episode 1, .*episode_000001\.mp4.*exclude=\[1\]"):
        Windows(episodes)
    with pytest.raises(BadInput, match="episode 1, "):
        Windows(episodes, cache=False).take(range(20, 34))


def test_a_bad_conversion_is_read_by_episode_index():
    root = record("set", THREE, per_file=2)
    edit_episode(root, 2, {"data/file_index": 0})
    edit_episode(root, 1, {"dataset_from_index": 15, "dataset_to_index": 29})
    assert_aligned(episodes := open_dataset(root), THREE)
    claimed, overlapping = found(episodes, "wrong metadata")
    assert claimed.episodes == [2] and "file-001" in claimed.file and ROWS in claimed.problem
    assert overlapping.episodes == [1] and "overlap" in overlapping.problem

    edit_episode(root, 2, {f"videos/{TOP}/file_index": 0})
    assert "claim the same frames" in refusal(root)


def test_an_interrupted_recording_names_what_is_lost(capsys):
    root = record("set", dict.fromkeys(range(5), 9), per_file=2)
    cut(root / (file := "data/chunk-000/file-001.parquet"), 0.95)
    assert f"episodes 2-3, {file}: is damaged" in refusal(root) and "skip_bad" in refusal(root)

    assert_aligned(episodes := open_dataset(root, skip_bad=True), {0: 9, 1: 9, 4: 9})
    assert [(entry["episodes"], entry["file"]) for entry in episodes.skipped] == [([2, 3], file)]
    assert "Skipping episodes 2-3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("version", "file"),
    [
        ("v3.0", "data/chunk-000/file-001.parquet"),
        ("v3.0", f"videos/{TOP}/chunk-000/file-001.mp4"),
        ("v2.1", "data/chunk-000/episode_000002.parquet"),
        ("v2.1", f"videos/chunk-000/{TOP}/episode_000002.mp4"),
    ],
)
def test_a_partial_download(version, file):
    (root := record("set", THREE, version, per_file=2)).joinpath(file).unlink()
    assert f"episode 2, {file}: is not there" in refusal(root)
    assert "episode 2" in refusal(root, episodes=[2], skip_bad=True)
    assert_aligned(open_dataset(root, episodes=[0, 1]), {0: 20, 1: 14})


@pytest.mark.parametrize("version", ["v2.0", "v3.0"])
def test_gaps_and_subsets(version):
    root = record("set", {0: 6, 2: 5, 5: 4}, version)
    assert_aligned(open_dataset(root), {0: 6, 2: 5, 5: 4})
    batch = Windows(open_dataset(root, episodes=[5]), history=2, chunk=3).take([0, 3])
    assert batch["episode"].tolist() == [5, 5]
    assert marks(batch["images"][TOP].movedim(2, 4)) == [[[5, 0], [5, 0]], [[5, 2], [5, 3]]]
    assert batch["observation_valid"].tolist() == [[False, True], [True, True]]
    assert batch["action"][..., 0].tolist() == [[500, 501, 502], [503, 503, 503]]
    assert batch["action_valid"].tolist() == [[True] * 3, [True, False, False]]
    assert "It has episodes 0, 2, 5" in refusal(root, episodes=[1])


@pytest.mark.parametrize("mode", ["standard", "quantile"])
def test_a_constant_dimension(mode):
    episodes = open_dataset(record("set", THREE, cameras=()))
    actions = (windows := Windows(episodes, normalize=mode)).take(range(51))["action"]
    assert actions.isfinite().all() and (actions[..., 1] == 0).all()
    assert (windows.normalizers["action"].restore(actions)[..., 1] == torch.tensor(0.3)).all()
    assert "action[1]" in found(episodes, "constant dimensions")[0].problem


def test_quantiles_come_from_the_pooled_rows():
    root = record("set", dict.fromkeys(range(10), 100), cameras=())
    values = np.r_[np.linspace(0, 1, 900), np.linspace(40, 50, 100)]
    edit_table(root / ROWS, lambda row: row | {"action": [values[row["index"]], 0.3]})
    (root / "meta/stats.json").write_text(json.dumps({"action": {"q99": [5.5, 0.3]}}))
    assert open_dataset(root).statistics("action").q99[0] == pytest.approx(49, abs=0.05)


def test_mixed_features():
    def windows(name, cameras=None, **changes):
        return Windows(open_dataset(record(name, {0: 4}, **changes), cameras=cameras))

    def renamed(info):
        info["features"][TOP]["video_info"] = info["features"][TOP].pop("info")

    first = windows("first")
    edit_info(record("older", {0: 4}, "v2.0"), renamed)
    assert len(Mixture([first, Windows(open_dataset("older"))]).take([0, 7])["task"]) == 2

    other_camera = Windows(open_dataset(record("wrist", {0: 4}, cameras=[WRIST])))
    for other, name, fix in [
        (other_camera, "wrist", "cameras={"),
        (windows("wider", width=3), "wider", "pad=True"),
        (windows("faster", fps=30), "faster", "mixed_fps=True"),
    ]:
        with pytest.raises(BadInput, match=f"first and {name} cannot be mixed") as raised:
            Mixture([first, other])
        assert fix in str(raised.value)

    sources = [first, Windows(open_dataset("wrist", cameras={TOP: "wrist"}))]
    sources += [Windows(open_dataset(name)) for name in ("wider", "faster")]
    batch = Mixture(sources, pad=True, mixed_fps=True).take([1, 5, 9, 13])
    assert marks(batch["images"][TOP][:, 0].movedim(1, 3)) == [[0, 1]] * 4


@pytest.mark.parametrize(
    "camera", [{"names": None, "shape": None}, {"shape": [3, 32, 64]}, {"dtype": None}]
)
def test_sparse_metadata(camera):
    root = record("set", THREE)
    edit_info(root, lambda info: info["features"][TOP].update(camera, info=None))
    episodes = open_dataset(root)
    assert episodes.info()["camera_sizes"] == {TOP: [32, 64]}
    assert_aligned(episodes, THREE)
    assert not found(episodes, "wrong metadata")


def test_wrong_templates_totals_and_codecs_are_reported_and_survived():
    def wrong(info):
        info["data_path"] = "data/chunk-{episode_index:03d}/episode_{episode_index:06d}.parquet"
        info |= {"video_path": "videos/{unknown}.mp4", "total_frames": 9, "splits": {"a": "0:100"}}
        info["features"][TOP]["info"]["video.codec"] = "av1"
        info["features"]["action"]["dtype"] = "float32"

    edit_info(root := record("set", THREE, "v2.0"), wrong)
    assert_aligned(episodes := open_dataset(root), THREE)
    told = " ".join(map(str, found(episodes, "wrong metadata")))
    for words in ("data_path", "video_path", "total_frames is 9", "splits", "av1", "float32"):
        assert words in told


@pytest.mark.parametrize(("version", "codec"), [("v2.1", "png"), ("v3.0", "h264")])
def test_a_wrong_version_and_a_wrong_kind_of_camera(version, codec):
    def wrong(info):
        info["codebase_version"] = "v3.0" if version == "v2.1" else "v2.1"
        info["features"][TOP]["dtype"] = "video" if codec == "png" else "image"
        info["features"]["action"]["shape"], info["fps"] = ["n", None], "10"

    edit_info(root := record("set", THREE, version, codec=codec), wrong)
    assert_aligned(episodes := open_dataset(root), THREE)
    assert episodes.fps == 10
    assert f"laid out as in {version[:2]}" in found(episodes, "wrong metadata")[0].problem


@pytest.mark.parametrize(("per_file", "rows"), [(3, 51), (2, 34)])
def test_an_episodes_table_without_files_or_time_ranges(per_file, rows):
    root = record("set", THREE, per_file=per_file)
    edit_table(root / EPISODES, lambda row: {k: v for k, v in row.items() if "/" not in k})
    assert_aligned(open_dataset(root), THREE)
    write_video(root / f"videos/{TOP}/chunk-000/file-000.mp4", [marked(0, 0)] * 60)
    assert f"has 60 frames for {rows} rows" in refusal(root)


def test_a_declared_camera_without_files_leaves_the_other_usable():
    root = record("set", THREE, "v2.0", (WRIST, TOP))
    shutil.rmtree(root / f"videos/chunk-000/{WRIST}")
    assert (episodes := open_dataset(root)).cameras == [TOP]
    assert WRIST in found(episodes, "absent camera")[0].problem
    assert "no pictures from a camera" in refusal(root, cameras="wrist")

    shutil.rmtree(root / "videos")
    assert "episodes 0-2 cannot be read" in refusal(root)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_unusual_columns():
    def unusual(row):
        kept = {key: row[key] for key in ("timestamp", "episode_index")}
        kept |= {"action.arm": row["action"], "action.gripper": [1], "notes": pickle.dumps(Trap())}
        return kept | {"state.arm": row["observation.state"], "ragged": [0] * row["frame_index"]}

    root = record("set", THREE)
    edit_table(root / ROWS, unusual)
    names = ["action.arm", "action.gripper", "state.arm", "notes", "ragged"]
    edit_info(root, lambda info: info["features"].update({name: {} for name in names}))
    with pytest.raises(BadInput, match=r"action=\[\.\.\.\].*It has: action\.arm, action\.gripper"):
        Windows(open_dataset(root))
    with pytest.raises(BadInput, match=r"It has: state\.arm"):
        Windows(open_dataset(root, action="action.arm"))
    assert "does not hold a few numbers" in refusal(root, state="notes")

    episodes = open_dataset(root, action=["action.gripper", "action.arm[:1]"], state="state.arm")
    assert_aligned(episodes, THREE)
    assert episodes[2].action[3].tolist() == [1, 203]
    assert episodes.check().ok and not Path("unpickled").exists()


def test_stray_files_are_reported_and_not_read():
    root = record("set", THREE)
    write_table(root / "data/chunk-000/file-007.parquet", [{"episode_index": 0, "label": "x"}])
    write_table(root / "data/notes.parquet", [{"action": [1.0, 2.0]}])
    assert_aligned(episodes := open_dataset(root), THREE)
    assert len(found(episodes, "stray file")) == 2


def test_lfs_pointers_and_empty_datasets():
    root = record("set", THREE)
    for file in (f"videos/{TOP}/chunk-000/file-000.mp4", ROWS, "meta/info.json"):
        (root / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
        assert file in refusal(root) and "git lfs pull" in refusal(root)
    assert "has no readable episodes" in refusal(record("empty", {}, "v2.1"))


def test_values_that_are_not_finite_and_empty_instructions():
    root = record("set", THREE)
    edit_table(root / ROWS, lambda r: r | {"action": [None, 0.3]} if r["index"] == 25 else r)
    edit_table(root / "meta/tasks.parquet", lambda r: r | {"task": " " * r["task_index"] or "go"})
    episodes = open_dataset(root)
    assert [(f.episodes, f.file) for f in found(episodes, "not finite")] == [([1], ROWS)]
    assert found(episodes, "empty instruction")[0].episodes == [1]

    window = Windows(episodes, chunk=3, normalize="standard")[24]
    assert window["action_valid"].tolist() == [True, False, True]
    assert window["action"].isfinite().all() and window["observation_valid"].all()


def test_very_many_files_are_indexed_alike_in_other_processes(monkeypatch):
    root = record("set", {0: 3, 1: 4, 2: 5, 3: 6}, "v2.1")
    cut(root / "data/chunk-000/episode_000001.parquet")
    cut(root / f"videos/chunk-000/{TOP}/episode_000002.mp4", 0.1)
    copy = shutil.copytree(root, "copy")
    by_threads = RawDataset(root).index
    monkeypatch.setattr(reader, "MANY_FILES", 2)
    monkeypatch.setattr(reader, "_LOT", 2)
    by_processes = RawDataset(Path(copy)).index
    assert by_processes.findings == by_threads.findings and len(by_threads.findings) == 2
    np.testing.assert_equal(by_processes.arrays, by_threads.arrays)
