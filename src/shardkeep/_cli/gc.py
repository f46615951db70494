"""`shardkeep gc`."""

from __future__ import annotations

from typing import Annotated

import typer

from shardkeep._cli import output, progress
from shardkeep._cli.options import DryRun, Json, argument
from shardkeep._cli.output import Status, Style, Styled, counted, say
from shardkeep._cli.table import table
from shardkeep._errors import size
from shardkeep._tools.gc import STALE_AFTER, collect_garbage


def gc(
    paths: Annotated[
        list[str],
        argument("PATH", "A checkpoint, or a directory of checkpoints. Several are one place on several nodes."),
    ],
    dry_run: DryRun = False,
    stale_after: Annotated[
        int,
        typer.Option(
            metavar="SECONDS", min=0, help="A save by another machine counts as dead after this long with no change."
        ),
    ] = int(STALE_AFTER),
    as_json: Json = False,
) -> Status:
    """List and remove what crashed saves left.

    Never removes a committed checkpoint, a save in progress, or a file that shardkeep did not write. What it is unsure
    of is listed as kept, with the reason.

    \b
    Examples:
      shardkeep gc --dry-run run
      shardkeep gc /mnt/node0/ckpt /mnt/node1/ckpt

    Exit status: 0 done, also if something was kept, 2 bad usage or cannot run.
    """
    with progress.showing("Collecting"):
        found = collect_garbage(paths, remove=not dry_run, stale_after=stale_after)
    garbage = [each.bytes for each in found if each.removable]
    if as_json:
        leftovers = [
            {"path": it.directory.path(it.name), "bytes": it.bytes, "removable": it.removable, "reason": it.reason}
            for it in found
        ]
        output.print_json({"dry_run": dry_run, "bytes": sum(garbage), "leftovers": leftovers})
    elif found:
        verb = "Would remove" if dry_run else "Removed"
        marks = {True: Styled(verb.lower(), Style.GOOD), False: Styled("kept", Style.NOTE)}
        rows = [(marks[it.removable], size(it.bytes), it.directory.path(it.name), it.reason) for it in found]
        table(rows, right=[1], indent=2)
        say()
        kept = f" Kept {len(found) - len(garbage):,}." if len(found) > len(garbage) else ""
        say(f"{verb} {counted(len(garbage), 'leftover')}, {size(sum(garbage))}.{kept}")
    else:
        say("No leftovers.")
    return Status.FINE
