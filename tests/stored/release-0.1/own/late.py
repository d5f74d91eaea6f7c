import torch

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


METHOD = Late()
OPTIONS = {"steps": 4, "batch_size": 8, "lr": 0.01, "save_every": 0, "eval_every": 0}
if __name__ == "__main__":
    robowb.fit(METHOD, out="own/late", device="cpu", **OPTIONS)
