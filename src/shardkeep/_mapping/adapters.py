"""PEFT's adapters, known by their names alone: in a wrapped model, in an adapter's files, and merged into the base."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from shardkeep._core.boxes import Box, split_box, whole
from shardkeep._errors import StateError, some
from shardkeep._io.tensor_reads import ReadItem
from shardkeep._mapping.mapped_tensors import FLOATS, MappedTensor, SavedTensor
from shardkeep._mapping.model_config import Config

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
#: What `PeftModel` puts before the base model's names. Adapters that were added with `add_adapter` have nothing there.
PREFIX = "base_model.model."

#: The kinds whose files are their tensors under the names below, and no more.
KINDS = ("LORA", "IA3", "LOHA", "LOKR")
_SLOTS = r"lora_[A-Za-z_]+|ia3_l|hada_\w+|lokr_\w+|modules_to_save|trainable_tokens_delta"
_IN_MODEL = re.compile(rf"(.+?)\.(?:token_adapter\.)?({_SLOTS})\.([^.]+)(\..+)?")
_IN_FILES = re.compile(rf"(.+?)\.(?:token_adapter\.)?(?:{_SLOTS})(?:\.weight|\.bias)?")
_INNER_LAYERS = re.compile(r"(?<=\.)(?:(?:token_adapter\.)?base_layer|original_module)\.")
_OWN = ("weight", "bias")  # no adapters' names: `lora_A.weight` is of a module that does without PEFT
_PAIRS = {"lora_A": "lora_B", "lora_embedding_A": "lora_embedding_B"}
#: With these, the first values do not depend on the base's weights, and leave them as they are.
_FREE_STARTS = (True, False, "gaussian", "orthogonal")
#: The options of a LoRA config that may be set when its update is `scale * B @ A`, and no more.
_PLAIN_OPTIONS = frozenset(
    [
        "peft_type", "task_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision",
        "inference_mode", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout", "bias",
        "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save",
        "fan_in_fan_out", "init_lora_weights", "loftq_config", "eva_config", "corda_config", "lora_ga_config",
        "megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config",
    ]
)  # fmt: skip
_OF_TRAINING = frozenset(["init_weights", "init_ia3_weights", "rank_dropout", "module_dropout"])
_STEP = 1 << 20  # elements


class Slot(NamedTuple):
    """A tensor of an adapter in a wrapped model, such as `<module>.lora_A.<adapter>.weight`."""

    module: str
    kind: str
    adapter: str
    rest: str


def slot_of(name: str) -> Slot | None:
    match = _IN_MODEL.fullmatch(name)
    return Slot(match[1], match[2], match[3], match[4] or "") if match and match[3] not in _OWN else None


def layer_of(name: str) -> str:
    """Return the base model's module that a tensor of an adapter's files belongs to."""
    match = _IN_FILES.fullmatch(name)
    return (match[1] if match else _INNER_LAYERS.sub("", name).rpartition(".")[0]).removeprefix(PREFIX)


def configs_of(module: object) -> dict[str, dict[str, Any]]:
    """Return the config of each adapter of a live model, as its file would have it."""
    configs = getattr(module, "peft_config", None)
    if not isinstance(configs, dict):
        return {}
    return {name: json.loads(json.dumps(config.to_dict(), default=sorted)) for name, config in configs.items()}


def active_adapter(module: Any) -> str:
    active = module.active_adapters
    names = list(active() if callable(active) else active)
    if len(names) != 1:
        raise StateError(f"The model has the active adapters {names}. Choose one with set_adapter().")
    return str(names[0])


def check_unmerged(module: torch.nn.Module) -> None:
    if any(getattr(each, "merged_adapters", None) for each in module.modules()):
        raise StateError("PEFT has added this model's adapter to its base weights. Call unmerge_adapter() first.")


def is_wrapped(names: Iterable[str]) -> bool:
    """Whether these are the names of a base model with adapters in it."""
    return any(".base_layer." in name or ".original_module." in name for name in names)


def is_adapter(names: Iterable[str]) -> bool:
    """Whether these are the names in an adapter's files."""
    return any(name.startswith(PREFIX) and _IN_FILES.fullmatch(name) for name in names)


