"""Write Hugging Face's safetensors files, and their index."""

from __future__ import annotations

import json
import re
from typing import Any

from shardkeep._core.dtypes import ITEMSIZE, SAFETENSORS_NAME
from shardkeep._errors import CheckpointError, StateError
from shardkeep._formats.native.datafile import Entry, frame_header
from shardkeep._formats.native.manifest import MAX_HEADER_BYTES
from shardkeep._mapping.mapped_tensors import MappedTensor, Reader
from shardkeep._storage.directory import Directory
from shardkeep._tools.output_directory import Part, write_parts

DEFAULT_SHARD_SIZE = 5 * 10**9

#: The names that the weights take, and so no other file may have.
WEIGHT_FILE = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?\Z")

_SIZE = re.compile(r"\s*([0-9]{1,30}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*\Z", re.IGNORECASE)


def parse_size(size: object) -> int:
    count = size if type(size) is int else 0
    if isinstance(size, str) and (match := _SIZE.match(size)):
        power = " kmgt".index((match[2] or " ").lower())
        count = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if count < 1:
        raise CheckpointError(
            f"The largest shard's size is a count of bytes, or such as '5GB' or '2GiB', not {size!r}."
        )
    return count


def as_json(document: dict[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()


def write(directory: Directory, tensors: dict[str, MappedTensor], shard_size: int, reader: Reader) -> None:
    """A tensor is never split, so one that is larger than `shard_size` gets a file to itself."""
    shards: list[dict[str, MappedTensor]] = []
    room = 0
    for name, view in tensors.items():
        if view.dtype not in SAFETENSORS_NAME:
            raise StateError(f"{name!r} has the dtype {view.dtype}, which safetensors lacks.")
        if name == "__metadata__":
            raise StateError("A tensor has the name '__metadata__', which safetensors keeps for itself.")
        if not shards or view.nbytes > room:
            shards.append({})
            room = shard_size
        shards[-1][name] = view
        room -= view.nbytes
    reader.expect(list(tensors.values()))
    if len(shards) == 1:
        _write_shard(directory, "model.safetensors", shards[0], reader)
        return
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_shard(directory, name, shard, reader)
        homes |= dict.fromkeys(shard, name)
    index = as_json({"metadata": {"total_size": reader.total}, "weight_map": homes})
    write_parts(directory, "model.safetensors.index.json", [Part.of_bytes(index)])


def _write_shard(directory: Directory, file: str, tensors: dict[str, MappedTensor], reader: Reader) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    parts, at = [], 0
    for name, view in sorted(tensors.items(), key=lambda item: -ITEMSIZE[item[1].dtype]):  # keeps each aligned
        header[name] = Entry(SAFETENSORS_NAME[view.dtype], view.shape, (at, at + view.nbytes))
        parts.append(Part(view.nbytes, reader.filler(view)))
        at += view.nbytes
    framed = frame_header(header)
    if len(framed) - 8 > MAX_HEADER_BYTES:
        raise StateError(f"{file} would have more tensors than its header can list. Choose smaller shards.")
    write_parts(directory, file, [Part.of_bytes(framed), *parts])
