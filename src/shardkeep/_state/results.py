"""What a match found for each node of the target, and how that is put back into the user's objects."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._core.plans import Rule
from shardkeep._core.tree import SEQUENCES, Branch
from shardkeep._errors import CheckpointError, StateError
from shardkeep._state.build import NOTHING, Builder
from shardkeep._state.held import Held, HeldBranch, HeldObject, HeldOptimizer, HeldParts, HeldPerRank, HeldTensor
from shardkeep._state.markers import RNG, PerRank
from shardkeep._state.records import attributes_of, is_plain_class, kind_of

#: The node stays what it is. A tensor may have been filled in place.
KEEP: Any = object()

_COPIED_BYTES = 16 << 20
_SAMPLES = 1024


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


class _Handover:
    """The tensors passed to one `load_state_dict`, which may reset the object's own tensors before it copies.

    The load has filled those very tensors. So the method gets copies while memory allows, and the rest are checked.
    """

    def __init__(self) -> None:
        self._room = _COPIED_BYTES
        self._copies: dict[int, Any] = {}
        self._watched: list[tuple[HeldTensor, bytes]] = []

    def tensor_for(self, held: HeldTensor) -> Any:
        obj = held.obj
        if held.rule != Rule.LOOSE or not held.pieces or type(obj) not in (torch.Tensor, np.ndarray):
            return obj
        if id(obj) not in self._copies:
            if obj.nbytes > self._room or getattr(obj, "requires_grad", False):
                self._watched.append((held, _sample(held.pieces[0])))
                return obj
            self._room -= obj.nbytes
            self._copies[id(obj)] = obj.copy() if held.numpy else obj.clone()
        return self._copies[id(obj)]

    def check(self, key: str) -> None:
        for held, sample in self._watched:
            if _sample(held.pieces[0]) != sample:
                raise StateError(
                    f"The load_state_dict() of {keys.show(key)} changed {held.key!r}, which it was given. That is the "
                    "tensor that its state_dict() gave, filled in place: do not reset it before copying."
                )


def _sample(tensor: torch.Tensor) -> bytes:
    """Return the bytes of some evenly spread elements."""
    tensor, room = torch.atleast_1d(tensor.detach()), _SAMPLES
    for axis in range(tensor.ndim):
        tensor = tensor[(slice(None),) * axis + (slice(None, None, max(1, -(-tensor.shape[axis] // room))),)]
        room = max(1, room // max(1, tensor.shape[axis]))
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return dense.view(-1).view(torch.uint8).numpy().tobytes()


class Restorer:
    """The last step of a load, after every byte has been read and verified."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._updated: set[int] = set()
        self._random: list[tuple[HeldObject, Any]] = []
        self._handover: _Handover | None = None

    def restore(self, root: Held, result: Result) -> None:
        self._node(root, result, True)
        for held, state in self._random:  # last, since a `load_state_dict` may draw random numbers
            _guarded(held.key, held.restore, state)

    def _node(self, held: Held, result: Result, in_place: bool) -> Any:
        """Restore one node, and return the value that its parent should hold.

        Containers are updated in place, since the user may hold them by another name. Inside an object's state they
        are not: its `load_state_dict` may clear its own container before it copies from the one it is given.
        """
        if result is NOTHING:
            return NOTHING
        if isinstance(held, HeldParts):
            values = [self._node(part, each, in_place) for part, each in zip(held.parts, result, strict=True)]
            held.obj.parts[:] = [old if new is NOTHING else new for old, new in zip(held.obj, values, strict=True)]
        elif isinstance(held, HeldPerRank):
            value = self._node(held.inner, result, in_place)
            if isinstance(held.obj, PerRank):
                held.obj.value = value
        elif result is KEEP:
            return self._handover.tensor_for(held) if self._handover and isinstance(held, HeldTensor) else held.obj
        elif isinstance(result, Installed):
            _guarded(held.key, result.install, self._node(result.state, result.result, False))
        elif isinstance(held, HeldOptimizer):
            if held.state is None:
                raise StateError(f"{held.key!r} is an optimizer, which cannot take a per_rank function's result.")
            self._node(held.state, result, False)
        elif isinstance(held, HeldObject) and isinstance(held.obj, RNG):
            self._random.append((held, self._node(held.state, result, False)))
        elif isinstance(held, HeldObject):
            outer, handover = self._handover, _Handover()
            self._handover = None if isinstance(held.obj, torch.nn.Module) else handover
            _guarded(held.key, held.restore, self._node(held.state, result, False))
            self._handover = outer
            handover.check(held.key)
        elif isinstance(result, Filled):
            assert isinstance(held, HeldBranch)
            return self._container(held, result, in_place)
        elif isinstance(held, HeldTensor):
            return _assign(held, result.value)
        elif isinstance(held.obj, torch.Tensor) and isinstance(result.value, torch.Tensor) and not self._handover:
            _assign_sparse(held.obj, result.value)
        else:
            new = _refill(held.obj, result.value) if _lost_its_class(held.obj, result.value) else result.value
            return self._update(held.obj, new) if in_place else new
        return held.obj

    def _container(self, held: HeldBranch, filled: Filled, in_place: bool) -> Any:
        items = {}
        for component, child in held.children.items():
            value = self._node(child, filled.children[component], in_place)
            if value is not NOTHING:
                items[held.names.get(component, component)] = value
        items |= filled.added
        obj = held.obj
        has_items = held.type != "dataclass" or dataclasses.is_dataclass(obj)  # or it is stored by its attributes
        if in_place and isinstance(obj, MutableMapping) and has_items and id(obj) not in self._updated:
            self._updated.add(id(obj))
            for name, value in items.items():
                if name not in obj or obj[name] is not value:
                    obj[name] = value
            if filled.node.type == "ordered_dict" and isinstance(obj, OrderedDict):
                for name in self._saved_order(held, items):
                    obj.move_to_end(name)
            return obj
        if held.type not in (*SEQUENCES, "module"):
            items = {name: items[name] for name in self._saved_order(held, items)} | items
        if isinstance(obj, dict) and type(obj) is not dict and held.type != "dataclass":
            return _refill(obj, items)
        node = filled.node if held.type in SEQUENCES else Branch(held.type, held.detail)
        new = self._builder.container(held.key, node, items)
        return self._update(obj, new) if in_place else new

    def _saved_order(self, held: HeldBranch, items: dict[Any, Any]) -> list[Any]:
        children = self._builder.saved.children(held.key)
        names = (held.names.get(keys.last(key), keys.last(key)) for key in children)
        pairs = zip(children, names, strict=True)
        ordered = (name if name in items else self._builder.name(key) for key, name in pairs)
        return [name for name in ordered if name in items]

    def _update(self, old: Any, new: Any) -> Any:
        """Make `old` equal to `new` if it can be changed, and return whichever now holds the value."""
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
        elif isinstance(old, argparse.Namespace | types.SimpleNamespace):
            vars(old).clear()
            vars(old).update(vars(new))
        elif not kind_of(type(old)) and is_plain_class(type(old)) and self._builder.classes.take_apart(old):
            getattr(old, "__dict__", {}).clear()
            for name, value in attributes_of(new).items():
                object.__setattr__(old, name, value)
        elif dataclasses.is_dataclass(old) and not old.__dataclass_params__.frozen:  # type: ignore[union-attr]
            getattr(old, "__dict__", {}).clear()
            for name in (*(each.name for each in dataclasses.fields(old)), *getattr(new, "__dict__", ())):
                if hasattr(new, name):
                    object.__setattr__(old, name, getattr(new, name))
        else:
            return new
        self._updated.add(id(old))
        return old


