"""A user's state, taken apart. Each node keeps the object that it came from, so that a load can put things back."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep._core.plans import Cut, Rule
from shardkeep._core.tree import BranchType, Reason
from shardkeep._torch_internals import has_metadata


@dataclass(slots=True, eq=False)
class HeldTensor:
    """The boxes of a tensor that this rank holds, with one plain tensor for each."""

    key: str
    obj: Any
    dtype: str
    cut: Cut
    pieces: list[torch.Tensor]
    rule: Rule = Rule.STRICT
    distributed: bool = False
    numpy: bool = False


@dataclass(slots=True, eq=False)
class HeldValue:
    key: str
    obj: Any
    encoded: bytes


@dataclass(slots=True, eq=False)
class HeldUnsaved:
    """A non-persistent buffer, with a copy of its first bytes (None if they cannot be read)."""

    key: str
    obj: Any
    head: torch.Tensor | None


@dataclass(slots=True, eq=False)
class HeldBranch:
    """A container, or an object's state. `children` are by key component; `names` maps those to the dict's keys."""

    key: str
    obj: Any
    type: BranchType
    detail: str = ""
    children: dict[str, Held] = field(default_factory=dict)
    names: dict[str, Any] = field(default_factory=dict)
    closed: bool = False  # a load may not add entries to it


@dataclass(slots=True, eq=False)
class HeldObject:
    """An object that exports and restores its state through methods, such as `state_dict` and `load_state_dict`."""

    key: str
    obj: Any
    state: Held
    restore: Callable[[Any], object]


@dataclass(slots=True, eq=False)
class HeldPerRank:
    key: str
    obj: Any
    reason: Reason
    inner: Held


@dataclass(slots=True, eq=False)
class HeldParts:
    key: str
    obj: Any
    parts: list[Held]


@dataclass(slots=True, eq=False)
class Parameter:
    """A named parameter inside one of an optimizer's tensors, which under FSDP1 holds several.

    `carve` finds the parameter's elements in a state tensor that is laid out like the optimizer's tensor, where the
    state tensor does not say so itself.
    """

    key: str
    shape: tuple[int, ...]
    carve: Callable[[str, torch.Tensor], HeldTensor] | None = None


@dataclass(slots=True, eq=False)
class HeldOptimizer:
    """An optimizer. Its fields are filled in last, since parameter names come from modules elsewhere in the state."""

    key: str
    obj: Any
    groups: list[list[tuple[torch.Tensor, list[Parameter]]]] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    scheduled: bool = False
    state: Held | None = None


Held = HeldTensor | HeldValue | HeldUnsaved | HeldBranch | HeldObject | HeldPerRank | HeldParts | HeldOptimizer


def is_module_state(obj: object) -> bool:
    """Whether this is what a module's `state_dict()` returned."""
    return isinstance(obj, OrderedDict) and has_metadata(obj)


def _below(held: Held) -> list[Held]:
    if isinstance(held, HeldBranch):
        return list(held.children.values())
    if isinstance(held, HeldParts):
        return held.parts
    if isinstance(held, HeldPerRank):
        return [held.inner]
    return [held.state] if isinstance(held, HeldObject | HeldOptimizer) and held.state else []


def nodes_of(held: Held) -> Iterator[Held]:
    yield held
    for child in _below(held):
        yield from nodes_of(child)


def leaves_of(held: Held) -> Iterator[Held]:
    return (node for node in nodes_of(held) if not _below(node) and not isinstance(node, HeldUnsaved))
