# The method of this run, as it was at the launch. Format 1.
# robowb provides imported(), stored_array() and not_stored() when it runs this file.
from __future__ import annotations

__import__('torch.nn')
import robowb

class Resting(robowb.Method):
    """A joint of this data moves once, and release 0.1's split holds out all of one task."""

    data: str = "own/resting.h5"

    def prepare(self):
        parts = robowb.open_dataset(self.data).split(0.4)
        self.train, self.held_out = (robowb.Windows(p, normalize="quantile") for p in parts)

    def train_data(self):
        return self.train

    def validation_data(self):
        return self.held_out

    def build_model(self):
        return torch.nn.Linear(2, 2)

    def loss(self, model, batch, step):
        return (model(batch["state"]) - batch["action"]).abs().mean()

import torch

METHOD = Resting
CONFIG = {
    'data': 'own/resting.h5',
}
ATTRIBUTES = {}
