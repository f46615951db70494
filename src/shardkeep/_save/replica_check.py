"""Check that ranks which hold the same box of a tensor, and do not declare it a replica, hold the same bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
import xxhash

from shardkeep._comm.collective import Collective
from shardkeep._core.union import DIFFER_ADVICE
from shardkeep._errors import StateError, explain, name_ranks, some
from shardkeep._io.block_writes import digests
from shardkeep._io.device_copy import Fence

ShardId = tuple[int, int]  # a group of tensors that are cut alike, and one of its boxes
Compared = dict[ShardId, dict[str, torch.Tensor]]
Digests = dict[ShardId, dict[str, bytes]]
Summary = list[tuple[ShardId, bytes]]


class Mismatch(NamedTuple):
    """Two ranks that disagree, and all those that disagree with the majority."""

    shard_id: ShardId
    witnesses: tuple[int, int]
    ranks: list[int]


def hash_replicas(compared: Compared, fence: Fence) -> Digests:
    found = iter(digests([piece for held in compared.values() for piece in held.values()], fence))
    return {shard_id: {key: next(found) for key in held} for shard_id, held in compared.items()}


def summarise(found: Digests) -> Summary:
    """Return one digest for each `ShardId`, so that a vote does not grow with the number of tensors."""
    return [
        (shard_id, xxhash.xxh3_128_digest(b"".join(map(held.__getitem__, sorted(held)))))
        for shard_id, held in found.items()
    ]


def find_mismatch(summaries: Sequence[Summary]) -> Mismatch | None:
    camps: dict[ShardId, dict[bytes, list[int]]] = {}
    for rank, summary in enumerate(summaries):
        for shard_id, digest in summary:
            camps.setdefault(shard_id, {}).setdefault(digest, []).append(rank)
    for shard_id, by_digest in camps.items():
        if len(by_digest) > 1:
            most, *others = sorted(by_digest.values(), key=len, reverse=True)
            odd = [rank for ranks in others for rank in ranks]
            return Mismatch(shard_id, (most[0], others[0][0]), odd if len(most) > len(others[0]) else most + odd)
    return None


def raise_mismatch(call: Collective, mismatch: Mismatch, found: Digests) -> NoReturn:
    """Raise the mismatch on every rank, after one more round that finds the keys that differ."""

    def name_keys(hashes: list[dict[str, bytes]]) -> None:
        a, b = (hashes[rank] for rank in mismatch.witnesses)
        differing = [repr(key) for key in a if a[key] != b.get(key)]
        text = f"The replicas of {some(differing, 5)} differ between {name_ranks(mismatch.witnesses)}."
        raise StateError(
            explain("A save keeps only one of the replicas of a tensor.", {DIFFER_ADVICE: [text]}), ranks=mismatch.ranks
        )

    own = found[mismatch.shard_id] if call.rank in mismatch.witnesses else {}
    call.gather(own, name_keys, (dict[str, bytes], None))
    raise AssertionError("the coordinator ends this round with an error")
