"""What a Checkpointer does around an async save: order its commit, prune, queue its upload, and report it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from shardkeep._errors import log
from shardkeep._save.incremental import SavedFiles
from shardkeep._save.options import SaveOptions
from shardkeep._save.pipeline import Hooks, Save, SaveReport
from shardkeep._training.catalog import Step, merge
from shardkeep._training.tier import Tier
from shardkeep._training.uploads import Uploads


@dataclass(frozen=True)
class SaveMetrics:
    """The figures of one save, as this rank saw it.

    Attributes:
        bytes: The size of the checkpoint, over all ranks.
        pause: The seconds that training waited.
        seconds: The seconds from the call until the checkpoint was durable.
    """

    step: int
    path: str
    bytes: int
    pause: float
    seconds: float
    bytes_per_second: float


@dataclass
class Series:
    """The state that a Checkpointer carries from save to save. `tier` is the one that saves commit to."""

    tier: Tier
    on_save: Callable[[SaveMetrics], object] | None
    saved_files: SavedFiles | None  # None if unchanged tensors are stored again
    uploads: Uploads | None = None
    not_before: float = 0.0  # the latest commit that a restore saw in any tier

    def note_restore(self, latest_commit: float) -> None:
        """Record a restore, and forget the files to link to: later steps must not inherit damage that it met."""
        self.not_before = latest_commit
        if self.saved_files:
            self.saved_files.files = []
        if self.uploads:
            self.uploads.forget_files()


class StepHooks(Hooks):
    def __init__(self, series: Series, step: int, since: float) -> None:
        self.series, self._step, self._since = series, step, since
        self._steps: list[Step] = []
        self._seconds = 0.0

    def before_plan(self, saving: Save) -> None:
        self.series.tier.sweep_once(saving.call)

    def before_commit(self, saving: Save, options: SaveOptions) -> None:
        call, uploads = saving.call, self.series.uploads
        if uploads and self._step in uploads.pinned():  # this commit would remove the files that are being copied
            call.run(lambda: uploads.wait_for_step(self._step), "waiting for an upload")
        self._steps = self.series.tier.catalog.everywhere(call)
        # Commit order must hold even if the clock has been set back.
        options.not_before = max([self.series.not_before, *(step.committed_at for step in self._steps)])
        # Counted over restarts, or a job that never lives for N saves would never upload.
        options.notes["serial"] = max((step.serial for step in self._steps), default=0) + 1

    def after_commit(self, saving: Save) -> None:
        self._seconds = time.monotonic() - self._since
        series, verdict = self.series, saving.verdict
        series.saved_files = saving.saved_files
        metric, serial = verdict.notes.get("metric"), verdict.notes["serial"]
        new = Step(self._step, verdict.committed_at, saving.folder.save_id, metric, serial=serial)
        steps = merge([self._steps, [new]])
        pinned = series.uploads.committed(saving.call, steps) if series.uploads else ()
        series.tier.prune(saving.call, saving.folder.leads, steps, pinned)

    def after_async(self, saving: Save, report: SaveReport | None) -> None:
        if report is None:
            self.series.tier.failed.add(saving.save_id)
            return
        pause, seconds = report.seconds["pause"], self._seconds
        metrics = SaveMetrics(self._step, report.path, report.bytes, pause, seconds, report.bytes / seconds)
        if saving.call.rank == 0:
            log.info(
                "Saved step %d to %s: %.3g GB, paused %.3f s, durable after %.2f s, %.3g GB/s.",
                *(self._step, report.path, report.bytes / 1e9, pause, seconds, metrics.bytes_per_second / 1e9),
            )
        try:
            if self.series.on_save:
                self.series.on_save(metrics)
        except Exception:
            log.exception("on_save raised. The checkpoint of step %d is whole.", self._step)
