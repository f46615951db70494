"""A training job saved on one layout goes on, on any other, as if it had run in one process."""

from functools import cache, partial

import models
import pytest
import torch
from models import Net, assert_close, assert_equal, joined, read_snapshot
from ranks import run_ranks
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, StateDictType

import shardkeep as sk

BEFORE, AFTER = range(2), range(2, 4)

LAYOUTS = {
    "one process": (1, models.plain),
    "fsdp2 + tp, 3x2": (6, models.fsdp2_tp),
    "zero": (3, models.zero),
    "fsdp1": (3, partial(models.fsdp1, use_orig_params=False)),
    "pipeline, several stages a rank": (2, models.Pipeline),
    "hsdp": (4, models.hsdp),
    "ddp, compiled and checkpointed": (2, models.wrapped),
    "fsdp1, original parameters": (4, partial(models.fsdp1, use_orig_params=True)),
    "experts": (4, models.expert_parallel),
    "pipeline": (5, models.Pipeline),
    "fsdp2": (3, models.fsdp2),
    "ddp": (2, models.ddp),
    "fsdp1, unsharded": (2, partial(models.fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD)),
}


def train(run, steps):
    with torch.compiler.set_stance("force_eager"):  # the wrappers matter here, and compiling takes seconds
        return run.train(steps)


