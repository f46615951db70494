"""`Publisher`."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective
from shardkeep._comm.interrupts import guarded
from shardkeep._comm.process_groups import check_timeout, collective_on, resolve_group, side_channel
from shardkeep._core import keys
from shardkeep._errors import CheckpointError, check_count
from shardkeep._publishing.direct import DirectOutlet
from shardkeep._publishing.stored import StoredOutlet
from shardkeep._publishing.versions import DIRECT, Outlet, PendingVersion
from shardkeep._runs.naming import as_step, checked_step
from shardkeep._save.async_save import PendingSave, finish, raise_or_log, start_async
from shardkeep._save.options import SaveOptions
from shardkeep._save.user_files import UserFiles
from shardkeep._storage.paths import Path, StorageOptions, directory_at
from shardkeep._tools.convert import dtype_name
from shardkeep._tools.live_model import describe, is_module


class Publisher:
    """Sends versions of a state to the `Subscriber`s of other jobs. Every rank makes the same calls.

    Args:
        address: A shared directory or a bucket's URL of its own, or "tcp://host:port" to serve from memory. That is an
            address of rank 0's host, and port 0 takes a free one.
        dtype: The type that floating-point weights are cast to. Buffers and scalars keep theirs.
        keep: In storage, how many of the latest versions stay, besides those that they build on.
        full_every: In storage, every so many versions one is full, and builds on no other.
        check_replicas: Compare, by hash, the tensors that several ranks hold under one key.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress after which every rank raises.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        collective: If false, this rank publishes by itself, even inside a job.

    Attributes:
        address: The address to give to subscribers.
    """

    def __init__(
        self,
        address: Path,
        *,
        dtype: torch.dtype | str | None = None,
        keep: int = 4,
        full_every: int = 16,
        check_replicas: bool = True,
        storage_options: StorageOptions = None,
        timeout: float = DEFAULT_TIMEOUT,
        group: dist.ProcessGroup | None = None,
        collective: bool = True,
    ) -> None:
        check_timeout(timeout)
        check_count("keep", keep)
        check_count("full_every", full_every)
        cast, self._timeout, self._check_replicas = dtype_name(dtype), timeout, check_replicas
        self._channel = side_channel(resolve_group(group, collective))
        self._began_alone = collective and group is None and not dist.is_initialized()
        with self._open("start of a Publisher") as call:
            if isinstance(address, str) and address.startswith(DIRECT):
                self._outlet: Outlet = DirectOutlet(call, address, cast)
            else:
                root = call.run(lambda: directory_at(address, storage_options, timeout), "reading settings")
                self._outlet = StoredOutlet(call, root, cast, keep, full_every)
        self.address: str = self._outlet.address
        self._scratch = tempfile.TemporaryDirectory(prefix="shardkeep-")
        self._files: dict[str, str] | None = None
        self._pending: PendingSave | None = None
        self._closed = False

    def _open(self, operation: str) -> Collective:
        return collective_on(self._channel, operation, self._timeout)

    @guarded
    def publish(self, version: int, state: Any) -> PendingSave:
        """Copy this rank's share of `state`, and publish it in the background.

        This first waits for the version before, and raises its error, if any. The version that was published last is
        the newest, whatever its number.
        """
        since = time.monotonic()
        if self._closed:
            raise CheckpointError("This Publisher is closed.")
        if self._began_alone and resolve_group(None, True):
            raise CheckpointError("This Publisher was made before the process group. Make it afterwards.")
        self.wait()
        number, outlet = as_step(version) or 0, self._outlet
        call = collective_on(self._channel, "publish", self._timeout, number)

        def options() -> SaveOptions:
            chosen = outlet.options(checked_step(version))
            chosen.files, chosen.check_replicas = UserFiles(self._configs(call, state)), self._check_replicas
            return chosen

        hooks = outlet.hooks(number, since)
        hooks.name = f"version {number}"
        self._pending = PendingVersion(call, self.address, hooks, outlet.prepare)
        return start_async(self._pending, state, options, False, None, since)

    def _configs(self, call: Collective, state: Any) -> dict[str, str]:
        """Return the configs of a transformers model. Every version has them, for its Hugging Face names."""
        if self._files is None:
            model = state
            if isinstance(state, Mapping):
                modules = [name for name, each in state.items() if is_module(each)]
                model = state.get(keys.of_model(state, modules))
            self._files = describe(model, self._scratch.name, with_base=True) if call.rank == 0 else {}
        return self._files

    def wait(self) -> None:
        """Wait until subscribers can pull the last version, or raise its error."""
        if self._pending:
            finish(self._pending, raising=True)

    def close(self) -> None:
        """Finish the last version. At a tcp:// address, subscribers can no longer pull it afterwards."""
        if not self._closed:
            try:
                self.wait()
            finally:
                self._closed = True
                self._outlet.close()
                self._scratch.cleanup()

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self.close()
        except CheckpointError as failure:
            raise_or_log(failure, error, "version")


def withdraw_versions(publisher: Publisher) -> None:
    """Have a publisher at a tcp:// address stop serving what it has published, and free that memory."""
    assert isinstance(publisher._outlet, DirectOutlet)
    if publisher._pending:
        finish(publisher._pending, raising=False)
    publisher._outlet.withdraw()
