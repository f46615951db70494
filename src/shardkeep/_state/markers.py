"""Wrappers with which users say what a piece of state is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


class Shard:
    """This rank's slice of a global tensor. A load fills `tensor` in place.

    Args:
        tensor: The elements that this rank holds. Any size will do, zero included.
        global_shape: The shape of the whole tensor.
        offset: The index in the whole tensor of the first element of `tensor`.
    """

    def __init__(self, tensor: torch.Tensor, global_shape: Sequence[int], offset: Sequence[int]) -> None:
        self.tensor, self.global_shape, self.offset = tensor, global_shape, offset

    def __repr__(self) -> str:
        shape = list(getattr(self.tensor, "shape", ()))
        return f"Shard(<tensor {shape}>, global_shape={self.global_shape}, offset={self.offset})"


class Parts(Sequence[Any]):
    """Several things under one key on one rank: shards of a tensor, or pipeline chunks, or their optimizers."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = list(parts)

    def __len__(self) -> int:
        return len(self.parts)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.parts)

    def __getitem__(self, index: Any) -> Any:
        return self.parts[index]

    def __repr__(self) -> str:
        return f"Parts({self.parts!r})"


class PerRank(Generic[T]):
    """State that differs by rank. Each rank's is kept, and comes back to that rank as `.value`."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


class RNG:
    """This process's global random generators: `random`, NumPy, torch, and the current CUDA device's."""

    def __repr__(self) -> str:
        return "RNG()"
