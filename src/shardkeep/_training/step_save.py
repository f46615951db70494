"""What a Checkpointer does around an async save: order its commit, prune, queue its upload, and report it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from shardkeep._errors import log
from shardkeep._runs.catalog import Listing
from shardkeep._runs.steps import Step, gaps_after, in_order, noted_step
from shardkeep._save.incremental import SavedFiles
from shardkeep._save.options import SaveOptions
from shardkeep._save.pipeline import Hooks, Save, SaveReport, log_save
from shardkeep._training.tiers import Tiers
from shardkeep._training.uploads import Uploads


@dataclass(frozen=True)
class SaveMetrics:
    """The figures of one save, as this rank saw it.

    Attributes:
        step: The step that was saved.
        path: The step's directory.
        bytes: The size of the checkpoint, over all ranks.
        pause: The seconds that training waited.
        seconds: The seconds from the call until the checkpoint was durable.
        bytes_per_second: `bytes` divided by `seconds`.
        phases: This rank's seconds in "wait", "plan", "stage", "write" and "commit".
        slowest_rank: The rank that held the save up most, by calling late or by staging and writing slowly.
    """

    step: int
    path: str
    bytes: int
    pause: float
    seconds: float
    bytes_per_second: float
    phases: dict[str, float]
    slowest_rank: int


@dataclass
class Series:
    """The state that a Checkpointer carries from save to save."""

    tiers: Tiers
    on_save: Callable[[SaveMetrics], object] | None
    saved_files: SavedFiles | None  # None if unchanged tensors are stored again
    uploads: Uploads | None = None
    job: int = 0  # until the first save
    parent: Step | None = None  # the step that was last restored or saved

    def forget_files(self) -> None:
        """Link to nothing that is there: later steps must not inherit the damage that a restore meets."""
        if self.saved_files:
            self.saved_files.files = []
        if self.uploads:
            self.uploads.forget_files()


class StepHooks(Hooks):
    def __init__(self, series: Series, step: int, since: float) -> None:
        self.series, self._step, self._since = series, step, since
        self._tier, self.name = series.tiers.first, f"step {step}"
        self._listing = Listing([], [])
        self._seconds = 0.0

    def before_plan(self, saving: Save, options: SaveOptions) -> None:
        series, call, tier = self.series, saving.call, self._tier
        if not series.job:
            job, listings = series.tiers.start_job(call)
            tier.sweep(call, listings[tier])
            series.tiers.warn_of_higher_steps(call.rank, self._step, listings)
            series.job = job
        elif not tier.is_tidy:
            tier.sweep(call, tier.listing(call))
        options.directory = tier.folder(self._step)

    def before_commit(self, saving: Save, options: SaveOptions) -> None:
        series, call, uploads = self.series, saving.call, self.series.uploads
        if uploads and self._step in uploads.pinned():  # this commit would remove the files that are being copied
            call.run(lambda: uploads.wait_for_step(self._step), "waiting for an upload")
        self._tier.catalog.forget(self._step)
        self._listing = self._tier.listing(call)
        steps = in_order(step for tier in series.tiers.all for step in tier.steps)
        usable = [step for step in steps if step.state in ("committed", "foreign")]
        # A job that did not call `restore` may have loaded the latest step in another way.
        parent = series.parent or next((step for step in usable[-1:] if step.step < self._step), None)
        seen = [step for step in (*usable, *filter(None, [parent])) if step.is_committed]
        series.job = max([series.job, *(step.job for step in seen)])
        options.not_before = max((step.committed_at for step in seen), default=0.0)
        # Counted over restarts, or a job that never lives for N saves would never upload.
        serial = max((step.serial for step in self._listing.steps), default=0) + 1
        gaps = gaps_after(parent, (series.job, options.not_before), usable)
        options.notes |= {"serial": serial, "job": series.job, "gaps": gaps}

    def after_commit(self, saving: Save) -> None:
        self._seconds = time.monotonic() - self._since
        series, verdict = self.series, saving.verdict
        series.saved_files = saving.saved_files
        new = series.parent = noted_step(self._step, verdict.committed_at, saving.folder.save_id, verdict.notes)
        earlier = [step for step in self._listing.committed if step.step != new.step]
        pinned = series.uploads.committed(saving.call, earlier, new) if series.uploads else ()
        self._tier.prune(saving.call, saving.folder.leads, self._listing, new, pinned)

    def after_async(self, saving: Save, report: SaveReport | None) -> None:
        if report is None:
            self._tier.failed.add(saving.save_id)
            return
        phases, seconds = dict(report.seconds), self._seconds
        pause = phases.pop("pause")
        metrics = SaveMetrics(
            self._step, report.path, report.bytes, pause, seconds, report.bytes / seconds, phases, report.slowest_rank
        )
        log_save(saving.call, self.name, report, seconds)
        try:
            if self.series.on_save:
                self.series.on_save(metrics)
        except Exception:
            log.exception("on_save raised. The checkpoint of step %d is whole.", self._step)
