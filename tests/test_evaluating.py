"""Rollouts within a run: on ranks, stored, and choosing the best checkpoint."""

import json

import pytest
import torch
from commands import children_left, cli
from simulated import Walk, forwards
from toys import SHORT, Line, Steering

import robowb
from robowb.base.seeds import CURVE_SEEDS, FINAL_SEEDS

OPTIONS = {"steps": 30, "lr": 0.2, "batch_size": 16, "shards": 2, "eval_every": 5, "device": "cpu"}


class WithMishaps(Steering):
    def evaluate(self, model, evaluation):
        metrics = super().evaluate(model, evaluation)
        if evaluation.final:
            env = robowb.make_env(Walk, max_steps=12, mishaps={FINAL_SEEDS[4]: "segfault"})
            options = {"episodes": 7, "batch_size": 3, "name": "walk", "controls": False}
            metrics |= robowb.roll_out(env, forwards, evaluation, **options).metrics
        return metrics


def stored(run):
    return {
        path.relative_to(run.path): path.read_text() for path in run.path.glob("media/*/*.jsonl")
    }


def test_one_rank_and_two_store_the_same_rows():
    one, two = (
        robowb.fit(WithMishaps(), out=f"on{n}", nproc=n, deterministic=True, **OPTIONS)
        for n in (1, 2)
    )
    assert stored(one) == stored(two) and len(stored(one)) == 7 + 2
    assert one.result["metrics"] == two.result["metrics"]
    assert two.result["metrics"]["walk_success_errors"] == 1 and not children_left()
    assert len(list(two.path.glob("media/*30/*.mp4"))) == 2

    assert two.rollouts(5).rows["seed"].tolist() == [*CURVE_SEEDS[:23]] * 4
    assert two.rollouts(name="rollouts").rows["seed"].tolist() == [*FINAL_SEEDS[:23]] * 4
    assert two.rollouts(name="walk").metrics.items() <= two.result["metrics"].items()
    for arguments, advice in [({}, "rollouts, walk"), ({"step": 6}, "Choose from: 0, 5, 10")]:
        with pytest.raises(robowb.BadInput, match=advice):
            two.rollouts(**arguments)
    assert "85.7% (6/7) [49, 97]; 1 crashed or hung" in cli("status", "on2").stdout


def best_on_the_curve(run):
    files = sorted(run.path.glob("media/*/rollouts.curve.jsonl"))
    scores = {int(f.parent.name[5:]): robowb.Rollouts.read(f).metrics["success"] for f in files}
    return max(reversed(scores), key=scores.get)


def test_the_best_checkpoint_is_saved_kept_loaded_and_branched():
    run = robowb.fit(Steering(forgets=15), out="run", save_every=0, keep_last=1, **OPTIONS)
    best = best_on_the_curve(run)
    assert 0 < best < 30 and run.checkpoints == [best, 30]
    assert (
        run.rollouts("best").rows["seed"][0] == run.rollouts(30).rows["seed"][0] == CURVE_SEEDS[0]
    )
    assert run.load("best").weight.trace() > 0 > run.load().weight.trace()

    judged = json.loads(cli("eval", "run", "--step", "best", "--out", "kept", "--json").stdout)
    assert (
        judged["step"] == best and judged["metrics"]["success"] > run.result["metrics"]["success"]
    )
    assert robowb.Rollouts.read("kept/rollouts.final.jsonl").metrics == judged["metrics"]
    assert "already in use" in cli("eval", "run", "--out", "kept", code=2).stderr

    for further in (run.resume(out="branch", steps=40), run.resume(steps=40)):
        assert further.checkpoints == [best, 40]
        assert torch.equal(further.load("best").weight, run.load(best).weight)
    assert run.resume(step="best", out="again").manifest["branched_from"]["step"] == best


def test_the_last_step_competes_on_the_curves_episodes_and_not_on_the_results():
    class Scored(Line):
        last: float = 0.0

        def evaluate(self, model, evaluation):
            on_curve = self.last if evaluation.step == 20 else 0.5 - abs(evaluation.step - 8) / 100
            return {"success": 1 - self.last if evaluation.final else on_curve}

    for last, kept in [(0.1, [8, 20]), (0.9, [20])]:
        run = robowb.fit(Scored(last=last), keep_last=1, **SHORT)
        assert run.checkpoints == kept and run.evaluate("best")["step"] == kept[0]

    curve, result = run.resume(steps=24).plot("success").axes[0].lines
    assert dict(curve.get_xydata())[20] == 0.9
    assert dict(result.get_xydata()) == pytest.approx({20: 0.1, 24: 0.1})


def test_another_metric_may_choose_and_none_is_an_error(capsys):
    class ByLoss(Line):
        best_metric = "-validation_loss"

    class Misspelt(Line):
        best_metric = "validation_los"

    run = robowb.fit(ByLoss(), **SHORT)
    lowest = min(run.rows("validation"), key=lambda row: row["loss"])
    assert run.evaluate("best")["step"] == lowest["step"]
    with pytest.raises(robowb.BadInput, match="whole number or 'best'"):
        run.load("bets")

    run = robowb.fit(Misspelt(), **SHORT)
    assert "Did you mean 'validation_loss'" in capsys.readouterr().err
    with pytest.raises(robowb.BadInput, match="has no best checkpoint"):
        run.load("best")


def test_two_calls_without_names_do_not_overwrite_each_other():
    class Twice(Steering):
        def evaluate(self, model, evaluation):
            return super().evaluate(model, evaluation) | super().evaluate(model, evaluation)

    with pytest.raises(robowb.BadInput, match="its own `name`"):
        robowb.fit(Twice(), **OPTIONS)


def test_slips_that_would_spoil_the_choice_are_caught_at_the_first_evaluation(capsys):
    class Forgets(Steering):
        def evaluate(self, model, evaluation):
            return robowb.roll_out("two_room", episodes=1).metrics

    class Named(Steering):
        def evaluate(self, model, evaluation):
            env, options = robowb.make_env(Walk, max_steps=9), {"episodes": 1, "workers": 0}
            return robowb.roll_out(env, forwards, evaluation, name="walk", **options).metrics

    with pytest.raises(robowb.BadInput, match="without its `evaluation`"):
        robowb.fit(Forgets(), **OPTIONS)
    robowb.fit(Named(), **OPTIONS)
    assert capsys.readouterr().err.count("set best_metric = 'walk_success'") == 1
