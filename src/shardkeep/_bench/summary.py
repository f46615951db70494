"""The figures of a run as summary.json holds them, with notes on where the run departs from MLPerf Storage's."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from statistics import fmean, median_low, pstdev

import msgspec

from shardkeep import __version__
from shardkeep._bench.measured import Results, Timing
from shardkeep._bench.settings import Settings, ranks_by_host
from shardkeep._bench.workload import LLAMAS, Layout
from shardkeep._errors import printable
from shardkeep._storage.posix import nearest_existing

UNOFFICIAL = "These results are not official MLPerf submissions: they come from shardkeep, not MLPerf's own code."
_MLPERF_CHECKPOINTS = 10
_MLPERF_PAUSE = 5.0
_MLPERF_IDLE = 30.0
_MLPERF_RANKS_PER_HOST = 4

GIB = 1 << 30
STRAGGLING = 1.25
_TICK = 1e-9  # keeps a ratio finite where a clock saw no time pass


class Checkpoint(msgspec.Struct, frozen=True):
    """One write or read. `seconds` is the slowest rank's time, and `rank_seconds` excludes waiting for others."""

    bytes: int
    seconds: float
    gib_per_second: float
    slowest_rank: int
    rank_seconds: list[float]


class Worker(msgspec.Struct, frozen=True):
    """A host or a rank, in the mean over the checkpoints. A host takes as long as its slowest rank."""

    host: str
    ranks: list[int]
    bytes: int
    seconds: float
    slowdown: float
    straggler: bool

    @property
    def gib_per_second(self) -> float:
        return self.bytes / GIB / self.seconds


class Phase(msgspec.Struct, frozen=True):
    checkpoints: list[Checkpoint]
    hosts: list[Worker]
    ranks: list[Worker]


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    official: bool = False
    statement: str = UNOFFICIAL
    version: str = __version__
    system: str | None
    start: str
    end: str
    model: str
    layout: Layout
    num_processes: int
    num_hosts: int
    subset: bool
    scale: float
    simulate: bool
    division: str | None
    accelerator: str | None
    checkpoint_folder: str
    total_bytes: int
    cache: str
    generation_share: float
    notes: list[str]
    metric: dict[str, float]
    write: Phase | None
    read: Phase | None

    @property
    def phases(self) -> dict[str, Phase]:
        return {name: phase for name, phase in (("Write", self.write), ("Read", self.read)) if phase}


def summarise(results: Results, start: str, end: str, system: str | None = None) -> Summary:
    settings = results.settings
    write, read = _phase(results.writes, results.hosts), _phase(results.reads, results.hosts)
    total = sum((results.writes or results.reads)[0].bytes)
    idle = datetime.fromisoformat(start).timestamp() - results.written_at if results.written_at else 0.0
    return Summary(
        system=system and printable(system),  # an argument of the command may not be UTF-8
        start=start,
        end=end,
        model=settings.model.name,
        layout=settings.layout,
        num_processes=settings.processes,
        num_hosts=len(set(results.hosts)),
        subset=settings.is_subset,
        scale=settings.scale,
        simulate=settings.simulate,
        division=settings.division,
        accelerator=settings.accelerator,
        checkpoint_folder=settings.folder,
        total_bytes=total,
        cache=results.cache,
        generation_share=results.generation_share,
        notes=[*departures(settings, results.hosts, idle), *results.notes],
        metric={**_metric("save", write), **_metric("load", read), "checkpoint_size_GB": total / GIB},
        write=write,
        read=read,
    )


