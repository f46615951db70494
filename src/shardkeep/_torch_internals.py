"""Every use of a torch name that is not public, and every difference between the releases of torch.

A difference is found by looking for the feature, never by the version: NGC's and nightly builds lie between releases.
`tests/state/test_torch_internals.py` fails when one of the names moves.
"""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
import math
import sys
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from shardkeep._errors import CheckpointError

P = ParamSpec("P")
T = TypeVar("T")

TESTED = "2.8 to 2.14"
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def uses_private_names(function: Callable[P, T]) -> Callable[P, T]:
    """Turn the error of a name that this torch lacks into one that says which releases have it."""

    @functools.wraps(function)
    def guarded(*args: P.args, **options: P.kwargs) -> T:
        try:
            return function(*args, **options)
        except (AttributeError, ImportError) as error:
            raise CheckpointError(
                f"torch {torch.__version__} lacks a private name that shardkeep needs: {error}. This shardkeep is "
                f"tested with torch {TESTED}. Upgrade shardkeep, or install one of those releases."
            ) from error

    return guarded


class _Absent:
    pass


def loaded_class(module: str, name: str) -> type:
    """Return a class without the slow import of its module. If that is not loaded, return a class with no instances."""
    cls: type = getattr(sys.modules.get(module), name, _Absent)
    return cls


def dtensor_class() -> type:
    return loaded_class("torch.distributed.tensor", "DTensor")


def sharded_tensor_class() -> type:
    return loaded_class("torch.distributed._shard.sharded_tensor", "ShardedTensor")


@uses_private_names
def dtensor_parts(tensor: Any) -> tuple[torch.Tensor, Any, tuple[Any, ...], torch.Size]:
    """Return the local tensor, mesh, placements and shape. `to_local` would drop the local tensor's attributes."""
    spec = tensor._spec
    return tensor._local_tensor, spec.mesh, spec.placements, spec.tensor_meta.shape


@uses_private_names
def stated_order(tensor: Any) -> tuple[Any, bool]:
    """Return a DTensor's shard order, and whether its strided placements stand for an order.

    The order came with torch 2.10, and the flag with 2.11. Before that, strided placements always stood for an order.
    """
    spec = tensor._spec
    return getattr(spec, "shard_order", None), getattr(spec, "use_strided_shard_as_shard_order", True)


@uses_private_names
def mesh_order(tensor: Any) -> list[tuple[int, int]]:
    """The mesh dimensions in the order in which they cut the tensor, each with its stride.

    FSDP2 cuts what tensor parallelism left, and records that order as a strided placement. Where sizes do not divide,
    reading the stride literally gives other boxes than the ranks hold.
    """
    _, mesh, placements, shape = dtensor_parts(tensor)
    order, in_strides = stated_order(tensor)
    strides = [stride_of(placement) or 1 for placement in placements]
    axes = [each.dim % len(shape) if each.is_shard() or stride_of(each) else None for each in placements]
    return cut_order(axes, strides, mesh.shape, [dim for entry in order or () for dim in entry.mesh_dims], in_strides)


def cut_order(
    axes: list[int | None], strides: list[int], sizes: tuple[int, ...], stated: list[int], in_strides: bool
) -> list[tuple[int, int]]:
    """`mesh_order`, from each mesh dimension's axis, stride and size, and from what `stated_order` gives."""
    if in_strides and max(strides, default=1) > 1 and (decoded := _order_in_strides(axes, strides, sizes)):
        return [(dim, 1) for dim in decoded]
    return [(dim, strides[dim]) for dim in stated + [dim for dim in range(len(strides)) if dim not in stated]]


