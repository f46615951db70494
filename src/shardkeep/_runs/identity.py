"""A run's identity, which ties a local tier to one root.

Each job takes a new id. The root's record has the ids of all its jobs, and a local tier's has that of the last job that
used it. So a copy of a root parts from the original at the next job of either. A run that finds another's record in
`local_dir` keeps its steps in a subdirectory.
"""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Iterable

import msgspec
import xxhash

from shardkeep._errors import CheckpointError, DamageError, printable
from shardkeep._runs.catalog import Catalog
from shardkeep._runs.naming import Naming
from shardkeep._runs.steps import Step
from shardkeep._storage.directory import Directory
from shardkeep._storage.mounts import UnfitMount
from shardkeep._storage.paths import directory_at

# Neither is hidden, so that `rm -r root/*` ends the run.
_CLAIM = "shardkeep-run.json"  # a tier's first record, which only one run can create
_OF_JOB = re.compile(r"shardkeep-run-([0-9]{6,18})\.json\Z")
_SUBDIRECTORY = re.compile(r"run-[0-9a-f]{16}\Z")
_MOST_IDS = 1000


class Run(msgspec.Struct, frozen=True, omit_defaults=True):
    """A record. `ids` is empty for a run that has none, or whose root could not be reached."""

    ids: tuple[str, ...] = ()
    root: str = ""
    local_dir: str = ""
    #: The local saves that the run began with. A tier that has one of them and no record is the run's.
    adopts: tuple[str, ...] = ()


def _name_of(job: int) -> str:
    return f"shardkeep-run-{job:06d}.json"


def _jobs(directory: Directory) -> list[int]:
    return sorted(int(match[1]) for name in directory.names() if (match := _OF_JOB.match(name)))


def _read(directory: Directory, name: str) -> Run | None:
    data = directory.read(name, 1 << 16)
    try:
        return None if data is None else msgspec.json.decode(data, type=Run)
    except (msgspec.MsgspecError, ValueError) as error:
        raise DamageError(
            f"{directory.path(name)} is damaged ({error}). It says which run the steps in local_dir belong to. To "
            "resume from the root's steps alone, remove it and choose another local_dir."
        ) from None


def read_run(directory: Directory) -> tuple[int, Run]:
    """Return the number of the last job that had a local tier, and its record."""
    for _ in range(2):  # a job that starts replaces the file
        if (jobs := _jobs(directory)) and (run := _read(directory, _name_of(jobs[-1]))):
            return jobs[-1], run
    return 0, Run()


def next_record(run: Run | None, local_steps: Iterable[Step]) -> Run:
    """Return the root's record for a job that starts."""
    if not run or not run.ids:
        run = Run(adopts=tuple(step.save_id for step in local_steps if step.save_id and not step.job)[-_MOST_IDS:])
    return Run((*run.ids, secrets.token_hex(8))[-_MOST_IDS:], adopts=run.adopts)


def record_job(directory: Directory, job: int, run: Run) -> None:
    jobs = _jobs(directory)
    if job not in jobs:
        directory.make()
        try:
            directory.publish(_name_of(job), msgspec.json.encode(run))
        except UnfitMount:
            directory.remove_if_empty()
            raise
        directory.sync()
        directory.sync_parents()
    for earlier in jobs:
        if earlier < job:
            directory.remove_file(_name_of(earlier))


def _record_of_tier(directory: Directory) -> Run | None:
    if directory.size(_CLAIM) is None:
        return None
    job, record = read_run(directory)
    return record if job else _read(directory, _CLAIM)


def _record_name(tier: Directory) -> str:
    return _name_of(jobs[-1]) if (jobs := _jobs(tier)) else _CLAIM


