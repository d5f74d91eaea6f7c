"""PRISE's stages together, from states."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from commands import cli, files_of, weights_of
from demonstrations import three_tasks

import robowb
from robowb.analysis.groups import group_runs
from robowb.methods.prise import Adapt, Pretrain, learn_vocabulary, plots, tables
from robowb.methods.prise.method import Stages

pytestmark = pytest.mark.xdist_group("prise")


def stages(**given):
    """What the notebook does. Returns the runs of stages 1 and 3."""
    plan = Stages({"preset": "smoke", "device": "cpu", "eval_episodes": 0} | given)
    plan.look()
    if plan.pretrain:
        plan.pretrained = robowb.fit(plan.pretrain, **plan.pretrain_options())
    plan.learn_vocabulary()
    return plan.pretrained, robowb.fit(
        plan.adapt(), **plan.adapt_options()
    ) if plan.adapts else None


def test_the_stages_one_by_one_are_the_stages_at_once():
    _, at_once = stages(out="all", deterministic=True)
    first, _ = stages(stage=1, out="first", deterministic=True)
    with pytest.raises(robowb.BadInput, match="no vocabulary size50-frequency5-length10"):
        stages(stage=3, pretrained="first", out="third")
    with pytest.raises(robowb.BadInput, match="has codes and no policy"):
        first.load().actor()
    stages(stage=2, pretrained="first")
    stages(stage=2, out="first", vocab_size=12)
    _, third = stages(stage=3, pretrained="first", out="third", deterministic=True)
    assert weights_of(third) == weights_of(at_once)
    assert third.result["stands_on"].items() >= {"path": str(first.path), "step": 8}.items()

    lines = tables.vocabulary_table([first]).text.splitlines()
    assert len(lines) == 3 and lines[1].split()[1:3] == ["size12-frequency5-length10", "12"]

    # Without `out`, an edit to a later stage shares the pre-training.
    one, other = stages(alpha=0.5), stages(vocab_size=12)
    assert one[0].path == other[0].path and one[1].path != other[1].path


def test_a_missing_or_different_earlier_stage_is_refused_and_nothing_is_lost():
    first, _ = stages(stage=1, out="first")
    other, _ = stages(stage=1, out="other", seed=1)
    _, third = stages(pretrained="first", out="third")
    stages(stage=2, pretrained="other")
    with pytest.raises(robowb.Stopped):
        stages(stage=1, out="unfinished", max_minutes=1e-6)
    before = files_of("third")

    for given, advice in [
        ({"stage": 3}, "stands on a pre-training"),
        ({"pretrained": "nowhere"}, "no run at nowhere"),
        ({"pretrained": "unfinished"}, "is stopped at step"),
        ({"pretrained": "first", "codes": 5}, "codes is 5, and was 10"),
        ({"pretrained": "other", "out": "third"}, "pretrained_weights was"),
        ({"out": "third", "pretrain_lr": 0.5}, "pretrain_lr is 0.5"),
        ({"pretrained": "first", "target_data": three_tasks("data")}, "state width 9"),
        ({"pretrained": "first", "stage": 3, "init_from": "other"}, "init_from would replace"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            stages(**given)

    (theirs,), (ours,) = (run.path.glob("vocabularies/*/*.json") for run in (other, first))
    kept = ours.read_text()
    shutil.copy(theirs, ours)
    with pytest.raises(robowb.BadInput, match="learned with other weights"):
        stages(stage=3, pretrained="first")
    ours.write_text(json.dumps(json.loads(kept) | {"format": 2}))
    with pytest.raises(robowb.BadInput, match="Upgrade robowb"):
        stages(stage=3, pretrained="first")
    ours.write_text(kept)

    first.resume(steps=9)
    with pytest.raises(robowb.BadInput, match=r"no vocabulary .* at step 9"):
        third.resume(steps=5)
    assert files_of("third") == before
    assert third.resume(steps=5, pretrained_step=8).result["step"] == 5

    shutil.rmtree("first")
    assert third.load().tasks == ["drawer-close", "window-close"]


def test_a_slip_in_a_later_stage_shows_before_stage_1_trains():
    for given, advice in [
        ({"target_tasks": ["window-clos"]}, "Did you mean 'window-close'"),
        ({"vocab_size": 5}, "counts the 10 single codes"),
        ({"eval_tasks": ["reach"]}, "eval_tasks cannot name"),
        ({"simulator": "two_room", "eval_episodes": 1}, "is 4 wide"),
        ({"data": three_tasks("data"), "multitask": False, "demos": 4}, "has 3 episodes"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            stages(out="run", **given)
    assert not Path("run").exists()


def test_restart_moves_both_stages_aside_and_a_moved_folder_goes_on():
    stages(out="run")
    first, _ = stages(out="run", codes=5, restart=True)
    (aside,) = Path().glob("run.replaced-*")
    assert first.manifest["contract"]["method.codes"] == 5

    first, third = stages(out=str(aside), steps=6)
    assert first.path.is_relative_to(third.path) and third.result["step"] == 6
    assert first.manifest["contract"]["method.codes"] == 10


def test_seeds_form_a_group_and_other_pretrainings_do_not():
    runs = [stages(seed=seed, demo_seed=seed)[1] for seed in (0, 1)]
    runs.append(stages(pretrain_steps=9)[1])
    assert sorted(map(len, group_runs(runs).values())) == [1, 2]


def test_it_learns_from_a_folder_of_collected_tasks_and_plays_each_in_its_simulator():
    for task in ("reach", "drawer-close"):
        robowb.collect(f"metaworld/{task}", 6, f"demos/{task}", workers=0)
    fields = {"data": "demos", "pretrain_demos": 5, "revive_every": 20, "revive_until": 60}
    options = {"device": "cpu", "shards": 1, "eval_every": 0, "lr": 3e-3, "log_every": 50}
    first = robowb.fit(Pretrain(**fields), steps=120, **options)
    metrics = first.result["metrics"]
    assert metrics["shuffled_decoder_error"] > 1.5 * metrics["decoder_error"]

    learn_vocabulary(first, clips=0)
    played = {"eval_episodes": 8, "curve_episodes": 0, "max_steps": 100, "videos": 0}
    method = Adapt(pretrained=first, arms="prise", eval_tasks="reach", **played)
    run = robowb.fit(method, steps=100, batch_size=64, **options)
    metrics = run.result["metrics"]
    assert metrics["multitask_success"] > metrics["nothing_multitask_success"] == 0
    assert metrics["action_error"] < metrics["mean_action_error"] / 2
    assert json.loads((run.path / "split.json").read_text()) == json.loads(
        (first.path / "split.json").read_text()
    )

    again = run.evaluate(eval_tasks="drawer-close", eval_episodes=2, max_steps=2)["metrics"]
    assert again["drawer-close_success_episodes"] == 2 and "reach_success" not in again


def test_cloning_alone_needs_no_pretraining():
    first, run = stages(arms="bc", hidden_width=8, eval_episodes=1)
    assert first is None and run.result["stands_on"] is None
    model = run.load()
    assert model.skills is None and model.head("window-close").policy[0].out_features == 8
    assert "cloning from scratch" in tables.success_table([run]).text
    assert plots.plot_timelines([run]).text == tables.NO_VOCABULARY
    with pytest.raises(robowb.BadInput, match="Each task has its own policy"):
        model.actor()


def test_the_command_stopped_in_stage_1_resumes_to_a_report():
    words = ["-p", "preset", "smoke", "-p", "device", "cpu", "-p", "steps", "3", "--out", "run"]
    cli("run", "prise", *words, "-p", "max_minutes", "1e-4", code=75)
    assert not Path("run/manifest.json").exists()
    cli("resume", "run", "-p", "max_minutes", "none", "-p", "clips", "1")

    run = robowb.Run("run")
    assert (run.result["step"], run.result["stands_on"]["step"]) == (3, 8)
    metrics = run.result["metrics"]
    assert metrics["few_shot_success_episodes"] == metrics["bc_few_shot_success_episodes"] == 4
    assert metrics["lead_over_bc_low"] < metrics["lead_over_bc"] < metrics["lead_over_bc_high"]

    cli("report", "run")
    page = Path("run/report.html").read_text()
    assert "PRISE minus no BPE" in page and page.count("data:image/png") >= 6
    (stored,) = run.path.glob("stages/pretraining/vocabularies/*/*.json")
    assert page.count("data:video/mp4") == len(json.loads(stored.read_text())["clips"])


def test_the_controls_hold_a_code_for_a_tokens_length_and_clone_on_the_frozen_encoder():
    arms = ["prise", "bc_encoder", "held_codes"]
    given = {"arms": arms, "demonstrator": "humanlike", "target_tasks": ["drawer-close"]}
    first, run = stages(**given, tasks=["reach"], pretrain_demos=4, eval_episodes=2)
    metrics, model = run.result["metrics"], run.load()
    assert {"lead_over_bc_encoder", "lead_over_held_codes", "mixed_tokens"} <= metrics.keys()
    assert "stage" in robowb.open_dataset(run.manifest["datasets"][0]["path"]).columns

    held = model.head(arm="held_codes").tokens
    assert (length := round(metrics["codes_per_token"])) > 1
    assert held == [token[:1] * length for token in held]

    cloned = model.head(arm="bc_encoder")
    observer = model.observer(cloned).state_dict()
    torch.testing.assert_close(observer, first.load().observer.state_dict(), atol=0, rtol=0)
    assert not cloned.policy[0].weight.equal(run.load(0).head(arm="bc_encoder").policy[0].weight)
    assert "PRISE minus held codes" in tables.success_table([run]).text

    with pytest.raises(robowb.BadInput, match="Add prise"):
        stages(arms=["held_codes"])
