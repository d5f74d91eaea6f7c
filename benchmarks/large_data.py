"""Shuffled batches from video whose frames are twice the cache's budget, beside `LeRobotDataset`.

The dataset and the loaders are those of `loader`.
"""

import os
import tempfile
from pathlib import Path

from _rounds import conclude, middle, ratios, spread
from loader import SIZE, check_same_work, lerobots, ours, race, theirs, video_dataset

import robowb


def main(folder: Path) -> None:
    episodes = robowb.open_dataset(root := video_dataset(folder))
    decoded = episodes.lengths.sum() * len(episodes.cameras) * 3 * SIZE**2
    os.environ["ROBOWB_CACHE_BUDGET_GB"] = str(decoded / 2e9)
    windows = robowb.Windows(episodes)
    check_same_work(dataset := lerobots(root), windows)
    rates, workers = race({"ours": ours(windows), "peer": theirs(dataset)})
    rates["ratio"] = ratios(rates["ours"], rates["peer"])
    print(*(f"{name:6} {spread(own)}" for name, own in rates.items()), sep="\n")
    mine, peer, ratio = map(middle, rates.values())
    conclude(mine, peer, "samples/s", ratio, workers=workers)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
