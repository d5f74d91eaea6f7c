"""Store a tiny example of everything that robowb writes in a new folder of tests/stored/.

Run it once for each release that changes a format, and never change a folder that it has made.
"""

import json
import os
import runpy
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import nbformat
import numpy as np
from fixture_scrubbing import scrub
from fixture_values import READINGS, observed, of_training
from nbformat import v4

import robowb
from robowb.cli import run_command
from robowb.envs.journal import Journal
from robowb.methods.babyai import BabyAI
from robowb.methods.cte import CTE
from robowb.methods.imitation import Imitation
from robowb.methods.lerobot import LeRobot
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


options = {"lr": lr, "save_every": 0, "eval_every": 0, "device": "cpu"}
robowb.fit(Line(), out=out, seed=seed, steps=steps, **options)
"""
HELPER = """\
def error(predicted, wanted):
    return (predicted - wanted).square().mean()
"""
# It has a module, an array, an input file, state on `self`, edited data, and rounds of episodes.
DAGGER = """\
from pathlib import Path

import torch
from stored_helper import error

import robowb

GAINS = 1 - torch.arange(200.0) / 256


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


METHOD = Dagger()
"""
GROWING = """\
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
"""
OPTIONS = """\
OPTIONS = {"steps": 4, "batch_size": 8, "lr": 0.1, "ema": 0.9, "save_every": 0, "eval_every": 0}
OPTIONS |= {"keep_last": 1, "device": "cpu", "threads": 1}
"""
BRIEFLY: dict[str, Any] = {"steps": 2, "eval_every": 0, "keep_last": 1, "device": "cpu"}
SMALL: dict[str, Any] = {"preset": "smoke", "data": "dataset"}
# Whatever is not part of a format, or can be made again.
LEFT_OUT = (
    *("*.lock*", ".cores-*", "__pycache__", "logs", "notebook.ipynb", "report.html", "exports"),
    *("*.gif", "*.mp4", "*.png", "scratch"),
)


def command(line: str, code: int = 0) -> None:
    if (ended := run_command(line.split())) != code:
        raise SystemExit(f"`robowb {line}` has ended with {ended}.")


def sweep_and_search() -> None:
    """A notebook's sweep and search, and one of its runs, which is evaluated and packed."""
    parameters = "out = None\nseed = 0\nsteps = 4\nlr = 0.1"
    first = v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})
    nbformat.write(v4.new_notebook(cells=[first, v4.new_code_cell(CELL)]), "line.ipynb")
    both: dict[str, Any] = {"notebook": "line.ipynb", "metric": "-error", "jobs": 1}
    robowb.sweep(**both, grid={"seed": range(3)}, out="sweep")
    robowb.sweep(**both, search={"lr": [0.05, 0.2]}, trials=2, grid={"seed": [0]}, out="search")
    shutil.copytree("sweep/seed=0", "run", ignore=shutil.ignore_patterns(".job.json"))
    robowb.Run("run").evaluate_all()
    command("pack run --out scratch/pack.zip")
    with zipfile.ZipFile("scratch/pack.zip") as whole, zipfile.ZipFile("pack.zip", "w") as small:
        for member in whole.infolist():
            if not any(map(Path(member.filename).match, LEFT_OUT)):
                small.writestr(member, whole.read(member))


def train_own() -> dict[str, Any]:
    """Runs of scripts. Returns where each comes to if it has one more step from the start."""
    Path("own").mkdir()
    Path("own/weight.txt").write_text("2\n")
    Path("own/stored_helper.py").write_text(HELPER)
    sys.path.insert(0, os.path.abspath("own"))
    longer = {}
    for name, source in {"dagger": DAGGER, "growing": GROWING}.items():
        (script := Path(f"own/{name}.py").absolute()).write_text(source + OPTIONS)
        found = runpy.run_path(str(script), run_name="__main__")
        method, options = found["METHOD"], found["OPTIONS"]
        robowb.fit(method, out=f"own/{name}", **options)
        run = robowb.fit(method, out=f"scratch/{name}", **options | {"steps": 5})
        longer[name] = of_training(run)
    return longer


