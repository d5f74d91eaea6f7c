"""The world model, through whole runs."""

import json
import os
import re
import signal
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from commands import ROOT, cli, curves_of, weights_of

import robowb
from nbs.examples import example, scrambled
from robowb.methods.world_model import Goals, Planner, WorldModel, behaviour, plots, tables

QUICK = {"device": "cpu", "eval_every": 0, "steps": 2}


def fit(options=(), cls=WorldModel, **config):
    return robowb.fit(cls(**{"preset": "smoke", "videos": 0, **config}), **QUICK | dict(options))


def events(run, *names):
    return [row for row in run.rows("event") if row["event"].startswith(names)]


@pytest.fixture
def rooms():
    return robowb.collect(robowb.make_env("two_room", size=32), 30)


class Interrupted(WorldModel):
    def after_step(self, model, step):
        super().after_step(model, step)
        if step.number == 2 and os.environ.get("RANK") == "1":
            os.kill(os.getpid(), signal.SIGTERM)


def test_stopping_on_two_ranks_and_resuming_on_one_ends_on_the_same_bits():
    options = {"steps": 6, "shards": 4, "eval_every": 2, "deterministic": True, "log_every": 1}
    one = fit(options | {"out": "one"}, Interrupted, dropout=0.1)
    with pytest.raises(robowb.Stopped, match="at step 4 of 6"):
        fit(options | {"out": "two", "nproc": 2}, Interrupted, dropout=0.1)
    two = robowb.Run("two").resume(nproc=1)

    assert [(at["step"], at["nproc"]) for at in two.manifest["launches"]] == [(0, 2), (4, 1)]
    assert weights_of(one) == weights_of(two)
    # Two ranks have shared the pairs and the probes of steps 0 and 2.
    assert curves_of(one) == curves_of(two) and two.rows("eval")[1]["success_episodes"] == 8
    # Each shard was run twice in a step, for SIGReg, and the statistics moved once.
    assert two.load().projector[1].num_batches_tracked == 6

    unwatched = fit(options | {"out": "three", "eval_every": 0}, Interrupted, dropout=0.1)
    assert weights_of(unwatched) == weights_of(one)


def test_the_sharded_loss_and_its_gradient_are_those_of_the_whole_batch():
    class Unnormed(WorldModel):
        """Batch norm follows the shards by design, so it is taken out."""

        def build_model(self):
            model = super().build_model()
            model.projector[1] = model.predictor.head[1] = torch.nn.BatchNorm1d(128).eval()
            model.projector[1].train = lambda mode: None
            return model

        def evaluate(self, model, evaluation):
            return {}

    whole, sharded = (fit({"shards": n, "log_every": 1}, Unnormed).rows("train") for n in (1, 4))
    for name in ("sigreg", "prediction", "grad_norm"):
        assert sharded[0][name] == pytest.approx(whole[0][name], rel=1e-4)
    assert whole[0]["loss"] == pytest.approx(whole[0]["prediction"] + 0.09 * whole[0]["sigreg"])


def test_a_window_pairs_each_frame_with_the_five_actions_after_it():
    with example([20, 19, 23, 22]) as path:
        method = WorldModel(preset="smoke", data=path, validation=0.25)
        method.facts = method.prepare()
        model, windows = method.build_model(), method.train_data()
        batch = windows.take(range(len(windows)))
        rows = method.training.values("action")[:, 0]
    assert len(windows) == np.maximum(0, method.training.lengths - 19).sum() > 0
    first = 100 * batch["episode"] + batch["step"]

    seen = []
    model.predictor.register_forward_pre_hook(lambda _, given: seen.append(given[1]))
    embeddings, predicted = model(batch["images"]["pixels"], batch["action"])
    raw = seen[0][..., ::2] * rows.std() + rows.mean()
    expected = first[:, None, None] + torch.arange(15).view(3, 5)
    torch.testing.assert_close(raw, expected.float(), atol=1e-3, rtol=0)
    colours = batch["images"]["pixels"][:, :, 1, 0, 0]
    assert (colours == batch["step"][:, None] + torch.tensor([0, 5, 10, 15])).all()

    # No gradient is stopped: the last frame is only ever a target.
    embeddings.retain_grad()
    model.forward = lambda *_: (embeddings, predicted)
    method.loss(model, batch, None)["prediction"].value.backward()
    assert embeddings.grad[:, 3].abs().min() > 0


SMALL = {"size": 16, "encoder_layers": 2, "embedding_width": 4, "predictor_layers": 1}


