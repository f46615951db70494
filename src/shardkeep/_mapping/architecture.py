"""What a GPT computes, read from and written as Megatron's arguments or Hugging Face's config.json."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardkeep._errors import StateError, log, some
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._mapping import experts, latent_attention
from shardkeep._mapping.experts import Experts
from shardkeep._mapping.families import (
    FAMILIES,
    FEATURE_ARGS,
    LATENT_ARGS,
    LLAMA3_ROPE,
    NEUTRAL_ARGS,
    NEUTRAL_CONFIG,
    REQUIRED_ARGS,
    SWITCHES,
    Family,
)
from shardkeep._mapping.latent_attention import FIXED_YARN, INNER_EPSILON, Latent
from shardkeep._mapping.model_config import Config

VOCABULARY_MULTIPLE = 128
_MOST_LAYERS = 10_000
#: Arguments of experts and latent attention that `--use-checkpoint-args` does not restore.
_UNRESTORED = (
    "moe_router_num_groups", "moe_router_group_topk", "q_lora_rank", "kv_lora_rank", "qk_head_dim",
    "qk_pos_emb_head_dim", "v_head_dim", "rope_type", "rotary_scaling_factor", "mscale", "mscale_all_dim",
)  # fmt: skip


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
    experts: Experts | None = None
    latent: Latent | None = None

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise StateError(f"The {self.heads} attention heads do not divide into {self.groups} key-value groups.")

    @property
    def all_features(self) -> frozenset[str]:
        return self.features.union(*(part.features for part in (self.experts, self.latent) if part))

    def features_of(self, layer: int) -> frozenset[str]:
        is_dense = self.experts and not self.experts.layers[layer]
        return self.all_features - self.experts.features if self.experts and is_dense else self.all_features

    @property
    def is_uniform(self) -> bool:
        """Whether all layers are alike. Only then does Megatron stack them."""
        return not self.experts or all(self.experts.layers)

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
    neutral = {**NEUTRAL_CONFIG, "architectures": ([family.architecture], list[str]()), **family.neutral}
    refused = given.unusual({name: values for name, values in neutral.items() if values is not None})
    if "rms_norm_eps" in config and not given.has("rms_norm_eps"):
        raise given.wrong("rms_norm_eps", "a number above 0")
    kinds = config.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        refused.append("layer_types other than 'full_attention'")
    features = set(family.always & SWITCHES.keys())
    biases = given.flag("attention_bias"), given.flag("mlp_bias")
    if all(biases) and "bias" in family.optional:
        features.add("bias")
    elif any(biases) and "qkv_bias" not in features:
        refused.append(f"attention_bias={biases[0]} with mlp_bias={biases[1]}")
    window = given.count("sliding_window") if "window" in family.optional and given.has("sliding_window") else None
    is_latent, layers = "latent" in family.always, _layers(given, "num_hidden_layers")
    base, scaling, yarn = _rope_of_config(given, ("yarn",) if is_latent else ("llama3", "linear"), refused)
    latent = latent_attention.from_config(given, yarn, refused) if is_latent else None
    mixture = experts.from_config(given, family, layers, refused) if "experts" in family.always else None
    if refused := refused + (mixture.refused() if mixture else []):
        raise StateError(f"Megatron's GPT cannot express what {where} has: {some(refused)}.")
    hidden, heads = given.count("hidden_size"), given.count("num_attention_heads")
    return Architecture(
        layers=layers,
        hidden=hidden,
        ffn=given.count("intermediate_size"),
        heads=heads,
        groups=heads if latent else given.count("num_key_value_heads", default=heads),
        head_size=latent.value_size if latent else given.count("head_dim", default=hidden // heads),
        vocabulary=given.count("vocab_size"),
        positions=given.count("max_position_embeddings"),
        epsilon=given.number("rms_norm_eps", default=1e-6),
        rope_base=base,
        rope_scaling=scaling,
        tied=given.flag("tie_word_embeddings"),
        features=frozenset(features | ({"window"} if window else set())),
        window=window,
        experts=mixture,
        latent=latent,
    )


def _layers(given: Config, *names: str) -> int:
    if (layers := given.count(*names)) > _MOST_LAYERS:
        raise given.wrong(names[0], f"at most {_MOST_LAYERS}")
    return layers


def _rope_of_config(
    given: Config, kinds: tuple[str, ...], refused: list[str]
) -> tuple[float, tuple[str, float] | None, Config | None]:
    """Return RoPE's base, its scaling, and the settings of YaRN. `kinds` are the scalings that the family may have.

    transformers 5 has `rope_parameters` for `rope_theta` and `rope_scaling`.
    """
    name = "rope_scaling" if given.values.get("rope_scaling") else "rope_parameters"
    values = given.values.get(name) or {}
    if not isinstance(values, dict):
        raise given.wrong(name, "an object or null")
    rope = Config(values, f"{name} of {given.where}")
    stating = rope if "rope_theta" in values else given
    if "rope_theta" in stating.values and not stating.has("rope_theta"):  # transformers gives a null no default
        raise stating.wrong("rope_theta", "a number above 0")
    base = stating.number("rope_theta", default=10000)
    kind = values.get("rope_type", values.get("type", "default"))
    fixed = {"partial_rotary_factor": 1.0} | (LLAMA3_ROPE if kind == "llama3" else {})
    refused += [f"{name}.{each}" for each in rope.unusual({key: (value,) for key, value in fixed.items()})]
    if kind == "llama3":
        refused += [f"{name} without {key}" for key in LLAMA3_ROPE if not rope.has(key)]
    if kind not in ("default", *kinds):
        refused.append(f"{name} of the type {kind!r:.80}")
    refused += [f"{name}.{key}" for key, value in values.items() if isinstance(value, dict)]
    scaling = (kind, rope.number("factor")) if kind in ("llama3", "linear") else None
    return base, scaling, rope if kind == "yarn" else None


def to_config(model: Architecture, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config.json. `saved`, the checkpoint's own config if any, picks the family and has the token ids."""
    fitting = [family for family in (family_of(saved), *FAMILIES) if family and family.expresses(model.all_features)]
    if not fitting:
        names = " with ".join(sorted({FEATURE_ARGS[feature] for feature in model.all_features}))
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
    if model.experts:
        config |= experts.to_config(model.experts, family)
    if model.latent:
        del config["head_dim"]
        config |= latent_attention.to_config(model.latent)
    return config


