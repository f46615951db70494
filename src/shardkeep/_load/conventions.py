"""Arrange another format's entries for a target, where its own loader would match them by something other than key."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch

from shardkeep._core import keys
from shardkeep._core.boxes import Box
from shardkeep._core.tree import Branch, Node, Tensor, Tree, Value, children_of
from shardkeep._errors import StateError
from shardkeep._io.source import Chunk, Source
from shardkeep._mapping.mapping import Saved
from shardkeep._mapping.rename import Rename, Renamer
from shardkeep._state import values
from shardkeep._state.capture import Capture
from shardkeep._state.flatten import Ties
from shardkeep._state.held import HeldBranch, HeldObject, HeldOptimizer, HeldParts, HeldTensor, leaves_of, nodes_of
from shardkeep._state.optimizers import GROUPS, NOT_OPTIONS, STATE, name_of
from shardkeep._state.records import Classes

_PARAM_GROUPS = "param_groups"


class Fitted:
    """A source with some entries under other keys. Ranks with different targets arrange it differently."""

    def __init__(self, base: Source, read_whole: Callable[[str, Tensor], torch.Tensor]) -> None:
        self.base, self.location, self.world_size = base, base.location, base.world_size
        self._read_whole = read_whole
        self.tree: Tree = dict(base.tree)
        self._origins: dict[str, str] = {}
        self._made: dict[str, bytes] = {}

    def origin(self, key: str) -> str:
        return self._origins.get(key, key)

    def rank_tree(self, rank: int) -> Tree:
        return {}

    def value(self, key: str, node: Value) -> bytes:
        return self._made[key] if key in self._made else self.base.value(self.origin(key), node)

    def shard_count(self, node: Tensor) -> int:
        return self.base.shard_count(node)

    def _stored(self, key: str, node: Tensor) -> tuple[str, Tensor]:
        key = self.origin(node.same_as or key)
        stored = self.base.tree[key]
        assert isinstance(stored, Tensor)
        return key, stored

    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        return self.base.chunks(*self._stored(key, node), box)

    def look_up(self, boxes: Sequence[tuple[str, Tensor, Box]]) -> None:
        self.base.look_up([(*self._stored(key, node), box) for key, node, box in boxes])

    def close(self) -> None:
        self.base.close()

    def fit(self, capture: Capture, rename: Rename | None) -> Fitted:
        held = list(nodes_of(capture.root))
        new_key = None if rename is None else Renamer(rename, {node.key for node in held})
        if self.base.conventions.bare_weights:
            self._mount(capture, Saved(self, new_key))
        if self.base.conventions.flat_names:
            self._match_flat_names(capture, Saved(self, new_key))
        saved = Saved(self, new_key)
        for node in held:
            if isinstance(node, HeldOptimizer) and node.state is None:
                self._name_optimizer(node, saved)
        if self.base.conventions.drops_ties:
            self._tie([node for node in held if isinstance(node, HeldTensor)], saved)
        return self

    def _move(self, moves: dict[str, str]) -> None:
        """Give new keys to some entries and to all below them. Containers that this empties are dropped."""
        new_keys: dict[str, str] = {}
        for key in self.tree:
            if key in moves:
                new_keys[key] = moves[key]
            elif key and keys.parent(key) in new_keys:
                new_keys[key] = keys.join(new_keys[keys.parent(key)], keys.last(key))
        old, self.tree = self.tree, {keys.ROOT: Branch("dict")}
        origins, made, filled = dict(self._origins), dict(self._made), children_of(old)
        for key, node in old.items():
            new = new_keys.get(key, key)
            if isinstance(node, Tensor) and node.same_as in new_keys:
                node = msgspec.structs.replace(node, same_as=new_keys[node.same_as or ""])
            if new != key:
                self._origins[new] = origins.get(key, key)
                if key in made:
                    self._made[new] = made[key]
            self._put(new, node)
        left = children_of(self.tree)
        for key in reversed(list(self.tree)):
            if key and key in filled and not left.get(key):
                del self.tree[key]
                left[keys.parent(key)].remove(key)

    def _put(self, key: str, node: Node) -> None:
        if key and keys.parent(key) not in self.tree:
            self._put(keys.parent(key), Branch("dict"))
        self.tree[key] = node

    def _mount(self, capture: Capture, saved: Saved) -> None:
        """A file of bare weights belongs to the target's model."""
        if not isinstance(capture.root, HeldBranch):
            return
        children = capture.root.children
        if any(isinstance(node, Branch) for key, node in saved.nodes.items() if key and "_extra_state" not in key):
            return
        modules = [
            name
            for name, held in children.items()
            if isinstance(held, HeldParts) or (isinstance(held, HeldObject) and isinstance(held.obj, torch.nn.Module))
        ]
        name = "model" if "model" in children else modules[0] if len(modules) == 1 else None
        if name is not None and name not in saved.nodes:
            self._move({key: keys.join(name, key) for key in self.tree if key and "/" not in key})

    def _match_flat_names(self, capture: Capture, saved: Saved) -> None:
        """DCP knows an entry by its dotted name alone, and turns every dict key into a string."""
        wanted = {held.key for held in leaves_of(capture.root)}
        absent = {_flat_name(key): key for key in wanted if key not in saved.nodes}
        spare = (key for key, node in saved.nodes.items() if key not in wanted and not isinstance(node, Branch))
        moves = {key: absent[_flat_name(key)] for key in spare if _flat_name(key) in absent} if absent else {}
        if moves := {old: new for old, new in moves.items() if saved.origin(old) == old and new not in self.tree}:
            self._move(moves)

    def _tie(self, tensors: list[HeldTensor], saved: Saved) -> None:
        """Of weights that share their memory, safetensors stores one."""
        ties = Ties()
        groups: dict[int, list[HeldTensor]] = {}
        for held in tensors:
            first = (ties.earlier(held) if held.pieces else None) or held
            groups.setdefault(id(first.obj), []).append(held)
        for group in groups.values():
            stored = next((held.key for held in group if isinstance(saved.nodes.get(held.key), Tensor)), None)
            if stored is None:
                continue
            node = saved.nodes[stored]
            assert isinstance(node, Tensor)
            for held in group:
                if held.key not in saved.nodes and held.key not in self.tree:
                    self._put(held.key, Tensor(node.dtype, node.shape, same_as=saved.origin(stored)))

    def _name_optimizer(self, held: HeldOptimizer, saved: Saved) -> None:
        """From torch's `state` and `param_groups`, by number or by name, to state by parameter key."""
        key = saved.origin(held.key)
        groups_key, state_key = keys.join(key, _PARAM_GROUPS), keys.join(key, STATE)
        is_flat = groups_key not in self.tree and self._unflatten(key)
        if groups_key not in self.tree:
            return
        children = children_of(self.tree)
        groups = self._build(groups_key, children)
        if is_flat:
            groups = [{**options, "params": [name]} for name, options in groups.items()]
        if type(groups) is not list or not all(type(g) is dict and type(g.get("params")) is list for g in groups):
            return
        names = self._parameter_names(held, saved, [group["params"] for group in groups])
        entries = {keys.last(child).strip("'"): child for child in children.get(state_key, ())}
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
        self.tree = {each: node for each, node in self.tree.items() if not keys.is_under(each, groups_key)}
        self._move(moves)
        self._put(key, Branch("optimizer"))
        for part in (STATE, GROUPS):
            self._put(keys.join(key, part), Branch("dict"))
        self.tree |= dict.fromkeys(made, Value())
        self._made |= made

    def _unflatten(self, key: str) -> bool:
        """DCP can flatten an optimizer to `state.<parameter>.<slot>` and `param_groups.<parameter>.<option>`."""
        moves = {}
        for child in children_of(self.tree).get(key, ()):
            part, _, rest = keys.last(child).partition(".")
            parameter, _, field = rest.rpartition(".")
            if part in (STATE, _PARAM_GROUPS) and parameter:
                moves[child] = f"{keys.join(key, part)}/{keys.component(parameter)}/{field}"
        if moves:
            self._move(moves)
        return bool(moves)

    def _parameter_names(self, held: HeldOptimizer, saved: Saved, listed: list[list[Any]]) -> dict[Any, list[str]]:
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

    def _build(self, key: str, children: dict[str, list[str]]) -> Any:
        """A small subtree, read at once."""
        node = self.tree[key]
        if isinstance(node, Value):
            return values.decode(self.value(key, node), Classes(), key)
        if isinstance(node, Tensor):
            return self._small_tensor(key, node)
        items = {keys.parse_component(keys.last(c), bytes): self._build(c, children) for c in children.get(key, ())}
        if isinstance(node, Branch) and node.type in ("list", "tuple"):
            ordered = [items[position] for position in range(len(items))]
            return ordered if node.type == "list" else tuple(ordered)
        return items

    def _small_tensor(self, key: str, node: Tensor) -> torch.Tensor:
        """An option such as a learning rate."""
        if any(size != 1 for size in node.shape):
            raise StateError(f"{key!r} is an optimizer's option of shape {list(node.shape)}. Only scalars are read.")
        return self._read_whole(*self._stored(key, node))


def _flat_name(key: str) -> str:
    return ".".join(part.strip("'") for part in key.split("/"))
