"""Open a checkpoint on all ranks together: agree on its format, and find which ranks can see its files."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeVar

import xxhash

from shardkeep._comm.collective import Collective, ranks_by_value
from shardkeep._core import keys
from shardkeep._core.tree import as_ranges
from shardkeep._errors import CheckpointError, NotFoundError, log, name_ranks, printable, some
from shardkeep._formats.native.reader import NativeSource, source_of
from shardkeep._formats.registry import FORMATS, TOKENIZER_FOLDER, VERL_FOLDER, Detected, detect, explain
from shardkeep._io.source import Source
from shardkeep._io.stored_file import record_of
from shardkeep._load.locate import DirectoryContents, Located, locate
from shardkeep._load.peer_files import PeerFiles
from shardkeep._storage.directory import Directory
from shardkeep._storage.objects import ObjectDirectory

T = TypeVar("T")

#: What the ranks do once they have looked at their paths.
_Next = Literal[
    "manifest",  # find the manifest; this also reports that there is no checkpoint
    "all look",  # the ranks passed different URLs, so each must look at its own
    "follow rank 0",  # all passed one URL
    "one directory",  # all see the same files, so reads may be shared
    "own directory",  # each rank reads its own copy
    "peers",  # one path leads to different files on different nodes
]


class _Look(NamedTuple):
    """What one rank found at its path."""

    detected: Detected | None
    path: str
    looked: bool
    names: str = ""  # a hash of the names in the directory
    identity: str = ""


class _Files(NamedTuple):
    """The sizes of the files in one rank's directory."""

    sizes: dict[str, int]
    has_listing: bool
    directory: tuple[str, str]  # host and identity


def open_together(call: Collective, path: Directory) -> tuple[Source, PeerFiles]:
    """Open a checkpoint of any format. Its files stay open to other ranks until the collective has ended."""
    step, detected = _agree(call, path, looks=call.rank == 0 or not path.is_object_store)
    if step == "all look":
        step, detected = _agree(call, path, looks=True)
    if step == "manifest" or detected is None:
        return open_manifest(call, path)
    directory, doing = detected.directory(path), f"opening {path.location}"
    located, ambiguous = Located(directory, {}, shares=step in ("follow rank 0", "one directory")), set[str]()
    listings: dict[str, list[str]] = {}
    if step == "follow rank 0":
        assert isinstance(directory, ObjectDirectory)
        located.directory = directory.remembering(listings)
    elif step == "peers":
        located, ambiguous = _survey(call, path, detected)
    files = call.closing(PeerFiles(call, located))

    def open_source() -> Source:
        return call.run(lambda: detected.open(files, path.location), doing)

    source = open_source() if call.rank == 0 or step != "follow rank 0" else None
    if step == "follow rank 0":  # a listing is an object store's most expensive request
        listings |= call.broadcast(listings, dict[str, list[str]]) or {}
    source = source or open_source()
    if located.listings:
        _check_copies(call, source, located, {detected.listing, *source.data_files}, ambiguous)

    def compare(save_ids: list[str]) -> None:
        _, *others = sorted(_ranks_by(save_ids).values(), key=len, reverse=True)
        if odd := [rank for each in others for rank in each]:
            raise CheckpointError(
                f"The checkpoint at {path.location} is a different one on {name_ranks(odd)}.", ranks=odd
            )

    call.gather(source.save_id, compare, (str, None))
    return source, files


def open_manifest(
    call: Collective, directory: Directory, fallback: Directory | None = None
) -> tuple[NativeSource, PeerFiles]:
    """Open a checkpoint that is known to have a manifest. `fallback` has the same save, for blocks that no node has."""
    manifest, located = locate(call, directory, fallback)
    files = call.closing(PeerFiles(call, located))
    return source_of(manifest, files), files


