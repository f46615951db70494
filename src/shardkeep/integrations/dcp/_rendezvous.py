"""Make a `Collective` of the ranks that take part in one of DCP's saves or loads.

DCP does not tell its storage which process group it uses, so the ranks find each other through the plans that it
gathers and scatters. Those pass through the planner, which may swap them for cached ones. So a message is not read from
a plan: it delivers itself to the receiving thread when it is unpickled.

Each call has a channel to itself, since `dcp.async_save` runs beside whatever the job does next. A channel is used
again only if its last call succeeded on all its ranks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan

from shardkeep import CheckpointError
from shardkeep._support import Channel, Collective, collective_on, open_channel, resolve_group

Plan = TypeVar("Plan", SavePlan, LoadPlan)

_MOST_IDLE = 4
_NOT_MET = "The plans did not travel as they do in dcp.save and dcp.load. Give every rank shardkeep's storage."

_lock = threading.Lock()
_idle: weakref.WeakKeyDictionary[dist.ProcessGroup, deque[tuple[str, Channel]]] = weakref.WeakKeyDictionary()


class _Rendezvous(threading.local):
    """What this thread knows of the save or load that it is in."""

    def __init__(self) -> None:
        self.channels: dict[str, Channel] = {}  # idle ones, which no other thread may propose meanwhile
        self.proposals: dict[int, dict[str, int]] = {}  # on the coordinator: each rank's channels, with their sizes
        self.name = ""
        self.ranks: list[int] | None = None


_rendezvous = _Rendezvous()


class _Message:
    """Unpickles as a call of `deliver`, and leaves None in its place."""

    def __init__(self, deliver: Callable[..., None], *args: object) -> None:
        self._call = deliver, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _take_proposal(rank: int, channels: dict[str, int]) -> None:
    _rendezvous.proposals[rank] = channels


def _take_answer(name: str, ranks: list[int]) -> None:
    _rendezvous.name, _rendezvous.ranks = name, ranks


def job() -> dist.ProcessGroup | None:
    """All ranks, or None if this process is the only one."""
    return resolve_group(None, True)


def introduce(plan: Plan) -> Plan:
    """Attach this rank's idle channels to its plan. Every rank calls this before the plans are gathered."""
    _rendezvous.channels, _rendezvous.proposals, _rendezvous.ranks = {}, {}, None
    if (world := job()) is None:
        return plan
    with _lock:
        _rendezvous.channels = dict(_idle.pop(world, ()))
    sizes = {name: channel.world_size for name, channel in _rendezvous.channels.items()}
    return dataclasses.replace(plan, storage_data=_Message(_take_proposal, world.rank(), sizes))


def choose_channel(plans: list[Plan]) -> list[Plan]:
    """Choose a channel, and attach it to each plan. The coordinator calls this before the plans are scattered."""
    if len(plans) == 1:
        _take_answer("", [])
        return [dataclasses.replace(plans[0], storage_data=None)]
    proposals = _rendezvous.proposals
    if len(proposals) != len(plans):
        raise CheckpointError(_NOT_MET)
    first = next(iter(proposals.values()))
    shared = (name for name in first if all(each.get(name) == len(plans) for each in proposals.values()))
    answer = _Message(_take_answer, next(shared, None) or f"dcp-{secrets.token_hex(8)}", sorted(proposals))
    return [dataclasses.replace(plan, storage_data=answer) for plan in plans]


@contextlib.contextmanager
def new_call(operation: str, timeout: float) -> Iterator[Collective]:
    """Yield a collective, not yet entered, on the chosen channel. Every rank calls this once it has its plan."""
    world, name, ranks, channels = job(), _rendezvous.name, _rendezvous.ranks, _rendezvous.channels
    _rendezvous.channels, _rendezvous.proposals, _rendezvous.ranks = {}, {}, None
    if world is None:
        yield Collective(operation, timeout)
        return
    if ranks is None:
        raise CheckpointError(_NOT_MET)
    channel = (channels.pop(name, None) or _new_channel(world, name, ranks)) if ranks else None
    _keep(world, channels)
    yield collective_on(channel, operation, timeout)
    if channel is not None:
        _keep(world, {name: channel})


def _keep(world: dist.ProcessGroup, channels: dict[str, Channel]) -> None:
    with _lock:
        _idle.setdefault(world, deque(maxlen=_MOST_IDLE)).extend(channels.items())


def _new_channel(world: dist.ProcessGroup, name: str, ranks: list[int]) -> Channel:
    """Open a channel for some of the job's ranks, on the job's Store."""
    whole = open_channel(world, name)
    channel = Channel(whole.store, ranks.index(world.rank()), len(ranks), name=name, global_ranks=ranks)
    channel.store_address = whole.store_address
    channel.hosts_store, channel.store_rank = whole.hosts_store, whole.store_rank
    return channel
