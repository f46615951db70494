"""Hold off Python's cycle collector while a plan is built.

A plan makes several objects a tensor, and no garbage. Their number sets off collections of the whole heap, which in a
training process take longer than the plan does.
"""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

# The pause is a threshold that is never reached, so that `gc.disable` and `gc.enable` remain the program's.
_NEVER = 2**31 - 2
# Holds the thresholds from before, as the very tuple of the block that paused. Blocks that overlap share its pause.
_pause: dict[str, tuple[int, ...]] = {}


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pause the collector, for the whole process. Use it only around computing: a wait for I/O may never end."""
    before = gc.get_threshold()
    try:
        try:
            if before[0] != _NEVER and _pause.setdefault("before", before) is before:
                gc.set_threshold(_NEVER)
            yield
        finally:
            _resume(before)
    finally:
        _resume(before)  # an interrupt may have cut the first short


def _resume(before: tuple[int, ...] | None) -> None:
    if before and _pause.get("before") is before:
        if gc.get_threshold()[0] == _NEVER:  # or else the program has set its own
            gc.set_threshold(before[0])
        _pause.clear()


# A data loader may fork during another thread's pause, which would never end in the child.
os.register_at_fork(after_in_child=lambda: _resume(_pause.get("before")))
