"""`shardkeep ls`."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import TYPE_CHECKING, Annotated

from shardkeep._cli import output, progress
from shardkeep._cli.options import Json, Name, argument
from shardkeep._cli.output import Piece, Status, Style, Styled, counted, say
from shardkeep._cli.table import heading, table
from shardkeep._errors import size, some

if TYPE_CHECKING:
    from shardkeep._runs.survey import Entry, Survey

Roots = Annotated[list[str], argument("ROOT", "A run's root, or its directories from several nodes.")]


def ls(locations: Roots, name: Name = None, as_json: Json = False) -> Status:
    """List the steps of a run.

    The root may be a Checkpointer's, or that of the Hugging Face Trainer, torchtitan or Megatron. Steps come in the
    order of their commits, and a resume starts from the one marked "latest". This checks that each file is there at
    its full size; `shardkeep verify` checks the bytes. Given only some nodes' roots, it counts the rest as missing.

    \b
    Examples:
      shardkeep ls run
      shardkeep ls /mnt/node0/run /mnt/node1/run

    Exit status: 0 all steps whole, 1 some damaged or incomplete, 2 bad usage or cannot run.
    """
    from shardkeep._comm.collective import run_alone
    from shardkeep._formats.registry import directories_of
    from shardkeep._runs.survey import survey

    roots = directories_of(locations)
    with progress.showing("Listing"):
        run = run_alone("ls", lambda: survey(roots, name), f"listing {roots[0].location}")
    is_ok = all(each.is_whole or each.step.state == "unknown" for each in run.entries)
    if as_json:
        latest = run.latest.step.step if run.latest else None
        output.print_json(
            {"steps": list(map(_record, run.entries))}, latest=latest, unfinished=run.unfinished, ok=is_ok
        )
    else:
        if run.entries:
            _show(run)
        else:
            say(f"No committed steps in {some([root.location for root in roots], 4)}.")
        if run.unfinished:
            say(Styled(f"Being saved, or left by a crash: {some(run.unfinished, 12)}.", Style.NOTE))
    return Status.FINE if is_ok else Status.FOUND


def _record(entry: Entry) -> dict[str, object]:
    step = entry.step
    return {
        "step": step.step,
        "name": entry.name,
        "format": step.format or None,
        "committed_at": datetime.fromtimestamp(step.committed_at, timezone.utc),
        "save_id": step.save_id or None,
        "metric": step.metric,
        "bytes": step.bytes,
        "world_size": step.world_size,
        "damage": step.damage or None,
        "missing_files": entry.missing,
        "abandoned": entry.is_abandoned,
    }


def _show(run: Survey) -> None:
    from shardkeep._runs.naming import Naming

    has_metric = any(each.step.metric is not None for each in run.entries)
    is_plain = all(each.step.format == "shardkeep" and each.name == Naming().of(each.step.step) for each in run.entries)
    rows = [heading(["step", "committed", "size", "ranks", "metric" * has_metric, "" if is_plain else "folder", ""])]
    for entry in run.entries:
        step = entry.step
        when = f"{datetime.fromtimestamp(step.committed_at, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
        figures = [size(step.bytes) if step.bytes else "", str(step.world_size or "")]
        metric = "" if step.metric is None else f"{step.metric:.6g}"
        folder = "" if is_plain else entry.name + f" ({step.format})" * bool(step.format)
        rows.append([str(step.step), when if step.committed_at else "", *figures, metric, folder, _note(entry, run)])
    table(rows, right=(0, 2, 3, 4))


def _note(entry: Entry, run: Survey) -> Piece:
    step = entry.step
    if step.state == "unknown":
        return Styled(step.damage, Style.NOTE)
    if step.damage:
        return Styled(f"{'unreadable' if step.state == 'unreadable' else 'damaged'}: {step.damage}", Style.BAD)
    if entry.missing:
        return Styled(f"incomplete: {counted(entry.missing, 'file')} missing or cut", Style.BAD)
    return Styled("latest", Style.GOOD) if entry is run.latest else Styled("abandoned" * entry.is_abandoned, Style.NOTE)
