"""Choose the step to resume from, over all tiers, and pass over those that are damaged."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shardkeep._comm.collective import Collective
from shardkeep._errors import CheckpointError, DamageError, NotFoundError, log, some
from shardkeep._storage.directory import Directory
from shardkeep._training.catalog import Step
from shardkeep._training.tier import Tier

#: Loads a step from its folder. The last argument is another copy of that save, for the blocks that no node has.
LoadStep = Callable[[int, Directory, Directory | None], object]


class Candidates:
    """The committed steps of `tiers`, which go from the nearest to the root. Every rank finds the same."""

    def __init__(self, call: Collective, tiers: Sequence[Tier]) -> None:
        self._root, self._logs = tiers[-1], call.rank == 0
        found = [(step, tier) for tier in reversed(tiers) for step in tier.catalog.everywhere(call)]
        self._found = sorted(found, key=lambda pair: pair[0].committed_at)[::-1]  # of one save, the nearest copy first
        self.latest_commit = self._found[0][0].committed_at if found else 0.0

    def load_best(self, load: LoadStep, requested: int | None, required: bool) -> int | None:
        """Load the latest step that is whole, or any whole copy of `requested`, and return its number."""
        location = self._root.root.location
        chosen = [(step, tier) for step, tier in self._found if requested is None or step.step == requested]
        if not chosen and (required or requested is not None):
            steps = sorted({step.step for step, _ in self._found})
            others = f"It has steps {some(steps, 12)}." if steps else "It has none."
            raise NotFoundError(
                f"{location} has no {'checkpoint' if requested is None else f'step {requested}'}. {others}"
            )
        failures: list[CheckpointError] = []
        for step, tier in chosen:
            try:
                load(step.step, tier.folder(step.step), self._fallback(step, tier))
                return step.step
            except CheckpointError as error:
                error.target_modified |= any(failure.target_modified for failure in failures)
                was_last_copy = requested is not None and len(failures) == len(chosen) - 1
                if was_last_copy or not isinstance(error, DamageError | NotFoundError):
                    raise
                failures.append(error)
                tier.unusable.add(step.save_id)
                if self._logs:
                    message = "Step %d in %s cannot be restored, so the next best is tried. %s"
                    log.warning(message, step.step, tier.root.location, error)
        if failures:
            raise DamageError(
                f"Every checkpoint in {location} is damaged. {some(failures, 3, ' ')}",
                ranks=failures[0].ranks,
                target_modified=failures[-1].target_modified,
            )
        return None

    def _fallback(self, step: Step, tier: Tier) -> Directory | None:
        in_root = (each.save_id for each, where in self._found if where is self._root and not each.damage)
        return self._root.folder(step.step) if tier is not self._root and step.save_id in in_root else None
