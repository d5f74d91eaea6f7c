"""What a user sees in JupyterLab and in a report. `make browser-test` runs these."""

import contextlib
import io
import re
import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest
from commands import ROBOWB, ROOT, call, wait_until
from lab import SCREENSHOTS, Tab, chromium, jupyterlab
from PIL import Image

import robowb

pytestmark = pytest.mark.browser
FIT = "robowb.fit("
SHAPE_ERROR = """import torch, robowb
class Wrong(robowb.Method):
    def train_data(self): return torch.ones(8, 3)
    def build_model(self): return torch.nn.Sequential(torch.nn.Linear(2, 1))
    def loss(self, model, batch, step): return model(batch).mean()
robowb.fit(Wrong())"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def opened(browser, tmp_path_factory):
    """Opens a copy of the BabyAI notebook, with some lines added to its parameters."""
    with jupyterlab(tmp_path_factory.mktemp("jupyter")) as address:

        def open_with(lines):
            call(ROBOWB, "new", "mine", "--from", "babyai")
            notebook = nbformat.read("mine.ipynb", as_version=4)
            (cell,) = (cell for cell in notebook.cells if "tags" in cell.metadata)
            cell.source += f"\npreset, out, device = 'smoke', 'run', 'cpu'\n{lines}"
            nbformat.write(notebook, "mine.ipynb")
            return Tab(browser, address("mine.ipynb"))

        yield open_with
        with contextlib.suppress(robowb.BadInput):
            robowb.Run("run").stop()
        for context in browser.contexts:
            context.close()


def wait_for_moving_curves(output):
    """Three different pictures, one after the other, and a bar that has advanced."""
    pictures, steps = set(), set()

    def moved():
        pictures.add(output.locator("img").get_attribute("src"))
        steps.add(output.locator("progress").get_attribute("value"))
        return len(pictures) >= 3 and len(steps) >= 3

    wait_until(moved)
    assert output.locator("img").count() == 1


def test_run_all_interrupt_resume_and_finish(opened):
    tab = opened("steps, eval_every = 10**6, 500")
    tab.menu("Run", "Run All Cells")
    wait_for_moving_curves(output := tab.output(FIT))
    tab.screenshots("training", FIT)

    tab.menu("Kernel", "Interrupt Kernel")
    output.get_by_text("Stopped: run is saved at step").wait_for()
    saved = (run := robowb.Run("run")).status["step"]
    assert run.checkpoints[-1] == saved and "Traceback" not in output.inner_text()
    assert not tab.output("run.rollouts()").inner_text()
    assert " left" not in (said := output.inner_text()) and "As of" not in said
    tab.screenshots("interrupted", FIT)

    tab.run_cell(FIT)
    output.get_by_text(f"Continuing run from step {saved}.").wait_for()
    wait_for_moving_curves(output)
    tab.menu("Kernel", "Interrupt Kernel")
    output.get_by_text("Stopped: run is saved at step").wait_for()

    tab.run_cell("preset: str", f"preset, out, steps = 'smoke', 'run', {run.status['step'] + 50}")
    tab.menu("Run", "Run All Cells")
    tab.page.get_by_text("unseen episodes, and random actions solved").last.wait_for()
    tab.output("run.result[").get_by_text("sdil solved").wait_for()
    steps = [row["step"] for row in run.rows("train")]
    assert run.result and steps == sorted(set(steps))
    assert not tab.page.locator('[data-mime-type="application/vnd.jupyter.stderr"]').count()
    tab.screenshots("data", "method.resolve(")
    tab.screenshots("result", "run.rollouts()")


def test_a_detached_run_outlives_the_kernel_and_a_new_one_attaches(opened):
    tab = opened("steps, eval_every, detach, nproc = 10**6, 500, True, 2")
    tab.menu("Run", "Run All Cells")
    wait_for_moving_curves(output := tab.output(FIT))
    tab.screenshots("detached", FIT)

    tab.restart_kernel()
    step = (run := robowb.Run("run")).status["step"]
    wait_until(lambda: run.status["step"] > step + 100)
    tab.menu("Run", "Run All Cells")
    output.get_by_text("run is already training.").wait_for()
    wait_for_moving_curves(output)
    tab.menu("Kernel", "Interrupt Kernel")
    output.get_by_text("but it goes on training").wait_for()
    tab.screenshots("attached", FIT)
    assert run.status["state"] == "running" and len(run.manifest["launches"]) == 1

    tab.run_cell(FIT, "robowb.Run('run').stop()\nrobowb.Run('run')")
    tab.output("robowb.Run(").get_by_text("run: stopped at step").wait_for()

    # Somebody else's run asks before its code is run.
    shutil.copytree(ROOT / "tests/stored/release-0.1/run", "theirs")
    tab.run_cell("robowb.Run(", "robowb.Run('theirs').load()")
    (asked := tab.output("robowb.Run(")).get_by_text("Run it?").wait_for()
    tab.screenshots("consent", "robowb.Run(")
    asked.locator("input").fill("y")
    asked.locator("input").press("Enter")
    asked.get_by_text("Linear(in_features=1").wait_for()


def test_after_a_reload_the_bar_says_how_old_it_is_and_its_advice_works(opened):
    tab = opened("steps, eval_every, detach = 10**6, 500, True")
    tab.menu("Run", "Run All Cells")
    wait_for_moving_curves(output := tab.output(FIT))
    tab.menu("File", "Save Notebook")
    wait_until(lambda: "As of" in Path("mine.ipynb").read_text())
    tab.page.on("dialog", lambda leaving: leaving.accept())
    tab.page.reload()

    output.get_by_text(re.compile(r"As of \d\d:\d\d:\d\d.*interrupt the kernel")).wait_for()
    frozen = int(output.locator("progress").get_attribute("value"))
    tab.screenshots("reloaded", FIT)
    tab.menu("Kernel", "Interrupt Kernel")
    tab.wait_for_kernel()
    tab.run_cell(FIT)
    wait_for_moving_curves(output)
    assert int(output.locator("progress").get_attribute("value")) > frozen
    assert len(robowb.Run("run").manifest["launches"]) == 1


def test_the_welcome_leads_to_a_tutorial_whose_errors_and_sweeps_can_be_read(browser, tmp_path):
    shutil.copytree(ROOT / "nbs/tutorials", "tutorials")
    shutil.copy(ROOT / "nbs/welcome.ipynb", ".")
    with jupyterlab(tmp_path / ".jupyter") as address:
        tab = Tab(browser, address("welcome.ipynb"))
        tab.page.screenshot(path=SCREENSHOTS / "welcome.png")
        tab.page.get_by_role("link", name="From seeds to a figure").click()
        tab.output("study.plot_summary()").locator("img").wait_for()
        tab.wait_for_kernel()

        tab.run_cell("import torch", SHAPE_ERROR)
        (failed := tab.output("class Wrong")).get_by_text("cannot be multiplied").wait_for()
        assert "in Wrong.loss" in (said := failed.inner_text()) and "robowb/engine" not in said
        assert len(said.splitlines()) < 40
        tab.screenshots("error", "class Wrong")

        words = 'notebook="templates/my_idea", grid={"width": [1, 64]}, parameters={"steps": 50}'
        tab.run_cell("class Wrong", f"from robowb import sweep as two\ntwo({words})")
        (swept := tab.output("sweep as two")).get_by_text("The highest success").wait_for()
        assert swept.get_by_role("cell", name=re.compile(r"^success \d")).count() == 2
        tab.screenshots("sweep", "sweep as two")
        swept.get_by_role("link", name="report.html").click()
        tab.page.frame_locator("iframe").get_by_text("Contents").wait_for()
        tab.page.context.close()


def brightness(screenshot):
    return np.median(Image.open(io.BytesIO(screenshot)).convert("L"))


@pytest.mark.parametrize(
    "name", ["demo", "cte", "imitation", "lerobot", "prise", "vla", "world_model", "sweep"]
)
def test_a_report_opens_offline_without_an_error(name, browser, request):
    if name == "demo":
        request.getfixturevalue("demo_runs").rename(name)
    elif name == "sweep":
        shutil.copytree(ROOT / "tests/stored/release-0.1/sweep", name)
    else:
        call(ROBOWB, "run", name, "-p", "preset", "smoke", "--out", name)
    call(ROBOWB, "report", name)

    page, trouble, asked = browser.new_page(offline=True), [], []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: asked.append(request.url))
    page.goto(address := Path(name, "report.html").absolute().as_uri())
    page.wait_for_function("[...document.querySelectorAll('video')].every(v => v.readyState)")
    widths = page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)")

    assert trouble == [] and [url for url in asked if not url.startswith("data:")] == [address]
    assert len(widths) >= 2 and min(widths) > 0
    assert name in page.locator("h1").inner_text()
    assert re.search(r"\d", page.locator("header p").inner_text())
    assert page.locator("nav a").count() == page.locator("h2, h3").count()

    for look, theme, width in [
        ("light", "light", 1100),
        ("dark", "dark", 1100),
        ("narrow", "light", 390),
    ]:
        page.emulate_media(color_scheme=theme)
        page.set_viewport_size({"width": width, "height": 800})
        # Chromium draws a video only inside the window.
        height = page.evaluate("document.documentElement.scrollHeight")
        page.set_viewport_size({"width": width, "height": height})
        whole = page.screenshot(path=SCREENSHOTS / f"report-{name}-{look}.png")
        chart = page.locator('[data-plot="chart"]').first
        assert (
            (brightness(whole) < 128) == (brightness(chart.screenshot()) < 128) == (theme == "dark")
        )
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert chart.bounding_box()["width"] / chart.evaluate("image => image.naturalWidth") > 0.5
    page.close()
