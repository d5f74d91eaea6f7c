"""The SDIL experiment as one would write it without robowb, in torch and minigrid alone."""

import contextlib
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import minigrid  # noqa: F401
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

INPUT_SCALE = 0.25
NEUTRAL_ROWS = 4096
AT_ONCE = 64


class Experiment:
    """Starts from given weights, so that its result can be compared."""

    def __init__(self, file: Path, start: dict[str, Tensor]) -> None:
        self.arrays = dict(np.load(file))
        self.about = json.loads(self.arrays["metadata_json"].item())
        self.sizes = [self.about[f"{kind}_cardinality"] for kind in ("object", "color", "state")]
        self.W, self.b, self.Q = (
            [own.clone().contiguous() for k, own in start.items() if k.startswith(f"{family}.")]
            for family in "WbQ"
        )
        self.C = start["C"]

    def features(self, image: Any, direction: Any) -> Tensor:
        image = torch.from_numpy(image).long()
        cells = torch.cat([F.one_hot(image[..., i], n) for i, n in enumerate(self.sizes)], -1)
        facing = F.one_hot(torch.from_numpy(direction).long(), 4)
        return torch.cat([cells.flatten(1), facing], 1).float() * INPUT_SCALE

    def rows(self, split: str, which: Any) -> tuple[Tensor, Tensor, Tensor]:
        image, direction, mission, action = (
            self.arrays[f"{split}_{name}"][which]
            for name in ("image", "direction", "mission_bow", "action")
        )
        words = torch.from_numpy(mission).float()
        labels = torch.from_numpy(action).long()
        return self.features(image, direction), words, labels

    def forward(self, x: Tensor, mission: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        h = [x]
        context = [mission @ C.T for C in self.C]
        for W, b, c in zip(self.W, self.b, context, strict=False):
            h.append(torch.tanh(F.linear(h[-1], W, b) + c))
        return h, context, F.linear(h[-1], self.W[-1], self.b[-1])

    def predictors(self) -> list[tuple[Tensor, Tensor]]:
        """Also notes each layer's R² and relative residual in `fits`."""
        (_, *activity), context, _ = self.forward(*self.rows("train", slice(NEUTRAL_ROWS))[:2])
        fitted = []
        self.fits = []
        for h, c in zip(map(Tensor.double, activity), map(Tensor.double, context), strict=True):
            dh = h - h.mean(0)
            dc = c - c.mean(0)
            ridge = 1e-4 * torch.eye(h.shape[1])
            P = torch.linalg.solve(dh.T @ dh / len(h) + ridge, dh.T @ dc / len(h)).T
            fitted.append((P.float(), (c.mean(0) - P @ h.mean(0)).float()))
            left = (dc - dh @ P.T).square().mean()
            self.fits.append((1 - left / dc.square().mean(), (left / c.square().mean()).sqrt()))
        return fitted

    def train(self, epochs: Iterable[Sequence[Any]]) -> list[float]:
        """Each epoch is a list of batches of row numbers. Returns the epochs' mean losses."""
        groups: list[dict[str, Any]] = [
            {"params": [*self.W, *self.Q], "weight_decay": 1e-4},
            {"params": self.b},
        ]
        optimizer = torch.optim.SGD(groups, lr=0.03, momentum=0.9, fused=True)
        history = []
        for batches in epochs:
            predictors = self.predictors()
            total = 0.0
            for batch in batches:
                x, mission, action = self.rows("train", batch)
                h, context, logits = self.forward(x, mission)
                total += F.cross_entropy(logits, action, reduction="sum").item()
                error = F.one_hot(action, 7) - logits.softmax(1)
                for layer in reversed(range(len(self.W))):
                    self.W[layer].grad = -(error.T @ h[layer]) / len(x)
                    self.b[layer].grad = -error.mean(0)
                    if layer:
                        Q = self.Q[layer - 1]
                        (P, bias) = predictors[layer - 1]
                        Q.grad = self.W[layer].grad
                        apical = error @ Q + context[layer - 1]
                        error = (apical - F.linear(h[layer], P, bias)) * (1 - h[layer] ** 2)
                optimizer.step()
            history.append(total / sum(map(len, batches)))
        return history

    def accuracy(self, lesion: bool) -> float:
        x, mission, action = self.rows("validation", slice(None))
        logits = self.forward(x, mission * (not lesion))[2]
        return (logits.argmax(1) == action).float().mean().item()

    def actions(self, seen: Sequence[dict[str, Any]], lesion: bool) -> list[int]:
        x = self.features(*(np.array([own[key] for own in seen]) for key in ("image", "direction")))
        bags = [set(own["mission"].lower().replace(",", "").split()) for own in seen]
        mission = torch.tensor([[word in bag for word in self.about["vocabulary"]] for bag in bags])
        return self.forward(x, mission.float() * (not lesion))[2].argmax(1).tolist()

    def success(self, lesion: bool) -> float:
        seeds = self.arrays["rollout_seed"].tolist()
        solved = 0
        level = self.about["env_id"]
        envs = [gymnasium.make(level, disable_env_checker=True) for _ in range(AT_ONCE)]
        for first in range(0, len(seeds), AT_ONCE):
            with contextlib.redirect_stdout(io.StringIO()):
                pairs = zip(envs, seeds[first:], strict=False)
                seen = {env: env.reset(seed=seed)[0] for env, seed in pairs}
            while seen:
                for env, action in zip(
                    [*seen], self.actions([*seen.values()], lesion), strict=True
                ):
                    seen[env], reward, terminated, truncated, _ = env.step(action)
                    if terminated or truncated:
                        solved += float(reward) > 0
                        del seen[env]
        for env in envs:
            env.close()
        return solved / len(seeds)
