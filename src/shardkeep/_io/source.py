"""What a readable checkpoint offers to the engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shardkeep._core.boxes import Box, Shape
from shardkeep._core.tree import SavedTree, Tensor
from shardkeep._io.stored_file import StoredFile


class Chunk(NamedTuple):
    """A box of a tensor, stored in row-major order at `offset` of a file, or else with `strides` between elements."""

    file: StoredFile
    offset: int
    size: int
    box: Box
    hashes: Sequence[int]  # of all the file's blocks; empty in a format that has none
    first_block: int
    block_size: int
    strides: Shape | None = None


class Source(SavedTree, Protocol):
    @property
    def format(self) -> str:
        """One of "shardkeep", "dcp", "megatron", "hf" and "torch"."""

    @property
    def files(self) -> dict[str, str]:
        """The local path of each file that was saved with it."""

    def look_up(self, boxes: Sequence[tuple[str, Tensor, Box]]) -> None:
        """Get ready for `chunks` to be asked for all of these."""

    def close(self) -> None:
        """Close its files. A later read opens them again."""

    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        """The chunks that touch a non-empty `box` of a tensor. Together they hold all of it."""
