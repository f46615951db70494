"""Run the checks in order and on time, and clear up after them.

Each check is a collective of its own. Its failure is then the same on all ranks, which go on to the next together.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardkeep._comm.collective import Collective, run_alone
from shardkeep._comm.process_groups import open_collective, resolve_group
from shardkeep._core import keys
from shardkeep._errors import CheckpointError, log
from shardkeep._storage.paths import Path, directory_at
from shardkeep._tools.doctor import cluster, round_trip, storage
from shardkeep._tools.doctor.findings import Finding, pool
from shardkeep._tools.doctor.round_trip import RoundTrip

#: Seconds without progress after which a check fails.
TIMEOUT = 10.0
#: Seconds that a rank may start after the others, as when it imports torch from a slow filesystem.
ARRIVAL = 300.0
_DEADLINE = 30.0  # seconds for all checks, which leaves time to start and to clear up

_ADVICE = {
    "storage": "Mend that, or choose another place for checkpoints.",
    "network": "Node-local disks, replicas and shared reads need TCP between all nodes, on any port.",
    "pinning": "Check the driver with `nvidia-smi`.",
}


@dataclass(frozen=True)
class DoctorReport:
    """What `examine` found. `ok` says that no check failed, and `round_trip` is None if none succeeded."""

    ok: bool
    path: str
    world_size: int
    findings: list[Finding]
    round_trip: RoundTrip | None


def examine(path: Path) -> DoctorReport:
    """Check a path and the job's ranks, which all call this. Raises if no directory can be made at the path."""
    with open_collective("doctor", "", ARRIVAL, resolve_group(None, True)) as call:
        call.barrier()
    with contextlib.closing(_Examination()) as examination:
        return examination.run(path)


class _Examination:
    def __init__(self) -> None:
        self._group = resolve_group(None, True)
        self._findings: list[Finding] = []
        self._trip: RoundTrip | None = None
        self._call: Collective | None = None
        self._overdue = False
        self._timer = threading.Timer(_DEADLINE, self._expire)
        self._timer.daemon = True
        self._timer.start()

    def run(self, path: Path) -> DoctorReport:
        with self._open() as call:
            directory = directory_at(path, None, TIMEOUT)
            scratch = storage.Scratch(call, directory)
        self._check("versions", cluster.versions)
        self._check("open files", cluster.open_files)
        try:
            with self._open() as call:
                call.run(scratch.make, f"making a directory in {directory.location}")
                call.barrier()
            if self._check("storage", lambda call: storage.abilities(call, scratch)):
                self._measure(scratch, path)
            self._check("network", cluster.network)
            self._check("pinning", cluster.pinning)
        except BaseException as error:
            scratch.follows = False
            for finding in self._clear_up(scratch, together=isinstance(error, CheckpointError)):
                log.warning("%s %s", finding.found, finding.advice)
            raise
        scratch.follows &= self._is_ok  # or else the rank that it follows may be dead
        self._findings += self._clear_up(scratch, together=True)
        return DoctorReport(self._is_ok, directory.label, call.world_size, self._findings, self._trip)

    @property
    def _is_ok(self) -> bool:
        return all(finding.status != "fail" for finding in self._findings)

    def close(self) -> None:
        self._timer.cancel()

    def _open(self) -> Collective:
        self._call = call = open_collective("doctor", "", TIMEOUT, self._group)
        if self._overdue:
            self._expire()
        return call

    def _expire(self) -> None:
        self._overdue = True
        if self._call:
            self._call.interrupt(CheckpointError(f"The checks did not end within {_DEADLINE:g} s."))

    @contextlib.contextmanager
    def _reporting(self, check: str, advice: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self._findings.append(Finding(check, "fail", str(error), advice))

    def _check(self, name: str, check: Callable[[Collective], list[Finding]]) -> bool:
        """Run a check, and return whether it came to its end."""
        with self._reporting(name, _ADVICE.get(name, "Check that every rank is running.")):
            with self._open() as call:
                findings = check(call)
            self._findings += findings
            return True
        return False

    def _measure(self, scratch: storage.Scratch, path: Path) -> None:
        with self._reporting("round trip", _ADVICE["storage"]):
            # An object store's requests get a share of the timeout, and large ones on a slow link need a save's own.
            directory = directory_at(path).child(keys.last(scratch.directory.location))
            self._trip = trip = round_trip.measure(self._open, directory)
            size = trip.bytes / (1 << 20)
            speeds = f"saved at {size / trip.save_seconds:,.1f} MiB/s, loaded at {size / trip.load_seconds:,.1f} MiB/s"
            self._findings.append(Finding("round trip", "ok", f"{size:,.0f} MiB were {speeds}, and compared equal."))

    def _clear_up(self, scratch: storage.Scratch, together: bool) -> list[Finding]:
        """Each rank acts alone, since another may be dead, and then waits: torchrun ends all once one has failed."""
        self.close()
        own, where = [], scratch.directory.label
        advice = f"Remove {where} on each node that has it."
        try:
            run_alone("doctor", scratch.remove, f"removing {where}", TIMEOUT)
        except CheckpointError as error:
            own.append(Finding("clean-up", "fail", str(error), advice))
        if not together:
            return own
        try:
            with open_collective("doctor", "", 1.5 * TIMEOUT, self._group) as call:  # outlasts a stalled removal
                return pool(call, own)
        except CheckpointError as error:
            return [*own, Finding("clean-up", "fail", str(error), advice)]
