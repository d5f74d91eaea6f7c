"""Store tiny runs, a sweep, a dataset and its cache in a new folder of tests/stored/.

Run it once for each release that changes a format, and never change a folder that it has made.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
import torch
from nbformat import v4

import robowb
from robowb.base.files import digest, file_digest, read_json, write_json
from robowb.methods.babyai import BabyAI
from robowb.methods.cte import CTE
from robowb.methods.prise import Adapt, Pretrain, learn_vocabulary
from robowb.methods.vla import VLA
from robowb.methods.world_model import WorldModel

CELL = """\
import torch
import robowb


class Line(robowb.Method):
    slope: float = 2.0

    def train_data(self):
        x = torch.arange(16.0)[:, None] / 16
        return x, self.slope * x

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, step):
        return (model(batch[0]) - batch[1]).square().mean()

    def evaluate(self, model, evaluation):
        return {"error": abs(model.weight.item() - self.slope)}


options = {"lr": 0.1, "save_every": 0, "eval_every": 0, "device": "cpu"}
robowb.fit(Line(), out=out, seed=seed, steps=steps, **options)
"""
BRIEFLY: dict[str, Any] = {"steps": 2, "eval_every": 0, "keep_last": 1, "device": "cpu"}
# Whatever is not part of a format, or can be made again.
LEFT_OUT = (
    "*.lock*",
    "logs",
    "notebook.ipynb",
    "report.html",
    "exports",
    "*.gif",
    "*.mp4",
    "*.png",
)


def train_own() -> None:
    first = v4.new_code_cell("out = None\nseed = 0\nsteps = 4", metadata={"tags": ["parameters"]})
    nbformat.write(v4.new_notebook(cells=[first, v4.new_code_cell(CELL)]), "line.ipynb")
    robowb.sweep(notebook="line.ipynb", grid={"seed": range(3)}, metric="error", out="sweep")
    shutil.copytree("sweep/seed=0", "run", ignore=shutil.ignore_patterns(".job.json"))


def train_shipped(data: Path) -> None:
    small: dict[str, Any] = {"preset": "smoke", "data": data}
    widths = dict.fromkeys(["encoder", "embedding", "projector", "predictor", "head", "mlp"], 4)
    sizes = {f"{name}_width": width for name, width in widths.items()}
    methods = {
        "babyai": BabyAI(preset="smoke", episodes=8, eval_episodes=2, width=2, hidden_layers=1),
        "world_model": WorldModel(
            **small, **sizes, size=8, encoder_layers=1, predictor_layers=1, heads=1, pairs=1
        ),
        "cte": CTE(**small, size=16, width=4, code_width=4, layers=1, heads=1, grid=[1, 1]),
        "vla": VLA(
            **small,
            image_size=8,
            backbone="frozen",
            channels=4,
            width=8,
            latent_width=8,
            head_layers=1,
        ),
        "prise-1": Pretrain(**small, width=4, hidden_width=4, mlp_width=4, heads=1),
    }
    for name, method in methods.items():
        robowb.fit(method, out=f"methods/{name}", **BRIEFLY)
    learn_vocabulary("methods/prise-1")
    adapt = Adapt(preset="smoke", pretrained="methods/prise-1")
    robowb.fit(adapt, out="methods/prise-3", **BRIEFLY)


def observed() -> dict[str, Any]:
    """What a user gets from the stored things in the working directory."""
    found: dict[str, Any] = {}
    for path in [Path("run"), *sorted(Path("methods").iterdir())]:
        run = robowb.Run(path, trust=True)
        tensors = [tensor.to(torch.float64) for tensor in run.load().state_dict().values()]
        found[str(path)] = {
            "weights": digest(sorted(digest(tensor.numpy()) for tensor in tensors)),
            "rows": len(run.metrics),
            "checkpoints": run.checkpoints,
            "metrics": (run.result or {})["metrics"],
        }
    windows = robowb.Windows(robowb.open_dataset("dataset"), size=8)
    found["frames"] = digest(windows.take(range(len(windows)))["images"]["pixels"].numpy())
    found["sweep"] = robowb.compare("sweep").results["value"].tolist()
    return found


def main(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["ROBOWB_CACHE_DIR"] = str(Path(folder, "cache"))
        env = robowb.make_env("two_room", size=16, max_steps=40)
        train_own()
        train_shipped(robowb.collect(env, 6, "dataset", policy="explore").path)
        Path("expected.json").write_text(json.dumps(observed(), indent=1) + "\n")
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns(*LEFT_OUT))
    for file in target.rglob("*.json"):
        text = file.read_text().replace(folder, "/project")
        file.write_text(re.sub(r'"host": "[^"]*"', '"host": "host"', text))
    # A checkpoint's config.json has paths too.
    for file in target.rglob("checksums.json"):
        sums = read_json(file)
        sums["sha256"]["config.json"] = file_digest(file.with_name("config.json"))
        write_json(file, sums)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
