"""The first rounds of a load: agree on one save, and find which ranks can see each of its files."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from shardkeep import _progress as progress
from shardkeep._comm import clock
from shardkeep._comm.collective import Collective, distinct
from shardkeep._core import keys
from shardkeep._core.tree import Ranges, as_ranges, in_ranges
from shardkeep._errors import DamageError, log
from shardkeep._formats.native import discovery
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.native.discovery import ManifestSummary, lost_files
from shardkeep._formats.native.manifest import Manifest
from shardkeep._storage.directory import Directory

_FEW = 64  # up to this many files, a rank checks the size of each; with more, it checks its share
_CACHE_WAIT = 3.0  # seconds for which a network filesystem is asked again about files that no rank sees


class _Look(msgspec.Struct, array_like=True, frozen=True):
    """What one rank found in its directory."""

    summary: ManifestSummary
    host: str
    path: str
    looked: bool


class _Survey(NamedTuple):
    """The files that one rank sees, numbered as in `Manifest.sizes`, and what is wrong with others."""

    files: Ranges
    faults: dict[str, str]
    where: tuple[str, str, str]  # path, host, and the directory's identity


class _Choice(msgspec.Struct, array_like=True):
    save_id: str
    sender: int | None  # of the manifest, if some ranks lack it
    one_path: bool
    firsts: Ranges  # the first rank of each host and path
    one_store: bool  # all ranks passed one URL


class DirectoryContents(msgspec.Struct, array_like=True):
    """Ranks of one host that share a directory, and its files, numbered as in `Manifest.sizes`."""

    path: str
    ranks: Ranges
    files: Ranges


class Holders:
    """Finds the listings that have a file. Thousands of hosts have few files each, or all have the same."""

    def __init__(self, listings: Sequence[DirectoryContents]) -> None:
        self._edges = sorted({edge for listing in listings for span in listing.files for edge in span})
        self._between: list[list[DirectoryContents]] = [[] for _ in range(len(self._edges) + 1)]
        for listing in listings:
            for start, stop in listing.files:
                for each in self._between[bisect_right(self._edges, start) : bisect_right(self._edges, stop)]:
                    each.append(listing)

    def of(self, file: int) -> list[DirectoryContents]:
        return self._between[bisect_right(self._edges, file)]


@dataclass
class Located:
    """Where the files of a checkpoint are, as one rank sees them."""

    directory: Directory
    sizes: dict[str, int]  # in the order in which all ranks number the files
    listings: list[DirectoryContents] | None = None  # None if every rank sees every file
    shares: bool = False  # whether one rank may read for another a file that both can see
    is_first: bool = True  # among the ranks with this host and path; in an object store, each rank is
    fallback: Directory | None = None  # a slower directory with the same save, tried last


def locate(call: Collective, directory: Directory, fallback: Directory | None = None) -> tuple[Manifest, Located]:
    """Agree on a manifest. In an object store only rank 0 looks, unless the ranks passed different URLs."""
    found = _locate(call, directory, fallback, looks=call.rank == 0 or not directory.is_object_store)
    found = found or _locate(call, directory, fallback, looks=True)
    assert found is not None
    return found


def _locate(
    call: Collective, directory: Directory, fallback: Directory | None, *, looks: bool
) -> tuple[Manifest, Located] | None:
    doing = f"looking in {directory.location}"
    found = call.run(lambda: discovery.look(directory), doing) if looks else discovery.Found(ManifestSummary())
    absent = call.run(lambda: discovery.not_found(directory), doing) if call.rank == 0 and not found.manifest else None

    def choose(ranks: list[_Look]) -> _Choice | None:
        if any(not each.looked and each.path != ranks[0].path for each in ranks):
            return None
        summaries = [each.summary for each in ranks]
        different = list(dict.fromkeys(summaries))
        chosen, warnings = discovery.choose(different)
        if chosen is None:
            assert absent is not None
            raise absent
        for warning in warnings:
            log.warning("%s", warning)
        firsts = {(each.host, each.path): rank for rank, each in reversed(list(enumerate(ranks)))}
        sender = summaries.index(chosen) if len(different) > 1 else None
        one_path = len({path for _, path in firsts}) == 1
        one_store = one_path and directory.is_object_store
        return _Choice(chosen.save_id, sender, one_path, as_ranges(list(firsts.values())), one_store)

    choice = call.gather(_Look(found.summary, call.host, directory.label, looks), choose, (_Look, _Choice | None))
    if choice is None:
        return None
    manifest, sender = found.manifest, choice.sender
    lacks = found.summary.save_id != choice.save_id
    if sender is not None and (data := call.broadcast(found.data, bytes, sender, receive=lacks)):
        manifest = manifests.decode(data, f"The manifest that rank {sender} sent")
    assert manifest is not None
    located = Located(directory, manifest.sizes(), shares=True, fallback=fallback)
    if choice.one_store:
        if call.rank == 0 and fallback is None:
            call.run(lambda: _check_whole(directory, manifest), f"checking the files in {directory.location}")
        call.barrier()
        return manifest, located
    maybe_shared = choice.sender is None and choice.one_path and len(manifest.places) == 1
    located.is_first = directory.is_object_store or in_ranges(choice.firsts, call.rank)
    if not (maybe_shared and _all_is_here(call, directory, manifest, located.is_first)):
        located.listings = _survey(call, directory, manifest, fallback is None)
    return manifest, located


def _check_whole(directory: Directory, manifest: Manifest) -> None:
    sizes = manifest.sizes()
    found = directory.sizes(sizes)
    faults = {}
    for name, size in found.items():
        try:
            directory.check_size(name, sizes[name], size)
        except DamageError as error:
            faults[name] = str(error)
    if lost := [name for name, size in sizes.items() if found.get(name) != size]:
        raise lost_files(manifest, directory.location, lost, faults)


def _listed(directory: Directory, names: Iterable[str]) -> set[str]:
    return {keys.join(folder, name) for folder in {*map(keys.parent, names)} for name in directory.names(folder)}


def _all_is_here(call: Collective, directory: Directory, manifest: Manifest, is_first: bool) -> bool:
    """Whether all ranks see one directory, and every file in it. Copies at one path are not one directory.

    Each rank checks the sizes of its share of the files, and of two more. Caches are by host: one rank on each lists.
    """
    files = list(manifest.sizes().items())
    others = [files[(call.rank + step) % len(files)] for step in (0, len(files) // 2)] if files else []

    def check() -> bytes:
        if (is_first or len(files) <= _FEW) and not _listed(directory, dict(files)).issuperset(dict(files)):
            return b""
        for name, size in dict(files[call.rank :: call.world_size] + others).items():
            progress.tick()
            if directory.size(name) != size:
                return b""
        return b"1" + directory.identity().partition(":")[2].encode()  # each host numbers its devices in its own way

    here = call.run(check, f"checking the files in {directory.location}")
    return call.gather(here, lambda each: bool(each[0]) and len(set(each)) == 1, (bytes, bool))


def _survey(
    call: Collective, directory: Directory, manifest: Manifest, need_all: bool
) -> list[DirectoryContents] | None:
    sizes = manifest.sizes()
    deadline = clock.now() + min(_CACHE_WAIT, call.timeout)

    def look() -> _Survey:
        listed = _listed(directory, sizes)
        present = {number: name for number, name in enumerate(sizes) if name in listed}
        faults = {}
        for position, (number, name) in enumerate(list(present.items())):
            if len(present) <= _FEW or position % _FEW == call.rank % _FEW:
                progress.tick()
                try:
                    directory.check(name, sizes[name])
                except DamageError as error:
                    faults[name] = str(error)
                    del present[number]
        return _Survey(as_ranges(list(present)), faults, (directory.label, call.host, directory.identity()))

    def merge(surveys: list[_Survey]) -> list[DirectoryContents] | None:
        """Return None to look again, and no listings if every rank sees every file."""
        ranks: dict[tuple[Ranges, tuple[str, str, str]], list[int]] = {}
        for rank, (files, _, where) in enumerate(surveys):
            ranks.setdefault((files, where), []).append(rank)
        listings = [DirectoryContents(where[0], as_ranges(each), files) for (files, where), each in ranks.items()]
        spans = {span for listing in listings for span in listing.files}
        seen = {number for start, stop in spans for number in range(start, stop)}
        lost = [name for number, name in enumerate(sizes) if number not in seen]
        if lost and need_all:
            cached = directory.is_remote and not directory.is_object_store
            if clock.now() < deadline and len(manifest.places) == 1 and cached:
                return None
            faults = {name: text for each in distinct(each.faults for each in surveys) for name, text in each.items()}
            raise lost_files(manifest, directory.location, lost, faults)
        return listings if lost or len(listings) > 1 else []

    while True:
        own = call.run(look, f"checking the files in {directory.location}")
        listings = call.gather(own, merge, (_Survey, list[DirectoryContents] | None), split=True)
        if listings is not None:
            return listings or None
        clock.sleep(min(0.25, call.timeout / 4))
