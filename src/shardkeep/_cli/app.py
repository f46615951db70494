"""The list of commands, and how one is run. A command is a function whose docstring is its help.

`--help` imports every command's module, so slow imports, such as torch and rich, belong inside functions.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import sys
from typing import Annotated, Any

import typer

from shardkeep import __version__
from shardkeep._cli import output
from shardkeep._cli.output import Status
from shardkeep._errors import as_checkpoint_error, log

#: Each command, and the module that has a function of that name.
COMMANDS = {
    "ls": "ls",
    "inspect": "inspect",
    "verify": "verify",
    "diff": "diff",
    "convert": "convert",
    "average": "average",
    "copy": "copying",
    "gather": "copying",
    "strip": "strip",
    "rm": "rm",
    "gc": "gc",
    "doctor": "doctor",
    "demo": "demo.command",
    "bench": "bench",
}


def run(args: list[str]) -> int:
    output.prepare_streams()
    log.addHandler(_Warnings(logging.WARNING))
    log.propagate = False
    try:
        status = _invoke(args)
        sys.stdout.flush()
    except BrokenPipeError:
        return Status.PIPE_CLOSED
    except Exception as error:
        with contextlib.suppress(OSError):
            output.complain("Error", _message(error))
        return output.status_of(error)
    return status


def build(only: str = "") -> Any:
    """Return the root command. If `only` names a command, the others are left out: typer builds them slowly."""
    # Plain help keeps the examples as they are written, and starts faster.
    app = typer.Typer(
        add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_root)
    for name in [only] if only in COMMANDS else COMMANDS:
        command = getattr(importlib.import_module(f"shardkeep._cli.{COMMANDS[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command()(command)
    return typer.main.get_command(app)


def _invoke(args: list[str]) -> int:
    root = build(args[0] if args else "")
    is_bare = args in ([], ["bench"])
    try:
        with root.make_context("shardkeep", [*args, "--help"] if is_bare else args) as context:
            return int(root.invoke(context))
    except typer.Exit as ended:
        return Status.CANNOT_RUN if is_bare else ended.exit_code


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    # typer's usage errors have no public class that is the same in all of its versions.
    if not hasattr(error, "format_message"):
        return str(as_checkpoint_error(error))
    text, context = error.format_message(), getattr(error, "ctx", None)
    if context and text.startswith("Missing argument"):  # typer fills DST first, and would ask only for SRC.
        names = (each.metavar for each in context.command.params if each.param_type_name == "argument")
        text = f"Missing argument: give {' and '.join(names)}"
    stop = "" if text.endswith((".", "?", "?)")) else "."
    return f"{text}{stop} See '{context.command_path if context else 'shardkeep'} --help'."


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

    Exit status: 0 fine, 1 damage or differences found, 2 bad usage or cannot run, 130 Ctrl-C, 141 the reader of the
    output left.
    """


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            output.complain("Warning", record.getMessage())
