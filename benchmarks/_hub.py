"""A stand-in for the Hugging Face Hub on loopback."""

import contextlib
import hashlib
import json
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote, urlsplit

COMMITS = {"main": "a" * 40, "old": "b" * 40}
type Files = Callable[[str], Mapping[str, bytes] | None]


class Hub(ThreadingHTTPServer):
    """Serves `lab/arm` as a dataset and as a model. `files` gives a commit's, if it exists."""

    def __init__(self, files: Files) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = files
        self.address = f"http://127.0.0.1:{self.server_port}"
        #: When each path was first asked for, in seconds since 1970.
        self.asked: dict[str, float] = {}
        #: How often all files have been listed.
        self.listings = 0

    def answer(self, path: str) -> tuple[int, dict[str, str], bytes]:
        self.asked.setdefault(path, time.time())
        match = re.fullmatch(r"(?:/api)?(?:/datasets|/models)?/lab/arm/(\w+)/(\w+)/?(.*)", path)
        if not match:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, name = match.groups()
        if (files := self.files(commit := COMMITS.get(revision, revision))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""

        def tag(name: str) -> str:
            return hashlib.sha1(name.encode() + files[name]).hexdigest()

        if kind == "resolve":
            if name not in files:
                return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
            return 200, {"X-Repo-Commit": commit, "ETag": tag(name)}, files[name]
        self.listings += not name
        names = [own for own in files if own.startswith(name)]
        listed: Any = (
            [{"type": "file", "path": n, "size": len(files[n]), "oid": tag(n)} for n in names]
            if kind == "tree"
            else {"id": "lab/arm", "sha": commit, "siblings": [{"rfilename": n} for n in names]}
        )
        return 200, {}, json.dumps(listed).encode()


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def log_message(self, *words: Any) -> None:
        pass

    def do_GET(self) -> None:
        code, headers, content = self.server.answer(unquote(urlsplit(self.path).path))
        self.send_response(code)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET


@contextlib.contextmanager
def serving(files: Files) -> Iterator[Hub]:
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
