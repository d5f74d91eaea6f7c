"""`robowb rollout`: several policies on the same episodes, continued, and compared beside runs."""

import json
import shutil
from pathlib import Path

import pytest
from commands import cli, files_of
from policies import Chunks, demonstrations

import robowb
from robowb.envs.journal import Journal
from robowb.envs.simulator import Simulator

PLAY = ["--env", "two_room", "-p", "max_steps", 6, "--episodes", 4]


@pytest.fixture
def runs():
    demonstrations()
    quick = {"device": "cpu", "threads": 1, "steps": 2, "eval_every": 0}
    return [robowb.fit(Chunks(), out=f"runs/seed={n}", seed=n, **quick) for n in range(2)]


def test_runs_and_folders_play_the_runs_own_episodes_and_join_its_table(runs):
    cli("export", runs[0].path, "--out", "folder", "--execute", 1)
    done = cli("rollout", "runs", "outside=folder", *PLAY, "--out", "played")
    assert all(name in done.stdout for name in ("seed_0", "seed_1", "outside", "random actions"))
    rows = robowb.Rollouts.read("played").rows
    own = runs[1].rollouts().rows
    for ours, theirs in [("seed_1", "policy"), ("random", "random")]:
        found = rows[rows.policy == ours][["seed", "return"]].to_numpy().tolist()
        assert found == own[own.policy == theirs][["seed", "return"]].to_numpy().tolist()
    assert len({video.name.split(".")[2] for video in Path("played").glob("*.mp4")}) == 3

    alone = robowb.compare("played").summary()
    assert dict(zip(alone.group, alone.seeds, strict=True)) == {"chunks": 2, "outside": 1}
    beside = robowb.compare(["runs", "played"], metric="mean_max_reward")
    assert beside.summary().group.tolist() == ["chunks", "chunks (played)", "outside"]
    assert "differs" not in "".join(beside.summary().note)
    paired = beside.paired()
    assert paired.run.tolist()[2:] == ["played/outside"] * 2 and paired.episodes.tolist() == [4] * 4
    assert paired.difference.tolist()[:2] == [0, 0]

    cli("rollout", "folder", *PLAY[:-1], 3, "--out", "fewer")
    assert (
        "differs from chunks in the episodes" in robowb.compare(["runs", "fewer"]).summary().note[1]
    )

    cli("report", "played", "--export", "tables")
    page = Path("played/report.html").read_text()
    assert "no curves" in page and "Faint lines" not in page
    assert "Policies on the same episodes" in page and "<video" in page
    assert "outside" in Path("tables/summary.tex").read_text()


def test_an_interrupted_evaluation_goes_on_and_ends_as_a_whole_one(runs, monkeypatch):
    monkeypatch.setattr(Simulator, "at_once", 2)
    monkeypatch.setattr(type(robowb.make_env("two_room")), "at_once", 2)
    words = ["rollout", "runs", *PLAY, "--out"]
    cli(*words, "whole")
    write = Journal.write
    written = []

    def interrupted(self, name, trials):
        write(self, name, trials)
        written.append((name, trials[0].number))
        if written[-1] == ("seed_1", 0):
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "write", interrupted)
    assert "the same command goes on" in cli(*words, "parts", code=75).stderr
    assert robowb.compare("parts").runs.state.tolist() == ["finished", "stopped"]
    written.clear()
    cli(*words, "parts")
    assert written == [("seed_1", 2)]
    whole, parts = ({k.name: v for k, v in files_of(own).items()} for own in ("whole", "parts"))
    assert parts == whole


def test_a_folder_takes_more_policies_but_no_other_episodes_or_weights(runs):
    cli("rollout", "a=runs/seed=0", *PLAY, "--out", "played")
    before = files_of("played")
    for words, advice in [
        (["a=runs/seed=1", *PLAY], "a had other weights"),
        (["a=runs/seed=0", *PLAY, "--execute", 1], "a was played with execute="),
        (["a=runs/seed=0", *PLAY[:-1], 5], "was played with episodes=4"),
        (["a=runs/seed=0", "runs/sed=1", *PLAY], "Did you mean"),
        (["a=runs/seed=0", *PLAY, "-p", "size", 32], "recorded at 16x16"),
    ]:
        assert advice in cli("rollout", *words, "--out", "played", code=2).stderr
    assert files_of("played") == before
    assert "replaces nothing" in cli("rollout", "runs", *PLAY, "--out", "runs", code=2).stderr

    shutil.rmtree("runs/seed=0")
    metrics = json.loads(cli("rollout", "b=runs/seed=1", *PLAY, "--out", "played", "--json").stdout)
    assert {"success", "b_success", "b_success_p"} <= metrics.keys()
