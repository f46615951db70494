"""Mixtral, Qwen3-MoE and DeepSeek-V3 between real Megatron Core and real transformers, by their logits."""

import argparse
import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import json
import shutil

import hf_models as hf
import pytest
import torch
import transformers
from megatron_ranks import with_megatron
from packaging.version import Version

import shardkeep as sk

SIZES = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "num_experts_per_tok": 4}
QWEN = {"num_experts": 12, "moe_intermediate_size": 20, "head_dim": 16}
DEEPSEEK = {"n_routed_experts": 12, "moe_intermediate_size": 20, "num_key_value_heads": 4, "first_k_dense_replace": 1}
DEEPSEEK |= {"kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 16, "v_head_dim": 10, "q_lora_rank": 14}
DEEPSEEK |= {"n_group": 4, "topk_group": 2, "n_shared_experts": 2, "max_position_embeddings": 163840}
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "rope_theta": 1e4}
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 12}),
    "qwen3-moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", QWEN | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "deepseek": ("deepseek_v3", DEEPSEEK | {"rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7}}),
    "deepseek-plain-yarn": ("deepseek_v3", DEEPSEEK | {"rope_parameters": YARN, "n_group": 1, "topk_group": 1}),
    "deepseek-small": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": None, "first_k_dense_replace": 0}),
}
TOKENS = torch.randint(100, (2, 12), generator=torch.Generator().manual_seed(0))
needs_megatron = pytest.mark.skipif(not importlib.util.find_spec("megatron.core"), reason="needs Megatron Core")


@torch.no_grad()
def logits_of(folder):
    return hf.opened(folder)(TOKENS).logits


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each of `MODELS`: `hf` as transformers saved it, and `megatron` converted from that."""
    root = tmp_path_factory.mktemp("models")
    for name, (model_type, options) in MODELS.items():
        config = transformers.AutoConfig.for_model(model_type, **SIZES | options)
        model = hf.randomized(transformers.AutoModelForCausalLM.from_config(config), 0)
        for weight in model.parameters():
            weight.data *= 3  # so that attention and routing are far from uniform
        model.save_pretrained(root / name / "hf")
        sk.convert(root / name / "hf", root / name / "megatron", to="megatron")
    return root


@pytest.mark.parametrize("name", MODELS)
def test_each_family_comes_back_bit_equal_with_its_config_or_from_the_args_alone(name, models, tmp_path):
    original = models / name / "hf"
    sk.convert(models / name / "megatron", tmp_path / "back", to="hf")
    assert not hf.differences(hf.weights_in(tmp_path / "back"), hf.weights_in(original))
    assert (tmp_path / "back/config.json").read_bytes() == (original / "config.json").read_bytes()
    shutil.copytree(models / name / "megatron", tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer"))
    sk.convert(tmp_path / "bare", tmp_path / "rebuilt", to="hf")
    assert torch.equal(logits_of(tmp_path / "rebuilt"), logits_of(original))


def build_in_megatron(args, **parallel):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils

    def attention(self, *given, k_channels=None, v_channels=None, real=DotProductAttention.__init__, **options):
        real(self, *given, **options)  # only Transformer Engine's needs to be told the sizes of latent attention

    DotProductAttention.__init__ = attention
    vars(moe_utils).setdefault("te_general_gemm", None)  # without Transformer Engine, 0.16 leaves this undefined
    multi_latent_attention.HAVE_TE &= isinstance(multi_latent_attention.TELinear, type)  # and takes a mock for it
    multi_latent_attention.QuantizedTensor = ()  # from 0.20 on, it is a mock too, and goes to isinstance
    kind = MLATransformerConfig if getattr(args, "multi_latent_attention", False) else TransformerConfig
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(kind) if hasattr(args, field.name)}
    given |= {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu, "use_cpu_initialization": True}
    config = kind(**given | parallel, num_moe_experts=args.num_experts, moe_token_dispatcher_type="allgather")
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, normalization="RMSNorm"),
        args.padded_vocab_size,
        args.max_position_embeddings,
        position_embedding_type="rope",
        rotary_base=args.rotary_base,
    ).eval()


@needs_megatron
@pytest.mark.parametrize("ranks", [1, 2])
def test_megatron_core_gives_the_logits_of_transformers_in_both_directions(ranks, models, tmp_path):
    """Megatron loads our export at any expert parallelism. It then changes every weight, and saves in its own way."""
    # Later releases build latent attention with no `q_lora_rank` only with Transformer Engine, and with a further norm.
    release = Version(importlib.metadata.version("megatron-core"))
    names = [name for name in MODELS if release < Version("0.19") or name != "deepseek-small"]

    def job(rank):
        import megatron_cpu
        from megatron.core import dist_checkpointing, parallel_state, tensor_parallel

        parallel_state.initialize_model_parallel(expert_model_parallel_size=ranks)
        tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()  # only dropout uses it
        if release < Version("0.21"):
            torch.cuda.current_device = lambda: "cpu"  # YaRN builds its tables there
        else:  # which needs a device's number elsewhere
            from megatron.core.models.common.embeddings import YarnRotaryEmbedding as Yarn

            Yarn.__init__ = functools.partialmethod(Yarn.__init__, use_cpu_initialization=True)
        positions, found = torch.arange(TOKENS.shape[1]).expand_as(TOKENS), {}
        for name in names:
            directory = str(models / name / "megatron")
            args = dist_checkpointing.load_common_state_dict(directory)["args"]
            model = build_in_megatron(args, expert_model_parallel_size=ranks)
            state = dist_checkpointing.load({"model": model.sharded_state_dict()}, directory, strict="raise_unexpected")
            model.load_state_dict(state["model"])
            with torch.no_grad():
                found[name] = model(TOKENS, positions, None).tolist()
                for tensor in (*model.parameters(), *(b for n, b in model.named_buffers() if "expert_bias" in n)):
                    tensor.copy_((5 * tensor).sin() / 2)
                found[f"{name} changed"] = model(TOKENS, positions, None).tolist()
            for apart in (False, True):
                (saved := tmp_path / f"{name}-{apart}").mkdir(exist_ok=True)
                sharded = model.sharded_state_dict(metadata={"singleton_local_shards": apart})
                with megatron_cpu.helper_processes():
                    dist_checkpointing.save({"model": sharded, "args": args}, str(saved))
        return found

    found = with_megatron(lambda run: run(ranks, job, deadline=160))[0]
    for name in names:
        expected = {name: logits_of(models / name / "hf")}
        for apart in (False, True):
            sk.convert(tmp_path / f"{name}-{apart}", exported := tmp_path / f"{name}-{apart}-hf", to="hf")
        assert not hf.differences(hf.weights_in(exported), hf.weights_in(tmp_path / f"{name}-False-hf"))
        for key, logits in (expected | {f"{name} changed": logits_of(exported)}).items():
            ours = torch.tensor(found[key])[..., :100]
            torch.testing.assert_close(ours, logits, rtol=0, atol=2e-4, msg=lambda text, key=key: f"{key}: {text}")


def edited(models, name, folder, **changes):
    config = shutil.copytree(models / name / "hf", folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


@pytest.mark.parametrize("name", ["mixtral", "deepseek"])
def test_a_live_models_fused_experts_give_the_same_megatron_checkpoint(name, models, tmp_path):
    original = models / name / "hf"
    sk.save({"model": hf.opened(original)}, tmp_path / "saved", files=sk.inspect(original).files)
    sk.convert(tmp_path / "saved", tmp_path / "megatron", to="megatron")
    assert sk.diff(tmp_path / "megatron", models / name / "megatron").ok


def test_deepseek_as_its_makers_publish_it_in_fp8_with_a_prediction_layer(models, tmp_path, caplog):
    source = edited(models, "deepseek", tmp_path / "plain", auto_map={"AutoModel": "modeling.Model"})
    further = {"model.layers.3.enorm.weight": torch.ones(32)}
    values = hf.quantize(hf.with_weights(source, tmp_path / "further", further), tmp_path / "fp8")
    sk.convert(tmp_path / "fp8", tmp_path / "megatron", to="megatron", dtype="bfloat16")
    assert "multi-token prediction" in caplog.text
    sk.convert(tmp_path / "megatron", tmp_path / "back", to="hf", dtype="bfloat16")
    weights = hf.weights_in(source) | values
    expected = {name: each if name.endswith("correction_bias") else each.bfloat16() for name, each in weights.items()}
    assert not hf.differences(hf.weights_in(tmp_path / "back"), expected)
    config = json.loads((tmp_path / "back/config.json").read_text())
    assert config["dtype"] == "bfloat16" and "quantization_config" not in config


def test_the_names_of_transformer_engines_layers_are_written_and_read(models, tmp_path):
    state = sk.read(models / "deepseek/megatron")
    local = [name for name in state if name.endswith(("q_layernorm.weight", "kv_layernorm.weight"))]
    local.append("decoder.layers.0.pre_mlp_layernorm.weight")
    assert "decoder.layers.2.self_attention.linear_q_up_proj.layer_norm_weight" in state
    sk.save({name: value for name, value in state.items() if name not in local}, tmp_path / "saved")
    sk.convert(tmp_path / "saved", tmp_path / "hf", to="hf")
    assert not hf.differences(hf.weights_in(tmp_path / "hf"), hf.weights_in(models / "deepseek/hf"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"topk_group": 1}, "4 experts a token from 1 groups"),
        ({"norm_topk_prob": False}, "norm_topk_prob=False"),
        ({"rope_interleave": False}, "rope_interleave=False"),
        ({"rope_parameters": YARN | {"attention_factor": 2}}, "attention_factor=2"),
        ({"n_routed_experts": 16}, r"gate.weight' has the shape \[12, 32\]"),
        ({"first_k_dense_replace": 2}, "'model.layers.1.mlp.gate_proj.weight' is missing"),
    ],
)
def test_a_config_that_megatron_would_compute_otherwise_is_refused(changes, message, models, tmp_path):
    with pytest.raises(sk.StateError, match=message):
        sk.convert(edited(models, "deepseek", tmp_path / "hf", **changes), tmp_path / "out", to="megatron")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mixtral", {"moe_router_pre_softmax": True}, "moe_router_pre_softmax with num_experts"),
        ("mixtral", {"moe_router_score_function": "sigmoid"}, "'sigmoid' with moe_router_enable_expert_bias=False"),
        ("mixtral", {"num_experts": 8}, r"router.weight' has the shape \[3, 12, 32\]"),
        ("qwen3-moe", {"moe_router_topk_scaling_factor": 2.0}, "moe_router_topk_scaling_factor"),
        ("deepseek", {"moe_shared_expert_gate": True}, "moe_shared_expert_gate=True"),
        ("deepseek", {"mscale_all_dim": 0.0}, "mscale=0.9 with mscale_all_dim=0"),
        ("deepseek", {"rope_type": "rope"}, "rope_type='rope' with mscale_all_dim=0.7"),
    ],
)
def test_args_that_transformers_would_compute_otherwise_are_refused(name, changes, message, models, tmp_path):
    state = sk.read(models / name / "megatron")
    sk.save(state | {"args": argparse.Namespace(**vars(state["args"]) | changes)}, tmp_path / "saved")
    with pytest.raises(sk.StateError, match=message):
        sk.convert(tmp_path / "saved", tmp_path / "out", to="hf")
