"""How transformers relates a model's tensors to those in its files. Every private name of transformers is here.

transformers is optional: it is imported only if the caller has done so, or for a conversion that has a config.
`tests/hf/test_transformers_rules.py` fails when one of the names moves.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import importlib.util
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn

from shardkeep import _progress as progress
from shardkeep._core.boxes import Shape
from shardkeep._errors import CheckpointError, StateError, some
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.model_config import read_config, stated_vocabulary
from shardkeep._mapping.tracing import Inexpressible, Traced
from shardkeep._torch_internals import hollow_copy, loaded_class, unwrapped_module

_OLDEST, TESTED = (5, 5), "5.5 to 5.27"
GENERATION = "generation_config.json"
#: The name under which `write_description` puts a generation config that another one should replace.
DEFAULT_GENERATION = "default_generation_config.json"
Tensors = dict[str, MappedTensor]
#: Finds the names that models commonly give to tensors with a row for each token.
VOCABULARY = re.compile(r"embed_(tokens|in|out)|(word|tok)_embeddings|lm_head|\b(wte|shared|output_layer)\b")


def _private(module: str, name: str) -> Any:
    return _attribute(importlib.import_module(f"transformers.{module}"), name)


def _attribute(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise CheckpointError(
            f"transformers {sys.modules['transformers'].__version__} lacks {name}, a private name that shardkeep "
            f"needs. This shardkeep is tested with transformers {TESTED}. Upgrade shardkeep, or install one of those."
        )
    return getattr(owner, name)


def has_rules() -> bool:
    """Whether a transformers is installed whose rules we can follow. With an older one, weights keep their names."""
    if not importlib.util.find_spec("transformers"):
        return False
    release = re.findall("[0-9]+", importlib.import_module("transformers").__version__)[:2]
    return tuple(map(int, release)) >= _OLDEST


def is_model(module: object) -> bool:
    return isinstance(module, loaded_class("transformers.modeling_utils", "PreTrainedModel"))


def model_in(module: nn.Module) -> Any:
    """Return the transformers model that a module is, or that it wraps as torch and PEFT do. Otherwise return None."""
    inner: Any = unwrapped_module(module)
    if isinstance(inner, loaded_class("peft.peft_model", "PeftModel")):
        inner = unwrapped_module(cast(Any, inner).get_base_model())
    return inner if is_model(inner) else None


def initialize(model: nn.Module, module: nn.Module) -> None:
    """Give a module's own tensors the values that `from_pretrained` gives to those that the files lack."""
    _attribute(model, "_init_weights")(module)


def mark_initialized(tensor: torch.Tensor) -> None:
    """Make `initialize` pass over a tensor."""
    tensor._is_hf_initialized = True  # type: ignore[attr-defined]


