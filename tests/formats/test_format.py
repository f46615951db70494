"""The bytes on disk: the golden checkpoint, a second reader, and stock safetensors."""

import argparse
import errno
import fcntl
import os
import pathlib
import random
import struct
import tempfile
import types
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from folders import TESTS
from golden import make
from ranks import run_ranks
from reference_reader import Reader, Tensor

import shardkeep as sk
from shardkeep._core.dtypes import ITEMSIZE

GOLDEN = TESTS / "golden" / "v1"
WEIGHT = [[-1.0, 0.0], [1.0, 2.0], [3.0, 4.0]]


def packed(dtype, shape, code, numbers):
    return Tensor(dtype, shape, b"".join(struct.pack(f"<{code}", number) for number in numbers))


@pytest.mark.parametrize("age", ["golden", "new"])
def test_a_reader_that_follows_the_docs(age, tmp_path):
    path = GOLDEN if age == "golden" else tmp_path / "new"
    if age == "new":
        make.make(path)
    reader = Reader(path)
    leaves = reader.leaves()
    assert reader.manifest["tree"]["replicated"]["split"] == len(reader.manifest["data_files"]) == 3
    assert "index" not in reader.manifest["tree"]["large"]
    expected = {
        "rows": packed("float32", [5, 4], "f", range(20)),
        "columns": packed("int64", [2, 6], "q", range(12)),
        "replicated": packed("int16", [1, 10, 10], "h", range(100)),
        "halves": packed("bfloat16", [2], "H", [0x3FC0, 0xC000]),
        "as_bytes": packed("complex128", [1], "d", [1, 2]),
        "empty": Tensor("float32", [0, 3], b""),
        "stages/stage2": Tensor("uint8", [], b"\2"),
        "model/embed.weight": packed("float32", [3, 2], "f", range(-1, 5)),
        "model/head.weight": packed("float32", [3, 2], "f", range(-1, 5)),
        "optimizer/state/model.head.bias/momentum_buffer": packed("float32", [3], "f", [2, 2, 2]),
        ("model/seen", 1): packed("float32", [1], "f", [2]),
        ("own/tensor", 2): packed("int64", [3], "q", [2, 2, 2]),
        ("own/position", 1): 10,
        ("loader/cursor", 2): 14,
        "large": list(range(1500)),
        "values/big": {"int": "-0x400000000000000000"},
        "values/inf": {"float": "fff0000000000000"},
        "values/deque": {"deque": [4, [1, 2]]},
        "values/enum": {"enum": ["golden:Color", [["name", "RED"], ["value", 1]]]},
        "keys/1": "int",
        "keys/'1'": "digits",
        "keys/a%2Fb%25": "slash",
        'keys/#{"tuple":[1,"%2F"]}': "tuple",
    }
    assert {key: leaves[key] for key in expected} == expected
    assert reader.files() == {"tokenizer/vocab.txt": b"a\r\nb\n"}


