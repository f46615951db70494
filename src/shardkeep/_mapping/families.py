"""The tables that relate Megatron's GPT to Hugging Face's models. A new family is a row of `FAMILIES`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

#: The name under which Megatron stores one cell of a `ShardedObject`.
OBJECT_KEY = re.compile(r".+/shard_[0-9.]*_[0-9.]*\Z", re.DOTALL)


@dataclass(frozen=True)
class Family:
    """A Hugging Face model type.

    `always` and `optional` name features of `FEATURE_ARGS`. `defaults` are for keys that a config omits, and `neutral`
    amends `NEUTRAL_CONFIG`. `keys` has the config's names for the sizes of `Experts`, the first of which is written.
    `renames` turns the names of `WEIGHTS` into this family's.
    """

    model_type: str
    architecture: str
    always: frozenset[str] = frozenset()
    optional: frozenset[str] = frozenset()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    neutral: Mapping[str, tuple[Any, ...] | None] = field(default_factory=dict)
    keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)

    def expresses(self, features: frozenset[str]) -> bool:
        return self.always <= features <= self.always | self.optional


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
_EXPERT_KEYS = {"chosen": ("num_experts_per_tok",), "ffn": ("moe_intermediate_size",)}

#: Where several families fit a Megatron model, the first is taken.
FAMILIES = [
    Family("llama", "LlamaForCausalLM", optional=frozenset({"bias"}), defaults={"max_position_embeddings": 2048}),
    Family(
        "mistral",
        "MistralForCausalLM",
        optional=frozenset({"window"}),
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    Family("qwen2", "Qwen2ForCausalLM", always=frozenset({"qkv_bias"}), defaults=_QWEN),
    Family("qwen3", "Qwen3ForCausalLM", always=frozenset({"qk_norm"}), defaults=_QWEN | {"head_dim": 128}),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        always=frozenset({"experts"}),
        optional=frozenset({"window"}),
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        keys=_EXPERT_KEYS | {"count": ("num_local_experts", "num_experts"), "ffn": ("intermediate_size",)},
        renames={
            "mlp.gate.": "block_sparse_moe.gate.",
            "mlp.experts.{expert}.gate_proj.": "block_sparse_moe.experts.{expert}.w1.",
            "mlp.experts.{expert}.up_proj.": "block_sparse_moe.experts.{expert}.w3.",
            "mlp.experts.{expert}.down_proj.": "block_sparse_moe.experts.{expert}.w2.",
        },
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        always=frozenset({"experts", "qk_norm"}),
        optional=frozenset({"pre_softmax", "dense_first", "dense_anywhere"}),
        defaults=_QWEN | {"num_key_value_heads": 4},
        keys=_EXPERT_KEYS | {"count": ("num_experts", "num_local_experts")},
    ),
    Family(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        always=frozenset({"experts", "sigmoid", "shared", "latent"}),
        optional=frozenset({"q_rank", "full_q", "dense_first", "router_scale", "router_groups"}),
        defaults={"max_position_embeddings": 4096, "q_lora_rank": 1536, "norm_topk_prob": True},
        neutral={
            "auto_map": None,  # its makers' own code computes what transformers does
            "rope_interleave": (True,),
            "scoring_func": ("sigmoid",),
            "topk_method": ("noaux_tc",),
            "moe_layer_freq": (1,),
        },
        keys=_EXPERT_KEYS | {"count": ("n_routed_experts", "num_local_experts")},
    ),
]

#: The features that one of Megatron's arguments turns on.
SWITCHES = {"bias": "add_bias_linear", "qkv_bias": "add_qkv_bias", "qk_norm": "qk_layernorm", "window": "window_size"}
#: Megatron's arguments for each feature.
FEATURE_ARGS = SWITCHES | {
    "experts": "num_experts",
    "pre_softmax": "moe_router_pre_softmax",
    "sigmoid": "moe_router_score_function='sigmoid'",
    "shared": "moe_shared_expert_intermediate_size",
    "router_scale": "moe_router_topk_scaling_factor",
    "router_groups": "moe_router_group_topk",
    "dense_first": "moe_layer_freq",
    "dense_anywhere": "moe_layer_freq",
    "latent": "multi_latent_attention",
    "q_rank": "q_lora_rank",
    "full_q": "q_lora_rank=None",
}


class Weight(NamedTuple):
    """A Megatron tensor, and the Hugging Face tensors whose rows it holds.

    Sizes are attributes of `Architecture`. The rows form `blocks` blocks, and each block has a share of every part.
    A part with `{expert}` in its name exists for each expert, and Megatron stacks those.
    """

    megatron: str
    parts: dict[str, str]  # Hugging Face's name: its rows
    columns: str | None = None
    blocks: str | None = None
    when: tuple[str, ...] = ()  # present in a layer with any of these features, or always
    unless: tuple[str, ...] = ()
    alias: str | None = None  # its name under the local layer spec, if that is not Transformer Engine's
    dtype: str | None = None  # that Megatron keeps it in, whatever the model's

    @property
    def of_experts(self) -> bool:
        return self.megatron.startswith(EXPERTS)


EXPERTS = "mlp.experts.experts."


def _qkv(kind: str) -> dict[str, str]:
    return {f"self_attn.{name}_proj.{kind}": "q_rows" if name == "q" else "kv_rows" for name in "qkv"}


def _gate_and_up(kind: str, module: str = "mlp", rows: str = "ffn") -> dict[str, str]:
    return {f"{module}.{name}_proj.{kind}": rows for name in ("gate", "up")}


def _latent(megatron: str, name: str, rows: str, columns: str | None = None, when: str = "latent") -> Weight:
    """A projection of latent attention. With no `columns`, it is the norm before one."""
    parts, linear = {f"self_attn.{name}.weight": rows}, f"self_attention.linear_{megatron}_proj"
    if columns:
        return Weight(f"{linear}.weight", parts, columns, when=(when,))
    alias = f"self_attention.{megatron.removesuffix('_up')}_layernorm.weight"
    return Weight(f"{linear}.layer_norm_weight", parts, when=(when,), alias=alias)


EMBEDDING = Weight("embedding.word_embeddings.weight", {"model.embed_tokens.weight": "vocabulary"}, "hidden")
FINAL_NORM = Weight("decoder.final_layernorm.weight", {"model.norm.weight": "hidden"})
HEAD = Weight("output_layer.weight", {"lm_head.weight": "vocabulary"}, "hidden")

_INPUT_NORM, _MLP_NORM = {"input_layernorm.weight": "hidden"}, {"post_attention_layernorm.weight": "hidden"}
_FUSED_NORM, _OWN_NORM = "mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"
_EXPERT, _SHARED = "mlp.experts.{expert}", "mlp.shared_experts"
#: The weights of each layer: below `decoder.layers` in Megatron, and `model.layers.<i>` in Hugging Face.
WEIGHTS = [
    Weight("self_attention.linear_qkv.layer_norm_weight", _INPUT_NORM, unless=("latent",)),
    Weight("self_attention.linear_qkv.weight", _qkv("weight"), "hidden", blocks="groups", unless=("latent",)),
    Weight("self_attention.linear_qkv.bias", _qkv("bias"), blocks="groups", when=("bias", "qkv_bias")),
    Weight("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": "head_size"}, when=("qk_norm",)),
    Weight("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": "head_size"}, when=("qk_norm",)),
    Weight("input_layernorm.weight", _INPUT_NORM, when=("latent",)),
    _latent("q", "q_proj", "latent.q_rows", "hidden", "full_q"),
    _latent("q_down", "q_a_proj", "latent.q_rank", "hidden", "q_rank"),
    _latent("q_up", "q_a_layernorm", "latent.q_rank", when="q_rank"),
    _latent("q_up", "q_b_proj", "latent.q_rows", "latent.q_rank", "q_rank"),
    _latent("kv_down", "kv_a_proj_with_mqa", "latent.down_rows", "hidden"),
    _latent("kv_up", "kv_a_layernorm", "latent.kv_rank"),
    _latent("kv_up", "kv_b_proj", "latent.up_rows", "latent.kv_rank"),
    Weight("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": "hidden"}, "q_rows"),
    Weight("self_attention.linear_proj.bias", {"self_attn.o_proj.bias": "hidden"}, when=("bias",)),
    Weight(_FUSED_NORM, _MLP_NORM, unless=("latent", "experts")),
    Weight(_FUSED_NORM, _MLP_NORM, when=("latent",), unless=("experts",), alias=_OWN_NORM),
    Weight(_OWN_NORM, _MLP_NORM, when=("experts",), unless=("latent",), alias=_FUSED_NORM),
    Weight(_OWN_NORM, _MLP_NORM, when=("sigmoid",)),
    Weight("mlp.linear_fc1.weight", _gate_and_up("weight"), "hidden", unless=("experts",)),
    Weight("mlp.linear_fc1.bias", _gate_and_up("bias"), when=("bias",)),
    Weight("mlp.linear_fc2.weight", {"mlp.down_proj.weight": "hidden"}, "ffn", unless=("experts",)),
    Weight("mlp.linear_fc2.bias", {"mlp.down_proj.bias": "hidden"}, when=("bias",)),
    Weight("mlp.router.weight", {"mlp.gate.weight": "experts.count"}, "hidden", when=("experts",)),
    Weight(
        "mlp.router.expert_bias",
        {"mlp.gate.e_score_correction_bias": "experts.count"},
        when=("sigmoid",),
        dtype="float32",
    ),
    Weight(f"{EXPERTS}linear_fc1.weight", _gate_and_up("weight", _EXPERT, "experts.ffn"), "hidden", when=("experts",)),
    Weight(f"{EXPERTS}linear_fc2.weight", {f"{_EXPERT}.down_proj.weight": "hidden"}, "experts.ffn", when=("experts",)),
    Weight(
        f"{_SHARED}.linear_fc1.weight",
        _gate_and_up("weight", _SHARED, "experts.shared_ffn"),
        "hidden",
        when=("shared",),
    ),
    Weight(
        f"{_SHARED}.linear_fc2.weight",
        {f"{_SHARED}.down_proj.weight": "hidden"},
        "experts.shared_ffn",
        when=("shared",),
    ),
]

#: Arguments that must have this value. Megatron's default for each is different.
REQUIRED_ARGS: dict[str, Any] = {"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope"}

#: Arguments that change what the model computes in a way that no family has, and the values at which they do not.
#: Absent and None are harmless too.
NEUTRAL_ARGS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        [
            "apply_layernorm_1p", "layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm",
            "openai_gelu", "squared_relu", "quick_geglu", "glu_linear_offset", "rotary_interleaved", "no_rope_freq",
            "mrope_section", "mtp_num_layers", "qk_l2_norm", "moe_shared_expert_gate", "moe_apply_probs_on_input",
            "moe_latent_size", "moe_use_legacy_grouped_gemm", "moe_mlp_glu_interleave_size",
            "moe_shared_expert_glu_interleave_size", "moe_router_topk_limited_devices",
            "attention_output_gate", "experimental_attention_variant", "linear_attention_type", "window_attn_skip_freq",
            "is_hybrid_model", "hybrid_override_pattern", "hybrid_layer_pattern", "hybrid_attention_ratio",
            "hybrid_mlp_ratio", "heterogeneous_layers_config_path", "heterogeneous_layers_config_encoded_json",
            "retro_add_retriever", "use_mup", "spec",
        ],
        (False,),
    ),
    **dict.fromkeys(["activation_func_clamp_value", "softmax_scale"], ()),
    "rotary_percent": (1.0,),
    "softmax_type": ("vanilla",),
    "rope_type": ("rope",),
}  # fmt: skip

#: Those of the above that latent attention has a meaning for. Its family's prediction layers are no part of the model.
LATENT_ARGS = ("rope_type", "mtp_num_layers")

#: As `NEUTRAL_ARGS`, for config.json.
NEUTRAL_CONFIG: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["quantization_config", "auto_map"], ({},)),
    **dict.fromkeys(["use_sliding_window", "rope_interleaved"], (False,)),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1.0,),
    "is_causal": (True,),
}

#: Megatron's `use_rope_scaling` is Llama 3's, with these fixed.
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
