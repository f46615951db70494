"""A Checkpointer for the adapter of a trainer, which has a loop of its own and steps in its own formats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from shardkeep._comm.interrupts import guarded
from shardkeep._load.pipeline import LoadReport
from shardkeep._save.async_save import open_after_pending
from shardkeep._training.agreement import SaveRequest
from shardkeep._training.checkpointer import Checkpointer
from shardkeep._training.restoring import Candidate


class FoundStep(NamedTuple):
    """A step to resume from. `load` takes a state and the options of `restore`, and reads from the nearest tier."""

    path: str
    format: str
    load: Callable[..., LoadReport]


class TrainerCheckpointer(Checkpointer):
    @guarded
    def restore_with(self, load: Callable[[FoundStep], object], step: int | None = None) -> int | None:
        """As `restore`, but `load` does the loading. A DamageError or NotFoundError on all ranks passes a step over."""

        def load_candidate(candidate: Candidate, _: bool) -> None:
            def load_state(state: Any, **options: Any) -> LoadReport:
                return self._load(candidate, state, options, False)

            load(FoundStep(candidate.tier.folder(candidate.step.step).location, candidate.step.format, load_state))

        return self._restore(load_candidate, step, False, {}, any_format=True)

    def listed(self) -> list[int]:
        """The steps that the last restore or save found on any node, ascending. All ranks get the same."""
        return sorted({step.step for tier in self._tiers.all for step in tier.steps})

    @guarded
    def request(self) -> SaveRequest:
        """Count a step, as `after_step` does, and return whether all ranks are to save it and to stop."""
        if self._agreement is None:
            return SaveRequest()
        agreement = self._joined(self._agreement)
        return agreement.at_step(agreement.last.passed + 1)

    @guarded
    def finish(self) -> None:
        """Wait until the last step is durable in the root, also if its upload was not due."""
        self.wait()
        if uploads := self._series.uploads:
            uploads.close(abort=False, upload_last=True)

    @guarded
    def remove(self, step: int) -> None:
        """Remove one of our steps from all tiers, unless another job holds it."""
        with open_after_pending("remove", self._location, self._timeout, self._group, step) as call:
            for tier in self._tiers.all:
                tier.remove(call, step)
