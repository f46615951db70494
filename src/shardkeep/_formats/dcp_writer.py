"""Write PyTorch's distributed checkpoint format, which Megatron's `torch_dist` extends."""

from __future__ import annotations

import os
import pickle
import re
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from shardkeep import _progress as progress
from shardkeep._core import keys
from shardkeep._core.boxes import Box, flat_span, split_box, whole
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._errors import log
from shardkeep._formats.conversion import add_once, flatten, holds_tensor
from shardkeep._formats.megatron import ASIDE
from shardkeep._formats.registry import TRACKER
from shardkeep._formats.torch_save.archive_writer import ALIGNMENT, tensor_archive
from shardkeep._formats.torch_save.pickler import ValuePickler
from shardkeep._io.buffer_pool import THREADS, run_jobs
from shardkeep._mapping.mapped_tensors import MappedTensor, Reader
from shardkeep._state.values import DTYPES
from shardkeep._storage.directory import Directory
from shardkeep._tools.output_directory import Part, write_parts
from shardkeep._torch_internals import dcp_location

#: The name under which Megatron stores one cell of a `ShardedObject`.
OBJECT_KEY = re.compile(r".+/shard_[0-9.]*_[0-9.]*\Z", re.DOTALL)

_CHUNK_BYTES = 64 << 20  # DCP loads a whole chunk for any part of it
_MEGATRON_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}

_Path = tuple[str | int, ...]


def write_dcp(directory: Directory, state: dict[Any, Any], reader: Reader) -> None:
    entries: dict[str, Any] = {}
    paths = {}
    for name, member in state.items():
        for path, value in _leaves((str(name),), member):
            key = ".".join(map(str, path))
            add_once(entries, key, value)
            paths[key] = path
    values = ValuePickler(reader)
    _write(directory, entries, values, reader, {"planner_data": paths})
    values.warn()


def _leaves(path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
    """The entries that DCP asks for when it loads such a state: it walks dicts, and lists with a dict or tensor."""
    if isinstance(value, dict) and value:
        for name, member in value.items():
            yield from _leaves((*path, str(name)), member)
    elif isinstance(value, list) and _is_walked(value):
        for position, member in enumerate(value):
            yield from _leaves((*path, position), member)
    else:
        yield path, value


def _is_walked(value: Any) -> bool:
    return isinstance(value, MappedTensor | dict) or (isinstance(value, list) and any(map(_is_walked, value)))


def write_megatron(
    directory: Directory, state: dict[Any, Any], reader: Reader, noted: set[str], *, nested_is_common: bool
) -> None:
    """Tensors and objects at the top are sharded entries, but for the keys that are `noted` as common state."""
    entries: dict[str, Any] = {}
    common: dict[Any, Any] = {}
    for name, value in state.items():
        if isinstance(name, str) and keys.component(name) in noted:
            own = name.removesuffix(ASIDE)
            common[own if isinstance(state.get(own), MappedTensor) else name] = value
        elif isinstance(name, str) and OBJECT_KEY.match(name):
            add_once(entries, name, [value])
        elif isinstance(value, MappedTensor) or (holds_tensor(value) and not nested_is_common):
            for key, leaf in flatten({name: value}).items():
                add_once(entries if isinstance(leaf, MappedTensor) else common, key, leaf)
        else:
            common[name] = value
    values = ValuePickler(reader)
    pickled = values.archive("Megatron's common state", common)
    notes: dict[str, Any] = {key: {} for key, value in entries.items() if isinstance(value, MappedTensor)}
    _write(directory, entries, values, reader, {"mcore_data": notes})
    values.warn()
    for name, data in ("common.pt", pickled), ("metadata.json", msgspec.json.encode(_MEGATRON_BACKENDS)):
        write_parts(directory, name, [Part.of_bytes(data)])


def add_tracker(directory: Directory, iteration: object, reader: Reader) -> None:
    """Let Megatron's `--load` take this checkpoint. Given a directory with no tracker file, it trains from scratch.

    It looks in a subdirectory. That has a link to each file: one link to the whole would be a cycle for copying tools.
    """
    is_resumed = type(iteration) is int and iteration > 0
    folder, names = f"iter_{iteration:07d}" if is_resumed else "release", directory.names()
    directory.make(folder)
    try:
        for name in names:
            os.symlink(f"../{name}", directory.path(f"{folder}/{name}"))
    except OSError as error:
        log.warning(
            "Links cannot be made here (%s). For Megatron's --load, move the files to %s/.", error.strerror, folder
        )
    directory.sync(folder)
    text = str(iteration) if is_resumed else folder
    write_parts(directory, TRACKER, [Part.of_bytes(text.encode())])


def _write(
    directory: Directory, entries: dict[str, Any], values: ValuePickler, reader: Reader, extras: dict[str, Any]
) -> None:
    from torch.distributed.checkpoint import metadata as dcp

    reader.expect([value for value in entries.values() if isinstance(value, MappedTensor)])
    # A zip member's checksum is taken front to back, so each thread has a file of its own.
    names = [f"__0_{number}.distcp" for number in range(THREADS)]
    files: dict[str, list[Part]] = {name: [] for name in names}
    sizes = dict.fromkeys(names, 0)
    described: dict[str, Any] = {}
    stored = {}

    def store(index: dcp.MetadataIndex, parts: list[Part]) -> None:
        name, size = min(names, key=sizes.__getitem__), sum(part.size for part in parts)
        stored[index] = dcp_location(name, sizes[name], size)
        files[name] += [*parts, Part.of_bytes(bytes(-size % ALIGNMENT))]
        sizes[name] += size + -size % ALIGNMENT

    for key, value in entries.items():
        progress.tick()
        if not isinstance(value, MappedTensor):
            described[key] = dcp.BytesStorageMetadata()
            store(dcp.MetadataIndex(key), [Part.of_bytes(values.archive(repr(key), value))])
            continue
        chunks = []
        for box, chunk in _chunks(value):
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape)))
            store(dcp.MetadataIndex(key, box.offset), tensor_archive(chunk, reader))
        properties = dcp.TensorProperties(DTYPES[value.dtype])
        described[key] = dcp.TensorStorageMetadata(properties, torch.Size(value.shape), chunks)
    run_jobs(
        [name for name in names if sizes[name]],
        lambda name, buffer: write_parts(directory, name, files[name], in_order=True),
    )
    metadata = dcp.Metadata(described, None, stored, dcp.StorageMeta(save_id=str(uuid.uuid4())))
    vars(metadata).update(extras, version="1.0.0")  # the same file from every torch: 2.8 has no such field
    write_parts(directory, ".metadata", [Part.of_bytes(pickle.dumps(metadata, protocol=4))])


def _chunks(view: MappedTensor) -> Iterator[tuple[Box, MappedTensor]]:
    everything = whole(view.shape)
    if not view.numel:
        yield everything, view
    for box in split_box(everything, _CHUNK_BYTES // ITEMSIZE[view.dtype]):
        yield box, MappedTensor(view.dtype, box.shape, view.between(*flat_span(box, everything)))
