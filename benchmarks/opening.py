"""Opening a dataset with Bridge's shape, and how time and a worker's memory grow with episodes.

Bridge has 53,000 episodes and 1.9 million rows. It is made here as LeRobot v3.0, which the peer
`LeRobotDataset` opens too, and as v2.0, with two files for each episode. Each is also made at a
tenth of the size. Its videos are tiny, and links to a few files. Every opening is in a new process.
The time is that of the call, with the libraries imported; `command_seconds` is all of
`robowb data info`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import robowb
from robowb.data.video import encode

EPISODES = 53_000
ROUNDS = 3
FPS = 5
CAMERA = "observation.images.image_0"
# 36 rows on average. A v3.0 file holds 500 episodes.
LENGTHS = np.array([24, 30, 36, 42, 48])
PER_FILE = 500
TASKS = 20_000


def write(path: Path, columns: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def write_rows(root: Path, is_v3: bool, lengths: Any) -> None:
    generator = np.random.default_rng(0)
    per_file = PER_FILE if is_v3 else 1
    firsts = lengths.cumsum() - lengths
    videos = dict[int, Path]()
    for first in range(0, len(lengths), per_file):
        own = lengths[first : first + per_file]
        episode = np.repeat(first + np.arange(len(own)), own)
        index = firsts[first] + np.arange(count := len(episode))
        vectors = generator.normal(size=(2, 7 * count)).astype(np.float32)
        action, state = (pa.FixedSizeListArray.from_arrays(v, 7) for v in vectors)
        step = index - firsts[episode]
        columns = {"action": action, "observation.state": state, "frame_index": step}
        columns |= {"timestamp": (step / FPS).astype(np.float32), "episode_index": episode}
        chunk = f"chunk-{0 if is_v3 else first // 1000:03d}"
        stem = f"file-{first // per_file:03d}" if is_v3 else f"episode_{first:06d}"
        columns |= {"index": index, "task_index": episode % TASKS}
        write(root / "data" / chunk / f"{stem}.parquet", columns)
        video = root.joinpath("videos", *[chunk, CAMERA][:: -1 if is_v3 else 1], f"{stem}.mp4")
        video.parent.mkdir(parents=True, exist_ok=True)
        if videos.setdefault(count, video) == video:
            pictures = (np.full((32, 32, 3), n % 256, np.uint8) for n in range(count))
            video.write_bytes(encode(pictures, FPS, (32, 32)))
        else:
            os.link(videos[count], video)


def write_metadata(root: Path, is_v3: bool, lengths: Any) -> None:
    ids = np.arange(len(lengths))
    ends = lengths.cumsum()
    texts = [f"put object {number} into the pot" for number in range(min(TASKS, len(ids)))]
    episodes = {"episode_index": ids, "length": lengths, "tasks": [[texts[n % TASKS]] for n in ids]}
    tasks = {"task_index": np.arange(len(texts)), "task": texts}
    (root / "meta").mkdir()
    if is_v3:
        episodes |= {"dataset_from_index": ends - lengths, "dataset_to_index": ends}
        for key in ("data", f"videos/{CAMERA}"):
            episodes |= {f"{key}/chunk_index": 0 * ids, f"{key}/file_index": ids // PER_FILE}
        in_file = ends - (ends - lengths)[ids // PER_FILE * PER_FILE]
        episodes[f"videos/{CAMERA}/from_timestamp"] = (in_file - lengths) / FPS
        episodes[f"videos/{CAMERA}/to_timestamp"] = in_file / FPS
        write(root / "meta/episodes/chunk-000/file-000.parquet", episodes)
        pa.table(tasks).to_pandas().set_index("task").to_parquet(root / "meta/tasks.parquet")
        chunk = "chunk-{chunk_index:03d}"
        stem = "file-{file_index:03d}"
    else:
        for name, table in [("episodes", episodes), ("tasks", tasks)]:
            lines = map(json.dumps, pa.table(table).to_pylist())
            (root / f"meta/{name}.jsonl").write_text("\n".join(lines))
        chunk = "chunk-{episode_chunk:03d}"
        stem = "episode_{episode_index:06d}"
    kinds = dict.fromkeys(["action", "observation.state"], ("float32", [7]))
    kinds |= dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], ("int64", [1]))
    kinds |= {"timestamp": ("float32", [1]), CAMERA: ("video", [32, 32, 3])}
    folder = f"{{video_key}}/{chunk}" if is_v3 else f"{chunk}/{{video_key}}"
    info = {
        "codebase_version": "v3.0" if is_v3 else "v2.0",
        "fps": FPS,
        "total_episodes": len(ids),
        "total_frames": int(ends[-1]),
        "total_tasks": len(texts),
        "data_path": f"data/{chunk}/{stem}.parquet",
        "video_path": f"videos/{folder}/{stem}.mp4",
        "features": {k: {"dtype": d, "shape": s, "names": None} for k, (d, s) in kinds.items()},
    }
    (root / "meta/info.json").write_text(json.dumps(info))


def private_megabytes() -> float:
    """Memory that this process alone has written. Mapped files are shared, and do not count."""
    return float(sum(part.private_dirty for part in psutil.Process().memory_maps()) / 1e6)  # type: ignore[attr-defined]


def worker_megabytes(root: str) -> float:
    """What a forked loader worker holds of its own after 200 batches."""
    from torch.utils.data import DataLoader

    windows = robowb.Windows(robowb.open_dataset(root), chunk=16, normalize="quantile")
    os.sync()

    def load(step: Any) -> float:
        windows.take(windows.indices(0, step, 64))
        return private_megabytes() if step == 199 else 0

    steps: Any = range(200)
    return float(max(DataLoader(steps, batch_size=None, num_workers=1, collate_fn=load)))


def in_this_process(task: str, root: str) -> dict[str, float]:
    if task == "worker":
        return {"megabytes": worker_megabytes(root)}
    if task == "peer":
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        began = time.perf_counter()
        rows = len(LeRobotDataset("local/x", root=root))
    else:
        from robowb.data.dataset import open_dataset
        from robowb.data.readers import lerobot  # noqa: F401

        began = time.perf_counter()
        rows = int(open_dataset(root).lengths.sum())
    return {"seconds": time.perf_counter() - began, "rows": rows}


def in_a_new_process(task: str, root: Path) -> dict[str, float]:
    command = [sys.executable, __file__, task, str(root)]
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def measure(root: Path, is_v3: bool, count: int) -> dict[str, Any]:
    lengths = np.resize(LENGTHS, count)
    write_rows(root, is_v3, lengths)
    write_metadata(root, is_v3, lengths)
    tasks = ["ours", "peer"] if is_v3 else ["ours"]
    rounds = [{task: in_a_new_process(task, root) for task in tasks} for _ in range(1 + ROUNDS)]
    if {result["rows"] for each in rounds for result in each.values()} != {lengths.sum()}:
        raise SystemExit(f"Not every opening found all the rows: {rounds}")
    found: dict[str, Any] = {"version": "v3.0" if is_v3 else "v2.0", "episodes": count}
    found["rows"] = int(lengths.sum())
    for task in tasks:
        first, *later = (each[task]["seconds"] for each in rounds)
        found |= {f"{task}_first": round(first, 2), task: round(statistics.median(later), 3)}
    began = time.perf_counter()
    command = Path(sys.executable).with_name("robowb")
    subprocess.run([command, "data", "info", root], stdout=subprocess.DEVNULL, check=True)
    found["command_seconds"] = round(time.perf_counter() - began, 2)
    return found | {"worker_megabytes": round(in_a_new_process("worker", root)["megabytes"], 1)}


def main(folder: Path) -> None:
    os.environ.update(ROBOWB_CACHE_DIR=f"{folder}/cache", HF_HOME=f"{folder}/hf")
    os.environ.update(HF_HUB_OFFLINE="1")
    for is_v3 in (False, True):
        for count in (EPISODES // 10, EPISODES):
            found = measure(folder / f"{is_v3}-{count}", is_v3, count)
            print(json.dumps(found), flush=True)
    figures = {"ours": found["ours"], "peer": found["peer"], "unit": "seconds to open again"}
    print(json.dumps(figures | {"ratio": round(found["peer"] / found["ours"], 1)}))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(in_this_process(*sys.argv[1:])))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
