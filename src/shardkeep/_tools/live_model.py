"""What a live model of transformers or PEFT has besides its weights, and which of its weights are an adapter's."""

from __future__ import annotations

import json
from collections.abc import Container, Mapping
from typing import Any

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


def is_module(obj: object) -> bool:
    """Whether this is a module, or a pipeline's chunks of one. Chunks can be state dicts, and a rank may hold none."""
    if isinstance(obj, Parts):
        return not obj.parts or any(isinstance(chunk, Mapping) or is_module(chunk) for chunk in obj)
    return isinstance(obj, nn.Module)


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


def describe(model: Any, scratch: str, with_base: bool = False) -> dict[str, str]:
    """Write the configs of a live model under `scratch`, and return them as the `files` of a checkpoint."""
    inner = _only_module(model)
    return files_beside(inner, "peft" if adapters.configs_of(inner) and not with_base else "hf", {}, False, scratch)


def _only_module(model: Any) -> nn.Module | None:
    try:
        return described_module(model)
    except StateError:  # no one config describes several models
        return None


def adapter_state(model: nn.Module, files: Mapping[str, str], trained: Container[object]) -> dict[str, Any] | None:
    """Return the state of a PEFT model without the frozen weights of its base, or None for a model with no adapter.

    What stays are the adapters, whatever is or was `trained`, running statistics, embeddings that were resized, and all
    that a module around the PEFT model has. `files` are those of `describe`.
    """
    if (inner := _only_module(model)) is None or not (names := set(adapters.configs_of(inner))):
        return None
    base = transformers_rules.model_in(inner)
    is_resized = base is not None and transformers_rules.is_resized(base, files.get(CONFIG))
    prefix = plain_name(next(f"{name}." if name else "" for name, each in model.named_modules() if each is inner))

    def stays(name: str, tensor: Any) -> bool:
        if not (name.startswith(prefix) and isinstance(tensor, torch.Tensor)) or tensor.requires_grad:
            return True
        parts = name.split(".")
        is_vocabulary = is_resized and bool(transformers_rules.VOCABULARY.search(name))
        return tensor in trained or not names.isdisjoint(parts) or parts[-1] in _STATISTICS or is_vocabulary

    state = {plain_name(name): each for name, each in model.state_dict(keep_vars=True).items()}
    return {name: each for name, each in state.items() if stays(name, each)}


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
