"""A state in the ranks' memory, as a `Source` from which any of them can read any box."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import msgspec
import torch
import xxhash

from shardkeep._comm.collective import Collective
from shardkeep._comm.store_collective import StoreCollective
from shardkeep._comm.transport import Receive, Request, Transport
from shardkeep._core.boxes import Box
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._core.tree import Tensor
from shardkeep._errors import CheckpointError
from shardkeep._formats.native.manifest import Manifest
from shardkeep._formats.native.reader import NativeSource
from shardkeep._io.buffer_pool import borrowed_buffer
from shardkeep._io.computed import computed_chunk
from shardkeep._io.device_copy import Copier, copy_memory, is_flat
from shardkeep._io.source import Chunk
from shardkeep._io.stored_file import FileSet
from shardkeep._save import replica_check
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.payloads import StatePayload
from shardkeep._storage import buffers
from shardkeep._storage.base import align_up

_SERVING_BUFFERS = 4
_DIGEST = 8  # bytes of the hash that follows the data in an answer


class LiveSource(NativeSource):
    """A save that is planned and never written: each entry of a data file stays with the rank that would write it.

    Every rank creates it, which runs rounds, and serves its entries until the collective ends. Until `share_tree`, only
    rank 0 can read from it.
    """

    has_hashes = False

    def __init__(self, call: Collective, local_plan: LocalPlan) -> None:
        payload = StatePayload(local_plan)
        draft = payload.assign(call, 1, {})
        writes = payload.writes(call.rank)
        self._call, self._fence, self._items = call, local_plan.fence, {item.name: item for item in writes.items}
        hashes = call.run(lambda: replica_check.hash_replicas(writes.compared, self._fence), "hashing replicas")
        types = replica_check.Summary, replica_check.Mismatch | None
        if mismatch := call.gather(replica_check.summarise(hashes), replica_check.find_mismatch, types):
            replica_check.raise_mismatch(call, mismatch, hashes)
        manifest = Manifest(
            save_id=draft.save_id,
            generation=1,
            committed_at=0,
            supersedes=[],
            world_size=call.world_size,
            hosts={},
            places=[],
            data_files=[],
            user_files={},
            layouts=draft.plan.layouts,
            values=list(map(msgspec.Raw, draft.plan.values)),
            tree=draft.plan.tree,
        )
        super().__init__(manifest, FileSet([]), "The state")
        self._buffers = threading.Semaphore(_SERVING_BUFFERS)
        if isinstance(call, StoreCollective):
            self._transport = call.closing(Transport(call, self._serve))

    def share_tree(self, reads: bool) -> None:
        """Send rank 0's tree to the ranks that say that they will read. This is a round."""
        call = self._call
        if encoded := call.broadcast(msgspec.json.encode(self.manifest), bytes, receive=reads and call.rank > 0):
            super().__init__(msgspec.json.decode(encoded, type=Manifest), self.file_set, self.location)

    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        key, node = self._resolve(key, node)
        parts, itemsize = self._parts(key, node, box), ITEMSIZE[node.dtype]
        return [self._chunk(rank, key + suffix, part, numel * itemsize) for rank, part, suffix, numel in parts]

    def _entry(self, rank: int, name: str, box: Box, dtype: str = "U8") -> Chunk:
        size = memoryview(bytearray(8))
        self.fetch(rank, (name, -1, len(size)), size)
        return self._chunk(rank, name, box, int.from_bytes(size, "little"))

    def _chunk(self, rank: int, name: str, box: Box, size: int) -> Chunk:
        def fill(offset: int, target: memoryview) -> None:
            self.fetch(rank, (name, offset, len(target)), target)

        return computed_chunk(name, f"rank {rank}'s memory", box, size, fill)

    def fetch(self, rank: int, request: tuple[str, int, int], target: memoryview) -> None:
        """Fill `target` with a range of an entry: its name, an offset and a size. At offset -1 lies its size."""
        name, offset, size = request
        if rank == self._call.rank and offset >= 0:
            data = self._items[name].data
            if isinstance(data, torch.Tensor) and is_flat(data):
                copy_memory(buffers.address_of(target), data.data_ptr() + offset, size)
                return
        with borrowed_buffer() as buffer:
            if rank == self._call.rank:
                with self._serve(rank, request) as answer:
                    copy_memory(buffers.address_of(target), buffers.address_of(answer), size)
                return
            self._transport.request(rank, request, buffer.view[: align_up(size + _DIGEST)])
            if xxhash.xxh3_64_digest(buffer.view[:size]) != buffer.view[size : size + _DIGEST]:
                raise CheckpointError(f"A part of {name} was damaged on its way from rank {rank}.", ranks=[rank])
            copy_memory(buffers.address_of(target), buffer.address, size)

    @contextlib.contextmanager
    def _serve(self, caller: int, request: Request, receive: Receive | None = None) -> Iterator[memoryview]:
        name, offset, size = request
        item = self._items[name]
        with self._buffers, borrowed_buffer() as buffer:
            if offset < 0:
                buffer.view[:size] = item.size.to_bytes(size, "little")
            elif isinstance(item.data, torch.Tensor):
                with Copier(buffer, self._fence) as copier:
                    copier.from_tensor(item.data, offset, offset + size, 0)
            else:
                assert isinstance(item.data, bytes)
                buffer.view[:size] = memoryview(item.data)[offset : offset + size]
            buffer.view[size : size + _DIGEST] = xxhash.xxh3_64_digest(buffer.view[:size])
            yield buffer.view[: size + _DIGEST]
