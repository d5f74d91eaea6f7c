"""Exported policies, without their run and their data, here and under LeRobot's commands."""

import json
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import call, cli, started, wait_until
from lerobots import TOOLS, on_the_robot, played_by_us, with_room
from policies import Chunks, demonstrations
from recordings import TOP, WRIST, record
from robots import observation
from torch import nn

import robowb
from robowb.runs import trust

QUICK = {"device": "cpu", "threads": 1, "steps": 2, "eval_every": 0}


class Stacking(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Linear(width, 6)
        self.squash = lambda values: values.tanh()

    def forward(self, batch):
        means = [own.float().mean((1, 2, 3, 4))[:, None] for own in batch["images"].values()]
        return self.net(torch.cat([*means, batch["state"][:, -1]], 1)).unflatten(1, (3, 2))


class FromItsData(robowb.Method):
    """It takes a width from its data, and relies on the order of its cameras."""

    def train_data(self):
        episodes = robowb.open_dataset("arm", cameras=[WRIST, TOP])
        self.windows = robowb.Windows(episodes, chunk=3, size=8, normalize="standard")
        return self.windows

    def build_model(self):
        return Stacking(2 + self.windows[0]["state"].shape[-1])

    def predict_actions(self, model, batch):
        return model(batch)

    def loss(self, model, batch, step):
        return (model(batch) - batch["action"]).square().mean()

    def evaluate(self, model, evaluation):
        return {"action": evaluation.policy().select_action(observation())[0]}


def test_a_policy_that_needed_its_data_runs_in_a_new_process_without_it():
    record("arm", {0: 6, 1: 5}, cameras=(TOP, WRIST), codec="png")
    run = robowb.fit(FromItsData(), out="run", **QUICK)
    wanted = run.result["metrics"]["action"]
    assert robowb.load_policy(run).select_action(observation())[0] == wanted
    done = cli("export", "run", "--out", "folder", "--camera", f"{TOP}=front")
    assert "lerobot-policy-server" not in done.stderr
    inputs = json.loads(Path("folder/config.json").read_text())["input_features"]
    assert list(inputs) == [WRIST, "observation.images.front", "observation.state"]
    assert "replaces nothing" in cli("export", "run", "--out", "folder", code=2).stderr
    weights = [*Path("run").rglob("*.safetensors"), *Path("folder").rglob("*.safetensors")]
    assert {own.stat().st_mode for own in weights} == {Path("folder/config.json").stat().st_mode}
    for name in ("run", "arm"):
        shutil.rmtree(name)
    script = "import robowb, robots\n"
    script += "print(float(robowb.load_policy('folder').select_action(robots.observation())[0]))"
    assert float(call(sys.executable, "-c", script).stdout) == wanted


class ReadsItsData(FromItsData):
    def predict_actions(self, model, batch):
        return model(batch) * len(self.windows)


def test_a_policy_that_cannot_stand_alone_is_refused_and_leaves_nothing():
    record("arm", {0: 6, 1: 5}, cameras=(TOP, WRIST), codec="png")
    policy = robowb.load_policy(robowb.fit(ReadsItsData(), out="run", **QUICK))
    with pytest.raises(robowb.BadInput, match="reads its dataset while it acts"):
        policy.save_pretrained("out/folder")
    assert not list(Path("out").iterdir())
    with pytest.raises(robowb.BadInput, match=r"load_policy\(run\)"):
        robowb.Policy(print).save_pretrained("out/folder")


def test_somebody_elses_export_needs_consent_here_and_in_lerobot(monkeypatch, tmp_path):
    from lerobot.configs.policies import PreTrainedConfig

    from robowb.experiment.lerobot_plugin import RobowbPolicy

    demonstrations()
    robowb.fit(Chunks(), out="run", **QUICK)
    said = cli("export", "run", "--out", "folder", "--ensemble", "true").stderr
    assert "except for lerobot-policy-server" in said and "history" in said
    assert robowb.load_policy("folder").ensemble == 0.01

    agreed = PreTrainedConfig.from_pretrained("folder", trust_remote_code=True)
    for number, (refused, allowed) in enumerate(
        [
            (
                lambda: robowb.load_policy("folder"),
                lambda: robowb.load_policy("folder", trust=True),
            ),
            (
                lambda: RobowbPolicy.from_pretrained("folder"),
                lambda: RobowbPolicy.from_pretrained("folder", config=agreed),
            ),
        ]
    ):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / f"account{number}"))
        monkeypatch.setattr(trust, "_KNOWN", set())
        with pytest.raises(robowb.BadInput, match="trust_remote_code=true"):
            refused()
        allowed()

    record = Path("folder/robowb.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    with pytest.raises(robowb.BadInput, match="Upgrade robowb"):
        robowb.load_policy("folder")


class Present(robowb.Method):
    """A policy without a history, as the policy server needs it."""

    def train_data(self):
        episodes = robowb.open_dataset("data", state="goal")
        return robowb.Windows(episodes, chunk=4, size=8, normalize="standard")

    def build_model(self):
        return nn.Linear(3 * 8 * 8 + 2, 8)

    def predict_actions(self, model, batch):
        seen = [batch["images"]["pixels"].flatten(1) / 255, batch["state"].flatten(1)]
        return model(torch.cat(seen, 1)).unflatten(1, (4, 2))

    def loss(self, model, batch, step):
        return (self.predict_actions(model, batch) - batch["action"]).square().mean()


@pytest.mark.exhaustive
def test_a_policy_without_history_runs_through_the_policy_server(monkeypatch):
    with_room(monkeypatch)
    demonstrations()
    policy = robowb.load_policy(robowb.fit(Present(), **QUICK), execute=2)
    policy.save_pretrained("folder", cameras={"pixels": "top"})
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp/127.0.0.1:{probe.getsockname()[1]}"
    joints = {"shape": [2], "dtype": "float32", "names": ["x.pos", "y.pos"], "semantics": "room"}
    camera = {"shape": [64, 64, 3], "dtype": "uint8", "kind": "rgb", "semantics": "room"}
    server = {
        "deployment": "room",
        "semantics": "room",
        "model": {"repo_or_path": "folder", "device": "cpu"},
        "execution": {"action_fps": 10},
        "zenoh": {"listen_endpoints": [address]},
        "features": [
            joints | {"name": "observation.state"},
            camera | {"name": "observation.images.top"},
        ],
        "action_feature": joints | {"name": "action"},
    }
    Path("server.yaml").write_text(json.dumps(server))
    with started(TOOLS / "lerobot-policy-server", "--config_path=server.yaml") as command:
        said = []
        wait_until(
            lambda: said.append(command.stdout.readline()) or "warmed" in said[-1] or not said[-1]
        )
        assert said[-1], "".join(said)
        remote = ["--inference.type=remote", f"--inference.endpoint={address}"]
        actions = on_the_robot(*remote, "--inference.deployment=room", "--inference.semantics=room")
        command.terminate()
    np.testing.assert_array_equal(actions[0], played_by_us(policy, 7, 1)[0])
