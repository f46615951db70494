"""What `torch.save` writes: a zip archive, not compressed, of one pickle and a record for each storage.

`zipfile` does not say where a record's bytes lie, and wants a file of its own. DCP lays thousands end to end.
"""

from __future__ import annotations

import struct
import zlib
from math import prod
from typing import Any, NamedTuple

import torch

from shardkeep import _progress as progress
from shardkeep._core.boxes import Box, Shape
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._formats.foreign import BLOCK, MAX_METADATA, ForeignSource, Unsupported
from shardkeep._formats.torch_save import pickle_parser
from shardkeep._formats.torch_save.allow_list import Converter, StorageView
from shardkeep._io.source import Chunk
from shardkeep._io.stored_file import StoredFile
from shardkeep._io.torch_dtypes import DTYPES

#: What `Archive.check` can tell, in words.
CRC = "the structure, and the CRC-32 that torch.save gives each tensor and value"
NO_CRC = "the structure, and that every byte can be read; it was saved without CRC-32s, so changed values go unnoticed"

MAGIC = b"PK\x03\x04"
_END = struct.Struct("<4s6xHIIH")
_END64 = struct.Struct("<4s28xQQQ")
_LOCATOR_SIZE = 20
_ENTRY = struct.Struct("<4s6xH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_WIDE = 0xFFFFFFFF
_STEP = 4 << 20


class Member(NamedTuple):
    header: int
    size: int
    crc: int


class Archive:
    """The archive in `size` bytes from `start` of a file. Faults in it raise `ValueError` or `struct.error`."""

    def __init__(self, source: ForeignSource, file: StoredFile, start: int, size: int) -> None:
        self._source, self.file, self._start, self.size = source, file, start, size
        self._records: dict[str, Member] = {}
        self._data_offsets: dict[str, int] = {}
        self._room = (256 << 20) + 16 * size
        self._list()

    def _read(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > self.size or size > MAX_METADATA:
            raise ValueError("its archive points outside itself")
        return self._source.read(self.file, self._start + offset, size)

    def _list(self) -> None:
        length = min(self.size, _END64.size + _LOCATOR_SIZE + _END.size)
        tail = self._read(self.size - length, length)
        magic, count, size, offset, _ = _END.unpack(tail[-_END.size :])
        if magic != b"PK\x05\x06":
            raise ValueError("it does not end as an archive of torch.save does, so it may be cut short")
        if tail.startswith(b"PK\x06\x06"):
            _, count, size, offset = _END64.unpack_from(tail)
        listing, at = self._read(offset, size), 0
        for _ in range(count):
            magic, method, crc, packed, size, named, extra, comment, header = _ENTRY.unpack_from(listing, at)
            if magic != b"PK\x01\x02":
                raise ValueError("its archive's list of records is malformed")
            at += _ENTRY.size + named
            name = listing[at - named : at].decode(errors="replace").partition("/")[2]
            if _WIDE in (size, packed, header):
                size, packed, header = _widened(listing[at : at + extra], [size, packed, header])
            if method:
                raise ValueError("its archive is compressed, which torch.save never does")
            self._records[name] = Member(header, size, crc)
            at += extra + comment
        if "data.pkl" not in self._records:
            raise ValueError("its archive has no data.pkl, so torch.save did not write it")
        if "byteorder" in self._records and self._records["byteorder"].size == len("big"):
            raise Unsupported("big-endian tensors. Save it again with torch")

    def _data_offset(self, name: str) -> int:
        if name not in self._data_offsets:
            header, size, _ = self._records[name]
            magic, named, extra = _LOCAL.unpack(self._read(header, _LOCAL.size))
            place = header + _LOCAL.size + named + extra
            if magic != MAGIC or place + size > self.size:
                raise ValueError(f"the record {name[:80]!r} is not where its archive says")
            self._data_offsets[name] = place
        return self._data_offsets[name]

    def pickle(self) -> bytes:
        _, size, crc = self._records["data.pkl"]
        data = self._read(self._data_offset("data.pkl"), size)
        if crc and zlib.crc32(data) != crc:  # torch can be told to leave them zero
            raise ValueError("its pickle does not match its CRC-32")
        return data

    def load(self, *, inline: bool = False) -> Any:
        """Return the saved object. Its tensors are `StorageView`s, or with `inline` are read into memory."""
        data = self.pickle()
        converter = Converter(len(data), self._tensor if inline else self.checked, inline)
        return converter.convert(pickle_parser.parse(data))

    def checked(self, view: StorageView) -> StorageView:
        record = self._records.get(f"data/{view.storage}")
        if view.nbytes and (record is None or view.offset * ITEMSIZE[view.dtype] + view.reach > record.size):
            raise ValueError(f"a tensor of shape {list(view.shape)} does not lie within its storage")
        if record and record.size > self.size:
            raise ValueError("a storage is larger than its archive")
        return view

    def spend(self, size: int) -> None:
        """Charge `size` to the archive's budget. Views can overlap or repeat, but must not make a small file huge."""
        self._room -= size
        if self._room < 0:
            raise ValueError(f"its tensors are far larger than the {self.size:,} bytes that hold them")

    def _first(self, view: StorageView) -> int:
        return self._data_offset(f"data/{view.storage}") + view.offset * ITEMSIZE[view.dtype]

    def _tensor(self, view: StorageView) -> torch.Tensor:
        self.spend(4 * max(self.checked(view).nbytes, view.reach))  # it is copied, and then encoded as text
        if not view.nbytes:
            return torch.empty(view.shape, dtype=DTYPES[view.dtype], device="cpu")
        flat = torch.frombuffer(bytearray(self._read(self._first(view), view.reach)), dtype=DTYPES[view.dtype])
        return flat.as_strided(view.shape, view.strides)

    def integers(self, view: StorageView) -> list[int]:
        return [int(each) for each in self._tensor(view).flatten().tolist()]

    def checksums(self) -> list[int]:
        """Return the CRC-32s of the pickle and of the storages that are not empty. Zero stands for none."""
        return [each.crc for name, each in self._records.items() if name.startswith("data") and each.size]

    def chunk(self, view: StorageView, box: Box) -> Chunk:
        """Return the chunk that holds a non-empty view as `box`. The two shapes may differ by axes of length 1."""
        axes = [(size, step) for size, step in zip(view.shape, view.strides, strict=True) if size != 1]
        if [size for size, _ in axes] != [size for size in box.shape if size != 1]:
            raise ValueError(f"a shard has the shape {list(view.shape)}, and is listed as {list(box.shape)}")
        strides: Shape | None = None
        if any(step != prod(size for size, _ in axes[axis + 1 :]) for axis, (_, step) in enumerate(axes)):
            steps = (step for _, step in axes)
            strides = tuple(0 if size == 1 else next(steps) for size in box.shape)
        return Chunk(self.file, self._start + self._first(view), view.reach, box, (), 0, BLOCK, strides)

    def check(self) -> bool:
        """Read every record and check its CRC-32. Return whether the archive was saved with CRC-32s."""
        for name, (_, size, expected) in self._records.items():
            crc, place = 0, self._data_offset(name)
            self.spend(size)
            for at in range(0, size, _STEP):
                progress.tick()
                crc = zlib.crc32(self._read(place + at, min(_STEP, size - at)), crc)
            if expected and crc != expected:
                raise ValueError(f"the record {name[:80]!r} does not match its CRC-32")
        return bool(self._records["data.pkl"].crc)


def _widened(extra: bytes, numbers: list[int]) -> list[int]:
    """Replace the numbers that overflowed 32 bits with their values from the Zip64 extra field."""
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_WIDE)}Q", extra, at + 4))
    return [next(wide) if number == _WIDE else number for number in numbers]
