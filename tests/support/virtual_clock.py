"""A clock for `shardkeep._comm.clock` on which time passes only while every thread waits.

The clock tracks the thread that installs it, and every thread that a tracked thread starts. A tracked thread is busy
unless it waits on the clock, joins a thread, or is a Store client's thread with no job. Once none is busy, the clock
wakes one of them, and moves the time if it has to. So real work takes no time, however slow the machine is.

The catch: a thread that blocks on anything else, such as a lock or a queue, counts as busy. If it blocks on a thread
that waits on the clock, the test hangs.
"""

import collections
import contextlib
import math
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

from shardkeep._comm import clock, store_client
from shardkeep._comm.collective import DEFAULT_TIMEOUT

#: Ranks poll 50 times a second, and 300 s of that take long to compute. So while nothing happens, their waits last up
#: to this many seconds longer. They are exact for `_MARGIN` seconds after an event, and around the timeout after it.
STRIDE = 1.0
_MARGIN = 1.5


class _Ended(BaseException):
    """Unwinds the threads that still wait when the test is over."""


@dataclass(eq=False)
class _Wait:
    is_over: object
    deadline: float
    is_exact: bool
    process: object
    thread: threading.Thread = field(default_factory=threading.current_thread)
    gate: object = field(default_factory=threading.Lock)
    error: BaseException | None = None


class _Local(threading.local):
    is_tracked = False
    process = None


class VirtualClock(clock.Clock):
    def __init__(self):
        #: The processes whose threads are not woken.
        self.stopped = set()
        self._now = self._last_event = 0.0
        self._lock = threading.Lock()
        self._local = _Local()
        self._busy = 1
        self._waits = []
        self._threads = []
        self._finished = set()
        self._ended = False

    @property
    def process(self):
        """The name of the process that this thread stands in for. A thread inherits it from the one that starts it."""
        return self._local.process

    @process.setter
    def process(self, name):
        self._local.process = name

    def now(self):
        return self._now if self._local.is_tracked else super().now()

    def wait(self, event, seconds):
        if not self._local.is_tracked:  # left over from another test
            return super().wait(event, seconds)
        return self._wait(event.is_set, seconds, is_exact=False)

    def until(self, condition, seconds=10 * DEFAULT_TIMEOUT):
        """Wait until `condition()` holds. Any thread may evaluate it, so it must only look."""
        assert self._wait(condition, seconds), f"still waiting after {seconds:g} s of virtual time"
        self.note_event()

    def sleep(self, seconds):
        self.note_event()
        self._wait(lambda: False, seconds)
        self.note_event()

    def note_event(self):
        """Say that something has happened, so that the waits that follow are exact."""
        self._last_event = self._now

    def raise_in(self, thread, error):
        """Make a thread's current wait raise `error`, as a signal handler does."""
        self.until(lambda: any(wait.thread is thread for wait in self._waits))
        next(wait for wait in self._waits if wait.thread is thread).error = error

    def _wait(self, is_over, seconds=math.inf, *, is_exact=True):
        wait = _Wait(is_over, self._now + seconds, is_exact, self.process)
        wait.gate.acquire()
        with self._lock:
            if self._ended:
                raise _Ended
            self._waits.append(wait)
            self._rest()
        wait.gate.acquire()
        if wait.error:
            raise wait.error
        return is_over()

    def _rest(self):
        """Count this thread as idle. If it was the last busy one, wake the thread whose turn it is."""
        self._busy -= 1
        if self._busy or self._ended:
            return
        waits = [wait for wait in self._waits if wait.process not in self.stopped]
        chosen = next((wait for wait in waits if wait.error or wait.is_over()), None)
        if chosen is None:
            chosen = min(waits, key=lambda wait: wait.deadline)
            if chosen.deadline > self._now:
                self._now = max(chosen.deadline, self._end_of_stride(waits))
        self._waits.remove(chosen)
        self._busy += 1
        chosen.gate.release()

    def _end_of_stride(self, waits):
        if not _MARGIN < (self._now - self._last_event) % DEFAULT_TIMEOUT < DEFAULT_TIMEOUT - _MARGIN:
            return self._now
        return min([self._now + STRIDE, *(wait.deadline for wait in waits if wait.is_exact)])

    def _track(self, thread):
        run, process = thread.run, self.process

        def tracked():
            self._local.is_tracked, self.process = True, process
            try:
                with contextlib.suppress(_Ended):
                    run()
            finally:
                with self._lock:
                    self._finished.add(thread)
                    self.note_event()
                    self._rest()

        thread.run = tracked
        with self._lock:
            self._busy += 1
            self._threads.append(thread)
            self.note_event()

    def _new_queue(self):
        """Return a queue for the jobs of a Store client's thread."""
        jobs = collections.deque()

        def get():
            self._wait(lambda: bool(jobs))
            return jobs.popleft()

        return SimpleNamespace(put=jobs.append, get=get)

    @contextlib.contextmanager
    def installed(self):
        """Replace the real clock. On the way out, every thread that still waits is ended."""
        real_start, real_join = threading.Thread.start, threading.Thread.join

        def start(thread):
            if self._local.is_tracked:
                self._track(thread)
            real_start(thread)

        def join(thread, timeout=None):
            if self._local.is_tracked and thread in self._threads:
                if self._wait(lambda: thread in self._finished, math.inf if timeout is None else timeout):
                    real_join(thread)
            else:
                real_join(thread, timeout)

        self._local.is_tracked = True
        with (
            mock.patch.object(clock, "current", self),
            mock.patch.object(store_client, "queue", SimpleNamespace(SimpleQueue=self._new_queue)),
            mock.patch.multiple(threading.Thread, start=start, join=join),
        ):
            try:
                yield self
            finally:
                with self._lock:
                    self._ended = True
                    for wait in self._waits:
                        wait.error = _Ended()
                        wait.gate.release()
                for thread in self._threads:  # the list may still grow
                    real_join(thread, 60)
