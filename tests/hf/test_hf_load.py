"""What a load does beyond the names: meta tensors, other heads, dtypes, quantization and other vocabularies."""

import json

import hf_models as hf
import pytest
import torch
import transformers
from ranks import HUGGING_FACE, run_ranks
from safetensors.torch import save_file
from torch import nn

import shardkeep as sk

EMBEDDINGS = ["*embed_tokens*", "*lm_head*"]
PRELOAD = HUGGING_FACE


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    hf.tiny("llama", tie_word_embeddings=True).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def is_on_meta(model):
    return all(each.is_meta for each in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("source", ["hf", "shardkeep", "dcp", "torch"])
def test_a_meta_model_loads_from_any_format_and_keeps_its_ties_and_its_optimizer(source, llama, tmp_path):
    reference, path = hf.opened(llama), tmp_path / "saved"
    if source == "torch":
        torch.save(reference.state_dict(), path)
    elif source != "hf":
        sk.convert(llama, path, to=source)
    model = hf.on_meta(llama)
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (model, reference)]
    sk.load(model, llama if source == "hf" else path, device="cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for each, optimizer in zip((model, reference), optimizers, strict=True):
        each(tokens := torch.arange(12).view(2, 6), labels=tokens).loss.backward()
        optimizer.step()
    assert not hf.differences(hf.tensors_of(model), hf.tensors_of(reference))


def test_a_checkpointer_restores_a_meta_model_and_its_optimizer(llama, tmp_path):
    def train(model, optimizer):
        model(tokens := torch.arange(12).view(2, 6), labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = (
        {"model": m, "optimizer": torch.optim.AdamW(m.parameters())} for m in (hf.opened(llama), hf.on_meta(llama))
    )
    train(**first)
    with sk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, first)
    with sk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.restore(second, device="cpu")
    train(**first)
    train(**second)
    assert not hf.differences(hf.tensors_of(second["model"]), hf.tensors_of(first["model"]))


def test_a_meta_model_without_device_is_told_of_it_and_to_empty_is_warned_of(llama, caplog):
    with pytest.raises(sk.StateError, match="device=") as raised:
        sk.load(model := hf.on_meta(llama), llama)
    assert "to_empty" not in str(raised.value)
    model.to_empty(device="cpu").model.rotary_emb.inv_freq.zero_()
    sk.load(model, llama)
    assert "model.rotary_emb.inv_freq" in caplog.text and "device=" in caplog.text
    caplog.clear()
    sk.load(hf.opened(llama), llama)
    assert not caplog.text


def test_a_refused_load_leaves_the_model_on_the_meta_device(llama, tmp_path):
    damaged = hf.with_weights(llama, tmp_path / "short", {"model.norm.weight": None})
    with pytest.raises(sk.StateError, match=r"model\.norm\.weight") as raised:
        sk.load(model := hf.on_meta(llama), damaged, device="cpu")
    assert is_on_meta(model) and not raised.value.target_modified
    sk.load(model, llama, device="cpu")
    assert torch.equal(hf.logits(model), hf.logits(hf.opened(llama)))


@pytest.mark.parametrize("device", ["meta", "gpu", 1.5])
def test_a_device_that_holds_nothing_is_refused(device, llama):
    with pytest.raises(sk.CheckpointError, match="such as 'cuda' or 'cpu'"):
        sk.load(hf.on_meta(llama), llama, device=device)


def test_a_buffer_of_any_module_is_computed_by_reset_parameters_or_refused_by_name(tmp_path):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.rand(3))
            self.register_buffer("table", torch.arange(3.0), persistent=False)

    sk.save(saved := Rotary(), tmp_path / "saved")
    with torch.device("meta"):
        model = Rotary()
    with pytest.raises(sk.StateError, match=r"non-persistent.*'table'"):
        sk.load(model, tmp_path / "saved", device="cpu")
    Rotary.reset_parameters = lambda self: (nn.init.zeros_(self.weight), self.table.copy_(torch.arange(3.0)))
    sk.load(model, tmp_path / "saved", device="cpu")
    assert not hf.differences(hf.tensors_of(model), hf.tensors_of(saved))


def test_a_base_model_takes_its_part_of_a_language_models_files(llama):
    sk.load(model := hf.on_meta(llama, transformers.AutoModel), llama, device="cpu")
    assert not hf.differences(hf.tensors_of(model), hf.tensors_of(hf.opened(llama, transformers.AutoModel)))


def test_a_new_head_is_refused_until_it_is_allowed_and_then_is_the_same_on_all_ranks(llama):
    def job(rank):
        torch.manual_seed(rank)
        model = hf.on_meta(llama, transformers.AutoModelForSequenceClassification)
        with pytest.raises(sk.StateError, match=r"score\.weight"):
            sk.load(model, llama, device="cpu")
        assert sk.load(model, llama, device="cpu", allow_missing="score.*").missing == ["score.weight"]
        return model.score.weight.detach()

    first, second = run_ranks(2, job)
    assert torch.equal(first, second) and 0.01 < first.std() < 0.04


