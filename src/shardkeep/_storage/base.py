"""The reader and writer protocols of a storage. Names are relative, with `/` between their parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

#: Direct I/O needs offsets, sizes and addresses that are multiples of this.
ALIGN = 4096


def align_down(n: int) -> int:
    return n - n % ALIGN


def align_up(n: int) -> int:
    return n + -n % ALIGN


#: An offset in a file, and the memory that the bytes from there on belong in.
Span = tuple[int, memoryview]


class Reader(Protocol):
    """An open file. Several threads may read at once."""

    @property
    def is_local(self) -> bool:
        """Whether a read stays on this host, so that more of them cost little."""

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill an aligned `buffer` from an aligned `offset`. Return the count, short only at the end of the file."""

    def read_in_place(self, spans: Sequence[Span]) -> Iterator[int]:
        """Fill a user's memory, at any alignment, as far as that is quick and safe. The spans are in the file's order.

        Yield 0 before the first byte is written, and then the count so far as it grows. Stop short, or yield nothing,
        to leave the spans to `read_into`. Never block in a call that writes to the spans and cannot be cancelled: it
        might come back after the load has failed, and spoil what the user has loaded since.
        """

    def close(self) -> None: ...


class Writer(Protocol):
    """A new file of known size. Several threads may write at once, at rising offsets."""

    @property
    def threads(self) -> int:
        """The threads that keep it busy, if they have their data in memory."""

    def write(self, offset: int, data: memoryview) -> None:
        """Write aligned `data` at an aligned `offset`. What passes the file's size is padding, and is dropped."""

    def finish(self) -> None:
        """Make the contents durable, and raise any error that the storage has kept until the file's end."""

    def close(self) -> None:
        """Release the file. This reports nothing, so a file counts as written only once `finish` has returned."""


class Files(Protocol):
    """Somewhere to read files from: a directory, or a peer that has one."""

    @property
    def location(self) -> str: ...

    def open(self, name: str, size: int) -> Reader:
        """Open a file, or raise `DamageError` if it is missing or does not have `size` bytes."""
