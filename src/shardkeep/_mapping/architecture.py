"""What a GPT computes, read from and written as Megatron's arguments or Hugging Face's config.json."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardkeep._errors import StateError, some
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._mapping.families import (
    FAMILIES,
    FEATURE_ARGS,
    LLAMA3_ROPE,
    NEUTRAL_ARGS,
    NEUTRAL_CONFIG,
    REQUIRED_ARGS,
    Family,
)
from shardkeep._mapping.model_config import Config

VOCABULARY_MULTIPLE = 128


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    ffn: int
    heads: int
    groups: int
    head_size: int
    vocabulary: int
    positions: int
    epsilon: float
    rope_base: float
    rope_scaling: tuple[str, float] | None  # "llama3" or "linear", and the factor
    tied: bool
    features: frozenset[str]
    window: int | None  # the tokens that one attends to, itself included

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise StateError(f"The {self.heads} attention heads do not divide into {self.groups} key-value groups.")

    @property
    def q_rows(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_rows(self) -> int:
        return self.groups * self.head_size

    @property
    def padded_vocabulary(self) -> int:
        return self.vocabulary + -self.vocabulary % VOCABULARY_MULTIPLE


def family_of(config: Mapping[str, Any]) -> Family | None:
    return next((family for family in FAMILIES if family.model_type == config.get("model_type")), None)


def from_config(config: Mapping[str, Any], where: str) -> Architecture:
    family = family_of(config)
    if family is None:
        raise StateError(
            f"{where} has the model_type {config.get('model_type')!r:.80}, which has no mapping to Megatron. "
            f"These have: {', '.join(each.model_type for each in FAMILIES)}."
        )
    given = Config({**family.defaults, **config}, where)
    refused = given.unusual(NEUTRAL_CONFIG | {"architectures": ([family.architecture], [])})
    kinds = config.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        refused.append("layer_types other than 'full_attention'")
    features = set(family.always)
    biases = given.flag("attention_bias"), given.flag("mlp_bias")
    if all(biases) and "bias" in family.optional:
        features.add("bias")
    elif any(biases) and "qkv_bias" not in features:
        refused.append(f"attention_bias={biases[0]} with mlp_bias={biases[1]}")
    window = given.count("sliding_window") if "window" in family.optional and given.has("sliding_window") else None
    base, scaling = _rope_of_config(given, refused)
    if refused:
        raise StateError(f"Megatron's GPT cannot express what {where} has: {some(refused)}.")
    hidden, heads = given.count("hidden_size"), given.count("num_attention_heads")
    return Architecture(
        layers=given.count("num_hidden_layers"),
        hidden=hidden,
        ffn=given.count("intermediate_size"),
        heads=heads,
        groups=given.count("num_key_value_heads", default=heads),
        head_size=given.count("head_dim", default=hidden // heads),
        vocabulary=given.count("vocab_size"),
        positions=given.count("max_position_embeddings"),
        epsilon=given.number("rms_norm_eps", default=1e-6),
        rope_base=base,
        rope_scaling=scaling,
        tied=given.flag("tie_word_embeddings"),
        features=frozenset(features | ({"window"} if window else set())),
        window=window,
    )


def _rope_of_config(given: Config, refused: list[str]) -> tuple[float, tuple[str, float] | None]:
    """Return RoPE's base and scaling. transformers 5 has `rope_parameters` for `rope_theta` and `rope_scaling`."""
    name = "rope_scaling" if given.values.get("rope_scaling") else "rope_parameters"
    values = given.values.get(name) or {}
    if not isinstance(values, dict):
        raise given.wrong(name, "an object or null")
    rope = Config(values, f"{name} of {given.where}")
    base = rope.number("rope_theta", default=given.number("rope_theta", default=10000))
    kind = values.get("rope_type", values.get("type", "default"))
    fixed = {"partial_rotary_factor": 1.0} | (LLAMA3_ROPE if kind == "llama3" else {})
    refused += [f"{name}.{each}" for each in rope.unusual({key: (value,) for key, value in fixed.items()})]
    if kind == "llama3":
        refused += [f"{name} without {key}" for key in LLAMA3_ROPE if not rope.has(key)]
    if kind not in ("default", "llama3", "linear"):
        refused.append(f"{name} of the type {kind!r:.80}")
    refused += [f"{name}.{key}" for key, value in values.items() if isinstance(value, dict)]
    return base, (kind, rope.number("factor")) if kind in ("llama3", "linear") else None


