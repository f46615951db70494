"""`shardkeep diff`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated

import typer

from shardkeep._cli import output, progress
from shardkeep._cli.options import All, Json, argument
from shardkeep._cli.output import Status, Style, Styled, counted, say, say_rest
from shardkeep._cli.table import table

if TYPE_CHECKING:
    from shardkeep._tools.diff import Change, DiffReport

_SHOWN = 20


def diff(
    a: Annotated[str, argument("A", "A checkpoint.")],
    b: Annotated[str, argument("B", "The checkpoint to compare it with.")],
    keys: Annotated[
        list[str] | None,
        typer.Option("--keys", metavar="PATTERN", help="Compare only what matches this glob. May be repeated."),
    ] = None,
    everything: All = False,
    as_json: Json = False,
) -> Status:
    """Compare two checkpoints bit for bit.

    Lists the keys on one side only, changes of shape, dtype and value, and for each tensor the count, first index and
    largest size of its differences. The layouts may differ, and neither checkpoint has to fit in memory.

    \b
    Examples:
      shardkeep diff run-a/ckpt run-b/ckpt
      shardkeep diff run-a/ckpt run-b/ckpt --keys 'model/layers.0.*'

    Exit status: 0 the same, 1 different or damaged, 2 bad usage or cannot run.
    """
    with progress.showing("Comparing"):
        from shardkeep._tools.diff import diff as compare

        report = compare(a, b, keys=keys or None)
    if as_json:
        output.print_json(report, ok=report.ok)
    elif report.ok:
        say(Styled("Same", Style.GOOD), f": {counted(report.compared, 'entry', 'entries')}, bit for bit.")
    else:
        _show(report, a, b, everything)
    return Status.FINE if report.ok else Status.FOUND


def _show(report: DiffReport, a: str, b: str, everything: bool) -> None:
    sections = [
        (f"Only in {a}", [[key] for key in report.only_in_a]),
        (f"Only in {b}", [[key] for key in report.only_in_b]),
        ("Changed", [[change.key, _describe(change)] for change in report.changed]),
    ]
    for title, rows in sections:
        if rows:
            say(Styled(f"{title}:", Style.BOLD))
            shown = rows if everything else rows[:_SHOWN]
            table(shown, indent=2)
            say_rest(len(rows) - len(shown), "entry", "entries")
            say()
    changed = f"{len(report.changed):,} of {counted(report.compared, 'common entry', 'common entries')} changed"
    say(Styled("Different", Style.BAD), f": {changed}, {len(report.only_in_a + report.only_in_b):,} on one side only.")


def _describe(change: Change) -> str:
    sides = change.a if change.kind == "elements" else f"{change.a} -> {change.b}"
    if not change.count:
        return f"{sides}: equal values" if change.kind == "dtype" and change.max_abs_diff == 0 else sides
    largest = change.max_abs_diff
    by = "" if largest is None else ", some by NaN" if math.isnan(largest) else f", by up to {largest:.3g}"
    first = f", first at {list(change.first_index)}" if change.first_index else ""
    return f"{sides}: {counted(change.count, 'element differs', 'elements differ')}{by}{first}"
