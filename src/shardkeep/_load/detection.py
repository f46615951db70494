"""The first round of a load: agree on the checkpoint's format, and open it if it is not ours."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shardkeep._comm.collective import Collective
from shardkeep._errors import CheckpointError, NotFoundError, name_ranks, some
from shardkeep._formats.registry import NATIVE, Seen, detect, explain, open_foreign
from shardkeep._storage.directory import Directory
from shardkeep._storage.objects import ObjectDirectory

if TYPE_CHECKING:
    from shardkeep._formats.foreign import ForeignSource

_NOT_FOREIGN, _OPEN, _FOLLOW, _ALL_LOOK = "", "open", "follow rank 0", "all look"
_View = tuple[str, str, bool, dict[str, list[str]]]


def agree_on_foreign(call: Collective, directory: Directory) -> ForeignSource | None:
    """None on every rank if any sees a shardkeep checkpoint, which it can pass to the others, or none sees anything.

    In an object store only rank 0 looks, unless the ranks turn out to have given different places.
    """
    location = directory.location
    seen, reply = _look(call, directory, looks=call.rank == 0 or not directory.is_object_store)
    if reply == _ALL_LOOK:
        seen, reply = _look(call, directory, looks=True)
    if reply == _NOT_FOREIGN:
        return None

    def compare(digests: list[str]) -> None:
        _, *others = sorted(_ranks_by_word(digests).values(), key=len, reverse=True)
        if odd := [rank for each in others for rank in each]:
            raise CheckpointError(f"The checkpoint at {location} is a different one on {name_ranks(odd)}.", ranks=odd)

    if reply == _FOLLOW:
        source = _open_after_first(call, directory, seen)
    else:
        assert seen is not None
        source = _open(call, seen)
    call.gather(source.digest.hexdigest(), compare, (str, None))
    return source


def _look(call: Collective, directory: Directory, *, looks: bool) -> tuple[Seen | None, str]:
    """What this rank sees, and what all are to do next."""
    location = directory.location
    seen = call.run(lambda: detect(directory), f"looking in {location}") if looks else None
    hint = call.run(lambda: explain(directory), f"looking in {location}") if call.rank == 0 and not seen else None

    def choose(blobs: list[tuple[str, str, bool]]) -> str:
        ranks = _ranks_by_word(
            [(each if each[2] else blobs[0])[0] for each in blobs]
        )  # who did not look follows rank 0
        if NATIVE in ranks:
            return _NOT_FOREIGN
        if not all(looked for _, _, looked in blobs) and len({url for _, url, _ in blobs}) > 1:
            return _ALL_LOOK
        if list(ranks) == [""]:
            if hint:
                raise hint
            return _NOT_FOREIGN
        if len(ranks) > 1:
            views = some((f"{word or 'nothing'} on {name_ranks(each)}" for word, each in ranks.items()), 4, "; ")
            raise (NotFoundError if "" in ranks else CheckpointError)(
                f"The ranks do not see one checkpoint at {location}: {views}. Every rank must be able to read a "
                "checkpoint of another format. Copy it to each node, or convert it.",
                ranks=ranks.get("") or min(ranks.values(), key=len),
            )
        return _OPEN if all(looked for _, _, looked in blobs) else _FOLLOW

    word, url = seen.format if seen else "", location if directory.is_object_store else ""
    return seen, call.gather((word, url, looks), choose, (tuple[str, str, bool], str))


def _open(call: Collective, seen: Seen) -> ForeignSource:
    return call.run(lambda: open_foreign(seen, []), f"opening {seen.location}")


def _open_after_first(call: Collective, directory: Directory, seen: Seen | None) -> ForeignSource:
    """All ranks gave one URL. Rank 0 opens it, and tells the others what it saw and listed."""

    def open_with(kind: str, name: str, is_file: bool, listings: dict[str, list[str]]) -> ForeignSource:
        folder = directory.parent() if is_file else directory
        assert isinstance(folder, ObjectDirectory)
        return _open(call, Seen(kind, folder.remembering(listings), directory.location, name))

    source, told = None, None
    if seen:
        view: _View = (seen.format, seen.name, seen.directory.location != seen.location, {})
        source = open_with(*view)
        told = view
    told = call.broadcast(told, tuple[str, str, bool, dict[str, list[str]]])
    assert told is not None
    return open_with(*told) if source is None else source


def _ranks_by_word(words: list[str]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, word in enumerate(words):
        ranks.setdefault(word, []).append(rank)
    return ranks
