"""A shardkeep checkpoint as a `Source`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import xxhash

from shardkeep._core import keys
from shardkeep._core.boxes import Box, intersect, whole
from shardkeep._core.dtypes import ITEMSIZE, SAFETENSORS_NAME
from shardkeep._core.tiling import Tiling
from shardkeep._core.tree import Tensor, Tree, Value
from shardkeep._errors import DamageError
from shardkeep._formats.native import datafile
from shardkeep._formats.native.datafile import Index
from shardkeep._formats.native.manifest import DataFile, Manifest, decode_rank_tree
from shardkeep._io.source import Chunk
from shardkeep._io.stored_file import StoredFile, check_user_file, local_path, read_exactly
from shardkeep._storage.base import Files, Reader

# A box of a tensor: the rank that wrote it, the box, the end of its entry's name, and its element count.
_Stored = list[tuple[int, Box, str, int]]


class NativeSource:
    """Reads headers as they are needed. `places` says where to look for a file, nearest first."""

    format = "shardkeep"

    def __init__(self, manifest: Manifest, location: str, locations: Callable[[str], Sequence[Files]]) -> None:
        self.manifest, self.location = manifest, location
        self.tree, self.world_size = manifest.tree, manifest.world_size
        self._locations = locations
        self._records: dict[int, list[DataFile]] = {}
        for record in manifest.data_files:
            self._records.setdefault(record.rank, []).append(record)
        self._files: dict[str, StoredFile] = {}
        self._indexes: dict[str, Index] = {}
        self._values = list(manifest.values)
        self._rank_trees: dict[int, Tree] = {}
        self._layouts: dict[int, Tiling] = {}
        self._stored: dict[tuple[object, ...], _Stored] = {}

    @cached_property
    def files(self) -> dict[str, str]:
        paths = {}
        for name, record in self.manifest.user_files.items():
            file = self.file(self.manifest.user_file_name(name), record.size)
            paths[name] = local_path(file, check_user_file(file, record))
        return paths

    def look_up(self, boxes: Sequence[tuple[str, Tensor, Box]]) -> None:
        """Nothing to do: one header serves all of a file's chunks."""

    def file(self, name: str, size: int) -> StoredFile:
        if name not in self._files:
            self._files[name] = StoredFile(name, size, partial(self._locations, name))
        return self._files[name]

    def index(self, record: DataFile) -> Index:
        if record.name not in self._indexes:
            file, block_size = self.file(record.name, record.size), self.manifest.block_size
            self._indexes[record.name] = datafile.read_index(file, record, block_size)
        return self._indexes[record.name]

    def close(self) -> None:
        for file in list(self._files.values()):
            file.release()

    def rank_tree(self, rank: int) -> Tree:
        if rank not in self._rank_trees:
            chunk = self._entry(rank, datafile.RANK_TREE, whole(()))
            local = decode_rank_tree(self._bytes(chunk), rank, self.tree, f"{self.location}/{chunk.file.name}")
            base = len(self._values)
            self._values += local.values
            tree: Tree = {}
            for key, node in local.tree.items():
                tree[key] = Value(base + node.index) if isinstance(node, Value) and node.index is not None else node
                if isinstance(node, Tensor) and node.nbytes:
                    self.chunks(key, node, whole(node.shape))  # so that no size is believed before it is checked
            self._rank_trees[rank] = tree
        return self._rank_trees[rank]

    def value(self, key: str, node: Value) -> bytes:
        if node.index is not None:
            return bytes(self._values[node.index])
        return self._bytes(self._entry(node.rank, datafile.value_entry(key), whole(())))

    def is_sharded(self, node: Tensor) -> bool:
        node = self._resolve("", node)[1]
        return node.layout is not None and len(self.manifest.layouts[node.layout].holders) > 1

    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        if node.same_as is not None:
            key, node = self._resolve(key, node)
        query = (node.layout, node.turn, node.split, node.rank, node.shape, box)
        stored = self._stored.get(query)
        if stored is None:
            if len(self._stored) > 4096:
                self._stored.clear()
            stored = self._stored[query] = self._touching(key, node, box)
        chunks = []
        for rank, part, suffix, numel in stored:
            chunk = self._entry(rank, key + suffix, part, SAFETENSORS_NAME.get(node.dtype, "U8"))
            if chunk.size != numel * ITEMSIZE[node.dtype]:
                raise DamageError(f"{self.location}/{chunk.file.name} is damaged: {key + suffix!r} has the wrong size.")
            chunks.append(chunk)
        return chunks

    def tiling(self, key: str, number: int) -> Tiling:
        """A layout's boxes, once they are known to cover their tensor. `key` is named if they do not."""
        if number not in self._layouts:
            layout = self.manifest.layouts[number]
            tiling = Tiling(layout.shape, layout.offsets, layout.shapes)
            fault = tiling.fault() if layout.shape else "a shard outside the tensor"
            if fault:
                raise DamageError(f"The manifest in {self.location} is damaged: {keys.show(key)} has {fault}.")
            self._layouts[number] = tiling
        return self._layouts[number]

    def _resolve(self, key: str, node: Tensor) -> tuple[str, Tensor]:
        twin = None if node.same_as is None else self.tree.get(node.same_as)
        return (node.same_as, twin) if node.same_as and isinstance(twin, Tensor) else (key, node)

    def _touching(self, key: str, node: Tensor, box: Box) -> _Stored:
        if node.layout is None:
            parts = [(whole(node.shape), node.rank)]
        else:
            layout = self.manifest.layouts[node.layout]
            touched = self.tiling(key, node.layout).touching(box)
            parts = [part for index in touched for part in layout.chunks(index, node.turn, node.split)]
        return [(rank, part, str(part), part.numel) for part, rank in parts if intersect(part, box)]

    def _entry(self, rank: int, name: str, box: Box, dtype: str = "U8") -> Chunk:
        for record in self._records.get(rank, ()):
            index = self._indexes.get(record.name) or self.index(record)
            found = index.entries.get(name)
            if found:
                offset, size, block, stored_as = found
                if stored_as != dtype:
                    raise DamageError(
                        f"{self.location}/{record.name} is damaged: it has {name!r} as {stored_as[:40]!r}, and the "
                        f"manifest as {dtype!r}."
                    )
                return Chunk(self._files[record.name], offset, size, box, index.hashes, block, self.manifest.block_size)
        files = ", ".join(record.name for record in self._records.get(rank, ())) or f"the files of rank {rank}"
        raise DamageError(f"{self.location} is damaged: the manifest lists {name!r}, but it is not in {files}.")

    def _bytes(self, chunk: Chunk) -> bytes:
        def read(reader: Reader, where: str) -> bytes:
            data = read_exactly(reader, chunk.offset, chunk.size, where)
            for number, at in enumerate(range(0, chunk.size, chunk.block_size), chunk.first_block):
                if xxhash.xxh3_64_intdigest(data[at : at + chunk.block_size]) != chunk.hashes[number]:
                    raise DamageError(f"{where} is damaged: the block at byte {chunk.offset + at:,} fails its hash.")
            return data

        try:
            return chunk.file.attempt(read)
        finally:
            chunk.file.release()
