"""Machines that these tests do not run on, each met at the nearest boundary that they can reach."""

import json
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
from commands import ROOT, call, cli, write_notebook
from toys import SHORT, Line

import robowb
from robowb.envs.egl import cuda_numbers
from robowb.envs.simulator import before_drawing


@pytest.fixture
def fake(monkeypatch):
    """Makes a command from a line of shell. The file `calls` notes how each was called."""
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)

    def make(name, line=""):
        noting = f'echo {name} "$@" >>{Path("calls").absolute()}'
        Path("bin", name).write_text(f"#!{shutil.which('bash')}\n{noting}\n{line}\n")
        Path("bin", name).chmod(0o755)

    return make


def calls(name):
    return [line for line in Path("calls").read_text().splitlines() if line.startswith(f"{name} ")]


@pytest.mark.skipif(not (torch.version.cuda and shutil.which("cc")), reason="needs cc and CUDA")
def test_an_old_driver_is_named_with_its_cure(monkeypatch):
    Path("driver.c").write_text("int cuDriverGetVersion(int *v) { *v = 11040; return 0; }")
    call("cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "driver.c")
    monkeypatch.setenv("LD_LIBRARY_PATH", os.getcwd())
    script = """
import robowb, toys, torch
from robowb.cli.doctor import devices
print(devices()[0])
torch.cuda.device_count = lambda: 1
try:
    robowb.fit(toys.Line(), out="run")
except robowb.BadInput as error:
    print(str(error).splitlines()[0])
"""
    by_doctor, by_fit = call(sys.executable, "-c", script).stdout.splitlines()
    for said in (by_doctor, by_fit):
        assert "it runs CUDA up to 11.4" in said and "--torch-backend auto" in said
    assert not Path("run").exists()


def test_setup_installs_a_torch_that_fits_the_driver(fake, monkeypatch):
    Path("scripts").mkdir()
    for name in ("scripts/setup.sh", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, name)
    Path(".venv/bin").mkdir(parents=True)
    for name in ("python", "robowb"):
        Path(".venv/bin", name).symlink_to(sys.executable)

    def installs(driver, uv=""):
        fake("nvidia-smi", f"echo '| Driver Version: 1  CUDA Version: {driver} |'" * bool(driver))
        fake("uv", f'[ "$2" != freeze ] || echo torch==2.15.0\n{uv}')
        Path("calls").write_text("")
        call("scripts/setup.sh")
        return calls("uv pip install")

    (pinned,) = installs("13.0")
    assert pinned.endswith("--constraints constraints.txt")
    (fitting,) = installs("12.4")
    assert "--torch-backend cu126" in fitting and calls("uv pip uninstall")[0].endswith(" torch")
    pins = Path(".venv/constraints.txt").read_text()
    assert "\nnumpy==" in pins and "\ntorch==" not in pins and "nvidia-" not in pins
    assert installs(None) == [], "a login node keeps what the GPU's node has installed"
    assert installs("13.2") == [pinned]
    assert "torch<2.11" in installs("12.8", uv="[[ $* != *--torch-backend* ]]")[1]


@pytest.fixture
def slurm(fake, monkeypatch):
    """A site whose default partition has no GPUs, and whose jobs wait on the cluster `north`."""
    for name in [name for name in os.environ if name.startswith(("SBATCH_", "SLURM_"))]:
        monkeypatch.delenv(name)
    fake("sbatch", "echo Submitted batch job 7 on cluster north")
    fake("sinfo", "[[ $* == *=big* ]] || echo 'main*|(null)'; echo 'big|gpu:a100:8'")
    fake("squeue", "[[ $* != *--clusters=north* ]] || printf 'CLUSTER: north\\n7|PENDING|Priority'")
    fake("scancel")
    fake("srun")
    write_notebook("mine.ipynb", "out = 'run'\ndevice = 'auto'", "import robowb")
    return lambda *words, code=0: cli("run", "mine.ipynb", "--slurm", "--detach", *words, code=code)


def asks_for_gpus():
    (script,) = Path("slurm_logs").glob("*_submission.sh")
    return "--gpus-per-node=1" in script.read_text()


@pytest.mark.parametrize("by", ["option", "SBATCH_CLUSTERS", "SLURM_CLUSTERS"])
def test_a_job_on_another_cluster_is_followed_and_cancelled_there(by, slurm, monkeypatch):
    monkeypatch.setenv(by, "north")
    slurm("--out", "run", *["--sbatch", "clusters=north"] * (by == "option"))
    monkeypatch.delenv(by)
    (status,) = json.loads(cli("status", "--json", "run").stdout)
    assert (status["state"], status["reason"]) == ("queued", "Priority")
    cli("stop", "run")
    assert calls("scancel") == ["scancel --clusters=north 7"]
    assert "--clusters=north" in calls("sinfo")[0] and not asks_for_gpus()


def test_gpus_are_looked_for_in_the_partition_that_the_job_goes_to(slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "big")
    slurm("--out", "run")
    assert asks_for_gpus()


@pytest.mark.parametrize("sinfo", ["echo no controller >&2; false", "echo 'big|gpu:8'"])
def test_no_job_is_submitted_if_its_partition_may_have_gpus(sinfo, slurm, fake):
    fake("sinfo", sinfo)
    assert "-p device cuda" in slurm("--out", "run", code=2).stderr and not calls("sbatch")
    slurm("--out", "run", "-p", "device", "cuda")
    assert asks_for_gpus()


def test_a_resumed_run_maps_no_file_of_a_checkpoint():
    """On NFS, a folder cannot be removed while one of its files is mapped."""

    class Counting(Line):
        def prepare(self):
            self.seen = torch.zeros(2)

        def after_step(self, model, step):
            self.seen += 1

        def diagnostics(self, model, step):
            maps = [own.path for own in psutil.Process().memory_maps()]
            return {
                "mapped": sum("/mapped/checkpoints/" in path for path in maps),
                "seen": self.seen[0],
            }

    run = robowb.fit(Counting(), out="mapped", ema=0.9, **SHORT).resume(steps=22)
    assert [(row["mapped"], row["seen"]) for row in run.rows("train")[-2:]] == [(0, 21), (0, 22)]


@pytest.mark.draws
def test_egl_says_which_cuda_device_each_of_its_own_is():
    before_drawing()
    numbers = cuda_numbers()
    assert numbers and {*numbers} - {None} <= {*range(torch.cuda.device_count())}


def test_data_training_and_rollouts_need_no_call_that_macos_lacks():
    """mypy checks the same for all of the source."""
    Path("sitecustomize.py").write_text("""
import os, select, signal
for module, names in [
    (os, "fdatasync posix_fadvise posix_fallocate sched_getaffinity memfd_create pidfd_open pipe2"),
    (signal, "sigtimedwait sigwaitinfo pidfd_send_signal"),
    (select, "epoll"),
]:
    for name in names.split():
        vars(module).pop(name, None)
""")
    script = """
import os, robowb, policies
assert not hasattr(os, "fdatasync")
policies.demonstrations()
run = robowb.fit(policies.Chunks(), steps=2, workers=1, device="cpu")
print(run.result["metrics"]["success_episodes"])
"""
    path = os.pathsep.join([os.getcwd(), os.environ["PYTHONPATH"]])
    own = [f"PYTHONPATH={path}", f"ROBOWB_CACHE_DIR={Path('cache').absolute()}"]
    done = call("env", *own, sys.executable, "-c", script)
    assert done.stdout == "4\n" and "caching" in done.stderr
