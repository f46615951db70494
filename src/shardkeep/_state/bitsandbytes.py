"""The layers of bitsandbytes, whose `state_dict` has scales that their `load_state_dict` does not take back."""

from __future__ import annotations

from typing import Any

#: In the names of the entries that hold some JSON in a tensor.
SETTINGS = ".quant_state.bitsandbytes__"


def is_layer(cls: Any) -> bool:
    return any(base.__module__ == "bitsandbytes.nn.modules" for base in cls.__mro__)


def restore_scales(layer: Any, state: dict[str, Any], prefix: str) -> None:
    """Take the scales of a layer out of its state, where it would refuse them."""
    start, weight = prefix + "weight.", layer.weight
    if parts := {name[len(start) :]: state.pop(name) for name in list(state) if name.startswith(start)}:
        layer.quant_state = weight.quant_state = type(weight.quant_state).from_dict(parts, weight.device)
    if getattr(weight, "SCB", None) is None:  # an 8-bit layer that has run keeps them elsewhere, and they are filled
        state.pop(prefix + "SCB", None)
