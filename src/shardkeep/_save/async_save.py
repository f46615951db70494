"""An async save: a thread that runs the save pipeline, and the handle that the caller holds."""

from __future__ import annotations

import dataclasses
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any, Protocol

import torch
import torch.distributed as dist

from shardkeep._comm.collective import Collective, run_alone
from shardkeep._comm.interrupts import Flag, guarded, idle, is_interrupt, on_error
from shardkeep._comm.process_groups import expect_collective, open_collective
from shardkeep._errors import CheckpointError, TimedOut, as_checkpoint_error, log
from shardkeep._io.phases import profiler_range
from shardkeep._save import exit_status
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.pipeline import Hooks, Save, SaveReport
from shardkeep._save.staging import StagedPayload

_under_way: list[PendingSave] = []  # more than one only if several threads save
_gated: weakref.WeakSet[Any] = weakref.WeakSet()

os.register_at_fork(after_in_child=_under_way.clear)  # the child has no such thread


def wait_for_pending() -> None:
    """Wait for this process's async saves. Calls share the arena, and all ranks must make them in one order."""
    me, earlier = threading.current_thread(), list(_under_way)
    while True:  # a signal handler may start another meanwhile
        ahead = takewhile(lambda pending: pending._thread is not me, list(_under_way))
        if not (due := [each for each in ahead if not each.done() and (each in earlier or each._caller is me)]):
            return
        with profiler_range("wait"):
            due[0]._join()


def open_after_pending(
    operation: str, path: object, timeout: float, group: dist.ProcessGroup | None, step: int | None = None
) -> Collective:
    """`open_collective`, once this process's async saves have ended."""
    open_call = partial(open_collective, operation, path, timeout, group, step)
    expect_collective(open_call)
    wait_for_pending()
    return open_call()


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


class Staging(Protocol):
    """A payload that the caller waits for, while it copies the caller's tensors."""

    def hold_caller(self) -> None: ...

    def hold_step(self) -> None: ...

    def release(self) -> None: ...


