"""What each release has stored still opens, gives the same values, and can be continued."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from commands import ROOT, files_of
from files import flat
from fixture_values import observed
from safetensors.torch import load_file

import robowb

RELEASES = sorted(folder.name for folder in (ROOT / "tests/stored").glob("*/"))
each_release = pytest.mark.parametrize("release", RELEASES)
first_release = pytest.mark.parametrize("release", ["release-0.1"])


@pytest.fixture(autouse=True)
def a_copy_of_a_release(release, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored" / release, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("ROBOWB_CACHE_DIR", str(tmp_path / "cache"))


@each_release
def test_runs_checkpoints_data_and_the_sweep_give_what_they_gave():
    frames = set(Path("cache/frames").glob("*/"))
    assert observed() == json.loads(Path("expected.json").read_text())
    assert set(Path("cache/frames").glob("*/")) == frames != set()


@each_release
def test_a_run_is_evaluated_again_and_goes_on():
    run = robowb.Run("run", trust=True)
    before = run.result["metrics"]["error"]
    assert run.evaluate()["metrics"]["error"] == before
    assert run.resume(steps=8).result["metrics"]["error"] < before
    assert [row["step"] for row in run.rows("train")] == [*range(1, 9)]


@first_release
def test_a_sweep_has_nothing_left_to_do(capsys):
    before = files_of("sweep")
    robowb.sweep(notebook="line.ipynb", grid={"seed": range(3)}, out="sweep", dry_run=True)
    assert "sweep: 3 finished." in capsys.readouterr().err and files_of("sweep") == before


def script_of(name):
    """As in the script's own process, where the class belongs to `__main__`."""
    script = Path(f"own/{name}.py").absolute()
    script.write_text(script.read_text().partition("if __name__")[0])
    return runpy.run_path(str(script), run_name="__main__")


@first_release
@pytest.mark.parametrize("name", ["cloning", "decayed", "resting"])
def test_a_method_that_names_robowbs_modules_loads_is_found_again_and_goes_on(name):
    run = robowb.Run(f"own/{name}", trust=True)
    saved = load_file(run.path / "checkpoints/step_000000004/model.safetensors")
    weights = run.load().state_dict()
    assert all(torch.equal(weights[key], tensor) for key, tensor in saved.items())
    assert run.evaluate(device="cpu")["metrics"] == pytest.approx(run.result["metrics"], rel=1e-5)

    found = script_of(name)
    options = found["OPTIONS"] | {"out": run.path, "device": "cpu"}
    assert len(robowb.fit(found["METHOD"], **options).manifest["launches"]) == 1
    assert run.resume(steps=6).result["step"] == 6
    assert robowb.fit(found["METHOD"], **options | {"steps": 8}).manifest["changes"] == []


@first_release
def test_a_run_keeps_its_split_and_scales_and_a_new_one_gets_todays(capsys):
    run = robowb.Run("own/resting", trust=True)
    split, loss = (run.path / "split.json").read_text(), run.result["metrics"]["validation_loss"]
    data = robowb.open_dataset("own/resting.h5")
    state, action = data.values("state"), data.values("action")
    flat("shifted.h5", [40] * 5, proprio=state, action=action + 50)
    assert run.evaluate(data="shifted.h5")["metrics"]["validation_loss"] > loss + 20

    shutil.copytree(run.path, "papermill_runs/resting-stored")
    found = script_of("resting")
    new = robowb.fit(found["METHOD"], **found["OPTIONS"])
    assert "keeps each instruction" in (said := capsys.readouterr().err) and "floor" in said
    assert (new.path / "split.json").read_text() != split

    assert run.resume(steps=6, nproc=1, launcher="torchrun").manifest["changes"] == []
    assert (run.path / "split.json").read_text() == split
    assert run.evaluate(4)["metrics"]["validation_loss"] == pytest.approx(loss)


@first_release
def test_a_run_on_values_that_were_read_wrongly_says_so(capsys):
    run, why = robowb.Run("own/late", trust=True), "own actions, where release 0.1 read obs/actions"
    assert run.evaluate()["metrics"]["validation_loss"] != run.result["metrics"]["validation_loss"]
    assert why in capsys.readouterr().err
    with pytest.raises(robowb.BadInput, match=why):
        run.resume(steps=6)
    assert "trained on 1 of its 1 validation episodes" in run._repr_html_()
