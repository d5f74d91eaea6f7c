"""The causal transition encoder, through whole runs."""

import json
import os
import re
import runpy
import signal
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from commands import ROOT, cli, curves_of, places_that_wait, weights_of

import robowb
from nbs.examples import example
from robowb.analysis.groups import group_runs
from robowb.methods.cte import CTE, Codes, plots, tables

QUICK = {"device": "cpu", "eval_every": 0, "steps": 2, "log_every": 1}
TINY = {"preset": "smoke", "width": 16, "code_width": 8, "layers": 1, "size": 16}
FIGURES = [getattr(plots, name) for name in dir(plots) if name.startswith("plot_")]
FIGURES = [figure for figure in FIGURES if figure not in (plots.plot_sample, plots.plot_groups)]


def fit(options=(), cls=CTE, **config):
    return robowb.fit(cls(**TINY | config), **QUICK | dict(options))


def recorded(lengths, instructions, name="recorded.h5"):
    """Four lamps. The actions turn their red up or down, and their green fades by itself.

    So an effect depends on the controls and on the frame. In every tenth episode nothing moves.
    """
    rng, frames, actions = np.random.default_rng(0), [], []
    for number, length in enumerate(lengths):
        lively = number % 10 != 9
        moves = np.repeat(rng.uniform(-1, 1, (length, 4)), 16, 0)[:length] * lively
        red = 3 * (moves.cumsum(0) - moves)
        green = rng.uniform(-60, 60, 4) * 0.9 ** np.arange(length)[:, None] * lively
        lamps = 128 + np.stack([red, green, 0 * red + rng.uniform(-99, 99, 4)], -1)
        lamps = lamps.clip(0, 255).astype(np.uint8).reshape(-1, 2, 2, 3)
        frames += list(lamps.repeat(8, 1).repeat(8, 2))
        actions.append(moves.astype(np.float32))
    with h5py.File(name, "w") as file:
        file["ep_len"], file["pixels"], file["action"] = lengths, frames, np.concatenate(actions)
        file["task"] = list(instructions)
    return name


@pytest.fixture
def lamps():
    return recorded([17, 40, 9, 33, 21, 50, 1, 35] * 2, ["left", "right", "Left.", ""] * 4)


class Interrupted(CTE):
    def after_step(self, model, step):
        super().after_step(model, step)
        if step.number == 2 and os.environ.get("RANK") == "1":
            os.kill(os.getpid(), signal.SIGTERM)


def test_stopping_on_two_ranks_and_resuming_on_one_ends_on_the_same_bits(lamps):
    options = {"steps": 6, "shards": 4, "eval_every": 2, "deterministic": True}
    one = fit(options | {"out": "one"}, Interrupted, data=lamps)
    with pytest.raises(robowb.Stopped, match="at step 4 of 6"):
        fit(options | {"out": "two", "nproc": 2}, Interrupted, data=lamps)
    two = robowb.Run("two").resume(nproc=1)

    assert [(at["step"], at["nproc"]) for at in two.manifest["launches"]] == [(0, 2), (4, 1)]
    assert weights_of(one) == weights_of(two) and curves_of(one) == curves_of(two)
    # A shard holds one pair, so the task loss has its negatives from the other shards alone.
    assert all(row["loss_task"] > 0.1 for row in two.rows("train")[:4])
    assert one.manifest["model"]["initial_weights"] == two.manifest["model"]["initial_weights"]
    start, end, unbroken = two.load(step=0).network, two.load().network, one.load().network
    assert torch.equal(start.projection, end.projection)
    assert torch.equal(end.target.linear.weight, unbroken.target.linear.weight)
    assert not torch.equal(end.target.linear.weight, start.target.linear.weight)


def test_shards_change_only_the_effect_term_and_the_target_follows_once_a_step(lamps):
    runs = [
        fit({"shards": shards, "save_every": 1, "lr": 0.1}, data=lamps, effect_weight=0)
        for shards in (1, 4)
    ]
    whole, sharded = (run.rows("train")[0] for run in runs)
    for name in ("action", "vision", "loss_task", "loss_phase", "effect_align", "grad_norm"):
        assert sharded[name] == pytest.approx(whole[name], rel=1e-4), name

    # Validation is a mean over transitions or episodes, however they are batched.
    small, large = (runs[0].evaluate(batch_size=size)["metrics"] for size in (2, 8))
    for name in ("action", "vision", "loss_phase", "effect_action"):
        assert small[f"validation_{name}"] == pytest.approx(large[f"validation_{name}"], rel=1e-4)

    for run in runs:
        before, after = (run.load(step=step).network for step in (1, 2))
        moved = [
            0.996 * old + 0.004 * stem
            for old, stem in zip(before.target.parameters(), after.stem.parameters(), strict=True)
        ]
        torch.testing.assert_close(list(after.target.parameters()), moved)


