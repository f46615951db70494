"""A GPT's tensors, from Megatron's names and layouts to Hugging Face's and back."""

from __future__ import annotations

import argparse
import re
import types
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from shardkeep._core.boxes import Shape
from shardkeep._errors import StateError, log, some
from shardkeep._mapping import architecture
from shardkeep._mapping.architecture import Architecture
from shardkeep._mapping.families import EMBEDDING, EXPERTS, FINAL_NORM, HEAD, OBJECT_KEY, WEIGHTS, Family, Weight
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

    def leave_out(self, prefixes: tuple[str, ...]) -> None:
        """Pass over the layers that predict further tokens. transformers has none, and they change no logit."""
        if names := [name for name in self.left if name.startswith(prefixes)]:
            log.warning("The layers for multi-token prediction are left out: %s.", some(map(repr, names), 3))
            self.left = {name: view for name, view in self.left.items() if not name.startswith(prefixes)}

    def check_empty(self) -> None:
        if self.left:
            raise StateError(
                f"These tensors have no place in the model that {self._described_by} would give: "
                f"{some(map(repr, self.left))}."
            )


class _Place(NamedTuple):
    """A layer of a family's model, and perhaps one of its experts. The embedding and the like are in no layer."""

    family: Family
    layer: int | None = None
    expert: int = 0

    def name(self, part: str, renamed: bool = True) -> str:
        for old, new in self.family.renames.items() if renamed else ():
            part = part.replace(old, new)
        return ("" if self.layer is None else f"model.layers.{self.layer}.") + part.format(expert=self.expert)


def _layer_weights(model: Architecture, layer: int) -> list[Weight]:
    features = model.features_of(layer)
    return [w for w in WEIGHTS if (not w.when or features.intersection(w.when)) and features.isdisjoint(w.unless)]


def _size(model: Architecture, name: str) -> int:
    return int(attrgetter(name)(model))


def _shape(model: Architecture, weight: Weight, rows: int) -> Shape:
    return (rows, _size(model, weight.columns)) if weight.columns else (rows,)


def _rows(model: Architecture, weight: Weight) -> dict[str, int]:
    return {name: _size(model, size) for name, size in weight.parts.items()}


def _blocks(model: Architecture, weight: Weight) -> int:
    return _size(model, weight.blocks) if weight.blocks else 1


