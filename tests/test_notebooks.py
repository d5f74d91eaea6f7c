"""Every shipped notebook under plain papermill."""

import contextlib
import sys
import zipfile
from pathlib import Path

import hatchling.build
import papermill
import pytest
from commands import PAPERMILL, ROOT, call, cli, outputs, write_notebook

import robowb
from robowb.engine.method import declared_fields
from robowb.engine.options import OPTION_TYPES
from robowb.jobs.notebooks import open_notebook, shipped
from robowb.methods.babyai import BabyAI
from robowb.methods.cte import CTE
from robowb.methods.imitation import Imitation
from robowb.methods.lerobot import LeRobot
from robowb.methods.prise import Adapt, Pretrain
from robowb.methods.prise.method import PARAMETERS, Stages
from robowb.methods.vla import VLA
from robowb.methods.world_model import WorldModel

EVERY = [path for kind in ("train", "reports", "templates") for path in shipped(kind).values()]


@pytest.mark.parametrize("name", shipped("train"))
def test_training_notebooks_run_at_smoke_size(name):
    words = ["-p", "preset", "smoke", "-y", "lr: 1e-2", "-p", "deterministic", "false"]
    call(PAPERMILL, ROOT / f"nbs/train/{name}.ipynb", "out.ipynb", *words)

    # Of a notebook with stages, the last.
    runs = map(robowb.Run, Path("papermill_runs").glob(f"{name}-*"))
    run = max(runs, key=lambda run: run.status["timestamp"])
    assert (
        run.result
        and run.manifest["contract"].items() >= {"lr": 0.01, "deterministic": False}.items()
    )
    assert not [out for out in outputs("out.ipynb") if out.get("name") == "stderr"]
    # However often they were redrawn, the cell holds one bar and one picture.
    said, *shown = outputs("out.ipynb", "run = robowb.fit")
    bar, curves = (out.data["text/html"] for out in shown)
    assert said.text == f"Training into papermill_runs/{run.path.name}.\n"
    assert "<progress" in bar and "finished" in bar and "data:image/png" in curves


# A report that needs other runs than the demo's is run in its method's tests.
@pytest.mark.parametrize(
    "name",
    sorted(
        shipped("reports").keys()
        - {"cte", "imitation", "lerobot", "prise", "rollouts", "vla", "world_model"}
    ),
)
def test_report_notebooks_run_on_the_runs_folder(name, demo_runs, monkeypatch):
    monkeypatch.setenv("ROBOWB_RUNS_DIR", str(demo_runs))
    call(PAPERMILL, shipped("reports")[name], "out.ipynb")
    assert any("image/png" in out.get("data", {}) for out in outputs("out.ipynb"))
    assert not [out for out in outputs("out.ipynb") if out.get("name") == "stderr"]


def test_plain_papermill_is_stopped_by_an_unknown_name():
    done = call(
        PAPERMILL, shipped("train")["babyai"], "out.ipynb", "-p", "presett", "smoke", code=1
    )
    assert "Did you mean 'preset'" in done.stderr and not Path("papermill_runs").exists()


@pytest.mark.parametrize("path", EVERY, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_papermill_reads_the_parameters_that_robowb_does(path):
    declared = open_notebook(path).declared
    assert set(papermill.inspect_notebook(str(path))) == set(declared)
    assert all(parameter.help for parameter in declared.values())


@pytest.mark.parametrize(
    "name, cls",
    [
        ("babyai", BabyAI),
        ("cte", CTE),
        ("imitation", Imitation),
        ("lerobot", LeRobot),
        ("vla", VLA),
        ("world_model", WorldModel),
    ],
)
def test_a_notebook_offers_every_field_and_option_with_its_default(name, cls):
    declared = open_notebook(name).parameters
    assert set(declared) == {*declared_fields(cls), *OPTION_TYPES}
    for preset in cls.presets:
        defaults = {name: p.default for name, p in declared.items()} | {"preset": preset}
        method, options = robowb.configure(cls, defaults)
        assert method.config == cls(preset=preset).config
        assert all(options.get(k, v) == v for k, v in cls.presets[preset].items())


def test_the_notebook_with_stages_offers_every_field_and_leaves_each_to_its_preset():
    declared = open_notebook("prise").parameters
    assert sorted(declared) == PARAMETERS
    given = {name: p.default for name, p in declared.items() if p.default is not None}
    for preset in Pretrain.presets:
        stages = Stages(given | {"preset": preset})
        assert stages.pretrain.config == Pretrain(preset=preset).config
        assert stages.adapt().config == Adapt(preset=preset, scratch={"preset": preset}).config


def test_the_notebook_from_new_runs_as_it_is_and_learns():
    cli("new", "first try")
    assert "first-try-" in cli("run", "first try.ipynb").stdout

    (folder,) = Path("papermill_runs").iterdir()
    metrics = robowb.Run(folder).result["metrics"]
    assert metrics["success"] > 0.9 and metrics["random_success"] < 0.1
    assert robowb.Run(folder).evaluate(step=0)["metrics"]["success"] < 0.1


def test_curves_are_redrawn_while_a_cell_trains():
    cell = f"""
import sys, time
sys.path.insert(0, {str(Path(__file__).parent)!r})
import robowb, toys
from IPython.display import DisplayHandle

drawn, update = [], DisplayHandle.update
DisplayHandle.update = lambda self, new, **how: (drawn.append(new), update(self, new, **how))

def pictures():
    return {{new.html for new in drawn if hasattr(new, "html")}} - {{""}}

class Patient(toys.Line):
    def after_step(self, model, step):
        time.sleep(0.1 if len(pictures()) < 2 else 0)

robowb.fit(Patient(), steps=600, device="cpu")
print(len(pictures()))
"""
    call(PAPERMILL, write_notebook("live.ipynb", "", cell), "out.ipynb")
    assert int(outputs("out.ipynb")[-1].text) >= 3


def test_the_wheel_carries_the_shipped_notebooks(tmp_path):
    with contextlib.chdir(ROOT):
        built = hatchling.build.build_wheel(str(tmp_path))
    with zipfile.ZipFile(built) as wheel:
        wheel.extractall("site")
    script = "import sys; sys.path.insert(0, 'site'); from robowb.jobs.notebooks import shipped\n"
    script += "for kind in ('train', 'reports', 'templates'): print(*shipped(kind).values())"
    found = [Path(path) for path in call(sys.executable, "-c", script).stdout.split()]
    assert [path.name for path in found] == [path.name for path in EVERY]
    assert all("site" in path.parts for path in found)
