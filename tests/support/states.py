"""Helpers for the tests of what a state may hold."""

import dataclasses
import struct
from collections import deque

import numpy as np
import torch


def bits(tensor):
    flat = tensor.detach().resolve_conj().resolve_neg()
    as_ints = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(flat.element_size())
    return (flat if as_ints is None else flat.view(as_ints)).numpy().tobytes()


def exact(value):
    """A form that is equal for two values only if their types, order and bits are."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, tuple(value.shape), bits(value)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, exact(value.tolist()) if value.dtype.hasobject else value.tobytes()
    if isinstance(value, dict):
        return kind, getattr(value, "default_factory", None), [(exact(k), exact(v)) for k, v in value.items()]
    if isinstance(value, list | tuple | deque):
        return kind, getattr(value, "maxlen", None), list(map(exact, value))
    if dataclasses.is_dataclass(value):
        return kind, [exact(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if kind.__name__.endswith("Namespace"):
        return kind, exact(vars(value))
    return kind, struct.pack("d", value) if kind is float else value


class Holder:
    """The simplest object with state."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