def to_config(model: Architecture, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config.json. `saved`, the checkpoint's own config if any, picks the family and has the token ids."""
    fitting = [family for family in (family_of(saved), *FAMILIES) if family and family.expresses(model.features)]
    if not fitting:
        names = " with ".join(sorted(FEATURE_ARGS[feature] for feature in model.features))
        raise StateError(f"None of {', '.join(each.model_type for each in FAMILIES)} can express {names}.")
    family, scaling = fitting[0], None
    if model.rope_scaling:
        kind, factor = model.rope_scaling
        scaling = {"rope_type": kind, "factor": factor} | (LLAMA3_ROPE if kind == "llama3" else {})
    # Left out, these would be the family's defaults, which are for another tokenizer.
    config = {name: saved.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")} | {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.groups,
        "head_dim": model.head_size,
        "vocab_size": model.vocabulary,
        "max_position_embeddings": model.positions,
        "hidden_act": "silu",
        "rms_norm_eps": model.epsilon,
        "rope_theta": model.rope_base,
        "rope_scaling": scaling,
        "tie_word_embeddings": model.tied,
    }
    if "bias" in family.optional:
        config |= dict.fromkeys(["attention_bias", "mlp_bias"], "bias" in model.features)
    if "window" in family.optional:
        config["sliding_window"] = model.window
    return config


def from_args(given: Config, vocabulary: int) -> Architecture:
    values = dict(given.values)
    if values.get("use_rotary_position_embeddings"):
        values["position_embedding_type"] = "rope"
    refused = [f"{name}={values.get(name)!r:.80}" for name, only in REQUIRED_ARGS.items() if values.get(name) != only]
    refused += given.unusual(NEUTRAL_ARGS)
    features = {feature for feature, name in FEATURE_ARGS.items() if values.get(name)}
    if "bias" in features:
        features.discard("qkv_bias")
    window = None
    match values.get("window_size"):
        case None:
            pass
        case [-1, 0]:
            features.discard("window")
        case [int(before), 0] if before >= 0:
            window = before + 1
        case other:
            refused.append(f"window_size={other!r:.80}")
    scalings = []
    if given.flag("use_rope_scaling"):
        scalings.append(("llama3", given.number("rope_scaling_factor", default=8)))
    if given.has("rotary_seq_len_interpolation_factor"):
        scalings.append(("linear", given.number("rotary_seq_len_interpolation_factor")))
    if len(scalings) > 1:
        refused.append("use_rope_scaling with rotary_seq_len_interpolation_factor")
    if refused:
        families = ", ".join(family.model_type for family in FAMILIES)
        raise StateError(f"None of {families} can express what {given.where} have: {some(refused)}.")
    hidden, heads = given.count("hidden_size"), given.count("num_attention_heads")
    grouped = given.flag("group_query_attention", default=given.has("num_query_groups"))
    return Architecture(
        layers=given.count("num_layers", "encoder_num_layers"),
        hidden=hidden,
        ffn=given.count("ffn_hidden_size"),
        heads=heads,
        groups=given.count("num_query_groups") if grouped else heads,
        head_size=given.count("kv_channels", default=hidden // heads),
        vocabulary=vocabulary,
        positions=given.count("max_position_embeddings", "seq_length"),
        epsilon=given.number("norm_epsilon", "layernorm_epsilon"),
        rope_base=given.number("rotary_base", default=10000),
        rope_scaling=scalings[0] if scalings else None,
        tied=not given.flag("untie_embeddings_and_output_weights"),
        features=frozenset(features),
        window=window,
    )


def unrestored_flags(args: argparse.Namespace) -> tuple[str, ...]:
    """Return the flags that `--use-checkpoint-args` does not restore. Without them, Megatron builds another model."""
    flags = [f"--norm-epsilon {args.norm_epsilon}"] + ["--qk-layernorm"] * args.qk_layernorm
    if args.use_rope_scaling:
        flags += ["--use-rope-scaling", f"--rope-scaling-factor {args.rope_scaling_factor}"]
    if args.rotary_seq_len_interpolation_factor:
        flags.append(f"--rotary-seq-len-interpolation-factor {args.rotary_seq_len_interpolation_factor:g}")
    if args.window_size:
        flags.append("--window-size {},{}".format(*args.window_size))
    return tuple(" ".join(flags).split())


def to_args(model: Architecture, dtype: str) -> argparse.Namespace:
    """Return Megatron's arguments for a model. Those that were renamed between versions are set under both names."""
    kind, factor = model.rope_scaling or ("", 8.0)
    return argparse.Namespace(
        **REQUIRED_ARGS,
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.heads,
        group_query_attention=model.groups != model.heads,
        num_query_groups=model.groups,
        kv_channels=model.head_size,
        vocab_size=model.vocabulary,
        padded_vocab_size=model.padded_vocabulary,
        make_vocab_size_divisible_by=VOCABULARY_MULTIPLE,
        max_position_embeddings=model.positions,
        add_position_embedding=True,
        norm_epsilon=model.epsilon,
        layernorm_epsilon=model.epsilon,
        apply_layernorm_1p=False,
        layernorm_zero_centered_gamma=False,
        rotary_base=model.rope_base if model.rope_base % 1 else int(model.rope_base),
        rotary_percent=1.0,
        rotary_interleaved=False,
        use_rope_scaling=kind == "llama3",
        rope_scaling_factor=factor if kind == "llama3" else 8.0,
        rotary_seq_len_interpolation_factor=factor if kind == "linear" else None,
        untie_embeddings_and_output_weights=not model.tied,
        add_bias_linear="bias" in model.features,
        add_qkv_bias="qkv_bias" in model.features,
        qk_layernorm="qk_norm" in model.features,
        window_size=(model.window - 1, 0) if model.window else None,
        params_dtype=DTYPES[dtype],
        bf16=dtype == "bfloat16",
        fp16=dtype == "float16",
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1,
        ckpt_format="torch_dist",
    )
