"""The private torch names that shardkeep relies on. A failure here says which one has moved.

The source looks many of them up with a fallback, so that without these tests a move could pass unnoticed.
"""

import importlib
from operator import attrgetter

import models
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

from shardkeep._state import internals


def require(obj, *names, user="_state/internals.py"):
    for name in names:
        try:
            attrgetter(name)(obj)
        except AttributeError:
            label = getattr(obj, "__name__", type(obj).__name__)
            pytest.fail(f"torch {torch.__version__} has no {label}.{name}: update shardkeep/{user}", pytrace=False)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch", "_C.DisableTorchFunctionSubclass"),
        ("torch", "Tensor.__torch_dispatch__"),
        ("torch", "Tensor._version"),
        ("torch.distributed.tensor", "DTensor"),
        ("torch.distributed.tensor.placement_types", "_StridedShard.split_factor"),
        ("torch.distributed._shard.sharded_tensor", "ShardedTensor.local_shards"),
        ("torch.distributed._functional_collectives", "AsyncCollectiveTensor.wait"),
        ("torch.distributed.fsdp", "FullyShardedDataParallel"),
        ("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"),
    ],
)
def test_names_in_modules(module, name):
    require(importlib.import_module(module), name)


def test_modules_and_optimizers():
    model = nn.Linear(1, 1)
    require(model, "_non_persistent_buffers_set")
    require(model.state_dict(), "_metadata")
    for when in ("pre", "post"):
        optimizer = torch.optim.SGD(model.parameters())
        require(optimizer, f"_optimizer_load_state_dict_{when}_hooks")
        assert internals.loads_as_torch_does(optimizer)
        getattr(optimizer, f"register_load_state_dict_{when}_hook")(print)
        assert not internals.loads_as_torch_does(optimizer)


def test_wrappers():
    def job(rank):
        layer = nn.Linear(1, 1)
        wrappers = torch.compile(layer, backend="eager"), checkpoint_wrapper(layer), models.fsdp1(layer, True).model
        require(models.zero(nn.Linear(1, 1)).optimizer, "optim.state", user="_state/optimizers.py")
        return tuple(name for wrapper in wrappers for name, _ in wrapper.named_children())

    assert run_ranks(1, job) == [internals.WRAPPER_ATTRIBUTES], "update WRAPPER_ATTRIBUTES in _state/internals.py"


def test_dtensor():
    def job(rank):
        tensor = torch.distributed.tensor.zeros(2, device_mesh=init_device_mesh("cpu", (1,)))
        require(tensor, "_local_tensor", "_spec.mesh", "_spec.placements", "_spec.tensor_meta.shape")
        require(tensor._spec, "tensor_meta._replace", "shard_order", "use_strided_shard_as_shard_order")
        require(tensor._spec, "_maybe_convert_StridedShard_to_shard_order")
        require(importlib.import_module("torch.distributed.tensor._dtensor_spec"), "ShardOrderEntry.mesh_dims")
        like = internals.dtensor_like(tensor, torch.ones(2, dtype=torch.int8))
        assert (like.dtype, tensor.dtype, (like + like).full_tensor().tolist()) == (torch.int8, torch.float32, [2, 2])

    run_ranks(1, job)


def test_fsdp1():
    def job(rank):
        run = models.fsdp1(models.Net(0, tied=True), use_orig_params=True).train([0])
        require(run.model, "_handle.flat_param")
        handle, flat = run.model._handle, run.model._handle.flat_param
        require(handle, "uses_sharded_strategy", "needs_unshard", "reshard", "post_reshard", "_prefetched")
        require(flat, "_param_infos", "_shard_param_infos", "_shared_param_infos", "_full_param_padded")
        require(flat, "_shapes", "_params", "_contiguities", "_param_extensions")
        require(flat._param_infos[0], "module", "param_name")
        require(flat._shard_param_infos[0], "offset_in_shard", "intra_param_start_idx", "numel_in_shard")
        require(flat._shared_param_infos[0], "module", "param_name", "prim_module", "prim_param_name")

    run_ranks(2, job)


def test_process_groups():
    def job(rank):
        group = dist.group.WORLD
        require(group, "get_group_store", "_get_sequence_number_for_group", user="_cluster/groups.py")
        store = group.get_group_store()
        while isinstance(store, dist.PrefixStore):
            require(store, "underlying_store", user="_cluster/groups.py")
            store = store.underlying_store
        require(store, "host", "port", user="_cluster/groups.py")
        before = group._get_sequence_number_for_group()
        dist.all_reduce(torch.ones(1))
        assert group._get_sequence_number_for_group() == before + 1

    run_ranks(2, job)