class Rules:
    """The rules of one model. `model` is ours to change, and its tensors are never read."""

    def __init__(self, model: Any, is_built: bool = False) -> None:
        self._model, self._is_built = model, is_built
        self.name = type(model).__name__
        #: For each tied name, the name under which files have the weight.
        self.ties: dict[str, str] = dict(getattr(model, "all_tied_weights_keys", None) or {})
        self.unsaved = set(_attribute(model, "_keys_to_ignore_on_save") or ())

    @classmethod
    def of_module(cls, module: nn.Module) -> Rules | None:
        """Return the rules of a live model. transformers chooses them by class, which FSDP2 changes."""
        model = model_in(module)
        return None if model is None or not has_rules() else cls(hollow_copy(model, lambda tensor: tensor))

    @classmethod
    def of_config(cls, config: Mapping[str, Any], tensors: int, dtype: str | None) -> Rules | None:
        """Return the rules of the architecture that a config names, or None if transformers does not have it.

        The model is built on the meta device, in `dtype` if that is given, and from transformers' own classes alone.
        The checkpoint has `tensors` tensors.
        """
        names = config.get("architectures")
        if not (isinstance(names, list) and names and isinstance(names[0], str)):
            return None
        with progress.waiting():
            model_class: Any = has_rules() and getattr(importlib.import_module("transformers"), names[0], None)
            if not (
                isinstance(model_class, type) and issubclass(model_class, _private("modeling_utils", "PreTrainedModel"))
            ):
                return None
            for name, count in _layer_counts(config):
                if count > max(1024, tensors):
                    raise StateError(f"config.json has {name}={count}, and the checkpoint only {tensors} tensors.")
            try:
                return cls(_build(model_class, config, dtype), is_built=True)
            except ImportError:  # the architecture needs a further package
                return None
            except CheckpointError:
                raise
            except Exception as error:
                cause = " ".join(str(error).split())[:300]
                raise StateError(f"transformers cannot build {names[0]} from config.json: {cause}") from error

    def shapes(self) -> dict[str, Shape]:
        """Return the shape of each tensor of a model that was built from its config."""
        state = self._model.state_dict()
        return {name: tuple(each.shape) for name, each in state.items() if isinstance(each, torch.Tensor)}

    def embedding(self) -> str | None:
        """Return the name of the weight that has a row for each token."""
        with contextlib.suppress(NotImplementedError, AttributeError):  # as transformers says that there is none
            weight = self._model.get_input_embeddings().weight
            return next((name for name, each in self._model.named_parameters() if each is weight), None)
        return None

    def transposed_layers(self) -> set[str]:
        """Return the names of the linear layers whose weights have a row for each input, as GPT-2's do."""
        layers = (name for name, each in self._model.named_modules() if type(each).__name__.endswith("Conv1D"))
        return {name.removesuffix(".base_layer") for name in layers}

    def take_conversions_from(self, other: Rules) -> None:
        """Follow the files that `from_pretrained` read for `other`, as its `save_pretrained` would."""
        self._model._weight_conversions = getattr(other._model, "_weight_conversions", None)

    def ignored(self, missing: Iterable[str], unexpected: Iterable[str]) -> tuple[set[str], set[str]]:
        """Return those of the names that `from_pretrained` passes over without a word."""
        missing, unexpected = set(missing), set(unexpected)
        left = types.SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        _attribute(self._model, "_adjust_missing_and_unexpected_keys")(left)
        return missing - (left.missing_keys - self.unsaved), unexpected - left.unexpected_keys

    def kept_in_float32(self, names: Iterable[str], dtype: str) -> set[str]:
        """Return those of the names that are float32 in a model that `from_pretrained` gives in `dtype`."""
        patterns = list(_attribute(self._model, "_get_dtype_plan")(DTYPES[dtype]))
        names, kept = set(names), set[str]()
        if patterns:
            kept.update(filter(_private("core_model_loading", "build_glob_alternation")(patterns)[0].search, names))
        if self._is_built and dtype in ("float16", "bfloat16"):  # it was built in that type
            kept.update(name for name, each in self._model.state_dict().items() if each.dtype == torch.float32)
        return kept & names

    def to_module(self, files: Tensors, shapes: Mapping[str, Shape]) -> tuple[Tensors, dict[str, str]]:
        """Return the tensors of files as a model with these `shapes` has them, as far as it has a place for them.

        Also return the others, each with the name that it would have in a model.
        """
        model, known = self._answering_with(shapes), dict.fromkeys([*shapes, *self.ties, *self.ties.values()], True)
        rules = _private("conversion_mapping", "get_model_conversion_mapping")(model)
        renamings, converters = (
            [rule for rule in rules if isinstance(rule, _private("core_model_loading", kind))]
            for kind in ("WeightRenaming", "WeightConverter")
        )
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        rename, prefix = _private("core_model_loading", "rename_source_key"), model.base_model_prefix
        tensors: Tensors = {}
        others: dict[str, str] = {}
        origins: dict[str, str] = {}
        pending: dict[str, Any] = {}
        for name in sorted(files, key=_private("core_model_loading", "dot_natural_key")):  # experts go by number
            progress.tick()
            new, pattern = rename(name, renamings, converters, prefix, known)
            if new not in known and name in known:
                new, pattern = name, None
            if new not in known:
                others[name] = new
                continue
            if origins.setdefault(new, name) != name and (pattern is None or new not in pending):
                raise StateError(f"{origins[new]!r} and {name!r} of the checkpoint are both {new!r} of {self.name}.")
            if pattern is None:
                tensors[new] = files[name]
                continue
            if new not in pending:
                pending[new] = copy.deepcopy(by_pattern[pattern])
            pending[new].add_tensor(new, name, pattern, Traced(files[name]))
        for new, converter in pending.items():
            with self._converting(repr(new), converter.operations):
                tensors |= _mapped(converter.convert(new, model=model, config=model.config))
        return tensors, others

    def to_files(self, tensors: Tensors) -> Tensors:
        """Return a model's tensors as `save_pretrained` writes them."""
        model = self._answering_with({name: tensor.shape for name, tensor in tensors.items()})
        traced = {name: Traced(tensor) for name, tensor in tensors.items()}
        with self._converting("the weights", ()), progress.waiting():
            return _mapped(_private("core_model_loading", "revert_weight_conversion")(model, traced))

    def _answering_with(self, shapes: Mapping[str, Shape]) -> Any:
        """Return the model. Conversions ask it for shapes, which a pipeline stage or an adapter's layer would hide."""
        self._model.get_parameter = lambda name: torch.empty(shapes[name], device="meta")
        return self._model

    @contextlib.contextmanager
    def _converting(self, what: str, operations: Iterable[object]) -> Iterator[None]:
        names = some(type(each).__name__ for each in operations)
        doing = f"transformers converts {what} of {self.name}" + (f" with {names}" if names else "")
        try:
            with torch.inference_mode(False):  # or torch would not reduce its operations to the few that we know
                yield
        except Inexpressible as error:
            raise StateError(
                f"{doing}, which needs the operation {error}. shardkeep can only rearrange a tensor's elements, so "
                "this model needs from_pretrained and save_pretrained."
            ) from None
        except CheckpointError:
            raise
        except Exception as error:
            raise StateError(f"{doing}, and the checkpoint's tensors do not fit that: {error!r:.300}.") from error


