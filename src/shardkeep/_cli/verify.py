"""`shardkeep verify`."""

from __future__ import annotations

import time

import shardkeep
from shardkeep._cli import output
from shardkeep._cli.options import Directories, Json
from shardkeep._cli.output import Status, Style, Styled, counted, say, size
from shardkeep._cli.parts import show_parts


def verify(directories: Directories, as_json: Json = False) -> Status:
    """Check every byte of a checkpoint against its hashes.

    Names each file that is damaged or missing. Given only some nodes' directories, it checks the files that are here,
    says where the rest was written, and fails. Given several, it says how many sound copies are left. For another
    library's checkpoint, it says what that format lets it check.

    \b
    Examples:
      shardkeep verify ckpt
      shardkeep verify /mnt/node0/ckpt /mnt/node1/ckpt

    Exit status: 0 whole and sound, 1 damaged or incomplete, 2 bad usage or no checkpoint.
    """
    started = time.monotonic()
    with output.working("Verifying"):
        report = shardkeep.verify(directories)
    if as_json:
        output.print_json(report, ok=report.ok)
    else:
        if report.ok:
            took = time.monotonic() - started
            say(Styled("OK", Style.GOOD), f": whole and sound. Checked {size(report.bytes)} in {took:.1f} s.")
        else:
            sound = f" The other files here, {size(report.bytes)}, are sound." if report.bytes else ""
            say(Styled("FAILED", Style.BAD), f": {counted(len(report.problems), 'problem')}.{sound}")
            for problem in report.problems:
                say("  - ", problem)
        if report.checked != type(report).checked:
            say(f"This is not shardkeep's format. Checked {report.checked}.")
        if len(directories) > 1 or len(report.parts) > 1:
            left = f"at least {counted(report.copies, 'sound copy', 'sound copies')} of every data file"
            say(f"Redundancy: {left if report.copies else 'none; a data file has no sound copy here'}.")
        if len(report.parts) > 1:
            show_parts(report.parts, everything=False)
    return Status.FINE if report.ok else Status.FOUND
