"""Write shardkeep's own format. Each tensor is one chunk, and per-rank state stays with its rank."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._core.tree import COMPOSITES, SEQUENCES, Branch, RankLocal, Tensor, Tree, Value, features_of
from shardkeep._errors import StateError
from shardkeep._formats.conversion import MEGATRON_NOTE, Conversion, LazyState
from shardkeep._formats.native.manifest import RankTree
from shardkeep._formats.native.reader import TORCH_OPTIMIZERS
from shardkeep._formats.native.writer import WriteItem
from shardkeep._io.source import Source
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.streaming import TensorReader

_LARGEST_INLINE = 4096
_OF_A_VERSION = ("published", "base", "base_name")
_RECORDS = ("namespace", "simple_namespace", "dataclass", "namedtuple")


class Converted(NamedTuple):
    """A checkpoint that is ready to be saved: its tree, its inline values, and the items of each rank's data files."""

    tree: Tree
    values: list[bytes]
    items: dict[int, list[WriteItem]]
    world_size: int
    notes: dict[str, Any]
    features: set[str]


class _Plan:
    """The tree and write items of the shared state, which rank 0's files hold, or of `rank`'s own state."""

    def __init__(self, contents: LazyState, reader: TensorReader, rank: int | None = None) -> None:
        self.tree: Tree = {}
        self.values: dict[bytes, int] = {}
        self.items: list[WriteItem] = []
        self.written: dict[MappedTensor, str] = {}
        self.ranks: dict[int, _Plan] = {}
        self._contents, self._reader, self._rank = contents, reader, rank or 0

    def add(self, origin: str, key: str) -> None:
        saved = self._contents.saved
        node = self.tree[key] = saved.tree[origin]
        if isinstance(node, RankLocal):
            for rank in node.holders():
                saved.take_from(origin, rank)
                self.ranks.setdefault(rank, _Plan(self._contents, self._reader, rank)).add(origin, key)
        elif isinstance(node, Tensor):
            self._add_tensor(key, self._contents.build(origin), node.numpy)
        elif isinstance(node, Value):
            data = saved.value(origin, node)
            if len(data) > _LARGEST_INLINE:
                self.items.append(WriteItem.of_value(key, data))
                self.tree[key] = Value(rank=self._rank)
            else:
                self.tree[key] = Value(self.values.setdefault(data, len(self.values)))
        else:
            for child in list(saved.children(origin)):
                self.add(child, keys.join(key, keys.last(child)))

    def _add_tensor(self, key: str, view: MappedTensor, numpy: bool) -> None:
        numpy = numpy and view.dtype != "bfloat16"  # which NumPy lacks
        self.tree[key] = Tensor(view.dtype, view.shape, rank=self._rank, same_as=self.written.get(view), numpy=numpy)
        if self.written.setdefault(view, key) == key and view.nbytes:
            self.items.append(
                WriteItem.of_box(key, whole(view.shape), view.dtype, view.nbytes, self._reader.filler(view))
            )

    def items_by_rank(self) -> dict[int, list[WriteItem]]:
        items = {0: list(self.items)}
        for rank, own in self.ranks.items():
            tree = msgspec.json.encode(RankTree(list(map(msgspec.Raw, own.values)), own.tree))
            items.setdefault(rank, []).extend([*own.items, WriteItem.of_rank_tree(tree)])
        return items


def _notes(source: Source, dtype: str | None) -> dict[str, Any]:
    notes = {name: note for name, note in source.notes.items() if name not in _OF_A_VERSION}
    if source.conventions.torch_optimizers and any("/param_groups" in key for key in source.tree):
        notes[TORCH_OPTIMIZERS] = True
    if note := source.notes.get(MEGATRON_NOTE):
        notes[MEGATRON_NOTE] = (
            {"names": note.get("names", [])} if dtype else note
        )  # the note's copy of the common state would keep the old dtype
    return notes


def write(job: Conversion) -> Converted:
    """Return what the save pipeline is to write."""
    top = job.state.saved.tree[job.root]
    if isinstance(top, Branch) and top.type in (*SEQUENCES, *_RECORDS, *COMPOSITES):
        raise StateError(f"{keys.show(job.root)} is a {top.type}. Only a dict or a module can be converted.")
    plan = _Plan(job.state, job.reader)
    plan.add(job.root, keys.ROOT)
    job.reader.expect([view for each in (plan, *plan.ranks.values()) for view in each.written])
    notes = _notes(job.source, job.dtype) if job.root == keys.ROOT else {}
    features = features_of(node for each in (plan, *plan.ranks.values()) for node in each.tree.values())
    world_size = job.source.world_size if plan.ranks else 1
    return Converted(plan.tree, list(plan.values), plan.items_by_rank(), world_size, notes, features)
