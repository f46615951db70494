"""The local plan that a rank sends to rank 0, and the assignments that it gets back.

A local plan is cut into parts, so that each is sent as seldom as possible. The structure is the same on all ranks of a
pipeline stage and from save to save. The geometry differs by rank, but tensors that are cut alike share one entry. The
contents are the values and hashes that change at every save.

A rank with a range of a flat buffer holds nothing of most tensors, and which ones differs by rank. Its structure shows
all tensors as empty, so that it is still the same on all ranks, and the overlay lists the non-empty ones.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from shardkeep._core.boxes import Box, Shape
from shardkeep._core.tree import BranchType, Reason

#: In `TensorItem.tie`: this rank holds no element, so it cannot tell what the tensor is tied to.
UNKNOWN_TIE = "/"


class Rule(IntEnum):
    """What it means when ranks hold different contents under one key."""

    STRICT = 0  # an error
    BUFFER = 1  # each rank's is kept; rank 0's serves at another world size
    LOOSE = 2  # each rank's is kept


class _Item(Struct, array_like=True, tag_field="kind", frozen=True, gc=False):
    pass


class BranchItem(_Item, tag=0, frozen=True):
    type: BranchType
    detail: str = ""


class TensorItem(_Item, tag=1, frozen=True):
    dtype: str
    cut: int  # index into the geometry
    rule: Rule
    content: int  # index of the hash of a tensor that is not strict, else -1
    tie: str  # an earlier key with the same memory, or ""
    numpy: bool


class ValueItem(_Item, tag=2, frozen=True):
    content: int


class RankLocalItem(_Item, tag=3, frozen=True):
    reason: Reason


class UnsavedItem(_Item, tag=4, frozen=True):
    hash: str


PlanItem = BranchItem | TensorItem | ValueItem | RankLocalItem | UnsavedItem
Structure = dict[str, PlanItem]
Overlay = dict[str, TensorItem]


class Cut(NamedTuple):
    """The non-empty boxes that one rank holds of a tensor.

    Ranks that hold the same box with the same non-zero `family` are declared replicas, and are not compared.
    """

    shape: Shape
    boxes: tuple[Box, ...]
    family: int = 0


Geometry = list[Cut]

#: An encoded value if it is small, else `HASHED` and its hash.
Contents = list[bytes]
HASHED = b"\0"


class EncodedPlan(NamedTuple):
    """A local plan as it travels, each part encoded."""

    structure: bytes
    geometry: bytes
    contents: bytes
    overlay: bytes


class Assignment(Struct, array_like=True, frozen=True, gc=False):
    """Which holders write one tensor: `split` of them, from holder number `turn` on. `group` keys `ReplicaIndexes`."""

    group: int
    turn: int
    split: int


class ReplicaIndex(Struct, array_like=True, frozen=True, gc=False):
    """A rank's position among the holders of one of its boxes."""

    box: int  # index in the layout
    index: int
    holders: int
    compare: bool


class Assignments(Struct, array_like=True):
    """The part of the plan that is the same for all ranks with one structure."""

    tensors: dict[str, Assignment]
    rank_local: list[str]  # roots of subtrees that each rank keeps
    values: dict[str, int]  # large values, each with its writer


#: For each group of tensors that are cut alike, one index for each box of the rank's cut, if it has any.
ReplicaIndexes = dict[int, list[ReplicaIndex]]
