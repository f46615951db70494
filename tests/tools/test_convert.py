"""`convert` between formats, checked by the formats' own readers."""

import argparse
import contextlib
import io
import json
import os
import pickle
import pty
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from nodes import watch_reads
from ranks import Died, Job, run_ranks
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk
from shardkeep._formats import dcp as dcp_format
from shardkeep._progress import Progress, reporting_to

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FORMATS = ["shardkeep", "dcp", "megatron", "hf"]


def bits(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def all_bits(tensors):
    return {name: bits(tensor) for name, tensor in tensors.items()}


def weights():
    generator = torch.Generator().manual_seed(0)
    noise = lambda *shape: torch.randn(shape, generator=generator)  # noqa: E731
    return {
        "odd": noise(7).to(torch.int8),
        "large": noise(1100, 1031),  # more than one request, and aligned to nothing
        "half": noise(3, 5, 7).bfloat16(),
        "double": noise(9).double(),
        "flags": noise(5) > 0,
        "eight": noise(4, 3).to(torch.float8_e4m3fn),
        "scalar": noise(),
        "empty": noise(0, 4),
    }


def hf_tensors(directory):
    return {name: tensor for file in directory.glob("*.safetensors") for name, tensor in load_file(file).items()}


def by_dcp(directory):
    dcp_to_torch_save(directory, directory.with_suffix(".pt"))
    return torch.load(directory.with_suffix(".pt"), weights_only=False)


@pytest.fixture
def source(tmp_path):
    sk.save({"model": weights(), "step": 7}, tmp_path / "src")
    return tmp_path / "src"


def test_hf_export_has_the_model_its_index_and_its_files(tmp_path):
    (tmp_path / "c").write_text('{"torch_dtype": "float32", "n": 1}')
    (tmp_path / "t").write_bytes(os.urandom(5000))
    files = {"config.json": tmp_path / "c", "tokenizer/vocab.txt": tmp_path / "t"}
    sk.save({"model": weights(), "ema": {"w": torch.ones(2)}}, tmp_path / "src", files=files)
    report = sk.convert(tmp_path / "src", tmp_path / "hf", to="hf", dtype="bfloat16", max_shard_size="1KiB")
    cast = ("large", "double", "scalar", "empty")
    expected = {name: tensor.bfloat16() if name in cast else tensor for name, tensor in weights().items()}
    assert all_bits(hf_tensors(tmp_path / "hf")) == all_bits(expected)
    index = json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == report.bytes == sum(tensor.nbytes for tensor in expected.values())
    assert index["weight_map"] == {n: f.name for f in (tmp_path / "hf").glob("*.safetensors") for n in load_file(f)}
    assert list(load_file(tmp_path / "hf/model-00002-of-00003.safetensors")) == ["large"]
    assert json.loads((tmp_path / "hf/config.json").read_text()) == {"torch_dtype": "bfloat16", "n": 1}
    assert (tmp_path / "hf/vocab.txt").read_bytes() == (tmp_path / "t").read_bytes()
    sk.convert(tmp_path / "src", tmp_path / "ema", to="hf", key="ema")
    assert list(load_file(tmp_path / "ema/model.safetensors")) == ["w"]
    assert (tmp_path / "ema/config.json").read_text() == (tmp_path / "c").read_text()


def test_dcp_reads_our_export_whose_chunks_are_sound_zip_archives(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_format, "_CHUNK_BYTES", 3 << 20)
    values = {"step": 7, "betas": (0.9, torch.ones(2)), "log": [{"a": 1}, {"a": 2}], "args": argparse.Namespace(x=[1])}
    sk.save({"model": weights(), **values}, tmp_path / "src")
    sk.convert(tmp_path / "src", tmp_path / "dcp", to="dcp")
    found = by_dcp(tmp_path / "dcp")
    assert all_bits(found.pop("model")) == all_bits(weights())
    assert repr(found) == repr(values)
    metadata = pickle.loads((tmp_path / "dcp/.metadata").read_bytes())
    assert len(metadata.state_dict_metadata["model.large"].chunks) == 2
    for place in metadata.storage_data.values():
        data = (tmp_path / "dcp" / place.relative_path).read_bytes()[place.offset :][: place.length]
        assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None


def test_dcp_resumes_a_model_and_its_optimizer_from_our_export(tmp_path):
    def trained(steps):
        torch.manual_seed(steps)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
        groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.1 * steps}]
        optimizer = torch.optim.AdamW(groups)
        for _ in range(steps):
            model(torch.randn(5, 3)).sum().backward()
            optimizer.step()
        return model, optimizer

    saved, fresh = trained(3), trained(1)
    sk.save({"model": saved[0], "optimizer": saved[1]}, tmp_path / "src")
    sk.convert(tmp_path / "src", tmp_path / "dcp", to="dcp")
    state = dict(zip(("model", "optimizer"), get_state_dict(*fresh), strict=True))
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    set_state_dict(*fresh, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.testing.assert_close(fresh[0].state_dict(), saved[0].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(fresh[1].state_dict()["state"], saved[1].state_dict()["state"], rtol=0, atol=0)
    assert [group["lr"] for group in fresh[1].param_groups] == [group["lr"] for group in saved[1].param_groups]


def test_a_sharded_save_converts_with_its_per_rank_state_and_loads_in_a_dcp_job(tmp_path):
    def rank(rank):
        whole = torch.arange(24.0).view(4, 6)
        mesh = init_device_mesh("cpu", (2,))
        own = {"seen": torch.full((3,), rank), "note": "x" * 5000 * rank}
        sk.save({"w": distribute_tensor(whole, mesh, [Shard(1)]), "own": sk.PerRank(own)}, tmp_path / "src")
        if rank == 0:
            for to in ("shardkeep", "dcp"):
                sk.convert(tmp_path / "src", tmp_path / to, to=to)
        dist.barrier()
        ours = {"w": torch.zeros(4, 6), "own": sk.PerRank(None)}
        sk.load(ours, tmp_path / "shardkeep")
        assert torch.equal(ours["w"], whole) and repr(ours["own"].value) == repr(own)
        theirs = {"w": distribute_tensor(torch.zeros(4, 6), mesh, [Shard(0)])}
        dcp.load(theirs, checkpoint_id=tmp_path / "dcp")
        assert torch.equal(theirs["w"].to_local(), whole[2 * rank :][:2])

    run_ranks(2, rank)
    assert sk.verify(tmp_path / "shardkeep").ok
    assert [own["seen"].tolist() for own in by_dcp(tmp_path / "dcp")["own"]] == [[0, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("to", FORMATS)
def test_every_format_converts_back_to_ours(to, source, tmp_path):
    sk.convert(source, tmp_path / "there", to=to, key="model")
    sk.convert(tmp_path / "there", tmp_path / "back", to="shardkeep")
    assert all_bits(sk.read(tmp_path / "back")) == all_bits(weights())


def test_checkpoints_that_torch_wrote_convert(tmp_path):
    dcp.save({"model": weights(), "step": 7}, checkpoint_id=tmp_path / "dcp")
    torch.save({"model": weights(), "step": 7}, tmp_path / "file.pt")
    for name in ("dcp", "file.pt"):
        sk.convert(tmp_path / name, tmp_path / f"{name}-hf", to="hf")
        assert all_bits(hf_tensors(tmp_path / f"{name}-hf")) == all_bits(weights())


def test_our_format_keeps_ties_arrays_and_counters_through_a_cast(tmp_path):
    tied = torch.randn(4, 4)
    state = {"a": tied, "b": tied, "array": np.arange(3), "adam": {"step": torch.tensor(257.0)}, 3: {None: b"x"}}
    sk.save({"run": state, "other": 1}, tmp_path / "src", files={"code/a.py": __file__})
    assert sk.convert(tmp_path / "src", tmp_path / "dst", to="shardkeep", key="run", dtype=torch.bfloat16).tensors == 3
    found = sk.read(tmp_path / "dst")
    assert found["a"] is found["b"] and bits(found["a"]) == bits(tied.bfloat16())
    assert repr([found[key] for key in ("array", "adam", 3)]) == repr([state[key] for key in ("array", "adam", 3)])
    assert [path.read_text() for path in (tmp_path / "dst").rglob("a.py")] == [open(__file__).read()]  # noqa: SIM115


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_cut_into_narrow_columns_is_not_read_many_times_over(dtype, tmp_path, monkeypatch):
    whole = torch.randn(5000, 2048)
    columns = [sk.Shard(whole[:, at : at + 64], whole.shape, (0, at)) for at in range(0, 2048, 64)]
    sk.save({"w": sk.Parts(columns)}, tmp_path / "src")
    counts = watch_reads(patch=monkeypatch.setattr)
    sk.convert(tmp_path / "src", tmp_path / "hf", to="hf", dtype=dtype)
    assert torch.equal(hf_tensors(tmp_path / "hf")["w"], whole.to(dtype))
    assert whole.nbytes <= sum(counts) < 2.5 * whole.nbytes


def test_a_record_cannot_make_the_exported_pickle_call_anything(tmp_path, caplog):
    call = sk.Record("enum", "os:mkdir", {"name": "x", "value": str(tmp_path / "ran")})
    sk.save({"call": call, "signal": signal.SIGTERM, "w": torch.ones(1)}, tmp_path / "src")
    sk.convert(tmp_path / "src", tmp_path / "dst", to="megatron")
    common = torch.load(tmp_path / "dst/common.pt", weights_only=False)
    assert common["call"] == str(tmp_path / "ran") and common["signal"] is signal.SIGTERM
    assert not (tmp_path / "ran").exists() and "os:mkdir" in caplog.text


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        (None, {"to": "onnx"}, "shardkeep, dcp, megatron, hf, peft, not 'onnx'"),
        (None, {"to": "hf", "dtype": "int8"}, "not 'int8'"),
        (None, {"to": "hf", "max_shard_size": "big"}, "not 'big'"),
        (None, {"to": "hf", "max_shard_size": 0}, "not 0"),
        (None, {"to": "dcp", "max_shard_size": 5}, "applies to the format 'hf'"),
        (None, {"to": "hf", "key": "modle"}, "no key 'modle'.*'model'"),
        (None, {"to": "dcp", "key": "model/w"}, "single entry"),
        ({"net": {"w": torch.ones(1)}, "step": 1}, {"to": "hf"}, "no 'model'.*'net'"),
        ({"w": torch.tensor([1.0, torch.inf, 7e4])}, {"to": "hf", "dtype": "float16"}, "'w' holds 70000"),
        ({"w": torch.ones(1, dtype=torch.complex128)}, {"to": "hf"}, "'w' has the dtype complex128"),
        *[({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, {"to": to}, "the name 'a.b'") for to in FORMATS[1:]],
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(state, options, message, tmp_path):
    sk.save(state or {"model": {"w": torch.ones(1)}}, tmp_path / "src")
    with pytest.raises(sk.CheckpointError, match=message):
        sk.convert(tmp_path / "src", tmp_path / "dst", **options)
    assert os.listdir(tmp_path) == ["src"]


@pytest.mark.parametrize("to", FORMATS)
def test_only_an_empty_directory_is_replaced_and_damage_leaves_nothing(to, source, tmp_path):
    (tmp_path / "dst").mkdir()
    sk.convert(source, tmp_path / "dst", to=to)
    (tmp_path / "file").touch()
    for taken in ("dst", "file", "src"):
        with pytest.raises(sk.ExistsError, match=taken):
            sk.convert(source, tmp_path / taken, to=to)
    with next(source.rglob("*.safetensors")).open("r+b") as file:
        file.seek(3 << 20)
        file.write(b"damage")
    with pytest.raises(sk.DamageError, match="model/large"):
        sk.convert(source, tmp_path / "damaged", to=to)
    assert sorted(os.listdir(tmp_path)) == ["dst", "file", "src"]


def convert_with_meter(source, target, to, meter):
    """Call `meter` with the bytes done and their total, whenever either rises."""

    class Metered(Progress):
        def count(self, done, *, limit=0, total=0):
            super().count(done, limit=limit, total=total)
            if limit or total:
                meter(self.done, self.total)

    with reporting_to(Metered()):
        sk.convert(source, target, to=to)


@pytest.mark.parametrize("to", FORMATS)
def test_a_kill_leaves_no_target_and_the_next_run_clears_up(to, source, tmp_path):
    def killed(rank):
        def meter(done, total):
            if done == total:
                os.kill(os.getpid(), signal.SIGKILL)

        convert_with_meter(source, tmp_path / "dst", to, meter)

    with Job(1, killed, init=False) as job:
        assert job.results() == [Died(-signal.SIGKILL)]
    assert len(os.listdir(tmp_path)) == 2 and not (tmp_path / "dst").exists()
    sk.convert(source, tmp_path / "dst", to=to)
    assert sorted(os.listdir(tmp_path)) == ["dst", "src"]


def test_of_two_runs_to_one_target_the_later_fails(source, tmp_path):
    first = threading.Lock()

    def meter(done, total):
        if first.acquire(blocking=False):
            with reporting_to(None):
                sk.convert(source, tmp_path / "dst", to="hf")

    with pytest.raises(sk.ExistsError):
        convert_with_meter(source, tmp_path / "dst", "dcp", meter)
    assert sorted(os.listdir(tmp_path)) == ["dst", "src"] and os.listdir(tmp_path / "dst") == ["model.safetensors"]


def test_the_command_shows_a_bar_in_a_terminal_and_prints_json(source, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "shardkeep", "convert", source, tmp_path / "hf", "--to", "hf", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(4096):
                shown += piece
        report = json.loads(process.stdout.read())
    assert process.returncode == 0 and b"Converting" in shown and b"100%" in shown
    size = sum(t.nbytes for t in weights().values())
    assert report == {
        "path": str(tmp_path / "hf"),
        "tensors": 8,
        "bytes": size,
        "flags": [],
        "replaced": [],
        "dry_run": False,
    }


@pytest.mark.parametrize("to", ["shardkeep", "dcp", "megatron", "hf"])
@pytest.mark.parametrize("key", ["list", "namespace"])
def test_the_top_of_a_converted_checkpoint_is_a_dict(tmp_path, key, to):
    sk.save({"list": [torch.ones(1)], "namespace": argparse.Namespace(w=torch.ones(1))}, tmp_path / "src")
    with pytest.raises(sk.StateError, match=f"(?i)'{key}' is a {key}. Only a dict"):
        sk.convert(tmp_path / "src", tmp_path / "dst", to=to, key=key)
    assert [path.name for path in tmp_path.iterdir()] == ["src"]


def test_a_shard_size_beyond_any_float_is_refused(tmp_path):
    with pytest.raises(sk.CheckpointError, match="largest shard's size"):
        sk.convert(tmp_path / "src", tmp_path / "dst", to="hf", max_shard_size="9" * 400)


@pytest.mark.parametrize("iteration", [0, 7])
def test_a_converted_directory_that_a_run_has_saved_into_does_not_open_as_its_start(iteration, tmp_path):
    sk.save({"w": torch.ones(2), "iteration": iteration}, tmp_path / "src")
    sk.convert(tmp_path / "src", tmp_path / "run", to="megatron")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "links followed")
    assert sk.diff(tmp_path / "run", copy).ok
    sk.save({"w": torch.zeros(2)}, tmp_path / "run/iter_0000009")
    with pytest.raises(sk.NotFoundError, match="it is a Megatron run.*iter_0000009"):
        sk.convert(tmp_path / "run", tmp_path / "export", to="hf")


def test_a_filesystem_with_no_links_takes_a_megatron_checkpoint_with_a_warning(source, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "symlink", mock.Mock(side_effect=PermissionError(1, "Operation not permitted")))
    report = sk.convert(source, tmp_path / "out", to="megatron")
    assert "move the files to release/" in caplog.text
    assert sk.verify(tmp_path / "out").ok and report.tensors
