"""What a format's writer works from: a checkpoint as Python objects, with a `MappedTensor` for each tensor."""

from __future__ import annotations

import argparse
import dataclasses
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardkeep._core import keys
from shardkeep._core.tree import Branch, Tensor
from shardkeep._errors import StateError, log, some
from shardkeep._formats.registry import TOKENIZER_FOLDER
from shardkeep._io.file_copy import write_small_file
from shardkeep._io.source import Source
from shardkeep._io.torch_dtypes import torch_dtype
from shardkeep._mapping.families import EMBEDDING
from shardkeep._mapping.mapped_tensors import MappedTensor, SavedTensor
from shardkeep._mapping.streaming import TensorReader
from shardkeep._state.build import Builder
from shardkeep._state.optimizers import GROUPS, STATE
from shardkeep._state.records import Classes, Record
from shardkeep._storage.directory import Directory

#: Names the note of a checkpoint that was saved through Megatron's API.
MEGATRON_NOTE = "megatron"
CONFIG = "config.json"


class LazyState(Builder):
    """Builds a state without reading tensors. Tied ones are one `MappedTensor`; per-rank state is as in `read`."""

    def __init__(self, source: Source, dtype: str | None) -> None:
        super().__init__(source, Classes())
        self._source, self.dtype = source, dtype
        self._views: dict[MappedTensor, MappedTensor] = {}

    def find(self, name: str | None) -> str:
        """The key of the container that `name` spells, with `/` or `.` between its parts."""
        if name is None:
            return keys.ROOT
        tree = self._source.tree
        branches = [key for key, node in tree.items() if isinstance(node, Branch)]
        key = name if name in tree else next((key for key in branches if keys.dotted(key) == name), None)
        if key is None or not isinstance(tree[key], Branch):
            problem = "There is no key" if key is None else "A single entry cannot be converted, and that is"
            choices = some(repr(key) for key in branches if key and "/" not in key)
            advice = f"The containers at the top are {choices}." if choices else "Leave the key out."
            raise StateError(f"{problem} {name!r} in {self._source.location}. {advice}")
        return key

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
            self._views[stored] = SavedTensor(stored.key, stored.node, None if counts_steps else self.dtype)
        return self._views[stored]

    def container(self, key: str, node: Branch, items: dict[Any, Any]) -> Any:
        if node.type == "optimizer":
            return self._as_torch_optimizer(items)
        return super().container(key, node, items)

    def _as_torch_optimizer(self, items: dict[Any, Any]) -> dict[Any, Any]:
        """Return the state as DCP's `get_optimizer_state_dict` has it: by parameter name within the module."""
        members, state = items.pop(GROUPS, {}), items.pop(STATE, {})
        tree = self._source.tree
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


@dataclass
class Conversion:
    """What a format's writer is given: the source as Python objects, the user's choices, and a directory to fill."""

    source: Source
    directory: Directory
    key: str | None
    dtype: str | None
    shard_size: int
    #: Flags that the writer leaves for the report.
    flags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.state, self.reader = LazyState(self.source, self.dtype), TensorReader(self.source)
        self.root = self.state.find(self.key)

    @property
    def from_megatron(self) -> bool:
        return MEGATRON_NOTE in self.source.notes

    @property
    def has_gpt(self) -> bool:
        return keys.join(self.root, EMBEDDING.megatron) in self.source.tree

    def model_files(self) -> dict[str, str]:
        """Return the user files by their base names. Megatron keeps a tokenizer in a folder, unlike Hugging Face."""
        files = self.source.local_files
        moved = {name.removeprefix(f"{TOKENIZER_FOLDER}/"): path for name, path in files.items()}
        return moved if len(moved) == len(files) else dict(files)

    def model_tensors(self) -> dict[str, MappedTensor]:
        """Return the model's tensors by their dotted names."""
        root = self._model_key()
        flat: dict[str, Any] = flatten(self.state.mapping(root))
        tensors = {name: value for name, value in flat.items() if isinstance(value, MappedTensor)}
        if not tensors:
            raise StateError(f"There is no tensor in {keys.show(root)}.")
        if others := [repr(name) for name, value in flat.items() if name not in tensors and value is not None]:
            log.warning("These entries are not tensors, and are left out: %s.", some(others))
        return tensors

    def _model_key(self) -> str:
        """Return the key of the model's container. That is the root if the state has only a model's tensors."""
        if self.key is not None:
            return self.root
        if isinstance(self.source.tree.get("model"), Branch):
            return "model"
        tops = {top: self.source.tree[top] for top in self.state.saved.children(keys.ROOT)}
        containers = [repr(top) for top, node in tops.items() if isinstance(node, Branch)]
        if containers and not self.from_megatron and not any(isinstance(node, Tensor) for node in tops.values()):
            raise StateError(f"{self.source.location} has no 'model'. Give one of these keys: {some(containers)}.")
        return keys.ROOT

    def add_files(self, extras: dict[str, str] | dict[str, str | bytes]) -> None:
        for name, contents in extras.items():
            if self.directory.size(name) is not None:
                raise StateError(f"The saved file {name!r} has a name that this format needs for itself.")
            write_small_file(self.directory, name, contents)
