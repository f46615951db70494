"""A save that Megatron asked for, run at once or in the background."""

from __future__ import annotations

import time
from typing import Any

from shardkeep._support import (
    DEFAULT_TIMEOUT,
    Collective,
    Hooks,
    LocalPlan,
    Path,
    PendingSave,
    Save,
    SaveOptions,
    directory_at,
    open_collective,
    resolve_group,
    run_save,
    start_async,
    wait_for_pending,
)
from shardkeep.megatron._trackers import RUN_NOTE, Tracking


class Saving(Hooks):
    """A save that has not started. It holds views of the tensors, and reads them in `run` or `start`."""

    def __init__(self, path: Path, state: dict[Any, Any], notes: dict[str, Any]) -> None:
        self.path, self._state, self._notes = path, state, notes
        self.tracking = Tracking()

    def _options(self) -> SaveOptions:
        directory = directory_at(self.path)
        notes = self._notes | ({RUN_NOTE: Tracking.run} if self.tracking.is_in_loop else {})
        return SaveOptions(directory, overwrite=True, check_replicas=False, notes=notes)

    def _open_call(self) -> Collective:
        wait_for_pending()
        return open_collective("save", self.path, DEFAULT_TIMEOUT, resolve_group(None, True))

    def run(self) -> None:
        since = time.monotonic()
        run_save(self._open_call(), lambda: (LocalPlan(self._state), self._options()), since, self)
        self.tracking.after_blocking_save()

    def start(self) -> PendingSave:
        since = time.monotonic()
        pending = PendingSave(self._open_call(), self.path, self)
        state, self._state = self._state, {}
        return start_async(pending, state, self._options, False, None, since)

    def after_commit(self, saving: Save) -> None:
        def tidy() -> None:
            # With `metadata.json` left, a real Megatron would load the checkpoint that this one replaces.
            if saving.folder.directory.size(".metadata") is not None:
                saving.folder.directory.remove("metadata.json")

        if saving.folder.leads:
            saving.call.run(tidy, f"tidying {self.path}")
        self.tracking.find_nodes(saving)
