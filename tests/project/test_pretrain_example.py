"""examples/pretrain.py under a real torchrun: a killed rank, a restart, and then SIGTERM to the launcher."""

import os
import random
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

from folders import ROOT
from ranks import run_ranks

import shardkeep as sk

EXAMPLE = ROOT / "examples" / "pretrain.py"
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def children(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def test_it_survives_a_restart_and_a_preemption(tmp_path):
    for number in (1, 2):
        (tmp_path / f"{number}.txt").write_bytes(random.Random(number).randbytes(1000 * number))
    options = ["1.txt", "2.txt", "--weights", "3", "1", "--batch=4", "--save-every=3"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    log = tmp_path / "log"

    def wait_for(pattern):
        deadline = time.monotonic() + 90
        while True:
            has_ended = torchrun.poll() is not None
            if match := re.search(pattern, log.read_text(), re.DOTALL):
                return int(match[1])
            assert not has_ended and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)

    with log.open("w") as output:
        command = [*launcher, EXAMPLE, "broken", *options, "--steps=100000"]
        torchrun = subprocess.Popen(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, stdout=output, stderr=output)
    try:
        saved = wait_for(r"Saved step (\d+)")
        os.kill(children(torchrun.pid)[-1], signal.SIGKILL)
        assert wait_for(r"starting after step ([1-9]\d*).*Saved step") >= saved
    finally:
        torchrun.terminate()
        torchrun.wait(60)
    stopped = wait_for(r"preempted: stopping after step (\d+)")
    assert sk.Checkpointer(tmp_path / "broken").steps()[-1] == stopped

    def finish(rank, root):
        os.chdir(tmp_path)
        os.environ.update(ENVIRONMENT, LOCAL_RANK=str(rank), TORCHELASTIC_USE_AGENT_STORE="True")
        sys.argv = [str(EXAMPLE), root, *options, f"--steps={stopped + 2}"]
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    for root in ("broken", "unbroken"):
        run_ranks(2, finish, root, init=False)
    assert sk.diff(*(tmp_path / root / f"step-{stopped + 2:08d}" for root in ("broken", "unbroken"))).ok
