import torch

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


METHOD = Growing()
OPTIONS = {"steps": 4, "batch_size": 8, "lr": 0.1, "ema": 0.9, "save_every": 0, "eval_every": 0}
OPTIONS |= {"keep_last": 1, "device": "cpu", "threads": 1}
