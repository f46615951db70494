"""One rank's saves and loads, through the engine."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from shardkeep._bench.control import listen
from shardkeep._bench.data import Data
from shardkeep._bench.measured import SIMULATED_AT_ONCE, Measured
from shardkeep._bench.settings import Settings
from shardkeep._bench.workload import Part
from shardkeep._comm.channel import Channel
from shardkeep._comm.collective import Collective
from shardkeep._comm.messages import Identity
from shardkeep._comm.store_client import Store
from shardkeep._comm.store_collective import StoreCollective
from shardkeep._core import keys
from shardkeep._core.boxes import Box
from shardkeep._core.tree import Tensor
from shardkeep._errors import StateError
from shardkeep._formats.native.reader import NativeSource
from shardkeep._io.block_reads import BlockRange, ReadRequest, merge, run_reads, whole_chunk
from shardkeep._io.buffer_pool import REQUEST, Buffer
from shardkeep._load.opening import open_manifest
from shardkeep._save.local_plan import LocalPlan, LocalWrites
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import StatePayload
from shardkeep._save.pipeline import Hooks, Save
from shardkeep._state.markers import Shard
from shardkeep._storage import concurrency
from shardkeep._storage.directory import Directory

T = TypeVar("T")


def serve_store(local: bool, timeout: float) -> Store:
    """Given only an address, a TCPStore listens on every interface all the same, so it gets a socket."""
    server = listen(local)
    port = server.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=server.detach(),
    )


def reach_store(host: str, port: int, timeout: float) -> Store:
    return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))


class _SimulatedCall(StoreCollective):
    """Ranks that are threads take turns at their work. Hundreds at once would only pass the GIL around."""

    _turns = threading.Semaphore(SIMULATED_AT_ONCE)

    def run(self, work: Callable[[], T], doing: str) -> T:
        while not self._turns.acquire(timeout=self.timeout / 8):
            self._while_working(True)
        try:
            return super().run(work, doing)
        finally:
            self._turns.release()


class _Generated(StatePayload):
    """A state whose bytes come from `Data`."""

    def __init__(self, local_plan: LocalPlan, data: Data) -> None:
        super().__init__(local_plan)
        self._data = data

    def writes(self, rank: int) -> LocalWrites:
        items = super().writes(rank).items
        return LocalWrites([item._replace(data=partial(self._data.fill, item.name)) for item in items])


class _Timer(Hooks):
    """Notes when this rank's last byte was written."""

    written = 0.0

    def before_commit(self, saving: Save, options: SaveOptions) -> None:
        self.written = time.monotonic()


class Transfers:
    def __init__(self, settings: Settings, rank: int, parts: list[Part], host: str, store: Store) -> None:
        self._settings, self._parts, self._host = settings, parts, host
        self._channel = Channel(store, rank, settings.processes)
        # Each tensor is one element, expanded: the engine plans with it, and takes the bytes from `Data`.
        self._state = {
            part.key: Shard(
                torch.empty((), dtype=getattr(torch, part.dtype)).expand(part.shape), part.global_shape, part.offset
            )
            for part in parts
        }
        #: The bytes done so far in this step.
        self.moved: Callable[[], int] = lambda: 0

    def _call(self, operation: str, number: int) -> Collective:
        timeout = self._settings.timeout
        alone = self._settings.processes == 1
        kind = _SimulatedCall if self._settings.simulate else StoreCollective
        call = Collective(operation, timeout) if alone else kind(self._channel, Identity(operation, number), timeout)
        call.host = self._host
        return call

    def write(self, directory: Directory, number: int, started: float) -> Measured:
        data = Data()
        self.moved = lambda: data.made
        call = self._call("save", number)
        with Save(call, timer := _Timer()) as save, call:
            payload = _Generated(LocalPlan(self._state), data)
            save.run(payload, SaveOptions(directory))
        writers = concurrency.for_storage(0.0 if directory.is_object_store else directory.latency)
        threads = max(1, min(writers, -(-payload.size // REQUEST)))
        seconds = time.monotonic() - started
        return Measured(payload.size, seconds, timer.written - started, data.seconds, threads, os.cpu_count() or 1)

    def read(self, directory: Directory, number: int, started: float) -> Measured:
        sizes: list[int] = []
        self.moved = lambda: sum(sizes)

        def count(request: ReadRequest, buffer: Buffer) -> None:
            sizes.append(sum(block_range.stop - block_range.start for block_range in request.ranges))

        with self._call("load", number) as call:
            source, _ = open_manifest(call, directory)
            doing = f"reading {directory.location}"
            call.run(lambda: run_reads(merge(self._ranges(source), call.rank), count, source.latency), doing)
            done = time.monotonic()
            call.barrier()
        return Measured(sum(sizes), time.monotonic() - started, done - started)

    def _ranges(self, source: NativeSource) -> list[BlockRange]:
        ranges = []
        for part in self._parts:
            key, box = keys.component(part.key), Box(part.offset, part.shape)
            node = source.tree.get(key)
            fits = isinstance(node, Tensor) and (node.dtype, tuple(node.shape)) == (part.dtype, part.global_shape)
            chunks = source.chunks(key, node, box) if fits and isinstance(node, Tensor) else []
            if sum(chunk.size for chunk in chunks) != part.nbytes:
                raise StateError(
                    f"{source.location} was written by another workload, of {source.world_size} ranks: its {key!r} "
                    "differs. Give the --model, --num-processes and --scale that wrote it."
                )
            for chunk in chunks:
                ranges += whole_chunk(key, chunk)
        return ranges
