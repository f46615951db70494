"""Aligned columns. No key or path is cut or folded, so that it can be copied."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from shardkeep._cli import output
from shardkeep._cli.output import Piece, Style, Styled

_GAP, _HANG = 2, 4
_WIDEST_COLUMN = 56  # A longer cell pushes only its own row to the right.
_NARROWEST_PROSE = 24
_MOST_ROWS = 100


def table(rows: Iterable[Sequence[Piece]], *, right: Sequence[int] = (), indent: int = 0) -> None:
    """Print rows, with the columns in `right` flush right. A column that is empty throughout takes no room.

    rich takes 0.5 ms a row, and cuts or folds a cell that does not fit. So a long or wide table is printed row by row.
    """
    from rich.padding import Padding
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[output.styled(piece) for piece in row] for row in rows]
    columns = enumerate(zip_longest(*cells, fillvalue=Styled("", None)))
    widths = {at: width for at, column in columns if (width := max(_width(cell.text) for cell in column))}
    edge = output.columns(sys.stdout) if sys.stdout.isatty() else sys.maxsize
    *fixed, last = widths or [0]
    room = edge - indent - sum(widths[at] + _GAP for at in fixed)
    if widths and len(cells) <= _MOST_ROWS and all(widths[at] <= _WIDEST_COLUMN for at in fixed):
        words = [_width(word) for row in cells for cell in row[last:] for word in cell.text.split()]
        if room >= min(widths[last], max([_NARROWEST_PROSE, *words])):  # The last column may wrap between words.
            heads = [Column(justify="right" if at in right else "left", no_wrap=at != last) for at in widths]
            grid = Table.grid(*heads, padding=(0, _GAP, 0, 0))
            for row in cells:
                grid.add_row(
                    *(Text(text, style.value if style else "") for at, (text, style) in enumerate(row) if at in widths)
                )
            print(*output.render(Padding.indent(grid, indent), edge), sep="\n")
            return
    if fixed:  # A narrower first column lets most rows fit.
        widths[fixed[0]] = min(widths[fixed[0]], max(edge // 3, widths[fixed[0]] + room - widths[last]))
    _print_rows(cells, {at: min(width, _WIDEST_COLUMN) for at, width in widths.items()}, right, indent, edge)


def heading(cells: Iterable[str]) -> list[Piece]:
    return [Styled(cell, Style.BOLD) for cell in cells]


def _print_rows(rows: list[list[Styled]], widths: dict[int, int], right: Sequence[int], indent: int, edge: int) -> None:
    """Pad each cell to its column. A cell that would pass `edge` starts a new line."""
    colour, second = output.has_colour(sys.stdout), indent + widths.get(0, 0) + _GAP
    for row in rows:
        line, end, start = "", 0, indent
        for at, width in widths.items():
            if at < len(row) and (length := _width(row[at].text)):
                place = max(end + _GAP if line else 0, start + (width - length if at in right else 0))
                if line and place + length > edge:
                    line, end, start = line + "\n", 0, -edge  # The rest of the row is not aligned.
                    place = second if second + length <= edge else indent + _HANG
                line, end = line + " " * (place - end) + output.paint(row[at], colour), place + length
            start += width + _GAP
        print(line)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
