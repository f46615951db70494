"""What commands print: results on stdout; errors, warnings and progress on stderr.

Keys, paths and host names come from files that anyone may have written. Nothing here reads text as markup, and
characters that a terminal would act on are escaped.
"""

from __future__ import annotations

import contextlib
import enum
import io
import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

import msgspec
from rich.cells import cell_len

_WIDEST_COLUMN = 56  # a longer cell pushes its own row to the right, and not the others
_NARROWEST_CUT = 18


class Status(enum.IntEnum):
    FINE = 0
    FOUND = 1
    CANNOT_RUN = 2
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class Style(enum.Enum):
    BOLD = "1"
    DIM = "2"
    BAD = "1;31"
    GOOD = "1;32"
    NOTE = "33"


class Styled(NamedTuple):
    text: str
    style: Style | None


Piece = str | Styled


def prepare_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def can_print(text: str) -> bool:
    try:
        text.encode(sys.stdout.encoding)
    except UnicodeError:
        return False
    return True


def say(*pieces: Piece) -> None:
    """Print one line."""
    print(_render(pieces, _has_colour(sys.stdout)), flush=True)


def complain(label: str, message: str) -> None:
    print(_render([Styled(f"{label}: ", Style.BAD), message], _has_colour(sys.stderr)), file=sys.stderr)


def table(rows: Iterable[Sequence[Piece]], *, right: Sequence[int] = (), indent: str = "", fit: bool = False) -> None:
    """Print aligned columns, those in `right` flush right.

    With `fit`, the last column is cut at the edge of a terminal. Nothing else is cut, so keys can be copied.
    """
    # rich's own table takes seconds for 20,000 rows.
    cells = [[_styled(piece) for piece in row] for row in rows]
    lengths = [[len(text) if text.isascii() else cell_len(text) for text, _ in row] for row in cells]
    widths: dict[int, int] = {}
    for row_lengths in lengths:
        for column, length in enumerate(row_lengths):
            widths[column] = max(widths.get(column, 0), min(length, _WIDEST_COLUMN))
    colour = _has_colour(sys.stdout)
    if fit and sys.stdout.isatty():
        last = max(widths, default=0)
        taken = len(indent) + sum(width + 2 for column, width in widths.items() if width and column < last)
        room = max(_NARROWEST_CUT, shutil.get_terminal_size().columns - taken)
        for row in cells:
            if len(row) > last and len(row[last].text) > room:
                row[last] = row[last]._replace(text=row[last].text[: room - 3] + "...")
    for row, row_lengths in zip(cells, lengths, strict=True):
        line = []
        for column, (cell, length) in enumerate(zip(row, row_lengths, strict=True)):
            if widths[column]:
                text, padding = _paint(cell, colour), " " * (widths[column] - length)
                line.append(padding + text if column in right else text + padding)
        print(indent + "  ".join(line).rstrip())


def print_json(report: object, **fields: object) -> None:
    """Print a report's fields, and some more, on one line of ASCII."""
    data = msgspec.to_builtins(report) | msgspec.to_builtins(fields)
    try:
        text = json.dumps(data, allow_nan=False)
    except ValueError:
        text = json.dumps(_spell_non_finite(data))
    print(text)


@contextlib.contextmanager
def working(doing: str) -> Iterator[None]:
    """In a terminal, show a spinner and the time taken until the block ends."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        progress.add_task(escaped(doing), total=None)
        yield


@contextlib.contextmanager
def transferring(doing: str) -> Iterator[Callable[[int, int], None]]:
    """In a terminal, show a bar until the block ends. Gives a function that takes the bytes done, and those in all."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.DownloadColumn(binary_units=True),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(escaped(doing), total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 1023.95 or unit == "PiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def escaped(text: str) -> str:
    """`text` with escapes for the characters that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _styled(piece: Piece) -> Styled:
    return Styled(escaped(piece), None) if isinstance(piece, str) else Styled(escaped(piece.text), piece.style)


def _paint(piece: Styled, colour: bool) -> str:
    return f"\x1b[{piece.style.value}m{piece.text}\x1b[0m" if colour and piece.style and piece.text else piece.text


def _render(pieces: Iterable[Piece], colour: bool) -> str:
    return "".join(_paint(_styled(piece), colour) for piece in pieces)


def _has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _spell_non_finite(data: Any) -> Any:
    """JSON has no NaN or infinity, and null would lose the difference between them."""
    if isinstance(data, dict):
        return {key: _spell_non_finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_spell_non_finite(value) for value in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data
