"""Write files through the buffer pool, in aligned requests.

A file is cut into jobs of whole blocks. A job copies its blocks to a buffer, hashes them there, and writes as far as
the last aligned offset. The bytes after that are carried over to the next job.

Staged tensors that lie in memory as they will in the file need no copy. A user's own tensors always get one: if another
thread changed them between the hash and the write, the checkpoint would be damaged.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from queue import SimpleQueue
from typing import NamedTuple, Protocol

import torch
import xxhash

from shardkeep import _progress as progress
from shardkeep._core import gc_pause
from shardkeep._io.buffer_pool import REQUEST, WRITE_ALIGN, Buffer, run_jobs
from shardkeep._io.device_copy import Copier, Fence, is_flat
from shardkeep._io.float_bits import passes
from shardkeep._io.source import BLOCK_SIZE, Fill
from shardkeep._storage import buffers, concurrency
from shardkeep._storage.base import ALIGN, Writer, align_down, align_up
from shardkeep._storage.object_files import restarting


class Creator(Protocol):
    def create(self, name: str, size: int) -> Writer: ...


Data = torch.Tensor | bytes | Fill


class Part(NamedTuple):
    """Some bytes of a file. A tensor must start at a multiple of its element size."""

    size: int
    data: Data
    #: The check for `float_bits.passes`, if `write_parts` is to look for NaN and Inf in it.
    finite_as: str = ""

    @classmethod
    def of_bytes(cls, data: bytes) -> Part:
        return cls(len(data), data)


class HasData(Protocol):
    """A `Part`, or anything else with its fields."""

    @property
    def size(self) -> int: ...

    @property
    def data(self) -> Data: ...

    @property
    def finite_as(self) -> str: ...


@dataclass(slots=True)
class _Job:
    offset: int
    first_block: int
    size: int = 0
    address: int = 0  # of its bytes, if they are written from where they lie
    ranges: list[tuple[HasData, int, int]] = field(default_factory=list)
    not_finite: list[HasData] = field(default_factory=list)


class WrittenParts(NamedTuple):
    """The hashes of a file's blocks, and the parts in which NaN or Inf was found. A part may be listed repeatedly."""

    hashes: array[int]
    not_finite: list[HasData]


@dataclass(slots=True)
class _Carry:
    """The boundary between two writes. The bytes from `offset` to the next job's start pass through `carried`."""

    offset: int
    carried: SimpleQueue[bytes | BaseException] = field(default_factory=SimpleQueue)

    def receive(self) -> bytes:
        data = self.carried.get()
        if isinstance(data, BaseException):
            raise data
        return data


def order_in_file(size: int, is_tensor: bool = True) -> tuple[int, bool]:
    """A sort key that aligns every element, and whole pages, when parts are laid end to end.

    Staging uses it too. A rank stages small replicas that it does not write, so those come after the large tensors.
    """
    alignment = size & -size if is_tensor else 0
    return -(ALIGN if alignment >= ALIGN else min(alignment, 16)), size < BLOCK_SIZE // 4


def write_parts(
    directory: Creator,
    name: str,
    parts: Sequence[HasData],
    *,
    fence: Fence | None = None,
    header: bytes = b"",
    hashed: bool = False,
    in_order: bool = False,
    staged: bool = False,
    latency: float = 0.0,
) -> WrittenParts:
    """Write and sync one file: a `header` of whole pages, and then the parts. The caller syncs the directory.

    With `hashed`, the file ends with the hashes of the parts' blocks, and parts that have `finite_as` are checked.
    With `in_order`, one thread fills the parts from front to back. An upload that breaks fills them again.
    `staged` says that nothing changes the tensors meanwhile. `latency` is that of a storage that the parts come from.
    """
    fills = any(not isinstance(part.data, torch.Tensor | bytes) for part in parts)
    least = concurrency.for_storage(latency) if fills else 1

    def threads(writer: Writer) -> int:
        return 1 if in_order else max(least, writer.threads)

    return restarting(lambda: _write_file(directory, name, parts, fence or Fence(), header, hashed, staged, threads))


