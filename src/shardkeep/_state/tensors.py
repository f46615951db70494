"""Lower every kind of tensor to boxes with plain local views."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from shardkeep import _torch_internals as internals
from shardkeep._core import keys
from shardkeep._core.boxes import Box, Shape, flat_boxes, whole
from shardkeep._core.plans import Cut, Rule
from shardkeep._core.tree import MAX_AXES
from shardkeep._errors import StateError
from shardkeep._io.torch_dtypes import DTYPE_NAMES
from shardkeep._state.held import HeldTensor
from shardkeep._state.markers import Shard
from shardkeep._state.placements import Split, local_boxes
from shardkeep._state.values import is_tensor_like

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _error(key: str, problem: str) -> StateError:
    return StateError(f"{keys.show(key)} {problem}")


class Lowering:
    """Turns tensors into `HeldTensor`s for one save or load. Tensors that are cut alike share one `Cut` object."""

    def __init__(self) -> None:
        self.dtensor = internals.dtensor_class()
        self._sharded_tensor = internals.sharded_tensor_class()
        self._cuts: dict[Cut, Cut] = {}
        self._whole: dict[Shape, Cut] = {}
        self._placed: dict[tuple[object, ...], tuple[Cut, Shape | None, list[Box] | None]] = {}
        self._families: dict[int, int] = {}

    def tensor(self, key: str, obj: torch.Tensor, rule: Rule = Rule.STRICT) -> HeldTensor:
        if type(obj) not in _PLAIN:
            if isinstance(obj, self.dtensor):
                return self._dtensor(key, obj)
            if isinstance(obj, self._sharded_tensor):
                return self._torch_sharded(key, obj)
        local = plain(key, obj)
        shape = local.shape
        cut = self._whole.get(shape)
        if cut is None:
            cut = self._whole[shape] = self.cut(key, tuple(shape), [whole(shape)])
        return HeldTensor(key, obj, DTYPE_NAMES[local.dtype], cut, [local] if cut.boxes else [], rule)

    def array(self, key: str, obj: np.ndarray[Any, Any], rule: Rule) -> HeldTensor:
        shareable = obj.flags.aligned and all(step >= 0 and step % obj.itemsize == 0 for step in obj.strides)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about arrays that are read-only: a load replaces those
            held = self.tensor(key, torch.from_numpy(obj if shareable else obj.copy()), rule)
        held.obj, held.numpy = obj, True
        return held

    def shard(self, key: str, obj: Shard) -> HeldTensor:
        data: Any = obj.tensor
        if isinstance(data, np.ndarray) and is_tensor_like(data):
            data = torch.from_numpy(data)
        if not isinstance(data, torch.Tensor) or isinstance(data, (self.dtensor, self._sharded_tensor)):
            raise _error(key, f"is a Shard of a {type(data).__name__}. It takes a plain, local tensor.")
        try:
            shape, offset = (tuple(map(operator.index, numbers)) for numbers in (obj.global_shape, obj.offset))
        except TypeError:
            raise _error(key, f"is a {obj!r}. Its global_shape and offset must be sequences of ints.") from None
        local = plain(key, data)
        return self.from_boxes(key, obj, local.dtype, shape, [(Box(offset, tuple(local.shape)), local)])

    def flat_range(self, key: str, flat: torch.Tensor, shape: Shape, start: int) -> HeldTensor:
        """Lower a 1-D tensor that holds the elements of a tensor of `shape` from `start` on, in row-major order."""
        flat = plain(key, flat).detach()
        boxes = flat_boxes(whole(shape), start, start + len(flat))
        views = flat.split([box.numel for box in boxes]) if boxes else ()
        pieces = [(box, view.view(box.shape)) for box, view in zip(boxes, views, strict=True)]
        return self.from_boxes(key, flat, flat.dtype, shape, pieces)

    def like(self, key: str, obj: torch.Tensor, model: torch.Tensor) -> HeldTensor:
        """Lower a DTensor that is cut as `model` is, but lacks `model`'s `__create_chunk_list__`."""
        return self._dtensor(key, obj, internals.dtensor_parts(model)[0])

    def has_own_offsets(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, self.dtensor) and hasattr(internals.dtensor_parts(tensor)[0], "__create_chunk_list__")

    def from_boxes(
        self,
        key: str,
        obj: object,
        dtype: torch.dtype,
        shape: Shape,
        pieces: Sequence[tuple[Box, torch.Tensor]],
        family: int = 0,
    ) -> HeldTensor:
        cut = self.cut(key, shape, [box for box, _ in pieces], family)
        views = [view for box, view in pieces if box.numel]
        return HeldTensor(key, obj, DTYPE_NAMES[dtype], cut, views, distributed=True)

    def cut(self, key: str, shape: Shape, boxes: Sequence[Box], family: int = 0) -> Cut:
        if len(shape) > MAX_AXES or any(size < 0 for size in shape):
            raise _error(key, f"has the shape {list(shape)}. Sizes cannot be negative, nor more than {MAX_AXES}.")
        for box in boxes:
            # An empty shard holds nothing, so where it claims to lie does not matter.
            if not (box.fits(shape) or (not box.numel and len(box.shape) in (1, len(shape)))):
                raise _error(
                    key,
                    f"has a shard of shape {list(box.shape)} at offset {list(box.offset)}, which does not lie within "
                    f"its global shape {list(shape)}.",
                )
        cut = Cut(shape, tuple(box for box in boxes if box.numel), family)
        return self._cuts.setdefault(cut, cut)

    def placed(self, key: str, obj: torch.Tensor) -> tuple[Cut, Shape | None, list[Box] | None]:
        """Return a DTensor's boxes, the shape of its local tensor, and where several boxes lie in that."""
        _, mesh, placements, shape = internals.dtensor_parts(obj)
        signature = (id(mesh), placements, shape, internals.stated_order(obj))
        placed = self._placed.get(signature)
        if placed is None:
            placed = self._placed[signature] = self._place(key, obj)
        return placed

    def _dtensor(self, key: str, obj: torch.Tensor, described: torch.Tensor | None = None) -> HeldTensor:
        raw, _, placements, shape = internals.dtensor_parts(obj)
        cut, expected, local_parts = self.placed(key, obj)
        local = plain(key, raw)
        # Megatron-FSDP cuts flat buffers anywhere, and says where through this attribute.
        own_offsets = getattr(raw if described is None else described, "__create_chunk_list__", None)
        if own_offsets is not None:
            boxes = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in own_offsets()]
            if len(boxes) > 1 or sum(box.numel for box in boxes) != local.numel():
                raise _error(key, f"has a local shape of {list(local.shape)}, but declares {list(map(str, boxes))}.")
            pieces = [(box, local.detach().view(box.shape)) for box in boxes]
            return self.from_boxes(key, obj, local.dtype, tuple(shape), pieces, cut.family)
        if expected is not None and local.shape != expected and (cut.boxes or local.numel()):
            raise _error(
                key,
                f"is a DTensor of shape {list(shape)} with placements {list(placements)}, so this rank should hold "
                f"{list(expected)}, but it holds {list(local.shape)}. Give uneven shards their offsets with Shard.",
            )
        if local_parts is None:
            views = [local] if cut.boxes else []
        else:
            views = [local.detach()[box.within(whole(local.shape))] for box in local_parts]
        return HeldTensor(key, obj, DTYPE_NAMES[local.dtype], cut, views, Rule.STRICT, True)

    def _place(self, key: str, obj: torch.Tensor) -> tuple[Cut, Shape | None, list[Box] | None]:
        _, mesh, placements, size = internals.dtensor_parts(obj)
        shape, coordinate = tuple(size), mesh.get_coordinate()
        if id(mesh) not in self._families:
            self._families[id(mesh)] = 1 + xxhash.xxh32_intdigest(str(sorted(mesh.mesh.flatten().tolist())).encode())
        splits = []
        for dim, stride in internals.mesh_order(obj):
            placement = placements[dim]
            if placement.is_partial():
                raise _error(key, "is a Partial DTensor: its ranks hold terms that await reduction. Redistribute it.")
            if not (placement.is_shard() or placement.is_replicate() or internals.stride_of(placement)):
                raise _error(key, f"has the unknown placement {placement!r}. Describe its boxes with Shard.")
            if coordinate is not None and not placement.is_replicate():
                at_once = stride > 1 and internals.strides_cut_at_once()
                splits.append(Split(placement.dim % len(shape), mesh.size(dim), coordinate[dim], stride, at_once))
        if coordinate is None:
            return Cut(shape, (), self._families[id(mesh)]), None, None
        expected, boxes = local_boxes(shape, splits)
        # A new object even if an equal one exists: which cuts are equal differs by rank, and the structure must not.
        cut = Cut(*self.cut(key, shape, [box for box, _ in boxes], self._families[id(mesh)]))
        return cut, expected, [box for _, box in boxes] if len(boxes) > 1 else None

    def _torch_sharded(self, key: str, obj: Any) -> HeldTensor:
        pieces = [
            (Box(tuple(shard.metadata.shard_offsets), tuple(shard.tensor.shape)), plain(key, shard.tensor))
            for shard in obj.local_shards()
        ]
        metadata = obj.metadata()
        return self.from_boxes(key, obj, metadata.tensor_properties.dtype, tuple(metadata.size), pieces)


def plain(key: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as an ordinary dense tensor with the same memory, or an error that says why it is none."""
    while type(tensor) not in _PLAIN:
        if torch.nn.parameter.is_lazy(tensor):
            raise _error(key, "is not initialized yet. Run its lazy module once first.")
        inner = internals.inner_tensor(tensor)
        if inner is None:
            advice = "" if hasattr(tensor, "__tensor_flatten__") else " Give its class __tensor_flatten__."
            raise _error(
                key, f"is a {type(tensor).__name__}, a tensor subclass with no single dense tensor inside.{advice}"
            )
        tensor = inner
    if tensor.is_meta:
        raise _error(key, "is a meta tensor, which has no data. To load into a module that has such, pass device=.")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise _error(key, f"is a {kind} tensor. That cannot be stored here: convert it, or store its parts.")
    if tensor.dtype not in DTYPE_NAMES:
        raise _error(key, f"has the dtype {tensor.dtype}, which cannot be stored. Store its integers and scales.")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise _error(key, "has no data: its storage has been freed.")
    return tensor
