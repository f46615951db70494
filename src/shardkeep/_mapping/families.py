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

    `always` and `optional` name features of `WEIGHTS`, or "window". `defaults` are for keys that a config omits.
    """

    model_type: str
    architecture: str
    always: frozenset[str] = frozenset()
    optional: frozenset[str] = frozenset()
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def expresses(self, features: frozenset[str]) -> bool:
        return self.always <= features <= self.always | self.optional


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768}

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
]

#: Megatron's argument for each feature.
FEATURE_ARGS = {
    "bias": "add_bias_linear",
    "qkv_bias": "add_qkv_bias",
    "qk_norm": "qk_layernorm",
    "window": "window_size",
}


class Weight(NamedTuple):
    """A Megatron tensor, and the Hugging Face tensors whose rows it holds.

    Sizes are attributes of `Architecture`. The rows form `blocks` blocks, and each block has a share of every part.
    """

    megatron: str
    parts: dict[str, str]  # Hugging Face's name: its rows
    columns: str | None = None
    blocks: str | None = None
    when: tuple[str, ...] = ()  # present with any of these features, or always


def _qkv(kind: str) -> dict[str, str]:
    return {f"self_attn.{name}_proj.{kind}": "q_rows" if name == "q" else "kv_rows" for name in "qkv"}


def _gate_and_up(kind: str) -> dict[str, str]:
    return {f"mlp.{name}_proj.{kind}": "ffn" for name in ("gate", "up")}


EMBEDDING = Weight("embedding.word_embeddings.weight", {"model.embed_tokens.weight": "vocabulary"}, "hidden")
FINAL_NORM = Weight("decoder.final_layernorm.weight", {"model.norm.weight": "hidden"})
HEAD = Weight("output_layer.weight", {"lm_head.weight": "vocabulary"}, "hidden")

#: The weights of each layer: below `decoder.layers` in Megatron, and `model.layers.<i>` in Hugging Face.
WEIGHTS = [
    Weight("self_attention.linear_qkv.layer_norm_weight", {"input_layernorm.weight": "hidden"}),
    Weight("self_attention.linear_qkv.weight", _qkv("weight"), "hidden", blocks="groups"),
    Weight("self_attention.linear_qkv.bias", _qkv("bias"), blocks="groups", when=("bias", "qkv_bias")),
    Weight("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": "head_size"}, when=("qk_norm",)),
    Weight("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": "head_size"}, when=("qk_norm",)),
    Weight("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": "hidden"}, "q_rows"),
    Weight("self_attention.linear_proj.bias", {"self_attn.o_proj.bias": "hidden"}, when=("bias",)),
    Weight("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": "hidden"}),
    Weight("mlp.linear_fc1.weight", _gate_and_up("weight"), "hidden"),
    Weight("mlp.linear_fc1.bias", _gate_and_up("bias"), when=("bias",)),
    Weight("mlp.linear_fc2.weight", {"mlp.down_proj.weight": "hidden"}, "ffn"),
    Weight("mlp.linear_fc2.bias", {"mlp.down_proj.bias": "hidden"}, when=("bias",)),
]

#: Megatron asks for an `_extra_state` object of each of these, in every layer.
LINEARS = ["self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"]

#: Arguments that must have this value. Megatron's default for each is different.
REQUIRED_ARGS: dict[str, Any] = {"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope"}

#: Arguments that change what the model computes in a way that no family has, and the values at which they do not.
#: Absent and None are harmless too.
NEUTRAL_ARGS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        [
            "apply_layernorm_1p", "layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm",
            "openai_gelu", "squared_relu", "quick_geglu", "glu_linear_offset", "rotary_interleaved", "no_rope_freq",
            "mrope_section", "multi_latent_attention", "mtp_num_layers", "num_experts", "num_moe_experts", "qk_l2_norm",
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

#: The same for config.json.
NEUTRAL_CONFIG: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["quantization_config", "auto_map"], ({},)),
    **dict.fromkeys(["use_sliding_window", "rope_interleaved"], (False,)),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1.0,),
    "is_causal": (True,),
}

#: Megatron's `use_rope_scaling` is Llama 3's, with these fixed.
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
