"""Damaged and crafted files of other formats: a clear error, no code run, and no great allocation."""

import json
import os
import pickle
import random
import shutil
import struct
import tracemalloc
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from folders import TESTS
from object_store import s3, seaweed  # noqa: F401

import shardkeep as sk

FIXTURES = TESTS / "fixtures" / "megatron"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def archive(path, data):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("archive/data.pkl", data)
    return path


def edit_metadata(path, edit):
    metadata = pickle.loads((path / ".metadata").read_bytes())
    edit(metadata)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


def test_a_crafted_pickle_runs_and_imports_nothing(tmp_path):
    marker = tmp_path / "ran"

    class Calls:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    calls = [Calls(os.mkdir, (str(marker),)), Calls(eval, (f"open({str(marker)!r}, 'w')",)), Calls(bytes, (1 << 40,))]
    torch.save({"calls": calls}, tmp_path / "a.pt")
    dcp.save({"calls": calls}, checkpoint_id=tmp_path / "dcp")
    edit_metadata(tmp_path / "dcp", lambda metadata: setattr(metadata, "storage_meta", calls))
    for name in ("a.pt", "dcp"):
        got = sk.read(tmp_path / name)["calls"]
        assert [record.name for record in got] == ["posix:mkdir", "builtins:eval", "builtins:bytes"]
    assert not marker.exists()
    assert sk.read(archive(tmp_path / "b.pt", b"cthis\ns\n."))["value"].data == {"name": "this:s"}


def doubled(times):
    value = ("x",)
    for _ in range(times):
        value = (value, value)
    return pickle.dumps(value, 2)[:-1]


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x8e" + struct.pack("<Q", 1 << 40) + b".", id="a terabyte of bytes"),
        pytest.param(b"\x96" + struct.pack("<Q", 1 << 33) + b".", id="a huge bytearray"),
        pytest.param(b"Nr\xff\xff\xff\x7fh\x01.", id="a huge memo"),
        pytest.param(b"})" + b"\x85" * 20_000 + b"Ns.", id="a deep key"),
        pytest.param(b"}" + doubled(50) + b"Ns.", id="a key that doubles"),
        pytest.param(pickle.dumps([["x" * 1000] * 1000] * 1000, 2), id="a value that repeats"),
        pytest.param(b"(S'true'\nios\nsystem\n.", id="protocol 0"),
    ],
)
def test_a_small_pickle_cannot_take_much_memory(data, tmp_path):
    path = archive(tmp_path / "a.pt", data)
    sk.read(archive(tmp_path / "warm.pt", b"N."))
    tracemalloc.start()
    try:
        with pytest.raises(sk.DamageError, match="a.pt"):
            sk.read(path)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_a_cycle_is_unsupported_and_no_damage(tmp_path):
    with pytest.raises(sk.CheckpointError, match=r"a\.pt is unsupported: .* cycle"):
        sk.read(archive(tmp_path / "a.pt", b"]q\x00h\x00a."))


def test_a_tensor_cannot_be_far_larger_than_its_file(tmp_path):
    huge = torch.zeros(1).expand(1 << 20, 1 << 20)
    torch.save({"w": huge}, tmp_path / "a.pt")
    dcp.save({"w": (1, huge)}, checkpoint_id=tmp_path / "dcp")
    for name in ("a.pt", "dcp"):
        with pytest.raises(sk.DamageError, match="far larger"):
            sk.read(tmp_path / name)


def stored(metadata):
    return next(iter(metadata.storage_data.values()))


def entry(metadata):
    return metadata.state_dict_metadata["w"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: setattr(stored(m), "relative_path", "../secret"), "not a file inside"),
        (lambda m: setattr(stored(m), "relative_path", "/secret"), "not a file inside"),
        (lambda m: setattr(stored(m), "length", 1 << 50), "cut short"),
        (lambda m: setattr(stored(m), "transform_descriptors", ["stream.zstd/1"]), "DCP extension"),
        (lambda m: setattr(entry(m), "size", torch.Size([1 << 20, 1 << 20])), "do not fill"),
        (lambda m: setattr(entry(m).properties, "dtype", torch.int32), "listed as int32"),
        (lambda m: m.storage_data.clear(), "does not say where"),
        (lambda m: m.planner_data.update(w=("a", 1 << 40)), "mostly gaps"),
    ],
)
def test_edited_dcp_metadata(edit, message, tmp_path):
    dcp.save({"w": torch.ones(2, 3)}, checkpoint_id=tmp_path)
    edit_metadata(tmp_path, edit)
    with pytest.raises(sk.CheckpointError, match=message):
        sk.read(tmp_path)