class LocalDirectory:
    """A user's `local_dir`, as the run under `root` sees it. `run` is None if the root could not be asked."""

    def __init__(self, base: Directory, root: Directory, naming: Naming) -> None:
        self._base, self._root, self._naming = base, root, naming
        self._location, self._own_location = printable(root.resolved()), printable(base.resolved())

    def find(self, run: Run | None) -> Directory:
        """Return the directory that has the run's steps, or is free for them."""
        records = self._records()
        if own := [directory for directory, record in records.items() if self._is_of(run, record)]:
            return max(own, key=lambda each: (records[each].root == self._location, each.modified(_record_name(each))))
        if self._base not in records:
            _record_of_tier(self._base)  # raises if it is damaged
            if self._may_take(run):
                return self._base
        return self._base.child(f"run-{xxhash.xxh3_64_hexdigest(f'{run and run.ids[-1:]} {self._location}'.encode())}")

    def claim(self, run: Run | None, job: int) -> Directory:
        """As `find`, and make sure that no other run takes the directory."""
        record = Run(run.ids[-1:] if run else (), self._location, self._own_location)
        for _ in range(2):  # another run may be first to `local_dir` itself
            directory = self.find(run)
            if directory.size(_CLAIM) is None:
                directory.make()
                directory.publish(_CLAIM, msgspec.json.encode(record))
                directory.sync()
            if self._is_of(run, found := _record_of_tier(directory) or record):
                if record.ids and found != record:
                    record_job(directory, job, record)
                return directory
        raise CheckpointError(f"{directory.path(_CLAIM)} names another run. Choose another local_dir.")

    def others(self, own: Directory) -> list[str]:
        """Describe the other runs' steps here."""
        records = {self._base: Run()} | self._records()
        return [
            f"{directory.location} has steps of another run" + f", whose root was {record.root}" * bool(record.root)
            for directory, record in records.items()
            if directory.location != own.location and self._has_steps(directory)
        ]

    def check_not_orphaned(self) -> None:
        """For a root with no record: raise if there are steps here that the user may expect to resume from."""
        root, base = self._root.location, self._base.location
        for directory, record in self._records().items():
            if record.ids and record.root == self._location and self._has_steps(directory):
                raise CheckpointError(
                    f"{root} has no record of a run, and {directory.location} has steps of a run that had its root "
                    "there. If the root is not mounted, mount it. To resume that run, copy "
                    f"{directory.path(_record_name(directory))} to {self._root.path(_name_of(0))}. To do without "
                    "those steps, choose another local_dir, or remove them on each node."
                )
        if self._base.size(_CLAIM) is None and self._has_steps(self._base) and not self._may_take(None):
            raise CheckpointError(
                f"local_dir, {base}, is the root of a run. If root and local_dir are swapped, change them back. To "
                f"move that run to {root}, copy its steps there with `shardkeep copy`. Then choose another local_dir."
            )

    def _records(self) -> dict[Directory, Run]:
        """Return the records that can be read. `find` raises for that of `local_dir` itself, if it needs it."""
        found = {}
        for directory in (self._base, *map(self._base.child, filter(_SUBDIRECTORY.match, self._base.names()))):
            with contextlib.suppress(CheckpointError):  # it may be another user's
                found[directory] = _record_of_tier(directory)
        return {directory: record for directory, record in found.items() if record}

    def _has_steps(self, directory: Directory) -> bool:
        return any(self._naming.step_of(name) is not None for name in directory.names())

    def _may_take(self, run: Run | None) -> bool:
        """Whether a `local_dir` with no claim is free, or the run's from before there were records."""
        steps = Catalog(self._base, self._naming).here().steps
        if _jobs(self._base) or any(step.job for step in steps):
            return False  # a root
        return not (steps and run and run.ids) or any(step.save_id in run.adopts for step in steps)

    def _is_of(self, run: Run | None, record: Run) -> bool:
        if run is None or not record.ids:
            return record.root == self._location
        if record.ids[-1] not in run.ids:
            return False
        is_copied_too = record.local_dir != self._own_location
        return record.root == self._location or is_copied_too or self._has_moved_from(record)

    def _has_moved_from(self, record: Run) -> bool:
        """Tell a root that was moved, or is mounted elsewhere, from a copy. Another URL counts as a copy."""
        if "://" in record.root:
            return False
        old = directory_at(record.root)
        try:
            return record.ids[-1] not in read_run(old)[1].ids or old.identity() == self._root.identity()
        except CheckpointError:
            return False