def train_shipped() -> None:
    widths = dict.fromkeys(["encoder", "embedding", "projector", "predictor", "head", "mlp"], 4)
    sizes: dict[str, Any] = {f"{name}_width": width for name, width in widths.items()}
    act = {"dim_model": 4, "dim_feedforward": 4, "n_heads": 1, "n_encoder_layers": 1}
    act |= {"use_vae": False, "chunk_size": 4, "n_action_steps": 2}
    methods = {
        "babyai": BabyAI(preset="smoke", episodes=8, eval_episodes=2, width=2, hidden_layers=1),
        "world_model": WorldModel(
            **SMALL, **sizes, size=8, encoder_layers=1, predictor_layers=1, heads=2, pairs=1
        ),
        "prise-1": Pretrain(**SMALL, width=4, hidden_width=4, mlp_width=4, heads=1),
        "imitation": Imitation(**SMALL, width=4, channels=4, size=8, chunk=4, execute=2),
        "lerobot": LeRobot(
            **SMALL, inputs="state", environment_state=["goal"], policy_options=act, eval_episodes=0
        ),
    }
    for name, method in methods.items():
        robowb.fit(method, out=f"methods/{name}", **BRIEFLY)
    learn_vocabulary("methods/prise-1")
    adapt = Adapt(preset="smoke", pretrained="methods/prise-1")
    robowb.fit(adapt, out="methods/prise-3", **BRIEFLY)


def export() -> None:
    """Each kind of export. The runs of the VLA and of the transition encoder are too large."""
    vla = VLA(
        **SMALL,
        architecture="tinyvla",
        image_size=16,
        lm_layers=1,
        width=4,
        heads=1,
        head_layers=1,
        eval_episodes=0,
    )
    robowb.fit(vla, out="scratch/vla", **BRIEFLY)
    for run in ("own/dagger", "methods/imitation", "methods/lerobot", "scratch/vla"):
        command(f"export {run} --out policies/{Path(run).name}")
    world_model: Any = robowb.Run("methods/world_model").load()
    world_model.save_pretrained("policies/world_model")
    cte = CTE(**SMALL, size=16, width=4, code_width=4, layers=1, heads=1, grid=[1, 1])
    encoder: Any = robowb.fit(cte, out="scratch/cte", **BRIEFLY).load()
    encoder.export(robowb.open_dataset("dataset").select([0]), "codes.parquet")


def _with_pause(values: Any) -> Any:
    return values[[0, 1, *[2] * 16, 18, 19, 20]]


def convert_edited() -> None:
    """Two episodes in each format, which are relabelled, resampled and cut at a pause."""
    episodes = robowb.open_dataset("dataset").select([0, 1]).resample(5, "mean")
    edited = (
        episodes.relabel({0: "wander", 1: "stroll"})
        .derive("speed", lambda episode: np.abs(episode.action))
        .derive("state", lambda episode: _with_pause(episode.state))
        .derive("action", lambda episode: _with_pause(episode.action))
        .trim_idle()
    )
    for to in ("hdf5", "lerobot", "webdataset"):
        edited.convert(f"edited/{to}", to, size=8)


def play() -> None:
    """A folder of rollouts, one that was interrupted after its batch, and unfinished trials."""
    rollout = "rollout own/dagger --env two_room -p max_steps 6 --episodes 2 --out"
    command(f"{rollout} played")
    write = Journal.write

    def write_and_stop(journal: Journal, name: str, trials: Any) -> None:
        write(journal, name, trials)
        if name == "dagger":
            raise KeyboardInterrupt

    with mock.patch.object(Journal, "write", write_and_stop):
        command(f"{rollout} interrupted", code=75)

    solved, failed, repeated = ["", "y", ""], ["", "n", "0.5", "slipped"], ["", "r"]
    answers = [*solved, *repeated, *failed, *solved, *solved, *failed, "end"]
    with mock.patch("builtins.input", side_effect=answers):
        command("trials own/dagger methods/imitation --starts 3 --out trials")


def main(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(project := Path(folder).resolve())
        os.environ["ROBOWB_CACHE_DIR"] = str(project / "cache")
        os.environ["XDG_STATE_HOME"] = str(project / "scratch/state")
        env = robowb.make_env("two_room", size=16, max_steps=40)
        robowb.collect(env, 6, "dataset", policy="explore")
        longer = train_own()
        train_shipped()
        os.environ["ROBOWB_CACHE_DIR"] = str(project / "scratch/cache")
        export()
        convert_edited()
        play()
        sweep_and_search()
        values = {name: read() for name, read in READINGS.items()} | {"longer": longer}
        os.environ["ROBOWB_CACHE_DIR"] = str(project / "cache")
        for name, content in {"expected": observed(), "values": values}.items():
            Path(f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
        shutil.copytree(project, target, ignore=shutil.ignore_patterns(*LEFT_OUT))
    scrub(target, project)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
