"""DCP's own functions with our storage, against DCP with its own."""

import dataclasses
import enum
import io
import os
import re
import subprocess
import sys
import warnings
from collections import OrderedDict

import models
import nodes
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from folders import ROOT
from object_store import s3, seaweed  # noqa: F401
from ranks import Died, Job, run_ranks
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk
from shardkeep._torch_internals import group_store
from shardkeep.integrations.dcp import ShardkeepReader, ShardkeepWriter

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:`.*_state_dict` is deprecated")


def save(state, path, planner=None, **options):
    return dcp.save(state, storage_writer=ShardkeepWriter(path, **options), planner=planner)


def load(state, path, planner=None, **options):
    dcp.load(state, storage_reader=ShardkeepReader(path, **options), planner=planner)
    return state


def everything(reader):
    """What `format_utils.dcp_to_torch_save` does."""
    state = {}
    dcp.load_state_dict(state, reader, no_dist=True, planner=_EmptyStateDictLoadPlanner())
    return state


def failure(function, *args, **options):
    """The error that DCP reports for the lowest rank."""
    with pytest.raises(dcp.CheckpointException) as caught:
        function(*args, **options)
    return caught.value.failures[min(caught.value.failures)][0]


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_same(actual[name], expected[name])
    elif isinstance(expected, list | tuple):
        for each, other in zip(actual, expected, strict=True):
            assert_same(each, other)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        models.assert_equal(actual, expected)
    else:
        assert actual == expected


def grid(seed=0):
    return nodes.whole((7, 10), seed)


def sharded(seed=0, dim=0, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    return {"w": distribute_tensor(grid(seed), mesh, [Shard(dim)], src_data_rank=None), "step": seed}


def holds(path, seed):
    assert_same(sk.read(path), {"w": grid(seed), "step": seed})


def loads(path, seed, **options):
    state = load(sharded(-1, dim=1), path, **options)
    assert_same({"w": state["w"].full_tensor(), "step": state["step"]}, {"w": grid(seed), "step": seed})


class App:
    """The wrapper of DCP's tutorial."""

    def __init__(self, run, flatten=False):
        self.run, self.options = run, StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_dict(self):
        weights, moments = get_state_dict(self.run.model, self.run.optimizer, options=self.options)
        return {"model": weights, "optim": moments}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.run.model, self.run.optimizer, **parts, options=self.options)


def two_groups(parameters, rate=0.01):
    first, *rest = parameters
    return torch.optim.AdamW([{"params": [first], "lr": 3 * rate}, {"params": rest}], lr=rate)


def fresh(layout, tied=False):
    return layout(models.Net(1, tied), lambda parameters: two_groups(parameters, 0.5))


def rates(run):
    return [group["lr"] for group in run.optimizer.param_groups]


def test_fsdp2_saved_on_two_ranks_loads_on_three_as_with_stock_storage(tmp_path):
    ours, stock = tmp_path / "ours", tmp_path / "stock"

    def write(rank):
        run = models.fsdp2(models.Net(0), two_groups).train(range(2))
        state = {"app": App(run), "step": 2}
        save(state, ours)
        dcp.save(state, storage_writer=dcp.FileSystemWriter(stock))
        return run.snapshot()

    def read(rank):
        found = []
        for reader in dcp.FileSystemReader(stock), ShardkeepReader(ours), ShardkeepReader(stock):
            run = fresh(models.fsdp2)
            state = {"app": App(run), "step": 0}
            dcp.load(state, storage_reader=reader)
            found.append((run.snapshot(), state["step"], rates(run), run.train([2]).snapshot()))
        run = fresh(models.fsdp2)
        state = {"app": App(run), "step": 0}
        sk.load(state, ours)
        return [*found, (run.snapshot(), state["step"], rates(run), run.train([2]).snapshot())]

    saved = run_ranks(2, write)[0]
    for reference, *others in run_ranks(3, read):
        assert_same(reference[:3], (saved, 2, [0.03, 0.01]))
        assert_same(others, [reference] * 3)
    reference = everything(dcp.FileSystemReader(stock))
    assert_same(sk.read(ours), reference)
    assert_same(everything(ShardkeepReader(ours)), reference)
    assert sk.verify(ours).ok and sk.inspect(ours).format == "shardkeep"
    assert {file.suffix for file in ours.rglob("*") if file.is_file()} == {".json", ".safetensors"}


