"""`follow`: the steps of a run, as another job commits them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardkeep._comm import clock
from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective, run_alone
from shardkeep._errors import CheckpointError, log, some
from shardkeep._formats.native import manifest as manifests
from shardkeep._runs.catalog import Catalog, Listing, is_first_here
from shardkeep._runs.holds import Hold
from shardkeep._runs.naming import DEFAULT_NAME, Naming, checked_step
from shardkeep._runs.strays import find_strays
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import Path, StorageOptions, directory_at

if TYPE_CHECKING:
    import torch.distributed as dist

_SLOWEST_POLL = 5.0
_EXPECTED = 8
_RELEASE_WAIT = 5.0  # a hold that stays only delays the pruning of one step


@dataclass(frozen=True)
class FollowedStep:
    """A committed step.

    Attributes:
        number: The step's number.
        path: Its directory, for `load`, `read` and the other functions.
    """

    number: int
    path: str


def follow(
    root: Path,
    *,
    after: int | None = None,
    idle_timeout: float | None = None,
    name: str = DEFAULT_NAME,
    storage_options: StorageOptions = None,
    timeout: float = DEFAULT_TIMEOUT,
    group: dist.ProcessGroup | None = None,
    collective: bool = True,
) -> Iterator[FollowedStep]:
    """Yield the steps of a Checkpointer's root in the order of their commits: those that are there, then each new one.

    Every rank loops over this, and gets the same steps. A step is not pruned while the loop's body runs, provided that
    this job may write to the root. A step that is pruned before its turn is left out.

    Args:
        root: The Checkpointer's root. It need not exist yet.
        after: Leave out the steps up to and including this one.
        idle_timeout: End after waiting this many seconds for a new step. By default, wait for ever.
        name: The Checkpointer's `name`.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress, of the storage or of another rank, after which every rank raises.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        collective: If false, this rank follows by itself, even inside a job.
    """
    from shardkeep._comm.process_groups import check_timeout, is_timeout, open_collective, resolve_group
    from shardkeep._save.async_save import open_after_pending

    check_timeout(timeout)
    if idle_timeout not in (None, 0) and not is_timeout(idle_timeout):
        raise CheckpointError(f"idle_timeout must be None or a number of seconds from 0 up, not {idle_timeout!r}.")
    last = None if after is None else checked_step(after)
    directory = run_alone("follow", lambda: directory_at(root, storage_options, timeout), "reading settings", timeout)

    def open_call() -> Collective:
        ranks = resolve_group(group, collective)  # alone, it shares no channel with this process's saves
        return (open_after_pending if ranks else open_collective)("follow", directory.location, timeout, ranks, last)

    patience = math.inf if idle_timeout is None else idle_timeout
    return _steps(Catalog(directory, Naming(name)), open_call, -1 if last is None else last, patience)


def _steps(
    catalog: Catalog, open_call: Callable[[], Collective], after: int, idle_timeout: float
) -> Iterator[FollowedStep]:
    root, warned = catalog.root, set[str]()
    given: dict[int, float] = {}  # when each step was committed, since one may be saved again
    since, has_looked, listing = clock.now(), False, Listing([], [])

    def warn_once(message: str, subject: str) -> None:
        if subject not in warned:
            warned.add(subject)
            log.warning("%s", message)

    while True:
        with open_call() as call:
            own = clock.now() - since, float(idle_timeout)  # rank 0 decides when all have waited long enough
            waited, patience = call.broadcast(own, tuple[float, float]) or own
            # A listing examines only a few old folders again. After a rollback, those above the latest are saved again.
            latest = listing.committed[-1:]
            if above := sorted(step.step for last in latest for step in listing.steps if step.step > last.step):
                catalog.forget(*above[:_EXPECTED])
            lines, listing = _lines_in(listing), catalog.everywhere(call)
            if has_looked and (waited >= patience or _lines_in(listing) - lines):
                catalog.forget()
                listing = catalog.everywhere(call)
            if call.rank == 0 and not has_looked and not listing.committed:
                strays = call.run(lambda: find_strays(root, catalog.naming), f"listing {root.location}")
                if strays := strays + [catalog.naming.of(step.step) for step in listing.steps]:
                    wanted = f"shardkeep's steps named like {catalog.naming.of(100)}"
                    log.warning("%s has %s. This job waits for %s.", root.location, some(strays, 4), wanted)
            call.barrier()
        for step in listing.steps if call.rank == 0 else ():
            if step.state in ("damaged", "unreadable") and step.step > after:
                warn_once(f"Step {step.step} is left out. {step.damage}", str(step.step))
        has_looked = True
        new = [step for step in listing.committed if step.step > after and given.get(step.step) != step.committed_at]
        for step in new:
            folder = catalog.folder(step.step)
            with holding(open_call, folder) as hold:
                if hold:
                    if hold.failure and call.rank == 0:
                        risk = "so the trainer may prune a step while it is being read"
                        warn_once(f"This job cannot write to {root.location}, {risk}. {hold.failure}", "hold")
                    given[step.step] = step.committed_at
                    yield FollowedStep(step.step, folder.location)
        if any(given.get(step.step) == step.committed_at for step in new):
            since = clock.now()
        elif waited >= patience:
            return
        else:
            clock.sleep(max(0.05, min(waited / 10, _SLOWEST_POLL, patience - waited)))


def _lines_in(listing: Listing) -> set[object]:
    """Return a set that gains an element at each restart and each rollback."""
    return {(step.job, step.gaps[-1:]) for step in listing.committed}


@contextlib.contextmanager
def holding(open_call: Callable[[], Collective], folder: Directory) -> Iterator[Hold | None]:
    """Hold a step on every node, and yield None if it is gone or going. Releasing needs no other rank."""
    hold = Hold(folder)

    def take() -> tuple[bool, bool]:
        is_committed = bool(manifests.generations(folder.names()))
        is_free = not is_committed or hold.take()
        return is_free, is_committed and bool(manifests.generations(folder.names()))

    def decide(nodes: list[tuple[bool, bool]]) -> bool:
        return all(is_free for is_free, _ in nodes) and any(is_committed for _, is_committed in nodes)

    try:
        with open_call() as call:
            own = call.run(take, f"holding {folder.location}") if is_first_here(call, folder) else (True, False)
            is_there = call.gather(own, decide, (tuple[bool, bool], bool))
        yield hold if is_there else None
    finally:
        with contextlib.suppress(CheckpointError, RuntimeError):  # the second, if Python is exiting
            run_alone("release", hold.release, f"releasing {folder.location}", _RELEASE_WAIT)
