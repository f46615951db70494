"""State that differs by rank, at the same world size and at others."""

import logging
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from ranks import run_ranks
from states import Holder, exact
from torch import nn

import shardkeep as sk


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def draw():
    return random.gauss(0, 1), np.random.randn(), torch.randn(1).item()


def load_with_warnings(*args, **options):
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("shardkeep").addHandler(handler)
    sk.load(*args, **options)
    logging.getLogger("shardkeep").removeHandler(handler)
    return " ".join(messages)


def test_random_streams(tmp_path):
    def save(rank):
        seed(100 + rank)
        draw()  # leaves a spare normal in each generator
        sk.save({"rng": sk.RNG()}, tmp_path)
        return [draw(), draw()]

    def resume(rank, options):
        pickle.loads = pickle.load = pickle.Unpickler = torch.load = None
        streams = []
        for attempt in range(2):
            seed(attempt)
            warnings = load_with_warnings({"rng": sk.RNG()}, tmp_path, **options)
            streams.append([draw(), draw()])
        assert streams[0] == streams[1]
        return streams[0], warnings

    saved = run_ranks(4, save)
    assert run_ranks(4, resume, {}) == [(stream, "") for stream in saved]
    derived = run_ranks(3, resume, {"per_rank": sum})
    assert ["derives a new stream: 'rng'" in warnings for _, warnings in derived] == [True, False, False]
    numbers = np.array([stream for stream, _ in derived] + saved)
    assert len(np.unique(numbers)) == numbers.size
    for rank, (stream, warnings) in enumerate(run_ranks(2, resume, {"per_rank": "first"})):
        assert stream == saved[0] and ("same random numbers" in warnings) == (rank == 0)
    before = torch.get_rng_state()
    assert sk.load({"rng": sk.RNG()}, tmp_path, per_rank="keep").missing == ["rng"]
    assert torch.equal(torch.get_rng_state(), before)


def test_tensors_that_differ_need_a_marker(tmp_path):
    def job(rank):
        w = torch.tensor([0, 1]) + 2 * rank
        for undeclared in (w, w.numpy(), [w], Holder({"p": nn.Parameter(w.float())})):
            with pytest.raises(sk.StateError, match=r"'w.*Shard.*PerRank"):
                sk.save({"w": undeclared}, tmp_path)
        sk.save({"w": sk.PerRank(w), "ragged": sk.PerRank(torch.ones(rank * 3))}, tmp_path)
        mine = torch.zeros_like(w)
        target = {"w": sk.PerRank(mine), "ragged": sk.PerRank(None)}
        sk.load(target, tmp_path)
        assert target["w"].value is mine and torch.equal(mine, w) and len(target["ragged"].value) == rank * 3

    run_ranks(2, job)
    assert [w.tolist() for w in sk.read(tmp_path)["w"]] == [[0, 1], [2, 3]]
    total = torch.zeros(2, dtype=torch.int64)
    sk.load({"w": sk.PerRank(total)}, tmp_path, per_rank=sum)
    assert total.tolist() == [2, 4]
    with pytest.raises(sk.StateError, match=r"shape.*'w'"):
        sk.load({"w": sk.PerRank(total)}, tmp_path, per_rank=torch.cat)


def test_a_merged_tensor_is_not_narrowed_silently(tmp_path):
    run_ranks(2, lambda rank: sk.save({"w": sk.PerRank(torch.tensor([0.1 + rank]))}, tmp_path) and None)
    target = torch.zeros(1).bfloat16()
    with pytest.raises(sk.StateError, match="cast=True"):
        sk.load({"w": sk.PerRank(target)}, tmp_path, per_rank=sum)
    sk.load({"w": sk.PerRank(target)}, tmp_path, per_rank=sum, cast=True)
    assert target == torch.tensor(1.2).bfloat16()


def cursor(rank):
    return {"next": 10 + rank, "size": 40, "order": torch.arange(rank, 40, 2)}


def fresh_cursor():
    return {"next": 0, "size": 0, "order": torch.zeros(20, dtype=torch.int64)}


@pytest.fixture(scope="module")
def cursors(tmp_path_factory):
    path = tmp_path_factory.mktemp("cursors")

    def job(rank):
        state = {"loader": Holder(cursor(rank)), "marked": sk.PerRank(cursor(rank)), "count": 5 + rank, "step": 9}
        sk.save(state | {"lazy": {"count": 5 + rank}}, path)

    run_ranks(2, job)
    return path


def load_cursors(path, **options):
    target = {"loader": Holder(fresh_cursor()), "marked": sk.PerRank(fresh_cursor()), "count": 0, "step": 0, "lazy": {}}
    sk.load(target, path, **options)
    assert target["step"] == 9
    return exact([target["loader"].state, target["marked"].value, target["count"], target["lazy"]])


@pytest.mark.parametrize("policy", ["error", "first", "keep", max])
def test_each_rank_gets_its_own_at_the_same_world_size(cursors, policy):
    got = run_ranks(2, lambda rank: load_cursors(cursors, per_rank=policy))
    assert got == [exact([cursor(rank), cursor(rank), 5 + rank, {"count": 5 + rank}]) for rank in range(2)]


