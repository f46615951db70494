"""A run as the command sees it: under whatever name its steps have, and in the roots of several nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from shardkeep._errors import CheckpointError, NotFoundError
from shardkeep._formats.native import discovery
from shardkeep._formats.registry import TRACKER, detect, open_source
from shardkeep._runs.catalog import Catalog, joined
from shardkeep._runs.naming import Naming, namings_of
from shardkeep._runs.steps import Step, bases_of, line_of
from shardkeep._storage.directory import Directory


@dataclass(frozen=True)
class Entry:
    """A step, with its folder in each root. `missing` counts its files that no root has at their size."""

    step: Step
    name: str
    folders: list[Directory]
    missing: int
    is_abandoned: bool

    @property
    def is_whole(self) -> bool:
        return not self.step.damage and not self.missing


@dataclass(frozen=True)
class Survey:
    """The steps in the order of their commits, the one that a resume takes, and the folders that have no step.

    `last` has the names of the latest step of each spelling, of the steps with higher numbers, and of their bases.
    """

    entries: list[Entry]
    latest: Entry | None
    unfinished: list[int]
    last: set[str]

    def before(self, step: int | None) -> list[Entry]:
        """Return shardkeep's steps below `step`, or all of them, but none of `last`."""
        own = (each for each in self.entries if each.step.format == "shardkeep" and each.name not in self.last)
        return [each for each in own if step is None or each.step.step < step]


def is_run(paths: Sequence[Directory], name: str | None) -> bool:
    """Whether `paths` are the roots of a run, and not the directories of a checkpoint."""
    formats = {found.format for found in map(detect, paths) if found}
    if not formats:
        return bool(_namings_in(paths, name))
    # A trainer leaves its final model beside the steps. Megatron's root stands for the step that its tracker names.
    roots = [path for path in paths if "shardkeep" not in formats and path.kind() == "folder"]
    roots = [root for root in roots if root.size(TRACKER) is None]
    return any(Catalog(root, naming).here().committed for root in roots for naming in _namings_in(roots, name))


def _namings_in(roots: Sequence[Directory], name: str | None) -> list[Naming]:
    return namings_of({each for root in roots for each in root.names()}) if name is None else [Naming(name)]


def survey(roots: Sequence[Directory], name: str | None) -> Survey:
    """List the steps that are spelled as `name`, or with None those of every usual spelling."""
    for root in roots:
        if root.kind() == "absent" and not root.link_target():
            raise NotFoundError(f"{root.location} does not exist.")
    entries: list[Entry] = []
    unfinished, latest, last = [], None, set[str]()
    for naming in _namings_in(roots, name) or [Naming()]:
        listing = joined([Catalog(root, naming).here() for root in roots])
        line = line_of([step for step in listing.steps if step.state != "unknown"])
        on_line = set(line)
        found = {step: _entry(step, naming, roots, step.is_committed and step not in on_line) for step in listing.steps}
        entries += found.values()
        whole = next((found[step] for step in line if found[step].is_whole), None)
        lowest = whole.step.step if whole else line[0].step if line else 0
        latest, last = latest or whole, last | {each.name for each in found.values() if each.step.step >= lowest}
        last |= {found[step].name for step in bases_of((s for s in found if found[s].name in last), found)}
        unfinished += sorted(set(listing.untidy) - {step.step for step in listing.steps})
    tracked = (roots[0].read(TRACKER, 4096) or b"").strip()  # Megatron's loop resumes from the step named there
    if tracked.isdigit():
        latest = next((each for each in entries if each.step.step == int(tracked) and each.is_whole), latest)
    return Survey(entries, latest, unfinished, last | ({latest.name} if latest else set()))


def saves_in(roots: Sequence[Directory], name: str | None) -> Survey:
    """As `survey`, for roots that may be of different runs. Each has its own last steps, and each save an entry."""
    together = survey(roots, name)
    if len(roots) == 1:
        return together
    saves: dict[tuple[str, str], Entry] = {}
    last = set(together.last)
    for alone in (survey([root], name) for root in roots):
        last |= alone.last
        for entry in alone.entries:
            if (first := saves.setdefault((entry.name, entry.step.save_id), entry)) is not entry:
                first.folders.extend(entry.folders)
    return Survey(list(saves.values()), None, together.unfinished, last)


def checkpoints_at(directories: Sequence[Directory]) -> list[Entry]:
    """Return the checkpoints in shardkeep's format that are at `directories`. The nodes of a save come as one."""
    found: dict[str, Entry] = {}
    for directory in directories:
        seen = discovery.look(directory)
        summary, manifest = seen.summary, seen.manifest
        if not summary.generation:
            if detect(directory):
                raise CheckpointError(f"{directory.location} is not in shardkeep's format. Nothing was removed.")
            raise discovery.not_found(directory)
        size = sum(manifest.sizes().values()) if manifest else 0
        step = Step(step=0, committed_at=summary.committed_at, save_id=summary.save_id, bytes=size)
        found.setdefault(summary.save_id or directory.location, Entry(step, "", [], 0, False)).folders.append(directory)
    return list(found.values())


def _entry(step: Step, naming: Naming, roots: Sequence[Directory], is_abandoned: bool) -> Entry:
    name, missing = naming.of(step.step), 0
    folders = [root.child(name) for root in roots]
    if step.is_committed:
        missing = _count_missing(step, folders)
    elif step.state == "foreign":
        step, missing = _opened(step, folders)
    return Entry(step, name, folders, missing, is_abandoned)


def _count_missing(step: Step, folders: Sequence[Directory]) -> int:
    for folder in folders:
        manifest = discovery.look(folder).manifest
        if manifest and manifest.save_id == step.save_id:
            files = manifest.sizes()
            found = [each.sizes(files) for each in folders]
            return sum(all(each.get(name) != length for each in found) for name, length in files.items())
    return 0


def _opened(step: Step, folders: list[Directory]) -> tuple[Step, int]:
    """Return another library's step with its size, and the count of its missing files."""
    try:
        source = open_source(folders, whole=False)
        return replace(step, bytes=source.inventory().bytes, world_size=source.world_size), len(source.absent())
    except CheckpointError as error:
        return replace(step, damage=str(error)), 0
