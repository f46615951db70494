"""Chunks whose bytes lie in no file: they are in another rank's memory, or are computed when they are read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardkeep._core.boxes import Box
from shardkeep._io.source import Chunk, Fill
from shardkeep._io.stored_file import StoredFile
from shardkeep._storage.base import ALIGN, Reader, Span


def computed_chunk(name: str, location: str, box: Box, size: int, fill: Fill, block_size: int = ALIGN) -> Chunk:
    """Return a chunk with no hashes. `fill` runs on several threads, and checks what needs to be checked."""
    file = ComputedFile(location, size, fill)
    return Chunk(StoredFile(name, size, lambda: [file]), 0, size, box, (), 0, block_size)


class ComputedFile:
    """Both the location of one file and its reader."""

    is_local = False

    def __init__(self, location: str, size: int, fill: Fill) -> None:
        self.location, self._size, self._fill = location, size, fill

    def open(self, name: str, size: int) -> Reader:
        return self

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if (count := min(len(buffer), self._size - offset)) > 0:
            self._fill(offset, buffer[:count])
        return max(0, count)

    def read_in_place(self, spans: Sequence[Span]) -> Iterator[int]:
        yield (done := 0)
        for offset, target in spans:
            yield (done := done + self.read_into(offset, target))

    def close(self) -> None:
        pass
