"""`shardkeep copy` and `shardkeep gather`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from shardkeep._cli import output, progress, torchrun
from shardkeep._cli.options import Json, Sources, argument
from shardkeep._cli.output import Status, say_ok
from shardkeep._errors import CheckpointError, size

if TYPE_CHECKING:
    from shardkeep._tools.copy import GatherReport

Target = Annotated[str, argument("DST", "The directory or URL to make whole.")]


def copy(sources: Sources, target: Target, as_json: Json = False) -> Status:
    """Copy a checkpoint between directories and object stores.

    Every byte is verified on the way, and the manifest comes last, so DST holds a whole checkpoint or none. Run it
    again after an interruption: files that are there and sound are not copied twice.

    \b
    Examples:
      shardkeep copy run/step-00001000 s3://bucket/run/step-00001000
      shardkeep copy /mnt/node0/ckpt /mnt/node1/ckpt gs://bucket/ckpt

    Exit status: 0 DST is whole, 1 SRC is damaged or incomplete, 2 bad usage or cannot run.
    """
    with progress.showing("Copying") as meter:
        from shardkeep._tools import copy

        report = copy.gather(sources, target)
    return _show(report, meter.took, as_json)


def gather(sources: Sources, target: Target, as_json: Json = False) -> Status:
    """Copy the parts of a checkpoint to one directory.

    Does what copy does, and also runs under torchrun, for when no machine sees all the directories. Each rank then
    gives its own node's directory, and rank 0 writes DST.

    \b
    Examples:
      shardkeep gather /mnt/node0/ckpt /mnt/node1/ckpt whole
      torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0 -m shardkeep gather /nvme/ckpt whole

    Exit status: 0 DST is whole, 1 SRC is damaged or incomplete, 2 bad usage or cannot run.
    """
    if not torchrun.has_peers():
        return copy(sources, target, as_json)
    if len(sources) > 1:
        raise CheckpointError("Under torchrun, give one SRC: the checkpoint's directory on this node.")
    from shardkeep._comm.collective import DEFAULT_TIMEOUT
    from shardkeep._tools.copy import gather_from_ranks

    with torchrun.joined(DEFAULT_TIMEOUT) as rank, progress.showing("Copying", shown=rank == 0) as meter:
        report = gather_from_ranks(sources[0], target)
    return _show(report, meter.took, as_json) if report else Status.FINE


def _show(report: GatherReport, took: str, as_json: bool) -> Status:
    if as_json:
        output.print_json(report)
    else:
        say_ok(f"{report.path} is whole. Copied {size(report.copied)} of {size(report.bytes)} in {took}.")
    return Status.FINE