class PendingSave:
    """A save that is under way. It commits by itself, and the program does not exit before it has ended."""

    def __init__(self, call: Collective, path: object, hooks: Hooks | None = None) -> None:
        self._queue = _under_way
        self._call, self._path, self._hooks = call, path, hooks or Hooks()
        self._saving = Save(call, hooks)
        self._caller = threading.current_thread()
        self._thread: threading.Thread | None = None
        self._claim: dict[str, threading.Thread] = {}  # of the one thread that runs the save
        self._staging: Staging | None = None
        self._returned, self._ended = Flag(), Flag()
        self._report: SaveReport | None = None
        self._error: CheckpointError | None = None
        self._pause = 0.0
        self._lock = threading.RLock()
        self._asking: set[object] = set()
        self._seen = self._logged = self._interrupted = False
        self._work: Callable[[], SaveReport] | None = None
        on_error("collective", self._give_up)

    def wait(self, timeout: float | None = None) -> SaveReport:
        """Return the report once the checkpoint is durable, or raise the save's error.

        Raises:
            TimeoutError: If the save is still under way after `timeout` seconds. It goes on.
        """
        if not self.done():
            self._ask(timeout)
        if not self.done():
            self._log_if_unseen()
            raise TimedOut(f"The save to {self._path} is still under way after {timeout:g} s.")
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._dismiss()  # only now, or an interrupt could lose the error
        assert self._report is not None
        return self._report

    def done(self) -> bool:
        """Whether the save has ended, in success or failure. `wait` then returns or raises at once."""
        return self._ended.is_set()

    def abort(self) -> bool:
        """Stop the save on all ranks, and remove its files. Return False if it is too late and the save commits."""
        if not self.done():
            self._ask(None, abort=True)
        if self._saving.abandoned:
            self._dismiss()
        self._log_if_unseen()
        return self._saving.abandoned

    @guarded
    def _join(self) -> None:
        idle(self._ended)

    @guarded
    def _ask(self, timeout: float | None, abort: bool = False) -> None:
        """Wait for the end. A failure is not logged while a caller waits, but is if no caller has seen it."""
        if self._thread is threading.current_thread():
            raise CheckpointError("A save's callback cannot wait for that save, which ends only after the callback.")
        call, asker = self._call, object()

        def leave(_: BaseException) -> None:
            self._asking.discard(asker)
            self._log_if_unseen()

        on_error("asking", leave)
        self._asking.add(asker)
        if abort:
            error = CheckpointError(f"Rank {call.rank} (host {call.host}) aborted this save.", ranks=[call.rank])
            call.interrupt(error, "abort")
        idle(self._ended, timeout)
        self._asking.discard(asker)

    def _dismiss(self) -> None:
        """Count the failure as one that the program knows of."""
        self._seen = True
        exit_status.unseen.pop(self, None)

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
        ambient = sys.exc_info()[1]
        exit_status.watch()
        try:
            self._work = self._prepare(state, options_of(), overlap, cap)
        except Exception as error:
            if is_interrupt(error):
                raise
            if error.__cause__ and is_interrupt(error.__cause__):  # it came within a `state_dict`
                raise error.__cause__ from None
            self._work = _raiser(as_checkpoint_error(error))
        staging = self._staging
        self._thread = threading.Thread(target=self._run, args=(ambient,), name="shardkeep-save", daemon=False)
        self._queue.append(self)
        exit_status.unseen[self] = f"the save to {self._path}"  # Ctrl-C can end Python's wait for the thread
        try:
            self._thread.start()
        except RuntimeError as error:
            self._fail_here(error, ambient)
        if staging:
            self._hold(staging.hold_caller)
        self._pause = time.monotonic() - since
        self._returned.set()
        if not threading.main_thread().is_alive():
            self._join()  # Python no longer waits for threads once it runs `atexit` functions

    def _give_up(self, error: BaseException) -> None:
        """End the save if its caller was interrupted during the pause, since the state is no longer held still."""
        if not self._returned.is_set():
            self._interrupted = True
            self._call.interrupt(CheckpointError(str(as_checkpoint_error(error))), "interrupt")
            self._fail_here(CheckpointError(str(as_checkpoint_error(error))), error)
        self._returned.set()

    def _fail_here(self, error: Exception, ambient: BaseException | None) -> None:
        """Fail the save on the calling thread, unless its own thread has begun."""
        if self._claims():
            self._work, self._thread = _raiser(as_checkpoint_error(error)), None
            self._returned.set()
            self._run(ambient)

    def _claims(self) -> bool:
        return self._claim.setdefault("thread", threading.current_thread()) is threading.current_thread()

    def _prepare(self, state: Any, options: SaveOptions, overlap: bool, cap: int | None) -> Callable[[], SaveReport]:
        if options.files:
            run_alone("save", options.files.freeze, "reading files=", self._call.timeout)
        gate = _gate if overlap else None
        payload = self._staging = StagedPayload(LocalPlan(state), options, gate, cap, self._call.world_size)
        return partial(self._saving.run, payload, options)

    def _run(self, ambient: BaseException | None) -> None:
        if not self._claims():
            return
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
            self._seen = self._interrupted and self._call.reason == "interrupt"
            if self._error and not self._seen and not (self._call.reason == "abort" and self._saving.abandoned):
                exit_status.unseen[self] = f"the save to {self._path}"
            else:
                exit_status.unseen.pop(self, None)
            self._hooks.after_async(self._saving, self._report)
        finally:
            self._ended.set()
            if self in self._queue:
                self._queue.remove(self)

    def _hold(self, wait: Callable[[], None]) -> None:
        try:
            wait()
        except Exception as error:  # no memory for the copy: the save fails, and training goes on
            if is_interrupt(error):
                raise
            self._call.interrupt(as_checkpoint_error(error))

    def _hold_step(self) -> None:
        if staging := self._staging:
            started = time.monotonic()
            with profiler_range("save.pause"):
                self._hold(staging.hold_step)
            self._pause += time.monotonic() - started


@guarded
def start_async(
    pending: PendingSave, state: Any, options: Callable[[], SaveOptions], overlap: bool, cap: int | None, since: float
) -> PendingSave:
    """Start the save, and return when the caller may go on. Its pause is counted from `since`."""
    on_error("collective", pending._give_up)
    pending._saving.phase.count_wait(since)
    with profiler_range("save.pause"):
        pending._start(state, options, overlap, cap, since)
    return pending


def finish(pending: PendingSave, *, raising: bool) -> None:
    """Wait for a save that `wait_for_pending` does not know of."""
    pending._join()
    if raising:
        raise_unseen(pending)


def has_failed(pending: PendingSave) -> bool:
    return pending._error is not None


def raise_unseen(pending: PendingSave) -> None:
    """Raise the error of a save that has failed, if the program has not had that yet."""
    if pending._error and not pending._seen:
        pending.wait()


def raise_or_log(failure: CheckpointError, error: BaseException | None, what: str) -> None:
    """Deal with a `failure` at the end of a `with` block. If the block has an `error`, that is the one to see."""
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        raise failure
    log.error("The last %s failed too: %s", what, failure)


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