def _lost_its_class(old: Any, new: Any) -> bool:
    """Whether `old` has what checkpoints do not keep: a dict class of the user's, or a factory that is code."""
    if isinstance(old, defaultdict) and type(new) is defaultdict:
        return new.default_factory is None
    return isinstance(old, dict) and type(new) is dict and type(old).__module__ not in ("builtins", "collections")


def _refill(mapping: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    try:
        fresh = copy.copy(mapping)  # keeps the class, and a defaultdict's factory
    except KeyError:  # Python 3.10 asks for `__getstate__`, which a dict that serves its keys as attributes looks up
        fresh = type(mapping).__new__(type(mapping))
    fresh.clear()
    fresh.update(items)
    return fresh


def _assign(held: HeldTensor, value: Any) -> Any:
    old = held.obj
    if getattr(value, "shape", None) != held.cut.shape or (isinstance(old, np.ndarray) and not old.flags.writeable):
        return value.to(old.device) if isinstance(value, torch.Tensor) and isinstance(old, torch.Tensor) else value
    if isinstance(old, np.ndarray) and held.pieces:
        is_exotic = isinstance(value, torch.Tensor) and value.dtype != held.pieces[0].dtype  # NumPy has no bfloat16
        old[...] = value.to(held.pieces[0].dtype) if is_exotic else value
    else:
        with torch.no_grad():
            for box, piece in zip(held.cut.boxes, held.pieces, strict=True):
                piece.copy_(torch.as_tensor(value)[box.within(whole(held.cut.shape))])
    return old


def _assign_sparse(old: torch.Tensor, new: torch.Tensor) -> None:
    if old.layout is torch.sparse_coo:
        old.data = new
    else:  # for these layouts, assigning `data` does nothing
        with torch.no_grad():
            old.resize_as_sparse_(new).copy_(new)


def _guarded(key: str, restore: Callable[[Any], object], state: Any) -> None:
    try:
        restore(state)
    except CheckpointError:
        raise
    except Exception as error:
        raise StateError(f"{keys.show(key)} refused its saved state: {type(error).__name__}: {error}") from error
