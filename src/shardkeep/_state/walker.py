"""What the code for modules and optimizers needs from the walk that calls it."""

from __future__ import annotations

from typing import Any, Protocol

import torch

from shardkeep._core.plans import Rule
from shardkeep._state.held import Held, HeldObject, HeldTensor, HeldValue, Parameter
from shardkeep._state.meta import Allocator
from shardkeep._state.records import Classes
from shardkeep._state.tensors import Lowering


class Walker(Protocol):
    """The part of `Capture` that the code for modules and optimizers calls back."""

    root: Held
    loading: bool
    classes: Classes
    lowering: Lowering
    allocator: Allocator | None
    parameters: dict[int, list[Parameter]]  # by the identity of the tensor that holds them
    tensors: list[HeldTensor]

    def walk(self, key: str, obj: Any, rule: Rule) -> Held: ...

    def walk_object(self, key: str, obj: Any, state: Any) -> HeldObject: ...

    def inline(self, key: str, obj: Any) -> HeldValue: ...

    def component(self, key: str, name: Any) -> str: ...

    def name_parameter(self, tensor: torch.Tensor, key: str) -> None: ...