def test_legacy_names_are_renamed(tmp_path):
    hf.tiny("bert").save_pretrained(new := tmp_path / "new")
    norms = {name: each for name, each in hf.weights_in(new).items() if "LayerNorm" in name}
    renamed = {name.replace("m.weight", "m.gamma").replace("m.bias", "m.beta"): each for name, each in norms.items()}
    old = hf.with_weights(new, tmp_path / "old", dict.fromkeys(norms) | renamed)
    sk.load(model := hf.on_meta(old), old, device="cpu", extra="error")
    assert norms and not hf.differences(hf.tensors_of(model), hf.tensors_of(hf.opened(new)))


def test_what_transformers_keeps_in_float32_stays_so(tmp_path):
    hf.tiny("deepseek_v3").save_pretrained(folder := tmp_path / "theirs")
    reference = hf.opened(folder, dtype=torch.bfloat16)
    sk.load(model := hf.on_meta(folder, dtype=torch.bfloat16), folder, device="cpu", cast=True)
    assert not hf.differences(hf.tensors_of(model), hf.tensors_of(reference))
    reference.save_pretrained(tmp_path / "narrow")
    expected = hf.weights_in(tmp_path / "narrow")
    assert {each.dtype for each in expected.values()} == {torch.float32, torch.bfloat16}
    sk.convert(folder, tmp_path / "converted", to="hf", dtype="bfloat16")
    sk.export(hf.opened(folder), tmp_path / "exported", to="hf", dtype="bfloat16")
    for name in "converted", "exported":
        assert not hf.differences(hf.weights_in(tmp_path / name), expected)


def test_an_expert_that_the_files_lack_is_refused_whatever_may_be_missing(tmp_path):
    hf.tiny("qwen3_moe").save_pretrained(whole := tmp_path / "whole")
    names = [name for name in hf.weights_in(whole) if "layers.0.mlp.experts.3." in name]
    for count in 1, 3:
        short = hf.with_weights(whole, tmp_path / f"short{count}", dict.fromkeys(names[-count:]))
        with pytest.raises(sk.StateError, match=r"layers\.0\.mlp\.experts"):
            sk.load(hf.on_meta(short), short, device="cpu", allow_missing="*")


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("scaling", [{}, {"block": (12, 20)}, {"block": None}, {"block": None, "ending": "_scale"}])
def test_fp8_is_dequantized_into_a_module_a_state_dict_and_a_conversion(model_type, scaling, tmp_path):
    hf.tiny(model_type).bfloat16().save_pretrained(plain := tmp_path / "plain")
    values = hf.quantize(plain, fp8 := tmp_path / "fp8", **scaling)
    expected = hf.with_weights(plain, tmp_path / "expected", {name: each.bfloat16() for name, each in values.items()})
    reference = hf.opened(expected)
    sk.load(model := hf.on_meta(plain), fp8, device="cpu", extra="error")
    assert not hf.differences(hf.tensors_of(model), hf.tensors_of(reference))
    state = {name: torch.zeros_like(each) for name, each in reference.state_dict().items()}
    sk.load(state, fp8, extra="ignore")
    assert not hf.differences(state, reference.state_dict())
    sk.convert(fp8, tmp_path / "out", to="hf", dtype="bfloat16")
    assert not hf.differences(hf.weights_in(tmp_path / "out"), hf.weights_in(expected))
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    sk.convert(fp8, tmp_path / "same", to="hf")
    assert not hf.differences(hf.weights_in(tmp_path / "same"), hf.weights_in(fp8))


def test_fp8_equals_transformers_own_dequantization_on_ranks_that_cut_through_blocks(tmp_path):
    hf.tiny("qwen3_moe").bfloat16().save_pretrained(plain := tmp_path / "plain")
    hf.quantize(plain, fp8 := tmp_path / "fp8")

    def job(rank):
        sk.load(model := hf.sharded(hf.on_meta(plain)), fp8, device="cpu")
        return hf.tensors_of(model)

    settings = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(16, 16))
    reference = transformers.AutoModelForCausalLM.from_pretrained(fp8, quantization_config=settings)
    assert not hf.differences(run_ranks(3, job)[0], hf.tensors_of(reference))


UP = "model.layers.0.mlp.up_proj"
QUANTIZED = {
    "int8": {f"{UP}.weight": torch.ones(48, 32).char(), f"{UP}.weight_scale": torch.ones(48, 1)},
    "bitsandbytes": {f"{UP}.weight": torch.ones(48, 32).char(), f"{UP}.SCB": torch.ones(48)},
    "gptq": {f"{UP}.weight": None, f"{UP}.qweight": torch.ones(4, 48).int(), f"{UP}.scales": torch.ones(1, 48)},
    "fp8": {f"{UP}.weight": torch.ones(48, 32).to(torch.float8_e4m3fn), f"{UP}.weight_scale": torch.ones(())},
}


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("as_dict", [False, True])
def test_scales_are_never_dropped_whatever_the_options_allow(kind, as_dict, llama, tmp_path):
    folder, model = hf.with_weights(llama, tmp_path / "quantized", QUANTIZED[kind]), hf.opened(llama)
    with pytest.raises(sk.StateError, match=r"up_proj.* is quantized, and is wrong without") as raised:
        sk.load(model.state_dict() if as_dict else model, folder, extra="ignore", cast=True, allow_missing="*")
    assert not raised.value.target_modified


