"""What releases since 0.2 have stored beside plain runs opens, gives the same, and goes on."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from commands import ROOT, cli, files_of, weights_of
from fixture_values import READINGS, of_rollouts, of_training

import robowb
from robowb.envs.journal import Journal

RELEASES = {
    file.parent.name: json.loads(file.read_text())
    for file in sorted(ROOT.glob("tests/stored/*/values.json"))
}
each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture(autouse=True)
def recorded(release, tmp_path, monkeypatch):
    """The values of a release, a copy of which is the working directory."""
    shutil.copytree(ROOT / "tests/stored" / release, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("ROBOWB_CACHE_DIR", str(tmp_path / "cache"))
    return RELEASES[release]


def about(value):
    """What equals `value`, apart from the rounding that differs between processors."""
    if isinstance(value, dict):
        return {key: about(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(about, value))
    return pytest.approx(value, rel=1e-4, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release, own in RELEASES.items() for name in own if name != "longer"],
)
def test_it_gives_what_it_gave(recorded, name):
    assert READINGS[name]() == about(recorded[name])


@each_release
@pytest.mark.parametrize("name", ["dagger", "growing"])
def test_a_run_goes_on_with_its_average_its_state_its_modules_and_its_rounds(recorded, name):
    Path("own/stored_helper.py").unlink()
    rounds = files_of(f"own/{name}/rounds")
    run = robowb.Run(f"own/{name}", trust=True).resume(steps=5)
    assert of_training(run) == about(recorded["longer"][name])
    assert files_of(f"own/{name}/rounds") == rounds != {} and run.manifest["changes"] == []


@each_release
def test_a_script_finds_its_run_again_until_an_input_is_edited(monkeypatch):
    monkeypatch.syspath_prepend("own")
    found = runpy.run_path(str(Path("own/dagger.py").absolute()), run_name="__main__")
    options = found["OPTIONS"] | {"out": "own/dagger"}
    assert len(robowb.fit(found["METHOD"], **options).manifest["launches"]) == 1
    # With this edit the loss stays the same, so only the record of the inputs can tell.
    Path("own/weight.txt").write_text("2.0\n")
    with pytest.raises(robowb.BadInput, match=r"weight\.txt"):
        robowb.fit(found["METHOD"], **options | {"steps": 5})


@each_release
def test_kept_evaluations_are_not_computed_again():
    before = {file: file.stat().st_ino for file in files_of("run/evaluations")}
    robowb.Run("run", trust=True).evaluate_all()
    assert {file: file.stat().st_ino for file in files_of("run/evaluations")} == before != {}


@each_release
def test_an_interrupted_rollout_ends_from_its_journal_as_a_whole_one(recorded, monkeypatch):
    monkeypatch.setattr(Journal, "write", lambda *_: pytest.fail("a batch was played again"))
    words = ["--env", "two_room", "-p", "max_steps", 6, "--episodes", 2, "--trust"]
    cli("rollout", "own/dagger", *words, "--out", "interrupted")
    assert of_rollouts("interrupted") == about(recorded["played"])


@each_release
def test_trials_go_on_in_their_order_with_every_verdict(recorded, monkeypatch):
    answers = iter(["", "y", "the last", ""])
    monkeypatch.setattr("builtins.input", lambda question: next(answers))
    robowb.trials(["own/dagger", "methods/imitation"], "trials", starts=3)
    rows = of_rollouts("trials")["rows"]
    assert [*rows[0:2], *rows[3:5]] == recorded["trials"]["rows"]
    assert {rows[2][-1], rows[5][-1]} == {"slipped", "the last"}


@each_release
def test_the_jobs_of_a_sweep_and_of_a_search_are_known_to_have_ended(capsys):
    before = files_of("sweep")
    robowb.sweep(notebook="line.ipynb", grid={"seed": range(3)}, out="sweep", dry_run=True)
    assert capsys.readouterr().out.count("finished") == 3 and files_of("sweep") == before
    assert robowb.list_runs("search/trials")["state"].tolist() == ["scored", "scored"]


@each_release
@pytest.mark.exhaustive
def test_a_sweep_and_a_search_train_nothing_again():
    def trained():
        runs = (file.parent for file in Path().glob("s*/**/manifest.json"))
        return {run: (weights_of(run), len(robowb.Run(run).manifest["launches"])) for run in runs}

    before = trained()
    both = {"notebook": "line.ipynb", "metric": "-error", "jobs": 1}
    robowb.sweep(**both, grid={"seed": range(3)}, out="sweep")
    robowb.sweep(**both, search={"lr": [0.05, 0.2]}, trials=2, grid={"seed": [0]}, out="search")
    assert trained() == before != {}
