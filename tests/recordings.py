"""Tiny LeRobot datasets whose pixels and numbers say which episode and frame they are."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import ROOT
from PIL import Image

import robowb

TOP, WRIST = "observation.images.top", "observation.images.wrist"
ENCODERS = {
    "h264": ("libx264", {"g": "12", "bf": "3", "crf": "20", "sc_threshold": "0"}),
    "mpeg4": ("mpeg4", {"g": "6", "bf": "2", "b": "2M"}),
}
_REAL = ROOT.parent / "shared/data"


def real(name, folder="lerobot"):
    """One of the real recordings, which are not part of the repository."""
    if not (_REAL / folder / name).exists():
        pytest.skip("needs the real recordings")
    return _REAL / folder / name


def marked(episode, frame):
    """A 32x64 picture with the episode's bits above the frame's, which survive compression."""
    bits = np.unpackbits(np.array([[episode], [frame]], np.uint8), axis=1)
    return np.kron(bits * 255, np.ones((16, 8), np.uint8))[..., None].repeat(3, 2)


def marks(pictures):
    """The `[episode, frame]` of each `(height, width, 3)` picture."""
    height, width = pictures.shape[-3:-1]
    centres = pictures[..., height // 4 :: height // 2, width // 16 :: width // 8, 0]
    return np.packbits(np.asarray(centres) > 127, axis=-1)[..., 0].tolist()


def assert_aligned(episodes, lengths):
    """Every row of every episode has its own picture and numbers, in order and at random."""
    assert dict(zip(episodes.ids, episodes.lengths, strict=True)) == lengths
    windows = robowb.Windows(episodes, cache=False)
    for step in range(-(-len(windows) // 5)):
        batch = windows.take(windows.indices(0, step, 5))
        expected = np.c_[batch["episode"], batch["step"]].tolist()
        assert batch["state"][:, 0, :2].tolist() == expected
        for pictures in batch["images"].values():
            assert marks(pictures[:, 0].permute(0, 2, 3, 1)) == expected
    for episode in episodes:
        assert marks(episode.frames()) == [[episode.id, n] for n in range(len(episode))]
        assert episode.task == f"task {episode.id % 2}"


def write_video(path, pictures, fps=10, codec="h264", pixels="rgb24", **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream(ENCODERS[codec][0], fps, ENCODERS[codec][1])
        frames = [av.VideoFrame.from_ndarray(picture, pixels) for picture in pictures]
        stream.height, stream.width = frames[0].height, frames[0].width
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=8)


def edit_table(path, change):
    """Replace a parquet file's rows by `change(row)`, which may return `None` to drop one."""
    write_table(path, list(filter(None, map(change, pq.read_table(path).to_pylist()))))


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def cut(path, share=0.5):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def _png(picture):
    Image.fromarray(picture).save(buffer := io.BytesIO(), "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


def record(
    root, lengths, version="v3.0", cameras=(TOP,), codec="h264", per_file=100, fps=10, width=2
):
    """A dataset with `lengths[id]` rows for each episode.

    A state is `(episode, frame)` and an action `(100 * episode + frame, 0.3, ...)`.
    """
    root, is_v3, tasks = Path(root), version == "v3.0", ["task 0", "task 1"]
    ids, table, total, per_file = list(lengths), [], 0, per_file if is_v3 else 1
    for file, first in enumerate(range(0, len(ids), per_file)):
        rows, seconds = [], np.float32(0)
        for number in ids[first : first + per_file]:
            length = lengths[number]
            rows += [
                {
                    "observation.state": [float(number), float(frame)],
                    "action": [100.0 * number + frame, *[0.3] * (width - 1)],
                    "timestamp": frame / fps,
                    "frame_index": frame,
                    "episode_index": number,
                    "index": total + frame,
                    "task_index": number % 2,
                }
                | {name: _png(marked(number, frame)) for name in cameras if codec == "png"}
                for frame in range(length)
            ]
            entry = {"episode_index": number, "tasks": [tasks[number % 2]], "length": length}
            if is_v3:
                entry |= {"dataset_from_index": total, "dataset_to_index": total + length}
                for key in ["data", *(f"videos/{name}" for name in cameras)]:
                    entry |= {f"{key}/chunk_index": 0, f"{key}/file_index": file}
                start, seconds = seconds, seconds + np.float32(length / fps)
                for name in cameras:
                    entry[f"videos/{name}/from_timestamp"] = float(start)
                    entry[f"videos/{name}/to_timestamp"] = float(seconds)
            table.append(entry)
            total += length
        stem = f"file-{file:03d}" if is_v3 else f"episode_{number:06d}"
        write_table(root / f"data/chunk-000/{stem}.parquet", rows)
        pictures = [marked(row["episode_index"], row["frame_index"]) for row in rows]
        for name in cameras if codec != "png" else ():
            folder = f"{name}/chunk-000" if is_v3 else f"chunk-000/{name}"
            write_video(root / f"videos/{folder}/{stem}.mp4", pictures, fps, codec)

    listed = [{"task_index": number, "task": task} for number, task in enumerate(tasks)]
    (root / "meta").mkdir(parents=True)
    if is_v3:
        write_table(root / "meta/episodes/chunk-000/file-000.parquet", table)
        write_table(root / "meta/tasks.parquet", listed)
        chunk, stem = "chunk-{chunk_index:03d}", "file-{file_index:03d}"
    else:
        for name, lines in [("episodes", table), ("tasks", listed)]:
            (root / f"meta/{name}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
        chunk, stem = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
    camera = {"dtype": "image" if codec == "png" else "video", "shape": [32, 64, 3]}
    camera |= {"names": ["height", "width", "channels"], "info": {"video.codec": codec}}
    folder = f"{{video_key}}/{chunk}" if is_v3 else f"{chunk}/{{video_key}}"
    info = {
        "codebase_version": version,
        "fps": fps,
        "total_episodes": len(ids),
        "total_frames": total,
        "chunks_size": 1000,
        "data_path": f"data/{chunk}/{stem}.parquet",
        "video_path": f"videos/{folder}/{stem}.mp4",
        "features": {
            "observation.state": {"dtype": "float64", "shape": [2], "names": ["episode", "frame"]},
            "action": {"dtype": "float64", "shape": [width], "names": None},
            **dict.fromkeys(cameras, camera),
        },
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return root
