"""The bytes, disk and memory that a run takes. `datasize` prints these figures, and `run` checks the same ones."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from shardkeep._bench.settings import Settings, ranks_by_host
from shardkeep._storage.bucket import SCHEMES

PROCESS_BYTES = 512 << 20  # Python with torch imported; a CPU build takes about half of this
BUFFER_BYTES = 64 << 20  # what a rank's data passes through, however much there is
UPLOAD_BYTES = 512 << 20  # the same for an object store, whose client holds the parts that are under way
THREAD_BYTES = 1 << 20  # a simulated rank's stack and plans
_FILE_BYTES = 8 << 10  # a rank's last block, and its share of the manifest
_PART_BYTES = 4 << 10  # the most that aligning a part adds


class HostSizes(msgspec.Struct, frozen=True):
    """One host's needs. `bytes` is its share of one checkpoint, and `disk_bytes` the room for its share of all."""

    name: str
    ranks: list[int]
    bytes: int
    disk_bytes: int
    peak_memory_bytes: int


class Sizes(msgspec.Struct, frozen=True):
    """A run's needs. `total_bytes` is one checkpoint's tensors, and `disk_bytes` the room for all checkpoints."""

    total_bytes: int
    model_bytes: int
    optimizer_bytes: int
    tensors: int
    disk_bytes: int
    rank_bytes: list[int]
    hosts: list[HostSizes]


def sizes(settings: Settings, placement: Sequence[str] | None = None) -> Sizes:
    """Return what a run needs. `placement` is the host of each rank, if a launcher and not the flags decided it."""
    workload = settings.workload()
    rank_bytes, on_disk = [], []
    for rank in range(settings.processes):
        parts = workload.parts(rank)
        rank_bytes.append(sum(part.nbytes for part in parts))
        on_disk.append((rank_bytes[-1] + len(parts) * _PART_BYTES + _FILE_BYTES) * settings.writes)
    hosts = []
    for name, ranks in ranks_by_host(placement or settings.placement()).items():
        shares = [rank_bytes[rank] for rank in ranks]
        disk = sum(on_disk[rank] for rank in ranks)
        hosts.append(HostSizes(name, ranks, sum(shares), disk, peak_memory(shares, settings)))
    total, optimizer = sum(rank_bytes), workload.optimizer_bytes
    return Sizes(total, total - optimizer, optimizer, workload.tensors, sum(on_disk), rank_bytes, hosts)


def peak_memory(rank_bytes: Sequence[int], settings: Settings) -> int:
    """Return the memory of a host whose ranks write `rank_bytes`. Simulated ranks share one process."""
    most = UPLOAD_BYTES if settings.folder.partition("://")[0].lower() in SCHEMES else BUFFER_BYTES
    buffers = sum(min(most, count) for count in rank_bytes)
    if settings.simulate:
        return PROCESS_BYTES + len(rank_bytes) * THREAD_BYTES + buffers
    return len(rank_bytes) * PROCESS_BYTES + buffers


def amount(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:,.0f} B" if unit == "B" else f"{count:,.2f} {unit}"
        count /= 1024
    return f"{count:,.2f} TiB"
