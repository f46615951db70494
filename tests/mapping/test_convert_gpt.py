"""Megatron's GPT to Hugging Face and back, checked against transformers and Megatron Core."""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from folders import TESTS
from ranks import run_ranks
from safetensors.torch import load_file

import shardkeep as sk
from shardkeep.megatron import dist_checkpointing as dc

FIXTURES = TESTS / "fixtures" / "megatron"
SIZES = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 16384, "tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 16}),
    "qwen2": ("qwen2", {"rms_norm_eps": 1e-3}),
    "qwen3": ("qwen3", {"head_dim": 16}),
}
TOKENS = torch.randint(100, (2, 12), generator=torch.Generator().manual_seed(0))


def tensors_in(directory):
    return {name: tensor for file in directory.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


@torch.no_grad()
def logits_of(directory, tokens=TOKENS):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert not any(loading.values())
    return model(tokens).logits


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each of `MODELS`: `hf` as transformers saved it, and `megatron` converted from that."""
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    for name, (model_type, options) in MODELS.items():
        config = transformers.AutoConfig.for_model(model_type, **SIZES | options)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        model.save_pretrained(root / name / "hf")
        sk.convert(root / name / "hf", root / name / "megatron", to="megatron")
    return root


@pytest.mark.parametrize("name", ["gpt_tp2_pp2", "gpt_tp2_pp2_singleton"])
def test_transformers_gives_megatrons_logits(name, tmp_path):
    forward = load_file(FIXTURES / name / "forward.safetensors")
    sk.convert(FIXTURES / name / "checkpoint", tmp_path / "hf", to="hf", max_shard_size="200KB")
    logits = logits_of(tmp_path / "hf", forward["input_ids"])
    torch.testing.assert_close(logits, forward["logits"][..., :120], rtol=0, atol=1e-4)
    sk.convert(FIXTURES / name / "checkpoint", tmp_path / "ours", to="shardkeep")
    sk.convert(tmp_path / "ours", tmp_path / "again", to="hf")
    assert_same_bits(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "hf"))


@pytest.mark.parametrize("name", MODELS)
def test_each_family_comes_back_bit_equal_with_its_config_or_from_the_args_alone(name, models, tmp_path):
    original = models / name / "hf"
    sk.convert(models / name / "megatron", tmp_path / "back", to="hf")
    assert_same_bits(tensors_in(tmp_path / "back"), tensors_in(original))
    for file in ("config.json", "generation_config.json"):
        assert (tmp_path / "back" / file).read_bytes() == (original / file).read_bytes()
    shutil.copytree(models / name / "megatron", tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer"))
    sk.convert(tmp_path / "bare", tmp_path / "rebuilt", to="hf")
    assert json.loads((tmp_path / "rebuilt/config.json").read_text())["model_type"] == MODELS[name][0]
    assert torch.equal(logits_of(tmp_path / "rebuilt"), logits_of(original))


def test_an_export_is_a_run_that_megatrons_load_flag_finds_also_once_it_is_copied(models, tmp_path):
    report = sk.convert(models / "llama/hf", tmp_path / "out", to="megatron")
    assert report.flags[:2] == (
        "--norm-epsilon",
        str(transformers.AutoConfig.from_pretrained(models / "llama/hf").rms_norm_eps),
    )
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    shutil.move(tmp_path / "out", tmp_path / "moved")
    for root in tmp_path / "copy", tmp_path / "moved":
        assert (root / "latest_checkpointed_iteration.txt").read_text() == "release"
        assert sk.inspect(root / "release").format == "megatron"


def run_in_megatron(directory):
    """The logits of a `GPTModel` that is built from a checkpoint's args and loaded from it."""
    from megatron.core import dist_checkpointing
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    args = dist_checkpointing.load_common_state_dict(str(directory))["args"]
    shared = ["num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"]
    shared += ["normalization", "layernorm_epsilon", "add_bias_linear", "add_qkv_bias", "qk_layernorm", "window_size"]
    config = TransformerConfig(
        **{name: getattr(args, name) for name in shared},
        gated_linear_unit=args.swiglu,
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=args.normalization, qk_layernorm=args.qk_layernorm),
        args.padded_vocab_size,
        args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
    ).eval()
    state = dist_checkpointing.load({"model": model.sharded_state_dict()}, str(directory), strict="raise_all")
    model.load_state_dict(state["model"])
    with torch.no_grad():
        return model(TOKENS, torch.arange(TOKENS.shape[1]).expand_as(TOKENS), None).clone()  # less its attributes


