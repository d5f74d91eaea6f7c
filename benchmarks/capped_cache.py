"""Samples a second from a frame cache that is larger than the memory, beside one that fits.

The cache has 8,000 frames at 256 px, or 1.6 GB. The loader then moves into a control group of its
own, which allows it half of that, for its batches and the file's pages together. It needs root.
"""

import contextlib
import gc
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from _rounds import conclude, middle, spread
from end_to_end import evict
from loader import ours, panning_scenes, samples_per_second

import robowb

CAP = 800 * 10**6
ROUNDS = 3


@contextlib.contextmanager
def capped(limit: int) -> Iterator[None]:
    """Within this block, this process can gain only so much memory, files' pages included."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    groups = {kind: path.lstrip("/") for _, kind, path in lines}
    root = Path("/sys/fs/cgroup")
    home = root / "memory" / groups["memory"] if "memory" in groups else root / groups[""]
    own = home / f"robowb-benchmark-{os.getpid()}"
    with contextlib.ExitStack() as undo:
        try:
            own.mkdir()
            undo.callback(own.rmdir)
            setting = "memory.limit_in_bytes" if "memory" in groups else "memory.max"
            (own / setting).write_text(str(limit))
            (own / "cgroup.procs").write_text(str(os.getpid()))
        except OSError as error:
            raise SystemExit(f"This needs a control group with a memory limit: {error}") from None
        undo.callback((home / "cgroup.procs").write_text, str(os.getpid()))
        yield


def rates(episodes: robowb.Episodes) -> list[float]:
    loader = ours(robowb.Windows(episodes))
    return [samples_per_second(loader, workers=0) for _ in range(ROUNDS)]


def main(folder: Path) -> None:
    os.environ["ROBOWB_CACHE_DIR"] = str(folder / "cache")
    episodes = robowb.open_dataset(panning_scenes(folder / "scenes.h5"))
    fitting = rates(episodes)
    gc.collect()
    evict(folder / "cache")
    with capped(CAP):
        larger = rates(episodes)
    print(f"in memory {spread(fitting)}\nunder the cap {spread(larger)}")
    conclude(middle(larger), middle(fitting), "samples/s", middle(larger) / middle(fitting))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