def base_name(name: str) -> str | None:
    """Return the name in the base model for a tensor of a wrapped one, or None if only an adapter has it."""
    slot = slot_of(name)
    if slot and slot.kind != "modules_to_save":
        return None
    return _INNER_LAYERS.sub("", slot.module + slot.rest if slot else name).removeprefix(PREFIX)


def file_name(name: str) -> str:
    """Return the name in an adapter's files for a tensor of a wrapped model."""
    if slot := slot_of(name):
        if slot.kind == "modules_to_save":
            name = slot.module + slot.rest
        else:
            stem = name.removesuffix(f".{slot.adapter}{slot.rest}")
            name = stem if slot.kind == "lora_magnitude_vector" else stem + slot.rest
    return PREFIX + name.removeprefix(PREFIX)


def starts_from_base(config: Mapping[str, Any]) -> str | None:
    """Return the option by which an adapter's first values came from the base's weights, if any."""
    if config.get("use_dora"):
        return "use_dora=True"
    start = config.get("init_lora_weights", True)
    return None if start in _FREE_STARTS else f"init_lora_weights={start!r}"


def differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """Return a saved adapter's options under which the same tensors give another model than under `own`."""

    def meaning(config: Mapping[str, Any], name: str) -> object:
        if name == "init_lora_weights":
            return None if config[name] in _FREE_STARTS else config[name]
        is_unordered = isinstance(config[name], list) and name.endswith(("modules", "parameters"))
        return (sorted(config[name]) if is_unordered else config[name]) or None

    deciding = (saved.keys() & own.keys()) - (_PLAIN_OPTIONS - {"peft_type", "init_lora_weights"}) - _OF_TRAINING
    return [f"{name}={saved[name]!r:.60}" for name in sorted(deciding) if meaning(saved, name) != meaning(own, name)]


def scale_of(config: Mapping[str, Any], module: str, rank: int) -> float:
    """Return the factor of a module's LoRA update."""
    given, patterns = Config(config, CONFIG), config.get("alpha_pattern") or {}
    path = module.removeprefix(PREFIX)
    pattern = next((each for each in patterns if re.fullmatch(rf"(.*\.)?({each})", path)), None)
    alpha = Config(patterns, f"alpha_pattern of {CONFIG}").number(pattern) if pattern else given.number("lora_alpha")
    return alpha / (math.sqrt(rank) if given.flag("use_rslora") else rank)


