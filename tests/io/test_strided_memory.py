"""Tensors that are not contiguous are copied piece by piece, never whole."""

import re
from pathlib import Path

import pytest
import torch
from ranks import run_ranks

import shardkeep as sk


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_growth(work):
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = mebibytes("VmRSS")
    work()
    return mebibytes("VmHWM") - before


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak memory counter")
def test_no_whole_copy_of_a_strided_tensor(tmp_path):
    def job(rank):
        sk.save({"warm": torch.ones(9, 9).T}, tmp_path)
        base = torch.arange(48 << 20, dtype=torch.int32)  # 192 MiB
        state = {"w": base.view(-1, 64, 16).transpose(1, 2)}
        saving = peak_growth(lambda: sk.save(state, tmp_path, overwrite=True))
        base.zero_()
        loading = peak_growth(lambda: sk.load(state, tmp_path))
        copying = peak_growth(state["w"].contiguous)
        assert torch.equal(base, torch.arange(len(base), dtype=torch.int32))
        return saving, loading, copying

    ((saving, loading, copying),) = run_ranks(1, job)
    assert max(saving, loading) < 64 < copying
