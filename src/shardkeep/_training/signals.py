"""Notice a scheduler's warning that the job is about to be ended."""

from __future__ import annotations

import os
import signal
import sys
import threading
import weakref
from types import FrameType
from typing import Any

from shardkeep._errors import CheckpointError

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_LOADERS = ("torch.utils.data.", "torchdata.")
_open: weakref.WeakSet[Signals] = weakref.WeakSet()


class Signals:
    """Notes SIGTERM and SIGUSR1, and then calls any handler that was set before."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise CheckpointError("preemption=True sets signal handlers, which only the main thread can do.")
        self.received = False  # a plain flag: a signal handler must take no lock
        self._process = os.getpid()
        self._closed = False
        self._before: dict[int, Any] = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        _open.add(self)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        before = self._before.get(number)
        is_ours = not self._closed and os.getpid() == self._process  # forked children inherit the handler
        if is_ours:
            self.received = True
        if callable(before):
            before(number, frame)
        elif not is_ours and before != signal.SIG_IGN and signal.getsignal(number) == self._handle:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def close(self) -> None:
        self._closed = True
        _open.discard(self)
        if threading.current_thread() is threading.main_thread():
            for number, before in self._before.items():
                if signal.getsignal(number) == self._handle:  # a later handler stays, and may still chain to ours
                    signal.signal(number, signal.SIG_DFL if before is None else before)


def _shield_data_worker() -> None:
    """After a fork by a data loader, heed these signals only from the parent, which ends its workers with them.

    torchrun signals a rank's whole process group, and Slurm every process. A worker killed that way would make its
    loader raise in the rank before the step is saved. A handler would not do: torch sets its own later.
    """
    if not any(signals._process == os.getppid() for signals in _open) or not hasattr(signal, "sigwaitinfo"):
        return
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_LOADERS):
        frame = frame.f_back
    if frame:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_obey, args=(os.getppid(),), name="shardkeep-signals", daemon=True).start()


def _obey(parent: int) -> None:
    while signal.sigwaitinfo(_SIGNALS).si_pid != parent and os.getppid() == parent:
        pass
    os._exit(0)


os.register_at_fork(after_in_child=_shield_data_worker)
