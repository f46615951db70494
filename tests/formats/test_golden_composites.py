"""The golden checkpoint with tensor subclasses and sparse tensors, through shardkeep and through the second reader."""

import struct

import pytest
import torch
from folders import TESTS
from golden.make_composites import DENSE, sharded
from ranks import run_ranks
from reference_reader import Reader, Tensor
from subclasses import Packed, bits

import shardkeep as sk
from shardkeep._formats.native import manifest

GOLDEN = TESTS / "golden/v1-composites"


def test_a_reader_that_follows_the_docs():
    found, single = Reader(GOLDEN).composites(), {"dtype": "float32"}
    assert found["blocks"] == (
        "subclass",
        "torchao.optim.subclass_8bit:OptimState8bit",
        {"shape": [4, 4], "dtype": single, "context": [True, single]},
        {
            "codes": Tensor("uint8", [4, 4], bytes(range(16))),
            "scale": Tensor("float32", [4], struct.pack("<4f", 1, 2, 3, 4)),
            "qmap": Tensor("float32", [16], struct.pack("<16f", *range(16))),
        },
    )
    _, _, spec, parts = found["stacked"]
    assert (spec["shard"], parts["data_"]) == ([1, 6], Tensor("uint8", [2, 3, 1], bytes([0, 1, 2, 1, 2, 3])))
    kind, layout, spec, parts = found["coo"]
    assert (kind, layout, spec["shape"], spec["context"]) == (
        "sparse",
        "sparse_coo",
        [2, 3],
        {"dict": [["coalesced", True]]},
    )
    assert parts["indices"] == Tensor("int64", [2, 3], struct.pack("<6q", 0, 1, 1, 1, 0, 2))
    assert list(found["csr"][3]) == ["crow_indices", "col_indices", "values"]


def test_it_reads_and_loads_as_it_was_saved():
    pytest.importorskip("torchao.optim")
    sk.register(Packed)
    tree = sk.read(GOLDEN)
    assert sk.verify(GOLDEN).ok and bits(tree["whole"]) == bits(Packed.of(2, 7))
    assert tree["coo"].to_dense().tolist() == tree["csr"].to_dense().tolist() == DENSE
    assert torch.equal(tree["blocks"].dequantize(), torch.arange(16.0).view(4, 4) * torch.arange(1.0, 5.0)[:, None])

    def job(rank):
        sk.load(state := {"stacked": sharded(Packed.of(1, 9))}, GOLDEN)
        assert bits(state["stacked"]._local_tensor) == bits(Packed.of(1, rank))

    run_ranks(2, job)


def test_a_release_without_these_features_says_so(monkeypatch):
    monkeypatch.setattr(manifest, "FEATURES", frozenset())
    with pytest.raises(sk.CheckpointError, match="lacks: sparse_tensors, tensor_subclasses. Upgrade"):
        sk.inspect(GOLDEN)
