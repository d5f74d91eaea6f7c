"""BabyAI's method, through whole runs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROOT, weights_of

import robowb
from robowb.envs.babyai import demonstrate
from robowb.methods.babyai import BabyAI, Demonstrations, collect
from robowb.methods.babyai.data import Split

SUPPLIED = ROOT.parent / "shared/data/babyai/reference_format.npz"


def fit(options=(), **config):
    method = BabyAI(**{"preset": "smoke", "eval_episodes": 4, **config})
    return robowb.fit(method, **{"device": "cpu", "eval_every": 0, **dict(options)})


def test_one_rank_ends_on_the_bits_of_the_demos_two(demo_runs):
    two = robowb.Run(demo_runs / "sdil")
    one = robowb.fit(BabyAI(preset="smoke"), deterministic=True, device="cpu")
    assert [run.rows("event")[0]["nproc"] for run in (one, two)] == [1, 2]
    assert weights_of(one) == weights_of(two) != weights_of(demo_runs / "raw_shared")
    assert one.result["metrics"] == two.result["metrics"]


def test_sdil_learns_beside_its_controls():
    run = fit({"steps": 500}, level="GoToObjS4", episodes=200, eval_episodes=60)
    metrics, untrained = run.result["metrics"], run.evaluate(step=0)["metrics"]
    assert metrics["rollout_success"] >= 0.9
    assert metrics["rollout_success"] > metrics["random_rollout_success"] + 0.2
    assert metrics["rollout_success"] > untrained["rollout_success"] + 0.2


def test_a_step_of_bp_is_a_step_of_autograd():
    class WithAutograd(BabyAI):
        gradients = robowb.Method.gradients

    options = {"steps": 12, "shards": 3, "eval_every": 0, "device": "cpu"}
    by_hand, automatic = (
        robowb.fit(cls(preset="smoke", condition="bp", eval_episodes=1), **options).load()
        for cls in (BabyAI, WithAutograd)
    )
    torch.testing.assert_close([*by_hand.W, *by_hand.b], [*automatic.W, *automatic.b])


def test_w_minus_q_follows_the_decay_alone_and_c_never_changes():
    run = fit({"steps": 10, "lr": 0.1}, momentum=0, weight_decay=0.05)
    start, end = run.load(step=0), run.load()
    for layer in range(2):
        expected = (start.W[layer + 1] - start.Q[layer]) * (1 - 0.1 * 0.05) ** 10
        torch.testing.assert_close(end.W[layer + 1] - end.Q[layer], expected)
    assert torch.equal(start.C, end.C) and not torch.allclose(start.Q[0], end.Q[0], atol=1e-3)


def test_every_condition_starts_alike_and_the_two_seeds_are_separate(demo_runs):
    def start(run):
        return (Path(run) / "checkpoints/step_000000000/model.safetensors").read_bytes()

    assert len({start(run) for run in demo_runs.glob("*/")}) == 1
    base, reordered, reseeded = (
        fit({"steps": 2}, **c) for c in ({}, {"shuffle_seed": 1}, {"model_seed": 1})
    )
    assert start(base) == start(reordered) != start(reseeded)
    assert weights_of(base) != weights_of(reordered)


def test_the_result_has_the_references_fields():
    run = fit({"log_every": 1}, epochs=15, history=2, predictor="neuron")
    result, rows = run.result, run.manifest["contract"]["data.train_size"]
    per_epoch = -(-rows // 32)

    assert list(json.loads((run.path / "result.json").read_text())) == sorted(result)
    assert (result["stage"], result["condition"]) == ("babyai_shared_b0", "sdil")
    assert (result["finite"], result["first_nonfinite_epoch"]) == (True, None)
    assert (result["step"], result["epochs_completed"]) == (15 * per_epoch, 15)
    losses = [row["loss"] for row in run.rows("train")][per_epoch : 2 * per_epoch]
    sizes = [32] * (per_epoch - 1) + [rows - 32 * (per_epoch - 1)]
    assert result["epoch_history"][1] == {
        "epoch": 2,
        "train_loss": pytest.approx(np.average(losses, weights=sizes)),
    }

    words = len(result["data"]["vocabulary"])
    forward, feedback = (2 * 992 + 1) * 32 + 33 * 32 + 33 * 7, 32 * 32 + 7 * 32
    count = forward + feedback + 2 * 32 * (words + 2)
    assert result["training"].items() >= {
        "batch_size": 32,
        "model_seed": 4101,
        "shuffle_seed": 4101,
        "neutral_examples_per_epoch": rows,
        "history_steps": 2,
        "parameter_count_including_reciprocal_context_predictor": count,
    }.items()  # fmt: skip
    for name in ("validation", "mission_lesion_validation"):
        assert set(result[name]) == {"loss", "accuracy", "examples"}
    for name, prefix in [("rollout", ""), ("mission_lesion_rollout", "lesion_")]:
        assert set(result[name]) == {"success", "mean_return", "mean_length", "episodes"}
        assert result[name]["success"] == result["metrics"][f"{prefix}rollout_success"]
    assert len(result["predictor"]["r_squared"]) == 2
    assert set(result["provenance"]) == {
        *("git_commit", "git_dirty_tracked", "torch_version", "minigrid_version", "device"),
        *("cuda_visible_devices", "cuda_device_name", "cuda_peak_allocated_bytes"),
    }


def test_a_run_that_is_extended_in_mid_epoch_keeps_its_predictor():
    unbroken = fit({"steps": 25, "out": "unbroken"})
    fit({"steps": 13, "out": "extended"})
    extended = fit({"steps": 25, "out": "extended"})
    assert weights_of(extended) == weights_of(unbroken)
    assert extended.result["epoch_history"] == unbroken.result["epoch_history"]


@pytest.mark.parametrize("condition", ["sdil", "bp"])
def test_divergence_is_a_result(condition):
    run = fit({"lr": 1e12}, condition=condition, stage="mine")
    result = run.result
    assert run.status["state"] == "finished" and "diverged" in run.status["reason"]
    assert (result["finite"], result["first_nonfinite_epoch"], result["epochs_completed"]) == (
        False,
        1,
        0,
    )
    assert result["stage"] == "mine" and result["rollout"]["episodes"] == 4
    assert "NaN" not in (run.path / "result.json").read_text()


def test_collecting_in_parallel_gives_the_bots_episodes_in_order():
    data = collect("GoToLocalS5N2", episodes=250, validation_episodes=3)
    expected = [demonstrate(data.metadata["env_id"], seed) for seed in range(250)]
    assert data.train.digest() == Split.of(expected, data.metadata["vocabulary"]).digest()
    assert data.metadata["vocabulary"] == sorted(data.metadata["vocabulary"])
    assert 250 <= data.metadata["validation_seed_start"] < min(data.rollout_seeds) - 3


def test_a_written_file_trains_like_the_collected_data_and_may_move():
    data = collect("GoToLocalS5N2", episodes=100, validation_episodes=20)
    data.write("demos.npz")
    from_file = fit({"out": "from_file"}, data="demos.npz")
    assert weights_of(from_file) == weights_of(fit())

    Path("demos.npz").rename("moved.npz")
    assert from_file.load().W[0].shape == (32, 984)
    assert (
        from_file.evaluate(data="moved.npz", device="cpu")["metrics"] == from_file.result["metrics"]
    )
    for config, advice in [
        ({"level": "GoToObjS6"}, "Leave level out"),
        ({"eval_episodes": 501}, "500"),
    ]:
        with pytest.raises(robowb.BadInput, match=advice):
            fit(data="moved.npz", **config)


@pytest.mark.skipif(not SUPPLIED.exists(), reason="needs a file in the reference's layout")
def test_a_file_from_elsewhere_opens_as_it_is():
    data = Demonstrations.read(SUPPLIED)
    assert (data.train.episodes, len(data.train.action), len(data.rollout_seeds)) == (
        1500,
        5212,
        100,
    )
    ours = Split.of(
        [demonstrate(data.metadata["env_id"], s) for s in range(20)], data.metadata["vocabulary"]
    )
    for name in ("image", "direction", "action", "mission_bow"):
        assert np.array_equal(getattr(ours, name), getattr(data.train, name)[: len(ours.action)])
