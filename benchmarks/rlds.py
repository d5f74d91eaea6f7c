"""Opening an RLDS dataset with Bridge's features, at one size and at ten times that.

Each opening is a new process, whose time includes its imports. The first builds the index, and the
second finds it. The peer is the `tfrecord` package's loader, which parses every record once and
checks and keeps nothing.
"""

import io
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from _rounds import conclude
from PIL import Image
from tfrecord import TFRecordWriter

SIZES = (200, 2000)
EPISODES_A_SHARD = 50
STEPS = 35
WIDTHS = {"action": 7, "language_embedding": 512, "state": 7}
CAMERAS = [f"image_{number}" for number in range(4)]
OURS = "import robowb; count = len(robowb.open_dataset(PATH))"
PEER = """import glob, tfrecord
count = sum(1 for f in glob.glob(PATH + '/*.tfrecord-*') for _ in tfrecord.tfrecord_loader(f, None))
"""
REPORT = "print(count, *(own.split()[1] for own in open('/proc/self/status') if 'VmHWM' in own))"


def record() -> bytes:
    rng = np.random.default_rng(0)
    Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(
        jpeg := io.BytesIO(), "JPEG"
    )
    steps: dict[str, Any] = {name: ([jpeg.getvalue()] * STEPS, "byte") for name in CAMERAS}
    steps["language_instruction"] = ([b"put the cup into the sink"] * STEPS, "byte")
    steps |= {name: (rng.normal(size=STEPS * n).tolist(), "float") for name, n in WIDTHS.items()}
    content: bytes = TFRecordWriter.serialize_tf_example(
        {f"steps/{k}": v for k, v in steps.items()}
    )
    length = struct.pack("<Q", len(content))
    return b"".join(own + TFRecordWriter.masked_crc(own) for own in (length, content))


def write(folder: Path, episodes: int) -> Path:
    folder.mkdir()
    steps: dict[str, Any] = {name: {"image": {"dtype": "uint8"}} for name in CAMERAS}
    steps["language_instruction"] = {"text": {}}
    for name, width in WIDTHS.items():
        steps[name] = {"tensor": {"dtype": "float32", "shape": {"dimensions": [width]}}}
    sequence = {"sequence": {"feature": {"featuresDict": {"features": steps}}}}
    shards = episodes // EPISODES_A_SHARD
    split = {"name": "train", "shardLengths": [EPISODES_A_SHARD] * shards}
    features = {"featuresDict": {"features": {"steps": sequence}}}
    (folder / "features.json").write_text(json.dumps(features))
    (folder / "dataset_info.json").write_text(json.dumps({"name": "arm", "splits": [split]}))
    content = record() * EPISODES_A_SHARD
    for number in range(shards):
        (folder / f"arm-train.tfrecord-{number:05d}-of-{shards:05d}").write_bytes(content)
    return folder


def opened(script: str, dataset: Path, episodes: int) -> dict[str, float]:
    start = time.perf_counter()
    code = f"PATH = {str(dataset)!r}\n{script}\n{REPORT}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    count, kilobytes = map(int, done.stdout.split())
    if count != episodes:
        raise SystemExit(f"It found {count} episodes, and there are {episodes}.")
    return {"seconds": round(time.perf_counter() - start, 2), "peak_mb": round(kilobytes / 1000)}


def main(folder: Path) -> None:
    os.environ["ROBOWB_CACHE_DIR"] = str(folder / "cache")
    cases = {}
    for size in SIZES:
        dataset = write(folder / str(size), size)
        scripts = {"first": OURS, "second": OURS, "peer": PEER}
        cases[size] = {name: opened(script, dataset, size) for name, script in scripts.items()}
        print(f"{size} episodes: {cases[size]}", flush=True)
    ours, peer = (cases[SIZES[-1]][name]["seconds"] for name in ("first", "peer"))
    conclude(ours, peer, "seconds", peer / ours, cases=cases)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
