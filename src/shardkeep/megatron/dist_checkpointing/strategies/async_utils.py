"""Requests for work in the background, and the queue that runs them. No process is forked: work runs on threads."""

from __future__ import annotations

import importlib
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, NoReturn

import torch

from shardkeep import CheckpointError
from shardkeep._support import PendingSave
from shardkeep.megatron._claims import megatron_errors, side_collective
from shardkeep.megatron._saving import Saving

__all__ = ["AsyncCallsQueue", "AsyncRequest"]

_NVRX = "nvidia_resiliency_ext.checkpointing.async_ckpt.core"


class AsyncRequest(NamedTuple):
    """A request for background work. Once `async_fn` has ended on all ranks, the `finalize_fns` run in order.

    With a `preload_fn` there are three `async_fn_args`, and its result takes the place of the second.
    """

    async_fn: Callable[..., Any] | None
    async_fn_args: tuple[Any, ...]
    finalize_fns: list[Callable[[], Any]]
    async_fn_kwargs: Mapping[str, Any] = {}
    preload_fn: Callable[[], Any] | None = None
    is_frozen: bool = False
    call_idx: int = 0

    def add_finalize_fn(self, fn: Callable[[], Any]) -> None:
        if self.is_frozen:
            raise RuntimeError("A frozen AsyncRequest takes no more finalizers.")
        self.finalize_fns.append(fn)

    def freeze(self) -> AsyncRequest:
        return self._replace(is_frozen=True)

    def execute_sync(self) -> None:
        """Run the request and its finalizers now. Every rank calls this."""
        queue = AsyncCallsQueue()
        queue.schedule_async_request(self)
        queue.close()

    def execute_finalize_fns(self, validate_matching_call_idx: bool = True) -> int:
        """What NVRx's queue calls once `async_fn` has ended."""
        for finalize in self.finalize_fns:
            finalize()
        return self.call_idx


class _Save:
    """The `async_fn` of a save. Our queue starts it on the caller's thread, which waits while tensors are staged."""

    def __init__(self, saving: Saving) -> None:
        self.saving, self._pid = saving, os.getpid()
        self._pending: PendingSave | None = None

    def start(self) -> PendingSave:
        if self._pending is None:
            self._pending = self.saving.start()
        return self._pending

    def __call__(self) -> None:
        if os.getpid() != self._pid:
            _refuse_queue()
        self.start()
        self.wait()

    def __reduce__(self) -> NoReturn:
        _refuse_queue()

    @megatron_errors()
    def wait(self) -> None:
        if self._pending is None:
            _refuse_queue()
        self._pending.wait()


def _refuse_queue() -> NoReturn:
    raise CheckpointError(
        "This save cannot run in another process. Schedule it on shardkeep's AsyncCallsQueue, or call "
        "shardkeep.megatron.install() first."
    )


def _request_for(saving: Saving, *, at_once: bool = False) -> AsyncRequest:
    """Wrap a save in a request. The first finalizer raises any error, before the others announce the checkpoint."""
    save = _Save(saving)
    if not at_once:
        return AsyncRequest(save, (), [save.wait])
    # NVRx's worker process answers only a request of its own class, and only if it has something to call.
    try:
        cls: type[AsyncRequest] = importlib.import_module(_NVRX).AsyncRequest
    except ImportError:
        cls = AsyncRequest
    save.start()
    return cls(tuple, (), [save.wait])


class _Task:
    """A scheduled request."""

    def __init__(self, index: int, request: Any) -> None:
        self.index, self.finalizers = index, list(request.finalize_fns)
        self._save: PendingSave | None = None
        self._future: Future[None] = Future()
        function, args = request.async_fn, list(request.async_fn_args)
        if isinstance(function, _Save):
            self._save = function.start()
        elif function is None:
            self._future.set_result(None)
        else:
            if request.preload_fn is not None:
                assert len(args) == 3, "A request with a preload_fn has three arguments."
                args[1] = request.preload_fn()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # as Megatron's queues do: the arguments may be copies that are under way
            work = (function, args, request.async_fn_kwargs or {})
            threading.Thread(target=self._run, args=work, name="shardkeep-request").start()

    def _run(self, function: Callable[..., Any], args: list[Any], options: dict[str, Any]) -> None:
        try:
            function(*args, **options)
            self._future.set_result(None)
        except BaseException as error:
            self._future.set_exception(error)

    def has_ended(self, blocking: bool, no_dist: bool) -> bool:
        """Whether the work has ended on all ranks. If it failed on any, this raises on all."""
        if self._save and blocking:
            return True  # the first finalizer waits, and the ranks of a save agree on its outcome
        if blocking:
            wait([self._future])
        with side_collective("maybe_finalize_async_calls", collective=not no_dist) as call:
            done = self._save.done() if self._save else self._future.done()
            done = call.gather(done, all, (bool, bool))
        if done and not self._save:
            with side_collective("finalize", collective=not no_dist) as call:
                self._future.result()
                call.barrier()
        return done

    def finalize(self, no_dist: bool) -> None:
        """Run the finalizers, and update the trackers. A save is found by its finalizer, which the loop may move."""
        for finalizer in self.finalizers:
            finalizer()
        for finalizer in self.finalizers:
            if isinstance(save := getattr(finalizer, "__self__", None), _Save) and not no_dist:
                save.saving.tracking.follow()

    def abort(self) -> None:
        if self._save:
            self._save.abort()


class AsyncCallsQueue:
    """Runs requests, and finalizes them oldest first. `persistent` has no effect."""

    def __init__(self, persistent: bool = False) -> None:
        self.persistent = persistent
        self.call_idx = -1
        self._tasks: deque[_Task] = deque()

    def schedule_async_request(self, async_request: AsyncRequest) -> int:
        """Start a request, and return its index. A save first waits for the one before it to end."""
        self._tasks.append(_Task(self.call_idx + 1, async_request))
        self.call_idx += 1
        return self.call_idx

    @megatron_errors()
    def maybe_finalize_async_calls(self, blocking: bool = False, no_dist: bool = False) -> list[int]:
        """Finalize the requests that have ended on all ranks, and return their indices. Every rank calls this.

        A request that failed raises here, once, and its finalizers do not run.
        """
        finished = []
        while self._tasks:
            task = self._tasks.popleft()
            if not task.has_ended(blocking, no_dist):
                self._tasks.appendleft(task)
                break
            task.finalize(no_dist)
            finished.append(task.index)
        return finished

    def get_num_unfinalized_calls(self) -> int:
        return len(self._tasks)

    def close(self, abort: bool = False) -> None:
        """Finalize everything. With `abort`, stop the saves that have not committed, and run no finalizer."""
        while abort and self._tasks:
            self._tasks.pop().abort()
        self.maybe_finalize_async_calls(blocking=True)
