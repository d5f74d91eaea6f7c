"""The method that `chaos.py` kills. It uses all that a resumed run could lose or repeat."""

import copy
import os
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import robowb


class Augmented(Dataset[Tensor]):
    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> Tensor:
        return torch.arange(8.0).add(index).sin() + 0.1 * torch.randn(8)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.online = nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 4)
        )
        self.target = copy.deepcopy(self.online).requires_grad_(False).eval()
        self.projection = nn.Linear(4, 4).requires_grad_(False)
        # 16 MB that change with every step, so that a save lasts long enough to be hit.
        self.ballast = nn.Parameter(torch.zeros(4 * 2**20), requires_grad=False)


def pace(seconds: float) -> None:
    """Slow a launch that is to be killed, so that the run outlasts all the kills."""
    time.sleep(seconds if os.environ.get("ROBOWB_CHAOS_PACED") else 0)


class Chaos(robowb.Method):
    def train_data(self) -> Augmented:
        return Augmented()

    def validation_data(self) -> Tensor:
        return torch.randn(16, 8)

    def build_model(self) -> Model:
        return Model()

    def loss(self, model: Model, batch: Tensor, step: robowb.Step) -> dict[str, Any]:
        codes = model.online(batch)
        error = model.projection(codes) - model.target(batch)
        return {"loss": error.square().mean(), "codes": robowb.Gather(codes)}

    def global_loss(self, model: Model, gathered: dict[str, Tensor], step: robowb.Step) -> Tensor:
        return (gathered["codes"].std(0) - 1).square().mean()

    def after_step(self, model: Model, step: robowb.Step) -> None:
        for target, online in zip(
            model.target.parameters(), model.online.parameters(), strict=True
        ):
            target.lerp_(online, 0.05)
        model.ballast[step.number] = step.values["loss"]
        pace(0.04)

    def evaluate(self, model: Model, evaluation: robowb.Evaluation) -> dict[str, float]:
        pace(0.3)
        sizes = evaluation.map(lambda _: model.online(torch.randn(2, 8)).norm().item(), range(4))
        return {"size": sum(sizes)}
