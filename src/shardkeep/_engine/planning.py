"""The coordinator's side of a save's first round: from the ranks' offers to a plan, and each rank's part of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import xxhash

from shardkeep._engine import collector
from shardkeep._plan.offer import Blobs, Facts, Geometry, Outline
from shardkeep._plan.planner import Plan, plan_save
from shardkeep._plan.union import Cohort

_encode = msgspec.msgpack.encode


class Planned(NamedTuple):
    """A plan and the parts of its reply, in which ranks find theirs with `part_names`."""

    plan: Plan
    parts: dict[str, bytes]
    digest: bytes  # equal only if each rank's parts are
    basis: bytes  # a digest of the offers without their facts
    cohorts: list[Cohort]


@collector.paused()
def plan_offers(messages: Sequence[Sequence[bytes]], earlier: Planned | None = None) -> Planned:
    """Offers that differ from the `earlier` ones only in their facts are not decoded again."""
    offers = list(map(Blobs._make, messages))
    basis = _basis(offers)
    earlier = earlier if earlier and earlier.basis == basis else None
    cohorts = earlier.cohorts if earlier else _cohorts(offers)
    _add_facts(cohorts, offers)
    plan = plan_save(cohorts, _overlays(offers, cohorts), earlier.plan if earlier else None)
    if earlier and plan.seats is earlier.plan.seats and plan.orders == earlier.plan.orders:
        return earlier._replace(plan=plan)
    orders = {_orders_name(offers[cohort.ranks[0]].outline): _encode(plan.orders[cohort]) for cohort in cohorts}
    if earlier and plan.seats is earlier.plan.seats:
        parts = earlier.parts | orders
    else:
        parts = orders | {str(rank): _encode(seats) for rank, seats in plan.seats.items()}
    return Planned(plan, parts, xxhash.xxh3_128_digest(_encode((basis, orders))), basis, cohorts)


def _basis(offers: Sequence[Blobs]) -> bytes:
    numbers: dict[bytes, int] = {}
    sent = [
        numbers.setdefault(blob, len(numbers))
        for each in offers
        for blob in (each.outline, each.geometry, each.overlay)
    ]
    return xxhash.xxh3_128_digest(_encode((sent, list(numbers))))


def _cohorts(offers: Sequence[Blobs]) -> list[Cohort]:
    decode = functools.cache(msgspec.msgpack.Decoder(Geometry).decode)
    cohorts: dict[bytes, Cohort] = {}
    for rank, (outline, geometry, _, _) in enumerate(offers):
        if outline not in cohorts:
            cohorts[outline] = Cohort(msgspec.msgpack.decode(outline, type=Outline))
        cohorts[outline].ranks.append(rank)
        cohorts[outline].geometries.append(decode(geometry))
    return list(cohorts.values())


def _add_facts(cohorts: list[Cohort], offers: Sequence[Blobs]) -> None:
    decode = msgspec.msgpack.Decoder(Facts).decode
    for cohort in cohorts:
        cohort.facts = list(map(decode, dict.fromkeys([offers[rank].facts for rank in cohort.ranks])))


def _overlays(offers: Sequence[Blobs], cohorts: list[Cohort]) -> Iterator[Cohort]:
    """A generator, so that a plan that is reused does not pay for them."""
    decode = msgspec.msgpack.Decoder(Outline).decode
    overlays: dict[bytes, Cohort] = {}
    for cohort in cohorts:
        for rank, geometry in zip(cohort.ranks, cohort.geometries, strict=True):
            blob = offers[rank].overlay
            if blob not in overlays:
                overlays[blob] = Cohort(decode(blob))
            overlays[blob].ranks.append(rank)
            overlays[blob].geometries.append(geometry)
    yield from overlays.values()


def part_names(blobs: Blobs, rank: int) -> tuple[str, str]:
    """The parts of the reply that hold a rank's orders and its seats."""
    return _orders_name(blobs.outline), str(rank)


def _orders_name(outline: bytes) -> str:
    return f"orders/{xxhash.xxh3_128_hexdigest(outline)}"
