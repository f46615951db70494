"""The `torch.save` archive of one tensor, streamed."""

from __future__ import annotations

import io
import pickle
import struct
import zlib
from collections import OrderedDict
from math import prod
from typing import Any

import torch

from shardkeep._formats.torch_save.allow_list import STORAGES
from shardkeep._io.block_writes import Part
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.streaming import TensorReader
from shardkeep._torch_internals import tensor_rebuilder

ALIGNMENT = 64

_STORAGES = {dtype: name.removeprefix("torch:") for name, dtype in STORAGES.items()}
_TRAILING_CHECKSUM = 0x08  # zip's flag for a member whose CRC follows its data
_FIRST_DAY = 0x21  # 1980-01-01


class _StorageId(tuple[Any, ...]):
    pass


class _TensorPickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> Any:
        return tuple(obj) if isinstance(obj, _StorageId) else None

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, MappedTensor):
            return NotImplemented
        strides = tuple(prod(obj.shape[axis + 1 :]) for axis in range(len(obj.shape)))
        layout: tuple[Any, ...] = (0, obj.shape, strides, False, OrderedDict())
        if obj.dtype in _STORAGES:
            storage = _StorageId(("storage", getattr(torch, _STORAGES[obj.dtype]), "0", "cpu", obj.numel))
            return tensor_rebuilder(takes_dtype=False), (storage, *layout)
        storage = _StorageId(("storage", torch.UntypedStorage, "0", "cpu", obj.nbytes))
        return tensor_rebuilder(takes_dtype=True), (storage, *layout, DTYPES[obj.dtype])


def tensor_archive(view: MappedTensor, reader: TensorReader) -> list[Part]:
    """The parts of a zip archive, to be filled in order. The tensor must be below 4 GiB, and is aligned within it."""
    description = io.BytesIO()
    _TensorPickler(description, protocol=2).dump(view)
    head = listing = b""
    small = {b"archive/data.pkl": description.getvalue(), b"archive/byteorder": b"little", b"archive/version": b"3\n"}
    for name, data in small.items():
        fields = _fields(name, 0, zlib.crc32(data), len(data))
        listing += _listed(name, fields, len(head))
        head += b"PK\3\4" + fields + b"\0\0" + name + data
    name, at = b"archive/data/0", len(head)
    padding = -(at + 34 + len(name)) % ALIGNMENT
    head += b"PK\3\4" + _fields(name, _TRAILING_CHECKSUM, 0, 0) + struct.pack("<H", 4 + padding) + name
    head += b"FB" + struct.pack("<H", padding) + bytes(padding)
    checksum, read = 0, reader.filler(view)

    def fill_data(start: int, buffer: memoryview) -> None:
        nonlocal checksum
        read(start, buffer)
        checksum = zlib.crc32(buffer, checksum)

    def tail() -> bytes:
        trailer = b"PK\7\x08" + struct.pack("<3I", checksum, view.nbytes, view.nbytes)
        members = listing + _listed(name, _fields(name, _TRAILING_CHECKSUM, checksum, view.nbytes), at)
        count, start = len(small) + 1, len(head) + view.nbytes + len(trailer)
        return trailer + members + b"PK\5\6" + struct.pack("<4H2IH", 0, 0, count, count, len(members), start, 0)

    def fill_tail(start: int, buffer: memoryview) -> None:
        buffer[:] = tail()[start : start + len(buffer)]

    return [Part.of_bytes(head), Part(view.nbytes, fill_data), Part(len(tail()), fill_tail)]


def _fields(name: bytes, flags: int, checksum: int, size: int) -> bytes:
    """What a member's two headers have in common."""
    return struct.pack("<5H3IH", 20, flags, 0, 0, _FIRST_DAY, checksum, size, size, len(name))


def _listed(name: bytes, fields: bytes, offset: int) -> bytes:
    return b"PK\1\2" + struct.pack("<H", 20) + fields + struct.pack("<4H2I", 0, 0, 0, 0, 0, offset) + name
