"""The progress bar on stderr. Only a terminal gets one."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

from shardkeep._cli import output
from shardkeep._errors import size
from shardkeep._progress import Progress, reporting_to

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderResult

_REFRESH = 0.2  # seconds


class Bar(Progress):
    """A `Progress` that rich can draw as one line. Until it has a total, the line shows only the time taken."""

    def __init__(self, doing: str) -> None:
        super().__init__()
        self._doing = doing
        self._started = self._counting_since = time.monotonic()

    def count(self, done: int, *, limit: int = 0, total: int = 0) -> None:
        if not self.total:
            self._counting_since = time.monotonic()
        super().count(done, limit=limit, total=total)

    @property
    def took(self) -> str:
        return f"{time.monotonic() - self._started:.1f} s"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """A narrow terminal crops the end of the line, so the most useful figures come first."""
        from rich.progress_bar import ProgressBar
        from rich.segment import Segment

        now, done, total = time.monotonic(), self.done, self.total
        if total:
            rate = done / max(now - self._counting_since, 1e-3)
            left = f"{timedelta(seconds=round((total - done) / rate))} left" if rate else ""
            figures = f"{size(done)} of {size(total)}  {size(rate)}/s  {left}"
            yield Segment(f"{100 * done // total:3}%  {self._doing}  {figures:<48}  ")
            yield ProgressBar(total, done, width=12)
        elif now - self._started >= _REFRESH:
            yield Segment(f"{self._doing}... {timedelta(seconds=round(now - self._started))}")
        else:
            yield Segment("")  # Quick work shows nothing.


@contextlib.contextmanager
def showing(doing: str, shown: bool = True) -> Iterator[Bar]:
    """Show the progress of a block, and erase the bar at its end. Warnings appear above the bar."""
    with reporting_to(bar := Bar(doing)):
        if not shown or not output.is_terminal(sys.stderr):
            yield bar
            return
        from rich.live import Live

        console = output.console_for(sys.stderr, soft_wrap=True)

        def fitted() -> Bar:
            # rich trusts COLUMNS, which may be stale, and cannot erase a line that the terminal has wrapped.
            console.width = output.columns(console.file)
            return bar

        live = Live(
            get_renderable=fitted,
            console=console,
            transient=True,
            refresh_per_second=1 / _REFRESH,
            redirect_stdout=False,
        )
        try:
            with contextlib.suppress(OSError):  # The work goes on if the terminal is gone.
                live.start()
                console.show_cursor()  # A command that is killed would leave the cursor hidden.
            yield bar
        finally:
            with contextlib.suppress(OSError):
                live.stop()
