"""`verify(finite=True)`, against what torch and NumPy call NaN and Inf."""

import argparse
import json
import math
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from commands import flip_a_bit, rows
from ranks import run_ranks
from safetensors.torch import save_file

import shardkeep as sk

NAN, INF = math.nan, math.inf
SMALL = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float16", "bfloat16"]


def found(path):
    report = sk.verify(path, finite=True)
    assert report.problems == [] and report.ok == (not report.non_finite)
    return {each.key: (each.nan, each.inf) for each in report.non_finite}


def expected(tensor):
    wide = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return int(wide.isnan().sum()), int((wide.isinf() & ~wide.isnan()).sum())


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype(tmp_path):
    state = {}
    for name in SMALL:  # every pattern of bits
        dtype = getattr(torch, name)
        state[name] = torch.arange(256**dtype.itemsize).to([torch.uint8, torch.int16][dtype.itemsize - 1]).view(dtype)
    for dtype in (torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128):
        real = dtype.to_real()
        edges = torch.tensor([NAN, -NAN, INF, -INF, -0.0, torch.finfo(real).max, torch.finfo(real).min], dtype=real)
        state[str(dtype)] = torch.cartesian_prod(edges, edges).view(dtype)
    counts = {name: expected(tensor) for name, tensor in state.items()}
    assert all(nan for nan, _ in counts.values())
    ones = torch.full((64,), 255, dtype=torch.uint8)
    state |= {str(dtype): ones.clone().view(dtype) for dtype in (torch.int32, torch.float4_e2m1fn_x2)}
    sk.save(state | {"empty": torch.ones(0), "fine": torch.ones(3)}, tmp_path)
    assert found(tmp_path) == counts
    assert sk.verify(tmp_path).ok and sk.verify(tmp_path).non_finite is None


def test_arrays_and_python_numbers(tmp_path):
    tied = torch.tensor([NAN, 1.0])
    state = {
        "array": np.array([NAN, INF, INF], np.float16),
        "swapped": np.array([NAN, 1], ">f4"),
        "long": np.array([INF], np.longdouble),
        "record": np.array([(1, [NAN, INF])], [("n", "i4"), ("x", "f8", (2,))]),
        "objects": np.array([NAN, "nan", None], object),
        "scalar": np.float32(INF),
        "loss": NAN,
        "metrics": {"best": -INF, "history": [1.0, NAN, (NAN, {"a": INF})], "fine": 1e308},
        "args": argparse.Namespace(clip=INF),
        "complex": [complex(NAN, INF), complex(1, INF)],
        "words": {"float": "7ff8000000000000", "nan": '{"float":"7ff8000000000000"}'},
        "many": [0.5] * 100_000 + [NAN],
        "per-rank": torch.tensor([INF]),
        "own": sk.PerRank(1.0),
        "a": tied,
        "b": tied,
    }
    sk.save(state, tmp_path)
    assert found(tmp_path) == {
        **dict.fromkeys(["swapped", "objects", "loss", "many", "a", "b"], (1, 0)),
        **dict.fromkeys(["long", "scalar", "metrics/best", "args/clip", "per-rank"], (0, 1)),
        **{"array": (1, 2), "record": (1, 1), "metrics/history": (2, 1), "complex": (1, 1)},
    }