@cache
def reference(steps, tied=False):
    return models.plain(Net(0, tied)).train(range(steps)).snapshot()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The checkpoint of a layout, and what its ranks held."""

    def job(rank, build, path):
        run = train(build(Net(0)), BEFORE)
        sk.save(run.state(), path)
        return run.snapshot()

    @cache
    def save(layout):
        (size, build), path = LAYOUTS[layout], tmp_path_factory.mktemp("layout")
        return path, joined(run_ranks(size, job, build, path))

    return save


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoint_holds_the_whole_state(saved, layout):
    path, held = saved(layout)
    assert_equal(read_snapshot(path), held)
    assert_close(held, reference(BEFORE.stop))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_goes_on_from_other_layouts(saved, layout):
    names = list(LAYOUTS)
    sources = [saved(names[names.index(layout) - back]) for back in (1, 2)]
    paths, (size, build) = [path for path, _ in sources], LAYOUTS[layout]

    def job(rank):
        run, seen = build(Net(1)), []
        for path in paths:  # into a fresh optimizer, then into one that has state
            report = sk.load(run.state(), path)
            assert not report.missing and not report.skipped
            seen.append((run.snapshot(), train(run, AFTER).snapshot()))
        return seen

    for (_, held), by_rank in zip(sources, zip(*run_ranks(size, job), strict=True), strict=True):
        assert_equal(joined(loaded for loaded, _ in by_rank), held)
        assert_close(joined(trained for _, trained in by_rank), reference(AFTER.stop))


@pytest.mark.parametrize(
    ("build", "with_graph"),
    [
        (models.fsdp2, False),
        (partial(models.fsdp2, reshard_after_forward=False), False),
        (partial(models.fsdp1, use_orig_params=False), False),
        (partial(models.fsdp1, use_orig_params=True), False),
        (partial(models.fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP), True),
    ],
)
def test_save_and_load_after_a_forward_with_no_backward(saved, build, with_graph, tmp_path):
    path, held = saved("one process")

    def job(rank):
        run, tokens = build(Net(1)), models.batch(9)[0]
        with torch.set_grad_enabled(with_graph):
            run.model(tokens)
        sk.load(run.state(), path)
        with torch.no_grad():
            output = run.model(tokens)
        sk.save(run.state(), tmp_path)
        return output, run.train(AFTER).snapshot()

    expected = models.plain(Net(0)).train(BEFORE).model(models.batch(9)[0])
    for output, trained in run_ranks(2, job):
        assert_close(output, expected)
        assert_close(trained, reference(AFTER.stop))
    assert_equal(read_snapshot(tmp_path), held)


@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1", "fsdp1, original parameters", "zero"])
def test_tied_weights_are_stored_once_and_keep_both_names(layout, tmp_path):
    build = LAYOUTS[layout][1]
    sk.save(models.plain(Net(0, tied=True)).train(BEFORE).state(), tmp_path / "a")

    def job(rank):
        run = build(Net(1, tied=True))
        sk.load(run.state(), tmp_path / "a")
        sk.save(run.train(AFTER).state(), tmp_path / "b")

    run_ranks(4, job)  # under FSDP2, the last rank has none of the 5 rows
    assert_close(read_snapshot(tmp_path / "b"), reference(AFTER.stop, tied=True))
    entries = sk.inspect(tmp_path / "b").entries
    for key in ("model/{}.weight", "optimizer/state/model.{}.weight/exp_avg"):
        assert entries[key.format("head")].same_as == key.format("embed")


def test_tied_weights_load_into_stages_that_hold_one_name_each(tmp_path):
    sk.save(models.plain(Net(0, tied=True)).train(BEFORE).state(), tmp_path)

    def job(rank):
        run = models.Pipeline(Net(1))
        sk.load(run.state(), tmp_path)
        return run.snapshot()

    assert_equal(joined(run_ranks(3, job)), reference(BEFORE.stop, tied=True))


def test_weights_that_differ_do_not_load_into_tied_ones(saved):
    with pytest.raises(sk.CheckpointError, match="head.weight.*shares its memory"):
        sk.load({"model": Net(1, tied=True)}, saved("one process")[0])


def test_fsdp1_sharded_state_dict(saved, tmp_path):
    path, held = saved("fsdp2")

    def job(rank):
        model = models.fsdp1(Net(1), use_orig_params=False).model
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            state = {"model": model.state_dict()}
            assert type(state["model"]["embed.weight"]).__name__ == "ShardedTensor"
            sk.load(state, path)
            model.load_state_dict(state["model"])
            sk.save({"model": model.state_dict()}, tmp_path)
        return dict(model.state_dict())

    weights = {name: value for name, value in held.items() if ":" not in name}
    assert_equal(joined(run_ranks(4, job)), weights)
    net = Net(2)
    sk.load({"model": net}, tmp_path)
    assert_equal(net.state_dict(), weights)


@pytest.mark.parametrize("size", [4, 2])
def test_flat_partitions_on_two_nodes_load_by_global_rank(tmp_path, size):
    def job(rank, loading):
        monkeypatch = pytest.MonkeyPatch()
        monkeypatch.setenv("LOCAL_RANK", str(rank % 2))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
        run = models.fsdp1(Net(int(loading)), use_orig_params=False)
        sk.load(run.state(), tmp_path) if loading else sk.save(run.train(BEFORE).state(), tmp_path)
        return run.snapshot()

    run_ranks(4, job, False)
    assert_close(joined(run_ranks(size, job, True)), reference(BEFORE.stop))


def test_a_stage_that_no_rank_loads_is_an_error(saved):
    net = Net(1)
    del net.second
    with pytest.raises(sk.CheckpointError, match="no rank's target has a place for.*second.up.weight"):
        sk.load({"model": net}, saved("pipeline")[0])


def test_chunks_with_the_same_local_names_are_refused(tmp_path):
    with pytest.raises(sk.CheckpointError, match="model/weight.*global names"):
        sk.save({"model": sk.Parts([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)])}, tmp_path)


def test_an_attribute_named_module_is_no_wrapper(tmp_path):
    def job(rank):
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2, bias=False)})
        sk.save({"model": torch.nn.parallel.DistributedDataParallel(model)}, tmp_path)

    run_ranks(2, job)
    assert list(sk.read(tmp_path)["model"]) == ["module.weight"]


def test_a_model_built_on_the_meta_device(tmp_path, caplog):
    def build():
        net = Net(0, tied=True)
        net.first.register_buffer("scale", torch.arange(1.0, 7.0, dtype=torch.float64), persistent=False)
        return net

    original, tokens = build(), models.batch(0)[0]
    sk.save({"model": original}, tmp_path)
    with torch.device("meta"):
        net = build()
    with pytest.raises(sk.CheckpointError, match="model/embed.weight.*meta.*device="):
        sk.load({"model": net}, tmp_path)
    net.to_empty(device="cpu").first.scale.zero_()
    assert sk.load({"model": net}, tmp_path).missing == ["model/first.scale"]
    assert "model/first.scale" in caplog.text
    net.first.scale.copy_(original.first.scale)
    assert_equal(net(tokens), original(tokens))
    assert sk.load({"model": net}, tmp_path).missing == []