@pytest.fixture
def indexed(tmp_path):
    places = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for key, name in places.items():
        safetensors.torch.save_file({key: torch.full((4,), 1.5)}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved(encoding, indexed):
    index = indexed / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()), indent=2).replace("\n", "\r\n"), encoding)
    assert sk.read(indexed)["b"].tolist() == [1.5] * 4


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("*index.json", lambda data: data[:-5], "index.json is damaged"),
        ("*index.json", lambda data: b"[" * 100_000, "index.json is damaged"),
        ("*index.json", lambda data: data.replace(b'"b"', b'"c"'), "lacks 'c'"),
        ("*index.json", lambda data: data.replace(b'"b"', b'"a"'), "gives 'a' twice"),
        ("*index.json", lambda data: data.replace(b"model-00002", b"../model-00002"), "not a file inside"),
        ("*index.json", None, "no model.safetensors.index.json"),
        ("*2-of-*", None, "00002.safetensors is missing"),
        ("*2-of-*", lambda data: data[:-1], "cut short"),
        ("*2-of-*", lambda data: b"", "cut short"),
        ("*2-of-*", lambda data: b"\xff" * 8 + data[8:], "header is longer"),
        ("*2-of-*", lambda data: data.replace(b"[4]", b"[9]"), "do not fit its shape"),
        ("*2-of-*", lambda data: data.replace(b"F32", b"F33"), "unknown dtype"),
        ("*2-of-*", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_safetensors(name, edit, message, indexed):
    (file,) = indexed.glob(name)
    file.write_bytes(edit(file.read_bytes())) if edit else file.unlink()
    with pytest.raises(sk.CheckpointError, match=message) as caught:
        sk.load({"a": torch.zeros(4), "b": torch.zeros(4)}, indexed)
    assert not caught.value.target_modified


def test_verify_finds_a_changed_value_by_its_crc(tmp_path):
    torch.save({"w": torch.full((100,), 1.5)}, tmp_path / "a.pt")
    dcp.save({"w": torch.full((100,), 1.5)}, checkpoint_id=tmp_path / "dcp")
    for path, file in ((tmp_path / "a.pt",) * 2, (tmp_path / "dcp", tmp_path / "dcp" / "__0_0.distcp")):
        assert sk.verify(path)
        file.write_bytes(file.read_bytes().replace(struct.pack("<f", 1.5), struct.pack("<f", 2.5), 1))
        report = sk.verify(path)
        assert report.copies == 0
        assert file.name in report.problems[0] and "CRC-32" in report.problems[0]


def test_what_is_refused_is_named(tmp_path):
    path = shutil.copytree(FIXTURES / "uneven" / "checkpoint", tmp_path / "iter_0000009")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("9")
    with pytest.raises(sk.NotFoundError, match="Megatron run.*iter_0000009"):
        sk.load({}, tmp_path)
    (path / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    with pytest.raises(sk.CheckpointError, match="in the zarr format"):
        sk.load({}, path)
    (path / "metadata.json").unlink()
    with pytest.raises(sk.DamageError, match="may not have finished"):
        sk.read(path)
    (path / ".metadata").unlink()
    with pytest.raises(sk.NotFoundError, match="no .metadata"):
        sk.read(path)
    torch.save({}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "old.pt").write_bytes(
        (tmp_path / "old.pt").read_bytes().replace(b"endianq\x02\x88", b"endianq\x02\x89")
    )
    with pytest.raises(sk.CheckpointError, match="unsupported: it has big-endian"):
        sk.read(tmp_path / "old.pt")


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_any_changed_byte_gives_a_result_or_an_error_of_ours(name, tmp_path):
    path = shutil.copytree(FIXTURES / "newest_format" / "checkpoint", tmp_path / "c")
    sound, chance, refused = (path / name).read_bytes(), random.Random(0), 0
    for _ in range(80):
        data = bytearray(sound)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        (path / name).write_bytes(data)
        try:
            sk.read(path)
        except sk.CheckpointError as error:
            assert str(path) in str(error)
            refused += 1
        assert not sk.verify(path)  # this fixture has SHA-256s
    assert refused > 5


@pytest.mark.parametrize("away", ["__0_0.distcp", "__1_0.distcp"])
def test_megatrons_hashes_cover_the_files_of_another_node(away, tmp_path):
    first = shutil.copytree(FIXTURES / "newest_format" / "checkpoint", tmp_path / "first")
    (second := tmp_path / "second").mkdir()
    (first / away).rename(second / away)
    report = sk.verify([first, second])
    assert report.ok and "SHA-256" in report.checked
    (first / "metadata.json").write_bytes((first / "metadata.json").read_bytes() + b" ")
    assert any("metadata.json" in problem for problem in sk.verify([first, second]).problems)


@pytest.mark.clocked
def test_a_file_in_a_throttled_store_is_given_up_within_the_timeout(s3):  # noqa: F811
    s3.put("model.safetensors", safetensors.torch.save({"w": torch.ones(2)}))
    s3.proxy.fail("503", method="GET")
    with pytest.raises(sk.CheckpointError, match="503.*a larger timeout waits longer"):
        sk.load({"w": None}, s3.url("model.safetensors"), timeout=4)
