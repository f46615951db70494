"""PyTorch's distributed checkpoints: a pickled `.metadata`, and files of `torch.save` archives, one for each shard."""

from __future__ import annotations

import functools
import pickle
import re
import uuid
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from shardkeep import _progress as progress
from shardkeep._core import keys
from shardkeep._core.boxes import Box, Shape, flat_boxes, intersect, split_box, whole
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._core.tiling import Tiling
from shardkeep._core.tree import COMPOSITES, Branch, Tensor
from shardkeep._errors import CheckpointError, DamageError
from shardkeep._formats.conversion import Conversion, add_once
from shardkeep._formats.foreign import ForeignSource, Unsupported
from shardkeep._formats.native.manifest import MAX_RANKS, MAX_TENSOR_BYTES
from shardkeep._formats.torch_save import pickle_parser
from shardkeep._formats.torch_save.allow_list import Converter, StorageView, count, dtype_name, extent
from shardkeep._formats.torch_save.archive_reader import CRC, NO_CRC, Archive
from shardkeep._formats.torch_save.archive_writer import ALIGNMENT, tensor_archive
from shardkeep._formats.torch_save.pickler import ValuePickler
from shardkeep._formats.torch_save.shards import Shard, add_shards
from shardkeep._io.block_writes import Part, write_parts
from shardkeep._io.buffer_pool import run_each
from shardkeep._io.source import Chunk, Conventions
from shardkeep._io.stored_file import FileSet
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.streaming import TensorReader
from shardkeep._state.records import Classes, Record
from shardkeep._state.values import Encoder
from shardkeep._storage import concurrency
from shardkeep._storage.directory import Directory
from shardkeep._torch_internals import dcp_location

METADATA = ".metadata"
_WRITER = re.compile(r"__([0-9]{1,6})_[0-9]+\.distcp\Z")


_CHUNK_BYTES = 64 << 20  # DCP loads a whole chunk for any part of it
_Path = tuple[str | int, ...]


class Range(NamedTuple):
    name: str
    offset: int
    size: int


class _Shard(NamedTuple):
    """A stored box of a tensor. With `flat`, the box starts at element `flat[0]` of a 1-D shard of `flat[1]`."""

    box: Box
    stored: Range
    flat: tuple[int, int] | None = None


