"""The options of a load."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from shardkeep._core import keys
from shardkeep._core.tree import Reason
from shardkeep._errors import CheckpointError
from shardkeep._mapping.rename import Rename, check_rename
from shardkeep._state.meta import Device, check_device

Extra = Literal["restore", "ignore", "error"]
Policy = Literal["error", "first", "keep"] | Callable[[list[Any]], Any]


class LoadOptions:
    def __init__(
        self,
        allow_missing: str | Iterable[str] = (),
        extra: Extra = "restore",
        per_rank: Policy | Mapping[str, Policy] = "error",
        cast: bool = False,
        rename: Rename | None = None,
        allow_resized: str | Iterable[str] = (),
        device: Device = None,
        share_reads: bool | None = None,
    ) -> None:
        self.may_resize, self.device = keys.matcher(allow_resized, "allow_resized"), check_device(device)
        self.may_miss = keys.matcher(allow_missing, "allow_missing")
        if extra not in ("restore", "ignore", "error"):
            raise CheckpointError(f"extra must be 'restore', 'ignore' or 'error', not {extra!r}.")
        if cast not in (True, False):
            raise CheckpointError(f"cast must be True or False, not {cast!r}.")
        if share_reads is not None and not isinstance(share_reads, bool):
            raise CheckpointError(f"share_reads must be True, False or None, not {share_reads!r}.")
        check_rename(rename)
        self.extra, self.cast, self.rename, self.share_reads = extra, cast, rename, share_reads
        self._by_key = isinstance(per_rank, Mapping)
        policies = per_rank if isinstance(per_rank, Mapping) else {"*": per_rank}
        self._policies = [(keys.matcher(glob, "per_rank"), policy) for glob, policy in policies.items()]
        for policy in policies.values():
            if not callable(policy) and policy not in ("error", "first", "keep"):
                raise CheckpointError(f"per_rank must be 'error', 'first', 'keep' or a function, not {policy!r}.")

    def policy(self, key: str, reason: Reason) -> Policy:
        policy: Policy = next((policy for matches, policy in self._policies if matches(key)), "error")
        # A function that merges data positions would choke on a generator's state, so it has to ask for one by key.
        return "error" if callable(policy) and reason in ("rng", "buffer") and not self._by_key else policy
