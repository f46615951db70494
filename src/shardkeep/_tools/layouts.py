"""Which rank held, and which wrote, each part of a checkpoint's tensors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from shardkeep import _progress as progress
from shardkeep._core.boxes import Shape
from shardkeep._core.tree import Tensor
from shardkeep._io.source import ShardInfo, Source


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
        groups.setdefault(source.layout_id(key, node), {})[key] = node
    layouts = []
    for group in groups.values():
        progress.tick()
        shards = sorted(source.shards(group), key=lambda shard: shard.offset)
        layouts.append(LayoutInfo(list(group), next(iter(group.values())).shape, shards))
    return layouts
