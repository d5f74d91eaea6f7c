import torch

import robowb
from robowb import Term, Windows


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


METHOD = Cloning()
OPTIONS = {"steps": 4, "batch_size": 8, "lr": 0.01, "save_every": 0, "eval_every": 0}
if __name__ == "__main__":
    robowb.fit(METHOD, out="own/cloning", device="cpu", **OPTIONS)
