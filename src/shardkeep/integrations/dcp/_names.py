"""A saved tree under the flat names that DCP's planners ask for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from shardkeep import CheckpointError, DamageError, StateError
from shardkeep._support import (
    DTYPES,
    GROUPS,
    STATE,
    STATEFUL,
    Branch,
    Builder,
    Classes,
    RankLocal,
    Source,
    Tensor,
    Unsaved,
    Value,
    keys,
    name_ranks,
    torch_dtype,
)

Steps = tuple[str | int, ...]

_MAPPINGS = ("dict", "ordered_dict", "defaultdict", *STATEFUL)


class Entry(NamedTuple):
    """The saved entry `key`, or what lies at `within` of that value."""

    key: str
    within: tuple[Any, ...] = ()


class Members(NamedTuple):
    """The parameters of an optimizer's group: by name as `get_state_dict` lists them, by number as torch does."""

    names: list[str]
    numbers: list[int]


class View(Builder):
    """A checkpoint as one rank sees it."""

    def __init__(self, source: Source, rank: int, world_size: int, per_rank: str) -> None:
        super().__init__(source, Classes(), lambda key, node: self.build(self.settle(key)))
        self._rank, self._world_size, self._policy = rank, world_size, per_rank
        #: The buffers for which this rank was given another's.
        self.borrowed: list[str] = []

    def settle(self, key: str) -> str:
        """Put one rank's own state in place of a per-rank entry at or above `key`, and return `key`."""
        for above in keys.lineage(key):
            node = self.saved.tree.get(above)
            if isinstance(node, RankLocal):
                self.saved.take_from(above, self._holder(above, node))
        return key

    def _holder(self, key: str, node: RankLocal) -> int:
        saved_size = self.saved.source.world_size
        if saved_size == self._world_size and node.holds(self._rank):
            return self._rank
        if self._policy != "first":
            if node.reason != "buffer":
                raise StateError(
                    f"{key!r} differs by rank (saved by {name_ranks(node.holders())} of {saved_size}, loaded on "
                    f"{self._world_size}), so rank {self._rank} has no value of its own. Leave it out, give "
                    "ShardkeepReader per_rank='first', or use shardkeep.load."
                )
            self.borrowed.append(key)
        return node.ranks[0][0]


