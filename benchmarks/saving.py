"""How long a checkpoint holds up training: robowb beside a bare loop with `torch.save`.

Both train the same 25 million weights with AdamW, and bring 300 MB to the disk every few seconds.
The time held is the time of all steps, less what as many median steps take. So it includes what a
background write takes from the steps beside it.
"""

import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import robowb

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SAVES, ROUNDS = 3, 5
SAVE_EVERY = 1500 if DEVICE.type == "cuda" else 16
# One more interval follows the last save, for its writing to fall into.
STEPS = (SAVES + 1) * SAVE_EVERY - 1
_times: list[float] = []


def tick() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    _times.append(time.perf_counter())


def seconds_held() -> float:
    """For each save since the last call. The first steps are a warm-up."""
    times = _times[SAVE_EVERY // 2 :]
    _times.clear()
    steps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return (sum(steps) - len(steps) * statistics.median(steps)) / SAVES


class Wide(robowb.Method):
    def train_data(self) -> Tensor:
        return torch.ones(8, 2500)

    def build_model(self) -> nn.Module:
        return nn.Sequential(*(nn.Linear(2500, 2500) for _ in range(4)))

    def loss(self, model: nn.Module, batch: Tensor, step: robowb.Step) -> Tensor:
        tick()
        return (model(batch) - 1).square().mean()  # type: ignore[no-any-return]


def ours(folder: Path) -> tuple[float, int]:
    run = robowb.fit(
        Wide(),
        out=folder / "run",
        steps=STEPS,
        batch_size=8,
        lr=1e-5,
        threads=1,
        launcher="kernel",
        save_every=SAVE_EVERY,
        eval_every=0,
    )
    files = max(run.path.glob("checkpoints/step_*")).glob("*.safetensors")
    return seconds_held(), sum(t.numel() for file in files for t in load_file(file).values())


def peer(folder: Path) -> tuple[float, int]:
    torch.set_num_threads(1)
    model, batch = Wide().build_model().to(DEVICE), Wide().train_data().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for step in range(1, STEPS + 1):
        tick()
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
        if step % SAVE_EVERY == 0:
            with (folder / f"{step}.pt").open("wb") as file:
                torch.save([model.state_dict(), optimizer.state_dict()], file)
                file.flush()
                os.fsync(file.fileno())
    weights, moments = torch.load(folder / f"{SAVE_EVERY}.pt")
    tensors = [*weights.values(), *(t for own in moments["state"].values() for t in own.values())]
    return seconds_held(), sum(tensor.numel() for tensor in tensors)


def main() -> None:
    held: dict[str, list[float]] = {"ours": [], "peer": []}
    saved = set()
    for _ in range(ROUNDS):
        for contender in (ours, peer):
            with tempfile.TemporaryDirectory() as folder:
                seconds, values = contender(Path(folder))
            held[contender.__name__].append(round(seconds, 3))
            saved.add(values)
    if len(saved) > 1:
        raise SystemExit(f"The two did not save the same number of values: {saved}.")
    mine, theirs = map(statistics.median, held.values())
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu"
    figures = {"ours": mine, "peer": theirs, "unit": "seconds held for each checkpoint"}
    print(json.dumps(figures | {"ratio": round(theirs / mine, 2), "rounds": held, "device": name}))


if __name__ == "__main__":
    main()
