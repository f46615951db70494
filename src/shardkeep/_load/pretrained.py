"""Arrange saved weights for a target as Hugging Face's loaders would: dequantized, converted, tied, and into adapters.

This runs on the checkpoint as the match sees it, after the user's `rename`.
"""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from shardkeep._core import keys
from shardkeep._core.tree import Branch, Tensor, Unsaved
from shardkeep._errors import StateError
from shardkeep._formats.hf import NOTE
from shardkeep._lazy import cached_property
from shardkeep._load import module_hooks
from shardkeep._load.into_adapters import Adapters
from shardkeep._mapping import adapters, quantization
from shardkeep._mapping.mapped_tensors import FLOATS
from shardkeep._mapping.mapping import Mapping
from shardkeep._mapping.model_config import CONFIG, read_config
from shardkeep._mapping.transformers_rules import (
    GENERATION,
    TESTED,
    Rules,
    Tensors,
    derived_generation_config,
    has_rules,
    model_in,
    take_generation_config,
)
from shardkeep._state.capture import Capture
from shardkeep._state.findings import Findings
from shardkeep._state.flatten import Ties
from shardkeep._state.held import Held, HeldBranch, HeldObject, HeldParts, HeldTensor, HeldUnsaved, nodes_of
from shardkeep._state.meta import Initializer
from shardkeep._state.modules import without_fabric
from shardkeep._torch_internals import unwrapped_module

_HALVES = ("float16", "bfloat16")
_LARGEST_CHECKED = 1 << 24  # elements of a buffer that is computed again


#: Functions that take back what was changed in the target before the read, if the load is refused.
Undo = list[Callable[[], None]]


def arrange(capture: Capture, undo: Undo, saved: Mapping, findings: Findings) -> None:
    source = saved.source
    for key, parts in _containers(capture.root, source.conventions.bare_weights or NOTE in source.notes).items():
        if isinstance(saved.tree.get(key), Branch):
            _Weights(key, parts, saved, findings).arrange(undo)
    if source.conventions.drops_ties:
        _add_ties([held for held in nodes_of(capture.root) if isinstance(held, HeldTensor)], saved)


def _containers(root: Held, dicts_too: bool) -> dict[str, list[tuple[HeldBranch, nn.Module | None]]]:
    """Return the modules of a target by key, and perhaps its dicts. Pipeline stages share a key."""
    found: dict[str, list[tuple[HeldBranch, nn.Module | None]]] = {}
    pending = [root]
    while pending:
        held = pending.pop()
        if isinstance(held, HeldObject) and isinstance(held.state, HeldBranch) and isinstance(held.obj, nn.Module):
            found.setdefault(held.key, []).append((held.state, without_fabric(held.obj)))
        elif isinstance(held, HeldObject):
            pending.append(held.state)
        elif isinstance(held, HeldParts):
            pending += held.parts
        elif isinstance(held, HeldBranch):
            if dicts_too:
                found.setdefault(held.key, []).append((held, None))
            pending += (child for child in held.children.values() if not isinstance(child, HeldTensor))
    return found


def _add_ties(tensors: list[HeldTensor], saved: Mapping) -> None:
    """Add the missing names of tied weights. Of weights that share their memory, safetensors stores one."""
    ties = Ties()
    groups: dict[int, list[HeldTensor]] = {}
    for held in tensors:
        first = (ties.earlier(held) if held.pieces else None) or held
        groups.setdefault(id(first.obj), []).append(held)
    for group in groups.values():
        for stored in group:
            if isinstance(node := saved.tree.get(stored.key), Tensor):
                for key in (held.key for held in group if held.key not in saved.tree):
                    saved.put_tensor(key, saved.tensor(stored.key, node))
                break