def test_golden_reads_as_it_was_saved():
    assert sk.verify(GOLDEN).problems == []
    tree, t = sk.read(GOLDEN), torch.tensor
    assert tree["model"]["head.weight"] is tree["model"]["embed.weight"]
    assert len(tree.pop("rng")) == 3
    optimizer = tree.pop("optimizer")
    assert optimizer["state"]["model.embed.weight"]["momentum_buffer"].tolist() == [[2, 2]] * 3
    assert optimizer["groups"]["model.head.bias"]["options"]["momentum"] == 0.25
    expected = {
        "model": {"seen": t([1.0]), "embed.weight": t(WEIGHT), "head.weight": t(WEIGHT), "head.bias": torch.zeros(3)},
        "rows": torch.arange(20.0).view(5, 4),
        "columns": torch.arange(12).view(2, 6),
        "replicated": torch.arange(100, dtype=torch.int16).view(1, 10, 10),
        "halves": t([1.5, -2], dtype=torch.bfloat16),
        "as_bytes": t([1 + 2j], dtype=torch.complex128),
        "empty": torch.empty(0, 3),
        "array": np.array([True, False]),
        "stages": {f"stage{n}": t(n, dtype=torch.uint8) for n in range(3)},
        "own": [{"position": 10 * n, "tensor": t([n] * (n + 1))} for n in range(3)],
        "loader": [{"cursor": 0}, {"cursor": 7}, {"cursor": 14}],
        "large": list(range(1500)),
        "values": {
            **{"none": None, "bool": True, "int": -7, "big": -1180591620717411303424, "float": 2.0},
            **{"minus_zero": -0.0, "nan": float("nan"), "inf": float("-inf"), "str": "na\xefve\n"},
            **{"surrogate": "\ud800", "bytes": b"\0\xff", "bytearray": bytearray(b"ab"), "complex": complex(1, -2)},
            **{"range": range(1, 9, 2), "slice": slice(4), "list": [1, [2.5], {"a": 1}], "tuple": (1, "two")},
            **{"set": {1, 2}, "frozenset": frozenset({"a"}), "deque": deque([1, 2], maxlen=4)},
            "mappings": [OrderedDict([("b", 1), ("a", 2)]), defaultdict(list, {"a": [1]})],
            "counter": Counter(a=2, b=1),
            "namespace": argparse.Namespace(lr=0.5),
            "simple_namespace": types.SimpleNamespace(n=1),
            "paths": [pathlib.Path("a", "b"), pathlib.PurePosixPath("/c"), pathlib.PureWindowsPath("d:\\e")],
            **{"size": torch.Size((2, 3)), "dtype": torch.bfloat16, "device": torch.device("cuda:1")},
            **{"numpy": np.array(["ab", "c"], "<U2"), "numpy_scalar": np.float32(1.5)},
            **{"numpy_objects": np.array([1, "a"], object), "numpy_dtype": np.dtype(np.int16)},
            "enum": sk.Record("enum", "golden:Color", {"name": "RED", "value": 1}),
            "namedtuple": sk.Record("namedtuple", "golden:Point", {"x": 1, "y": 2}),
            "dataclass": sk.Record("dataclass", "golden:Config", {"width": 8}),
        },
        "keys": {1: "int", "1": "digits", "": "empty", "a/b%": "slash", "#": "hash", (1, "/"): "tuple", None: "none"},
        "branches": {
            **{"list": [t(0)], "tuple": (t(1), 1), "deque": deque([t(2)], maxlen=3)},
            **{"ordered_dict": OrderedDict(b=t(3), a=1), "defaultdict": defaultdict(int, a=t(4))},
            **{"namespace": argparse.Namespace(t=t(5)), "simple_namespace": types.SimpleNamespace(t=t(6))},
            "dataclass": sk.Record("dataclass", "golden:Config", {"width": t(7)}),
            "namedtuple": sk.Record("namedtuple", "golden:Point", {"x": t(8), "y": 0}),
            "empty": {},
        },
    }
    # A repr shows types, order, dtypes, NaN and the sign of zero, which `==` does not.
    assert {key: repr(value) for key, value in tree.items()} == {key: repr(value) for key, value in expected.items()}


def test_golden_resumes_a_job():
    def resume(rank):
        model, optimizer = make.new_model()
        optimizer.param_groups[0]["lr"] = 9
        loader, column = make.Loader(-1), sk.Shard(torch.zeros(5, 1), (5, 4), (0, rank))
        state = {"model": model, "optimizer": optimizer, "rng": sk.RNG(), "loader": loader, "rows": column}
        report = sk.load(state, GOLDEN)
        assert model.head.weight.tolist() == WEIGHT
        assert (model.seen.item(), loader.cursor, optimizer.param_groups[0]["lr"]) == (rank + 1, 7 * rank, 0.5)
        assert optimizer.state[model.head.bias]["momentum_buffer"].tolist() == [2, 2, 2]
        assert column.tensor.flatten().tolist() == list(range(rank, 20, 4))
        assert random.random() == random.Random(100 + rank).random()
        assert np.random.rand() == np.random.RandomState(100 + rank).rand()
        assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(100 + rank))
        assert pathlib.Path(report.files["tokenizer/vocab.txt"]).read_bytes() == b"a\r\nb\n"

    run_ranks(3, resume)


