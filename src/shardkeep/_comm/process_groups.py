"""Open collectives and channels for a torch process group. Only the group's Store is used, never its collectives."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
import xxhash

from shardkeep._comm.channel import Channel
from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective
from shardkeep._comm.interrupts import is_interrupt, on_error
from shardkeep._comm.messages import Identity
from shardkeep._comm.store_collective import StoreCollective
from shardkeep._comm.store_host import find_store_host
from shardkeep._errors import CheckpointError
from shardkeep._torch_internals import collectives_run, group_store

T = TypeVar("T")

_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def resolve_group(group: dist.ProcessGroup | None, collective: bool) -> dist.ProcessGroup | None:
    """Return the group to act with, or None to act alone."""
    if not collective or not dist.is_available() or (group is None and not dist.is_initialized()):
        return None
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise CheckpointError(f"group must be a process group that this rank belongs to, not {group!r}.")
    return group if group.size() > 1 else None


def is_timeout(timeout: object) -> bool:
    return isinstance(timeout, int | float) and not isinstance(timeout, bool) and 0 < timeout < math.inf


def check_timeout(timeout: object) -> None:
    if not is_timeout(timeout):
        raise CheckpointError(f"timeout must be a positive, finite number of seconds, not {timeout!r}.")


def open_collective(
    operation: str, path: object, timeout: float, group: dist.ProcessGroup | None, step: int | None = None
) -> Collective:
    """Open the group's next collective. This must not fail on one rank alone, so arguments are checked inside it."""
    timeout = timeout if is_timeout(timeout) else DEFAULT_TIMEOUT
    if group is None:
        return Collective(operation, timeout)
    name = xxhash.xxh32_intdigest(os.path.basename(str(path).rstrip("/")).encode(errors="replace"))
    return StoreCollective(_channel_of(group), Identity(operation, step, name, collectives_run(group)), timeout)


def expect_collective(open_call: Callable[[], Collective | None]) -> None:
    """Have an interrupt fail the collective that this call has yet to open, so that the ranks stay in step."""

    def fail(error: BaseException) -> None:
        if is_interrupt(error) and (call := open_call()):
            call.abandon(error)

    on_error("collective", fail)


def as_one_call(group: dist.ProcessGroup | None, open_call: Callable[[], Collective], work: Callable[[], T]) -> T:
    """Return `work()`, whose collectives count as one call. A rank that is interrupted cannot tell how many follow."""
    if group is None:
        return work()
    channel = _channel_of(group)

    def fail_next_part(error: BaseException) -> None:
        if channel.part and is_interrupt(error):
            open_call().abandon(error)
        channel.part = None

    on_error("parts", fail_next_part)
    channel.part = 0
    result = work()
    channel.part = None
    return result


def collective_on(
    channel: Channel | None, operation: str, timeout: float = DEFAULT_TIMEOUT, step: int | None = None
) -> Collective:
    """Return a collective on a side channel, or that of this process alone if there is no channel."""
    if channel is None:
        return Collective(operation, timeout)
    return StoreCollective(channel, Identity(operation, step), timeout)


def side_channel(group: dist.ProcessGroup | None, key: object = None) -> Channel | None:
    """Open a channel for calls that run beside the group's others. All ranks must open theirs in the same order.

    A rank that was interrupted gets the same channel again by the same `key`.
    """
    if group is None:
        return None
    numbers = _channel_of(group).side_channels
    return open_channel(group, f"side{numbers.setdefault(key or object(), len(numbers) + 1)}")


def _channel_of(group: dist.ProcessGroup) -> Channel:
    if group not in _channels:
        _channels[group] = open_channel(group, "main")
    return _channels[group]


def open_channel(group: dist.ProcessGroup, name: str) -> Channel:
    store = group_store(group)
    channel = Channel(store, group.rank(), group.size(), name=name, global_ranks=dist.get_process_group_ranks(group))
    find_store_host(channel)
    return channel
