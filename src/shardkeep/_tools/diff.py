"""`diff`: compare two checkpoints, entry by entry."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from shardkeep import _progress as progress
from shardkeep._comm.collective import run_alone
from shardkeep._core import keys as keypaths
from shardkeep._core.boxes import split_box, whole
from shardkeep._core.dtypes import ITEMSIZE, can_cast
from shardkeep._core.tree import SEQUENCES, Branch, Node, RankLocal, Tensor, Tree, Unsaved, Value, ranks_with_own_state
from shardkeep._errors import CheckpointError
from shardkeep._formats.registry import Paths, open_source
from shardkeep._io.source import Source
from shardkeep._io.stored_file import UserFile, record_of
from shardkeep._io.tensor_reads import STEP_BYTES, read_box
from shardkeep._io.torch_dtypes import torch_dtype
from shardkeep._storage.paths import StorageOptions

_WIDENED = 1 << 17  # elements compared as doubles at a time


@dataclass(frozen=True)
class Change:
    """How one entry differs.

    Attributes:
        key: The entry. That of one rank's own state ends in "@" and the rank. A file is "files['name']".
        kind: "type", "shape", "dtype", "elements" or "value".
        a: The first checkpoint's side, in words.
        b: The second checkpoint's side.
        count: How many elements differ, where the shapes are equal.
        first_index: The index of the first of them.
        max_abs_diff: The largest difference; NaN if one side is NaN or the dtype is not numeric.
    """

    key: str
    kind: str
    a: str
    b: str
    count: int = 0
    first_index: tuple[int, ...] | None = None
    max_abs_diff: float | None = None


@dataclass(frozen=True)
class DiffReport:
    """How two checkpoints differ. `ok` says that they hold the same bits under the same keys, and equal files.

    Attributes:
        only_in_a: The keys that only the first has.
        only_in_b: The keys that only the second has.
        changed: The entries that both have, and that differ.
        compared: The number of entries that both have.
    """

    only_in_a: list[str]
    only_in_b: list[str]
    changed: list[Change]
    compared: int

    @property
    def ok(self) -> bool:
        return not (self.only_in_a or self.only_in_b or self.changed)


class _Leaf(NamedTuple):
    source: Source
    key: str
    node: Node | UserFile


# Two entries can look alike in a report, as "x@0" and rank 0's "x" do. The number keeps them apart.
_Name = tuple[str, int]
_SHARED, _FILE = -1, -2


def diff(
    a: Paths, b: Paths, *, keys: str | Iterable[str] | None = None, storage_options: StorageOptions = None
) -> DiffReport:
    """Compare two checkpoints bit for bit, a few megabytes at a time, whatever their layouts and formats.

    Args:
        a: A checkpoint's directory, or a list of the directories of all nodes.
        b: The checkpoint to compare it with.
        keys: Glob patterns, as for `read`. Only what matches is compared, and no files. Each must match on some side.
        storage_options: Settings for an object store, beyond those in the environment.
    """

    def work() -> DiffReport:
        with contextlib.ExitStack() as stack:
            sources = [open_source(path, storage_options) for path in (a, b)]
            for source in sources:
                stack.callback(source.close)
            sides = [_leaves(*sources), _leaves(*sources[::-1])]
            if keys is not None:
                return compare(*_selected(sides, keys))
            return compare(*(side | _files(source) for side, source in zip(sides, sources, strict=True)))

    def compare(left: dict[_Name, _Leaf], right: dict[_Name, _Leaf]) -> DiffReport:
        both = [key for key in left if key in right]
        sizes = [_bytes_to_read(left[key].node, right[key].node) for key in both]
        progress.expect(sum(sizes))
        changes = []
        for key, size in zip(both, sizes, strict=True):
            with progress.reading(size):
                changes.append(_compare(key[0], left[key], right[key]))
        only_in_a, only_in_b = _only_in(left, right), _only_in(right, left)
        return DiffReport(only_in_a, only_in_b, [change for change in changes if change], len(both))

    return run_alone("diff", work, f"comparing {a} with {b}")


def _only_in(one: dict[_Name, _Leaf], other: dict[_Name, _Leaf]) -> list[str]:
    """Return the keys that only `one` has. An empty container does not count if `other` has entries in it."""
    alone = [name for name in one if name not in other]
    if any(isinstance(one[name].node, Branch) for name in alone):
        filled = {(key, name[1]) for name, leaf in other.items() for key in keypaths.lineage(keypaths.parent(leaf.key))}
        alone = [n for n in alone if not (isinstance(one[n].node, Branch) and (one[n].key, n[1]) in filled)]
    return [name[0] for name in alone]


def _leaves(source: Source, other: Source) -> dict[_Name, _Leaf]:
    """Return the entries of `source` by name. Hugging Face's bare weights go under "model" if `other` has that."""
    is_model = source.conventions.bare_weights and source.conventions.drops_ties
    prefix = "model/" if is_model and isinstance(other.tree.get("model"), Branch) else ""
    found: dict[_Name, _Leaf] = {}
    for key, node in _tips(source.tree):
        if not isinstance(node, RankLocal):
            found[prefix + key, _SHARED] = _Leaf(source, key, node)
    for rank in sorted(ranks_with_own_state(source.tree)):
        found |= {(f"{key}@{rank}", rank): _Leaf(source, key, node) for key, node in _tips(source.rank_tree(rank))}
    return found