def test_it_learns_to_plan_beside_its_controls():
    planning = {"pairs": 40, "candidates": 50, "iterations": 5, "elites": 5, "videos": 1}
    options = {"steps": 300, "batch_size": 32, "shards": 1, "lr": 4e-3, "eval_every": 300}
    run = fit(options, episodes=150, **SMALL, **planning)
    m = run.result["metrics"]

    assert m["success_far"] > max(m["untrained_success_far"], m["random_success_far"]) + 0.3
    assert m["prediction_error"] < min(m["shuffled_error"], m["copy_error"]) / 3
    assert (m["recorded_success"], m["expert_success"], m["nothing_success_far"]) == (1, 1, 0)
    assert m["success_far_episodes"] + m["success_near_episodes"] == 40
    assert not m["collapsed"] and not events(run, "collapsed")

    (final,), (curve,) = (run.path.glob(f"media/*300/probes.{s}.json") for s in ("final", "curve"))
    final, curve = (
        {p["episode"] for p in json.loads(f.read_text())["pairs"]} for f in (final, curve)
    )
    held_out = set(json.loads((run.path / "split.json").read_text())["validation"])
    assert final.isdisjoint(curve) and final | curve <= held_out

    assert [(row["event"], row["step"]) for row in events(run, "sanity", "epoch")[:5]] == [
        ("sanity_check_start", 1),
        ("sanity_check_end", 1),
        ("epoch_start", 1),
        ("epoch_end", end := -(-run.manifest["contract"]["data.train_size"] // 32)),
        ("epoch_start", end),
    ]
    line = re.search(r"train step 3: (.*)", (run.path / "logs/rank_0.log").read_text())[1]
    assert line.split(", ") == sorted(line.split(", ")) and "lr 4.000e-03" in line

    cli("report", run.path)
    page = (run.path / "report.html").read_text().partition("</section>")[0]
    filmed = len(list(run.path.glob("media/*300/*.mp4")))
    assert page.count("<video") == page.count("<figcaption>its goal") == filmed > 0
    assert page.count("data:image/png") == 6 + filmed


def test_without_sigreg_it_collapses_and_says_so(capsys):
    run = fit({"steps": 80, "lr": 1e-2, "shards": 1}, sigreg_weight=0, **SMALL)
    assert capsys.readouterr().err.count("Warning: the embedding has collapsed") == 1
    assert run.result["metrics"]["collapsed"] == 1 and len(events(run, "collapsed")) == 1
    low = next(row["step"] for row in run.rows("train") if row["embedding_std"] < 0.1)
    assert low < events(run, "collapsed")[0]["step"] == 21, "a new encoder gets time to spread"
    assert "sigreg_weight is 0" in tables.embedding_table(tables.by_setting([run])).text


@pytest.mark.exhaustive
def test_the_reference_has_the_published_size_takes_steps_and_plans():
    with example([21, 21, 21]) as path:
        method = WorldModel(preset="reference", data=path, candidates=4, iterations=1, elites=2)
        options = {"batch_size": 2, "shards": 2, "threads": 1, "precision": "fp32", "save_every": 0}
        run = robowb.fit(method, **QUICK | options)
    assert run.manifest["model"]["parameters"] == 18_034_478

    start, end = run.load(step=0), run.load()
    for (name, before), after in zip(start.named_parameters(), end.parameters(), strict=True):
        assert "bias" in name or not torch.equal(before, after), name
    plan = end.plan(*np.random.default_rng(0).integers(0, 256, (2, 50, 50, 3), np.uint8))
    assert plan.shape == (25, 2) and plan.isfinite().all()


def test_the_cpu_preset_has_its_size_and_bf16_trains():
    run = fit({"precision": "bf16"})
    method = WorldModel(preset="cpu")
    method.facts = run.manifest["facts"]
    assert sum(weight.numel() for weight in method.build_model().parameters()) == 196_110
    assert run.rows("train")[0]["loss"] == pytest.approx(fit().rows("train")[0]["loss"], rel=0.05)


def test_a_file_from_stable_worldmodels_writer_trains_unchanged_and_loads_without_it(capsys):
    with warnings.catch_warnings(action="ignore"):
        from stable_worldmodel.data import HDF5Writer

    source = robowb.collect(robowb.make_env("two_room", size=48), 12)
    with HDF5Writer("theirs.h5") as writer:
        for episode in source:
            columns = {"proprio": episode.state, "action": episode.action}
            writer.write_episode({"pixels": episode.frames(), **columns})
    content = Path("theirs.h5").read_bytes()

    run = fit(data="theirs.h5", validation=0.3)
    assert "plans are not judged" in capsys.readouterr().err
    assert "success" not in run.result["metrics"] and run.result["metrics"]["copy_error"] > 0
    groups = tables.by_setting([run])
    assert "no simulator is known" in tables.success_table(groups).text
    for figure in (plots.plot_success_by_step, plots.plot_success_by_distance):
        assert "No plans" in figure(groups).text
    assert "only for" in behaviour.plot_landscape(groups).text and plots.plot_horizon(groups).png()

    assert run.evaluate(env="two_room")["metrics"]["recorded_success"] == 1
    assert "Warning" not in capsys.readouterr().err and Path("theirs.h5").read_bytes() == content

    Path("theirs.h5").unlink()
    actions = source.select(json.loads((run.path / "split.json").read_text())["train"]).values(
        "action"
    )
    expected = (np.ones(2) - np.nanmean(actions, 0)) / np.nanstd(actions, 0)
    assert run.load().normalize("action", [1, 1]).tolist() == pytest.approx(expected, rel=1e-4)


def test_a_real_recording_trains():
    if not (path := ROOT.parent / "shared/data/lerobot/gr1_pick_place_v20").exists():
        pytest.skip("needs the real recordings")
    run = fit(data=path)
    assert run.load().plan(*robowb.open_dataset(path)[0].frames(steps=[0, 25])).shape == (25, 44)


def test_pusht_is_planned_in_from_its_own_and_from_the_published_states(capsys):
    run = fit(env="pusht", episodes=4, validation=0.5, pairs=4, budget=25)
    assert run.result["metrics"]["recorded_success"] == 1
    assert "Warning" not in capsys.readouterr().err

    (record,) = run.manifest["datasets"]
    source = robowb.open_dataset(record["path"])
    with h5py.File("published.h5", "w") as file:
        file["ep_len"], file["action"] = source.lengths, source.values("action")
        file["pixels"] = np.concatenate([episode.frames() for episode in source])
        file["state"] = source.values("sim_state")[:, :7].astype(np.float32)
    method = WorldModel(preset="smoke", data="published.h5", env="pusht", validation=0.5)
    goals = method.goals(robowb.open_dataset("published.h5"))
    rows = robowb.open_dataset("published.h5")[0][goals.column][[2, 5]].astype(float)
    goals.env.reset(options=goals.options(*rows))
    reached = [goals.env.step(action) for action in source[0].action[2:5]][-1]
    assert reached[0]["state"] == pytest.approx(rows[1, :2], abs=0.01) and reached[4]["success"]


def test_a_simulator_of_ones_own_is_set_by_its_goals(rooms):
    class Mine(WorldModel):
        def goals(self, episodes):
            def far_corner(start, goal):
                return {"state": [*start, 0, 0]}

            env = robowb.make_env("two_room", size=32, max_steps=7)
            return Goals(env, "proprio", far_corner, lambda start, goal: 1.0, near=2.0)

    run = fit(cls=Mine, data=rooms.path, budget=30)
    rows, metrics = run.rollouts().rows, run.result["metrics"]
    assert set(rows["steps"]) == {30} and not rows["success"].any()
    assert (metrics["success_near_episodes"], metrics["success_far"]) == (8, None)
    groups = tables.by_setting([run])
    assert (
        "no pair" in tables.success_table(groups).text
        and plots.plot_success_by_distance(groups).png()
    )


def test_the_planner_starts_from_the_datasets_picture_and_from_what_is_left_of_its_plan(rooms):
    method = WorldModel(preset="smoke")
    method.facts = method.prepare()
    model, calls, plan = scrambled(method.build_model()), [], type(method.build_model()).plan

    def recording(start, goal, **how):
        calls.append((np.stack(list(start)), how["warm_start"], plan(model, start, goal, **how)))
        return calls[-1][-1]

    model.plan = recording
    starts, goals = rooms[0].frames(steps=[0, 1]), rooms[1].frames(steps=[0, 1])
    env, unreachable = robowb.make_env("two_room", max_steps=30), [{"goal": [0, 0]}] * 2
    planner = Planner(model, goals, starts=starts, execute=2)
    played = robowb.roll_out(env, planner, starts=unreachable, controls=False, videos=0)

    (first, cold, before), (second, warm, after), _ = calls
    assert cold is None and torch.equal(warm, before[:, 10:])
    assert np.array_equal(first, starts) and second.shape == (2, 3, 64, 64)
    executed = torch.cat([before[0, :10], after[0, :10]]).clamp(-1, 1)
    np.testing.assert_allclose(played.actions[0][:20], executed)


def test_an_error_in_planning_leaves_the_model_as_it_was():
    method = WorldModel(preset="smoke")
    method.facts = {"widths": {"action": 2}}
    model = method.build_model()
    model.encoder.eval().requires_grad_(False)
    before = [(m.training, [p.requires_grad for p in m.parameters()]) for m in model.modules()]
    with pytest.raises(ZeroDivisionError):
        model.plan(torch.zeros(8), torch.ones(8), progress=lambda *_: 1 / 0)
    after = [(m.training, [p.requires_grad for p in m.parameters()]) for m in model.modules()]
    assert after == before and torch.is_grad_enabled()


def altered(rooms, mirror=1, action=1, state=1):
    with h5py.File("altered.h5", "w") as file:
        file["ep_len"], file["action"] = rooms.lengths, action * rooms.values("action")
        file["pixels"] = np.concatenate([episode.frames()[:, :, ::mirror] for episode in rooms])
        file["proprio"] = state * rooms.values("state")
    return "altered.h5"


def test_what_cannot_work_is_refused_before_training(rooms, capsys):
    blind = robowb.collect(robowb.make_env("two_room", cameras=[]), 4)
    table = robowb.collect(robowb.make_env("tabletop", body="arm3", size=16), 6, policy="random")
    other_units = altered(rooms, state=100)
    for config, options, advice in [
        ({"data": blind.path}, {}, "has no camera"),
        ({"data": rooms.path, "camera": "pixel"}, {}, "Did you mean 'pixels'"),
        ({"data": rooms.path, "env": "pusht"}, {}, "5 or 7 or 11 numbers"),
        ({"data": rooms.path, "state_column": "propio"}, {}, "Did you mean 'proprio'"),
        ({"data": table.path, "env": "two_room"}, {}, "leave env out"),
        ({"data": other_units, "env": "two_room"}, {}, "check env and state_column"),
        ({"data": rooms}, {}, "episodes.path"),
        ({"goal_offset": 200}, {}, "Lower goal_offset"),
        ({"frameskip": 30}, {}, "Lower frameskip"),
        ({}, {"batch_size": 15}, "Choose shards from 1, 3, 5, 15"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            fit(options, **config)
    assert not Path("papermill_runs").exists()


@pytest.mark.parametrize(
    ("mirror", "sign", "warning"), [(-1, 1, "unlike the dataset"), (1, -1, "own actions miss")]
)
def test_data_that_the_simulator_disagrees_with_is_warned_of(rooms, capsys, mirror, sign, warning):
    data = altered(rooms, mirror=mirror, action=sign)
    WorldModel(preset="smoke", data=data, env="two_room", validation=0.5).prepare()
    said = capsys.readouterr().err
    assert warning in said and said.count("Warning") == 1


def test_epochs_become_steps_with_a_checkpoint_for_each_and_a_warm_up():
    method = WorldModel(preset="smoke", epochs=7)
    method.prepare()
    windows, options = len(method.train_data()), method.defaults({"batch_size": 2})
    assert (options["steps"], options["save_every"]) == (-(-7 * windows // 2), -(-windows // 2))
    assert options["warmup"] == options["steps"] // 100 > 0
    assert method.defaults({"steps": 300})["warmup"] == 3


def test_no_held_out_demonstration_is_replayed_for_training(rooms):
    method = WorldModel(preset="smoke", data=str(rooms.path), replays=40, videos=0, solver="mppi")
    run = robowb.fit(method, **QUICK)

    def starts(episodes):
        return {tuple(episode["sim_state"][0]) for episode in episodes}

    method.prepare()
    training, held_out = rooms.usual_split(method.validation)
    assert len(method.training) == 40 and starts(method.training) == starts(training)
    assert starts(method.held_out) == starts(held_out)
    assert run.result["metrics"]["recorded_success"] == 1


def test_with_epochs_it_plans_after_each(rooms):
    method = WorldModel(preset="smoke", data=str(rooms.path), epochs=3)
    options = method.resolve({})
    assert options["eval_every"] == -(-len(method.train_data()) // options["batch_size"])


@pytest.mark.exhaustive
@pytest.mark.draws
def test_it_plans_in_reacher():
    run = fit(env="reacher", episodes=4, pairs=4, solver="gradient")
    metrics = run.result["metrics"]
    assert metrics["recorded_success"] == 1 and metrics["nothing_success"] < 1
