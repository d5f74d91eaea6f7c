"""A method that uses all that sharding could get wrong, at any size."""

import copy
import os
import signal

import torch
from torch import nn

import robowb


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)
        self.wide = nn.Linear(width, 2 * width, bias=False)
        self.narrow = nn.Linear(2 * width, width, bias=False)
        self.dropout = nn.Dropout(0.1)
        self.sometimes = nn.Parameter(torch.ones(width))

    def forward(self, x, scaled=False):
        change = self.narrow(self.dropout(self.wide(self.norm(x)).tanh()))
        return (x + (change * self.sometimes if scaled else change))[None]


class Network(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.eye = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        self.stem = nn.Linear(6, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 6)
        self.tied = nn.Linear(width, 6)
        self.tied.weight = self.head.weight
        self.rare = nn.Linear(width, 1)
        self.idle = nn.Linear(width, 1)
        self.target = copy.deepcopy(self.stem).requires_grad_(False)
        self.fixed = nn.Linear(6, 6).requires_grad_(False)
        self.temperature = nn.Parameter(torch.ones(()))
        self.axes = nn.Parameter(torch.randn(width, 3) / width**0.5)

    def encode(self, x, scaled=False):
        seen = self.eye(x.repeat(1, 2).view(-1, 3, 2, 2)).flatten(1).repeat(1, 3)
        codes = self.stem(self.fixed(x) + seen)
        for block in self.blocks:
            codes = block(codes, scaled=scaled).mul_(0.9)[0]
        return codes


class Large(robowb.Method):
    """It has 4 × width² × depth weights. No number of ranks divides the default width."""

    width: int = 37
    depth: int = 3

    def train_data(self):
        return torch.randn(200, 6)

    def validation_data(self):
        return torch.randn(18, 6)

    def build_model(self):
        return Network(self.width, self.depth)

    def loss(self, model, x, step):
        codes, valid = model.encode(x, scaled=step.shard == 1), x[:, 0] > 0
        rare = model.rare(codes).square().mean() if step.shard == 3 else 0.0
        return {
            "fit": robowb.Term((model.head(codes) - x).square().mean() + rare),
            "follow": robowb.Term((codes - model.target(x)).square().mean(), weight=0.1),
            "masked": robowb.Term(model.tied(codes)[valid].square().sum(), valid.sum(), 0.1),
            "codes": robowb.Gather(codes),
        }

    def global_loss(self, model, gathered, step):
        spread = (gathered["codes"] @ model.axes).std(0).mean() * model.temperature
        return {"spread": robowb.Term((spread - 2).square())}

    def before_step(self, model, step):
        model.eye.requires_grad_(step.number != 1)

    def after_step(self, model, step):
        for target, online in zip(model.target.parameters(), model.stem.parameters(), strict=True):
            target.lerp_(online, 0.1)

    def diagnostics(self, model, step):
        return {"size": model.blocks[0].wide.weight.norm()}

    def evaluate(self, model, evaluation):
        if os.environ.get("ROBOWB_MISHAP") == f"SIGTERM in evaluate {evaluation.step}":
            signal.raise_signal(signal.SIGTERM)
            evaluation.poll()
        # Ranks get different numbers of items, so the model must need no other rank here.
        x = torch.ones(1, 6, device=evaluation.device)
        sizes = evaluation.map(lambda n: model.encode(n * x).norm(), range(5))
        return {"success": sum(sizes), "copied": copy.deepcopy(model).encode(x).norm()}

    def result_fields(self, model, run, result):
        return {"head": model.head.weight.sum().item()}
