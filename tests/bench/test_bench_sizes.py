"""`shardkeep bench datasize`: workloads, flags and configs."""

import json
import math
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest

from shardkeep._bench.hf_config import read_model
from shardkeep._bench.workload import LLAMAS, Layout, Model, Workload

GIB = 2**30
SMALL = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=5, num_attention_heads=4, vocab_size=301)


@pytest.fixture
def bench(in_process):
    return lambda line, *more: in_process("bench", *line.split(), *more)


@pytest.fixture
def datasize(bench):
    def call(line, *more):
        done = bench(f"datasize --json {line}", *more)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return call


@pytest.mark.parametrize(
    "model, ranks, parameters, total, least, most, subset",
    [
        ("llama3-8b", 8, 8_030_261_248, 112_425_623_552, 13.09, 13.09, 104.70),
        ("llama3-70b", 64, 69_882_617_856, 978_406_572_032, 14.24, 14.24, 113.90),
        ("llama3-405b", 512, 405_853_388_800, 5_682_508_791_808, 8.86, 12.32, 98.54),
        ("llama3-1t", 1024, 1_183_035_102_480, 16_564_174_094_592, 12.91, 17.97, 143.72),
    ],
)
def test_sizes_are_those_of_mlperf(datasize, model, ranks, parameters, total, least, most, subset):
    found = datasize(f"-m {model} -np {ranks} -cm 256 -cf /mnt/x")
    assert (found["parameters"], found["total_bytes"], sum(found["rank_bytes"])) == (parameters, total, total)
    assert [round(pick(found["rank_bytes"]) / GIB, 2) for pick in (min, max)] == [least, most]
    assert 10 * total <= found["disk_bytes"] < 10.01 * total
    assert round(datasize(f"-m {model} -np 8")["total_bytes"] / GIB, 2) == subset


@pytest.mark.parametrize("scale", [1, 0.3, 1e-9])
@pytest.mark.parametrize("layout", [Layout(1, 1, 5, 3), Layout(2, 3, 2, 1), Layout(2, 2, 3, 3)], ids=str)
def test_any_subset_covers_each_tensor_once(layout, scale):
    sizes = dict(vocabulary=11, hidden=4, ffn=7, layers=4, heads=2, kv_heads=1, query_width=4, kv_width=2)
    for processes in range(1, layout.ranks + 1):
        workload, counts = Workload(Model(name="small", **sizes), layout, processes, scale), {}
        for rank in range(processes):
            for part in workload.parts(rank):
                count = counts.setdefault(part.key, np.zeros(part.global_shape, int))
                box = count[tuple(slice(at, at + n) for at, n in zip(part.offset, part.shape, strict=True))]
                assert box.size and box.shape == part.shape and count.shape == part.global_shape
                box += 1
        assert len(counts) == workload.tensors
        assert all((count == 1).all() for count in counts.values())


def test_scale_keeps_tensors_and_ranks_and_cuts_them_in_few_ways():
    whole, small = Workload(*LLAMAS["llama3-405b"], 512), Workload(*LLAMAS["llama3-405b"], 512, 1e-4)
    cuts = defaultdict(list)
    for rank in range(512):
        assert [part.key for part in small.parts(rank)] == [part.key for part in whole.parts(rank)]
        assert small.bytes_of(rank) == pytest.approx(whole.bytes_of(rank) * 1e-4, rel=0.005)
        for part in small.parts(rank):
            cuts[part.key].append((rank, part.offset, part.shape))
    assert len(set(map(tuple, cuts.values()))) <= 32 * 5 + 3


