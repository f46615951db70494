"""Tensors that are made of other tensors: subclasses with `__tensor_flatten__`, and sparse tensors.

Each is a branch with its inner tensors, and with one value under `SPEC` that has its shape, its dtype and the rest.
"""

from __future__ import annotations

import enum
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shardkeep import _torch_internals as internals
from shardkeep._core import keys
from shardkeep._core.boxes import Box, Shape, whole
from shardkeep._core.inner_tensors import InnerLayout
from shardkeep._core.plans import Rule
from shardkeep._core.tree import SPEC, Branch, Node, Tensor
from shardkeep._errors import StateError
from shardkeep._state.held import HeldBranch, HeldTensor
from shardkeep._state.records import Classes, Record, kind_of, name_of
from shardkeep._state.tensors import plain
from shardkeep._state.values import Encoder
from shardkeep._state.walker import Walker

#: The names of the records that stand for a class, and for an object whose contents are not kept.
TYPE, OBJECT = "builtins:type", "builtins:object"
_DATA = (int, float, str, bytes, type(None), enum.Enum, torch.dtype, np.generic, pathlib.PurePath)
_NOT_COMPARED = ("requires_grad", "_is_param", "_is_hf_initialized")


def is_composite(tensor: torch.Tensor) -> bool:
    """Whether a local tensor has no single dense tensor inside, and can be taken apart."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor.layout in internals.SPARSE_PARTS and not tensor.is_meta
    if not hasattr(tensor, "__tensor_flatten__") or tensor.is_nested:
        return False
    inner = internals.inner_tensor(tensor)
    return inner is None or is_composite(inner)


def described(value: Any, classes: Classes, resized: Mapping[Shape, Shape]) -> Any:
    """Return a subclass's context as data that is the same on every rank: with no device, and with global sizes."""

    def fields(items: Mapping[Any, Any]) -> dict[Any, Any]:
        return {name: described(each, classes, resized) for name, each in items.items()}

    if type(value) is torch.Size:
        return torch.Size(resized.get(tuple(value), value))
    if type(value) is torch.device:
        return torch.device("cpu")
    if isinstance(value, type):
        classes.know(value)
        return Record("dataclass", TYPE, {"name": name_of(value)})
    if isinstance(value, _DATA):
        return value
    if (isinstance(value, Record) or kind_of(type(value))) and (record := classes.take_apart(value)):
        return Record(record.kind, record.name, fields(record.data))
    if type(value) in (list, tuple):
        return type(value)(described(each, classes, resized) for each in value)
    if isinstance(value, dict):
        return fields(value)
    return Record("dataclass", OBJECT, {"name": name_of(type(value))})  # such as a process group


def spec_of(dtype: torch.dtype, layout: InnerLayout, **rest: Any) -> dict[str, Any]:
    shard = {} if layout.shard is None else {"shard": list(layout.shard)}
    return {"shape": list(layout.shape), "dtype": dtype, **shard, **rest}


def capture_composite(capture: Walker, key: str, obj: torch.Tensor, rule: Rule) -> HeldBranch:
    local, shape = internals.local_of(obj), tuple(obj.shape)
    if local.layout in internals.SPARSE_PARTS:
        if local is not obj:
            raise StateError(f"{key!r} is a sparse DTensor, which cannot be stored. Make it dense.")
        branch = HeldBranch(key, obj, "sparse", str(obj.layout).removeprefix("torch."), closed=True)
        inner, context = internals.sparse_parts(obj)
    else:
        branch = HeldBranch(key, obj, "subclass", capture.classes.know(type(local)), closed=True)
        inner, context = internals.subclass_parts(local)
    box, family = (whole(shape), 0) if local is obj else _shard_of(capture, key, obj)
    layout = InnerLayout.of(branch.detail, shape, box, {name: tuple(each.shape) for name, each in inner.items()})
    if layout is None:
        raise StateError(
            f"{key!r} is a {type(local).__name__} of shape {list(shape)}, of which this rank has {box}. Such a tensor "
            "can be stored only if its shards are equal or end with its blocks. Use a number of ranks that divides it."
        )
    boxes = layout.boxes(box) or {}
    for name, tensor in inner.items():
        child = keys.join(key, component := keys.component(name))
        if local is obj:
            branch.children[component] = capture.walk(child, tensor, rule)
        else:
            pieces = [(boxes[name], plain(child, tensor).detach()[(None,) * (layout.shard is not None)])]
            held = capture.lowering.from_boxes(child, tensor, tensor.dtype, layout.inner[name], pieces, family)
            branch.children[component] = held
    context = described(context, capture.classes, {box.shape: shape})
    branch.children[SPEC] = capture.inline(keys.join(key, SPEC), spec_of(obj.dtype, layout, context=context))
    return branch


