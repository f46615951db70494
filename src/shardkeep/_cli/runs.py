"""What the commands that take either a checkpoint or a run have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from shardkeep._cli import output, progress
from shardkeep._errors import CheckpointError

if TYPE_CHECKING:
    from shardkeep._runs.survey import Survey

S = TypeVar("S")
T = TypeVar("T")

Before = Annotated[
    int | None,
    typer.Option("--before", metavar="STEP", min=0, help="In a run, the steps below this one and below the latest."),
]


def run_at(paths: list[str], name: str | None, *, by_save: bool = False) -> Survey | None:
    """Return the run whose roots `paths` are, or None if they have a checkpoint or no steps."""
    from shardkeep._comm.collective import run_alone
    from shardkeep._formats.registry import directories_of
    from shardkeep._runs.survey import is_run, saves_in, survey

    def look() -> Survey | None:
        roots = directories_of(paths)
        run = (saves_in if by_save else survey)(roots, name) if is_run(roots, name) else None
        return run if run and run.entries else None

    return run_alone("ls", look, f"listing {paths[0]}")


def for_each(items: Sequence[S], action: Callable[[S], T], doing: str) -> tuple[list[T], list[str]]:
    """Return the results and the errors of `action`. One bad step stops no other."""
    from shardkeep._comm.collective import run_alone

    results, errors = [], []
    for item in items:
        try:
            with progress.showing(doing):
                results.append(run_alone(doing, partial(action, item), f"{doing.lower()} a checkpoint"))
        except CheckpointError as error:
            errors.append(str(error))
            output.complain("Error", str(error))
    return results, errors
