"""Small files that claim too much. As a script, it opens some of them with little memory."""

import io
import json
import os
import resource
import struct
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import av
import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from lab_formats import aloha, framed, jpeg, rlds, with_videos
from numpy.lib import format as npy
from recordings import TOP, edit_info, edit_table, record

import robowb
from robowb.base.errors import BadInput
from robowb.methods.babyai.data import Demonstrations

SPARE_MEMORY = 10**9
DATA, VIDEO = "data/chunk-000/file-000.parquet", f"videos/{TOP}/chunk-000/file-000.mp4"
DEEP = "[" * 10**5 + "]" * 10**5
#: By name: what makes a dataset at a path, and what robowb must say about it.
CASES = {}


def case(said, **variants):
    def register(make):
        for name, given in (variants or {"": ()}).items():
            CASES[f"{make.__name__} {name}".strip()] = (
                lambda root, given=given: make(root, *given),
                said,
            )
        return make

    return register


def flat(root, **datasets):
    """A flat file. A dict gives the arguments of a dataset that has no storage."""
    root.mkdir(exist_ok=True)
    with h5py.File(root / "data.h5", "w") as file:
        for name, value in ({"ep_len": [3], "action": np.ones((3, 2))} | datasets).items():
            if isinstance(value, dict):
                file.create_dataset(name, **value)
            elif value is not None:
                file[name] = value
    return root / "data.h5"


def demos(root, **datasets):
    named = {f"data/demo_0/{name}": value for name, value in datasets.items()}
    return flat(root, ep_len=None, action=None, **named)


def announced(*shape, dtype="f4", chunks=None):
    return {"shape": shape, "dtype": dtype, "chunks": (1, *shape[1:]) if chunks is None else chunks}


def pack(root, change=lambda manifest: None, members=()):
    """A pack of one sample. `members` are pairs of a header and a content."""
    root.mkdir()
    own = {"json": b'{"task": "lift"}', "state.npy": header((1,)) + bytes(8)}
    with tarfile.open(root / "0.tar", "w") as tar:
        for member, content in [*map(sample_member, own, own.values()), *members]:
            tar.addfile(member, io.BytesIO(content))
    manifest = {"kind": "robowb-webdataset", "fps": 1, "robot": None, "names": {}, "cameras": []}
    manifest["columns"] = [["state", "state.npy"]]
    manifest["shards"] = [{"file": "0.tar", "episodes": [[0, 1]]}]
    change(manifest)
    (root / "manifest.json").write_text(json.dumps(manifest))
    return root


def sample_member(ending, content):
    (member := tarfile.TarInfo(f"000000_000000.{ending}")).size = len(content)
    return member, content


def header(shape, dtype="<f8"):
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(buffer := io.BytesIO(), fields)
    return buffer.getvalue()


def npz(root, claimed=None, method=zipfile.ZIP_DEFLATED, **members):
    root.mkdir()
    usual = dict.fromkeys(["state", "action"], header((1, 1)) + bytes(8))
    with zipfile.ZipFile(path := root / "lift_0_1.npz", "w", method) as file:
        for name, content in (usual | members).items():
            file.writestr(f"{name}.npy", content)
            file.filelist[-1].file_size = claimed or len(content)
    return path


