"""A real Slurm with two nodes. `make slurm-test` starts one, and these tests beside it."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from commands import (
    ROBOWB,
    call,
    ends,
    files_of,
    started,
    step_of,
    wait_until,
    weights_of,
    write_notebook,
)
from toys import Everything

import robowb

pytestmark = pytest.mark.slurm

ODD = "<b>=1+1_& $(touch x) 'q"
OPTIONS = {"steps": 300, "batch_size": 16, "shards": 4, "threads": 1, "deterministic": True}
CELL = f"""
import os, time, robowb, toys

class Slow(toys.Everything):
    def after_step(self, model, step):
        super().after_step(model, step)
        first = "SLURM_RESTART_COUNT" not in os.environ
        time.sleep(0.5 if first and os.path.exists(f"slow {{seed}}") else 0)

assert seed != 13, "an unlucky seed"
robowb.fit(Slow(), out=out, seed=seed, nodes=nodes, device="cpu", **{OPTIONS!r})
"""


@pytest.fixture(autouse=True)
def notebook(monkeypatch):
    # Never the cluster that the tests' machine may belong to.
    if "ClusterName=test\n" not in Path(os.environ.get("SLURM_CONF", os.devnull)).read_text():
        pytest.skip("runs under `make slurm-test`")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    write_notebook("mine.ipynb", "out: str = 'run'\nseed = 0\nnodes = 1", CELL)
    Path("slow 0").touch()
    yield
    call("scancel", "--me")
    wait_until(lambda: not call("squeue", "-h").stdout)


def status(place):
    return json.loads(call(ROBOWB, "status", "--json", place).stdout)[0]


def assert_unbroken(place, seed, launches):
    run = robowb.Run(place)
    steps = [launch["step"] for launch in run.manifest["launches"]]
    assert len(steps) == launches and all(0 < step < 300 for step in steps[1:])
    assert weights_of(run) == weights_of(
        robowb.fit(Everything(), seed=seed, device="cpu", **OPTIONS)
    )


def test_a_sweep_is_an_array_and_a_requeued_job_ends_on_the_same_bits():
    Path("study.yaml").write_text("notebook: mine\ngrid: {seed: [0, 1, 13]}\nmetric: draws")
    words = [ROBOWB, "sweep", "study.yaml", "--slurm", "--out", ODD]
    assert "3 runs as Slurm job" in call(*words, "--detach").stderr
    assert status(f"{ODD}/seed=13")["state"] == "queued"
    assert "Slurm has" in call(*words[:3], *words[4:], code=2).stderr

    with started(*words) as command:
        wait_until(lambda: step_of(f"{ODD}/seed=0") > 5)
        call("scontrol", "requeue", status(f"{ODD}/seed=0")["slurm_job"])
        said = ends(command, 1)
    assert "Submitted" not in said and "an unlucky seed" in said
    assert_unbroken(f"{ODD}/seed=0", 0, launches=2)
    assert_unbroken(f"{ODD}/seed=1", 1, launches=1)

    (script,) = Path(ODD, "slurm_logs").glob("*_submission.sh")
    assert "#SBATCH --array=0-2" in script.read_text() and not Path("x").exists()
    assert "2 finished, 1 failed" in Path(ODD, "report.html").read_text()
    assert "1 run as Slurm job" in call(*words, "--detach").stderr


def test_a_job_on_two_nodes_requeues_itself_at_its_time_limit():
    words = [ROBOWB, "run", "mine.ipynb", "--nodes", 2, "--out", ODD, "--sbatch", "time=2"]
    assert "finished" in call(*words).stdout
    assert_unbroken(ODD, 0, launches=2)
    assert "SIGUSR1" in Path(ODD, "metrics.jsonl").read_text()
    assert {launch["nproc"] for launch in robowb.Run(ODD).manifest["launches"]} == {2}


def test_a_pre_empted_job_saves_and_goes_on():
    with started(ROBOWB, "run", "mine.ipynb", "--slurm", "--out", "run") as command:
        wait_until(lambda: step_of("run") > 5)
        call("srun", "--partition=urgent", "--nodes=2", "true")
        assert "queued" in ends(command, 0)
    assert_unbroken("run", 0, launches=2)


def test_stop_and_scancel_are_final_and_resume_goes_on():
    Path("slow 1").touch()
    Path("study.yaml").write_text("notebook: mine\ngrid: {seed: [0, 1, 2]}")
    call(ROBOWB, "sweep", "study.yaml", "--slurm", "--detach", "--out", "study")
    wait_until(lambda: min(step_of(f"study/seed={seed}") for seed in (0, 1)) > 0)
    assert (
        "End it first" in call(ROBOWB, "run", "mine.ipynb", "--out", "study/seed=2", code=2).stderr
    )
    call(ROBOWB, "stop", "study/seed=2")
    call("scancel", status("study/seed=1")["slurm_job"])
    call(ROBOWB, "stop", "study/seed=0")
    wait_until(lambda: not call("squeue", "-h").stdout)

    found = [status(f"study/seed={seed}") for seed in range(3)]
    assert [run["state"] for run in found] == ["stopped"] * 3
    assert [run["reason"] for run in found] == ["robowb stop", "SIGTERM", "robowb stop"]
    assert all(run["saved_step"] == run["step"] for run in found)

    Path("slow 0").unlink()
    call(ROBOWB, "resume", "study/seed=0", "--slurm")
    assert_unbroken("study/seed=0", 0, launches=2)


def test_what_slurm_refuses_is_bad_input():
    said = call(ROBOWB, "run", "mine.ipynb", "--sbatch", "partition=gone", code=2).stderr
    assert "invalid partition" in said and "Traceback" not in said
    assert "'%'" in call(ROBOWB, "run", "mine.ipynb", "--slurm", "--out", "5%/a", code=2).stderr
    assert not subprocess.check_output(["squeue", "-h"])


def test_a_job_that_never_gets_to_save_is_not_requeued_for_ever():
    cell = "import os, time\nopen('try ' + os.getenv('SLURM_RESTART_COUNT', '0'), 'w')\n"
    cell += "time.sleep(999)"
    write_notebook("stuck.ipynb", "out = ''", cell)
    with started(ROBOWB, "run", "stuck.ipynb", "--slurm", "--out", "run") as command:
        for attempt in range(3):
            wait_until(Path(f"try {attempt}").exists)
            call("scancel", "--signal=USR1", status("run")["slurm_job"])
        assert "time limit 3 times without saving" in ends(command, 1)


def test_an_edited_sweep_moves_on_within_its_job_and_its_secret_is_in_no_file():
    token, cell = "MadeUp0" * 4, "import robowb, toys\nassert hf_token.startswith('MadeUp')\n"
    for slope in (2, 3):
        fit = f"robowb.fit(toys.Line(slope={slope}), out=out, seed=seed, **toys.SHORT)"
        write_notebook("mine.ipynb", "out = ''\nseed = 0\nhf_token = ''", cell + fit)
        Path("study.yaml").write_text("notebook: mine\ngrid: {seed: [0]}")
        call(ROBOWB, "sweep", "study.yaml", "--slurm", "--out", "study", "-p", "hf_token", token)
    runs = [robowb.Run(f"study/{name}") for name in ("seed=0", "seed=0@2")]
    assert [run.manifest["contract"]["method.slope"] for run in runs] == [2, 3]
    assert [status(run.path)["state"] for run in runs] == ["finished"] * 2
    assert not any(token.encode() in content for content in files_of("study").values())


def test_a_search_is_followed_again_after_an_interrupt_and_starts_no_trial_twice():
    Path("line.py").write_text("from toys import Line\n\nclass Mine(Line): ...")
    search = "search: {lr: [0.3, 0.2, 0.1, 1e-5, 1e-6]}\ntrials: 5\ngrid: {seed: [0]}\n"
    Path("study.yaml").write_text(f"notebook: line.py\nparameters: {{steps: 20}}\n{search}")
    words = [ROBOWB, "sweep", "study.yaml", "--slurm", "--jobs", 2, "--out", "study"]
    with started(*words) as command:
        wait_until(Path("study/trials/trial_0001/.job.json").exists)
        command.terminate()
        ends(command, 75)
    call(*words)
    trials = robowb.compare("study").trials
    assert len(trials) == 5 and {*trials["state"]} <= {"scored", "pruned"}
    assert robowb.compare("study").best["lr"] >= 0.1 and status("study/seed=0")["slurm_job"]
    for name in trials["trial"]:
        assert len(robowb.Run(f"study/trials/{name}").manifest["launches"]) == 1
