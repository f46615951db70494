"""What is saved through Megatron's API comes back the same after conversions between the formats."""

import argparse
import io

import numpy as np
import pytest
import torch

import shardkeep as sk
from shardkeep.megatron import dist_checkpointing as dc
from shardkeep.megatron.dist_checkpointing.mapping import ShardedObject, ShardedTensor

shard = ShardedTensor.from_rank_offsets
WHOLE = torch.arange(12.0).view(3, 4)
OBJECTS = {
    "fp8": io.BytesIO(b"scales"),
    "nested": {"streams": [io.BytesIO(b"a"), (1, io.BytesIO(b"b"))]},
    "packed": torch.arange(5, dtype=torch.uint8),
    "rng": [{"np": np.random.RandomState(0).get_state(), "torch": torch.ones(3, dtype=torch.uint8)}],
    "list": [7],
    "empty": {},
    "none": None,
}
COMMON = {
    "w": {"lr": 0.1},  # has the key of a sharded tensor
    "scale": torch.tensor([2.0]),
    "counts": np.arange(3),
    "optimizer": {"steps": {0: torch.tensor(3.0)}, "stream": io.BytesIO(b"c")},
    "args": argparse.Namespace(mean=np.float32(0.5), dtype=torch.bfloat16),
    5: "five",
}


def described(value):
    if isinstance(value, dict):
        return {name: described(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(described, value))
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.tolist()
    return (io.BytesIO, value.getvalue()) if isinstance(value, io.BytesIO) else repr(value)


def state_of(weight, objects):
    cells = {key: ShardedObject(key, value, (1,), (0,)) for key, value in objects.items()}
    return {"model": {"w": shard("w", weight), **cells}}


@pytest.mark.parametrize("objects", [OBJECTS, {}], ids=["objects", "no-objects"])
@pytest.mark.parametrize("route", ["", "shardkeep", "megatron", "megatron shardkeep", "megatron shardkeep megatron"])
def test_objects_and_common_state_keep_their_types_and_places(route, objects, tmp_path):
    path = tmp_path / "saved"
    path.mkdir()
    dc.save(state_of(WHOLE, objects) | COMMON, path)
    for step, to in enumerate(route.split()):
        path = sk.convert(path, tmp_path / str(step), to=to).path
    loaded = dc.load(state_of(torch.zeros(3, 4), dict.fromkeys(objects)), path, strict="raise_all")
    assert described(loaded) == described({"model": {"w": WHOLE, **objects}} | COMMON)
    assert described(dc.load_common_state_dict(path)) == described(COMMON)
    assert list(dc.load_tensors_metadata(path)) == ["w"]
    if route.endswith("megatron"):
        assert described(torch.load(f"{path}/common.pt", weights_only=False)) == described(COMMON)


def test_a_record_cannot_make_an_export_call_anything(tmp_path):
    names = ["os:mkdir", "signal:Signals\nR", "_io:BytesIO", "_io:FileIO"]
    records = [sk.Record("enum", name, {"name": "", "value": str(tmp_path / "ran")}) for name in names]
    sk.save({"records": records}, tmp_path / "src")
    sk.convert(tmp_path / "src", tmp_path / "out", to="megatron")
    assert torch.load(tmp_path / "out/common.pt", weights_only=True) == {"records": [str(tmp_path / "ran")] * 4}


def test_thousands_of_shards_of_one_key_on_a_rank(tmp_path):
    rows = torch.arange(6000).view(3000, 2)
    dc.save({"w": [shard("w", row, (0, n, 3000), prepend_axis_num=1) for n, row in enumerate(rows)]}, tmp_path)
    assert torch.equal(sk.read(tmp_path)["w"], rows)


def test_an_index_may_have_nan_in_its_metadata(tmp_path):
    sk.save({"a": WHOLE, "b": WHOLE + 1}, tmp_path / "src")
    sk.convert(tmp_path / "src", tmp_path / "hf", to="hf", max_shard_size=1)
    index = tmp_path / "hf/model.safetensors.index.json"
    index.write_text(index.read_text().replace('"total_size"', '"loss": NaN, "total_size"'))
    assert torch.equal(sk.read(tmp_path / "hf")["b"], WHOLE + 1)


class Scaled(torch.nn.Linear):
    """Its extra state is as Transformer Engine's older releases have it."""

    scales = b""

    def get_extra_state(self):
        return io.BytesIO(self.scales)

    def set_extra_state(self, state):
        self.scales = state.read()


@pytest.mark.parametrize("name", ["ours", "model.pt"])
def test_a_stream_as_extra_state_loads_into_a_module(name, tmp_path):
    saved, fresh = Scaled(2, 2), Scaled(2, 2)
    saved.scales = b"fp8"
    sk.save({"model": saved}, tmp_path / "ours")
    torch.save({"model": saved.state_dict()}, tmp_path / "model.pt")
    sk.load({"model": fresh}, tmp_path / name)
    assert fresh.scales == b"fp8"


def test_an_enum_pickled_by_name_is_exported_as_that_name(tmp_path):
    sk.save(
        {"kind": sk.Record("enum", "megatron.core.enums:Absent", {"name": "first", "value": None})}, tmp_path / "src"
    )
    sk.convert(tmp_path / "src", tmp_path / "out", to="megatron")
    assert torch.load(tmp_path / "out/common.pt", weights_only=True) == {"kind": "first"}
