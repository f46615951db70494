"""Choose the step to resume from, over all tiers, and pass over those that are damaged or have just been pruned."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from shardkeep._comm import clock
from shardkeep._comm.collective import Collective
from shardkeep._errors import CheckpointError, DamageError, NotFoundError, log, some
from shardkeep._runs.following import holding
from shardkeep._runs.steps import Step, line_of
from shardkeep._runs.tier import Tier
from shardkeep._storage.directory import Directory
from shardkeep._training.tiers import Listings, Tiers, all_steps


class Candidate(NamedTuple):
    """One tier's copy of a step. `fallback` is another copy of that save, for the blocks that no node has."""

    step: Step
    tier: Tier
    fallback: Directory | None

    @property
    def key(self) -> tuple[Tier, int, str]:
        return self.tier, self.step.step, self.step.save_id


class Restore:
    """One call of `restore`. Every rank takes the same turns, since it sees the same listings and the same errors.

    Args:
        load: Loads a candidate. If its second argument is true, it verifies all before it touches the target.
        may_leave: Whether a load may leave entries of the target as they are.
        any_format: Whether `load` also gets the folders that are in no format of shardkeep's.
    """

    def __init__(
        self,
        tiers: Tiers,
        open_call: Callable[[], Collective],
        load: Callable[[Candidate, bool], object],
        requested: int | None,
        may_leave: bool,
        any_format: bool = False,
    ) -> None:
        self._tiers, self._open_call, self._load = tiers, open_call, load
        self._requested, self._may_leave, self._any_format = requested, may_leave, any_format
        self._location = tiers.root.root.location
        self._failures: dict[tuple[Tier, int, str], CheckpointError] = {}
        self._touched_by: list[Step] = []
        self._logs = False
        self._overtaken = 0  # how often a step was pruned under this call

    def run(self, required: bool) -> Step | None:
        """Load the latest whole step of the line that was trained, or any whole copy of the requested one."""
        try:
            return self._run(required)
        except CheckpointError as error:
            error.target_modified |= bool(self._touched_by)
            raise

    def _run(self, required: bool) -> Step | None:
        before: Listings | None = None
        failed: Candidate | None = None
        started = clock.now()
        while True:
            with self._open_call() as call:
                self._logs = call.rank == 0
                listings = self._tiers.list_afresh(call)
                candidates = self._candidates(listings)
                if failed:
                    self._judge(failed, candidates)
                left = [each for each in candidates if each.key not in self._failures]
                if self._overtaken > 3 and call.broadcast(clock.now() - started > call.timeout, bool):
                    raise CheckpointError(
                        f"For {call.timeout:g} s, each step of {self._location} was pruned before it was read. Let "
                        "this job write to the root, so that it can hold a step, or have the trainer keep more steps."
                    )
                # A step can be pruned between the listing of the root and that of its folder, so this looks twice.
                is_final = not left and listings == before
                if is_final and not candidates and self._requested is None:
                    self._tiers.check_empty(call, all_steps(listings))
            if is_final:
                self._give_up(candidates, listings, required)
                return None
            before, failed = listings, left[0] if left else None
            if left and self._try(left[0], left[1:]):
                if self._requested is None:
                    self._tiers.warn_of_higher_steps(call.rank, left[0].step.step, listings)
                return left[0].step

    def _candidates(self, listings: Listings) -> list[Candidate]:
        steps, root = all_steps(listings), self._tiers.root
        steps = [step for step in steps if not any(step.save_id in tier.failed and step.damage for tier in listings)]
        if self._requested is not None:
            chosen = [step for step in reversed(steps) if step.step == self._requested]
            # An earlier save under that number was replaced, and may have diverged.
            last = next((step.save_id for step in chosen if step.is_committed), "")
            chosen = [step for step in chosen if not step.is_committed or step.save_id == last]
        else:
            # A folder in an unknown format that is higher than all steps is a save that another library began.
            chosen = line_of([step for step in steps if self._any_format or step.state != "unknown"])
        copies = {tier: {(step.step, step.save_id): step for step in each.steps} for tier, each in listings.items()}
        candidates: dict[object, Candidate] = {}
        for step in chosen:
            in_root = copies[root].get((step.step, step.save_id))
            for tier in self._tiers.all:
                if (copy := copies[tier].get((step.step, step.save_id))) and copy.state == step.state:
                    lends = tier is not root and in_root and in_root.is_committed
                    candidate = Candidate(step, tier, root.folder(step.step) if lends else None)
                    candidates.setdefault(candidate.key, candidate)
        return list(candidates.values())

    def _try(self, candidate: Candidate, rest: list[Candidate]) -> bool:
        step = candidate.step
        if step.state == "unreadable" or (step.state == "unknown" and not self._any_format):  # it may be the latest
            raise CheckpointError(f"Step {step.step} of {self._location} cannot be restored. {step.damage}")
        if step.state == "damaged":
            self._failures[candidate.key] = DamageError(step.damage)
            return False
        if self._may_leave and (other := next((s for s in self._touched_by if s.contents != step.contents), None)):
            raise DamageError(
                f"Step {other.step} of {self._location} failed while it was being loaded, and step {step.step} has "
                f"other entries, so the state would mix the two. Start the job again with restore(step={step.step})."
            )
        following = next((each.step for each in rest if each.step.contents and each.step != step), step)
        try:
            with self._holding(candidate):  # if that comes too late, the load fails and the next listing tells why
                self._load(candidate, self._may_leave and following.contents != step.contents)
        except (DamageError, NotFoundError) as error:
            self._failures[candidate.key] = error
            self._touched_by += [step] * error.target_modified
            return False
        return True

    def _holding(self, candidate: Candidate) -> contextlib.AbstractContextManager[object]:
        if not self._overtaken:  # a trainer's own restore needs no hold, and writes nothing
            return contextlib.nullcontext()
        return holding(self._open_call, candidate.tier.folder(candidate.step.step))

    def _judge(self, failed: Candidate, candidates: list[Candidate]) -> None:
        """A step that failed is damaged only if it is still there."""
        step, tier, _ = failed
        if failed.key not in [each.key for each in candidates]:
            self._overtaken += 1
            del self._failures[failed.key]
            return
        tier.unusable.update(filter(None, [step.save_id]))
        if self._logs and any(each.key not in self._failures for each in candidates):
            message = "Step %d in %s cannot be restored, so the next best is tried. %s"
            log.warning(message, step.step, tier.root.location, self._failures[failed.key])

    def _give_up(self, candidates: list[Candidate], listings: Listings, required: bool) -> None:
        failures = [self._failures[each.key] for each in candidates]
        steps = sorted({step.step for step in all_steps(listings) if step.state != "unknown"})
        if failures and self._requested is not None:
            raise failures[-1]
        if failures:
            others = sorted(set(steps) - {each.step.step for each in candidates})
            but = f", but for steps that the latest was not trained from: {some(others, 12)}" if others else ""
            fault = "is unfit to resume from" if self._any_format else "is damaged"
            message = f"Every checkpoint in {self._location} {fault}{but}. {some(failures, 3, ' ')}"
            raise DamageError(message, ranks=failures[0].ranks)
        if required or self._requested is not None:
            wanted = "checkpoint" if self._requested is None else f"step {self._requested}"
            has = f"It has steps {some(steps, 12)}." if steps else "It has none."
            raise NotFoundError(f"{self._location} has no {wanted}. {has}")
