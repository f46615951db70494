"""What a signal does to a call. Its handler runs on the calling thread, between any two instructions.

A handler that raises may cut short even a `finally` block. So a call says beforehand, with `on_error`, how to end what
it has begun, and `guarded` does that from outside the call. A handler that calls shardkeep would wait for the call that
it has suspended, or meet a state that is half loaded. So it is refused, unless that call is `idle`.

Both look at the thread's stack, which no interrupt can leave out of date.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from itertools import takewhile
from types import FrameType
from typing import ParamSpec, TypeVar

from shardkeep._errors import CheckpointError

P = ParamSpec("P")
T = TypeVar("T")
CleanUp = Callable[[BaseException], object]

_STATE_METHODS = ("state_dict", "load_state_dict", "get_extra_state", "set_extra_state")


class Flag:
    """A `threading.Event` with no shared lock, which an interrupt could leave held, or a handler could find held.

    Each wait blocks on a lock of its own. A `SimpleQueue` will not do: in Python 3.11, its `get` never returns if the
    timeout has passed before it blocks.
    """

    def __init__(self, is_set: bool = False) -> None:
        self._is_set = is_set
        self._waiters: set[threading.Lock] = set()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for waiter in self._waiters.copy():
            with contextlib.suppress(RuntimeError):  # set twice
                waiter.release()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        waiter = threading.Lock()
        waiter.acquire()
        self._waiters.add(waiter)
        if not self._is_set:
            waiter.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
        self._waiters.discard(waiter)
        return self._is_set


class NestedCall(CheckpointError):
    """Refuses a handler's call. If the handler lets it out, it interrupts the suspended call."""


def is_interrupt(error: BaseException) -> bool:
    """Whether `error` came from outside a call, so that it must come out as itself, and on this rank only."""
    if not isinstance(error, Exception) or isinstance(error, NestedCall):
        return True
    return any(_is_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_foreign(frame: FrameType) -> bool:
    return not str(frame.f_globals.get("__name__")).startswith("shardkeep.")


def _is_handler(frame: FrameType) -> bool:
    """A signal's handler is given the frame that it has suspended. Which handler is set may have changed since."""
    if not _is_foreign(frame):
        return False
    code, values = frame.f_code, frame.f_locals
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    arguments = (values.get(name) for name in code.co_varnames[:count])
    given = (each for value in arguments for each in (value if type(value) is tuple else [value]))
    return any(type(each) is FrameType for each in given)


def guarded(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` a call that refuses to be nested and that cleans up. Called by shardkeep, it joins that call."""

    @functools.wraps(function)
    def guard(*args: P.args, **options: P.kwargs) -> T:
        if _joins_a_call(function.__name__):
            return function(*args, **options)
        clean_ups: dict[str, CleanUp] = {}
        try:
            return function(*args, **options)
        except BaseException as error:
            for clean_up in list(clean_ups.values()):
                clean_up(error)
            raise
        finally:
            clean_ups.clear()  # a traceback keeps this frame

    return guard


def on_error(subject: str, clean_up: CleanUp) -> None:
    """Have `clean_up` run if this thread's call raises, in place of the last one for `subject`.

    It must be right at whatever instruction the call stopped. Outside a guarded call, this does nothing.
    """
    if frame := _innermost_call()[0]:
        frame.f_locals["clean_ups"][subject] = clean_up


def idle(flag: Flag, timeout: float | None = None) -> bool:
    """Wait for another thread's work, and meanwhile let handlers make calls. Hold no lock and no open collective."""
    return flag.wait(timeout)


_GUARD = guarded(idle).__code__


def _innermost_call() -> tuple[FrameType | None, bool]:
    """Return the frame of this thread's guarded call unless it is idle, and whether others' code has run since."""
    frame: FrameType | None = sys._getframe()
    is_foreign = False
    while frame and frame.f_code is not idle.__code__:
        if frame.f_code is _GUARD and "clean_ups" in frame.f_locals:
            return frame, is_foreign
        is_foreign |= _is_foreign(frame)
        frame = frame.f_back
    return None, is_foreign


def _joins_a_call(name: str) -> bool:
    frame, is_foreign = _innermost_call()
    if frame is None or not is_foreign:
        return frame is not None
    if name == "load" and frame.f_locals["function"].__name__ in ("load", "restore"):
        return False  # a hook of a module may load a checkpoint of its own
    stack = list(takewhile(lambda each: each is not frame, (each for each, _ in traceback.walk_stack(sys._getframe()))))
    is_of_state = any(each.f_code.co_name in _STATE_METHODS for each in stack)
    if is_of_state and not any(map(_is_handler, stack)):
        return False  # so may the state's own methods, and they may save one
    raise NestedCall(
        "This thread is in the middle of another call of shardkeep, so a signal handler or a callback cannot save, "
        "load, wait or close now. Have the handler set a flag that the loop acts on, or use preemption=True."
    )
