"""Optimizer state by parameter name.

Under an optimizer's key, `state/<name>/<slot>` holds each parameter's state, and `groups/<name>` the position and
options of its group. A name is the parameter's own key, with dots for slashes.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from shardkeep import _torch_internals as internals
from shardkeep._core import keys
from shardkeep._core.plans import Rule
from shardkeep._errors import StateError
from shardkeep._state.held import (
    Held,
    HeldBranch,
    HeldObject,
    HeldOptimizer,
    HeldTensor,
    HeldValue,
    Parameter,
    nodes_of,
)
from shardkeep._state.walker import Walker

STATE, GROUPS = "state", "groups"
NOT_OPTIONS = ("params", "param_names")
# By name, since others that look alike, such as Lookahead, do have state.
_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer")


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate, Lightning and Fabric, which have no state of their own."""
    while any(cls.__name__ in _WRAPPERS for cls in type(optimizer).__mro__):
        if not isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            break
        optimizer = inner
    return optimizer


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer that holds this rank's state. ZeRO's own `state_dict` raises, or is stale."""
    zero = internals.loaded_class("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer")
    return optimizer.optim if isinstance(optimizer, zero) else optimizer  # type: ignore[attr-defined]


def algorithm_of(optimizer: Any) -> str:
    """Name the torch optimizer that this is or extends, if any. AdamW counts as Adam: they differ by an option."""
    classes = (cls for cls in reversed(type(optimizer).__mro__) if cls.__module__.startswith("torch.optim"))
    return next((cls.__name__ for cls in classes if cls is not torch.optim.Optimizer), "")


def name_of(key: str) -> str:
    return keys.component(keys.dotted(key))


def add_branch(parent: HeldBranch, component: str) -> HeldBranch:
    branch = parent.children[component] = HeldBranch(keys.join(parent.key, component), {}, "dict")
    return branch


def capture_optimizer(capture: Walker, held: HeldOptimizer, *, loading: bool) -> None:
    optimizer = unwrapped(held.obj)
    local = local_optimizer(optimizer)
    try:
        packed = internals.live_state_dict(local)
    except Exception as error:
        raise StateError(f"Getting the state of {held.key!r} raised {type(error).__name__}: {error}") from error
    if not _is_standard(packed, local):
        held.state = capture.walk_object(held.key, optimizer, packed)
        return
    namer = _Namer(capture, held.key, local.state)
    held.groups = [[(tensor, namer.find(tensor)) for tensor in group["params"]] for group in optimizer.param_groups]
    held.extras = {name: value for name, value in packed.items() if name not in ("state", "param_groups")}
    if loading:
        held.scheduled = held.scheduled or _is_scheduled_through_wrapper(capture, optimizer)
        return  # what to allocate depends on the checkpoint
    if not packed["state"] and any(isinstance(slots, dict) and slots for slots in local.state.values()):
        raise StateError(
            f"The optimizer {held.key!r} has state, but its state_dict() gives none, so a resumed run would lack it. "
            "Look for a state_dict hook that returns an old result."
        )
    slots = {
        id(tensor): packed["state"].get(number, {})
        for group, numbered in zip(local.param_groups, packed["param_groups"], strict=True)
        for tensor, number in zip(group["params"], numbered["params"], strict=True)
    }
    root = held.state = HeldBranch(held.key, None, "optimizer")
    state, groups = add_branch(root, STATE), add_branch(root, GROUPS)
    # Under ZeRO, schedulers change the outer groups, and the inner ones catch up at the next step.
    packed_groups = packed["param_groups"] if local is optimizer else optimizer.param_groups
    algorithm = {"algorithm": algorithm_of(local)} if algorithm_of(local) else {}
    for index, (group, members) in enumerate(zip(packed_groups, held.groups, strict=True)):
        options = {name: value for name, value in group.items() if name not in NOT_OPTIONS}
        encoded = capture.inline(f"{groups.key}/{index}", {"index": index, "options": options, **algorithm}).encoded
        for tensor, parameters in members:
            for parameter in parameters:
                name = name_of(parameter.key)
                groups.children[name] = HeldValue(keys.join(groups.key, name), None, encoded)
                if slots.get(id(tensor)) and is_stepped(tensor, parameter):
                    branch = add_branch(state, name)
                    for slot, value in slots[id(tensor)].items():
                        component = capture.component(branch.key, slot)
                        key = keys.join(branch.key, component)
                        branch.children[component] = hold_slot(capture, key, value, tensor, parameter)
    add_extras(capture, root, held)


def _is_scheduled_through_wrapper(capture: Walker, optimizer: Any) -> bool:
    """Whether a scheduler in the state drives `optimizer` through a wrapper. Accelerate wraps schedulers too."""
    objects = (held.obj for held in nodes_of(capture.root) if isinstance(held, HeldObject))
    schedulers = (getattr(obj, "scheduler", obj) for obj in objects if not isinstance(obj, torch.nn.Module))
    return any(unwrapped(getattr(scheduler, "optimizer", None)) is optimizer for scheduler in schedulers)


def is_stepped(tensor: torch.Tensor, parameter: Parameter) -> bool:
    """Whether this rank steps a parameter. Under FSDP1, one wholly on other ranks has stale counters here."""
    return bool(tensor.numel()) or 0 in parameter.shape


def hold_slot(capture: Walker, key: str, value: Any, tensor: torch.Tensor, parameter: Parameter) -> Held:
    if parameter.carve and isinstance(value, torch.Tensor) and value.ndim and value.shape == tensor.shape:
        return parameter.carve(key, value)
    return capture.walk(key, value, Rule.STRICT)


def add_extras(capture: Walker, root: HeldBranch, held: HeldOptimizer) -> None:
    for name, value in held.extras.items():
        component = capture.component(root.key, name)
        if component in root.children:
            raise StateError(f"The state_dict() of {held.key!r} has an entry {name!r}, a name that shardkeep needs.")
        root.names[component] = name
        root.children[component] = capture.walk(keys.join(root.key, component), value, Rule.LOOSE)


def _is_standard(packed: Any, optimizer: Any) -> bool:
    """Whether a `state_dict` has torch's usual form. Any other form is stored like a plain object's state."""
    try:
        numbers = [group["params"] for group in packed["param_groups"]]
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        return list(map(len, numbers)) == sizes and packed["state"].keys() <= {n for each in numbers for n in each}
    except (KeyError, TypeError, AttributeError):
        return False


class _Namer:
    def __init__(self, capture: Walker, key: str, stepped: Container[object]) -> None:
        self._capture, self._key, self._stepped = capture, key, stepped
        self._bare: dict[object, list[HeldTensor]] | None = None
        self._taken: dict[str, str] = {}

    def find(self, tensor: torch.Tensor) -> list[Parameter]:
        parameters = self._capture.parameters.get(id(tensor)) or self._find_bare(tensor)
        if not parameters and (tensor.requires_grad or tensor in self._stepped):  # a frozen one has nothing to store
            raise StateError(
                f"{keys.show(self._key)} optimizes a parameter of shape {list(tensor.shape)} that is in no module of "
                "the state. Optimizer state is stored by parameter name: put the model, or that parameter, in the "
                "same state. If the model was wrapped or moved after the optimizer was built, build it afterwards."
            )
        for parameter in parameters:
            other = self._taken.setdefault(keys.dotted(parameter.key), parameter.key)
            if other != parameter.key:
                raise StateError(f"{other!r} and {parameter.key!r} get the same name in {self._key!r}. Rename one.")
        return parameters

    def _find_bare(self, tensor: torch.Tensor) -> list[Parameter]:
        """Look among the tensors outside modules: the parameter itself, or an entry of a `state_dict()`."""
        if self._bare is None:
            self._bare = {}
            for held in self._capture.tensors:
                for identity in (id(held.obj), _memory(held)):
                    self._bare.setdefault(identity, []).append(held)
        found = self._bare.get(id(tensor))
        if not found and (memory := _memory(self._capture.lowering.tensor(self._key, tensor))):
            found = self._bare.get(memory)
        for held in found or ():
            self._capture.name_parameter(tensor, held.key)
        return self._capture.parameters.get(id(tensor), [])


def _memory(held: HeldTensor) -> object:
    return (held.pieces[0].data_ptr(), held.cut, held.dtype) if held.pieces else None
