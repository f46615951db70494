"""Megatron's strategy objects. They carry settings only: shardkeep does every save and load."""

from . import async_utils, base, fully_parallel, torch

__all__ = ["async_utils", "base", "fully_parallel", "torch"]