@pytest.mark.parametrize(
    "hosts, expected",
    [
        ("--hosts a,b,c", {"a": 3, "b": 3, "c": 2}),
        ("--hosts a b c -ncw 1", {"a": 3, "b": 3, "c": 2}),
        ("--hosts=a:5 b:3", {"a": 5, "b": 3}),
        ("-s a:1, b -s c", {"a": 1, "b": 4, "c": 3}),
        ("-s a:6 b:6 c:6", {"a": 6, "b": 2}),
        ("-s a:1 b:2 --oversubscribe", {"a": 4, "b": 4}),
        ("-s a:2 [::1]:2 a:4", {"a": 6, "::1": 2}),
    ],
)
def test_hosts(datasize, hosts, expected):
    found = datasize(f"-m llama3-8b {hosts}")["hosts"]
    assert {host["name"]: len(host["ranks"]) for host in found} == expected
    assert [rank for host in found for rank in host["ranks"]] == list(range(8))
    assert [host["bytes"] for host in found] == [112_425_623_552 // 8 * count for count in expected.values()]


def test_memory_does_not_grow_with_the_checkpoint(bench, datasize):
    assert datasize("-m llama3-405b -np 16 -cm 16")["fits_memory"] is True
    assert datasize("-m llama3-405b -np 512 -cm 16")["fits_memory"] is False
    on_disk, uploading = (datasize(f"-m llama3-405b -np 16 -cm 16 -cf {folder}") for folder in ("c", "s3://b/c"))
    added = uploading["hosts"][0]["peak_memory_bytes"] - on_disk["hosts"][0]["peak_memory_bytes"]
    assert uploading["fits_memory"] is True and added >= 16 * 6 * 16 * 2**20  # six parts of 16 MiB for each rank
    text = bench("datasize -m llama3-405b -np 512 -cm 16 -s a:16 b").stdout
    assert "fits in 16.0 GiB" in text and "over 16.0 GiB" in text and "not official MLPerf" in text


@pytest.mark.parametrize(
    "line, message",
    [
        ("datasize -m llama3-7b", "llama3-8b, llama3-70b"),
        ("datasize -m llama3-70b -np 68", "Use 64 or 72"),
        ("datasize -m llama3-70b -np 72 --closed", "fixes llama3-70b at 64"),
        ("datasize -m llama3-8b -np 0", "--num-processes must be"),
        ("datasize -m llama3-8b -ncw -1", "--num-checkpoints-write must be"),
        ("datasize -m llama3-8b --scale nan", "--scale must be"),
        ("datasize -m llama3-8b -cm 0", "--client-host-memory-in-gb must be"),
        ("datasize -m llama3-8b --pp 33", "only 32 layers"),
        ("datasize -m llama3-8b --tp 3", "does not divide"),
        ("datasize -m llama3-8b --dp 2 -np 8", "has 2 ranks, not 8"),
        ("datasize -m llama3-8b -s a:2 b:2", "4 slots for 8"),
        ("datasize -m llama3-8b -s a:0", "'a:0' in --hosts"),
        ("datasize -m llama3-8b -s a,-x", "'-x' in --hosts"),
        ("datasize -m llama3-8b --open --closed", "not both"),
        ("datasize -m llama3-8b -et docker", "only be mpi"),
        ("datasize -m llama3-8b -p checkpoint.fsync=false", "cannot set 'checkpoint.fsync'"),
        ("datasize -m llama3-1t --tp 1 --pp 1 --accelerator-type b200", "hold 360 GiB"),
        ("run -m llama3-8b", "Give --checkpoint-folder"),
        ("run -m llama3-8b -cf x -ncw 0 -ncr 0", "nothing to measure"),
        (f"run -m llama3-8b -cf x -rd {__file__}/below", "not a writable directory"),
    ],
)
def test_refusals(bench, line, message):
    done = bench(line)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def test_more_processes_add_replicas(datasize):
    for flags in ("--open", "--closed -aip"):
        assert datasize(f"-m llama3-70b -np 72 {flags}")["layout"] == dict(tp=8, pp=1, dp=9, zero=3)


def test_a_file_of_flags_beats_the_command_line(bench, datasize, tmp_path):
    path = tmp_path / "flags.yaml"
    path.write_text("model: llama3-70b\nnum_processes: 16\nhosts: [a, b]\nparams: {model.parallelism.zero_stage: 1}\n")
    found = datasize("-np 8 -s x y z -c", path)
    assert (found["model"], found["num_processes"], found["layout"]["zero"]) == ("llama3-70b", 16, 1)
    assert [host["name"] for host in found["hosts"]] == ["a", "b"]
    path.write_text("modle: llama3-8b")
    assert "'modle', which is not a flag" in bench("datasize -c", path).stderr


@pytest.mark.parametrize(
    "family, values, elements",
    [
        ("llama", {"num_key_value_heads": 2}, 192_128),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": True}, 234_304),
        ("mixtral", {"num_key_value_heads": 2, "num_local_experts": 3}, 377_408),
        ("gpt_neox", {}, 181_888),
    ],
)
def test_configs_have_the_matrices_that_transformers_builds(tmp_path, family, values, elements):
    """The counts are those of the models that transformers 5.27.1 builds from these configs."""
    (tmp_path / "config.json").write_text(json.dumps(SMALL | values | {"model_type": family}))
    shapes = [shape for _, shape in read_model(str(tmp_path)).stage(0, 1)]
    assert sum(math.prod(shape) for shape in shapes if len(shape) > 1) == elements


def test_a_config_with_llamas_sizes_gives_its_workload(datasize, tmp_path):
    sizes = dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, vocab_size=128256)
    text = json.dumps({"text_config": sizes | dict(num_attention_heads=32, num_key_value_heads=8)})
    (tmp_path / "config.json").write_text(text, encoding="utf-16")
    assert datasize("-np 8 -m", tmp_path)["total_bytes"] == 112_425_623_552


@pytest.mark.parametrize(
    "text, message",
    [
        ("{", "not valid JSON"),
        ("[]", "one JSON object"),
        ("{}", "hidden_size is missing"),
        ('{"hidden_size": 1, "hidden_size": 2}', "two values"),
        (json.dumps(SMALL | {"vocab_size": True}), "vocab_size in"),
        (json.dumps(SMALL | {"tie_word_embeddings": "no"}), "true or false"),
        (json.dumps(SMALL), "needs a layout"),
    ],
)
def test_bad_configs(bench, tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    done = bench("datasize -m", tmp_path)
    assert done.returncode == 2 and message in done.stderr


def test_datasize_imports_no_torch():
    line = [sys.executable, "-X", "importtime", "-m", "shardkeep", "bench", "datasize", "-m", "llama3-8b"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "112,425,623,552 bytes" in done.stdout and " torch\n" not in done.stderr
