"""The phases of a save or a load: their times, their ranges in a profile, and the line that is logged at the end."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping

import torch

from shardkeep._errors import log, size
from shardkeep._torch_internals import is_profiling_this_thread


@contextlib.contextmanager
def profiler_range(name: str) -> Iterator[None]:
    """Show a block in `torch.profiler` and, once CUDA is in use, in NVTX.

    A background thread gets only the NVTX range. Its phases outlast a profiler's cycles, and torch ends a range by
    writing to the records of the cycle in which it began.
    """
    with contextlib.ExitStack() as ranges:
        if is_profiling_this_thread():
            ranges.enter_context(torch.profiler.record_function(f"shardkeep.{name}"))
        if torch.cuda.is_initialized():
            with contextlib.suppress(RuntimeError):  # torch can be built without NVTX
                torch.cuda.nvtx.range_push(f"shardkeep.{name}")
                ranges.callback(torch.cuda.nvtx.range_pop)
        yield


class Phases:
    """Times the phases of one call. What lies between two phases counts for the later one."""

    def __init__(self, operation: str) -> None:
        self.seconds: dict[str, float] = {}
        #: The seconds that came before each phase's first block, and are counted for it.
        self.before: dict[str, float] = {}
        self._operation, self._since = operation, time.monotonic()

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self.before.setdefault(name, time.monotonic() - self._since)
        with profiler_range(f"{self._operation}.{name}"):
            yield
        now = time.monotonic()
        self.seconds[name] = self.seconds.get(name, 0.0) + now - self._since
        self._since = now

    def count_wait(self, since: float) -> None:
        """Count the time from `since` to the first phase, in which a save waits for the one before."""
        self.seconds["wait"] = self._since - since


def log_load(rank: int, location: str, count: int, seconds: Mapping[str, float]) -> None:
    if rank == 0:
        total = sum(seconds.values())
        log.info("Loaded %s in %.2f s (%s). This rank read %s.", location, total, in_words(seconds), size(count))


def in_words(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {each:.2f}" for name, each in seconds.items())