def _retype(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    tensor.data = tensor.data.to(dtype)


class _Weights:
    """One model of the target, and the saved tensors under its key. Names are the last parts of their keys."""

    def __init__(
        self, key: str, parts: list[tuple[HeldBranch, nn.Module | None]], saved: Mapping, findings: Findings
    ) -> None:
        self._key, self._parts, self._saved, self._findings = key, parts, saved, findings
        self._module = parts[0][1]  # never take it for a truth value: a compiled one raises
        self._model = None if self._module is None else model_in(self._module)
        children = (child for branch, _ in parts for child in branch.children.items())
        self._wanted = {name: held for name, held in children if isinstance(held, HeldTensor)}
        self._nodes = {keys.last(k): node for k in saved.children(key) if isinstance(node := saved.tree[k], Tensor)}
        self._is_module = saved.tree[key] == Branch("module")
        self._is_pretrained = NOTE in saved.source.notes and not self._is_module
        self._configs = {} if self._module is None else adapters.configs_of(unwrapped_module(self._module))

    @cached_property
    def _rules(self) -> Rules | None:
        """The rules of the target's own class, or else those of the saved config."""
        if self._model is not None:
            return Rules.of_module(self._model)
        if self._is_pretrained and "transformers" in sys.modules and self._absent(self._nodes):
            with contextlib.suppress(StateError):  # the target may have nothing to do with that config
                return Rules.of_config(self._read(CONFIG), len(self._nodes), None)
        return None

    def _read(self, name: str) -> dict[str, Any]:
        source = self._saved.source
        return read_config(source.local_files[name]) if name in source.user_files else {}

    def _absent(self, present: Any) -> list[str]:
        return [name for name in self._wanted if name not in present and self._key_of(name) not in self._others]

    @cached_property
    def _others(self) -> set[str]:
        """The saved keys that are no plain tensors, such as buffers that differed by rank."""
        return {key for key in self._saved.children(self._key) if keys.last(key) not in self._nodes}

    def _key_of(self, name: str) -> str:
        return keys.join(self._key, name)

    def arrange(self, undo: Undo) -> None:
        has_fp8 = quantization.is_quantized([node.dtype for node in self._nodes.values()])
        if self._wanted and (self._is_pretrained or has_fp8 or self._absent(self._nodes)):
            before = {name: self._saved.tensor(self._key_of(name), node) for name, node in self._nodes.items()}
            after = self._converted(self._dequantized(before))
            self._replace(before, after)
            self._refuse_quantized(after)
        if self._module is not None and len(self._parts) == 1:
            self._run_hooks(self._module)
        if self._model is not None:
            self._refuse_unfused()
            self._widen(undo)
            self._take_generation_config(undo)
            self._check_buffers()

    def _replace(self, before: Tensors, after: Tensors) -> None:
        self._saved.remove(*(self._key_of(name) for name in before if name not in after))
        for name, tensor in after.items():
            if before.get(name) is not tensor:
                self._saved.put_tensor(self._key_of(name), tensor)

    def _run_hooks(self, module: nn.Module) -> None:
        saved = self._saved
        nodes = {keys.last(k): node for k in saved.children(self._key) if isinstance(node := saved.tree[k], Tensor)}
        if nodes.keys() - self._wanted.keys() and module_hooks.has_hooks(module):
            before = {name: saved.tensor(self._key_of(name), node) for name, node in nodes.items()}
            self._replace(before, after := module_hooks.as_loaded(module, before, self._wanted))
            used = {each.key for tensor in after.values() for each in tensor.saved()}
            dropped = (name for name, tensor in before.items() if used.isdisjoint(each.key for each in tensor.saved()))
            self._findings.skipped += map(self._key_of, dropped)

    def _dequantized(self, tensors: Tensors) -> Tensors:
        dtypes = Counter(held.dtype for held in self._wanted.values() if len(held.cut.shape) > 1)
        has_scales = any(name.endswith(("_scale_inv", "weight_scale")) for name in self._wanted)
        if quantization.is_quantized(dtypes) or has_scales or not (floats := [d for d in dtypes if d in FLOATS]):
            return tensors
        # As the narrowest type of the target, which no other loses by. Each tensor is scaled in its own.
        dtype = next(each for each in FLOATS if each in floats)
        tensors, dropped = quantization.dequantized(tensors, dtype, lambda: self._read(CONFIG))
        self._findings.skipped += map(self._key_of, dropped)
        return tensors

    def _converted(self, tensors: Tensors) -> Tensors:
        if self._module is not None and self._configs:
            adapters.check_unmerged(self._module)
        if adapters.is_adapter(tensors) and self._absent(tensors):
            if not self._configs:
                raise StateError(
                    f"{self._saved.source.location} is a PEFT adapter, and {keys.show(self._key)} has none. Load the "
                    "base model, wrap it with get_peft_model and this adapter's config, and then load the adapter."
                )
            return self._adapters().fill(tensors, self._read(adapters.CONFIG))
        if not self._configs or adapters.is_wrapped(tensors) or any(map(adapters.slot_of, tensors)):
            return self._as_from_pretrained(tensors, {name: name for name in self._wanted})
        bases = {name: base for name in self._wanted if (base := adapters.base_name(name))}
        if not (set(bases) & set(found := self._as_from_pretrained(tensors, bases))):
            return tensors
        self._adapters().keep(self._wanted.keys() - bases.keys())
        return found

    def _adapters(self) -> Adapters:
        assert self._module is not None
        return Adapters(self._module, self._wanted, self._findings, self._saved.source.location)

    def _as_from_pretrained(self, files: Tensors, bases: dict[str, str]) -> Tensors:
        """Return the tensors under the target's names. `bases` has the name of each in a model with no adapter."""
        shapes = {base: self._wanted[name].cut.shape for name, base in bases.items()}
        tensors, left = dict(files), dict[str, str]()
        rules = None if self._is_module else self._rules
        if rules:
            converted, others = rules.to_module(files, shapes)
            # Without a config, the names must show that these are a model's files, and not its `state_dict()`.
            is_known = self._is_pretrained and self._model is not None
            if is_known or len(converted.keys() & shapes) > len(files.keys() & shapes):
                tensors, left = converted | {name: files[name] for name in others}, others
            else:
                left = {name: name for name in files if name not in shapes}
            groups: dict[str, list[str]] = {}
            for tied, stored in rules.ties.items():
                groups.setdefault(stored, [stored]).append(tied)
            for group in groups.values():
                if present := [name for name in group if name in tensors]:
                    stored_tensor, is_used = tensors[present[0]], not shapes.keys().isdisjoint(group)
                    tensors |= {name: stored_tensor for name in group if name in shapes and name not in tensors}
                    if is_used and present[0] not in shapes:  # another pipeline stage has that name
                        del tensors[present[0]]
            missing, unexpected = rules.ignored(shapes.keys() - tensors.keys(), left.values())
            self._findings.optional.update(self._wanted[name].key for name, base in bases.items() if base in missing)
            for name in (name for name, new in left.items() if new in unexpected and name in tensors):
                self._findings.skipped.append(self._key_of(name))
                del tensors[name]
        placed = {name: tensors[base] for name, base in bases.items() if base in tensors}
        return {name: tensor for name, tensor in tensors.items() if name not in shapes} | placed

    def _refuse_quantized(self, tensors: Tensors) -> None:
        """Explain a weight that seems to be missing because it is packed under other names."""
        scales = quantization.scales_in({name: tensor.dtype for name, tensor in tensors.items()})
        strays = {scale: weight for scale, weight in scales.items() if scale not in self._wanted}
        absent = (name for name in self._absent(tensors) if not self._findings.may_stay(self._wanted[name].key))
        for name in absent if strays else ():
            module = (adapters.base_name(name) or name).rpartition(".")[0] + "."
            if scale := next((each for each in strays if each.startswith(module)), None):
                raise StateError(quantization.refusal(strays[scale], scale))

    def _refuse_unfused(self) -> None:
        """Without rules, fused experts seem to be missing, and the usual advice would leave them random."""
        fused = (name for name, held in self._wanted.items() if ".experts." in name and len(held.cut.shape) == 3)
        name = next((name for name in fused if self._key_of(name) not in self._saved.tree), None)
        if name and self._is_pretrained and not has_rules():
            raise StateError(f"To fuse the saved experts into {name!r}, install transformers {TESTED}.")

    def _widen(self, undo: Undo) -> None:
        """Make float32 of the tensors that `from_pretrained` gives so, whatever the rest of the model is."""
        saved = {name: self._saved.tree.get(held.key) for name, held in self._wanted.items() if held.dtype in _HALVES}
        names = [
            name
            for name, node in saved.items()
            if isinstance(node, Tensor) and node.dtype in FLOATS and (self._is_pretrained or node.dtype == "float32")
        ]
        if not (names and self._rules):
            return
        assert self._module is not None
        is_replicated = any(isinstance(each, nn.parallel.DistributedDataParallel) for each in self._module.modules())
        for name in self._rules.kept_in_float32(names, self._wanted[names[0]].dtype):
            held = self._wanted[name]
            if held.distributed or (is_replicated and isinstance(held.obj, nn.Parameter)):  # its wrapper knows its type
                self._findings.float32.add(held.key)
            else:
                undo.append(partial(_retype, held.obj, held.obj.dtype))
                _retype(held.obj, torch.float32)
                held.dtype = "float32"

    def _take_generation_config(self, undo: Undo) -> None:
        if GENERATION in self._saved.source.user_files and (old := derived_generation_config(self._model)):
            with contextlib.suppress(StateError, ValueError, TypeError):  # as `from_pretrained` passes over a bad one
                take_generation_config(self._model, self._read(GENERATION))
                undo.append(partial(setattr, self._model, "generation_config", old))

    def _check_buffers(self) -> None:
        """Warn of buffers that no file holds and that are not as the model computes them, as after `to_empty`."""
        for branch, module in self._parts:
            assert module is not None
            initializer = Initializer(module)
            for name, held in branch.children.items():
                if not isinstance(held, HeldUnsaved) or isinstance(self._saved.tree.get(held.key), Unsaved):
                    continue
                if type(held.obj) is not torch.Tensor or held.obj.is_meta or held.obj.numel() > _LARGEST_CHECKED:
                    continue
                value = initializer.value(name)
                if value is not None and not torch.allclose(held.obj.cpu().double(), value.double(), 0.01, 1e-7):
                    self._findings.missing.append(held.key)
                    self._findings.notice(
                        "These non-persistent buffers are not in checkpoints, and are not as the model computes them: "
                        "{}. If it was built on the meta device, leave out to_empty() and pass device= to the load.",
                        held.key,
                    )
