"""Writing each format, reading it with the format's own library, and failing safely."""

import json
import os
import signal
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import webdataset
from commands import ROBOWB, call, files_of, wait_until
from recordings import TOP, WRIST, assert_aligned, cut, edit_table, marks, record

from robowb import BadInput, open_dataset
from robowb.data import convert

LENGTHS = {0: 6, 2: 5, 5: 4}
# LeRobot's default, AV1, may drop a change as small as one mark.
CODECS = {"hdf5": None, "webdataset": None, "lerobot": "h264"}
ROWS = "data/chunk-000/file-000.parquet"


@pytest.mark.xdist_group("lerobot")
@pytest.mark.parametrize("first", ["hdf5", "webdataset", "lerobot"])
def test_every_format_converts_to_every_other(first):
    lengths = {0: 6, 1: 5}
    root = record("set", lengths, cameras=(TOP, WRIST))
    edit_table(root / ROWS, lambda row: row | {"next.Done": row["index"] == 5})
    source = open_dataset(root)
    between = open_dataset(source.convert("between", first, codec=CODECS[first]))
    for to in ("hdf5", "webdataset", "lerobot"):
        written = open_dataset(between.convert(to, to, codec=CODECS[to]))
        assert_aligned(written, lengths)
        assert (written.fps, len(written.cameras)) == (10, 2)
        for column in ("action", "next.Done"):
            assert np.array_equal(written.values(column), source.values(column))
        assert [finding.kind for finding in written.check().findings] == ["constant dimensions"]
        if "lerobot" not in (first, to):
            assert np.array_equal(written[1].frames(), source[1].frames())


def test_flat_hdf5_has_the_published_layout():
    open_dataset(record("set", LENGTHS)).convert("flat.h5", "hdf5", size=(16, 32))
    with h5py.File("flat.h5") as file:
        assert (file["ep_len"].dtype, file["ep_offset"].dtype) == (np.int32, np.int64)
        assert (list(file["ep_len"]), list(file["ep_offset"])) == ([6, 5, 4], [0, 6, 11])
        assert all(len(file[name]) == 15 for name in file if not name.startswith("ep_"))
        assert file["pixels"].shape == (15, 16, 32, 3)
        rows = np.c_[file["episode_idx"], file["step_idx"]].tolist()
        assert marks(file["pixels"][:]) == file["proprio"][:].tolist() == rows
    assert_aligned(open_dataset("flat.h5"), LENGTHS)


@pytest.mark.parametrize(("codec", "member"), [("png", "top.png"), ("jpeg", "top.jpg")])
def test_the_webdataset_library_reads_a_pack(codec, member, monkeypatch):
    monkeypatch.setattr(convert, "SHARD_BYTES", 40_000)
    pack = open_dataset(record("set", LENGTHS)).convert("pack", "wds", codec=codec, chunk=3)
    manifest = json.loads((pack / "manifest.json").read_text())
    shards = [str(pack / shard["file"]) for shard in manifest["shards"]]
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8"))
    assert (manifest["format"], manifest["samples"], len(samples), len(shards)) == (1, 15, 15, 2)

    sample = samples[-2]
    assert sample["json"] == {"episode": 5, "step": 2, "task": "task 1"}
    assert marks(sample[member]) == sample["state.npy"].tolist() == [5, 2]
    assert sample["action.npy"][:, 0].tolist() == [502, 503, 503]
    assert sample["action_valid.npy"].tolist() == [True, True, False]
    assert_aligned(open_dataset(pack), LENGTHS)

    cut(Path(shards[1]))
    with pytest.raises(BadInput, match=r"episode 5, shard-000001\.tar"):
        open_dataset(pack)
    os.remove(shards[1])
    assert_aligned(open_dataset(pack, skip_bad=True), {0: 6, 2: 5})


@pytest.mark.xdist_group("lerobot")
def test_a_conversion_to_lerobot_records_what_it_changed(capsys):
    root = record("set", LENGTHS, per_file=1)
    (root / "data/chunk-000/file-001.parquet").unlink()
    edit_table(root / ROWS, lambda r: r | {"action": [np.nan, 0.3]} if r["index"] == 5 else r)
    (root / "meta/tasks.parquet").unlink()
    edit_table(root / "meta/episodes/chunk-000/file-000.parquet", lambda r: r | {"tasks": [""]})
    written = open_dataset(open_dataset(root, skip_bad=True).convert("out", "lerobot"))

    assert written.ids == [0, 1] and np.isnan(written[0].action[5, 0]) and written.tasks == ["", ""]
    kept = json.loads(Path("out/meta/robowb.json").read_text())
    assert (kept["source_ids"], kept["source"]["skipped"][0]["episodes"]) == ([0, 5], [2])
    assert "NaN or infinite, as in the source" in capsys.readouterr().err


@pytest.mark.xdist_group("lerobot")
@pytest.mark.parametrize("to", ["hdf5", "webdataset", "lerobot"])
def test_a_conversion_that_fails_halfway_leaves_nothing(to):
    if to == "lerobot":
        pytest.importorskip("lerobot")
    root = record("set", LENGTHS, "v2.1")
    episodes = open_dataset(root)
    cut(root / f"videos/chunk-000/{TOP}/episode_000005.mp4", 0.1)
    before = files_of(root)
    with pytest.raises(BadInput, match="episode 5, "):
        episodes.convert("out", to)
    assert os.listdir() == ["set"] and files_of(root) == before


def test_the_output_is_never_the_input():
    root = record("set", LENGTHS)
    os.symlink("set", "link")
    before = files_of(root)
    for out in ("set", "link", "set/copy", "link/data/copy.h5", "."):
        with pytest.raises(BadInput, match=r"replaces nothing|inside the dataset"):
            open_dataset(root).convert(out, "hdf5")
    assert files_of(root) == before and sorted(os.listdir()) == ["link", "set"]


def test_a_killed_conversion_does_not_look_finished():
    record("set", dict.fromkeys(range(4), 200))
    command = [ROBOWB, "data", "convert", "set", "--to", "webdataset", "--out", "out"]
    with subprocess.Popen([*command, "--size", "1000"]) as process:
        wait_until(lambda: list(Path().glob(".out*/*/*.tar")))
        process.send_signal(signal.SIGKILL)
    assert not os.path.exists("out")
    with pytest.raises(BadInput, match="interrupted conversion"):
        open_dataset(next(Path().glob(".out*/data*")))

    call(*command, "--episodes", "1")
    assert sorted(os.listdir()) == ["out", "set"] and open_dataset("out").ids == [1]
