"""Tables and figures over several real runs."""

import statistics

import pytest
from toys import Line

import robowb
from robowb.analysis import compare, weights
from robowb.runs.folder import find_runs


def test_runs_are_grouped_by_what_differs_and_a_failure_stays_visible(monkeypatch):
    def fit(out, slope, seed):
        return robowb.fit(Line(slope=slope), out=f"study/{out}", seed=seed, steps=4, device="cpu")

    found = [fit(f"a{seed}", 1, seed).result["metrics"]["weight"] for seed in range(3)]
    fit("a0-again", 1, 0)
    fit("b0", 2, 0)
    monkeypatch.setenv("MISHAP", "bug at 2")
    with pytest.raises(ZeroDivisionError):
        fit("b1", 2, 1)

    runs = find_runs(["study"])
    groups = compare.group_runs(runs)
    assert all(", data=" in label for label in groups)
    groups = {label.partition(",")[0]: members for label, members in groups.items()}
    rows = {row.pop("metric"): row for row in compare.results_table(groups)}
    assert rows["runs"] == {"slope=1.0": "4 finished", "slope=2.0": "1 finished, 1 failed"}
    # The repeat of seed 0 is no new evidence, so the interval has two degrees of freedom.
    half = 4.303 * statistics.stdev(found) / 3**0.5
    assert rows["weight"]["slope=1.0"] == f"{statistics.mean(found):.4g} ± {half:.2g}"
    assert "±" not in rows["weight"]["slope=2.0"]
    assert (
        compare.runs_table(runs)[-1].items() >= {"run": "b1", "state": "failed", "seed": 1}.items()
    )

    faint_and_mean = compare.plot_groups(groups, ["loss"]).axes[0].lines
    assert [len(line.get_xdata()) for line in faint_and_mean] == [4] * 5 + [4, 2, 2]


def test_weights_are_read_from_the_checkpoints():
    run = robowb.fit(Line(), steps=4, save_every=2, lr=0.1, device="cpu")
    history = weights.weight_history(run).query("tensor == '1.weight'")
    values = [run.load(step)[1].weight.item() for step in (0, 2, 4)]
    assert history["rms"].tolist() == pytest.approx([abs(value) for value in values])
    assert history["change"].tolist() == pytest.approx([abs(value - values[0]) for value in values])