def _write_file(
    directory: Creator,
    name: str,
    parts: Sequence[HasData],
    fence: Fence,
    header: bytes,
    hashed: bool,
    staged: bool,
    threads: Callable[[Writer], int],
) -> WrittenParts:
    with gc_pause.paused():
        jobs, hashes = _plan(parts, len(header))
    hashes = hashes if hashed else hashes[:0]
    end = len(header) + sum(job.size for job in jobs)
    for job in jobs if staged else ():
        job.address = _address(job)
    carries = _carries(jobs, len(header), end)

    def write_job(number: int, buffer: Buffer) -> None:
        _write_job(jobs[number], carries[number], carries[number + 1], buffer, writer, hashes, fence)
        progress.tick()  # The last requests end with no other starting.

    progress.tick()
    writer = directory.create(name, end + 8 * len(hashes))
    try:
        write_bytes(writer, 0, header)
        run_jobs(range(len(jobs)), write_job, threads(writer))
        write_bytes(writer, carries[-1].offset, carries[-1].receive() + hashes.tobytes())
        progress.tick()
        writer.finish()
    finally:
        writer.close()
    return WrittenParts(hashes, [part for job in jobs for part in job.not_finite])


def write_bytes(writer: Writer, offset: int, data: bytes) -> None:
    """Write at an aligned offset. Unless `data` ends the file, its size must be aligned too."""
    buffer = buffers.allocate(min(len(data), REQUEST))
    for at in range(0, len(data), len(buffer)):
        piece = memoryview(data)[at : at + len(buffer)]
        buffer[: len(piece)] = piece
        writer.write(offset + at, buffer[: align_up(len(piece))])


def digests(tensors: Sequence[torch.Tensor], fence: Fence) -> list[bytes]:
    """A hash of each tensor's row-major bytes."""
    order = sorted(range(len(tensors)), key=lambda number: -tensors[number].element_size())  # keeps each aligned
    parts = [Part(tensors[number].nbytes, tensors[number]) for number in order]
    jobs, hashes = _plan(parts, 0)

    def hash_job(job: _Job, buffer: Buffer) -> None:
        progress.tick()
        in_place = [_own_memory(part, start, stop) for part, start, stop in job.ranges]
        if any(view is None for view in in_place):
            _fill(job, buffer, 0, fence)
            _hash(job, buffer.view, hashes)
            return
        blocks = (view[at : at + BLOCK_SIZE] for view in in_place if view for at in range(0, len(view), BLOCK_SIZE))
        for number, block in enumerate(blocks, job.first_block):
            hashes[number] = xxhash.xxh3_64_intdigest(block)

    run_jobs(jobs, hash_job)
    return [digest for _, digest in sorted(zip(order, part_digests(parts, hashes), strict=True))]


