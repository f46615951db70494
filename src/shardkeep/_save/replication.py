"""Keep every data file on several nodes: each block write is also sent to partner ranks, which repeat it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash

from shardkeep._comm.collective import Collective, Reply
from shardkeep._comm.store_collective import StoreCollective
from shardkeep._comm.transport import Receive, Request, Transport
from shardkeep._errors import CheckpointError
from shardkeep._io.buffer_pool import borrowed_buffer
from shardkeep._progress import Stopped
from shardkeep._save.folder import SaveFolder
from shardkeep._save.sinks import DirectorySink
from shardkeep._storage import concurrency
from shardkeep._storage.base import ALIGN, Writer
from shardkeep._storage.directory import Directory

_NEIGHBOURS = 32  # nodes that are weighed for each copy, so that the cost does not grow with the job
_SIZE_BITS = 6  # a few bytes more or less must not change the partners, who hold the files to link from


class Member(NamedTuple):
    """A rank: the leader of its directory, its host, and the bytes that it writes."""

    leader: int
    host: str
    size: int


def choose_partners(members: Sequence[Member], copies: int) -> list[list[int]]:
    """Return each rank's partners, in `copies` - 1 other directories. Other hosts come first, then the least full."""
    members = [member._replace(size=_rounded(member.size)) for member in members]
    nodes: dict[int, list[int]] = {}
    for rank, member in enumerate(members):
        nodes.setdefault(member.leader, []).append(rank)
    if copies > len(nodes):
        raise CheckpointError(
            f"replicas={copies} needs {copies} nodes, each with a directory of its own, but the ranks write to "
            f"{len(nodes)}. Ask for fewer replicas; a shared filesystem counts as one node."
        )
    ring = list(nodes)
    position = {leader: number for number, leader in enumerate(ring)}
    stored = {leader: sum(members[rank].size for rank in ranks) for leader, ranks in nodes.items()}
    received = [0] * len(members)
    partners: list[list[int]] = [[] for _ in members]
    # Largest first, and among equals one rank of each node in turn.
    local_ranks = {rank: replica_index for ranks in nodes.values() for replica_index, rank in enumerate(ranks)}
    for rank in sorted(range(len(members)), key=lambda rank: (-members[rank].size, local_ranks[rank])):
        own = members[rank]
        steps = range(1, min(len(ring), _NEIGHBOURS + copies))
        near = [ring[(position[own.leader] + step) % len(ring)] for step in steps]
        hosts = {own.host}
        for _ in range(copies - 1):
            node = min(near, key=lambda leader: (members[leader].host in hosts, stored[leader]))
            partner = min(nodes[node][:256], key=received.__getitem__)
            near.remove(node)
            hosts.add(members[node].host)
            stored[node] += own.size
            received[partner] += own.size
            partners[rank].append(partner)
    return partners


def _rounded(size: int) -> int:
    unit = 1 << max(0, size.bit_length() - _SIZE_BITS)
    return (size + unit // 2) // unit * unit


class ReplicatedSink(DirectorySink):
    """Writes each file to this rank's directory and to its partners' at once, and takes in other ranks' files.

    Creating it runs a round. `size` is what this rank will write, and `earlier` is its last save's directory.
    """

    def __init__(self, call: Collective, folder: SaveFolder, copies: int, size: int, earlier: Directory | None) -> None:
        super().__init__(folder)

        def decide(members: list[Member]) -> Reply[None]:
            return Reply(None, dict(enumerate(choose_partners(members, copies))))

        call.gather(Member(folder.leader, call.host, size), decide, (Member, None))
        assert isinstance(call, StoreCollective)
        self._call, self._earlier = call, earlier
        self._partners = call.part(call.rank, list[int])
        self._lock = threading.Lock()
        self._incoming: dict[str, Writer] = {}
        self._buffers = threading.Semaphore(concurrency.for_storage())
        self._transport = Transport(call, self._serve)

    def create(self, name: str, size: int) -> Writer:
        return _Tee(self, super().create(name, size), name, size)

    def link(self, name: str, size: int, source: Directory, source_name: str) -> bool:
        """Link every copy of a file, or none."""
        if super().link(name, size, source, source_name):
            if self.tell("link", name, size, source_name):
                return True
            self.tell("remove", name, size)
            self.folder.directory.remove(name)
        return False

    def tell(self, *request: int | str, data: memoryview | None = None) -> bool:
        """Send a request to every partner, and return whether all carried it out."""
        answer, done = memoryview(bytearray(ALIGN)), True
        for partner in self._partners:
            self._transport.request(partner, request, answer, data)
            done &= bool(answer[0])
        return done

    @contextlib.contextmanager
    def _serve(self, caller: int, request: Request, receive: Receive) -> Iterator[memoryview]:
        action, name, size, *rest = request
        directory, done = self.folder.directory, True
        if action == "write":
            offset, digest = rest
            with self._buffers, borrowed_buffer() as buffer:
                data = receive(buffer.view)
                if xxhash.xxh3_64_intdigest(data) != digest:
                    raise CheckpointError(f"A block of {name} was damaged on its way from rank {caller}.")
                self._writer(name, size).write(offset, data)
        elif action == "finish":
            self._writer(name, size).finish()
            self._incoming.pop(name).close()
        elif action == "link":
            self.folder.copies.append(name)
            done = self._earlier is not None and directory.link(name, size, self._earlier, rest[0])
        else:
            directory.remove(name)
        if action != "write":
            directory.sync(self.folder.save_id)
        yield memoryview(bytearray([done]))

    def _writer(self, name: str, size: int) -> Writer:
        with self._lock:
            if self._call.progress.stopped:
                raise Stopped
            if name not in self._incoming:
                self.folder.copies.append(name)
                self._incoming[name] = self.folder.directory.create(name, size)
            return self._incoming[name]

    def close(self) -> None:
        # A file that a stalled thread is still writing stays open: its descriptor must not be given to another.
        if self._transport.close():
            while self._incoming:
                self._incoming.popitem()[1].close()


class _Tee:
    def __init__(self, sink: ReplicatedSink, own: Writer, name: str, size: int) -> None:
        self._sink, self._own, self._name, self._size = sink, own, name, size

    @property
    def threads(self) -> int:
        return max(self._own.threads, concurrency.for_storage())

    def write(self, offset: int, data: memoryview) -> None:
        self._sink.tell("write", self._name, self._size, offset, xxhash.xxh3_64_intdigest(data), data=data)
        self._own.write(offset, data)

    def finish(self) -> None:
        self._own.finish()
        self._sink.tell("finish", self._name, self._size)

    def close(self) -> None:
        self._own.close()