def _files(source: Source) -> dict[_Name, _Leaf]:
    return {
        (f"files[{name!r}]", _FILE): _Leaf(source, name, source.records.get(name) or record_of(source.file(stored)))
        for name, stored in source.user_files.items()
    }


def _selected(sides: list[dict[_Name, _Leaf]], patterns: str | Iterable[str]) -> list[dict[_Name, _Leaf]]:
    """Return the entries of each side that match a pattern. Per-rank entries match by their keys, for all ranks."""
    if not (globs := keypaths.as_globs(patterns, "keys")):
        raise CheckpointError("keys is empty, so nothing would be compared. Give a pattern, or leave keys out.")
    key_of = {name: name[0] if name[1] == _SHARED else leaf.key for side in sides for name, leaf in side.items()}
    chosen = keypaths.matching(dict.fromkeys(key_of.values()), globs, "keys", "key of either checkpoint")
    return [{name: leaf for name, leaf in side.items() if key_of[name] in chosen} for side in sides]


def _tips(tree: Tree) -> Iterator[tuple[str, Node]]:
    parents = {keypaths.ROOT, *(keypaths.parent(key) for key, node in tree.items() if not isinstance(node, Unsaved))}
    return ((key, node) for key, node in tree.items() if key not in parents and not isinstance(node, Unsaved))


def _describe(leaf: _Leaf) -> str:
    node = leaf.node
    if isinstance(node, Tensor):
        return f"{node.dtype} {list(node.shape)}"
    if isinstance(node, UserFile):
        return f"{node.size:,} bytes with hash {node.hash}"
    if isinstance(node, Value):
        text = leaf.source.value(leaf.key, node)
        return text[:80].decode(errors="ignore") + "..." * (len(text) > 80)
    return f"an empty {'list' if isinstance(node, Branch) and node.type in SEQUENCES else 'dict'}"


def _bytes_to_read(a: Node | UserFile, b: Node | UserFile) -> int:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape and can_cast(a.dtype, b.dtype):
        return a.nbytes + b.nbytes
    return 0


def _compare(key: str, a: _Leaf, b: _Leaf) -> Change | None:
    progress.tick()
    if isinstance(a.node, Value) and isinstance(b.node, Value):
        same = a.source.value(a.key, a.node) == b.source.value(b.key, b.node)
        return None if same else Change(key, "value", _describe(a), _describe(b))
    sides = _describe(a), _describe(b)
    if not (isinstance(a.node, Tensor) and isinstance(b.node, Tensor)):
        return (
            None if sides[0] == sides[1] else Change(key, "value" if isinstance(a.node, UserFile) else "type", *sides)
        )
    if a.node.shape != b.node.shape:
        return Change(key, "shape", *sides)
    if not can_cast(a.node.dtype, b.node.dtype):
        return Change(key, "dtype", *sides)
    count, first, largest = 0, None, 0.0
    for sub_box in split_box(whole(a.node.shape), STEP_BYTES // max(ITEMSIZE[a.node.dtype], ITEMSIZE[b.node.dtype])):
        left, right = (
            read_box(leaf.source, leaf.key, node, sub_box, torch_dtype(key, node.dtype)).view(-1)
            for leaf, node in ((a, a.node), (b, b.node))
        )
        if left.dtype == right.dtype and np.array_equal(_bytes(left), _bytes(right)):
            continue
        for start in range(0, len(left), _WIDENED):
            where, size = _differences(left[start : start + _WIDENED], right[start : start + _WIDENED])
            if len(where):
                index = np.unravel_index(start + where[0], sub_box.shape)
                first = first if count else tuple(int(at + i) for at, i in zip(sub_box.offset, index, strict=True))
                count += len(where)
                largest = float(np.maximum(largest, size))
    if not count and a.node.dtype == b.node.dtype:
        return None
    return Change(key, "elements" if a.node.dtype == b.node.dtype else "dtype", *sides, count, first, largest)


def _bytes(flat: torch.Tensor) -> np.ndarray:
    return flat.view(torch.uint8).numpy().reshape(len(flat), -1)


def _differences(left: torch.Tensor, right: torch.Tensor) -> tuple[np.ndarray, float]:
    """The positions that differ, and the largest difference. Within a dtype bits count; across dtypes, values do."""
    wide = torch.complex128 if left.is_complex() or right.is_complex() else torch.float64
    if left.dtype == right.dtype:
        where = np.flatnonzero((_bytes(left) != _bytes(right)).any(axis=1))
        if not len(where) or not can_cast(str(left.dtype).removeprefix("torch."), "float64"):
            return where, math.nan
    a, b = left.to(wide), right.to(wide)
    rest = _rounded_away(left) - _rounded_away(right)
    if left.dtype != right.dtype:
        where = np.flatnonzero((((a != b) | (rest != 0)) & ~(a.isnan() & b.isnan())).numpy())
    return where, float((a[where] - b[where] + rest[where]).abs().max()) if len(where) else 0.0


def _rounded_away(flat: torch.Tensor) -> torch.Tensor:
    """What each element loses by becoming a double. Only 64-bit integers lose anything."""
    if flat.dtype not in (torch.int64, torch.uint64):
        return torch.zeros(len(flat), dtype=torch.float64, device="cpu")
    exact = flat.numpy()
    low = exact % 2048  # the rest has 53 bits at most
    return torch.from_numpy((exact - low).astype(np.float64) - exact.astype(np.float64) + low)
