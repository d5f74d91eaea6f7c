"""Two nodes, each with its own torchrun, in a network namespace that has only loopback."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import (
    ROBOWB,
    curves_of,
    ends,
    started,
    step_of,
    wait_until,
    weights_of,
    write_notebook,
)
from toys import Everything

import robowb

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c"]
# What `ip link set lo up` does, without needing that program.
FLAGS = "import fcntl, socket, struct\n"
FLAGS += "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
LOOPBACK = shlex.join([sys.executable, "-c", FLAGS])
OPTIONS = {"steps": 12, "batch_size": 16, "shards": 4, "threads": 1, "deterministic": True}
CELL = f"""
import os, robowb, toys

class Faulty(toys.Everything):
    def after_step(self, model, step):
        assert (os.environ["RANK"], step.number) != ("1", 3), "a bug on one node"

method = Faulty() if faulty else toys.Everything()
robowb.fit(method, out="run", nodes=nodes, device="cpu", **{OPTIONS!r} | {{"steps": steps}})
"""


@pytest.fixture
def two_nodes(monkeypatch):
    """Starts both nodes' commands. Each leaves what it said, its exit code and its process id."""
    if subprocess.run(["sh", "-c", shlex.join([*ISOLATED, LOOPBACK])]).returncode:
        pytest.skip("needs unshare, and a kernel that lets users make namespaces")
    write_notebook("mine.ipynb", "nodes = 1\nsteps = 12\nfaulty = False", CELL)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def start(*words):
        first = shlex.join([ROBOWB, "run", "mine.ipynb", "--nodes", "2", *words])
        node = "({1} >said{0} 2>&1 & echo $! >pid{0}; wait $!; echo $? >code{0}) &"
        both = node.format(0, first) + node.format(1, shlex.join([ROBOWB, "join", "run"]))
        return started(*ISOLATED, f"{LOOPBACK}; {both} wait")

    return start


def ending(node):
    return int(Path(f"code{node}").read_text()), Path(f"said{node}").read_text()


def agents(command):
    lines = (" ".join(process.info["cmdline"] or ()) for process in command.family(["cmdline"]))
    return [line for line in lines if "torch.distributed.run" in line]


def test_two_nodes_end_on_the_bits_of_one_node_with_two_ranks(two_nodes):
    with two_nodes() as command:
        wait_until(lambda: len(agents(command)) == 2)
        assert all("--nnodes=2" in line and "-per-node=1" in line for line in agents(command))
        ends(command, 0)
    assert ending(0)[0] == ending(1)[0] == 0, ending(0)[1] + ending(1)[1]

    run, alone = robowb.Run("run"), robowb.fit(Everything(), nproc=2, device="cpu", **OPTIONS)
    assert weights_of(run) == weights_of(alone)
    training = [[row for row in curves_of(r) if row["kind"] != "eval"] for r in (run, alone)]
    assert training[0] == training[1]
    assert run.result["metrics"]["processes"] == 2 and not (run.path / ".nodes").exists()


@pytest.mark.exhaustive
def test_a_bug_on_the_second_node_is_what_the_first_reports(two_nodes):
    with two_nodes("-p", "faulty", "true") as command:
        ends(command, 0)
    for code, said in map(ending, (0, 1)):
        assert code == 1 and "Rank 1 failed" in said and "a bug on one node" in said
    assert "a bug on one node" in robowb.Run("run").status["reason"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("node, signal", [(0, "TERM"), (1, "TERM"), (0, "KILL"), (1, "KILL")])
def test_either_node_s_end_saves_the_run_and_ends_the_other(two_nodes, node, signal):
    with two_nodes("-p", "steps", "1e7") as command:
        wait_until(lambda: step_of("run") > 0)
        subprocess.run(["kill", f"-{signal}", Path(f"pid{node}").read_text().strip()], check=True)
        ends(command, 0)
    status = json.loads(Path("run/status.json").read_text())
    assert status["state"] == "stopped" and robowb.Run("run").checkpoints[-1] == status["step"] > 0
    assert ending(1 - node)[0] == 75, ending(1 - node)[1]
