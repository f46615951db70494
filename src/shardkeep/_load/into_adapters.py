"""The adapters of a PEFT model in the target: which of them a checkpoint fills, and what is refused."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardkeep._errors import StateError, some
from shardkeep._mapping import adapters
from shardkeep._mapping.transformers_rules import Tensors
from shardkeep._state.findings import Findings
from shardkeep._state.held import HeldTensor
from shardkeep._torch_internals import unwrapped_module


@dataclass
class Adapters:
    """`wanted` has the model's tensors by name, and `location` is the checkpoint's."""

    module: nn.Module
    wanted: dict[str, HeldTensor]
    findings: Findings
    location: str

    def keep(self, names: Iterable[str]) -> None:
        """Let these tensors of adapters stay as they are, since the checkpoint has only a base model."""
        configs = adapters.configs_of(unwrapped_module(self.module))
        for name in names:
            slot = adapters.slot_of(name)
            assert slot is not None
            if option := adapters.starts_from_base(configs.get(slot.adapter, {})):
                raise StateError(
                    f"With {option}, the adapter {slot.adapter!r} started from the weights that the model had then, "
                    f"and {self.location} has only a base model. Load the base model first, and wrap it after."
                )
            self.findings.optional.add(self.wanted[name].key)

    def fill(self, files: Tensors, stated: dict[str, Any]) -> Tensors:
        """Fill the active adapter, and whatever else the files have. The rest of the model stays as it is.

        `stated` is the config that lies beside the files.
        """
        location, module = self.location, unwrapped_module(self.module)
        adapter = adapters.active_adapter(module)
        own = adapters.configs_of(module)[adapter]
        adapters.check_kind(own)
        slots = {name: adapters.slot_of(name) for name in self.wanted}
        active = {name for name, slot in slots.items() if slot and slot.adapter == adapter}
        others = (name for name, slot in slots.items() if slot is None)
        targets = {adapters.file_name(name): name for name in (*others, *active)}
        advice = f"Wrap the model with the {adapters.CONFIG} that lies there."
        if differing := adapters.differences(stated, own):
            raise StateError(f"The adapter in {location} has {some(differing)}, unlike the target's. {advice}")
        layers = {(adapters.base_name(name) or "").rpartition(".")[0] for name in self.wanted}
        if strays := [repr(name) for name in files if name not in targets and adapters.layer_of(name) in layers]:
            raise StateError(f"The target has no place for {some(strays, 3)} of the adapter in {location}. {advice}")
        filled = {id(self.wanted[name].obj) for name in active if adapters.file_name(name) in files}
        absent = sorted(name for name in active if id(self.wanted[name].obj) not in filled)
        if not all(self.findings.may_miss(self.wanted[name].key) for name in absent):
            raise StateError(f"The adapter in {location} lacks {some(map(repr, absent), 3)}. {advice}")
        for name in active:
            slot = slots[name]
            if stated and slot and slot.kind in ("lora_A", "lora_embedding_A") and adapters.file_name(name) in files:
                rank = files[adapters.file_name(name)].shape[0]
                scales = [adapters.scale_of(config, slot.module, rank) for config in (stated, own)]
                if scales[0] != scales[1]:
                    raise StateError(
                        f"The adapter in {location} scales {slot.module!r} by {scales[0]:g}, and the target by "
                        f"{scales[1]:g}. Give the target the lora_alpha and use_rslora of that {adapters.CONFIG}."
                    )
        self.findings.kept.update(held.key for name, held in self.wanted.items() if name not in active)
        return {targets.get(name, name): tensor for name, tensor in files.items()}
