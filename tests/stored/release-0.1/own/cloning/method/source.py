# The method of this run, as it was at the launch. Format 1.
# robowb provides imported(), stored_array() and not_stored() when it runs this file.
from __future__ import annotations

__import__('torch.nn')
import robowb

class Cloning(robowb.Method):
    data: str = "dataset"

    def train_data(self):
        return Windows(robowb.open_dataset(self.data, cameras=[]))

    def validation_data(self):
        return self.train_data()

    def build_model(self):
        return torch.nn.Linear(2, 2)

    def loss(self, model, batch, step):
        return {"error": Term((model(batch["state"]) - batch["action"]).square().mean())}

from robowb.data.windows import Windows
import torch
from robowb.engine.terms import Term

METHOD = Cloning
CONFIG = {
    'data': 'dataset',
}
ATTRIBUTES = {}
