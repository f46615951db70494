"""A GPT's tensors, from Megatron's names and layouts to Hugging Face's and back."""

from __future__ import annotations

import argparse
import re
import types
from collections.abc import Mapping
from typing import Any

import msgspec

from shardkeep._core.boxes import Shape
from shardkeep._errors import StateError, log, some
from shardkeep._mapping import architecture
from shardkeep._mapping.architecture import Architecture
from shardkeep._mapping.families import EMBEDDING, FINAL_NORM, HEAD, LINEARS, OBJECT_KEY, WEIGHTS, Weight
from shardkeep._mapping.mapped_tensors import FLOATS, MappedTensor, concatenate, stack
from shardkeep._mapping.model_config import Config, read_config
from shardkeep._mapping.streaming import TensorReader
from shardkeep._storage.posix import reporting

_NOT_WEIGHTS = re.compile(r"(chained_[0-9]+\.)*optimizer\.|.*\._extra_state\Z|.*\.rotary_emb\.inv_freq\Z")


class _Pool:
    """A model's tensors by name. Each is taken once, so that none is left behind unnoticed."""

    def __init__(self, state: Mapping[Any, Any], described_by: str) -> None:
        self._described_by = described_by
        self.left = {
            name: view
            for name, view in state.items()
            if isinstance(view, MappedTensor) and not _NOT_WEIGHTS.match(str(name)) and not OBJECT_KEY.match(str(name))
        }

    def peek(self, name: str) -> MappedTensor:
        if name not in self.left:
            raise StateError(f"The tensor {name!r} is missing, though by {self._described_by} the model has it.")
        return self.left[name]

    def take(self, name: str, shape: Shape) -> MappedTensor:
        view = self.peek(name)
        if view.shape != shape:
            raise StateError(f"{name!r} has the shape {list(view.shape)}; by {self._described_by} it is {list(shape)}.")
        if view.dtype not in FLOATS:
            raise StateError(f"{name!r} has the dtype {view.dtype}. Quantized weights cannot be converted.")
        return self.left.pop(name)

    def check_empty(self) -> None:
        if self.left:
            raise StateError(
                f"These tensors have no place in the model that {self._described_by} would give: "
                f"{some(map(repr, self.left))}."
            )


def _layer_weights(model: Architecture) -> list[Weight]:
    return [weight for weight in WEIGHTS if not weight.when or model.features.intersection(weight.when)]


def _shape(model: Architecture, weight: Weight, rows: int) -> Shape:
    return (rows, getattr(model, weight.columns)) if weight.columns else (rows,)


def _rows(model: Architecture, weight: Weight) -> dict[str, int]:
    return {name: getattr(model, size) for name, size in weight.parts.items()}


def _blocks(model: Architecture, weight: Weight) -> int:
    return int(getattr(model, weight.blocks)) if weight.blocks else 1


