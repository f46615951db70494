"""`shardkeep copy`."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from shardkeep._cli import output
from shardkeep._cli.options import Json
from shardkeep._cli.output import Status, Style, Styled, say, size


def copy(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...", help="The checkpoint, or its directories from several nodes.", show_default=False
        ),
    ],
    target: Annotated[str, typer.Argument(metavar="DST", help="A directory or a URL.", show_default=False)],
    as_json: Json = False,
) -> Status:
    """Copy a checkpoint between directories and object stores.

    Every byte is verified on the way, and the manifest comes last, so DST holds a whole checkpoint or none. Run it
    again after an interruption: files that are there and sound are not copied twice.

    \b
    Examples:
      shardkeep copy run/step-00001000 s3://bucket/run/step-00001000
      shardkeep copy /mnt/node0/ckpt /mnt/node1/ckpt gs://bucket/ckpt

    Exit status: 0 DST is whole, 1 SRC is damaged or incomplete, 2 bad usage or cannot run.
    """
    from shardkeep._api import maintenance
    from shardkeep._storage.places import directory_at

    started, path = time.monotonic(), directory_at(target).location
    with output.working("Copying"):
        copied = maintenance.gather(sources, target)
    if as_json:
        output.print_json({"path": path, "copied": copied})
    else:
        took = time.monotonic() - started
        say(Styled("OK", Style.GOOD), f": {path} is whole. Copied {size(copied)} in {took:.1f} s.")
    return Status.FINE
