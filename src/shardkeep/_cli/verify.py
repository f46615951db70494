"""`shardkeep verify`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from shardkeep._cli import output, progress
from shardkeep._cli.options import All, Json, Name, Paths
from shardkeep._cli.output import Status, Style, Styled, counted, say, say_ok, say_rest
from shardkeep._cli.parts import show_parts
from shardkeep._cli.runs import run_at
from shardkeep._cli.table import heading, table
from shardkeep._errors import CheckpointError, size, some

if TYPE_CHECKING:
    from shardkeep._runs.survey import Survey
    from shardkeep._tools.verify import NonFinite, VerifyReport

_SHOWN = 20

Finite = Annotated[bool, typer.Option("--finite", help="Also count NaN and Inf by key, and fail if there are any.")]


def verify(
    paths: Paths, finite: Finite = False, name: Name = None, everything: All = False, as_json: Json = False
) -> Status:
    """Check every byte of a checkpoint, or of every step of a run, against its hashes.

    Names each file that is damaged or missing. Given only some nodes' directories, it checks the files that are here,
    says where the rest was written, and fails. Given several, it says how many sound copies are left. For another
    library's checkpoint, it says what that format lets it check.

    \b
    Examples:
      shardkeep verify ckpt
      shardkeep verify run --finite
      shardkeep verify /mnt/node0/ckpt /mnt/node1/ckpt

    Exit status: 0 whole and sound, 1 damaged, incomplete or not finite, 2 bad usage or cannot run.
    """
    from shardkeep._tools.verify import verify as check

    if run := run_at(paths, name):
        return _verify_run(run, finite, everything, as_json)
    with progress.showing("Verifying") as meter:
        report = check(paths, finite=finite)
    if as_json:
        output.print_json(report, ok=report.ok)
    else:
        _show_verdict(report, meter.took, everything)
        if report.checked and report.checked != type(report).checked:
            say(f"This is not shardkeep's format. Checked {report.checked}.")
        if len(paths) > 1 or len(report.parts) > 1:
            left = f"at least {counted(report.copies, 'sound copy', 'sound copies')} of every data file"
            say(f"Redundancy: {left if report.copies else 'none; a data file has no sound copy here'}.")
        if len(report.parts) > 1:
            show_parts(report.parts, everything)
    return Status.FINE if report.ok else Status.FOUND


def _verify_run(run: Survey, finite: bool, everything: bool, as_json: bool) -> Status:
    from shardkeep._tools.verify import VerifyReport
    from shardkeep._tools.verify import verify as check

    reports = []
    for entry in run.entries:
        step, folders = entry.step, [folder.location for folder in entry.folders]
        if step.state == "unknown":
            output.complain("Warning", f"Step {step.step} is not checked. {step.damage}")
            continue
        with progress.showing(f"Verifying step {step.step}") as meter:
            try:
                report = VerifyReport([step.damage]) if step.damage else check(folders, finite=finite)
            except CheckpointError as error:
                report = VerifyReport([str(error)])
        if not report.ok and not step.damage and all(folder.kind() == "absent" for folder in entry.folders):
            output.complain("Warning", f"Step {step.step} was pruned before it could be checked.")
            continue
        reports.append((step.step, report))
        if not as_json:
            say(Styled(f"Step {step.step}", Style.BOLD))
            _show_verdict(report, meter.took, everything)
    if not reports:
        raise CheckpointError("No step of this run could be checked.")
    failed = [number for number, report in reports if not report.ok]
    if as_json:
        steps = [{"step": number, **dataclasses.asdict(report), "ok": report.ok} for number, report in reports]
        output.print_json({"steps": steps}, ok=not failed)
    elif failed:
        say()
        say(Styled("FAILED", Style.BAD), f": {len(failed):,} of {counted(len(reports), 'step')}: {some(failed, 12)}.")
    else:
        say()
        say_ok(f"{counted(len(reports), 'step')}, all whole and sound.")
    return Status.FOUND if failed else Status.FINE


def _show_verdict(report: VerifyReport, took: str, everything: bool) -> None:
    checked = f"Checked {size(report.bytes)} in {took}."
    if report.ok:
        say_ok(f"whole and sound{'' if report.non_finite is None else ', with no NaN or Inf'}. {checked}")
    if report.problems:
        sound = f" The other files here, {size(report.bytes)}, are sound." if report.bytes else ""
        say(Styled("FAILED", Style.BAD), f": {counted(len(report.problems), 'problem')}.{sound}")
        shown = report.problems if everything else report.problems[:_SHOWN]
        for problem in shown:
            say("  - ", problem)
        say_rest(len(report.problems) - len(shown), "problem")
        if report.non_finite is not None and not report.copies:
            say("The search for NaN and Inf is incomplete, since data is damaged or missing.")
    if report.non_finite:
        found = f"NaN or Inf in {counted(len(report.non_finite), 'entry', 'entries')}."
        say(Styled("FAILED", Style.BAD), f": {found}", "" if report.problems else f" The files are sound. {checked}")
        _show_non_finite(report.non_finite, everything)


def _show_non_finite(found: list[NonFinite], everything: bool) -> None:
    shown = found if everything else found[:_SHOWN]
    rows = [[each.key, f"{each.nan:,}", f"{each.inf:,}"] for each in shown]
    table([heading(["key", "NaN", "Inf"]), *rows], right=(1, 2), indent=2)
    say_rest(len(found) - len(shown), "entry", "entries")
