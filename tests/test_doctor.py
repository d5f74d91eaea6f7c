"""`robowb doctor` on this machine as it is, and with its parts broken."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from commands import ROBOWB, ROOT, call


@pytest.mark.draws
def test_this_machine_is_sound():
    checks = {check["name"]: check for check in json.loads(call(ROBOWB, "doctor", "--json").stdout)}
    for name in ("devices", "rendering", "codecs", "kernel", "runs", "cache"):
        assert checks[name]["state"] == "ok" and not checks[name]["fix"]


def test_each_broken_part_gets_its_command(tmp_path, monkeypatch):
    (kernel := tmp_path / "kernels/python3").mkdir(parents=True)
    elsewhere = "import sys, ipykernel.kernelapp as app; sys.prefix = '/other'; "
    elsewhere += "app.launch_new_instance()"
    argv = [sys.executable, "-c", elsewhere, "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "other"}))
    (modules := tmp_path / "modules").mkdir()
    (modules / "av.py").write_text("raise ImportError('libavcodec is missing')")
    (modules / "torch.py").write_text("import os; os.abort()")
    Path("file").touch()
    for name, value in [
        ("JUPYTER_PATH", tmp_path),
        ("PYTHONPATH", modules),
        ("MUJOCO_GL", "glfw"),
        ("ROBOWB_CACHE_DIR", "file/cache"),
    ]:
        monkeypatch.setenv(name, str(value))
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)

    done = call(ROBOWB, "doctor", "--json", code=1)
    checks = {check["name"]: check for check in json.loads(done.stdout)}
    for name, found, fix in [
        ("devices", "ended with code -6", "torch"),
        ("rendering", "MUJOCO_GL is glfw", "export MUJOCO_GL=egl"),
        ("codecs", "libavcodec is missing", "av h5py"),
        ("kernel", "'/other'", "-m ipykernel install"),
        ("cache", "cannot be written", "export ROBOWB_CACHE_DIR="),
    ]:
        assert checks[name]["state"] == "problem" and name in done.stderr
        assert found in checks[name]["found"] and fix in checks[name]["fix"]


def test_setup_names_the_system_packages_that_are_missing(tmp_path, monkeypatch):
    (tmp_path / "ldconfig").write_text(f"#!{shutil.which('sh')}\necho libOpenGL.so.0\n")
    (tmp_path / "ldconfig").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert "apt install libegl1 libegl-mesa0" in call(ROOT / "scripts/system_packages.sh").stderr