def check_kind(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") not in KINDS:
        raise StateError(
            f"The adapter is of the kind {config.get('peft_type')!r:.80}, and shardkeep knows the files of "
            f"{', '.join(KINDS)}. Use PEFT's own save_pretrained and from_pretrained for it."
        )


def only_adapter(names: Iterable[str]) -> str:
    """Return the name of the one adapter in a wrapped model."""
    adapters = sorted({slot.adapter for slot in map(slot_of, names) if slot})
    if not adapters:
        raise StateError("There is no adapter of PEFT's among these weights. For a whole model, the format is 'hf'.")
    if len(adapters) > 1:
        raise StateError(
            f"The model has the adapters {some(map(repr, adapters))}. Leave out all but one, as with "
            f"drop='*.{adapters[-1]}*' or --drop."
        )
    return adapters[0]


def to_files(
    tensors: Mapping[str, MappedTensor], config: Mapping[str, Any], adapter: str, also: Iterable[str]
) -> dict[str, MappedTensor]:
    """Return an adapter's files, from a wrapped model's tensors. `also` names tensors of the base that go along."""
    check_kind(config)
    slots = {name: slot for name in tensors if (slot := slot_of(name))}
    own = {name for name, slot in slots.items() if slot.adapter == adapter}
    bias, also = str(config.get("bias", "none")), set(also)
    copied = {slots[name].module + slots[name].rest for name in own if slots[name].kind == "modules_to_save"}
    for name in tensors.keys() - slots.keys():
        is_trained = name.endswith(".bias") if bias == "all" else bias != "none" and name.endswith(".base_layer.bias")
        if (is_trained or base_name(name) in also) and _INNER_LAYERS.sub("", name) not in copied:
            own.add(name)
    tokens = [name for name in slots if name in own and slots[name].kind == "trainable_tokens_delta"]
    own -= {name for at, name in enumerate(tokens) if any(tensors[name] is tensors[each] for each in tokens[:at])}
    return {file_name(name): tensor for name, tensor in tensors.items() if name in own}


def merged(
    tensors: Mapping[str, MappedTensor], config: Mapping[str, Any], adapter: str, transposed: Collection[str] | None
) -> dict[str, MappedTensor]:
    """Return the base model's tensors, with a plain LoRA adapter added to them.

    `transposed` names the modules that keep their weights as GPT-2's do, if the model's class is known.
    """
    unusual = [f"{name}={value!r:.60}" for name, value in config.items() if value and name not in _PLAIN_OPTIONS]
    if config.get("peft_type") != "LORA" or unusual:
        raise _not_plain(
            f"has {some(unusual)}" if config.get("peft_type") == "LORA" else f"is {config.get('peft_type')}"
        )
    slots = {name: slot for name in tensors if (slot := slot_of(name))}
    base = {str(base_name(name)): tensor for name, tensor in tensors.items() if name not in slots}
    for name, slot in slots.items():
        if slot.adapter != adapter or slot.kind in _PAIRS.values():
            continue
        if slot.kind == "modules_to_save":
            base[str(base_name(name))] = tensors[name]
            continue
        weight = f"{slot.module}.weight".removeprefix(PREFIX)
        up = tensors.get(f"{slot.module}.{_PAIRS.get(slot.kind)}.{adapter}{slot.rest}")
        if up is None or len(up.shape) != 2:
            raise _not_plain(f"has {name!r}, which is not one of two matrices")
        if weight not in base:
            raise StateError(f"The checkpoint has {name!r}, but not the base model's {weight!r} to merge it into.")
        is_transposed = bool(config.get("fan_in_fan_out"))  # of the last layer that PEFT wrapped, and so not of all
        if transposed is not None:
            is_transposed = any(f".{slot.module}".endswith(f".{each}") for each in transposed)
        is_transposed |= slot.kind == "lora_embedding_A"
        scale = scale_of(config, slot.module, up.shape[1])
        factors = (tensors[name].transposed(0, 1), up.transposed(0, 1)) if is_transposed else (up, tensors[name])
        base[weight] = _Merged(weight, base[weight], *factors, scale)
    return base


def _not_plain(what: str) -> StateError:
    return StateError(
        f"Only plain LoRA is merged, and this adapter {what}. Write it in the format 'peft', and merge that with PEFT."
    )


class _Merged(MappedTensor):
    """`weight + scale * left @ right`."""

    def __init__(self, name: str, weight: MappedTensor, left: MappedTensor, right: MappedTensor, scale: float) -> None:
        if not isinstance(weight, SavedTensor) or weight.dtype not in FLOATS:
            raise _not_plain(f"lies on {name!r}, which is quantized")
        if weight.shape != (left.shape[0], right.shape[-1]) or (left.shape[1], weight.shape[1]) != right.shape:
            raise _not_plain(f"has matrices whose product does not have the shape of {name!r}")
        super().__init__(weight.dtype, weight.shape, [weight, left, right])
        self._weight, self._scale = weight, scale

    def reads(self, box: Box, target: torch.Tensor) -> Iterator[ReadItem]:
        (row, column), (rows, columns), rank = box.offset, box.shape, self._inputs[1].shape[1]
        parts = Box((row, 0), (rows, rank)), Box((0, column), (rank, columns))
        factors = [torch.empty(part.shape, dtype=torch.float32, device="cpu") for part in parts]
        for mapped, part, factor in zip(self._inputs[1:], parts, factors, strict=True):
            yield from mapped.reads(part, factor)
        yield ReadItem(self._weight.key, self._weight.node, box, target, partial(self._add, *factors))

    def _add(self, left: torch.Tensor, right: torch.Tensor, target: torch.Tensor) -> None:
        everything = whole(target.shape)
        for part in split_box(everything, _STEP):
            rows, columns = part.within(everything)
            target[rows, columns].add_((left[rows] @ right[:, columns]).mul_(self._scale))