def _agree(call: Collective, path: Directory, *, looks: bool) -> tuple[_Next, Detected | None]:
    """Return what all ranks do next, and what this rank is to open."""
    hint: NotFoundError | None = None

    def look() -> _Look:
        nonlocal hint
        detected = detect(path)
        if detected is None:
            hint = explain(path) if call.rank == 0 else None
        elif printable(detected.listing) != detected.listing:
            raise CheckpointError(f"The name of {path.location} is not UTF-8. Rename the file.")
        if not detected or FORMATS[detected.format].has_manifest or path.is_object_store or call.world_size == 1:
            return _Look(detected, path.label, True)
        directory = detected.directory(path)
        names = xxhash.xxh3_64_hexdigest(repr(sorted(_names(path, detected))).encode())
        inode = directory.identity().split(":")[1:2]  # each host numbers its devices in its own way
        return _Look(detected, path.label, True, names, f"{inode} {directory.modified(detected.listing)}")

    def choose(ranks: list[_Look]) -> tuple[_Next, Detected | None]:
        seen = [(each if each.looked else ranks[0]).detected for each in ranks]
        formats = _ranks_by(each.format if each else "" for each in seen)
        one_path, first = len({each.path for each in ranks}) == 1, next(filter(None, seen), None)
        if any(name and FORMATS[name].has_manifest for name in formats):
            return "manifest", None  # a rank that sees it passes it to the others
        if not all(each.looked for each in ranks) and not one_path:
            return "all look", None
        if first is None:
            if hint:
                raise hint
            return "manifest", None
        if len(formats) > 1 + ("" in formats and one_path):
            views = some((f"{name or 'nothing'} on {name_ranks(each)}" for name, each in formats.items()), 4, "; ")
            raise (NotFoundError if "" in formats else CheckpointError)(
                f"The ranks do not see one checkpoint at {path.location}: {views}. Give all ranks one path to one "
                "checkpoint, copy it to each node, or convert it.",
                ranks=formats.get("") or min(formats.values(), key=len),
            )
        if not all(each.looked for each in ranks):
            return "follow rank 0", first
        # With no hashes, equal names and sizes do not prove equal bytes: each rank may have a file of its own.
        if not one_path:
            return "own directory", first
        if "" in formats or len({each.names for each in ranks}) > 1:
            return "peers", first
        return "one directory" if len({each.identity for each in ranks}) == 1 else "own directory", first

    own = call.run(look, f"looking in {path.location}") if looks else _Look(None, path.label, False)
    step, first = call.gather(own, choose, (_Look, tuple[_Next, Detected | None]))
    return step, own.detected or first


def _names(directory: Directory, detected: Detected) -> list[str]:
    """Return the names in a checkpoint's directory, and in those of its folders that have some of its files."""
    names = directory.names()
    folders = {TOKENIZER_FOLDER, VERL_FOLDER, keys.parent(detected.listing)}.intersection(names)
    return names + [f"{folder}/{name}" for folder in sorted(folders) for name in directory.names(folder)]


def _survey(call: Collective, path: Directory, detected: Detected) -> tuple[Located, set[str]]:
    """Find the ranks that have each file. Also return the names whose copies must be compared.

    Those are the files that several directories have, unless each directory has both the file and the listing.
    """
    directory = detected.directory(path)

    def look() -> _Files:
        names = [detected.listing] if detected.is_file else _names(directory, detected)
        sizes = directory.sizes(filter(str.isprintable, names))
        return _Files(sizes, detected.listing in sizes, (call.host, directory.identity()))

    def merge(ranks: list[_Files]) -> tuple[dict[str, int], list[DirectoryContents], set[str]]:
        directories = ranks_by_value(ranks)
        holders: dict[str, list[_Files]] = {}
        for files, _ in directories:
            for name in files.sizes:
                holders.setdefault(name, []).append(files)
        ambiguous = {
            name
            for name, found in holders.items()
            if len(found) > 1 and sum(files.has_listing for files in found) < len(directories)
        }
        numbers = {name: number for number, name in enumerate(holders)}
        listings = [
            DirectoryContents(directory.label, as_ranges(each), as_ranges([numbers[name] for name in files.sizes]))
            for files, each in directories
        ]
        return {name: found[0].sizes[name] for name, found in holders.items()}, listings, ambiguous

    own = call.run(look, f"looking in {path.location}")
    sizes, listings, ambiguous = call.gather(
        own, merge, (_Files, tuple[dict[str, int], list[DirectoryContents], set[str]])
    )
    return Located(directory, sizes | own.sizes, listings), ambiguous


def _check_copies(call: Collective, source: Source, located: Located, names: set[str], ambiguous: set[str]) -> None:
    """Refuse the `ambiguous` files whose copies differ, and warn if some directory lacks one of the `names`."""
    directory, listings = located.directory, located.listings or []
    hashes_here = any(each.ranks[0][0] == call.rank for each in listings)

    def hash_own() -> dict[str, str]:
        own = directory.sizes(sorted(names & ambiguous) if hashes_here else ())
        return {name: record_of(source.file(name)).hash for name in own}

    def compare(ranks: list[dict[str, str]]) -> None:
        first: dict[str, str] = {}
        if odd := {name for each in ranks for name, digest in each.items() if first.setdefault(name, digest) != digest}:
            raise CheckpointError(
                f"Several nodes have {some(sorted(odd), 4)} in {directory.location}, with different contents, and this "
                "format cannot show which copy belongs to the checkpoint. Remove the stale copies, or copy the right "
                "files to each node."
            )
        needed = {number for number, name in enumerate(located.sizes) if name in names}
        lacking = [each.ranks for each in listings if needed.difference(*(range(*run) for run in each.files))]
        if lacking:
            log.warning(
                "Some files of the checkpoint in %s are missing on %s, and are read from other nodes. This format "
                "cannot show that the nodes' files come from one save.",
                directory.location,
                name_ranks(sorted(rank for runs in lacking for run in runs for rank in range(*run))),
            )

    call.gather(call.run(hash_own, f"comparing the copies in {directory.location}"), compare, (dict[str, str], None))


def _ranks_by(values: Iterable[T]) -> dict[T, list[int]]:
    ranks: dict[T, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(rank)
    return ranks