@pytest.mark.skipif(not importlib.util.find_spec("megatron.core"), reason="needs Megatron Core")
def test_megatron_core_loads_our_exports_and_gives_the_logits_of_transformers(models, tmp_path):
    fixture = FIXTURES / "gpt_tp2_pp2"
    sk.convert(fixture / "checkpoint", tmp_path / "ours", to="shardkeep")
    sk.convert(tmp_path / "ours", tmp_path / "megatron", to="megatron")

    def rank(rank):
        import megatron_cpu  # noqa: F401
        from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
        from megatron.core.dist_checkpointing.mapping import ShardedObject
        from megatron.core.enums import ModelType

        parallel_state.initialize_model_parallel()
        tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()  # only dropout uses it
        torch.ones = lambda *args, real=torch.ones, device=None, **options: real(*args, **options)  # for masks
        torch.compiler.set_stance("force_eager")  # compiling its fused functions would take most of the time
        found = []
        for directory in map(str, (fixture / "checkpoint", tmp_path / "megatron")):
            rng = {"rng": ShardedObject("rng_state", None, (2, 2), (1, 0))}
            state = dist_checkpointing.load(rng, directory, validate_access_integrity=False)
            assert state["args"].model_type is ModelType.encoder_or_decoder
            found.append({key: repr(value) for key, value in state.items()})
        assert found[0] == found[1]
        plain = dist_checkpointing.load_plain_tensors(str(tmp_path / "megatron"))
        tensors = {key: value for key, value in plain.items() if isinstance(value, torch.Tensor)}
        assert_same_bits(tensors, load_file(fixture / "expected.safetensors"))
        return {name: run_in_megatron(models / name / "megatron") for name in MODELS}

    for name, logits in run_ranks(1, rank)[0].items():
        expected = logits_of(models / name / "hf")
        torch.testing.assert_close(logits[..., :100], expected, rtol=0, atol=1e-4, msg=lambda m, n=name: f"{n}: {m}")


def test_smollm2_goes_to_megatron_and_back_bit_equal(tmp_path):
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        original = Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "merges.txt"]))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    sk.convert(original, tmp_path / "megatron", to="megatron")
    sk.convert(tmp_path / "megatron", tmp_path / "back", to="hf")
    assert_same_bits(tensors_in(tmp_path / "back"), load_file(original / "model.safetensors"))
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "merges.txt"):
        assert (tmp_path / "back" / file).read_bytes() == (original / file).read_bytes()
    shutil.rmtree(tmp_path)


def test_a_model_that_we_saved_exports_to_both(models, tmp_path):
    original = models / "llama" / "hf"
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    sk.save({"model": model, "step": 3}, tmp_path / "src", files={"config.json": original / "config.json"})
    sk.convert(tmp_path / "src", tmp_path / "megatron", to="megatron")
    for source in ("src", "megatron"):
        sk.convert(tmp_path / source, tmp_path / f"{source}-hf", to="hf")
        assert_same_bits(tensors_in(tmp_path / f"{source}-hf"), tensors_in(original))


@pytest.fixture(scope="module")
def gpt():
    return sk.read(FIXTURES / "gpt_tp2_pp2" / "checkpoint")


def export(gpt, directory, args=None, entries=None):
    """The config of the fixture's export, with some of its args and entries changed. `...` removes one."""
    args = {name: value for name, value in (vars(gpt["args"]) | (args or {})).items() if value is not ...}
    state = gpt | {"args": argparse.Namespace(**args)} | (entries or {})
    sk.save({name: value for name, value in state.items() if value is not ...}, directory / "src")
    sk.convert(directory / "src", directory / "hf", to="hf")
    return json.loads((directory / "hf/config.json").read_text())


def test_a_gpt_saved_through_megatrons_api_exports_as_its_torch_dist_does(gpt, tmp_path):
    original = FIXTURES / "gpt_tp2_pp2" / "checkpoint"
    state = dc.load_common_state_dict(original) | {"model": dc.serialization.load_sharded_metadata(original)}
    for key, shard in state["model"].items():
        shard.data = gpt[key]
    (tmp_path / "saved").mkdir()
    dc.save(state, tmp_path / "saved")
    for name, source in [("ours", tmp_path / "saved"), ("theirs", original)]:
        sk.convert(source, tmp_path / name, to="hf")
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "theirs" / file).read_bytes()


