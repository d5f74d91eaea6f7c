"""A stranger's dataset cannot exhaust memory, run code, or reach outside its folder."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import h5py
import malformed
import numpy as np
import pytest
from malformed import CASES, DATA, VIDEO, demos, flat, npz, pack, sample_member, verdict
from recordings import TOP, assert_aligned, edit_info, edit_table, record

import robowb
from robowb.data.hub import _files_of


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """What one process with a gigabyte to spare says about all the oversized cases."""
    folder = tmp_path_factory.mktemp("malformed")
    requests = {"ids": ["sound", ",".join(["0-99999999"] * 9)]}
    for number, (name, (make, _)) in enumerate(CASES.items()):
        requests[name] = [str(make(root := folder / str(number)) or root)]
    (folder / "requests.json").write_text(json.dumps(requests))
    done = subprocess.run(
        [sys.executable, malformed.__file__, "requests.json"],
        cwd=folder,
        # Each thread's own heap would count against the cap, and a large machine has many.
        env=os.environ | {"MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    shutil.rmtree(folder)
    return dict(map(json.loads, done.stdout.splitlines())), done.stderr


@pytest.mark.xdist_group("malformed")
@pytest.mark.parametrize("name", [*CASES, "ids"])
def test_what_is_past_a_limit_is_refused_with_little_memory(verdicts, name):
    said, errors = verdicts
    assert name in said, errors
    assert (CASES[name][1] if name in CASES else "over 10,000,000 episodes") in said[name]


@pytest.mark.parametrize("template", ["../other/{}", "data/../../other/{}", "CWD/other/{}"])
def test_a_template_does_not_lead_outside(template):
    record("other", {0: 2})
    for file in (DATA, VIDEO):
        (record(root := Path(Path(file).suffix[1:]), {0: 2}) / file).unlink()
        paths = {"data_path": DATA, "video_path": VIDEO}
        paths = {k: template.replace("CWD", os.getcwd()).format(v) for k, v in paths.items()}
        edit_info(root, lambda info, paths=paths: info.update(paths))
        assert f"{file}: is not there" in verdict(root)
        assert _files_of(root, np.array([0])) == [(DATA,), (VIDEO,)]


@pytest.mark.parametrize("path", ["../0.png", "link/../0.png", "CWD/0.png"])
def test_a_row_names_no_picture_outside(path):
    Path("0.png").write_bytes(malformed.png(2))
    Path("beside").mkdir()
    (record("set", {0: 2}, codec="png") / "link").symlink_to("../beside")
    edit_table(Path("set", DATA), lambda row: row | {TOP: path.replace("CWD", os.getcwd())})
    assert "nor names one in the dataset" in verdict("set")


@pytest.mark.parametrize(
    "to", ["hdf5", "webdataset", pytest.param("lerobot", marks=pytest.mark.exhaustive)]
)
def test_names_like_paths_are_written_nowhere_else(to, tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOWB_CACHE_DIR", str(tmp_path / "a/b/c/cache"))
    root = record(
        "a/b/c/set", {0: 2}, cameras=["../../escaped", f"{tmp_path}/escaped"], codec="png"
    )
    edit_table(root / DATA, lambda row: row | {"../../escaped_column": 1.0})
    episodes = robowb.open_dataset(root)
    robowb.Windows(episodes).take(np.arange(2))
    out = episodes.convert("a/b/c/out", to, codec="png" if to != "hdf5" else None)

    assert len(robowb.open_dataset(out).cameras) == 2
    assert not list(tmp_path.rglob("escaped*"))
    assert sorted(os.listdir("a/b/c")) == ["cache", "out", "set"]
    if to == "webdataset":
        with tarfile.open(out / "shard-000000.tar") as tar:
            assert not [name for name in tar.getnames() if "/" in name]


@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile other.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp4\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_no_video(script):
    video = record("set", {0: 2}) / VIDEO
    video.rename(video.with_name("other.mp4"))
    video.write_text(script)
    assert f"{VIDEO}: is damaged" in verdict("set")


@pytest.mark.parametrize("way", ["external link", "soft", "external storage", "virtual dataset"])
@pytest.mark.parametrize(
    ("make", "name"), [(flat, "ep_len"), (flat, "action"), (demos, "data/demo_0/obs/x")]
)
def test_hdf5_opens_no_other_file(way, make, name):
    other = str(flat(Path("other")).absolute())
    with h5py.File(path := make(Path("set"), actions=np.ones(3)), "a") as file:
        file.pop(name, None)
        if way == "external link":
            file[name] = h5py.ExternalLink(other, "ep_len")
        elif way == "soft":
            file["hidden/door"] = h5py.ExternalLink(other, "/")
            file[name] = h5py.SoftLink("/hidden/door/ep_len")
        elif way == "external storage":
            file.create_dataset(name, (3,), "u1", external=[(other, 0, 3)])
        else:
            layout = h5py.VirtualLayout((1,), "i8")
            layout[:] = h5py.VirtualSource(other, "ep_len", (1,))
            file.create_virtual_dataset(name, layout)
    assert f"keeps {name.rpartition('/')[2]} in another file" in verdict(path)


def test_links_within_an_hdf5_file_are_followed():
    path = flat(Path("set"), proprio=h5py.SoftLink("/action"), gone=h5py.SoftLink("nowhere"))
    assert robowb.open_dataset(path)[0].state.tolist() == [[1, 1]] * 3


def test_a_dataset_of_symbolic_links_opens():
    """Its files are links, as in the Hugging Face cache, and so is one of its folders."""
    blobs = record("blobs", {0: 3}).absolute()
    shutil.copytree(blobs, "set", copy_function=os.symlink, ignore=lambda *_: ["videos"])
    Path("set/videos").symlink_to(blobs / "videos")
    assert_aligned(robowb.open_dataset("set"), {0: 3})


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.GNUTYPE_SPARSE])
def test_a_member_is_a_plain_file(kind):
    member, content = sample_member("state.npy", b"")
    member.type, member.linkname = kind, "../secret.npy"
    assert "otherwise no plain file" in verdict(pack(Path("set"), members=[(member, content)]))


def test_a_members_name_leads_nowhere():
    (member := tarfile.TarInfo("../escaped")).size = 1
    assert len(robowb.open_dataset(pack(Path("set"), members=[(member, b"1")]))) == 1
    assert os.listdir() == ["set"]


@pytest.mark.parametrize("episodes", [[], [[0, 1]]])
def test_a_manifest_names_no_shard_outside(episodes):
    Path("outside.tar").write_text("version https://git-lfs")
    shard = {"file": "../outside.tar", "episodes": episodes}
    root = pack(Path("set"), lambda manifest: manifest.update(shards=[shard]))
    assert "../outside.tar: is not there" in verdict(root)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled():
    np.save(buffer := io.BytesIO(), np.array([Trap()]))
    content = buffer.getvalue()
    for path in (
        pack(Path("pack"), members=[sample_member("state.npy", content)]),
        npz(Path("prise"), state=content).parent,
        npz(Path("babyai"), metadata_json=content),
    ):
        assert "only pickle could read" in verdict(path)
    assert not Path("unpickled").exists()
