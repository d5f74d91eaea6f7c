"""LeRobot's policies, trained and played here, beside what LeRobot itself does."""

import json
import os
import shutil
import sys
from pathlib import Path

import h5py
import lerobots
import numpy as np
import pytest
import torch
from commands import call, cli, outputs, weights_of
from lerobots import ACT, DIFFUSION, in_its_own_loop, in_our_loop, options_of
from policies import Chunks, demonstrations
from recordings import TOP, WRIST
from robots import observation
from safetensors.torch import load_file

import robowb
from robowb.methods.lerobot import LeRobot

QUICK = {"device": "cpu", "threads": 1, "steps": 3, "batch_size": 4, "log_every": 1}
OF_STATES = {"data": "data", "inputs": "state", "environment_state": ["goal"], "eval_episodes": 0}


def recorded(cameras=(WRIST, TOP)):
    """A LeRobot dataset of noise, whose cameras are not in alphabetical order."""
    rng = np.random.default_rng(0)
    with h5py.File("noise.h5", "w") as file:
        file.attrs["fps"] = 10
        file["ep_len"] = [6, 9, 5]
        file["task"] = ["task 0", "task 1 an arm", "task 0"]
        file["proprio"] = rng.normal(50, 10, (20, 2)).astype(np.float32)
        file["action"] = rng.normal(-3, 2, (20, 2)).astype(np.float32)
        for camera in cameras:
            file[camera] = rng.integers(256, size=(20, 32, 64, 3), dtype=np.uint8)
    episodes = robowb.open_dataset("noise.h5", cameras=list(cameras))
    return str(episodes.convert("recorded", "lerobot", codec="png"))


class AsLeRobotDid(LeRobot):
    """With the weights, the samples and the noise that `lerobot-train` has noted."""

    def noted(self):
        return torch.load(f"{self.policy}.pt", weights_only=False)

    def build_model(self):
        model = super().build_model()
        model.policy.load_state_dict(self.noted()["start"])
        return model

    def indices(self, size, step):
        rows = self.train_data().take(range(size))["index"].tolist()
        return [rows.index(row) for row in self.noted()["batches"][step.number]["index"].tolist()]

    def loss(self, model, batch, step):
        torch.manual_seed(step.number)
        return super().loss(model, batch, step)


def check_same_as_lerobot(name, options, data, steps):
    method = AsLeRobotDid(policy=name, policy_options=options, data=data)
    noted = method.noted()
    run = robowb.fit(method, **QUICK | {"steps": steps})
    assert [row["loss"] for row in run.rows("train")] == pytest.approx(noted["losses"], rel=1e-4)

    method.resolve({})
    model = run.load()
    step = robowb.Step(0, steps, 4, 0, torch.device("cpu"))
    samples = method.train_data()
    ours = model.preprocessed(samples.take(method.indices(len(samples), step)))
    for key, theirs in noted["batches"][0].items():
        if key.startswith(("observation", "action")):
            assert torch.equal(ours[key], theirs), (name, key)
    assert ours["task"] == noted["batches"][0]["task"]

    # The same optimiser, schedule and clipping have moved the weights the same way.
    folder = f"{name}/checkpoints/last/pretrained_model"
    weights = model.policy.state_dict()
    theirs = {k: v for k, v in load_file(f"{folder}/model.safetensors").items() if v.ndim > 1}
    moved = sum((v - noted["start"][k]).float().abs().sum() for k, v in theirs.items())
    assert sum((v - weights[k]).float().abs().sum() for k, v in theirs.items()) < 0.01 * moved

    seen = [observation(step) for step in range(7)]
    if len(model.policy.config.image_features) == 1:
        seen = [own | {"images": {TOP: own["images"][TOP]}} for own in seen]
    wanted = in_its_own_loop(folder, seen)
    np.testing.assert_array_equal(in_our_loop(robowb.load_policy(folder), seen), wanted)

    policy = robowb.load_policy(run)
    exported = policy.save_pretrained(f"{name}_export")
    assert json.loads((exported / "config.json").read_text())["type"] == name
    np.testing.assert_array_equal(in_our_loop(policy, seen), in_its_own_loop(exported, seen))


