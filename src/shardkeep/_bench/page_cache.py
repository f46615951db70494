"""Evict files from the page cache, and check that they are gone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence

import msgspec

from shardkeep import _progress as progress
from shardkeep._bench.sizing import amount
from shardkeep._storage import buffers
from shardkeep._storage.base import ALIGN
from shardkeep._storage.page_cache import PageCache
from shardkeep._storage.posix import reporting


class Eviction(msgspec.Struct):
    """The bytes of the evicted files: in all, still cached, not known to be gone, and open to direct I/O."""

    size: int = 0
    resident: int = 0
    unknown: int = 0
    direct: int = 0


def evict(paths: Iterable[str]) -> Eviction:
    found = Eviction()
    for path in paths:
        progress.tick()
        with reporting("evict", path), contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            descriptor = file.fileno()
            status = os.fstat(descriptor)
            found.size += status.st_size
            found.direct += status.st_size * _takes_direct_reads(path)
            if hasattr(os, "posix_fadvise"):
                with contextlib.suppress(OSError):
                    os.fdatasync(descriptor)  # dirty pages cannot be evicted, and a fresh copy may have some
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            resident = PageCache(descriptor, status.st_size).resident()
            if resident is None:
                found.unknown += status.st_size
            else:
                found.resident += resident
    return found


def _takes_direct_reads(path: str) -> bool:
    if not hasattr(os, "O_DIRECT"):
        return False
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            file.readinto(buffers.allocate(ALIGN))
    except OSError:
        return False
    return True


def cache_phrase(evictions: Sequence[Eviction], read: int, object_store: bool) -> str:
    """Return the report's phrase on whether reads avoided the cache.

    `read` is the bytes of all reads. Hosts that share a folder each evict all its files, but read only a part.
    """
    if object_store:
        return "bypassed: every read is a request to the object store"
    size = sum(each.size for each in evictions)
    if not size:
        return ""
    resident = sum(each.resident for each in evictions)
    if (share := min(1.0, resident / min(size, read))) > 0.01:
        return f"NOT bypassed: {share:.0%} of the bytes ({amount(resident)}) stayed in memory after eviction"
    if any(each.unknown for each in evictions):
        return "eviction requested before each read, but the system does not say whether it worked"
    if all(each.direct == each.size for each in evictions):
        return "evicted before each read (checked), and bypassed with direct I/O for all but small files"
    return "evicted before each read (checked); the filesystem has no direct I/O"