def part_digests(parts: Sequence[HasData], hashes: array[int]) -> list[bytes]:
    """One digest for each part, from the hashes of all their blocks."""
    found, first = [], 0
    for part in parts:
        count = -(-part.size // BLOCK_SIZE)
        found.append(xxhash.xxh3_128_digest(hashes[first : first + count]))
        first += count
    return found


def _plan(parts: Sequence[HasData], offset: int) -> tuple[list[_Job], array[int]]:
    jobs: list[_Job] = []
    blocks = room = 0
    for part in parts:
        start, left = 0, part.size
        while left:
            size = left if left < REQUEST else REQUEST
            if size > room:
                job, room = _Job(offset, blocks), REQUEST
                jobs.append(job)
            job.ranges.append((part, start, start + size))
            job.size += size
            start, left, room, offset = start + size, left - size, room - size, offset + size
            blocks += -(-size // BLOCK_SIZE)
    return jobs, array("Q", bytes(8 * blocks))


def _carries(jobs: Sequence[_Job], start: int, end: int) -> list[_Carry]:
    """Return a carry before each job, and one after the last. A job that needs a copy after all loses its address."""
    carries = [_Carry(start)]
    carries[0].carried.put(b"")
    addresses = [job.address for job in jobs]
    for previous, address, job in zip(jobs, addresses, jobs[1:], strict=False):
        offset = max(job.offset - job.offset % WRITE_ALIGN, carries[-1].offset)
        follows = address and address + previous.size == job.address and offset >= previous.offset
        if job.address and not follows:  # the bytes before it in memory are not those before it in the file
            offset, job.address = (offset, 0) if job.offset % ALIGN else (job.offset, job.address)
        carries.append(_Carry(offset))
    return [*carries, _Carry(align_down(end))] if jobs else carries


def _address(job: _Job) -> int:
    """Return where a job's bytes lie, if that is in one piece and aligned as in the file, or else 0."""
    first = at = 0
    for part, start, stop in job.ranges:
        data = part.data
        if not (isinstance(data, torch.Tensor) and is_flat(data)) or (first and data.data_ptr() + start != at):
            return 0
        first, at = first or data.data_ptr() + start, data.data_ptr() + stop
    return 0 if (first - job.offset) % ALIGN else first


def _write_job(
    job: _Job,
    before: _Carry,
    after: _Carry,
    buffer: Buffer,
    writer: Writer,
    hashes: array[int],
    fence: Fence,
) -> None:
    lead, size = job.offset - before.offset, after.offset - before.offset
    try:
        progress.tick()
        if job.address:
            view = buffers.view_of(job.address - lead, lead + job.size)
        else:
            view = buffer.view
            _fill(job, buffer, lead, fence)
        if lead:
            carried = before.receive()  # also in place, or every carry would stay in memory
            if not job.address:
                view[:lead] = carried
        after.carried.put(bytes(view[size : lead + job.size]))
    except BaseException as error:
        after.carried.put(error)
        raise
    if hashes:
        _check_finite(job, view[lead:])
        _hash(job, view[lead:], hashes)
    if size:
        writer.write(before.offset, view[:size])


def _own_memory(part: HasData, start: int, stop: int) -> memoryview | None:
    if isinstance(part.data, torch.Tensor) and is_flat(part.data):
        return buffers.view_of(part.data.data_ptr() + start, stop - start)
    return None


def _fill(job: _Job, buffer: Buffer, at: int, fence: Fence) -> None:
    with Copier(buffer, fence) as copier:
        for part, start, stop in job.ranges:
            data = part.data
            if isinstance(data, torch.Tensor):
                copier.from_tensor(data, start, stop, at)
            elif isinstance(data, bytes):
                buffer.view[at : at + stop - start] = memoryview(data)[start:stop]
            else:
                data(start, buffer.view[at : at + stop - start])
            at += stop - start


def _check_finite(job: _Job, view: memoryview) -> None:
    """Look for NaN and Inf. Neighbours of one dtype share a test, since each call costs as much as a large block."""
    at = 0
    for dtype, group in groupby(job.ranges, lambda each: each[0].finite_as):
        ranges = list(group)
        edges = list(accumulate([stop - start for _, start, stop in ranges], initial=at))
        if dtype and not passes(dtype, view[at : edges[-1]]):
            spans = zip(ranges, pairwise(edges), strict=True)
            job.not_finite += [part for (part, _, _), span in spans if not passes(dtype, view[slice(*span)])]
        at = edges[-1]


def _hash(job: _Job, view: memoryview, hashes: array[int]) -> None:
    number, at = job.first_block, 0
    for _, start, stop in job.ranges:
        end = at + stop - start
        while end - at > BLOCK_SIZE:
            hashes[number] = xxhash.xxh3_64_intdigest(view[at : at + BLOCK_SIZE])
            number, at = number + 1, at + BLOCK_SIZE
        hashes[number] = xxhash.xxh3_64_intdigest(view[at:end])
        number, at = number + 1, end
