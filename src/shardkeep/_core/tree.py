"""The saved tree: a flat map from key to node, parents first. These records are the manifest's, field for field."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod
from typing import Annotated, Literal

from msgspec import Meta, Struct

from shardkeep._core import keys
from shardkeep._core.boxes import Box, part
from shardkeep._core.dtypes import ITEMSIZE

MAX_AXES = 32
Count = Annotated[int, Meta(ge=0, le=2**62)]
Extent = Annotated[tuple[Count, ...], Meta(max_length=MAX_AXES)]

BranchType = Literal[
    "dict", "ordered_dict", "defaultdict", "list", "tuple", "deque", "namespace", "simple_namespace",
    "dataclass", "namedtuple", "module", "optimizer", "object", "subclass", "sparse",
]  # fmt: skip
Reason = Literal["declared", "value", "buffer", "rng"]

SEQUENCES = ("list", "tuple", "deque")
STATEFUL = ("module", "optimizer", "object")
#: Branches that are one tensor, each with the feature that a reader needs. `SPEC` is the child that describes one.
COMPOSITES = {"subclass": "tensor_subclasses", "sparse": "sparse_tensors"}
SPEC = "(spec)"


class _Node(Struct, tag_field="kind", omit_defaults=True, frozen=True, gc=False):
    pass


class Branch(_Node, tag="branch", frozen=True):
    """A container. `detail` is a record's class name, a defaultdict's factory or a deque's limit."""

    type: BranchType
    detail: str = ""


class Tensor(_Node, tag="tensor", frozen=True):
    """A tensor: cut as `layout` says, or whole in the files of `rank`, or another name for `same_as`."""

    dtype: str
    shape: Extent
    layout: Count | None = None
    turn: Count = 0
    split: Annotated[int, Meta(ge=1)] = 1
    rank: Count = 0
    same_as: str | None = None
    numpy: bool = False

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]


class Value(_Node, tag="value", frozen=True):
    """A Python value: number `index` of the table beside the tree, or else in the files of `rank`."""

    index: Count | None = None
    rank: Count = 0


class RankLocal(_Node, tag="per_rank", frozen=True):
    """A subtree that each rank of `ranks`, given as half-open ranges, keeps in its own files."""

    reason: Reason
    ranks: tuple[tuple[Count, Count], ...]

    def holders(self) -> list[int]:
        return [rank for start, stop in self.ranks for rank in range(start, stop)]

    def holds(self, rank: int) -> bool:
        return in_ranges(self.ranks, rank)


class Unsaved(_Node, tag="unsaved", frozen=True):
    """A non-persistent buffer. Only a hash is kept, so that a load can say when the target's is different."""

    hash: str


Node = Branch | Tensor | Value | RankLocal | Unsaved
Tree = dict[str, Node]


class Layout(Struct, gc=False):
    """How tensors of one shape are cut into boxes, and which ranks held each box."""

    shape: Extent
    offsets: list[Extent]
    shapes: list[Extent]
    holders: list[Annotated[tuple[Count, ...], Meta(min_length=1)]]

    def chunks(self, index: int, turn: int, split: int) -> Iterator[tuple[Box, int]]:
        """The stored parts of box `index`, each with the rank that wrote it."""
        box, holders = Box(self.offsets[index], self.shapes[index]), self.holders[index]
        count = min(split, len(holders))
        for number in range(count):
            chunk = part(box, number, count)
            if chunk.numel:
                yield chunk, holders[(turn + number) % len(holders)]


def chunk_of(box: Box, replica_index: int, holders: int, turn: int, split: int) -> Box | None:
    """Return the part of `box` that holder `replica_index` writes, if any: `Layout.chunks`, seen from one rank."""
    count, number = min(split, holders), (replica_index - turn) % holders
    if number >= count:
        return None
    chunk = part(box, number, count)
    return chunk if chunk.numel else None


#: Numbers as half-open runs.
Ranges = tuple[tuple[int, int], ...]


def in_ranges(ranges: Ranges, number: int) -> bool:
    return any(start <= number < stop for start, stop in ranges)


def as_ranges(ranks: list[int]) -> Ranges:
    ranges: list[tuple[int, int]] = []
    for rank in sorted(ranks):
        start = ranges.pop()[0] if ranges and ranges[-1][1] == rank else rank
        ranges.append((start, rank + 1))
    return tuple(ranges)


def children_of(tree: Tree) -> dict[str, list[str]]:
    """The keys directly below each branch, in order."""
    children: dict[str, list[str]] = {}
    for key in tree:
        if key:
            children.setdefault(keys.parent(key), []).append(key)
    return children


def ranks_with_own_state(tree: Tree) -> set[int]:
    return {rank for node in tree.values() if isinstance(node, RankLocal) for rank in node.holders()}


def features_of(nodes: Iterable[object]) -> set[str]:
    return {COMPOSITES[node.type] for node in nodes if isinstance(node, Branch) and node.type in COMPOSITES}