def _shard_of(capture: Walker, key: str, obj: torch.Tensor) -> tuple[Box, int]:
    cut = capture.lowering.placed(key, obj)[0]
    if len(cut.boxes) > 1:
        raise StateError(
            f"{key!r} is a tensor subclass in a strided shard, which would cut its blocks. Shard it plainly."
        )
    return (cut.boxes[0] if cut.boxes else whole((0,) * obj.ndim)), cut.family


def mismatch(held: HeldBranch, own: dict[str, Any], node: Branch, saved: Any, classes: Classes) -> str | None:
    """Return how a saved tensor differs from the target's, so that its inner tensors would mean something else."""
    if (node.type, node.detail.rpartition(":")[2]) != (held.type, held.detail.rpartition(":")[2]):
        return f"is {kind_text(node)} in the checkpoint, but {kind_text(held)} in the target"
    if not isinstance(saved, dict):
        return "has no description in the checkpoint"
    if saved.get("shard") != own.get("shard"):
        theirs, ours = (each.get("shard", each.get("shape")) for each in (saved, own))
        return f"was saved in shards of {theirs}, and its blocks cannot be cut into the target's of {ours}"
    pairs = {name: (saved.get(name), own[name]) for name in ("shape", "dtype")}
    if isinstance(attributes := saved.get("attributes"), dict):  # it comes from a pickle
        local = internals.local_of(held.obj)
        resized = {tuple(local.shape): tuple(held.obj.shape)}
        pairs |= {
            name: (each, described(vars(local)[name], classes, resized))
            for name, each in attributes.items()
            if name in vars(local)
        }
    elif isinstance(theirs := saved.get("context"), dict) and isinstance(ours := own["context"], dict):
        pairs |= {name: (theirs[name], ours[name]) for name in theirs if name in ours and held.type == "subclass"}
    else:
        pairs["context"] = theirs, own["context"]
    encoder = Encoder(classes, arrays=True)
    for name, (a, b) in pairs.items():
        if name not in _NOT_COMPARED and encoder.encode(a, held.key) != encoder.encode(b, held.key):
            return f"has the {name} {a!r:.150} in the checkpoint, but {b!r:.150} in the target"
    return None


def other_parts(held: HeldBranch, inner: Mapping[str, Node]) -> str | None:
    """Return how the names of the saved inner tensors differ from the target's."""
    saved, own = (sorted(names.keys() - {SPEC}) for names in (inner, held.children))
    return None if saved == own else f"has the inner tensors {saved} in the checkpoint, but {own} here"


def other_blocks(held: HeldBranch, inner: Mapping[str, Node]) -> str | None:
    """Return how the dtype or the shape of a saved inner tensor differs from the target's."""
    for name, own in held.children.items():
        if not (isinstance(own, HeldTensor) and isinstance(saved := inner[name], Tensor)):
            continue
        if (saved.dtype, saved.shape) != (own.dtype, own.cut.shape):
            return (
                f"is quantized in other blocks in the checkpoint: its {name} is {saved.dtype} {list(saved.shape)} "
                f"there, and {own.dtype} {list(own.cut.shape)} in the target"
            )
    return None


def kind_text(node: Branch | HeldBranch) -> str:
    return f"a {node.detail} tensor" if node.type == "sparse" else f"a tensor of the class {node.detail:.200}"