def _fuse(model: Architecture, weight: Weight, pool: _Pool, place: _Place) -> MappedTensor:
    parts = [pool.take(place.name(name), _shape(model, weight, rows)) for name, rows in _rows(model, weight).items()]
    blocks = _blocks(model, weight)
    shares = [(part, part.shape[0] // blocks) for part in parts]
    return concatenate([part.narrow(0, block * n, (block + 1) * n) for block in range(blocks) for part, n in shares])


def _split(model: Architecture, weight: Weight, fused: MappedTensor, place: _Place) -> dict[str, MappedTensor]:
    blocks, parts, at = _blocks(model, weight), {}, 0
    for name, rows in _rows(model, weight).items():
        starts = range(at, fused.shape[0], fused.shape[0] // blocks)
        parts[place.name(name)] = concatenate([fused.narrow(0, start, start + rows // blocks) for start in starts])
        at += rows // blocks
    return parts


def _unfuse_experts(model: Architecture, pool: _Pool, place: _Place) -> None:
    """Give a layer's tensors the names of its files, if they have those of transformers' modules."""
    for weight in _layer_weights(model, place.layer or 0):
        module = "gate_up_proj" if len(weight.parts) > 1 else "down_proj"
        if weight.of_experts and (name := place.name(f"mlp.experts.{module}", renamed=False)) in pool.left:
            count = _size(model, "experts.count")
            fused = pool.take(name, (count, *_shape(model, weight, sum(_rows(model, weight).values()))))
            for expert in range(count):
                pool.left |= _split(model, weight, fused.select(expert), place._replace(expert=expert))
        for part in weight.parts:
            if (name := place.name(part, renamed=False)) in pool.left and place.name(part) not in pool.left:
                pool.left[place.name(part)] = pool.left.pop(name)


def to_megatron(
    tensors: Mapping[str, MappedTensor], config: Mapping[str, Any], where: str, dtype: str | None, reader: TensorReader
) -> dict[str, Any]:
    """Return the state of a Megatron checkpoint from Hugging Face's tensors. Layers that are all alike are stacked."""
    model, family = architecture.from_config(config, where), architecture.family_of(config)
    assert family is not None
    architecture.warn_of_differences(model)
    kept = tuple(name for weight in WEIGHTS if weight.dtype for name in weight.parts)
    pool = _Pool({n: t.cast(dtype) if dtype and not n.endswith(kept) else t for n, t in tensors.items()}, "config.json")
    further = Config(config, where).count("num_nextn_predict_layers", default=0, least=0) if model.latent else 0
    pool.leave_out(tuple(f"model.layers.{model.layers + layer}." for layer in range(min(further, model.layers))))
    (embedding_name,), (head_name,) = EMBEDDING.parts, HEAD.parts
    if model.tied and head_name in pool.left:
        head = pool.left.pop(head_name)
        embedding = pool.left.setdefault(embedding_name, head)
        if head != embedding and not reader.equal(head, embedding):
            raise StateError(
                f"config.json has tie_word_embeddings=True, but {head_name!r} and {embedding_name!r} differ. "
                "Set it to false."
            )
    state: dict[str, Any] = {}
    for weight in [EMBEDDING] if model.tied else [EMBEDDING, HEAD]:
        state[weight.megatron] = _fuse(model, weight, pool, _Place(family)).padded(model.padded_vocabulary)
    stacks: dict[str, list[MappedTensor]] = {}
    for layer in range(model.layers):
        prefix = "decoder.layers." if model.is_uniform else f"decoder.layers.{layer}."
        _unfuse_experts(model, pool, place := _Place(family, layer))
        for weight in _layer_weights(model, layer):
            if weight.of_experts:
                experts = range(_size(model, "experts.count"))
                fused = stack([_fuse(model, weight, pool, place._replace(expert=each)) for each in experts])
            else:
                fused = _fuse(model, weight, pool, place)
            for name in filter(None, (weight.megatron, weight.alias)):  # so that either layer spec loads it
                stacks.setdefault(prefix + name, []).append(fused.cast(weight.dtype or fused.dtype))
            state |= dict.fromkeys(_extra_states(model, weight, prefix, layer))
    state |= {name: stack(layers) if model.is_uniform else layers[0] for name, layers in stacks.items()}
    state[FINAL_NORM.megatron] = _fuse(model, FINAL_NORM, pool, _Place(family))
    pool.check_empty()
    args = architecture.to_args(model, state[EMBEDDING.megatron].dtype)
    return state | {"args": args, "checkpoint_version": 3.0, "iteration": 0}


def _extra_states(model: Architecture, weight: Weight, prefix: str, layer: int) -> Iterator[str]:
    """Yield the keys of the objects that Megatron asks for beside a linear layer's weight."""
    module, _, attribute = weight.megatron.rpartition(".")
    if attribute == "weight" and module.rpartition(".")[2].startswith("linear_"):
        count = _size(model, "experts.count") if weight.of_experts else 1
        for expert in range(count):
            axes = [(layer, model.layers)] * model.is_uniform + [(expert, count)] * weight.of_experts or [(0, 1)]
            offset, shape = (".".join(map(str, numbers)) for numbers in zip(*axes, strict=True))
            yield f"{prefix}{module}._extra_state/shard_{offset}_{shape}"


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
    embedding = pool.peek(EMBEDDING.megatron)
    padded = (embedding.shape or (0,))[0]
    model = architecture.from_args(given, _vocabulary(given, saved, padded, files.get("tokenizer.json")))
    config = saved
    if not _describes(saved, model):
        config = architecture.to_config(model, saved) | dict.fromkeys(["dtype", "torch_dtype"], embedding.dtype)
    family = architecture.family_of(config)
    assert family is not None
    architecture.warn_of_differences(model)
    pool.leave_out(("mtp.",) * bool(model.latent))

    def unpadded(weight: Weight) -> dict[str, MappedTensor]:
        whole = pool.take(weight.megatron, (padded, model.hidden))
        return _split(model, weight, whole.narrow(0, 0, model.vocabulary), _Place(family))

    tensors, layers = unpadded(EMBEDDING), _Layers(model, pool)
    for layer in range(model.layers):
        for weight in _layer_weights(model, layer):
            for expert, fused in enumerate(layers.take(weight, layer)):
                tensors |= _split(model, weight, fused, _Place(family, layer, expert))
    tensors |= _split(model, FINAL_NORM, pool.take(FINAL_NORM.megatron, (model.hidden,)), _Place(family))
    if not model.tied:
        tensors |= unpadded(HEAD)
    pool.check_empty()
    return tensors, config


def _describes(config: Mapping[str, Any], model: Architecture) -> bool:
    try:
        return architecture.from_config(config, "config.json") == model
    except StateError:
        return False


class _Layers:
    """Finds weights. Layers and experts are saved in stacks, or one by one, perhaps with gate and up apart."""

    def __init__(self, model: Architecture, pool: _Pool) -> None:
        self._model, self._pool = model, pool
        self._stacks: dict[str, MappedTensor] = {}

    def take(self, weight: Weight, layer: int) -> list[MappedTensor]:
        """Return a weight of each of the layer's experts, or else the layer's one."""
        model, own = self._model, f"decoder.layers.{layer}."
        shape = _shape(model, weight, sum(_rows(model, weight).values()))
        if not weight.of_experts:
            names = [weight.megatron, *filter(None, [weight.alias])]
            found = [name for name in names if self._has(own + name) or self._has(f"decoder.layers.{name}")]
            return [self._of_layer(name, layer, shape) for name in found or names][:1]  # our own exports have both
        count = _size(model, "experts.count")
        apart = [own + weight.megatron.replace(EXPERTS, f"{EXPERTS}{expert}.") for expert in range(count)]
        if self._has(apart[0]):
            return [self._whole(name, shape) for name in apart]
        stacked = self._of_layer(weight.megatron, layer, (count, *shape))
        return [stacked.select(expert) for expert in range(count)]

    def _has(self, name: str) -> bool:
        return name in self._stacks or name in self._pool.left or f"{name}_w" in self._pool.left

    def _of_layer(self, name: str, layer: int, shape: Shape) -> MappedTensor:
        own, stacked = f"decoder.layers.{layer}.{name}", f"decoder.layers.{name}"
        if not self._has(stacked) and (self._has(own) or layer or not self._model.is_uniform):
            return self._whole(own, shape)
        if stacked not in self._stacks:
            self._stacks[stacked] = self._pool.take(stacked, (self._model.layers, *shape))
        return self._stacks[stacked].select(layer)

    def _whole(self, name: str, shape: Shape) -> MappedTensor:
        if name in self._pool.left or not self._has(name):
            return self._pool.take(name, shape)
        return concatenate([self._pool.take(name + half, (shape[0] // 2, *shape[1:])) for half in ("_w", "_v")])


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
