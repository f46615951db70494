"""Load into an optimizer, fresh or not: allocate the state that the checkpoint lists, and never call `step`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardkeep import _torch_internals as internals
from shardkeep._core import keys
from shardkeep._core.plans import Rule
from shardkeep._core.tree import SPEC, Branch, Tensor
from shardkeep._errors import StateError, some
from shardkeep._io.torch_dtypes import DTYPE_NAMES, DTYPES, torch_dtype
from shardkeep._state import composites
from shardkeep._state.build import Builder, allocate
from shardkeep._state.capture import Capture
from shardkeep._state.findings import Findings
from shardkeep._state.held import Held, HeldBranch, HeldOptimizer, HeldValue, Parameter
from shardkeep._state.optimizers import (
    GROUPS,
    NOT_OPTIONS,
    STATE,
    add_branch,
    add_extras,
    algorithm_of,
    hold_slot,
    is_stepped,
    local_optimizer,
    unwrapped,
)
from shardkeep._state.optimizers import name_of as name_for_key
from shardkeep._state.results import Filled, Installed, Result, Supplied
from shardkeep._state.values import Encoder

# These choose kernels for the machine at hand, and are no part of what was learned.
_EXECUTION_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
_SCHEDULER_OPTIONS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


def _counts_in_tensors(optimizer: Any) -> bool:
    """Whether `step` must be a tensor. DeepSpeed's optimizers, and torch's before 1.12, saved a number."""
    return type(optimizer).step.__module__.startswith("torch.optim") and algorithm_of(optimizer) != "SparseAdam"


class OptimizerTarget:
    """One optimizer of the target. `match` matches the entries that this allocates.

    `filled_options` is shared by a load's optimizers: it has the option tensors that were filled, by their identity.
    """

    def __init__(
        self,
        held: HeldOptimizer,
        capture: Capture,
        builder: Builder,
        findings: Findings,
        match: Callable[[Held, int], Result],
        filled_options: dict[int, torch.Tensor],
    ) -> None:
        self._held, self._capture, self._builder, self._saved = held, capture, builder, builder.saved
        self._findings, self._match, self._filled_options = findings, match, filled_options
        self._optimizer = unwrapped(held.obj)
        self._local = local_optimizer(self._optimizer)
        self._tensors: dict[int, dict[Any, torch.Tensor]] = {}  # the state of each parameter that is being loaded
        self._names: dict[int, list[str]] = {}
        self._options: list[dict[str, Any]] = []

    def result(self) -> Result:
        findings, held = self._findings, self._held
        node = self._saved.tree[held.key]
        is_object = isinstance(node, Branch) and node.type == "object"
        if is_object and self._local is self._optimizer and keys.join(held.key, "param_groups") in self._saved.tree:
            # Its state_dict() took another form once it had stepped, as with a counter beside the parameters' state.
            held.state = self._capture.walk_object(held.key, self._local, self._local.state_dict())
            return self._match(held.state, 0)
        if not (isinstance(node, Branch) and keys.join(held.key, GROUPS) in self._saved.tree):
            return findings.problem(
                f"{held.key!r} is an optimizer in the target, but was not saved as one.",
                "If its state_dict() was saved, get that with read() and pass it to load_state_dict().",
            )
        root = HeldBranch(held.key, None, "optimizer")
        state, groups = add_branch(root, STATE), add_branch(root, GROUPS)
        state.closed = groups.closed = True
        owned = {id(tensor) for group in self._local.param_groups for tensor in group["params"]}
        for group, members in zip(self._optimizer.param_groups, held.groups, strict=True):
            for tensor, parameters in members:
                if not parameters:  # it is frozen, and not in the state
                    continue
                found = [each for each in parameters if keys.join(groups.key, self._name(each)) in self._saved.tree]
                if not found:
                    self._miss(groups, parameters, tensor.requires_grad)
                    continue
                names = self._names[id(tensor)] = [self._name(parameter) for parameter in found]
                groups.children |= {name: HeldValue(keys.join(groups.key, name), None, b"") for name in names}
                if id(tensor) in owned:
                    self._tensors[id(tensor)] = {}
                    for parameter in found:
                        self._add_slots(state, group, tensor, parameter)
        add_extras(self._capture, root, held)
        result = self._match(root, 0)
        self._options = [self._group_options(index, result.children[GROUPS]) for index in range(len(held.groups))]
        return Installed(root, result, self._install)

    def _name(self, parameter: Parameter) -> str:
        return name_for_key(self._saved.origin(parameter.key))

    def _miss(self, groups: HeldBranch, parameters: list[Parameter], is_trained: bool) -> None:
        key = keys.join(groups.key, self._name(parameters[0]))
        if not is_trained or any(self._findings.may_miss(parameter.key) for parameter in parameters):
            self._findings.missing.append(key)  # a weight that is frozen or may be new has no optimizer state
        else:
            self._findings.miss(key)

    def _add_slots(self, state: HeldBranch, group: dict[str, Any], tensor: torch.Tensor, parameter: Parameter) -> None:
        name = self._name(parameter)
        if keys.join(state.key, name) not in self._saved.tree or not is_stepped(tensor, parameter):
            return
        branch = add_branch(state, name)
        for key in self._saved.children(branch.key):
            node, slot = self._saved.tree[key], self._builder.name(key)
            branch.names[keys.last(key)] = slot
            if isinstance(node, Tensor) and not node.numpy:
                tensors = self._tensors[id(tensor)]
                if slot not in tensors:
                    tensors[slot] = self._allocate(key, slot, node, group, tensor, parameter)
                branch.children[keys.last(key)] = hold_slot(self._capture, key, tensors[slot], tensor, parameter)
            elif isinstance(node, Branch) and node.type == "subclass":
                made = self._tensors[id(tensor)]
                made[slot] = made[slot] if slot in made else self._allocate_subclass(key, slot, node, tensor)
                branch.children[keys.last(key)] = self._capture.walk(key, made[slot], Rule.STRICT)
            else:
                self._builder.devices[key] = tensor.device
                branch.children[keys.last(key)] = HeldValue(key, None, b"")
                if isinstance(node, Branch) and node.type == "dataclass" and not self._knows(node, tensor, slot):
                    self._findings.problem(f"{key!r} is a {node.detail}.", "Pass that class to sk.register first.")

    def _knows(self, node: Branch, tensor: torch.Tensor, slot: Any) -> bool:
        self._capture.classes.take_apart(self._local.state.get(tensor, {}).get(slot))
        return self._capture.classes.find(node.detail) is not None

    def _allocate_subclass(self, key: str, slot: Any, node: Branch, tensor: torch.Tensor) -> torch.Tensor:
        if type(self._local).__module__.startswith("torch.optim") and not composites.is_composite(
            internals.local_of(tensor)
        ):
            raise StateError(
                f"{key!r} is {composites.kind_text(node)}, which torch's {type(self._local).__name__} cannot update. "
                "Use the kind of optimizer that saved it, or leave the optimizer out of the target."
            )
        if isinstance(old := self._local.state.get(tensor, {}).get(slot), torch.Tensor):
            self._capture.classes.know(type(internals.local_of(old)))
        nodes = {self._builder.name(child): self._saved.tree[child] for child in self._saved.children(key)}
        inner = {
            name: (torch_dtype(key, each.dtype), each.shape) for name, each in nodes.items() if isinstance(each, Tensor)
        }
        spec = self._builder.build(keys.join(key, SPEC)) if SPEC in nodes else None
        return composites.allocate_shard(key, node, spec, inner, tensor, self._capture)

    def _allocate(
        self, key: str, slot: Any, node: Tensor, group: dict[str, Any], tensor: torch.Tensor, parameter: Parameter
    ) -> torch.Tensor:
        weight = self._saved.tree.get(parameter.key)
        is_scalar = not node.shape and (slot == "step" or bool(parameter.shape))
        # State saved in its parameter's dtype follows that dtype. Any other, as float32 beside bfloat16, is kept.
        follows = not is_scalar and isinstance(weight, Tensor) and weight.dtype == node.dtype
        dtype = DTYPE_NAMES[tensor.dtype] if follows else node.dtype
        if isinstance(weight, Tensor) and node.shape == weight.shape != parameter.shape and dtype in DTYPES:
            self._findings.resized.add(key)  # the weight itself is refused unless it may be resized
            return self._like(torch.zeros_like, tensor, DTYPES[dtype])
        per_element = not is_scalar and node.shape == parameter.shape
        old = self._local.state.get(tensor, {}).get(slot)
        old = None if getattr(old, "is_meta", False) else old
        shape = tensor.shape if per_element else node.shape
        if not is_scalar and isinstance(old, torch.Tensor) and old.shape == shape and old.dtype == DTYPES.get(dtype):
            return old
        if per_element and dtype in DTYPES:
            make = torch.zeros_like if parameter.carve else torch.empty_like  # a flat parameter has padding
            return self._like(make, tensor, DTYPES[dtype])
        if is_scalar:
            if isinstance(old, torch.Tensor) and old.shape == () and old.dtype == DTYPES.get(dtype):
                return old
            on_device = slot != "step" or group.get("fused") or group.get("capturable")
            return allocate(key, node, dtype, tensor.device if on_device else torch.device("cpu"))
        new = allocate(key, node, dtype, tensor.device)
        lowering = self._capture.lowering
        if isinstance(tensor, lowering.dtensor):  # replicated, as `new_zeros` makes factored state
            return lowering.dtensor.from_local(new, tensor.device_mesh, run_check=False)  # type: ignore[attr-defined, no-any-return]
        return new

    def _like(self, make: Any, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        local = internals.local_of(tensor)
        is_plain = not composites.is_composite(local)
        made = (
            make(local.detach(), dtype=dtype)
            if is_plain
            else torch.zeros(local.shape, dtype=dtype, device=local.device)
        )
        return made if local is tensor else internals.dtensor_like(tensor, made)

    def _group_options(self, index: int, groups: Filled) -> dict[str, Any]:
        """Return the saved options for a group of the target. All its parameters must have had the same options."""
        findings, held = self._findings, self._held
        names = [name for tensor, _ in held.groups[index] for name in self._names.get(id(tensor), ())]
        saved = {name: result.value for name in names if isinstance(result := groups.children[name], Supplied)}
        if not saved:
            return {}
        for name, value in saved.items():
            if not (type(value) is dict and type(value.get("index")) is int and type(value.get("options")) is dict):
                findings.problem(f"The saved group of {name!r} in {held.key!r} is malformed.")
                return {}
        encoder = Encoder(self._capture.classes, arrays=True)
        by_position = {value["index"]: name for name, value in saved.items()}
        # Not by position alone: each pipeline stage has a group 0 of its own.
        by_options: dict[bytes, str] = {}
        for name, value in saved.items():
            given = value["options"]
            learned = [(option, given[option]) for option in sorted(given, key=str) if option not in _EXECUTION_OPTIONS]
            by_options.setdefault(encoder.encode(learned, held.key), name)
        first, *others = by_options.values()
        options = dict(saved[first]["options"])
        if others:
            findings.problem(
                f"{first!r} and {others[0]!r} are in one group of {held.key!r}, but were saved in groups with "
                "different options.",
                "Group the parameters as before.",
            )
        if held.scheduled and list(by_position) != [index]:
            position, name = next(item for item in by_position.items() if item[0] != index)
            findings.problem(
                f"{name!r} is in group {index} of {held.key!r}, but was saved in group {position}.",
                "The scheduler holds its rates by position: put the groups in their saved order.",
            )
        current = self._optimizer.param_groups[index]
        absent = sorted(current.keys() - options.keys() - {*NOT_OPTIONS, *_EXECUTION_OPTIONS}, key=str)
        foreign = sorted(options.keys() - current.keys() - {*_SCHEDULER_OPTIONS, *_EXECUTION_OPTIONS}, key=str)
        if not findings.may_miss(keys.join(held.key, GROUPS)):
            self._check_kind({str(value.get("algorithm", "")) for value in saved.values()}, foreign, absent)
        for option in absent:
            key = f"{keys.join(held.key, GROUPS)}/{first}/{option}"
            findings.missing.append(key)
            findings.notice("These optimizer options were not saved, and keep their present values: {}.", key)
        return {name: value for name, value in options.items() if name not in _EXECUTION_OPTIONS or name not in current}

    def _check_kind(self, algorithms: set[str], foreign: list[str], absent: list[str]) -> None:
        key, own = self._held.key, algorithm_of(self._local)
        if own and (others := sorted(algorithms - {own, ""})):
            found = f"was saved by another kind of optimizer, {some(others)} and not {own}"
        elif len(foreign) > 1 and len(absent) > 1:
            # Releases of one optimizer add an option, or rename one. More than that, both ways, is another algorithm.
            found = f"seems to have been saved by another kind of optimizer, which had {some(foreign)} and not "
            found += some(absent)
        else:
            return
        self._findings.problem(
            f"{key!r} {found}.",
            f"Leave it out of the target, or pass allow_missing={keys.join(key, GROUPS)!r} to load it all the same.",
        )

    def _set_option(self, group: dict[str, Any], name: str, value: Any) -> None:
        old = group.get(name)
        if not (isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor | float)):
            group[name] = value
            return
        new = torch.empty_like(old).copy_(torch.as_tensor(value, dtype=old.dtype))
        if id(old) not in self._filled_options:
            self._filled_options[id(old)] = old.copy_(new)  # a captured graph holds this very tensor
        elif not torch.equal(old, new):
            group[name] = new  # groups that take a default share its tensor

    def _undo_casts(self, tensors: list[torch.Tensor]) -> None:
        """Restore the state that torch's `load_state_dict` cast to the parameter's dtype. An override may call that."""
        casts, lossy = [], set()
        for tensor in tensors:
            slots = self._local.state.get(tensor, {})
            for slot, loaded in self._tensors.get(id(tensor), {}).items():
                kept = slots.get(slot)
                if isinstance(kept, torch.Tensor) and kept.dtype == tensor.dtype != loaded.dtype:
                    a, b = internals.local_of(kept), internals.local_of(loaded)
                    if torch.equal(a, b.to(a)):
                        casts.append((slots, slot, loaded))
                        if not (loaded.is_floating_point() and torch.equal(a.to(b), b)):
                            lossy.add(slot)
        # A cast that loses nothing in any parameter may be meant: some optimizers return narrow state as float32.
        for slots, slot, loaded in casts:
            if slot in lossy:
                slots[slot] = loaded

    def _install(self, loaded: dict[str, Any]) -> None:
        optimizer, local = self._optimizer, self._local
        saved_state = loaded.pop(STATE)
        del loaded[GROUPS]
        state: dict[int, dict[Any, Any]] = {}
        groups = []
        for group, outer, options in zip(local.param_groups, optimizer.param_groups, self._options, strict=True):
            for name, value in options.items():
                self._set_option(outer, name, value)
            numbers = range(len(state), len(state) + len(group["params"]))
            shared = {name: value for name, value in outer.items() if name not in NOT_OPTIONS}
            groups.append({**group, **shared, "params": list(numbers)})
            for number, tensor in zip(numbers, group["params"], strict=True):
                if id(tensor) in self._tensors:
                    state[number] = {}
                    for name in self._names[id(tensor)]:
                        state[number] |= saved_state.get(name, {})
                    state[number] |= self._tensors[id(tensor)]
                else:
                    state[number] = local.state.get(tensor, {})
        tensors = [tensor for group in local.param_groups for tensor in group["params"]]
        if internals.loads_as_torch_does(local):
            # `load_state_dict` would cast all state to its parameter's dtype, and takes quadratic time.
            for number, tensor in enumerate(tensors):
                local.state.pop(tensor, None)
                if type(step := state[number].get("step")) in (int, float) and _counts_in_tensors(local):
                    on_device = any(group.get("fused") or group.get("capturable") for group in local.param_groups)
                    device = tensor.device if on_device else "cpu"
                    state[number]["step"] = torch.tensor(step, dtype=torch.float32, device=device)
                if state[number]:
                    local.state[tensor] = state[number]
            for group, packed in zip(local.param_groups, groups, strict=True):
                group.update({name: value for name, value in packed.items() if name != "params"})
        else:
            filled = {number: slots for number, slots in state.items() if slots}
            local.load_state_dict({"state": filled, "param_groups": groups, **loaded})
            self._undo_casts(tensors)
