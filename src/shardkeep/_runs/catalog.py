"""The steps under a root, over all the nodes of a job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace

from shardkeep import _progress as progress
from shardkeep._comm.collective import Collective, distinct, ranks_by_value
from shardkeep._core.tree import RankLocal, Tensor
from shardkeep._errors import CheckpointError
from shardkeep._formats.native import discovery
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.native.manifest import Manifest
from shardkeep._formats.registry import detect, explain
from shardkeep._runs import holds
from shardkeep._runs.naming import Naming
from shardkeep._runs.steps import Step, merge, noted_step
from shardkeep._save.folder import MARKER
from shardkeep._save.leftovers import data_files_in, save_folders
from shardkeep._storage.directory import Directory

_RECHECKED = 4  # of the newest folders, and as many of the others in turn
_OF_TRAINERS = ("trainer_state.json", "pytorch_model_fsdp_0", "mp_rank_00", "mp_rank_00_000", "actor")
_DATED_BY = 8  # files of a save; those that are linked have an earlier save's time


class Listing(NamedTuple):
    """The steps in the order of their commits, and the numbers of the folders that hold something to clear away."""

    steps: list[Step]
    untidy: list[int]
    highest: int = -1  # of all folders, so that a run that goes on never looks unchanged

    @property
    def committed(self) -> list[Step]:
        return [step for step in self.steps if step.is_committed]


class _Folder(NamedTuple):
    """What shows in a step's folder without reading a manifest. `found` is for a folder that has none."""

    number: int
    is_untidy: bool = False
    generation: int = 0
    written: float = 0.0
    found: Step | None = None


class Catalog:
    """Lists the steps under a root. After the first time, a listing takes a constant number of storage calls."""

    def __init__(self, root: Directory, naming: Naming) -> None:
        self.root, self.naming = root, naming
        #: What the root held when this rank last listed it.
        self.names: list[str] = []
        self._folders: dict[int, _Folder] = {}  # the one that was examined longest ago comes first
        self._steps: dict[_Folder, Step] = {}

    def folder(self, step: int) -> Directory:
        return self.root.child(self.naming.of(step))

    def forget(self, *steps: int) -> None:
        """Examine these folders at the next listing, or with no arguments all."""
        self._folders = {number: each for number, each in self._folders.items() if steps and number not in steps}

    def here(self) -> Listing:
        """List this rank's directory."""
        return self._read(self._look())

    def everywhere(self, call: Collective) -> Listing:
        """List the directories of all nodes. One rank of each host lists, and equal listings are read once."""
        doing = f"listing {self.root.location}"
        folders = call.run(self._look, doing) if is_first_here(call, self.root) else []
        is_reader = _is_first_with(call, folders, list[_Folder])
        own = call.run(lambda: self._read(folders), doing) if is_reader and folders else Listing([], [])
        return call.gather(own, lambda listings: joined(distinct(listings)), (Listing, Listing))

    def numbers(self) -> list[int]:
        """The steps that have a folder, committed or not. An absent root has none; an unreadable one raises."""
        names = self.root.names()
        if manifests.generations(names):
            raise CheckpointError(
                f"{self.root.location} is a checkpoint. A Checkpointer's root is the directory above them."
            )
        if not names:
            self.root.check_usable()
        self.names = names
        return sorted(number for number in map(self.naming.step_of, names) if number is not None)

    def _look(self) -> list[_Folder]:
        numbers, known = self.numbers(), self._folders
        newest = sorted(known, key=lambda number: known[number].written)[-_RECHECKED:]
        unsettled = (number for number, each in known.items() if each.is_untidy or _is_unreadable(each))
        stale, present = {*list(known)[:_RECHECKED], *newest, *unsettled}, set(numbers)
        known = {number: each for number, each in known.items() if number in present and number not in stale}
        for number in numbers:
            if number not in known:
                progress.tick()
                try:
                    known[number] = self._examine(number)
                except CheckpointError as error:
                    known[number] = _Folder(number, found=self._unreadable(number, error))
        self._folders = known
        return [known[number] for number in numbers]

    def _unreadable(self, number: int, error: CheckpointError) -> Step:
        self.root.names()  # raises if the fault is not this step's alone
        return Step(step=number, state="unreadable", damage=str(error))

    def _examine(self, number: int) -> _Folder:
        folder = self.folder(number)
        names = folder.names()
        if not names and (target := folder.link_target()) and folder.kind() == "absent":
            raise CheckpointError(
                f"{folder.location} is a link to {target}, which is not there. Mount it, or remove the link."
            )
        generations, is_marked = manifests.generations(names), holds.PRUNING in names
        saves = [name for name in names if manifests.SAVE_ID.match(name)]
        if len(saves) > 1 or not generations:
            saves = save_folders(folder, names)
        if generations:
            written = folder.modified(manifests.file_name(generations[-1]))
            return _Folder(number, is_marked or len(saves) > 1 or len(generations) > 1, generations[-1], written)
        for save_id in () if is_marked else saves:
            entries = folder.names(save_id)
            if MARKER not in entries and data_files_in(entries):
                if folder.names() != names:  # it has just been committed, or removed
                    return self._examine(number)
                damage = f"{folder.location} has the data of a finished save, and has lost its manifest."
                return _Folder(number, found=_damaged(number, folder, damage, save_id))
        is_untidy = is_marked or bool(saves) or not names
        return _Folder(number, is_untidy, found=_foreign(number, folder) if set(names) - set(saves) else None)

    def _read(self, folders: list[_Folder]) -> Listing:
        known, steps = {}, []
        for folder in folders:
            progress.tick()
            step = self._steps.get(folder) or (self._read_one(folder) if folder.generation else folder.found)
            if step:
                steps.append(step)
                if step.state != "unreadable":
                    known[folder] = step
        self._steps, highest = known, max((folder.number for folder in folders), default=-1)
        return Listing(merge([steps]), [folder.number for folder in folders if folder.is_untidy], highest)

    def _read_one(self, seen: _Folder) -> Step | None:
        folder = self.folder(seen.number)
        try:
            found = discovery.look(folder)
            if found.summary.damage:
                return _damaged(seen.number, folder, found.summary.damage, *save_folders(folder, folder.names())[:1])
        except CheckpointError as error:
            return self._unreadable(seen.number, error)
        return _committed(seen.number, found.manifest, seen.written) if found.manifest else None


