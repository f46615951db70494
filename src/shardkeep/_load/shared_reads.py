"""Read once what many ranks need.

Files are cut into stripes. The ranks that need a stripe form a team, and one of them, its owner, reads it and keeps
it until the others have had it. This only saves reads: a rank that lags too far is served by reading again.

A few ranks on one local disk need no team. They read through the page cache, which does the same work for less.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from shardkeep._comm.collective import Reply, ranks_by_value
from shardkeep._core.tree import Ranges, as_ranges
from shardkeep._io.buffer_pool import REQUEST

STRIPE = REQUEST
_TEAM = 16  # more would need as many connections, and neighbouring ranks are usually on one node
_MANY_READERS = 8  # of a local disk; a network filesystem gains from two
_WORTH_CONNECTING = 8 << 20
_SLIVER = 32  # four readers of this fraction of a file add a tenth to its reads

Stripe = tuple[int, int]  # a file's number, and the stripe's number in that file

#: For each stripe that a rank gets from a team: its owner, and how many requests the rank makes for it.
Routes = dict[Stripe, tuple[int, int]]


class Needs(msgspec.Struct, array_like=True):
    stripes: dict[int, Ranges]
    here: list[int]
    least: int | None  # readers that make a team pay; None if there may be no teams
    forced: bool


class Reader(NamedTuple):
    needs: Needs
    host: str


class Sharing(NamedTuple):
    """Whether each rank has a part with its teams, and the files to read through the page cache."""

    has_teams: bool
    cached: Ranges


class Team(msgspec.Struct, array_like=True):
    """Ranks that share runs of stripes. The ranks that can see the files own the stripes in rotation."""

    ranks: tuple[int, ...]
    owners: tuple[int, ...]
    runs: list[tuple[int, int, int]]  # file, first stripe, stop


Shared = list[Team]


def owners(plan: Shared) -> Iterator[tuple[Stripe, int, tuple[int, ...]]]:
    """Yield each shared stripe, its owner and its team."""
    for team in plan:
        for file, start, stop in team.runs:
            for stripe in range(start, stop):
                yield (file, stripe), team.owners[(file + stripe) % len(team.owners)], team.ranks


def _touched(requests: Iterable[tuple[int, int, int]]) -> Iterator[tuple[Stripe, int]]:
    for file, start, stop in requests:
        for stripe in range(start // STRIPE, -(-stop // STRIPE)):
            yield (file, stripe), min(stop, (stripe + 1) * STRIPE) - max(start, stripe * STRIPE)


def needs(
    requests: list[tuple[int, int, int]],
    sizes: Mapping[int, int],
    here: set[int],
    remote: bool,
    forced: bool | None,
    may_trade: bool = True,
) -> Needs:
    """Return the stripes that `requests` of (file, start, stop) cover by half or more; if `forced`, all they touch.

    `may_trade` says whether one rank's bytes may stand for another's.
    """
    needed: Counter[Stripe] = Counter()
    for stripe, size in _touched(requests if forced is not False else ()):
        needed[stripe] += size
    files: dict[int, list[int]] = {}
    for (file, number), size in sorted(needed.items()):
        if forced or 2 * size >= min(STRIPE, sizes[file] - number * STRIPE):
            files.setdefault(file, []).append(number)
    stripes = {file: as_ranges(numbers) for file, numbers in files.items()}
    least = 2 if remote or forced else _MANY_READERS
    return Needs(stripes, sorted(here & files.keys()), least if may_trade else None, bool(forced))


def form_teams(readers: list[Reader]) -> Reply[Sharing]:
    """Decide which reads are shared, and how."""
    asked = ranks_by_value(reader.needs for reader in readers)
    edges: dict[int, list[tuple[int, int]]] = {}
    for rank_group, (need, _) in enumerate(asked):
        for file, ranges in need.stripes.items():
            edges.setdefault(file, []).extend((edge, rank_group) for span in ranges for edge in span)
    least = min(need.least or len(readers) + 1 for need, _ in asked)
    here = [set(need.here) for need, _ in asked]
    # Replicas read the same thousands of files, so teams are formed once for each set of readers.
    runs: dict[frozenset[tuple[int, bool]], list[tuple[int, int, int]]] = {}
    for file, marks in edges.items():
        inside: set[tuple[int, bool]] = set()
        count = 0
        for (start, rank_group), (stop, _) in itertools.pairwise(sorted(marks)):
            reader = rank_group, file in here[rank_group]
            inside ^= {reader}
            count += len(asked[rank_group][1]) * (1 if reader in inside else -1)
            if start < stop and count > 1:
                runs.setdefault(frozenset(inside), []).append((file, start, stop))
    plans: list[list[msgspec.Raw]] = [[] for _ in readers]
    spared = 0
    crowded: list[tuple[bool, list[tuple[int, int, int]]]] = []  # runs that one host reads repeatedly, and if by teams
    for members, shared in runs.items():
        size = STRIPE * sum(stop - start for _, start, stop in shared)
        ranks = sorted((rank, sees) for each, sees in members for rank in asked[each][1])
        teams = list(_teams(ranks, shared)) if len(ranks) >= least else []
        for team in teams:
            spared += size * (len(team.ranks) - 1)
            encoded = msgspec.Raw(msgspec.msgpack.encode(team))
            for rank in team.ranks:
                plans[rank].append(encoded)
        # A rank that cannot see a file is served by a host that can.
        if len({readers[rank].host for rank, sees in ranks if sees}) < len(ranks):
            crowded.append((bool(teams), shared))
    has_teams = spared >= _WORTH_CONNECTING * len(readers) or (spared > 0 and any(need.forced for need, _ in asked))
    cached = _worth_caching([run for teamed, each in crowded if not (teamed and has_teams) for run in each], edges)
    return Reply(Sharing(has_teams, cached), dict(enumerate(plans)) if has_teams else {})


def _worth_caching(runs: list[tuple[int, int, int]], edges: dict[int, list[tuple[int, int]]]) -> Ranges:
    """Return the files of which `runs` are more than a sliver. Direct reads are faster for bytes with one reader."""
    stripes: Counter[int] = Counter()
    for file, start, stop in runs:
        stripes[file] += stop - start
    return as_ranges([file for file, count in stripes.items() if _SLIVER * count > max(edges[file])[0]])


def _teams(readers: list[tuple[int, bool]], runs: list[tuple[int, int, int]]) -> Iterator[Team]:
    count = -(-len(readers) // _TEAM)
    for number in range(count):
        team = readers[len(readers) * number // count : len(readers) * (number + 1) // count]
        if seeing := tuple(rank for rank, sees in team if sees):
            yield Team(tuple(rank for rank, _ in team), seeing, runs)


def routes(requests: list[tuple[int, int, int]], plan: Shared) -> Routes:
    visits = Counter(stripe for stripe, _ in _touched(requests))
    return {stripe: (owner, visits[stripe]) for stripe, owner, _ in owners(plan)}
