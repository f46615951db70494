"""What the strategies for the Trainer and for Fabric have in common."""

from __future__ import annotations

import glob
from collections.abc import Mapping
from typing import Any

from shardkeep import CheckpointError
from shardkeep._support import LoadOptions, Policy, RankLocal, StorageOptions, check_count, check_timeout
from shardkeep.integrations._lightning_paths import Found, Paths


class WithOptions:
    """A mixin that takes shardkeep's options, and passes all others to the Lightning strategy after it in the bases."""

    _is_replicated: bool  # whether every rank has the whole model

    def __init__(
        self,
        *args: Any,
        per_rank: Policy | Mapping[str, Policy] = "error",
        replicas: int = 1,
        check_replicas: bool = True,
        storage_options: StorageOptions = None,
        checkpoint_timeout: float = 1800,  # as long as Lightning waits for a rank
        **kwargs: Any,
    ) -> None:
        LoadOptions(per_rank=per_rank)
        check_timeout(checkpoint_timeout)
        check_count("replicas", replicas)
        if not kwargs.get("save_distributed_checkpoint", True):
            raise CheckpointError(
                "save_distributed_checkpoint=False asks for one file, and shardkeep saves a directory. Leave it out. "
                "For a file, use torch.save(shardkeep.read(path), file) afterwards."
            )
        super().__init__(*args, **kwargs)
        self._per_rank, self._storage_options, self._checkpoint_timeout = per_rank, storage_options, checkpoint_timeout
        self._save_options = {"replicas": replicas, "check_replicas": check_replicas}

    def _paths(self: Any, storage_options: StorageOptions = None) -> Paths:
        storage_options = self._storage_options if storage_options is None else storage_options
        leads_node = self.local_rank == 0
        return Paths(self.global_rank, leads_node, self._checkpoint_timeout, storage_options, self._save_options)

    def _policies(self, found: Found, defaults: Mapping[str, Policy]) -> dict[str, Policy]:
        """Return `per_rank` as a dict. The user's patterns come before `defaults`; a single policy comes after them."""
        # For buffers and generators, "error" means rank 0's or a new stream, with a warning.
        lenient: dict[str, Policy] = {
            glob.escape(key): "error"
            for key, node in found.tree.items()
            if isinstance(node, RankLocal) and node.reason in ("buffer", "rng")
        }
        defaults = {**defaults, **lenient}
        if isinstance(self._per_rank, Mapping):
            return {**self._per_rank, **{key: each for key, each in defaults.items() if key not in self._per_rank}}
        return {**defaults, "*": self._per_rank}
