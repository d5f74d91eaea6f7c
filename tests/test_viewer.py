"""The viewer as a file and in JupyterLab. `make browser-test` runs the tests that need Chromium."""

import json
import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from commands import cli
from lab import SCREENSHOTS, Tab, chromium, jupyterlab
from recordings import marked, marks

import robowb
from robowb.data import viewer
from robowb.methods.imitation import Imitation

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"> & $x$"


def recorded():
    """Five episodes with two cameras. The actions of 1 are frozen, and those of 3 in degrees."""
    episodes = []
    for n in range(5):
        time = np.arange(60)[:, None] / (8 + n / 2)
        action = np.c_[np.sin(time), np.cos(time), 0 * time]
        images = np.array([marked(n, step) for step in range(60)])
        faulty = {1: 0 * action + action[0], 3: 57.3 * action}.get(n, action)
        episodes.append({"state": 0.9 * action, "action": faulty, "top": images, "wrist": images})
    names = dict.fromkeys(["state", "action"], ("<b>lift", "turn", "unused"))
    return robowb.open_arrays(episodes, fps=30, names=names).relabel(HOSTILE).convert("set", "hdf5")


def blocks(page):
    found = re.findall(r'<script type="application/json" id="(.*?)">(.*?)</script>', page)
    return {name: json.loads(content) for name, content in found}


def test_the_command_ranks_by_a_policys_error_and_replaces_only_a_viewer():
    recorded()
    method = Imitation(preset="smoke", data="set", inputs="state")
    robowb.fit(method, steps=2, device="cpu", out="run")
    cli("data", "view", "set", "--out", "view.html", "--policy", "run", "--videos", 1)
    found = blocks(Path("view.html").read_text())
    page = found.pop("page")
    assert page["columns"][page["sortBy"]]["name"] == "error"
    assert max(page["rows"], key=lambda row: row[page["sortBy"]])[0] == "3"
    assert [name for name, own in found.items() if own["cameras"]] == ["episode-3"]
    assert found["episode-0"]["task"] == HOSTILE and "<img" not in Path("view.html").read_text()

    cli("data", "view", "set", "--out", "view.html", "--videos", 0)
    Path("mine.html").write_text("notes")
    for out, said in [("mine.html", "not a viewer"), ("set/a.html", "inside"), ("a", ".html")]:
        assert said in cli("data", "view", "set", "--out", out, code=2).stderr


def test_a_policys_error_is_in_standard_deviations():
    episodes = robowb.open_arrays([{"state": [0.0, 2], "action": [n, 2.0 - n]} for n in (0, 2)])
    table = episodes.table(robowb.Policy(lambda batch: batch["state"]))
    assert table["error"].tolist() == [0, 2]


def test_a_large_set_has_every_row_and_the_signals_of_its_worst_episodes(monkeypatch):
    monkeypatch.setattr(viewer, "MOST_VALUES", 500)
    rng = np.random.default_rng(0)
    given = [{"action": rng.normal(size=20) * (1000 if n == 77 else 1)} for n in range(150)]
    found = blocks(robowb.open_arrays(given).view().page)
    assert len(found.pop("page")["rows"]) == 150 and "episode-77" in found and len(found) == 12


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def shown_marks(frame, row):
    """The marks in the cameras' current frames, once they have followed the playhead."""
    frame.get_by_text(f"frame {row} of").wait_for()
    script = """async (video, row) => {
        while (video.seeking || video.readyState < 2 || Math.floor(video.currentTime * 30) != row)
            await new Promise(done => setTimeout(done, 20));
        const canvas = new OffscreenCanvas(64, 32).getContext("2d");
        canvas.drawImage(video, 0, 0, 64, 32);
        return [...canvas.getImageData(0, 0, 64, 32).data];
    }"""
    pixels = [video.evaluate(script, row) for video in frame.locator("video").all()]
    return marks(np.uint8(pixels).reshape(-1, 32, 64, 4)[..., :3])


def use(frame, keyboard):
    frame.get_by_role("button", name="unusual").click()
    assert set(frame.locator("td.episode").all_inner_texts()[:2]) == {"1", "3"}
    frame.locator("td.episode", has_text="2").click()
    assert frame.locator("#heading").inner_text() == f"Episode 2: {HOSTILE}"
    assert not frame.locator("img, b").count() and not frame.locator(".odd").count()
    assert frame.locator(".name:visible").all_inner_texts() == ["<b>lift", "turn"] * 2
    assert shown_marks(frame, 0) == [[2, 0]] * 2

    frame.locator("video").last.evaluate("video => video.currentTime = 37.2 / 30")
    assert shown_marks(frame, 37) == [[2, 37]] * 2
    assert float(frame.locator(".value").first.inner_text()) == pytest.approx(np.sin(37 / 9), 1e-3)
    for key, row in [("ArrowRight", 38), ("Shift+ArrowLeft", 28), ("End", 59), ("Home", 0)]:
        keyboard.press(key)
        assert shown_marks(frame, row) == [[2, row]] * 2
    keyboard.press("End")
    for key in ("Shift+ArrowLeft", "Space"):
        keyboard.press(key)
    assert shown_marks(frame, 59) == [[2, 59]] * 2

    for number, said in [("1", "constant"), ("3", "as wide")]:
        frame.locator("td.episode", has_text=number).click()
        assert frame.locator(".odd", has_text=said).count() == 2


@pytest.mark.browser
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_file_in_a_browser(browser, scheme):
    path = robowb.open_dataset(recorded()).view().save("view.html")
    page = browser.new_page(color_scheme=scheme, offline=True)
    page.set_default_timeout(10_000)
    errors = []
    page.on("pageerror", errors.append)
    page.goto(path.as_uri())
    use(page, page.keyboard)
    assert not errors and page.locator("html.dark").count() == (scheme == "dark")
    page.screenshot(path=SCREENSHOTS / f"viewer-file-{scheme}.png")


@pytest.mark.browser
def test_the_viewer_in_jupyterlab(browser, tmp_path_factory):
    recorded()
    cells = ["import robowb\nepisodes = robowb.open_dataset('set')", "episodes.view()"]
    cells += ["episodes[4]", "episodes.statistics('action')"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, "look.ipynb")
    with jupyterlab(tmp_path_factory.mktemp("jupyter")) as address:
        tab = Tab(browser, address("look.ipynb"))
        tab.menu("Run", "Run All Cells")
        tab.output("statistics").get_by_text("<b>lift").wait_for()
        use(frame := tab.output("view()").frame_locator("iframe"), tab.page.keyboard)
        tab.output("[4]").scroll_into_view_if_needed()
        assert shown_marks(tab.output("[4]").frame_locator("iframe"), 0) == [[4, 0]] * 2
        tab.screenshots("viewer-lab", "view()")
        tab.menu("Settings", "Theme", "JupyterLab Dark")
        frame.locator("html.dark").wait_for()
        tab.page.close()
