"""The entry point. A command is a function in a module of its own, and its docstring is its help.

Those modules are imported for `--help` too, so they import whatever is slow, such as torch, only when they run.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shardkeep import __version__
from shardkeep._cli import bench, bench_flags, output
from shardkeep._cli.convert import convert
from shardkeep._cli.copy import copy
from shardkeep._cli.demo.command import demo
from shardkeep._cli.diff import diff
from shardkeep._cli.gather import gather
from shardkeep._cli.gc import gc
from shardkeep._cli.inspect import inspect
from shardkeep._cli.ls import ls
from shardkeep._cli.output import Status
from shardkeep._cli.verify import verify
from shardkeep._errors import DamageError, as_checkpoint_error, log

_COMMANDS: list[Callable[..., Status]] = [ls, inspect, verify, diff, convert, copy, gather, gc, demo]


def main() -> None:
    # Plain help keeps the examples as they are written, and starts faster.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for command in _COMMANDS:
        app.command()(_guarded(command))
    benchmarks = typer.Typer(help=bench.HELP, no_args_is_help=True, rich_markup_mode=None)
    for command in (bench.datasize, bench.run):
        benchmarks.command(cls=bench_flags.Command)(_guarded(command))
    app.add_typer(benchmarks, name="bench")
    output.prepare_streams()
    log.addHandler(_Warnings(logging.WARNING))
    log.propagate = False
    app(prog_name="shardkeep")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shardkeep {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Look into, check, compare, convert and maintain checkpoints.

    \b
    Examples:
      shardkeep demo
      shardkeep inspect ckpt
      shardkeep verify --help

    Exit status: 0 fine, 1 damage or differences found, 2 bad usage or cannot run.
    """


def _guarded(command: Callable[..., Status]) -> Callable[..., None]:
    """Turn a command's result into the exit status, and whatever it raises into one message."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            status = command(**options)
            sys.stdout.flush()
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        except BrokenPipeError:
            status = Status.PIPE_CLOSED
            _drop_output()
        except Exception as error:
            output.complain("Error", str(as_checkpoint_error(error)))
            status = Status.FOUND if isinstance(error, DamageError) else Status.CANNOT_RUN
            try:
                sys.stdout.flush()
            except OSError:
                _drop_output()
        raise typer.Exit(int(status))

    return run


def _drop_output() -> None:
    """Python would otherwise try to flush once more at exit, and print a second error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.complain("Warning", record.getMessage())