def _fuse(model: Architecture, weight: Weight, pool: _Pool, prefix: str = "") -> MappedTensor:
    parts = [pool.take(prefix + name, _shape(model, weight, rows)) for name, rows in _rows(model, weight).items()]
    blocks = _blocks(model, weight)
    shares = [(part, part.shape[0] // blocks) for part in parts]
    return concatenate([part.narrow(0, block * n, (block + 1) * n) for block in range(blocks) for part, n in shares])


def _split(model: Architecture, weight: Weight, fused: MappedTensor, prefix: str) -> dict[str, MappedTensor]:
    blocks, parts, at = _blocks(model, weight), {}, 0
    for name, rows in _rows(model, weight).items():
        starts = range(at, fused.shape[0], fused.shape[0] // blocks)
        parts[prefix + name] = concatenate([fused.narrow(0, start, start + rows // blocks) for start in starts])
        at += rows // blocks
    return parts


def to_megatron(tensors: Mapping[str, Any], config_path: str, reader: TensorReader) -> dict[str, Any]:
    """Return the state of a Megatron checkpoint, with its layers stacked, from Hugging Face's tensors."""
    model = architecture.from_config(read_config(config_path), config_path)
    pool = _Pool(tensors, "config.json")
    (embedding_name,), (head_name,) = EMBEDDING.parts, HEAD.parts
    if model.tied and head_name in pool.left:
        head = pool.left.pop(head_name)
        embedding = pool.left.setdefault(embedding_name, head)
        if head is not embedding and not reader.equal(head, embedding):
            raise StateError(
                f"config.json has tie_word_embeddings=True, but {head_name!r} and {embedding_name!r} differ. "
                "Set it to false."
            )
    state: dict[str, Any] = {}
    for weight in [EMBEDDING] if model.tied else [EMBEDDING, HEAD]:
        state[weight.megatron] = _fuse(model, weight, pool).padded(model.padded_vocabulary)
    for weight in _layer_weights(model):
        layers = [_fuse(model, weight, pool, f"model.layers.{layer}.") for layer in range(model.layers)]
        state[f"decoder.layers.{weight.megatron}"] = stack(layers)
    state[FINAL_NORM.megatron] = _fuse(model, FINAL_NORM, pool)
    pool.check_empty()
    for linear in LINEARS:
        for layer in range(model.layers):
            state[f"decoder.layers.{linear}._extra_state/shard_{layer}_{model.layers}"] = None
    args = architecture.to_args(model, state[EMBEDDING.megatron].dtype)
    return state | {"args": args, "checkpoint_version": 3.0, "iteration": 0}


def to_hf(state: Mapping[Any, Any], files: Mapping[str, str]) -> tuple[dict[str, MappedTensor], dict[str, Any]]:
    """Return Hugging Face's tensors and config. `files` are the checkpoint's user files, by their base names."""
    args = state.get("args")
    if isinstance(args, argparse.Namespace | types.SimpleNamespace):
        args = vars(args)
    if not isinstance(args, dict):
        raise StateError("This Megatron checkpoint has no 'args' in its common state, so its architecture is unknown.")
    given, pool = Config(args, "the saved args"), _Pool(state, "the saved args")
    saved = read_config(files["config.json"]) if "config.json" in files else {}
    architecture.from_args(given, 1)  # an option that is refused explains more than a tensor that is missing
    padded = (pool.peek(EMBEDDING.megatron).shape or (0,))[0]
    model = architecture.from_args(given, _vocabulary(given, saved, padded, files.get("tokenizer.json")))
    config = saved if _describes(saved, model) else architecture.to_config(model, saved)

    def unpadded(weight: Weight) -> dict[str, MappedTensor]:
        return _split(
            model, weight, pool.take(weight.megatron, (padded, model.hidden)).narrow(0, 0, model.vocabulary), ""
        )

    tensors = unpadded(EMBEDDING)
    by_layer = [(weight, _layers_of(model, weight, pool)) for weight in _layer_weights(model)]
    for layer in range(model.layers):
        for weight, layers in by_layer:
            tensors |= _split(model, weight, layers[layer], f"model.layers.{layer}.")
    tensors |= _split(model, FINAL_NORM, pool.take(FINAL_NORM.megatron, (model.hidden,)), "")
    if not model.tied:
        tensors |= unpadded(HEAD)
    pool.check_empty()
    return tensors, config


def _describes(config: Mapping[str, Any], model: Architecture) -> bool:
    try:
        return architecture.from_config(config, "config.json") == model
    except StateError:
        return False


def _layers_of(model: Architecture, weight: Weight, pool: _Pool) -> list[MappedTensor]:
    """Return a weight of each layer. Layers are saved in one stack, or one by one, perhaps with gate and up apart."""
    rows = list(_rows(model, weight).values())
    shape = _shape(model, weight, sum(rows))
    if not any(f"decoder.layers.0.{weight.megatron}{suffix}" in pool.left for suffix in ("", "_w")):
        stacked = pool.take(f"decoder.layers.{weight.megatron}", (model.layers, *shape))
        return [stacked.select(layer) for layer in range(model.layers)]
    layers = []
    for layer in range(model.layers):
        name = f"decoder.layers.{layer}.{weight.megatron}"
        if len(rows) == 2 and name not in pool.left:
            layers.append(
                concatenate([pool.take(name + half, _shape(model, weight, rows[0])) for half in ("_w", "_v")])
            )
        else:
            layers.append(pool.take(name, shape))
    return layers


def _vocabulary(given: Config, config: Mapping[str, Any], padded: int, tokenizer: str | None) -> int:
    """Return how many rows of the embedding are not padding. Where that is in doubt, no row is dropped."""
    sizes = [_tokens_in(tokenizer)] if tokenizer else []
    if given.has("vocab_size"):
        sizes.append(given.count("vocab_size") + (given.values.get("vocab_extra_ids") or 0))
    if config.get("vocab_size"):
        sizes.append(Config(config, "config.json").count("vocab_size"))
    size = max(sizes, default=0)
    if size > padded:
        raise StateError(f"The vocabulary has {size} tokens, but {EMBEDDING.megatron!r} has only {padded} rows.")
    multiple = given.count("make_vocab_size_divisible_by", default=architecture.VOCABULARY_MULTIPLE)
    if size and padded - size < multiple * given.count("tensor_model_parallel_size", default=1):
        return size
    log.warning(
        "The checkpoint does not say which of the embedding's %d rows are padding, so all are kept as vocab_size.",
        padded,
    )
    return padded


class _Token(msgspec.Struct):
    id: int


class _TokenModel(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw]


class _Tokenizer(msgspec.Struct):
    model: _TokenModel
    added_tokens: list[_Token] = []


def _tokens_in(path: str) -> int:
    """One more than the highest id of a Hugging Face tokenizer, or 0 for another kind, such as tiktoken's."""
    with reporting("read", path), open(path, "rb") as file:
        try:
            tokenizer = msgspec.json.decode(file.read(), type=_Tokenizer)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return 0
    vocabulary = tokenizer.model.vocab
    highest = max(vocabulary.values(), default=-1) if isinstance(vocabulary, dict) else len(vocabulary) - 1
    return 1 + max([highest, *(token.id for token in tokenizer.added_tokens)])