@sk.register
class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@sk.register
@dataclasses.dataclass
class DcpConfig:
    phase: Phase
    width: int


def assorted(n):
    return {
        "scalars": {"none": None, "text": f"t{n}", "big": 2**70 + n, "bytes": bytes([n]), "long": "x" * 5000 * n},
        "plain": [n, [n, 2.5]],
        "mixed": [torch.full((2,), n), {"a": n, "b": [{"c": n}]}, n, "s"],
        "pair": (torch.full((3,), n), OrderedDict(k=n)),
        "arrays": [np.arange(3) + n, np.float32(n)],
        "array": np.arange(4.0) * n,
        "odd/key": {"7": torch.tensor(n, dtype=torch.bfloat16), "": torch.zeros(0, 3), "t": grid(n).t()},
        "many": {f"k{index}": n for index in range(2100)},
        "config": DcpConfig(Phase(n), n),
    }


def test_values_that_dcp_spreads_over_the_ranks_come_back_as_data(tmp_path):
    def job(rank):
        save(assorted(2) | {"gaps": [{}, {"a": 1}, {}, {"b": 2}]}, tmp_path)
        assert_same(load(assorted(1), tmp_path), assorted(2))

    run_ranks(2, job)
    tree = sk.read(tmp_path)
    assert tree.pop("gaps") == [{}, {"a": 1}, {}, {"b": 2}]
    assert_same(tree, assorted(2))


@dataclasses.dataclass
class Unregistered:
    n: int


def test_a_class_that_was_not_registered_fails_before_the_target_is_touched(tmp_path):
    save({"w": grid(1), "config": Unregistered(1)}, tmp_path)
    error = failure(load, target := {"w": grid(), "config": Unregistered(0)}, tmp_path)
    assert re.search("'config'.*Unregistered.*shardkeep.register", str(error)) and torch.equal(target["w"], grid())


def test_values_from_our_own_save_load_under_dcps_names(tmp_path):
    groups = [{"lr": 0.1, "names": ["n" * 5000]}, {"lr": 0.2}]
    sk.save(assorted(2) | {"groups": groups, "by_number": {3: grid()}}, tmp_path)
    target = assorted(1) | {"groups": [{"lr": 0, "names": []}, {"lr": 0}], "by_number": {3: grid(5)}}
    assert_same(load(target, tmp_path), assorted(2) | {"groups": groups, "by_number": {3: grid()}})


@pytest.mark.parametrize("value", [re.compile("a"), lambda: 0, torch.nn.Linear(1, 1), sk.PerRank(1), (1, sk.RNG())])
def test_what_is_not_data_fails_by_key(tmp_path, value):
    error = failure(save, {"a": {"bad": value}}, tmp_path / "ckpt")
    assert isinstance(error, sk.StateError) and re.search("'a[./]bad", str(error))
    assert not list(tmp_path.iterdir())


def test_an_optimizer_from_our_own_save_loads_in_each_of_torchs_forms(tmp_path):
    def write(rank):
        run = models.fsdp2(models.Net(0), two_groups).train(range(2))
        sk.save({"app": {"model": run.model, "optim": run.optimizer}, "rng": sk.RNG()}, tmp_path / "nested")
        sk.save(run.state(), tmp_path / "top")
        return run.snapshot()

    def read(rank):
        runs = [fresh(models.fsdp2) for _ in range(3)]
        load({"app": App(runs[0])}, tmp_path / "nested")
        load({"app": App(runs[1], flatten=True)}, tmp_path / "nested")
        load(runs[2].train([7]).state(), tmp_path / "top")
        return [(run.snapshot(), rates(run)) for run in runs]

    saved = run_ranks(2, write)[0]
    assert_same(run_ranks(3, read), [[(saved, [0.03, 0.01])] * 3] * 3)