def spread(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean and the population deviation, which is the deviation that MLPerf reports."""
    return fmean(values), pstdev(values)


def _metric(verb: str, phase: Phase | None) -> dict[str, float]:
    if phase is None:
        return {}
    speed, speed_deviation = spread([checkpoint.gib_per_second for checkpoint in phase.checkpoints])
    seconds, seconds_deviation = spread([checkpoint.seconds for checkpoint in phase.checkpoints])
    # MLPerf's "GB" are GiB.
    return {
        f"{verb}_checkpoint_io_mean_GB_per_second": speed,
        f"{verb}_checkpoint_io_stdev_GB_per_second": speed_deviation,
        f"{verb}_checkpoint_duration_mean_seconds": seconds,
        f"{verb}_checkpoint_duration_stdev_seconds": seconds_deviation,
    }


def _phase(timings: list[Timing], placement: list[str]) -> Phase | None:
    if not timings:
        return None
    checkpoints = []
    for timing in timings:
        total, seconds, own = sum(timing.bytes), max(*timing.seconds, _TICK), timing.io_seconds or timing.seconds
        checkpoints.append(Checkpoint(total, seconds, total / GIB / seconds, own.index(max(own)), own))
    hosts = ranks_by_host(placement)
    alone = [(host, [rank]) for rank, host in enumerate(placement)]
    shares = timings[0].bytes
    return Phase(checkpoints, _workers(list(hosts.items()), shares, checkpoints), _workers(alone, shares, checkpoints))


def _workers(groups: list[tuple[str, list[int]]], shares: list[int], checkpoints: list[Checkpoint]) -> list[Worker]:
    """Return the figures of each group of ranks. A straggler is slow both in seconds and in seconds for each byte."""
    counts = [sum(shares[rank] for rank in ranks) for _, ranks in groups]
    times = [
        max(_TICK, fmean(max(checkpoint.rank_seconds[rank] for rank in ranks) for checkpoint in checkpoints))
        for _, ranks in groups
    ]
    paces = [seconds / max(1, count) for seconds, count in zip(times, counts, strict=True)]
    usual_time, usual_pace = median_low(times), median_low(paces)
    workers = []
    for (host, ranks), count, seconds, pace in zip(groups, counts, times, paces, strict=True):
        slowdown = min(seconds / usual_time, pace / usual_pace)
        workers.append(Worker(host, ranks, count, seconds, slowdown, slowdown >= STRAGGLING))
    return workers


def departures(settings: Settings, placement: Sequence[str], idle: float = 0.0) -> Iterator[str]:
    if settings.scale != 1:
        yield f"Scaled: --scale {settings.scale:g} shrinks the bytes, so fixed costs weigh more than at full size."
    if settings.simulate:
        yield "Simulated: --simulate runs the ranks as threads of one process, with no pauses."
    if settings.is_subset:
        yield f"A subset: the first {settings.processes:,} of the job's {settings.layout.ranks:,} ranks."
    if settings.division:
        yield from (
            f"MLPerf's {settings.division} division {rule}." for rule in _broken_rules(settings, placement, idle)
        )


def _broken_rules(settings: Settings, placement: Sequence[str], idle: float) -> Iterator[str]:
    if settings.model.name not in LLAMAS:
        yield "takes only the four Llama 3 workloads"
    elif settings.division == "closed" and settings.layout != (layout := LLAMAS[settings.model.name][1]):
        yield f"fixes the layout at {layout}"
    if settings.is_subset:  # the one that it takes is the whole of that layout
        yield "takes a subset run only of llama3-8b, with 8 processes"
    if not settings.accelerator:
        yield "needs --accelerator-type"
    if {settings.writes, settings.reads} - {0, _MLPERF_CHECKPOINTS}:
        yield f"takes {_MLPERF_CHECKPOINTS} writes and {_MLPERF_CHECKPOINTS} reads, in one run or in two"
    if idle > _MLPERF_IDLE:
        yield f"starts the reading run within {_MLPERF_IDLE:g} s of the writing run, not after {idle:,.0f} s"
    if settings.pause != _MLPERF_PAUSE:
        yield f"pauses for {_MLPERF_PAUSE:g} s before each checkpoint"
    if min(Counter(placement).values()) < _MLPERF_RANKS_PER_HOST:
        yield f"runs at least {_MLPERF_RANKS_PER_HOST} ranks on each host"
    if _share_a_filesystem(settings):
        yield "keeps the results on another filesystem than the checkpoints"


def _share_a_filesystem(settings: Settings) -> bool:
    """Whether this host has the checkpoint folder, and the results go to its filesystem."""
    folder = Path(settings.folder).parent
    if not (folder.is_absolute() and os.path.isdir(folder)):
        return False
    return folder.stat().st_dev == os.stat(nearest_existing(os.path.realpath(settings.results_dir))).st_dev
