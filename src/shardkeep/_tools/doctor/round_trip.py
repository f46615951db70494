"""A save and a load by all ranks, compared and timed."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardkeep._comm.collective import Collective
from shardkeep._errors import DamageError
from shardkeep._load.opening import open_manifest
from shardkeep._load.pipeline import Load
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import StatePayload
from shardkeep._save.pipeline import Save
from shardkeep._state.markers import Shard
from shardkeep._state.options import LoadOptions
from shardkeep._storage.directory import Directory

#: The bytes of each rank. The next size is tried if a round trip took less than `_QUICK` seconds.
_SIZES = (2 << 20, 16 << 20, 128 << 20)
_QUICK = 1.0

Opener = Callable[[], Collective]


@dataclass(frozen=True)
class RoundTrip:
    """The bytes of all ranks, and the seconds that the slowest took."""

    bytes: int
    save_seconds: float
    load_seconds: float


def measure(open_call: Opener, directory: Directory) -> RoundTrip:
    for size in _SIZES:
        trip = _round_trip(open_call, directory.child(f"checkpoint-{size}"), size)
        if trip.save_seconds + trip.load_seconds > _QUICK:
            break
    return trip


def _round_trip(open_call: Opener, directory: Directory, size: int) -> RoundTrip:
    with open_call() as call:
        generator = torch.Generator().manual_seed(call.rank)
        saved = torch.empty(1, size // 8, dtype=torch.int64).random_(generator=generator)
        loaded = torch.zeros_like(saved)
        source, target = ({"data": Shard(x, (call.world_size, size // 8), (call.rank, 0))} for x in (saved, loaded))
        call.barrier()
    started = time.monotonic()
    with Save(call := open_call()) as saving, call:
        saving.run(StatePayload(LocalPlan(source)), SaveOptions(directory))
    between = time.monotonic()
    with Load(call := open_call()) as loading, call:
        loading.run(target, *open_manifest(call, directory), LoadOptions())
    seconds = between - started, time.monotonic() - between
    with open_call() as call:
        if not torch.equal(saved, loaded):
            raise DamageError("The loaded tensor differs from the saved one.")

        def slowest(times: list[tuple[float, float]]) -> RoundTrip:
            return RoundTrip(size * len(times), *map(max, zip(*times, strict=True)))

        return call.gather(seconds, slowest, (tuple[float, float], RoundTrip))
