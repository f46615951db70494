"""Read blocks of a checkpoint's files: merged into large aligned requests, and verified before anything uses them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from shardkeep import _progress as progress
from shardkeep._errors import DamageError
from shardkeep._io.buffer_pool import REQUEST, Buffer, run_jobs
from shardkeep._io.source import Chunk
from shardkeep._io.stored_file import StoredFile
from shardkeep._storage.base import Reader, align_down, align_up

_LARGEST_GAP = 64 << 10  # reading through a gap this small is quicker than a second request


class BlockRange(NamedTuple):
    """Whole blocks of a chunk, `REQUEST` bytes at most. `use` is the caller's note of what they are for."""

    key: str
    chunk: Chunk
    start: int
    stop: int
    use: Any = None


@dataclass(slots=True)
class ReadRequest:
    """One read from a file. A range lies at `chunk.offset + start - base` of the buffer."""

    file: StoredFile
    base: int
    stop: int
    ranges: list[BlockRange]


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


def run_reads(requests: Sequence[ReadRequest], use: Callable[[ReadRequest, Buffer], None]) -> None:
    """Call `use` for each request once it is in a buffer and verified. A file is closed after its last request."""
    left: dict[StoredFile, list[None]] = {}
    for request in requests:
        left.setdefault(request.file, []).append(None)

    def read(request: ReadRequest, buffer: Buffer) -> None:
        progress.tick()
        fetch(request, buffer)
        left[request.file].pop()
        if not left[request.file]:
            request.file.release()
        progress.tick()  # a read that comes back after its call has failed must not touch the target
        use(request, buffer)

    try:
        run_jobs(requests, read)
    finally:
        for file in left:
            file.release()


def fetch(request: ReadRequest, buffer: Buffer) -> None:
    """Read a request from the first copy of its file that matches the hashes."""
    request.file.attempt(lambda reader, where: _fetch(request, buffer, reader, where))


def _fetch(request: ReadRequest, buffer: Buffer, reader: Reader, where: str) -> None:
    view, size = buffer.view, request.stop - request.base
    if reader.read_into(request.base, view[: align_up(size)]) < size:
        raise DamageError(f"{where} is cut short.")
    progress.tick(size)
    for key, chunk, start, stop, _ in request.ranges:
        hashes, block_size = chunk.hashes, chunk.block_size
        if not hashes:
            continue
        shift = chunk.offset - request.base
        for at in range(start, stop, block_size):
            block = view[shift + at : shift + min(stop, at + block_size)]
            if xxhash.xxh3_64_intdigest(block) != hashes[chunk.first_block + at // block_size]:
                raise DamageError(
                    f"{where} is damaged: a block of {key!r}, at byte {chunk.offset + at:,}, does not match its hash."
                )
