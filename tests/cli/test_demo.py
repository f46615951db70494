"""`shardkeep demo`."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from shardkeep._cli.demo.checks import Resumed, Unbroken, judge

# A load that runs, and then loses one optimizer tensor.
FAULTY = """
import shardkeep
from shardkeep._cli.main import main

def load(state, path, real=shardkeep.load):
    report = real(state, path)
    next(iter(state["optimizer"].state.values()))["exp_avg"].zero_()
    return report

shardkeep.load = load
main()
"""


@contextlib.contextmanager
def demo(scratch, *args, start=("-m", "shardkeep")):
    """Also checks that the demo leaves no process and no file."""
    environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    process = subprocess.Popen(
        [sys.executable, *start, "demo", *args],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=scratch,
        env=environment | {"TMPDIR": str(scratch), "HOME": str(scratch)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    )
    try:
        yield process
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
        assert not list(scratch.iterdir())
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_the_demo_passes(tmp_path):
    with demo(tmp_path, "--json") as process:
        out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    report = json.loads(out)
    assert (report["ok"], report["saved_on"], report["resumed_on"]) == (True, 2, 3)
    # The rank with the surviving disk has everything. The one whose disk was deleted fetches as the new one does.
    kept, new, emptied = report["peer_bytes"]
    assert kept == 0 and new > 0 and emptied > 0
    assert [check["name"] for check in report["checks"]] == ["weights", "optimizer state", "loss"]
    assert all(loss["resumed"] == pytest.approx(loss["unbroken"], abs=1e-4) for loss in report["losses"])
    assert report["losses"][-1]["resumed"] < math.log(128) / 2


def test_the_demo_notices_a_faulty_load(tmp_path):
    with demo(tmp_path, start=("-c", FAULTY)) as process:
        out, _ = process.communicate()
    verdicts = [line.split()[:2] for line in out.splitlines()]
    assert process.returncode == 1
    assert ["ok", "weights"] in verdicts and ["FAILED", "optimizer"] in verdicts and ["FAILED", "loss"] in verdicts
    assert "tokens.weight/exp_avg" in out


def test_ctrl_c_ends_the_demo(tmp_path):
    with demo(tmp_path) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while len(children.read_text().split()) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=20)
    assert (process.returncode, err) == (130, "")


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        ({}, []),
        ({"hashes": {"weights": {"w": "other"}}}, ["weights"]),
        ({"hashes": {"weights": {}}}, ["weights"]),
        ({"losses": {2: 1.0, 3: 0.501}}, ["loss"]),
        ({"losses": {2: 1.0, 3: math.nan}}, ["loss"]),
        ({"losses": {2: 1.0}}, ["loss"]),
        ({"step": 0}, ["loss"]),
    ],
)
def test_each_check_can_fail(change, failed):
    unbroken = Unbroken(1, {"weights": {"w": "hash"}}, {2: 1.0, 3: 0.5}, 2.0, 100)
    same = Resumed(1, unbroken.hashes, unbroken.losses, 0)
    report = judge(unbroken, [replace(same, **change), same], 2)
    assert [check.name for check in report.checks if not check.ok] == failed