@pytest.mark.parametrize("flatten", [False, True])
def test_our_own_load_fills_a_bare_optimizer(tmp_path, flatten):
    def job(rank):
        saved = models.fsdp2(models.Net(0), lambda each: two_groups(each, torch.tensor(0.25))).train(range(2))
        save(App(saved, flatten).state_dict() | {"by_number": {3: grid(1)}, "long": "x" * 9000}, tmp_path)
        run = fresh(models.fsdp2)
        state = {"model": run.model, "optim": run.optimizer, "by_number": {3: grid()}, "long": ""}
        sk.load(state, tmp_path)
        assert_same((run.snapshot(), state["by_number"]), (saved.snapshot(), {3: grid(1)}))
        assert rates(run) == [0.75, 0.25] and state["long"] == "x" * 9000

    run_ranks(2, job)


def test_tied_weights_from_our_own_save(tmp_path):
    saved = models.plain(models.Net(0, tied=True), two_groups).train(range(2))
    sk.save({"model": saved.model, "optim": saved.optimizer}, tmp_path)
    app = App(fresh(models.plain, tied=True))
    app.load_state_dict(load(app.state_dict(), tmp_path))
    assert_same(app.run.snapshot(), saved.snapshot())
    assert_same(everything(ShardkeepReader(tmp_path))["optim"], App(saved).state_dict()["optim"])


def test_per_rank_state_from_our_own_save(tmp_path, caplog):
    def job(rank):
        norm = torch.nn.BatchNorm1d(1)
        norm.running_mean += rank + 1
        sk.save({"norm": norm, "loader": sk.PerRank({"at": rank + 10, "seen": grid(rank)})}, tmp_path)
        state = load({"norm": torch.nn.BatchNorm1d(1), "loader": {"at": 0, "seen": grid(9)}}, tmp_path)
        assert_same(state["loader"], {"at": rank + 10, "seen": grid(rank)})
        assert state["norm"].running_mean == rank + 1

    run_ranks(2, job)
    assert load({"norm": torch.nn.BatchNorm1d(1)}, tmp_path)["norm"].running_mean == 1
    assert "norm/running_mean" in caplog.text
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    assert "'loader' differs by rank" in str(failure(load, {"loader": {"at": 0}}, tmp_path, partial))
    assert "'loader' differs by rank" in str(failure(everything, ShardkeepReader(tmp_path)))
    assert load({"loader": {"at": 0}}, tmp_path, per_rank="first") == {"loader": {"at": 10}}
    assert "per_rank must be" in str(failure(load, {}, tmp_path, per_rank="keep"))


def test_names_that_collide_when_flattened_are_refused(tmp_path):
    sk.save({"a.b": 1, "a": {"b": 2}, "c": 3}, tmp_path)
    assert load({"c": 0}, tmp_path) == {"c": 3}
    assert "Two saved entries have the name 'a.b'" in str(failure(load, {"a.b": 0}, tmp_path))


@pytest.mark.parametrize("mode", list(AsyncCheckpointerType))
def test_async_saves_with_one_writer(tmp_path, mode):
    def job(rank):
        writer, group = ShardkeepWriter(tmp_path / "unused"), dist.new_group(backend="gloo")
        options = {"storage_writer": writer, "process_group": group, "async_checkpointer_type": mode}
        for step in (1, 2):
            state = sharded(step)
            pending = dcp.async_save(state, checkpoint_id=tmp_path / f"{step}", **options)
            state["w"].zero_()
            save(sharded(step + 10), tmp_path / f"beside-{step}")
            sk.save(sharded(step + 20), tmp_path / f"own-{step}")
            assert set(pending.result().state_dict_metadata) == {"w", "step"}
        error = failure(dcp.async_save(state, checkpoint_id=tmp_path / "1", **options).result)
        for child in torch.multiprocessing.active_children():
            dist.barrier()
            child.kill()
            child.join()
        return type(error)

    assert run_ranks(2, job, deadline=170) == [sk.ExistsError] * 2
    for step in (1, 2):
        for name, seed in ("", step), ("beside-", step + 10), ("own-", step + 20):
            holds(tmp_path / f"{name}{step}", seed)