def test_stock_safetensors_opens_every_dtype(tmp_path):
    raw = (torch.arange(48) % 2).to(torch.uint8)
    state = {name: raw.clone().view(getattr(torch, name)) for name in ITEMSIZE if hasattr(torch, name)}
    sk.save(state | {"odd": torch.ones(3, dtype=torch.uint8), "scalar": torch.tensor(2.5)}, tmp_path)
    (file,) = tmp_path.glob("*/*.safetensors")
    stock, again, second = safetensors.torch.load_file(file), sk.read(tmp_path), Reader(tmp_path).leaves()
    assert stock["scalar[]"].item() == 2.5
    typed = set()
    for name, tensor in state.items():
        found = stock[f"{name}[0:{len(tensor)}]"]
        assert found.dtype in (tensor.dtype, torch.uint8) and again[name].dtype == tensor.dtype
        assert found.view(torch.uint8).tolist() == again[name].view(torch.uint8).tolist() == raw.tolist(), name
        assert second[name] == Tensor(name, [len(tensor)], bytes(raw.tolist()))
        typed |= {name} if found.dtype == tensor.dtype else set()
    integers = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
    floats = {"float16", "bfloat16", "float32", "float64", "complex64", "float8_e4m3fn", "float8_e5m2"}
    assert typed == {"bool"} | integers | floats
    assert sk.diff(tmp_path, tmp_path).ok


def test_entries_of_many_blocks_follow_the_docs(tmp_path):
    state = {"a": torch.rand(1_400_001), "b": torch.rand(1 << 18), "c": torch.rand(3)}
    sk.save(state, tmp_path)
    entries = Reader(tmp_path).entries[0]
    assert entries == {f"{key}[0:{len(tensor)}]": tensor.numpy().tobytes() for key, tensor in state.items()}


def test_a_rank_writes_several_files_when_a_header_is_full(tmp_path, monkeypatch):
    limit = 3 * 4096
    monkeypatch.setattr("shardkeep._formats.native.writer.MAX_HEADER_BYTES", limit)
    names = ["\1" * 100 + str(n) for n in range(40)]  # JSON spells each of these characters with six
    state = {name: torch.full((2,), n) for n, name in enumerate(names)}
    sk.save(state | {"own": sk.PerRank(5), "large": "x" * 9000}, tmp_path)
    reader = Reader(tmp_path)
    records = reader.manifest["data_files"]
    assert len(records) > 2 and max(record["header_size"] for record in records) <= limit
    assert reader.leaves()[names[39]] == packed("int64", [2], "q", [39, 39])
    target = {name: torch.zeros(2, dtype=torch.int64) for name in names} | {"own": sk.PerRank(0), "large": ""}
    sk.load(target, tmp_path)
    assert [target[name].tolist() for name in names] == [[n, n] for n in range(40)]
    assert (target["own"].value, target["large"]) == (5, "x" * 9000)
    assert sk.verify(tmp_path).ok


def check_round_trip(path):
    weight = torch.rand(1_300_001)
    sk.save({"weight": weight}, path)
    (file,) = path.glob("*/*.safetensors")
    assert torch.equal(safetensors.torch.load(file.read_bytes())["weight[0:1300001]"], weight)
    with file.open("rb") as opened:  # a cached file would not be read directly in any case
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert torch.equal(sk.read(path)["weight"], weight)


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        check_round_trip(pathlib.Path(folder))


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs direct I/O")
@pytest.mark.parametrize("call", ["open", "pwrite", "preadv"])
def test_a_filesystem_that_refuses_direct_io(call, tmp_path, monkeypatch):
    real, refusals = getattr(os, call), []

    def refusing(first, second, *rest, **options):
        if (second if call == "open" else fcntl.fcntl(first, fcntl.F_GETFL)) & os.O_DIRECT:
            refusals.append(first)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(first, second, *rest, **options)

    monkeypatch.setattr(os, call, refusing)
    check_round_trip(tmp_path)
    if call != "open" and not refusals:
        pytest.skip("this filesystem does no direct I/O")
    assert refusals
