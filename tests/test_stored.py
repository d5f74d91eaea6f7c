"""What each release has stored still opens, gives the same values, and can be continued."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from commands import ROOT, files_of
from safetensors.torch import load_file
from store_fixtures import observed

import robowb


@pytest.fixture(autouse=True, params=sorted(p.name for p in (ROOT / "tests/stored").glob("*/")))
def a_copy_of_a_release(request, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored" / request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("ROBOWB_CACHE_DIR", str(tmp_path / "cache"))


def test_runs_checkpoints_data_and_the_sweep_give_what_they_gave():
    frames = set(Path("cache/frames").glob("*/"))
    assert observed() == json.loads(Path("expected.json").read_text())
    assert set(Path("cache/frames").glob("*/")) == frames != set()


def test_a_run_is_evaluated_again_and_goes_on():
    run = robowb.Run("run", trust=True)
    before = run.result["metrics"]["error"]
    assert run.evaluate()["metrics"]["error"] == before
    assert run.resume(steps=8).result["metrics"]["error"] < before
    assert [row["step"] for row in run.rows("train")] == [*range(1, 9)]


def test_a_sweep_has_nothing_left_to_do(capsys):
    before = files_of("sweep")
    robowb.sweep(notebook="line.ipynb", grid={"seed": range(3)}, out="sweep", dry_run=True)
    assert "sweep: 3 finished." in capsys.readouterr().err and files_of("sweep") == before


@pytest.mark.parametrize("name", ["cloning", "decayed"])
def test_a_method_that_names_robowbs_modules_loads_is_found_again_and_goes_on(name):
    run, script = robowb.Run(f"own/{name}", trust=True), Path(f"own/{name}.py").absolute()
    saved = load_file(run.path / "checkpoints/step_000000004/model.safetensors")
    weights = run.load().state_dict()
    assert all(torch.equal(weights[key], tensor) for key, tensor in saved.items())
    assert run.evaluate(device="cpu")["metrics"] == pytest.approx(run.result["metrics"], rel=1e-5)

    # As in the script's own process, where the class belongs to `__main__`.
    text = script.read_text().partition("if __name__")[0]
    script.write_text(text)
    found = runpy.run_path(str(script), run_name="__main__")
    options = found["OPTIONS"] | {"out": run.path, "device": "cpu"}
    assert len(robowb.fit(found["METHOD"], **options).manifest["launches"]) == 1
    assert run.resume(steps=6).result["step"] == 6
    assert robowb.fit(found["METHOD"], **options | {"steps": 8}).manifest["changes"] == []