def from_args(given: Config, vocabulary: int) -> Architecture:
    values = dict(given.values)
    if values.get("use_rotary_position_embeddings"):
        values["position_embedding_type"] = "rope"
    refused = [f"{name}={values.get(name)!r:.80}" for name, only in REQUIRED_ARGS.items() if values.get(name) != only]
    is_latent, layers = given.flag("multi_latent_attention"), _layers(given, "num_layers", "encoder_num_layers")
    refused += given.unusual(
        {name: each for name, each in NEUTRAL_ARGS.items() if not (is_latent and name in LATENT_ARGS)}
    )
    latent = latent_attention.from_args(given, refused) if is_latent else None
    has_experts = values.get("num_experts") or values.get("num_moe_experts")
    mixture = experts.from_args(given, layers, refused) if has_experts else None
    refused += mixture.refused() if mixture else []
    features = {feature for feature, name in SWITCHES.items() if values.get(name)} - ({"qk_norm"} if latent else set())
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
    if scalings and latent:
        refused.append("multi_latent_attention with another scaling of RoPE than YaRN")
    if refused:
        families = ", ".join(family.model_type for family in FAMILIES)
        raise StateError(f"None of {families} can express what {given.where} have: {some(refused)}.")
    hidden, heads = given.count("hidden_size"), given.count("num_attention_heads")
    grouped = given.flag("group_query_attention", default=given.has("num_query_groups"))
    return Architecture(
        layers=layers,
        hidden=hidden,
        ffn=given.count("ffn_hidden_size"),
        heads=heads,
        groups=given.count("num_query_groups") if grouped and not latent else heads,
        head_size=latent.value_size if latent else given.count("kv_channels", default=hidden // heads),
        vocabulary=vocabulary,
        positions=given.count("max_position_embeddings", "seq_length"),
        epsilon=given.number("norm_epsilon", "layernorm_epsilon"),
        rope_base=given.number("rotary_base", default=10000),
        rope_scaling=scalings[0] if scalings else None,
        tied=not given.flag("untie_embeddings_and_output_weights"),
        features=frozenset(features),
        window=window,
        experts=mixture,
        latent=latent,
    )


def warn_of_differences(model: Architecture) -> None:
    """Say where the two libraries differ for this model by less than is worth a refusal, or unless the user acts."""
    if model.latent and model.epsilon != INNER_EPSILON:
        log.warning(
            "The norms within latent attention have the epsilon %g in Megatron, and always %g in transformers.",
            model.epsilon,
            INNER_EPSILON,
        )
    yarn = model.latent.yarn._asdict() if model.latent and model.latent.yarn else FIXED_YARN
    if odd := [f"{name}={yarn[name]:g}" for name, usual in FIXED_YARN.items() if yarn[name] != usual]:
        log.warning("Megatron has no flag for %s. The training script must set that in its config.", some(odd))


def unrestored_flags(args: argparse.Namespace) -> tuple[str, ...]:
    """Return the flags that `--use-checkpoint-args` does not restore. Without them, Megatron builds another model."""
    flags = [f"--norm-epsilon {args.norm_epsilon}"] + ["--qk-layernorm"] * args.qk_layernorm
    if args.use_rope_scaling:
        flags += ["--use-rope-scaling", f"--rope-scaling-factor {args.rope_scaling_factor}"]
    if args.rotary_seq_len_interpolation_factor:
        flags.append(f"--rotary-seq-len-interpolation-factor {args.rotary_seq_len_interpolation_factor:g}")
    if args.window_size:
        flags.append("--window-size {},{}".format(*args.window_size))
    flags += ["--multi-latent-attention"] * getattr(args, "multi_latent_attention", False)
    given = ((name, value) for name in _UNRESTORED if (value := getattr(args, name, None)) is not None)
    flags += (f"--{name.replace('_', '-')} {value}" for name, value in given)
    return tuple(" ".join(flags).split())


def to_args(model: Architecture, dtype: str) -> argparse.Namespace:
    """Return Megatron's arguments for a model. Those that were renamed between versions are set under both names."""
    kind, factor = model.rope_scaling or ("", 8.0)
    args = argparse.Namespace(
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
    vars(args).update(experts.to_args(model.experts) if model.experts else {})
    vars(args).update(latent_attention.to_args(model.latent) if model.latent else {})
    return args
