"""What a match found for each node of the target, and how that is put back into the user's objects."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import types
from collections import deque
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shardkeep._errors import CheckpointError, StateError
from shardkeep._plan import keys
from shardkeep._plan.tree import SEQUENCES, Branch
from shardkeep._state.build import NOTHING, Builder
from shardkeep._state.held import Held, HeldBranch, HeldObject, HeldOptimizer, HeldParts, HeldPerRank, HeldTensor
from shardkeep._state.markers import PerRank

#: The node stays what it is. A tensor may have been filled in place.
KEEP: Any = object()


@dataclass(slots=True)
class Supplied:
    """A whole new value for the node."""

    value: Any


@dataclass(slots=True)
class Filled:
    """Results for a container's children, and the saved entries that it gains."""

    node: Branch
    children: dict[str, Result]
    added: dict[Any, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Installed:
    """An optimizer's state, and the function that hands it over."""

    state: Held
    result: Result
    install: Callable[[Any], None]


#: One of the above, a list for the members of `Parts`, or `NOTHING` for an entry that is dropped.
Result = Any


class Restorer:
    """The last step of a load, after every byte has been read and verified."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._updated: set[int] = set()

    def restore(self, held: Held, result: Result, in_place: bool = True) -> Any:
        """The value that belongs in the node's place.

        Containers are updated in place, since the user may hold them by another name. Inside an object's state they
        are not: its `load_state_dict` may clear its own container before it copies from the one it is given.
        """
        if result is NOTHING:
            return NOTHING
        if isinstance(held, HeldParts):
            values = [self.restore(part, each, in_place) for part, each in zip(held.parts, result, strict=True)]
            held.obj.parts[:] = [old if new is NOTHING else new for old, new in zip(held.obj, values, strict=True)]
        elif isinstance(held, HeldPerRank):
            value = self.restore(held.inner, result, in_place)
            if isinstance(held.obj, PerRank):
                held.obj.value = value
        elif result is KEEP:
            return held.obj
        elif isinstance(result, Installed):
            _guarded(held.key, result.install, self.restore(result.state, result.result, False))
        elif isinstance(held, HeldOptimizer):
            if held.state is None:
                raise StateError(f"{held.key!r} is an optimizer, which cannot take a per_rank function's result.")
            self.restore(held.state, result, False)
        elif isinstance(held, HeldObject):
            _guarded(held.key, held.restore, self.restore(held.state, result, False))
        elif isinstance(result, Filled):
            assert isinstance(held, HeldBranch)
            return self._container(held, result, in_place)
        elif isinstance(held, HeldTensor):
            return _assign(held, result.value)
        else:
            return self._update(held.obj, result.value) if in_place else result.value
        return held.obj

    def _container(self, held: HeldBranch, filled: Filled, in_place: bool) -> Any:
        items = {}
        for component, child in held.children.items():
            value = self.restore(child, filled.children[component], in_place)
            if value is not NOTHING:
                items[held.names.get(component, component)] = value
        items |= filled.added
        obj = held.obj
        if in_place and isinstance(obj, MutableMapping) and id(obj) not in self._updated:
            self._updated.add(id(obj))
            for name, value in items.items():
                if name not in obj or obj[name] is not value:
                    obj[name] = value
            if filled.node.type == "ordered_dict" and hasattr(obj, "move_to_end"):
                for name in self._saved_order(held, items):
                    obj.move_to_end(name)
            return obj
        if held.type not in (*SEQUENCES, "module"):
            items = {name: items[name] for name in self._saved_order(held, items)} | items
        if isinstance(obj, dict) and type(obj) is not dict and held.type != "dataclass":
            fresh = copy.copy(obj)  # keeps the class, and a defaultdict's factory
            fresh.clear()
            fresh.update(items)
            return fresh
        node = filled.node if held.type in SEQUENCES and not in_place else Branch(held.type, held.detail)
        new = self._builder.container(held.key, node, items)
        return self._update(obj, new) if in_place else new

    def _saved_order(self, held: HeldBranch, items: dict[Any, Any]) -> list[Any]:
        children = self._builder.saved.children(held.key)
        names = (held.names.get(keys.last(key), keys.last(key)) for key in children)
        pairs = zip(children, names, strict=True)
        ordered = (name if name in items else self._builder.name(key) for key, name in pairs)
        return [name for name in ordered if name in items]

    def _update(self, old: Any, new: Any) -> Any:
        """Make `old` equal to `new` if it can be changed, and give whichever now holds the value."""
        if type(old) is not type(new) or id(old) in self._updated:
            return new
        if isinstance(old, list | bytearray):
            old[:] = new
        elif isinstance(old, dict | set):
            old.clear()
            old.update(new)
        elif isinstance(old, deque) and old.maxlen == new.maxlen:
            old.clear()
            old.extend(new)
        elif isinstance(old, argparse.Namespace | types.SimpleNamespace) or _is_mutable_dataclass(old):
            vars(old).clear()
            vars(old).update(vars(new))
        else:
            return new
        self._updated.add(id(old))
        return old


def _is_mutable_dataclass(obj: Any) -> bool:
    if not dataclasses.is_dataclass(obj) or obj.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return False
    return not any("__slots__" in vars(cls) and vars(cls)["__slots__"] for cls in type(obj).__mro__)


def _assign(held: HeldTensor, value: Any) -> Any:
    old = held.obj
    if getattr(value, "shape", None) != held.cut.shape or (isinstance(old, np.ndarray) and not old.flags.writeable):
        return value.to(old.device) if isinstance(value, torch.Tensor) and isinstance(old, torch.Tensor) else value
    if isinstance(old, np.ndarray):
        old[...] = value
    else:
        with torch.no_grad():
            for box, piece in zip(held.cut.boxes, held.pieces, strict=True):
                index = tuple(slice(at, at + size) for at, size in zip(box.offset, box.shape, strict=True))
                piece.copy_(torch.as_tensor(value)[index])
    return old


def _guarded(key: str, restore: Callable[[Any], object], state: Any) -> None:
    try:
        restore(state)
    except CheckpointError:
        raise
    except Exception as error:
        raise StateError(f"{keys.show(key)} refused its saved state: {type(error).__name__}: {error}") from error
