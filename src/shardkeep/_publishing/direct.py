"""Versions that subscribers read from the publisher's memory.

Each rank holds its data files as they would lie on disk, with their tensors in an arena, and the Store has the
manifest. So a subscriber loads as from any checkpoint, and its hashes show if a version was overwritten under it.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, cast

import msgspec
import torch
import xxhash

from shardkeep import _progress as progress
from shardkeep._comm import clock, store_client
from shardkeep._comm.collective import Collective
from shardkeep._comm.remote_store import Address, RemoteStore, serve_store
from shardkeep._comm.transport import Receive, Request, Transport
from shardkeep._errors import CheckpointError, NotFoundError
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.native import writer
from shardkeep._formats.native.discovery import ManifestSummary
from shardkeep._formats.native.manifest import DataFile, Manifest
from shardkeep._formats.native.reader import NativeSource
from shardkeep._io.buffer_pool import borrowed_buffer, run_each
from shardkeep._io.computed import ComputedFile
from shardkeep._io.device_copy import memory_of
from shardkeep._io.source import BLOCK_SIZE, Source
from shardkeep._io.stored_file import FileSet, StoredFile, UserFile, read_exactly
from shardkeep._publishing.snapshot import Snapshot
from shardkeep._publishing.versions import Prepared, Version
from shardkeep._save.arena import Arena
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.pipeline import Hooks, Save, SaveReport
from shardkeep._save.sinks import Batch, Sink
from shardkeep._storage import buffers, concurrency
from shardkeep._storage.base import ALIGN, Files
from shardkeep._storage.paths import directory_at

_LATEST = "latest"
_MANIFESTS_KEPT = 4  # so that one which a subscriber has just heard of is still there
_CLOSED = "closed"  # counts the ranks that have stopped listening
_CLOSE_WAIT = 5.0  # seconds; after an error, the other ranks may never close


class _MemoryFile:
    def __init__(self, pieces: Sequence[Any]) -> None:
        self._pieces = [memoryview(piece) for piece in pieces if len(piece)]
        self._starts = [0, *accumulate(map(len, self._pieces))]

    @contextlib.contextmanager
    def lend(self, offset: int, size: int) -> Iterator[memoryview]:
        """Yield a range. It is copied only if it is not within one tensor."""
        first, last = bisect.bisect_right(self._starts, offset) - 1, bisect.bisect_left(self._starts, offset + size)
        spans = zip(self._pieces[first:last], self._starts[first:last], strict=True)
        parts = [piece[max(0, offset - start) : offset + size - start] for piece, start in spans]
        if len(parts) == 1 and not parts[0].readonly:
            yield parts[0]
            return
        with borrowed_buffer() as buffer:
            for part, at in zip(parts, accumulate(map(len, parts), initial=0), strict=False):
                buffer.view[at : at + len(part)] = part
            yield buffer.view[:size]


class _MemorySink(Sink):
    """Hashes staged items, and leaves them where they are."""

    def __init__(self, save_id: str, rank: int) -> None:
        self._save_id, self._rank = save_id, rank
        self.records: list[DataFile] = []
        self.files: dict[str, _MemoryFile] = {}

    def write(self, batch: Batch) -> None:
        for items in writer.split_into_files(batch.items):
            views = [memory_of(it.data) if isinstance(it.data, torch.Tensor) else cast(bytes, it.data) for it in items]
            name = writer.file_name(self._save_id, self._rank, len(self.records))
            header, table = writer.header_of(items), _table_of([memoryview(view) for view in views])
            self.records.append(writer.record_of(name, self._rank, header, items, table))
            self.files[name] = _MemoryFile([header, *views, table])


def _table_of(views: list[memoryview]) -> bytes:
    blocks = [view[at : at + BLOCK_SIZE] for view in views for at in range(0, len(view), BLOCK_SIZE)]
    hashes = array("Q", bytes(8 * len(blocks)))

    def hash_block(number: int) -> None:
        progress.tick()
        hashes[number] = xxhash.xxh3_64_intdigest(blocks[number])

    run_each(range(len(blocks)), hash_block, concurrency.for_memory())
    return hashes.tobytes()


class DirectOutlet:
    """Two arenas take turns, so a version can be read until two newer ones are published."""

    def __init__(self, call: Collective, url: str, dtype: str | None) -> None:
        given, self._dtype, self._world_size = Address.parse(url), dtype, call.world_size
        self._server: store_client.Store
        self._server, bound = call.run(lambda: serve_store(given), f"opening {url}") if call.rank == 0 else (None, None)
        address = call.broadcast(bound, Address)
        assert address is not None
        try:
            self._endpoint = call.run(lambda: RemoteStore(address, call.rank, call.timeout), f"reaching {address}")
        except OSError as error:
            raise CheckpointError(f"Cannot reach rank 0 at {address}: {error}.") from error
        self._endpoint.listens_on = address.host if call.rank == 0 else self._endpoint.listens_on
        self.address, self._arenas = str(address), [Arena(), Arena()]
        self._files: list[dict[str, _MemoryFile]] = [{}, {}]  # of the version in each arena
        self._keys: list[list[str]] = []
        self._transport = Transport(self._endpoint, self._serve)
        call.barrier()

    def hooks(self, number: int, since: float) -> Hooks:
        return Hooks()

    def options(self, number: int) -> SaveOptions:
        return SaveOptions(directory_at(os.sep), notes={"step": number})  # nothing is written there

    def prepare(self, state: Any, options: SaveOptions, saving: Save) -> Prepared:
        snapshot = Snapshot(LocalPlan(state), self._dtype, self._arenas[0], saving.call.world_size)
        return snapshot, partial(self._publish, saving, snapshot, options)

    def _publish(self, saving: Save, snapshot: Snapshot, options: SaveOptions) -> SaveReport:
        call, phase, self._files[0] = saving.call, saving.phase, {}
        with phase("plan"):
            save_id = saving.plan(snapshot, options)
        with phase("stage"):
            (batch,) = snapshot.stage(call, options)
        with phase("write"):
            call.run(partial((sink := _MemorySink(save_id, call.rank)).write, batch), "hashing")
        configs = {f"{save_id}/files/{name}": _MemoryFile([data]) for name, data in options.files.contents()}
        self._files[0] = sink.files | configs
        with phase("commit"):
            saving.vote(snapshot, self.address, 0, ManifestSummary(), sink.records)
            self._arenas.reverse()
            self._files.reverse()
            if call.rank == 0:
                version = Version(options.notes["step"], save_id, (0, saving.verdict.committed_at))
                self._endpoint.store(partial(self._announce, version, call.part("manifest", bytes)))
            self._endpoint.discard()
            call.barrier()
        return saving.report(self.address)

    def _announce(self, version: Version, manifest: bytes, store: Any) -> None:
        self._keys.append(store_client.put(store, {version.save_id: manifest}))
        store.set(_LATEST, msgspec.msgpack.encode(version))
        for key in self._keys.pop(0) if len(self._keys) > _MANIFESTS_KEPT else ():
            store.delete_key(key)

    def withdraw(self) -> None:
        """Stop serving what has been published, and free its memory."""
        if self._server:
            self._endpoint.store(lambda store: store.delete_key(_LATEST))
        self._files, self._arenas = [{}, {}], [Arena(), Arena()]

    def _serve(self, caller: int, request: Request, receive: Receive) -> contextlib.AbstractContextManager[memoryview]:
        name, offset, size = request
        if file := next((files[name] for files in list(self._files) if name in files), None):
            return file.lend(offset, size)
        raise NotFoundError("The publisher has replaced this version with a later one.")

    def close(self) -> None:
        self._transport.close()
        with contextlib.suppress(store_client.StoreLost):
            self._leave_store()
        self._endpoint.close()
        self._server, self._files, self._arenas = None, [], []

    def _leave_store(self) -> None:
        """Have rank 0 keep the Store until the others have left. torch prints a stack trace on a rank that loses it."""

        def count(more: int) -> int:
            total: int = self._endpoint.client.run(lambda store: store.add(_CLOSED, more), 1.0)
            return total

        closed, deadline = count(1), clock.now() + _CLOSE_WAIT
        while self._server and closed < self._world_size and clock.now() < deadline:
            clock.sleep(0.01)
            closed = count(0)


class _RemoteFiles(FileSet):
    def __init__(self, manifest: Manifest, endpoint: RemoteStore, scratch: str) -> None:
        super().__init__([])
        self._endpoint, self._scratch, self._transport = endpoint, scratch, Transport(endpoint, None)
        self._sizes, self._ranks = manifest.sizes(), {file.name: file.rank for file in manifest.data_files}

    def locations(self, name: str) -> Sequence[Files]:
        return [ComputedFile(str(self._endpoint.address), self._sizes[name], partial(self._fill, name))]

    def _fill(self, name: str, offset: int, target: memoryview) -> None:
        ask = partial(self._transport.request, self._ranks.get(name, 0), (name, offset, len(target)))
        try:
            with progress.waiting():  # a request has a timeout of its own
                ask(room := target if len(target) >= ALIGN else buffers.allocate(ALIGN))  # the room for an error
        except CheckpointError as error:
            error.ranks = []  # they are another job's
            raise
        if room is not target:
            target[:] = room[: len(target)]

    def local_path(self, file: StoredFile, record: UserFile | None) -> str:
        data = file.attempt_and_release(lambda reader, where: read_exactly(reader, 0, file.size, where))
        if record and xxhash.xxh3_64_hexdigest(data) != record.hash:
            raise CheckpointError(f"{file.name} was damaged on its way from {self._endpoint.address}.")
        with open(path := os.path.join(self._scratch, os.path.basename(file.name)), "wb") as local:
            local.write(data)
        return path

    def close(self) -> None:
        self._transport.close()
        self._endpoint.discard(0)


class DirectFeed:
    def __init__(self, url: str, timeout: float) -> None:
        self._address, self._timeout = Address.parse(url), timeout
        self.address = str(self._address)
        self._endpoint: RemoteStore | None = None
        #: Each publisher's versions come after those of the one that it has replaced.
        self._connections = 0

    def _ask(self, operation: Callable[[Any], Any]) -> Any:
        """Run a Store operation. A connection that has broken may have been to an earlier publisher."""
        if self._endpoint:
            with contextlib.suppress(CheckpointError):
                return self._endpoint.store(operation)
            self.close()
        self._endpoint = RemoteStore(self._address, -1, self._timeout)
        self._connections += 1
        return self._endpoint.store(operation)

    def versions(self) -> list[Version]:
        try:
            found = self._ask(lambda store: store_client.peek(store, _LATEST))
        except (ConnectionError, CheckpointError):  # the publisher has yet to start, or to start again
            return []
        except OSError as error:
            raise CheckpointError(f"Cannot reach {self.address}: {error}.") from error
        latest = [msgspec.msgpack.decode(found, type=Version)] if found else []
        return [each._replace(position=(self._connections, each.position[1])) for each in latest]

    def holding(self, open_call: Callable[[], Collective], version: Version) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()  # the publisher waits for no subscriber

    def open(self, call: Collective, version: Version) -> tuple[Source, None]:
        def fetch(store: Any) -> bytes | None:
            return store_client.fetch(store, [version.save_id])[0] if store.check([version.save_id]) else None

        def read() -> Manifest:
            try:
                data = self._ask(fetch)
            except OSError as error:
                raise CheckpointError(f"Lost the publisher at {self.address}: {error}.") from error
            if data is None:
                raise NotFoundError(f"The publisher at {self.address} no longer has version {version.number}.")
            return manifests.decode(data, self.address)

        manifest = call.run(read, f"reaching {self.address}")
        assert self._endpoint is not None
        scratch = call.closing(contextlib.ExitStack()).enter_context(tempfile.TemporaryDirectory(prefix="shardkeep-"))
        return NativeSource(manifest, call.closing(_RemoteFiles(manifest, self._endpoint, scratch)), self.address), None

    def report_damage(self) -> None:
        """Every version is full."""

    def close(self) -> None:
        endpoint, self._endpoint = self._endpoint, None
        if endpoint:
            endpoint.close()
