"""Quantized weights: FP8 is dequantized on the way, and no other kind is parted from its scales."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from shardkeep._core import keys
from shardkeep._core.boxes import Box, Shape, split_box, whole
from shardkeep._core.tree import Tensor, Tree
from shardkeep._errors import StateError
from shardkeep._io.tensor_reads import ReadItem
from shardkeep._mapping.mapped_tensors import FLOATS, MappedTensor, SavedTensor

CONFIG_KEY = "quantization_config"
FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
QUANTIZED = (*FP8, "float4_e2m1fn_x2", "int8", "uint8", "int32", "uint32")

#: A `_scale_inv` always multiplies its weight. A `_scale` does so under these methods; elsewhere it may divide.
_MULTIPLYING = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "quark")
_SCALE = re.compile(
    r"(.*?)[._]+(?:(?:global_)?scales?(?:_inv|_2)?|zero_point|q?zeros?|g_idx|SCB|(?:nested_)?(?:absmax|quant_map)"
    r"|quant_state\..*)"
)
_WEIGHT_ENDINGS = ("", "_blocks", "_packed", "_qdata", "._data", ".weight", ".qweight", ".W_q")
_OF_ACTIVATIONS = ("input_scale", "activation_scale", "input_scale_ub")
_STEP = 1 << 20  # elements


def scales_in(dtypes: Mapping[str, str]) -> dict[str, str]:
    """Given the dtype of each dotted name, return the scales and zero points, each with its quantized weight."""
    found = {}
    if any(dtype in QUANTIZED for dtype in dtypes.values()):
        for name in dtypes:
            if match := _SCALE.fullmatch("." + name):
                weights = ((match[1] + ending)[1:] for ending in _WEIGHT_ENDINGS)
                if weight := next((each for each in weights if dtypes.get(each) in QUANTIZED), None):
                    found[name] = weight
    return found


def scales_of(reads: Iterable[ReadItem], tree: Tree) -> dict[str, ReadItem]:
    """Return the dotted keys of the saved scales whose quantized weights are being read, each with such a read."""
    items = {keys.dotted(item.key): item for item in reads if item.node.dtype in QUANTIZED}
    nodes = tree.items() if items else ()
    dtypes = {keys.dotted(key): node.dtype for key, node in nodes if isinstance(node, Tensor)}
    return {scale: items[weight] for scale, weight in scales_in(dtypes).items() if weight in items}


def refusal(weight: str, scale: str) -> str:
    return (
        f"{weight!r} is quantized, and is wrong without {scale!r}, for which the target has no place. shardkeep "
        "dequantizes only FP8 whose config.json says how it is scaled. Load into a model that is quantized in the same "
        "way, or dequantize with the library that made these weights."
    )


def dequantized(
    tensors: Mapping[str, MappedTensor], dtype: str, read_config: Callable[[], Mapping[str, Any]]
) -> tuple[dict[str, MappedTensor], list[str]]:
    """Return the tensors with each scaled FP8 weight as `dtype`, and the scales of activations that are left out."""
    result, dropped = dict(tensors), []
    weights = {name: each for name, each in tensors.items() if each.dtype in FP8 and isinstance(each, SavedTensor)}
    settings = read_config().get(CONFIG_KEY) if weights else None
    settings = settings if isinstance(settings, dict) else {}
    endings = ["_scale_inv", *["_scale"] * (settings.get("quant_method") in _MULTIPLYING)]
    for name, weight in weights.items():
        scale = next((name + ending for ending in endings if name + ending in tensors), None)
        if scale and tensors[scale].dtype in (*FLOATS, "float8_e8m0fnu"):
            factors = result.pop(scale)
            if factors.numel == 1:
                factors = factors.reshaped((1,) * len(weight.shape))
            result[name] = _Dequantized(dtype, weight, factors, _block(name, weight.shape, factors.shape, settings))
            unused = [name.rpartition(".")[0] + f".{each}" for each in _OF_ACTIVATIONS] + [f"{name}_activation_scale"]
            dropped += [each for each in unused if result.pop(each, None)]
    return result, dropped


def dequantized_model(
    tensors: dict[str, MappedTensor], config: dict[str, Any], dtype: str
) -> tuple[dict[str, MappedTensor], dict[str, Any]]:
    """Return a whole model in FP8 as one that is not quantized, with its config. Any other is returned as it is."""
    plain, _ = dequantized(tensors, dtype, lambda: config)
    if plain.keys() == tensors.keys():
        return tensors, config
    weights = {name: each.dtype for name, each in tensors.items() if each.dtype in QUANTIZED}
    for scale, weight in scales_in({name: each.dtype for name, each in plain.items()} | weights).items():
        raise StateError(refusal(weight, scale))
    if stray := next((name for name, each in plain.items() if each.dtype in FP8), None):
        raise StateError(f"{stray!r} is FP8 and has no scale, unlike the other weights, so they cannot be dequantized.")
    return plain, {name: value for name, value in config.items() if name != CONFIG_KEY}


def is_plain(tensors: Mapping[str, MappedTensor]) -> bool:
    """Whether no tensor is quantized, nor is a scale for quantizing one."""
    return not any(each.dtype in QUANTIZED or "weight_scale" in name for name, each in tensors.items())


def is_quantized(dtypes: Collection[str]) -> bool:
    return any(dtype in FP8 for dtype in dtypes)


def _block(name: str, shape: Shape, counts: Shape, settings: Mapping[str, Any]) -> Shape:
    """Return the elements that share a scale, along each axis. The shapes do not tell that if a last block is short."""
    stated = {tuple(each) for each in _stated_blocks(settings)}
    if len(counts) == len(shape):
        if all(count in (1, size) for count, size in zip(counts, shape, strict=True)):
            return tuple(max(1, size // count) for count, size in zip(counts, shape, strict=True))
        blocks = [(1,) * (len(shape) - 2) + each for each in stated if len(shape) >= 2]
        fitting = [each for each in blocks if tuple(-(-a // b) for a, b in zip(shape, each, strict=True)) == counts]
        if len(fitting) == 1:
            return fitting[0]
    said = f"blocks of {' or '.join(str(list(each)) for each in sorted(stated))}" if stated else "no block size"
    raise StateError(
        f"{name!r} is FP8 of shape {list(shape)} with scales of shape {list(counts)}, and config.json gives {said}. "
        f"Put the model's own config.json, with {CONFIG_KEY}.weight_block_size, beside the weights."
    )


def _stated_blocks(settings: Mapping[str, Any]) -> Iterator[list[int]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _stated_blocks(value)
        elif name in ("weight_block_size", "block_structure") and isinstance(value, list):
            yield from [value] * (len(value) == 2 and all(type(size) is int and size > 0 for size in value))


class _Dequantized(MappedTensor):
    """FP8 fits every wider type exactly, so it is read into the target and scaled there."""

    def __init__(self, dtype: str, weight: SavedTensor, factors: MappedTensor, block: Shape) -> None:
        super().__init__(dtype, weight.shape, [weight, factors])
        self._weight, self._factors, self._block = weight, factors, block

    def reads(self, box: Box, target: torch.Tensor) -> Iterator[ReadItem]:
        first = tuple(at // step for at, step in zip(box.offset, self._block, strict=True))
        last = ((at + size - 1) // step for at, size, step in zip(*box, self._block, strict=True))
        covering = Box(first, tuple(b - a + 1 for a, b in zip(first, last, strict=True)))
        factors = torch.empty(covering.shape, dtype=torch.float32, device="cpu")
        yield from self._factors.reads(covering, factors)
        yield ReadItem(self._weight.key, self._weight.node, box, target, partial(self._scale, box, factors))

    def _scale(self, box: Box, factors: torch.Tensor, target: torch.Tensor) -> None:
        factors, everything = factors.to(target.device), whole(box.shape)
        for part in split_box(everything, _STEP):
            spread = factors
            for axis, (base, at, size, step) in enumerate(zip(box.offset, *part, self._block, strict=True)):
                if factors.shape[axis] > 1:
                    indexes = torch.arange(base + at, base + at + size, device=target.device) // step - base // step
                    spread = spread.index_select(axis, indexes)
            target[part.within(everything)].mul_(spread)  # in float32, and rounded once