def test_groups_coordinators_cached_plans_and_ranks_alone(tmp_path):
    def job(rank):
        warnings.simplefilter("ignore")
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))["a"]  # ranks 0 and 2, and 1 and 3
        group, side = mesh.get_group(), rank % 2
        for step in range(3):
            # The second save reuses every plan, and the third those of some ranks.
            state = sharded(side + step, mesh=mesh) | ({"late": 1} if step == 2 and rank > 1 else {})
            planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
            writer = ShardkeepWriter(tmp_path / f"side{side}-{step}", timeout=30)
            dcp.save_state_dict(state, writer, group, coordinator_rank=1, planner=planner)
        dist.barrier()
        state = sharded(-1, dim=1, mesh=mesh)
        dcp.load_state_dict(state, ShardkeepReader(tmp_path / f"side{1 - side}-1"), group, coordinator_rank=1)
        assert torch.equal(state["w"].full_tensor(), grid(2 - side))
        if rank in (0, 3):
            path, state = tmp_path / f"alone{rank}", {"step": -1}
            dcp.save({"w": grid(rank), "step": rank}, storage_writer=ShardkeepWriter(path), no_dist=True)
            dcp.load(state, storage_reader=ShardkeepReader(path), no_dist=True)
            assert state == {"step": rank}
        save(sharded(9), tmp_path / "all")

    run_ranks(4, job)
    for name, seed in {"side0-0": 0, "side0-1": 1, "side1-1": 2, "alone0": 0, "alone3": 3, "all": 9}.items():
        holds(tmp_path / name, seed)
    assert_same(sk.read(tmp_path / "side1-2"), {"w": grid(3), "step": 3, "late": 1})


@pytest.mark.since(torch="2.9")
def test_a_save_without_collectives_is_refused(tmp_path):
    def job(rank):
        with pytest.raises(sk.CheckpointError, match="use_collectives=False"):
            dcp.save(sharded(), storage_writer=ShardkeepWriter(tmp_path), use_collectives=False)

    run_ranks(2, job)


def test_repeated_saves_leave_no_more_keys_in_the_store(tmp_path):
    def job(rank):
        counts = []
        for step in range(12):
            save(sharded(step), tmp_path, overwrite=True)
            counts.append(group_store(dist.group.WORLD).num_keys())
        return counts

    counts = run_ranks(2, job)[0]
    assert min(counts[-3:]) <= max(counts[1:4]) + 4


def test_an_existing_checkpoint_stays_unless_overwritten(tmp_path):
    def job(rank):
        save(sharded(1), tmp_path)
        assert isinstance(failure(save, sharded(2), tmp_path), sk.ExistsError)
        loads(tmp_path, 1)
        save(sharded(3), tmp_path, overwrite=True)
        loads(tmp_path, 3)
        assert str(tmp_path / "none") in str(failure(load, sharded(), tmp_path / "none"))

    run_ranks(2, job)


def failing_in(method, base, act=None):
    def fail(self, *args, **options):
        if dist.get_rank() == 1:
            if act:
                act()
            raise OSError("out of luck")
        return getattr(base, method)(self, *args, **options)

    return type("Failing", (base,), {method: fail})()


@pytest.mark.clocked
def test_a_failing_rank_raises_on_all_and_leaves_the_old_checkpoint(tmp_path):
    def job(rank):
        save(sharded(1), tmp_path)
        before = sorted(tmp_path.rglob("*"))
        for method, timeout in ("create_local_plan", 60), ("resolve_data", 60), ("finish_plan", 1):
            with pytest.raises(dcp.CheckpointException, match="out of luck"):
                save(sharded(2), tmp_path, failing_in(method, dcp.DefaultSavePlanner), overwrite=True, timeout=timeout)
        real = os.pwrite, os.pwritev

        def full(*args):
            raise OSError(28, "No space left on device")

        if rank == 1:
            os.pwrite = os.pwritev = full
        error = failure(save, sharded(2), tmp_path, overwrite=True)
        os.pwrite, os.pwritev = real
        assert error.ranks == [1] and "No space left" in str(error) and sorted(tmp_path.rglob("*")) == before
        for method in "resolve_tensor", "commit_tensor", "load_bytes":
            assert failure(load, sharded(), tmp_path, failing_in(method, dcp.DefaultLoadPlanner)).ranks == [1]
        loads(tmp_path, 1)
        save(sharded(3), tmp_path, overwrite=True)

    run_ranks(2, job)
    holds(tmp_path, 3)


