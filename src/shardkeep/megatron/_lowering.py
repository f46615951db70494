"""From Megatron's shards and classes to what `save` and `load` take."""

from __future__ import annotations

import enum
from typing import Any

import torch

from shardkeep import Record, StateError, register
from shardkeep._support import GENERATOR, Box, kind_of
from shardkeep.megatron._claims import ShardRegion
from shardkeep.megatron.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values


def dense(data: torch.Tensor) -> torch.Tensor:
    """A new tensor object on the same memory. Transformer Engine's quantized tensors are stored by their values."""
    is_quantized = type(data).__module__.startswith("transformer_engine")
    return (data.dequantize() if is_quantized else data).detach()


def storable(data: Any) -> Any:
    """Replace generators in an object's data with records. The RNG tracker holds generators under CUDA graphs."""
    if not any(isinstance(leaf, torch.Generator) for leaf in nested_values([data])):
        return data
    return dict_list_map_outplace(_generator_record, data)


def restored(data: Any) -> Any:
    """The inverse of `storable`. A generator copies its state, so this must wait until the load has filled that."""
    if not any(isinstance(leaf, Record) and leaf.name == GENERATOR for leaf in nested_values([data])):
        return data
    return dict_list_map_outplace(_generator, data)


def _generator_record(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Generator):
        return leaf
    _, args, state = leaf.__reduce__()  # type: ignore[misc, str-unpack, unused-ignore]
    return Record("dataclass", GENERATOR, {"args": args, "state": state})


def _generator(leaf: Any) -> Any:
    """Rebuild a generator from its record. The record stays on a machine that lacks the generator's device."""
    match leaf.data if isinstance(leaf, Record) and leaf.name == GENERATOR else None:
        case {"args": (torch.device() as device,), "state": (int(), _, torch.Tensor() as state)} if (
            device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_available())
        ):
            return torch.Generator(device).set_state(state)
    return leaf


def pieces_of(region: ShardRegion, data: torch.Tensor) -> list[tuple[Box, torch.Tensor]]:
    """The boxes of a shard, each with a view of `data`."""
    boxes = region.boxes()
    sizes = [box.numel for box in boxes]
    if region.flat is None and data.shape == region.size[len(region.size) - data.ndim :] and data.numel() == sum(sizes):
        return [(box, data.view(box.shape)) for box in boxes]
    if region.flat is not None and data.shape == (sum(sizes),):
        views = data.split(sizes) if boxes else ()  # type: ignore[no-untyped-call, unused-ignore]
        return [(box, view.view(box.shape)) for box, view in zip(boxes, views, strict=True)]
    declared = region.size if region.flat is None else (sum(sizes),)
    raise StateError(f"A shard of {region.key!r} declares the shape {declared}, but its data has {tuple(data.shape)}.")


def register_classes() -> None:
    """Let loads build the enums of a Megatron that is imported already, and the classes that torch.load may build."""
    allowed = (each for each in torch.serialization.get_safe_globals() if isinstance(each, type) and kind_of(each))
    for cls in allowed:
        register(cls)
    enums: list[type] = [enum.Enum]
    for cls in enums:
        enums += type.__subclasses__(cls)
        if cls.__module__.partition(".")[0] in ("megatron", "signal"):
            register(cls)
