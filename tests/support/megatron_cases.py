"""Calls of Megatron's API, each written once and run on any implementation `dc`. They give what a caller can see."""

import argparse
import dataclasses
import functools
import importlib
import io
import random
import signal

import numpy as np
import torch
import torch.distributed as dist

ALONE, TOGETHER = {}, {}
WHOLE = torch.arange(48.0).view(6, 8)
MODES = [f"{verb}_{what}" for verb in ("log", "raise", "return") for what in ("unexpected", "all")] + ["ignore_all"]


def alone(case):
    ALONE[case.__name__] = case


def together(case):
    TOGETHER[case.__name__] = case


def plain(x):
    """Comparable with ==, and free of either side's classes."""
    if isinstance(x, torch.Tensor | np.ndarray):
        return str(x.dtype), tuple(x.shape), x.tolist()
    if isinstance(x, dict):
        return {name: plain(value) for name, value in x.items()}
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(plain, x))
    if dataclasses.is_dataclass(x):
        return type(x).__name__, {name: plain(value) for name, value in vars(x).items() if not callable(value)}
    if isinstance(x, io.BytesIO):
        return "BytesIO", x.getvalue()
    return ("local", x.obj) if hasattr(x, "unwrap") else x


def outcome(function, *args, **options):
    try:
        return plain(function(*args, **options))
    except BaseException as error:
        # What Megatron meets while reading arrives as torch's CheckpointException, and from us as the API's own.
        names = [cls.__name__.replace("CheckpointException", "CheckpointingException") for cls in type(error).__mro__]
        return "raised", "FileNotFoundError" if isinstance(error, FileNotFoundError) else names[0]


def run_on_both(rank, group, root):
    """For each case, what Megatron Core gives and what we give."""
    import megatron_cpu

    real, ours = (f"{package}.dist_checkpointing" for package in ("megatron.core", "shardkeep.megatron"))
    results = {}
    with megatron_cpu.helper_processes():
        for package in (real, ours):
            for name in ("optimizer", "strategies.async_utils", "strategies.fully_parallel", "strategies.torch"):
                importlib.import_module(f"{package}.{name}")
            for name, case in globals()[group].items():
                (path := root / package / name).mkdir(parents=True, exist_ok=True)
                results.setdefault(name, []).append(plain(case(importlib.import_module(package), path)))
    return results


def tensor(dc, key, data, *offsets, **fields):
    return dc.ShardedTensor.from_rank_offsets(key, data, *offsets, **fields)


def has_flat_ranges():
    return importlib.import_module("megatron.core").__version__.startswith("0.15")


def halves(dc, key, data, *offsets):
    def build(key, data, replica_id, flattened_range):
        return [tensor(dc, f"{key}.{n}", half, *offsets, replica_id=replica_id) for n, half in enumerate(data.chunk(2))]

    return dc.mapping.ShardedTensorFactory(key, data, build, torch.cat)


@alone
def shard_geometry(dc, path):
    shard = tensor(dc, "w", WHOLE, (0, 2, 4), (2, 1, 3), prepend_axis_num=1, replica_id=(0, 1))
    empty = shard.without_data()
    empty.init_data("cpu", torch.ones)
    methods = [shard.global_slice(), shard.local_chunk_offset_in_global(), shard.has_regular_grid]
    cell = dc.ShardedObject("rng", 5, (2, 3), (1, 0))
    objects = [cell.unique_key, cell.without_data(), dc.ShardedObject.empty_from_unique_key(cell.unique_key)]
    mains = [dc.mapping.is_main_replica(each) for each in (0, 1, (0, 0), (0, 2), ())]
    return shard, empty, methods, shard.narrow(1, 2, 4), dataclasses.replace(shard, key="v"), objects, mains


@alone
def malformed_shards(dc, path):
    good = {"key": "w", "data": WHOLE, "dtype": torch.float32, "local_shape": (6, 8), "global_shape": (12, 8)}
    good |= {"global_offset": (6, 0), "axis_fragmentations": (2, 1)}
    changes = [{}, {"dtype": torch.int8}, {"local_shape": (8, 6)}, {"global_offset": (6,)}, {"global_offset": (5, 0)}]
    changes += [{"prepend_axis_num": 1}, {"global_offset": (5, 0), "axis_fragmentations": None}]
    return [
        *(outcome(dc.ShardedTensor, **good | change) for change in changes),
        *(outcome(tensor, dc, "w", WHOLE, offset) for offset in [(0, 2, 2), (0, -1, 2), (0, 0, 0), (-1, 0, 2)]),
        outcome(dc.ShardedObject, "o", 1, (2,), (0, 0)),
    ]


