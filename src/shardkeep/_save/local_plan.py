"""A rank's side of a save's first round: its local plan, and the write items that the global plan assigns to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash

from shardkeep._core import gc_pause, keys, plans, tree
from shardkeep._core.boxes import Box
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._core.plans import (
    HASHED,
    UNKNOWN_TIE,
    Assignment,
    Assignments,
    Contents,
    Cut,
    EncodedPlan,
    Overlay,
    ReplicaIndex,
    ReplicaIndexes,
    Rule,
    Structure,
)
from shardkeep._formats.native.manifest import RankTree
from shardkeep._formats.native.writer import WriteItem
from shardkeep._io.block_writes import digests
from shardkeep._io.device_copy import Fence
from shardkeep._state.capture import Capture
from shardkeep._state.flatten import Entry, Ties, flatten
from shardkeep._state.held import HeldBranch, HeldTensor, HeldUnsaved, HeldValue
from shardkeep._state.match import hash_head
from shardkeep._state.weights import weights_of

_SMALL_VALUE = 4096  # larger values stay out of the Store and the manifest
_SMALL_OWN_VALUE = 1 << 20  # larger ones stay out of a rank's tree, which a reader keeps in memory

_encode = msgspec.msgpack.encode


@dataclass
class LocalWrites:
    """What one rank writes, and the replicas that it must compare: by group and box, then by key."""

    items: list[WriteItem] = field(default_factory=list)
    compared: dict[tuple[int, int], dict[str, torch.Tensor]] = field(default_factory=dict)


class LocalPlan:
    """A state, taken apart on the calling thread. Python values are frozen at that moment; tensors are not."""

    @gc_pause.paused()
    def __init__(self, state: Any) -> None:
        self.capture = Capture(state, loading=False)
        self.flat = flatten(self.capture)
        self.tensors = [held for held in self.flat.entries.values() if isinstance(held, HeldTensor)]
        types = {held.type for held in self.flat.entries.values() if isinstance(held, HeldBranch)}
        self.features = [feature for name, feature in tree.COMPOSITES.items() if name in types]
        self._heads = {key: hash_head(held) for key, held in self.flat.entries.items() if isinstance(held, HeldUnsaved)}
        self._twins: dict[str, str] = {}
        self.fence = Fence(piece for held in self.tensors for piece in held.pieces)

    def drop_tensors(self) -> None:
        """Drop references to the caller's tensors, so that none outlives its copy. Python's collector may be off."""
        for held in (*self.tensors, *self.capture.tensors):
            held.obj, held.pieces = None, []
        self.flat.entries.clear()
        vars(self.capture).clear()
        self.capture.tensors = []

    @gc_pause.paused()
    def encode(self, alone: bool) -> EncodedPlan:
        flat, ties = self.flat, Ties()
        self._twins = ties.twins
        structure: Structure = {}
        cuts: dict[object, tuple[int, Cut]] = {}
        is_sparse = 2 * sum([not held.pieces for held in self.tensors]) > len(self.tensors)
        filled: list[tuple[HeldTensor, str]] = []
        contents: Contents = []
        known: dict[int, int] = {}  # by identity: by content, the structure would differ between ranks
        loose: list[tuple[int, HeldTensor]] = []
        for key, held in flat.entries.items():
            if key in flat.own:
                if key in flat.rank_local:
                    structure[key] = plans.RankLocalItem(flat.rank_local[key])
            elif is_sparse and isinstance(held, HeldTensor) and held.rule == Rule.STRICT:
                cut = cuts.setdefault(held.cut.shape, (len(cuts), Cut(held.cut.shape, ())))[0]
                structure[key] = plans.TensorItem(held.dtype, cut, held.rule, -1, UNKNOWN_TIE, held.numpy)
                if held.pieces:
                    filled.append((held, ties.name(held)))
            elif isinstance(held, HeldTensor):
                content = -1
                if held.rule != Rule.STRICT:
                    content = len(contents)
                    contents.append(HASHED + _encode(held.cut.shape))
                    loose.append((content, held))
                cut = cuts.setdefault(id(held.cut), (len(cuts), held.cut))[0]
                structure[key] = plans.TensorItem(held.dtype, cut, held.rule, content, ties.name(held), held.numpy)
            elif isinstance(held, HeldValue):
                data = held.encoded
                if known.setdefault(id(data), len(contents)) == len(contents):
                    contents.append(data if len(data) <= _SMALL_VALUE else HASHED + xxhash.xxh3_128_digest(data))
                structure[key] = plans.ValueItem(known[id(data)])
            elif isinstance(held, HeldBranch):
                structure[key] = plans.BranchItem(held.type, held.detail)
            else:
                structure[key] = plans.UnsavedItem(self._heads[key])
        overlay: Overlay = {}
        for held, tie in filled:
            cut = cuts.setdefault(id(held.cut), (len(cuts), held.cut))[0]
            overlay[held.key] = plans.TensorItem(held.dtype, cut, held.rule, -1, tie, held.numpy)
        if not alone:
            pieces = [(content, piece) for content, held in loose for piece in held.pieces]
            for (content, _), digest in zip(pieces, digests([p for _, p in pieces], self.fence), strict=True):
                contents[content] += digest
        return EncodedPlan(*map(_encode, (structure, [cut for _, cut in cuts.values()], contents, overlay)))

    @gc_pause.paused()
    def writes(
        self, encoded_assignments: bytes, encoded_indexes: bytes, rank: int, finite: bool = False
    ) -> LocalWrites:
        """Return what this rank writes. With `finite`, weights and optimizer state are marked to be checked."""
        checked = weights_of(self.capture, self.tensors, self._twins) if finite else {}
        assignments = msgspec.msgpack.decode(encoded_assignments, type=Assignments)
        replica_indexes = msgspec.msgpack.decode(encoded_indexes, type=ReplicaIndexes)
        writes = LocalWrites()
        tasks: dict[tuple[int, int, int], list[_Task]] = {}  # most tensors have one of a few assignments
        for key, held in self.flat.entries.items():
            assignment = assignments.tensors.get(key)
            if assignment is not None:
                assert isinstance(held, HeldTensor)
                kind = assignment.group, assignment.turn, assignment.split
                if kind not in tasks:
                    tasks[kind] = _tasks(held.cut.boxes, replica_indexes.get(assignment.group, ()), assignment)
                finite_as = checked.get(key, "")
                for number, replica_index, chunk, suffix, numel, index in tasks[kind]:
                    piece = held.pieces[number]
                    if replica_index.compare and held.rule == Rule.STRICT:
                        writes.compared.setdefault((assignment.group, replica_index.box), {})[key] = piece
                    if chunk is not None:
                        data = piece if index is None else piece.detach()[index]
                        size = numel * ITEMSIZE[held.dtype]
                        writes.items.append(WriteItem(key, chunk, key + suffix, held.dtype, size, data, finite_as))
            elif isinstance(held, HeldValue) and assignments.values.get(key) == rank:
                writes.items.append(WriteItem.of_value(key, held.encoded))
        if assignments.rank_local:
            self._add_rank_tree(writes, set(assignments.rank_local), rank, checked)
        return writes

    def _add_rank_tree(self, writes: LocalWrites, roots: set[str], rank: int, checked: dict[str, str]) -> None:
        local = RankTree([], {})
        for key, held in self.flat.entries.items():
            if key in roots or (key and keys.parent(key) in local.tree):
                if isinstance(held, HeldValue) and len(held.encoded) > _SMALL_OWN_VALUE:
                    local.tree[key] = tree.Value(rank=rank)
                    writes.items.append(WriteItem.of_value(key, held.encoded))
                else:
                    local.tree[key] = self._rank_node(held, local, rank)
                if isinstance(held, HeldTensor) and held.pieces:
                    box, piece = held.cut.boxes[0], held.pieces[0]
                    item = WriteItem.of_box(key, box, held.dtype, piece.nbytes, piece)
                    writes.items.append(item._replace(finite_as=checked.get(key, "")))
        writes.items.append(WriteItem.of_rank_tree(msgspec.json.encode(local)))

    def _rank_node(self, held: Entry, local: RankTree, rank: int) -> tree.Node:
        if isinstance(held, HeldTensor):
            return tree.Tensor(held.dtype, held.cut.shape, rank=rank, numpy=held.numpy)
        if isinstance(held, HeldValue):
            local.values.append(msgspec.Raw(held.encoded))
            return tree.Value(len(local.values) - 1)
        if isinstance(held, HeldBranch):
            return tree.Branch(held.type, held.detail)
        return tree.Unsaved(self._heads[held.key])


class _Task(NamedTuple):
    """What an assignment means for one of a rank's boxes."""

    number: int
    replica_index: ReplicaIndex
    chunk: Box | None = None  # the part to write
    suffix: str = ""
    numel: int = 0
    within: tuple[slice, ...] | None = None  # unless it is the whole box


def _tasks(boxes: Sequence[Box], replica_indexes: Sequence[ReplicaIndex], assignment: Assignment) -> list[_Task]:
    tasks = []
    for number, (box, replica_index) in enumerate(zip(boxes, replica_indexes, strict=True)):
        chunk = tree.chunk_of(box, replica_index.index, replica_index.holders, assignment.turn, assignment.split)
        if chunk is None:
            tasks.append(_Task(number, replica_index))
        else:
            within = None if chunk is box else chunk.within(box)
            tasks.append(_Task(number, replica_index, chunk, str(chunk), chunk.numel, within))
    return tasks