def test_the_logged_terms_add_up_with_the_published_weights_and_without_the_squared_error(lamps):
    run = fit(data=lamps)
    r = run.rows("train")[0]
    effect = r["effect_contrastive"] + 0.05 * r["effect_action"] + 0.1 * r["effect_align"]
    effect += r["effect_variance"] + 0.04 * r["effect_covariance"]
    total = r["action"] + r["vision"] + 0.2 * r["loss_task"] + 0.1 * r["loss_phase"] + effect / 4
    assert (r["loss_effect"], r["loss"]) == pytest.approx((effect, total), rel=1e-5)
    assert r["effect_visual"] > 0.01 and r["anchor_epoch"] == 1 / 3
    assert fit({"precision": "bf16"}, data=lamps).rows("train")[0]["loss"] == pytest.approx(
        total, rel=0.05
    )

    training = json.loads((run.path / "split.json").read_text())["train"]
    assert run.manifest["samples"]["train"] == {
        "episodes": 11,
        "samples": 11,
        "steps_per_epoch": 3,
        "tasks": 2,
        "without_instruction": sum(number % 4 == 3 for number in training),
    }
    other_seed = fit({"seed": 1}, data=lamps).manifest["model"]
    assert other_seed["initial_weights"] != run.manifest["model"]["initial_weights"]


def test_it_learns_effects_beside_its_controls_and_reports_them():
    data = recorded([17] * 700, ["left", "right"] * 350)
    options = {"steps": 100, "batch_size": 64, "shards": 1, "lr": 1e-2, "eval_every": 50}
    config = {"width": 48, "code_width": 16, "task_weight": 0, "validation": 0.15}
    run = fit(options | {"log_every": 10}, data=data, **config)
    m = run.result["metrics"]

    assert m["effect_top1"] > 0.15 > 0.05 > m["untrained_effect_top1"]
    assert m["effect_top1"] > 2 * max(m["shuffled_effect_top1"], m["wrong_frames_effect_top1"])
    assert m["effect_windows"] == 105
    held_out = json.loads((run.path / "split.json").read_text())["validation"]
    assert m["motionless_windows"] == sum(number % 10 == 9 for number in held_out) > 0
    # A move is kept, so only the first of four transitions cannot be foreseen.
    assert m["last_action_error"] == pytest.approx(m["mean_action_error"] / 4, rel=0.01)
    assert m["action_error"] < 0.5 * m["mean_action_error"]
    # These instructions say nothing about the episodes.
    assert m["task_precision"] == pytest.approx(m["chance_task_top1"], abs=0.05)

    cli("report", run.path)
    page = (run.path / "report.html").read_text().partition("</section>")[0]
    assert page.count("<figcaption>query") == 6 and page.count("<figcaption>cosine") == 18
    assert page.count("data:image/png") == len(FIGURES) + 24
    low, high = m["effect_top1_low"], m["effect_top1_high"]
    assert f"{m['effect_top1']:.1%} [{100 * low:.1f}, {100 * high:.1f}]" in page
    assert f"{m['effect_top1']:.3f} [{low:.3f}, {high:.3f}]</span> (controls" in page


def test_task_codes_sort_the_tabletop_better_than_untrained_ones():
    m = fit({"steps": 40, "lr": 1e-2, "shards": 1}, episodes=80, width=32).result["metrics"]
    assert m["task_precision"] > m["untrained_task_precision"] + 0.1 > m["chance_task_top1"] + 0.1


