"""A checkpoint's tree as one rank sees it: renamed, and with per-rank subtrees put in their places."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from shardkeep._core import keys
from shardkeep._core.tree import Branch, Node, RankLocal, SavedTree, Tree, Unsaved, children_of
from shardkeep._errors import StateError


class Saved:
    def __init__(self, source: SavedTree, rename: Callable[[str], str] | None = None) -> None:
        self.source = source
        self.nodes: Tree = {}
        self._rename = rename
        self._origins: dict[str, str] = {}
        self._optimizer_keys: dict[str, str] = {}  # the new key of each optimizer, and of all below it
        self._children: dict[str, list[str]] = {}
        self._rank_children: dict[int, dict[str, list[str]]] = {}
        #: Keys that came from a rank's own tree.
        self.own: set[str] = set()
        if rename is None:
            self.nodes, self._children = dict(source.tree), children_of(source.tree)
        else:
            for key, node in source.tree.items():
                self._add(key, node)
            self._drop_emptied()

    def origin(self, key: str) -> str:
        """The key under which an entry was saved."""
        return self._origins.get(key, key)

    def children(self, key: str) -> list[str]:
        return self._children.get(key, [])

    def leaves(self, key: str) -> Iterator[str]:
        if not self.children(key) and not isinstance(self.nodes[key], Unsaved):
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
        self.nodes[key] = tree[self.origin(key)]
        self._renamed(self.origin(key), self.nodes[key])  # only now is it known to be an optimizer
        pending = children.get(self.origin(key), [])[::-1]
        while pending:
            below = pending.pop()
            self.own.add(self._add(below, tree[below]))
            pending += children.get(below, [])[::-1]

    def put_back(self, key: str, node: RankLocal) -> None:
        """Undo `take_from`."""
        for child in self._children.pop(key, []):
            self._forget(child)
        self.nodes[key] = node

    def _drop_emptied(self) -> None:
        """A container whose entries were all renamed out of it is not an entry that was saved empty."""
        had_entries = children_of(self.source.tree)
        for key in reversed(list(self.nodes)):
            if key and self.origin(key) in had_entries and not self.children(key):
                del self.nodes[key]
                self._children[keys.parent(key)].remove(key)

    def _forget(self, key: str) -> None:
        del self.nodes[key]
        for child in self._children.pop(key, []):
            self._forget(child)

    def _add(self, origin: str, node: Node) -> str:
        key = self._renamed(origin, node)
        if key in self.nodes:
            if not (isinstance(node, Branch) and isinstance(self.nodes[key], Branch)):
                raise StateError(f"rename gives both {self.origin(key)!r} and {origin!r} the key {key!r}.")
            return key
        self._link(key, node)
        if key != origin:
            self._origins[key] = origin
        return key

    def _renamed(self, origin: str, node: Node) -> str:
        if not self._rename or not origin:
            return origin
        # An optimizer finds its entries by the names that their parameters were saved under, so these stay.
        above = self._optimizer_keys.get(keys.parent(origin))
        key = self._rename(origin) if above is None else keys.join(above, keys.last(origin))
        if above is not None or (isinstance(node, Branch) and node.type == "optimizer"):
            self._optimizer_keys[origin] = key
        return key

    def _link(self, key: str, node: Node) -> None:
        if key:
            parent = keys.parent(key)
            if parent not in self.nodes:
                self._link(parent, Branch("dict"))
            self._children.setdefault(parent, []).append(key)
        self.nodes[key] = node
