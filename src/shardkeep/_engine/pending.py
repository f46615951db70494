"""An async save: a thread that runs the save protocol, and the handle that the caller holds."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from shardkeep._cluster.call import Call
from shardkeep._engine.offering import Offer
from shardkeep._engine.save import Save, SaveOptions, SaveReport
from shardkeep._engine.staging import Staging
from shardkeep._errors import CheckpointError, as_checkpoint_error, log

_latest: PendingSave | None = None
_hooked: weakref.WeakSet[Any] = weakref.WeakSet()


def wait_for_pending() -> None:
    """Calls run one after another: they share the arena, and their ranks must meet in one order."""
    if _latest is not None and _latest._thread is not threading.current_thread():
        _latest._ended.wait()


def _forget() -> None:
    global _latest
    _latest = None


os.register_at_fork(after_in_child=_forget)  # the child has no such thread


def _before_step(*_: object) -> None:
    if _latest is not None:
        _latest._hold_step()


class Extras:
    """What a Checkpointer adds to a save. These run on the save's thread."""

    def before_commit(self, saving: Save, options: SaveOptions) -> None:
        pass

    def after_commit(self, saving: Save) -> None:
        pass

    def ended(self, saving: Save, report: SaveReport | None) -> None:
        pass


class PendingSave:
    """A save that is under way. It commits by itself, and the program does not exit before it has ended."""

    def __init__(self, call: Call, path: object, extras: Extras | None = None) -> None:
        self._call, self._path, self._extras = call, path, extras or Extras()
        self._saving = Save(call)
        self._thread: threading.Thread | None = None
        self._staging: Staging | None = None
        self._returned, self._ended = threading.Event(), threading.Event()
        self._report: SaveReport | None = None
        self._error: CheckpointError | None = None
        self._pause = 0.0
        self._asking = 0
        self._seen = False

    def wait(self, timeout: float | None = None) -> SaveReport:
        """Give the report once the checkpoint is durable, or raise the save's error.

        Raises:
            TimeoutError: If the save is still under way after `timeout` seconds. It goes on.
        """
        self._asking += 1
        try:
            if not self._ended.wait(timeout):
                raise StillSaving(f"The save to {self._path} is still under way after {timeout:g} s.")
        finally:
            self._asking -= 1
        self._seen = True
        if self._error is not None:
            raise self._error
        assert self._report is not None
        return self._report

    def done(self) -> bool:
        """Whether the save has ended, well or badly. `wait` then returns or raises at once."""
        return self._ended.is_set()

    def abort(self) -> bool:
        """Stop the save on all ranks, and remove its files. False if it was too late, and the save commits."""
        self._asking += 1
        call = self._call
        call.interrupt(CheckpointError(f"Rank {call.rank} (host {call.host}) aborted this save.", ranks=[call.rank]))
        self._ended.wait()
        self._asking -= 1
        self._seen = self._saving.abandoned
        return self._saving.abandoned

    def _start(
        self, state: Any, options_of: Callable[[], SaveOptions], overlap: bool, cap: int | None, since: float
    ) -> None:
        """A failure here is reported as any other, so that all ranks meet it at the same place in their programs."""
        global _latest
        work: Callable[[], SaveReport]
        interruption = None
        try:
            work = self._prepare(state, options_of(), overlap, cap)
        except BaseException as error:
            interruption = None if isinstance(error, Exception) else error
            work = _raiser(as_checkpoint_error(error))
            self._staging = None
        staging = self._staging
        self._thread = threading.Thread(target=self._run, args=(work,), name="shardkeep-save", daemon=False)
        _latest = self
        self._thread.start()
        try:
            if interruption:
                raise interruption
            if staging:
                staging.hold_caller()
        except BaseException as error:
            self._call.interrupt(as_checkpoint_error(error))  # the state is no longer held still
            raise
        finally:
            self._pause += time.monotonic() - since
            self._returned.set()

    def _prepare(self, state: Any, options: SaveOptions, overlap: bool, cap: int | None) -> Callable[[], SaveReport]:
        saving, call = self._saving, self._call
        offer = Offer(state)
        blobs = offer.blobs(call.world_size == 1, lambda: None)
        options.files.freeze()
        staging = self._staging = Staging(offer, overlap, cap, call.world_size)
        staging.copy_if_little()
        for optimizer in staging.optimizers:
            # It stays: a hook cannot be removed while `step` may be going through them.
            if optimizer not in _hooked:
                _hooked.add(optimizer)
                optimizer.register_step_pre_hook(_before_step)

        def work() -> SaveReport:
            orders, seats = saving.plan(blobs, options)
            found = staging.write(saving, lambda: offer.share(orders, seats, call.rank), options)
            self._extras.before_commit(saving, options)
            report = saving.commit(found, options)
            self._extras.after_commit(saving)
            return report

        return work

    def _run(self, work: Callable[[], SaveReport]) -> None:
        report = None
        try:
            with self._saving, self._call:
                try:
                    report = work()
                finally:
                    if self._staging:
                        self._staging.release()
        except BaseException as error:
            self._error, report = as_checkpoint_error(error), None
            _drop_frames(error)
        self._staging = None
        self._returned.wait()
        if report:
            self._report = dataclasses.replace(report, seconds={"pause": self._pause, **report.seconds})
        elif not self._asking:
            log.error("The save to %s failed: %s", self._path, self._error)
        try:
            self._extras.ended(self._saving, self._report)
        finally:
            self._ended.set()

    def _hold_step(self) -> None:
        if staging := self._staging:
            started = time.monotonic()
            staging.step_free.wait()
            self._pause += time.monotonic() - started


class StillSaving(CheckpointError, TimeoutError):
    pass


def _raiser(error: CheckpointError) -> Callable[[], SaveReport]:
    def work() -> SaveReport:
        raise error

    return work


def _drop_frames(error: BaseException | None) -> None:
    """A kept error must not keep the state's tensors."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__
