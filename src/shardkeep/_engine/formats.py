"""The first round of a load: agree on the checkpoint's format, and open it if it is not ours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardkeep._cluster.call import Call, Reply
from shardkeep._errors import CheckpointError, NotFoundError, name_ranks, some
from shardkeep._foreign.detect import NATIVE, detect, explain, open_foreign
from shardkeep._storage.directory import Directory
from shardkeep._storage.places import StorageOptions

if TYPE_CHECKING:
    from shardkeep._foreign.base import ForeignSource


def agree_on_foreign(call: Call, directory: Directory, storage_options: StorageOptions) -> ForeignSource | None:
    """None on every rank if any sees a shardkeep checkpoint, which it can pass to the others, or none sees anything."""
    location = directory.location
    seen = call.run(lambda: detect(directory, storage_options), f"looking in {location}")
    hint = call.run(lambda: explain(directory), f"looking in {location}") if call.rank == 0 and not seen else None

    def choose(blobs: list[Sequence[bytes]]) -> Reply:
        ranks = _ranks_by_word(blobs)
        if NATIVE in ranks:
            return Reply()
        if list(ranks) == [""]:
            if hint:
                raise hint
            return Reply()
        if len(ranks) > 1:
            views = some((f"{word or 'nothing'} on {name_ranks(each)}" for word, each in ranks.items()), 4, "; ")
            raise (NotFoundError if "" in ranks else CheckpointError)(
                f"The ranks do not see one checkpoint at {location}: {views}. Every rank must be able to read a "
                "checkpoint of another format. Copy it to each node, or convert it.",
                ranks=ranks.get("") or min(ranks.values(), key=len),
            )
        return Reply(b"foreign")

    def compare(blobs: list[Sequence[bytes]]) -> Reply:
        _, *others = sorted(_ranks_by_word(blobs).values(), key=len, reverse=True)
        if odd := [rank for each in others for rank in each]:
            raise CheckpointError(f"The checkpoint at {location} is a different one on {name_ranks(odd)}.", ranks=odd)
        return Reply()

    if not call.exchange([seen.format.encode() if seen else b""], choose):
        return None
    assert seen is not None
    source = call.run(lambda: open_foreign(seen, [], call.progress), f"opening {location}")
    call.exchange([source.digest.hexdigest().encode()], compare)
    return source


def _ranks_by_word(blobs: list[Sequence[bytes]]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, (word,) in enumerate(blobs):
        ranks.setdefault(bytes(word).decode(), []).append(rank)
    return ranks
