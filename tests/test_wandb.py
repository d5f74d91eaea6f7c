"""The W&B mirror with the real client: offline, at a closed port, and at a server on loopback."""

import gzip
import http.server
import json
import socket
import sys
import threading
from pathlib import Path

import pytest
from commands import call, children_left, weights_of
from PIL import Image
from toys import SHORT, Line
from wandb.proto.wandb_internal_pb2 import Record

import robowb


@pytest.fixture(autouse=True)
def private_wandb(tmp_path, monkeypatch):
    """W&B's home is a temporary folder, and its server a port that nobody listens at."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield


def records_of(file):
    """The records in W&B's transaction log: pieces with 7-byte headers, in blocks of 32 KiB."""
    content, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Drawing(Line):
    def evaluate(self, model, evaluation):
        if evaluation.final:
            Image.new("RGB", (4, 4)).save(evaluation.media() / "still.png")
            Image.new("RGB", (4, 4)).save(evaluation.media() / "rollout.gif")
        return super().evaluate(model, evaluation)


def test_one_id_across_a_crash_with_the_config_and_media(monkeypatch, capsys):
    options = SHORT | {"save_every": 10, "log_every": 1}
    Path("settings.ini").write_text("[robowb]\nwandb_mode = offline\nwandb_project = lines\n")
    monkeypatch.setenv("ROBOWB_MISHAP", "bug at 13")
    with pytest.raises(ZeroDivisionError):
        robowb.fit(Drawing(), out="run", **options)
    monkeypatch.delenv("ROBOWB_MISHAP")
    run = robowb.fit(Drawing(), out="run", wandb_mode="online", **options)

    record = run.manifest["wandb"]
    assert (
        record.items() >= {"asked": "online", "mode": "offline", "id": run.manifest["id"]}.items()
    )
    assert "cannot connect to http://127.0.0.1" in record["reason"] in capsys.readouterr().err
    assert [row["reason"] for row in run.rows("event") if row["event"] == "wandb"] == [
        record["reason"]
    ]
    assert [row["step"] for row in run.rows("train")] == list(range(1, 21))

    (file,) = run.path.glob("wandb/offline-*/*.wandb")
    records = list(records_of(file))
    runs = {(r.run.run_id, r.run.project) for r in records if r.HasField("run")}
    assert runs == {(record["id"], "lines")}
    history = [values_of(r.history.item) for r in records if r.HasField("history")]
    assert [(row["step"], row["train/loss"]) for row in history if "train/loss" in row] == [
        (row["step"], row["loss"]) for row in run.rows("train")
    ]
    config = values_of(item for r in records for item in r.config.update)
    summary = values_of(item for r in records for item in r.summary.update)
    assert (config["lr"], config["slope"], summary["weight"]) == (
        0.1,
        2,
        run.result["metrics"]["weight"],
    )
    assert sorted(file.suffix for file in run.path.glob("wandb/offline-*/files/media/**/*.*")) == [
        ".gif",
        ".png",
    ]
    assert not children_left()


@pytest.mark.parametrize(
    "fault, words",
    [("raise OSError", "has failed"), ("import time; time.sleep(1000)", "did not finish")],
)
def test_a_client_that_fails_or_hangs_does_not_stop_training(fault, words, monkeypatch, capsys):
    Path("broken").mkdir()
    Path("broken/wandb.py").write_text(fault)
    monkeypatch.setenv("PYTHONPATH", str(Path("broken").absolute()))
    monkeypatch.setenv("ROBOWB_GRACE_SECONDS", "3" if "sleep" in fault else "60")
    run = robowb.fit(Line(), out="run", wandb_mode="offline", **SHORT)

    assert words in run.manifest["wandb"]["failed"] in capsys.readouterr().err
    assert weights_of(run) == weights_of(robowb.fit(Line(), out="plain", **SHORT))
    assert not children_left()


class Server(http.server.BaseHTTPRequestHandler):
    """Enough of W&B's server for its client to open a run and stream rows."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.requests.append(
            (self.path, asked := json.loads(body) if self.command == "POST" else {})
        )
        answer = {"viewer": {"id": "1", "entity": "lab", "username": "lab"}}
        answer["serverInfo"] = {"features": []}
        if "upsertBucket" in asked.get("query", ""):
            project = {"id": "1", "name": "robowb", "entity": {"id": "1", "name": "lab"}}
            answer = {
                "upsertBucket": {
                    "inserted": True,
                    "bucket": {
                        "id": "1",
                        "name": asked["variables"].get("name"),
                        "project": project,
                    },
                }
            }
        if "createRunFiles" in asked.get("query", ""):
            address = f"http://127.0.0.1:{self.server.server_port}/upload"
            files = [{"name": name, "uploadUrl": address} for name in asked["variables"]["files"]]
            answer = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        content = json.dumps({"data": answer}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *words):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def steps_sent(server, run):
    """The steps of the run's history. As at W&B, each piece overwrites the lines at its offset."""
    lines = {}
    for path, asked in server.requests:
        piece = asked.get("files", {}).get("wandb-history.jsonl")
        if piece and path.endswith(f"{run.manifest['id']}/file_stream"):
            lines |= dict(enumerate(piece["content"], piece["offset"]))
    rows = [json.loads(lines[number]) for number in sorted(lines)]
    return [row["step"] for row in rows if "train/loss" in row]


def test_online_every_row_reaches_the_server_under_the_runs_id(server):
    run = robowb.fit(Line(), out="run", **SHORT).resume(steps=24, wandb_mode="online")
    assert run.manifest["wandb"]["mode"] == "online" and "failed" not in run.manifest["wandb"]
    assert steps_sent(server, run) == list(range(1, 25))


def test_an_offline_run_that_was_resumed_twice_has_each_step_once(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_PROJECT", "the labs")
    options = SHORT | {"out": "run", "wandb_mode": "offline", "save_every": 5, "log_every": 1}
    for mishap, ending in [("SIGTERM at 6", robowb.Stopped), ("bug at 13", ZeroDivisionError)]:
        monkeypatch.setenv("ROBOWB_MISHAP", mishap)
        with pytest.raises(ending):
            robowb.fit(Line(), **options)
    monkeypatch.delenv("ROBOWB_MISHAP")
    run = robowb.fit(Line(), **options)

    assert "wandb sync run/wandb/offline-run-*" in capsys.readouterr().err
    call(Path(sys.executable).with_name("wandb"), "sync", *run.path.glob("wandb/offline-run-*"))
    assert steps_sent(server, run) == list(range(1, 21))
    assert "the labs" in [asked.get("variables", {}).get("project") for _, asked in server.requests]

    server.requests.clear()
    assert steps_sent(server, run.resume(steps=22, wandb_mode="online")) == [21, 22]
