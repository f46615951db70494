"""Which rank held, and which wrote, each part of a checkpoint's tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardkeep import _progress as progress
from shardkeep._core.boxes import Box, Shape, whole
from shardkeep._core.tree import Tensor
from shardkeep._formats.native.reader import NativeSource
from shardkeep._io.source import Source

_DCP_WRITER = re.compile(r"__([0-9]{1,6})_[0-9]+\.distcp\Z")


@dataclass(frozen=True)
class ShardInfo:
    """A box of a tensor.

    Attributes:
        holders: The ranks that had it in memory. None where only the writer was recorded.
        writers: The ranks whose files have some of it, for any of the layout's keys. None in a format without ranks.
    """

    offset: Shape
    shape: Shape
    holders: tuple[int, ...] | None
    writers: tuple[int, ...] | None


@dataclass(frozen=True)
class LayoutInfo:
    """Tensors that are cut alike. The shards are in row-major order of their offsets."""

    keys: list[str]
    shape: Shape
    shards: list[ShardInfo]


def layouts_of(source: Source, chosen: Iterable[str]) -> list[LayoutInfo]:
    """The layouts of those keys that are tensors with elements. A tied tensor has that of its twin."""
    groups: dict[object, dict[str, Tensor]] = {}
    for key in chosen:
        progress.tick()
        node = source.tree[key]
        if isinstance(node, Tensor) and node.same_as:
            node = source.tree[node.same_as]
        if not isinstance(node, Tensor) or not node.nbytes:
            continue
        if not isinstance(source, NativeSource):
            form: object = node.shape, _stored_shards(source, key)
        else:
            form = node.shape, node.layout
        groups.setdefault(form, {})[key] = node
    layouts = []
    for group in groups.values():
        progress.tick()
        key, node = next(iter(group.items()))
        shards = _recorded_shards(source, group) if isinstance(source, NativeSource) else _stored_shards(source, key)
        layouts.append(LayoutInfo(list(group), node.shape, sorted(shards, key=lambda shard: shard.offset)))
    return layouts


def _recorded_shards(source: NativeSource, group: dict[str, Tensor]) -> list[ShardInfo]:
    key, node = next(iter(group.items()))
    if node.layout is None:
        return [ShardInfo(*whole(node.shape), None, tuple(sorted({each.rank for each in group.values()})))]
    layout = source.manifest.layouts[node.layout]
    source.tiling(key, node.layout)  # raises if the layout is damaged
    deals = {(each.turn, each.split) for each in group.values()}
    shards = []
    for index, holders in enumerate(layout.holders):
        writers = {rank for turn, split in deals for _, rank in layout.chunks(index, turn, split)}
        box = Box(layout.offsets[index], layout.shapes[index])
        shards.append(ShardInfo(*box, tuple(sorted(set(holders))), tuple(sorted(writers))))
    return shards


def _stored_shards(source: Source, key: str) -> tuple[ShardInfo, ...]:
    """DCP names a file after the rank that wrote it, and keeps no note of the ranks that had a copy."""
    node = source.tree[key]
    assert isinstance(node, Tensor)
    source.look_up([(key, node, whole(node.shape))])
    shards = []
    for chunk in source.chunks(key, node, whole(node.shape)):
        match = _DCP_WRITER.match(chunk.file.name)
        shards.append(ShardInfo(*chunk.box, None, (int(match[1]),) if match else None))
    return tuple(sorted(shards, key=lambda shard: shard.offset))
