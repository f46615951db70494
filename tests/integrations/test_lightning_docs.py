"""The examples of docs/lightning.md run as one script, whose second rank Lightning starts itself."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import torch
from folders import ROOT

import shardkeep as sk


def test_examples(tmp_path):
    page = (ROOT / "docs" / "lightning.md").read_text()
    (tmp_path / "train.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    with (tmp_path / "log").open("w") as log:
        options = {"cwd": tmp_path, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
        script = subprocess.Popen([sys.executable, "train.py"], **options)
    try:
        assert script.wait(170) == 0, (tmp_path / "log").read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
        script.wait()
    assert [sk.inspect(tmp_path / path).world_size for path in ("run/last.ckpt", "ckpt")] == [2, 2]
    assert torch.load(tmp_path / "model.ckpt")["hyper_parameters"] == {"width": 8}
