"""How a load matches its target: missing and extra entries, casts, renames, reports, and `read(keys=)`."""

import dataclasses
import logging
from collections import OrderedDict

import pytest
import torch
from ranks import run_ranks
from states import Holder, exact
from torch import nn

import shardkeep as sk


def net(*names):
    return nn.Sequential(OrderedDict((name, nn.Linear(2, 2)) for name in names))


def test_top_level_keys_select_and_the_report_accounts_for_every_key(tmp_path):
    sk.save({"model": net("a"), "other": {"t": torch.ones(1000), "n": 1}, "step": 3}, tmp_path)
    target = {"model": net("a", "head"), "step": 0}
    head = target["model"].head.weight.clone()
    report = sk.load(target, tmp_path, allow_missing=["model.head.*"], extra="error")
    assert list(target) == ["model", "step"] and torch.equal(target["model"].head.weight, head)
    assert report.loaded == ["model/a.weight", "model/a.bias", "step"]
    assert report.missing == ["model/head.weight", "model/head.bias"]
    assert report.skipped == ["other/t", "other/n"]
    assert report.bytes == 6 * 4


@pytest.mark.parametrize("pattern", ["new", "n*", "new/*", "new.*", ["x", "new/[nt]"], "*", ("new",)], ids=str)
def test_allow_missing(tmp_path, pattern):
    sk.save({"step": 3}, tmp_path)
    target = {"step": 0, "new": {"t": torch.ones(1), "n": 5}}
    with pytest.raises(sk.StateError, match=r"lacks 'new/t'\. .*allow_missing"):
        sk.load(target, tmp_path, allow_missing=["new/n", "ne"])
    assert target["step"] == 0
    sk.load(target, tmp_path, allow_missing=pattern)
    assert exact(target) == exact({"step": 3, "new": {"t": torch.ones(1), "n": 5}})


def test_allow_missing_keeps_entries_deep_in_an_object(tmp_path):
    sk.save({"x": Holder({"options": {"a": 1}})}, tmp_path)
    target = {"x": Holder({"options": {"a": 0, "new": 2}})}
    assert sk.load(target, tmp_path, allow_missing="*/new").missing == ["x/options/new"]
    assert target["x"].state == {"options": {"a": 1, "new": 2}}


@pytest.mark.parametrize(
    ("saved", "fresh", "key"),
    [
        ({"a": 1, "b": 2}, lambda: {"a": 1}, "x/b"),
        ({"a": {"t": torch.ones(1)}}, dict, "x/a/t"),
        ([torch.ones(1)], list, "x/0"),
        ([torch.ones(1)] * 2, lambda: [torch.ones(1)], "x/1"),
    ],
)
def test_extra(tmp_path, saved, fresh, key):
    sk.save({"x": saved}, tmp_path)
    target = {"x": fresh()}
    with pytest.raises(sk.StateError, match=f"no rank's target has a place for: '{key}'"):
        sk.load(target, tmp_path, extra="error")
    assert sk.load(target, tmp_path, extra="ignore").skipped == [key]
    assert exact(target["x"]) == exact(fresh())
    assert key in sk.load(target, tmp_path).loaded
    assert exact(target["x"]) == exact(saved)


def test_weights_and_shards_are_never_created(tmp_path):
    halves = sk.Parts(sk.Shard(torch.ones(1), [2], [at]) for at in (0, 1))
    sk.save({"model": net("a", "b"), "x": {"inner": net("a")}, "y": {"w": halves}}, tmp_path)
    for target, key in [({"model": net("a")}, "model/b.weight"), ({"x": {}}, "x/inner/a.weight"), ({"y": {}}, "y/w")]:
        with pytest.raises(sk.StateError, match=key):
            sk.load(target, tmp_path)
        assert key in sk.load(target, tmp_path, extra="ignore").skipped


