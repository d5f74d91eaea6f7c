"""A user's policy, from its run to a simulator and a control loop."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROOT, call, weights_of
from policies import Chunks, demonstrations, room
from safetensors.torch import load_file
from torch import nn

import robowb
from robowb.policy.trained import TrainedPolicy

QUICK = {"steps": 4, "batch_size": 8, "eval_every": 0, "device": "cpu", "threads": 1}


@pytest.fixture(autouse=True)
def data():
    return demonstrations()


def loop(policy, seed):
    """The actions of a plain control loop."""
    env = room(size=16)
    observation, _ = env.reset(seed=seed)
    policy.reset(seed=seed)
    actions = []
    for _ in range(6):
        actions.append(env.legal(policy.select_action(observation)))
        observation = env.step(actions[-1])[0]
    return np.array(actions)


class GlobalNoise(Chunks):
    def predict_actions(self, model, batch):
        return torch.randn(len(batch["state"]), 4, 2) / 50 + self.mean(model, batch).view(-1, 4, 2)


@pytest.mark.parametrize("method, ensemble", [(Chunks, None), (Chunks, 0.5), (GlobalNoise, None)])
def test_each_episode_has_its_own_history_queue_and_noise(method, ensemble, capsys):
    policy = robowb.load_policy(robowb.fit(method(), **QUICK), ensemble=ensemble)
    assert policy.execute == (1 if ensemble else 3)
    alone = np.array([loop(policy, seed) for seed in range(7)])
    for batch_size in (2, 7):
        played = robowb.roll_out(room(), policy, seeds=range(7), batch_size=batch_size, videos=0)
        assert np.array(played.actions) == pytest.approx(alone, abs=1e-3)
    assert "global generator" not in capsys.readouterr().err


def test_a_new_process_loads_the_policy_without_the_data_or_the_methods_module(monkeypatch):
    run = robowb.fit(Chunks(), out="run", ema=0.9, **QUICK)
    observation = {"images": {"pixels": np.full((30, 40, 3), 99, np.uint8)}, "state": [50, 60]}
    expected = robowb.load_policy(run).select_action(observation)

    shutil.rmtree("data")
    monkeypatch.setenv("ROBOWB_CACHE_DIR", "empty")
    monkeypatch.delenv("PYTHONPATH")
    script = """
