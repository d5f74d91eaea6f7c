import gc
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from commands import ROBOWB, ROOT, call

from robowb import BadInput

USERS_ENVIRONMENT = dict(os.environ)
# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--without-extras", action="store_true", help="skip tests that need an extra")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (ModuleNotFoundError, BadInput) as error:
        missing = re.search("comes with robowb's '.*' extra|named 'lerobot'", str(error))
        if missing and item.config.getoption("--without-extras"):
            pytest.skip("needs an extra")
        raise


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that read the demo go to one worker, so that it is trained once."""
    for item in items:
        if "demo" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("demo"))


def pytest_collection_finish():
    """What has been imported by now is no garbage, and need not be searched again and again."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for name in ("pretrained", "exhaustive", "browser", "manual"):
        if item.get_closest_marker(name) and name not in item.config.option.markexpr:
            pytest.skip(f"runs only with -m {name}")
    if item.get_closest_marker("draws") and call(ROOT / "scripts/system_packages.sh").stderr:
        pytest.skip("needs the packages that scripts/system_packages.sh names")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The tests share one cache, and never touch the user's cache or settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("ROBOWB_", "WANDB_", "HF_"))]:
            patch.delenv(name)
        patch.setenv("ROBOWB_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("huggingface")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("ROBOWB_DISK_FLOOR_GB", "0.01")
        patch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)
        yield


@pytest.fixture
def pretrained():
    """Gives the folder of a model on the Hub, which is fetched into the user's own cache."""
    script = "import sys, huggingface_hub as hub\n"
    script += (
        "print(hub.snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.safetensors']))"
    )
    return lambda name: subprocess.check_output(
        [sys.executable, "-c", script, name], env=USERS_ENVIRONMENT, text=True
    ).strip()


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo at its smallest: its working directory, and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    command = [ROBOWB, "demo", "-p", "preset", "smoke", "-p", "deterministic", "true"]
    command += ["-p", "device", "cpu", "--out", "papermill_runs/demo"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return folder, done


@pytest.fixture
def demo_runs(demo, tmp_path):
    """A copy of the demo's runs, which also shows that runs can be moved."""
    return shutil.copytree(demo[0] / "papermill_runs/demo", tmp_path / "moved")