@together
def flattened_ranges(dc, path):
    def shards(source, axis, parts, cuts):
        blocks = [block.flatten() for block in source.chunk(parts, axis)]
        shape, make = source.chunk(parts, axis)[0].shape, dc.ShardedTensor.from_rank_offsets_flat
        return [
            make("w", block[a:b], tuple(shape), (axis, n, parts), flattened_range=slice(a, b))
            for n, block in enumerate(blocks)
            for a, b in [cuts[dist.get_rank() :][:2]]
        ]

    saved = shards(WHOLE, 1, 2, [0, 5, 24])
    described = plain(saved)  # Megatron's save reshapes the data of flattened shards
    dc.save({"w": saved}, path)
    return described, dc.load({"w": shards(torch.zeros(6, 8), 0, 1, [0, 11, 48])}, path)


@alone
def dict_helpers(dc, path):
    utils = dc.dict_utils
    tree = {"a": [1, "x", {"b": 2, "c": "y"}, [], {}], "d": {}, "e": (3, "z"), "f": {"g": []}, "h": [[4], ["w"]]}
    left = {"same": torch.ones(2), "t": WHOLE, "l": [1, 2, 3, 4], "n": {"only": 1, "v": 2}, "a": np.arange(3)}
    right = {"same": torch.ones(1).int(), "t": -WHOLE, "l": [1, 5], "n": {"v": "2"}, "a": np.ones(3), "r": 0}
    only_left, only_right, mismatch = utils.diff(left, right)
    # Megatron visits a dict's keys in the order of their hashes, so only the order within one list is compared.
    only_left = sorted(only_left, key=lambda each: isinstance(each, tuple))
    return [
        *(utils.extract_matching_values(tree, lambda v: isinstance(v, int), as_dicts) for as_dicts in (False, True)),
        (only_left, sorted(only_right, key=str), sorted(str(each[:3]) for each in mismatch)),
        list(utils.nested_values(tree)),
        utils.dict_list_map_outplace(str, tree),
        utils.dict_list_map_inplace(repr, tree),
        dict(utils.map_reduce(range(7), lambda n: n % 3, lambda n: n * n, sum)),
        outcome(utils.merge, {"a": [{"b": 1}], "c": 2}, {"a": [{"d": 3}], "e": 4}),
        outcome(utils.merge, {"a": [{}]}, {"a": [{}, {}]}),
        outcome(utils.merge, {"a": 1}, {"a": 1}),
        outcome(utils.extract_matching_values, 3, bool),
    ]


@alone
def prefix_helpers(dc, path):
    state = {"t": tensor(dc, "a.t", WHOLE), "l": [dc.ShardedObject("b.o", 1, (1,), (0,)), 7]}
    state |= {"f": halves(dc, "a.f", WHOLE), "n": dc.LocalNonpersistentObject(3)}
    dc.utils.apply_prefix_mapping(state, {"a.": "x.", "x.": "never.", "a.t": "never."})
    dc.utils.add_prefix_for_sharding(state, "model.")
    dc.utils.replace_prefix_for_sharding(state, "model.", "m.")
    splits = dc.utils.extract_sharded_tensors(state), dc.utils.extract_sharded_tensors_and_factories(state)
    return splits, outcome(dc.utils.replace_prefix_for_sharding, state, "other.", "")


@alone
def optimizer_state(dc, path):
    def sharded(gradient, **options):
        a, b = parameters = [torch.nn.Parameter(WHOLE.clone()) for _ in range(2)]
        adam = torch.optim.Adam(parameters, lr=gradient)
        a.grad, b.grad = WHOLE * gradient, -WHOLE * gradient
        adam.step()
        model, state = {"a": tensor(dc, "a", a), "b": halves(dc, "b", b)}, adam.state_dict()
        by_id = dc.optimizer.get_param_id_to_sharded_param_map(model, parameters)
        dc.optimizer.optim_state_to_sharding_state(state, by_id, **options)
        return {"optimizer": state}

    dc.save(sharded(0.5, exclude_keys=("step",)), path)
    return (
        sorted(dc.load_tensors_metadata(path)),
        dc.load(sharded(2, exclude_keys=("step",)), path),
        outcome(sharded, 1),
    )