class DcpSource(ForeignSource):
    format = "dcp"
    checks = CRC
    conventions = Conventions(torch_optimizers=True, flat_names=True, whole_values=True)

    def __init__(self, files: FileSet, listing: str, location: str) -> None:
        super().__init__(files, METADATA, location)
        self._ranges: dict[tuple[str, Shape | None], Range] = {}
        self._stored: dict[str, list[tuple[str, Range]]] = {}
        self._parts: dict[str, list[_Shard]] = {}
        self._indexes: dict[tuple[Shape, tuple[Box, ...]], Tiling] = {}
        self._index_of: dict[str, Tiling] = {}
        self._found: dict[_Shard, Chunk] = {}
        self._lengths: dict[str, int] = {}
        data = self.read_metadata()
        with self.parsing(METADATA):
            root = pickle_parser.parse(data)
            if not (type(root) is pickle_parser.Obj and root.name.endswith((":Metadata", ":MCoreMetadata"))):
                raise ValueError("it is not the metadata of a distributed checkpoint")
            self.metadata: dict[str, Any] = root.state
            self._list_ranges(self.metadata["storage_data"])
            for name, entry in self.metadata["state_dict_metadata"].items():
                progress.tick()
                if entry.name.endswith(":BytesStorageMetadata"):
                    self.add_object(name, self._range(name, None))
                else:
                    self._add_tensor(name, entry.state)
            self._fill_gaps(len(data) // 16)
        del self.metadata, self._ranges
        writers = (int(match[1]) for name in self.data_files if (match := _WRITER.match(name)))
        self.world_size = min(MAX_RANKS, 1 + max(writers, default=0))

    def read_metadata(self) -> bytes:
        return self.read_listing(METADATA)

    def _list_ranges(self, storage: dict[Any, Any]) -> None:
        for index, info in storage.items():
            name, offset, fields = index.state["fqn"], index.state.get("offset"), info.state
            if type(name) is not str or type(fields["relative_path"]) is not str:
                raise ValueError("a name is not a string")
            if fields.get("transform_descriptors"):
                raise CheckpointError(
                    f"{self.location} was saved through a DCP extension, such as compression, so it cannot be read in "
                    "place. Load it with DCP, and save it without."
                )
            stored = Range(fields["relative_path"], count(fields["offset"]), count(fields["length"]))
            self._ranges[name, None if offset is None else extent(offset)] = stored

    def _range(self, name: str, offset: Shape | None) -> Range:
        stored = self._ranges.pop((name, offset), None)
        if stored is None:
            raise ValueError(f"it does not say where {name[:200]!r} is stored")
        self.data_files[stored.name] = max(self.data_files.get(stored.name, 0), stored.offset + stored.size)
        self._stored.setdefault(stored.name, []).append((name, stored))
        return stored

    def check_size(self, name: str, size: int) -> None:
        super().check_size(name, size)
        if sum(stored.size for _, stored in self._stored.get(name, ())) > size:
            raise DamageError(f"{self.path(METADATA)} is damaged: it puts more in {name} than that file holds.")

    def _writers(self, name: str) -> tuple[int, ...] | None:
        """Return the rank that wrote a file, from the file's name. DCP does not record which ranks held replicas."""
        return (int(match[1]),) if (match := _WRITER.match(name)) else None

    def key_for(self, name: str) -> str:
        """Add the containers on the way to an entry, from the path that the planner noted for its flat name."""
        paths = self.metadata.get("planner_data")
        path = (paths.get(name) if type(paths) is dict else None) or (name,)
        if len(path) > keys.MAX_DEPTH or not all(type(step) in (str, int) for step in path):
            raise ValueError(f"the path of {name[:200]!r} is malformed")
        key = keys.ROOT
        for step in path:
            if key not in self.tree:
                self.add(key, Branch("list" if type(step) is int else "dict"))
            if self.tree[key] == Branch("list"):
                self._lengths[key] = max(self._lengths.get(key, 0), count(step) + 1)
            key = keys.join(key, keys.component(step))
        return key

    def _fill_gaps(self, room: int) -> None:
        """Put an empty dict in each gap of a list, since DCP stores nothing for an empty dict."""
        if sum(self._lengths.values()) > room:
            raise ValueError("its lists are mostly gaps")
        for key, length in self._lengths.items():
            for position in range(length):
                self.tree.setdefault(keys.join(key, str(position)), Branch("dict"))

    def add_object(self, name: str, stored: Range) -> None:
        key = self.key_for(name)

        def encode() -> bytes:
            with self.parsing(stored.name, key):
                return Encoder(Classes(), arrays=True).encode(self.unwrap(self.archive(stored).load(inline=True)), key)

        self.add_value(key, encode)

    def unwrap(self, saved: Any) -> Any:
        return saved

    def archive(self, stored: Range) -> Archive:
        return Archive(self, self.file(stored.name), stored.offset, stored.size)

    def true_shape(self, name: str) -> Shape | None:
        """The shape of a tensor that is stored flattened."""
        return None

    def _add_tensor(self, name: str, fields: dict[str, Any]) -> None:
        properties = fields["properties"].state
        dtype = dtype_name(properties["dtype"] if type(properties) is dict else properties[0])
        shape = extent(fields["size"])
        boxes = dict.fromkeys(Box(extent(c.state["offsets"]), extent(c.state["sizes"])) for c in fields["chunks"])
        parts = [_Shard(box, self._range(name, box.offset)) for box in boxes if box.numel]
        is_small = [box.numel * ITEMSIZE[dtype] > stored.size for box, stored, _ in parts]
        if any(is_small) and self._add_quantized(
            name, shape, parts[is_small.index(True) :] + parts[: is_small.index(True)]
        ):
            return
        for box, stored, _ in parts:
            if not box.fits(shape) or box.numel * ITEMSIZE[dtype] > stored.size:
                raise ValueError(f"the shard {list(box.shape)} of {name[:200]!r} does not fit its tensor or its bytes")
        if prod(shape) > sum(part.box.numel for part in parts) or prod(filter(None, shape)) > MAX_TENSOR_BYTES >> 4:
            raise ValueError(f"the shards of {name[:200]!r} do not fill its shape {list(shape)}")
        shards, true_shape = len(parts), self.true_shape(name)
        if true_shape is not None:
            parts, shape = _unflattened(name, parts, shape, true_shape), true_shape
        key, node = self.key_for(name), Tensor(dtype, shape)
        self._parts[key] = parts
        self.add_tensor(key, node, functools.partial(self._chunks, key, node), shards)

    def _add_quantized(self, name: str, shape: Shape, parts: list[_Shard]) -> bool:
        """Add a tensor if its first shard is of a subclass. The metadata does not say so, but such a shard is small."""

        @functools.cache
        def fetch(stored: Range) -> tuple[Archive, Any]:
            with self.parsing(stored.name, name):
                return (archive := self.archive(stored)), archive.load()

        try:
            sample = fetch(parts[0].stored)[1]
        except DamageError:
            if self.file_set.size(parts[0].stored.name) is None:
                raise
            return False
        if not (isinstance(sample, Record) and sample.kind == "subclass"):
            return False
        if not all(part.box.fits(shape) for part in parts) or Tiling.of(shape, [part.box for part in parts]).fault():
            raise ValueError(f"the shards of {name[:200]!r} do not fill its shape {list(shape)}")
        shards = [Shard(part.box, part.stored.name, functools.partial(fetch, part.stored)) for part in parts]
        add_shards(self, self.key_for(name), shape, shards, sample)
        return True

    def _touching(self, key: str, node: Tensor, box: Box) -> list[_Shard]:
        parts = self._parts[key]
        if key not in self._index_of:
            layout = node.shape, tuple(part.box for part in parts)
            if layout not in self._indexes:
                tiling = Tiling.of(*layout)
                if fault := tiling.fault():
                    raise DamageError(f"{self.path(METADATA)} is damaged: {keys.show(key)} has {fault}.")
                self._indexes[layout] = tiling
            self._index_of[key] = self._indexes[layout]
        return [parts[index] for index in self._index_of[key].touching(box)]

    def _chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        return [self._chunk(key, node, part) for part in self._touching(key, node, box) if intersect(part.box, box)]

    def look_up(self, boxes: Sequence[tuple[str, Tensor, Box]]) -> None:
        jobs = {
            part: (key, node, part)
            for key, node, box in boxes
            if key in self._parts
            for part in self._touching(key, node, box)
            if part not in self._found
        }
        ordered = sorted(jobs.values(), key=lambda job: job[2].stored)  # a shard's end shares a page with the next
        if ordered:
            step = -(-len(ordered) // concurrency.for_headers(self.is_remote))
            runs = [ordered[at : at + step] for at in range(0, len(ordered), step)]
            run_each(runs, lambda run: [self._chunk(*job) for job in run], len(runs))

    def _chunk(self, key: str, node: Tensor, part: _Shard) -> Chunk:
        if part not in self._found:
            with self.parsing(part.stored.name, key):
                archive = self.archive(part.stored)
                data = archive.pickle()
                view = (_remembered_view if len(data) < 1024 else _view_in)(data)
                if archive.checked(view).dtype != node.dtype:
                    raise ValueError(f"a shard is {view.dtype}, and is listed as {node.dtype}")
                if part.flat is None:
                    self._found[part] = archive.chunk(view, part.box)
                else:
                    run = archive.chunk(view, Box((0,), (part.flat[1],)))
                    if run.strides:
                        raise ValueError("a flattened shard is not contiguous")
                    offset, size = (n * ITEMSIZE[node.dtype] for n in (part.flat[0], part.box.numel))
                    self._found[part] = run._replace(offset=run.offset + offset, size=size, box=part.box)
        return self._found[part]

    def check(self, name: str) -> None:
        for key, stored in sorted(self._stored.get(name, ()), key=lambda each: each[1]):
            with self.parsing(name, key):
                if not self.archive(stored).check() and self.checks == CRC:
                    self.checks = NO_CRC


def _view_in(data: bytes) -> StorageView:
    view = Converter(len(data), lambda view: view).convert(pickle_parser.parse(data))
    if isinstance(view, Record) and view.kind in COMPOSITES:
        raise Unsupported(f"a shard that is {view.name:.200}, and no smaller than a dense one")
    if not isinstance(view, StorageView):
        raise ValueError("a shard is not a plain tensor")
    return view


_remembered_view = functools.lru_cache(1024)(_view_in)  # shards of one shape have the same pickle


def _unflattened(name: str, parts: list[_Shard], stored: Shape, shape: Shape) -> list[_Shard]:
    """Turn flattened shards into boxes of `shape`. `stored` is a grid's axes, then one for the elements of a cell."""
    grid = stored[:-1]
    if len(grid) != len(shape) or 0 in stored or prod(stored) != prod(shape) or any(map(int.__mod__, shape, grid)):
        raise ValueError(f"{name[:200]!r} is stored as {list(stored)}, which cannot be {list(shape)} flattened")
    block = tuple(map(int.__floordiv__, shape, grid))
    unflattened = []
    for (offset, sizes), where, _ in parts:
        if prod(sizes[:-1]) != 1:
            raise ValueError(f"a flattened shard of {name[:200]!r} spans several blocks")
        done = 0
        for box in flat_boxes(Box(tuple(map(int.__mul__, offset, block)), block), offset[-1], offset[-1] + sizes[-1]):
            unflattened.append(_Shard(box, where, (done, sizes[-1])))
            done += box.numel
    return unflattened


def write(job: Conversion) -> None:
    directory, reader, state = job.directory, job.reader, job.state.mapping(job.root)
    entries: dict[str, Any] = {}
    paths = {}
    for name, member in state.items():
        for path, value in _leaves((str(name),), member):
            key = ".".join(map(str, path))
            add_once(entries, key, value)
            paths[key] = path
    values = ValuePickler(reader)
    write_entries(directory, entries, values, reader, {"planner_data": paths})
    values.warn()
    job.add_files(job.files)


def _leaves(path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
    """Yield the entries that DCP's load asks for. DCP walks dicts, and lists that hold a dict or a tensor."""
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


def write_entries(
    directory: Directory, entries: dict[str, Any], values: ValuePickler, reader: TensorReader, extras: dict[str, Any]
) -> None:
    from torch.distributed.checkpoint import metadata as dcp

    reader.expect([value for value in entries.values() if isinstance(value, MappedTensor)])
    # A zip member's checksum is taken front to back, so each thread has a file of its own.
    names = [f"__0_{number}.distcp" for number in range(concurrency.for_storage())]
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
        for box, chunk in _split_into_chunks(value):
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape)))
            store(dcp.MetadataIndex(key, box.offset), tensor_archive(chunk, reader))
        properties = dcp.TensorProperties(DTYPES[value.dtype])
        described[key] = dcp.TensorStorageMetadata(properties, torch.Size(value.shape), chunks)
    used = [name for name in names if sizes[name]]
    run_each(used, lambda name: write_parts(directory, name, files[name], in_order=True), len(used))
    metadata = dcp.Metadata(described, None, stored, dcp.StorageMeta(save_id=str(uuid.uuid4())))
    vars(metadata).update(extras, version="1.0.0")  # the same file from every torch: 2.8 has no such field
    write_parts(directory, ".metadata", [Part.of_bytes(pickle.dumps(metadata, protocol=4))])


def _split_into_chunks(view: MappedTensor) -> Iterator[tuple[Box, MappedTensor]]:
    everything = whole(view.shape)
    if not view.numel:
        yield everything, view
    for box in split_box(everything, _CHUNK_BYTES // ITEMSIZE[view.dtype]):
        yield box, view.sliced(box)
