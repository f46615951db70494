"""A run's identity, which ties a local tier to one root.

The root has a record with the run's id, under a name that counts the jobs. A local tier has one with that id and the
root's location. A run that finds another's record in `local_dir` keeps its steps in a subdirectory.
"""

from __future__ import annotations

import contextlib
import re
import secrets

import msgspec
import xxhash

from shardkeep._errors import CheckpointError, printable
from shardkeep._runs.naming import Naming
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import directory_at

# Neither is hidden, so that `rm -r root/*` ends the run.
_IN_TIER = "shardkeep-run.json"
_IN_ROOT = re.compile(r"shardkeep-run-([0-9]{6,18})\.json\Z")
_SUBDIRECTORY = re.compile(r"run-[0-9a-f]{16}\Z")


class Run(msgspec.Struct, frozen=True, omit_defaults=True):
    """A record. `id` is empty for a run that has none, or whose root could not be reached."""

    id: str = ""
    root: str = ""
    local_dir: str = ""
    #: Whether the run began with local steps that had no record. It then takes such steps on any node for its own.
    adopts: bool = False


def _name_in_root(job: int) -> str:
    return f"shardkeep-run-{job:06d}.json"


def _jobs(root: Directory) -> list[int]:
    return sorted(int(match[1]) for name in root.names() if (match := _IN_ROOT.match(name)))


def _read(directory: Directory, name: str) -> Run | None:
    data = directory.read(name, 1 << 16)
    try:
        return None if data is None else msgspec.json.decode(data, type=Run)
    except (msgspec.MsgspecError, ValueError) as error:
        raise CheckpointError(
            f"{directory.path(name)} is damaged ({error}). It says which run the steps in local_dir belong to. Copy "
            "the shardkeep-run file of the other tier over it."
        ) from None


def read_run(root: Directory) -> tuple[int, Run]:
    """Return the number of the last job that had a local tier, and the run's record."""
    for _ in range(2):  # a job that starts replaces the file
        if (jobs := _jobs(root)) and (run := _read(root, _name_in_root(jobs[-1]))):
            return jobs[-1], run
    return 0, Run()


def new_run(adopts: bool) -> Run:
    return Run(secrets.token_hex(8), adopts=adopts)


def record_job(root: Directory, job: int, run: Run) -> None:
    jobs = _jobs(root)
    if job not in jobs:
        root.make()
        root.publish(_name_in_root(job), msgspec.json.encode(run))
        root.sync()
        root.sync_parents()
    for earlier in jobs:
        if earlier < job:
            root.remove_file(_name_in_root(earlier))


class LocalDirectory:
    """A user's `local_dir`, as the run under `root` sees it. `run` is None if the root could not be asked."""

    def __init__(self, base: Directory, root: Directory, naming: Naming) -> None:
        self._base, self._root, self._naming = base, root, naming
        self._location, self._own_location = printable(root.resolved()), printable(base.resolved())

    def find(self, run: Run | None) -> Directory:
        """Return the directory that has the run's steps, or is free for them."""
        records = self._records()
        if own := next((directory for directory, record in records.items() if self._is_of(run, record)), None):
            return own
        if self._base not in records and (not run or not run.id or run.adopts or not self._has_steps(self._base)):
            return self._base
        return self._base.child(f"run-{xxhash.xxh3_64_hexdigest(f'{run and run.id} {self._location}'.encode())}")

    def claim(self, run: Run | None) -> Directory:
        """As `find`, and make sure that no other run takes the directory."""
        record = Run(run.id if run else "", self._location, self._own_location)
        for _ in range(2):  # another run may be first to `local_dir` itself
            directory = self.find(run)
            if _read(directory, _IN_TIER) is None:
                directory.make()
                directory.publish(_IN_TIER, msgspec.json.encode(record))
                directory.sync()
            if self._is_of(run, _read(directory, _IN_TIER) or record):
                return directory
        raise CheckpointError(f"{directory.path(_IN_TIER)} names another run. Choose another local_dir.")

    def has_unrecorded_steps(self) -> bool:
        return _read(self._base, _IN_TIER) is None and self._has_steps(self._base)

    def others(self, own: Directory) -> list[str]:
        """Describe the other runs' steps here."""
        records = {self._base: Run()} | self._records()
        return [
            f"{directory.location} has steps of another run" + f", whose root was {record.root}" * bool(record.root)
            for directory, record in records.items()
            if directory.location != own.location and self._has_steps(directory)
        ]

    def check_not_orphaned(self) -> None:
        """For an empty root: raise if steps here were saved for a root at the same place."""
        for directory, record in self._records().items():
            if record.id and record.root == self._location and self._has_steps(directory):
                raise CheckpointError(
                    f"{self._root.location} is empty, and {directory.location} has steps of a run that had its root "
                    f"there. If the root is not mounted, mount it. To resume that run, copy {directory.path(_IN_TIER)} "
                    f"to {self._root.path(_name_in_root(0))}. To start over, choose another root, or remove those "
                    "steps on each node."
                )

    def _records(self) -> dict[Directory, Run]:
        directories = [self._base, *map(self._base.child, filter(_SUBDIRECTORY.match, self._base.names()))]
        found = {self._base: _read(self._base, _IN_TIER)}
        for directory in directories[1:]:
            with contextlib.suppress(CheckpointError):  # it may be another user's
                found[directory] = _read(directory, _IN_TIER)
        return {directory: record for directory, record in found.items() if record}

    def _has_steps(self, directory: Directory) -> bool:
        return any(self._naming.step_of(name) is not None for name in directory.names())

    def _is_of(self, run: Run | None, record: Run) -> bool:
        if run is None or not record.id:
            return record.root == self._location
        is_copied_too = record.local_dir != self._own_location
        return record.id == run.id and (record.root == self._location or is_copied_too or self._has_moved_from(record))

    def _has_moved_from(self, record: Run) -> bool:
        """Tell a root that was moved, or is mounted elsewhere, from a copy. Another URL counts as a copy."""
        if "://" in record.root:
            return False
        old = directory_at(record.root)
        try:
            return read_run(old)[1].id != record.id or old.identity() == self._root.identity()
        except CheckpointError:
            return False