def test_batches_losses_updates_and_actions_are_those_of_lerobot():
    data = recorded()
    policies = {name: options_of(name) for name in ("act", "diffusion", "smolvla")}
    policies["diffusion"] = DIFFUSION | {"use_separate_rgb_encoder_per_camera": False}
    lerobots.trained_by_lerobot(data, policies, 3)
    for name, options in policies.items():
        check_same_as_lerobot(name, options, data, 3)


@pytest.mark.exhaustive
def test_vq_bet_is_lerobots_in_both_its_stages_and_resumes_between_them():
    data = recorded([TOP])
    lerobots.trained_by_lerobot(data, {"vqbet": lerobots.VQBET}, 5)
    check_same_as_lerobot("vqbet", lerobots.VQBET, data, 5)

    method = LeRobot(policy="vqbet", policy_options=lerobots.VQBET, data=data)
    whole = robowb.fit(method, out="whole", **QUICK | {"steps": 5, "save_every": 1})
    for step in (1, 3):
        assert weights_of(whole.resume(step=step, out=f"from{step}")) == weights_of(whole)


def test_diffusion_policy_is_not_a_step_out_of_line():
    """Its chunk starts a step before the present. A perfect network gives the recorded actions."""
    demonstrations()
    method = LeRobot(policy="diffusion", policy_options=DIFFUSION, **OF_STATES)
    run = robowb.fit(method, **QUICK | {"steps": 2})
    model = run.load()
    method.resolve({})
    samples = method.train_data()
    chunks = iter([0, 3])
    model.policy.diffusion.conditional_sample = lambda *_, **__: model.preprocessed(
        samples.take([next(chunks)])
    )["action"]
    policy = method.build_policy(model, *samples.policy_specs(), None, None)
    episode = method.training[0]
    played = [policy.select_action({"state": [0, 0], "goal": [0, 0]}) for _ in range(6)]
    np.testing.assert_allclose(played, episode.action[:6], atol=1e-5)


def actions_of(policy, **how):
    env = robowb.make_env("two_room", cameras=[], max_steps=7)
    # One episode is solved at once, and so leaves its batch early.
    starts = [{"state": [30 + 9 * n, 100, 30 if n == 0 else 200, 100]} for n in range(5)]
    found = robowb.roll_out(env, policy, starts=starts, controls=False, videos=0, **how)
    assert len({len(own) for own in found.actions}) > 1
    return [np.array(own).tolist() for own in found.actions]


@pytest.mark.parametrize(
    "name, options",
    [
        ("act", ACT),
        ("act", ACT | {"n_action_steps": 1, "temporal_ensemble_coeff": 0.1}),
        ("diffusion", DIFFUSION),
    ],
)
def test_every_episode_gets_its_own_actions_however_episodes_are_batched(name, options):
    from lerobot.policies import get_policy_class

    demonstrations()
    run = robowb.fit(LeRobot(policy=name, policy_options=options, **OF_STATES), **QUICK)
    folder = robowb.load_policy(run).save_pretrained("folder")
    alone = actions_of(robowb.load_policy(run), batch_size=1)
    assert alone[1] != alone[2]
    as_it_is = get_policy_class(name).from_pretrained(folder)
    for policy in (robowb.load_policy(folder), as_it_is, as_it_is.select_action):
        assert actions_of(policy, batch_size=3) == alone


def test_a_policy_of_lerobots_is_matched_to_the_simulator():
    from nbs.examples import small_act

    with pytest.raises(robowb.BadInput, match=r"3 numbers as 'observation\.environment_state'"):
        robowb.roll_out("pusht", small_act())
    with pytest.raises(robowb.BadInput, match="go from 16 to 496"):
        robowb.roll_out(robowb.make_env("pusht", actions="relative"), small_act())


