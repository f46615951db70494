"""A shardkeep checkpoint as a `Source`."""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Hashable, Iterable, Sequence

import xxhash

from shardkeep._core import keys
from shardkeep._core.boxes import Box, intersect, whole
from shardkeep._core.dtypes import ITEMSIZE, SAFETENSORS_NAME
from shardkeep._core.tiling import Tiling
from shardkeep._core.tree import Layout, Tensor, Tree, Value, ranks_with_own_state
from shardkeep._errors import CheckpointError, DamageError
from shardkeep._formats.native import datafile, discovery
from shardkeep._formats.native.datafile import Index
from shardkeep._formats.native.manifest import DELTA, DataFile, Manifest, decode_rank_tree
from shardkeep._io.block_reads import ReadRequest, run_reads
from shardkeep._io.buffer_pool import Buffer, run_each
from shardkeep._io.source import Chunk, Conventions, Inventory, ShardInfo, Source, Visitor
from shardkeep._io.stored_file import FileSet, StoredFile, UserFile, check_user_file, read_exactly
from shardkeep._lazy import cached_property
from shardkeep._storage import concurrency
from shardkeep._storage.base import Reader
from shardkeep._storage.directory import Directory

# A box of a tensor: the rank that wrote it, the box, the end of its entry's name, and its element count.
_Stored = list[tuple[int, Box, str, int]]


#: Names the manifest's note for a state that DCP flattened, and that is therefore matched as DCP matches it.
THROUGH_DCP = "through_dcp"
#: Names the note for a conversion whose optimizers have the form of their `state_dict()`.
TORCH_OPTIMIZERS = "torch_optimizers"


def open_native(files: FileSet, listing: str, location: str) -> NativeSource:
    """Open the newest save that the directories hold together."""
    manifest = discovery.find(files.directories).manifest
    assert manifest is not None
    return source_of(manifest, files)


def source_of(manifest: Manifest, files: FileSet) -> NativeSource:
    is_delta = DELTA in manifest.required_features
    kind = pkgutil.resolve_name(f"{__package__}.delta:DeltaSource") if is_delta else NativeSource  # that needs NumPy
    source: NativeSource = kind(manifest, files)
    return source


def require_native(source: Source, problem: str) -> NativeSource:
    """Return `source` for work that only this format allows. `problem` ends the error's first sentence."""
    if not isinstance(source, NativeSource):
        raise CheckpointError(f"{source.location} is not in shardkeep's format, and {problem}")
    if DELTA in source.manifest.required_features:
        raise CheckpointError(
            f"{source.location} holds only the changes from an earlier version. `shardkeep convert --to shardkeep` "
            "makes a checkpoint of it that stands alone."
        )
    return source


