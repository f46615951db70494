"""Real scripts, started as users start them: by hand, by torchrun, and by two torchrun agents on two nodes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from faults import TIMEOUT, label, side_by_side, steps_in
from folders import TESTS
from ports import free_port

import shardkeep

SCRIPTS = TESTS / "support/scripts"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]


@contextlib.contextmanager
def started(command, log, **environment):
    """Yield a function that waits for the command to succeed."""
    with open(log, "w") as output:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | environment
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)

    def finish():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(140)
        assert process.returncode == 0, log.read_text()

    try:
        yield finish
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun's workers have sessions of their own, so it has to end them
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def plain_scripts_exit_cleanly(folder):
    killed = -signal.SIGKILL
    expected = {
        "save": ([0, 0], None),
        "load": ([0, 0], None),
        "bad state": ([1, 1], "StateError: On rank 0"),
        "peer killed": ([1, killed], "CheckpointError: Rank 1"),
        "server killed": ([killed, 1], "Rank 0, which serves it"),
        "server killed, slow abort": ([killed, 1], "Rank 0, which serves it"),
        "server frozen": ([killed, 1], "Rank 0, which serves it"),
    }
    with started([sys.executable, SCRIPTS / "plain_exit.py", folder, *expected], folder / "log") as finish:
        finish()
    found = json.loads((folder / "codes.json").read_text())
    for ending, (codes, error) in expected.items():
        logs = [(folder / ending / f"stderr{rank}").read_text() for rank in range(2)]
        assert found[ending] == codes, (ending, logs)
        for code, log in zip(codes, logs, strict=True):
            assert code == killed or (error in log if error else "Traceback" not in log and "shardkeep" not in log), log


def torchrun_restarts_among_stale_keys(folder):
    options = ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options += ["--start-method=fork", "--run-path"]  # so that torch is imported once, not five times
    command = [*TORCHRUN, *options, SCRIPTS / "restarted.py", folder / "checkpoint"]
    # Gloo itself trips over stale keys, so the training group is never connected.
    with started(command, folder / "log", TORCH_GLOO_LAZY_INIT="1") as finish:
        finish()
    assert steps_in(folder / "checkpoint", 2) == [3, 3]


@contextlib.contextmanager
def two_nodes(folder):
    """Yield a command prefix for each of two nodes. They share a cable, and each has its own disk at `folder/disk`."""
    if missing := [tool for tool in ("unshare", "nsenter", "mount", "ip") if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)} (util-linux and iproute2)")
    as_root = os.geteuid() == 0

    def hold(stack, prefix):
        command = [*prefix, "--net", "--mount", "sh", "-c", "echo; read line"]
        pipes = {name: subprocess.PIPE for name in ("stdin", "stdout", "stderr")}
        holder = stack.enter_context(subprocess.Popen(command, **pipes, text=True))
        if not holder.stdout.readline():
            pytest.skip(f"needs the right to create namespaces: {holder.stderr.read().strip()}")
        return holder.pid

    def enter(pid):
        return ["nsenter", f"--target={pid}", *([] if as_root else ["--user", "--preserve-credentials"])]

    def set_up(node, *command):
        done = subprocess.run([*node, *command], capture_output=True, text=True)
        if done.returncode and any(text in done.stderr.lower() for text in ("permi", "unknown device type")):
            pytest.skip(f"needs the right to run `{' '.join(map(str, command[:3]))}`: {done.stderr.strip()}")
        assert done.returncode == 0, done.stderr

    with contextlib.ExitStack() as stack:
        first = hold(stack, ["unshare", *([] if as_root else ["--user", "--map-root-user"])])
        second = hold(stack, [*([] if as_root else enter(first)), "unshare"])
        nodes = [[*enter(pid), "--net", "--mount"] for pid in (first, second)]
        set_up(nodes[0], "ip", *f"link add name cable0 type veth peer name cable1 netns {second}".split())
        (folder / "disk").mkdir()
        for number, node in enumerate(nodes):
            (folder / f"disk{number}").mkdir()
            set_up(node, "mount", "--bind", folder / f"disk{number}", folder / "disk")
            set_up(node, "ip", "address", "add", f"192.0.2.{number + 1}/24", "dev", f"cable{number}")
            for interface in ("lo", f"cable{number}"):
                set_up(node, "ip", "link", "set", interface, "up")
        yield nodes


def two_agents_with_private_disks_lose_their_link(folder):
    with two_nodes(folder) as nodes, contextlib.ExitStack() as stack:
        agents = []
        for number, node in enumerate(nodes):
            options = ["--nnodes=2", f"--node-rank={number}", "--master-addr=192.0.2.1", "--master-port=29500"]
            command = [*node, *TORCHRUN, *options, SCRIPTS / "two_nodes.py", folder / "disk" / "checkpoint", folder]
            agents.append(
                stack.enter_context(started(command, folder / f"log{number}", GLOO_SOCKET_IFNAME=f"cable{number}"))
            )
        for finish in agents:
            finish()

    for rank in range(4):
        seconds, blamed, message = json.loads((folder / f"outcome{rank}.json").read_text())
        assert seconds < TIMEOUT + 2, message
        if rank < 2:
            assert blamed in ([2], [3], [2, 3]) and "cut off" in message, message
        else:
            assert blamed == [] and "Lost the job's Store" in message and "192.0.2.1" in message, message
    directories = [folder / f"disk{number}" / "checkpoint" for number in range(2)]
    assert torch.equal(shardkeep.read(directories)["weight"], torch.arange(64.0 * 64).view(64, 64) + 3)
    for directory in directories:
        with pytest.raises(shardkeep.DamageError):
            shardkeep.read(directory)


CASES = [
    ("two_agents_with_private_disks_lose_their_link",),
    ("torchrun_restarts_among_stale_keys",),
    ("plain_scripts_exit_cleanly",),
]
jobs = side_by_side(lambda folder, scenario: globals()[scenario](folder), CASES)


@pytest.mark.parametrize("case", CASES, ids=label)
@pytest.mark.clocked
def test_launch(jobs, case):
    jobs[case].result()
