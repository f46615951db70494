"""A model's sizes, from its Hugging Face config.json."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from shardkeep._bench.workload import LLAMAS, Model
from shardkeep._errors import CheckpointError

_LARGEST_CONFIG = 16 << 20
_MOST_LAYERS = 10_000
_TEXT_MODELS = ("text_config", "llm_config", "language_config")
# Families whose MLP has two matrices and not three.
_UNGATED = {"bert", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "mpt"}
_UNGATED |= {"nemotron", "opt", "phi", "roberta", "starcoder2"}
# Families that tie the head to the embedding where the config does not say.
_TIED = {"bert", "bloom", "cohere", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neo"}
_TIED |= {"mpt", "opt", "roberta", "starcoder2"}


class _Config:
    """Where several names are given, later ones are those of other families."""

    def __init__(self, values: dict[str, Any], path: Path) -> None:
        self.values, self.path = values, path

    def count(self, *names: str, default: int | None = None) -> int:
        name = next((name for name in names if self.values.get(name) is not None), None)
        if name is None:
            if default is None:
                raise CheckpointError(f"{self.path} has no {names[0]}. Give the config.json of a transformer.")
            return default
        value, least = self.values[name], 0 if default == 0 else 1
        if type(value) not in (int, float) or not least <= value < 2**31 or value % 1:
            raise CheckpointError(f"{name} in {self.path} must be a whole number from {least}, not {value!r:.80}.")
        return int(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.values.get(name)
        if not isinstance(value, bool | None):
            raise CheckpointError(f"{name} in {self.path} must be true or false, not {value!r:.80}.")
        return default if value is None else value


def read_model(given: str) -> Model:
    """`given` is the file, or the directory that holds it."""
    path = Path(given).expanduser()
    if path.is_dir():
        path /= "config.json"
    values = _read(path)
    for name in _TEXT_MODELS:
        if isinstance(values.get(name), dict):
            values = values | values[name]
    config, family = _Config(values, path), str(values.get("model_type"))
    hidden = config.count("hidden_size", "n_embd", "n_embed", "d_model")
    heads = config.count("num_attention_heads", "n_head", "n_heads", "num_heads")
    if config.flag("multi_query", False) and not config.flag("new_decoder_architecture", False):
        kv_heads = 1
    else:
        kv_heads = config.count("num_key_value_heads", "num_kv_heads", default=heads)
    head = config.count("head_dim", default=max(1, hidden // heads))
    gated = family not in _UNGATED
    ffn = config.count(
        "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff", default=None if gated else 4 * hidden
    )
    layers = config.count("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if layers > _MOST_LAYERS:
        raise CheckpointError(f"{path} gives {layers:,} layers. The benchmark takes at most {_MOST_LAYERS:,}.")
    expert_ffn = config.count("moe_intermediate_size", default=ffn)
    shared_ffn = config.count("shared_expert_intermediate_size", default=0)
    return Model(
        name=_name(path),
        vocabulary=config.count("vocab_size"),
        hidden=hidden,
        ffn=ffn,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        query_width=heads * head,
        kv_width=kv_heads * head,
        tied=config.flag("tie_word_embeddings", family in _TIED),
        gated=gated,
        experts=config.count("num_local_experts", "num_experts", "n_routed_experts", default=0),
        expert_ffn=expert_ffn,
        shared_ffn=shared_ffn or config.count("n_shared_experts", default=0) * expert_ffn,
        dense_layers=config.count("first_k_dense_replace", default=0),
    )


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = json.loads(file.read(_LARGEST_CONFIG), object_pairs_hook=_without_conflicts)
    except OSError as error:
        raise CheckpointError(
            f"--model is {', '.join(LLAMAS)}, or a Hugging Face config.json. Cannot read {path}: {error.strerror}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} must hold one JSON object.")
    return values


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values and values[name] != value:
            raise ValueError(f"it gives {name!r} two values")
        values[name] = value
    return values


def _name(path: Path) -> str:
    """A name for folders, which is never that of an MLPerf workload."""
    name = path.absolute().parent.name if path.name == "config.json" else path.stem
    name = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[:100] or "model"
    return f"{name}-config" if name in LLAMAS else name
