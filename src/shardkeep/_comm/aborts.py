"""How a rank leaves a call: the abort that it writes, the error that it raises, and the wait of the Store's host."""

from __future__ import annotations

import contextlib
import time

from shardkeep._comm import clock
from shardkeep._comm.call_keys import CallKeys
from shardkeep._comm.channel import Channel
from shardkeep._comm.messages import Abort
from shardkeep._comm.store_client import StoreLost
from shardkeep._errors import ERROR_TYPES, CheckpointError, name_ranks


def verdict_for(error: CheckpointError, rank: int, host: str, reason: str) -> Abort:
    message = str(error) if error.ranks else f"On rank {rank} (host {host}): {error}"
    return Abort(type(error).__name__, message[:8192], error.ranks or [rank], time.time(), reason=reason)


def verdict_for_lost_store(channel: Channel, operation: str, lost: StoreLost) -> Abort:
    """Return the abort that the ranks still in the call will read if the Store comes back."""
    rank = channel.store_rank
    ranks = [channel.global_ranks.index(rank)] if rank is not None and rank in channel.global_ranks else []
    message = f"On rank {channel.rank}: {store_error(channel, operation, lost)}"
    return Abort("", message, ranks, time.time())


def error_for(verdict: Abort, channel: Channel) -> CheckpointError:
    ranks = [channel.global_ranks[rank] for rank in verdict.ranks]
    message = verdict.message
    if ranks != verdict.ranks:
        message += f" (Ranks are numbered within the group. In the job: {name_ranks(ranks)}.)"
    return ERROR_TYPES.get(verdict.error, CheckpointError)(message, ranks=ranks)


def store_error(channel: Channel, operation: str, lost: StoreLost) -> CheckpointError:
    rank = channel.store_rank
    at = f" at {channel.store_address}" if channel.store_address else ""
    server = f"The process that serves it{at}" if rank is None else f"Rank {rank}, which serves it{at},"
    return CheckpointError(
        f"Lost the job's Store during this {operation} ({lost}). {server} is dead, frozen or cut off.",
        ranks=[] if rank is None else [rank],
    )


def leave(call_keys: CallKeys, verdict: Abort | None, timeout: float, slowest_poll: float) -> None:
    """Count this rank out of the call. The Store's host waits for the others, since its exit would lose the verdict."""
    channel, key = call_keys.channel, call_keys.key("left")
    call_keys.used.append(key)
    expected = channel.world_size - (len(verdict.ranks) if verdict and verdict.silent else 0)
    started = clock.now()
    with contextlib.suppress(StoreLost):
        left = channel.client.run(lambda store: store.add(key, 1), min(timeout, 2.0))
        while channel.hosts_store and left < expected and (waited := clock.now() - started) < timeout:
            clock.sleep(min(slowest_poll, max(1e-4, waited / 8)))
            left = channel.client.run(lambda store: store.add(key, 0), timeout - waited)
