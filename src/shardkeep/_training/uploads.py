"""Copy steps from the local tier to the root, on a thread and a channel of their own.

One upload runs at a time. Of the steps that come due meanwhile only the newest goes next, with any that the root keeps
for good, so a slow root neither stops training nor fills the local disk.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep._cluster.call import Call, Reply
from shardkeep._cluster.channel import Channel
from shardkeep._cluster.group_call import GroupCall
from shardkeep._cluster.messages import Identity
from shardkeep._engine.save import Save
from shardkeep._engine.uploading import Uploaded, upload
from shardkeep._errors import CheckpointError, log
from shardkeep._training.catalog import Step, merge
from shardkeep._training.tier import Tier


class _Due(NamedTuple):
    number: int  # counts what was added, which is the same on all ranks
    step: int
    milestone: bool


class Uploads:
    def __init__(self, local: Tier, root: Tier, channel: Channel | None, timeout: float, link: bool) -> None:
        self._local, self._root, self._channel, self._timeout, self._link = local, root, channel, timeout, link
        self._changed = threading.Condition()
        self._added = 0
        self._queue: list[_Due] = []
        self._offered: _Due | None = None
        self._busy = self._aborted = False
        self._call: Call | None = None
        self._uploaded: Uploaded = {}
        #: Why the last upload failed, if it did.
        self.error: CheckpointError | None = None

    def add(self, step: int) -> None:
        every = self._root.retention.every
        with self._changed:
            self._added += 1
            self._queue.append(_Due(self._added, step, bool(every and step % every == 0)))
            if not self._busy:
                # Not a daemon, so that a script that ends finishes its uploads.
                threading.Thread(target=self._work, name="shardkeep-upload", daemon=False).start()
                self._busy = True

    def pinned(self) -> set[int]:
        """The steps that this rank may still upload. What the ranks choose is always what one of them offered."""
        with self._changed:
            due = [*self._queue[-1:], *(each for each in self._queue if each.milestone)]
            return {each.step for each in [*due, *filter(None, [self._offered])]}

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)

    def abort(self) -> None:
        with self._changed:
            self._aborted = True
            if call := self._call:
                call.interrupt(CheckpointError(f"Rank {call.rank} aborted this upload.", ranks=[call.rank]))
        self.wait()
        self.error = None

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._queue or self._aborted:
                    self._busy, self._offered, self._call = False, None, None
                    self._changed.notify_all()
                    return
                offered = self._offered = next((each for each in self._queue if each.milestone), self._queue[-1])
                call = self._call = self._open_call()
            self._upload_next(call, offered)

    def _open_call(self) -> Call:
        if self._channel is None:
            return Call("upload", self._timeout)
        return GroupCall(self._channel, Identity("upload"), self._timeout)

    def _upload_next(self, call: Call, offered: _Due) -> None:
        root, saving, due, started = self._root, Save(call), self._queue[0], time.monotonic()
        try:
            with contextlib.ExitStack() as stack, saving, call:
                number = int(call.exchange([b"%d" % offered.number], _lowest))
                due = next(each for each in self._queue if each.number == number)
                root.sweep_once(call)
                steps = root.catalog.everywhere(call)
                source, target = self._local.folder(due.step), root.folder(due.step)
                manifest, uploaded = upload(saving, source, target, self._uploaded, stack)
                self._uploaded = uploaded if self._link else {}
                new = Step(due.step, manifest.committed_at, manifest.save_id, manifest.notes.get("metric"))
                root.prune(call, saving.site.leads, merge([steps, [new]]))
            self.error = None
            if call.rank == 0:
                log.info("Copied step %d to %s in %.2f s.", due.step, target.location, time.monotonic() - started)
        except CheckpointError as error:
            root.failed.add(saving.save_id)
            self.error = type(error)(
                f"Step {due.step} was not copied to {root.root.location}. {error}", ranks=error.ranks
            )
            if not self._aborted:
                log.error("%s", self.error)
        with self._changed:
            self._queue = [each for each in self._queue if each.number > due.number]


def _lowest(blobs: list[Sequence[bytes]]) -> Reply:
    return Reply(min((each[0] for each in blobs), key=int))
