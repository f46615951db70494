"""A module's state, under names that do not depend on how it is wrapped."""

from __future__ import annotations

import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from shardkeep import _torch_internals as internals
from shardkeep._core import keys
from shardkeep._core.plans import Rule
from shardkeep._errors import StateError
from shardkeep._state import bitsandbytes
from shardkeep._state.held import Held, HeldBranch, HeldObject, HeldTensor, HeldUnsaved, Parameter
from shardkeep._state.tensors import Lowering, plain
from shardkeep._state.walker import Walker

_WRAPPERS = re.compile(r"(?<![^.])(?:{})\.".format("|".join(internals.WRAPPER_ATTRIBUTES)))
EXTRA_STATE = "_extra_state"
_HEAD_BYTES = 64 << 10


def plain_name(name: str) -> str:
    """A dotted name without the parts that `torch.compile`, FSDP and activation checkpointing add."""
    return _WRAPPERS.sub("", name)


def capture_module(capture: Walker, key: str, given: nn.Module) -> HeldObject:
    module = without_fabric(given)
    if capture.allocator:
        capture.allocator.module(key, module)
    flat = list(internals.flat_parameters(module))
    state = _gather_by_hand(module, flat) if flat else _state_dict(module)
    prefixes = {prefix + "." if prefix else "": sub for prefix, sub in module.named_modules(remove_duplicate=False)}
    clean = _cleaner(prefixes)

    def child_key(name: str) -> str:
        return keys.join(key, keys.component(clean(name)))

    branch = HeldBranch(key, None, "module", closed=True)
    names = {}

    def add(held: Held) -> None:
        component = keys.last(held.key)
        if component in branch.children:
            raise StateError(f"Two entries of {keys.show(key)} are both {held.key!r} once wrappers are left out.")
        branch.children[component] = held
        branch.names[component] = keys.parse_component(component, bytes)

    for shard, members in flat:
        _add_flat(capture, shard, members, prefixes, child_key, add)
    # Only now: FSDP2's `state_dict` is what puts the root's sharded parameters back after a forward.
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if not flat or name in state:
            capture.name_parameter(parameter, child_key(name))
    buffers = {clean(name) for name, _ in module.named_buffers(remove_duplicate=False)}
    packed = {prefix: sub for prefix, sub in prefixes.items() if capture.loading and bitsandbytes.is_layer(type(sub))}
    if capture.loading and not flat:
        known = buffers | {clean(name) for name, _ in module.named_parameters(remove_duplicate=False)}
        made = (name for name in state if clean(name) not in known and not name.endswith(EXTRA_STATE))
        _check_loadable(key, made, prefixes, packed)
    for name, value in state.items():
        cleaned = clean(name)
        names[cleaned] = name
        rule = Rule.BUFFER if cleaned in buffers else Rule.LOOSE if may_change_size(name) else Rule.STRICT
        add(capture.walk(child_key(name), value, rule))
    for prefix, sub in prefixes.items():
        for name in sorted(internals.non_persistent_buffers(sub)):
            buffer = getattr(sub, name, None)
            if buffer is not None and clean(prefix + name) not in names:
                add(HeldUnsaved(child_key(prefix + name), buffer, _head(buffer)))

    def restore(loaded: dict[str, Any]) -> None:
        raw = OrderedDict((names.get(name, name), value) for name, value in loaded.items())
        internals.copy_metadata(state, raw)
        for prefix, sub in packed.items() if not flat else ():
            bitsandbytes.restore_scales(sub, raw, plain_name(prefix) if prefix + "weight" not in raw else prefix)
        if not flat:
            module.load_state_dict(raw)  # the tensors are in place already; this runs the module's own hooks
            return
        for name in state:
            if name.endswith(EXTRA_STATE):
                prefixes[name.removesuffix(EXTRA_STATE)].set_extra_state(raw[name])

    return HeldObject(key, given, branch, restore)


def may_change_size(name: str) -> bool:
    """Whether an entry of a module's state is data, and no weight."""
    return name.endswith(EXTRA_STATE) or bitsandbytes.SETTINGS in name


