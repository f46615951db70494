"""The page cache serves ranks that need the same bytes, and reads that have one reader go past it."""

import os
import re
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from nodes import data_file, evict, part, whole
from ranks import run_ranks

import shardkeep as sk
from shardkeep._storage.page_cache import PageCache

SHAPE, SIZE = (8192, 2048), 64 << 20
NOBODY = 65534


def bytes_from_disk():
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)[1])


def cached(path):
    with path.open("rb") as file:
        return PageCache(file.fileno(), path.stat().st_size).resident()


@pytest.fixture(scope="module")
def saved():
    with tempfile.TemporaryDirectory() as name:
        root, state = Path(name), {"w": whole(SHAPE)}
        root.chmod(0o755)
        sk.save(state, root / "native")
        dcp.save(state, checkpoint_id=root / "dcp", no_dist=True)
        safetensors.torch.save_file(state, root / "model.safetensors")
        torch.save(state, root / "state.pt")
        evict(root)
        before = bytes_from_disk()
        if cached(root / "state.pt") or not (root / "state.pt").read_bytes() or bytes_from_disk() - before < SIZE:
            pytest.skip("needs a temporary directory on a block device")
        yield root


def times_read(root, name, dim, **options):
    def job(rank):
        target = part(SHAPE, dim, filled=False) if dim is not None else torch.zeros(SHAPE, dtype=torch.int32)
        sk.load({"w": target}, root / name, **options)  # imports modules, which the disk may have to read
        dist.barrier()
        evict(root)
        tensor = getattr(target, "tensor", target).zero_()
        dist.barrier()
        before = bytes_from_disk()
        sk.load({"w": target}, root / name, **options)
        count = bytes_from_disk() - before
        assert torch.equal(tensor, whole(SHAPE) if dim is None else part(SHAPE, dim).tensor)
        return count

    return sum(run_ranks(4, job)) / SIZE


@pytest.mark.parametrize(
    ("name", "dim"), [("native", 1), ("native", None), ("dcp", None), ("model.safetensors", None), ("state.pt", None)]
)
def test_four_ranks_read_the_disk_once(saved, name, dim):
    assert 1 <= times_read(saved, name, dim) <= 1.1


def test_without_sharing_each_reads_for_itself(saved):
    assert times_read(saved, "native", 1, share_reads=False) > 3.5


def test_bytes_with_one_reader_stay_out_of_the_page_cache(saved):
    assert 1 <= times_read(saved, "native", 0) <= 1.1
    assert cached(data_file(saved / "native", 0)) < SIZE // 10


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
@pytest.mark.parametrize("is_warm", [False, True])
def test_another_users_file_is_read_like_ones_own(saved, is_warm):
    """Linux tells such a reader that every page is cached."""
    file = data_file(saved / "native", 0)

    def job(rank):
        target = torch.zeros(SHAPE, dtype=torch.int32)
        sk.load({"w": target}, saved / "native")  # imports modules, which the other user may not read
        evict(saved)
        if is_warm:
            file.read_bytes()
        before = bytes_from_disk()
        os.seteuid(NOBODY)
        sk.load({"w": target.zero_()}, saved / "native")
        os.seteuid(0)
        assert torch.equal(target, whole(SHAPE))
        return bytes_from_disk() - before

    (count,) = run_ranks(1, job, init=False)
    assert count < SIZE // 10 if is_warm else count >= SIZE and cached(file) < SIZE // 10


def test_a_python_whose_preadv_takes_no_flags_reads_the_cache_too(saved, monkeypatch):
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)  # as in conda's builds
    path, buffer = saved / "state.pt", memoryview(bytearray(5000))
    expected = path.read_bytes()[777_777:][:5000]
    with path.open("rb") as file:
        cache = PageCache(file.fileno(), path.stat().st_size)
        assert cache.read(777_777, buffer) == 5000 and buffer == expected
        evict(saved)
        cache.read(SIZE // 2, buffer)  # a miss, unless the device answers at once
        assert cache.is_readable
