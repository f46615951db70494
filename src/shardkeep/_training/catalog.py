"""The steps under a Checkpointer's root, over all the nodes of a job."""

from __future__ import annotations

import re
from collections.abc import Sequence

import msgspec

from shardkeep import _progress as progress
from shardkeep._comm.collective import Collective, distinct, ranks_by_value
from shardkeep._errors import CheckpointError
from shardkeep._formats.native import discovery
from shardkeep._formats.native import manifest as manifests
from shardkeep._storage.directory import Directory

_FOLDER = re.compile(r"step-([0-9]{8,20})\Z")


class Step(msgspec.Struct, array_like=True, frozen=True):
    """A committed step. If its manifest is damaged, `damage` says how, and the time is the file's."""

    step: int
    committed_at: float
    save_id: str = ""
    metric: float | None = None
    bytes: int = 0
    world_size: int = 0
    damage: str = ""
    serial: int = 0  # how many saves its Checkpointers had made


#: A step with the generation of its manifest, and when that file was written.
_Stamp = tuple[int, int, float]


def folder_of(step: int) -> str:
    return f"step-{step:08d}"


def folders_in(root: Directory) -> list[int]:
    """The steps that have a folder, committed or not. An absent root has none; an unreadable one raises."""
    names = root.names()
    if manifests.generations(names):
        raise CheckpointError(f"{root.location} is a checkpoint. A Checkpointer's root is the directory above them.")
    if not names:
        root.check_usable()
    steps = (int(match[1]) for name in names if (match := _FOLDER.match(name)))
    return sorted(step for step in set(steps) if folder_of(step) in names)


class Catalog:
    """Lists the committed steps under a root. Each manifest is parsed once, and then cached."""

    def __init__(self, root: Directory) -> None:
        self.root = root
        self._known: dict[_Stamp, Step] = {}

    def here(self) -> list[Step]:
        """The steps in this rank's directory, oldest commit first."""
        return merge([self._read(self._stamps())])

    def everywhere(self, call: Collective) -> list[Step]:
        """The steps on any node, oldest commit first. One rank of each host lists, and equal listings are read once."""
        doing = f"listing {self.root.location}"
        stamps = call.run(self._stamps, doing) if self.is_first_here(call) else []
        is_reader = _is_first_with(call, stamps, list[_Stamp])
        steps = call.run(lambda: self._read(stamps), doing) if is_reader and stamps else []
        return call.gather(steps, lambda lists: merge(distinct(lists)), (list[Step], list[Step]))

    def is_first_here(self, call: Collective) -> bool:
        """In one round, find whether no lower rank of this host has the same directory. An object store is one host."""
        root = self.root
        identity = call.run(root.identity, f"examining {root.location}")
        host = "" if root.is_object_store else call.host
        return _is_first_with(call, (host, root.label, identity), tuple[str, str, str])

    def _stamps(self) -> list[_Stamp]:
        stamps = []
        for step in folders_in(self.root):
            progress.tick()
            folder = self.root.child(folder_of(step))
            if generations := manifests.generations(folder.names()):
                stamps.append((step, generations[-1], folder.modified(manifests.file_name(generations[-1]))))
        return stamps

    def _read(self, stamps: list[_Stamp]) -> list[Step]:
        known = {}
        for stamp in stamps:
            progress.tick()
            if step := self._known.get(stamp) or self._read_one(stamp):
                known[stamp] = step
        self._known = known
        return list(known.values())

    def _read_one(self, stamp: _Stamp) -> Step | None:
        number, _, modified = stamp
        found = discovery.look(self.root.child(folder_of(number)))
        if found.manifest is None:
            return Step(number, modified, damage=found.summary.damage) if found.summary.damage else None
        manifest, metric = found.manifest, found.manifest.notes.get("metric")
        metric = float(metric) if isinstance(metric, int | float) else None
        serial = serial if type(serial := manifest.notes.get("serial")) is int else 0
        size = sum(manifest.sizes().values())
        return Step(number, manifest.committed_at, manifest.save_id, metric, size, manifest.world_size, "", serial)


def merge(lists: Sequence[list[Step]]) -> list[Step]:
    """Merge lists into one record a step, oldest commit first. A valid manifest wins over a damaged one."""
    ranked = sorted((step for each in lists for step in each), key=lambda step: (not step.damage, step.committed_at))
    return sorted({step.step: step for step in ranked}.values(), key=lambda step: (step.committed_at, step.step))


def _is_first_with(call: Collective, value: object, kind: type) -> bool:
    """Run one round, and return whether no lower rank has an equal value."""
    firsts = call.gather(value, lambda values: [ranks[0] for _, ranks in ranks_by_value(values)], (kind, list[int]))
    return call.rank in firsts
