"""A small experiment as a script, which the tests edit as a user edits a notebook."""

import itertools
import linecache
import runpy
import sys
from pathlib import Path

import h5py

import robowb

BRIEF = {"steps": 6, "batch_size": 8, "lr": 0.1, "eval_every": 0, "save_every": 0, "device": "cpu"}
SCRIPT = """
import json, os, random
from pathlib import Path
import h5py, numpy as np, torch, robowb

{before}

class Idea(robowb.Method):
    {body}

    def train_data(self):
        x = torch.linspace(-1, 1, 32)[:, None]
        return x, 3 * x

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, step):
        x, y = batch
        {loss}
        return (model(x) - y).square().mean() + ({decay}) * model.weight.square().sum()

    def evaluate(self, model, evaluation):
        return {{"weight": model.weight.item(), "score": {score}}}

method = Idea()
{after}
"""
_NUMBERS = itertools.count()


def idea(decay="0", before="", body="pass", loss="pass", score="0", after=""):
    """The method of the script with these parts, as a fresh kernel would have it."""
    for name, module in list(sys.modules.items()):
        if Path(getattr(module, "__dict__", {}).get("__file__") or "/").parent == Path.cwd():
            del sys.modules[name]
    linecache.checkcache()
    body, loss = body.replace("\n", "\n    "), loss.replace("\n", "\n        ")
    path = Path(f"cell_{next(_NUMBERS)}.py").absolute()
    parts = {"decay": decay, "before": before, "body": body, "loss": loss}
    path.write_text(SCRIPT.format(**parts, score=score, after=after))
    return runpy.run_path(str(path), run_name="__main__")["method"]


def fit(method, **options):
    return robowb.fit(method, **BRIEF | options)


def weight(run):
    return run.result["metrics"]["weight"]


def write_table(path, value):
    with h5py.File(path, "w") as file:
        file["decay"] = value