@pytest.mark.clocked
def test_a_rank_that_dies_leaves_the_old_checkpoint(tmp_path):
    def job(rank):
        save(sharded(1), tmp_path)
        planner = failing_in("resolve_data", dcp.DefaultSavePlanner, lambda: os._exit(3))
        with pytest.raises(RuntimeError):  # DCP's own gather, after our save has given up
            save(sharded(2), tmp_path, planner, overwrite=True, timeout=2)

    with Job(2, job) as ranks:
        assert ranks.results() == [None, Died(3)]
    holds(tmp_path, 1)


def test_damage_raises_on_every_rank(tmp_path):
    def big(seed):
        return {"w": distribute_tensor(nodes.whole((64, 4096), seed), init_device_mesh("cpu", (2,)), [Shard(0)])}

    def job(rank):
        save(big(1), tmp_path)
        file = nodes.data_file(tmp_path, 1)
        if rank == 0:
            nodes.flip(file)
        dist.barrier()
        for planner in None, Scratch():
            error = failure(load, big(0), tmp_path, planner)
            assert isinstance(error, sk.DamageError) and file.name in str(error) and error.target_modified
        if rank == 0:
            file.unlink()
        dist.barrier()
        error = failure(load, target := big(0), tmp_path)
        assert isinstance(error, sk.DamageError) and file.name in str(error) and not error.target_modified
        assert torch.equal(target["w"].to_local(), big(0)["w"].to_local())

    run_ranks(2, job)


def test_a_save_between_listing_and_reading_is_not_mixed_in(tmp_path):
    class Overtaken(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            sk.save({"w": grid(2)}, tmp_path, overwrite=True)
            return plan

    save({"w": grid(1)}, tmp_path)
    assert "overwritten meanwhile" in str(failure(load, {"w": grid()}, tmp_path, Overtaken()))


def test_node_local_directories(tmp_path):
    def job(rank):
        path = tmp_path / f"node{rank}"
        save(sharded(1) | {"long": "x" * 9000}, path / "once")
        loads(path / "once", 1)
        assert load({"long": ""}, path / "once") == {"long": "x" * 9000}
        sk.save({"groups": [{"names": "x" * 9000}]}, path / "own")
        assert load({"groups": [{"names": ""}]}, path / "own") == {"groups": [{"names": "x" * 9000}]}
        save(sharded(2), path / "twice", replicas=2)
        assert "No checkpoint at" in str(failure(load, sharded(), path / ("new" if rank else "twice")))

    run_ranks(2, job)
    assert len(list(tmp_path.glob("node0/once/*/*.safetensors"))) == 1
    assert_same(load({"w": grid(), "step": 0}, tmp_path / "node1" / "twice"), {"w": grid(2), "step": 2})


def test_files_of_other_formats(tmp_path):
    torch.save({"m": {"w": grid(1).t()}, "groups": [{"lr": 0.1}]}, tmp_path / "state.pt")
    target = {"m": {"w": grid().t()}, "groups": [{"lr": 0}]}
    assert_same(load(target, tmp_path / "state.pt"), torch.load(tmp_path / "state.pt"))
    safetensors.torch.save_file({"m.w": grid(2)}, tmp_path / "model.safetensors")
    assert_same(load({"m": {"w": grid()}}, tmp_path), {"m": {"w": grid(2)}})


def test_object_store(s3):
    url, options = s3.url("ckpt"), {"storage_options": {"endpoint": s3.new_proxy().endpoint}}

    def job(rank):
        save(sharded(4), url, **options)
        loads(url, 4, **options)

    run_ranks(2, job)
    assert not s3.proxy.requests
    holds(url, 4)


class Halving(dcp.DefaultSavePlanner):
    """Renames, and computes every tensor in one buffer."""

    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        self.state_dict = {f"old_{name}": value for name, value in self.state_dict.items()}
        self.buffer = torch.empty(7, 10, dtype=torch.float16)

    def resolve_data(self, item):
        data = super().resolve_data(item)
        return data if isinstance(data, io.BytesIO) else self.buffer.copy_(data / 2)


class Scratch(dcp.DefaultLoadPlanner):
    """Takes every tensor in one buffer, and doubles it."""

    buffer = torch.empty(1 << 18)

    def resolve_tensor(self, item):
        return self.buffer[: item.lengths.numel()].view(item.lengths)

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).copy_(tensor * 2)


