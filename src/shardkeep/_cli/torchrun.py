"""Join the other ranks of a command that torchrun has started."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from datetime import timedelta


def has_peers() -> bool:
    # RANK and WORLD_SIZE do not prove that torchrun is in use: some clusters set them for every shell.
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


@contextlib.contextmanager
def joined(timeout: float) -> Iterator[int]:
    """Make the default process group, if there are other ranks, and yield this rank's number."""
    if not has_peers():
        yield 0
        return
    import torch.distributed as dist

    # Up to torch 2.9, Gloo prints a line for each connection, which must not get into the report.
    sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # Only the group's Store is used, so its ranks need not connect.
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()