class _Listing(dict[str, Any]):
    """DCP's metadata by name. It lists each entry once, but accepts aliases too, since the target is not known yet."""

    def __init__(self) -> None:
        super().__init__()
        self.aliases: dict[str, Any] = {}
        #: Errors raised on a request: `refused` for a name or anything under it, `unopened` only for what is under it.
        self.refused: dict[str, CheckpointError] = {}
        self.unopened: dict[str, CheckpointError] = {}

    def check(self, name: str) -> None:
        if name in self.refused:
            raise self.refused[name]
        if (self.refused or self.unopened) and not super().__contains__(name) and name not in self.aliases:
            while name := name.rpartition(".")[0]:
                if error := self.refused.get(name) or self.unopened.get(name):
                    raise error

    def __contains__(self, name: object) -> bool:
        self.check(str(name))
        return super().__contains__(name) or name in self.aliases

    def __missing__(self, name: str) -> Any:
        return self.aliases[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if super().__contains__(name) or name in self.aliases else default


class Names:
    """A checkpoint's entries by flat name. DCP walks dicts, and lists with a dict or tensor; all else is one value."""

    def __init__(self, view: View, source: Source) -> None:
        self._view, self._saved = view, view.saved
        self._opens_values = not source.conventions.whole_values
        self._entries: dict[str, Entry | Members] = {}
        self._listing = _Listing()
        self._paths: dict[str, Steps] = {}
        self._weights: dict[str, str] | None = None
        self._walk(keys.ROOT, (), True)
        self.metadata = Metadata(self._listing, self._paths)
        del self._view, self._saved

    def find(self, name: str) -> Entry | Members:
        self._listing.check(name)
        if name not in self._entries:
            raise StateError(f"The planner asks for {name!r}, which the checkpoint lacks.")
        return self._entries[name]

    def _add(self, path: Steps, entry: Entry | Members, listed: bool, node: Tensor | None = None) -> None:
        name, listing = _flat(path), self._listing
        described: object = BytesStorageMetadata()
        if node is not None:
            # As one chunk: shardkeep finds the stored ones, so DCP need not intersect them.
            size = torch.Size(node.shape)
            chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            described = TensorStorageMetadata(TensorProperties(DTYPES[node.dtype]), size, [chunk])
        if name in self._paths:
            if listed:
                listing.refused[name] = StateError(
                    f"Two saved entries have the name {name!r} once DCP has flattened them. Use shardkeep.load."
                )
        elif listed:
            self._entries[name], self._paths[name], listing[name] = entry, path, described
        else:
            self._entries[name], listing.aliases[name] = entry, described

    def _walk(self, key: str, path: Steps, listed: bool) -> None:
        try:
            self._add_node(key, path, listed)
        except CheckpointError as error:
            if not path:
                raise
            self._add(path, Entry(key), listed)
            self._listing.refused[_flat(path)] = error

    def _add_node(self, key: str, path: Steps, listed: bool) -> None:
        if isinstance(self._saved.tree[key], RankLocal):
            self._view.settle(key)
        node = self._saved.tree[key]
        if isinstance(node, Tensor):
            torch_dtype(key, node.dtype)
            self._add(path, Entry(key), listed, None if node.numpy else node)
        elif isinstance(node, Value):
            try:
                value = self._view.build(key) if self._opens_values else None
            except DamageError as error:  # it may lie on another node, from which it can still be had whole
                value, self._listing.unopened[_flat(path)] = None, error
            self._add_value(Entry(key), value, path, listed)
        elif isinstance(node, Branch) and node.type == "optimizer":
            self._add_optimizer(key, path, listed)
        elif isinstance(node, Branch) and self._is_walked(key):
            if path:
                self._add(path, Entry(key), False)  # for a planner that does not flatten
            for child in list(self._saved.children(key)):
                name = self._view.name(child)
                self._walk(child, (*path, name if node.type == "list" else str(name)), listed)
        elif not isinstance(node, Unsaved):
            self._add(path, Entry(key), listed)

    def _is_walked(self, key: str) -> bool:
        node = self._saved.tree[key]
        if isinstance(node, Branch):
            is_list = node.type == "list"
            return any(map(self._is_walked, self._saved.children(key))) if is_list else node.type in _MAPPINGS
        return isinstance(node, RankLocal) or (isinstance(node, Tensor) and not node.numpy)

    def _add_value(self, entry: Entry, value: Any, path: Steps, listed: bool) -> None:
        is_walked = isinstance(value, Mapping | list) and _holds_dict_or_tensor(value)
        self._add(path, entry, listed and not is_walked)
        if is_walked:
            for name, member in value.items() if isinstance(value, Mapping) else enumerate(value):
                step = str(name) if isinstance(value, Mapping) else name
                self._add_value(Entry(entry.key, (*entry.within, name)), member, (*path, step), listed)

    def _add_optimizer(self, key: str, path: Steps, listed: bool) -> None:
        """List an optimizer as `get_state_dict` does. The flattened form and torch's own form are aliases."""
        state, groups = keys.join(key, STATE), keys.join(key, GROUPS)
        for child in list(self._saved.children(key)):
            if child not in (state, groups):
                self._walk(child, (*path, str(self._view.name(child))), listed)
        members: dict[int, Members] = {}
        options: dict[int, list[tuple[str, Any]]] = {}
        for number, (member, name, group) in enumerate(self._parameters(groups)):
            each = members.setdefault(group["index"], Members([], []))
            each.names.append(name)
            each.numbers.append(number)
            options.setdefault(group["index"], []).append((member, group["options"]))
            self._add_value(Entry(member, ("options",)), group["options"], (*path, "param_groups", name), False)
            if (slots := keys.join(state, keys.last(member))) in self._saved.tree:
                self._walk(slots, (*path, STATE, name), listed)
                self._walk(slots, (*path, STATE, str(number)), False)
        for index, ((member, first), *others) in options.items():
            at = (*path, "param_groups", index)
            if any(repr(other) != repr(first) for _, other in others):
                self._add(at, Entry(member), listed)
                self._listing.refused[_flat(at)] = StateError(
                    f"Group {index} of {key!r} had different options on different ranks. Load it with "
                    "flatten_optimizer_state_dict=True, or with shardkeep.load."
                )
            else:
                self._add_value(Entry(member, ("options",)), first, at, listed)
                self._add((*at, "params"), members[index], listed)

    def _parameters(self, groups: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """Each parameter's entry in `groups`, its name within its module, and its group. A tied one comes once."""
        nodes = self._saved.tree
        if self._weights is None:
            self._weights = {keys.dotted(key): key for key, node in nodes.items() if isinstance(node, Tensor)}
        seen = set()
        for member in self._saved.children(groups):
            name = str(self._view.name(member))
            weight = self._weights.get(name, name)
            node = nodes.get(weight)
            stored = (node.same_as if isinstance(node, Tensor) else None) or weight
            if stored not in seen:
                seen.add(stored)
                yield member, str(self._view.name(weight)), self._view.build(member)


def _flat(path: Steps) -> str:
    return ".".join(map(str, path))


def _holds_dict_or_tensor(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_dict_or_tensor, value))
    return isinstance(value, Mapping | torch.Tensor)
