"""Small methods for the engine's tests."""

import copy
import multiprocessing
import os
import signal

import psutil
import torch
from torch import nn

import robowb

SHORT = {"steps": 20, "batch_size": 8, "lr": 0.1, "shards": 2, "device": "cpu"}


class Line(robowb.Method):
    """Fits a line. A variable makes it misbehave: those named ROBOWB_ are not its inputs."""

    slope: float = 2.0
    probes: int = 1
    outside_contract = ("probes",)

    def train_data(self):
        x = torch.randn(50, 1)
        return x, self.slope * x

    def validation_data(self):
        return self.train_data()

    def build_model(self):
        return nn.Sequential(nn.Dropout(0.1), nn.Linear(1, 1))

    def loss(self, model, batch, step):
        error = (model(batch[0]) - batch[1]).square().mean()
        what, _, when = os.environ.get("ROBOWB_MISHAP", "").partition(" at ")
        if step.training and when == str(step.number) and step.shard == 0:
            if what == "nan":
                return {"error": robowb.Term(error * torch.nan)}
            if what == "bug":
                raise ZeroDivisionError("a bug in the loss")
            signal.raise_signal(getattr(signal, what))
        return {"error": robowb.Term(error)}

    def evaluate(self, model, evaluation):
        if evaluation.final and os.environ.get("ROBOWB_MISHAP") == "SIGTERM in evaluate":
            signal.raise_signal(signal.SIGTERM)
            evaluation.poll()
        return {"weight": model[1].weight, "probes": self.probes, "noise": torch.rand(())}


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.arange(6.0).add(index).sin() + 0.1 * torch.randn(6)


class Everything(robowb.Method):
    """Uses all that could tie a result to the number of ranks."""

    def train_data(self):
        return Augmented()

    def validation_data(self):
        return Augmented()

    def indices(self, size, step):
        # Every third batch is too short for the later shards, and so for the second rank.
        return torch.randperm(size)[: 2 if step.number % 3 == 2 else step.batch_size]

    def build_model(self):
        layers = [nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2), nn.Flatten(), nn.Dropout(0.2)]
        online = nn.Sequential(*layers, nn.Linear(6, 4))
        model = nn.ModuleDict({"online": online, "rare": nn.Linear(4, 1), "idle": nn.Linear(4, 1)})
        model.target = copy.deepcopy(online).requires_grad_(False).eval()
        model.temperature = nn.Parameter(torch.ones(()))
        model.register_buffer("usage", torch.zeros(4))
        return model

    def loss(self, model, x, step):
        codes, valid = model.online(x), x[:, 0] > 0
        rare = model.rare(codes).mean() if step.shard == 3 else 0.0
        return {
            "loss": (codes - model.target(x)).square().mean() + rare,
            "masked": robowb.Term(codes[valid].abs().sum(), valid.sum(), weight=0.1),
            "codes": robowb.Gather(codes.repeat(1, 200)),
            "usage": robowb.Total(nn.functional.one_hot(codes.argmax(1), 4).sum(0)),
        }

    def global_loss(self, model, gathered, step):
        return {"spread": robowb.Term(-gathered["codes"].std(0).mean() * model.temperature)}

    def after_step(self, model, step):
        if os.environ.get("ROBOWB_MISHAP") == f"SIGTERM after {step.number}":
            # As a scheduler does, to the loader workers too.
            for process in [psutil.Process(), *psutil.Process().children()]:
                sender = multiprocessing.get_context("fork").Process(target=process.terminate)
                sender.start()
                sender.join()
        model.usage += step.totals["usage"]
        for target, online in zip(
            model.target.parameters(), model.online.parameters(), strict=True
        ):
            target.lerp_(online, 0.1)

    def evaluate(self, model, evaluation):
        draws = evaluation.map(lambda _: (torch.rand(()).item(), os.getpid()), range(5))
        evaluation.map(lambda n: (evaluation.media() / f"{n}.txt").touch(), range(2))
        ours = [psutil.Process(), psutil.Process().parent()] if "RANK" in os.environ else []
        listening = [c for p in ours for c in p.net_connections() if c.status == "LISTEN"]
        return {
            "draws": sum(draw for draw, _ in draws),
            "processes": len({pid for _, pid in draws}),
            "ports": len(listening),
            "public_ports": sum(c.laddr.ip not in ("127.0.0.1", "::1") for c in listening),
        }


class Encoder(nn.Sequential):
    """For frames of bytes. It is a function of each frame only in eval mode."""

    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout())

    def forward(self, frames):
        return super().forward(frames / 255)


class Steering(robowb.Method):
    """Steers two_room's agent at its target. From step `forgets` on, it learns to flee."""

    forgets: int = 10**6

    def train_data(self):
        return torch.randn(256, 2)

    def build_model(self):
        model = torch.nn.Linear(2, 2, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def loss(self, model, way, step):
        return (model(way) - way * (1 if step.number < self.forgets else -1)).square().mean()

    def evaluate(self, model, evaluation):
        def policy(batch):
            way = torch.nn.functional.normalize(batch["goal"][:, -1] - batch["state"][:, -1])
            return model(way) + 0.3 * batch.randn(2)

        env = robowb.make_env("two_room", cameras=[], max_steps=40)
        return robowb.roll_out(env, policy, evaluation, episodes=23, batch_size=5).metrics
