"""Hugging Face's safetensors: one file, or several with an index."""

from __future__ import annotations

from math import prod
from typing import Any

from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._core.dtypes import FROM_SAFETENSORS, ITEMSIZE
from shardkeep._core.tree import Tensor
from shardkeep._errors import CheckpointError, DamageError, some
from shardkeep._formats.foreign import BLOCK, ForeignSource, constant
from shardkeep._formats.native.manifest import MAX_HEADER_BYTES, MAX_TENSOR_BYTES
from shardkeep._formats.torch_save.allow_list import extent
from shardkeep._io.buffer_pool import run_each
from shardkeep._io.source import Chunk, Conventions
from shardkeep._io.stored_file import FileSet
from shardkeep._mapping.model_config import CONFIG, parse_json
from shardkeep._storage import concurrency

_DTYPES = FROM_SAFETENSORS | {
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F4": "float4_e2m1fn_x2",
}


#: Names the note of a checkpoint whose tensors are as `save_pretrained` writes them, and not as a module has them.
NOTE = "pretrained"


def files_in_index(source: ForeignSource, index: str) -> dict[str, set[str]]:
    """Return the names of the tensors that an index puts in each file."""
    with source.parsing(index):
        listed = parse_json(source.read_listing(index))
        file_of = listed.get("weight_map") if type(listed) is dict else None
        if type(file_of) is not dict or not file_of or not all(type(name) is str for name in file_of.values()):
            raise ValueError("it has no weight_map from tensors to the names of files")
    by_file: dict[str, set[str]] = {}
    for tensor, name in file_of.items():
        by_file.setdefault(name.removeprefix("./"), set()).add(tensor)
    return by_file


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
            if "latest" in files.names(""):
                self.advice = " For DeepSpeed's state, give the folder that the file 'latest' names."
        if CONFIG in self.user_files:
            self.notes = {NOTE: True}

    def _add_indexed(self, index: str) -> None:
        by_file = files_in_index(self, index)
        held: dict[str, set[str]] = {}
        listed = set().union(*by_file.values())
        names, threads = sorted(by_file), concurrency.for_headers(self.is_remote)
        for batch in (names[at : at + threads] for at in range(0, len(names), threads)):
            held |= {name: self._add_file(name, text, by_file[name]) for name, text in self._read_headers(batch)}
        for name, tensors in held.items():
            if absent := sorted(by_file[name] - tensors):
                raise DamageError(f"{self.path(name)} lacks {some(map(repr, absent))}, which {index} puts there.")
            if unlisted := sorted(tensors - listed):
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
