"""The phases of a run, once all ranks have connected: check, prepare, write, read and clean up."""

from __future__ import annotations

import time
from collections.abc import Callable
from types import NoneType

from shardkeep._bench import checks, measured
from shardkeep._bench.checks import Survey
from shardkeep._bench.control import Action, Step
from shardkeep._bench.measured import Measured, Results
from shardkeep._bench.page_cache import Eviction, cache_phrase
from shardkeep._bench.settings import Settings
from shardkeep._bench.sizing import amount, sizes
from shardkeep._bench.supervisor import Supervisor


class Phases:
    def __init__(self, settings: Settings, supervisor: Supervisor, show: Callable[[str], None]) -> None:
        self._settings, self._supervisor, self._show = settings, supervisor, show
        self._hosts = supervisor.hosts
        self._sizes = sizes(settings, self._hosts)
        self._everyone = list(range(settings.processes))
        self._notes: list[str] = []

    def run(self, local: bool, object_store: bool) -> Results:
        settings = self._settings
        surveys = self._check()
        written_at = max((time.time() - found.age for found in surveys if found.age), default=0.0)
        self._prepare(local)
        removers = sorted({found.directory for found in surveys})
        if old := sorted({number for found in surveys for number in found.present if number <= settings.writes}):
            self._remove(f"removing {len(old)} checkpoints of an earlier run", removers, old)
        writes = [self._transfer("write", turn, turn) for turn in range(1, settings.writes + 1)]
        reads, evictions = [], []
        stored = settings.writes or settings.reads
        for turn in range(1, settings.reads + 1):
            number = (turn - 1) % stored + 1
            if not object_store:
                evictions += self._evict(number)
            reads.append(self._transfer("read", turn, number))
        if settings.reads > stored:
            self._notes.append(f"The {settings.reads} reads went round {stored} checkpoint{'s' * (stored > 1)}.")
        if settings.simulate and settings.processes > measured.SIMULATED_AT_ONCE:
            self._notes.append(
                f"Simulated ranks take turns at the storage, {measured.SIMULATED_AT_ONCE} at a time, so a straggler "
                "may only have had a late turn."
            )
        share = measured.generation_share(writes, self._hosts)
        if share >= measured.MOST_GENERATION_SHARE:
            self._notes.append(f"Making the data took up to {share:.0%} of the writes, so the storage may be faster.")
        if settings.cleanup:
            self._remove("removing the checkpoints", removers, list(range(1, stored + 1)))
        return Results(
            settings=settings,
            hosts=self._hosts,
            writes=list(map(measured.timing, writes)),
            reads=list(map(measured.timing, reads)),
            cache=cache_phrase(evictions, self._sizes.total_bytes * len(reads), object_store) if reads else "",
            generation_share=share,
            notes=self._notes,
            written_at=written_at,
        )

    def _check(self) -> list[Survey]:
        settings, step, phase = self._settings, self._supervisor.step, "checking the hosts"
        hosts = self._sizes.hosts
        spread = ", ".join(f"{host.name}:{len(host.ranks)}" for host in hosts[:8]) + ", ..." * (len(hosts) > 8)
        self._show(f"{phase}: all {settings.processes} ranks answer, on {spread}")
        checks.check_placement(settings, self._hosts)
        firsts = [host.ranks[0] for host in hosts]
        # Hosts that see one another's marks share the folder, and so its free space.
        marking = firsts if settings.writes else []
        step(phase, [Step("mark", marking)], NoneType)
        surveys = step(phase, [Step("survey", firsts, numbers=marking)], Survey)
        step(phase, [Step("unmark", marking)], NoneType)
        checks.check_fit(settings, self._sizes, {host.name: found for host, found in zip(hosts, surveys, strict=True)})
        checks.check_readable(settings, surveys)
        if settings.writes and (count := len({found.directory for found in surveys})) > 1:
            self._notes.append(f"The folder is not shared: the hosts wrote to {count} separate places.")
        if any(found.in_memory for found in surveys):
            self._notes.append("The folder is in memory (tmpfs), so these are not the figures of any storage.")
        return surveys

    def _prepare(self, local: bool) -> None:
        supervisor, limit = self._supervisor, self._settings.import_timeout
        self._show("loading the engine")
        prepare = Step("prepare", self._everyone, host="127.0.0.1" if local else "")
        port = supervisor.step("loading the engine", [prepare], int, limit=limit)[0]
        connect = Step("connect", self._everyone, host=supervisor.address_of(0), port=port)
        supervisor.step("connecting to rank 0's Store", [connect], int, limit=limit)
        supervisor.timeout = self._settings.timeout

    def _remove(self, phase: str, removers: list[int], numbers: list[int]) -> None:
        self._show(phase)
        self._supervisor.step(phase, [Step("remove", removers, numbers=numbers)], NoneType)

    def _evict(self, number: int) -> list[Eviction]:
        """Evict a checkpoint from every host's page cache. A few ranks on each host divide the files among them."""
        groups = [host.ranks[:8] for host in self._sizes.hosts]
        steps = [Step("evict", group, number, group) for group in groups]
        return self._supervisor.step(f"evicting checkpoint {number} from the cache", steps, Eviction)

    def _transfer(self, action: Action, turn: int, number: int) -> list[Measured]:
        settings, total = self._settings, self._sizes.total_bytes
        verb, count = ("writing", settings.writes) if action == "write" else ("reading", settings.reads)
        phase = f"{verb} checkpoint {turn} of {count}"
        self._show(f"{phase}, after a pause of {settings.pause:g} s" if settings.pause else phase)
        self._supervisor.pause(settings.pause)
        ranks = self._supervisor.step(phase, [Step(action, self._everyone, number)], Measured, total=total)
        seconds = max(each.seconds for each in ranks)
        slowest = max(self._everyone, key=lambda rank: ranks[rank].io_seconds)
        self._show(f"{phase}: {amount(total)} in {seconds:.2f} s, {amount(total / seconds)}/s; rank {slowest} was last")
        return ranks
