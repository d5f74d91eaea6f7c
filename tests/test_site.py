"""What the site's pages are made of. `make site` renders them, and checks their links."""

import shutil
from pathlib import Path

import build_site
import nbformat
from commands import ROOT
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor


def test_no_word_of_a_notebooks_opening_is_lost_to_its_title():
    for path in shutil.copytree(ROOT / "nbs", Path("nbs")).rglob("*.ipynb"):
        title, *opening = nbformat.read(path, 4).cells[0].source.splitlines()
        build_site.set_title_apart(path)
        (page := NBProcessor(path, procs=FrontmatterProc)).process()
        front = page.nb.frontmatter_
        shown = front.get("description", "") + "".join(cell.source for cell in page.nb.cells[1:])
        assert front["title"] == title.removeprefix("# "), path
        assert [line for line in opening if line.removeprefix("> ") not in shown] == [], path
