"""Large `bytes` values come back as they were, and a load needs little more memory than their JSON and the result."""

import io
import random
import shutil
import tracemalloc

import pytest
from ranks import run_ranks
from reference_reader import Reader

import shardkeep as sk

SIZE = 12 << 20
FORMS = {
    "bytes": (lambda data: data, lambda value: value),
    "bytearray": (bytearray, lambda value: value),
    "nested": (lambda data: [1, {"a": (data,)}], lambda value: value[1]["a"][0]),
    "file": (io.BytesIO, io.BytesIO.getvalue),
    "per rank": (sk.PerRank, lambda value: value.value),
}


@pytest.mark.parametrize("target", [0, SIZE], ids=["empty target", "full target"])
@pytest.mark.parametrize("form", FORMS)
def test_a_load_takes_the_encoded_value_and_the_result(tmp_path, form, target):
    wrap, unwrap = FORMS[form]
    data = random.Random(0).randbytes(SIZE)
    sk.save({"x": wrap(data)}, tmp_path)
    state = {"x": wrap(bytes(target))}
    tracemalloc.start()
    try:
        sk.load(state, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert unwrap(state["x"]) == data and type(state["x"]) is type(wrap(b""))
    assert peak < 2.5 * SIZE  # Base64 takes 1.33


def test_large_bytes_keep_their_places_among_text_that_looks_like_them(tmp_path):
    first, second = b"a" * 70_000, bytearray(b"b" * 70_001)
    value = [first, '{"bytes":"' + "A" * 70_000 + '"}', {"bytes": "A" * 70_000}, second, b"c", {first}, {first: 1}]
    sk.save({"x": value, "keys": {first: 1, b"d": 2}}, tmp_path)
    sk.load(state := {"x": [], "keys": {first: 0, b"d": 0}}, tmp_path)
    assert state == {"x": value, "keys": {first: 1, b"d": 2}} and list(map(type, state["x"])) == list(map(type, value))


def test_each_rank_gets_its_own_large_value_back_from_any_node(tmp_path):
    def rank(rank):
        own = bytes([rank]) * (2 << 20)
        sk.save({"declared": sk.PerRank({"data": own}), "differing": own}, tmp_path / f"node-{rank}")
        sk.load(state := {"declared": sk.PerRank(None), "differing": b""}, tmp_path / f"node-{1 - rank}")
        assert state["declared"].value == {"data": own} and state["differing"] == own

    run_ranks(2, rank)
    nodes = [tmp_path / "node-0", tmp_path / "node-1"]
    assert [value[0] for value in sk.read(nodes)["differing"]] == [0, 1] and sk.verify(nodes).ok
    shutil.copytree(*nodes, dirs_exist_ok=True)
    assert list(Reader(nodes[1]).leaves()["differing", 1]) == ["bytes"]