def _order_in_strides(axes: list[int | None], strides: list[int], sizes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Find the order that strides encode, or None. A stride counts the parts that later mesh dimensions cut first."""
    for order in itertools.permutations(range(len(axes))):
        if all(
            strides[dim] == math.prod(sizes[e] for e in order[:position] if e > dim and axes[e] == axes[dim])
            for position, dim in enumerate(order)
            if axes[dim] is not None
        ):
            return order
    return None


def stride_of(placement: Any) -> int | None:
    """The split factor of a `_StridedShard`, which is not a `Shard`."""
    strided = loaded_class("torch.distributed.tensor.placement_types", "_StridedShard")
    return int(placement.split_factor) if isinstance(placement, strided) else None  # type: ignore[attr-defined]


@functools.cache
@uses_private_names
def strides_cut_at_once() -> bool:
    """Whether a strided placement cuts an axis once into `parts * stride`, as before torch 2.10, and not twice."""
    strided = loaded_class("torch.distributed.tensor.placement_types", "_StridedShard")(0, split_factor=2)
    first = strided._split_tensor(torch.arange(7, device="cpu"), 3, with_padding=False)[0][0]
    return bool(first.tolist() == [0, 1, 6])


@uses_private_names
def inner_tensor(tensor: Any) -> torch.Tensor | None:
    """The plain tensor behind a subclass, if that is all there is to it, as with float8 training's weights."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with torch._C.DisableTorchFunctionSubclass():
            return torch.Tensor.as_subclass(tensor.detach(), torch.Tensor)
    if isinstance(tensor, loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor")):
        return tensor.wait()  # type: ignore[attr-defined, no-any-return]
    inner = list(subclass_parts(tensor)[0].values()) if hasattr(tensor, "__tensor_flatten__") else []
    return inner[0] if len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype) else None


#: Inner tensors that are computed from the others: torchao's scale for the next all-gather, and Transformer Engine's
#: transposed copy. They are not stored, and a load clears them.
CACHES = ("_precomputed_scale", "_transpose")


def subclass_parts(tensor: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """Return the inner tensors of a subclass, and its context."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names if name not in CACHES}, context


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a DTensor's local tensor, or any other tensor itself."""
    return dtensor_parts(tensor)[0] if isinstance(tensor, dtensor_class()) else tensor


def clear_caches(tensor: torch.Tensor) -> None:
    local: Any = local_of(tensor)
    if hasattr(local, "__tensor_flatten__"):
        vars(local).update({name: None for name in CACHES if name in vars(local)})
        if "_transpose_invalid" in vars(local):
            local._transpose_invalid = True


#: As pickles have them: a DTensor's two attributes, the class of strided placements, and the module of `ShardedTensor`.
LOCAL_TENSOR, DTENSOR_SPEC, STRIDED_SHARD = "_local_tensor", "_spec", "_StridedShard"
SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor"

_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
SPARSE_PARTS = {
    torch.sparse_coo: ("indices", "values"),
    **dict.fromkeys([torch.sparse_csr, torch.sparse_bsr], _BY_ROWS),
    **dict.fromkeys([torch.sparse_csc, torch.sparse_bsc], _BY_COLUMNS),
}


@uses_private_names
def sparse_parts(tensor: torch.Tensor) -> tuple[dict[str, torch.Tensor], dict[str, bool]]:
    tensor = tensor.detach()
    if tensor.layout is torch.sparse_coo:  # `indices()` takes only a coalesced tensor
        return {"indices": tensor._indices(), "values": tensor._values()}, {"coalesced": tensor.is_coalesced()}
    return {name: getattr(tensor, name)() for name in SPARSE_PARTS[tensor.layout]}, {}


def sparse_tensor(
    layout_name: str, parts: dict[str, Any], shape: tuple[int, ...], context: dict[str, bool], check: bool = False
) -> torch.Tensor:
    """Undo `sparse_parts`. The result shares the parts' memory."""
    layout = {str(each): each for each in SPARSE_PARTS}[f"torch.{layout_name}"]
    given = [parts[name] for name in SPARSE_PARTS[layout]]
    options = {"size": shape, "device": parts["values"].device, "check_invariants": check}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that these layouts are in beta
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(*given, is_coalesced=bool(context.get("coalesced")), **options)
        return torch.sparse_compressed_tensor(*given, layout=layout, **options)


def _own_hooks(hooks: dict[int, Any]) -> dict[int, Any]:
    """Return a module's hooks, but not those of FSDP and of activation checkpointing."""
    return {n: h for n, h in hooks.items() if not str(getattr(h, "__module__", "")).startswith("torch.distributed")}


@uses_private_names
def changes_keys_on_load(module: nn.Module) -> bool:
    """Whether this module itself may take other keys than those of its parameters and buffers."""
    is_overridden = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return is_overridden or bool(_own_hooks(module._load_state_dict_pre_hooks))


@uses_private_names
def without_load_side_effects(hollow: nn.Module) -> nn.Module:
    """Leave a `hollow_copy` only the hooks that may change keys, and make those act on the copy."""
    for module in hollow.modules():
        hooks = _own_hooks(module._load_state_dict_pre_hooks)
        bound = {n: type(h)(h.hook, module) if getattr(h, "with_module", False) else h for n, h in hooks.items()}
        vars(module).update(_load_state_dict_pre_hooks=bound, _load_state_dict_post_hooks={})
    return hollow


@uses_private_names
def may_excuse_keys(module: nn.Module) -> bool:
    """Whether a module has a hook of its own that runs after it loads, which may accept keys that were not used."""
    return bool(_own_hooks(module._load_state_dict_post_hooks))


@uses_private_names
def absent_submodules(module: nn.Module) -> list[str]:
    """Return the prefixes of the submodules that have been set to None."""
    parents = hollow_copy(module, lambda tensor: tensor).named_modules(remove_duplicate=False)
    return [f"{at}.{name}.".lstrip(".") for at, each in parents for name, sub in each._modules.items() if sub is None]


@uses_private_names
def set_current_versions(module: nn.Module, state_dict: Any) -> None:
    state_dict._metadata = {name: {"version": each._version} for name, each in module.named_modules()}


def has_metadata(state_dict: object) -> bool:
    return "_metadata" in vars(state_dict)


def copy_metadata(source: Any, target: Any) -> None:
    """Carry the module versions that `load_state_dict` reads from an attribute of the dict."""
    if hasattr(source, "_metadata"):
        target._metadata = source._metadata


@uses_private_names
def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


@uses_private_names
def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@uses_private_names
def has_cuda_context(device: int) -> bool:
    """Whether a device has a context. The public `memory_reserved` raises under a pluggable allocator, like RMM's."""
    return bool(torch._C._cuda_hasPrimaryContext(device))  # type: ignore[attr-defined, unused-ignore]


class FlatMember(NamedTuple):
    """One of the parameters in an FSDP1 flat parameter. This rank has `count` of its elements, from `start`."""

    owners: list[tuple[nn.Module, str]]  # more than one if it is tied
    shape: tuple[int, ...]
    original: torch.Tensor | None  # with `use_orig_params`
    offset: int  # in the local shard
    start: int
    count: int  # type: ignore[assignment]
    is_plain: bool


@uses_private_names
def flat_parameters(root: nn.Module) -> list[tuple[torch.Tensor, list[FlatMember]]]:
    """FSDP1's local shards. They are read where they lie, since its own state dicts run collectives and copy."""
    wrapper = loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")
    found = []
    for module in root.modules():
        handle: Any = module._handle if isinstance(module, wrapper) else None
        if handle is None:
            continue
        flat = handle.flat_param
        if handle.uses_sharded_strategy and hasattr(flat, "_full_param_padded") and not handle.needs_unshard():
            # A forward with no backward leaves a gathered copy, which the next forward would use after a load.
            handle.reshard(True)
            handle.post_reshard()
            handle._prefetched = False
        members = []
        for number, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            tied = [
                (shared.module, shared.param_name)
                for shared in flat._shared_param_infos
                if shared.prim_module is info.module and shared.prim_param_name == info.param_name
            ]
            members.append(
                FlatMember(
                    [(info.module, info.param_name), *tied],
                    tuple(flat._shapes[number]),
                    flat._params[number] if flat._params else None,
                    shard.offset_in_shard or 0,
                    shard.intra_param_start_idx or 0,
                    shard.numel_in_shard or 0,
                    flat._contiguities[number] and flat._param_extensions[number] is None,
                )
            )
        found.append((flat, members))
    return found


@uses_private_names
def dtensor_like(model: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor placed as `model` is. Going through the dispatcher is slow, and assumes even shards."""
    spec = copy.copy(model._spec)
    spec.tensor_meta = spec.tensor_meta._replace(dtype=local.dtype)
    tensor: torch.Tensor = dtensor_class()(local, spec, requires_grad=False)
    return tensor


@uses_private_names
def tensor_without_data(
    cls: type[torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: Any = "cpu"
) -> Any:
    """An instance of a subclass whose `__torch_dispatch__` gets every operation on it."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(device))


@uses_private_names
def unwrapped_module(module: nn.Module) -> nn.Module:
    """The module inside DDP, FSDP1, `torch.compile` and activation checkpointing."""
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name in ("module",) if is_parallel else WRAPPER_ATTRIBUTES:
        if (inner := module._modules.get(name)) is not None:
            return unwrapped_module(inner)
    return module


@uses_private_names
def hollow_copy(module: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy of a tree of modules with `replace(tensor)` for each tensor, and no wrapper or class of torch's own.

    Other attributes are shared with the original, so the copy is only for looking at, and for filling its tensors.
    """
    module, sharded = unwrapped_module(module), loaded_class("torch.distributed.fsdp", "FSDPModule")
    hollow: Any = object.__new__(next(cls for cls in type(module).__mro__ if not issubclass(cls, sharded)))
    vars(hollow).update(vars(module))
    for table in "_parameters", "_buffers":
        vars(hollow)[table] = {
            name: each if each is None else replace(each) for name, each in vars(module)[table].items()
        }
    vars(hollow)["_non_persistent_buffers_set"] = set(module._non_persistent_buffers_set)
    children = module._modules.items()
    vars(hollow)["_modules"] = {name: each if each is None else hollow_copy(each, replace) for name, each in children}
    return hollow  # type: ignore[no-any-return]


def live_state_dict(optimizer: Any) -> Any:
    """Return `state_dict()` without Megatron-FSDP's hook for DCP, which up to Core 0.16 returns the initial state."""
    hooks = getattr(optimizer, "_optimizer_state_dict_post_hooks", {})
    every = dict(hooks)
    for number, hook in every.items():
        if "megatron_fsdp" in str(getattr(hook, "__module__", "")):
            hooks[number] = lambda *_: None
    try:
        return optimizer.state_dict()
    finally:
        hooks.update(every)


def loads_as_torch_does(optimizer: Any) -> bool:
    """Whether an optimizer adds nothing of its own to `load_state_dict`."""
    stock = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
    hooks = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    return stock and not any(getattr(optimizer, name, None) for name in hooks)


def collectives_run(group: dist.ProcessGroup) -> int:
    """How many collectives this rank has started on a group, or 0 if its backend does not count them."""
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except (RuntimeError, AttributeError):
        return 0


@uses_private_names
def group_store(group: dist.ProcessGroup) -> dist.Store:
    """The Store of a group's rendezvous. The method came with torch 2.9."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)


def init_method() -> str:
    """The rendezvous URL of `init_process_group`. It is empty if the user passed a Store."""
    return getattr(dist.distributed_c10d, "_default_pg_init_method", None) or ""


@uses_private_names
def gloo_options(device: Any, timeout: timedelta) -> Any:
    """The options of a Gloo group with one device and one thread."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._threads, options._timeout = [device], 1, timeout
    return options


@uses_private_names
def tensor_rebuilder(*, takes_dtype: bool) -> Callable[..., Any]:
    """The function that a pickle names to make a tensor from a storage."""
    return torch._utils._rebuild_tensor_v3 if takes_dtype else torch._utils._rebuild_tensor_v2


def is_in_dcp_load() -> bool:
    """Whether `dcp.load` is among this thread's callers."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch.distributed.checkpoint.state_dict_loader" in callers


@uses_private_names
def dcp_location(file: str, offset: int, length: int) -> Any:
    """Where a DCP checkpoint stores an item, as its `.metadata` says it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


@uses_private_names
def map_leaves(
    kind: type, change: Callable[[Any], Any], tree: Any, chosen: Callable[[Any], bool] = lambda _: True
) -> Any:
    """Return nested containers with `change` applied to each object of `kind` that is `chosen`."""

    def is_changed(each: object) -> bool:
        return isinstance(each, kind) and chosen(each)

    tree_map = importlib.import_module("torch.utils._pytree").tree_map
    return tree_map(lambda each: change(each) if is_changed(each) else each, tree, is_leaf=is_changed)


def placement_as_data(placement: Any) -> tuple[int | None, int | None]:
    """Return the axis that a placement shards and its stride. Raises ValueError for one that those do not describe."""
    if placement.is_replicate():
        return None, None
    if not (placement.is_shard() or stride_of(placement)):
        raise ValueError(f"a DTensor has the placement {placement!r}")
    return placement.dim, stride_of(placement)


@uses_private_names
def placement_from_data(axis: int | None, stride: int | None) -> Any:
    types = importlib.import_module("torch.distributed.tensor.placement_types")
    if axis is None:
        return types.Replicate()
    return types._StridedShard(axis, split_factor=stride) if stride else types.Shard(axis)


@uses_private_names
def is_profiling_this_thread() -> bool:
    return bool(torch.autograd._profiler_enabled())