def test_shards_add_up_copies_count_once_and_own_state_names_its_rank(tmp_path):
    def save(rank):
        own = {"t": torch.tensor([1.0] + [NAN] * rank), "x": [INF] * (1 - rank)}
        state = {"w": sk.Shard(torch.tensor([NAN, INF, 0]), (6,), (3 * rank,)), "same": torch.tensor(NAN)}
        sk.save(state | {"own": sk.PerRank(own)}, tmp_path / "ab"[rank], replicas=2)

    run_ranks(2, save)
    assert found([tmp_path / "a", tmp_path / "b"]) == {
        "w": (2, 2),
        "same": (1, 0),
        "own/x@0": (0, 1),
        "own/t@1": (1, 0),
    }


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["dcp", "hf", "torch"])
def test_other_formats(tmp_path, kind):
    weight = torch.zeros(6, 4, dtype=torch.bfloat16)
    weight[0, 0], weight[1, 1], weight[2] = NAN, NAN, INF
    state, path = {"w": weight, "fine": torch.ones(2)}, tmp_path / "saved.safetensors"
    if kind == "hf":
        save_file(state, path)
    elif kind == "dcp":
        dcp.save(state | {"best": INF}, checkpoint_id=(path := tmp_path / "dcp"))
    else:
        torch.save(state | {"best": INF, "view": weight[:, ::2].T}, path := tmp_path / "saved.pt")
    more = {"hf": {}, "dcp": {"best": (0, 1)}, "torch": {"best": (0, 1), "view": (1, 2)}}
    assert found(path) == {"w": (2, 4)} | more[kind]


def test_tensors_of_torch_save_that_come_as_records(tmp_path):
    lazy = torch.tensor([complex(NAN, 1), complex(1, INF), 1]).conj()
    torch.save(
        {"conj": lazy, "neg": lazy.conj().clone().conj().imag, "sparse": torch.tensor([0, NAN]).to_sparse()},
        tmp_path / "saved.pt",
    )
    counts = {key.partition("/")[0]: each for key, each in found(tmp_path / "saved.pt").items()}
    assert counts == {"conj": (1, 1), "neg": (0, 1), "sparse": (1, 0)}
    with pytest.raises(sk.StateError, match="conj"):  # the stored bytes are not its values
        sk.load({"conj": torch.zeros_like(lazy)}, tmp_path / "saved.pt", extra="ignore")


def test_a_large_tensor_takes_little_memory(tmp_path):
    large = torch.zeros(12 << 20)
    large[:: 1 << 16], large[-1] = NAN, INF
    sk.save({"large": large}, tmp_path)
    sk.verify(tmp_path, finite=True)
    tracemalloc.start()
    try:
        assert found(tmp_path) == {"large": expected(large)}
        tracemalloc.reset_peak()
        sk.verify(tmp_path, finite=True)
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 8
    finally:
        tracemalloc.stop()


def test_damaged_bytes_are_not_counted(in_process, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    sk.save({"w": torch.full((3 << 20,), NAN), "loss": INF}, a)
    shutil.copytree(a, b)
    flip_a_bit(next(a.glob("*/rank-*")))
    for paths, counts in (([a], {"loss": 0}), ([a, b], {"w": 3 << 20, "loss": 0})):
        report = sk.verify(paths, finite=True)
        assert len(report.problems) == 1 and {each.key: each.nan for each in report.non_finite} == counts
    assert "search for NaN and Inf is incomplete" in in_process("verify", a, "--finite").stdout


def test_the_command(in_process, tmp_path):
    sk.save({f"w{n}": torch.tensor([NAN] * 1000 + [INF] * n) for n in range(25)}, tmp_path / "bad")
    sk.save({"w": torch.ones(1)}, tmp_path / "good")
    sk.save({"best": -INF}, tmp_path / "value")
    assert ["best", "= -inf"] in rows(in_process("inspect", tmp_path / "value").stdout)
    done = in_process("verify", tmp_path / "bad", "--finite")
    assert done.returncode == 1 and ["w3", "1,000", "3"] in rows(done.stdout) and "and 5 more" in done.stdout
    assert ["w24", "1,000", "24"] in rows(in_process("verify", tmp_path / "bad", "--finite", "--all").stdout)
    report = json.loads(in_process("verify", tmp_path / "bad", "--finite", "--json").stdout)
    assert not report["ok"] and report["non_finite"][24] == {"key": "w24", "nan": 1000, "inf": 24}
    assert in_process("verify", tmp_path / "bad").returncode == 0
    done = in_process("verify", tmp_path / "good", "--finite")
    assert done.returncode == 0 and "no NaN or Inf" in done.stdout
