"""`shardkeep average`."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any, cast

import typer

from shardkeep._cli import output, progress
from shardkeep._cli.options import Json, Name, argument
from shardkeep._cli.output import Status, counted, say_ok
from shardkeep._cli.runs import run_at
from shardkeep._errors import CheckpointError, NotFoundError, size


def average(
    paths: Annotated[list[str], argument("PATH", "Checkpoints, oldest first, or the root of one run.")],
    last: Annotated[
        int | None, typer.Option("--last", metavar="N", min=1, help="In a run, its N latest steps.")
    ] = None,
    out: Annotated[
        str | None, typer.Option("--out", metavar="DST", help="A new directory. In a run, by default one in its root.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option("--weights", metavar="W,W,...", help="One for each, oldest first. Default: equal.")
    ] = None,
    keys: Annotated[
        list[str] | None, typer.Option("--keys", metavar="GLOB", help="Write only these keys. May be repeated.")
    ] = None,
    to: Annotated[str, typer.Option("--to", metavar="FORMAT", help="As for convert.")] = "shardkeep",
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="The result's type. Default: the last one's.")
    ] = None,
    files: Annotated[
        str | None, typer.Option("--files", metavar="PATH", help="A folder with the config and tokenizer.")
    ] = None,
    name: Name = None,
    as_json: Json = False,
) -> Status:
    """Write the weighted mean of checkpoints.

    They may be in any formats and layouts. Integer tensors and other values come from the last.

    \b
    Examples:
      shardkeep average run --last 5
      shardkeep average run --last 10 --to hf --dtype bfloat16 --out final
      shardkeep average base tuned --weights 1,3 --out merged

    Exit status: 0 DST is written, 1 a checkpoint is damaged, 2 bad usage or cannot run.
    """
    from shardkeep._runs.holds import Hold
    from shardkeep._tools.average import average as write_average

    with contextlib.ExitStack() as stack, progress.showing("Averaging") as meter:
        if len(paths) == 1 and (run := run_at(paths, name)):
            steps = [each for each in run.entries if not each.is_abandoned and each.step.state != "unknown"]
            if last is None or last > len(steps):
                raise CheckpointError(f"{paths[0]} is a run of {counted(len(steps), 'step')}. Choose some with --last.")
            steps = steps[-last:]
            for each in (each for each in steps if each.step.is_committed):  # the run may still be training
                stack.callback((hold := Hold(each.folders[0])).release)
                if not hold.take():
                    raise NotFoundError(f"{each.folders[0].location} is being removed. Run the command again.")
            out = out or f"{paths[0].rstrip('/')}/average-{steps[0].step.step}-to-{steps[-1].step.step}"
            paths = [each.folders[0].location for each in steps]
        elif last is not None or out is None:
            raise CheckpointError("Give one run with --last, or checkpoints with --out.")
        shares = cast(Any, None if weights is None else weights.split(","))
        report = write_average(
            paths, out, weights=shares, keys=keys or None, to=cast(Any, to), dtype=dtype, files=files
        )
    if as_json:
        output.print_json(report, averaged=paths)
    else:
        say_ok(f"wrote the mean of {len(paths)}, {size(report.bytes)}, to {report.path} in {meter.took}.")
    return Status.FINE
