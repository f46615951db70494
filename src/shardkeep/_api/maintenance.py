"""What the command does to checkpoints on disk: gather one into a directory, and collect garbage."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from shardkeep._cluster.call import DEFAULT_TIMEOUT, Call
from shardkeep._engine.leftovers import Leftover, find_leftovers, remove_leftovers
from shardkeep._engine.opening import Path, Paths, directories_of, open_checkpoint
from shardkeep._errors import NotFoundError
from shardkeep._formats import manifest as manifests
from shardkeep._storage.directory import Directory
from shardkeep._storage.places import directory_at

STALE_AFTER = 24 * 3600.0


def gather(sources: Paths, target: Path, *, timeout: float = DEFAULT_TIMEOUT) -> int:
    """Make one whole checkpoint from the directories of several nodes, and give the bytes copied."""
    from shardkeep._engine.duplicating import duplicate

    directory = directory_at(target, None, timeout)

    def work() -> int:
        return duplicate(open_checkpoint(sources, call.progress).whole(), directory, call.progress)

    with Call("gather", timeout) as call:
        return call.run(work, f"copying to {directory.location}")


def gather_from_ranks(source: Path, target: Path, *, timeout: float = DEFAULT_TIMEOUT) -> int:
    """Every rank of a job calls this with its node's directory. Rank 0 writes `target`."""
    from shardkeep._cluster.groups import open_call, resolve_group
    from shardkeep._engine.duplicating import duplicate
    from shardkeep._engine.fetching import Fetcher
    from shardkeep._engine.locate import locate

    with contextlib.ExitStack() as stack, open_call("gather", "", timeout, resolve_group(None, True)) as call:
        fetcher = stack.enter_context(contextlib.closing(Fetcher(call, locate(call, directory_at(source)))))
        copied = 0
        if call.rank == 0:
            copied = call.run(
                lambda: duplicate(fetcher.source, directory_at(target), call.progress), f"writing {target}"
            )
        call.exchange()
        return copied


def collect_garbage(paths: Paths, *, remove: bool, stale_after: float = STALE_AFTER) -> list[Leftover]:
    """Look in checkpoint directories, and in those directly below. Several paths are one place on several nodes."""
    roots = directories_of(paths)
    for root in roots:
        if root.kind() != "folder":
            raise NotFoundError(f"{root.location} is not a directory.")
    found = []
    for directories in _places(roots):
        leftovers = find_leftovers(directories, stale_after)
        if remove:
            remove_leftovers(leftovers)
        found += leftovers
    return found


def _places(roots: Sequence[Directory]) -> Iterator[Sequence[Directory]]:
    roots = list({root.resolved(): root for root in roots}.values())
    yield roots
    for name in sorted({name for root in roots for name in root.names() if not manifests.SAVE_ID.match(name)}):
        yield [root.child(name) for root in roots]
