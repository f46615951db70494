"""`exists`."""

from __future__ import annotations

import contextlib

from shardkeep._comm.collective import DEFAULT_TIMEOUT, run_alone
from shardkeep._errors import CheckpointError, DamageError, NotFoundError, log
from shardkeep._formats.registry import Paths, detect, directories_of, open_source
from shardkeep._runs.naming import usual_step
from shardkeep._storage.paths import StorageOptions


def exists(path: Paths, *, storage_options: StorageOptions = None, timeout: float = DEFAULT_TIMEOUT) -> bool:
    """Whether a whole checkpoint is at `path`, in any format that `load` takes. Any rank may call this alone.

    It checks that every file is there at its size; `verify` checks the bytes. A checkpoint that is not whole gives
    False, with a warning.

    Args:
        path: The checkpoint's directory or file, or a list of the directories of all nodes.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress after which this raises.

    Raises:
        CheckpointError: If the path cannot be read, is the root of a run with steps, or holds only some nodes'
            part of a checkpoint.
    """

    def work() -> bool:
        try:
            with contextlib.closing(open_source(path, storage_options, whole=False)) as source:
                inventory = source.inventory()
                given = len(path) if isinstance(path, list | tuple) else 1
                if not inventory.complete and len(inventory.parts) > given:
                    raise CheckpointError(
                        f"{source.location} has a part of a checkpoint that was saved to {len(inventory.parts)} "
                        "directories, so one process cannot tell whether it is whole. Give a list of all of them, or "
                        "call load on every rank and catch NotFoundError."
                    )
                source.check_whole()
        except NotFoundError:
            _check_is_no_run(path, storage_options)
            return False
        except DamageError as error:
            log.warning("%s", error)
            return False
        return True

    return run_alone("exists", work, f"looking in {path}", timeout)


def _check_is_no_run(path: Paths, storage_options: StorageOptions) -> None:
    """False would send `if exists(root): restore` back to step 0."""
    for root in directories_of(path, storage_options):
        steps = (name for name in (root.names() if root.kind() == "folder" else ()) if usual_step(name) is not None)
        if name := next((name for name in steps if detect(root.child(name))), None):
            raise CheckpointError(
                f"{root.location} is the root of a run, with steps such as {name}. Ask about one step, or call a "
                "Checkpointer's restore, which gives None if there is nothing to resume from."
            )
