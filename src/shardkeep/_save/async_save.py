"""An async save: a thread that runs the save pipeline, and the handle that the caller holds."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from shardkeep._comm.collective import Collective
from shardkeep._errors import CheckpointError, as_checkpoint_error, log
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.pipeline import Hooks, Save, SaveReport
from shardkeep._save.staging import StagedPayload

_under_way: list[PendingSave] = []  # more than one only if several threads save
_gated: weakref.WeakSet[Any] = weakref.WeakSet()

os.register_at_fork(after_in_child=_under_way.clear)  # the child has no such thread


def wait_for_pending() -> None:
    """Wait for this process's async saves. Calls share the arena, and all ranks must make them in one order."""
    for pending in list(_under_way):
        if pending._thread is threading.current_thread():
            return
        pending._ended.wait()


def _gate(optimizer: Any) -> bool:
    """Make `optimizer.step` wait for staging, and return whether that is possible.

    The hook is never removed, since `step` may be iterating over its hooks.
    """
    try:
        if optimizer not in _gated:
            # A compiled step would otherwise keep what the hook did when it was traced.
            optimizer.register_step_pre_hook(torch.compiler.disable(_before_step))
            _gated.add(optimizer)
    except (AttributeError, TypeError):  # a wrapper that skips `Optimizer.__init__` has no hooks
        return False
    return True


def _before_step(*_: object) -> None:
    for pending in list(_under_way):
        pending._hold_step()


class PendingSave:
    """A save that is under way. It commits by itself, and the program does not exit before it has ended."""

    def __init__(self, call: Collective, path: object, hooks: Hooks | None = None) -> None:
        self._call, self._path, self._hooks = call, path, hooks or Hooks()
        self._saving = Save(call, hooks)
        self._thread: threading.Thread | None = None
        self._staging: StagedPayload | None = None
        self._returned, self._ended = threading.Event(), threading.Event()
        self._report: SaveReport | None = None
        self._error: CheckpointError | None = None
        self._pause = 0.0
        self._lock = threading.Lock()
        self._asking = 0
        self._seen = self._logged = False
        self._work: Callable[[], SaveReport] | None = None

    def wait(self, timeout: float | None = None) -> SaveReport:
        """Return the report once the checkpoint is durable, or raise the save's error.

        Raises:
            TimeoutError: If the save is still under way after `timeout` seconds. It goes on.
        """
        with self._asked():
            if not self._ended.wait(timeout):
                raise StillSaving(f"The save to {self._path} is still under way after {timeout:g} s.")
            self._seen = True
        if self._error is not None:
            raise self._error
        assert self._report is not None
        return self._report

    def done(self) -> bool:
        """Whether the save has ended, in success or failure. `wait` then returns or raises at once."""
        return self._ended.is_set()

    def abort(self) -> bool:
        """Stop the save on all ranks, and remove its files. Return False if it is too late and the save commits."""
        call = self._call
        with self._asked():
            error = CheckpointError(f"Rank {call.rank} (host {call.host}) aborted this save.", ranks=[call.rank])
            call.interrupt(error)
            self._ended.wait()
            self._seen |= self._saving.abandoned
        return self._saving.abandoned

    @contextlib.contextmanager
    def _asked(self) -> Iterator[None]:
        """Count a caller as waiting. A failure is not logged while a caller waits, but is if no caller has seen it."""
        if self._thread is threading.current_thread():
            raise CheckpointError("A save's callback cannot wait for that save, which ends only after the callback.")
        with self._lock:
            self._asking += 1
        try:
            yield
        finally:
            with self._lock:
                self._asking -= 1
            self._log_if_unseen()

    def _log_if_unseen(self) -> None:
        with self._lock:
            if self._error is None or self._asking or self._seen or self._logged:
                return
            self._logged = True
        log.error("The save to %s failed: %s", self._path, self._error)

    def _start(
        self, state: Any, options_of: Callable[[], SaveOptions], overlap: bool, cap: int | None, since: float
    ) -> None:
        """Start the thread. A failure here is left for `wait`, so all ranks raise at one point in their programs."""
        ambient, interruption = sys.exc_info()[1], None
        try:
            self._work = self._prepare(state, options_of(), overlap, cap)
        except BaseException as error:
            interruption = None if isinstance(error, Exception) else error
            self._work = _raiser(as_checkpoint_error(error))
        staging = self._staging
        self._thread = threading.Thread(target=self._run, args=(ambient,), name="shardkeep-save", daemon=False)
        try:
            _under_way.append(self)
            try:
                self._thread.start()
            except RuntimeError as error:
                self._work, self._thread = _raiser(as_checkpoint_error(error)), None
                self._returned.set()
                self._run(ambient)
            if interruption:
                raise interruption
            if staging:
                staging.hold_caller()
        except BaseException as error:
            self._call.interrupt(as_checkpoint_error(error))  # the state is no longer held still
            if not isinstance(error, Exception):
                raise
        finally:
            self._pause += time.monotonic() - since
            self._returned.set()
        if not threading.main_thread().is_alive():
            self._ended.wait()  # Python no longer waits for threads once it runs `atexit` functions

    def _prepare(self, state: Any, options: SaveOptions, overlap: bool, cap: int | None) -> Callable[[], SaveReport]:
        gate = _gate if overlap else None
        self._staging = StagedPayload(LocalPlan(state), options, gate, cap, self._call.world_size)
        return partial(self._saving.run, self._staging, options)

    def _run(self, ambient: BaseException | None) -> None:
        report = None
        try:
            with self._saving, self._call:
                try:
                    assert self._work is not None
                    report = self._work()
                finally:
                    if self._staging:
                        self._staging.release()
        except BaseException as error:
            _drop_frames(error, ambient)
            self._error, report = as_checkpoint_error(error), None
        self._staging = self._work = None
        try:
            self._returned.wait()
            if report:
                self._report = dataclasses.replace(report, seconds={"pause": self._pause, **report.seconds})
            self._log_if_unseen()
            self._hooks.after_async(self._saving, self._report)
        finally:
            self._ended.set()
            _under_way.remove(self)

    def _hold_step(self) -> None:
        if staging := self._staging:
            started = time.monotonic()
            try:
                staging.hold_step()
            except Exception as error:  # no memory for the copy: the save fails, and training goes on
                self._call.interrupt(as_checkpoint_error(error))
            self._pause += time.monotonic() - started


def start_async(
    pending: PendingSave, state: Any, options: Callable[[], SaveOptions], overlap: bool, cap: int | None, since: float
) -> PendingSave:
    """Start the save, and return when the caller may go on. Its pause is counted from `since`."""
    pending._start(state, options, overlap, cap, since)
    return pending


class StillSaving(CheckpointError, TimeoutError):
    pass


def _raiser(error: CheckpointError) -> Callable[[], SaveReport]:
    def work() -> SaveReport:
        raise error

    return work


def _drop_frames(error: BaseException, ambient: BaseException | None) -> None:
    """Clear an error's frames, which hold the state's tensors. `ambient`, the caller's own exception, is left alone."""
    chain, seen = [error], {id(ambient)}
    while chain:
        error = chain.pop()
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        chain += [each for each in (error.__cause__, error.__context__) if each is not None and id(each) not in seen]
