"""`ShardkeepReader`. Each rank lists the checkpoint by itself, and the ranks then read it together in `read_data`."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Literal

from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from shardkeep import CheckpointError
from shardkeep._support import (
    Directory,
    Phases,
    Source,
    StorageOptions,
    check_timeout,
    directory_at,
    internals,
    log,
    log_load,
    open_source,
    open_together,
    run_alone,
    some,
    wait_for_pending,
)
from shardkeep.integrations.dcp import _rendezvous
from shardkeep.integrations.dcp._filling import Filling
from shardkeep.integrations.dcp._names import Names, View
from shardkeep.integrations.dcp._writer import is_valid_path


class UnreadableMetadata(BaseException):
    """Carries an error through `dcp.load`. torch 2.9 and 2.10 reduce any `Exception` there to "metadata is None"."""


class ShardkeepReader(StorageReader):
    """Makes `dcp.load` read a shardkeep checkpoint, or any other that `shardkeep.load` opens.

    Args:
        path: The directory or URL that was saved to. A `checkpoint_id` given to DCP replaces it.
        per_rank: What a rank gets, at another world size, of state that `shardkeep.save` kept for each rank: an
            "error", or that of the "first" rank.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress after which every rank raises. DCP's collectives have their group's.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        per_rank: Literal["error", "first"] = "error",
        storage_options: StorageOptions = None,
        timeout: float = 300,
    ) -> None:
        self._path, self._per_rank = path, per_rank
        self._storage_options, self._timeout = storage_options, timeout
        self._listed: tuple[str, Names] | None = None

    @property
    def checkpoint_id(self) -> str | os.PathLike[str]:
        """Where the next load reads."""
        return self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_valid_path(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._listed = None
        if checkpoint_id is not None:
            self._path = checkpoint_id

    def read_metadata(self) -> Metadata:  # with **kwargs, DCP would take a failure for a save without collectives
        try:
            return self._read_metadata()
        except Exception as error:
            if internals.is_in_dcp_load():
                raise UnreadableMetadata(f"{type(error).__name__}: {error}") from error
            raise

    def _read_metadata(self) -> Metadata:
        check_timeout(self._timeout)
        if self._per_rank not in ("error", "first"):
            raise CheckpointError(f"per_rank must be 'error' or 'first', not {self._per_rank!r}.")
        wait_for_pending()

        def read() -> tuple[str, Names]:
            with contextlib.closing(open_source([self._directory()], whole=False)) as source:
                return source.save_id, Names(self._view(source), source)

        save_id, names = self._listed = run_alone("load", read, f"reading {self._path}", self._timeout)
        names.metadata.storage_meta = StorageMeta(self._path, save_id)
        return names.metadata

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if self._listed is None:  # the caller had the metadata from another reader
            self._read_metadata()

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return _rendezvous.introduce(plan)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return _rendezvous.choose_channel(plans)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        assert self._listed is not None
        save_id, names = self._listed
        filling, passed, phase = None, False, Phases("load")
        try:
            with _rendezvous.new_call("load", self._timeout) as call, call:
                with phase("plan"):
                    source, _ = open_together(call, self._directory())
                    if source.save_id != save_id:
                        raise CheckpointError(
                            f"This rank listed another save at {source.location} than the ranks now agree on. It was "
                            "overwritten meanwhile, or this node's copy is stale. Load again, or use shardkeep.load."
                        )
                    view, doing = self._view(source), f"reading {source.location}"
                    filling = Filling(source, view, planner)
                    filling.resolve(names, plan.items)
                    call.run(filling.prepare, doing)
                    call.barrier()  # no rank touches its target until all have found what they need
                with phase("read"):
                    passed = call.world_size > 1
                    call.run(filling.run, doing)
                    call.barrier()  # until now, other ranks may be reading this one's files
        except CheckpointError as error:
            error.target_modified = passed or (filling is not None and filling.touched)
            raise
        log_load(call.rank, source.location, filling.bytes, phase.seconds)
        if view.borrowed and call.rank == 0:
            log.warning("These buffers differed by rank. All ranks take the first's: %s.", some(view.borrowed))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _directory(self) -> Directory:
        return directory_at(self._path, self._storage_options, self._timeout)

    def _view(self, source: Source) -> View:
        world = _rendezvous.job()
        rank, size = (0, 1) if world is None else (world.rank(), world.size())
        return View(source, rank, size, self._per_rank)
