"""A model's weights and config as `save_pretrained` writes them, checked against the architecture that is named."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

from shardkeep._errors import StateError, some
from shardkeep._mapping import quantization
from shardkeep._mapping.families import HEAD
from shardkeep._mapping.mapped_tensors import FLOATS, MappedTensor
from shardkeep._mapping.streaming import TensorReader
from shardkeep._mapping.transformers_rules import Rules, Tensors, has_rules

_DTYPE_KEYS = ("dtype", "torch_dtype")
#: A router's bias decides between experts by tiny differences. This keeps it in float32 where there are no rules.
_ROUTER_BIAS = "e_score_correction_bias"
#: With no rules, these names show where a language model begins inside its wrappers.
_LANDMARKS = ("lm_head.weight", "model.embed_tokens.weight", "transformer.wte.weight")
_NOT_WEIGHTS = ("_extra_state", "n_averaged")


class Pretrained:
    """Turns a model's tensors into those of its files, and makes the config follow them.

    Args:
        tensors: The weights under any wrappers' prefixes, as a module has them or as files do.
        config: The contents of config.json, or nothing.
        key: What to call their container in advice.
        are_files: Whether the tensors are known to be as files have them.
        live: The rules of the model itself, if it is at hand.
        warn: Logs a warning.
    """

    def __init__(
        self,
        tensors: Tensors,
        config: dict[str, Any],
        dtype: str | None,
        reader: TensorReader,
        key: str,
        are_files: bool,
        live: Rules | None,
        warn: Callable[..., None],
    ) -> None:
        self._warn = warn
        self.tensors, self.config = dict(tensors), copy.deepcopy(config)
        self._dtype, self._reader, self._key, self._are_files, self._live = dtype, reader, key, are_files, live
        self._is_custom = "auto_map" in config
        if dtype:
            self.tensors, self.config = quantization.dequantized_model(self.tensors, self.config, dtype)
        for each in _nested(self.config) if not are_files and quantization.is_plain(self.tensors) else ():
            each.pop(quantization.CONFIG_KEY, None)  # the model was dequantized when it was loaded
        self._rules = self._build_rules()
        if not are_files:
            self._leave_wrappers()
            if "architectures" in config and not has_rules():
                warn(
                    "The weights keep their saved names, and are not checked against config.json. Install transformers "
                    "5.5 or later to get the names of save_pretrained, which differ for models with experts."
                )
        if self._rules:
            self._follow_vocabulary(self._rules)
        self._convert()
        self._follow_dtype()

    def _build_rules(self) -> Rules | None:
        if self.config.get(quantization.CONFIG_KEY) or _scales(self.tensors):
            return None  # a quantizer gives the model other tensors than its class does
        try:
            rules = Rules.of_config(self.config, len(self.tensors), self._dtype)
        except StateError:
            if self._is_custom:
                return None
            raise
        if rules and self._live:
            rules.take_conversions_from(self._live)
        return rules

    def _leave_wrappers(self) -> None:
        """Keep the tensors under the prefix at which the model begins, such as a Lightning module's `net.`."""
        shapes = self._rules.shapes() if self._rules else {}
        tensors = {
            name: each for name, each in self.tensors.items() if name in shapes or not name.endswith(_NOT_WEIGHTS)
        }
        known = shapes or _LANDMARKS
        counts = Counter(prefix for name in tensors for prefix in _prefixes(name) if name[len(prefix) :] in known)
        if not shapes:  # a wrapper is around all of the model, unlike the language model's place in a larger one
            counts["module."] += "n_averaged" in self.tensors
            counts = Counter({p: n for p, n in counts.items() if n and all(name.startswith(p) for name in tensors)})
        most = max(counts.values(), default=0)
        best = [prefix for prefix, count in counts.items() if count == most] or [""]
        if len(best) > 1 and "" not in best and shapes:
            choices = some(repr(f"{self._key}.{prefix}".strip(".")) for prefix in best)
            raise StateError(f"The checkpoint has {len(best)} such models. Choose one with key= or --key: {choices}.")
        prefix = min(best, key=len)
        if outside := [repr(name) for name in tensors if not name.startswith(prefix)]:
            self._warn("These tensors lie outside the model at %r, and are left out: %s.", prefix[:-1], some(outside))
        self.tensors = {name[len(prefix) :]: each for name, each in tensors.items() if name.startswith(prefix)}

    def _follow_vocabulary(self, rules: Rules) -> None:
        name = rules.embedding() or ""
        stated, saved = rules.shapes().get(name, ()), self.tensors[name].shape if name in self.tensors else ()
        if len(stated) == len(saved) == 2 and stated[0] != saved[0] and not self._are_files:
            for each in _nested(self.config):
                if each.get("vocab_size") == stated[0]:
                    each["vocab_size"] = saved[0]
            self._rules = self._build_rules()

    def _convert(self) -> None:
        rules = self._rules
        if rules is None:
            self._drop_ties(self._live.ties if self._live else self._usual_ties())
            self._cast(self._live.kept_in_float32(self.tensors, self._dtype) if self._live and self._dtype else ())
            if self._live:
                self.tensors = self._live.to_files(self._without(self._live.unsaved))
            return
        if not self._are_files and not _missing(rules, self.tensors):
            self._drop_ties(rules.ties)
            self._cast(rules.kept_in_float32(self.tensors, self._dtype) if self._dtype else ())
            self.tensors = rules.to_files(self._without(rules.unsaved))
            self._check(rules)
            return
        self._drop_ties(rules.ties)
        opened = self._check(rules)
        kept = rules.kept_in_float32(opened, self._dtype) if self._dtype else ()
        sources = {each.key for name in kept for each in opened[name].saved()}
        self._cast([name for name, tensor in self.tensors.items() if next(tensor.saved()).key in sources])

    def _without(self, names: Collection[str]) -> Tensors:
        return {name: tensor for name, tensor in self.tensors.items() if name not in names}

    def _usual_ties(self) -> dict[str, str]:
        (head,) = HEAD.parts
        twins = [name for name, each in self.tensors.items() if name != head and each is self.tensors.get(head)]
        return {head: twins[0]} if twins and self.config and self.config.get("tie_word_embeddings", True) else {}

    def _drop_ties(self, ties: dict[str, str]) -> None:
        """Keep one name of each tied weight. A format with no ties, or a pipeline, has saved it under each."""
        for tied, stored in ties.items():
            if tied not in self.tensors:
                continue
            if stored not in self.tensors:
                if not self._are_files:
                    self.tensors[stored] = self.tensors.pop(tied)
            elif self._are_equal(self.tensors[tied], self.tensors[stored]):
                del self.tensors[tied]
            elif len(ties) == 1:
                self._warn("%r and %r differ, so the config no longer ties them.", tied, stored)
                for each in _nested(self.config):
                    if each is self.config or "tie_word_embeddings" in each:
                        each["tie_word_embeddings"] = False

    def _are_equal(self, a: MappedTensor, b: MappedTensor) -> bool:
        return a == b or self._reader.equal(a, b)

    def _cast(self, kept: Collection[str]) -> None:
        if self._dtype:
            stay = {*kept, *_scales(self.tensors), *(name for name in self.tensors if name.endswith(_ROUTER_BIAS))}
            self.tensors |= {name: each.cast(self._dtype) for name, each in self.tensors.items() if name not in stay}

    def _check(self, rules: Rules) -> Tensors:
        """Return the tensors as `from_pretrained` would find them, and raise unless they are the whole model."""
        shapes = rules.shapes()
        opened, others = rules.to_module(self.tensors, shapes)
        problems = [f"would lack {some(map(repr, missing), 4)}"] if (missing := _missing(rules, opened)) else []
        problems += [
            f"has {name!r} of shape {list(shapes[name])}, where the checkpoint has {list(tensor.shape)}"
            for name, tensor in opened.items()
            if shapes.get(name, tensor.shape) != tensor.shape
        ][:2]
        ignored, children = rules.ignored((), others.values())[1], {name.partition(".")[0] for name in shapes}
        strays = [name for name, new in others.items() if new not in ignored]
        inside = [name for name in strays if missing or others[name].partition(".")[0] in children]
        if inside and (missing or not self._are_files):
            problems.append(f"has no place for {some(map(repr, inside), 4)}")
        if problems and self._is_custom:
            self._warn("The weights are not those of transformers' own %s, and are not checked.", rules.name)
        elif problems:
            raise StateError(
                f"The export would not open as the saved model: the {rules.name} that config.json describes "
                f"{', and '.join(problems)}. Give this model's own config with files= or --files, and where the model "
                "lies in the checkpoint with key= or --key."
            )
        elif strays and not self._are_files:
            self._warn("These tensors are written, but %s has no place for them: %s.", rules.name, some(strays))
        return opened

    def _follow_dtype(self) -> None:
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            sizes[tensor.dtype] += tensor.numel if tensor.dtype in FLOATS else 0
        is_quantized = self.config.get(quantization.CONFIG_KEY)
        dtype = self._dtype or (max(sizes, key=sizes.__getitem__) if sizes.total() and not is_quantized else None)
        if dtype and self.config:
            stated = [(each, name) for each in _nested(self.config) for name in _DTYPE_KEYS if each.get(name) in FLOATS]
            if self._dtype and not any(each is self.config for each, _ in stated):
                stated += [(self.config, name) for name in _DTYPE_KEYS]
            for each, name in stated:
                each[name] = dtype


def _scales(tensors: dict[str, MappedTensor]) -> dict[str, str]:
    return quantization.scales_in({name: tensor.dtype for name, tensor in tensors.items()})


def _missing(rules: Rules, present: Collection[str]) -> list[str]:
    """Return the names that `from_pretrained` would report as missing."""
    stored = {rules.ties.get(name, name) for name in present}
    absent = [name for name in rules.shapes() if rules.ties.get(name, name) not in stored]
    ignored = rules.ignored(absent, ())[0]
    return [name for name in absent if name not in ignored]


def _prefixes(name: str) -> Iterator[str]:
    yield ""
    yield from (name[: at + 1] for at, character in enumerate(name) if character == ".")


def _nested(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a config, and those of the models within it."""
    yield config
    for name, value in config.items():
        if isinstance(value, dict) and name != quantization.CONFIG_KEY:
            yield from _nested(value)
