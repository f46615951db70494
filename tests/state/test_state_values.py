"""Python values, keys, records, tensors and arrays keep their types and bits."""

import argparse
import dataclasses
import enum
import functools
import io
import pathlib
import struct
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pytest
import torch
from states import Holder, bits, exact

import shardkeep as sk
from shardkeep._core.dtypes import is_lossless
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._state import records

T = TypeVar("T")


def values():
    t = torch.arange(3)
    return [
        *(None, True, 0, -1, 2**63, -(2**63) - 1, 7**6000, [1, 2**64], [1, True, 1.0]),
        *(0.1, -0.0, 1e22, 5e-324, float("inf"), float("nan"), struct.unpack("d", b"\1\0\0\0\0\0\xf8\xff")[0], 1 - 2j),
        *("", "é\0\n😀", "\ud800", "x" * 10_000, b"", bytes(range(256)), bytearray(b"ab")),
        *([], (), {}, set(), frozenset(), [[], {}, ()], {"a": {}}, (1, (2, [3])), {1, "a", (2, 3)}, frozenset({b"x"})),
        *(Counter("abca"), Counter(a=0, b=-1), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), deque([1], 3), deque()),
        *({"tuple": [1]}, [{"tuple": [1]}], {n: str(n) for n in range(2000)}, range(1, 9, 2), slice(None, 3)),
        *(argparse.Namespace(lr=0.1, dirs=[pathlib.Path("a")]), types.SimpleNamespace(a=1), argparse.Namespace()),
        *(pathlib.Path("/a/b c"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("C:/a")),
        *(torch.bfloat16, torch.qint8, torch.device("cuda", 3), torch.device("cpu"), torch.Size([2, 3]), torch.Size()),
        *(
            np.float32(0.1),
            np.float64(0.1),
            np.bool_(True),
            np.uint64(2**63),
            np.str_("a"),
            np.datetime64("2020-01-02"),
        ),
        *(np.dtype("f2"), np.array(["a", "bc"]), np.arange(3, dtype=">i4"), np.zeros(2, [("a", "i1"), ("b", "f8", 2)])),
        *(np.array([[1, "a"], [None, (2,)]], object), np.array(3.0), np.zeros((0, 2)), np.ones(2, np.longdouble)),
        *(np.str_(""), np.array([1], "m8[s]"), np.arange(6, dtype=np.uint16).reshape(2, 3).T, np.array([1j])),
        *([t, 1], (t, "a"), deque([t], 2), OrderedDict(b=t, a=1), defaultdict(int, a=t), argparse.Namespace(t=t)),
        *([{"a": [np.ones(2)]}], torch.tensor(1.5), torch.empty(0, 3)),
    ]


def test_values_come_back_from_read_and_load(tmp_path):
    state = {f"v{n}": value for n, value in enumerate(values())}
    sk.save(state | {"own": sk.PerRank(state), "object": Holder(state)}, tmp_path)
    tree = sk.read(tmp_path)
    target = dict.fromkeys(state) | {"own": sk.PerRank(None), "object": Holder({})}
    sk.load(target, tmp_path)
    alike = {f"v{n}": value for n, value in enumerate(values())}
    sk.load(alike, tmp_path)
    for got in (tree, tree["own"][0], tree["object"], target, target["own"].value, target["object"].state, alike):
        assert [key for key, value in state.items() if exact(got[key]) != exact(value)] == []


def test_keys_never_collide(tmp_path):
    names = ["a.b", "a/b", "a%2Fb", "a", 1, "1", "'1'", "01", -1, "-1", "", "''", "#", "#null", None, "None", 1.5]
    names += [(1, 2), "(1, 2)", b"a", frozenset({1}), False, 2**70, "\ud800", "é", "e\u0301", "\0", "*", "..", "a[0:1]"]
    names += ["__metadata__", torch.float32, pathlib.Path("a/b"), np.int64(7), " ", "a\n"]

    def make(leaf):
        level = {name: leaf(n) for n, name in enumerate(names)}
        return level | {"a": {"b": leaf(100)}, "nested": dict(level), "list": [leaf(101)], "ints": {0: leaf(102)}}

    for number, leaf in enumerate([int, torch.tensor]):
        sk.save(make(leaf), tmp_path / str(number))
        assert exact(sk.read(tmp_path / str(number))) == exact(make(leaf))
        target = make(lambda n, leaf=leaf: leaf(-1))
        sk.load(target, tmp_path / str(number))
        assert exact(target) == exact(make(leaf))


