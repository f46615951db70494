"""`shardkeep strip`."""

from __future__ import annotations

from typing import Annotated

import typer

from shardkeep._cli import output
from shardkeep._cli.options import DryRun, Json, Name, argument
from shardkeep._cli.output import Status, counted, say
from shardkeep._cli.runs import Before, for_each, run_at
from shardkeep._cli.table import table
from shardkeep._errors import CheckpointError, size, some


def strip(
    path: Annotated[str, argument("PATH", "A run's root, or one checkpoint.")],
    drop: Annotated[
        list[str],
        typer.Option("--drop", metavar="GLOB", help="Keys to remove. May be repeated.", show_default=False),
    ],
    before: Before = None,
    name: Name = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> Status:
    """Remove entries, such as the optimizer, from old steps.

    Each step stays whole at every instant, and keeps its place in the run, its metric and its files. A run's latest
    step is stripped only if PATH names that step.

    \b
    Examples:
      shardkeep strip run --drop optimizer --before 300 --dry-run
      shardkeep strip run/step-00000100 --drop optimizer --drop 'ema*'

    Exit status: 0 done, 2 bad usage, or some step could not be stripped.
    """
    from shardkeep._comm.collective import run_alone
    from shardkeep._runs.strip import check_patterns, strip_directory
    from shardkeep._storage.paths import directory_at

    known = chosen = [directory_at(path)]
    if run := run_at([path], name):
        known = [each.folders[0] for each in reversed(run.entries) if each.step.is_committed] or known
        chosen = [each.folders[0] for each in run.before(before) if not each.folders[0].link_target()]
    elif before is not None:
        raise CheckpointError(f"--before chooses among the steps of a run, and {path} has none.")
    run_alone("strip", lambda: check_patterns(drop, known), f"reading {path}")
    reports, errors = for_each(chosen, lambda folder: strip_directory(folder, drop, dry_run), "Stripping")
    reports = [report for report in reports if report.dropped]
    total = sum(report.bytes for report in reports)
    if as_json:
        output.print_json({"stripped": reports}, dry_run=dry_run, bytes=total, errors=errors, ok=not errors)
    else:
        if reports:
            table([[size(each.bytes), each.path, some(each.dropped, 4)] for each in reports], right=[0], indent=2)
        say(f"{'Would strip' if dry_run else 'Stripped'} {size(total)} from {counted(len(reports), 'checkpoint')}.")
    return Status.CANNOT_RUN if errors else Status.FINE
