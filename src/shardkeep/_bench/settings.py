"""A run's settings, and the hosts of its ranks. They encode as JSON, so a rank on another host needs no file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

import msgspec

from shardkeep._bench.workload import Layout, Model, Workload
from shardkeep._errors import CheckpointError

_LEAST_TO_IMPORT = 60.0
# A name never starts with a dash, since it becomes an argument of mpirun and ssh.
_HOST = re.compile(r"(?:(?P<name>\w[\w.@-]*)|\[(?P<address>[0-9a-fA-F:.]+)\])(?::(?P<slots>\d{1,7}))?", re.ASCII)


class Host(msgspec.Struct, frozen=True):
    name: str
    ranks: int


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that a run needs to know. `--what-if --json` prints these fields by name.

    Attributes:
        processes: The ranks that run. Fewer than `layout.ranks` are a subset.
        hosts: Each host takes the next block of ranks. It is empty without `--hosts`.
        host_memory: The bytes that each host may use, if given.
        folder: A directory or a URL, which already ends with the model's name.
        results_dir: Reports go in a new directory below this one.
        timeout: The seconds that a rank may go without progress.
        pause: The untimed seconds before each write and read. Zero under `simulate`.
        mpi_params: More arguments for `mpi_bin`.
    """

    model: Model
    layout: Layout
    processes: int
    hosts: tuple[Host, ...] = ()
    host_memory: int | None = None
    folder: str = ""
    results_dir: str = ""
    writes: int = 10
    reads: int = 10
    scale: float = 1.0
    simulate: bool = False
    cleanup: bool = False
    timeout: float = 120.0
    pause: float = 5.0
    division: Literal["open", "closed"] | None = None
    accelerator: str | None = None
    mpi_bin: str = "mpirun"
    mpi_params: tuple[str, ...] = ()
    oversubscribe: bool = False
    allow_run_as_root: bool = False

    @property
    def is_subset(self) -> bool:
        return self.processes < self.layout.ranks

    @property
    def import_timeout(self) -> float:
        """The timeout that applies until a process has imported torch, which can hold up all its threads."""
        return max(self.timeout, _LEAST_TO_IMPORT)

    def workload(self) -> Workload:
        return Workload(self.model, self.layout, self.processes, self.scale)

    def placement(self) -> list[str]:
        """Return the host of each rank, according to the flags."""
        return [host.name for host in self.hosts for _ in range(host.ranks)] or ["localhost"] * self.processes


def ranks_by_host(placement: Sequence[str]) -> dict[str, list[int]]:
    hosts: dict[str, list[int]] = {}
    for rank, host in enumerate(placement):
        hosts.setdefault(host, []).append(rank)
    return hosts


def assign_hosts(given: Sequence[str], processes: int, oversubscribe: bool) -> tuple[Host, ...]:
    """Return the number of ranks on each host of `--hosts`.

    Hosts with slots fill in order. The others share the rest evenly, with the spare ranks on the first.
    """
    if not given:
        return ()
    hosts = [_parse_host(word) for text in given for word in re.findall(r"[^\s,]+", text)]
    if not hosts:
        raise CheckpointError("--hosts names no host.")
    counts, left = [], processes
    for _, slots in hosts:
        counts.append(min(slots or 0, left))
        left -= counts[-1]
    takers = [index for index, (_, slots) in enumerate(hosts) if slots is None]
    if left and not takers and not oversubscribe:
        raise CheckpointError(
            f"--hosts has {processes - left} slots for {processes} processes. Add slots, or give --oversubscribe."
        )
    takers = takers or list(range(len(hosts)))
    for turn, index in enumerate(takers):
        counts[index] += left // len(takers) + (turn < left % len(takers))
    ranks: dict[str, int] = {}
    for (name, _), count in zip(hosts, counts, strict=True):
        ranks[name] = ranks.get(name, 0) + count
    return tuple(Host(name, count) for name, count in ranks.items() if count)


def _parse_host(word: str) -> tuple[str, int | None]:
    match = _HOST.fullmatch(word)
    if not match or (match["slots"] and not int(match["slots"])):
        raise CheckpointError(f"{word!r} in --hosts is neither HOST nor HOST:SLOTS, with at least one slot.")
    return match["name"] or match["address"], int(match["slots"]) if match["slots"] else None
