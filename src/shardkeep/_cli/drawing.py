"""Draw which rank holds which part of a tensor.

The drawing is a grid, not to scale, with a line at each index where a shard starts. Where there are too many of those,
it shows the first few and the last.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING

from shardkeep._cli import output
from shardkeep._cli.output import Style, Styled, counted, say, say_rest
from shardkeep._cli.table import heading, table
from shardkeep._core.boxes import Box
from shardkeep._core.tiling import Tiling
from shardkeep._core.tree import as_ranges
from shardkeep._errors import name_ranks

if TYPE_CHECKING:
    from shardkeep._io.source import ShardInfo
    from shardkeep._tools.layouts import LayoutInfo

_LAYOUTS, _NAMES, _LISTED = 8, 3, 8
_ROWS, _PLANES, _WIDEST_LABEL = 8, 4, 18
_GAP = "..."

_Span = tuple[int, int] | None  # A range of one axis, or None for the ranges that are left out.


def show_layouts(layouts: Sequence[LayoutInfo], everything: bool) -> None:
    """Print each layout, with those of sharded tensors first."""
    ordered = sorted(layouts, key=lambda layout: len(layout.shards) == 1)
    for layout in ordered if everything else ordered[:_LAYOUTS]:
        say()
        _show_layout(layout, everything)
    if not everything and len(ordered) > _LAYOUTS:
        say()
        say_rest(len(ordered) - _LAYOUTS, "layout")
    if not layouts:
        say("No tensor to draw.")


def _show_layout(layout: LayoutInfo, everything: bool) -> None:
    for key in layout.keys if everything else layout.keys[:_NAMES]:
        say(Styled(key, Style.BOLD))
    if not everything:
        say_rest(len(layout.keys) - _NAMES, "tensor")
    shape, shards, first = list(layout.shape), layout.shards, layout.shards[0]
    if first.writers is None and len(shards) == 1:
        say(f"  {shape}, whole. This format records no ranks.")
    elif len(shards) == 1 and first.writers:
        written = f"written by {name_ranks(first.writers)}"
        if first.holders:
            say(f"  {shape}, whole on {name_ranks(first.holders)}, {written}.")
        else:
            if len(first.writers) > 1:
                written = f"each written by one of {name_ranks(first.writers)}"
            say(f"  {shape}, whole, {written}. Who else held it is not recorded.")
    else:
        meaning = "the ranks that held each" if first.holders else "the rank that wrote each"
        say(f"  {shape} in {counted(len(shards), 'shard')}, with {meaning}:")
        grid = _Grid(layout)
        for line in grid.lines():
            say("  ", line)
        if everything or grid.is_partial or any(s.holders and s.holders != s.writers for s in shards):
            _list_shards(shards, everything)
        elif first.holders:
            say(
                "  Each rank wrote some of every shard that it held." if _is_shared(shards) else "  Each wrote its own."
            )
        if not first.holders:
            say("  Who else held a copy is not recorded.")


def _is_shared(shards: Sequence[ShardInfo]) -> bool:
    return any(len(shard.holders or ()) > 1 for shard in shards)


def _list_shards(shards: Sequence[ShardInfo], everything: bool) -> None:
    def spelled(ranks: Sequence[int] | None) -> str:
        return _spell(ranks or (), sys.maxsize if everything else 40)

    shown = shards if everything else shards[:_LISTED]
    rows = [[str(Box(shard.offset, shard.shape)), spelled(shard.holders), spelled(shard.writers)] for shard in shown]
    table([heading(["shard", "held by" if shards[0].holders else "", "written by"]), *rows], indent=2)
    say_rest(len(shards) - len(shown), "shard")


def _spell(ranks: Sequence[int], width: int) -> str:
    """Return ranks as "0-3,8", or as "0,8,..,120" for an even stride. Those that do not fit are counted: "0,3 +12"."""
    steps = {b - a for a, b in itertools.pairwise(ranks)}
    if len(ranks) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ranks[0]},{ranks[1]},..,{ranks[-1]}"
    runs = [range(*span) for span in as_ranges(list(ranks))]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs]
    if len(text := ",".join(words)) <= width:
        return text
    kept = max(1, sum(end <= width - 5 for end in itertools.accumulate(len(word) + 1 for word in words)))
    return f"{','.join(words[:kept])} +{sum(map(len, runs[kept:]))}"


class _Grid:
    """A drawing of one layout. The last two sharded axes run down and across; each range of any other gets a plane."""

    def __init__(self, layout: LayoutInfo) -> None:
        self._shape, self._shards = layout.shape, layout.shards
        offsets = [shard.offset for shard in layout.shards]
        self._tiling = Tiling(layout.shape, offsets, [shard.shape for shard in layout.shards])
        edges = [sorted({*starts, size}) for starts, size in zip(zip(*offsets, strict=True), layout.shape, strict=True)]
        self._spans = [list(itertools.pairwise(each)) for each in edges]
        cut = [axis for axis, spans in enumerate(self._spans) if len(spans) > 1]
        others = [axis for axis in reversed(range(len(edges))) if axis not in cut]
        *self._down, self._across = sorted([*reversed(cut), *others][:2])
        self._outer = cut[:-2]
        self._joints = _joints()
        #: Whether a shard or a rank was left out.
        self.is_partial = False

    def lines(self) -> Iterator[str]:
        axes = [f"dim {axis} down" for axis in self._down] + [f"dim {self._across} across"]
        yield f"({', '.join(axes)}; not to scale)"
        planes = itertools.product(*[self._spans[axis] for axis in self._outer])
        for plane in itertools.islice(planes, _PLANES):
            if plane:
                yield ", ".join(f"dim {axis} = {a}:{b}" for axis, (a, b) in zip(self._outer, plane, strict=True))
            yield from self._plane({axis: start for axis, (start, _) in zip(self._outer, plane, strict=True)})
        if (rest := prod(len(self._spans[axis]) for axis in self._outer) - _PLANES) > 0:
            self.is_partial = True
            yield f"and {counted(rest, 'more plane')}"

    def _plane(self, fixed: dict[int, int]) -> Iterator[str]:
        rows = self._thinned(self._spans[self._down[0]], _ROWS) if self._down else [(0, 1)]
        margin = len(str(self._shape[self._down[0]])) + 1 if self._down else 0
        room = output.columns(sys.stdout) - margin - 4 - len(str(self._shape[self._across]))
        for most in range(min(32, max(3, len(self._spans[self._across]))), 2, -1):
            columns = self._thinned(self._spans[self._across], most)
            cells = [[self._shard_at(fixed, row, column) for column in columns] for row in rows]
            labels = {shard: self._label(shard) for line in cells for shard in line if shard is not None}
            width = max(len(_GAP), len(str(self._shape[self._across])) - 1, *map(len, labels.values())) + 2
            if len(columns) * (width + 1) <= room:
                break
        self.is_partial |= None in rows or None in columns or any("+" in label for label in labels.values())

        def at(row: int, column: int) -> object:
            """Return a value that is equal for cells that no line divides."""
            if not (0 <= row < len(rows) and 0 <= column < len(columns)):
                return "outside"
            return (row, column) if cells[row][column] is None else cells[row][column]

        yield " " * margin + "".join(f"{edge:<{width + 1}}" for edge in _edges(columns)).rstrip()
        for r, edge in enumerate(_edges(rows)):
            rule = text = ""
            for c in range(len(columns) + 1):
                up, down = at(r - 1, c - 1) != at(r - 1, c), at(r, c - 1) != at(r, c)
                left, right = at(r - 1, c - 1) != at(r, c - 1), at(r - 1, c) != at(r, c)
                rule += self._joints[up + 2 * down + 4 * left + 8 * right] + self._joints[12 * right] * width
                shard = at(r, c)
                label = _GAP if isinstance(shard, tuple) else labels[shard] if isinstance(shard, int) else ""
                text += self._joints[3 * down] + f" {label if down and right else ''}".ljust(width)
            yield (f"{edge} ".rjust(margin) if self._down else "") + rule.rstrip()
            if r < len(rows):
                yield " " * margin + text.rstrip()

    def _shard_at(self, fixed: dict[int, int], row: _Span, column: _Span) -> int | None:
        if row is None or column is None:
            return None
        point = fixed | dict.fromkeys(self._down, row[0]) | {self._across: column[0]}
        offset = tuple(point.get(axis, 0) for axis in range(len(self._shape)))
        return self._tiling.touching(Box(offset, (1,) * len(offset)))[0]

    def _label(self, index: int) -> str:
        shard = self._shards[index]
        return _spell(shard.holders or shard.writers or (), _WIDEST_LABEL) or "?"

    @staticmethod
    def _thinned(spans: list[tuple[int, int]], most: int) -> Sequence[_Span]:
        return spans if len(spans) <= most else [*spans[: most - 2], None, spans[-1]]


def _joints() -> str:
    """Return the box characters, indexed by the lines that meet: 1 up, 2 down, 4 left, 8 right."""
    from rich.box import SQUARE

    box = SQUARE.substitute(output.console_for(sys.stdout).options)
    from_left = box.top + box.bottom_right + box.top_right + box.row_right
    from_right = box.top + box.bottom_left + box.top_left + box.row_left
    return f" {box.mid_left * 3}{from_left}{from_right}{box.top}{box.bottom_divider}{box.top_divider}{box.row_cross}"


def _edges(spans: Sequence[_Span]) -> list[int]:
    """Return the index at each line. A gap is never first or last."""
    edges = [0]
    for span, following in itertools.zip_longest(spans, spans[1:]):
        edges.append(span[1] if span else following[0] if following else 0)
    return edges
