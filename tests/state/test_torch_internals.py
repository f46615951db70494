"""The private torch names that shardkeep relies on. A failure here says which one has moved.

The source looks many of them up with a fallback, so that without these tests a move could pass unnoticed.
"""

import ast
import importlib
import importlib.metadata
import inspect
import re
from operator import attrgetter
from pathlib import Path

import models
import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement
from packaging.version import Version
from ranks import run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

import shardkeep as sk
from shardkeep import _torch_internals as internals

SOURCE = Path(internals.__file__).parent
RELEASE = Version(torch.__version__).release[:2]


def require(obj, *names, user="_torch_internals.py"):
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
        ("torch", "autograd._profiler_enabled"),
        ("torch.utils._pytree", "tree_map"),
        ("torch", "Tensor._make_wrapper_subclass"),
        ("torch", "Tensor._indices"),
        ("torch", "Tensor._values"),
        ("torch", "nn.Module._load_from_state_dict"),
        ("torch", "_utils._rebuild_tensor_v2"),
        ("torch", "_utils._rebuild_tensor_v3"),
        ("torch.distributed", "ProcessGroupGloo._Options._devices"),
        ("torch.distributed", "ProcessGroupGloo._Options._threads"),
        ("torch.distributed", "ProcessGroupGloo._Options._timeout"),
        ("torch.distributed", "distributed_c10d._default_pg_init_method"),
        ("torch.distributed", "distributed_c10d._get_process_group_store"),
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        ("torch.distributed.tensor", "DTensor"),
        ("torch.distributed.tensor.placement_types", "_StridedShard._split_tensor"),
        ("torch.distributed._shard.sharded_tensor", "ShardedTensor.local_shards"),
        ("torch.distributed._functional_collectives", "AsyncCollectiveTensor.wait"),
        ("torch.distributed.fsdp", "FullyShardedDataParallel"),
        ("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"),
    ],
)
def test_names_in_modules(module, name):
    try:
        found = importlib.import_module(module)
    except ImportError:
        pytest.fail(f"torch {torch.__version__} has no {module}: update shardkeep/_torch_internals.py", pytrace=False)
    require(found, name)


def test_the_name_that_only_cuda_builds_have():
    if torch.backends.cuda.is_built():
        require(torch._C, "_cuda_hasPrimaryContext")
    else:
        assert "_cuda_hasPrimaryContext" in (Path(torch.__file__).parent / "_dynamo/trace_rules.py").read_text()


def test_what_pickles_name():
    layout = ["storage", "storage_offset", "size", "stride", "requires_grad", "backward_hooks"]
    for takes_dtype, expected in (False, layout), (True, [*layout, "dtype"]):
        parameters = inspect.signature(internals.tensor_rebuilder(takes_dtype=takes_dtype)).parameters.values()
        required = [each.name for each in parameters if each.default is each.empty]
        assert required == expected, "update _TensorPickler in shardkeep/_formats/torch_save/archive_writer.py"
    location = internals.dcp_location("file", 1, 2)
    require(location, "relative_path", "offset", "length")
    assert (location.relative_path, location.offset, location.length) == ("file", 1, 2)


def test_modules_and_optimizers():
    model = nn.Linear(1, 1)
    require(model, "_non_persistent_buffers_set")
    require(model.state_dict(), "_metadata")
    require(torch.optim.SGD(model.parameters()), "_optimizer_state_dict_post_hooks")
    hooks = {"pre": "_optimizer_load_state_dict_pre_hooks", "post": "_optimizer_load_state_dict_post_hooks"}
    for when, name in hooks.items():
        optimizer = torch.optim.SGD(model.parameters())
        require(optimizer, name)
        assert internals.loads_as_torch_does(optimizer)
        getattr(optimizer, f"register_load_state_dict_{when}_hook")(print)
        assert not internals.loads_as_torch_does(optimizer)


def test_wrappers():
    def job(rank):
        layer = nn.Linear(1, 1)
        wrappers = torch.compile(layer, backend="eager"), checkpoint_wrapper(layer), models.fsdp1(layer, True).model
        require(models.zero(nn.Linear(1, 1)).optimizer, "optim.state", user="_state/optimizers.py")
        return tuple(name for wrapper in wrappers for name, _ in wrapper.named_children())

    assert run_ranks(1, job) == [internals.WRAPPER_ATTRIBUTES], "update WRAPPER_ATTRIBUTES in _torch_internals.py"


def test_dtensor():
    def job(rank):
        tensor = torch.distributed.tensor.zeros(2, device_mesh=init_device_mesh("cpu", (1,)))
        require(tensor, "_local_tensor", "_spec.mesh", "_spec.placements", "_spec.tensor_meta.shape")
        require(tensor._spec, "tensor_meta._replace")
        require(torch.distributed.tensor.placement_types._StridedShard(0, split_factor=2), "split_factor")
        if RELEASE >= (2, 10):
            require(tensor._spec, "shard_order")
            require(importlib.import_module("torch.distributed.tensor._dtensor_spec"), "ShardOrderEntry.mesh_dims")
        if RELEASE >= (2, 11):
            require(tensor._spec, "use_strided_shard_as_shard_order")
        assert internals.strides_cut_at_once() == (RELEASE < (2, 10))
        like = internals.dtensor_like(tensor, torch.ones(2, dtype=torch.int8))
        assert (like.dtype, tensor.dtype, (like + like).full_tensor().tolist()) == (torch.int8, torch.float32, [2, 2])

    run_ranks(1, job)


