# The method of this run, as it was at the launch. Format 1.
# robowb provides imported(), stored_array() and not_stored() when it runs this file.
from __future__ import annotations

__import__('torch.optim')
from robowb.methods.babyai.method import BabyAI

class Decayed(BabyAI):
    decay: float = 0.01

    def build_optimizer(self, model, lr):
        return torch.optim.SGD(model.parameters(), lr, weight_decay=self.decay)

import torch

METHOD = Decayed
CONFIG = {
    'preset': 'smoke',
    'episodes': 8,
    'eval_episodes': 2,
    'width': 2,
    'hidden_layers': 1,
    'condition': 'sdil',
    'data': None,
    'level': 'BabyAI-GoToLocalS5N2-v0',
    'validation_episodes': 20,
    'epochs': None,
    'history': 1,
    'context_gain': 1.0,
    'input_scale': 0.25,
    'predictor': 'layer',
    'neutral_examples': 4096,
    'momentum': 0.9,
    'weight_decay': 0.0001,
    'model_seed': None,
    'shuffle_seed': None,
    'stage': None,
    'decay': 0.01,
}
ATTRIBUTES = {}
