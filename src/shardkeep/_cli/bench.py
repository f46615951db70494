"""`shardkeep bench datasize` and `shardkeep bench run`."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, get_type_hints

import msgspec
import typer

from shardkeep._cli import output, progress
from shardkeep._cli.bench_flags import Command, Flags
from shardkeep._cli.output import Piece, Status, Style, Styled, counted, say, say_ok
from shardkeep._cli.table import heading, table
from shardkeep._errors import CheckpointError, name_ranks, size

if TYPE_CHECKING:
    from shardkeep._bench.settings import Settings
    from shardkeep._bench.sizing import Sizes
    from shardkeep._bench.summary import Summary

_HELP = """Size and time storage with the checkpoints of large models.

The workloads and flags are those of MLPerf Storage's checkpointing benchmark. The results are not official MLPerf
submissions.

\b
Examples:
  shardkeep bench datasize -m llama3-70b
  shardkeep bench run -m llama3-8b -np 8 -cf /mnt/ckpt

Exit status: 0 done, 1 what was read is damaged, 2 bad usage or cannot run.
"""
_MOST_ROWS = 32

bench = typer.Typer(help=_HELP, rich_markup_mode=None)


def _with_flags(command: Callable[[Flags], Status]) -> Callable[..., Status]:
    """Show typer the fields of `Flags` as the parameters of a command."""

    def call(**values: Any) -> Status:
        try:
            return command(Flags(**values))
        except Exception:
            if values["debug"]:
                _tell_lines(traceback.format_exc())
            raise

    hints = get_type_hints(Flags, include_extras=True)
    parameters = [each.replace(annotation=hints[each.name]) for each in inspect.signature(Flags).parameters.values()]
    call.__name__, call.__doc__, call.__annotations__ = command.__name__, command.__doc__, hints
    vars(call)["__signature__"] = inspect.Signature(parameters)
    return call


@bench.command(cls=Command)
@_with_flags
def datasize(flags: Flags) -> Status:
    """Show the bytes, disk and memory that a run would take.

    \b
    Examples:
      shardkeep bench datasize --model llama3-70b
      shardkeep bench datasize -m llama3-405b -np 512 -cm 256 --hosts node1 node2 node3:128
      shardkeep bench datasize -m Qwen3-8B/config.json --tp 2 --pp 4 --dp 8

    Exit status: 0 the sizes are shown, whether they fit or not, 2 bad usage.
    """
    from shardkeep._bench.sizing import sizes
    from shardkeep._bench.summary import UNOFFICIAL, departures
    from shardkeep._cli.bench_settings import settings_from

    with progress.showing("Sizing"):
        settings = settings_from(flags)
        found, notes = sizes(settings), list(departures(settings, settings.placement()))
    peak = max(host.peak_memory_bytes for host in found.hosts)
    fits = None if settings.host_memory is None else peak <= settings.host_memory
    if not settings.hosts:
        notes.append("All ranks are counted on one host. Give --hosts to spread them.")
    if flags.as_json:
        output.print_json(
            found,
            model=settings.model.name,
            parameters=settings.model.parameters,
            layout=settings.layout,
            num_processes=settings.processes,
            scale=settings.scale,
            fits_memory=fits,
            notes=notes,
            statement=UNOFFICIAL,
        )
    else:
        _show_sizes(settings, found, flags.verbose or flags.debug)
        _show_notes([*notes, UNOFFICIAL])
    return Status.FINE


@bench.command(cls=Command)
@_with_flags
def run(flags: Flags) -> Status:
    """Write and read checkpoints, and report the speed.

    Starts the ranks here, or on --hosts through mpirun, or joins those that torchrun, mpirun or srun started. Writes
    are synced, reads are verified, and times are the slowest rank's. The results are not official MLPerf submissions.

    \b
    Examples:
      shardkeep bench run -m llama3-8b -np 8 -cm 64 -cf /mnt/ckpt -rd results
      shardkeep bench run -m llama3-70b -np 64 -cm 256 -cf /mnt/ckpt --hosts node1:40,node2:24
      shardkeep bench run -m llama3-405b -cf /tmp/ckpt --simulate --scale 0.0001 -ncw 1 --cleanup

    Exit status: 0 measured, 1 what was read is damaged, 2 bad usage, refused, or a rank failed.
    """
    from shardkeep._bench import run as runner
    from shardkeep._bench.rendezvous import launched
    from shardkeep._bench.report import write_reports
    from shardkeep._bench.summary import summarise
    from shardkeep._cli.bench_settings import LEVELS, settings_from

    if flags.processes is None and (job := launched()) and job.size > 1:
        flags.processes = job.size
    settings = settings_from(flags)
    _check_runnable(settings, flags.loops)
    if flags.what_if:
        _show_plan(settings, runner.describe(settings), flags.as_json)
        return Status.FINE
    quiet = LEVELS.index(flags.log_level.upper()) >= LEVELS.index("WARNING")
    show = (lambda line: None) if quiet else _tell_lines
    verbose = flags.verbose or flags.debug or LEVELS.index(flags.log_level.upper()) < LEVELS.index("INFO")
    if verbose:
        show(runner.describe(settings))
    reports = []
    for loop in range(1, flags.loops + 1):
        cleanup = settings.cleanup and loop == flags.loops
        start = _now()
        try:
            results = runner.run(msgspec.structs.replace(settings, cleanup=cleanup), show)
        except CheckpointError as error:
            return _failed(error, flags.debug)
        if results is None:
            continue
        summary = summarise(results, start, _now(), flags.system)
        # If writing or printing fails, the other still keeps the figures of a long run.
        try:
            directory = write_reports(summary, settings.results_dir)
        finally:
            if not flags.as_json:
                _show_summary(summary, verbose)
        reports.append(msgspec.to_builtins(summary) | {"results_dir": str(directory)})
        if not flags.as_json:
            say_ok(f"summary.json and report.html are in {directory}")
    if flags.as_json and reports:
        output.print_json(reports[-1], earlier_loops=reports[:-1])
    return Status.FINE


def _failed(error: CheckpointError, debug: bool) -> Status:
    """Print a run's error, and return the exit status. Stacks and a launcher's output keep their own lines."""
    if debug:
        _tell_lines(traceback.format_exc())
    first, _, rest = str(error).partition("\n")
    output.complain("Error", first)
    _tell_lines(rest)
    return output.status_of(error)


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _check_runnable(settings: Settings, loops: int) -> None:
    from shardkeep._bench.rendezvous import launched
    from shardkeep._bench.report import check_results_dir

    if not settings.folder:
        raise CheckpointError("Give --checkpoint-folder: a directory or a URL on the storage to measure.")
    if not settings.writes and not settings.reads:
        raise CheckpointError("With no writes and no reads there is nothing to measure.")
    job = launched()
    if job and job.size > 1 and loops > 1:
        raise CheckpointError(f"--loops cannot repeat a job that {job.launcher} started. Repeat the launch instead.")
    if not job or job.rank == 0:
        check_results_dir(settings.results_dir, settings.model.name)


def _show_plan(settings: Settings, plan: str, as_json: bool) -> None:
    from shardkeep._bench.summary import UNOFFICIAL, departures

    notes = list(departures(settings, settings.placement()))
    if as_json:
        output.print_json({"plan": plan, "settings": settings, "notes": notes, "statement": UNOFFICIAL})
        return
    for line in plan.splitlines():
        say(line)
    _show_notes([*notes, UNOFFICIAL])


def _show_sizes(settings: Settings, found: Sizes, everything: bool) -> None:
    low, high = size(min(found.rank_bytes)), size(max(found.rank_bytes))
    table(
        [
            ("Model", f"{settings.model.name}, {settings.model.parameters:,} parameters, {settings.layout}"),
            ("Checkpoint", f"{size(found.total_bytes)} ({found.total_bytes:,} bytes) in {found.tensors:,} tensors"),
            ("  weights", size(found.model_bytes)),
            ("  optimizer", size(found.optimizer_bytes)),
            ("Each rank", f"{low if low == high else f'{low} to {high}'}, on {counted(settings.processes, 'rank')}"),
            ("Disk needed", f"{size(found.disk_bytes)} for {counted(settings.writes, 'checkpoint')}"),
        ]
    )
    limit = settings.host_memory
    rows: list[Sequence[Piece]] = []
    # Where the list is cut, the hosts that need the most memory stay in it.
    hosts = found.hosts if everything else sorted(found.hosts, key=lambda host: -host.peak_memory_bytes)[:_MOST_ROWS]
    for host in sorted(hosts, key=lambda host: host.ranks[0]):
        verdict: Piece = ""
        if limit is not None:
            over = host.peak_memory_bytes > limit
            verdict = Styled(f"{'over' if over else 'fits in'} {size(limit)}", Style.BAD if over else Style.GOOD)
        figures = map(size, (host.bytes, host.disk_bytes, host.peak_memory_bytes))
        rows.append([host.name, name_ranks(host.ranks).split(" ", 1)[1], *figures, verdict])
    say()
    table([heading(["Host", "Ranks", "Checkpoint", "Disk", "Peak memory", ""]), *rows], right=(2, 3, 4))
    if len(rows) < len(found.hosts):
        say(f"and {counted(len(found.hosts) - len(rows), 'more host')}, which --verbose lists")


def _show_summary(summary: Summary, everything: bool) -> None:
    from shardkeep._bench import report
    from shardkeep._bench.plots import figure

    table(report.facts(summary))
    for name, phase in summary.phases.items():
        head, *body = report.checkpoint_rows(phase)
        say()
        table([heading([name, *head[1:]]), *body], right=(1, 2))
        if everything:
            rows = [[host.host, figure(host.seconds), figure(host.gib_per_second)] for host in phase.hosts]
            table([heading(["Host", "Seconds", "GiB/s"]), *rows], right=(1, 2))
        say(report.stragglers(phase))
    _show_notes([*summary.notes, summary.statement])


def _show_notes(notes: list[str]) -> None:
    say()
    for note in notes:
        say(Styled(note, Style.NOTE))


def _tell_lines(text: str) -> None:
    for line in text.splitlines():
        output.tell(line)
