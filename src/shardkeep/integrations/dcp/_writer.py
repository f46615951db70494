"""`ShardkeepWriter`. DCP plans who writes what, and the whole of an ordinary save then runs in `write_data`."""

from __future__ import annotations

import os
import time
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from shardkeep import CheckpointError
from shardkeep._support import (
    THROUGH_DCP,
    LocalPlan,
    SaveOptions,
    StorageOptions,
    check_timeout,
    directory_at,
    run_save,
    wait_for_pending,
)
from shardkeep.integrations.dcp import _rendezvous
from shardkeep.integrations.dcp._items import local_plan_of


class ShardkeepWriter(StorageWriter):
    """Makes `dcp.save` and `dcp.async_save` write a shardkeep checkpoint. One writer serves any number of saves.

    Args:
        path: A directory, shared or private to each node, or a URL. A `checkpoint_id` given to DCP replaces it.
        overwrite: Replace a checkpoint that is there. The old one stays whole until the new one is.
        replicas: How many nodes keep each byte.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress after which every rank raises. DCP's collectives have their group's.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        replicas: int = 1,
        storage_options: StorageOptions = None,
        timeout: float = 300,
    ) -> None:
        self._path, self._overwrite, self._replicas = path, overwrite, replicas
        self._storage_options, self._timeout = storage_options, timeout
        self._waited = 0.0

    @property
    def checkpoint_id(self) -> str | os.PathLike[str]:
        """Where the next save goes."""
        return self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_valid_path(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._path = checkpoint_id

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        check_timeout(self._timeout)
        if not kwargs.get("use_collectives", True) and _rendezvous.job() is not None:
            raise CheckpointError(
                "ShardkeepWriter commits one checkpoint for all ranks, so it cannot take use_collectives=False. Leave "
                "that out. For a checkpoint of one rank's own, pass no_dist=True instead."
            )
        since = time.monotonic()
        wait_for_pending()
        self._waited = time.monotonic() - since

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return _rendezvous.introduce(plan)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return _rendezvous.choose_channel(plans)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results: list[WriteResult] = []

        def prepare() -> tuple[LocalPlan, SaveOptions]:
            directory = directory_at(self._path, self._storage_options, self._timeout)
            # DCP has left each replica to one rank, so there are none to compare.
            options = SaveOptions(directory, self._overwrite, replicas=self._replicas, check_replicas=False)
            options.notes[THROUGH_DCP] = True
            local_plan, results[:] = local_plan_of(plan, planner)
            return local_plan, options

        with _rendezvous.new_call("save", self._timeout) as call:
            run_save(call, prepare, time.monotonic() - self._waited)
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Do nothing: `write_data` has committed. Only the coordinator calls this, and may not see every directory."""


def is_valid_path(path: str | os.PathLike[str]) -> bool:
    try:
        directory_at(path)
    except CheckpointError:
        return False
    return True
