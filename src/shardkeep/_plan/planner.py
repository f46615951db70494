"""The coordinator's plan for a save: check the cover of every tensor, and choose who writes what.

Tensors that are cut alike on the same ranks form a group, and geometry is worked out once a group. The cost is
tensors + groups x ranks, not tensors x ranks.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from shardkeep._errors import StateError, name_ranks
from shardkeep._plan import keys
from shardkeep._plan.boxes import Box, cover_fault
from shardkeep._plan.dtypes import ITEMSIZE
from shardkeep._plan.offer import (
    HASHED,
    UNKNOWN_TIE,
    BranchItem,
    Duty,
    Orders,
    Seat,
    Seats,
    TensorItem,
    UnsavedItem,
    ValueItem,
)
from shardkeep._plan.tree import Branch, Layout, RankLocal, Tensor, Tree, Unsaved, Value, as_ranges
from shardkeep._plan.union import DIFFER_ADVICE, Cohort, Holders, Union, ranks_of

_SMALLEST_PART = 4 << 20  # smaller requests waste the device
_INLINE_VALUES = 4 << 20  # the manifest's budget for Python values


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


def plan_save(cohorts: list[Cohort]) -> Plan:
    """Plan a save, or raise a `StateError` that names the key at fault."""
    return _Planner(cohorts).plan


class _Planner:
    def __init__(self, cohorts: list[Cohort]) -> None:
        self.plan = Plan(
            orders={cohort: Orders({}, [], {}) for cohort in cohorts},
            seats={rank: {} for cohort in cohorts for rank in cohort.ranks},
        )
        self._groups: dict[tuple[tuple[Cohort, int], ...], _Group] = {}
        self._crews: dict[frozenset[tuple[int, ...]], int] = {}
        self._values: dict[bytes, int] = {}
        self._inline_bytes = 0
        self._stored: dict[str, tuple[_Group, TensorItem]] = {}
        self._union = union = Union(cohorts)
        tree = self.plan.tree
        for key, holders in union.holders.items():
            item = holders[0][1]
            if key in union.rank_local:
                tree[key] = RankLocal(union.rank_local[key], as_ranges(ranks_of(holders)))
                for cohort, _ in holders:
                    self.plan.orders[cohort].rank_local.append(key)
            elif isinstance(item, TensorItem):
                tree[key] = self._tensor(key, item, holders)
            elif isinstance(item, ValueItem):
                tree[key] = self._value(key, item, holders[0][0])
            elif isinstance(item, UnsavedItem):
                tree[key] = Unsaved(item.hash)
            else:
                assert isinstance(item, BranchItem)
                tree[key] = Branch(item.type, item.detail)
        self._choose_writers()

    def _value(self, key: str, item: ValueItem, cohort: Cohort) -> Value:
        fact = cohort.facts[0][item.fact]
        if fact not in self._values and not fact.startswith(HASHED) and self._inline_bytes < _INLINE_VALUES:
            self._values[fact] = len(self.plan.values)
            self.plan.values.append(fact)
            self._inline_bytes += len(fact)
        if fact in self._values:
            return Value(self._values[fact])
        self.plan.orders[cohort].values[key] = cohort.ranks[0]
        return Value(rank=cohort.ranks[0])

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

    def _new_group(self, key: str, signature: tuple[tuple[Cohort, int], ...]) -> _Group:
        cuts = sorted(
            (rank, geometry[cut], cohort)
            for cohort, cut in signature
            for rank, geometry in zip(cohort.ranks, cohort.geometries, strict=True)
        )
        shape = cuts[0][1].shape
        holders: dict[Box, list[int]] = {}
        families: dict[Box, set[int]] = {}
        for rank, cut, _ in cuts:
            if cut.shape != shape:
                raise StateError(
                    f"{keys.show(key)} has shape {list(shape)} on rank {cuts[0][0]} and {list(cut.shape)} on rank "
                    f"{rank}. {DIFFER_ADVICE}",
                    ranks=[cuts[0][0], rank],
                )
            for box in cut.boxes:
                holders.setdefault(box, []).append(rank)
                families.setdefault(box, set()).add(cut.family or -1 - rank)
        fault = cover_fault(shape, list(holders))
        if fault:
            raise StateError(
                f"The shards of {keys.show(key)} (shape {list(shape)}, held by "
                f"{name_ranks(rank for rank, _, _ in cuts)}) have {fault}. Check each shard's offset and size."
            )
        layout = Layout(shape, [b.offset for b in holders], [b.shape for b in holders], [*map(tuple, holders.values())])
        group = self._groups[signature] = _Group(
            index=len(self._groups),
            layout=layout,
            with_data={cohort for _, cut, cohort in cuts if cut.boxes},
            replicas=max(map(len, layout.holders), default=1),
            largest=max((box.numel for box in holders), default=0),
            crew=self._crews.setdefault(frozenset(layout.holders), len(self._crews)),
        )
        numbers = {box: number for number, box in enumerate(holders)}
        taken = dict.fromkeys(holders, 0)
        for rank, cut, _ in cuts:
            seats = self.plan.seats[rank][group.index] = []
            for box in cut.boxes:
                seats.append(Seat(numbers[box], taken[box], len(holders[box]), len(families[box]) > 1))
                taken[box] += 1
        return group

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

    def _deal(self, tensors: Iterable[tuple[int, str]], replicas: int) -> None:
        loads = [0] * replicas
        turn = 0
        for size, key in tensors:
            shape = self._stored[key][0].layout.shapes[0]
            split = max(1, min(replicas, size // _SMALLEST_PART, next((n for n in shape if n > 1), 1)))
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