@alone
def strictness(dc, path):
    cell = dc.ShardedObject
    dc.save({"a": tensor(dc, "a", WHOLE), "b": tensor(dc, "b", WHOLE), "o": cell("o", 1, (1,), (0,)), "n": 1}, path)

    def load(mode, *names):
        template = {"in": {name: tensor(dc, name, torch.zeros(6, 8)) for name in names}}
        return outcome(
            dc.load, template | {"p": cell("p", None, (1,), (0,))} if "c" in names else template, path, strict=mode
        )

    modes = [*MODES, "assume_ok_unexpected", dc.validation.StrictHandling.RETURN_ALL, True, False, "LOG_ALL"]
    return {str(mode): (load(mode, "a"), load(mode, "a", "c")) for mode in modes}


@alone
def shapes_and_dtypes(dc, path):
    dc.save({"w": tensor(dc, "w", WHOLE.long() + 1)}, path)
    return [
        outcome(dc.load, {"w": tensor(dc, "w", torch.full(shape, 7.0), allow_shape_mismatch=allow)}, path)
        for shape in [(6, 8), (9, 8), (4, 8), (7, 5)]
        for allow in (False, True)
    ]


@alone
def templates(dc, path):
    state = {"w": tensor(dc, "w", WHOLE), "f": halves(dc, "f", WHOLE), "n": dc.LocalNonpersistentObject("saver")}
    state |= {"common": {"t": torch.arange(3), "e": {}, 4: (1, 2)}, "top": torch.ones(2)}
    dc.save(state, path, content_metadata={"version": 3})
    strided = torch.zeros(8, 6).t()
    template = {"x": [tensor(dc, "w", strided)], "f": halves(dc, "f", torch.zeros(6, 8)), "ignored": 5}
    loaded = dc.load(template | {"n": dc.LocalNonpersistentObject("loader")}, path)
    shared = loaded["x"][0] is not strided, loaded["x"][0].data_ptr() == strided.data_ptr()
    allocated = dc.load({"w": tensor(dc, "w", WHOLE.double()).without_data()}, path)
    return state, loaded, template, shared, allocated, dc.load({}, path)


@alone
def metadata(dc, path):
    absent = dc.check_is_distributed_checkpoint(path), dc.check_is_distributed_checkpoint(path / "none")
    args = argparse.Namespace(
        dtype=torch.bfloat16, layers=[1, 2], signal=signal.SIGTERM if not has_flat_ranges() else 1
    )
    state = {"w": tensor(dc, "w", WHOLE), "o": dc.ShardedObject("o", io.BytesIO(b"fp8"), (1, 1), (0, 0)), "args": args}
    dc.save(state, path, content_metadata={"version": 3})
    common = dc.load_common_state_dict(path)
    return [
        (absent, dc.check_is_distributed_checkpoint(path), common, dc.load_content_metadata(path)),
        (dc.load_content_metadata(preloaded_state_dict={}), outcome(dc.load_content_metadata)),
        (dc.load_tensors_metadata(path), dc.serialization.load_sharded_metadata(path), dc.load_plain_tensors(path)),
        dc.load({"o": dc.ShardedObject("o", None, (1, 1), (0, 0))}, path),
    ]


@alone
def a_key_that_names_a_container(dc, path):
    dc.save({"a": {"w": tensor(dc, "a", WHOLE), "step": 4}}, path)
    return dc.load({"a": {"w": tensor(dc, "a", torch.zeros(6, 8))}}, path), dc.load_common_state_dict(path)