def _is_unreadable(folder: _Folder) -> bool:
    return folder.found is not None and folder.found.state == "unreadable"


def _committed(number: int, manifest: Manifest, written: float) -> Step:
    filled = [key for key, node in manifest.tree.items() if isinstance(node, Tensor | RankLocal)]
    # A step that was copied to another number has left its place in the run.
    notes = {name: note for name, note in manifest.notes.items() if name in ("metric", "base")}
    notes = manifest.notes if manifest.notes.get("step") == number else notes
    return replace(
        noted_step(number, manifest.committed_at, manifest.save_id, notes),
        written=written,
        bytes=sum(manifest.sizes().values()),
        world_size=manifest.world_size,
        contents=xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode([manifest.world_size, filled])),
    )


def _damaged(number: int, folder: Directory, damage: str, save_id: str = "") -> Step:
    """The time is that of the data, since whatever damaged the manifest may have changed its time."""
    files = data_files_in(folder.names(save_id))[:_DATED_BY] if save_id else []
    written = max((folder.modified(f"{save_id}/{name}") for name in files), default=0.0)
    return Step(step=number, state="damaged", committed_at=written, written=written, damage=damage, save_id=save_id)


def _foreign(number: int, folder: Directory) -> Step | None:
    if detected := detect(folder):
        written = folder.modified(detected.listing)
        step = Step(step=number, state="foreign", committed_at=written, written=written, format=detected.format)
        return None if detected.format == "shardkeep" else replace(step, contents=str(number))
    problem = explain(folder)
    if problem is None and not any(name in _OF_TRAINERS for name in folder.names()):
        return None
    return Step(step=number, state="unknown", format="", damage=str(problem or discovery.not_found(folder)))


def joined(listings: Sequence[Listing]) -> Listing:
    """Join the listings of several nodes."""
    untidy = {number for listing in listings for number in listing.untidy}
    return Listing(merge(listing.steps for listing in listings), sorted(untidy), max(each.highest for each in listings))


def is_first_here(call: Collective, root: Directory) -> bool:
    """In one round, find whether no lower rank of this host has the same directory. An object store is one host."""
    identity = call.run(root.identity, f"examining {root.location}")
    host = "" if root.is_object_store else call.host
    return _is_first_with(call, (host, root.label, identity), tuple[str, str, str])


def _is_first_with(call: Collective, value: object, kind: type) -> bool:
    """Run one round, and return whether no lower rank has an equal value."""
    firsts = call.gather(value, lambda values: [ranks[0] for _, ranks in ranks_by_value(values)], (kind, list[int]))
    return call.rank in firsts
