"""Model types and hub models, in and out, against `from_pretrained` and `save_pretrained`.

`tests/support/hf_sweep.py` does the same for every type.
"""

import copy
import re
import shutil
from pathlib import Path

import hf_models as hf
import pytest
import torch
import transformers
from folders import ROOT
from huggingface_hub import snapshot_download
from ranks import HUGGING_FACE, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep as sk

SHARDED = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt2"]
TYPES = [*SHARDED, "llama", "gemma3", "gpt_oss", "gpt_neox", "llama4_text", "qwen3_next", "jamba", "bert"]
HUB = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
}
PRELOAD = HUGGING_FACE


@pytest.mark.parametrize("model_type", TYPES)
def test_a_type_is_bit_equal_both_ways(model_type, tmp_path):
    hf.tiny(model_type).save_pretrained(tmp_path / "theirs")
    assert hf.round_trip(tmp_path) == {}


def test_fsdp2_ranks_load_their_own_bytes_and_export_together(tmp_path):
    for model_type in SHARDED:
        hf.tiny(model_type).save_pretrained(tmp_path / model_type, max_shard_size="40KB")

    def job(rank):
        for model_type in SHARDED:
            model = hf.sharded(hf.on_meta(folder := tmp_path / model_type))
            report = sk.load(model, folder, device="cpu")
            own = sum(each.to_local().nbytes for each in model.parameters())
            assert own <= report.bytes <= 1.02 * own, model_type
            assert not hf.differences(hf.tensors_of(model), hf.tensors_of(reference := hf.opened(folder)))
            # from_pretrained leaves its weights unaligned in the files' mapping, and MKL then rounds differently.
            assert torch.equal(hf.logits(model), hf.logits(copy.deepcopy(reference)))
            sk.export(model, tmp_path / f"{model_type}-out", to="hf", max_shard_size="40KB")

    run_ranks(2, job)
    for model_type in SHARDED:
        assert not hf.differences(hf.weights_in(tmp_path / f"{model_type}-out"), hf.weights_in(tmp_path / model_type))
        hf.opened(tmp_path / f"{model_type}-out")


def tensor_parallel(model, rank):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, init_device_mesh("cpu", (2,)), plan)
    return experts_along(model, gate_up_proj=1, down_proj=2)


def experts_along(model, **axes):
    for layer in model.model.layers:
        for name, axis in axes.items():
            part = distribute_tensor(getattr(layer.mlp.experts, name), init_device_mesh("cpu", (2,)), [Shard(axis)])
            setattr(layer.mlp.experts, name, torch.nn.Parameter(part))
    return model


def expert_parallel(model, rank):
    return experts_along(model, gate_up_proj=0, down_proj=0)


def pipelined(model, rank):
    """As torch.distributed.pipelining's guide splits a model: a stage keeps the names, and loses the other layers."""
    model.model.layers = torch.nn.ModuleDict({str(rank): model.model.layers[rank]})
    if rank:
        model.model.embed_tokens = None
    else:
        model.model.norm = model.lm_head = None
    return model


@pytest.mark.parametrize("layout", [tensor_parallel, expert_parallel, pipelined])
def test_other_layouts_with_fused_experts_and_a_tied_head(layout, tmp_path):
    hf.tiny("qwen3_moe", tie_word_embeddings=True).save_pretrained(folder := tmp_path / "theirs")

    def job(rank):
        model, expected = layout(hf.on_meta(folder), rank), hf.tensors_of(hf.opened(folder))
        report = sk.load(model, folder, device="cpu", extra="error")
        found = hf.tensors_of(model)
        assert not hf.differences(found, {name: expected[name] for name in found})
        sk.export(model, tmp_path / "out", to="hf", max_shard_size="100KB")
        return list(found), report.bytes

    (first, read), (second, _) = run_ranks(2, job)
    assert {*first, *second} == hf.tensors_of(hf.opened(tmp_path / "out")).keys()
    share = 0.7 if layout is tensor_parallel else 0.6  # for a cut through short rows, they are read whole
    assert read < share * (folder / "model.safetensors").stat().st_size
    assert not hf.differences(hf.weights_in(tmp_path / "out"), hf.weights_in(folder))


def test_a_model_that_transformers_has_made_tensor_parallel(tmp_path):
    """Its own plan interleaves the gate and the up projection of each expert."""
    hf.tiny("qwen3_moe").save_pretrained(first := tmp_path / "first")
    hf.tiny("qwen3_moe", seed=1).save_pretrained(second := tmp_path / "second")

    def job(rank):
        config = transformers.distributed.DistributedConfig(tp_size=2)
        model = hf.opened(first, distributed_config=config)
        sk.load(model, second)
        sk.export(model, tmp_path / "out", to="hf")
        return hf.logits(model)

    torch.testing.assert_close(run_ranks(2, job)[0], hf.logits(hf.opened(second)))
    assert not hf.differences(hf.weights_in(tmp_path / "out"), hf.weights_in(second))


@pytest.mark.parametrize("name", HUB)
def test_a_hub_model_equals_from_pretrained(name, tmp_path):
    try:
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "*.txt", "*.model"]))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    reference = HUB[name].from_pretrained(folder)
    model = hf.on_meta(folder, HUB[name])
    sk.load(model, folder, device="cpu", extra="error")
    assert not hf.differences(hf.tensors_of(model), hf.tensors_of(reference))

    sk.export(model, tmp_path / "ours", to="hf")
    reference.save_pretrained(tmp_path / "theirs")
    ours, theirs = hf.weights_in(tmp_path / "ours"), hf.weights_in(tmp_path / "theirs")
    assert not hf.differences(ours, theirs)
    again = hf.opened(tmp_path / "ours", HUB[name])
    assert again.generation_config.to_diff_dict() == reference.generation_config.to_diff_dict()
    tokenizers = [transformers.AutoTokenizer.from_pretrained(each) for each in (tmp_path / "ours", folder)]
    assert tokenizers[0]("Nothing is lost.") == tokenizers[1]("Nothing is lost.")
    assert tokenizers[0].chat_template == tokenizers[1].chat_template
    shutil.rmtree(tmp_path)


def test_the_page(tmp_path, monkeypatch):
    hf.tiny("llama").bfloat16().save_pretrained(tmp_path / "hub")
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/huggingface.md").read_text(), re.DOTALL))
    code = re.sub(r"snapshot_download\(.*", '"hub"', code).replace('"cuda"', '"cpu"')
    monkeypatch.chdir(tmp_path)
    run_ranks(2, lambda rank: exec(code, {}))
    for name in "tuned", "merged":
        assert not hf.differences(hf.weights_in(tmp_path / name), hf.weights_in(tmp_path / "hub"))
