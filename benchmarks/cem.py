"""Planning: `model.plan` beside stable-worldmodel's `CEMSolver` on its `LeWM`.

Both get the same weights, the same pictures of two_room and the same noise, and both pay for
encoding the pictures and drawing the noise. Candidates that nearly tie can change places by
rounding, so the plans are first compared in float64, and then timed in float32. Each side is timed
on one thread and on all cores, and its better median counts.

The peer's cost takes one pair at a time. `peer_batched` is not its own usage: there the goals are
encoded beforehand, which lets it take several, with other noise.

Usage: python benchmarks/cem.py [cpu] [reference]
"""

import contextlib
import io
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

import robowb
from nbs.examples import scrambled
from robowb.base.processes import cores
from robowb.methods.world_model import LeWM, WorldModel
from robowb.methods.world_model.stable import their_tensors

with warnings.catch_warnings(action="ignore"):
    from stable_worldmodel import PlanConfig
    from stable_worldmodel.solver import CEMSolver
    from stable_worldmodel.wm.lewm import lewm, module

# For each preset: pairs, and rounds.
SIZES = {"cpu": (50, 7), "reference": (2, 1)}
SEED = 1234


def our_model(method: WorldModel) -> LeWM:
    torch.manual_seed(0)
    method.facts = {"widths": {"action": 2}}
    return scrambled(method.build_model())


class Tokens(nn.Module):
    """Our encoder, answering as the peer expects a ViT to."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixels: Tensor, **_: Any) -> Any:
        return type("Output", (), {"last_hidden_state": self.encoder(pixels)[:, None]})


def peer_model(method: WorldModel, model: LeWM) -> Any:
    """The peer's own classes, with our weights."""
    ours: Any = model.predictor
    width = method.predictor_width
    embedding = method.embedding_width
    hidden = method.projector_width
    predictor = module.Predictor(
        num_frames=method.history,
        depth=method.predictor_layers,
        heads=method.heads,
        dim_head=method.head_width,
        mlp_dim=method.mlp_width,
        input_dim=embedding,
        hidden_dim=width,
        output_dim=width,
    )
    actions = module.Embedder(2 * method.frameskip, 10, embedding)
    projector, head = (
        module.MLP(inputs, hidden, embedding, nn.BatchNorm1d)
        for inputs in (method.encoder_width, width)
    )
    peer = lewm.LeWM(Tokens(model.encoder), predictor, actions, projector, head)
    peer.to(ours.positions.dtype).eval()
    # The encoder is ours itself, so only the rest is copied.
    tensors = {k: v for k, v in their_tensors(model).items() if not k.startswith("encoder.")}
    peer.load_state_dict(tensors | peer.encoder.state_dict(prefix="encoder."))
    if ours.positions.dtype == torch.float64:
        # The peer's action encoder rounds its input to float32, so its layers are used without it.
        peer.action_encoder = nn.Sequential(ours.action_encoder[0], actions.embed)
    return peer


def ours(model: LeWM, starts: Tensor, goals: Tensor) -> Tensor:
    """The peer draws all of one pair's noise before the next pair's, so this does too."""
    generator = torch.Generator().manual_seed(SEED)
    dtype = model.pixel_mean.dtype
    shape = model.cem.candidates, model.horizon, 2 * model.frameskip
    noise = torch.empty(len(starts), model.cem.iterations, *shape, dtype=dtype)
    for piece in noise.flatten(0, 1):
        piece.normal_(generator=generator)
    draws = iter(noise.unbind(1))
    plans = model.plan(starts, goals, noise=lambda *_: next(draws), progress=lambda *_: None)
    blocks: Tensor = model.blocks(plans)
    return blocks


def peer(model: LeWM, theirs: Any, starts: Tensor, goals: Tensor, at_once: int = 1) -> Tensor:
    cem = model.cem
    count = len(starts)
    solver = CEMSolver(theirs, at_once, cem.candidates, 1, cem.iterations, cem.elites, seed=SEED)
    solver.configure(
        action_space=gymnasium.spaces.Box(-1, 1, (count, 2)),
        n_envs=count,
        config=PlanConfig(model.horizon, model.horizon, action_block=model.frameskip),
    )
    pixels, goal = (
        (frames[:, None].to(model.pixel_mean) / 255 - model.pixel_mean) / model.pixel_deviation
        for frames in (starts, goals)
    )
    given = {"pixels": pixels, "goal": goal, "action": pixels.new_zeros(count, 1, 2)}
    if at_once > 1:
        given["goal_emb"] = theirs.encode({"pixels": goal})["emb"]
    with contextlib.redirect_stdout(io.StringIO()):
        start = pixels.new_zeros(count, model.horizon, 2 * model.frameskip)
        plans: Tensor = solver.solve(given, start)["actions"]
    return plans


def pictures(count: int, size: int) -> tuple[Tensor, Tensor]:
    env = robowb.make_env("two_room", size=size)
    frames = np.stack([env.reset(seed=seed)[0]["images"]["pixels"] for seed in range(2 * count)])
    starts, goals = torch.from_numpy(frames).movedim(-1, 1).chunk(2)
    return starts, goals


def gap(method: WorldModel, count: int) -> float:
    """The largest difference between the two sides' plans, in float64."""
    model = our_model(method).double()
    frames = pictures(count, method.size)
    found = ours(model, *frames) - peer(model, peer_model(method, model), *frames)
    return float(found.abs().max())


@torch.no_grad()
def measure(preset: str) -> dict[str, Any]:
    method = WorldModel(preset=preset)
    (count, rounds) = SIZES[preset]
    if not (difference := gap(method, count)) < 1e-9:
        raise SystemExit(f"At the {preset} size, the plans differ by up to {difference:.2g}.")
    model = our_model(method)
    frames = pictures(count, method.size)
    theirs = peer_model(method, model)
    contenders: dict[str, Callable[[], Tensor]] = {
        "ours": lambda: ours(model, *frames),
        "peer": lambda: peer(model, theirs, *frames),
        "peer_batched": lambda: peer(model, theirs, *frames, at_once=10),
    }
    seconds: dict[str, dict[int, list[float]]] = {name: {} for name in contenders}
    for _ in range(rounds):
        for threads in sorted({1, cores()}):
            torch.set_num_threads(threads)
            for name, plan in contenders.items():
                began = time.perf_counter()
                plan()
                seconds[name].setdefault(threads, []).append(round(time.perf_counter() - began, 3))
    best = {name: min(map(statistics.median, own.values())) for name, own in seconds.items()}
    figures = best | {"unit": "seconds", "ratio": round(best["peer"] / best["ours"], 2)}
    return figures | {"size": preset, "pairs": count, "gap": difference, "by_threads": seconds}


def main() -> None:
    found = []
    for preset in sys.argv[1:] or SIZES:
        found.append(measure(preset))
        print(json.dumps(found[-1]), flush=True)
    headline = {key: found[0][key] for key in ("ours", "peer", "unit", "ratio", "size")}
    ratios = {f"{own['size']}_ratio": own["ratio"] for own in found}
    print(json.dumps(headline | ratios | {"cores": cores()}))


if __name__ == "__main__":
    main()
