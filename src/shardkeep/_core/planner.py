"""Rank 0's global plan for a save: check the cover of every tensor, and choose who writes what.

Tensors that are cut alike on the same ranks form a group, and geometry is worked out once a group. The cost is
tensors + the boxes of all groups, not tensors x ranks.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from operator import itemgetter
from typing import NamedTuple

from shardkeep._core import keys
from shardkeep._core.boxes import Box, Shape
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._core.plans import (
    HASHED,
    UNKNOWN_TIE,
    Assignment,
    Assignments,
    BranchItem,
    Cut,
    ReplicaIndex,
    ReplicaIndexes,
    TensorItem,
    UnsavedItem,
    ValueItem,
)
from shardkeep._core.tiling import Tiling
from shardkeep._core.tree import Branch, Layout, RankLocal, Reason, Tensor, Tree, Unsaved, Value, as_ranges
from shardkeep._core.union import DIFFER_ADVICE, Holders, RankGroup, Union, ranks_of
from shardkeep._errors import StateError, name_ranks

_SMALLEST_PART = 4 << 20  # smaller requests waste the device
_FEW_REPLICAS = 16
_INLINE_VALUES = 4 << 20  # the manifest's budget for Python values
_ALONE = ReplicaIndex(0, 0, 1, False)  # with nobody to compare with, the box's number does not matter
_UNPLACED = Value()  # keeps a value's position in the tree


@dataclass(eq=False)
class _Group:
    index: int
    layout: Layout
    with_data: set[RankGroup]
    replicas: int  # the most holders of any box
    largest: int  # elements in the largest box
    replica_group: int  # groups with the same holders are balanced together
    layout_index: int | None = None


@dataclass
class Plan:
    tree: Tree = field(default_factory=dict)
    layouts: list[Layout] = field(default_factory=list)
    values: list[bytes] = field(default_factory=list)
    assignments: dict[RankGroup, Assignments] = field(default_factory=dict)
    replica_indexes: dict[int, ReplicaIndexes] = field(default_factory=dict)
    rank_local: dict[str, Reason] = field(default_factory=dict)
    union: Union | None = field(default=None, compare=False, repr=False)


class _Column(NamedTuple):
    """One entry of the geometry, over the ranks of a `RankGroup`."""

    shapes: dict[Shape, int]  # each with the first rank that sent it
    cuts: list[tuple[int, Cut]]  # of the ranks that hold something


def plan_save(rank_groups: list[RankGroup], overlays: Iterable[RankGroup] = (), earlier: Plan | None = None) -> Plan:
    """Plan a save, or raise a `StateError` that names the key at fault.

    `earlier` is a plan for the same `rank_groups`, from when they had other contents. Its tensors are planned again
    only if the contents change which subtrees are kept per rank. Otherwise the new plan shares its `replica_indexes`
    object.
    """
    union = earlier.union.again() if earlier and earlier.union else Union(rank_groups)
    if earlier is not None and earlier.rank_local == union.rank_local:
        assignments = {
            rank_group: Assignments(old.tensors, old.rank_local, {}) for rank_group, old in earlier.assignments.items()
        }
        plan = Plan(dict(earlier.tree), earlier.layouts, [], assignments, earlier.replica_indexes, earlier.rank_local)
    else:
        plan = _Planner(rank_groups, overlays, union).plan
    plan.union = union
    _place_values(plan, union)
    return plan


def _place_values(plan: Plan, union: Union) -> None:
    numbers: dict[bytes, int] = {}
    inline_bytes = 0
    for key, holders in union.holders.items():
        rank_group, item = holders[0]
        if not isinstance(item, ValueItem) or key in union.rank_local:
            continue
        content = rank_group.contents[0][item.content]
        if content not in numbers and not content.startswith(HASHED) and inline_bytes < _INLINE_VALUES:
            numbers[content] = len(plan.values)
            plan.values.append(content)
            inline_bytes += len(content)
        if content in numbers:
            plan.tree[key] = Value(numbers[content])
        else:
            plan.assignments[rank_group].values[key] = rank_group.ranks[0]
            plan.tree[key] = Value(rank=rank_group.ranks[0])


@lru_cache(maxsize=16)
def _alone(boxes: int) -> list[ReplicaIndex]:
    return [_ALONE] * boxes


class _Planner:
    def __init__(self, rank_groups: list[RankGroup], overlays: Iterable[RankGroup], union: Union) -> None:
        self.plan = Plan(
            assignments={rank_group: Assignments({}, [], {}) for rank_group in rank_groups},
            replica_indexes={rank: {} for rank_group in rank_groups for rank in rank_group.ranks},
            rank_local=union.rank_local,
        )
        self._groups: dict[tuple[tuple[RankGroup, int], ...], _Group] = {}
        self._columns: dict[tuple[RankGroup, int], _Column] = {}
        self._replica_groups: dict[frozenset[tuple[int, ...]], int] = {}
        self._stored: dict[str, tuple[_Group, TensorItem]] = {}
        self._union = union
        filled: dict[str, Holders] = {}
        for overlay in overlays:
            for key, item in overlay.structure.items():
                filled.setdefault(key, []).append((overlay, item))
        tree = self.plan.tree
        for key, holders in union.holders.items():
            item = holders[0][1]
            if key in union.rank_local:
                tree[key] = RankLocal(union.rank_local[key], as_ranges(ranks_of(holders)))
                for rank_group, _ in holders:
                    self.plan.assignments[rank_group].rank_local.append(key)
            elif isinstance(item, TensorItem):
                tree[key] = self._tensor(key, item, holders + filled[key] if key in filled else holders)
            elif isinstance(item, ValueItem):
                tree[key] = _UNPLACED
            elif isinstance(item, UnsavedItem):
                tree[key] = Unsaved(item.hash)
            else:
                assert isinstance(item, BranchItem)
                tree[key] = Branch(item.type, item.detail)
        self._choose_writers()

    def _tensor(self, key: str, item: TensorItem, holders: Holders) -> Tensor:
        signature = tuple([(rank_group, held.cut) for rank_group, held in holders])  # type: ignore[union-attr]
        group = self._groups.get(signature) or self._new_group(key, signature)
        twin = self._agreed_tie(item, group, holders) if item.tie else None
        if twin is None:
            self._stored[key] = group, item
        return Tensor(item.dtype, group.layout.shape, same_as=twin, numpy=item.numpy)

    def _agreed_tie(self, item: TensorItem, group: _Group, holders: Holders) -> str | None:
        ties = {held.tie for rank_group, held in holders if rank_group in group.with_data}  # type: ignore[union-attr]
        ties.discard(UNKNOWN_TIE)
        if len(ties) != 1 or (twin := ties.pop()) not in self._stored:
            return None
        twin_group, twin_item = self._stored[twin]
        return twin if twin_group.layout.shape == group.layout.shape and twin_item.dtype == item.dtype else None

    def _column(self, rank_group: RankGroup, index: int) -> _Column:
        if (rank_group, index) not in self._columns:
            cuts = list(zip(rank_group.ranks, map(itemgetter(index), rank_group.geometries), strict=True))
            shapes = {cut.shape: rank for rank, cut in reversed(cuts)}
            self._columns[rank_group, index] = _Column(shapes, [each for each in cuts if each[1].boxes])
        return self._columns[rank_group, index]

    def _new_group(self, key: str, signature: tuple[tuple[RankGroup, int], ...]) -> _Group:
        columns = [self._column(rank_group, index) for rank_group, index in signature]
        (first, shape), *others = sorted((rank, shape) for column in columns for shape, rank in column.shapes.items())
        for rank, other in others:
            if other != shape:
                raise StateError(
                    f"{keys.show(key)} has shape {list(shape)} on rank {first} and {list(other)} on rank {rank}. "
                    f"{DIFFER_ADVICE}",
                    ranks=[first, rank],
                )
        cuts = sorted([each for column in columns for each in column.cuts], key=itemgetter(0))
        index = len(self._groups)
        boxes, holders = self._number_replicas(index, cuts)
        offsets, shapes = [box.offset for box in boxes], [box.shape for box in boxes]
        if fault := Tiling(shape, offsets, shapes).fault():
            ranks = sorted({rank for rank_group, _ in signature for rank in rank_group.ranks})
            raise StateError(
                f"The shards of {keys.show(key)} (shape {list(shape)}, held by {name_ranks(ranks)}) have {fault}. "
                "Check each shard's offset and size."
            )
        group = self._groups[signature] = _Group(
            index=index,
            layout=Layout(shape, offsets, shapes, holders),
            with_data={rank_group for (rank_group, _), column in zip(signature, columns, strict=True) if column.cuts},
            replicas=max(map(len, holders), default=1),
            largest=max(map(prod, shapes), default=0),
            replica_group=self._replica_groups.setdefault(frozenset(holders), len(self._replica_groups)),
        )
        return group

    def _number_replicas(self, group: int, cuts: list[tuple[int, Cut]]) -> tuple[list[Box], list[tuple[int, ...]]]:
        """Fill in each rank's replica indexes for a group. Return the distinct boxes, and the holders of each."""
        replica_indexes = self.plan.replica_indexes
        boxes = [box for _, cut in cuts for box in cut.boxes]
        if len(set(boxes)) == len(boxes):
            for rank, cut in cuts:
                replica_indexes[rank][group] = _alone(len(cut.boxes))
            return boxes, [(rank,) for rank, cut in cuts for _ in cut.boxes]
        tables: dict[Box, list[tuple[int, int, int]]] = {}  # each holder's rank, family and number for the box
        for rank, cut in cuts:
            replica_indexes[rank][group] = [_ALONE] * len(cut.boxes)
            for position, box in enumerate(cut.boxes):
                tables.setdefault(box, []).append((rank, cut.family, position))
        for number, table in enumerate(tables.values()):
            compare = len({family or -1 - rank for rank, family, _ in table}) > 1
            for replica_index, (rank, _, position) in enumerate(table):
                replica_indexes[rank][group][position] = ReplicaIndex(number, replica_index, len(table), compare)
        return list(tables), [tuple([each[0] for each in table]) for table in tables.values()]

    def _choose_writers(self) -> None:
        """Assign writers to all tensors. Replicated tensors are spread evenly over their holders, largest first."""
        replica_groups: dict[int, list[tuple[int, str]]] = {}
        for key, (group, item) in self._stored.items():
            if group.replicas == 1:
                self._assign(key, 0, 1)
            else:
                replica_groups.setdefault(group.replica_group, []).append((group.largest * ITEMSIZE[item.dtype], key))
        for tensors in replica_groups.values():
            tensors.sort(key=lambda tensor: -tensor[0])
            self._deal(tensors, self._stored[tensors[0][1]][0].replicas)

    def _deal(self, tensors: list[tuple[int, str]], replicas: int) -> None:
        loads = [0] * replicas
        turn = 0
        smallest = _SMALLEST_PART
        if replicas > _FEW_REPLICAS:  # shares differ by up to one part, so a share needs many parts
            share = sum(size for size, _ in tensors) // replicas
            smallest = max(_SMALLEST_PART // 4, min(smallest, share // 24))
        for size, key in tensors:
            shape = self._stored[key][0].layout.shapes[0]
            split = max(1, min(replicas, size // smallest, next((n for n in shape if n > 1), 1)))
            if split == 1 and replicas <= 1024:  # beyond that the search costs more than the balance gains
                turn = loads.index(min(loads))
            self._assign(key, turn, split)
            if split < replicas:
                for _ in range(split):
                    loads[turn] += size // split
                    turn = (turn + 1) % replicas

    def _assign(self, key: str, turn: int, split: int) -> None:
        group, item = self._stored[key]
        layout = group.layout
        if len(layout.holders) > 1 or split > 1:
            if group.layout_index is None:
                group.layout_index = len(self.plan.layouts)
                self.plan.layouts.append(layout)
            self.plan.tree[key] = Tensor(item.dtype, layout.shape, group.layout_index, turn, split, numpy=item.numpy)
        elif layout.holders:
            self.plan.tree[key] = Tensor(item.dtype, layout.shape, rank=layout.holders[0][turn], numpy=item.numpy)
        assignment = Assignment(group.index, turn, split)
        for rank_group, _ in self._union.holders[key]:
            self.plan.assignments[rank_group].tensors[key] = assignment
