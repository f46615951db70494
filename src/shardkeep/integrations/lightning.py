"""Strategies for Lightning's Trainer: `Trainer(strategy=ShardkeepDDPStrategy())`. See docs/lightning.md."""

# ruff: noqa: E402
from __future__ import annotations

from shardkeep.integrations._hosts import require

require("lightning", "lightning")

from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from shardkeep.integrations._lightning_trainer import TrainerCheckpoints

__all__ = ["ShardkeepDDPStrategy", "ShardkeepModelParallelStrategy"]


class ShardkeepDDPStrategy(TrainerCheckpoints, DDPStrategy):
    """`DDPStrategy` with shardkeep's checkpoints. It takes the arguments of `DDPStrategy`, and these by keyword.

    Args:
        per_rank: What a rank gets of per-rank state at another world size, as in `shardkeep.load`.
        replicas: How many nodes keep each byte.
        check_replicas: Compare, by hash, the tensors that several ranks hold under one key.
        storage_options: Settings for an object store, beyond those in the environment.
        checkpoint_timeout: Seconds without progress after which a save or a load raises on every rank.
    """

    _is_replicated = True


class ShardkeepModelParallelStrategy(TrainerCheckpoints, ModelParallelStrategy):
    """`ModelParallelStrategy` with shardkeep's checkpoints, and the further arguments of `ShardkeepDDPStrategy`."""

    _is_replicated = False
