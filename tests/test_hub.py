"""Datasets and policies by their Hugging Face id, from a stand-in for the Hub on loopback."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from commands import ROBOWB, call
from recordings import TOP, record

from benchmarks._hub import COMMITS, serving
from nbs.examples import example, small_act


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folders `hub/COMMIT`."""

    def files(commit):
        found = [file for file in (tmp_path / "hub" / commit).rglob("*") if file.is_file()]
        return {
            str(f.relative_to(tmp_path / "hub" / commit)): f.read_bytes() for f in found
        } or None

    record(f"hub/{COMMITS['main']}", {0: 5, 1: 6, 2: 7}, per_file=2)
    record(f"hub/{COMMITS['old']}", {0: 3, 1: 4}, "v2.0")
    with serving(files) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield server


def info(*words, code=0):
    done = call(ROBOWB, "data", "info", "--json", *words, code=code)
    return done.stderr if code else json.loads(done.stdout)


def test_a_subset_downloads_only_its_files_and_a_revision_is_its_own(hub, monkeypatch):
    subset = info("lab/arm", "--episodes", "2")
    assert (subset["frames"], subset["unreadable"], subset["commit"]) == (7, [], COMMITS["main"])
    assert {path.split("/", 6)[-1] for path in hub.asked if "/meta/" not in path} >= {
        "data/chunk-000/file-001.parquet",
        f"videos/{TOP}/chunk-000/file-001.mp4",
    }
    assert not [path for path in hub.asked if "file-000" in path and "/meta/" not in path]
    hub.asked.clear()
    assert info("lab/arm", "--episodes", "2") == subset
    assert hub.listings == 0 and all("/meta" in path for path in hub.asked if "/arm/" in path)

    assert info("hf://lab/arm")["frames"] == 18
    old = info("lab/arm", "--revision", "old")
    assert (old["format"], old["frames"]) == ("lerobot-v2.0", 7)
    assert "did not give the dataset 'lab/arm' at new" in info(
        "lab/arm", "--revision", "new", code=2
    )

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert info("lab/arm")["frames"] == 18
    assert info("lab/arm", "--episodes", "2")["frames"] == 7


def test_a_file_that_the_hub_lacks_is_a_finding_and_any_format_is_fetched(hub):
    Path(f"hub/{COMMITS['old']}/data/chunk-000/episode_000001.parquet").unlink()
    found = info("lab/arm", "--revision", "old", "--episodes", "0,1")
    assert (found["frames"], found["unreadable"]) == (3, [1])

    shutil.rmtree(folder := Path("hub", COMMITS["main"]))
    folder.mkdir()
    with example([3, 4]) as path:
        shutil.copy(path, folder)
    assert info("lab/arm", "--episodes", "1")["frames"] == 4


def test_local_data_asks_the_hub_nothing(hub):
    (record("lab/arm", {0: 2}) / "data/chunk-000/file-000.parquet").unlink()
    assert "is not there" in info("lab/arm", code=2)
    assert "hf://lab/arn" in info("lab/arn", code=2) and not Path("lab/arn").exists()
    record("home/lerobot/me/recorded", {0: 4})
    assert info("me/recorded")["frames"] == 4
    assert not hub.asked


@pytest.mark.exhaustive
def test_a_policy_is_played_and_fine_tuned_by_its_id(hub):
    shutil.rmtree(folder := Path("hub", COMMITS["main"]))
    policy, before, after = parts = small_act()
    for part in parts:
        part.save_pretrained(folder)
    seen = {"observation.state": torch.ones(2), "observation.environment_state": torch.ones(3)}
    wanted = after(policy.select_action(before(seen)))[0].tolist()
    script = """
import robowb
from robowb.methods.lerobot import LeRobot
seen = {"state": [1, 1], "environment_state": [1, 1, 1]}
print(robowb.load_policy("lab/arm").select_action(seen).tolist())
robowb.fit(LeRobot(policy="lab/arm", preset="smoke", inputs="state", episodes=1), device="cpu")
"""
    assert json.loads(call(sys.executable, "-c", script).stdout) == wanted
