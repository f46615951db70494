"""Which steps a Checkpointer keeps, and how it deletes the others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from shardkeep import _progress as progress
from shardkeep._comm.collective import Collective
from shardkeep._errors import CheckpointError, check_count, log
from shardkeep._save.leftovers import clear_unfinished, uncommit
from shardkeep._storage.directory import Directory
from shardkeep._training.catalog import Step, folder_of, folders_in


@dataclass(frozen=True)
class Retention:
    """The keep rules. A step stays if any rule keeps it. With no rule, all stay. The latest always does."""

    last: int | None = None
    every: int | None = None
    best: int | None = None
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        for name, count in (("keep_last", self.last), ("keep_every", self.every), ("keep_best", self.best)):
            if count is not None:
                check_count(name, count)
        if self.mode not in ("min", "max"):
            raise CheckpointError(f"best must be 'min' or 'max', not {self.mode!r}.")

    def expired(self, steps: Sequence[Step], unusable: Collection[str] = ()) -> list[int]:
        """Return the steps to delete, of `steps` in commit order. A damaged save never displaces a valid one."""
        if self.last is None and self.every is None and self.best is None:
            return []
        valid = [step for step in steps if not step.damage and step.save_id not in unusable]
        kept = [*steps[-(self.last or 1) :], *valid[-(self.last or 1) :]]
        kept += [*filter(self.is_multiple, steps), *self.best_of(valid)]
        return sorted({step.step for step in steps} - {step.step for step in kept})

    def is_multiple(self, step: Step) -> bool:
        return self.every is not None and step.step % self.every == 0

    def best_of(self, steps: Sequence[Step]) -> list[Step]:
        """Return the `best` steps by metric. Of equal metrics, the later step is better."""
        sign = 1 if self.mode == "min" else -1
        scored = (step for step in steps if step.metric is not None)
        return sorted(scored, key=lambda step: (sign * (step.metric or 0.0), -step.committed_at))[: self.best or 0]


def prune(
    call: Collective,
    root: Directory,
    leads: bool,
    steps: Sequence[Step],
    expired: Sequence[int],
    failed: Collection[str],
) -> None:
    """Remove the expired steps, and what unfinished saves left. Ranks that lead a directory do the work.

    A step's manifests are deleted on every node before any data, so a crash leaves nothing that only looks whole.
    """

    def remove_manifests() -> None:
        for name in map(folder_of, expired):
            folder = root.child(name)
            if folder.link_target():  # the link's target is not ours
                root.remove(name)
                continue
            uncommit(folder)
            progress.tick()

    def remove_data() -> None:
        committed = {step.step: step for step in steps if step.step not in gone}
        for number in folders_in(root):
            step = committed.get(number)
            folder = root.child(folder_of(number))
            if (step is None or not step.damage) and not folder.link_target():
                attempt(partial(clear_unfinished, folder, step.save_id if step else "", failed))
            progress.tick()

    def attempt(action: Callable[[], None]) -> bool:
        try:
            action()
        except CheckpointError as error:
            log.warning("Old checkpoints could not be removed. %s", error)
            return False
        return True

    doing = f"removing old checkpoints from {root.location}"
    gone: Collection[int] = ()
    if expired:
        done = call.run(lambda: attempt(remove_manifests), doing) if leads else True
        if call.gather(done, all, (bool, bool)):
            gone = set(expired)
    if leads:
        call.run(lambda: attempt(remove_data), doing)
    call.barrier()
