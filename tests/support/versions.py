"""Numbered states for crash tests. Every part of one tells its number, so a mixture of two cannot pass for either."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import shardkeep as sk
from shardkeep._tools.gc import collect_garbage

COLUMNS = 5


def _whole(number, rows):
    return torch.arange(rows * COLUMNS).reshape(rows, COLUMNS) + 1_000_000 * number


def version(number, rows=6):
    """This rank's part of a state."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    start, stop = rows * rank // size, rows * (rank + 1) // size
    shard = sk.Shard(_whole(number, rows)[start:stop].clone(), (rows, COLUMNS), (start, 0))
    return {"sharded": shard, "replicated": torch.full((4,), number), "number": number}


def save_version(number, path, rows=6, **options):
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"%d" % number)
        file.flush()
        return sk.save(version(number, rows), path, files={"notes/number": file.name}, **options)


def load_version(path, rows=6):
    """The number of the state that a collective load gives, or None if there is no checkpoint."""
    state = version(-1, rows)
    try:
        sk.load(state, path, timeout=30)
    except sk.NotFoundError:
        return None
    expected = version(state["number"], rows)
    assert torch.equal(state["sharded"].tensor, expected["sharded"].tensor)
    assert torch.equal(state["replicated"], expected["replicated"])
    return state["number"]


def read_version(paths, rows=6):
    """The same for `read`, which also checks the saved file against its hash."""
    try:
        state = sk.read(list(paths))
    except sk.NotFoundError:
        return None
    assert torch.equal(state["sharded"], _whole(state["number"], rows))
    assert state["replicated"].tolist() == [state["number"]] * 4
    return state["number"]


def paths_in(root, layout, size=2):
    """Each rank's path. A "mixed" layout has two ranks on a node."""
    share = {"shared": size, "mixed": 2, "private": 1}[layout]
    return [Path(root, f"node{rank // share}", "ckpt") for rank in range(size)]


def collect(paths, **options):
    paths = [path for path in dict.fromkeys(paths) if os.path.isdir(path)]
    return collect_garbage(paths, remove=True, **options) if paths else []