def test_codes_are_the_same_at_once_step_by_step_and_in_parquet_and_need_no_data(lamps):
    model, episodes = fit(data=lamps).load(), robowb.open_dataset(lamps)
    rows = pd.read_parquet(path := model.export(lamps, "out/codes.parquet"))
    assert json.loads(pq.read_schema(path).metadata[b"robowb"])["format"] == 1
    assert len(rows) == ((episodes.lengths + 3) // 4).sum() and os.listdir("out") == [path.name]

    for episode in episodes[:8]:
        codes, stream, own = model.encode(episode), model.stream(), rows[rows.episode == episode.id]
        given = zip(episode.frames(), [None, *episode.action], strict=False)
        torch.testing.assert_close(
            vars(Codes.join(stream.step(*one) for one in given)), vars(codes)
        )
        assert own.step.tolist() == codes.steps.tolist() and set(own.instruction) == {episode.task}
        assert own.dropna().step.tolist() == codes.window_steps.tolist()
        for name in ("task", "phase", "visual_key", "effect_pre", "effect_post"):
            stored = np.array([*own[name].dropna()]).reshape(-1, 8)
            np.testing.assert_allclose(stored, getattr(codes, name), atol=1e-5)
        np.testing.assert_allclose(own.episode_code.iloc[-1], codes.episode, atol=1e-5)

    with pytest.raises(robowb.BadInput, match="replaces nothing"):
        model.export(episodes, path)
    with pytest.raises(robowb.BadInput, match=r"FILE\.parquet"):
        model.export(episodes, "codes.csv")
    frames, actions = episode.frames(), episode.action
    Path(lamps).unlink()
    (folder,) = Path("papermill_runs").iterdir()
    torch.testing.assert_close(vars(robowb.Run(folder).load().encode(frames, actions)), vars(codes))


def test_similar_finds_a_copy_first_and_shows_its_frames(lamps):
    model, episodes = fit(data=lamps).load(), robowb.open_dataset(lamps)
    copies = robowb.open_dataset(recorded([17, 40, 9, 33], ["<b>a</b>"] * 4, "copies.h5"))

    found = model.similar(episodes[1], among=copies, count=2)
    assert found.rows.episode[0] == 1 and found.rows.similarity[0] == pytest.approx(1, abs=1e-5)
    assert found._repr_html_().count("<img") == 3 and "<b>" not in found._repr_html_()
    for by, step in [(None, 20), ("effect_pre", 16), ("effect_post", 16)]:
        moments = model.similar(episodes[1], 22, among="copies.h5", by=by).rows
        assert moments.iloc[0, :2].tolist() == [1, step] and moments.episode.is_unique
        assert moments.similarity.is_monotonic_decreasing
    assert sorted(model.similar(copies[1]).rows.episode) == [0, 2, 3]

    with example([20], width=3) as other:
        for arguments, how, advice in [
            ((episodes[1], 40), {}, "has 0 to 39"),
            ((episodes[1], 35), {"by": "effect_pre"}, r"start at \[0, 16\]"),
            ((episodes[1],), {"by": "phase"}, "give a step"),
            ((episodes[1], 4), {"by": "effect"}, "Did you mean 'effect_p"),
            ((episodes[1],), {"among": episodes[1:2]}, "No other episode"),
            ((episodes[1],), {"among": other}, "are 3 wide"),
            ((1,), {}, r"such as episodes\[3\]"),
        ]:
            with pytest.raises(robowb.BadInput, match=advice):
                model.similar(*arguments, **how)


@pytest.mark.parametrize(
    ("length", "instructions", "said", "term", "head"),
    [
        (16, "abab", "effect codes stay untrained", "loss_effect", "pre"),
        (20, "aaaa", "a single task, 'a'.*task codes stay untrained", "loss_task", "task"),
        (20, "    ", "has an instruction.*task codes stay untrained", "loss_task", "task"),
        (20, "abcd", "only one training episode.*task_words", "loss_task", "task"),
    ],
)
def test_data_that_cannot_teach_a_code_trains_the_rest_and_says_so(
    capsys, length, instructions, said, term, head
):
    run = fit(data=recorded([length] * 4, list(instructions)), validation=0.25)
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "Warning" in line)
    assert re.search(said, warning)
    assert warning in tables.effect_table(groups := group_runs([run])).text
    assert {"loss_effect", "loss_task"} - run.rows("train")[0].keys() == {term}

    start, end = run.load(step=0).network, run.load().network
    torch.testing.assert_close(
        *(getattr(n, head).state_dict() for n in (start, end)), rtol=0, atol=0
    )
    assert run.manifest["options"]["batch_size"] == 4
    assert not torch.equal(start.phase.weight, end.phase.weight)
    run.evaluate()
    run.load().export(run.manifest["datasets"][0]["path"], "codes.parquet")
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "Warning" in line)
    assert f"{term.removeprefix('loss_')} codes are untrained" in warning
    if head == "pre":
        assert "No effect" in plots.plot_retrieval(groups).text + plots.plot_rank(groups).text
        assert "No window" in plots.plot_effect_parts(groups).text
        assert (
            plots.plot_task_codes(groups).png() and "not judged" in tables.task_table(groups).text
        )


