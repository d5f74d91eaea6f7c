"""A user's chunked visuomotor policy, for the tests of policies."""

import os

import torch
from torch import nn

import robowb


def room(**options):
    return robowb.make_env("two_room", **{"max_steps": 6} | options)


def demonstrations(out="data"):
    return str(robowb.collect(room(size=16), 4, out, workers=0).path)


class Chunks(robowb.Method):
    data: str = "data"
    size: int = 8
    outside_contract = ("data",)

    def train_data(self):
        how = {"history": 2, "chunk": 4, "normalize": "standard", "relative": True}
        return robowb.Windows(robowb.open_dataset(self.data), size=self.size, **how)

    def build_model(self):
        spec = self.policy_spec
        augment = robowb.Augment(shift=1, crop=6, brightness=0.3, hue=0.1)
        inputs = spec.history * (3 * 6 * 6 + spec.state_width)
        return nn.ModuleDict({"augment": augment, "net": nn.Linear(inputs, spec.chunk * 2)})

    def mean(self, model, batch):
        (images,) = model.augment(batch["images"]).values()
        return model.net(torch.cat([images.flatten(1) / 255, batch["state"].flatten(1)], 1))

    def loss(self, model, batch, step):
        if os.environ.get("ROBOWB_STOP_AT") == str(step.number) and step.training:
            os.kill(os.getpid(), 15)
        return (self.mean(model, batch) - batch["action"].flatten(1)).square().mean()

    def predict_actions(self, model, batch):
        return self.mean(model, batch).unflatten(1, (4, 2)) + 0.1 * batch.randn(4, 2)

    def evaluate(self, model, evaluation):
        policy = evaluation.policy(execute=3)
        return robowb.roll_out(room(), policy, evaluation, episodes=4, videos=0).metrics