import numpy as np, robowb
frame = np.full((30, 40, 3), 99, np.uint8)
print(*robowb.load_policy("run").select_action({"images": {"pixels": frame}, "state": [50, 60]}))
"""
    printed = call(sys.executable, "-c", script).stdout.split()
    assert list(map(float, printed)) == pytest.approx(expected) and not Path("empty").exists()


class Gain(Chunks):
    """Its policy depends on a number that only its data hook sets."""

    gain = 1.0

    def train_data(self):
        windows = super().train_data()
        self.gain = float(len(windows.episodes))
        return windows

    def predict_actions(self, model, batch):
        return self.gain * super().predict_actions(model, batch)


def test_a_policy_that_needs_its_data_says_so_and_finds_it_at_a_new_place():
    run = robowb.fit(Gain(), out="run", **QUICK)
    expected = loop(robowb.load_policy(run), 0)
    shutil.move("data", "moved")
    with pytest.raises(robowb.BadInput, match="new place with data=PATH"):
        robowb.load_policy(run)
    assert (loop(robowb.load_policy(run, data="moved"), 0) == expected).all()

    robowb.collect(room(size=16), 5, "other", workers=0)
    with pytest.raises(robowb.BadInput, match="does not hold the episodes"):
        run.load(data="other")


class FixedPath(robowb.Method):
    def prepare(self):
        self.episodes = robowb.open_dataset("data", cameras=[])

    def train_data(self):
        return robowb.Windows(self.episodes)

    def build_model(self):
        return nn.Linear(self.episodes[0].state.shape[1], 2)

    def loss(self, model, batch, step):
        return model(batch["state"]).square().mean()


def test_a_path_in_the_code_is_found_at_its_new_place_too():
    run = robowb.fit(FixedPath(), out="run", **QUICK)
    weight = run.load().weight
    shutil.move("data", "moved")
    for place in ("moved", {"data": "moved"}):
        assert torch.equal(run.load(data=place).weight, weight)
    with pytest.raises(robowb.BadInput, match="has no policy"):
        robowb.load_policy(run, data="moved")


class Elsewhere(Chunks):
    env: str = "two_room"
    options: dict | None = None

    def evaluate(self, model, evaluation):
        if not evaluation.final:
            return {}
        env = robowb.make_env(self.env, **self.options or {})
        return robowb.roll_out(env, evaluation.policy(), evaluation).metrics


@pytest.mark.parametrize(
    "env, options, advice",
    [
        ("two_room", {"size": 8}, "recorded at 16x16, and two_room draws pixels at 8x8"),
        ("two_room", {"cameras": []}, "the cameras pixels, and two_room draws none"),
        ("pusht", {}, "actions go from -1 to 1, and those of pusht from 0 to 512"),
        ("tabletop", {"cameras": "overhead"}, "actions have 2 dimensions, and those of tabletop"),
    ],
)
def test_a_simulator_that_does_not_fit_is_refused_before_the_first_step(env, options, advice):
    with pytest.raises(robowb.BadInput, match=advice):
        robowb.fit(Elsewhere(env=env, options=options), out="run", **QUICK)
    assert not robowb.Run("run").rows("train")


def test_target_positions_are_refused_in_a_simulator_of_velocities():
    demonstrated = robowb.collect(robowb.make_env("pusht", cameras=[]), 1, workers=0)
    (spec,) = robowb.Windows(demonstrated).policy_specs()
    policy = TrainedPolicy(lambda _, batch: batch["state"], nn.Identity(), spec)
    for env in ("two_room", robowb.make_env("pusht", actions="relative")):
        with pytest.raises(robowb.BadInput, match=r"actions go from \d+.* from -1 to 1"):
            robowb.roll_out(env, policy)


def test_velocities_that_are_made_relative_to_a_position_get_a_warning(capsys):
    shutil.copytree("data", "velocities")
    robowb.Windows(robowb.open_dataset("velocities"), relative=True, normalize="standard")
    assert "If they are not target positions" in capsys.readouterr().err


def test_another_rate_or_state_is_refused_with_both_sides():
    for how, advice in [
        ({"fps": 30}, "at 30 Hz, and two_room steps at 10 Hz"),
        (
            {"state": "sim_state"},
            r"had in sim_state \(\d+\). The observation has goal \(2\), state",
        ),
    ]:
        (spec,) = robowb.Windows(robowb.open_dataset("data", **how)).policy_specs()
        policy = TrainedPolicy(lambda _, batch: batch["state"][..., :2], nn.Identity(), spec)
        with pytest.raises(robowb.BadInput, match=advice):
            robowb.roll_out("two_room", policy)


class Plain(Chunks):
    drawn: int = 16
    how: str = "looks"

    def evaluate(self, model, evaluation):
        def looks(batch):
            return batch["images"]["pixels"][:, -1, 0, 0, :2] / 255

        ways = {"blind": lambda batch: batch["state"][:, -1], "prepares": robowb.Policy(looks)}
        policy = ways.get(self.how, looks)
        return robowb.roll_out(room(size=self.drawn), policy, evaluation, episodes=2).metrics


@pytest.mark.parametrize("drawn", [8, 16])
def test_a_plain_function_may_not_look_at_other_images_than_those_of_training(drawn):
    with pytest.raises(robowb.BadInput, match=f"16x16 and resized to 8x8.* at {drawn}x{drawn}"):
        robowb.fit(Plain(drawn=drawn), **QUICK)


@pytest.mark.parametrize("fields", [{"size": 16}, {"how": "blind"}, {"how": "prepares"}])
def test_a_plain_function_plays_if_the_images_agree_are_unused_or_are_its_own_affair(fields):
    assert robowb.fit(Plain(**fields), **QUICK).result["metrics"]["success_episodes"] == 2


def test_a_slip_in_an_observation_is_named_and_leaves_the_episode_as_it_was():
    policy = robowb.load_policy(robowb.fit(Chunks(), **QUICK))
    frame = np.zeros((16, 16, 3), np.uint8)
    good = {"images": {"pixels": frame}, "state": [1, 2]}
    expected = policy.select_action(good)
    policy.reset(seed=0)
    for slip, advice in [
        (
            {"images": {"wrist": frame}},
            "camera 'pixels', and the observation's images have 'wrist'",
        ),
        ({"images": {"pixels": frame / 255}}, "RGB as uint8"),
        ({"images": {"pixels": frame[None]}}, "Give one frame"),
        ({"images": frame}, "Its images are a dict too"),
        ({"state": [1, 2, 3]}, r"takes 2 numbers as 'state'.* state \(3\)"),
        ({"state": [1, np.nan]}, "not finite"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            policy.select_action(good | slip)
    channels_first = {"images": {"pixels": torch.zeros(3, 16, 16, dtype=torch.uint8)}}
    assert (policy.select_action(good | channels_first | {"info": {}}) == expected).all()


class Colours(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(255.0))

    def forward(self, frames):
        return frames.float().mean((2, 3)) / self.scale


class OnFeatures(robowb.Method):
    def train_data(self):
        return robowb.Windows(robowb.open_dataset("data"), encoder=Colours())

    def build_model(self):
        return nn.ModuleDict({"encoder": Colours(), "net": nn.Linear(3, 2)})

    def predict_actions(self, model, batch):
        return model.net(batch["features"]["pixels"])

    def loss(self, model, batch, step):
        return (self.predict_actions(model, batch) - batch["action"]).square().mean()


def test_a_frozen_encoder_in_the_model_encodes_the_live_images():
    run = robowb.fit(OnFeatures(), **QUICK)
    white = {"images": {"pixels": np.full((16, 16, 3), 255, np.uint8)}}
    expected = run.load().net(torch.ones(3)).tolist()
    assert robowb.load_policy(run).select_action(white) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["vla", "prise-3"])
def test_the_vla_and_prise_act_in_a_control_loop_as_in_roll_out(name):
    policy = robowb.load_policy(ROOT / "tests/stored/release-0.1/methods" / name)
    played = robowb.roll_out(room(size=16), policy, seeds=[3, 4], controls=False, videos=0)
    assert np.array(played.actions[1]) == pytest.approx(loop(policy, 4), abs=1e-4)
    for ensemble in (True, 0.0):
        with pytest.raises(robowb.BadInput, match=r"Leave out .*ensemble"):
            robowb.load_policy(ROOT / "tests/stored/release-0.1/methods" / name, ensemble=ensemble)


class Climb(robowb.Method):
    """Under SGD with a rate of 1, its one weight is the number of steps."""

    def train_data(self):
        return torch.ones(4)

    def build_model(self):
        return nn.ParameterDict({"height": torch.zeros(())})

    def build_optimizer(self, model, lr):
        return torch.optim.SGD(model.parameters(), lr)

    def loss(self, model, batch, step):
        return -model.height

    def evaluate(self, model, evaluation):
        return {"height": model.height.item()}


def test_the_average_is_evaluated_loaded_and_stored_and_training_goes_on_from_the_weights():
    run = robowb.fit(Climb(), out="run", steps=40, lr=1, ema=0.5, device="cpu")
    # The average of a ramp lags by decay / (1 - decay) steps.
    file = load_file(run.path / "checkpoints/step_000000040/model.safetensors")
    found = [run.result["metrics"]["height"], run.evaluate()["metrics"]["height"]]
    assert [*found, run.load().height.item(), file["height"].item()] == pytest.approx([39] * 4)

    assert run.resume(steps=50).load().height.item() == pytest.approx(49)
    with pytest.raises(robowb.BadInput, match="ema"):
        run.resume(steps=60, ema=0)
    assert run.resume(steps=60, ema=0, allow_change=["ema"]).load().height == 60


class WithTarget(Climb):
    ema: float = 0.5


def test_a_methods_own_field_ema_is_not_the_option():
    method, options = robowb.configure(WithTarget, {"ema": 0.9, "steps": 3, "lr": 1})
    run = robowb.fit(method, device="cpu", **options)
    assert run.load().height == 3 and run.manifest["parameters"]["ema"] == 0.9


def test_ema_and_augmentation_resume_to_the_same_bits_on_other_ranks(monkeypatch):
    options = QUICK | {"steps": 7, "ema": 0.9, "shards": 2, "deterministic": True, "eval_every": 3}
    unbroken = robowb.fit(Chunks(), out="unbroken", nproc=1, **options)
    monkeypatch.setenv("ROBOWB_STOP_AT", "3")
    with pytest.raises(robowb.Stopped):
        robowb.fit(Chunks(), out="broken", nproc=2, **options)
    monkeypatch.delenv("ROBOWB_STOP_AT")
    assert robowb.Run("broken").status["step"] == 4
    resumed = robowb.Run("broken").resume(nproc=1)

    assert weights_of("broken") == weights_of("unbroken")
    first, second = (max(run.path.glob("checkpoints/*/optimizer.*")) for run in (unbroken, resumed))
    assert first.read_bytes() == second.read_bytes() and "ema.weights.net.bias" in load_file(first)
    assert resumed.result["metrics"] == unbroken.result["metrics"]
