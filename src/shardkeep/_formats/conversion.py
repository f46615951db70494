"""What a format's writer works from: a checkpoint as Python objects, with a `MappedTensor` for each tensor."""

from __future__ import annotations

import argparse
import dataclasses
import re
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardkeep._core import keys
from shardkeep._core.tree import COMPOSITES, SEQUENCES, Branch, Tensor
from shardkeep._errors import StateError, log, some
from shardkeep._formats import hf
from shardkeep._formats.registry import TOKENIZER_FOLDER
from shardkeep._io.file_copy import write_small_file
from shardkeep._io.source import Source
from shardkeep._io.torch_dtypes import torch_dtype
from shardkeep._mapping import quantization
from shardkeep._mapping.families import EMBEDDING
from shardkeep._mapping.mapped_tensors import MappedTensor, SavedTensor
from shardkeep._mapping.mapping import Mapping
from shardkeep._mapping.model_config import read_config
from shardkeep._mapping.streaming import TensorReader
from shardkeep._mapping.transformers_rules import Rules
from shardkeep._state.build import Builder
from shardkeep._state.composites import kind_text
from shardkeep._state.optimizers import GROUPS, STATE
from shardkeep._state.records import Classes, Record
from shardkeep._storage.directory import Directory

#: Names the note of a checkpoint that was saved through Megatron's API.
MEGATRON_NOTE = "megatron"
#: What trainers keep beside a model's weights when those are the top-level keys, as torchtitan's are.
_NOT_WEIGHTS = re.compile(
    r"(optim(izer)?s?|optimizer_states|(lr_)?schedulers?|dataloader|train_state|rng(_state)?|(grad_)?scaler|ema)(\..*)?"
)


class LazyState(Builder):
    """Builds a state without reading tensors. Tied ones are one `MappedTensor`; per-rank state is as in `read`."""

    def __init__(self, saved: Mapping, dtype: str | None) -> None:
        super().__init__(saved, Classes())
        self.dtype = dtype
        self._views: dict[MappedTensor, MappedTensor] = {}
        nodes = saved.source.tree.items() if dtype else ()
        self._scales = quantization.scales_in({keys.dotted(k): n.dtype for k, n in nodes if isinstance(n, Tensor)})

    def mapping(self, key: str) -> dict[Any, Any]:
        built = self.build(key)
        if buffers := some(map(repr, self.differing_buffers)):
            log.warning("These buffers differed by rank, and are written as the first had them: %s.", buffers)
        if not isinstance(built, dict):
            raise StateError(f"{keys.show(key)} is a {type(built).__name__}. Only a dict or a module can be converted.")
        return built

    def _tensor(self, key: str, node: Tensor) -> MappedTensor:
        (stored,) = self.saved.tensor(key, node).saved()
        torch_dtype(key, node.dtype)
        if stored not in self._views:
            counts_steps = not node.shape and keys.dotted(key).rpartition(".")[2] == "step"  # bfloat16 rounds 257
            parent = self.saved.tree[keys.parent(key)]
            is_inner = isinstance(parent, Branch) and parent.type in COMPOSITES
            stays = counts_steps or is_inner or keys.dotted(stored.key) in self._scales
            self._views[stored] = SavedTensor(stored.key, stored.node, None if stays else self.dtype)
        return self._views[stored]

    def container(self, key: str, node: Branch, items: dict[Any, Any]) -> Any:
        if node.type in COMPOSITES:
            raise StateError(
                f"{key!r} is {kind_text(node)}, which only shardkeep's format can hold. Leave it out with drop= or "
                "--drop, or load the model and make it dense first."
            )
        if node.type == "optimizer":
            return self._as_torch_optimizer(items)
        return super().container(key, node, items)

    def _as_torch_optimizer(self, items: dict[Any, Any]) -> dict[Any, Any]:
        """Return the state as DCP's `get_optimizer_state_dict` has it: by parameter name within the module."""
        members, state = items.pop(GROUPS, {}), items.pop(STATE, {})
        tree = self.saved.source.tree
        modules = [
            f"{keys.dotted(k)}." for k, node in tree.items() if isinstance(node, Branch) and node.type == "module"
        ]
        prefix = next((module for module in modules if all(name.startswith(module) for name in members)), "")
        groups: dict[int, dict[str, Any]] = {}
        for name, group in members.items():
            groups.setdefault(group["index"], group["options"] | {"params": []})["params"].append(name[len(prefix) :])
        state = {name[len(prefix) :]: slots for name, slots in state.items()}
        return {"state": state, "param_groups": [groups[index] for index in sorted(groups)], **items}


