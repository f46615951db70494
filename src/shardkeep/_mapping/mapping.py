"""`Mapping`: a checkpoint under other keys, as one rank or one conversion needs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from shardkeep._core import keys
from shardkeep._core.tree import Branch, Node, RankLocal, Tensor, Tree, Unsaved, Value, children_of
from shardkeep._errors import StateError
from shardkeep._io.source import Source
from shardkeep._mapping.mapped_tensors import MappedTensor, SavedTensor


class Mapping:
    """A view of a `Source`, or of another mapping, in which entries are moved, added or left out.

    `rename` is given each entry of `base`, parents first, and returns its key here. A container that loses all its
    entries that way is dropped.
    """

    def __init__(self, base: Source | Mapping, rename: Callable[[str, Node], str] | None = None) -> None:
        self._base, self._rename = base, rename
        self.source: Source = base.source if isinstance(base, Mapping) else base
        self.tree: Tree = {}
        #: The keys that came from a rank's own tree.
        self.own: set[str] = set()
        self._origins: dict[str, str] = {}
        self._children: dict[str, list[str]] = {}
        self._rank_children: dict[int, dict[str, list[str]]] = {}
        self._tensors: dict[str, MappedTensor] = {}
        self._values: dict[str, bytes] = {}
        if rename is None:
            self.tree, self._children = dict(base.tree), children_of(base.tree)
        else:
            for key, node in base.tree.items():
                self._add(key, node)
            self._drop_emptied()

    def origin(self, key: str) -> str:
        """Return an entry's key in the base."""
        return self._origins.get(key, key)

    def stored_key(self, key: str) -> str:
        """Return an entry's key in the source."""
        return self._base.stored_key(self.origin(key)) if isinstance(self._base, Mapping) else self.origin(key)

    def stored_keys(self, key: str) -> list[str]:
        """Return the keys of all the source's entries that an entry is made of."""
        if key in self._tensors:
            return [each.key for each in self._tensors[key].saved()]
        return self._base.stored_keys(self.origin(key)) if isinstance(self._base, Mapping) else [self.origin(key)]

    def tensor(self, key: str, node: Tensor) -> MappedTensor:
        """Return what the tensor at `key` is made of. The results for tied tensors are equal."""
        if key in self._tensors:
            return self._tensors[key]
        if isinstance(self._base, Mapping):
            return self._base.tensor(self.origin(key), node)
        twin = self.source.tree[node.same_as] if node.same_as else node
        assert isinstance(twin, Tensor)
        return SavedTensor(node.same_as or self.origin(key), twin)

    def value(self, key: str, node: Value) -> bytes:
        return self._values[key] if key in self._values else self._base.value(self.origin(key), node)

    def moved(self, moves: dict[str, str]) -> Mapping:
        """Return a mapping in which some entries, and all that is below them, have new keys."""
        new_keys = dict(moves)

        def rename(key: str, node: Node) -> str:
            if key not in moves and keys.parent(key) in new_keys:
                new_keys[key] = keys.join(new_keys[keys.parent(key)], keys.last(key))
            return new_keys.get(key, key)

        return Mapping(self, rename)

    def put(self, key: str, node: Node) -> None:
        """Add an entry with the containers on the way to it, or replace the node of one that is there."""
        if key and key not in self.tree:
            parent = keys.parent(key)
            if parent not in self.tree:
                self.put(parent, Branch("dict"))
            self._children.setdefault(parent, []).append(key)
        self.tree[key] = node

    def put_tensor(self, key: str, tensor: MappedTensor) -> None:
        self.put(key, Tensor(tensor.dtype, tensor.shape))
        self._tensors[key] = tensor

    def put_value(self, key: str, encoded: bytes) -> None:
        self.put(key, Value())
        self._values[key] = encoded

    def remove(self, *removed: str) -> None:
        """Remove entries, with all that is below them."""
        for key in removed:
            if key in self.tree:
                self._forget(key)
        for parent in set(map(keys.parent, removed)) & self._children.keys():
            self._children[parent] = [key for key in self._children[parent] if key in self.tree]

    def children(self, key: str) -> list[str]:
        return self._children.get(key, [])

    def leaves(self, key: str) -> Iterator[str]:
        if not self.children(key) and not isinstance(self.tree[key], Unsaved):
            yield key
        for child in self.children(key):
            yield from self.leaves(child)

    def take_from(self, key: str, rank: int) -> None:
        """Put what `rank` kept under a per-rank key in that key's place."""
        tree = self.source.rank_tree(rank)
        if rank not in self._rank_children:
            self._rank_children[rank] = children_of(tree)
        children = self._rank_children[rank]
        for child in self._children.pop(key, []):
            self._forget(child)
        stored = self.stored_key(key)
        self.tree[key] = tree[stored]
        self._renamed(stored, tree[stored])  # only now can a renamer see that it is an optimizer
        pending = children.get(stored, [])[::-1]
        while pending:
            below = pending.pop()
            self.own.add(self._add(below, tree[below]))
            pending += children.get(below, [])[::-1]

    def put_back(self, key: str, node: RankLocal) -> None:
        """Undo `take_from`."""
        for child in self._children.pop(key, []):
            self._forget(child)
        self.tree[key] = node

    def _drop_emptied(self) -> None:
        """Drop the containers whose entries were all renamed out of them, so that they do not look saved empty."""
        had_entries = children_of(self._base.tree)
        for key in reversed(list(self.tree)):
            if key and self.origin(key) in had_entries and not self.children(key):
                self.remove(key)

    def _forget(self, key: str) -> None:
        del self.tree[key]
        for child in self._children.pop(key, []):
            self._forget(child)

    def _add(self, origin: str, node: Node) -> str:
        key = self._renamed(origin, node)
        if key in self.tree:
            if not (isinstance(node, Branch) and isinstance(self.tree[key], Branch)):
                raise StateError(f"rename gives both {self.origin(key)!r} and {origin!r} the key {key!r}.")
            return key
        self.put(key, node)
        if key != origin:
            self._origins[key] = origin
        return key

    def _renamed(self, origin: str, node: Node) -> str:
        return self._rename(origin, node) if self._rename and origin else origin
