"""`ShardkeepReader`. Each rank lists the checkpoint by itself, and the ranks then read it together in `read_data`."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Literal

from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from shardkeep._comm.collective import Collective
from shardkeep._comm.process_groups import check_timeout
from shardkeep._errors import CheckpointError, log, some
from shardkeep._formats import registry
from shardkeep._formats.foreign import ForeignSource
from shardkeep._formats.native import discovery
from shardkeep._formats.native.reader import NativeSource
from shardkeep._load.detection import agree_on_foreign
from shardkeep._load.locate import locate
from shardkeep._load.peer_files import PeerFiles
from shardkeep._save.async_save import wait_for_pending
from shardkeep._storage.paths import StorageOptions, directory_at
from shardkeep.integrations.dcp import _rendezvous
from shardkeep.integrations.dcp._filling import Filling
from shardkeep.integrations.dcp._names import Names, View
from shardkeep.integrations.dcp._writer import is_place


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
        return is_place(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._listed = None
        if checkpoint_id is not None:
            self._path = checkpoint_id

    def read_metadata(self) -> Metadata:  # with **kwargs, DCP would take a failure for a save without collectives
        check_timeout(self._timeout)
        if self._per_rank not in ("error", "first"):
            raise CheckpointError(f"per_rank must be 'error' or 'first', not {self._per_rank!r}.")
        wait_for_pending()

        def read() -> tuple[str, Names]:
            with contextlib.closing(self._open_alone()) as source:
                return _identity(source), Names(self._view(source), source.format)

        with Collective("load", self._timeout) as call:
            save_id, names = self._listed = call.run(read, f"reading {self._path}")
        names.metadata.storage_meta = StorageMeta(self._path, save_id)
        return names.metadata

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if self._listed is None:  # the caller had the metadata from another reader
            self.read_metadata()

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return _rendezvous.introduce(plan)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return _rendezvous.convene(plans)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        assert self._listed is not None
        save_id, names = self._listed
        filling, passed = None, False
        try:
            with _rendezvous.new_call("load", self._timeout) as call, contextlib.ExitStack() as stack, call:
                source = self._open_together(call, stack)
                if _identity(source) != save_id:
                    raise CheckpointError(
                        f"This rank listed another save at {source.location} than the ranks now agree on. It was "
                        "overwritten meanwhile, or this node's copy is stale. Load again, or use shardkeep.load."
                    )
                view, doing = self._view(source), f"reading {source.location}"
                filling = Filling(source, view, planner)
                filling.resolve(names, plan.items)
                call.run(filling.prepare, doing)
                call.barrier()  # no rank touches its target until all have found what they need
                passed = call.world_size > 1
                call.run(filling.run, doing)
                call.barrier()  # until now, other ranks may be reading this one's files
        except CheckpointError as error:
            error.target_modified = passed or (filling is not None and filling.touched)
            raise
        if view.borrowed and call.rank == 0:
            log.warning("These buffers differed by rank. All ranks take the first's: %s.", some(view.borrowed))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _view(self, source: NativeSource | ForeignSource) -> View:
        world = _rendezvous.job()
        rank, size = (0, 1) if world is None else (world.rank(), world.size())
        return View(source, rank, size, self._per_rank)

    def _open_alone(self) -> NativeSource | ForeignSource:
        directory = directory_at(self._path, self._storage_options, self._timeout)
        seen = registry.detect(directory)
        if seen and seen.format != registry.NATIVE:
            return registry.open_foreign(seen, [])
        if not seen and (error := registry.explain(directory)):
            raise error
        manifest = discovery.find([directory]).manifest
        assert manifest is not None
        source = NativeSource(manifest, directory.location, lambda name: [directory])
        return source

    def _open_together(self, call: Collective, stack: contextlib.ExitStack) -> NativeSource | ForeignSource:
        directory = directory_at(self._path, self._storage_options, self._timeout)
        if foreign := agree_on_foreign(call, directory):
            return stack.enter_context(contextlib.closing(foreign))
        return stack.enter_context(contextlib.closing(PeerFiles(call, locate(call, directory)))).source


def _identity(source: NativeSource | ForeignSource) -> str:
    return source.manifest.save_id if isinstance(source, NativeSource) else source.digest.hexdigest()
