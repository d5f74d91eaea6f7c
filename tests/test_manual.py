"""The README and the manual name only pages, commands and parameters that exist."""

import ast
import re
import shlex

import pytest
from commands import ROOT

from robowb.cli import parse
from robowb.jobs.notebooks import every_shipped, open_notebook

PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "papermill_runs/README.md")]
PAGES += sorted(ROOT.glob("docs/*.md"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_readme_names_every_page():
    table = (ROOT / "README.md").read_text().partition("## The manual")[2]
    assert [page.name for page in PAGES[3:] if f"(docs/{page.name})" not in table] == []


def test_examples_are_commands_with_the_parameters_that_they_name():
    targets = re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text())
    checked = 0
    for page in PAGES:
        assert set(re.findall(r"(?m)(?:^|`)make ([a-z-]+)[` ]", page.read_text())) <= set(targets)
        for block in blocks(page, "python"):
            ast.parse(block)
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            if line.startswith("robowb ") and "[--" not in line:
                arguments = parse(shlex.split(line, comments=True)[1:])
                if arguments.function == "run" and arguments.notebook in every_shipped():
                    open_notebook(arguments.notebook).check(dict(arguments.parameter))
                    checked += 1
    assert checked > 20
