"""Data files: safetensors with an aligned header, and a table of block hashes as the last entry."""

from __future__ import annotations

import struct
import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import xxhash

from shardkeep._core.boxes import Shape, whole
from shardkeep._core.dtypes import SAFETENSORS_NAME
from shardkeep._core.tree import Count
from shardkeep._errors import DamageError
from shardkeep._formats.native.manifest import DataFile
from shardkeep._io.block_reads import ReadRequest, merge, whole_chunk
from shardkeep._io.source import Chunk
from shardkeep._io.stored_file import StoredFile, read_exactly
from shardkeep._storage.base import Reader, align_up

TABLE = "hashes"
RANK_TREE = "per-rank"

if sys.byteorder != "little":
    raise ImportError("shardkeep needs a little-endian machine.")


class Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str = ""
    data_offsets: tuple[Count, Count] | None = None  # None in `__metadata__`


def value_entry(key: str) -> str:
    return f"{key}[value]"


def key_of_entry(name: str) -> str:
    """Return the key that an entry of a data file belongs to."""
    return name.rpartition("[")[0] or name


def build_header(entries: Sequence[tuple[str, str, Shape, int]], block_size: int) -> bytes:
    """The header for entries of (name, dtype, shape, bytes), laid end to end and followed by the table."""
    header: dict[str, Entry] = {}
    position = blocks = 0
    for name, dtype, shape, size in entries:
        code = SAFETENSORS_NAME.get(dtype)
        header[name] = Entry(code or "U8", shape if code else (size,), (position, position + size))
        position += size
        blocks += -(-size // block_size)
    header[TABLE] = Entry("U8", (blocks, 8), (position, position + 8 * blocks))
    return frame_header(header)


def frame_header(header: Mapping[str, object]) -> bytes:
    """Encode a safetensors header: a length, then JSON. Spaces pad it, so that the data starts on a page."""
    text = msgspec.json.encode(header)
    size = align_up(8 + len(text)) - 8
    return struct.pack("<Q", size) + text.ljust(size)


@dataclass
class Index:
    """Where a file's entries lie, and the hashes of their blocks."""

    entries: dict[str, tuple[int, int, int, str]]  # offset in the file, bytes, number of the first block, dtype
    hashes: Sequence[int]


def read_index(file: StoredFile, record: DataFile, block_size: int) -> Index:
    """Read a data file's index, from the first copy whose header and table match their hashes."""
    return file.attempt_and_release(lambda reader, where: _read_index(reader, record, block_size, where))


def read_header(reader: Reader, record: DataFile, where: str) -> bytes:
    header = read_exactly(reader, 0, record.header_size, where)
    if xxhash.xxh3_64_hexdigest(header) != record.header_hash:
        raise DamageError(f"{where} is damaged: its header does not match its hash.")
    return header


def _read_index(reader: Reader, record: DataFile, block_size: int, where: str) -> Index:
    header = read_header(reader, record, where)
    if struct.unpack_from("<Q", header)[0] != record.header_size - 8:
        raise DamageError(f"{where} is damaged: its header gives the wrong length for itself.")
    try:
        header_entries = msgspec.json.decode(memoryview(header)[8:], type=dict[str, _HeaderEntry])
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise DamageError(f"{where} is damaged: its header is malformed: {str(error)[:200]}.") from None
    entries = {}
    position = blocks = 0
    for (start, stop), name in sorted(
        [(span.data_offsets, name) for name, span in header_entries.items() if span.data_offsets]
    ):
        if start != position or stop < start:
            raise DamageError(f"{where} is damaged: its entries have a gap or an overlap at {name[:200]!r}.")
        entries[name] = (record.header_size + start, stop - start, blocks, sys.intern(header_entries[name].dtype))
        position = stop
        blocks += -(-(stop - start) // block_size)
    offset, size, covered, _ = entries.pop(TABLE, (0, -1, 0, ""))
    if size != 8 * covered or offset + size != record.size or record.header_size + position != record.size:
        raise DamageError(f"{where} is damaged: its header does not describe a file of its size.")
    table = read_exactly(reader, offset, size, where)
    if xxhash.xxh3_64_hexdigest(table) != record.table_hash:
        raise DamageError(f"{where} is damaged: its table of hashes does not match its hash.")
    return Index(entries, array("Q", table))


def whole_file(file: StoredFile, index: Index, block_size: int) -> list[ReadRequest]:
    """Requests for all that lies between a data file's header and its table, in order."""
    ranges = []
    for name, (offset, size, block, _) in index.entries.items():
        chunk = Chunk(file, offset, size, whole(()), index.hashes, block, block_size)
        ranges += whole_chunk(key_of_entry(name), chunk)
    return merge(ranges)
