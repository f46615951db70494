"""`inspect`, `verify` and `diff`."""

import math
import shutil
import time
from fractions import Fraction

import numpy as np
import pytest
import torch
from folders import TESTS
from ranks import run_ranks

import shardkeep as sk

GOLDEN = TESTS / "golden" / "v1"


def test_inspect():
    info = sk.inspect(GOLDEN)
    size = sum(file.stat().st_size for file in GOLDEN.glob("*/**/*") if file.is_file())
    assert (info.path, info.format, info.version, info.world_size) == (str(GOLDEN), "shardkeep", 1, 3)
    assert info.complete and info.bytes == sk.verify(GOLDEN).bytes == size
    expected = {
        "rows": ("tensor", "float32", (5, 4), 80, 2, None),
        "replicated": ("tensor", "int16", (1, 10, 10), 200, 1, None),
        "model/head.weight": ("tensor", "float32", (3, 2), 0, 1, "model/embed.weight"),
        "own": ("per_rank", None, None, 0, 3, None),
        "large": ("value", None, None, 0, 1, None),
    }
    assert {key: tuple(vars(info.entries[key]).values()) for key in expected} == expected
    assert not {"model", "model/scale"} & info.entries.keys()
    assert info.files == {"tokenizer/vocab.txt": f"{GOLDEN}/{info.save_id}/files/tokenizer/vocab.txt"}
    assert [(part.host, part.ranks, part.bytes, part.absent) for part in info.parts] == [
        ("node", [0, 1, 2], size - 5, [])
    ]


def test_inspect_reads_no_data(tmp_path):
    started = time.time()
    sk.save({"w": torch.ones(3)}, tmp_path)
    (file,) = tmp_path.glob("*/*.safetensors")
    file.write_bytes(bytes(file.stat().st_size))
    info = sk.inspect(tmp_path)
    assert info.entries["w"].shape == (3,) and started - 1 < info.committed_at.timestamp() < time.time() + 1


def test_verify_gives_one_problem_for_each_file(tmp_path):
    path = shutil.copytree(GOLDEN, tmp_path / "ckpt")
    missing, cut, flipped = sorted(path.glob("*/*.safetensors"))
    (vocab,) = path.rglob("vocab.txt")
    missing.unlink()
    vocab.unlink()
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes().replace(b"cursor", b"Cursor"))
    report = sk.verify(path)
    assert not report.ok and not report and len(report.problems) == 4
    for file, word in ((missing, "missing"), (vocab, "missing"), (cut, "cut short"), (flipped, "hash")):
        assert sum(str(file) in problem and word in problem for problem in report.problems) == 1


def test_the_directories_of_several_nodes(tmp_path):
    nodes = [tmp_path / "node0", tmp_path / "node1"]
    run_ranks(2, lambda rank: sk.save({"w": sk.Shard(torch.tensor([rank]), (2,), (rank,))}, nodes[rank]))
    sk.save({"w": torch.arange(2)}, tmp_path / "whole")
    assert sk.verify(nodes).ok and sk.inspect(nodes).complete and sk.diff(nodes, tmp_path / "whole").ok
    half = sk.inspect(nodes[0])
    assert not half.complete and [len(part.absent) for part in half.parts] == [0, 1]
    (problem,) = sk.verify(nodes[0]).problems
    assert "rank-00001-0" in problem and str(nodes[1]) in problem
    with pytest.raises(sk.DamageError, match="rank-00001-0"):
        sk.diff(nodes[0], tmp_path / "whole")


def test_verify_checks_every_copy(tmp_path):
    copies = [shutil.copytree(GOLDEN, tmp_path / name) for name in "ab"]
    (file,) = copies[1].glob("*/rank-00002-0.safetensors")
    file.write_bytes(file.read_bytes().replace(b"cursor", b"Cursor"))
    (problem,) = sk.verify(copies).problems
    assert str(file) in problem
    assert sk.diff(copies[::-1], GOLDEN).ok