def png(side):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    size = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    parts = [size, b"IDAT" + zlib.compress(bytes(1 + 3 * side) * min(side, 2)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def enlarge(path, size=10**10):
    """Zeros that take no room on the disk."""
    os.truncate(path, size)


@case("limit is 256.0 MB", info=["info.json"], table=["episodes.jsonl"])
def huge_metadata(root, name):
    enlarge(record(root, {0: 2}, "v2.1", ()) / "meta" / name)


@case("limit is 32 levels", info=["info.json"], table=["tasks.jsonl"])
def deep_metadata(root, name):
    (record(root, {0: 2}, "v2.1", ()) / "meta" / name).write_text(DEEP)


@case("is not a plain file")
def endless_metadata(root):
    (root / "meta").mkdir(parents=True)
    os.mkfifo(root / "meta/info.json")


@case("over 4,096 features", many=[range(5000)], long=[["a" * 2000]])
def features(root, names):
    more = {str(name): {} for name in names}
    edit_info(record(root, {0: 2}, cameras=()), lambda info: info["features"].update(more))


@case(
    "does not lead to the files",
    width=["{file_index:9999999999}"],
    nested=["{file_index:{chunk_index}9999999999}"],
)
def wide_template(root, template):
    edit_info(record(root, {0: 2}, cameras=()), lambda info: info.update(data_path=template))


@case("total_frames is 1000000000000, and the files have 2")
def huge_counts(root):
    counts = dict.fromkeys(["total_frames", "total_episodes", "chunks_size"], 10**12)
    counts["splits"] = {"train": f"0:{'9' * 10**5}"}
    edit_info(record(root, {0: 2}), lambda info: info.update(counts))
    edit_info(root, lambda info: info["features"][TOP].update(shape=[10**9] * 3))
    table = root / "meta/episodes/chunk-000/file-000.parquet"
    edit_table(table, lambda row: row | {"length": 10**12, f"videos/{TOP}/to_timestamp": "soon"})


@case("limit is 18 digits")
def long_id(root):
    table = record(root, {0: 2}, "v2.1", ()) / "meta/episodes.jsonl"
    table.write_text(json.dumps({"episode_index": 10**30}))


def write_runs(path, rows, **columns):
    """Each column has one value in all rows."""
    run = pa.table({name: pa.repeat(value, 10**6) for name, value in columns.items()})
    pq.write_table(pa.concat_tables([run] * (rows // 10**6)), path)


@case("or more with its rows", data=[DATA], table=["meta/tasks.parquet"])
def parquet_of_runs(root, name):
    write_runs(record(root, {0: 2}, cameras=()) / name, 2 * 10**7, episode_index=0, action=0.0)


def repeated(value, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [value])


@case("or more with its texts")
def parquet_of_one_long_text(root):
    tasks = pa.ListArray.from_arrays(np.arange(10**4 + 1), repeated("a" * 10**6, 10**4))
    table = pa.table({"episode_index": np.arange(10**4), "tasks": tasks})
    path = record(root, {0: 2}, cameras=()) / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(table, path, store_schema=False)


@case("limit is 67,108,864 pixels", large=[9000, 1], huge=[60_000, 1], repeated=[9000, 10**4])
def parquet_picture(root, side, rows):
    pictures = pa.StructArray.from_arrays([repeated(png(side) + bytes(10**6), rows)], ["bytes"])
    table = pa.table({"episode_index": [0] * rows, "action": [0.0] * rows, TOP: pictures})
    pq.write_table(table, record(root, {0: 2}, codec="png") / DATA, store_schema=False)


@case("limit is 256.0 MB")
def named_picture(root):
    edit_table(record(root, {0: 2}, codec="png") / DATA, lambda row: row | {TOP: "0.png"})
    (root / "0.png").touch()
    enlarge(root / "0.png")


@case("or more with its index")
def columns_that_add_up(root):
    record(root, {0: 1, 1: 1}, cameras=(), per_file=1)
    edit_table(root / DATA, lambda row: row | {"wide": [0.0] * 4096})
    write_runs(root / DATA.replace("file-000", "file-001"), 10**6, episode_index=1, action=0.0)


def write_png_video(path, side, frames):
    with av.open(path, "w", format="mov") as container:
        stream = container.add_stream("png", 10)
        stream.height, stream.width, stream.pix_fmt = 2, 2, "rgb24"
        for number, content in enumerate(frames):
            packet = av.Packet(content)
            packet.stream, packet.pts, packet.dts = stream, 1024 * number, 1024 * number
            packet.is_keyframe = True
            container.mux(packet)
    content = bytearray(path.read_bytes())
    struct.pack_into(">HH", content, content.rindex(b"png ") + 28, side, side)
    path.write_bytes(content)


@case("limit is 67,108,864 pixels")
def video_of_huge_frames(root):
    write_png_video(record(root, {0: 2}) / VIDEO, 16_000, [png(16_000)] * 2)


@case("is damaged or cut short (Invalid argument)")
def video_that_grows(root):
    write_png_video(record(root, {0: 2}) / VIDEO, 2, [png(2), png(16_000)])


@case("has too many frames")
def video_of_endless_frames(root):
    path = record(root, {0: 2}) / VIDEO
    write_png_video(path, 2, [png(2)] * 2)
    content = bytearray(path.read_bytes())
    for box, offset in [(b"stts", 12), (b"stsz", 12), (b"stsc", 16)]:
        struct.pack_into(">I", content, content.rindex(box) + offset, 80 * 10**6)
    path.write_bytes(content)


@case(
    "would unpack to",
    lengths=[{"ep_len": announced(10**11, dtype="i8")}],
    rows=[{"ep_len": [10**11]}],
    wrapping=[{"ep_len": [2**62] * 4, "ep_offset": [0] * 4}],
    offset=[{"ep_offset": [10**11]}],
    ids=[{"episode_idx": announced(10**11)}],
    column=[{"ep_len": [10**6], "action": announced(10**6, 4096)}],
    overlap=[{"ep_len": [100] * 10**4, "ep_offset": [0] * 10**4, "action": announced(10**5, 4096)}],
    chunk=[{"action": {"shape": (3,), "dtype": "f4", "maxshape": (None,), "chunks": (10**9,)}}],
    crumbs=[{"pixels": announced(3, 2000, 2000, 3, dtype="u1", chunks=(1, 1, 1, 1))}],
    texts=[{"task": announced(10**5, dtype="S100000")}],
    camera=[{"ep_len": [10**5], "pixels": announced(10**5, 2000, 2000, 3, dtype="u1")}],
)
def flat_claim(root, datasets):
    flat(root, **datasets)


@case("limit is 67,108,864 pixels")
def flat_picture(root):
    flat(root, pixels=announced(3, 10**5, 10**5, 3, dtype="u1", chunks=True))


@case("limit is 32 links")
def circle_of_links(root):
    flat(root, a=h5py.SoftLink("b"), b=h5py.SoftLink("a"))


@case("limit is 32 levels", flat=[flat, "/", "robowb"], demos=[demos, "data", "env_args"])
def deep_attribute(root, make, group, name):
    with h5py.File(make(root, actions=np.ones(3)), "a") as file:
        file[group].attrs[name] = DEEP


@case("would unpack to", rows=[10**11, 7], column=[10**6, 4096])
def demo_claim(root, *shape):
    demos(root, actions=announced(*shape))


@case("the manifest lists", samples=[[[0, 10**11]]], cancelling=[[[0, 10**11], [1, -(10**11)]]])
def pack_claim(root, episodes):
    pack(root, lambda manifest: manifest["shards"][0].update(episodes=episodes))


@case("limit is 256.0 MB")
def huge_manifest(root):
    enlarge(pack(root) / "manifest.json")


@case("limit is 32 levels")
def deep_sample(root):
    pack(root, members=[sample_member("json", DEEP.encode())])


@case("claims float64 [100000000000]")
def pack_array(root):
    pack(root, members=[sample_member("state.npy", header((10**11,)))])


def claim_in_shard(root, kind):
    member = sample_member("json", b"")[0]
    member.type, member.size = kind, 4 * 10**9
    (shard := pack(root) / "0.tar").write_bytes(member.tobuf())
    enlarge(shard)


@case("has a member of 4.0 GB")
def huge_member(root):
    claim_in_shard(root, tarfile.REGTYPE)


@case("has a huge header", extended=[tarfile.XHDTYPE], name=[tarfile.GNUTYPE_LONGNAME])
def huge_tar_header(root, kind):
    claim_in_shard(root, kind)


@case("for state, and stores", full=[(10**11, 2)], empty=[(10**11, 0)])
def npz_array(root, shape):
    npz(root, state=header(shape), action=header(shape))


@case("has a header of 4.3 GB")
def npz_header(root):
    npz(root, state=b"\x93NUMPY\x02\x00\xff\xff\xff\xff")


@case("would unpack to 8.0 GB")
def npz_bomb(root):
    npz(root, claimed=8 * 10**9 + 128, state=header((10**9,)))


@case("a way that NumPy does not write")
def npz_of_bzip2(root):
    npz(root, method=zipfile.ZIP_BZIP2)


@case("for metadata_json, and stores")
def babyai_array(root):
    return npz(root, metadata_json=header((10**11,)))


@case("limit is 32 levels")
def babyai_metadata(root):
    np.save(text := io.BytesIO(), np.array(DEEP))
    return npz(root, metadata_json=text.getvalue())


@case("over 32 folders deep")
def deep_folders(root):
    (record(root, {0: 2}, cameras=()) / "data" / ("a/" * 40)).mkdir(parents=True)


@case("in over 64 ways")
def links_that_multiply(root):
    record(root, {0: 2}, cameras=())
    for level in range(30):
        (folder := root / f"data/{level}").mkdir()
        for name in "ab":
            (folder / name).symlink_to(f"../{level + 1}")


@case(
    "the limit is",
    d4rl=({"observations": announced(10**10), "actions": announced(10**10), "terminals": [0]},),
    maniskill=({"traj_0/actions": announced(10**10, 8)},),
    minari=({"episode_0/actions": [1], "episode_0/image": announced(1, 10**9, dtype="u1")},),
)
def other_layout(root, datasets):
    return flat(root, ep_len=None, action=None, **datasets)


@case("pixels")
def aloha_jpeg(root):
    content = bytearray(jpeg(np.zeros((8, 8, 3), np.uint8)))
    at = content.index(b"\xff\xc0") + 5
    content[at : at + 4] = struct.pack(">HH", 60000, 60000)
    with h5py.File(aloha(root, {0: 1}) / "episode_0.hdf5", "r+") as file:
        file["observations/images/huge"] = np.frombuffer(content, np.uint8)[None]


@case("an episode of")
def rlds_record(root):
    (shard,) = rlds(root, {"train": [[2]]}).glob("*.tfrecord*")
    shard.write_bytes(framed(b"", claimed=10**12))


@case("lists too many episodes")
def rlds_episodes(root):
    info = rlds(root, {"train": [[2]]}) / "dataset_info.json"
    info.write_text(info.read_text().replace('["1"]', f'["{10**15}"]'))


@case("the limit is")
def rlds_zlib(root):
    rlds(root, {"train": [[2]]}, {"steps/wide": ([4096], "zlib", [b""] * 10**5)})


@case("the limit is")
def zarr_beside_videos(root):
    with_videos(root, [3], ends=[10**13])


def verdict(path, episodes=None):
    """All that robowb says about a dataset: why it is refused, or else its check."""
    try:
        if str(path).endswith(".npz"):
            return repr(Demonstrations.read(path))
        return repr(robowb.open_dataset(path, episodes=episodes).check())
    except BadInput as error:
        return str(error)


def main(requests):
    # The cap is on top of what the libraries and their threads take for a sound dataset.
    verdict(record("sound", {0: 2}))
    cap = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for name, arguments in requests.items():
        try:
            said = verdict(*arguments)
        except Exception as error:
            said = f"crashed with {type(error).__name__}"
        print(json.dumps([name, said]), flush=True)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
