"""One line on a terminal's stderr that says how far long work has come."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from shardkeep._cli import output
from shardkeep._cli.output import size
from shardkeep._progress import Progress, reporting_to

_TICK = 0.2  # seconds; work that is over sooner and has no size shows nothing
_BAR = 20


class Bar(Progress):
    """A `Progress` with a line to show. Until a size is expected, the line has only the time taken."""

    def __init__(self, doing: str) -> None:
        super().__init__()
        self._doing = doing
        self._started = time.monotonic()
        self._moving_since: float | None = None

    def count(self, done: int, *, limit: int = 0, total: int = 0) -> None:
        if total:
            self._moving_since = self._moving_since or time.monotonic()
        super().count(done, limit=limit, total=total)

    @property
    def took(self) -> str:
        return f"{time.monotonic() - self._started:.1f} s"

    @property
    def has_size(self) -> bool:
        return self.total > 0

    def line(self, width: int) -> str:
        """The most that fits in `width`."""
        now, done, total = time.monotonic(), self.done, self.total
        if not total or self._moving_since is None:
            return f"{self._doing}... {_clock(now - self._started)}"[:width]
        rate = done / max(now - self._moving_since, 1e-3)
        filled = _BAR * done // total
        bar, share = f"[{'#' * filled:<{_BAR}}]", f"{100 * done // total:3}%"
        amount, speed = f"{size(done)} of {size(total)}", f"{size(rate)}/s"
        left = f"{_clock((total - done) / rate)} left" if rate else ""
        choices = [[bar, share, amount, speed, left], [share, amount, speed, left], [share, amount, speed], [share]]
        lines = ["  ".join([self._doing, *choice]).rstrip() for choice in choices]
        return next((line for line in lines if len(line) <= width), share[:width])


@contextlib.contextmanager
def showing(doing: str, wanted: bool = True) -> Iterator[Bar]:
    """Keep the line up to date until the block ends, and then erase it."""
    progress, ended = Bar(doing), threading.Event()
    if not wanted or not output.is_terminal(sys.stderr):
        with reporting_to(progress):
            yield progress
        return

    def draw() -> None:
        output.set_status(progress.line(output.columns(sys.stderr) - 1))

    def keep_drawing() -> None:
        while not ended.wait(_TICK):
            draw()

    painter = threading.Thread(target=keep_drawing, name="shardkeep-progress", daemon=True)
    painter.start()
    try:
        with reporting_to(progress):
            yield progress
        if progress.has_size:
            draw()
    finally:
        ended.set()
        painter.join()
        output.set_status("")


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
