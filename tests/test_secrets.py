"""No secret reaches a run's folder, and a run that needs one still resumes."""

import subprocess
import sys
from pathlib import Path

import pytest
from commands import files_of
from experiments import fit, idea

import robowb
from robowb.base import secrets

TOKEN, RENEWED = "MadeUp0" * 4, "Renewed1" * 4
USED = "def prepare(self):\n    Path('used').write_text({})"


def holding(secret, folder):
    return sorted(
        str(path) for path, content in files_of(folder).items() if secret.encode() in content
    )


@pytest.fixture(autouse=True)
def a_fresh_process(monkeypatch):
    monkeypatch.setattr(secrets, "_TYPED", {})
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize(
    "parts, variable",
    [
        ({"before": "X = os.environ['LAB_TOKEN']", "body": USED.format("X")}, "LAB_TOKEN"),
        ({"body": f"hf_token: str = '{TOKEN}'\n" + USED.format("self.hf_token")}, "HF_TOKEN"),
        ({"body": USED.format(f"dict(password='{TOKEN}')['password']")}, "PASSWORD"),
        (
            {"before": f"HUB = {{'api_key': '{TOKEN}'}}", "body": USED.format("HUB['api_key']")},
            "API_KEY",
        ),
        ({"before": "import local", "body": USED.format("local.CLIENT_SECRET")}, "CLIENT_SECRET"),
    ],
)
def test_a_secret_is_not_stored_and_is_asked_for_by_name(parts, variable, monkeypatch):
    Path("local.py").write_text(f"CLIENT_SECRET = '{TOKEN}'")
    with monkeypatch.context() as shell:
        if variable == "LAB_TOKEN":
            shell.setenv(variable, TOKEN)
        run = robowb.Run(fit(idea(**parts), out="run"))
    assert Path("used").read_text() == TOKEN and not holding(TOKEN, "run")

    secrets._TYPED.clear()
    sys.modules.pop("local", None)
    assert run.load().weight.item() == run.result["metrics"]["weight"]
    with pytest.raises(robowb.BadInput, match=f"Set the environment variable {variable},"):
        run.resume(steps=8)
    monkeypatch.setenv(variable, RENEWED)
    assert run.resume(steps=8).manifest["changes"] == []
    assert Path("used").read_text() == RENEWED and not holding(RENEWED, "run")


def test_a_module_is_stored_without_a_key_that_the_method_does_not_need():
    Path("local.py").write_text(f"DECAY = 1\nAWS_SECRET_ACCESS_KEY = '{TOKEN}'")
    run = robowb.Run(fit(idea("local.DECAY", before="import local"), out="run"))
    secrets._TYPED.clear()
    del sys.modules["local"]
    assert not holding(TOKEN, "run") and run.resume(steps=8).result["step"] == 8


def test_a_secret_in_an_error_is_not_in_the_status():
    with pytest.raises(PermissionError):
        fit(
            idea(body=f"hf_token: str = '{TOKEN}'", loss="raise PermissionError(self.hf_token)"),
            out="run",
        )
    assert "<secret HF_TOKEN>" in robowb.Run("run").status["reason"] and not holding(TOKEN, "run")


def test_what_is_only_called_a_token_still_decides_the_experiment():
    paths = {fit(idea(body=f"pool_token: str = '{name}'")).path for name in ("cls", "mean")}
    assert len(paths) == 2


def test_the_diff_has_the_code_and_not_the_secrets():
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@localhost", *words], check=True
        )

    for name in (".env", "site.yaml", "notes.py"):
        Path(name).write_text("# empty\n")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")
    Path(".env").write_text(f"ANYTHING={TOKEN}\n")
    Path("site.yaml").write_text(f"api_key: {RENEWED}\n")
    Path("notes.py").write_text("password = args.password\n")
    fit(idea(), out="run")
    assert not holding(TOKEN, "run") and not holding(RENEWED, "run")
    git("checkout", "-q", ".")
    git("apply", "run/git.diff")
    assert Path("notes.py").read_text() == "password = args.password\n"


def test_wandb_gets_no_secret():
    fit(idea(body=f"hf_token: str = '{TOKEN}'"), out="run", wandb_mode="offline")
    assert holding("<secret HF_TOKEN>", "run/wandb") and not holding(TOKEN, "run")
