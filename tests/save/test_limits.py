"""Whatever a load would refuse, the save refuses, and the checkpoint before it stays."""

import functools
import sys
from collections import Counter, deque, namedtuple

import pytest
import torch
from nodes import failure_of
from ranks import run_ranks
from tampering import manifest_of, manifest_path, seal

import shardkeep as sk
from shardkeep._core import limits
from shardkeep._formats.native import manifest

ONE = torch.ones(1)


class FrozenDict(dict):
    def __hash__(self):
        return 0


def deep_optimizer():
    """The optimizer itself is within the limit, and the branches of its state are not."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(ONE).backward()
    optimizer.step()
    return {"model": model, "deep": functools.reduce(lambda inner, _: {"a": inner}, range(61), optimizer)}


def module_with_a_long_name():
    return torch.nn.ModuleDict({"k" * (limits.MAX_KEY + 1): torch.nn.Linear(1, 1)})


REFUSED = {
    "key of 101 MB": (lambda: {"k" * 101_000_000: ONE}, "'x/kkkk.* more than 16,000,000 characters"),
    "key of slashes": (lambda: {"/" * 101_000_000: ONE}, "more than 16,000,000 characters"),
    "key of two parts": (lambda: {"k" * 9_000_000: {"k" * 9_000_000: ONE}}, "more than 16,000,000 characters"),
    "module's key": (module_with_a_long_name, "more than 16,000,000 characters"),
    "depth": (deep_optimizer, "nested more than 64 deep"),
    "deque": (lambda: deque([ONE], sys.maxsize), "deque with an impossible limit"),
    "strides": (lambda: torch.empty(0, 2**61), "impossible shape"),
    "axis": (lambda: torch.empty(0, 2**62 + 1, dtype=torch.uint8), "impossible shape"),
    "axes": (lambda: torch.ones([1] * 33), "more than 32"),
    "record's kind": (lambda: sk.Record("class", "a:B", {}), "kind is one of"),
    "record's name": (lambda: sk.Record("dataclass", 1, {"t": ONE}), "name is a str"),
    "dict as a key": (lambda: {FrozenDict(a=1): 1}, "could not hash"),
    "dict in a set": (lambda: {(1, FrozenDict())}, "could not hash"),
    "dict as a counter's key": (lambda: Counter([FrozenDict()]), "could not hash"),
}


def refusal(path, state):
    """Return the message of a save over a good checkpoint, which must stay as it is."""
    sk.save({"x": "old"}, path)
    before = sorted(path.rglob("*"))
    with pytest.raises(sk.StateError) as caught:
        sk.save(state, path, overwrite=True)
    assert sorted(path.rglob("*")) == before and sk.read(path) == {"x": "old"}
    assert len(str(caught.value)) < 400
    return caught


@pytest.mark.parametrize("wrap", [lambda value: value, sk.PerRank], ids=["shared", "own"])
@pytest.mark.parametrize("case", REFUSED)
def test_a_state_past_a_limit_is_refused_by_key(tmp_path, case, wrap):
    make, message = REFUSED[case]
    caught = refusal(tmp_path, {"x": wrap(make())})
    assert caught.match(message) and caught.match("'x['/]")


def test_a_state_at_the_limits_loads(tmp_path):
    key = "\1" * limits.MAX_KEY  # JSON spells each of these characters with six
    sk.save({key: ONE, "deque": deque([ONE], 10**18 - 1), "empty": torch.empty(0, 2**60)}, tmp_path)
    loaded = sk.read(tmp_path)
    assert loaded[key] == 1 and loaded["deque"].maxlen == 10**18 - 1 and loaded["empty"].shape == (0, 2**60)


@pytest.mark.parametrize("letter", ["k", "\1"], ids=["before the write", "at the commit"])
def test_a_manifest_past_its_limit_is_refused_with_its_longest_key(tmp_path, monkeypatch, letter):
    monkeypatch.setattr(limits, "MAX_MANIFEST_BYTES", 5000)
    monkeypatch.setattr(manifest, "MAX_BYTES", 5000 if letter == "\1" else 1 << 20)
    state = {"a": 1, "long" + letter * (1000 if letter == "\1" else 6000): ONE}
    assert refusal(tmp_path, state).match("limit of 5,000 bytes.* the longest is 'long")


def test_one_rank_past_a_limit_fails_all(tmp_path):
    def rank(rank):
        return failure_of(sk.save, {"x": sk.PerRank(deque([ONE], sys.maxsize if rank else 1))}, tmp_path / "ckpt")

    for kind, message, ranks, _ in run_ranks(2, rank):
        assert (kind, ranks) == ("StateError", [1]) and "'x' is a deque" in message
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize("edit", [{"committed_at": 2**37}, {"generation": 10**18 - 1}], ids=str)
def test_a_manifest_that_a_reader_would_refuse_is_not_committed(tmp_path, edit):
    sk.save({"x": "old"}, tmp_path)
    seal(tmp_path, edited := manifest_of(tmp_path) | edit)
    manifest_path(tmp_path).rename(tmp_path / manifest.file_name(edited["generation"]))
    with pytest.raises(sk.StateError, match="would not load"):
        sk.save({"x": "new"}, tmp_path, overwrite=True)
    assert sk.read(tmp_path) == {"x": "old"}


def test_a_named_tuple_with_a_constructor_of_its_own_loads(tmp_path):
    class Square(namedtuple("Square", "side area")):
        def __new__(cls, side):
            return super().__new__(cls, side, side * side)

    sk.save({"x": Square(3)}, tmp_path)
    sk.load(state := {"x": Square(1)}, tmp_path)
    assert state["x"] == (3, 9) and type(state["x"]) is Square
