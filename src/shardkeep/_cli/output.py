"""What commands print: results on stdout; errors, warnings and progress on stderr.

Keys, paths and host names come from files that anyone may have written. Nothing here reads text as markup, and
characters that a terminal would act on are escaped. rich is imported only when it has something to draw.
"""

from __future__ import annotations

import contextlib
import enum
import io
import json
import math
import os
import sys
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TextIO

import msgspec

from shardkeep._errors import DamageError

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


class Status(enum.IntEnum):
    FINE = 0
    FOUND = 1
    CANNOT_RUN = 2
    PIPE_CLOSED = 141


class Style(enum.Enum):
    BOLD = "bold"
    DIM = "dim"
    BAD = "bold red"
    GOOD = "bold green"
    NOTE = "yellow"


class Styled(NamedTuple):
    text: str
    style: Style | None


Piece = str | Styled


def status_of(error: Exception) -> Status:
    return Status.FOUND if isinstance(error, DamageError) else Status.CANNOT_RUN


def prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # The shell closed the stream.
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def is_terminal(stream: TextIO) -> bool:
    """Return whether a stream accepts escape sequences."""
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def has_colour(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def columns(stream: IO[str]) -> int:
    """Return the terminal's width, or 80 if that is unknown."""
    with contextlib.suppress(OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns or 80
    return 80


def console_for(stream: TextIO, **options: Any) -> Console:
    """Return a rich console that reads no markup. It ignores FORCE_COLOR, so a pipe never gets escape sequences."""
    from rich.console import Console

    options |= {"force_terminal": is_terminal(stream), "color_system": "standard" if has_colour(stream) else None}
    return Console(file=stream, markup=False, emoji=False, highlight=False, **options)


def render(drawing: RenderableType, width: int = sys.maxsize) -> list[str]:
    """Return the lines that rich draws for stdout. rich does not print them: it exits with 1 if the pipe is closed."""
    console, colour = console_for(sys.stdout, width=width, height=1), has_colour(sys.stdout)
    lines = console.render_lines(drawing, pad=False)
    return ["".join(style.render(text) if colour and style else text for text, style, _ in x).rstrip() for x in lines]


def say(*pieces: Piece) -> None:
    """Print one line."""
    print(_join(pieces, has_colour(sys.stdout)), flush=True)


def say_ok(text: str) -> None:
    say(Styled("OK", Style.GOOD), f": {text}")


def say_rest(count: int, noun: str, plural: str = "") -> None:
    """Print how many items a list left out, if it left out any."""
    if count > 0:
        rest = counted(count, f"more {noun}", plural and f"more {plural}")
        say(Styled(f"  and {rest}; --all lists them", Style.DIM))


def tell(*pieces: Piece) -> None:
    """Print one line on stderr, above the progress bar if there is one."""
    print(_join(pieces, has_colour(sys.stderr)) + "\n", end="", file=sys.stderr, flush=True)


def complain(label: str, message: str) -> None:
    tell(Styled(f"{label}: ", Style.BAD), message)


def print_json(report: object, **fields: object) -> None:
    """Print the fields of `report`, and `fields`, on one line of ASCII."""
    data = msgspec.to_builtins(report) | msgspec.to_builtins(fields)
    try:
        text = json.dumps(data, allow_nan=False)
    except ValueError:
        text = json.dumps(_spell_non_finite(data))
    print(text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def styled(piece: Piece) -> Styled:
    """Return a piece with escapes for the characters that a terminal would act on, or that stdout's encoding lacks."""
    text, style = (piece, None) if isinstance(piece, str) else piece
    if not text.isprintable():
        text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    if not text.isascii() and (encoding := sys.stdout.encoding):
        text = text.encode(encoding, "backslashreplace").decode(encoding)
    return Styled(text, style)


def paint(piece: Styled, colour: bool) -> str:
    if not (colour and piece.style):
        return piece.text
    import rich.style

    return rich.style.Style.parse(piece.style.value).render(piece.text)


def _join(pieces: Iterable[Piece], colour: bool) -> str:
    return "".join(paint(styled(piece), colour) for piece in pieces)


def _spell_non_finite(data: Any) -> Any:
    """Replace NaN and infinity with strings. JSON has neither, and null would not tell them apart."""
    if isinstance(data, dict):
        return {key: _spell_non_finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_spell_non_finite(value) for value in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data
