"""A pickled DTensor: one rank's local tensor, and enough of its mesh to tell which ranks have the rest."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

from shardkeep._core.boxes import Box, Shape
from shardkeep._formats.foreign import Unsupported
from shardkeep._formats.native.manifest import MAX_RANKS
from shardkeep._state.placements import Split, local_boxes
from shardkeep._state.records import Record
from shardkeep._torch_internals import STRIDED_SHARD, cut_order


@dataclass(frozen=True, eq=False)
class Distributed:
    """`mesh` and `spec` have the attributes of the `DeviceMesh` and, without the mesh, of the `DTensorSpec`."""

    local: Any
    shape: Shape
    mesh: dict[str, Any]
    spec: dict[str, Any]

    @property
    def coordinate(self) -> Shape | None:
        """The place in the mesh of the rank that saved it, unless that rank has none."""
        found = self.mesh["_coordinate_on_dim"]
        return None if found is None else tuple(found)

    def members(self, rank: int, read: Callable[[Any], list[int]]) -> tuple[Shape, dict[Shape, int]]:
        """Return the mesh's shape and the rank at each place, given who saved this. `read` lists a tensor."""
        if "_layout" not in self.mesh:  # before torch 2.10
            sizes = self.mesh["mesh"].shape
            return sizes, dict(zip(_places(sizes), read(self.mesh["mesh"]), strict=True))
        layout = self.mesh["_layout"].data
        pairs = [(each.data["shape"], each.data["stride"]) for each in layout.get("axes", ())]
        pairs = pairs if "axes" in layout else list(zip(layout["shape"], layout["stride"], strict=True))
        axes = [_offsets(_flat(sizes), _flat(strides)) for sizes, strides in pairs]
        ranks, sizes = read(self.mesh["_rank_map"]), tuple(map(len, axes))

        def offset(place: Shape) -> int:
            return sum(axis[at] for axis, at in zip(axes, place, strict=True))

        base = ranks.index(rank) - offset(self.coordinate or ())
        return sizes, {place: ranks[base + offset(place)] for place in _places(sizes)}

    def boxes(self, sizes: Shape, place: Shape) -> tuple[Shape, list[tuple[Box, Box]]]:
        """Return the local shape at a place of the mesh, and its boxes in the global tensor and in the local one."""
        axes, strides = [], []
        for each in self.spec["placements"]:
            kind = each.name.rpartition(":")[2]
            if kind not in ("Shard", STRIDED_SHARD, "Replicate"):
                raise Unsupported(f"a DTensor with the placement {kind:.40}")
            axes.append(None if kind == "Replicate" else each.data["dim"] % len(self.shape))
            strides.append(each.data.get("split_factor", each.data.get("_split_factor", 1)))
        if len(axes) > 8 or not all(type(stride) is int and 0 < stride <= 4096 for stride in strides):
            raise ValueError("a DTensor's placements are malformed")
        stated = [dim for entry in self.spec.get("shard_order") or () for dim in _second(entry)]
        order = cut_order(axes, strides, sizes, stated, self.spec.get("use_strided_shard_as_shard_order", True))
        splits = [Split(axis, sizes[dim], place[dim], step) for dim, step in order if (axis := axes[dim]) is not None]
        if prod(split.stride for split in splits) > 4096 or any(
            split.stride > 1 and self.shape[split.axis] % (split.parts * split.stride) for split in splits
        ):
            raise Unsupported("a DTensor with uneven strided shards, which each release of torch cuts in another way")
        return local_boxes(self.shape, splits)


def _second(entry: Record) -> Any:
    return list(entry.data.values())[1]


def _flat(nested: Any) -> list[int]:
    return [nested] if type(nested) is int else [number for each in nested for number in _flat(each)]


def _places(sizes: Shape | list[int]) -> list[Shape]:
    if len(sizes) > 32 or min(sizes, default=1) < 1 or prod(sizes) > MAX_RANKS:
        raise ValueError("a device mesh has an impossible shape")
    return list(itertools.product(*map(range, sizes)))


def _offsets(sizes: list[int], strides: list[int]) -> list[int]:
    return [sum(at * stride for at, stride in zip(place, strides, strict=True)) for place in _places(sizes)]