def assemble(key: str, node: Branch, items: dict[Any, Any], classes: Classes, shard: Shape | None = None) -> Any:
    """Make a tensor around inner tensors that may not be filled yet, or a `Record` if its classes are unknown.

    `shard` is its shape, if it is only one shard of what was saved.
    """
    spec, inner = items.get(SPEC), {name: each for name, each in items.items() if name != SPEC}
    record = Record(node.type, node.detail, items)
    if not (isinstance(spec, dict) and inner and all(isinstance(each, torch.Tensor) for each in inner.values())):
        return record
    try:
        shape, dtype = tuple(spec["shape"]), spec["dtype"]
        if node.type == "sparse":
            return internals.sparse_tensor(node.detail, inner, shape, spec["context"])
        cls = classes.find(node.detail, with_safe_globals=True)
        if cls is None or not issubclass(cls, torch.Tensor) or ("shard" in spec and shard is None):
            return record
        size, device = shard or shape, next(iter(inner.values())).device
        rest = _rebuilt(spec.get("attributes", spec.get("context")), classes, {shape: size}, device)
        if "attributes" in spec:
            tensor = internals.tensor_without_data(cls, size, dtype, device)
            vars(tensor).update(rest | inner)
        else:
            strides = torch.empty(size, device="meta").stride()
            tensor = cls.__tensor_unflatten__(inner, rest, torch.Size(size), strides)  # type: ignore[attr-defined]
        kept = internals.subclass_parts(tensor)[0]
        if any(
            is_composite(each) or kept[name].data_ptr() != each.data_ptr()
            for name, each in inner.items()
            if kept[name] is not each
        ):
            raise ValueError("it copies its inner tensors")
    except _Unknown:
        return record
    except Exception as error:
        raise StateError(
            f"{key!r} is {kind_text(node)}, which cannot be made from what was saved: {error!r:.200}"
        ) from error
    return tensor


class _Unknown(Exception):
    """A context has an object whose class is not known here."""


def _rebuilt(value: Any, classes: Classes, resized: Mapping[Shape, Shape], device: torch.device) -> Any:
    """Undo `described`."""

    def fields(items: Mapping[Any, Any]) -> dict[Any, Any]:
        return {name: _rebuilt(each, classes, resized, device) for name, each in items.items()}

    if type(value) is torch.Size:
        return torch.Size(resized.get(tuple(value), value))
    if type(value) is torch.device:
        return device
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(each, classes, resized, device) for each in value)
    if isinstance(value, dict):
        return fields(value)
    if isinstance(value, _DATA) or not (record := classes.take_apart(value)):
        return value
    if record.name == TYPE:
        built = classes.find(str(record.data.get("name")), with_safe_globals=True) or record
    else:
        built = classes.build(Record(record.kind, record.name, fields(record.data)), with_safe_globals=True)
    if isinstance(built, Record):
        raise _Unknown
    return built


def allocate_shard(
    key: str,
    node: Branch,
    spec: Any,
    inner: Mapping[str, tuple[torch.dtype, Shape]],
    like: torch.Tensor,
    capture: Walker,
) -> torch.Tensor:
    """Make an empty tensor for a saved subclass, placed as the parameter `like` is."""
    local = internals.local_of(like)
    if not isinstance(spec, dict) or spec.get("shape") != list(like.shape):
        raise StateError(f"{key!r} is {kind_text(node)} that does not have its parameter's shape.")
    shard = tuple(spec["shard"]) if "shard" in spec else None
    layout = InnerLayout(tuple(like.shape), {name: shape for name, (_, shape) in inner.items()}, shard)
    box = whole(like.shape) if local is like else _shard_of(capture, key, like)[0]
    if (boxes := layout.boxes(box)) is None:
        raise StateError(
            f"{key!r} is {kind_text(node)}, and the target's shard {box} would cut through its blocks. Load it on a "
            "layout that keeps them whole, such as the one that saved it."
        )
    items: dict[str, Any] = {
        name: torch.empty(layout.local_shape(boxes[name]), dtype=dtype, device=local.device)
        for name, (dtype, _) in inner.items()
    }
    made = assemble(key, node, items | {SPEC: spec}, capture.classes, box.shape)
    if isinstance(made, Record):
        raise StateError(f"{key!r} is {kind_text(node)}. Import its library, or pass its classes to sk.register.")
    return made if local is like else internals.dtensor_like(like, made)


def checker(key: str, sparse: torch.Tensor) -> Callable[[torch.Tensor], None]:
    """Return a check to run once a sparse tensor is filled. With wrong indices, torch would write past its memory."""

    def check(_: torch.Tensor) -> None:
        inner, context = internals.sparse_parts(sparse)
        layout = str(sparse.layout).removeprefix("torch.")
        try:
            internals.sparse_tensor(layout, inner, tuple(sparse.shape), context, check=True)
        except RuntimeError as error:
            raise StateError(f"{key!r} is a sparse tensor whose indices are wrong: {str(error)[:200]}") from error

    return check
