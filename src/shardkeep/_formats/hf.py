"""Hugging Face's safetensors: one file, or several with an index."""

from __future__ import annotations

import json
import re
from math import prod
from typing import Any

from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._core.dtypes import ITEMSIZE, SAFETENSORS_NAME
from shardkeep._core.tree import Tensor
from shardkeep._errors import CheckpointError, DamageError, StateError, log, some
from shardkeep._formats.conversion import CONFIG, Conversion
from shardkeep._formats.foreign import BLOCK, ForeignSource, constant
from shardkeep._formats.native.datafile import Entry, frame_header
from shardkeep._formats.native.manifest import MAX_HEADER_BYTES, MAX_TENSOR_BYTES
from shardkeep._formats.torch_save.allow_list import extent
from shardkeep._io.block_writes import Part, write_parts
from shardkeep._io.buffer_pool import run_each
from shardkeep._io.source import Chunk, Conventions
from shardkeep._io.stored_file import FileSet
from shardkeep._mapping import gpt
from shardkeep._mapping.families import EMBEDDING, HEAD
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.model_config import is_plain_json, parse_json, read_config
from shardkeep._mapping.streaming import TensorReader
from shardkeep._storage import concurrency
from shardkeep._storage.directory import Directory

_DTYPES = {code: name for name, code in SAFETENSORS_NAME.items()} | {
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F4": "float4_e2m1fn_x2",
}


#: The names that the weights take, and so no other file may have.
_WEIGHT_FILE = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?\Z")


class HfSource(ForeignSource):
    format = "hf"
    checks = "the headers, the sizes, and that every byte can be read; with no hashes, changed values go unnoticed"
    conventions = Conventions(torch_optimizers=True, bare_weights=True, drops_ties=True)

    def __init__(self, files: FileSet, listing: str, location: str) -> None:
        super().__init__(files, listing, location)
        if listing.endswith(".json"):
            self._add_indexed(listing)
        else:
            self._add_file(listing, self._read_header(listing), None)
        if location == files.path("") or listing.endswith(".json"):
            self.find_companions()

    def _add_indexed(self, index: str) -> None:
        with self.parsing(index):
            listed = parse_json(self.read_listing(index))
            file_of = listed.get("weight_map") if type(listed) is dict else None
            if type(file_of) is not dict or not file_of or not all(type(name) is str for name in file_of.values()):
                raise ValueError("it has no weight_map from tensors to the names of files")
        by_file: dict[str, set[str]] = {}
        for tensor, name in file_of.items():
            by_file.setdefault(name.removeprefix("./"), set()).add(tensor)
        held: dict[str, set[str]] = {}
        names, threads = sorted(by_file), concurrency.for_headers(self.is_remote)
        for batch in (names[at : at + threads] for at in range(0, len(names), threads)):
            held |= {name: self._add_file(name, text, by_file[name]) for name, text in self._read_headers(batch)}
        for name, tensors in held.items():
            if absent := sorted(by_file[name] - tensors):
                raise DamageError(f"{self.path(name)} lacks {some(map(repr, absent))}, which {index} puts there.")
            if unlisted := sorted(tensors - file_of.keys()):
                raise DamageError(f"{self.path(name)} has {some(map(repr, unlisted))}, which {index} does not list.")

    def _read_headers(self, names: list[str]) -> list[tuple[str, bytes]]:
        headers: dict[str, bytes] = {}
        run_each(names, lambda name: headers.setdefault(name, self._read_header(name)), len(names))
        return sorted(headers.items())

    def _read_header(self, name: str) -> bytes:
        file = self.file(name)
        with self.parsing(name):
            head = self.read(file, 0, min(file.size, 32))
            if head.startswith(b"version https://git-lfs"):
                raise ValueError("it is a Git LFS pointer, and not the weights. Fetch them with git lfs pull")
            start = 8 + int.from_bytes(head[:8], "little")
            if start > min(file.size, 8 + MAX_HEADER_BYTES):
                raise ValueError("its header is longer than the file, so it is cut short or is not safetensors")
            return self.read(file, 8, start - 8)

    def _add_file(self, name: str, text: bytes, chosen: set[str] | None) -> set[str]:
        file, start = self.file(name), 8 + len(text)
        self.data_files[name] = file.size
        with self.parsing(name):
            self.digest.update(text)
            header = parse_json(text)
            if "DCP_SHARDING_INFO" in (header.pop("__metadata__", None) or {}):
                raise CheckpointError(f"{self.path(name)} holds one rank's shards. Consolidate them with DCP first.")
            position = 0
            for (begin, end), tensor in sorted((extent(e["data_offsets"]), t) for t, e in header.items()):
                node = _node(tensor, header[tensor])
                if begin != position or end - begin != node.nbytes:
                    raise ValueError(f"the bytes of {tensor[:200]!r} do not fit its shape, or its neighbours")
                position = end
                if chosen is None or tensor in chosen:
                    chunk = Chunk(file, start + begin, node.nbytes, whole(node.shape), (), 0, BLOCK)
                    self.add_tensor(keys.component(tensor), node, constant([chunk]))
            if start + position != file.size:
                fault = "cut short" if file.size < start + position else "too long"
                raise ValueError(f"it is {fault}: it has {file.size:,} bytes, and should have {start + position:,}")
        return set(header)