def test_what_cannot_work_is_refused_before_training(lamps):
    blind = robowb.collect(robowb.make_env("two_room", cameras=[]), 4)
    for config, options, advice in [
        ({"data": "not yet looked for"}, {"batch_size": 7}, "odd.*nothing to be pulled towards"),
        ({"data": lamps}, {"batch_size": 6}, "whole pairs"),
        ({"data": recorded([4, 4], ["a", "b"], "short.h5")}, {}, "nothing to learn from"),
        ({"data": recorded([20], ["a"], "one.h5")}, {}, "validation=0"),
        ({"data": lamps, "action_convention": "bridge"}, {}, "These are 4 wide"),
        ({"data": blind.path}, {}, "has no camera"),
        ({"data": blind}, {}, "episodes.path"),
        ({"episodes": 10**6, "encoder": "wan", "encoder_weights": "./vae"}, {}, "no such folder"),
        ({"preset": "reference"}, {}, "BridgeData V2"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            fit(options, **config)
    assert not Path("papermill_runs").exists()


def test_other_actions_and_a_split_with_seen_episodes_are_warned_of(lamps, capsys):
    run = fit(data=lamps, action=["action[:2]"])
    model, _ = run.load(), run.evaluate()
    model.similar(robowb.open_dataset(lamps, action="action[:2]")[0], among=lamps)
    assert "Warning" not in capsys.readouterr().err

    for episode in robowb.open_dataset(lamps, action="action[2:]")[:2]:
        model.encode(episode)
    assert capsys.readouterr().err.count("was trained with action=['action[:2]']") == 1
    run.evaluate(validation=0.5)
    assert "trained on 3 of its 8 validation episodes" in capsys.readouterr().err


def test_runs_that_differ_in_very_much_are_labelled_by_their_folders(lamps):
    many = {f"{name}_weight": 0.5 for name in ("vision", "task", "phase", "effect", "summary")}
    many |= {"variance_weight": 0.5, "covariance_weight": 0.5}
    runs = [fit({"out": "a/run"}, data=lamps), fit({"out": "b/run"}, data=lamps, **many)]
    assert list(group_runs(runs)) == ["a/run", "b/run"]


@pytest.mark.exhaustive
def test_a_step_never_waits_for_the_device():
    assert places_that_wait("cte", "CTE", {"preset": "smoke"}) == []


def test_humanlike_pushes_are_judged_by_their_pad_and_their_true_stage():
    pushes = {"demonstrator": "humanlike", "env_options": {"body": "arm2", "tasks": ["push"]}}
    run = fit(**pushes, camera="wrist", task_words=-2, episodes=40)
    metrics = run.result["metrics"]
    assert run.manifest["samples"]["train"]["tasks"] == 5
    assert 0 < metrics["untrained_stage_error"] < metrics["chance_stage_error"] < 1
    assert f"{metrics['clock_stage_error']:.3f}" in tables.stage_table(group_runs([run])).text

    # Where the truth is the time itself, the clock wins.
    timed = run.evaluate(stage_column="step_idx")["metrics"]
    assert timed["clock_stage_error"] < timed["stage_error"]
    with pytest.raises(robowb.BadInput, match="Did you mean 'stage'"):
        fit(**pushes, episodes=40, camera="wrist", stage_column="stge")


def test_a_policy_gets_the_same_codes_in_closed_loop_as_in_training():
    experiment = runpy.run_path(ROOT / "papermill_runs/cte_policy.py")
    episodes = robowb.collect(robowb.make_env("pusht", max_steps=18), 4, keep="all", workers=0)
    run = fit(data=str(episodes.path), validation=0)
    for codes, step in [("trained", None), ("untrained", 0)]:
        method = experiment["CodePolicy"](cte=str(run.path), codes=codes)
        episode = method.edit_data(episodes)[1]
        env = experiment["CodedPushT"](run.load(step))
        seen = [env.reset(seed=1)[0], *(env.step(action)[0] for action in episode.action[:-1])]
        np.testing.assert_allclose([own["state"] for own in seen], episode.state, atol=1e-4)
        assert episode.state.shape == (19, 5 + 8) and episode.state[:, 5:].std(0).max() > 0.01
