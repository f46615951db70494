"""Reach a checkpoint's files wherever they are: in this rank's directory, or through a rank that sees them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from shardkeep._comm.collective import Collective
from shardkeep._comm.store_collective import StoreCollective
from shardkeep._comm.transport import Receive, Request, Transport
from shardkeep._core.tree import Ranges
from shardkeep._errors import DamageError
from shardkeep._formats.native.reader import NativeSource
from shardkeep._io.block_reads import ReadRequest
from shardkeep._io.buffer_pool import THREADS, borrowed_buffer
from shardkeep._io.stored_file import StoredFile, check_user_file
from shardkeep._load import shared_reads
from shardkeep._load.locate import Holders, Located
from shardkeep._load.shared_reads import STRIPE, Shared, Stripes
from shardkeep._load.user_files import fetch_user_file
from shardkeep._storage.base import Files, Reader

_MOST_COPIES = 4  # that are tried for one read
_MOST_OPEN = 32  # files kept open for peers


def _contains(ranges: Ranges, number: int) -> bool:
    return any(start <= number < stop for start, stop in ranges)


class PeerFiles:
    """Gives a `source` that reads from the nearest place, and serves this rank's files to the others."""

    def __init__(self, call: Collective, located: Located) -> None:
        self._call, self._located = call, located
        self._files = list(located.manifest.sizes().items())
        self._numbers = {name: number for number, (name, _) in enumerate(self._files)}
        self._locations: dict[str, list[Files]] = {}
        self._open: dict[int, StoredFile] = {}
        self._lock = threading.Lock()
        self._buffers = threading.Semaphore(THREADS)
        self._stripes = Stripes(self._read_here, lambda: call.progress.stopped)
        self._own = next((each for each in located.listings or () if _contains(each.ranks, call.rank)), None)
        self._holders = Holders(located.listings or ())
        self.peer_bytes = 0
        self.source = NativeSource(located.manifest, located.directory.location, self.locations)
        self._transport: Transport | None = None
        if len(located.listings or ()) > 1:
            self._start_transport()

    def _start_transport(self) -> None:
        assert isinstance(self._call, StoreCollective)
        self._transport = self._transport or Transport(self._call, self._serve)

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        self.source.close()
        for file in list(self._open.values()):
            file.release()
        self._stripes.clear()

    def user_files(self) -> dict[str, str]:
        """A checked local path for each file that was saved with `files=`. Those that lie elsewhere are fetched."""
        located, paths = self._located, {}
        for name, record in located.manifest.user_files.items():
            stored = located.manifest.user_file_name(name)
            path, file = located.directory.path(stored), self.source.file(stored, record.size)
            is_here = self._sees(stored) and not located.directory.is_object_store
            if located.listings is None and not located.is_first:
                paths[name] = path  # another rank checks this very file
            elif is_here and check_user_file(file, record) == path:
                paths[name] = path
            else:
                paths[name] = fetch_user_file(file, record, located.directory)
        return paths

    def _sees(self, name: str) -> bool:
        return self._own is None or _contains(self._own.files, self._numbers[name])

    def locations(self, name: str) -> list[Files]:
        if name not in self._locations:
            number, rank = self._numbers[name], self._call.rank
            others = [listing for listing in self._holders.of(number) if listing is not self._own]
            locations: list[Files] = [self._located.directory] * self._sees(name)
            # Readers of one file spread over its copies, and over the ranks that see each.
            for step in range(min(len(others), _MOST_COPIES)):
                listing = others[(rank + step) % len(others)]
                ranks = [each for start, stop in listing.ranks for each in range(start, stop)]
                locations.append(_PeerFile(self, ranks[rank % len(ranks)], listing.path, number))
            self._locations[name] = [*locations, *filter(None, [self._located.behind])]
        return self._locations[name]

    def ask(self, peer: int, request: Request, buffer: memoryview) -> int:
        assert self._transport is not None
        self._transport.request(peer, request, buffer)
        count = max(0, min(len(buffer), self._files[request[0]][1] - request[1]))  # a peer with less raises
        with self._lock:
            self.peer_bytes += count
        return count

    def form_teams(self, requests: list[ReadRequest], forced: bool | None) -> None:
        """The round that decides which reads are shared."""
        call = self._call
        if call.world_size == 1:
            return
        ranges = [(self._numbers[request.file.name], request.base, request.stop) for request in requests]
        here = {self._numbers[request.file.name] for request in requests if self._sees(request.file.name)}
        sizes, remote = [size for _, size in self._files], self._located.directory.is_remote
        needs = shared_reads.needs(ranges, sizes, here, remote, forced)
        if call.gather(needs, shared_reads.form_teams, (shared_reads.Needs, bool)):
            plan = call.part(call.rank, Shared)
            self._share(requests, plan, shared_reads.routes(ranges, plan))

    def _share(self, requests: list[ReadRequest], plan: Shared, routes: shared_reads.Routes) -> None:
        """Route reads through the owners of their stripes. All ranks take shared spans first, and in one order."""
        self._stripes.expect(plan, self._call.rank)
        self._start_transport()
        for number in {number for number, _ in routes}:
            name = self._files[number][0]
            self._locations[name] = [_SharedFile(self, number, routes, self.locations(name)[0]), *self.locations(name)]

        def order(request: ReadRequest) -> tuple[int, int]:
            number = self._numbers[request.file.name]
            shared = any((number, at // STRIPE) in routes for at in (request.base, request.stop - 1))
            return (number, request.base) if shared else (len(self._files), 0)

        requests.sort(key=order)

    def read_stripe(self, owner: int, request: Request, buffer: memoryview) -> int:
        if owner != self._call.rank:
            return self.ask(owner, request, buffer)
        with self._call.progress.waiting(), self._serve(owner, request) as data:
            buffer[: len(data)] = data
            return len(data)

    @contextlib.contextmanager
    def _serve(self, caller: int, request: Request, receive: Receive | None = None) -> Iterator[memoryview]:
        number, offset, size, visits = request
        if visits:
            with self._stripes.visit((number, offset // STRIPE), caller, visits) as stripe:
                yield stripe[offset % STRIPE :][:size]
        else:
            with self._buffers, borrowed_buffer() as buffer:
                yield buffer.view[: self._read_here(number, offset, buffer.view[:size])]

    def _read_here(self, number: int, offset: int, buffer: memoryview) -> int:
        with self._lock:
            name, size = self._files[number]
            file = self._open.pop(number, None) or StoredFile(name, size, lambda: [self._located.directory])
            self._open[number] = file
            if len(self._open) > _MOST_OPEN:
                self._open.pop(next(iter(self._open))).release()

        def read(reader: Reader, where: str) -> int:
            count = reader.read_into(offset, buffer)
            if count < min(len(buffer), size - offset):
                raise DamageError(f"{where} is cut short.")
            return count

        try:
            return file.attempt(read)
        finally:
            if self._open.get(number) is not file or self._call.progress.stopped:
                file.release()


class _PeerFile:
    """One file in a peer's directory: both the place and its reader."""

    def __init__(self, peer_files: PeerFiles, peer: int, path: str, number: int) -> None:
        self.location = f"rank {peer}'s {path}"
        self._peer_files, self._peer, self._number = peer_files, peer, number

    def open(self, name: str, size: int) -> Reader:
        return self

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._peer_files.ask(self._peer, (self._number, offset, len(buffer), 0), buffer)

    def close(self) -> None:
        pass


class _SharedFile:
    """A file of which some stripes come from their owners, and the rest from `direct`."""

    def __init__(self, peer_files: PeerFiles, number: int, routes: shared_reads.Routes, direct: Files) -> None:
        self.location = f"{direct.location}/."  # a place of its own, for the same file
        self._peer_files, self._number, self._routes, self._direct = peer_files, number, routes, direct
        self._reader: Reader | None = None

    def open(self, name: str, size: int) -> Reader:
        self._reader = self._direct.open(name, size)
        return self

    def read_into(self, offset: int, buffer: memoryview) -> int:
        assert self._reader is not None
        done = 0
        while done < len(buffer):
            at = offset + done
            part = buffer[done:][: STRIPE - at % STRIPE]
            owner, visits = self._routes.get((self._number, at // STRIPE), (0, 0))
            if visits:
                count = self._peer_files.read_stripe(owner, (self._number, at, len(part), visits), part)
            else:
                count = self._reader.read_into(at, part)
            done += count
            if count < len(part):
                break
        return done

    def close(self) -> None:
        if self._reader:
            self._reader.close()