@pytest.mark.exhaustive
def test_a_run_ends_on_the_same_bits_on_two_ranks_and_after_a_stop():
    demonstrations()
    method = LeRobot(policy="diffusion", policy_options=DIFFUSION, **OF_STATES)
    how = QUICK | {"steps": 4, "save_every": 2, "shards": 2, "deterministic": True, "ema": 0.9}
    whole = robowb.fit(method, out="whole", nproc=2, **how)
    assert weights_of(whole.resume(step=2, out="branch", nproc=1)) == weights_of(whole)
    with pytest.raises(robowb.BadInput, match="changes the schedule"):
        whole.resume(steps=8)


def test_fine_tuning_takes_the_weights_and_lora_leaves_them():
    data = recorded()
    method = LeRobot(policy="smolvla", policy_options=options_of("smolvla"), data=data)
    base = robowb.load_policy(robowb.fit(method, **QUICK)).save_pretrained("base")
    weights = load_file(base / "model.safetensors")

    tuning = {"policy": "base", "data": data, "cameras": [TOP], "episodes": 2}
    whole = robowb.fit(LeRobot(**tuning), **QUICK)
    first = whole.load(0).policy.state_dict()
    assert all(torch.equal(first[name], weights[name]) for name in weights)
    # The scales are those of the new training episodes.
    scales = [
        own.postprocessor.steps[0].stats["action"]["mean"]
        for own in (whole.load().with_processors(), robowb.load_policy(base).parts)
    ]
    assert not np.allclose(*scales)

    adapted = robowb.fit(LeRobot(lora=2, **tuning), **QUICK | {"lr": 0.05})
    trained = [k for k, v in adapted.load().named_parameters() if v.requires_grad]
    assert trained and all("lora" in name for name in trained)
    policy = robowb.load_policy(adapted)
    merged = policy.save_pretrained("merged")
    seen = [{**own, "images": {TOP: own["images"][TOP]}} for own in map(observation, range(2))]
    wanted = in_our_loop(policy, seen)
    assert abs(wanted - in_our_loop(robowb.load_policy(adapted, step=0), seen)).max() > 0.1
    shutil.rmtree(base)
    np.testing.assert_allclose(in_its_own_loop(merged, seen), wanted, atol=0.02)


@pytest.mark.parametrize(
    "config, advice",
    [
        ({"policy": "difusion"}, "Did you mean 'diffusion'"),
        ({"policy_options": {"chunk_sise": 3}}, "Did you mean 'chunk_size'"),
        ({"policy_options": {"device": "cuda"}}, "Set fit's device"),
        ({"lora": 4}, "LoRA adapts pretrained weights"),
        ({"policy": "./nothing"}, "There is no folder"),
        ({"policy_options": ACT, "environment_state": None}, "as environment_state"),
        ({"policy": "diffusion", "policy_options": DIFFUSION, "ensemble": 0.1}, "no temporal"),
        ({"policy_options": ACT, "execute": 9}, "a chunk has 4"),
    ],
)
def test_a_slip_is_refused_before_any_training(config, advice):
    demonstrations()
    with pytest.raises(robowb.BadInput, match=advice):
        robowb.fit(LeRobot(**OF_STATES | config), out="run", **QUICK)
    assert not Path("run/manifest.json").exists() or not robowb.Run("run").rows("train")


@pytest.mark.exhaustive
def test_the_notebook_takes_single_fields_and_its_report_has_the_scores():
    words = ["-p", "preset", "smoke", "-p", "env.max_steps", 200, "-p", "episodes", 1]
    cli("run", "lerobot", "--out", "run", *words, "-p", "policy.chunk_size", 9)
    assert not [out for out in outputs("run/notebook.ipynb") if "Warning" in out.get("text", "")]
    run = robowb.Run("run")
    assert run.load().policy.config.chunk_size == 9 and run.result["metrics"]["mean_length"] == 200
    again = cli("eval", "run", "-p", "execute", 2, "-p", "eval_episodes", 1, "--json")
    assert json.loads(again.stdout)["metrics"]["mean_length"] == 200
    cli("report", "run")
    assert "LeRobot's policies" in Path("run/report.html").read_text().replace("&#39;", "'")


