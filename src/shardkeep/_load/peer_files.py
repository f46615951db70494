"""Reach a checkpoint's files wherever they are: in this rank's directory, or through a rank that sees them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import TypeVar

from shardkeep._comm.collective import Collective
from shardkeep._comm.store_collective import StoreCollective
from shardkeep._comm.transport import LANES, Receive, Request, Transport
from shardkeep._core.tree import Ranges, in_ranges
from shardkeep._errors import DamageError
from shardkeep._io.block_reads import ReadRequest
from shardkeep._io.buffer_pool import borrowed_buffer
from shardkeep._io.stored_file import FileSet, StoredFile, UserFile, check_user_file
from shardkeep._load import shared_reads
from shardkeep._load.locate import Holders, Located
from shardkeep._load.shared_reads import STRIPE, Shared
from shardkeep._load.stripes import Stripes
from shardkeep._load.user_files import fetch_user_file
from shardkeep._storage.base import ALIGN, Files, Reader, Span, align_down, align_up
from shardkeep._storage.directory import Directory
from shardkeep._storage.posix_files import PosixReader

T = TypeVar("T")

_MOST_COPIES = 4  # that are tried for one read
_SERVING_BUFFERS = 4
_LEND_FROM = 256 << 10  # less is quicker to copy than to map


class PeerFiles(FileSet):
    """A file set that reads each file from the nearest copy, and serves this rank's files to the other ranks."""

    def __init__(self, call: Collective, located: Located) -> None:
        super().__init__([located.directory])
        self._call, self._located = call, located
        self._sizes = dict(located.sizes)
        self._names = list(located.sizes)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._locations: dict[str, list[Files]] = {}
        self._served: dict[int, StoredFile] = {}  # with no location but this rank's directory
        self._lock = threading.Lock()
        self._buffers = threading.Semaphore(_SERVING_BUFFERS)
        self._stripes = Stripes(self._read_here, lambda: call.progress.stopped)
        self._own = next((each for each in located.listings or () if in_ranges(each.ranks, call.rank)), None)
        self._holders = Holders(located.listings or ())
        self._cached: Ranges = ()  # the files that are read through the page cache
        self.peer_bytes = 0
        self._transport: Transport | None = None
        if len(located.listings or ()) > 1:
            self._start_transport()

    def _start_transport(self) -> None:
        assert isinstance(self._call, StoreCollective)
        self._transport = self._transport or Transport(self._call, self._serve)

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        self.release()
        self._stripes.clear()

    def names(self, folder: str = "") -> list[str]:
        prefix = f"{folder}/" if folder else ""
        elsewhere = (name[len(prefix) :].partition("/")[0] for name in self._located.sizes if name.startswith(prefix))
        return list(dict.fromkeys([*super().names(folder), *elsewhere]))

    def size(self, name: str) -> int | None:
        if name not in self._sizes and (size := super().size(name)) is not None:
            self._sizes[name] = size
        return self._sizes.get(name)

    def local_path(self, file: StoredFile, record: UserFile | None) -> str:
        located = self._located
        if record is None:
            return super().local_path(file, None)
        path = located.directory.path(file.name)
        if located.listings is None and not located.is_first:
            return path  # another rank checks this very file
        if self._sees(file.name) and not located.directory.is_object_store and check_user_file(file, record) == path:
            return path
        return fetch_user_file(file, record, located.directory)

    def _sees(self, name: str) -> bool:
        return self._own is None or name not in self._located.sizes or in_ranges(self._own.files, self._numbers[name])

    def locations(self, name: str) -> list[Files]:
        if name not in self._locations:
            located, rank = self._located, self._call.rank
            locations: list[Files] = [self._directory_for(name)] * self._sees(name)
            if name in located.sizes and (located.shares or not locations):
                number = self._numbers[name]
                others = [listing for listing in self._holders.of(number) if listing is not self._own]
                # Readers of one file spread over its copies, and over the ranks that see each.
                for step in range(min(len(others), _MOST_COPIES)):
                    listing = others[(rank + step) % len(others)]
                    ranks = [each for start, stop in listing.ranks for each in range(start, stop)]
                    locations.append(_PeerFile(self, ranks[rank % len(ranks)], listing.path, number))
            self._locations[name] = [*locations, *filter(None, [located.fallback])]
        return self._locations[name]

    def ask(self, peer: int, request: Request, buffer: memoryview) -> int:
        assert self._transport is not None
        self._transport.request(peer, request, buffer)
        count = max(0, min(len(buffer), self._sizes[self._names[request[0]]] - request[1]))  # a peer with less raises
        with self._lock:
            self.peer_bytes += count
        return count

    def form_teams(self, requests: list[ReadRequest], names: Iterable[str], forced: bool | None) -> None:
        """Run the round that decides which reads are shared. All ranks pass the same `names` of data files."""
        call = self._call
        if call.world_size == 1:
            return
        for name in names:
            if self._numbers.setdefault(name, len(self._names)) == len(self._names):
                self._names.append(name)
        ranges = [(self._numbers[request.file.name], request.base, request.stop) for request in requests]
        here = {self._numbers[request.file.name] for request in requests if self._sees(request.file.name)}
        sizes = {self._numbers[request.file.name]: request.file.size for request in requests}
        needs = shared_reads.needs(ranges, sizes, here, self._located.directory.is_remote, forced, self._located.shares)
        reader, types = shared_reads.Reader(needs, call.host), (shared_reads.Reader, shared_reads.Sharing)
        sharing = call.gather(reader, shared_reads.form_teams, types, split=True)
        self._use_page_cache(sharing.cached)
        routes: shared_reads.Routes = {}
        if sharing.has_teams:
            plan = call.part(call.rank, Shared)
            self._share(plan, routes := shared_reads.routes(ranges, plan))

        def order(request: ReadRequest) -> tuple[int, int, int]:
            """All ranks make shared requests first, in one order. Those of teams lead, since others wait for them."""
            number = self._numbers[request.file.name]
            if any((number, at // STRIPE) in routes for at in (request.base, request.stop - 1)):
                return 0, number, request.base
            return (1, number, request.base) if in_ranges(sharing.cached, number) else (2, 0, 0)

        if routes or sharing.cached:
            requests.sort(key=order)
        # An owner makes a request wait for room. With more threads than lanes, such requests could take every lane,
        # and shut out the one that would make room.
        for request in takewhile(lambda request: order(request)[0] == 0, requests):
            request.most_threads = LANES

    def _use_page_cache(self, files: Ranges) -> None:
        self._cached = files
        for name in self.opened:
            if in_ranges(files, self._numbers.get(name, -1)):
                self._locations.pop(name, None)
        self.release()  # the files were opened for their headers, past the page cache

    def _directory_for(self, name: str) -> Directory:
        directory = self._located.directory
        return directory.through_page_cache() if in_ranges(self._cached, self._numbers.get(name, -1)) else directory

    def _share(self, plan: Shared, routes: shared_reads.Routes) -> None:
        """Route reads through the owners of their stripes."""
        self._stripes.expect(plan, self._call.rank, self._located.directory.latency)
        self._start_transport()
        for number in {number for number, _ in routes}:
            name = self._names[number]
            self._locations[name] = [_SharedFile(self, number, routes, self.locations(name)[0]), *self.locations(name)]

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
                if stripe is not None:
                    yield stripe[offset % STRIPE :][:size]
                    return
        with self._buffers, contextlib.ExitStack() as stack:

            def lend(reader: Reader, where: str) -> memoryview | None:
                return stack.enter_context(reader.lend(offset, size)) if isinstance(reader, PosixReader) else None

            data = self._attempt_here(number, lend) if size >= _LEND_FROM and not visits else None
            if data is None:
                start, view = align_down(offset), stack.enter_context(borrowed_buffer()).view
                count = self._read_here(number, start, view[: align_up(offset + size) - start])
                data = view[:count][offset - start :][:size]
            yield data

    def _read_here(self, number: int, offset: int, buffer: memoryview) -> int:
        def read(reader: Reader, where: str) -> int:
            count = reader.read_into(offset, buffer)
            if count < min(len(buffer), (self.size(self._names[number]) or 0) - offset):
                raise DamageError(f"{where} is cut short.")
            return count

        return self._attempt_here(number, read)

    def _attempt_here(self, number: int, action: Callable[[Reader, str], T]) -> T:
        name = self._names[number]
        size = self.size(name) or 0
        file = self._served.setdefault(number, StoredFile(name, size, lambda: [self._directory_for(name)]))
        self.keep_open(file)
        try:
            return file.attempt_and_release(action)
        finally:
            if self._call.progress.stopped:  # `close` may have run already
                self.release()


class _PeerFile:
    """One file in a peer's directory: both the location and its reader."""

    is_local = False

    def __init__(self, peer_files: PeerFiles, peer: int, path: str, number: int) -> None:
        self.location = f"rank {peer}'s {path}"
        self._peer_files, self._peer, self._number = peer_files, peer, number

    def open(self, name: str, size: int) -> Reader:
        return self

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._peer_files.ask(self._peer, (self._number, offset, len(buffer), 0), buffer)

    def read_in_place(self, spans: Sequence[Span]) -> Iterator[int]:
        """A failed load cuts its connections before it returns, so no late answer reaches the spans."""
        if all(len(target) >= ALIGN for _, target in spans):  # the room for an error
            yield (done := 0)
            for offset, target in spans:
                yield (done := done + self.read_into(offset, target))

    def close(self) -> None:
        pass


class _SharedFile:
    """A file of which some stripes come from their owners, and the rest from `direct`."""

    is_local = False

    def __init__(self, peer_files: PeerFiles, number: int, routes: shared_reads.Routes, direct: Files) -> None:
        self.location = direct.location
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

    def read_in_place(self, spans: Sequence[Span]) -> Iterator[int]:
        return iter(())  # an owner counts the requests for each stripe

    def close(self) -> None:
        if self._reader:
            self._reader.close()
