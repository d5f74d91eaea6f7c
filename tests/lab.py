"""JupyterLab in a real browser, driven by its menus as a user would."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
from commands import ROOT, wait_until

SCREENSHOTS = ROOT / "screenshots"
# Left alone, JupyterLab asks for news and updates, and draws only the cells that are in view.
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not on PATH. On Debian: apt install chromium"
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=quiet) as browser,
    ):
        yield browser


@contextlib.contextmanager
def jupyterlab(home):
    """A server for the working directory, on loopback. Yields the address of a notebook's page."""
    for name, values in SETTINGS.items():
        file = home / f"settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    folders = {"CONFIG": "config", "DATA": "data", "RUNTIME": "runtime"}
    environment = os.environ | {f"JUPYTER_{k}_DIR": str(home / v) for k, v in folders.items()}
    environment |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings")}
    environment |= {"JUPYTER_TOKEN": (token := secrets.token_hex())}
    words = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    words += ["--port=0", "--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    words += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (
        (home / "server.log").open("w") as log,
        subprocess.Popen(words, env=environment, stdout=log, stderr=log) as server,
    ):

        def ports():
            found = psutil.Process(server.pid).net_connections("tcp")
            return [own.laddr.port for own in found if own.status == "LISTEN"]

        try:
            wait_until(ports)
            yield f"http://127.0.0.1:{ports()[0]}/lab/tree/{{}}?token={token}".format
        finally:
            server.terminate()


class Tab:
    """One open notebook."""

    def __init__(self, browser, address):
        self.page = browser.new_page(viewport={"width": 1400, "height": 1100})
        self.page.set_default_timeout(90_000)
        self.page.goto(address)
        self.wait_for_kernel()

    def wait_for_kernel(self):
        self.page.locator("#jp-main-statusbar").get_by_text("| Idle").wait_for()

    def menu(self, title, *items):
        self.page.get_by_role("menuitem", name=title, exact=True).click()
        for item in items:
            labels = self.page.locator(".lm-Menu-itemLabel")
            labels.filter(has_text=re.compile(f"^{item}$")).click()

    def restart_kernel(self):
        self.menu("Kernel", "Restart Kernel…")
        with self.page.expect_response(re.compile("/restart")):
            self.page.locator(".jp-Dialog .jp-mod-accept").click()
        self.wait_for_kernel()

    def cell(self, containing):
        source = self.page.locator(".jp-InputArea-editor", has_text=containing)
        return self.page.locator(".jp-CodeCell").filter(has=source).first

    def output(self, containing):
        return self.cell(containing).locator(".jp-OutputArea")

    def run_cell(self, containing, source=None):
        self.cell(containing).locator(".cm-content").click()
        if source:
            self.page.keyboard.press("Control+a")
            self.page.keyboard.insert_text(source)
        self.page.keyboard.press("Control+Enter")

    def screenshots(self, name, containing):
        """In both themes, with a cell at the top."""
        for theme in ("Dark", "Light"):
            self.menu("Settings", "Theme", f"JupyterLab {theme}")
            self.page.locator(f'body[data-jp-theme-name="JupyterLab {theme}"]').wait_for(
                state="attached"
            )
            self.page.locator("#jupyterlab-splash").wait_for(state="detached")
            self.cell(containing).evaluate("cell => cell.scrollIntoView()")
            self.page.screenshot(path=Path(SCREENSHOTS, f"{name}-{theme.lower()}.png"))
