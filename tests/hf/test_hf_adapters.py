"""PEFT's adapters, in and out, against PEFT's own functions."""

import json

import hf_models as hf
import peft
import pytest
import torch
from ranks import HUGGING_FACE, run_ranks

import shardkeep as sk

PLAIN = {
    "linear": ("llama", {"target_modules": "all-linear", "lora_alpha": 20}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True}),
    "head": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "o_proj"]}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
    "conv-and-linear": ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}),
    "experts": ("qwen3_moe", {"target_modules": ["q_proj"]}),
}
OTHERS = {
    "use_dora": lambda: peft.LoraConfig(use_dora=True),
    "IA3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "LOHA": lambda: peft.LoHaConfig(target_modules=["q_proj"]),
    "LOKR": lambda: peft.LoKrConfig(target_modules=["q_proj"]),
    "lora_bias": lambda: peft.LoraConfig(lora_bias=True),
    "trainable_token_indices": lambda: peft.LoraConfig(trainable_token_indices=[4, 5]),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PRELOAD = HUGGING_FACE


def config_of(name):
    return OTHERS[name]() if name in OTHERS else peft.LoraConfig(**PLAIN[name][1])


def trained(name, root):
    """Saves the base model in `base`, and the adapter in `adapter`."""
    hf.tiny(
        PLAIN.get(name, ["llama"])[0], tie_word_embeddings=name in ("gpt2", "trainable_token_indices")
    ).save_pretrained(root / "base")
    model = peft.get_peft_model(hf.opened(root / "base"), config_of(name)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 8
    model.save_pretrained(root / "adapter")
    return model


@pytest.mark.parametrize("name", [*PLAIN, *OTHERS])
def test_an_adapter_is_loaded_and_written_as_by_peft(name, tmp_path):
    model = trained(name, tmp_path)
    fresh = peft.get_peft_model(hf.opened(tmp_path / "base"), config_of(name)).eval()
    sk.load(fresh, tmp_path / "adapter", extra="error")
    assert torch.equal(hf.logits(fresh), hf.logits(model))

    sk.export(model, tmp_path / "exported", to="peft")
    sk.save({"model": model}, tmp_path / "saved")
    sk.convert(tmp_path / "saved", tmp_path / "converted", to="peft", files=tmp_path / "adapter")
    for folder in tmp_path / "exported", tmp_path / "converted":
        assert not hf.differences(hf.weights_in(folder), hf.weights_in(tmp_path / "adapter"))
        opened = peft.PeftModel.from_pretrained(hf.opened(tmp_path / "base"), folder)
        assert torch.equal(hf.logits(opened), hf.logits(model))


@pytest.mark.parametrize("name", PLAIN)
def test_plain_lora_is_merged_as_by_peft(name, tmp_path):
    model = trained(name, tmp_path)
    sk.export(model, tmp_path / "exported", to="hf")
    files = {
        "config.json": tmp_path / "base/config.json",
        "adapter_config.json": tmp_path / "adapter/adapter_config.json",
    }
    sk.save({"model": model}, tmp_path / "saved", files=files)
    sk.convert(tmp_path / "saved", tmp_path / "converted", to="hf")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    for folder in tmp_path / "exported", tmp_path / "converted":
        torch.testing.assert_close(hf.weights_in(folder), hf.weights_in(tmp_path / "merged"), rtol=0, atol=1e-6)
        assert not (folder / "adapter_config.json").exists()
        hf.opened(folder)


@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds_are_not_merged_and_are_named(name, tmp_path):
    with pytest.raises(sk.StateError, match=f"Only plain LoRA is merged.*{name}"):
        sk.export(trained(name, tmp_path), tmp_path / "out", to="hf")
    assert not (tmp_path / "out").exists()


def test_an_adapter_that_peft_has_merged_in_place_is_not_added_twice(tmp_path):
    model = trained("linear", tmp_path)
    model.merge_adapter()
    with pytest.raises(sk.StateError, match="unmerge_adapter"):
        sk.export(model, tmp_path / "out", to="hf")
    with pytest.raises(sk.StateError, match="unmerge_adapter"):
        sk.load(model, tmp_path / "adapter")


def test_a_sharded_meta_model_takes_its_base_and_then_its_adapter_and_exports_both_ways(tmp_path):
    expected = hf.logits(trained("head", tmp_path))

    def job(rank):
        with torch.device("meta"):
            model = hf.sharded(peft.get_peft_model(hf.on_meta(tmp_path / "base"), config_of("head")).eval())
        with pytest.raises(sk.StateError, match="load its base model first"):
            sk.load(model, tmp_path / "adapter", device="cpu")
        sk.load(model, tmp_path / "base", device="cpu")
        assert torch.equal(hf.logits(model), hf.logits(hf.opened(tmp_path / "base")))
        assert all(each.any() for name, each in hf.tensors_of(model).items() if "lora_A" in name)
        sk.load(model, tmp_path / "adapter")
        assert torch.equal(hf.logits(model), expected)
        sk.export(model, tmp_path / "peft", to="peft")
        sk.export(model, tmp_path / "hf", to="hf", max_shard_size="20KB")

    run_ranks(2, job)
    assert not hf.differences(hf.weights_in(tmp_path / "peft"), hf.weights_in(tmp_path / "adapter"))
    torch.testing.assert_close(hf.logits(hf.opened(tmp_path / "hf")), expected)


def test_an_adapter_that_was_added_by_transformers(tmp_path):
    expected = hf.logits(trained("linear", tmp_path))
    model = hf.tiny("llama", seed=1)
    model.add_adapter(config_of("linear"))
    sk.load(model, tmp_path / "base")
    sk.load(model, tmp_path / "adapter")
    assert torch.equal(hf.logits(model), expected)
    sk.export(model, tmp_path / "peft", to="peft")
    assert not hf.differences(hf.weights_in(tmp_path / "peft"), hf.weights_in(tmp_path / "adapter"))


def test_of_several_adapters_the_active_one_is_exported_and_a_conversion_asks_which(tmp_path):
    model = trained("linear", tmp_path)
    model.add_adapter("other", peft.LoraConfig(init_lora_weights=False))
    model.set_adapter("other")
    sk.export(model, tmp_path / "out", to="hf")
    torch.testing.assert_close(hf.logits(hf.opened(tmp_path / "out")), hf.logits(model))
    sk.save({"model": model}, tmp_path / "saved", files=sk.inspect(tmp_path / "adapter").files)
    with pytest.raises(sk.StateError, match=r"drop='\*\.other\*'"):
        sk.convert(tmp_path / "saved", tmp_path / "peft", to="peft")
    sk.convert(tmp_path / "saved", tmp_path / "peft", to="peft", drop="*.other*")
    assert not hf.differences(hf.weights_in(tmp_path / "peft"), hf.weights_in(tmp_path / "adapter"))


def test_a_load_that_would_give_another_model_is_refused(tmp_path):
    trained("linear", tmp_path)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    peft.get_peft_model(hf.opened(base), peft.LoraConfig(init_lora_weights="pissa")).save_pretrained(tmp_path / "pissa")
    for config, folder, message in [
        (None, adapter, "is a PEFT adapter, and .* has none"),
        (peft.LoraConfig(target_modules="all-linear", lora_alpha=8), adapter, "by 2.5, and the target by 1"),
        (peft.LoraConfig(target_modules=".*(_proj|lm_head)"), adapter, "lacks .*lm_head"),
        (peft.LoraConfig(target_modules=["q_proj"], lora_alpha=20), adapter, "no place for .*Wrap the model"),
        (peft.LoraConfig(target_modules="all-linear", use_dora=True), adapter, "use_dora=False"),
        (peft.LoraConfig(), tmp_path / "pissa", "init_lora_weights='pissa', unlike"),
        (peft.LoraConfig(init_lora_weights="pissa"), base, "init_lora_weights='pissa'"),
        (peft.LoraConfig(use_dora=True), base, "use_dora=True"),
    ]:
        with pytest.raises(sk.StateError, match=message) as raised:
            sk.load(peft.get_peft_model(hf.opened(base), config) if config else hf.opened(base), folder, extra="ignore")
        assert not raised.value.target_modified


def test_a_conversion_says_what_it_lacks(tmp_path):
    sk.save({"model": trained("linear", tmp_path)}, tmp_path / "saved", files=sk.inspect(tmp_path / "base").files)
    for source, to, message in [
        ("saved", "hf", "no adapter_config.json.*--files"),
        ("adapter", "hf", "not its base model"),
        ("base", "peft", "no adapter"),
    ]:
        with pytest.raises(sk.StateError, match=message):
            sk.convert(tmp_path / source, tmp_path / "out", to=to)


def test_an_adapter_whose_start_changed_the_base_opens_as_the_same_model(tmp_path):
    hf.tiny("llama").save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(hf.opened(tmp_path / "base"), peft.LoraConfig(init_lora_weights="pissa"))
    sk.export(model, tmp_path / "hf", to="hf")
    torch.testing.assert_close(hf.logits(hf.opened(tmp_path / "hf")), hf.logits(model))
    sk.export(model, tmp_path / "peft", to="peft")
    opened = peft.PeftModel.from_pretrained(hf.opened(tmp_path / "base"), tmp_path / "peft")
    torch.testing.assert_close(hf.logits(opened), hf.logits(model))
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["init_lora_weights"] == "pissa"


def test_a_module_with_a_lora_of_its_own_is_not_taken_for_pefts(tmp_path):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("base_layer", "lora_A", "lora_B")})
    sk.save({"model": (model := torch.nn.ModuleDict({"block": model}))}, tmp_path / "saved")
    sk.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    assert not hf.differences(hf.weights_in(tmp_path / "out"), model.state_dict())
