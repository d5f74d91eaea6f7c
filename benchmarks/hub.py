"""Choosing 5,000 of a Hub dataset's 53,000 episodes: the seconds before the first one is fetched.

The Hub is a stand-in on loopback, with a LeRobot v2.1 dataset of two cameras. The peer is
`snapshot_download` with a pattern for each file, as LeRobot calls it. It matches every pattern
against every file, so it gets only 50 episodes.
"""

import json
import os
import tempfile
import time

import numpy as np
from _hub import COMMITS, Hub, serving
from _rounds import conclude

from robowb.data.hub import download

EPISODES = 53_000
CHOSEN = 5_000
CHOSEN_BY_PEER = 50
CAMERAS = ("observation.images.top", "observation.images.wrist")


def files_of(number: int) -> list[str]:
    chunk, name = f"chunk-{number // 1000:03d}", f"episode_{number:06d}"
    return [f"data/{chunk}/{name}.parquet", *(f"videos/{chunk}/{c}/{name}.mp4" for c in CAMERAS)]


def dataset() -> dict[str, bytes]:
    features = {camera: {"dtype": "video", "shape": [64, 64, 3]} for camera in CAMERAS}
    info = {"codebase_version": "v2.1", "fps": 5, "chunks_size": 1000, "features": features}
    rows = ({"episode_index": n, "tasks": ["lift"], "length": 40} for n in range(EPISODES))
    return {
        "meta/info.json": json.dumps(info).encode(),
        "meta/tasks.jsonl": b'{"task_index": 0, "task": "lift"}\n',
        "meta/episodes.jsonl": "\n".join(map(json.dumps, rows)).encode(),
    } | {file: b"0" for number in range(EPISODES) for file in files_of(number)}


def first_episode(hub: Hub) -> float:
    return min(at for path, at in hub.asked.items() if "episode_" in path)


def main() -> None:
    files = dataset()
    ids = np.sort(np.random.default_rng(0).choice(EPISODES, CHOSEN, replace=False))
    with tempfile.TemporaryDirectory() as home, serving({COMMITS["main"]: files}.get) as hub:
        os.environ |= {"HF_ENDPOINT": hub.address, "HF_HOME": home, "NO_PROXY": "127.0.0.1"}
        os.environ |= {"HF_LEROBOT_HOME": f"{home}/lerobot", "HF_HUB_OFFLINE": "0"}
        began = time.time()
        root = download("lab/arm", None, ids, [])
        ours = first_episode(hub) - began
        wanted = {file for number in ids for file in files_of(number)}
        if {str(file.relative_to(root)) for file in root.rglob("episode_*")} != wanted:
            raise SystemExit("The download does not have exactly the chosen episodes' files.")

        hub.asked.clear()
        began = time.time()
        download("lab/arm", None, ids, [])
        again = {"again_seconds": round(time.time() - began, 2), "again_requests": len(hub.asked)}
        again["full_listings"] = hub.listings

        from huggingface_hub import snapshot_download

        hub.asked.clear()
        began = time.time()
        patterns = [file for number in ids[:CHOSEN_BY_PEER] for file in files_of(number)]
        snapshot_download("lab/arm", repo_type="dataset", allow_patterns=patterns)
        peer = first_episode(hub) - began
    conclude(ours, peer, "s", peer / ours, **again)


if __name__ == "__main__":
    main()
