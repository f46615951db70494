"""Nodes as private directories, and a state whose every element is known without reading a checkpoint."""

import os

import torch
import torch.distributed as dist

import shardkeep as sk
from shardkeep._storage import page_cache

SMALL, LARGE = (48, 40), (4096, 2048)  # 7.5 KiB and 32 MiB


def whole(shape, seed=0):
    return torch.arange(seed + 1, seed + 1 + shape[0] * shape[1], dtype=torch.int32).view(shape)


def part(shape, dim, *, seed=0, group=None, filled=True):
    """This rank's rows or columns."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    start, stop = (shape[dim] * each // size for each in (rank, rank + 1))
    rows, columns = (
        torch.arange(*(start, stop) if axis == dim else (shape[axis],), dtype=torch.int32) for axis in (0, 1)
    )
    local = (rows[:, None] * shape[1] + seed + 1) * filled + columns * filled
    return sk.Shard(local, shape, (start, 0) if dim == 0 else (0, start))


def state_of(shape=SMALL, dim=0, **options):
    filled = options.get("filled", True)
    return {"w": part(shape, dim, **options), "norm": torch.arange(9.0) * filled, "step": 12 * filled}


def load_and_check(path, shape=SMALL, dim=0, *, seed=0, group=None, **options):
    target = state_of(shape, dim, group=group, filled=False)
    report = sk.load(target, path, group=group, **options)
    assert torch.equal(target["w"].tensor, part(shape, dim, seed=seed, group=group).tensor)
    assert torch.equal(target["norm"], torch.arange(9.0)) and target["step"] == 12
    return report


def failure_of(function, *args, **options):
    try:
        function(*args, **options)
    except sk.CheckpointError as error:
        return type(error).__name__, str(error), error.ranks, error.target_modified
    raise AssertionError("it did not raise")


def data_file(directory, rank):
    (found,) = directory.glob(f"*/rank-{rank:05}-*.safetensors")
    return found


def flip(path, where=0.5):
    with path.open("r+b") as file:
        at = int(path.stat().st_size * where)
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)


def evict(root):
    """Drop a directory's files from the page cache."""
    for path in filter(os.path.isfile, root.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def watch_reads(before=lambda size: None, patch=setattr):
    """Gives a list that grows by the size of each read from storage in this process."""
    sizes = []

    def watching(real):
        def read(descriptor, *args):
            buffer = next(each for each in args if not isinstance(each, int))
            before(len(buffer[0] if isinstance(buffer, list) else buffer))
            sizes.append(count := real(descriptor, *args))
            return count

        return read

    patch(os, "preadv", watching(os.preadv))
    if not hasattr(os, "RWF_NOWAIT"):  # conda's builds of Python read from the page cache through libc
        patch(page_cache, "_read_without_waiting", watching(page_cache._read_without_waiting))
    return sizes
