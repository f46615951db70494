"""The encoding of a chunk as its changes from the same chunk of an earlier checkpoint. `docs/format.md` specifies it.

A training step changes a few weights in nearly every block, and most of them by one or two units in the last place. So
a frame has the gaps between the changed elements and the differences of their bits, each cut into byte planes, of
which the high ones compress to almost nothing.
"""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from shardkeep import _progress as progress

#: A tensor's elements as unsigned integers.
Bits = NDArray[Any]
Positions = NDArray[np.int64]

#: The sizes of the elements that can be encoded.
WIDTHS = (1, 2, 4, 8)
#: What the table at the end of an entry has for each block.
ROW = np.dtype([("end", "<u8"), ("hash", "<u8"), ("checksum", "<u8")])
_GAP = 4  # bytes
_POSITION_FACTOR, _MIXING_FACTOR = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor, self.decompressor = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()


_zstd = _Contexts()


def as_bits(data: Any, width: int) -> Bits:
    return np.frombuffer(data, f"<u{width}")


def checksum(positions: Positions, values: Bits) -> int:
    """Hash elements with their places in a chunk. The results for parts of them add up, modulo 2**64."""
    words = positions.view(np.uint64) * _POSITION_FACTOR
    words ^= values
    words *= _MIXING_FACTOR
    words ^= words >> np.uint64(32)
    return int(words.sum())


def encode_in_place(old: Bits, new: Bits, block_size: int) -> int | None:
    """Write the entry for `new` over `old`, and return its size. Return None if it would save less than a tenth."""
    step, output, size = block_size // new.itemsize, old.view(np.uint8), 0
    table = np.empty(-(-len(new) // step), ROW)
    for number, start in enumerate(range(0, len(new), step)):
        progress.tick()
        before, after = old[start : start + step], new[start : start + step]
        positions = np.flatnonzero(before != after)
        values = after.take(positions)
        frame = _frame(positions, values - before.take(positions)) if len(positions) else b""
        if size + len(frame) + table.nbytes > 0.9 * (start + len(after)) * new.itemsize:
            return None  # which also keeps the entry behind the blocks that have yet to be compared
        output[size : size + len(frame)] = as_bits(frame, 1)
        size += len(frame)
        table[number] = size, xxhash.xxh3_64_intdigest(after.data), checksum(positions + start, values)
    output[size : size + table.nbytes] = table.view(np.uint8)
    return size + table.nbytes


def _frame(positions: Positions, differences: Bits) -> bytes:
    count, width = len(positions), differences.itemsize
    gaps = positions.astype("<u4")
    gaps[1:] -= gaps[:-1].copy()
    signed = differences.view(f"<i{width}")
    folded = (signed << 1) ^ (signed >> (8 * width - 1))  # so that small negative numbers have zeros on top too
    planes = np.empty((_GAP + width, count), np.uint8)
    planes[:_GAP], planes[_GAP:] = (
        gaps.view(np.uint8).reshape(count, _GAP).T,
        folded.view(np.uint8).reshape(count, width).T,
    )
    return _zstd.compressor.compress(planes.data)


def table_of(tail: Any, blocks: int, size: int) -> Bits:
    """Return the table of an entry of `size` bytes from its last bytes. Raises ValueError if it is malformed."""
    if blocks * ROW.itemsize > len(tail):
        raise ValueError("it is shorter than its table")
    table = np.frombuffer(tail, ROW, blocks, len(tail) - blocks * ROW.itemsize)
    if table["end"][-1] != size - table.nbytes or (table["end"][1:] < table["end"][:-1]).any():
        raise ValueError("its table does not fit its frames")
    return table


def span_of(table: Bits, first: int, last: int) -> tuple[int, int]:
    """Return where the frames of the blocks from `first` up to `last` lie in the entry."""
    return int(table["end"][first - 1]) if first else 0, int(table["end"][last - 1])


def decode(frame: Any, width: int, elements: int) -> tuple[Positions, Bits]:
    """Return the changed positions in a block, and what to add to their bits. Raises ValueError for a bad frame."""
    try:
        count, rest = divmod(zstandard.frame_content_size(frame), _GAP + width)
        if rest or not 0 < count <= elements:
            raise ValueError("a frame has the wrong size")
        planes = as_bits(_zstd.decompressor.decompress(frame), 1).reshape(_GAP + width, count)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    positions = np.cumsum(_joined(planes[:_GAP]), dtype=np.int64)
    if positions[-1] >= elements:
        raise ValueError("a frame reaches past its block")
    folded = _joined(planes[_GAP:])
    return positions, (folded >> 1) ^ -(folded & 1)


def _joined(planes: Bits) -> Bits:
    rows = np.empty(planes.shape[::-1], np.uint8)
    for number, plane in enumerate(planes):
        rows[:, number] = plane
    return as_bits(rows.data, len(planes))