def members_of(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, position or attribute. None for anything else."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Record):
        return value.data
    is_dataclass = dataclasses.is_dataclass(value) and hasattr(value, "__dict__")
    return vars(value) if is_dataclass or isinstance(value, argparse.Namespace | types.SimpleNamespace) else None


def holds_tensor(value: Any) -> bool:
    return isinstance(value, MappedTensor) or any(map(holds_tensor, (members_of(value) or {}).values()))


def flatten(state: dict[Any, Any]) -> dict[str, Any]:
    """Every tensor, and each largest part that holds none, under its path joined by dots."""

    def walk(prefix: str, members: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in members.items():
            if not isinstance(value, MappedTensor) and holds_tensor(value):
                yield from walk(f"{prefix}{name}.", members_of(value) or {})
            else:
                yield f"{prefix}{name}", value

    flat: dict[str, Any] = {}
    for name, value in walk("", state):
        add_once(flat, name, value)
    return flat


def add_once(flat: dict[str, Any], name: str, value: Any) -> None:
    if name in flat:
        raise StateError(f"Two entries get the name {name!r} when their keys are joined by dots. Convert one subtree.")
    flat[name] = value


def _without(saved: Mapping, patterns: Sequence[str]) -> Mapping:
    """Remove the entries that match the globs of `drop`."""
    dropped = sorted(keys.matching(saved.tree, patterns, "drop"))
    for key in set(map(keys.parent, dropped)).difference(dropped):
        if isinstance(node := saved.tree[key], Branch) and node.type in (*SEQUENCES, *COMPOSITES, "namedtuple"):
            raise StateError(f"drop would leave a gap in {key!r}, which is a {node.type}. Drop all of it, or none.")
    saved.remove(*dropped)
    return saved


def _find(saved: Mapping, name: str) -> tuple[Mapping, str]:
    """Return the key of the container that `name` spells, with `/` or `.` between its parts.

    If it spells the start of some names within a container, as of a submodule's, they get a container of their own.
    """
    branches = {keys.dotted(key): key for key, node in saved.tree.items() if isinstance(node, Branch)}
    dotted = keys.dotted(name).rstrip(".")
    key = name if name in saved.tree else branches.get(dotted)
    if key is not None and isinstance(saved.tree[key], Branch):
        return saved, key
    for outer, parent in branches.items() if key is None else ():
        if dotted.startswith(f"{outer}." if outer else ""):
            start = dotted[len(outer) :].lstrip(".")
            inner, below = keys.join(parent, start), saved.children(parent)
            rests = {each: keys.last(each)[len(start) + 1 :] for each in below if each.startswith(f"{inner}.")}
            if rests and inner not in saved.tree:
                moved = saved.moved({each: keys.join(inner, keys.component(rest)) for each, rest in rests.items()})
                moved.put(inner, Branch("module") if saved.tree[parent] == Branch("module") else Branch("dict"))
                return moved, inner
    problem = "There is no key" if key is None else "A single entry cannot be converted, and that is"
    choices = some(repr(key) for key in branches.values() if key and "/" not in key)
    advice = f"The containers at the top are {choices}." if choices else "Leave the key out."
    raise StateError(f"{problem} {name!r} in {saved.source.location}. {advice}")


def is_training_state(saved: Mapping, key: str) -> bool:
    """Whether an entry beside a model's weights is an optimizer's, a scheduler's or the like."""
    node, name = saved.tree[key], keys.last(key)
    if isinstance(node, Tensor):
        return name.endswith((".exp_avg", ".exp_avg_sq", ".momentum_buffer")) or name.startswith("optimizer.state.")
    is_stateful = isinstance(node, Branch) and node.type in ("optimizer", "object")
    has_groups = any(keys.last(child).startswith("param_groups") for child in saved.children(key))
    return is_stateful or has_groups or bool(_NOT_WEIGHTS.fullmatch(name))


@dataclass
class Conversion:
    """What a format's writer is given: the source as Python objects, the user's choices, and a directory to fill."""

    source: Source
    directory: Directory
    key: str | None
    dtype: str | None
    shard_size: int
    #: The local paths of files that the user has given, which replace the source's own of their names.
    given_files: dict[str, str] = field(default_factory=dict)
    drop: Sequence[str] = ()
    #: Flags that the writer leaves for the report.
    flags: tuple[str, ...] = ()
    #: In an export: the model's own rules, and its active adapter.
    rules: Rules | None = None
    adapter: str | None = None
    #: Logs a warning. Of several ranks that do the same, one is enough.
    warn: Callable[..., None] = field(default_factory=lambda: log.warning)

    def __post_init__(self) -> None:
        saved = _without(Mapping(self.source), self.drop)
        saved, self.root = (saved, keys.ROOT) if self.key is None else _find(saved, self.key)
        self.state, self.reader = LazyState(saved, self.dtype), TensorReader(self.source)

    @property
    def files(self) -> dict[str, str]:
        return self.source.local_files | self.given_files

    def read(self, name: str) -> dict[str, Any]:
        """Return the contents of one of the model's JSON files, or nothing if there is no such file."""
        files = self.model_files()
        return read_config(files[name]) if name in files else {}

    @property
    def from_megatron(self) -> bool:
        return MEGATRON_NOTE in self.source.notes

    @property
    def has_gpt(self) -> bool:
        return keys.join(self.root, EMBEDDING.megatron) in self.state.saved.tree

    def model_files(self) -> dict[str, str]:
        """Return the user files by their base names. Megatron keeps a tokenizer in a folder, unlike Hugging Face."""
        files = self.source.local_files
        moved = {name.removeprefix(f"{TOKENIZER_FOLDER}/"): path for name, path in files.items()}
        return (moved if len(moved) == len(files) else files) | self.given_files

    def model_tensors(self) -> dict[str, MappedTensor]:
        """Return the model's tensors by their dotted names, with no cast."""
        root, saved = self.model_key, Mapping(self.state.saved)
        tops = saved.children(root) if root == keys.ROOT and saved.tree[root] != Branch("module") else []
        if any(isinstance(saved.tree[key], Tensor) for key in tops) and hf.NOTE not in self.source.notes:
            saved.remove(*(others := [key for key in tops if is_training_state(saved, key)]))
            if others:
                self.warn("These entries are taken for training state, and are left out: %s.", some(map(repr, others)))
        flat: dict[str, Any] = flatten(LazyState(saved, None).mapping(root))
        tensors = {name: value for name, value in flat.items() if isinstance(value, MappedTensor)}
        if not tensors:
            raise StateError(f"There is no tensor in {keys.show(root)}.")
        if others := [repr(name) for name, value in flat.items() if name not in tensors and value is not None]:
            self.warn("These entries are not tensors, and are left out: %s.", some(others))
        return tensors

    @property
    def model_key(self) -> str:
        """The key of the model's container. That is the root if the state has a model's tensors at the top."""
        if self.key is not None:
            return self.root
        tree = self.state.saved.tree
        for usual in "model", "state_dict":  # the second is Lightning's
            if isinstance(tree.get(usual), Branch):
                return usual
        tops = {top: tree[top] for top in self.state.saved.children(keys.ROOT)}
        containers = [repr(top) for top, node in tops.items() if isinstance(node, Branch)]
        if containers and not self.from_megatron and not any(isinstance(node, Tensor) for node in tops.values()):
            raise StateError(f"{self.source.location} has no 'model'. Give one of these keys: {some(containers)}.")
        return keys.ROOT

    def add_files(self, extras: dict[str, str] | dict[str, str | bytes]) -> None:
        for name, contents in extras.items():
            if self.directory.size(name) is not None:
                raise StateError(f"The saved file {name!r} has a name that this format needs for itself.")
            write_small_file(self.directory, name, contents)
