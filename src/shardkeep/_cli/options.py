"""The arguments and flags that mean the same in every command."""

from __future__ import annotations

from typing import Annotated, Any

import typer

_CHECKPOINT = "The checkpoint, or its directories from several nodes."


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


Paths = Annotated[list[str], argument("PATH", _CHECKPOINT)]
Sources = Annotated[list[str], argument("SRC", _CHECKPOINT)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
All = Annotated[bool, typer.Option("--all", help="List everything, however long the list.")]
Name = Annotated[
    str | None,
    typer.Option("--name", metavar="TEMPLATE", help="The steps' names, as in 'ema-{step}', if they are unusual."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List, and remove nothing.")]
