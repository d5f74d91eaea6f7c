"""Tables and figures over several real runs."""

import csv
import json
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
import torch
from commands import cli
from scipy import stats
from toys import Line, Steering

import robowb
from robowb.analysis import run_summary
from robowb.analysis.comparison import overview
from robowb.experiment import load

ODD = "<b>=1+1_&"


def test_runs_are_grouped_by_what_differs_and_a_failure_stays_visible(monkeypatch):
    def fit(out, slope, seed):
        run = robowb.fit(Line(slope=slope), out=f"study/{out}", seed=seed, steps=4, device="cpu")
        return run.result["metrics"]["weight"]

    first = [fit(f"a{seed}", 1, seed) for seed in range(3)]
    second = [fit(f"b{seed}", 2, seed) for seed in range(3, 7)]
    fit("a0-again", 1, 0)
    fit("c0", 3, 0)
    monkeypatch.setenv("ROBOWB_MISHAP", "bug at 2")
    with pytest.raises(ZeroDivisionError):
        fit("c1", 3, 1)

    found = robowb.compare("study", metric="weight")
    summary, against = found.summary().set_index("group"), found.improvement().set_index("group")
    assert summary["runs"].to_dict() == {
        "slope=1.0": "4 finished",
        "slope=2.0": "4 finished",
        "slope=3.0": "1 finished, 1 failed",
    }
    # The repeat of seed 0 is no new evidence.
    interval = stats.ttest_1samp(first, 0).confidence_interval()
    assert tuple(summary.loc["slope=1.0", ["mean_low", "mean_high"]]) == pytest.approx(interval)
    assert summary.loc["slope=2.0", "iqm"] == pytest.approx(stats.trim_mean(second, 0.25))
    welch, wins = stats.ttest_ind(second, first, equal_var=False), stats.mannwhitneyu(second, first)
    assert against.loc["slope=2.0", "p"] == pytest.approx(welch.pvalue)
    assert against.loc["slope=2.0", "probability"] == pytest.approx(wins.statistic / 12)
    assert "too few seeds" in against.loc["slope=3.0", "verdict"]

    assert set(found.improvement(baseline={"slope": 2.0})["baseline"]) == {"slope=2.0"}

    for frame in (found.runs, found.results, found.curves(), found.paired()):
        assert "c1" in set(frame["run"])
    rows = {row.pop("metric"): row for row in overview(found)}
    half = 4.303 * statistics.stdev(first) / 3**0.5
    assert rows["weight"]["slope=1.0"] == f"{statistics.mean(first):.4g} ± {half:.2g}"
    assert "±" not in rows["weight"]["slope=3.0"]
    assert any("1 failed" in text.get_text() for text in found.plot("loss").legends[0].texts)


def test_runs_are_paired_by_seed_on_their_episodes_and_names_stay_text():
    options = {"steps": 20, "lr": 0.3, "eval_every": 0, "device": "cpu"}
    fleeing = robowb.fit(Steering(forgets=0), out="study/" + ODD, **options)
    steering = robowb.fit(Steering(), out="study/=1+1", **options)
    found = robowb.compare([fleeing, steering])
    (row,) = found.paired().to_dict("records")
    gap = steering.result["metrics"]["success"] - fleeing.result["metrics"]["success"]
    differing = row["only_run"] + row["only_baseline"]
    assert row["difference"] == pytest.approx(gap) and gap > 0 and row["episodes"] == 23
    assert row["p"] == pytest.approx(stats.binomtest(row["only_run"], differing).pvalue)

    files = {file.name: file for file in found.export("paper")}
    with files["runs.csv"].open() as file:
        assert [row["run"] for row in csv.DictReader(file)] == [ODD, "'=1+1"]
    assert r"\<b\>=1+1\_\&" in files["runs.md"].read_text()
    assert r"\textless{}b\textgreater{}=1+1\_\&" in files["runs.tex"].read_text()
    assert files["summary.pdf"].read_bytes().startswith(b"%PDF")
    assert "<svg" in files["curves.svg"].read_text()
    if shutil.which("pdflatex"):
        tables = "".join(rf"\input{{{file}}}\par" for file in Path().glob("paper/*.tex"))
        start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        Path("all.tex").write_text(rf"{start}{tables}\end{{document}}")
        subprocess.run(["pdflatex", "-halt-on-error", "all"], check=True, stdin=subprocess.DEVNULL)


def test_every_checkpoint_is_evaluated_once(monkeypatch):
    run = robowb.fit(Line(), out="run", steps=4, save_every=2, lr=0.1, device="cpu")
    seen, evaluate = [], load.evaluate_checkpoint

    def spy(run, step, *more):
        seen.append(step)
        return evaluate(run, step, *more)

    monkeypatch.setattr(load, "evaluate_checkpoint", spy)

    frame = run.evaluate_all(device="cpu")
    assert frame["weight"].tolist() == [run.load(step)[1].weight.item() for step in (0, 2, 4)]
    assert run.evaluate_all(probes="1").equals(frame) and seen == [0, 2, 4]
    assert run.evaluate_all(probes=5, device="cpu")["probes"].tolist() == [5] * 3

    seen.clear()
    run.resume(steps=6)
    assert run.evaluate_all(device="cpu")["step"].tolist() == [0, 2, 4, 6] and seen == [6]
    printed = json.loads(cli("eval", "run", "--step", "all", "--json").stdout)
    assert [result["metrics"]["weight"] for result in printed[:3]] == frame["weight"].tolist()


def test_weights_are_read_from_the_checkpoints():
    run = robowb.fit(Line(), steps=4, save_every=2, lr=0.1, device="cpu")
    history = run_summary.weight_history(run).query("tensor == '1.weight'")
    values = [run.load(step)[1].weight.item() for step in (0, 2, 4)]
    assert history["rms"].tolist() == pytest.approx([abs(value) for value in values])
    assert history["change"].tolist() == pytest.approx([abs(value - values[0]) for value in values])


def test_every_layer_of_a_deep_model_is_drawn():
    class Deep(Line):
        def build_model(self):
            middle = [torch.nn.Linear(3, 3) for _ in range(10)]
            return torch.nn.Sequential(torch.nn.Linear(1, 3), *middle, torch.nn.Linear(3, 1))

        def evaluate(self, model, evaluation):
            return {}

    run = robowb.fit(Deep(), steps=2, lr=0.1, device="cpu")
    before, after = (run.load(step)[10].weight for step in (0, 2))
    row = run.weights().query("tensor == '10.weight' and step == 2").iloc[0]
    assert row["norm"] == pytest.approx(after.norm().item())
    assert row["drift"] == pytest.approx(((after - before).norm() / before.norm()).item())
    labels = [label.get_text() for label in run.plot_weights().axes[0].get_yticklabels()]
    assert labels == [f"{layer}.weight" for layer in range(12)]