def test_extras_go_to_the_ranks_that_hold_their_parent(tmp_path):
    sk.save({"s": {"first": {"w": torch.ones(1), "lazy": 1}, "second": {"w": torch.ones(1)}, "both": 2}}, tmp_path)

    def job(rank):
        target = {"s": {["first", "second"][rank]: {"w": None}}}
        assert sk.load(target, tmp_path).skipped == []
        return target["s"]

    assert run_ranks(2, job) == [{"first": {"w": 1, "lazy": 1}, "both": 2}, {"second": {"w": 1}, "both": 2}]


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(
    "pair",
    ["float32 bfloat16", "float16 bfloat16", "bfloat16 float16", "float64 float32", "int64 int32", "int32 float32",
     "float32 int64", "int8 uint8", "uint8 int8", "int8 bool", "complex64 float64", "float32 float8_e4m3fn"],
)  # fmt: skip
def test_a_lossy_cast_must_be_asked_for(tmp_path, pair):
    names = pair.split()
    source, dtype = (getattr(torch, name) for name in names)
    saved = (torch.rand(4, 3, generator=torch.Generator().manual_seed(0)) * 100).to(source)
    sk.save({"w": saved}, tmp_path)
    target = torch.zeros(3, 4, dtype=dtype).T
    with pytest.raises(sk.StateError, match=r"'w' is {} .* {} .*cast=True".format(*names)):
        sk.load({"w": target}, tmp_path)
    assert not target.double().any()
    sk.load({"w": target}, tmp_path, cast=True)
    assert exact(target) == exact(saved.to(dtype))


def test_widening_needs_no_option_and_raw_bits_take_no_cast(tmp_path):
    saved = torch.tensor([0.1, 3e38]).bfloat16()
    sk.save({"w": saved, "raw": torch.zeros(2, dtype=torch.uint8).view(torch.bits8)}, tmp_path)
    target = torch.zeros(2)
    sk.load({"w": target}, tmp_path)
    assert exact(target) == exact(saved.float())
    with pytest.raises(sk.StateError, match="cannot be cast"):
        sk.load({"raw": target}, tmp_path, cast=True)


@pytest.mark.parametrize(
    "rename",
    [
        {"net": "model", "net/old": "model/new"},
        {"net": "model", "net.old.": "model.new."},
        {"net.old": "model.new", "net.same": "model.same"},
        lambda key: key.replace("net", "model").replace("old.", "new."),
        lambda key: key.replace("net/", "model/").replace("old.", "new.") if "/" in key else None,
    ],
)
def test_rename_moves_weights_and_their_optimizer_state(tmp_path, rename):
    old, new = net("old", "same"), net("new", "same")
    trained, fresh = torch.optim.Adam(old.parameters()), torch.optim.Adam(new.parameters())
    old(torch.ones(2)).sum().backward()
    trained.step()
    sk.save({"net": old, "optimizer": trained}, tmp_path)
    assert sk.load({"model": new, "optimizer": fresh}, tmp_path, rename=rename, extra="error").skipped == []
    assert exact(list(new.parameters())) == exact(list(old.parameters()))
    assert exact(fresh.state_dict()["state"]) == exact(trained.state_dict()["state"])


def test_rename_swaps_and_moves_out_of_containers(tmp_path):
    state = {"a": torch.ones(1), "b": 2, "x": {"old": {"n": 3}, "empty": {}}, "own": sk.PerRank({"t": torch.ones(1)})}
    sk.save(state, tmp_path)
    target = {"a": None, "b": torch.zeros(1), "x": {}, "mine": sk.PerRank({})}
    sk.load(target, tmp_path, rename={"a": "b", "b": "a", "x/old/n": "x/n", "own": "mine"})
    assert target.pop("mine").value == {"t": 1}
    assert target == {"a": 2, "b": 1, "x": {"n": 3, "empty": {}}}
    with pytest.raises(sk.StateError, match="rename gives both 'a' and 'b'"):
        sk.load({"b": None}, tmp_path, rename={"a": "b"})


def test_a_rename_rule_that_changes_nothing_is_named_once(tmp_path):
    def job(rank):
        warnings = []
        logging.getLogger("shardkeep").addFilter(lambda record: warnings.append(record.getMessage()))
        sk.save({"old": net("a"), "own": sk.PerRank({f"of{rank}": rank})}, tmp_path)
        target = {"model": net("a"), "own": sk.PerRank({"n": None})}
        rules = {"old": "model", "own.of0": "own.n", "own.of1": "own.n"}  # each of the last two is for one rank
        sk.load(target, tmp_path, rename=rules)
        assert target["own"].value == {"n": rank} and not warnings
        with pytest.raises(sk.StateError, match=r"(?s)lacks 'model/a.weight'.* change no saved key: 'ol'\."):
            sk.load({"model": net("a")}, tmp_path, rename={"ol": "model"})
        sk.load(target, tmp_path, rename=rules | {"old.head": "model.b"})
        return warnings

    assert run_ranks(2, job) == [["These rules of rename= change no saved key: 'old.head'."], []]


