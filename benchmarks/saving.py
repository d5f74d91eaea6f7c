"""How long a checkpoint holds up training: robowb beside a bare loop with `torch.save` and fsync.

Both train the same weights with AdamW, and bring them and their moments to the disk every few
seconds. The time held is the time of all steps, less what as many median steps take. So it includes
what a background write takes from the steps beside it.
"""

import functools
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from _rounds import alternate, conclude, middle, spread
from safetensors.torch import load_file
from torch import Tensor, nn

import robowb

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SAVES = 3
ROUNDS = 5
SAVE_EVERY = 1500 if DEVICE.type == "cuda" else 14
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
    width: int = 2500

    def train_data(self) -> Tensor:
        return torch.ones(8, self.width)

    def build_model(self) -> nn.Module:
        return nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(4)))

    def loss(self, model: nn.Module, batch: Tensor, step: robowb.Step) -> Tensor:
        # The probe also takes the loss of step 0, before training.
        if step.number:
            tick()
        return (model(batch) - 1).square().mean()  # type: ignore[no-any-return]


def ours(method: Wide) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        run = robowb.fit(
            method,
            out=Path(folder, "run"),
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


def peer(method: Wide) -> tuple[float, int]:
    torch.set_num_threads(1)
    model = method.build_model().to(DEVICE)
    batch = method.train_data().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    with tempfile.TemporaryDirectory() as folder:
        for step in range(1, STEPS + 1):
            tick()
            optimizer.zero_grad()
            (model(batch) - 1).square().mean().backward()
            optimizer.step()
            if step % SAVE_EVERY == 0:
                with Path(folder, f"{step}.pt").open("wb") as file:
                    torch.save([model.state_dict(), optimizer.state_dict()], file)
                    file.flush()
                    os.fsync(file.fileno())
        weights, moments = torch.load(Path(folder, f"{SAVE_EVERY}.pt"))
    tensors = [*weights.values(), *(t for own in moments["state"].values() for t in own.values())]
    return seconds_held(), sum(tensor.numel() for tensor in tensors)


def compare_saving(millions: int) -> tuple[float, float]:
    """Our seconds and the peer's for each checkpoint of a model of so many million weights."""
    method = Wide(width=round(500 * millions**0.5))
    runs = alternate({own.__name__: functools.partial(own, method) for own in (ours, peer)}, ROUNDS)
    if len(saved := {values for own in runs.values() for _, values in own}) > 1:
        raise SystemExit(f"The two did not save the same number of values: {saved}.")
    mine, theirs = ([seconds for seconds, _ in own] for own in runs.values())
    print(f"{millions} million weights on {DEVICE}, seconds held for each checkpoint")
    print(f"  ours {spread(mine)}\n  peer {spread(theirs)}")
    return middle(mine), middle(theirs)


if __name__ == "__main__":
    held = compare_saving(25)
    conclude(*held, "seconds held for each checkpoint", held[1] / held[0])