def test_block_scales_without_their_block_size_are_refused(llama, tmp_path):
    hf.quantize(llama, fp8 := tmp_path / "fp8", block=(12, 20))
    (fp8 / "config.json").unlink()
    with pytest.raises(sk.StateError, match="weight_block_size"):
        sk.load(hf.opened(llama), fp8)


def test_a_target_that_has_the_scales_gets_the_very_bytes(tmp_path):
    saved = {"a.weight": torch.randn(4, 4).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.rand(1, 1)}
    save_file(saved, tmp_path / "model.safetensors")
    sk.load(state := {name: torch.zeros_like(each) for name, each in saved.items()}, tmp_path)
    assert not hf.differences(state, saved)


@pytest.mark.parametrize("rows", [72, 56])
def test_another_vocabulary_is_refused_until_it_is_allowed_and_then_gets_the_rows_that_exist(rows, tmp_path):
    (saved := hf.tiny("llama", vocab_size=64)).save_pretrained(tmp_path)

    def job(rank):
        model = hf.sharded(hf.tiny("llama", vocab_size=rows, seed=1))
        expected = hf.tensors_of(model)
        with pytest.raises(sk.StateError, match=r"(?s)\[64, 32\].*allow_resized="):
            sk.load(model, tmp_path)
        sk.load(model, tmp_path, allow_resized=EMBEDDINGS)
        for name, tensor in hf.tensors_of(saved).items():
            expected[name][: min(len(tensor), rows)] = tensor[:rows]
        assert not hf.differences(hf.tensors_of(model), expected)

    run_ranks(2, job)


def test_the_optimizers_rows_follow_a_grown_vocabulary(tmp_path):
    def state_of(model):
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    old = state_of(hf.tiny("llama", vocab_size=64))
    old["model"](tokens := torch.arange(12).view(2, 6), labels=tokens).loss.backward()
    old["optimizer"].step()
    sk.save(old, tmp_path / "saved")
    new = state_of(hf.tiny("llama", vocab_size=72, seed=1))
    sk.load(new, tmp_path / "saved", allow_resized=EMBEDDINGS)
    before, after = (each["optimizer"].state[each["model"].lm_head.weight]["exp_avg"] for each in (old, new))
    assert torch.equal(after, torch.cat([before, torch.zeros(8, 32)]))


def test_only_rows_may_differ(tmp_path):
    sk.save({"w": torch.ones(4, 3)}, tmp_path / "saved")
    with pytest.raises(sk.StateError, match=r"\[4, 3\]"):
        sk.load({"w": torch.ones(4, 5)}, tmp_path / "saved", allow_resized="*")


def test_a_compiled_module_loads_from_any_source(llama, tmp_path):
    sk.load(model := torch.compile(hf.on_meta(llama)), llama, device="cpu")
    sk.save({"model": model, "plain": torch.compile(nn.Linear(2, 2))}, tmp_path / "saved")
    sk.load(
        {"model": torch.compile(other := hf.tiny("llama")), "plain": torch.compile(nn.Linear(2, 2))}, tmp_path / "saved"
    )
    assert torch.equal(hf.logits(other), hf.logits(hf.opened(llama)))


@pytest.mark.parametrize("view", [lambda weight: weight.t(), lambda weight: weight.data[1:]])
def test_meta_tensors_that_are_views_of_one_another_are_not_parted(view, tmp_path):
    def build():
        model = nn.Linear(3, 3)
        model.other = nn.Parameter(view(model.weight))
        return model

    sk.save(build(), tmp_path / "saved")
    with torch.device("meta"):
        model = build()
    with pytest.raises(sk.StateError, match="a view of the same memory"):
        sk.load(model, tmp_path / "saved", device="cpu")
    assert is_on_meta(model)


def test_a_model_that_was_dequantized_is_exported_with_no_word_of_quantization(tmp_path):
    hf.tiny("qwen3_moe").save_pretrained(plain := tmp_path / "plain")
    values = hf.quantize(plain, fp8 := tmp_path / "fp8")
    report = sk.load(model := hf.on_meta(fp8), fp8, device="cpu")
    sk.export(model, tmp_path / "exported", to="hf")
    sk.save({"model": model}, tmp_path / "saved", files=report.files)
    sk.convert(tmp_path / "saved", tmp_path / "converted", to="hf")
    for folder in tmp_path / "exported", tmp_path / "converted":
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
        assert not hf.differences(hf.weights_in(folder), hf.weights_in(plain) | values)
