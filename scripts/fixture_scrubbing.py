"""Take this machine's paths and its name out of stored fixtures, and keep their checksums true."""

import json
import re
import socket
import sys
import tempfile
import zipfile
from pathlib import Path

import pyarrow.parquet as pq

from robowb.base.files import file_digest

TEXTS = (".json", ".jsonl", ".ipynb", ".log", ".html", ".txt", ".csv")


def _places(project: Path) -> dict[str, str]:
    """What stands for each folder of this machine. An inner one comes before its parent."""
    checkout = Path(__file__).resolve().parent.parent
    return {str(project): "/project", sys.prefix: "/python", str(checkout): "/checkout"}


def _replace(folder: Path, replacements: dict[str, str]) -> None:
    for file in (file for file in folder.rglob("*") if file.suffix in TEXTS):
        content = file.read_bytes()
        for old, new in replacements.items():
            content = content.replace(old.encode(), new.encode())
        file.write_bytes(content)


def _scrub_zip(file: Path, project: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            archive.extractall(folder)
        scrub(Path(folder), project)
        with zipfile.ZipFile(file, "w") as archive:
            for member in members:
                archive.writestr(member, Path(folder, member.filename).read_bytes())


def _scrub_codes(file: Path, project: Path) -> None:
    table = pq.read_table(file)
    about = table.schema.metadata[b"robowb"].replace(bytes(project), b"/project")
    pq.write_table(table.replace_schema_metadata({"robowb": about}), file)


def scrub(folder: Path, project: Path) -> None:
    """Rewrite a copy of what was made in `project`, and refuse it if a trace is left."""
    host = json.dumps(socket.gethostname())
    # A checkpoint's config.json has paths too, and its checksum is also in evaluations.
    sums = {file: file_digest(file) for file in folder.glob("**/step_*/config.json")}
    _replace(folder, _places(project) | {f'"host": {host}': '"host": "host"'})
    _replace(folder, {old: file_digest(file) for file, old in sums.items()})
    for file in folder.glob("*.zip"):
        _scrub_zip(file, project)
    for file in folder.glob("*.parquet"):
        _scrub_codes(file, project)

    traces = [*_places(project), sys.base_prefix, f"{Path.home()}/", tempfile.gettempdir() + "/"]
    pattern = re.compile("|".join(map(re.escape, [*traces, host])).encode())
    left = [
        f"{file}: {found[0].decode()}"
        for file in folder.rglob("*")
        if file.is_file() and (found := pattern.search(file.read_bytes()))
    ]
    if left:
        raise SystemExit("\n".join(["These files still tell of this machine:", *left]))