def test_diff_matches_numpy_across_layouts(tmp_path):
    def arrays(side):
        rng = np.random.default_rng(0)
        shapes = {"large": (1500, 1501), "cube": (5, 7, 3), "narrow": (1, 2), "same": (4, 4)}
        made = {key: rng.random(shape, np.float32) for key, shape in shapes.items()}
        if side:
            for key, count in (("large", 40), ("cube", 9), ("narrow", 1)):
                made[key].flat[rng.integers(made[key].size // 3, made[key].size, count)] += rng.random(count)
            made["large"][-1, -1] = 50
        return made

    def save(rank, axis, ranks):
        state = {}
        for key, array in arrays(axis).items():
            parts = torch.from_numpy(array).tensor_split(ranks, axis)
            offset = [sum(part.shape[axis] for part in parts[:rank]) * (at == axis) for at in range(array.ndim)]
            state[key] = sk.Shard(parts[rank], array.shape, offset)
        sk.save(state, tmp_path / str(axis))

    run_ranks(2, save, 0, 2)
    run_ranks(3, save, 1, 3)
    a, b, expected = arrays(0), arrays(1), {}
    for key in a:
        if len(where := np.argwhere(a[key] != b[key])):
            expected[key] = ("elements", len(where), tuple(where[0]), np.abs(a[key].astype(float) - b[key]).max())
    report = sk.diff(tmp_path / "0", tmp_path / "1")
    assert {c.key: (c.kind, c.count, c.first_index, c.max_abs_diff) for c in report.changed} == expected
    assert (len(expected), report.compared, report.ok, report.only_in_a, report.only_in_b) == (3, 4, False, [], [])


def diff_of(tmp_path, a, b):
    sk.save(a, tmp_path / "a", overwrite=True)
    sk.save(b, tmp_path / "b", overwrite=True)
    return sk.diff(tmp_path / "a", tmp_path / "b")


def t(data, dtype=None):
    return torch.tensor(data, dtype=dtype and getattr(torch, dtype))


NAN, INF = math.nan, math.inf
CHANGES = {
    "equal NaN and infinity": (t([NAN, INF]), t([NAN, INF]), None),
    "NaN on one side": (t([1, 2.0, 3]), t([1, NAN, 9]), ("elements", 2, (1,), NAN)),
    "signed zero": (t([0.0, 0.0]), t([0.0, -0.0]), ("elements", 1, (1,), 0.0)),
    "infinity": (t([INF]), t([-INF]), ("elements", 1, (0,), INF)),
    "scalar": (t(1.0), t(3.5), ("elements", 1, (), 2.5)),
    "int64": (t([2**62 + 1]), t([2**62]), ("elements", 1, (0,), 1.0)),
    "int64 ends": (t([-(2**63)]), t([2**63 - 1]), ("elements", 1, (0,), 2.0**64)),
    "uint64": (t([2**64 - 1], "uint64"), t([2**64 - 3], "uint64"), ("elements", 1, (0,), 2.0)),
    "uint8": (t([0], "uint8"), t([255], "uint8"), ("elements", 1, (0,), 255.0)),
    "bool": (t([True, False]), t([True, True]), ("elements", 1, (1,), 1.0)),
    "complex": (t([1 + 1j]), t([4 + 5j]), ("elements", 1, (0,), 5.0)),
    "float8": (t([1.0], "float8_e4m3fn"), t([2.0], "float8_e4m3fn"), ("elements", 1, (0,), 1.0)),
    "bits": (t([1], "uint8").view(torch.bits8), t([2], "uint8").view(torch.bits8), ("elements", 1, (0,), NAN)),
    "dtype alone": (t([1.5, NAN]), t([1.5, NAN], "bfloat16"), ("dtype", 0, None, 0.0)),
    "dtype and rounding": (t([1, 1 + 2**-10]), t([1, 1], "bfloat16"), ("dtype", 1, (1,), 2**-10)),
    "int64 to double": (t([2**53 + 1]), t([2**53], "float64"), ("dtype", 1, (0,), 1.0)),
    "real to complex": (t([3.0]), t([3 + 4j]), ("dtype", 1, (0,), 4.0)),
    "no common values": (t([1], "uint8"), t([1], "uint8").view(torch.bits8), ("dtype", 0, None, None)),
    "shape": (torch.zeros(2, 3), torch.zeros(3, 2), ("shape", 0, None, None)),
    "empty": (torch.zeros(0, 3), torch.zeros(0, 3), None),
    "tensor and value": (t(1), 1, ("type", 0, None, None)),
    "int and float": (1, 1.0, ("value", 0, None, None)),
    "equal NaN values": (NAN, NAN, None),
    "end of a large value": ("x" * 9000 + "a", "x" * 9000 + "b", ("value", 0, None, None)),
}


@pytest.mark.parametrize("case", CHANGES)
def test_diff_of_one_entry(case, tmp_path):
    a, b, expected = CHANGES[case]
    report = diff_of(tmp_path, {"x": a}, {"x": b})
    found = [(change.kind, change.count, change.first_index, change.max_abs_diff) for change in report.changed]
    assert repr(found) == repr([expected] if expected else []) and report.ok == (expected is None)


def test_diff_of_large_integers_is_exact(tmp_path):
    a = np.random.default_rng(1).integers(-(2**63), 2**63, 50) >> np.arange(50) % 16
    for b in (a.astype(np.float64), a.clip(0).astype(np.uint64)):
        gaps = [abs(x - Fraction(y)) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        (change,) = diff_of(tmp_path, {"x": a}, {"x": b}).changed
        assert (change.count, change.max_abs_diff) == (sum(map(bool, gaps)), pytest.approx(float(max(gaps)), rel=1e-15))


def test_diff_of_keys_and_ties(tmp_path):
    w = torch.ones(2)
    report = diff_of(tmp_path, {"w": w, "v": w, "d": {"old": 1}, 1: 0}, {"w": w, "v": w.clone(), "d": {}, "1": 0})
    assert (report.only_in_a, report.only_in_b, report.changed) == (["d/old", "1"], ["'1'"], [])
    assert not report.ok


def test_diff_of_per_rank_entries(tmp_path):
    def save(rank, name, bump):
        sk.save({"own": sk.PerRank({"t": torch.tensor([0, rank * bump]), "n": rank * bump})}, tmp_path / name)

    run_ranks(2, save, "a", 1)
    run_ranks(3, save, "b", 4)
    report = sk.diff(tmp_path / "a", tmp_path / "b")
    assert (report.only_in_a, report.only_in_b) == ([], ["own/t@2", "own/n@2"])
    tensor, value = report.changed
    assert (tensor.key, tensor.first_index, tensor.max_abs_diff) == ("own/t@1", (1,), 3)
    assert (value.key, value.a, value.b) == ("own/n@1", "1", "4")


def test_a_key_that_looks_like_a_per_rank_entry_is_compared(tmp_path):
    report = diff_of(tmp_path, {"x": sk.PerRank(0), "x@0": 1}, {"x": sk.PerRank(0), "x@0": 2})
    assert [(change.a, change.b) for change in report.changed] == [("1", "2")]


def test_diff_of_files(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
        sk.save({}, tmp_path / name, files={"same": __file__, "vocab": tmp_path / f"{name}.txt", name: __file__})
    report = sk.diff(tmp_path / "a", tmp_path / "b")
    assert (report.only_in_a, report.only_in_b) == (["files['a']"], ["files['b']"])
    assert [(change.key, change.kind) for change in report.changed] == [("files['vocab']", "value")]


def test_a_container_that_was_filled_is_on_both_sides(tmp_path):
    sk.save({"state": {}, "gone": {}}, tmp_path / "a")
    sk.save({"state": {"w": {"step": 1}}}, tmp_path / "b")
    report = sk.diff(tmp_path / "a", tmp_path / "b")
    assert (report.only_in_a, report.only_in_b) == (["gone"], ["state/w/step"])
