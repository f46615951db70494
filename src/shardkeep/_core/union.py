"""Join the ranks' structures into one tree, and find what each rank must keep for itself."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

from shardkeep._core import keys
from shardkeep._core.plans import (
    BranchItem,
    Contents,
    Geometry,
    PlanItem,
    RankLocalItem,
    Rule,
    Structure,
    TensorItem,
    UnsavedItem,
    ValueItem,
)
from shardkeep._core.tree import SEQUENCES, Reason
from shardkeep._errors import StateError, name_ranks

DIFFER_ADVICE = (
    "If these are parts of one tensor, wrap each in Shard; if every rank has its own, wrap it in PerRank; "
    "if they belong to different pipeline stages, give the stages distinct names."
)
_QUANTIZED_ADVICE = "All shards of a tensor must be of one class. Use a number of ranks that divides it evenly."


@dataclass(eq=False)
class RankGroup:
    """The ranks that sent one structure, or one overlay."""

    structure: Structure
    ranks: list[int] = field(default_factory=list)
    geometries: list[Geometry] = field(default_factory=list)
    contents: list[Contents] = field(default_factory=list)  # the distinct ones


Holders = list[tuple[RankGroup, PlanItem]]


def ranks_of(holders: Holders) -> list[int]:
    return sorted(rank for rank_group, _ in holders for rank in rank_group.ranks)


class Union:
    """Every key with its holders, and the roots of the subtrees that are kept per rank."""

    def __init__(self, rank_groups: list[RankGroup]) -> None:
        self._all: dict[str, Holders] = {}
        for rank_group in rank_groups:
            for key, item in rank_group.structure.items():
                self._all.setdefault(key, []).append((rank_group, item))
        self._children: dict[RankGroup, dict[str, list[str]]] = {}
        self._strict: set[str] | None = None
        self._open = list(self._all)  # the keys that are kept apart, or that other contents could set apart
        self._judge()

    def again(self) -> Union:
        """Return the union of the same rank groups with new contents. It skips the holders of strict tensors."""
        union = copy.copy(self)
        union._judge()
        return union

    def _judge(self) -> None:
        self.holders = self._all
        self.rank_local: dict[str, Reason] = {}
        self._varying: dict[tuple[RankGroup, int], bool] = {}
        judged, self._open = self._open, []
        for key in judged:
            holders = self.holders[key]
            reason = self._reason_to_keep_apart(key, holders)
            if reason:
                root = self._whole_object(key)
                self.rank_local.setdefault(root, reason if root == key else "value")
            first = holders[0][1]
            if reason or (isinstance(first, ValueItem | TensorItem) and first.content >= 0):
                self._open.append(key)
        if self.rank_local:
            roots = self.rank_local
            self.holders = {
                key: holders
                for key, holders in self.holders.items()
                if not any(ancestor in roots for ancestor in keys.lineage(keys.parent(key)))
            }
            self.rank_local = {key: reason for key, reason in roots.items() if key in self.holders}

    def _reason_to_keep_apart(self, key: str, holders: Holders) -> Reason | None:
        first = holders[0][1]
        if len(holders) > 1 and any(not _same_kind(first, item) for _, item in holders):
            if self._holds_strict(key):
                kinds = "; ".join(
                    f"{_describe(item)} on {name_ranks(rank_group.ranks)}" for rank_group, item in holders[:4]
                )
                is_quantized = any(getattr(item, "type", "") == "subclass" for _, item in holders)
                advice = _QUANTIZED_ADVICE if is_quantized else DIFFER_ADVICE
                raise StateError(f"{keys.show(key)} is {kinds}. {advice}", ranks=ranks_of(holders))
            return "buffer" if isinstance(first, TensorItem) and first.rule == Rule.BUFFER else "value"
        if isinstance(first, RankLocalItem):
            return first.reason
        is_ordered = isinstance(first, BranchItem) and first.type == "ordered_dict"
        if is_ordered and len(holders) > 1 and not self._holds_strict(key) and self._order_differs(key, holders):
            return "value"
        siblings = self.holders[keys.parent(key)]
        parent = siblings[0][1]
        in_list = isinstance(parent, BranchItem) and parent.type in SEQUENCES
        if in_list and len(holders) != len(siblings) and self._whole_object(key) != key:
            return "value"  # an object's list is longer on some ranks
        if isinstance(first, TensorItem) and first.rule != Rule.STRICT and self._differs(holders):
            return "buffer" if first.rule == Rule.BUFFER else "value"
        if isinstance(first, ValueItem):
            if self._differs(holders):
                return "value"
            # Entries that only some holders of a data loader have are theirs alone, not parts of a union.
            root = self._whole_object(key)
            if root != key and len(holders) != len(self.holders[root]):
                return "value"
        return None

    def _differs(self, holders: Holders) -> bool:
        seen = set()
        for rank_group, item in holders:
            assert isinstance(item, ValueItem | TensorItem)
            if (rank_group, item.content) not in self._varying:
                self._varying[rank_group, item.content] = (
                    len({contents[item.content] for contents in rank_group.contents}) > 1
                )
            if self._varying[rank_group, item.content]:
                return True
            seen.add(rank_group.contents[0][item.content])
        return len(seen) > 1

    def _order_differs(self, key: str, holders: Holders) -> bool:
        """Whether two ranks have the same entries in another order, as in a cache of what each used last."""
        orderings = set()
        for rank_group, _ in holders:
            if rank_group not in self._children:
                self._children[rank_group] = {}
                for child in rank_group.structure:
                    self._children[rank_group].setdefault(keys.parent(child), []).append(child)
            orderings.add(tuple(self._children[rank_group].get(key, ())))
        return len(orderings) > len(set(map(frozenset, orderings)))

    def _whole_object(self, key: str) -> str:
        """The outermost object around `key` that may be kept per rank as a whole, or else `key`.

        An object's fields belong together: one rank's cursor must not be restored beside another's buffer.
        """
        if isinstance(self.holders[key][0][1], RankLocalItem):
            return key
        root = key
        for ancestor in keys.lineage(keys.parent(key)):
            item = self.holders[ancestor][0][1]
            if isinstance(item, BranchItem) and item.type == "object" and not self._holds_strict(ancestor):
                root = ancestor
        return root

    def _holds_strict(self, key: str) -> bool:
        if self._strict is None:
            self._strict = {keys.ROOT}
            for leaf, holders in self.holders.items():
                if any(isinstance(item, TensorItem) and item.rule == Rule.STRICT for _, item in holders):
                    self._strict.update(keys.lineage(leaf))
        return key in self._strict


def _same_kind(a: PlanItem, b: PlanItem) -> bool:
    if isinstance(a, TensorItem) and isinstance(b, TensorItem):
        return a.dtype == b.dtype and a.rule == b.rule
    if isinstance(a, BranchItem) and isinstance(b, BranchItem):
        return a == b or {a.type, b.type} <= {"dict", "ordered_dict", "defaultdict", "module"}
    return type(a) is type(b)


def _describe(item: PlanItem) -> str:
    if isinstance(item, TensorItem):
        return f"a {item.dtype} {'buffer' if item.rule == Rule.BUFFER else 'tensor'}"
    if isinstance(item, BranchItem):
        return f"a container ({item.type})"
    if isinstance(item, UnsavedItem):
        return "a non-persistent buffer"
    return "a Python value" if isinstance(item, ValueItem) else "PerRank"
