"""Hugging Face's files into a sharded model on the device, and out again."""

import pytest
import torch
from devices import BACKEND, DEVICE, most_ranks, needs_device
from ranks import run_ranks

import shardkeep as sk

pytestmark = needs_device
hf = pytest.importorskip("hf_models", reason="needs transformers")


@pytest.mark.parametrize("quantized", [False, True])
def test_a_meta_model_loads_trains_and_is_exported(quantized, tmp_path):
    hf.tiny("qwen3_moe").bfloat16().save_pretrained(source := tmp_path / "plain")
    expected = source
    if quantized:
        values = hf.quantize(source, tmp_path / "fp8")
        expected = hf.with_weights(source, tmp_path / "dequantized", {k: v.bfloat16() for k, v in values.items()})
        source = tmp_path / "fp8"

    def job(rank):
        model = hf.sharded(hf.on_meta(expected, experts_implementation="eager"), DEVICE)
        optimizer = torch.optim.AdamW(model.parameters())
        sk.load(model, source, device=DEVICE)
        loaded = {name: each.cpu() for name, each in hf.tensors_of(model).items()}
        assert not hf.differences(loaded, hf.tensors_of(hf.opened(expected)))
        tokens = torch.arange(4, 16, device=DEVICE).view(2, 6)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        sk.export(model, tmp_path / "out", to="hf", max_shard_size="50KB")
        return loaded, {name: each.cpu() for name, each in hf.tensors_of(model).items()}

    loaded, trained = run_ranks(most_ranks(), job, backend=BACKEND)[0]
    assert hf.differences(loaded, trained)
    assert not hf.differences(hf.tensors_of(hf.opened(tmp_path / "out")), trained)


def test_lora_is_merged_from_the_device(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", lora_alpha=20, init_lora_weights=False)
    model = peft.get_peft_model(hf.tiny("llama"), config)
    expected = hf.logits(model)
    sk.export(model.to(DEVICE), tmp_path / "out", to="hf")
    torch.testing.assert_close(hf.logits(hf.opened(tmp_path / "out")), expected)
