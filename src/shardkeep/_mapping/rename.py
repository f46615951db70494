"""The `rename` option of a load. Names may be spelled with dots, as globs may."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

from shardkeep._core import keys
from shardkeep._core.tree import Branch, Node
from shardkeep._errors import CheckpointError, StateError

Rename = Mapping[str, str] | Callable[[str], str | None]


def check_rename(rename: object) -> None:
    names = [name for pair in rename.items() for name in pair] if isinstance(rename, Mapping) else [None]
    if not (rename is None or callable(rename) or all(isinstance(name, str) and name for name in names)):
        raise CheckpointError(f"rename takes a dict from saved keys to new keys, or a function, not {rename!r}.")


class Renamer:
    """A function from a saved key to its new key, spelled as in `targets` if it is one of them."""

    def __init__(self, rename: Rename, targets: Collection[str]) -> None:
        rules = rename if isinstance(rename, Mapping) else {}
        self._rules = sorted(((a.rstrip("./"), b.rstrip("./")) for a, b in rules.items()), key=lambda r: -len(r[0]))
        self._function = self._by_rules if isinstance(rename, Mapping) else rename
        self._targets, self._spellings = targets, {keys.dotted(key): key for key in targets}
        self._used: set[str] = set()
        self._optimizer_keys: dict[str, str] = {}  # the new key of each optimizer, and of all below it

    def __call__(self, key: str, node: Node) -> str:
        # An optimizer finds its entries by the names that their parameters were saved under, so these stay.
        above = self._optimizer_keys.get(keys.parent(key))
        new = self._new_key(key) if above is None else keys.join(above, keys.last(key))
        if above is not None or (isinstance(node, Branch) and node.type == "optimizer"):
            self._optimizer_keys[key] = new
        return new

    def _new_key(self, key: str) -> str:
        try:
            new = self._function(key)
        except Exception as error:
            raise StateError(f"The rename function raised {type(error).__name__} for {key!r}: {error}") from error
        if new is None or new == key:
            return key
        if not isinstance(new, str) or not all(new.split("/")):
            raise CheckpointError(f"rename turned {key!r} into {new!r}, which is not a key.")
        return new if new in self._targets else self._spellings.get(keys.dotted(new), new)

    def unused_rules(self, per_rank: Iterable[str]) -> list[str]:
        """Return the rules that renamed nothing, except those below a `per_rank` key, which may be for another rank."""
        hidden = tuple(f"{keys.dotted(key)}." for key in per_rank)
        return [old for old, _ in self._rules if old not in self._used and not keys.dotted(old).startswith(hidden)]

    def _by_rules(self, key: str) -> str:
        for old, new in self._rules:
            start, rest = key[: len(old)], key[len(old) :]
            if old in (start, keys.dotted(start)) and (not rest or rest[0] in "./"):
                self._used.add(old)
                # Where the new name starts as the old one does, the key knows better which dots are slashes.
                shared = (n + 1 for n in range(len(old)) if key[n] == "/" and old[: n + 1] == new[: n + 1])
                head = max(shared, default=0)
                return key[:head] + new[head:] + rest
        return key