@pytest.mark.parametrize(
    "option",
    [{"extra": "skip"}, {"per_rank": "last"}, {"per_rank": {"a": 1}}, {"allow_missing": True}, {"allow_missing": [1]},
     {"rename": ["a"]}, {"rename": {"a": None}}, {"rename": lambda key: 1}, {"rename": lambda key: 1 / 0},
     {"cast": "no"}],
)  # fmt: skip
def test_bad_options_are_named(tmp_path, option):
    sk.save({"a": 1}, tmp_path / "c")
    with pytest.raises(sk.CheckpointError, match=rf"(?<![\w/]){next(iter(option))}\b"):
        sk.load({"a": 0}, tmp_path / "c", **option)


@pytest.mark.parametrize("state", [[1], torch.ones(1), None, sk.PerRank({"a": 1})], ids=lambda s: type(s).__name__)
def test_the_state_must_be_a_dict(tmp_path, state):
    with pytest.raises(sk.StateError, match="must be a dict"):
        sk.save(state, tmp_path)
    sk.save({}, tmp_path)
    with pytest.raises(sk.StateError, match="must be a dict"):
        sk.load(state, tmp_path)


def test_nothing_is_touched_when_one_rank_does_not_fit(tmp_path):
    def make(fill):
        return {"w": torch.full((3,), fill), "step": fill, "log": [fill], "object": Holder({"n": fill})}

    sk.save(make(1.0) | {"last": torch.ones(2), "model": net("a", "b")}, tmp_path)

    def job(rank):
        misfits = [{"last": torch.zeros(3)}, {"last": torch.zeros(2).half()}, {"new": 0}, {"last": object()}]
        misfits += [{"last": {"t": torch.zeros(2)}}, {"last": net("a")}, {"model": torch.zeros(2)}, {"model": net("a")}]
        for misfit in misfits:
            target = make(0.0)
            with pytest.raises(sk.StateError, match=f"'{next(iter(misfit))}") as caught:
                sk.load(target | misfit if rank else target, tmp_path)
            assert (caught.value.ranks, caught.value.target_modified) == ([1], False)
            assert (target["w"].tolist(), target["log"], target["object"].state) == ([0, 0, 0], [0], {"n": 0})
        sk.load(target, tmp_path)
        return target["step"]

    assert run_ranks(2, job) == [1, 1]


def test_tensors_tied_only_in_the_target_must_agree(tmp_path):
    sk.save({"a": torch.ones(2), "b": torch.ones(2), "c": torch.full((2,), 2.0)}, tmp_path)
    tied = torch.zeros(2)
    sk.load({"a": tied, "b": tied}, tmp_path)
    assert tied.tolist() == [1, 1]
    with pytest.raises(sk.StateError, match="'c' shares its memory") as caught:
        sk.load({"a": tied, "c": tied}, tmp_path)
    assert caught.value.target_modified


def test_read_selects_by_key(tmp_path):
    @sk.register
    @dataclasses.dataclass
    class Best:
        weight: torch.Tensor
        step: int = 0

    model, t = net("a", "b"), torch.ones(1)
    sk.save({"model": model, "x": {"n": 1, "l": [t, 2]}, "best": Best(t, 7), "own": sk.PerRank({"n": 4})}, tmp_path)
    assert exact(sk.read(tmp_path, keys="model")) == exact({"model": dict(model.state_dict())})
    assert list(sk.read(tmp_path, keys="model.b.*")["model"]) == ["b.weight", "b.bias"]
    assert sk.read(tmp_path, keys=["x/n", "own"]) == {"x": {"n": 1}, "own": [{"n": 4}]}
    assert sk.read(tmp_path, keys=["x/l/1", "best/weight"]) == {"x": {"l": [t, 2]}, "best": Best(t, 7)}
    assert sk.read(tmp_path, keys=[]) == {}
    with pytest.raises(sk.StateError, match=r"No saved key matches 'modle'.*'model'"):
        sk.read(tmp_path, keys=["x", "modle"])
