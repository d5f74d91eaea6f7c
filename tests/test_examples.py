"""The examples of the README and the manual run as they are written. `make manual-test` runs these.

A page's blocks run in order in one kernel, in an empty folder, as in a user's notebook. Comments
right above a block, which readers do not see, say more:

    <!-- needs: a download -->          it is not run; NEEDS has the reasons that count
    <!-- file: sweep.yaml -->           it is written to that file
    <!-- quick: "3000" -> "20" -->      some of its text is replaced, so that it takes seconds
    <!-- quick: + -p preset smoke -->   each `robowb run` and `robowb sweep` in it gets these words
"""

import os
import re
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from commands import ROOT
from nbclient import NotebookClient

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS = {"a download", "a GPU", "a cluster", "a robot", "a person", "an install"}
BLOCK = re.compile(r"(?ms)((?:^<!-- [^\n]* -->\n)*)^```(\w*)\n(.*?)^```")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def quickened(source, how):
    if how.startswith("+ "):
        line = r"(?m)^(robowb (?:run|sweep) (?:[^#\n]*\\\n)*[^#\n]*?)( +#.*)?$"
        changed = re.sub(line, lambda found: f"{found[1]} {how[2:]}", source)
    else:
        changed = source.replace(*re.fullmatch(r'"(.+)" -> "(.*)"', how).groups())
    assert changed != source, f"{how} changes nothing"
    return changed


def cells(page):
    """A cell for each block that is to run."""
    for comments, language, source in BLOCK.findall(page.read_text()):
        told = re.findall(r"<!-- (\w+): (.*) -->", comments)
        assert {word for word, _ in told} <= {"needs", "file", "quick"}, comments
        for how in (text for word, text in told if word == "quick"):
            source = quickened(source, how)
        if needs := dict(told).get("needs"):
            assert needs in NEEDS, needs
        elif file := dict(told).get("file"):
            yield f"%%writefile {file}\n{source}"
        elif language in ("python", "sh"):
            yield f"%%bash -e\n{source}" if language == "sh" else source


@each_page
def test_the_comments_above_the_examples_are_understood(page):
    above_blocks = "".join(comments for comments, _, _ in BLOCK.findall(page.read_text()))
    assert len(re.findall(r"(?m)^<!-- \w+:", page.read_text())) == above_blocks.count("\n")
    assert all(cells(page))


def test_a_quick_example_keeps_its_comments_and_its_other_commands():
    source = "robowb run a \\\n  --out b  # why\nrobowb report b\n"
    assert quickened(source, "+ -p c 1") == "robowb run a \\\n  --out b -p c 1\nrobowb report b\n"


@pytest.mark.manual
@each_page
def test_the_examples_run(page):
    if not (sources := list(cells(page))):
        pytest.skip("has no example that runs here")
    Path("papermill_runs").mkdir()
    for file in [*ROOT.glob("papermill_runs/*.yaml"), *ROOT.glob("papermill_runs/*.py")]:
        shutil.copy(file, "papermill_runs")
    Path(".venv").symlink_to(sys.prefix)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    try:
        NotebookClient(notebook, timeout=900).execute(env=os.environ | {"PATH": path})
    finally:
        # pytest shows this after a failure, and with -rP always.
        for cell in notebook.cells:
            for output in cell.outputs:
                print(output.get("text") or output.get("data", {}).get("text/plain", ""))