def test_keys_that_cannot_be_told_apart_are_refused(tmp_path):
    with pytest.raises(sk.StateError, match="'d' has two keys"):
        sk.save({"d": {float("nan"): 1, float("nan"): 2}}, tmp_path)


@pytest.mark.parametrize("wrap", [lambda x: {"a": x}, lambda x: [x], lambda x: [{"a": (x,)}]])
@pytest.mark.parametrize("leaf", [1, torch.ones(1)])
def test_any_nesting_that_saves_also_loads(tmp_path, wrap, leaf):
    def nested(depth):
        return {"x": functools.reduce(lambda inner, _: wrap(inner), range(depth), leaf)}

    for depth in range(70, 0, -1):
        try:
            sk.save(nested(depth), tmp_path)
            break
        except sk.StateError as error:
            assert "nested more than 64" in str(error)
    assert 20 <= depth < 70
    assert exact(sk.read(tmp_path)) == exact(nested(depth))


def random_tensor(dtype, *shape):
    raw = torch.randint(2 if dtype is torch.bool else 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
    return raw.view(dtype)


VIEWS = {
    "dense": lambda make: make(4, 6),
    "transposed": lambda make: make(6, 4).T,
    "stepped": lambda make: make(8, 18)[::2, ::3],
    "offset": lambda make: make(7, 9)[1:5, 2:8],
    "last_axis": lambda make: make(4, 6, 2)[..., 1],
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("saved_as", VIEWS)
def test_every_dtype_goes_from_any_stride_to_any_other(tmp_path, saved_as):
    torch.manual_seed(0)

    def make(view):
        return {name: VIEWS[view](functools.partial(random_tensor, dtype)) for name, dtype in DTYPES.items()}

    state = make(saved_as)
    sk.save(state, tmp_path)
    assert exact(sk.read(tmp_path)) == exact(state)
    for view in VIEWS:
        target = make(view)
        sk.load(dict(target), tmp_path)
        assert exact(target) == exact(state)


def test_lazy_views_and_autograd_flags(tmp_path):
    z = torch.tensor([1 + 2j, 3 - 4j])
    with torch.inference_mode():
        frozen, frozen_target = torch.ones(2, 2), torch.zeros(2, 2).T
    grad = torch.ones(2, requires_grad=True)
    state = {"conj": z.conj(), "neg": z.conj().imag, "wide": z.expand(3, 2), "grad": grad * 2, "frozen": frozen}
    sk.save(state, tmp_path)
    target = {"conj": torch.zeros_like(z).conj(), "neg": torch.zeros_like(z).conj().imag, "frozen": frozen_target}
    target |= {"wide": torch.zeros(3, 2, dtype=z.dtype), "grad": torch.zeros(4)[::2].requires_grad_()}
    sk.load(dict(target), tmp_path)
    for got in (sk.read(tmp_path), target):
        assert {key: bits(got[key]) for key in state} == {key: bits(value) for key, value in state.items()}


@pytest.mark.parametrize("target", [torch.zeros(3).expand(2, 3), torch.zeros(4).unfold(0, 3, 1)])
def test_a_target_whose_elements_overlap_is_refused(tmp_path, target):
    sk.save({"w": torch.arange(6.0).view(2, 3)}, tmp_path)
    with pytest.raises(sk.StateError, match=r"'w' .* share memory"):
        sk.load({"w": target}, tmp_path)


def test_arrays_are_filled_in_place(tmp_path):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensor = torch.from_numpy(array)
    sk.save({"c": array, "f": array[::-1].copy()[::-1], "back": array, "t": tensor, "bf": tensor.bfloat16()}, tmp_path)
    zeros = functools.partial(np.zeros, (2, 3), np.float32)
    target = {"c": torch.zeros(2, 3), "f": zeros(order="F"), "back": zeros()[::-1], "t": zeros(), "bf": zeros()[::-1]}
    sk.load(dict(target), tmp_path)
    assert all(np.array_equal(value, array) for value in target.values())
    locked = zeros()
    locked.flags.writeable = False
    target = {"c": locked}
    sk.load(target, tmp_path)
    assert exact(target["c"]) == exact(array) and not locked.any()


@pytest.mark.filterwarnings("ignore")
def test_casts_that_count_as_lossless_are():
    small = [name for name, dtype in DTYPES.items() if dtype.itemsize <= 2 and is_lossless(name, "float64")]
    assert len(small) >= 12
    for name in small:
        codes = torch.arange(2 if name == "bool" else 256 ** DTYPES[name].itemsize)
        every = codes.to(torch.uint8 if DTYPES[name].itemsize == 1 else torch.int16).view(DTYPES[name])
        for other in filter(functools.partial(is_lossless, name), DTYPES):
            cast = every.to(DTYPES[other])
            back = (cast.real if cast.is_complex() else cast).double()
            torch.testing.assert_close(back, every.double(), rtol=0, atol=0, equal_nan=True, msg=f"{name} to {other}")


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


class Mode(enum.IntFlag):
    A = 1
    B = 2


class Point(NamedTuple):
    x: int
    y: object


@dataclasses.dataclass
class Progress(Generic[T]):
    step: int = 0
    phase: Phase = Phase.WARM
    best: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    step: int = 0


@dataclasses.dataclass(frozen=True)
class Frozen:
    step: int = 0


@pytest.fixture(autouse=True)
def _no_registered_classes(monkeypatch):
    monkeypatch.setattr(records, "_registered", {})


def with_records():
    plain = {"phase": Phase.MAIN, "flags": Mode.A | Mode.B, "none": Mode(0), "keyed": {Phase.MAIN: 1, Frozen(1): 2}}
    return plain | {"progress": Progress[int](3, Phase.MAIN), "deep": Progress(best=Point(1, torch.ones(2)))}


def test_unknown_classes_give_records_that_save_again(tmp_path):
    sk.save(with_records(), tmp_path / "a")
    tree = sk.read(tmp_path / "a")
    assert tree["phase"] == sk.Record("enum", f"{__name__}:Phase", {"name": "MAIN", "value": 2})
    assert tree["progress"].data == {"step": 3, "phase": tree["phase"], "best": None}
    sk.save(tree, tmp_path / "b")
    for cls in (Phase, Mode, Point, Progress, Frozen):
        assert sk.register(cls) is cls
    assert exact(sk.read(tmp_path / "b")) == exact(with_records())
    with pytest.raises(sk.StateError, match="register takes"):
        sk.register(io.BytesIO)


def test_the_target_supplies_classes_and_is_updated_in_place(tmp_path):
    state = {"a": Progress(3, Phase.MAIN), "b": Slotted(4), "c": Frozen(5), "d": Progress(6, best=torch.ones(2))}
    sk.save(state, tmp_path)
    before = {"a": Progress(), "b": Slotted(), "c": Frozen(), "d": Progress(best=torch.zeros(2))}
    target = dict(before)
    sk.load(target, tmp_path)
    assert exact(target) == exact(state)
    assert [key for key in target if target[key] is not before[key]] == ["c"]


def test_a_class_that_changed(tmp_path):
    sk.save({"c": dataclasses.make_dataclass("Config", ["a"])(1), "e": enum.Enum("E", "X Y").Y}, tmp_path)
    target = {"c": dataclasses.make_dataclass("Config", ["a", ("b", int, 7)])(0)}
    sk.load(target, tmp_path)
    assert vars(target["c"]) == {"a": 1, "b": 7}
    with pytest.raises(sk.StateError, match=r"'c'.*'b' was not saved"):
        sk.load({"c": dataclasses.make_dataclass("Config", ["a", "b"])(0, 0)}, tmp_path)
    with pytest.raises(sk.StateError, match=r"'e'.*does not fit"):
        sk.load({"e": enum.Enum("E", "X").X}, tmp_path)


def test_members_are_found_by_name(tmp_path):
    sk.save({"e": enum.Enum("E", "A B C").B}, tmp_path)
    target = {"e": enum.Enum("E", "B A").A}
    sk.load(target, tmp_path)
    assert target["e"].name == "B"


def test_opening_imports_nothing_that_the_checkpoint_names(tmp_path, monkeypatch):
    (tmp_path / "bait.py").write_text("class Config: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    config, path = dataclasses.make_dataclass("Config", ["a"]), tmp_path / "ckpt"
    config.__module__ = "bait"
    sk.save({"plain": config(1), "walked": config(torch.ones(1)), "e": enum.Enum("E", "X", module="bait").X}, path)
    target = dict.fromkeys(["plain", "walked", "e"])
    sk.load(target, path)
    sk.inspect(path)
    assert sk.verify(path).ok and sk.diff(path, path).ok
    assert {type(value) for value in (*target.values(), *sk.read(path).values())} == {sk.Record}
    assert "bait" not in sys.modules


class Attributes(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize("size", [2, 2000])
def test_the_target_keeps_its_dict_class_and_factory(tmp_path, size):
    data = {str(n): n for n in range(size)}

    def make(items):
        return {"config": Attributes(items), "counts": defaultdict(lambda: 5, items)}

    sk.save(make(data) | {"object": Holder(make(data))}, tmp_path)
    target = make({}) | {"object": Holder(make({}))}
    sk.load(dict(target), tmp_path)
    for got in (target, target["object"].state):
        assert type(got["config"]) is Attributes and got["config"] == got["counts"] == data
        assert got["counts"]["new"] == 5


UNSUPPORTED = [
    object(),
    len,
    lambda: 0,
    int,
    iter([]),
    np.ma.array([1]),
    type("Name", (str,), {})("a"),
    {torch.ones(1)},
]
UNSUPPORTED += [
    torch.nested.nested_tensor([[1], [2, 3]], layout=torch.jagged),
    torch.ones(1, device="meta"),
    np.array([print]),
    {object(): 1},
]


@pytest.mark.parametrize("bad", UNSUPPORTED, ids=lambda bad: type(bad).__name__)
def test_unsupported_objects_fail_by_key(tmp_path, bad):
    for wrap in (lambda x: {"b": [0, x]}, lambda x: Holder({"b": (torch.ones(1), x)})):
        with pytest.raises(sk.StateError, match="'a/b/1"):
            sk.save({"a": wrap(bad)}, tmp_path / "ckpt")
    with pytest.raises(sk.NotFoundError):
        sk.read(tmp_path / "ckpt")


def test_cycles_fail_by_key_and_sharing_is_no_cycle(tmp_path):
    plain, mixed, mapping, holder, own = [], [torch.ones(1)], {}, Holder({}), sk.PerRank(None)
    plain.append(plain)
    mixed.append(mixed)
    mapping["x"], holder.state["x"], own.value = [mapping], holder, own
    for cycle in (plain, mixed, mapping, holder, own):
        with pytest.raises(sk.StateError, match=r"'a.*cycle"):
            sk.save({"a": cycle}, tmp_path)
    shared = [1]
    sk.save({"a": [shared, shared], "b": shared, "c": [2]}, tmp_path)
    target = dict.fromkeys("abc", shared)
    sk.load(target, tmp_path)
    assert target == {"a": [[1], [1]], "b": [1], "c": [2]}
