"""A tensor whose shards lie in many archives, as entries of a source. A shard may be of a tensor subclass."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from shardkeep._core import keys
from shardkeep._core.boxes import Box, Shape, intersect
from shardkeep._core.inner_tensors import InnerLayout
from shardkeep._core.tree import SPEC, Branch, Tensor
from shardkeep._formats.foreign import ForeignSource, Unsupported, constant
from shardkeep._formats.torch_save.allow_list import StorageView
from shardkeep._formats.torch_save.archive_reader import Archive
from shardkeep._io.source import Chunk
from shardkeep._state.composites import described, spec_of
from shardkeep._state.records import Classes, Record
from shardkeep._state.values import Encoder


class Shard(NamedTuple):
    """`fetch` parses the file `name`, and returns its archive and the local tensor, of which `within` is `box`."""

    box: Box
    name: str
    fetch: Callable[[], tuple[Archive, Any]]
    within: Box | None = None


def add_shards(source: ForeignSource, key: str, shape: Shape, shards: list[Shard], sample: Any) -> None:
    """Add a tensor whose first shard's local tensor is `sample`. A shard's file is parsed when it is first read."""
    if isinstance(sample, StorageView):
        node = Tensor(sample.dtype, shape)
        source.add_tensor(key, node, partial(_chunks, source, key, node, shards, None), len(shards))
        return
    if not (isinstance(sample, Record) and sample.kind == "subclass" and shards):
        raise Unsupported(f"{key!r}, whose shards are not dense tensors")
    spec, views = sample.data[SPEC], {name: each for name, each in sample.data.items() if name != SPEC}
    layout = None
    if all(isinstance(each, StorageView) for each in views.values()) and not any(each.within for each in shards):
        layout = InnerLayout.of(sample.name, shape, shards[0].box, {name: each.shape for name, each in views.items()})
    boxes = [found for shard in shards if layout and (found := layout.boxes(shard.box))]
    if layout is None or len(boxes) < len(shards):
        raise Unsupported(f"{key!r}, a {sample.name:.200} whose shards cut through its blocks")
    source.add(key, Branch("subclass", sample.name))
    for name, view in views.items():
        parts: dict[Box, Shard] = {}
        for shard, each in zip(shards, boxes, strict=True):
            parts.setdefault(each[name], shard._replace(box=each[name]))
        child, node = keys.join(key, keys.component(name)), Tensor(view.dtype, layout.inner[name])
        source.add_tensor(child, node, partial(_chunks, source, child, node, list(parts.values()), name), len(parts))
    attributes = described(spec["attributes"], Classes(), {shards[0].box.shape: shape})
    encoded = Encoder(Classes(), arrays=True).encode(spec_of(spec["dtype"], layout, attributes=attributes), key)
    source.add_value(keys.join(key, SPEC), constant(encoded))


def _chunks(
    source: ForeignSource, key: str, node: Tensor, shards: list[Shard], inner: str | None, box: Box
) -> list[Chunk]:
    chunks = []
    for shard in (each for each in shards if intersect(each.box, box)):
        with source.parsing(shard.name, key):
            archive, local = shard.fetch()
            if isinstance(local, Record) == (inner is None):
                raise Unsupported(f"{key!r}, of which only some shards are of a tensor subclass")
            view = archive.checked(local if inner is None else local.data[inner])
            if view.dtype != node.dtype:
                raise ValueError(f"a shard is {view.dtype}, and another {node.dtype}")
            chunks.append(archive.chunk(view.narrowed(shard.within) if shard.within else view, shard.box))
    return chunks
