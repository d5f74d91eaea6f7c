"""The vision-language-action policy, through whole runs."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import cli, curves_of, weights_of
from recordings import record
from robots import fit, observation, prepared, saved_teacher, two_robots

import robowb
from robowb.analysis.groups import group_runs
from robowb.methods.vla import VLA, plots, tables


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return two_robots(tmp_path_factory.mktemp("robots"))


@pytest.fixture
def every_kind(datasets):
    """A dataset, a glob of one and three episodes, and packs of 10 and 30 samples."""
    record("sets/small", {0: 20}, codec="png")
    record("sets/large", {0: 4, 1: 5, 2: 4}, codec="png")
    Path("sets/notes").mkdir()
    for name, lengths in {"short": {0: 5, 1: 5}, "long": {0: 15, 1: 15}}.items():
        record(name, lengths, codec="png", width=4)
        robowb.open_dataset(name).convert(f"packs/{name}", "webdataset")
    return [
        {"repo_id": "lab/arm", "root": datasets[0]["root"], "episodes": 4, "weight": 2},
        {"root_glob": "sets/*", "weight": 4, "embodiment_id": 9},
        {"wds_root": "packs", "weight": 2},
    ]


def test_every_kind_of_entry_gets_its_share_and_its_id(every_kind, capsys):
    run = fit({"steps": 4, "batch_size": 64}, datasets=every_kind)
    shares = {"arm": 4, "large": 6, "small": 2, "long": 3, "short": 1}
    for name, sixteenths in shares.items():
        drawn = np.mean([row[f"share_{name}"] for row in run.rows("train")])
        assert drawn == pytest.approx(sixteenths / 16, abs=0.01), name
    assert [robot["embodiment_id"] for robot in run.manifest["facts"]["robots"]] == [0, 9, 9, 2, 2]
    said = capsys.readouterr()
    assert (
        "small: 1 episode with 20 samples, 0 more held out, share 12.5%, id 9"
        in said.out + said.err
    )

    # The logged loss is the whole batch's, and not its last shard's.
    row = run.rows("train")[0]
    parts = sum(row[f"share_{name}"] * row[f"loss_{name}"] for name in shares)
    assert row["loss"] == pytest.approx(parts, rel=1e-5)
    assert "arm_action_error" in run.result["metrics"]
    assert "small_action_error" not in run.result["metrics"]


def test_the_controls_of_the_action_error_are_in_the_robots_units(datasets):
    run = fit(data=datasets[1]["root"], chunk_size=1)
    split, metrics = robowb.open_dataset(datasets[1]["root"]).split(0.25), run.result["metrics"]
    (held_out,), mean = split[1], split[0].values("action").mean(0)
    # One of the three dimensions rises by 1 at each step, and the others are constant.
    assert metrics["last_crane_action_error"] == pytest.approx(1 / 3, rel=1e-3)
    expected = np.abs(held_out.action[1:] - mean).mean()
    assert metrics["mean_crane_action_error"] == pytest.approx(expected, rel=1e-4)

    images = {camera: held_out.frames()[1:] for camera in split[1].cameras}
    seen = {"images": images, "state": held_out.state[1:], "task": held_out.task}
    error = np.abs(run.load().actor().select_action(seen) - held_out.action[1:]).mean()
    assert metrics["crane_action_error"] == pytest.approx(error, rel=1e-4)
    assert metrics["shuffled_crane_action_error"] != metrics["crane_action_error"]


@pytest.mark.parametrize(
    "config, learned",
    [
        ({}, "body.ids"),
        ({"morphology": "numbers.yaml", "head": "flow"}, "body.morphology.0.weight"),
        ({"conditioning": "morph_qwen", "robot_prompts": "words.yaml"}, "body.words.1.weight"),
        ({"robot_prompts": "words.yaml"}, "readout.queries"),
        ({"use_demo_conditioning": True, "support_other_task": True}, "body.thumbnail.weight"),
        ({"vlm_native": True}, "example_token.0.weight"),
    ],
    ids=["id", "morph", "morph_text", "prompt", "demonstrations", "vlm_native"],
)
def test_each_conditioning_trains_and_acts_without_its_files(datasets, config, learned):
    Path("numbers.yaml").write_text("arm: {arm_dof: 2}\nlifter: {arm_dof: 3, payload_kg: 9}")
    Path("words.yaml").write_text("arm: An arm.\nlifter: A crane.")
    shutil.copytree(datasets[1]["root"], "crane")
    run = fit(datasets=[datasets[0], {"root": "crane", "morph_key": "lifter"}], **config)
    shutil.rmtree("crane")
    for file in Path().glob("*.yaml"):
        file.unlink()

    before, after = run.load(step=0), run.load()
    assert not torch.equal(before.slow.get_parameter(learned), after.slow.get_parameter(learned))
    assert after._robots[1].prompt == "A crane." * (config.keys() == {"robot_prompts"})
    assert after.actor("arm").select_action(observation()).shape == (2,)
    assert after.actor("crane").predict_chunk(observation()).shape == (4, 3)


def test_demonstrations_are_of_other_training_episodes_and_tasks(datasets):
    method = prepared(datasets=datasets[:1], use_demo_conditioning=True, support_other_task=True)
    model, trained = method.build_model(), method.split()["train"]["arm"]

    def episodes_of(batch):
        states = model._embodiment(None).scales["state"].restore(batch["support"]["state"])
        return states[..., 0].round().long()

    for samples in (method.train_data(), method.validation_data()):
        batch = samples.take(np.tile(np.arange(len(samples)), 20))
        # Even and odd episodes have different tasks.
        assert ((episodes_of(batch) + batch["episode"][:, None]) % 2 == 1).all()
        assert set(episodes_of(batch).ravel().tolist()) <= set(trained)
    for task in (0, 1):
        batch = model._embodiment(None).batch(observation(task=f"task {task}"))
        assert (episodes_of(batch) % 2 != task).all()


class Interrupted(VLA):
    def after_step(self, model, step):
        if step.number == 1 and os.environ.get("RANK") == "1":
            os.kill(os.getpid(), signal.SIGTERM)


def test_two_ranks_resumed_on_one_end_on_the_same_bits_across_the_start_of_staleness(datasets):
    options = {"steps": 7, "shards": 4, "batch_size": 16, "deterministic": True}
    config = {"datasets": datasets, "head": "flow", "use_demo_conditioning": True}
    config |= {"conditioning": "id", "staleness_start_step": 2}
    one = fit(options | {"out": "one"}, Interrupted, **config)
    with pytest.raises(robowb.Stopped, match="at step 3 of 7"):
        fit(options | {"out": "two", "nproc": 2}, Interrupted, **config)
    two = robowb.Run("two").resume(nproc=1)
    assert [(at["step"], at["nproc"]) for at in two.manifest["launches"]] == [(0, 2), (3, 1)]
    assert weights_of(one) == weights_of(two) and curves_of(one) == curves_of(two)
    assert [row["token_age"] > 0 for row in two.rows("train")] == [False] * 2 + [True] * 5

    # Before its start a run is the one without staleness, so one may resume into it.
    fresh = fit(options | {"out": "fresh"}, **config | {"staleness_start_step": None})
    pairs = zip(fresh.rows("train"), one.rows("train"), strict=True)
    assert [a["loss"] == b["loss"] for a, b in pairs] == [True] * 2 + [False] * 5
    assert not fresh.load().fast.age.any() and one.load().fast.age.any()


def test_stages_chain_and_distil_from_a_teacher_or_from_stored_labels(datasets, tmp_path):
    first = fit({"out": "first", "lr": 1e-2}, datasets=datasets, backbone_lr_mult=0.1)
    moved = {
        name: (weight - first.load(step=0).get_parameter(name)).abs().max().item()
        for name in ("head.out.bias", "slow.backbone.vlm.text_model.norm.weight")
        for weight in [first.load().get_parameter(name)]
    }
    # AdamW's steps are at most the rate, which is halfway down to its floor at the second.
    assert list(moved.values()) == pytest.approx([1.5125e-2, 1.5125e-3], rel=0.03)

    options = {"init_from": "first", "steps": 12, "lr": 1e-2}
    teacher = {"spatial_teacher": saved_teacher(tmp_path / "dino"), "spatial_grid": 2}
    taught = fit(options, datasets=datasets[::-1], spatial_weight=2, **teacher)
    assert taught.manifest["model"]["init_from"]["missing"] == ["student.bias", "student.weight"]
    start, *_, end = taught.rows("train")
    assert end["spatial"] < 0.8 * start["spatial"]
    assert end["loss"] == pytest.approx(end["action"] + 2 * end["spatial"])

    Path("labels").mkdir()
    for episode in robowb.open_dataset(datasets[1]["root"]):
        np.save(f"labels/episode_{episode.id:06d}.npy", np.ones((len(episode), 5, 2, 3), "f2"))
    labelled = [datasets[0], datasets[1] | {"labels": os.path.abspath("labels")}]
    method = prepared(datasets=labelled, spatial_weight=1, spatial_teacher="stored")
    batch = method.train_data().take(method.train_data().indices(0, 0, 16))
    assert torch.equal(batch["spatial_valid"], batch["source"] == 1)
    stored = fit(datasets=labelled, spatial_weight=1, spatial_teacher="stored")
    assert stored.load().student.out_channels == 5 and 0 < stored.rows("train")[0]["spatial"] < 2


def test_what_is_given_in_vain_or_would_be_lost_is_said(datasets, capsys):
    fit({"out": "both"}, datasets=datasets)
    Path("typo.yaml").write_text("arm_2: {arm_dof: 2}")
    narrow = [datasets[0] | {"morph_key": "arm2"}]
    fit({"init_from": "both"}, datasets=narrow, morphology="typo.yaml", staleness_prob=0.9)
    said = str(capsys.readouterr())
    assert "typo.yaml has none of arm2" in said and "without a staleness_start_step" in said
    assert "both was trained with max_action_dim=3. With other widths" in said


def test_canonical_actions_are_played_on_the_tabletop_beside_a_held_out_body(datasets):
    robowb.open_dataset(datasets[1]["root"]).convert("pack", "webdataset")
    options = {"tasks": ["reach"], "max_steps": 40}
    bodies = [
        {
            "collect": "tabletop",
            "options": options | {"body": body},
            "episodes": 3,
            "weight": weight,
        }
        for body, weight in [("arm3", 1), ("gripper", 0)]
    ]
    run = fit(datasets=[*bodies, {"wds_root": "pack"}], action_space="canonical", n_action_steps=4)
    robots = run.manifest["facts"]["robots"]
    assert [(robot["action_width"], robot["fps"]) for robot in robots] == [(7, 10), (7, 10), (3, 5)]
    assert not any(row["share_gripper"] for row in run.rows("train"))

    played = run.rollouts(name="gripper_reach").rows
    assert {"policy", "swapped", "age500ms", "random", "expert"} <= set(played["policy"])
    metrics = run.result["metrics"]
    assert metrics["worst_body_success"] == metrics["arm3_reach_success"]
    # The tool moves at half a metre a second at most, in the plane, and stays raised.
    scale = run.load()._embodiment("arm3").scales["action"]
    assert 0.01 < scale.scale[0] <= 0.051 and scale.center[2:].tolist() == [0, 0, 0, 0, 1]

    other = fit(datasets=datasets, conditioning="none")
    cli("report", run.path, other.path, "--out", "report.html")
    page = Path("report.html").read_text()
    assert "gripper (held out)" in page and "shuffled images" in page and "<video" in page
    assert page.count("data:image/png") >= 5
    groups = group_runs([other])
    assert repr(plots.plot_age(groups)) == repr(tables.success_table(groups)) == tables.NO_SIMULATOR


@pytest.mark.parametrize(
    "entries, config, advice",
    [
        ([{"root_glob": "nowhere/*"}], {}, "nowhere/. matches nothing"),
        ([{"wds_root": "."}], {}, "no folder with a manifest.json"),
        ([], {"max_action_dim": 2}, "action of crane has 3 dimensions, and max_action_dim is 2"),
        ([], {"max_state_dim": 1}, "max_state_dim is 1"),
        (
            [{"collect": "tabletop", "episodes": 10**6, "options": {"body": "arm4"}}],
            {"max_action_dim": 4},
            "arm4 has 5",
        ),
        ([], {"morphology": "misspelt.yaml"}, "unknown field 'reach'. Did you mean 'reach_m'"),
        ([], {"conditioning": "morph"}, "Nothing is known of the robot 'arm'"),
        ([{"root": "other", "embodiment_id": 1}], {}, "collide in the embodiment id 1"),
        ([], {"action_space": "canonical"}, "Give its entry a table"),
        ([], {"weight": 0}, "add up to zero"),
        ([], {"simulator": "two_room"}, "Choose as many"),
        ([], {}, "cannot be loaded from '/no/such/model'"),
    ],
)
def test_slips_are_refused_before_the_model_loads(datasets, entries, config, advice):
    Path("misspelt.yaml").write_text("arm: {reach: 1}")
    shared = {key: config[key] for key in config.keys() & {"weight", "simulator"}}
    config = {key: value for key, value in config.items() if key not in shared}
    entries = [entry | shared for entry in datasets] + entries
    with pytest.raises(robowb.BadInput, match=advice):
        fit(datasets=entries, lm_model_name="/no/such/model", **config)
    assert not Path("papermill_runs").exists()