@pytest.mark.parametrize("world_size", [1, 4])
def test_per_rank_decides_at_another_world_size(cursors, world_size):
    def furthest(saved):
        assert exact(saved) == exact([cursor(0), cursor(1)])
        return saved[1]

    def job(rank):
        with pytest.raises(sk.StateError, match=r"(?s)'loader' differs by rank.*per_rank=") as caught:
            load_cursors(cursors)
        assert not caught.value.target_modified
        assert load_cursors(cursors, per_rank="first") == exact([cursor(0), cursor(0), 5, {"count": 5}])
        assert load_cursors(cursors, per_rank="keep") == exact([fresh_cursor(), fresh_cursor(), 0, {}])
        merged = load_cursors(cursors, per_rank={"*count": sum, "*": furthest})
        assert merged == exact([cursor(1), cursor(1), 11, {"count": 11}])
        with pytest.raises(sk.StateError, match="per_rank function raised TypeError for 'loader'") as caught:
            load_cursors(cursors, per_rank=sum)
        assert not caught.value.target_modified
        sk.load({"step": 0}, cursors)

    run_ranks(world_size, job)


def test_an_entry_left_out_by_keep_is_not_reported_as_loaded(cursors):
    report = sk.load({"lazy": {}}, cursors, per_rank="keep")
    assert (report.loaded, report.missing) == ([], ["lazy/count"])


def test_read_gives_a_list_by_rank(cursors):
    tree = sk.read(cursors)
    assert exact(tree["loader"]) == exact(tree["marked"]) == exact([cursor(0), cursor(1)])
    assert (tree["count"], tree["step"]) == ([5, 6], 9)


def test_ranks_may_differ_in_structure(tmp_path):
    def states(rank):
        t = torch.ones(2)
        pairs = [({"a": 1}, {"b": 2}), ({"t": None}, {"t": t}), ({"t": t}, {"t": t[:1]})]
        return {str(n): pair[rank] for n, pair in enumerate(pairs)}

    def job(rank):
        sk.save({key: Holder(state) for key, state in states(rank).items()}, tmp_path)
        target = {key: Holder({}) for key in states(rank)}
        sk.load(target, tmp_path)
        return {key: holder.state for key, holder in target.items()}

    for rank, got in enumerate(run_ranks(2, job)):
        assert [key for key in got if exact(got[key]) != exact(states(rank)[key])] == []


def test_an_objects_list_of_tensors_may_be_longer_on_one_rank(tmp_path):
    def job(rank):
        sk.save({"x": Holder({"queue": [torch.ones(2)] * (1 + rank)})}, tmp_path)
        target = Holder({"queue": []})
        sk.load({"x": target}, tmp_path)
        return len(target.state["queue"])

    assert run_ranks(2, job) == [1, 2]


def test_stages_inside_an_object_form_a_union(tmp_path):
    run_ranks(2, lambda rank: sk.save({"app": Holder({f"stage{rank}": torch.tensor(rank)})}, tmp_path) and None)
    assert sk.read(tmp_path) == {"app": {"stage0": 0, "stage1": 1}}


def test_buffers_that_differ_by_rank(tmp_path, caplog):
    def save(rank):
        norm = nn.BatchNorm1d(2)
        norm.running_mean.fill_(rank + 1)
        sk.save({"norm": norm}, tmp_path)

    def load(rank, **options):
        norm = nn.BatchNorm1d(2)
        warnings = load_with_warnings({"norm": norm}, tmp_path, **options)
        return norm.running_mean[0].item(), "'norm/running_mean'" in warnings

    run_ranks(2, save)
    assert run_ranks(2, load) == [(1, False), (2, False)]
    assert run_ranks(3, load) == [(1, True), (1, False), (1, False)]
    assert load(0, per_rank="keep") == (0, False)
    assert load(0, per_rank=max) == (1, True)
    assert load(0, per_rank={"*.running_*": lambda saved: sum(saved) / 2}) == (1.5, False)
    caplog.clear()
    assert sk.read(tmp_path)["norm"]["running_mean"].tolist() == [1, 1] and "running_mean" in caplog.text


def test_a_model_and_optimizer_of_each_ranks_own(tmp_path):
    def job(rank):
        def make(number):
            seed(number)
            model = nn.Linear(2, 2)
            return model, torch.optim.Adam(model.parameters())

        (model, optimizer), (new_model, new_optimizer) = make(rank), make(9)
        model(torch.rand(2)).sum().backward()
        optimizer.step()
        sk.save({"model": sk.PerRank(model), "optimizer": sk.PerRank(optimizer)}, tmp_path)
        sk.load({"model": sk.PerRank(new_model), "optimizer": sk.PerRank(new_optimizer)}, tmp_path)
        assert exact(new_model.state_dict()) == exact(model.state_dict())
        assert exact(new_optimizer.state_dict()) == exact(optimizer.state_dict())

    run_ranks(2, job)


def test_an_ordered_dict_keeps_each_ranks_order(tmp_path):
    def job(rank):
        cache = OrderedDict(a=1, b=2)
        cache.move_to_end("ba"[rank])
        sk.save({"cache": cache}, tmp_path)
        target = {"cache": OrderedDict()}
        sk.load(target, tmp_path)
        return list(target["cache"])

    assert run_ranks(2, job) == [["a", "b"], ["b", "a"]]
