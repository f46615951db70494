"""A checkpoint without some of its entries: its new tree, and what becomes of each data file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import msgspec
from msgspec.structs import replace

from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._core.dtypes import FROM_SAFETENSORS
from shardkeep._core.tree import COMPOSITES, SEQUENCES, Branch, Tensor, Tree, Value, features_of, ranks_with_own_state
from shardkeep._errors import StateError
from shardkeep._formats.native import datafile
from shardkeep._formats.native.manifest import DataFile, RankTree
from shardkeep._formats.native.reader import NativeSource
from shardkeep._formats.native.writer import WriteItem
from shardkeep._io.block_reads import BlockRange, fetch, merge
from shardkeep._io.buffer_pool import borrowed_buffer
from shardkeep._io.source import Chunk

_INDIVISIBLE = (*SEQUENCES, *COMPOSITES, "dataclass", "namedtuple", "optimizer")


class Stripped:
    """`source` without the keys that `is_dropped` picks, which must include all below a key that it picks."""

    def __init__(self, source: NativeSource, is_dropped: Callable[[str], bool]) -> None:
        self.source, self._is_dropped = source, is_dropped
        #: The topmost keys that go.
        self.dropped: list[str] = []
        self._heirs: dict[str, str] = {}  # the key that takes over the data of a tied tensor that goes
        self.tree, self.values = self._without(source.tree)
        self.features = features_of(self.tree.values())
        self._rank_trees: dict[int, bytes] = {}  # those that change; empty for one that goes
        for rank in sorted(ranks_with_own_state(source.tree)):
            tree, values = self._without(before := source.rank_tree(rank))
            self.features |= features_of(tree.values())
            if len(tree) < len(before):
                encoded = msgspec.json.encode(RankTree(list(map(msgspec.Raw, values)), tree))
                self._rank_trees[rank] = encoded if tree else b""
        self.dropped = list(dict.fromkeys(self.dropped))
        if self.dropped and all(isinstance(node, Branch) for node in self.tree.values()):
            raise StateError(f"That would leave nothing of {source.location}. `shardkeep rm` removes a checkpoint.")

    def _without(self, before: Tree) -> tuple[Tree, list[bytes]]:
        tree: Tree = {}
        values: dict[bytes, int] = {}
        for key, node in before.items():
            if self._is_dropped(key):
                if not key or not self._is_dropped(keys.parent(key)):
                    self._check_divisible(key, before)
                    self.dropped.append(key)
            elif isinstance(node, Value) and node.index is not None:
                tree[key] = replace(node, index=values.setdefault(self.source.value(key, node), len(values)))
            elif isinstance(node, Tensor) and node.same_as is not None and self._is_dropped(node.same_as):
                heir, twin = self._heirs.setdefault(node.same_as, key), before[node.same_as]
                tree[key] = replace(twin, numpy=node.numpy) if heir == key else replace(node, same_as=heir)
            else:
                tree[key] = node
        return tree, list(values)

    def _check_divisible(self, key: str, tree: Tree) -> None:
        for above in keys.lineage(keys.parent(key)):
            node = tree.get(above) or self.source.tree.get(above)
            is_parent = above == keys.parent(key)
            if isinstance(node, Branch) and node.type in _INDIVISIBLE and (is_parent or node.type == "optimizer"):
                raise StateError(
                    f"{key!r} is a part of the {node.type} {above!r}, which would load wrongly without it. Drop all "
                    f"of {above!r}, or none."
                )

    def files(self) -> Iterator[tuple[DataFile, list[WriteItem] | None]]:
        """Yield each data file with the items that remain of it, or with None if it stays as it is."""
        for record in self.source.manifest.data_files:
            names = {name: self._new_name(name, record.rank) for name in self.source.index(record).entries}
            changes_tree = datafile.RANK_TREE in names and record.rank in self._rank_trees
            is_same = not changes_tree and all(old == new for old, new in names.items())
            yield record, None if is_same else list(self._items(record, names))

    def _new_name(self, name: str, rank: int) -> str | None:
        key = datafile.key_of_entry(name)
        if name == datafile.RANK_TREE:
            return None if self._rank_trees.get(rank) == b"" else name
        if key in self._heirs:
            return self._heirs[key] + name[len(key) :]
        return None if self._is_dropped(key) else name

    def _items(self, record: DataFile, names: dict[str, str | None]) -> Iterator[WriteItem]:
        file, index = self.source.file(record.name), self.source.index(record)
        header = file.attempt_and_release(lambda reader, where: datafile.read_header(reader, record, where))
        entries = msgspec.json.decode(memoryview(header)[8:], type=dict[str, datafile.Entry])
        for old, new in names.items():
            if new == datafile.RANK_TREE and record.rank in self._rank_trees:
                yield WriteItem.of_rank_tree(self._rank_trees[record.rank])
            elif new:
                offset, size, block, code = index.entries[old]
                key, box = datafile.key_of_entry(new), whole(entries[old].shape)
                chunk = Chunk(file, offset, size, box, index.hashes, block, self.source.manifest.block_size)
                yield WriteItem(key, box, new, FROM_SAFETENSORS[code], size, partial(_fill, key, chunk))


def _fill(key: str, chunk: Chunk, start: int, target: memoryview) -> None:
    (request,) = merge([BlockRange(key, chunk, start, start + len(target))])
    with borrowed_buffer() as buffer:
        fetch(request, buffer)
        target[:] = buffer.view[chunk.offset + start - request.base :][: len(target)]
