"""The `robowb` command, as a user calls it."""

import json
import re
import sys
from pathlib import Path

import pytest
from commands import call, cli, files_of, outputs, write_notebook
from toys import Line

import robowb


def test_the_demo_prints_a_table_and_names_its_report(demo):
    folder, done = demo
    for condition in ("bp", "clean_kp", "raw_shared", "sdil"):
        run = robowb.Run(folder / "papermill_runs/demo" / condition)
        success = run.result["metrics"]["rollout_success"]
        assert re.search(rf"{condition} +1 finished +16 +{success:.1%}", done.stdout)
        assert run.result["condition"] == condition and run.manifest["notebook"] == "babyai"
        assert outputs(run.path / "notebook.ipynb", "plot_success")[0].data["image/png"]
    assert done.stderr.count("collecting for training: 100/100") == 1
    assert "\r" not in done.stderr and "\x1b" not in done.stderr

    page = (folder / done.stdout.rpartition("Report: ")[2].strip()).read_text()
    assert page.count('src="data:image/png') == 5 and 'src="data:image/gif' in page
    assert "reconstruction" in page and "Runs compared" in page
    assert not re.search(r"<script|<link|(src|href)=\"(?!data:|#)", page)


def test_reading_runs_loads_nothing_heavy(demo_runs):
    script = f"""
import sys, robowb, robowb.cli
heavy = {{"torch", "numpy", "pandas", "matplotlib", "papermill", "minigrid"}}
for words in (["--help"], ["status", "{demo_runs}"], ["list", "babyai"]):
    sys.argv[1:] = words
    try:
        assert robowb.cli.main() == 0
    except SystemExit as end:
        assert end.code == 0
assert not heavy & set(sys.modules), heavy & set(sys.modules)
run = robowb.Run("{demo_runs}/bp")
assert len(run.metrics) and run.result and run._repr_html_() and "torch" not in sys.modules
"""
    assert "raw_shared" in call(sys.executable, "-c", script).stdout


def test_status_and_eval_print_only_json(demo_runs):
    (demo_runs / "bp/status.json").write_text("{")
    listed = json.loads(cli("status", demo_runs, "--json").stdout)
    assert [run["state"] for run in listed] == ["failed", "finished", "finished", "finished"]

    before = files_of(demo_runs)
    again = json.loads(cli("eval", demo_runs / "sdil", "-p", "device", "cpu", "--json").stdout)
    assert again == {"step": 40, "metrics": listed[-1]["metrics"]}
    early = json.loads(
        cli("eval", "moved/sdil", "--step", 0, "-p", "eval_episodes", 3, "--json").stdout
    )
    assert (early["step"], early["metrics"]["rollout_episodes"]) == (0, 3)
    assert files_of(demo_runs) == before


@pytest.mark.parametrize(
    "words, advice",
    [
        ("run babyai -p condtion bp", "Did you mean 'condition'"),
        ("run babyai -p condition clean", "Did you mean 'clean_kp'"),
        ("run babyai -p steps 2.5", "whole number"),
        ("run babyai -p deterministic sure", "true or false"),
        ("run babyai --nproc two", "whole number"),
        ("run babyai -f missing.yaml", "No such file"),
        ("run baby-ai", "Did you mean 'babyai'"),
        ("demo -p stepz 3", "Did you mean 'steps'"),
        ("status nowhere", "no run at nowhere"),
        ("report .", "no run in ."),
        ("eval", "robowb eval --help"),
    ],
)
def test_bad_input_is_one_line_and_starts_no_kernel(words, advice):
    script = "import sys, robowb.cli; sys.modules['ipykernel'] = None; sys.executable = None; "
    done = call(
        sys.executable, "-c", script + "sys.exit(robowb.cli.main())", *words.split(), code=2
    )
    assert advice in done.stderr and len(done.stderr.splitlines()) == 1
    assert not done.stdout and not list(Path().iterdir())


def test_bad_input_that_only_the_kernel_can_see_is_refused_before_collecting():
    done = cli("run", "babyai", "--nproc", 3, code=2)
    assert "Choose nproc from 1, 2" in done.stderr
    assert "Traceback" not in done.stderr and "collecting" not in done.stderr
    assert not list(Path().iterdir())


def test_values_reach_the_notebook_typed_and_text_stays_text():
    cell = "lr: float = 0.1\nsteps = 1\nflag = True\nname = 'a=b'\nmode = ''\nsizes: list[int] = []"
    dump = "import json; json.dump([lr, steps, flag, name, mode, sizes], open('got.json', 'w'))"
    write_notebook("my {notebook}.ipynb", cell, dump)
    Path("values.yaml").write_text("lr: 1e-3\nsteps: 5\nmode: off\nsizes: [1, 2]\n")
    text = "\"; import os # {x} $(ls) \\n ' é\n007"
    words = ["-f", "values.yaml", "-p", "steps", "1e3", "-p", "flag", "false", "-p", "name", text]

    done = cli("run", "my {notebook}.ipynb", *words)
    assert Path("got.json").read_text() == json.dumps([0.001, 1000, False, text, "off", [1, 2]])
    assert Path(done.stdout.rpartition(" is ")[2].strip().rstrip(".")).is_file()


@pytest.mark.parametrize(
    "cell, code, words",
    [
        ("[][0]", 1, "IndexError"),
        ("import os; os._exit(3)", 1, "kernel died"),
        (
            "raise ModuleNotFoundError(\"No module named 'lerobot'\")",
            2,
            "make setup EXTRAS=lerobot",
        ),
    ],
)
def test_a_failing_notebook_says_why(cell, code, words):
    assert words in cli("run", write_notebook("bad.ipynb", "", cell), code=code).stderr


def test_a_report_shows_names_as_text_and_covers_a_run_that_failed(monkeypatch):
    class Labelled(Line):
        label: str = "</td><script>alert(1)</script> $\\broken$"

    monkeypatch.setenv("ROBOWB_MISHAP", "bug at 0")
    with pytest.raises(ZeroDivisionError):
        robowb.fit(Labelled(), out="runs/<b>bold", steps=4, device="cpu")
    monkeypatch.delenv("ROBOWB_MISHAP")
    robowb.fit(Labelled(label="$x^$"), out="runs/fine", steps=4, device="cpu")

    for paths, place in [
        ("runs/<b>bold", "runs/<b>bold/report.html"),
        ("runs", "runs/report.html"),
    ]:
        assert cli("report", paths).stdout == f"{place}\n"
        page = Path(place).read_text()
        assert "<script" not in page and "<b>" not in page
        assert "&lt;script&gt;" in page and "&lt;b&gt;bold" in page and "failed" in page

    Path("runs/report.html").write_text("my own page")
    assert "not a robowb report" in cli("report", "runs", code=2).stderr


def test_what_a_notebook_leaves_open_is_closed_when_its_kernel_ends():
    cell = """
log = open("log", "w")
log.write("unflushed")

class Writer:
    def __del__(self, write=__import__("pathlib").Path("closed").write_text):
        write("finalised")

writer = Writer()
writer.itself = writer
"""
    cli("run", write_notebook("mine.ipynb", "", cell))
    assert [Path(name).read_text() for name in ("log", "closed")] == ["unflushed", "finalised"]


def test_a_notebook_imports_modules_from_here_and_from_beside_it():
    Path("my ideas").mkdir()
    Path("here.py").write_text("A = 1")
    Path("my ideas/beside.py").write_text("B = 2")
    cell = "import here, beside; open('sum', 'w').write(str(here.A + beside.B))"
    cli("run", write_notebook("my ideas/mine.ipynb", "", cell))
    assert Path("sum").read_text() == "3"
