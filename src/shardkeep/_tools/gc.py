"""Find and remove what crashed saves left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardkeep._errors import NotFoundError
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.registry import Paths, directories_of
from shardkeep._save.leftovers import Leftover, find_leftovers, remove_leftovers
from shardkeep._storage.directory import Directory

STALE_AFTER = 24 * 3600.0


def collect_garbage(paths: Paths, *, remove: bool, stale_after: float = STALE_AFTER) -> list[Leftover]:
    """Find leftovers in `paths` and directly below. Several paths are one directory's copies on several nodes."""
    roots = directories_of(paths)
    for root in roots:
        if root.kind() != "folder":
            raise NotFoundError(f"{root.location} is not a directory.")
    found = []
    for directories in _directory_sets(roots):
        leftovers = find_leftovers(directories, stale_after)
        if remove:
            remove_leftovers(leftovers)
        found += leftovers
    return found


def _directory_sets(roots: Sequence[Directory]) -> Iterator[Sequence[Directory]]:
    roots = list({root.resolved(): root for root in roots}.values())
    yield roots
    for name in sorted({name for root in roots for name in root.names() if not manifests.SAVE_ID.match(name)}):
        yield [root.child(name) for root in roots]
