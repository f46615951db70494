"""Remove a step or a checkpoint: first its manifests on every node, and then its data. Users' files stay."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shardkeep._errors import CheckpointError, some
from shardkeep._formats.native import discovery
from shardkeep._runs import holds
from shardkeep._runs.catalog import Catalog
from shardkeep._runs.naming import Naming
from shardkeep._runs.steps import Step, bases_of
from shardkeep._save.leftovers import clear_unfinished, uncommit
from shardkeep._storage.directory import Directory
from shardkeep._storage.posix import PosixDirectory


def withdraw(folder: Directory, step: Step) -> bool:
    """Remove a step's manifests, or the link that stands for it. Return False if it has been saved again meanwhile."""
    if folder.link_target():
        folder.parent().remove(folder.location.rpartition("/")[2])
        return True
    found = discovery.look(folder).summary
    if found.save_id not in ("", step.save_id) and found.committed_at > step.committed_at:
        return False
    uncommit(folder, found.generation)
    return True


def clear(folder: Directory, save_id: str, failed: Collection[str] = ()) -> None:
    """Remove all of ours from a step's folder but the save `save_id`, which may be "", and the saves under way."""
    if not folder.link_target():
        clear_unfinished(folder, save_id, failed)
        holds.unmark(folder, is_gone=not save_id and not discovery.look(folder).summary.generation)
        if not save_id:
            folder.remove_if_empty()


def remove_alone(folders: Sequence[Directory], step: Step, dry_run: bool) -> None:
    """Remove a step from the folders of all its nodes, in this process."""
    held = CheckpointError(f"Another job is reading {folders[0].location}. Remove it once that has finished.")
    if step.state == "unreadable":
        raise CheckpointError(step.damage)
    if any(map(holds.is_held, folders)):
        raise held
    if dry_run:
        return
    try:
        if not all(map(holds.mark, folders)):
            raise held
        if not all(withdraw(folder, step) for folder in folders):
            raise CheckpointError(f"{folders[0].location} has just been saved again, and stays.")
    except CheckpointError:
        for folder in folders:
            holds.unmark(folder, is_gone=False)
        raise
    for folder in folders:
        clear(folder, "", [step.save_id])


def check_no_delta_needs(folders: Sequence[Directory]) -> None:
    """Raise if a published version that is not one of `folders` builds on one of them."""
    naming, chosen = Naming(), dict[str, set[int]]()
    for folder in folders:
        root, _, name = folder.resolved().rpartition("/")
        if (number := naming.step_of(name)) is not None:
            chosen.setdefault(root, set()).add(number)
    for root, numbers in chosen.items():
        near = next(folder for folder in folders if folder.resolved().rpartition("/")[0] == root)
        steps = Catalog(near.parent() if near.is_object_store else PosixDirectory(root or "/"), naming).here().steps
        needed = bases_of((step for step in steps if step.step not in numbers), steps)
        if bases := sorted(step.step for step in needed if step.step in numbers):
            raise CheckpointError(f"Later versions in {root} build on {some(bases)}. Nothing was changed.")
