"""DeepSeek's latent attention and its YaRN, read from and written as Megatron's arguments or as config.json."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from shardkeep._mapping.model_config import Config

#: transformers gives the two inner norms this epsilon, whatever the config says. Megatron gives all norms the same.
INNER_EPSILON = 1e-6
#: Each size's key in config.json, and its argument in Megatron.
_SIZES = {
    "kv_rank": ("kv_lora_rank", "kv_lora_rank"),
    "plain_size": ("qk_nope_head_dim", "qk_head_dim"),
    "rope_size": ("qk_rope_head_dim", "qk_pos_emb_head_dim"),
    "value_size": ("v_head_dim", "v_head_dim"),
}
#: Settings of YaRN that Megatron's command line has no flag for, and their values there.
FIXED_YARN = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}


class Yarn(NamedTuple):
    """The fields have the names that both libraries give them, and Megatron's meaning."""

    factor: float
    mscale: float
    mscale_all_dim: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float


@dataclass(frozen=True)
class Latent:
    heads: int
    q_rank: int | None
    yarn: Yarn | None
    kv_rank: int
    plain_size: int  # of a query's or a key's head, the part that is not rotated
    rope_size: int
    value_size: int

    @property
    def features(self) -> frozenset[str]:
        return frozenset({"latent", "q_rank" if self.q_rank else "full_q"})

    @property
    def q_rows(self) -> int:
        return self.heads * (self.plain_size + self.rope_size)

    @property
    def down_rows(self) -> int:
        return self.kv_rank + self.rope_size

    @property
    def up_rows(self) -> int:
        return self.heads * (self.plain_size + self.value_size)


def _latent(given: Config, side: int, yarn: Yarn | None) -> Latent:
    sizes = {field: given.count(names[side]) for field, names in _SIZES.items()}
    q_rank = given.count("q_lora_rank") if given.has("q_lora_rank") else None
    return Latent(given.count("num_attention_heads"), q_rank, yarn, **sizes)


def _yarn(given: Config, factor: float, mscale: float, all_dim: float) -> Yarn:
    original, fast, slow = (given.number(name, default=value) for name, value in FIXED_YARN.items())
    return Yarn(factor, mscale, all_dim, int(original), fast, slow)


def _or_zero(given: Config, name: str) -> float:
    return given.number(name) if given.values.get(name) else 0.0


def from_config(given: Config, rope: Config | None, refused: list[str]) -> Latent:
    """`rope` has the settings of YaRN, if the model uses that."""
    if rope is None:
        return _latent(given, 0, None)
    refused += rope.unusual({"attention_factor": (), "truncate": (True,)})
    mscale, all_dim = _or_zero(rope, "mscale"), _or_zero(rope, "mscale_all_dim")
    if all_dim and not mscale:
        refused.append("mscale_all_dim without mscale")
    original = {"original_max_position_embeddings": given.count("max_position_embeddings")}
    yarn = _yarn(
        Config(original | dict(rope.values), rope.where), rope.number("factor"), mscale if all_dim else 1, all_dim
    )
    return _latent(given, 0, None if yarn.factor == 1 else yarn)


def to_config(latent: Latent) -> dict[str, Any]:
    config: dict[str, Any] = {names[0]: getattr(latent, field) for field, names in _SIZES.items()}
    config |= {"q_lora_rank": latent.q_rank, "rope_interleave": True, "num_nextn_predict_layers": 0}
    return config | {"rope_scaling": latent.yarn and {"rope_type": "yarn", "type": "yarn", **latent.yarn._asdict()}}


def from_args(given: Config, refused: list[str]) -> Latent:
    factor, kind = given.number("rotary_scaling_factor", default=40), given.values.get("rope_type") or "yarn"
    mscale, all_dim = _or_zero(given, "mscale") if given.has("mscale") else 1.0, _or_zero(given, "mscale_all_dim")
    if kind not in ("rope", "yarn") or (kind == "rope" and factor > 1 and all_dim):  # that still scales the scores
        refused.append(f"rope_type={kind!r:.40} with mscale_all_dim={all_dim:g}")
    is_scaled = kind == "yarn" and factor != 1
    if is_scaled and not (mscale if all_dim else mscale == 1):
        refused.append(f"mscale={mscale:g} with mscale_all_dim={all_dim:g}")
    if not given.flag("qk_layernorm"):
        refused.append("multi_latent_attention without qk_layernorm")
    return _latent(given, 1, _yarn(given, factor, mscale, all_dim) if is_scaled else None)


def to_args(latent: Latent) -> dict[str, Any]:
    args: dict[str, Any] = {names[1]: getattr(latent, field) for field, names in _SIZES.items()}
    args |= {"multi_latent_attention": True, "qk_layernorm": True, "q_lora_rank": latent.q_rank}
    yarn = (latent.yarn or Yarn(1.0, 1.0, 0.0, *FIXED_YARN.values()))._asdict()
    return args | {"rope_type": "yarn" if latent.yarn else "rope", "rotary_scaling_factor": yarn.pop("factor"), **yarn}
