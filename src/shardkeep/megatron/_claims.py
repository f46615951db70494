"""The round before a save or a load, in which the ranks check who holds what, and the errors of this API."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from shardkeep import CheckpointError, StateError
from shardkeep._support import (
    Box,
    Channel,
    Collective,
    Shape,
    collective_on,
    cover_fault,
    flat_boxes,
    name_ranks,
    resolve_group,
    side_channel,
)
from shardkeep.megatron._kinds import OBJECT, kind_of
from shardkeep.megatron.dist_checkpointing.core import CheckpointingException
from shardkeep.megatron.dist_checkpointing.mapping import is_main_replica

_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel | None] = weakref.WeakKeyDictionary()


def side_collective(operation: str, group: dist.ProcessGroup | None = None, collective: bool = True) -> Collective:
    """Return a collective on a channel of its own, so that it need not wait for an async save."""
    group = resolve_group(group, collective)
    if group is not None and group not in _channels:
        _channels[group] = side_channel(group)
    return collective_on(None if group is None else _channels[group], operation)


@contextlib.contextmanager
def megatron_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointingException:
        raise
    except CheckpointError as error:
        raise CheckpointingException(str(error), ranks=error.ranks, target_modified=error.target_modified) from error


def refuse_msc(path: object) -> None:
    if str(path).startswith("msc:/"):
        raise CheckpointError(
            "shardkeep does not use Multi-Storage Client, so it cannot serve an msc:// path. Give a directory, or "
            "leave out shardkeep.megatron.install()."
        )


class ShardRegion(NamedTuple):
    """Where a shard lies. An object is one element of its grid."""

    key: str
    is_object: bool
    shape: Shape
    offset: Shape
    size: Shape
    flat: tuple[int, int] | None

    def boxes(self) -> list[Box]:
        block = Box(self.offset, self.size)
        return flat_boxes(block, *(self.flat or (0, block.numel)))


class Claim(NamedTuple):
    region: ShardRegion
    main: bool
    regular: bool


def claim_of(shard: Any) -> Claim:
    shape, offset = tuple(map(int, shard.global_shape)), tuple(map(int, shard.global_offset))
    main = is_main_replica(shard.replica_id)
    if kind_of(shard) == OBJECT:
        return Claim(ShardRegion(shard.key, True, shape, offset, (1,) * len(shape), None), main, True)
    size = (1,) * shard.prepend_axis_num + tuple(map(int, shard.local_shape))
    flat = getattr(shard, "flattened_range", None)
    span = None if flat is None else flat.indices(math.prod(size))[:2]
    return Claim(ShardRegion(shard.key, False, shape, offset, size, span), main, shard.axis_fragmentations is not None)


def check_access(claims: Sequence[Sequence[Claim]]) -> None:
    """Check that the main replicas hold each element of each regular grid once."""
    mains: dict[tuple[str, bool], list[ShardRegion]] = {}
    shapes: dict[tuple[str, bool], Shape] = {}
    irregular = set()
    for region, main, regular in (claim for own in claims for claim in own):
        name = region[:2]
        if shapes.setdefault(name, region.shape) != region.shape:
            raise _refusal(claims, region.key, f"have the global shapes {shapes[name]} and {region.shape}")
        if not regular:
            irregular.add(name)
        if main:
            mains.setdefault(name, []).append(region)
    valid = set()  # most keys are cut alike
    for name, shape in shapes.items():
        regions = mains.get(name, [])
        cut = shape, tuple(region[3:] for region in regions)
        if name in irregular or cut in valid:
            continue
        boxes = [box for region in regions for box in region.boxes()]
        if name[1]:  # an object's offset is only a name, and need not lie within its grid
            fault = None if len(set(boxes)) == len(boxes) == math.prod(shape) else _miscount(boxes, shape)
        else:
            outside = next((f"a shard outside it: {box}" for box in boxes if not box.fits(shape)), None)
            fault = outside or cover_fault(shape, boxes)
        if fault:
            raise _refusal(claims, name[0], f"have the global shape {shape}, and their main replicas have {fault}")
        valid.add(cut)


def _miscount(cells: list[Box], shape: Shape) -> str:
    twice = [cell.offset for cell, count in Counter(cells).items() if count > 1]
    return f"the cell {twice[0]} more than once" if twice else f"{len(cells)} of {math.prod(shape)} cells"


def _refusal(claims: Sequence[Sequence[Claim]], key: str, fault: str) -> StateError:
    ranks = [rank for rank, own in enumerate(claims) if any(claim.region.key == key for claim in own)]
    return StateError(
        f"The shards of {key!r} on {name_ranks(ranks)} {fault}. Check their offsets, and that exactly one holder of "
        "each has replica_id 0.",
        ranks=ranks,
    )
