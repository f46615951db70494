"""A tier: one directory in which a Checkpointer keeps steps, and how it deletes those that have expired."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from shardkeep import _progress as progress
from shardkeep._comm.collective import Collective, distinct
from shardkeep._errors import CheckpointError, log
from shardkeep._runs import holds
from shardkeep._runs.catalog import Catalog, Listing, is_first_here
from shardkeep._runs.naming import Naming
from shardkeep._runs.removal import clear, withdraw
from shardkeep._runs.retention import Retention
from shardkeep._runs.steps import Step, bases_of, merge
from shardkeep._storage.directory import Directory


class Tier:
    def __init__(self, root: Directory, naming: Naming, retention: Retention) -> None:
        self.retention, self.catalog = retention, Catalog(root, naming)
        self.unusable: set[str] = set()  # saves that a restore found damaged
        self.failed: set[str] = set()  # saves of this job that did not end well
        #: Whether the last pruning found nothing but this job's own save to clear away.
        self.is_tidy = False
        #: The steps of the last listing.
        self.steps: list[Step] = []
        self._expected: set[float] | None = None  # the commits that were here before this job's first, and its own
        self._warned: set[object] = set()

    @property
    def root(self) -> Directory:
        return self.catalog.root

    def move_to(self, root: Directory) -> None:
        if root.location != self.root.location:
            self.catalog = Catalog(root, self.catalog.naming)

    def folder(self, step: int) -> Directory:
        return self.catalog.folder(step)

    def listing(self, call: Collective) -> Listing:
        listing = self.catalog.everywhere(call)
        self.steps = listing.steps
        for step in listing.steps if call.rank == 0 else ():
            if step.state == "unreadable":
                self._warn_once(step.step, f"Step {step.step} cannot be read, and is left as it is. {step.damage}")
        return listing

    def sweep(self, call: Collective, listing: Listing) -> None:
        """Remove what crashes left before a save writes, or on a full disk that save could never commit."""
        if listing.untidy:
            self._remove(call, is_first_here(call, self.root), listing, [])

    def remove(self, call: Collective, number: int) -> None:
        listing = self.listing(call)
        self._remove(call, is_first_here(call, self.root), listing, [s for s in listing.committed if s.step == number])

    def expired(self, steps: Sequence[Step]) -> list[Step]:
        return self.retention.expired(steps, self.unusable)

    def prune(self, call: Collective, leads: bool, before: Listing, new: Step, pinned: Collection[int] = ()) -> None:
        """Delete what has expired now that `new` is committed, but for `pinned`. All ranks pass the same values."""
        self.catalog.forget(new.step)
        self.is_tidy = set(before.untidy) <= {new.step}
        steps = merge([[step for step in before.steps if step.step != new.step], [new]])
        spared = {*pinned, *self._latest_of_other_jobs(call, before, new)}
        expired = [step for step in self.expired(steps) if step.step not in spared]
        needed = bases_of(set(steps) - set(expired), steps)
        self._remove(call, leads, Listing(steps, before.untidy), [step for step in expired if step not in needed])

    def _latest_of_other_jobs(self, call: Collective, before: Listing, new: Step) -> list[int]:
        if self._expected is None:
            self._expected = {step.committed_at for step in before.steps}
        self._expected.add(new.committed_at)
        others = [
            s.step for s in before.committed if not (s.committed_at in self._expected or s.save_id in self.failed)
        ]
        if others and call.rank == 0:
            advice = "Give each job a root of its own: a resume takes the step that either committed last."
            self._warn_once("rival", f"Another job has saved step {others[-1]} to {self.root.location}. {advice}")
        return others[-(self.retention.last or 1) :]

    def _remove(self, call: Collective, leads: bool, listing: Listing, expired: Sequence[Step]) -> None:
        """Remove `expired`, and tidy up. Ranks that lead a directory do the work, and one bad step stops no other.

        A step's manifests are deleted on every node before any data, so a crash leaves nothing that only looks whole.
        """
        steps, doing = {step.step: step for step in listing.steps}, f"removing old steps from {self.root.location}"

        def on_all_nodes(action: Callable[[int], bool], numbers: list[int]) -> list[int]:
            if not numbers:
                return []
            done = call.run(partial(self._attempt, action, numbers), doing) if leads else numbers
            return call.gather(done, _common, (list[int], list[int]))

        def tidy(number: int) -> bool:
            step = steps.get(number)
            if number in gone:
                clear(self.folder(number), "", {*self.failed, steps[number].save_id})
            elif step is None or step.state != "damaged" or step.save_id in self.failed:
                clear(self.folder(number), step.save_id if step and step.is_committed else "", self.failed)
            return True

        def mark(number: int) -> bool:
            if steps[number].save_id in bases.values() or not holds.mark(self.folder(number)):
                return False
            bases.pop(number, None)
            return True

        # A delta goes before its base, and if a reader holds the delta, the base stays too.
        bases = {step.step: step.base for step in expired if step.base}
        order = [step.step for step in (expired[::-1] if bases else expired)]
        marked = set(on_all_nodes(mark, order))
        gone = set(on_all_nodes(lambda n: withdraw(self.folder(n), steps[n]), [n for n in order if n in marked]))
        touched = sorted({*listing.untidy, *(step.step for step in expired)})
        if touched:
            self.catalog.forget(*touched)
        if leads and touched:
            call.run(partial(self._attempt, tidy, touched), doing)
        call.barrier()

    def _attempt(self, action: Callable[[int], bool], numbers: Iterable[int]) -> list[int]:
        done = []
        for number in numbers:
            try:
                done += [number] * action(number)
                progress.tick()
            except CheckpointError as error:
                self._warn_once(number, f"Step {number} could not be removed. {error}")
        return done

    def _warn_once(self, subject: object, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            log.warning("%s", message)


def _common(lists: list[list[int]]) -> list[int]:
    return sorted(set(lists[0]).intersection(*distinct(lists)))
