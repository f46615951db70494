"""Rank 0's side of a save's first round: from the local plans to the global plan, and each rank's part of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import xxhash

from shardkeep._core import gc_pause
from shardkeep._core.planner import Plan, plan_save
from shardkeep._core.plans import Contents, EncodedPlan, Geometry, Structure
from shardkeep._core.union import RankGroup

_encode = msgspec.msgpack.encode


class Planned(NamedTuple):
    """A plan and the parts of its reply, in which ranks find theirs with `part_names`."""

    plan: Plan
    parts: dict[str, bytes]
    digest: bytes  # equal only if each rank's parts are
    basis: bytes  # a digest of the local plans without their contents
    rank_groups: list[RankGroup]


@gc_pause.paused()
def plan_globally(messages: Sequence[Sequence[bytes]], earlier: Planned | None = None) -> Planned:
    """Make the global plan. Local plans that differ from the `earlier` ones only in contents are not decoded again."""
    local_plans = list(map(EncodedPlan._make, messages))
    basis = _basis(local_plans)
    earlier = earlier if earlier and earlier.basis == basis else None
    rank_groups = earlier.rank_groups if earlier else _rank_groups(local_plans)
    _add_contents(rank_groups, local_plans)
    plan = plan_save(rank_groups, _overlays(local_plans, rank_groups), earlier.plan if earlier else None)
    if (
        earlier
        and plan.replica_indexes is earlier.plan.replica_indexes
        and plan.assignments == earlier.plan.assignments
    ):
        return earlier._replace(plan=plan)
    assignments = {
        _assignments_name(local_plans[rank_group.ranks[0]].structure): _encode(plan.assignments[rank_group])
        for rank_group in rank_groups
    }
    if earlier and plan.replica_indexes is earlier.plan.replica_indexes:
        parts = earlier.parts | assignments
    else:
        parts = assignments | {
            str(rank): _encode(replica_indexes) for rank, replica_indexes in plan.replica_indexes.items()
        }
    return Planned(plan, parts, xxhash.xxh3_128_digest(_encode((basis, assignments))), basis, rank_groups)


def _basis(local_plans: Sequence[EncodedPlan]) -> bytes:
    numbers: dict[bytes, int] = {}
    sent = [
        numbers.setdefault(blob, len(numbers))
        for each in local_plans
        for blob in (each.structure, each.geometry, each.overlay)
    ]
    return xxhash.xxh3_128_digest(_encode((sent, list(numbers))))


def _rank_groups(local_plans: Sequence[EncodedPlan]) -> list[RankGroup]:
    decode = functools.cache(msgspec.msgpack.Decoder(Geometry).decode)
    rank_groups: dict[bytes, RankGroup] = {}
    for rank, (structure, geometry, _, _) in enumerate(local_plans):
        if structure not in rank_groups:
            rank_groups[structure] = RankGroup(msgspec.msgpack.decode(structure, type=Structure))
        rank_groups[structure].ranks.append(rank)
        rank_groups[structure].geometries.append(decode(geometry))
    return list(rank_groups.values())


def _add_contents(rank_groups: list[RankGroup], local_plans: Sequence[EncodedPlan]) -> None:
    decode = msgspec.msgpack.Decoder(Contents).decode
    for rank_group in rank_groups:
        rank_group.contents = list(
            map(decode, dict.fromkeys([local_plans[rank].contents for rank in rank_group.ranks]))
        )


def _overlays(local_plans: Sequence[EncodedPlan], rank_groups: list[RankGroup]) -> Iterator[RankGroup]:
    """Yield the ranks grouped by overlay. This is a generator, so that a reused plan does not decode the overlays."""
    decode = msgspec.msgpack.Decoder(Structure).decode
    overlays: dict[bytes, RankGroup] = {}
    for rank_group in rank_groups:
        for rank, geometry in zip(rank_group.ranks, rank_group.geometries, strict=True):
            blob = local_plans[rank].overlay
            if blob not in overlays:
                overlays[blob] = RankGroup(decode(blob))
            overlays[blob].ranks.append(rank)
            overlays[blob].geometries.append(geometry)
    yield from overlays.values()


def part_names(blobs: EncodedPlan, rank: int) -> tuple[str, str]:
    """Return the names of the reply's parts that hold a rank's assignments and its replica indexes."""
    return _assignments_name(blobs.structure), str(rank)


def _assignments_name(structure: bytes) -> str:
    return f"assignments/{xxhash.xxh3_128_hexdigest(structure)}"
