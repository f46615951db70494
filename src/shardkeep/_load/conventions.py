"""Arrange another format's entries for a target, where its own loader would match them by something other than key."""

from __future__ import annotations

from typing import Any

import torch

from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._core.tree import Branch, Tensor, Tree, Value
from shardkeep._errors import StateError
from shardkeep._io.device_copy import Fence
from shardkeep._io.source import Source
from shardkeep._io.tensor_reads import Reads
from shardkeep._mapping.mapping import Mapping
from shardkeep._mapping.rename import Rename, Renamer
from shardkeep._state import values
from shardkeep._state.build import allocate
from shardkeep._state.capture import Capture
from shardkeep._state.held import HeldBranch, HeldObject, HeldOptimizer, HeldParts, leaves_of, nodes_of
from shardkeep._state.optimizers import GROUPS, NOT_OPTIONS, STATE, name_of
from shardkeep._state.records import Classes

_PARAM_GROUPS = "param_groups"


def fit(source: Source, capture: Capture, rename: Rename | None) -> Source | Mapping:
    """Return `source` with its entries under the keys that a target has for them, before any `rename`."""
    return _Fitter(source).fit(capture, rename) if any(source.conventions) else source


class _Fitter:
    """Applies the conventions, each as a mapping on the last. `saved` previews the entries after the user's rename."""

    def __init__(self, source: Source) -> None:
        self._mapping = Mapping(source)

    @property
    def _tree(self) -> Tree:
        return self._mapping.tree

    def fit(self, capture: Capture, rename: Rename | None) -> Mapping:
        held, conventions = list(nodes_of(capture.root)), self._mapping.source.conventions
        new_key = None if rename is None else Renamer(rename, {node.key for node in held})
        if conventions.torch_optimizers:
            self._mount_optimizer([node.key for node in held if isinstance(node, HeldOptimizer)])
        if conventions.bare_weights:
            self._mount(capture, Mapping(self._mapping, new_key))
        if conventions.flat_names:
            self._match_flat_names(capture, Mapping(self._mapping, new_key))
        saved = Mapping(self._mapping, new_key)
        for node in held:
            if conventions.torch_optimizers and isinstance(node, HeldOptimizer) and node.state is None:
                self._name_optimizer(node, saved)
        return self._mapping

    def _move(self, moves: dict[str, str]) -> None:
        self._mapping = self._mapping.moved(moves)

    def _mount_optimizer(self, optimizers: list[str]) -> None:
        """Put a file of one optimizer's `state_dict()` under the key of the target's only optimizer."""
        top = self._mapping.children(keys.ROOT)
        if set(top) == {STATE, _PARAM_GROUPS} and len(optimizers) == 1 and optimizers[0] not in (keys.ROOT, *top):
            self._move({key: keys.join(optimizers[0], key) for key in top})

    def _mount(self, capture: Capture, saved: Mapping) -> None:
        """Put a file of bare weights under the key of the target's model."""
        if not isinstance(capture.root, HeldBranch):
            return
        children = capture.root.children
        if any(isinstance(node, Branch) for key, node in saved.tree.items() if key and "_extra_state" not in key):
            return
        # Any Parts counts, so that all ranks decide alike: a rank may hold none of its parts.
        modules = [
            name
            for name, held in children.items()
            if isinstance(held, HeldParts) or (isinstance(held, HeldObject) and isinstance(held.obj, torch.nn.Module))
        ]
        name = keys.of_model(children, modules)
        if name is not None and name not in saved.tree:
            self._move({key: keys.join(name, key) for key in self._tree if key and "/" not in key})

    def _match_flat_names(self, capture: Capture, saved: Mapping) -> None:
        """Match entries by dotted name. DCP knows an entry by that alone, and turns every dict key into a string."""
        target_keys = {held.key for held in leaves_of(capture.root)}
        absent = {_flat_name(key): key for key in target_keys if key not in saved.tree}
        spare = (key for key, node in saved.tree.items() if key not in target_keys and not isinstance(node, Branch))
        moves = {key: absent[_flat_name(key)] for key in spare if _flat_name(key) in absent} if absent else {}
        if moves := {old: new for old, new in moves.items() if saved.origin(old) == old and new not in self._tree}:
            self._move(moves)

    def _name_optimizer(self, held: HeldOptimizer, saved: Mapping) -> None:
        """Convert torch's `state` and `param_groups`, by number or by name, to state by parameter key."""
        key = saved.origin(held.key)
        groups_key, state_key = keys.join(key, _PARAM_GROUPS), keys.join(key, STATE)
        is_flat = groups_key not in self._tree and self._unflatten(key)
        if groups_key not in self._tree:
            return
        state_keys = self._mapping.children(state_key)
        groups = self._build(groups_key)
        if is_flat:
            groups = [{**options, "params": [name]} for name, options in groups.items()]
        if type(groups) is not list or not all(type(g) is dict and type(g.get("params")) is list for g in groups):
            return
        names = self._parameter_names(held, saved, [group["params"] for group in groups])
        entries = {keys.last(child).strip("'"): child for child in state_keys}
        moves, made = {}, {}
        members = ((index, each) for index, group in enumerate(held.groups) for _, found in group for each in found)
        positions = {name_of(saved.origin(parameter.key)): index for index, parameter in members}
        for index, group in enumerate(groups):
            options = {name: value for name, value in group.items() if name not in NOT_OPTIONS}
            if is_flat and group["params"][0] in names:  # the flat form does not keep the groups' positions
                index = positions[names[group["params"][0]][0]]
            encoded = values.Encoder(Classes(), arrays=True).encode({"index": index, "options": options}, groups_key)
            for parameter in group["params"]:
                for name in names.get(parameter, ()):
                    made[f"{keys.join(key, GROUPS)}/{name}"] = encoded
                if parameter in names and (entry := entries.get(keys.component(parameter).strip("'"))):
                    moves[entry] = keys.join(state_key, names[parameter][0])
        self._mapping.remove(groups_key)
        self._move(moves)
        self._mapping.put(key, Branch("optimizer"))
        for part in (STATE, GROUPS):
            self._mapping.put(keys.join(key, part), Branch("dict"))
        for member, encoded in made.items():
            self._mapping.put_value(member, encoded)

    def _unflatten(self, key: str) -> bool:
        """Undo DCP's flat optimizer form: `state.<parameter>.<field>` and `param_groups.<parameter>.<option>`."""
        moves = {}
        for child in self._mapping.children(key):
            part, _, rest = keys.last(child).partition(".")
            parameter, _, field = rest.rpartition(".")
            if part in (STATE, _PARAM_GROUPS) and parameter:
                moves[child] = f"{keys.join(key, part)}/{keys.component(parameter)}/{field}"
        if moves:
            self._move(moves)
        return bool(moves)

    def _parameter_names(self, held: HeldOptimizer, saved: Mapping, listed: list[list[Any]]) -> dict[Any, list[str]]:
        """Our names for each of the saved optimizer's parameters. A tied one has several."""
        flat = [parameter for group in listed for parameter in group]
        origins = [[saved.origin(p.key) for p in parameters] for group in held.groups for _, parameters in group]
        if all(type(parameter) is int for parameter in flat):
            if list(map(len, listed)) != list(map(len, held.groups)):
                raise StateError(
                    f"{held.key!r} was saved with groups of {list(map(len, listed))} parameters, and the target's have "
                    f"{list(map(len, held.groups))}. That optimizer knows them only by position: group them as before."
                )
            return {number: list(map(name_of, each)) for number, each in zip(flat, origins, strict=True)}
        known, names = set(map(str, flat)), {}
        owners: dict[str, list[str]] = {}
        for members, each in zip((m for group in held.groups for m in group), origins, strict=True):
            for origin in each:
                steps = origin.split("/")
                endings = (".".join(steps[at:]) for at in range(len(steps)))
                name = next((ending for ending in endings if ending in known), None)
                if name is not None and owners.setdefault(name, each) is not each:
                    raise StateError(f"{name!r} of {held.key!r} could be {owners[name][0]!r} or {origin!r}.")
                if name is not None:
                    # Under FSDP1 one tensor holds several parameters. Otherwise these are one weight's names.
                    names[name] = [name_of(one) for one in ([origin] if members[1][0].carve else each)]
        return names

    def _build(self, key: str) -> Any:
        """Read a small subtree now, and return it as Python values."""
        node = self._tree[key]
        if isinstance(node, Value):
            return values.decode(self._mapping.value(key, node), Classes(), key)
        if isinstance(node, Tensor):
            return self._small_tensor(key, node)
        items = {keys.parse_component(keys.last(c), bytes): self._build(c) for c in self._mapping.children(key)}
        if isinstance(node, Branch) and node.type in ("list", "tuple"):
            ordered = [items[position] for position in range(len(items))]
            return ordered if node.type == "list" else tuple(ordered)
        return items

    def _small_tensor(self, key: str, node: Tensor) -> torch.Tensor:
        """Read a scalar tensor that is an optimizer's option, such as a learning rate."""
        if any(size != 1 for size in node.shape):
            raise StateError(f"{key!r} is an optimizer's option of shape {list(node.shape)}. Only scalars are read.")
        target = allocate(key, node, node.dtype, torch.device("cpu"))
        Reads(self._mapping.source, list(self._mapping.tensor(key, node).reads(whole(node.shape), target))).run(Fence())
        return target


def _flat_name(key: str) -> str:
    return ".".join(part.strip("'") for part in key.split("/"))
