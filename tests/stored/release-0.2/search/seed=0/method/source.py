# The method of this run, as it was at the launch. Format 2.
# robowb provides imported(), stored_array(), with_attributes() and not_stored().
from __future__ import annotations

__import__('torch.nn')
import robowb

class Line(robowb.Method):
    slope: float = 2.0

    def train_data(self):
        x = torch.arange(16.0)[:, None] / 16
        return x, self.slope * x

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, step):
        return (model(batch[0]) - batch[1]).square().mean()

    def evaluate(self, model, evaluation):
        return {"error": abs(model.weight.item() - self.slope)}

import torch

METHOD = Line
CONFIG = {
    'slope': 2.0,
}
ATTRIBUTES = {}
OBJECTS = {}
