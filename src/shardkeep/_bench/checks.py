"""What a host has, and whether a run fits in it."""

from __future__ import annotations

import contextlib
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from shardkeep._bench.settings import Settings
from shardkeep._bench.sizing import Sizes, amount
from shardkeep._errors import CheckpointError, NotFoundError, name_ranks, some
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.registry import open_source
from shardkeep._storage.directory import Directory
from shardkeep._storage.mounts import mount_of
from shardkeep._storage.posix import nearest_existing, reporting

_NAME = re.compile(r"bench-(\d{4,})")


class Survey(msgspec.Struct):
    """One host's memory, and the checkpoint folder as that host sees it."""

    memory: int | None  # available now
    free: int | None  # counts the checkpoints that the run replaces as free; None in an object store
    in_memory: bool  # the folder is a tmpfs
    present: list[int]
    committed: list[int]
    directory: int = 0  # tells unshared directories apart: the first rank that sees this one
    age: float = 0.0  # in seconds, of the last checkpoint that a run with no writes will read


def checkpoint_name(number: int) -> str:
    return f"bench-{number:04d}"


def survey(settings: Settings, folder: Directory) -> Survey:
    folder.check_usable()
    present = [int(match[1]) for name in folder.names() if (match := _NAME.fullmatch(name))]
    wanted = [] if settings.writes else [number for number in present if number <= settings.reads]
    committed = [number for number in wanted if manifests.generations(folder.names(checkpoint_name(number)))]
    free, in_memory = None, False
    if not folder.is_object_store:
        with reporting("examine", nearest := nearest_existing(folder.location)):
            usage, in_memory = shutil.disk_usage(nearest), mount_of(nearest).is_memory
        if usage.total:  # some FUSE filesystems report no figures
            free = usage.free + sum(folder.usage(checkpoint_name(n))[0] for n in present if n <= settings.writes)
    age = _age(folder.child(checkpoint_name(max(committed)))) if committed else 0.0
    return Survey(min(_memory_limits(), default=None), free, in_memory, present, committed, age=age)


def _age(checkpoint: Directory) -> float:
    try:
        with contextlib.closing(open_source([checkpoint], whole=False)) as source:
            return time.time() - source.committed_at
    except CheckpointError:  # the read will report it
        return 0.0


def _memory_limits() -> Iterator[int]:
    """Yield the memory that the kernel has available, and the limit of each control group above this process."""
    with contextlib.suppress(OSError):
        if match := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            yield int(match[1]) << 10
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                for group in (Path(path), *Path(path).parents):
                    with contextlib.suppress(OSError, ValueError):
                        yield int(Path(f"/sys/fs/cgroup/{controllers}{group}/{name}").read_text())


def check_fit(settings: Settings, sizes: Sizes, surveys: Mapping[str, Survey]) -> None:
    """Raise an error with every figure that does not fit. A host with no survey is checked against the flags alone."""
    memory, disk = [], []
    directories: dict[int, list[int]] = {}
    for number, host in enumerate(sizes.hosts):
        found = surveys.get(host.name)
        need, limits = host.peak_memory_bytes, []
        what = f"for its {len(host.ranks)} ranks"
        if settings.host_memory is not None:
            limits.append((settings.host_memory, "--client-host-memory-in-gb allows {}"))
        if found:
            directories.setdefault(found.directory, []).append(number)
            if found.memory is not None:
                limits.append((found.memory, "it has {} available"))
            if found.in_memory and settings.writes:
                need, what = need + host.disk_bytes, f"{what} and the checkpoints, whose folder is in memory"
        if limits and need > min(limits)[0]:
            limit, words = min(limits)
            memory.append(f"Host {host.name} needs {amount(need)} of memory {what}, and {words.format(amount(limit))}.")
    for numbers in directories.values():
        hosts = [sizes.hosts[number] for number in numbers]
        need, free = sum(host.disk_bytes for host in hosts), surveys[hosts[0].name].free
        if free is not None and need > free:
            disk.append(
                f"{settings.folder} on {some([host.name for host in hosts], 3)} needs {amount(need)} of disk for "
                f"{settings.writes} checkpoints of {amount(sum(host.bytes for host in hosts))}, and has "
                f"{amount(free)} free."
            )
    faults = []
    if memory:
        faults.append(f"{some(memory, 3, ' ')} Use more hosts, fewer processes, or --simulate with --scale.")
    if disk:
        faults.append(f"{some(disk, 3, ' ')} Lower --num-checkpoints-write or --scale, or free some space.")
    if faults:
        raise CheckpointError(f"This run does not fit. {' '.join(faults)}")


def check_readable(settings: Settings, surveys: Sequence[Survey]) -> None:
    committed = {number for found in surveys for number in found.committed}
    missing = [checkpoint_name(number) for number in range(1, settings.reads + 1) if number not in committed]
    if missing and not settings.writes:
        raise NotFoundError(
            f"This run writes nothing and reads {settings.reads} checkpoints, but {settings.folder} lacks "
            f"{some(missing, 4)}. Write them first, without --cleanup, or lower --num-checkpoints-read."
        )


def check_placement(settings: Settings, hosts: Sequence[str]) -> None:
    """Raise unless the ranks are grouped as --hosts says. Names are not compared, since a host has several."""
    if not settings.hosts or settings.simulate:
        return
    landed: dict[str, dict[str, list[int]]] = {}
    for rank, (asked, host) in enumerate(zip(settings.placement(), hosts, strict=True)):
        landed.setdefault(asked, {}).setdefault(host, []).append(rank)
    for asked, found in landed.items():
        if len(found) > 1:
            where = some([f"{name_ranks(ranks)} on {host}" for host, ranks in found.items()], 4, "; ")
            count = sum(map(len, found.values()))
            raise CheckpointError(
                f"--hosts puts {count} ranks on {asked}, but the launcher started {where}. Make the two agree."
            )
