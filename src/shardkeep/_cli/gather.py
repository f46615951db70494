"""`shardkeep gather`."""

from __future__ import annotations

import os
import time
from datetime import timedelta
from typing import Annotated

import typer

from shardkeep._cli import output
from shardkeep._cli.options import Json
from shardkeep._cli.output import Status, Style, Styled, say, size
from shardkeep._errors import CheckpointError


def gather(
    sources: Annotated[
        list[str], typer.Argument(metavar="SRC...", help="The checkpoint's directory on each node.", show_default=False)
    ],
    target: Annotated[str, typer.Argument(metavar="DST", help="The directory to make whole.", show_default=False)],
    as_json: Json = False,
) -> Status:
    """Copy the parts of a checkpoint to one directory.

    Every byte is verified on the way, and the manifest comes last. A second run copies only what is missing or
    damaged. Under torchrun, each rank gives its own node's directory, and rank 0 writes DST.

    \b
    Examples:
      shardkeep gather /mnt/node0/ckpt /mnt/node1/ckpt whole
      torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0 -m shardkeep gather /nvme/ckpt whole

    Exit status: 0 DST is whole, 1 a part is damaged or missing, 2 bad usage or cannot run.
    """
    from shardkeep._api import maintenance
    from shardkeep._storage.places import directory_at

    started = time.monotonic()
    # RANK and WORLD_SIZE alone do not tell: some clusters set them for every shell.
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        copied = _as_rank(sources, target)
        if os.environ["RANK"] != "0":
            return Status.FINE
    else:
        with output.working("Gathering"):
            copied = maintenance.gather(sources, target)
    path = directory_at(target).location
    if as_json:
        output.print_json({"path": path, "copied": copied})
    else:
        took = time.monotonic() - started
        say(Styled("OK", Style.GOOD), f": {path} is whole. Copied {size(copied)} in {took:.1f} s.")
    return Status.FINE


def _as_rank(sources: list[str], target: str) -> int:
    if len(sources) > 1:
        raise CheckpointError("Under torchrun, give one SRC: the checkpoint's directory on this node.")
    import torch.distributed as dist

    from shardkeep._api.maintenance import gather_from_ranks
    from shardkeep._cluster.call import DEFAULT_TIMEOUT

    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # only the group's Store is used, so its ranks need never connect
    dist.init_process_group("gloo", timeout=timedelta(seconds=DEFAULT_TIMEOUT))
    try:
        return gather_from_ranks(sources[0], target)
    finally:
        dist.destroy_process_group()
