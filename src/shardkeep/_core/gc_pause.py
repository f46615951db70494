"""Hold off Python's cycle collector while a plan is built.

A plan makes several objects a tensor, and no garbage. Their number sets off collections of the whole heap, which in a
training process take longer than the plan does.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

# Held by the one block that turned the collector off. Blocks that overlap with it share its pause.
_pause = threading.Lock()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pause the collector, for the whole process. Use it only around computing: a wait for I/O may never end."""
    pause = _pause
    if not (gc.isenabled() and pause.acquire(blocking=False)):
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        pause.release()


def _resume_in_child() -> None:
    """End the pause in a forked child. A data loader may fork during another thread's pause, which would never end."""
    global _pause
    if _pause.locked():
        _pause = threading.Lock()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
