"""The arguments and flags that mean the same in every command."""

from __future__ import annotations

from typing import Annotated

import typer

Directories = Annotated[
    list[str],
    typer.Argument(
        metavar="DIRECTORY", help="The checkpoint, or its directories from several nodes.", show_default=False
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
All = Annotated[bool, typer.Option("--all", help="List every entry, however many there are.")]