@pytest.mark.exhaustive
def test_a_sweep_varies_one_field_and_a_plugins_policy_trains(monkeypatch):
    fixed = {"preset": "smoke", "eval_episodes": 0, "hold_out": True, "policy.dropout": 0}
    grid = {"policy.chunk_size": [8, 9]}
    found = robowb.sweep(notebook="lerobot", grid=grid, parameters=fixed, out="sweep")
    assert found.runs["group"].tolist() == ["policy.chunk_size=8", "policy.chunk_size=9"]
    assert "policy_" not in "".join(found.runs["note"])
    model = robowb.Run("sweep/policy.chunk_size=9").load()
    assert (model.policy.config.chunk_size, model.policy.config.dropout) == (9, 0)

    (name := Path("plugins/lerobot_policy_plain-1.dist-info")).mkdir(parents=True)
    (name / "METADATA").write_text("Name: lerobot_policy_plain\nVersion: 1\n")
    Path("plugins/lerobot_policy_plain.py").write_text(PLUGIN)
    monkeypatch.setenv("PYTHONPATH", str(name.parent.absolute()), prepend=os.pathsep)
    words = ["-p", "preset", "smoke", "-p", "inputs", "state", "-p", "policy", "plain"]
    cli("run", "lerobot", "--out", "plain", *words)
    assert robowb.Run("plain").manifest["model"]["parameters"] == 6


PLUGIN = """
from dataclasses import dataclass, field
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.optim import SGDConfig
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.processor import make_default_pre_post_processors

@PreTrainedConfig.register_subclass("plain")
@dataclass
class PlainConfig(PreTrainedConfig):
    normalization_mapping: dict = field(default_factory=dict)
    observation_delta_indices = action_delta_indices = reward_delta_indices = None
    def get_optimizer_preset(self): return SGDConfig(lr=1e-7)
    def get_scheduler_preset(self): return None
    def validate_features(self): pass

class PlainPolicy(PreTrainedPolicy):
    config_class, name = PlainConfig, "plain"
    def __init__(self, config, **_):
        super().__init__(config)
        self.net = torch.nn.Linear(2, 2)
    def select_action(self, batch): return self.net(batch["observation.state"])
    predict_action_chunk = select_action
    def forward(self, batch):
        return (self.select_action(batch) - batch["action"]).abs().mean(), None
    def get_optim_params(self): return self.parameters()
    def reset(self): pass

def make_plain_pre_post_processors(config, dataset_stats=None):
    return make_default_pre_post_processors(config, dataset_stats)
"""

WITHOUT = """
import sys
class Missing:
    def find_spec(self, name, *_):
        if name == "lerobot":
            raise ModuleNotFoundError("No module named 'lerobot'", name=name)
sys.meta_path.insert(0, Missing())
"""


def test_without_the_extra_its_commands_say_how_to_install_it_and_the_others_work(monkeypatch):
    demonstrations()
    robowb.load_policy(robowb.fit(Chunks(), out="run", **QUICK)).save_pretrained("ours")
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text('{"type": "act"}')
    Path("without").mkdir()
    Path("without/sitecustomize.py").write_text(WITHOUT)
    monkeypatch.setenv("PYTHONPATH", str(Path("without").absolute()), prepend=os.pathsep)
    script = """
from robowb.cli import run_command
play = "--env two_room -p max_steps 3 --episodes 2 --out played"
for words in ["run lerobot", "export run --out new", f"rollout theirs {play}"]:
    assert run_command(words.split()) == 2
assert run_command(f"rollout run ours {play}".split()) == 0
"""
    assert call(sys.executable, "-c", script).stderr.count("make setup EXTRAS=lerobot") == 3
    assert not Path("new").exists()


@pytest.mark.gpu
def test_a_policy_trains_and_acts_on_a_gpu():
    data = recorded()
    method = LeRobot(policy="act", policy_options=ACT, data=data, hold_out=True)
    run = robowb.fit(method, **QUICK | {"device": "cuda"})
    seen = [observation(step) for step in range(4)]
    on_gpu, on_cpu = (in_our_loop(robowb.load_policy(run, device=d), seen) for d in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.02)
