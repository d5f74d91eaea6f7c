"""Stored code runs only for the user who trained it, or with consent."""

import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ROOT, call, cli, files_of

STORED = ROOT / "tests/stored/release-0.1/run"
LOAD = [sys.executable, "-c", "import robowb; print(robowb.Run('theirs').load())"]


@pytest.fixture(autouse=True)
def somebody_elses_run(tmp_path, monkeypatch):
    """Its code leaves a file behind when it is run."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with (shutil.copytree(STORED, Path("theirs")) / "method/source.py").open("a") as source:
        source.write("open('ran', 'w').close()\n")


def answered(answer):
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    try:
        return subprocess.run(LOAD, stdin=theirs, capture_output=True, text=True, timeout=300)
    finally:
        os.close(ours), os.close(theirs)


def test_without_consent_no_command_runs_it_and_nothing_changes():
    before = files_of("theirs")
    for words in (["eval"], ["resume", "-p", "steps", 9], ["resume", "--out", "branch"]):
        said = cli(*words, "theirs", code=2).stderr
        assert "code stored in" in said and "add --trust" in said
    assert "finished" in cli("status", "theirs").stdout
    assert os.listdir() == ["theirs"] and files_of("theirs") == before

    cli("eval", "theirs", "--trust")
    assert Path("ran").exists()


def test_a_terminal_is_asked_once():
    assert "was not run" in answered(b"\n").stderr and not Path("ran").exists()
    assert "Linear" in answered(b"yes\n").stdout and Path("ran").exists()
    assert "trusted before" in call(*LOAD).stderr
