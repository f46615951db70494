"""The coordinator's plan for a save: check the cover of every tensor, and choose who writes what.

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

from shardkeep._errors import StateError, name_ranks
from shardkeep._plan import keys
from shardkeep._plan.boxes import Box, Shape
from shardkeep._plan.dtypes import ITEMSIZE
from shardkeep._plan.offer import (
    HASHED,
    UNKNOWN_TIE,
    BranchItem,
    Cut,
    Duty,
    Orders,
    Seat,
    Seats,
    TensorItem,
    UnsavedItem,
    ValueItem,
)
from shardkeep._plan.tiling import Tiling
from shardkeep._plan.tree import Branch, Layout, RankLocal, Reason, Tensor, Tree, Unsaved, Value, as_ranges
from shardkeep._plan.union import DIFFER_ADVICE, Cohort, Holders, Union, ranks_of

_SMALLEST_PART = 4 << 20  # smaller requests waste the device
_FEW_REPLICAS = 16
_INLINE_VALUES = 4 << 20  # the manifest's budget for Python values
_ALONE = Seat(0, 0, 1, False)  # with nobody to compare with, the box's number does not matter
_UNPLACED = Value()  # keeps a value's position in the tree


@dataclass(eq=False)
class _Group:
    index: int
    layout: Layout
    with_data: set[Cohort]
    replicas: int  # the most holders of any box
    largest: int  # elements in the largest box
    crew: int  # groups with the same holders take turns together
    layout_index: int | None = None


@dataclass
class Plan:
    tree: Tree = field(default_factory=dict)
    layouts: list[Layout] = field(default_factory=list)
    values: list[bytes] = field(default_factory=list)
    orders: dict[Cohort, Orders] = field(default_factory=dict)
    seats: dict[int, Seats] = field(default_factory=dict)
    rank_local: dict[str, Reason] = field(default_factory=dict)
    union: Union | None = field(default=None, compare=False, repr=False)


class _Column(NamedTuple):
    """One entry of the geometry, over the ranks of a cohort."""

    shapes: dict[Shape, int]  # each with the first rank that gave it
    cuts: list[tuple[int, Cut]]  # of the ranks that hold something


def plan_save(cohorts: list[Cohort], overlays: Iterable[Cohort] = (), earlier: Plan | None = None) -> Plan:
    """Plan a save, or raise a `StateError` that names the key at fault.

    `earlier` is a plan for these very cohorts, from when they had other facts. Its tensors are planned again only
    if the facts change what the ranks keep for themselves. Otherwise the new plan has its very `seats`.
    """
    union = earlier.union.again() if earlier and earlier.union else Union(cohorts)
    if earlier is not None and earlier.rank_local == union.rank_local:
        orders = {cohort: Orders(old.duties, old.rank_local, {}) for cohort, old in earlier.orders.items()}
        plan = Plan(dict(earlier.tree), earlier.layouts, [], orders, earlier.seats, earlier.rank_local)
    else:
        plan = _Planner(cohorts, overlays, union).plan
    plan.union = union
    _place_values(plan, union)
    return plan


def _place_values(plan: Plan, union: Union) -> None:
    numbers: dict[bytes, int] = {}
    inline_bytes = 0
    for key, holders in union.holders.items():
        cohort, item = holders[0]
        if not isinstance(item, ValueItem) or key in union.rank_local:
            continue
        fact = cohort.facts[0][item.fact]
        if fact not in numbers and not fact.startswith(HASHED) and inline_bytes < _INLINE_VALUES:
            numbers[fact] = len(plan.values)
            plan.values.append(fact)
            inline_bytes += len(fact)
        if fact in numbers:
            plan.tree[key] = Value(numbers[fact])
        else:
            plan.orders[cohort].values[key] = cohort.ranks[0]
            plan.tree[key] = Value(rank=cohort.ranks[0])


@lru_cache(maxsize=16)
def _alone(boxes: int) -> list[Seat]:
    return [_ALONE] * boxes


class _Planner:
    def __init__(self, cohorts: list[Cohort], overlays: Iterable[Cohort], union: Union) -> None:
        self.plan = Plan(
            orders={cohort: Orders({}, [], {}) for cohort in cohorts},
            seats={rank: {} for cohort in cohorts for rank in cohort.ranks},
            rank_local=union.rank_local,
        )
        self._groups: dict[tuple[tuple[Cohort, int], ...], _Group] = {}
        self._columns: dict[tuple[Cohort, int], _Column] = {}
        self._crews: dict[frozenset[tuple[int, ...]], int] = {}
        self._stored: dict[str, tuple[_Group, TensorItem]] = {}
        self._union = union
        filled: dict[str, Holders] = {}
        for overlay in overlays:
            for key, item in overlay.outline.items():
                filled.setdefault(key, []).append((overlay, item))
        tree = self.plan.tree
        for key, holders in union.holders.items():
            item = holders[0][1]
            if key in union.rank_local:
                tree[key] = RankLocal(union.rank_local[key], as_ranges(ranks_of(holders)))
                for cohort, _ in holders:
                    self.plan.orders[cohort].rank_local.append(key)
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
        signature = tuple([(cohort, held.cut) for cohort, held in holders])  # type: ignore[union-attr]
        group = self._groups.get(signature) or self._new_group(key, signature)
        twin = self._agreed_tie(item, group, holders) if item.tie else None
        if twin is None:
            self._stored[key] = group, item
        return Tensor(item.dtype, group.layout.shape, same_as=twin, numpy=item.numpy)

    def _agreed_tie(self, item: TensorItem, group: _Group, holders: Holders) -> str | None:
        ties = {held.tie for cohort, held in holders if cohort in group.with_data}  # type: ignore[union-attr]
        ties.discard(UNKNOWN_TIE)
        if len(ties) != 1 or (twin := ties.pop()) not in self._stored:
            return None
        twin_group, twin_item = self._stored[twin]
        return twin if twin_group.layout.shape == group.layout.shape and twin_item.dtype == item.dtype else None

    def _column(self, cohort: Cohort, index: int) -> _Column:
        if (cohort, index) not in self._columns:
            cuts = list(zip(cohort.ranks, map(itemgetter(index), cohort.geometries), strict=True))
            shapes = {cut.shape: rank for rank, cut in reversed(cuts)}
            self._columns[cohort, index] = _Column(shapes, [each for each in cuts if each[1].boxes])
        return self._columns[cohort, index]

    def _new_group(self, key: str, signature: tuple[tuple[Cohort, int], ...]) -> _Group:
        columns = [self._column(cohort, index) for cohort, index in signature]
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
        boxes, holders = self._seat(index, cuts)
        offsets, shapes = [box.offset for box in boxes], [box.shape for box in boxes]
        if fault := Tiling(shape, offsets, shapes).fault():
            ranks = sorted({rank for cohort, _ in signature for rank in cohort.ranks})
            raise StateError(
                f"The shards of {keys.show(key)} (shape {list(shape)}, held by {name_ranks(ranks)}) have {fault}. "
                "Check each shard's offset and size."
            )
        group = self._groups[signature] = _Group(
            index=index,
            layout=Layout(shape, offsets, shapes, holders),
            with_data={cohort for (cohort, _), column in zip(signature, columns, strict=True) if column.cuts},
            replicas=max(map(len, holders), default=1),
            largest=max(map(prod, shapes), default=0),
            crew=self._crews.setdefault(frozenset(holders), len(self._crews)),
        )
        return group

    def _seat(self, group: int, cuts: list[tuple[int, Cut]]) -> tuple[list[Box], list[tuple[int, ...]]]:
        """Give each rank its seats. Returns the distinct boxes, and the holders of each."""
        seats = self.plan.seats
        boxes = [box for _, cut in cuts for box in cut.boxes]
        if len(set(boxes)) == len(boxes):
            for rank, cut in cuts:
                seats[rank][group] = _alone(len(cut.boxes))
            return boxes, [(rank,) for rank, cut in cuts for _ in cut.boxes]
        tables: dict[Box, list[tuple[int, int, int]]] = {}  # each holder's rank, family and number for the box
        for rank, cut in cuts:
            seats[rank][group] = [_ALONE] * len(cut.boxes)
            for position, box in enumerate(cut.boxes):
                tables.setdefault(box, []).append((rank, cut.family, position))
        for number, table in enumerate(tables.values()):
            compare = len({family or -1 - rank for rank, family, _ in table}) > 1
            for seat, (rank, _, position) in enumerate(table):
                seats[rank][group][position] = Seat(number, seat, len(table), compare)
        return list(tables), [tuple([each[0] for each in table]) for table in tables.values()]

    def _choose_writers(self) -> None:
        """Deal the replicated tensors out to their holders, largest first, going round the table."""
        crews: dict[int, list[tuple[int, str]]] = {}
        for key, (group, item) in self._stored.items():
            if group.replicas == 1:
                self._assign(key, 0, 1)
            else:
                crews.setdefault(group.crew, []).append((group.largest * ITEMSIZE[item.dtype], key))
        for tensors in crews.values():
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
        duty = Duty(group.index, turn, split)
        for cohort, _ in self._union.holders[key]:
            self.plan.orders[cohort].duties[key] = duty
