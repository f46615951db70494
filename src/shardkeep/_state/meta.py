"""`device=`: memory for a target's meta tensors, and values for those of them that no checkpoint holds."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn

from shardkeep import _progress as progress
from shardkeep import _torch_internals as internals
from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._errors import CheckpointError, StateError, some
from shardkeep._mapping import adapters, transformers_rules
from shardkeep._state.tensors import Lowering

Device = torch.device | str | int | None


def check_device(device: Any) -> torch.device | None:
    try:
        parsed = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise CheckpointError(f"device must be such as 'cuda' or 'cpu', not {device!r}: {error}") from error
    if parsed is not None and parsed.type == "meta":
        raise CheckpointError("device names where meta tensors get their memory, such as 'cuda' or 'cpu'.")
    return parsed


class _Allocated(NamedTuple):
    key: str
    tensor: torch.Tensor
    old: torch.Tensor  # what `tensor` was, on the meta device
    initializer: Initializer | None = None
    name: str = ""


class Allocator:
    """Gives meta tensors memory. Each stays the same object, so ties and an optimizer's references to it survive."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._allocated: dict[int, _Allocated] = {}
        self._filled: set[int] = set()
        self._storages: set[torch.UntypedStorage] = set()

    def tensor(self, key: str, tensor: torch.Tensor, initializer: Initializer | None = None, name: str = "") -> None:
        if not tensor.is_meta:
            return
        is_sharded = isinstance(tensor, internals.dtensor_class())
        shared = StateError(
            f"{key!r} is on the meta device, and another tensor is a view of the same memory. device= would part the "
            "two, so build this module on a real device."
        )
        if not is_sharded:
            if (storage := tensor.untyped_storage()) in self._storages:
                raise shared
            self._storages.add(storage)
        try:
            new = torch.empty_like(internals.local_of(tensor), device=self._device)
        except (RuntimeError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise StateError(f"{key!r} cannot be given memory on {self._device}: {cause}") from error
        new = (internals.dtensor_like(tensor, new) if is_sharded else new).detach()
        if isinstance(tensor, nn.Parameter):
            new = nn.Parameter(new, tensor.requires_grad)
        elif not is_sharded:
            new.requires_grad_(tensor.requires_grad)
        vars(new).update(vars(tensor) | vars(new))  # a subclass has its inner tensors there
        try:
            torch.utils.swap_tensors(tensor, new)
        except RuntimeError as error:
            raise shared from error
        self._allocated[id(tensor)] = _Allocated(key, tensor, new, initializer, name)

    def module(self, key: str, module: nn.Module) -> None:
        """Give a module's tensors memory, and its non-persistent buffers their values."""
        initializer, unsaved = Initializer(module), []
        for name, tensor, is_saved in initializer.tensors():
            self.tensor(keys.join(key, keys.component(name)), tensor, initializer, name)
            if not is_saved and id(tensor) in self._allocated:
                unsaved.append(id(tensor))
        self._initialize(unsaved, "are non-persistent buffers, which no checkpoint holds")

    def holds(self, tensor: object) -> bool:
        return id(tensor) in self._allocated

    def finish(self, loaded: Collection[object], missing: Collection[object]) -> None:
        """Initialize the tensors that may be `missing`, and refuse any other that is not being `loaded`."""
        self._filled.update(map(id, loaded))
        self._initialize([id(each) for each in missing if self.holds(each)], "are not in the checkpoint")
        if left := [repr(each.key) for number, each in self._allocated.items() if number not in self._filled]:
            raise StateError(
                f"These tensors are on the meta device, and this checkpoint does not fill them: {some(left)}. "
                "If it is an adapter, load its base model first."
            )

    def undo(self) -> None:
        """Put the tensors back on the meta device, where nobody can take them for loaded ones."""
        while self._allocated:
            _, allocated = self._allocated.popitem()
            torch.utils.swap_tensors(allocated.tensor, allocated.old)

    def _initialize(self, identities: list[int], reason: str) -> None:
        unknown = []
        for identity in dict.fromkeys(identities).keys() - self._filled:
            key, tensor, _, initializer, name = self._allocated[identity]
            value = initializer.value(name) if initializer else None
            if value is None:
                unknown.append(repr(key))
                continue
            held = Lowering().tensor(key, tensor)
            for box, piece in zip(held.cut.boxes, held.pieces, strict=True):
                piece.detach().copy_(value[box.within(whole(value.shape))])
            self._filled.add(identity)
        if unknown:
            raise StateError(
                f"These tensors are on the meta device and {reason}, and the model does not compute them: "
                f"{some(sorted(unknown))}. Give them memory and values before the load, or give their module a "
                "reset_parameters() that fills them."
            )


class Initializer:
    """Computes the first value of a module's tensor as the model itself would, on a copy that has only that tensor."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._hollow: nn.Module | None = None

    def tensors(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """Yield each tensor with its name, and whether it is part of the module's state."""
        for prefix, module in internals.hollow_copy(self._root, lambda tensor: tensor).named_modules():
            hidden = internals.non_persistent_buffers(module)
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                yield f"{prefix}.{name}" if prefix else name, tensor, name not in hidden

    def value(self, name: str) -> torch.Tensor | None:
        """Return a whole tensor on the CPU, or None if the model does not fill it. Every rank gets the same."""
        progress.tick()
        if self._hollow is None:
            self._hollow = internals.hollow_copy(self._root, _placeholder)
        *path, attribute = name.split(".")
        lineage = [self._hollow.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
        placeholder, values = getattr(lineage[-1], attribute), []
        for filling in 0, 1:  # whatever the model leaves alone differs between the two
            blank = torch.full_like(placeholder, filling, device="cpu")
            setattr(lineage[-1], attribute, nn.Parameter(blank, False) if type(placeholder) is nn.Parameter else blank)
            with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(xxhash.xxh32_intdigest(name.encode()))
                _reset(lineage, name)
            values.append(getattr(lineage[-1], attribute).detach())
        setattr(lineage[-1], attribute, placeholder)
        is_filled = values[0].shape == placeholder.shape and values[0].is_cpu and torch.equal(*values)
        return values[0] if is_filled else None


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor or parameter on the meta device, with the whole shape of `tensor`."""
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty


def _placeholder(tensor: torch.Tensor) -> torch.Tensor:
    placeholder = meta_like(tensor)
    transformers_rules.mark_initialized(placeholder)
    return placeholder


def _reset(lineage: list[Any], name: str) -> None:
    """Run what initializes the tensor `name` of the last of some nested modules. A parent may do that for its child."""
    slot = adapters.slot_of(name)
    if slot and slot.kind != "modules_to_save":
        configs = next(filter(None, map(adapters.configs_of, lineage)), {})
        layer = next((each for each in reversed(lineage) if hasattr(type(each), "reset_lora_parameters")), None)
        start = configs.get(slot.adapter, {}).get("init_lora_weights")
        if layer is not None and start in (True, "gaussian"):
            layer.reset_lora_parameters(slot.adapter, start)
        return
    for depth in reversed(range(len(lineage))):
        model = next(filter(transformers_rules.is_model, reversed(lineage[: depth + 1])), None)
        # A parent may stumble over a child that a pipeline stage lacks. What then stays unfilled is reported.
        with contextlib.suppress(Exception):
            if model is not None:
                transformers_rules.initialize(model, lineage[depth])
            elif depth == len(lineage) - 1 and hasattr(lineage[depth], "reset_parameters"):
                lineage[depth].reset_parameters()
