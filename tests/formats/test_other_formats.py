"""Checkpoints that DCP, Megatron, safetensors, transformers and torch.save wrote, read in place."""

import argparse
import collections
import enum
import json
import pathlib
import shutil
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from folders import TESTS
from nodes import watch_reads
from ranks import run_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk
from shardkeep._cli.inspect import inspect as inspect_command
from shardkeep._cli.verify import verify as verify_command

FIXTURES = TESTS / "fixtures" / "megatron"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def trained(seed, steps):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 6), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    groups = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.02 + seed}], lr=0.01 + seed)
    train(model, optimizer, steps)
    return model, optimizer


def train(model, optimizer, steps):
    for _ in range(steps):
        model(torch.linspace(-1, 1, 12).view(2, 6)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("writer", ["by name", "flattened", "by number", "torch.save"])
def test_training_goes_on_exactly_from_another_formats_model_and_optimizer(writer, tmp_path):
    model, optimizer = trained(0, 2)
    path = tmp_path / "saved"
    if writer in ("by name", "flattened"):
        options = StateDictOptions(flatten_optimizer_state_dict=writer == "flattened")
        weights, moments = get_state_dict(model, optimizer, options=options)
    else:
        weights, moments = model.state_dict(), optimizer.state_dict()
    saved = {"app": {"model": weights, "optim": moments}, "step": 2}
    torch.save(saved, path) if writer == "torch.save" else dcp.save(saved, checkpoint_id=path)
    fresh, fresh_optimizer = trained(1, 0)
    state = {"app": {"model": fresh, "optim": fresh_optimizer}, "step": 0}
    report = sk.load(state, path, extra="error")
    assert (state["step"], report.missing, report.skipped) == (2, [], [])
    train(model, optimizer, 2)
    train(fresh, fresh_optimizer, 2)
    same(fresh.state_dict(), model.state_dict())
    same(fresh_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_an_optimizer_that_was_saved_by_position_needs_the_same_groups(tmp_path):
    model, optimizer = trained(0, 1)
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, tmp_path / "a.pt")
    with pytest.raises(sk.StateError, match=r"groups of \[2, 5\] parameters"):
        sk.load({"model": model, "optim": torch.optim.AdamW(model.parameters())}, tmp_path / "a.pt")


def test_dcp_keeps_its_nesting_and_is_matched_by_flat_names(tmp_path):
    a, b = torch.arange(6.0).view(2, 3).t(), torch.arange(4)
    saved = {"x.y": {"z/w": a}, "list": [{}, {"t": b}, 5], "by_number": {3: b}, "tuple": (1, "a"), "none": None}
    dcp.save(saved, checkpoint_id=tmp_path)
    got = sk.read(tmp_path)
    same([got["x.y"]["z/w"], got["list"][1]["t"], got["by_number"]["3"]], [a, b, b])
    assert (got["list"][0], got["list"][2], got["tuple"], got["none"]) == ({}, 5, (1, "a"), None)
    target = {"x": {"y": {"z/w": torch.zeros(3, 2)}}, "by_number": {3: torch.zeros_like(b)}}
    sk.load(target, tmp_path)
    same(target, {"x": {"y": {"z/w": a}}, "by_number": {3: b}})


def test_fsdp_saved_by_dcp_on_two_ranks_loads_on_two_and_on_one(tmp_path):
    def build(seed):
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 2))
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        return model, torch.optim.Adam(model.parameters(), lr=0.1 + seed)

    def whole(model, optimizer):
        moments = [optimizer.state[p]["exp_avg_sq"] for p in model.parameters()]
        return [t.detach().full_tensor() for t in (*model.parameters(), *moments)], optimizer.param_groups[0]["lr"]

    def work(rank):
        saved, fresh = build(0), build(1)
        train(*saved, 1)
        dcp.save(dict(zip(("model", "optim"), get_state_dict(*saved), strict=True)), checkpoint_id=tmp_path)
        sk.load({"model": fresh[0], "optim": fresh[1]}, tmp_path)
        same(whole(*fresh), whole(*saved))
        return whole(*saved)

    expected = run_ranks(2, work)[0]
    model = nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 2))
    optimizer = torch.optim.Adam(model.parameters())
    sk.load({"model": model, "optim": optimizer}, tmp_path)
    same([*model.parameters(), *(optimizer.state[p]["exp_avg_sq"] for p in model.parameters())], expected[0])
    info = sk.inspect(tmp_path)
    assert (info.format, info.world_size, info.entries["model/0.weight"].shards) == ("dcp", 2, 2)


