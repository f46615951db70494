"""Walk a user's state. Saves and loads both start here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch

from shardkeep._core import keys, limits
from shardkeep._core.plans import Rule
from shardkeep._core.tree import BranchType
from shardkeep._errors import CheckpointError, StateError
from shardkeep._state import loaders, optimizers, rng
from shardkeep._state.composites import capture_composite, is_composite
from shardkeep._state.containers import is_always_opened, open_container
from shardkeep._state.held import (
    Held,
    HeldBranch,
    HeldObject,
    HeldOptimizer,
    HeldParts,
    HeldPerRank,
    HeldTensor,
    HeldValue,
    Parameter,
    is_module_state,
)
from shardkeep._state.markers import RNG, Parts, PerRank, Shard
from shardkeep._state.meta import Allocator
from shardkeep._state.modules import capture_module
from shardkeep._state.records import Classes
from shardkeep._state.tensors import Lowering
from shardkeep._state.values import Encoder, NotPlain, is_stateful, is_tensor_like
from shardkeep._torch_internals import local_of


class Capture:
    """The state as a tree of `Held` nodes. No tensor is copied. With an `allocator`, meta tensors get memory."""

    def __init__(self, state: Any, *, loading: bool, allocator: Allocator | None = None) -> None:
        self.lowering, self.classes, self.allocator = Lowering(), Classes(), allocator
        self.parameters: dict[int, list[Parameter]] = {}
        self.tensors: list[HeldTensor] = []
        self.loading = loading
        self._encoder, self._key_encoder = Encoder(self.classes, hollow=loading), Encoder(self.classes)
        self._open: set[int] = set()
        self.optimizers: list[HeldOptimizer] = []
        self._scheduled: set[int] = set()
        self._random: list[HeldValue] = []
        if is_stateful(state):
            if loaders.counts_own_data(state):
                raise StateError("A data loader's state is kept for each rank, so it needs a key: {'loader': loader}.")
            self.root = self.walk(keys.ROOT, state, Rule.STRICT)
        elif isinstance(state, MutableMapping if loading else Mapping):
            self._open.add(id(state))
            self.root = self._branch(keys.ROOT, state, "dict", "", state.items(), Rule.STRICT)
        else:
            raise StateError(
                f"The state must be a dict, such as {{'model': model, 'step': 0}}, not a {type(state).__name__}."
            )
        for held in self.optimizers:
            held.scheduled = id(held.obj) in self._scheduled
            optimizers.capture_optimizer(self, held, loading=loading)
        for value in self._random:  # last: a `state_dict` may draw random numbers, as a data loader's does
            value.obj = rng.get_state()
            value.encoded = self.inline(value.key, value.obj).encoded

    def name_parameter(self, tensor: torch.Tensor, key: str) -> None:
        carve = partial(self.lowering.like, model=tensor) if self.lowering.has_own_offsets(tensor) else None
        self.parameters.setdefault(id(tensor), []).append(Parameter(key, tuple(tensor.shape), carve))

    def walk(self, key: str, obj: Any, rule: Rule) -> Held:
        if isinstance(obj, torch.Tensor):
            self._allocate(key, obj, rule)
            is_weight = rule == Rule.LOOSE and isinstance(obj, torch.nn.Parameter)
            if is_composite(local_of(obj)):
                return capture_composite(self, key, obj, Rule.STRICT if is_weight else rule)
            held = self.lowering.tensor(key, obj, Rule.STRICT if is_weight else rule)
            self.tensors.append(held)
            return held
        if obj is None or type(obj) in (int, float, str, bool):
            return HeldValue(key, obj, self._encoder.encode(obj, key))
        if id(obj) in self._open:
            raise StateError(f"{key!r} refers to a container that it is inside of. A state is a tree, with no cycle.")
        if key.count("/") + 1 >= keys.MAX_DEPTH:
            raise StateError(f"{key[:200]!r} is nested more than {keys.MAX_DEPTH} deep.")
        self._open.add(id(obj))
        try:
            return self._walk_other(key, obj, rule)
        except CheckpointError:
            raise
        except Exception as error:
            raise StateError(f"Getting the state of {keys.show(key)} raised {type(error).__name__}: {error}") from error
        finally:
            self._open.remove(id(obj))

    def inline(self, key: str, obj: Any) -> HeldValue:
        """Encode `obj` as one value, with any small tensors inside it."""
        return HeldValue(key, obj, Encoder(self.classes, arrays=True).encode(obj, key))

    def walk_object(self, key: str, obj: Any, state: Any) -> HeldObject:
        if isinstance(state, Mapping):
            held: Held = self._branch(key, state, "object", "", state.items(), Rule.LOOSE)
        else:
            held = self.walk(key, state, Rule.LOOSE)
        return HeldObject(key, obj, held, partial(loaders.load_state, obj))

    def _allocate(self, key: str, obj: object, rule: Rule) -> None:
        # What an object's `state_dict` gives may be a copy, which its own tensor would not follow.
        if self.allocator and isinstance(obj, torch.Tensor) and (rule != Rule.LOOSE or type(obj) is torch.nn.Parameter):
            self.allocator.tensor(key, obj)

    def _walk_other(self, key: str, obj: Any, rule: Rule) -> Held:
        if isinstance(obj, np.ndarray) and is_tensor_like(obj):
            return self.lowering.array(key, obj, rule)
        if isinstance(obj, Shard):
            self._allocate(key, obj.tensor, rule)
            return self.lowering.shard(key, obj)
        if isinstance(obj, Parts):
            return HeldParts(key, obj, [self.walk(key, part, rule) for part in obj.parts])
        if isinstance(obj, PerRank):
            return HeldPerRank(key, obj, "declared", self.walk(key, obj.value, rule))
        if isinstance(obj, RNG):
            self._random.append(HeldValue(key, None, b""))
            return HeldPerRank(key, obj, "rng", HeldObject(key, obj, self._random[-1], rng.set_state))
        if isinstance(obj, torch.Generator):
            return HeldObject(key, obj, self.inline(key, obj.get_state()), obj.set_state)
        if isinstance(obj, torch.nn.Module):
            return capture_module(self, key, obj)
        if isinstance(obj, torch.optim.Optimizer):
            self.optimizers.append(HeldOptimizer(key, obj))
            return self.optimizers[-1]
        if is_stateful(obj):
            self._scheduled.add(id(getattr(obj, "optimizer", None)))
            held = self.walk_object(key, obj, loaders.current_state(obj))
            return HeldPerRank(key, obj, "declared", held) if loaders.counts_own_data(obj) else held
        record = self.classes.take_apart(obj)
        if record or not is_always_opened(obj):
            try:
                return HeldValue(key, obj, self._encoder.encode(obj, key))
            except NotPlain:
                pass
        opened = None if record and record.kind == "enum" else open_container(record or obj)
        return self._branch(key, obj, *opened, rule) if opened else self.inline(key, obj)

    def _branch(
        self, key: str, obj: Any, kind: BranchType, detail: str, items: Iterable[tuple[Any, Any]], rule: Rule
    ) -> HeldBranch:
        branch = HeldBranch(key, obj, kind, detail, closed=rule == Rule.LOOSE and is_module_state(obj))
        prefix = key + "/" if key else ""
        for name, value in list(items):
            component = self.component(key, name)
            if component in branch.children:
                raise StateError(f"{keys.show(key)} has two keys that are both stored as {name!r}. Use names instead.")
            if component is not name:
                branch.names[component] = name
            branch.children[component] = self.walk(prefix + component, value, rule)
        return branch

    def component(self, key: str, name: Any) -> str:
        if type(name) is str and not self.loading:
            limits.check_key(key, name)  # now, since escaping it and repeating it in the keys below would be slow
        return self._key_encoder.component(key, name)
