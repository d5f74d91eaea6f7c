"""Datasets and policies by their Hugging Face id, from a stand-in for the Hub on loopback."""

import hashlib
import json
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from commands import ROBOWB, call
from recordings import TOP, record

COMMITS = {"main": "a" * 40, "old": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """Serves the folders `hub/COMMIT` as the revisions of `lab/arm`, a dataset or a model."""

    def log_message(self, *args):
        pass

    def answer(self):
        self.server.asked.append(path := unquote(urlsplit(self.path).path))
        match = re.fullmatch(r"(?:/api)?(?:/datasets|/models)?/lab/arm/(\w+)/(\w+)/?(.*)", path)
        commit = match and COMMITS.get(match[2], match[2])
        if not match or not (root := self.server.root / commit).exists():
            return 404, {"X-Error-Code": "RevisionNotFound" if match else "RepoNotFound"}, b""
        files = {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if match[1] == "resolve":
            return 200, {"X-Repo-Commit": commit, "ETag": tags[match[3]]}, files[match[3]]
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
        info = {"id": "lab/arm", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return 200, {}, json.dumps(tree if match[1] == "tree" else info).encode()

    def do_GET(self):
        code, headers, content = self.answer()
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    record(f"hub/{COMMITS['main']}", {0: 5, 1: 6, 2: 7}, per_file=2)
    record(f"hub/{COMMITS['old']}", {0: 3, 1: 4}, "v2.0")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path / "hub", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield server
        server.shutdown()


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

    assert info("hf://lab/arm")["frames"] == 18
    old = info("lab/arm", "--revision", "old")
    assert (old["format"], old["frames"]) == ("lerobot-v2.0", 7)
    assert "did not give the dataset 'lab/arm' at new" in info(
        "lab/arm", "--revision", "new", code=2
    )

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert info("lab/arm")["frames"] == 18


def test_local_data_asks_the_hub_nothing(hub):
    (record("lab/arm", {0: 2}) / "data/chunk-000/file-000.parquet").unlink()
    assert "is not there" in info("lab/arm", code=2)
    assert "hf://lab/arn" in info("lab/arn", code=2) and not Path("lab/arn").exists()
    record("home/lerobot/me/recorded", {0: 4})
    assert info("me/recorded")["frames"] == 4
    assert hub.asked == []


@pytest.mark.exhaustive
def test_a_policy_is_played_and_fine_tuned_by_its_id(hub):
    from nbs.examples import small_act

    shutil.rmtree(folder := hub.root / COMMITS["main"])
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
