import torch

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


METHOD = Resting()
OPTIONS = {"steps": 4, "batch_size": 8, "lr": 0.01, "save_every": 0, "eval_every": 0}
if __name__ == "__main__":
    robowb.fit(METHOD, out="own/resting", device="cpu", **OPTIONS)