def test_args_of_other_versions_and_an_unknown_vocabulary(gpt, tmp_path, caplog):
    args = {"norm_epsilon": ..., "layernorm_epsilon": 3e-4, "rotary_base": ..., "vocab_size": None}
    args |= {"position_embedding_type": ..., "use_rotary_position_embeddings": True}
    config = export(gpt, tmp_path, args, {"optimizer.state.exp_avg.output_layer.weight": torch.ones(2)})
    assert (config["rms_norm_eps"], config["rope_theta"], config["vocab_size"]) == (3e-4, 10000, 128)
    assert "padding" in caplog.text


@pytest.mark.parametrize(
    ("args", "entries", "message"),
    [
        ({"normalization": "LayerNorm", "swiglu": False}, {}, "normalization='LayerNorm', swiglu=False"),
        ({"position_embedding_type": "learned_absolute"}, {}, "position_embedding_type='learned_absolute'"),
        ({"num_experts": 8}, {}, "'decoder.layers.mlp.router.weight' is missing"),
        ({"num_experts": 8, "add_qkv_bias": True}, {}, "add_qkv_bias with num_experts"),
        ({"rotary_percent": 0.5, "rotary_interleaved": True}, {}, "rotary_interleaved=True, rotary_percent=0.5"),
        ({"layernorm_zero_centered_gamma": True}, {}, "layernorm_zero_centered_gamma=True"),
        ({"window_size": (4, 4)}, {}, r"window_size=\(4, 4\)"),
        ({"qk_layernorm": True, "add_qkv_bias": True}, {}, "add_qkv_bias with qk_layernorm"),
        ({"qk_layernorm": True}, {}, "q_layernorm.weight' is missing"),
        ({"ffn_hidden_size": 40}, {}, r"linear_fc1.weight' has the shape \[4, 160, 64\]"),
        ({"vocab_size": 129}, {}, "129 tokens"),
        ({"untie_embeddings_and_output_weights": False}, {}, "no place.*'output_layer.weight'"),
        ({}, {"decoder.layers.adapter.weight": torch.ones(1)}, "no place.*'decoder.layers.adapter.weight'"),
        ({}, {"args": ...}, "no 'args'"),
    ],
)
def test_a_megatron_model_that_no_family_expresses_is_refused_by_name(args, entries, message, gpt, tmp_path):
    with pytest.raises(sk.StateError, match=message):
        export(gpt, tmp_path, args, entries)
    assert os.listdir(tmp_path) == ["src"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type 'gemma'"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling of the type 'yarn'"),
        ({"rope_parameters": LLAMA3 | {"high_freq_factor": 2}}, "high_freq_factor=2"),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"tie_word_embeddings": True}, "'lm_head.weight' and 'model.embed_tokens.weight' differ"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings in .* must be true or false"),
        ({"rope_parameters": None, "rope_theta": None}, "rope_theta in .* must be a number"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta in .* must be a number"),
        ({"rms_norm_eps": None}, "rms_norm_eps in .* must be a number"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 1}, "no place.*'model.layers.1."),
        ({"num_key_value_heads": 3}, "do not divide"),
    ],
)
def test_a_config_that_megatron_cannot_express_is_refused_by_name(changes, message, models, tmp_path):
    config = shutil.copytree(models / "qwen3" / "hf", tmp_path / "hf") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(sk.StateError, match=message):
        sk.convert(tmp_path / "hf", tmp_path / "megatron", to="megatron")
    assert os.listdir(tmp_path) == ["hf"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_is_read_and_exported_as_transformers_needs_it(encoding, models, tmp_path):
    config = shutil.copytree(models / "qwen2" / "hf", tmp_path / "hf") / "config.json"
    config.write_text(config.read_text(), encoding, newline="\r\n")
    sk.convert(tmp_path / "hf", tmp_path / "megatron", to="megatron")
    sk.convert(tmp_path / "megatron", tmp_path / "back", to="hf")
    assert torch.equal(logits_of(tmp_path / "back"), logits_of(models / "qwen2" / "hf"))
