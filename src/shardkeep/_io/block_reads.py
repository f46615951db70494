"""Read blocks of a checkpoint's files: merged into large aligned requests, and verified.

A request goes to a buffer and is verified before anything uses it. If all its ranges belong in host memory as they are,
and its reader can, it is read straight to there and verified in place.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import xxhash

from shardkeep import _progress as progress
from shardkeep._errors import DamageError
from shardkeep._io.buffer_pool import REQUEST, Buffer, run_jobs
from shardkeep._io.source import BLOCK_SIZE, Chunk
from shardkeep._io.stored_file import StoredFile
from shardkeep._storage import buffers, concurrency
from shardkeep._storage.base import Reader, align_down, align_up

_LARGEST_GAP = 64 << 10  # reading through a gap this small is quicker than a second request
_IN_PLACE_FROM = 128 << 10  # smaller ranges are quicker to read together and copy
_LOCAL_READ = 2 << 20  # with reads of 4 MiB, a load from a fast disk takes 7% longer


class BlockRange(NamedTuple):
    """Whole blocks of a chunk, `REQUEST` bytes at most. `use` is the caller's note of what they are for.

    If they belong in host memory as they are, `address` is where the chunk starts there.
    """

    key: str
    chunk: Chunk
    start: int
    stop: int
    use: Any = None
    address: int = 0


def whole_chunk(key: str, chunk: Chunk, use: Any = None) -> list[BlockRange]:
    """Return the ranges that make up a chunk."""
    step = REQUEST // chunk.block_size * chunk.block_size
    return [BlockRange(key, chunk, at, min(chunk.size, at + step), use) for at in range(0, chunk.size, step)]


_Block = tuple[BlockRange, int, int]  # a block's range, its position in its chunk, and its size


@dataclass(slots=True)
class ReadRequest:
    """One read from a file. A range lies at `chunk.offset + start - base` of the buffer."""

    file: StoredFile
    base: int
    stop: int
    ranges: list[BlockRange]
    most_threads: int | None = None  # for this request and its neighbours that have the same limit

    @property
    def fits_in_place(self) -> bool:
        is_large = self.stop - self.base >= _IN_PLACE_FROM * len(self.ranges)
        return is_large and all(block_range.address for block_range in self.ranges)


def merge(ranges: Iterable[BlockRange], first_file: int = 0) -> list[ReadRequest]:
    """Merge ranges into requests, file by file. Ranks start at different files, so as not to queue for the same one."""
    by_file: dict[StoredFile, list[BlockRange]] = {}
    for block_range in ranges:
        by_file.setdefault(block_range.chunk.file, []).append(block_range)
    files = sorted(by_file, key=lambda file: file.name)
    rotation = first_file % len(files) if files else 0
    requests = []
    for file in files[rotation:] + files[:rotation]:
        request, first = None, 0
        for block_range in sorted(by_file[file], key=lambda block_range: block_range.chunk.offset + block_range.start):
            start, stop = block_range.chunk.offset + block_range.start, block_range.chunk.offset + block_range.stop
            if request is None or stop - first > REQUEST or start - request.stop > _LARGEST_GAP:
                request, first = ReadRequest(file, align_down(start), stop, []), start
                requests.append(request)
            request.ranges.append(block_range)
            if stop > request.stop:
                request.stop = stop
    return requests


def run_reads(
    requests: Sequence[ReadRequest],
    use: Callable[[ReadRequest, Buffer], None],
    latency: float = 0.0,
    touch: Callable[[], None] | None = None,
) -> None:
    """Call `use` for each request once it is in a buffer and verified. A file is closed after its last request.

    With `touch`, a request that fits in place goes to its addresses instead. `touch` is called before they are written.
    """
    left: dict[StoredFile, list[None]] = {}
    for request in requests:
        left.setdefault(request.file, []).append(None)

    def finish(request: ReadRequest) -> None:
        left[request.file].pop()
        if not left[request.file]:
            request.file.release()

    def read(request: ReadRequest, buffer: Buffer) -> None:
        progress.tick()
        if touch and request.fits_in_place:
            request.file.attempt(lambda reader, where: _place(request, buffer, reader, where, touch))
            finish(request)
            return
        fetch(request, buffer)
        finish(request)
        progress.tick()  # a read that comes back after its call has failed must not touch the target
        use(request, buffer)

    try:
        threads = concurrency.for_storage(latency)
        for most, run in groupby(requests, lambda request: request.most_threads):
            run_jobs(list(run), read, min(threads, most or threads))
    finally:
        for file in left:
            file.release()


def fetch(request: ReadRequest, buffer: Buffer) -> None:
    """Read a request from the first copy of its file that matches the hashes."""
    request.file.attempt(lambda reader, where: _fetch(request, buffer, reader, where))


def _fetch(request: ReadRequest, buffer: Buffer, reader: Reader, where: str) -> None:
    view = _read(request.base, request.stop, buffer, reader, where)
    for key, chunk, start, stop, _, _ in request.ranges:
        if chunk.hashes:
            shift = chunk.offset - request.base
            for at in range(start, stop, chunk.block_size):
                if not _matches(chunk, at, view[shift + at : shift + min(stop, at + chunk.block_size)]):
                    raise _damage(where, key, chunk, at)


def _place(request: ReadRequest, buffer: Buffer, reader: Reader, where: str, touch: Callable[[], None]) -> None:
    """Put a request's ranges at their addresses, verified.

    Only a block in our own buffer is ever called damaged: in place, someone else may have written over it.
    """
    if _read_in_place(request, reader, touch):
        return
    for start, stop, blocks in _reads(request, _LOCAL_READ if reader.is_local else REQUEST):
        base = align_down(start)
        view = _read(base, stop, buffer, reader, where)
        for (key, chunk, *_, address), at, size in blocks:  # each is copied while it is in the CPU's cache
            position = chunk.offset + at - base
            if not _matches(chunk, at, view[position : position + size]):
                raise _damage(where, key, chunk, at)
            progress.tick()
            touch()
            ctypes.memmove(address + at, buffer.address + position, size)


def _reads(request: ReadRequest, most: int) -> Iterator[tuple[int, int, list[_Block]]]:
    """Cut a request between its blocks, into spans of the file of at most `most` bytes, or of one block."""
    first, last, blocks = request.stop, 0, list[_Block]()
    for block in _blocks(request):
        start = block[0].chunk.offset + block[1]
        if blocks and max(last, start + block[2]) - min(first, start) > most:
            yield first, last, blocks
            first, last, blocks = request.stop, 0, []
        first, last = min(first, start), max(last, start + block[2])
        blocks.append(block)
    if blocks:
        yield first, last, blocks


def _read_in_place(request: ReadRequest, reader: Reader, touch: Callable[[], None]) -> bool:
    """Return whether every block has arrived at its address and matches its hash."""
    spans = [
        (chunk.offset + start, buffers.view_of(address + start, stop - start))
        for _, chunk, start, stop, _, address in request.ranges
    ]
    counts, arrived, needed = reader.read_in_place(spans), 0, 0
    for block_range, at, size in _blocks(request):
        needed += size
        while arrived < needed:
            arrived = next(counts, -1)
            if arrived < 0:
                return False
            progress.tick()
            touch()
        if not _matches(block_range.chunk, at, buffers.view_of(block_range.address + at, size)):
            return False
    progress.tick(request.stop - request.base)
    return True


def _read(base: int, stop: int, buffer: Buffer, reader: Reader, where: str) -> memoryview:
    size = stop - base
    if reader.read_into(base, buffer.view[: align_up(size)]) < size:
        raise DamageError(f"{where} is cut short.")
    progress.tick(size)
    return buffer.view


def _blocks(request: ReadRequest) -> Iterator[_Block]:
    for block_range in request.ranges:
        _, chunk, start, stop, _, _ = block_range
        step = chunk.block_size if chunk.hashes else BLOCK_SIZE
        for at in range(start, stop, step):
            yield block_range, at, min(step, stop - at)


def _matches(chunk: Chunk, at: int, block: memoryview) -> bool:
    hashes = chunk.hashes
    return not hashes or xxhash.xxh3_64_intdigest(block) == hashes[chunk.first_block + at // chunk.block_size]


def _damage(where: str, key: str, chunk: Chunk, at: int) -> DamageError:
    return DamageError(
        f"{where} is damaged: a block of {key!r}, at byte {chunk.offset + at:,}, does not match its hash."
    )
