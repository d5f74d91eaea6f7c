# The method of this run, as it was at the launch. Format 1.
# robowb provides imported(), stored_array() and not_stored() when it runs this file.
from __future__ import annotations

__import__('torch.nn')
import robowb

class Late(robowb.Method):
    """Release 0.1 gave it Isaac Lab's `obs/actions` as the targets."""

    def train_data(self):
        return robowb.Windows(robowb.open_dataset("own/late.hdf5", state="joint_pos"))

    def validation_data(self):
        return self.train_data()

    def build_model(self):
        return torch.nn.Linear(3, 3)

    def loss(self, model, batch, step):
        return (model(batch["state"]) - batch["action"]).square().mean()

import torch

METHOD = Late
CONFIG = {
}
ATTRIBUTES = {}
