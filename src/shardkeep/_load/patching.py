"""Bring tensors that hold one version up to a later one in place, by the changes between the two.

A reader may hold any boxes, so the writer's hashes of whole blocks prove nothing to it. It hashes its own tensors after
each verified read, and patches only those that still have that hash. The changed elements are then read back, and
their checksum is compared with the writer's. That checksum is a sum, so ranks that share a chunk can add theirs up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from shardkeep import _progress as progress
from shardkeep._core.boxes import Box, flat_span, intersect
from shardkeep._core.dtypes import is_lossless
from shardkeep._errors import DamageError
from shardkeep._formats.native import delta_blocks
from shardkeep._formats.native.delta import Changes, DeltaSource, Stored, decoding
from shardkeep._formats.native.delta_blocks import Bits, Positions
from shardkeep._io.block_reads import ReadRequest, merge, run_reads, whole_chunk
from shardkeep._io.block_writes import digests
from shardkeep._io.buffer_pool import Buffer, run_each
from shardkeep._io.device_copy import INTEGERS, Fence, finishing_on, is_flat, memory_of
from shardkeep._io.source import Source
from shardkeep._io.tensor_reads import ReadItem, Reads
from shardkeep._io.torch_dtypes import DTYPE_NAMES, DTYPES
from shardkeep._storage import concurrency

_BATCH = 32 << 20  # bytes of changes in memory at a time, unless one entry has more


_Place = tuple[str, Box, torch.dtype, torch.dtype]


@dataclass
class Contents:
    """The save that a target holds, and the hash of each of its tensors."""

    save_id: str = ""
    hashes: dict[_Place, bytes] = field(default_factory=dict)


class Partial(NamedTuple):
    """What one rank found in its part of a chunk, after the changes of one version."""

    location: str
    name: str
    box: Box
    checksum: int
    expected: int
    elements: int  # of the whole chunk


class _Patch(NamedTuple):
    stored: Stored
    changes: Changes
    box: Box
    target: torch.Tensor


class Patching(Reads):
    """Reads that leave alone what the target has already. After `run`, `contents` describes the target."""

    def __init__(self, source: Source, items: Sequence[ReadItem], held: Contents, fence: Fence, rank: int = 0) -> None:
        self._items = [item for item in items if item.target.numel()]
        self._patches: list[_Patch] = []
        self.contents, self.partials = Contents(source.save_id), list[Partial]()
        if isinstance(source, DeltaSource) and held.hashes and not any(item.adjust for item in items):
            self._block_size = source.manifest.block_size
            source.look_up([item[:3] for item in items], held.save_id)
            found = zip(self._items, self._hashes(fence), strict=True)
            items = [
                left
                for item, digest in found
                for left in (self._divide(source, item, held) if held.hashes.get(_place(item)) == digest else [item])
            ]
        super().__init__(source, items, rank)
        self.bytes += sum(patch.changes.entry.size for patch in self._patches)

    def _hashes(self, fence: Fence) -> list[bytes]:
        return digests([item.target for item in self._items], fence)

    def _divide(self, source: DeltaSource, item: ReadItem, held: Contents) -> Iterator[ReadItem]:
        """Note the patches for an item, and yield the parts of it that must be read whole."""
        for stored in source.stored(*item[:3]):
            box = intersect(item.box, stored.box)
            assert box is not None
            target = item.target.detach()[box.within(item.box)]
            changes, whole_in = source.changes(stored, held.save_id)
            # A rounded value no longer has the bits that a change is added to.
            if whole_in or (changes and not is_lossless(stored.dtype, DTYPE_NAMES[target.dtype])):
                yield item._replace(box=box, target=target)
            else:
                self._patches += (_Patch(stored, each, box, target) for each in changes)

    def run(self, fence: Fence) -> None:
        for batch in _batches(self._patches):
            entries = self._fetch(batch)
            by_target: dict[int, list[_Patch]] = {}
            for patch in batch:
                by_target.setdefault(id(patch.target), []).append(patch)

            def apply(patches: list[_Patch], entries: dict[object, bytearray] = entries) -> None:
                self.touched = True
                for patch in patches:
                    with decoding(patch.changes, patch.stored), finishing_on(patch.target.device):
                        self._apply(patch, memoryview(entries[_identity(patch)]))

            run_each(list(by_target.values()), apply, concurrency.for_memory())
        super().run(fence)
        if self._source.notes.get("published"):  # or else no delta will follow
            self.contents.hashes = dict(zip(map(_place, self._items), self._hashes(fence), strict=True))

    def _fetch(self, batch: list[_Patch]) -> dict[object, bytearray]:
        entries, ranges = dict[object, bytearray](), []
        for patch in batch:
            if _identity(patch) not in entries:
                entry = patch.changes.entry
                data = entries[_identity(patch)] = bytearray(entry.size)
                ranges += whole_chunk(patch.stored.key, entry, data)

        def keep(request: ReadRequest, buffer: Buffer) -> None:
            for _, chunk, start, stop, data, _ in request.ranges:
                data[start:stop] = buffer.view[chunk.offset + start - request.base :][: stop - start]

        run_reads(merge(ranges), keep, self._source.latency)
        return entries

    def _apply(self, patch: _Patch, entry: memoryview) -> None:
        stored, step = patch.stored, self._block_size // patch.stored.width
        elements, (first, last) = stored.box.numel, flat_span(patch.box, stored.box)
        table = delta_blocks.table_of(entry, -(-elements // step), len(entry))
        is_range = (
            last - first == patch.box.numel and is_flat(patch.target) and patch.target.dtype is DTYPES[stored.dtype]
        )
        bits = delta_blocks.as_bits(memory_of(patch.target), stored.width) if is_range else None
        total = 0
        for number in range(first // step, -(-last // step)):
            progress.tick()
            start, stop = delta_blocks.span_of(table, number, number + 1)
            if stop == start:
                continue
            positions, added = delta_blocks.decode(entry[start:stop], stored.width, min(step, elements - number * step))
            positions += number * step
            if bits is None:
                total += delta_blocks.checksum(*_add_at(patch, positions, added))
                continue
            low, high = positions.searchsorted([first, last])
            local = positions[low:high] - first
            bits[local] = bits.take(local) + added[low:high]
            total += delta_blocks.checksum(positions[low:high], bits.take(local))
        expected = int(table["checksum"].sum())
        found = Partial(patch.changes.location, stored.name, patch.box, total % 2**64, expected, elements)
        if patch.box == stored.box:
            check_sums([[found]])
        else:
            self.partials.append(found)


def _add_at(patch: _Patch, positions: Positions, added: Bits) -> tuple[Positions, Bits]:
    """Patch a target of any strides, device and wider dtype. Return the positions that it has, and their new bits."""
    chunk, inside = patch.stored.box, np.ones(len(positions), bool)
    axes = list(np.unravel_index(positions, chunk.shape))
    for axis, start, at, size in zip(axes, chunk.offset, patch.box.offset, patch.box.shape, strict=True):
        axis += start - at
        inside &= (axis >= 0) & (axis < size)
    dtype, integer, device = DTYPES[patch.stored.dtype], INTEGERS[patch.stored.width], patch.target.device
    index = tuple(torch.from_numpy(axis[inside]).to(device) for axis in axes)
    with torch.inference_mode():
        # Some dtypes have no kernels for indexing.
        target, dtype = (patch.target.view(integer), integer) if patch.target.dtype is dtype else (patch.target, dtype)
        differences = torch.from_numpy(added[inside].view(np.uint8)).view(integer).to(device)
        target[index] = (target[index].to(dtype).view(integer) + differences).view(dtype).to(target.dtype)
        return positions[inside], target[index].to(dtype).view(integer).cpu().numpy().view(added.dtype)


def check_sums(ranks: list[list[Partial]]) -> None:
    """Raise unless the parts of each chunk add up to the writer's checksum. A chunk that has gaps cannot be checked."""
    chunks: dict[tuple[str, str], set[Partial]] = {}
    for each in (each for partials in ranks for each in partials):
        chunks.setdefault(each[:2], set()).add(each)
    for parts in chunks.values():
        boxes, first = {each.box for each in parts}, next(iter(parts))
        is_whole = sum(box.numel for box in boxes) == first.elements
        if len(boxes) < len(parts) or (is_whole and sum(each.checksum for each in parts) % 2**64 != first.expected):
            raise DamageError(f"With the changes of {first.location}, {first.name!r} is not what was published.")


def _place(item: ReadItem) -> _Place:
    return item.key, item.box, DTYPES[item.node.dtype], item.target.dtype


def _identity(patch: _Patch) -> object:
    return patch.changes.entry.file, patch.changes.entry.offset


def _batches(patches: list[_Patch]) -> Iterator[list[_Patch]]:
    batch: list[_Patch] = []
    size = 0
    for patch in patches:
        if batch and size + patch.changes.entry.size > _BATCH:
            yield batch
            batch, size = [], 0
        batch.append(patch)
        size += patch.changes.entry.size
    if batch:
        yield batch
