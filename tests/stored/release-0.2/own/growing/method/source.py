# The method of this run, as it was at the launch. Format 2.
# robowb provides imported(), stored_array(), with_attributes() and not_stored().
from __future__ import annotations

__import__('torch.nn')
import robowb

class Growing(robowb.Method):
    round_steps: int = 3

    def train_data(self):
        return {"x": torch.ones(4, 1), "word": ["first"] * 4}

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, step):
        return model(batch["x"]).square().mean() + batch["word"].count("later")

    def more_data(self, model, evaluation):
        return {"x": torch.full((4, 1), 3.0), "word": ["later"] * 4}

import torch

METHOD = Growing
CONFIG = {
    'round_steps': 3,
}
ATTRIBUTES = {}
OBJECTS = {}
