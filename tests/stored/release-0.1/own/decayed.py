import torch

import robowb
from robowb.methods.babyai import BabyAI


class Decayed(BabyAI):
    decay: float = 0.01

    def build_optimizer(self, model, lr):
        return torch.optim.SGD(model.parameters(), lr, weight_decay=self.decay)


METHOD = Decayed(preset="smoke", episodes=8, eval_episodes=2, width=2, hidden_layers=1)
OPTIONS = {"steps": 4, "save_every": 0, "eval_every": 0, "keep_last": 1}
if __name__ == "__main__":
    robowb.fit(METHOD, out="own/decayed", device="cpu", **OPTIONS)
