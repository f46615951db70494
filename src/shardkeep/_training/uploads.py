"""Copy steps from the local tier to the root, on a thread and a channel of their own.

One upload runs at a time. Of the steps that come due meanwhile only the newest goes next, after any that the root keeps
by its number or its metric, so a slow root neither stops training nor fills the local disk.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep import _progress as progress
from shardkeep._comm.channel import Channel
from shardkeep._comm.collective import Collective
from shardkeep._comm.interrupts import Flag, idle
from shardkeep._comm.process_groups import collective_on
from shardkeep._errors import CheckpointError, as_checkpoint_error, log
from shardkeep._load.opening import open_manifest
from shardkeep._runs.steps import Step, line_of, merge
from shardkeep._save import exit_status
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import Uploaded, UploadPayload
from shardkeep._save.pipeline import Save
from shardkeep._training.tiers import Tiers


class _UploadStatus(NamedTuple):
    """The status of one rank's uploads, or of all ranks' together."""

    busy: bool
    calls: int
    pinned: list[int]


class Uploads:
    def __init__(self, tiers: Tiers, every: int, channel: Channel | None, timeout: float, link: bool) -> None:
        self._local, self._root, self._every = tiers.first, tiers.root, every
        self._channel, self._timeout, self._link = channel, timeout, link
        self._lock = threading.RLock()
        self._queue: list[Step] = []  # in commit order
        self._best: list[Step] = []
        self._proposed: Step | None = None
        self._not_due: Step | None = None  # the last step, if it is not in the queue
        self._first: Step | None = None  # of this job
        self._ended = Flag(True)  # of the thread that uploads
        self._aborted = False
        self._call: Collective | None = None
        self._uploaded: Uploaded = {}
        self._failure: CheckpointError | None = None
        self._missed: dict[Step, CheckpointError] = {}

    @property
    def _busy(self) -> bool:
        return not self._ended.is_set()

    def committed(self, call: Collective, earlier: Sequence[Step], new: Step) -> set[int]:
        """Queue the uploads due now that `new` has committed, in one round. Return the steps not to prune."""
        self._not_due = new
        with self._lock:
            own = _UploadStatus(self._busy, self._channel.calls if self._channel else 0, sorted(self.pinned()))
        standing = call.gather(own, _pool, (_UploadStatus, _UploadStatus))
        if self._channel and not standing.busy:
            self._channel.calls = standing.calls  # after a failure that only some ranks saw, the counts may differ
        inherited = []
        if self._first is None:  # the job before may have been killed ahead of its uploads
            self._first = new
            inherited = [step for step in earlier if step.save_id not in self._local.unusable]
        with self._lock:
            for step in (*inherited, new):
                if step.metric is not None:
                    rivals = [each for each in self._best if each.step != step.step]
                    self._best = self._root.retention.best_of([*rivals, step])
            due = [step for step in (*inherited, new) if step.serial % self._every == 0 or self._is_kept(step)]
            self._not_due = None if new in due else new
            self._add(due)
        return {*standing.pinned, *(step.step for step in due)}

    def _is_kept(self, step: Step) -> bool:
        return self._root.retention.is_multiple(step) or step in self._best or step.step in step.keep

    def add_last(self) -> None:
        """Upload the last step even if it was not due."""
        with self._lock:
            self._queue, self._not_due = [*self._queue, *filter(None, [self._not_due])], None
            self._add([])

    def _add(self, steps: Sequence[Step]) -> None:
        self._queue += steps
        if self._queue and not self._busy:
            ended = Flag()
            # Not a daemon, so that a script that ends finishes its uploads.
            threading.Thread(target=self._work, args=(ended,), name="shardkeep-upload", daemon=False).start()
            self._ended = ended

    def pinned(self) -> set[int]:
        """Return the steps that this rank may still upload. The ranks always choose a step that one has proposed."""
        with self._lock:
            due = [*self._queue[-1:], *filter(self._is_kept, self._queue), *filter(None, [self._proposed])]
            return {each.step for each in due}

    def forget_files(self) -> None:
        self._uploaded = {}

    def wait(self) -> None:
        while self._busy:
            idle(self._ended)

    def wait_for_step(self, step: int) -> None:
        """Wait until `step` is not pinned. An upload has its own timeout, so this wait counts as progress."""
        while self._busy and step in self.pinned():
            self._ended.wait(0.05)
            progress.tick()

    def close(self, abort: bool, upload_last: bool) -> None:
        """Finish or abort the uploads. Raises if the root lacks the last step due, or a step of this job to keep."""
        if abort:
            with self._lock:
                self._aborted = True
                if call := self._call:
                    call.interrupt(
                        CheckpointError(f"Rank {call.rank} aborted this upload.", ranks=[call.rank]), "abort"
                    )
        elif upload_last:
            self.add_last()
        self.wait()
        error, self._failure, self._missed = self._error(), None, {}
        exit_status.unseen.pop(self, None)
        if error and not abort:
            raise error

    def _error(self) -> CheckpointError | None:
        return self._failure or next((error for step, error in self._missed.items() if self._is_kept(step)), None)

    def _work(self, ended: Flag) -> None:
        while True:
            with self._lock:
                if ended is not self._ended:  # an interrupt came between this thread's start and its record
                    return
                if not self._queue or self._aborted:
                    self._proposed, self._call = None, None
                    ended.set()
                    return
                proposed = self._proposed = next(filter(self._is_kept, self._queue), self._queue[-1])
                call = self._call = collective_on(self._channel, "upload", self._timeout)
            self._upload_next(call, proposed)

    def _upload_next(self, call: Collective, proposed: Step) -> None:
        saving, due, error = Save(call), None, None
        try:
            with saving, call:
                due = call.gather(proposed, _oldest, (Step, Step))
                self._upload(saving, due)
        except BaseException as cause:  # whoever waits for this thread must not wait for ever
            error = as_checkpoint_error(cause)
            self._root.failed.add(saving.save_id)
        with self._lock:
            # If even the first round failed, each further try would only wait out another timeout.
            tried = [due] if due else [*filter(self._is_kept, self._queue[:-1]), self._queue[-1]]
            self._queue = [each for each in self._queue if each.position > tried[-1].position]
            for step in tried:
                self._note(step, error)
            if self._error() and call.reason != "abort":
                exit_status.unseen[self] = f"an upload to {self._root.root.location}"
            else:
                exit_status.unseen.pop(self, None)

    def _note(self, step: Step, error: CheckpointError | None) -> None:
        self._failure = None
        self._missed = {each: failure for each, failure in self._missed.items() if each.step != step.step}
        if error and not self._aborted:
            message = f"Step {step.step} was not copied to {self._root.root.location}. {error}"
            self._failure = type(error)(message, ranks=error.ranks)
            if self._is_kept(step) and not self._is_inherited(step):
                self._missed[step] = self._failure
            log.error("%s", message)

    def _is_inherited(self, step: Step) -> bool:
        return self._first is not None and step.position < self._first.position

    def _upload(self, saving: Save, due: Step) -> None:
        call, root, started = saving.call, self._root, time.monotonic()
        root.catalog.forget(due.step)
        listing = root.listing(call)
        # A second upload of a save would write over, and on failure remove, the files of a committed checkpoint.
        if any((each.step, each.committed_at) == (due.step, due.committed_at) for each in listing.committed):
            return
        root.failed.add(due.save_id)  # only this run uploads it, so any part of it that is there is a dead job's
        root.sweep(call, listing)
        root.failed.discard(due.save_id)
        if self._is_inherited(due):
            after = merge([listing.steps, [due]])
            if all(each.save_id != due.save_id or each in root.expired(after) for each in after):
                return
        (source, _), target = open_manifest(call, self._local.folder(due.step)), root.folder(due.step)
        known = self._uploaded
        payload = UploadPayload(source, known)
        saving.run(payload, SaveOptions(target, overwrite=True, is_step=True))
        self._uploaded = payload.uploaded if self._link and known is self._uploaded else {}
        # A step from before a rollback must not push out the step that the run went back to.
        is_abandoned = self._first is not None and self._is_inherited(due) and due not in line_of([due, self._first])
        root.prune(call, saving.folder.leads, listing, due, [step.step for step in listing.steps if is_abandoned])
        if call.rank == 0:
            log.info("Copied step %d to %s in %.2f s.", due.step, target.location, time.monotonic() - started)


def _oldest(steps: list[Step]) -> Step:
    return min(steps, key=lambda step: step.position)


def _pool(ranks: list[_UploadStatus]) -> _UploadStatus:
    pinned = sorted({step for each in ranks for step in each.pinned})
    return _UploadStatus(any(each.busy for each in ranks), max(each.calls for each in ranks), pinned)
