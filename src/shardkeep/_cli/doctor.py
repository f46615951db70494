"""`shardkeep doctor`."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING, Annotated

from shardkeep._cli import output, progress, torchrun
from shardkeep._cli.options import Json, argument
from shardkeep._cli.output import Piece, Status, Style, Styled, counted, say, say_ok
from shardkeep._cli.table import table
from shardkeep._errors import name_ranks

if TYPE_CHECKING:
    from shardkeep._tools.doctor.examination import DoctorReport

_MARKS = {"ok": Styled("ok", Style.GOOD), "note": Styled("note", Style.NOTE), "fail": Styled("FAIL", Style.BAD)}


def doctor(
    path: Annotated[str, argument("PATH", "The directory or URL that checkpoints will go to. It need not exist.")],
    as_json: Json = False,
) -> Status:
    """Check that checkpoints work on this storage and cluster.

    Reports the versions, what the storage can do, whether the ranks reach each other, pinning on a GPU, the open-file
    limit, and a verified save and load with its speed. Takes under a minute, and removes all that it writes. Run it
    under torchrun as the job will run, or alone.

    \b
    Examples:
      shardkeep doctor /mnt/shared/run
      shardkeep doctor s3://bucket/run --json
      torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0 -m shardkeep doctor /nvme/run

    Exit status: 0 no check failed, 1 a check failed, 2 bad usage or cannot run.
    """
    from shardkeep._tools.doctor.examination import ARRIVAL, examine

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # clears up as after Ctrl-C
    try:
        with torchrun.joined(ARRIVAL) as rank, progress.showing("Checking", shown=rank == 0):
            report = examine(path)
    finally:
        signal.signal(signal.SIGTERM, before)
    if rank:  # torchrun would answer another status by killing rank 0, perhaps before it has printed
        return Status.FINE
    if as_json:
        output.print_json(report)
    else:
        _show(report)
    return Status.FINE if report.ok else Status.FOUND


def _show(report: DoctorReport) -> None:
    rows: list[tuple[Piece, ...]] = []
    for finding in report.findings:
        who = f"On {name_ranks(finding.ranks)}: " if finding.ranks else ""
        rows.append((_MARKS[finding.status], finding.check, f"{who}{finding.found} {finding.advice}".rstrip()))
    table(rows, indent=2)
    say()
    where = f"at {report.path}, with {counted(report.world_size, 'rank')}"
    if report.ok:
        say_ok(f"Checkpoints work {where}.")
    else:
        failed = {finding.check for finding in report.findings if finding.status == "fail"}
        say(Styled("FAILED", Style.BAD), f": {counted(len(failed), 'check')} {where}.")