@alone
def refusals(dc, path):
    states = [
        {"gap": tensor(dc, "w", WHOLE, (0, 0, 2))},
        {"one": tensor(dc, "w", WHOLE), "again": tensor(dc, "w", WHOLE)},
        {"no main": tensor(dc, "w", WHOLE, replica_id=1)},
        {"one of two": dc.ShardedObject("o", 1, (2,), (0,))},
        {name: dc.ShardedObject("o", 1, (2,), (0,)) for name in "ab"},
    ]
    refused = [outcome(dc.save, state, path) for state in states]
    refused += [outcome(dc.load, {}, path), outcome(dc.save, {"w": tensor(dc, "w", WHOLE)}, path / "absent")]
    refused += [outcome(dc.save, {}, path, common_strategy=("torch", 1))]
    dc.save({"mixed": [tensor(dc, "w", WHOLE), 1, 2], "o": dc.ShardedObject("o", 1, (1,), (0,))}, path)
    half = {"half": tensor(dc, "w", torch.zeros(3, 8), (0, 1, 2))}
    return [
        *refused,
        outcome(dc.load, {"mixed": [tensor(dc, "w", WHOLE.clone()), 1, 2]}, path),
        outcome(dc.load, {"o": dc.ShardedObject("o", None, (1, 1), (0, 0))}, path),
        outcome(dc.load, half, path),
        outcome(dc.load, half, path, validate_access_integrity=False),
    ]


@together
def resharding(dc, path):
    rank = dist.get_rank()

    def uneven(source, cuts):
        rows = source[cuts[rank] : cuts[rank + 1]]
        return dc.ShardedTensor("uneven", rows, rows.dtype, tuple(rows.shape), (6, 8), (cuts[rank], 0), None)

    def state(source, axis, cuts):
        layers = [(source + n).chunk(2, axis)[rank] for n in range(3)]
        random.seed(rank + axis)
        return {
            "layers": [
                tensor(dc, "l", t, (0, n, 3), (axis + 1, rank, 2), prepend_axis_num=1) for n, t in enumerate(layers)
            ],
            "uneven": uneven(source.clone(), cuts),
            "replica": tensor(dc, "replica", source + rank, replica_id=(0, 1 - rank)),
            "rng": dc.ShardedObject(
                "rng", [{"py": random.getstate(), "np": np.arange(rank + axis + 1)}], (2,), (rank,)
            ),
            "differs": rank,
        }

    dc.save(state(WHOLE, 0, [0, 6, 6]), path)
    alone = {"x": tensor(dc, "replica", WHOLE.clone())} if rank else {"y": tensor(dc, "absent", WHOLE.clone())}
    return dc.load(state(torch.zeros(6, 8), 1, [0, 1, 6]), path), dc.load(alone, path, strict="return_all")


@together
def stock_strategies(dc, path):
    def state(source):
        return {name: tensor(dc, name, source + n, replica_id=dist.get_rank()) for n, name in enumerate("abc")}

    wrappers, defaults = dc.strategies.fully_parallel, dc.serialization
    saver = wrappers.FullyParallelSaveStrategyWrapper(defaults.get_default_save_sharded_strategy(), None, True)
    dc.save(state(WHOLE), path, saver)
    loader = wrappers.FullyParallelLoadStrategyWrapper(
        defaults.get_default_load_sharded_strategy(path), dist.group.WORLD
    )
    return dc.load(state(torch.zeros(6, 8)), path, loader)


@together
def async_saves(dc, path):
    queue, log = dc.strategies.async_utils.AsyncCallsQueue(), []
    data = WHOLE.chunk(2)[dist.get_rank()].clone()
    for name in "abc":
        (path / name).mkdir(exist_ok=True)
        request = dc.save({"w": tensor(dc, "w", data, (0, dist.get_rank(), 2))}, path / name, async_sharded_save=True)
        request.add_finalize_fn(functools.partial(log.append, name))
        log += [dc.check_is_distributed_checkpoint(path / name), outcome(request.freeze().add_finalize_fn, print)]
        dist.barrier()
        data += 100  # between the two calls, and so saved
        log.append(request.execute_sync() if name == "c" else queue.schedule_async_request(request))
        if name == "a":
            log += [queue.get_num_unfinalized_calls(), queue.maybe_finalize_async_calls(blocking=True)]
        elif name == "b":
            queue.close()
    dist.barrier()
    return log, queue.get_num_unfinalized_calls(), [dc.load_plain_tensors(path / name) for name in "abc"]