def _mapped(converted: Mapping[str, Any]) -> Tensors:
    traced = {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}
    if not all(isinstance(each, Traced) for each in traced.values()):
        raise Inexpressible("of making a new tensor")
    return {name: each.mapped for name, each in traced.items()}


def _layer_counts(config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _layer_counts(value)
        elif type(value) is int and name.endswith(("layers", "layer", "depth", "num_blocks")):
            yield name, value


def _build(model_class: Any, config: Mapping[str, Any], dtype: str | None) -> Any:
    config_class = model_class.config_class
    with contextlib.suppress(KeyError):  # a class may be built from a config of several kinds, such as a text model's
        config_class = _private("models.auto", "CONFIG_MAPPING")[config.get("model_type")]
    parsed = config_class.from_dict(_attribute(config_class, "_decode_special_floats")(copy.deepcopy(config)))
    parsed._attn_implementation = parsed._experts_implementation = "eager"  # others may be code to fetch from the hub
    with (
        torch.random.fork_rng(devices=[]),
        _private("modeling_utils", "local_torch_dtype")(DTYPES[dtype or "float32"]),
        torch.device("meta"),
        _private("initialization", "meta_device_safe_creation_ops")(),
    ):
        return model_class(parsed)


def write_description(model: Any, folder: str) -> None:
    """Write the files other than weights that `save_pretrained` writes: the configs, and any custom code.

    A generation config that only repeats the config gets the name `DEFAULT_GENERATION`, since a model that was not
    built by `from_pretrained` may have such a one in place of its own.
    """
    hollow, config = hollow_copy(model, lambda tensor: tensor), copy.deepcopy(model.config)
    config.architectures = [type(hollow).__name__]
    if _attribute(hollow, "_auto_class") is not None:
        _private("dynamic_module_utils", "custom_object_save")(hollow, folder, config=config)
    config.save_pretrained(folder)
    generation = getattr(model, "generation_config", None) if model.can_generate() else None
    if generation is not None:
        is_default = generation == type(generation).from_model_config(model.config)
        # Its `save_pretrained` refuses settings that hub models have, which must not cost a run its export.
        generation = copy.copy(generation)
        generation.compile_config = None
        generation.to_json_file(os.path.join(folder, DEFAULT_GENERATION if is_default else GENERATION))


def derived_generation_config(model: Any) -> Any:
    """Return a model's generation config if it was made from the model's config, and not read from a file."""
    generation = getattr(model, "generation_config", None)
    return generation if getattr(generation, "_from_model_config", False) else None


def take_generation_config(model: Any, saved: dict[str, Any]) -> None:
    """Replace a derived generation config as `from_pretrained` does, but keep what the user has set in it."""
    own = model.generation_config
    default = vars(type(own).from_model_config(model.config))
    new = type(own).from_dict(saved)
    vars(new).update({k: v for k, v in vars(own).items() if not k.startswith("_") and v != default.get(k)})
    model.generation_config = new


def is_resized(model: Any, config_path: str | None) -> bool:
    """Whether a model's vocabulary has another size than a config.json gives."""
    stated = stated_vocabulary(read_config(config_path)) if config_path else None
    return stated is not None and stated != getattr(model.config.get_text_config(), "vocab_size", stated)


def origin_of(model: Any) -> str | None:
    """Return the local folder that a model's config came from, which may be in the hub's cache. Nothing is fetched."""
    name = str(model.config.name_or_path or "")
    if not name or os.path.exists(name):
        return (name if os.path.isdir(name) else os.path.dirname(name) or ".") if name else None
    with contextlib.suppress(ValueError):  # it is no repository's name
        revision = getattr(model.config, "_commit_hash", None)
        cached = importlib.import_module("huggingface_hub").try_to_load_from_cache(
            name, "config.json", revision=revision
        )
        return os.path.dirname(cached) if isinstance(cached, str) else None
    return None
