# The method of this run, as it was at the launch. Format 2.
# robowb provides imported(), stored_array(), with_attributes() and not_stored().
from __future__ import annotations

__import__('torch.nn')
import robowb

class Dagger(robowb.Method):
    round_steps: int = 3

    def prepare(self):
        self.weight = float(Path("own/weight.txt").read_text())
        self.average = torch.zeros(())

    def train_data(self):
        episodes = robowb.open_dataset("dataset", cameras=[]).select([0, 1]).relabel("go")
        return robowb.Windows(episodes, chunk=2, normalize="standard")

    def build_model(self):
        return torch.nn.Linear(self.policy_spec.state_width, 4)

    def predict_actions(self, model, batch):
        return model(batch["state"].flatten(1)).unflatten(1, (2, 2))

    def loss(self, model, batch, step):
        found = error(self.predict_actions(model, batch), batch["action"])
        return self.weight * GAINS[step.number].item() * found + self.average.item()

    def after_step(self, model, step):
        self.average = 0.5 * self.average + 0.5 * step.values["loss"]

    def more_data(self, model, evaluation):
        env = robowb.make_env("two_room", cameras=[], max_steps=6)
        return robowb.collect(env, 1, policy=evaluation.policy(), label=True, seed=100)

from pathlib import Path
import torch
from stored_helper import error
GAINS = stored_array('91b23247541d56e5')

METHOD = Dagger
CONFIG = {
    'round_steps': 3,
}
ATTRIBUTES = {}
OBJECTS = {}
