"""Notice a scheduler's warning that the job is about to be ended."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from shardkeep._errors import CheckpointError

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Signals:
    """Calls `notice` on SIGTERM and SIGUSR1, and then any handler that was set before."""

    def __init__(self, notice: Callable[[], None]) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise CheckpointError("preemption=True sets signal handlers, which only the main thread can do.")
        self._notice, self._process = notice, os.getpid()
        self._closed = False
        self._before: dict[int, Any] = {number: signal.signal(number, self._handle) for number in _SIGNALS}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        before = self._before.get(number)
        is_ours = not self._closed and os.getpid() == self._process  # forked data workers inherit the handler
        if is_ours:
            self._notice()
        if callable(before):
            before(number, frame)
        elif not is_ours and before != signal.SIG_IGN and signal.getsignal(number) == self._handle:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def close(self) -> None:
        self._closed = True
        if threading.current_thread() is threading.main_thread():
            for number, before in self._before.items():
                if signal.getsignal(number) == self._handle:  # a later handler stays, and may still chain to ours
                    signal.signal(number, signal.SIG_DFL if before is None else before)