def _node(name: str, entry: dict[str, Any]) -> Tensor:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"{name[:200]!r} has the unknown dtype {entry['dtype'][:40]!r}")
    dtype, shape = _DTYPES[entry["dtype"]], extent(entry["shape"])
    if entry["dtype"] == "F4":  # torch counts pairs
        shape = (*shape[:-1], shape[-1] // 2)
    if prod(filter(None, shape)) * ITEMSIZE[dtype] > MAX_TENSOR_BYTES:
        raise ValueError(f"{name[:200]!r} has an impossible shape")
    return Tensor(dtype, shape)


def write(job: Conversion) -> None:
    files, dtype = job.model_files(), job.dtype
    saved = read_config(files[CONFIG]) if CONFIG in files else {}
    if job.has_gpt:
        tensors, config = gpt.to_hf(job.state.mapping(job.root), files)
        dtype = next(iter(tensors.values())).dtype
    else:
        if job.from_megatron:
            log.warning("This Megatron checkpoint has no %r, so its tensors keep their names.", EMBEDDING.megatron)
        tensors, config = job.model_tensors(), saved
        (head,) = HEAD.parts
        names_of_head = sum(view is tensors.get(head) for view in tensors.values())
        if config and config.get("tie_word_embeddings", True) and names_of_head > 1:
            del tensors[head]
    if dtype and config:
        names = [name for name in ("dtype", "torch_dtype") if name in config] or ["dtype", "torch_dtype"]
        config = config | dict.fromkeys(names, dtype)
    _write_tensors(job.directory, tensors, job.shard_size, job.reader)
    extras: dict[str, str | bytes] = {n: path for n, path in files.items() if not _WEIGHT_FILE.match(n)}
    if config != saved or (CONFIG in files and not is_plain_json(files[CONFIG])):
        extras[CONFIG] = _as_json(config)
    job.add_files(extras)


def _as_json(document: dict[str, Any]) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()


def _write_tensors(
    directory: Directory, tensors: dict[str, MappedTensor], shard_size: int, reader: TensorReader
) -> None:
    """Write the weight files and any index. A tensor is never split: one over `shard_size` gets its own file."""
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
    index = _as_json({"metadata": {"total_size": reader.total}, "weight_map": homes})
    write_parts(directory, "model.safetensors.index.json", [Part.of_bytes(index)])


def _write_shard(directory: Directory, file: str, tensors: dict[str, MappedTensor], reader: TensorReader) -> None:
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
