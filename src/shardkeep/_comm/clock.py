"""The clock for the timeouts of collectives. A test replaces `current`, and then need not wait in real time.

Waits inside Gloo stay on the real clock.
"""

from __future__ import annotations

import threading
import time

from shardkeep._comm.interrupts import Flag


class Clock:
    """The real clock."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, event: Flag | threading.Event, seconds: float) -> bool:
        """Wait until `event` is set or `seconds` have passed, and return whether it is set."""
        return event.wait(seconds)


current = Clock()


def now() -> float:
    return current.now()


def wait(event: Flag | threading.Event, seconds: float) -> bool:
    return current.wait(event, seconds)


def sleep(seconds: float) -> None:
    current.wait(Flag(), seconds)