def test_planners_that_rename_and_transform(tmp_path):
    state = {"m": {"a": grid(1), "b": grid(2), "n": 3}}
    save(state, tmp_path / "ours", Halving())
    dcp.save(state, checkpoint_id=tmp_path / "stock", planner=Halving())
    assert sk.read(tmp_path / "ours")["old_m.a"].dtype == torch.float16
    for reader in dcp.FileSystemReader(tmp_path / "stock"), ShardkeepReader(tmp_path / "ours"):
        target = {"old_m": {"a": grid(), "b": grid(), "n": 0}}
        dcp.load(target, storage_reader=reader, planner=Scratch())
        assert_same(target["old_m"], state["m"])


def test_planners_that_do_not_flatten(tmp_path):
    options = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
    state = {"w": grid(1), "nested": {"t": grid(2), 3: [{"n": 4}]}}
    save(state, tmp_path, dcp.DefaultSavePlanner(**options))
    target = {"w": grid(), "nested": None}
    dcp.load_state_dict(target, ShardkeepReader(tmp_path), no_dist=True, planner=dcp.DefaultLoadPlanner(**options))
    assert_same(target, state)


@pytest.mark.parametrize(("value", "data"), [(1, io.BytesIO(b"1")), (grid(), grid()[:2]), (grid(), io.BytesIO())])
def test_planners_that_give_something_else_than_they_listed(tmp_path, value, data):
    planner = dcp.DefaultSavePlanner()
    planner.resolve_data = lambda item: data
    error = failure(save, {"x": value}, tmp_path, planner)
    assert isinstance(error, sk.StateError) and "The planner" in str(error) and "'x'" in str(error)


def test_matching_is_dcps(tmp_path):
    save({"w": torch.full((2,), 1.001), "n": 1}, tmp_path)
    narrow = torch.nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))
    loss = (narrow * narrow).sum()
    assert load({"w": narrow}, tmp_path)["w"].tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert "Missing key" in str(failure(load, {"new": 0}, tmp_path))
    assert "Size mismatch" in str(failure(load, {"w": torch.zeros(3)}, tmp_path))
    assert load({"new": 0, "n": 0}, tmp_path, dcp.DefaultLoadPlanner(allow_partial_load=True)) == {"new": 0, "n": 1}


def test_the_page(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/dcp.md").read_text(), re.DOTALL)

    def job(rank):
        os.chdir(tmp_path)
        exec("\n".join(examples), {"__name__": "__main__"})

    run_ranks(2, job)
    assert [sk.read(tmp_path / name)["step"] for name in ("step-100", "step-200")] == [100, 200]


def test_the_core_imports_no_integration(tmp_path):
    script = """
import sys

def loaded(*prefixes):
    return [name for name in sys.modules if any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)]

others = "shardkeep.integrations", "shardkeep.megatron", "lightning", "pytorch_lightning", "lightning_fabric"
others += "accelerate", "megatron", "obstore"
import shardkeep as sk
assert not (found := loaded(*others, "torch.distributed.checkpoint")), found
import torch
model = torch.nn.Linear(2, 2)
state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
sk.save(state, "a")
sk.save_async(state, "b").wait()
sk.load(state, "a")
sk.read("b")
assert not (found := loaded(*others)), found
import shardkeep.integrations.dcp
assert not (found := loaded(*others[1:])), found
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
