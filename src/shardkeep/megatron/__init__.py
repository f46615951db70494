"""Megatron Core's checkpoint API, served by shardkeep."""

from shardkeep.megatron import dist_checkpointing
from shardkeep.megatron._install import install

__all__ = ["dist_checkpointing", "install"]
