"""`shardkeep rm`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from shardkeep._cli import output
from shardkeep._cli.options import DryRun, Json, Name, argument
from shardkeep._cli.output import Status, counted, say
from shardkeep._cli.runs import Before, for_each, run_at
from shardkeep._cli.table import table
from shardkeep._errors import CheckpointError, NotFoundError, size, some

if TYPE_CHECKING:
    from shardkeep._runs.survey import Entry, Survey

Steps = Annotated[
    list[int] | None, typer.Option("--step", metavar="STEP", min=0, help="In a run, this step. May be repeated.")
]


def rm(
    paths: Annotated[list[str], argument("PATH", "Checkpoints, or the roots of runs or of a run's nodes.")],
    steps: Steps = None,
    before: Before = None,
    name: Name = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> Status:
    """Remove checkpoints, or some steps of a run.

    Manifests go before data, so an interrupted removal leaves nothing that only looks whole. Your own files beside a
    checkpoint stay, and so do other libraries' checkpoints and a step that another job holds.

    \b
    Examples:
      shardkeep rm run --before 300 --dry-run
      shardkeep rm run --step 800 --step 900
      shardkeep rm ckpt

    Exit status: 0 done, 2 bad usage, or something could not be removed.
    """
    from shardkeep._comm.collective import run_alone
    from shardkeep._formats.registry import directories_of
    from shardkeep._runs.removal import check_no_delta_needs, remove_alone
    from shardkeep._runs.survey import checkpoints_at

    def remove(entry: Entry) -> tuple[list[str], int]:
        freed = 0 if all(folder.link_target() for folder in entry.folders) else entry.step.bytes
        remove_alone(entry.folders, entry.step, dry_run)
        return [folder.location for folder in entry.folders], freed

    if run := run_at(paths, name, by_save=True):
        chosen = _choose(run, paths[0], steps or [], before)
    elif steps or before is not None:
        raise CheckpointError(f"--step and --before choose among the steps of a run, and {paths[0]} has none.")
    else:
        chosen = run_alone("rm", lambda: checkpoints_at(directories_of(paths)), f"reading {paths[0]}")
        folders = [folder for entry in chosen for folder in entry.folders if not folder.link_target()]
        run_alone("rm", lambda: check_no_delta_needs(folders), f"reading {paths[0]}")
    removed, errors = for_each(chosen, remove, "Removing")
    total = sum(count for _, count in removed)
    if as_json:
        records = [{"paths": folders, "bytes": count} for folders, count in removed]
        output.print_json({"removed": records}, dry_run=dry_run, bytes=total, errors=errors, ok=not errors)
    else:
        if removed:
            table([[size(count), " ".join(folders)] for folders, count in removed], right=[0], indent=2)
        say(f"{'Would remove' if dry_run else 'Removed'} {counted(len(removed), 'checkpoint')}, {size(total)}.")
    return Status.CANNOT_RUN if errors else Status.FINE


def _choose(run: Survey, root: str, steps: list[int], before: int | None) -> list[Entry]:
    from shardkeep._runs.steps import bases_of

    if not steps and before is None:
        raise CheckpointError(f"{root} is a run. Choose its steps with --step or --before.")
    named = [each for each in run.entries if each.step.step in steps and each.step.format == "shardkeep"]
    if absent := sorted(set(steps) - {each.step.step for each in named}):
        raise NotFoundError(f"{root} has no step {some(absent)} in shardkeep's format. Nothing was removed.")
    chosen = [*named, *(each for each in (run.before(before) if before is not None else ()) if each not in named)]
    needed = bases_of([each.step for each in run.entries if each not in chosen], [each.step for each in run.entries])
    if bases := [each.step.step for each in named if each.step in needed]:
        raise CheckpointError(f"Later versions in {root} build on {some(bases)}. Nothing was removed.")
    return [each for each in chosen if each.step not in needed]
