"""What a hurried user gets wrong: each either works, or is refused in one message."""

import shutil
from pathlib import Path

import pytest
import toys
from commands import ROOT

import robowb
from robowb import cli
from robowb.cli import commands
from robowb.methods.babyai import BabyAI, collect
from robowb.methods.cte import CTE
from robowb.methods.prise import Adapt
from robowb.methods.world_model import WorldModel

HOME = "~/mes données"


@pytest.fixture(autouse=True)
def things_in_a_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copytree(ROOT / "tests/stored/release-0.1", Path(HOME).expanduser())


@pytest.mark.parametrize(
    "slip, advice",
    [
        (lambda: robowb.fit(toys.Line(), out="x" * 300), "too long"),
        (lambda: robowb.fit(toys.Line(), batch_size=10**7), "only repeat"),
        (lambda: robowb.fit(toys.Line(), init_from=f"{HOME}/methods/cte"), "Nothing in .* fits"),
        (lambda: robowb.fit(BabyAI(data=f"{HOME}/dataset")), "as BabyAI demonstrations"),
        (lambda: robowb.fit(CTE(data=f"{HOME}/run")), "is no dataset"),
        (lambda: robowb.fit(Adapt(pretrained=f"{HOME}/methods/cte")), "no pre-training"),
        (lambda: robowb.Run(f"{HOME}/methods/cte").load(method=WorldModel()), "is a run of cte"),
        (lambda: robowb.Run(f"{HOME}/run").load(method=toys.Line), r"Write Line\(\)"),
        (lambda: robowb.Run(None), "must be text"),
    ],
)
def test_a_slip_in_python_is_named(slip, advice):
    with pytest.raises(robowb.BadInput, match=advice):
        slip()
    assert not Path("papermill_runs").exists()


@pytest.mark.parametrize(
    "words, advice",
    [
        (["run", "babyai", "-p", "workers", "-1"], "workers is -1, but must be at least 0.\n"),
        (["run", "babyai", "-f", f"{HOME}/expected.json"], "has no parameter"),
        (["join", f"{HOME}/dataset"], "is not a run"),
        (["demo", "--out", f"{HOME}/line.ipynb"], "is a file"),
        (["new", "mine", "--from", "your_data"], "Did you mean 'tutorials/your_data'"),
    ],
)
def test_a_slip_on_the_command_line_is_one_line(words, advice, capsys):
    def command():
        arguments = cli.parse(words)
        getattr(commands, arguments.function)(arguments)

    assert cli.exit_code(command) == 2
    assert advice in (said := capsys.readouterr().err) and said.count("\n") == 1


def test_a_checkpoint_that_lists_a_device_is_damaged():
    (sums,) = Path(HOME).expanduser().glob("methods/babyai/checkpoints/*/checksums.json")
    sums.write_text(sums.read_text().replace("config.json", "/dev/zero"))
    with pytest.raises(robowb.BadInput, match="damaged"):
        robowb.Run(f"{HOME}/methods/babyai").load()


def test_a_run_that_collected_its_data_is_judged_on_a_file():
    collect("GoToLocalS5N2", 8, 20).write("other.npz")
    run = robowb.Run(f"{HOME}/methods/babyai")
    assert run.evaluate(data="other.npz", eval_episodes=3)["metrics"]["rollout_episodes"] == 3