def test_a_name_that_has_moved_is_named_with_the_tested_range_on_every_rank(tmp_path):
    def job(rank):
        tensor = torch.distributed.tensor.zeros(2, device_mesh=init_device_mesh("cpu", (2,)))
        if rank:
            tensor._spec = object()
        return models.refusal(sk.save, {"w": tensor}, tmp_path)

    for message in run_ranks(2, job):
        assert re.search(r"lacks a private name.*'mesh'.*tested with torch 2\.8 to 2\.14", message), message


@pytest.mark.parametrize(
    ("version", "is_taken"),
    [("2.7.1", False), ("2.8.0a0+5228986c39.nv25.06", True), ("2.10.0a0+b4e4ee81d3.nv25.12", True), ("3.0.0", True)],
)
def test_pip_takes_ngcs_builds_and_later_releases(version, is_taken):
    (declared,) = (each for each in map(Requirement, importlib.metadata.requires("shardkeep")) if each.name == "torch")
    assert declared.specifier.contains(version, prereleases=True) == is_taken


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
        require(group, "_get_sequence_number_for_group")
        store = internals.group_store(group)
        while isinstance(store, dist.PrefixStore):
            require(store, "underlying_store", user="_comm/store_host.py")
            store = store.underlying_store
        require(store, "host", "port", user="_comm/store_host.py")
        before = internals.collectives_run(group)
        dist.all_reduce(torch.ones(1))
        assert internals.collectives_run(group) == before + 1

    run_ranks(2, job)


def private(dotted):
    return {part for part in dotted.split(".") if re.fullmatch(r"_[A-Za-z]\w*", part)}


def names_in(tree):
    """The private names that code reaches: by attribute, by import, or in a string that is only a dotted name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield from private(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[\w.]+", node.value):
            yield from private(node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (part for path in torch_imports(node).values() for part in private(path))


def torch_imports(node):
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    paths = {(each.asname or each.name).partition(".")[0]: prefix + each.name for each in node.names}
    return {name: path for name, path in paths.items() if path.partition(".")[0] == "torch"}


def torch_names_in(text, members):
    """Names reached from an import of torch, and `members` of its objects on anything but `self`."""
    tree, found, roots = ast.parse(text), set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            roots |= torch_imports(node).keys()
            found |= set(names_in(node))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Constant):
            written = ast.unparse(node).strip("'")
            if written.partition(".")[0] in {*roots, "torch"} and re.fullmatch(r"[\w.]+", written):
                found |= private(written)
            elif not re.fullmatch(r"self\.\w+", written):
                found |= private(getattr(node, "attr", written)) & members
    return found


def used_by_the_module():
    return set(names_in(ast.parse(Path(internals.__file__).read_text())))


def test_no_other_module_names_what_is_private():
    layer = nn.Linear(1, 1)
    objects = layer, layer.weight, torch.optim.SGD(layer.parameters()), dist.ProcessGroup, dist.device_mesh.DeviceMesh
    members = used_by_the_module().union(*map(dir, objects)) - {"_replace"}  # which every named tuple has
    texts = {path.relative_to(SOURCE).as_posix(): path.read_text() for path in SOURCE.rglob("*.py")}
    del texts["_torch_internals.py"]
    found = {name: torch_names_in(text, members) for name, text in texts.items()}
    assert {name: names for name, names in found.items() if names} == {}, "move these to _torch_internals.py"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import torch._dynamo", {"_dynamo"}),
        ("from torch.distributed.checkpoint.filesystem import _StorageInfo", {"_StorageInfo"}),
        ("import torch.distributed as d\nd.distributed_c10d._world.pg_map", {"_world"}),
        ("tensor._spec.mesh", {"_spec"}),
        ("getattr(tensor, '_spec', None)", {"_spec"}),
        ("loaded_class('torch.distributed._shard', 'X')", {"_shard"}),
        ("self._spec, os._exit, 'torch._utils:_rebuild_tensor'", set()),
    ],
)
def test_the_search_finds_each_way_to_name_one(text, expected):
    assert torch_names_in(text, {"_spec"}) == expected


def test_a_modules_tables_and_load_hooks():
    module = nn.Linear(1, 1)
    module.register_load_state_dict_pre_hook(print)
    require(module, "_parameters", "_buffers", "_modules", "_version", "_load_state_dict_post_hooks")
    (hook,) = module._load_state_dict_pre_hooks.values()
    assert hook.with_module and type(hook)(hook.hook, module).hook is print


def test_each_private_name_is_checked_here():
    checked = set(names_in(ast.parse(Path(__file__).read_text()))) | set(internals.WRAPPER_ATTRIBUTES)
    checked |= {*internals.CACHES, "_transpose_invalid"}  # these are torchao's and Transformer Engine's
    assert used_by_the_module() - checked == set()