class NativeSource(Source):
    """A checkpoint in shardkeep's format. The header of a data file is read when it is first needed."""

    format = "shardkeep"
    checks = "every byte, against its hash"
    has_hashes = True

    def __init__(self, manifest: Manifest, files: FileSet, location: str = "") -> None:
        super().__init__(files, location or files.directories[0].location, manifest.tree)
        self.manifest = manifest
        self.version, self.world_size, self.notes = manifest.version, manifest.world_size, manifest.notes
        self.data_files = {record.name: record.size for record in manifest.data_files}
        self.user_files = {name: manifest.user_file_name(name) for name in manifest.user_files}
        self.records = manifest.user_files
        if manifest.notes.get(THROUGH_DCP):
            self.conventions = Conventions(torch_optimizers=True, flat_names=True)
        elif manifest.notes.get(TORCH_OPTIMIZERS):
            self.conventions = Conventions(torch_optimizers=True)
        self._by_name = manifest.records()
        self._by_rank: dict[int, list[DataFile]] = {}
        for record in manifest.data_files:
            self._by_rank.setdefault(record.rank, []).append(record)
        self._indexes: dict[str, Index] = {}
        self._values = list(manifest.values)
        self._rank_trees: dict[int, Tree] = {}
        self._layouts: dict[int, Tiling] = {}
        self._stored: dict[tuple[object, ...], _Stored] = {}

    @property
    def save_id(self) -> str:
        return self.manifest.save_id

    @property
    def committed_at(self) -> float:
        return self.manifest.committed_at

    def file(self, name: str) -> StoredFile:
        return self._stored_file(name, self._by_name[name].size)

    def copies(self, name: str) -> dict[Directory, int]:
        return dict.fromkeys(self._presence.copies[name], self._by_name[name].size)

    def listing_copies(self) -> list[Directory]:
        return [each for each in self.file_set.directories if discovery.look(each).summary.save_id == self.save_id]

    @cached_property
    def _presence(self) -> discovery.Presence:
        return discovery.Presence(self.manifest, self.file_set.directories)

    def inventory(self) -> Inventory:
        return Inventory(sum(self.manifest.sizes().values()), not self._presence.lost, self._presence.parts())

    def absent(self) -> list[str]:
        return self._presence.problems()

    def check_whole(self) -> None:
        if lost := self._presence.lost:
            raise discovery.lost_files(self.manifest, self.location, lost, self._presence.faults)

    def check_copy(self, name: str, directory: Directory, visitor: Visitor | None = None) -> None:
        record, block_size = self._by_name[name], self.manifest.block_size
        file = StoredFile(name, record.size, lambda: [directory])
        if isinstance(record, UserFile):
            check_user_file(file, record)
            return
        index, rank = datafile.read_index(file, record, block_size), record.rank
        offsets = {entry[0] for entry_name, entry in index.entries.items() if entry_name != datafile.RANK_TREE}
        own: Tree = {}
        if visitor and rank in self._ranks_with_own_state:
            with contextlib.suppress(DamageError):  # that tree may lie in another file, whose own check reports it
                own = self.rank_tree(rank)

        def visit(request: ReadRequest, buffer: Buffer) -> None:
            for key, chunk, start, stop, _, _ in request.ranges:
                node = own.get(key) or self.tree.get(key)
                if visitor and isinstance(node, Tensor) and chunk.offset in offsets:
                    at = chunk.offset - request.base
                    visitor(key, node, rank if key in own else None, buffer.view[at + start : at + stop])

        run_reads(datafile.whole_file(file, index, block_size), visit, directory.latency)

    @cached_property
    def _ranks_with_own_state(self) -> set[int]:
        return ranks_with_own_state(self.tree)

    def index(self, record: DataFile) -> Index:
        if record.name not in self._indexes:
            file, block_size = self.file(record.name), self.manifest.block_size
            self._indexes[record.name] = datafile.read_index(file, record, block_size)
        return self._indexes[record.name]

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

    def inline_value(self, node: Value) -> bytes | None:
        return None if node.index is None else bytes(self._values[node.index])

    def shard_count(self, node: Tensor) -> int:
        layout = self.layout(self._resolve("", node)[1])
        return 1 if layout is None else len(layout.holders)

    def layout(self, node: Tensor) -> Layout | None:
        return None if node.layout is None else self.manifest.layouts[node.layout]

    def layout_id(self, key: str, node: Tensor) -> Hashable:
        return node.shape, node.layout

    def shards(self, tensors: dict[str, Tensor]) -> list[ShardInfo]:
        key, node = next(iter(tensors.items()))
        if node.layout is None:
            return [ShardInfo(*whole(node.shape), None, tuple(sorted({each.rank for each in tensors.values()})))]
        layout = self.manifest.layouts[node.layout]
        self.tiling(key, node.layout)  # raises if the layout is damaged
        turns = {(each.turn, each.split) for each in tensors.values()}
        shards = []
        for index, holders in enumerate(layout.holders):
            writers = {rank for turn, split in turns for _, rank in layout.chunks(index, turn, split)}
            box = Box(layout.offsets[index], layout.shapes[index])
            shards.append(ShardInfo(*box, tuple(sorted(set(holders))), tuple(sorted(writers))))
        return shards

    def look_up(self, boxes: Sequence[tuple[str, Tensor, Box]]) -> None:
        self.read_headers(part[0] for key, node, box in boxes for part in self._parts(*self._resolve(key, node), box))

    def read_headers(self, ranks: Iterable[int]) -> None:
        threads = concurrency.for_headers(self.is_remote)
        if threads > 1 and len(self._indexes) + 1 < len(self.data_files):
            records = [each for rank in sorted(set(ranks)) for each in self._by_rank.get(rank, ())]
            run_each([record for record in records if record.name not in self._indexes], self._try_index, threads)

    def _try_index(self, record: DataFile) -> None:
        try:
            self.index(record)
        except CheckpointError:
            if record is self._by_rank[record.rank][0]:  # a later file may not be needed, and if it is, `chunks` raises
                raise

    def _parts(self, key: str, node: Tensor, box: Box) -> _Stored:
        query = (node.layout, node.turn, node.split, node.rank, node.shape, box)
        stored = self._stored.get(query)
        if stored is None:
            if len(self._stored) > 4096:
                self._stored.clear()
            stored = self._stored[query] = self._touching(key, node, box)
        return stored

    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        if node.same_as is not None:
            key, node = self._resolve(key, node)
        parts = self._parts(key, node, box)
        return [self.sized_entry(rank, key + suffix, part, node.dtype) for rank, part, suffix, _ in parts]

    def sized_entry(self, rank: int, name: str, box: Box, dtype: str) -> Chunk:
        chunk = self._entry(rank, name, box, SAFETENSORS_NAME.get(dtype, "U8"))
        if chunk.size != box.numel * ITEMSIZE[dtype]:
            raise DamageError(f"{self.location}/{chunk.file.name} is damaged: {name!r} has the wrong size.")
        return chunk

    def tiling(self, key: str, number: int) -> Tiling:
        """Return a layout's boxes. If they do not cover their tensor, raise a `DamageError` that names `key`."""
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
        if chunk := self.find_entry(rank, name, box, dtype):
            return chunk
        files = ", ".join(record.name for record in self._by_rank.get(rank, ())) or f"the files of rank {rank}"
        raise DamageError(f"{self.location} is damaged: the manifest lists {name!r}, but it is not in {files}.")

    def find_entry(self, rank: int, name: str, box: Box, dtype: str = "U8") -> Chunk | None:
        for record in self._by_rank.get(rank, ()):
            index = self._indexes.get(record.name) or self.index(record)
            found = index.entries.get(name)
            if found:
                offset, size, block, stored_as = found
                if stored_as != dtype:
                    raise DamageError(
                        f"{self.location}/{record.name} is damaged: it has {name!r} as {stored_as[:40]!r}, and the "
                        f"manifest as {dtype!r}."
                    )
                return Chunk(self.file(record.name), offset, size, box, index.hashes, block, self.manifest.block_size)
        return None

    def _bytes(self, chunk: Chunk) -> bytes:
        def read(reader: Reader, where: str) -> bytes:
            data = read_exactly(reader, chunk.offset, chunk.size, where)
            for number, at in enumerate(range(0, chunk.size, chunk.block_size), chunk.first_block):
                if chunk.hashes and xxhash.xxh3_64_intdigest(data[at : at + chunk.block_size]) != chunk.hashes[number]:
                    raise DamageError(f"{where} is damaged: the block at byte {chunk.offset + at:,} fails its hash.")
            return data

        return chunk.file.attempt_and_release(read)
