"""Write the data files of shardkeep's format. The save pipeline adds the manifest."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import xxhash

from shardkeep._core import gc_pause
from shardkeep._core.boxes import Box, whole
from shardkeep._formats.native import datafile
from shardkeep._formats.native.manifest import MAX_HEADER_BYTES, DataFile
from shardkeep._formats.native.reader import NativeSource
from shardkeep._io.block_reads import ReadRequest, fetch
from shardkeep._io.block_writes import Creator, Data, Part, order_in_file, write_parts
from shardkeep._io.buffer_pool import borrowed_buffer
from shardkeep._io.device_copy import Fence, copy_memory
from shardkeep._io.source import BLOCK_SIZE
from shardkeep._storage import buffers
from shardkeep._storage.base import ALIGN


class WriteItem(NamedTuple):
    """A box of a tensor, or an encoded value, that becomes the entry `name` of a data file."""

    key: str
    box: Box
    name: str
    dtype: str
    size: int
    data: Data
    finite_as: str = ""  # the check for NaN and Inf that it must pass, if any

    @classmethod
    def of_box(cls, key: str, box: Box, dtype: str, size: int, data: Data) -> WriteItem:
        return cls(key, box, f"{key}{box}", dtype, size, data)

    @classmethod
    def of_value(cls, key: str, encoded: bytes) -> WriteItem:
        return cls(key, whole((len(encoded),)), datafile.value_entry(key), "uint8", len(encoded), encoded)

    @classmethod
    def of_rank_tree(cls, encoded: bytes) -> WriteItem:
        return cls.of_value("", encoded)._replace(name=datafile.RANK_TREE)


def file_name(save_id: str, rank: int, number: int) -> str:
    return f"{save_id}/rank-{rank:05d}-{number}.safetensors"


@gc_pause.paused()
def split_into_files(items: Sequence[WriteItem]) -> list[list[WriteItem]]:
    """Order the items so that their elements are aligned, in files whose headers stay in bounds."""
    files: list[list[WriteItem]] = []
    room = 0
    for item in sorted(items, key=lambda item: order_in_file(item.size, not isinstance(item.data, bytes))):
        cost = 6 * len(item.name) + 21 * len(item.box.shape) + 128  # the most bytes of header that it takes
        if cost > room:
            files.append([])
            room = MAX_HEADER_BYTES - 2 * ALIGN
        files[-1].append(item)
        room -= cost
    return files


class Written(NamedTuple):
    """A new data file, with its items, the hashes of their blocks, and the keys that failed the check for NaN."""

    file: DataFile
    items: list[WriteItem]
    hashes: array[int]
    not_finite: list[str]


def write_file(
    directory: Creator, name: str, rank: int, items: list[WriteItem], fence: Fence | None, staged: bool = False
) -> Written:
    """Write and sync one data file. `staged` is as for `write_parts`."""
    header = header_of(items)
    hashes, not_finite = write_parts(directory, name, items, fence=fence, header=header, hashed=True, staged=staged)
    file = record_of(name, rank, header, items, hashes.tobytes())
    return Written(file, items, hashes, [cast(WriteItem, item).key for item in not_finite])


@gc_pause.paused()
def header_of(items: Sequence[WriteItem]) -> bytes:
    return datafile.build_header([(it.name, it.dtype, it.box.shape, it.size) for it in items], BLOCK_SIZE)


def record_of(name: str, rank: int, header: bytes, items: Sequence[WriteItem], table: bytes) -> DataFile:
    """Return the manifest's record of a data file. `table` has the hashes of its blocks."""
    size = len(header) + sum(item.size for item in items) + len(table)
    return DataFile(name, rank, size, len(header), *map(xxhash.xxh3_64_hexdigest, (header, table)))


def copy_data_file(source: NativeSource, record: DataFile, target: Creator, name: str) -> None:
    """Copy a data file byte for byte. Each block is verified before it is written."""
    index, file = source.index(record), source.file(record.name)
    try:
        parts = [Part.of_bytes(file.attempt(lambda reader, where: datafile.read_header(reader, record, where)))]
        start = record.header_size
        for request in datafile.whole_file(file, index, source.manifest.block_size):
            parts.append(Part(request.stop - start, partial(_fill_from, request, start)))
            start = request.stop
        parts.append(Part.of_bytes(array("Q", index.hashes).tobytes()))
        write_parts(target, name, parts, latency=source.latency)
    finally:
        file.release()


def _fill_from(request: ReadRequest, start: int, offset: int, target: memoryview) -> None:
    with borrowed_buffer() as buffer:
        fetch(request, buffer)
        copy_memory(buffers.address_of(target), buffer.address + start + offset - request.base, len(target))
