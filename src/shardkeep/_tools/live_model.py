"""What a live model of transformers or PEFT has besides its weights, and which of its weights are an adapter's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn

from shardkeep._errors import StateError, log, some
from shardkeep._formats.foreign import companions_in
from shardkeep._mapping import adapters, transformers_rules
from shardkeep._mapping.model_config import CONFIG
from shardkeep._mapping.transformers_rules import DEFAULT_GENERATION, GENERATION
from shardkeep._state.markers import Parts
from shardkeep._state.modules import plain_name, without_fabric
from shardkeep._storage.posix import PosixDirectory
from shardkeep._torch_internals import unwrapped_module

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def described_module(model: Any) -> nn.Module | None:
    """Return the one model of transformers or PEFT that a module is, or that it has inside a wrapper of any kind."""
    model = model.parts[0] if isinstance(model, Parts) and model.parts else model
    found: dict[str, nn.Module] = {}
    for name, each in without_fabric(model).named_modules() if isinstance(model, nn.Module) else ():
        is_inside = any(not outer or name.startswith(f"{outer}.") for outer in found)
        if not is_inside and (transformers_rules.model_in(each) is not None or adapters.configs_of(each)):
            found[name] = unwrapped_module(each)
    if len(found) > 1:
        raise StateError(f"The module has several models, at {some(map(repr, found))}. Pass one of them to export.")
    return next(iter(found.values()), None)


def describe(model: nn.Module, scratch: str) -> dict[str, str]:
    """Write the configs of a live model under `scratch`, and return them as the `files` of a checkpoint."""
    inner = described_module(model)
    return files_beside(inner, "peft" if adapters.configs_of(inner) else "hf", {}, False, scratch)


def adapter_state(model: nn.Module, files: Mapping[str, str]) -> dict[str, torch.Tensor] | None:
    """Return the tensors of a PEFT model that its base model does not have, or None for a model with no adapter.

    Those are the adapters, whatever else is trained, running statistics, and embeddings that were resized. `files` are
    those of `describe`.
    """
    inner = described_module(model)
    if not (names := set(adapters.configs_of(inner))):
        return None
    base = transformers_rules.model_in(cast(nn.Module, inner))
    is_resized = base is not None and transformers_rules.is_resized(base, files.get(CONFIG))

    def is_own(name: str, tensor: torch.Tensor) -> bool:
        parts = name.split(".")
        is_vocabulary = is_resized and bool(transformers_rules.VOCABULARY.search(name))
        return tensor.requires_grad or not names.isdisjoint(parts) or parts[-1] in _STATISTICS or is_vocabulary

    tensors = model.state_dict(keep_vars=True).items()
    return {plain_name(name): each for name, each in tensors if isinstance(each, torch.Tensor) and is_own(name, each)}


def files_beside(module: Any, to: str, given: dict[str, str], by_default: bool, scratch: str) -> dict[str, str]:
    """Return all the files other than weights, from those that were `given` and from the live model."""
    model = None if module is None else transformers_rules.model_in(module)
    (made := PosixDirectory(scratch).child("made")).make()
    files, beside = dict(given), dict[str, str]()
    if model is not None:
        origin = transformers_rules.origin_of(model)
        beside = companions_in(origin) if origin else {}
        files = beside if by_default else files
        if to == "hf":
            transformers_rules.write_description(model, made.location)
        elif CONFIG in beside:  # to see whether the vocabulary has changed
            files[CONFIG] = beside[CONFIG]
        if by_default and not any(
            name.startswith(("tokenizer", "preprocessor", "processor", "vocab")) for name in files
        ):
            log.warning("No tokenizer lies beside the model's config, so the export has none. Give it with files=.")
        elif by_default and transformers_rules.is_resized(model, beside.get(CONFIG)):
            log.warning(
                "The vocabulary has changed, and the export has the tokenizer from %s. If that has changed too, save "
                "it to a folder, and give that as files=.",
                origin,
            )
    if configs := adapters.configs_of(module):
        with open(made.path(adapters.CONFIG), "w", encoding="utf-8") as file:
            json.dump(configs[adapters.active_adapter(module)], file)
        if to == "peft":
            _warn_of_trained_base(module, configs[adapters.active_adapter(module)])
    own = {name: made.path(name) for name in made.names()}
    if default := own.pop(DEFAULT_GENERATION, None):
        files.setdefault(GENERATION, beside.get(GENERATION, default))
    return files | own


def _warn_of_trained_base(module: nn.Module, config: dict[str, Any]) -> None:
    def is_left_out(name: str) -> bool:
        return not adapters.slot_of(name) and not (name.endswith(".bias") and config.get("bias", "none") != "none")

    if trained := [repr(name) for name, each in module.named_parameters() if each.requires_grad and is_left_out(name)]:
        log.warning("These weights are trainable, and are no part of the adapter's files: %s.", some(trained))
