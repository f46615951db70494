"""A model's sizes, from its Hugging Face config.json."""

from __future__ import annotations

import re
from pathlib import Path

from shardkeep._bench.workload import LLAMAS, Model
from shardkeep._errors import CheckpointError, StateError
from shardkeep._mapping.model_config import Config, read_config

_MOST_LAYERS = 10_000
_TEXT_MODELS = ("text_config", "llm_config", "language_config")
# Families whose MLP has two matrices and not three.
_UNGATED = {"bert", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "mpt"}
_UNGATED |= {"nemotron", "opt", "phi", "roberta", "starcoder2"}
# Families that tie the head to the embedding where the config does not say.
_TIED = {"bert", "bloom", "cohere", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neo"}
_TIED |= {"mpt", "opt", "roberta", "starcoder2"}


def read_model(given: str) -> Model:
    """Return the model that a config.json describes. `given` is the file, or the directory that holds it."""
    path = Path(given).expanduser()
    if path.is_dir():
        path /= "config.json"
    try:
        values = read_config(str(path))
    except StateError:
        raise
    except CheckpointError as error:  # there is no such file, so this may be a workload's name, misspelled
        raise CheckpointError(f"--model is {', '.join(LLAMAS)}, or a Hugging Face config.json. {error}") from None
    for name in _TEXT_MODELS:
        if isinstance(values.get(name), dict):
            values = values | values[name]
    config, family = Config(values, str(path)), str(values.get("model_type"))
    hidden = config.count("hidden_size", "n_embd", "n_embed", "d_model")
    heads = config.count("num_attention_heads", "n_head", "n_heads", "num_heads")
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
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
    shared_ffn = config.count("shared_expert_intermediate_size", default=0, least=0)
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
        experts=config.count("num_local_experts", "num_experts", "n_routed_experts", default=0, least=0),
        expert_ffn=expert_ffn,
        shared_ffn=shared_ffn or config.count("n_shared_experts", default=0, least=0) * expert_ffn,
        dense_layers=config.count("first_k_dense_replace", default=0, least=0),
    )


def _name(path: Path) -> str:
    """Return the model's name for use in paths. It is never the name of an MLPerf workload."""
    name = path.absolute().parent.name if path.name == "config.json" else path.stem
    name = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[:100] or "model"
    return f"{name}-config" if name in LLAMAS else name
