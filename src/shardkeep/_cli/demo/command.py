"""`shardkeep demo`: the two jobs, and the report on them."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

from shardkeep._cli import output
from shardkeep._cli.demo.checks import Check, Report, Resumed, Unbroken, judge
from shardkeep._cli.options import Json
from shardkeep._cli.output import Status, Style, Styled, say
from shardkeep._cli.table import heading, table
from shardkeep._errors import size


def demo(as_json: Json = False) -> Status:
    """Train on 2 ranks, lose a disk, resume on 3, and check the result.

    Trains a small transformer with FSDP2 on the CPU and saves half way with replicas=2, each rank to a private
    directory. One directory is then deleted, and a new job resumes with two ranks that have none. Its weights and
    optimizer state must be bit-equal, and its loss must go on as in the unbroken run. It downloads nothing, uses only
    loopback, and leaves nothing behind.

    \b
    Example:
      shardkeep demo

    Exit status: 0 every check passed, 1 a check failed, 2 bad usage or cannot run.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, frame: sys.exit(128 + received))  # Unwinding cleans up.
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="shardkeep-demo-") as scratch:
        # Importing torch's optimizers makes a cache directory that would be left behind.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(scratch, "torch")
        a, b, new = (os.path.join(scratch, node, "checkpoint") for node in ("node-a", "node-b", "node-c"))
        report = run([a, b], [b, new, a], _narrator(as_json))
    if as_json:
        output.print_json(report, ok=report.ok)
    else:
        _show(report, time.monotonic() - started)
    return Status.FINE if report.ok else Status.FOUND


def _narrator(as_json: bool) -> Callable[[str], None]:
    """Return the function that prints progress. The demo has no bar: that needs a thread, and the ranks are forked."""
    if not as_json:
        return say
    return output.tell if sys.stderr.isatty() else lambda line: None


def run(save_paths: Sequence[str], resume_paths: Sequence[str], tell: Callable[[str], None]) -> Report:
    """Run both jobs. Each has one rank for each of its paths, and a rank sees the checkpoint only at its own path."""
    tell(f"Training a small transformer with FSDP2 on {len(save_paths)} ranks...")
    from shardkeep._cli.demo import training
    from shardkeep._cli.demo.job import run_job

    training.warm_up()
    unbroken: list[Unbroken] = run_job(training.train_and_save, save_paths)
    first = unbroken[0]
    tell(f"  Loss {first.first_loss:.3f} at step 1. Saved {size(first.bytes)} at step {first.step}, and trained on.")
    tell(f"  The checkpoint lies in {len(set(save_paths))} directories, as on disks that no other node sees.")
    shutil.rmtree(os.path.dirname(save_paths[0]))
    tell("Deleted the first node's disk. With replicas=2, another node has its bytes.")
    tell(f"Starting {len(resume_paths)} new ranks with other random weights, and loading the checkpoint...")
    resumed: list[Resumed] = run_job(training.load_and_train, resume_paths)
    fetched = sum(rank.peer_bytes for rank in resumed)
    tell(f"  Resumed after step {resumed[0].step}. The ranks fetched {size(fetched)} from each other.")
    return judge(first, resumed, len(save_paths))


def _show(report: Report, seconds: float) -> None:
    say()
    titles = ["step", f"unbroken, {report.saved_on} ranks", f"resumed, {report.resumed_on} ranks"]
    losses = [[str(loss.step), f"{loss.unbroken:.6f}", f"{loss.resumed:.6f}"] for loss in report.losses]
    table([heading(titles), *losses], right=[0, 1, 2], indent=2)
    say()
    table(([_mark(check), check.name, check.detail] for check in report.checks), indent=2)
    say()
    if report.ok:
        say(Styled("Passed", Style.GOOD), f" in {seconds:.0f} s.")
    else:
        say(Styled("FAILED", Style.BAD), ": the resumed job is not the one that was saved.")


def _mark(check: Check) -> Styled:
    return Styled("ok", Style.GOOD) if check.ok else Styled("FAILED", Style.BAD)
