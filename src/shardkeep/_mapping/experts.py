"""A GPT's mixture of experts, read from and written as Megatron's arguments or Hugging Face's config.json."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from shardkeep._mapping.families import Family
from shardkeep._mapping.model_config import Config

_GROUP_SCORES = 2  # transformers ranks a group by its two best experts; Megatron by `chosen // chosen_groups` of them


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    ffn: int
    layers: tuple[bool, ...]  # whether each layer has experts
    router: str = "softmax"  # over the chosen; "pre_softmax" is over all; "sigmoid" comes with a bias
    shared_ffn: int = 0
    scale: float = 1.0
    groups: tuple[int, int] | None = None  # how many there are, and how many of them a token may use

    @property
    def features(self) -> frozenset[str]:
        is_mixed, dense_lead = not all(self.layers), self.layers == tuple(sorted(self.layers))
        found = {
            "experts": True,
            "pre_softmax": self.router == "pre_softmax",
            "sigmoid": self.router == "sigmoid",
            "shared": self.shared_ffn,
            "router_scale": self.scale != 1,
            "router_groups": self.groups,
            "dense_first": is_mixed and dense_lead,
            "dense_anywhere": is_mixed and not dense_lead,
        }
        return frozenset(name for name, has in found.items() if has)

    def refused(self) -> list[str]:
        """Return what the two libraries would compute differently."""
        problems = []
        if self.groups and self.chosen // self.groups[1] != _GROUP_SCORES:
            problems.append(f"{self.chosen} experts a token from {self.groups[1]} groups, which is not two a group")
        if self.shared_ffn % self.ffn:
            problems.append(f"a shared expert of {self.shared_ffn}, which is no multiple of {self.ffn}")
        return problems + ["no layer with experts"] * (not any(self.layers))


def from_config(given: Config, family: Family, layers: int, refused: list[str]) -> Experts:
    may = family.always | family.optional
    count, chosen, ffn = (given.count(*family.keys[name]) for name in ("count", "chosen", "ffn"))
    kinds, router = [True] * layers, "softmax"
    if "dense_anywhere" in may:
        step, dense = given.count("decoder_sparse_step", default=1), given.values.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise given.wrong("mlp_only_layers", "a list")
        kinds = [(layer + 1) % step == 0 and layer not in dense for layer in range(layers)]
    elif "dense_first" in may:
        kinds = [layer >= given.count("first_k_dense_replace", least=0) for layer in range(layers)]
    if "pre_softmax" in may and not given.flag("norm_topk_prob"):
        router = "pre_softmax"
    if "sigmoid" not in may:
        return Experts(count, chosen, ffn, tuple(kinds), router)
    if given.flag("norm_topk_prob") != (chosen > 1):  # Megatron normalizes unless there is one
        refused.append(f"norm_topk_prob={given.flag('norm_topk_prob')} with num_experts_per_tok={chosen}")
    groups = _limited(given.count("n_group"), given.count("topk_group"))
    shared, scale = ffn * given.count("n_shared_experts"), given.number("routed_scaling_factor")
    return Experts(count, chosen, ffn, tuple(kinds), "sigmoid", shared, scale, groups)


def _limited(groups: int, chosen: int) -> tuple[int, int] | None:
    return (groups, chosen) if chosen < groups else None


def to_config(experts: Experts, family: Family) -> dict[str, Any]:
    may = family.always | family.optional
    config: dict[str, Any] = {family.keys[name][0]: getattr(experts, name) for name in ("count", "chosen", "ffn")}
    dense = [layer for layer, has_experts in enumerate(experts.layers) if not has_experts]
    if "dense_anywhere" in may:
        config |= {"decoder_sparse_step": 1, "mlp_only_layers": dense}
    elif "dense_first" in may:
        config["first_k_dense_replace"] = len(dense)
    if "pre_softmax" in may:
        config["norm_topk_prob"] = experts.router == "softmax"
    if "sigmoid" in may:
        config |= dict(zip(["n_group", "topk_group"], experts.groups or (1, 1), strict=True))
        config |= {"norm_topk_prob": experts.chosen > 1, "routed_scaling_factor": experts.scale}
        config |= {"n_shared_experts": experts.shared_ffn // experts.ffn, "scoring_func": "sigmoid"}
        config["topk_method"] = "noaux_tc"
    return config


def from_args(given: Config, layers: int, refused: list[str]) -> Experts:
    values = given.values
    pattern = values.get("moe_layer_freq")
    if not isinstance(pattern, list):
        pattern = [layer % given.count("moe_layer_freq", default=1) == 0 for layer in range(layers)]
    elif len(pattern) != layers or any(each not in (0, 1) for each in pattern):
        raise given.wrong("moe_layer_freq", f"a 0 or a 1 for each of the {layers} layers")
    score, has_bias = values.get("moe_router_score_function") or "softmax", given.flag("moe_router_enable_expert_bias")
    if (score, has_bias) not in (("softmax", False), ("sigmoid", True)):
        refused.append(f"moe_router_score_function={score!r:.40} with moe_router_enable_expert_bias={has_bias}")
    groups = None
    if given.has("moe_router_group_topk"):
        groups = _limited(given.count("moe_router_num_groups"), given.count("moe_router_group_topk"))
    return Experts(
        count=given.count("num_experts", "num_moe_experts"),
        chosen=given.count("moe_router_topk", default=2),
        ffn=given.count("moe_ffn_hidden_size", "ffn_hidden_size"),
        layers=tuple(map(bool, pattern)),
        router="pre_softmax" if score == "softmax" and given.flag("moe_router_pre_softmax") else str(score),
        shared_ffn=given.count("moe_shared_expert_intermediate_size", default=0, least=0),
        scale=given.number("moe_router_topk_scaling_factor", default=1),
        groups=groups,
    )


def to_args(experts: Experts) -> dict[str, Any]:
    groups, chosen_groups = experts.groups or (None, None)
    return {
        "num_experts": experts.count,
        "moe_router_topk": experts.chosen,
        "moe_ffn_hidden_size": experts.ffn,
        "moe_layer_freq": 1 if all(experts.layers) else list(map(int, experts.layers)),
        "moe_router_pre_softmax": experts.router == "pre_softmax",
        "moe_router_score_function": "sigmoid" if experts.router == "sigmoid" else "softmax",
        "moe_router_enable_expert_bias": experts.router == "sigmoid",
        "moe_shared_expert_intermediate_size": experts.shared_ffn or None,
        "moe_router_topk_scaling_factor": None if experts.scale == 1 else experts.scale,
        "moe_router_num_groups": groups,
        "moe_router_group_topk": chosen_groups,
    }
