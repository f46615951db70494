"""The list of a checkpoint's parts: which are in the directories given, and where the rest was written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardkeep._cli.output import Piece, Style, Styled, counted, say, say_rest
from shardkeep._cli.table import table
from shardkeep._errors import name_ranks, size

if TYPE_CHECKING:
    from shardkeep._io.source import PartInfo

_SHOWN = 8


def show_parts(parts: Sequence[PartInfo], everything: bool) -> None:
    """Print a row for each part, or nothing if the checkpoint is whole and was saved to one directory."""
    here, away = [part for part in parts if not part.absent], [part for part in parts if part.absent]
    if len(parts) <= 1 and not away:
        return
    say()
    if len(parts) > 1:
        say(f"Saved to {len(parts):,} directories; {len(here):,} of them {'is' if len(here) == 1 else 'are'} here.")
    rows: list[list[Piece]] = []
    for group in (here, away):
        for part in group if everything else group[:_SHOWN]:
            absent = Styled(f"{counted(len(part.absent), 'file')} not here", Style.NOTE)
            state = absent if part.absent else Styled("here", Style.GOOD)
            rows.append([state, name_ranks(part.ranks), size(part.bytes), f"written to {part.host}:{part.path}"])
    table(rows, right=[2], indent=2)
    say_rest(len(parts) - len(rows), "directory", "directories")
