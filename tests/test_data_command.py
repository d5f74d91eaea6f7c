"""`robowb data`, as a user runs it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from commands import ROBOWB, call, cli, files_of
from recordings import TOP, cut, edit_table, record

LENGTHS = {0: 20, 1: 14, 2: 17}


def data(*words, code=0):
    return cli("data", *words, code=code)


def test_info_and_check():
    root = record("my set", LENGTHS, "v2.1")
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "go\x1b[2J"}))
    info = json.loads(data("info", root, "--json", "--episodes", "1-2").stdout)
    facts = [info[key] for key in ("format", "episodes", "frames", "fps", "cameras")]
    assert facts == ["lerobot-v2.1", 2, 31, 10, [TOP]]
    assert r"go\x1b[2J (2)" in data("info", root).stdout
    assert "0 errors and 1 warning in 3 episodes" in data("check", root).stdout

    cut(root / (file := f"videos/chunk-000/{TOP}/episode_000001.mp4"), 0.9)
    done = data("check", root, code=2)
    assert f"episode 1, {file}" in done.stdout and "remedy: Download" in done.stdout
    assert "Cannot read episode 1" in done.stderr and "Traceback" not in done.stderr
    checked = json.loads(data("check", root, "--json", code=2).stdout)
    errors = [(f["episodes"], f["file"]) for f in checked["findings"] if f["level"] == "error"]
    assert not checked["ok"] and errors == [([1], file)]

    done = data("info", root, "--json")
    assert json.loads(done.stdout)["unreadable"] == [1] and file in done.stderr
    assert not json.loads(data("check", "nowhere", "--json", code=2).stdout)["ok"]


def test_the_cache_is_built_listed_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOWB_CACHE_DIR", str(tmp_path / "cache"))
    for name, lengths in [("one", LENGTHS), ("two", {0: 5})]:
        assert " in the cache." in data("cache", record(name, lengths)).stderr
    assert f"{TOP} at 32x64" in data("cache").stdout

    shutil.rmtree("one")
    data("cache", "one", "--clear")
    left = json.loads(data("cache", "--json").stdout)
    assert {os.path.basename(path) for entry in left for path in entry["datasets"]} == {"two"}

    monkeypatch.setenv("ROBOWB_CACHE_BUDGET_GB", "0")
    assert "cache_budget_gb" in data("cache", "two", "--size", "8", code=2).stderr
    assert "--size is for caching" in data("cache", "--clear", "--size", "8", code=2).stderr


def test_convert_refuses_bad_episodes_unless_told_to_skip_them():
    root = record("set", LENGTHS, per_file=1)
    edit_table(root / "data/chunk-000/file-001.parquet", lambda row: row | {"action": [1.0]})
    words = ["convert", root, "--to", "hdf5", "--out", "flat"]
    assert "--skip-bad" in data(*words, code=2).stderr and not os.path.exists("flat")
    written = json.loads(data(*words, "--skip-bad", "--json").stdout)
    assert (written["episodes"], written["skipped"][0]["episodes"]) == (2, [1])
    assert "replaces nothing" in data(*words, "--skip-bad", code=2).stderr


def test_a_dataset_on_a_read_only_disk():
    root = record("sets/lerobot", LENGTHS)
    data("convert", root, "--to", "hdf5", "--out", "sets/flat.h5")
    mount = "mount --bind sets sets && mount -o remount,ro,bind sets && ! touch sets/x 2>&1"
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rm", "sh", "-c", mount]).returncode
    ):
        pytest.skip("needs a mount namespace")
    before = files_of(root.parent)
    uses = f"for set in sets/*; do {ROBOWB} data check $set && {ROBOWB} data cache $set; done"
    assert call("unshare", "-rm", "sh", "-ec", f"{mount}; {uses}").stdout.count("0 errors") == 2
    assert files_of(root.parent) == before


def test_looking_at_a_dataset_needs_no_torch():
    script = "import sys, robowb; robowb.open_dataset('set').check(); print('torch' in sys.modules)"
    record("set", LENGTHS)
    assert call(sys.executable, "-c", script).stdout == "False\n"
