"""What the site's pages are made of. `make site` renders them, and checks their links."""

import re
import shutil
from pathlib import Path

import build_site
import nbformat
import pytest
import refresh_outputs
from commands import ROOT
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor

from robowb.jobs.notebooks import new_notebook


def test_no_word_of_a_notebooks_opening_is_lost_to_its_title():
    for path in shutil.copytree(ROOT / "nbs", Path("nbs")).rglob("*.ipynb"):
        title, *opening = build_site.site_links(nbformat.read(path, 4).cells[0].source).splitlines()
        build_site.set_title_apart(path)
        (page := NBProcessor(path, procs=FrontmatterProc)).process()
        front = page.nb.frontmatter_
        shown = front.get("description", "") + "".join(cell.source for cell in page.nb.cells[1:])
        assert front["title"] == title.removeprefix("# "), path
        assert [line for line in opening if line.removeprefix("> ") not in shown] == [], path


@pytest.mark.parametrize("name", refresh_outputs.NOTEBOOKS)
def test_a_notebook_for_users_shows_small_pictures_and_a_copy_has_none(name):
    text = (path := refresh_outputs.NOTEBOOKS[name]).read_text()
    assert "image/png" in text and len(text) <= refresh_outputs.MOST_BYTES
    words = re.sub(r"[\w+/]{200,}", "", text)
    assert not re.search(
        r'(_type|name)": "(error|stderr)"|/(tmp|home|root|work|usr)/|<video|<iframe|<a ', words
    )

    copy = new_notebook("mine", name if path.parent.name == "train" else f"tutorials/{name}")
    cells, shipped = (nbformat.read(own, 4).cells for own in (copy, path))
    assert [own.source for own in cells] == [own.source for own in shipped]
    assert not any(own.get("outputs") for own in cells)


def test_the_welcome_leads_to_every_tutorial_and_training_notebook():
    linked = re.findall(r"\]\(([\w/]+\.ipynb)\)", (ROOT / "nbs/welcome.ipynb").read_text())
    assert {ROOT / "nbs" / own for own in linked} == set(refresh_outputs.NOTEBOOKS.values())
