"""The error of this API, and the test for a checkpoint."""

from __future__ import annotations

from shardkeep import CheckpointError
from shardkeep._support import Path, directory_at, manifests

__all__ = ["CheckpointingException", "check_is_distributed_checkpoint"]


class CheckpointingException(CheckpointError):
    """A shard is malformed, or a save or a load failed."""


def check_is_distributed_checkpoint(checkpoint_dir: Path) -> bool:
    """Whether the directory holds a committed checkpoint, shardkeep's or Megatron's own."""
    names = directory_at(checkpoint_dir).names()
    return bool(manifests.generations(names)) or "metadata.json" in names