def write(kind, tensors, path):
    if kind == "dcp":
        dcp.save(tensors, checkpoint_id=path)
    elif kind == "torch":
        torch.save(tensors, path)
    else:
        path.mkdir()
        safetensors.torch.save_file(tensors, path / "model.safetensors")


@pytest.mark.parametrize("kind", ["dcp", "torch", "hf"])
def test_only_the_wanted_bytes_are_read(kind, tmp_path, monkeypatch):
    big = torch.arange(1 << 21, dtype=torch.int32).view(2048, 1024)
    write(kind, {"a": big, "b": big + 1}, tmp_path / "c")
    sizes = watch_reads(patch=monkeypatch.setattr)
    rows = torch.zeros(64, 1024, dtype=torch.int32)
    sk.load({"b": sk.Shard(rows, big.shape, (1000, 0))}, tmp_path / "c")
    same(rows, big[1000:1064] + 1)
    assert rows.nbytes <= sum(sizes) < rows.nbytes + (64 << 10)


def test_ranks_with_different_targets_share_one_file_and_agree_on_the_format(tmp_path):
    weights = {"a.weight": torch.rand(5, 4), "b.weight": torch.rand(5, 4)}
    write("hf", weights, tmp_path / "hf")
    write("hf", {"a.weight": torch.rand(5, 4)}, tmp_path / "other")
    write("dcp", weights, tmp_path / "dcp")

    def work(rank):
        stage = nn.ModuleDict({"ab"[rank]: nn.Linear(4, 5, bias=False)})
        sk.load({"model": stage}, tmp_path / "hf", extra="error")
        same(stage["ab"[rank]].weight.data, weights[f"{'ab'[rank]}.weight"])
        columns = distribute_tensor(torch.zeros(5, 4), init_device_mesh("cpu", (2,)), [Shard(1)])
        sk.load({"a.weight": columns}, tmp_path / "dcp")
        same(columns.full_tensor(), weights["a.weight"])
        errors = []
        for name in ("dcp", "other", "absent"):
            with pytest.raises(sk.CheckpointError) as caught:
                sk.load({"a.weight": torch.zeros(5, 4)}, tmp_path / ("hf", name)[rank])
            errors.append(str(caught.value))
        return errors

    for errors in run_ranks(2, work):
        assert "hf on rank 0; dcp on rank 1" in errors[0]
        assert "a different one on rank 1" in errors[1]
        assert "nothing on rank 1" in errors[2]


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir() if path.is_dir()))
def test_megatron_fixtures(name):
    path = FIXTURES / name / "checkpoint"
    tensors = safetensors.torch.load_file(FIXTURES / name / "expected.safetensors")
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    got = sk.read(path)
    same({key: got[key] for key in tensors}, tensors)
    assert got.keys() == {*tensors, *expected["common"], *expected.get("sharded_objects", {})}
    assert got["iteration"] == expected["common"]["iteration"]
    for key, value in expected["common"].get("args", {}).get("__namespace__", {}).items():
        if not isinstance(value, dict | list):
            assert getattr(got["args"], key) == value
    for key, value in expected.get("sharded_objects", {}).items():
        if not key.startswith("rng_state"):
            assert got[key] == value
    corners = {key: tensor[tuple(slice(n // 3, None) for n in tensor.shape)] for key, tensor in tensors.items()}
    target = {
        key: sk.Shard(torch.zeros_like(corners[key]), tensor.shape, [n // 3 for n in tensor.shape])
        for key, tensor in tensors.items()
    }
    sk.load(target, path)
    same({key: shard.tensor for key, shard in target.items()}, corners)
    report = sk.verify(path)
    assert (report.problems, report.copies, sk.inspect(path).format) == ([], 1, "megatron")
    assert ("SHA-256" in report.checked) == (name == "newest_format")


def test_megatrons_enums_are_records_and_its_random_state_is_usable():
    got = sk.read(FIXTURES / "gpt_tp2_pp2" / "checkpoint", keys=["args", "rng_state*"])
    backend = got["args"].attention_backend
    assert (backend.kind, backend.name) == ("enum", "megatron.core.transformer.enums:AttnBackend")
    (state,) = got["rng_state/shard_1.0_2.2"]
    np.random.RandomState().set_state(state["np_rng_state"])
    torch.Generator().set_state(state["torch_rng_state"])


def test_a_megatron_checkpoint_split_over_nodes_with_its_tokenizer(tmp_path):
    nodes = [shutil.copytree(FIXTURES / "uneven" / "checkpoint", tmp_path / name) for name in "ab"]
    for file in nodes[0].glob("__[23]_*"):
        file.unlink()
    for name in (".metadata", "metadata.json", "common.pt", "__0_0.distcp"):
        (nodes[1] / name).unlink()
    (nodes[0] / "tokenizer").mkdir()
    (nodes[0] / "tokenizer" / "vocab.txt").write_text("a")
    report = sk.diff(nodes, FIXTURES / "uneven" / "checkpoint")
    assert (report.only_in_a, report.only_in_b, report.changed) == (["files['tokenizer/vocab.txt']"], [], [])
    assert sk.verify(nodes).copies == 1
    assert not sk.inspect(nodes[0]).complete
    assert len(sk.verify(nodes[0]).problems) == 4


@pytest.mark.parametrize("shard_size", ["5GB", "4KB"])
def test_a_transformers_model_with_tied_embeddings(shard_size, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=40, tie_word_embeddings=True, **sizes)
    model = LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "hf", max_shard_size=shard_size)
    assert (tmp_path / "hf" / "model.safetensors.index.json").exists() == (shard_size == "4KB")
    assert "lm_head.weight" not in sk.read(tmp_path / "hf")
    for wrap in (lambda module: module, lambda module: {"model": module}, lambda module: {"net": module}):
        fresh = LlamaForCausalLM(config)
        report = sk.load(wrap(fresh), tmp_path / "hf")
        same(fresh.state_dict(), model.state_dict())
        assert json.loads(pathlib.Path(report.files["config.json"]).read_text())["vocab_size"] == 40
    sk.save({"model": model}, tmp_path / "ours", files=report.files)
    report = sk.diff(tmp_path / "hf", tmp_path / "ours")
    assert (report.only_in_a, report.only_in_b, report.changed) == ([], ["model/lm_head.weight"], [])
    fresh.lm_head.weight = nn.Parameter(torch.zeros(40, 16))
    sk.load(fresh, tmp_path / "hf")  # its config still ties the two, as on a pipeline's last stage
    same(fresh.state_dict(), model.state_dict())
    with pytest.raises(sk.StateError, match="lacks 'lm_head.weight'"):
        sk.load(LlamaForCausalLM(LlamaConfig(vocab_size=40, tie_word_embeddings=False, **sizes)), tmp_path / "hf")


@pytest.mark.parametrize("kind", ["dcp", "torch", "hf"])
def test_dtypes_and_shapes(kind, tmp_path):
    names = ["bool", "uint8", "int16", "uint16", "int64", "float16", "bfloat16", "float64", "float8_e4m3fn"]
    tensors = {name: torch.arange(3).to(getattr(torch, name)) for name in (*names, "complex64")}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    write(kind, tensors, tmp_path / "c")
    sk.save(tensors, tmp_path / "ours")
    assert sk.diff(tmp_path / "c", tmp_path / "ours").ok
    target = {"bfloat16": torch.zeros(3), "float64": torch.zeros(3, dtype=torch.complex128)}
    sk.load(target, tmp_path / "c")
    assert [tensor.tolist() for tensor in target.values()] == [[0, 1, 2]] * 2


def test_strided_and_shared_storages(tmp_path):
    base = torch.arange(1500 * 1500, dtype=torch.float32).view(1500, 1500)
    views = {
        "base": base,
        "same": base,
        "transposed": base.t(),
        "stepped": base[7::3, 5::11],
        "column": base[:, 9],
        "expanded": base[3, :4].expand(2, 3, 4),
        "channels_last": torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "parameter": nn.Parameter(base[5, 5]),
    }
    torch.save(views, tmp_path / "a.pt")
    got = sk.read(tmp_path / "a.pt")
    same(got, views)
    assert got["same"] is got["base"]
    part = torch.zeros(700, 1400, dtype=torch.float64)
    sk.load({"transposed": sk.Shard(part, base.shape, (790, 50))}, tmp_path / "a.pt")
    same(part, base.t()[790:1490, 50:1450].double())


class Colour(enum.Enum):
    RED = 1


class Plain:
    def __init__(self):
        self.weight, self.size = torch.ones(2), 3


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_python_values(protocol, tmp_path):
    values = [
        *(None, True, -1, 300, 1 << 70, 0.5, 1j, "é", b"", b"\xff", bytearray(b"a"), (), (1,), (1, 2, 3, 4), range(3)),
        *({1, 2}, frozenset("a"), {(1, 2): 3}, collections.OrderedDict(b=1, a=2), collections.Counter("aab")),
        *(collections.deque([1], 3), collections.deque([2]), collections.defaultdict(list, a=[1]), slice(1, None)),
        *(argparse.Namespace(a=1), pathlib.Path("/a/b"), torch.Size([1, 2]), torch.bfloat16, torch.device("cuda", 1)),
        *(np.float32(1.5), np.dtype("int16")),
    ]
    array = np.asfortranarray(np.arange(6).reshape(2, 3))
    saved = {"values": values, "array": array, "enum": Colour.RED, "object": Plain(), "point": Point(1, 2), 4: 5}
    torch.save(saved, tmp_path / "a.pt", pickle_protocol=protocol)
    got = sk.read(tmp_path / "a.pt")
    assert [(type(value), value) for value in got["values"]] == [(type(value), value) for value in values]
    assert (got["array"].tolist(), got[4]) == (array.tolist(), 5)
    assert got["object"].name.endswith(":Plain")
    same(got["object"].data, vars(Plain()))
    target = {"enum": Colour.RED, "point": Point(0, 0)}
    sk.load(target, tmp_path / "a.pt")
    assert target == {"enum": Colour.RED, "point": Point(1, 2)}


def test_the_commands_name_the_format_and_what_they_could_check(tmp_path, capsys):
    write("hf", {"w": torch.ones(2, 3)}, tmp_path / "hf")
    assert inspect_command([str(tmp_path / "hf")]) == verify_command([str(tmp_path / "hf")]) == 0
    printed = capsys.readouterr().out
    for text in ("Hugging Face safetensors", "float32 [2, 3]", "changed values go unnoticed"):
        assert text in printed


def test_inspecting_our_own_format_imports_no_torch(tmp_path):
    sk.save({"w": torch.ones(2)}, tmp_path)
    code = "import sys, shardkeep; shardkeep.inspect(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_verify_counts_the_sound_copies_that_are_left(tmp_path, capsys):
    sk.save({"w": torch.ones(2000)}, tmp_path / "a")
    copies = [tmp_path / "a", *(shutil.copytree(tmp_path / "a", tmp_path / name) for name in "bc")]
    (tmp_path / "link").symlink_to(tmp_path / "a")
    assert sk.verify([*copies, tmp_path / "link"]).copies == 3
    files = [next(copy.glob("*/rank-*")) for copy in copies]
    files[0].write_bytes(files[0].read_bytes().replace(b"\x80\x3f", b"\x80\x3e", 1))
    assert sk.verify(copies).copies == 2
    files[1].unlink()
    verify_command(list(map(str, copies)))
    assert "at least 1 sound copy of every data file" in capsys.readouterr().out
    assert sk.verify(copies[:2]).copies == 0


@pytest.mark.parametrize("function", [sk.read, sk.inspect])
def test_a_second_checkpoint_in_a_list_is_not_ignored(function, tmp_path):
    sk.save({"weight": torch.ones(2)}, tmp_path / "ours")
    torch.save({"weight": torch.zeros(2)}, tmp_path / "other.pt")
    with pytest.raises(sk.CheckpointError, match="ours and .*other.pt hold different checkpoints"):
        function([tmp_path / "ours", tmp_path / "other.pt"])


def test_a_signal_that_python_3_10_pickled_by_name(tmp_path):
    with mock.patch.object(signal.Signals, "__reduce_ex__", lambda member, protocol: member.name):
        torch.save({"exit_signal": signal.SIGTERM}, tmp_path / "args.pt")
    assert b"csignal\nSIGTERM\n" in (tmp_path / "args.pt").read_bytes()
    sk.load(state := {"exit_signal": signal.SIGINT}, tmp_path / "args.pt")
    assert state["exit_signal"] is signal.SIGTERM