def _check_loadable(key: str, made: Iterable[str], prefixes: dict[str, nn.Module], known: Container[str]) -> None:
    """Refuse the entries that a module adds to its `state_dict()`, if nothing of its own would take them back."""

    def may_take(prefix: str) -> bool:
        module = prefixes[prefix]
        is_own = type(module).load_state_dict is not nn.Module.load_state_dict or "load_state_dict" in vars(module)
        return prefix in known or is_own or internals.changes_keys_on_load(module) or internals.may_excuse_keys(module)

    made = list(made)
    takers = {plain_name(prefix) for prefix in prefixes if made and may_take(prefix)}
    for name in made:
        cleaned = plain_name(name)
        if takers.isdisjoint(["", *(cleaned[: at + 1] for at, character in enumerate(cleaned) if character == ".")]):
            raise StateError(
                f"The state_dict() of {keys.show(key)} has {name!r}, which its load_state_dict() would refuse. Give "
                "that module a _load_from_state_dict that takes the entry."
            )


def without_fabric(module: nn.Module) -> nn.Module:
    """Remove Fabric's wrapper, which has the model as two children. Its `state_dict` names neither; the first runs."""
    wrapper = next(module.children()) if type(module).__name__ == "OptimizedModule" else module
    return next(wrapper.children()) if type(wrapper).__name__ == "_FabricModule" else module


def _state_dict(module: nn.Module) -> dict[str, Any]:
    parameters = inspect.signature(module.state_dict).parameters.values()
    can_keep = any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in parameters)
    return module.state_dict(keep_vars=True) if can_keep else module.state_dict()


def _cleaner(prefixes: dict[str, nn.Module]) -> Callable[[str], str]:
    # DDP's attribute is just `module`, a name that models use too, so it is left out only where DDP put it.
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    found = {plain_name(prefix) for prefix, sub in prefixes.items() if isinstance(sub, wrappers)}
    innermost_first = sorted(found, key=len, reverse=True)

    def clean(name: str) -> str:
        name = plain_name(name)
        for prefix in innermost_first:
            if name.startswith(prefix + "module."):
                name = prefix + name[len(prefix) + len("module.") :]
        return name

    return clean


def _head(buffer: torch.Tensor) -> torch.Tensor | None:
    try:
        head = plain("", buffer).detach()
    except StateError:
        return None
    limit = _HEAD_BYTES // head.element_size()
    while head.ndim > 1 and head.numel() > limit:
        head = head[0] if head[0].numel() > limit else head[: limit // head[0].numel()]
    return head.reshape(-1)[:limit].clone(memory_format=torch.contiguous_format)


def _gather_by_hand(root: nn.Module, flat: list[tuple[torch.Tensor, list[internals.FlatMember]]]) -> dict[str, Any]:
    """What `state_dict` would return for a model under FSDP1, without the flattened parameters."""
    flattened = {id(shard) for shard, _ in flat} | {id(member.original) for _, members in flat for member in members}
    state: dict[str, Any] = {}
    for prefix, module in root.named_modules(remove_duplicate=False):
        prefix += "." if prefix else ""
        hidden = internals.non_persistent_buffers(module)
        state |= {prefix + name: p for name, p in module.named_parameters(recurse=False) if id(p) not in flattened}
        state |= {prefix + name: b for name, b in module.named_buffers(recurse=False) if name not in hidden}
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            state[prefix + EXTRA_STATE] = module.get_extra_state()
    return state


def _add_flat(
    capture: Walker,
    shard: torch.Tensor,
    members: list[internals.FlatMember],
    prefixes: dict[str, nn.Module],
    child_key: Callable[[str], str],
    add: Callable[[Held], None],
) -> None:
    paths: dict[int, list[str]] = {}
    for prefix, module in prefixes.items():
        paths.setdefault(id(module), []).append(prefix)
    for member in members:
        in_flat = partial(_carve, capture.lowering, member, member.offset)
        in_original = partial(_carve, capture.lowering, member, 0)
        for key in dict.fromkeys(child_key(path + name) for owner, name in member.owners for path in paths[id(owner)]):
            if not member.is_plain:
                raise StateError(
                    f"{key!r} is under FSDP1 and is tensor-parallel or not contiguous. Put the model's sharded "
                    "state_dict() in the state, in place of the model."
                )
            add(in_flat(key, shard))
            if member.original is None:
                capture.parameters.setdefault(id(shard), []).append(Parameter(key, member.shape, in_flat))
            else:
                capture.parameters.setdefault(id(member.original), []).append(Parameter(key, member.shape, in_original))


def _carve(lowering: Lowering, member: internals.FlatMember, offset: int, key: str, flat: torch.Tensor) -> HeldTensor:
    return lowering.flat_range(key, flat.detach().view(-1)[offset : offset + member.count], member.shape, member.start)
