"""`shardkeep ls`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Annotated

from shardkeep._cli import output, progress
from shardkeep._cli.options import Json, argument
from shardkeep._cli.output import Piece, Status, Style, Styled, counted, say, size
from shardkeep._cli.table import heading, table
from shardkeep._errors import NotFoundError, some
from shardkeep._formats.native import discovery
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import directory_at
from shardkeep._training.catalog import Catalog, Step, folder_of, folders_in, merge

Roots = Annotated[list[str], argument("ROOT", "A Checkpointer's root, or its directories from several nodes.")]


def ls(locations: Roots, as_json: Json = False) -> Status:
    """List the steps under a Checkpointer's root.

    Steps come in the order of their commits, and a resume starts from the one marked "latest". This reads the
    manifests and checks that each file is there at its full size; `shardkeep verify` checks the bytes. Given only some
    nodes' roots, it counts the rest as missing.

    \b
    Examples:
      shardkeep ls run
      shardkeep ls /mnt/node0/run /mnt/node1/run

    Exit status: 0 all steps whole, 1 some damaged or incomplete, 2 bad usage or cannot run.
    """
    roots = [directory_at(location) for location in locations]
    for root in roots:
        if root.kind() == "absent" and not root.link_target():
            raise NotFoundError(f"{root.location} does not exist.")
    with progress.showing("Listing"):
        steps = merge([Catalog(root).here() for root in roots])
        missing = {step.step: _count_missing(step, roots) for step in steps}
        unfinished = sorted({number for root in roots for number in folders_in(root)} - set(missing))
    whole = [step.step for step in steps if not step.damage and not missing[step.step]]
    latest = whole[-1] if whole else None
    if as_json:
        records = [_record(step, missing[step.step]) for step in steps]
        output.print_json({"steps": records}, latest=latest, unfinished=unfinished, ok=len(whole) == len(steps))
    else:
        if steps:
            titles = ["step", "committed", "size", "ranks", "metric" * any(s.metric is not None for s in steps), ""]
            rows = [_row(step, missing[step.step], step.step == latest) for step in steps]
            table([heading(titles), *rows], right=(0, 2, 3, 4))
        else:
            say(f"No committed steps in {some([root.location for root in roots], 4)}.")
        if unfinished:
            say(Styled(f"Being saved, or left by a crash: {some(unfinished, 12)}.", Style.NOTE))
    return Status.FINE if len(whole) == len(steps) else Status.FOUND


def _count_missing(step: Step, roots: Sequence[Directory]) -> int:
    folders = [root.child(folder_of(step.step)) for root in roots]
    for folder in folders:
        manifest = discovery.look(folder).manifest
        if manifest and manifest.save_id == step.save_id:
            files = manifest.sizes()
            found = [each.sizes(files) for each in folders]
            return sum(all(each.get(name) != length for each in found) for name, length in files.items())
    return 0


def _record(step: Step, missing: int) -> dict[str, object]:
    return {
        "step": step.step,
        "committed_at": datetime.fromtimestamp(step.committed_at, timezone.utc),
        "save_id": step.save_id or None,
        "metric": step.metric,
        "bytes": step.bytes,
        "world_size": step.world_size,
        "damage": step.damage or None,
        "missing_files": missing,
    }


def _row(step: Step, missing: int, is_latest: bool) -> list[Piece]:
    when = f"{datetime.fromtimestamp(step.committed_at, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    if step.damage:
        return [str(step.step), when, "", "", "", Styled(f"damaged: {step.damage}", Style.BAD)]
    note = Styled("latest" * is_latest, Style.GOOD)
    if missing:
        note = Styled(f"incomplete: {counted(missing, 'file')} missing or cut", Style.BAD)
    metric = "" if step.metric is None else f"{step.metric:.6g}"
    return [str(step.step), when, size(step.bytes), str(step.world_size), metric, note]
