"""What a readable checkpoint offers to the engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shardkeep._formats.datafile import StoredFile
from shardkeep._plan.boxes import Box
from shardkeep._plan.tree import SavedTree, Tensor


class Chunk(NamedTuple):
    """A box of a tensor, stored in row-major order at `offset` of a file."""

    file: StoredFile
    offset: int
    size: int
    box: Box
    hashes: Sequence[int]  # of all the file's blocks
    first_block: int
    block_size: int


class Source(SavedTree, Protocol):
    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        """The chunks that touch a non-empty `box` of a tensor. Together they hold all of it."""
