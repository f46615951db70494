"""How many threads a rank uses for I/O. Each has one request in flight."""

from __future__ import annotations

import os

from shardkeep._errors import CheckpointError

SETTING = "SHARDKEEP_IO_THREADS"
_MOST_CHOSEN = 256

_LEAST, _MOST_LOCAL, _MOST = 4, 8, 32
_REQUESTS_A_SECOND = 750  # of 4 MiB, so 3 GB/s: a rank's share of a fast network
_SMALL_REQUESTS = 64
_LEAST_PARTS = 6
_SMALL_FILE = 8 << 20
#: The variables in which torchrun, Open MPI and MPICH give the number of ranks on this host.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def chosen() -> int | None:
    """Return the number that the user has set, if any."""
    text = os.environ.get(SETTING, "").strip()
    if not text:
        return None
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= _MOST_CHOSEN):
        raise CheckpointError(f"{SETTING} must be a whole number from 1 to {_MOST_CHOSEN}, not {text[:40]!r}.")
    return int(text)


def for_memory() -> int:
    """Return the threads for work that never waits: one for each of this rank's cores."""
    ranks = next((int(text) for name in _LOCAL_RANKS if (text := os.environ.get(name, "")).isdecimal()), 1)
    cores = (os.cpu_count() or 1) // max(1, ranks)
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return chosen() or max(1, min(_MOST_LOCAL, cores))


def for_storage(latency: float = 0.0) -> int:
    """Return the threads that keep a storage busy, given the seconds that it takes to begin an answer."""
    return chosen() or min(_MOST, max(_LEAST, for_memory()) + int(latency * _REQUESTS_A_SECOND))


def for_parts(latency: float) -> int:
    """Return the parts of an upload to keep in flight. A part is larger than a read, so fewer hide the latency."""
    return chosen() or max(_LEAST_PARTS, for_storage(latency) // 2)


def for_files(latency: float, size: int) -> int:
    """Return how many files of `size` bytes to copy at once. A large one keeps the storage busy by itself."""
    threads = for_storage(latency) if latency else 1
    return max(1, threads * _SMALL_FILE // max(_SMALL_FILE, size))


def for_headers(is_remote: bool) -> int:
    """Return the threads for many small reads. On a local disk, threads would cost more than they save."""
    return chosen() or (_SMALL_REQUESTS if is_remote else 1)
