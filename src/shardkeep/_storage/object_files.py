"""Large objects: ranged reads, and uploads that stream from writes which come nearly in order."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from shardkeep._errors import CheckpointError, DamageError
from shardkeep._storage import concurrency
from shardkeep._storage.base import Span
from shardkeep._storage.bucket import Bucket, Retries, check_process
from shardkeep._storage.cloud_errors import Fault, retries_in

T = TypeVar("T")

LARGEST_OBJECT = 5 << 40
_MARK = "upload"  # metadata that tells this upload's object from an earlier one
_MOST_PARTS = 10_000
_PART = 16 << 20
_WINDOW = 40 << 20  # how far writes may run ahead of the upload
_STUCK_SHARE = 0.88  # of `timeout`: after obstore has stopped retrying a part, and before the call gives up


def part_size(size: int) -> int:
    """Return an upload's part size: whole MiB, and within S3's 10,000 parts of 5 MiB to 5 GiB."""
    return max(_PART, -(-size // (_MOST_PARTS << 20)) << 20)


class ObjectReader:
    """Reads ranges of an object. Opening costs no request: answers carry the size, and `check` reports a wrong one."""

    is_local = False

    def __init__(self, bucket: Bucket, key: str, path: str, size: int, check: Callable[[], None]) -> None:
        self._bucket, self._key, self._path, self._size, self._check = bucket, key, path, size, check

    def read_into(self, offset: int, buffer: memoryview) -> int:
        data = self._get(offset, min(offset + len(buffer), self._size))
        buffer[: len(data)] = data
        return len(data)

    def read_in_place(self, spans: Sequence[Span]) -> Iterator[int]:
        """The answer has come in whole before any of it is copied."""
        start = spans[0][0]
        data = self._get(start, min(spans[-1][0] + len(spans[-1][1]), self._size))
        yield (done := 0)
        for offset, target in spans:
            piece = data[offset - start :][: len(target)]
            target[: len(piece)] = piece
            yield (done := done + len(piece))

    def _get(self, start: int, stop: int) -> memoryview:
        if stop <= start:
            return memoryview(b"")

        def get(store: Any) -> memoryview | None:
            answer = store.get(self._key, options={"range": (start, stop)})
            return memoryview(answer.bytes()) if answer.meta["size"] == self._size else None

        data = self._bucket.request("read", self._path, get, {404: None, 416: None})
        if data is None:
            self._check()
            raise DamageError(f"{self._path} changed while it was being read.")
        return data

    def close(self) -> None:
        pass


class _Abandoned(Exception):
    """Raised into obstore, which then aborts the upload."""


class _Broken(CheckpointError):
    """An upload has ended on a transient fault, and the bytes that it took are gone."""

    fault: Fault
    retries: Retries


def restarting(write: Callable[[], T]) -> T:
    """Return `write()`, which creates and fills one file. Call it again if a transient fault breaks its upload.

    obstore repeats a part only after a server or network error, and has no call that sends one part. So a part that is
    answered with 400 RequestTimeout, or whose credentials are throttled, costs the whole file.
    """
    retries = None
    while True:
        try:
            return write()
        except _Broken as broken:
            fault = broken.fault
            if retries:
                retries.count += broken.retries.count
            retries = retries or broken.retries
        retries.wait(fault)


class ObjectWriter:
    """Uploads an object, which appears whole at `finish` or never. An object of one part is sent only then.

    Use it under `restarting`.
    """

    def __init__(self, bucket: Bucket, key: str, path: str, size: int) -> None:
        check_process()
        if size > LARGEST_OBJECT:
            raise CheckpointError(f"{path} would have {size:,} bytes, and an object holds 5 TiB. Save on more ranks.")
        self._bucket, self._key, self._path, self._size = bucket, key, path, size
        parts = concurrency.for_parts(bucket.latency)
        self._in_flight = max(min(2, parts), parts * _PART // part_size(size))  # larger parts take no more memory
        self._changed = threading.Condition()
        self._waiting: dict[int, bytes] = {}
        self._taken = 0
        self._moved = time.monotonic()
        self._finishing = self._closed = self._done = False
        self._failure: CheckpointError | None = None
        self._thread: threading.Thread | None = None
        if size > _PART:
            self._thread = threading.Thread(target=self._upload, name="shardkeep-upload", daemon=True)
            self._thread.start()

    @property
    def threads(self) -> int:
        return concurrency.for_memory()  # they only hand their bytes over

    def write(self, offset: int, data: memoryview) -> None:
        self._wait_until(lambda: offset < self._taken + _WINDOW)
        if piece := bytes(data[: max(0, self._size - offset)]):  # the caller reuses its buffer
            with self._changed:
                self._waiting[offset] = piece
                self._changed.notify_all()

    def finish(self) -> None:
        with self._changed:
            if self._taken + sum(map(len, self._waiting.values())) != self._size:
                raise self._failure or CheckpointError(f"Cannot write {self._path}: some of its bytes never came.")
            self._finishing = True
            self._changed.notify_all()
        if self._thread:
            self._wait_until(lambda: self._done)
        else:
            data = b"".join(self._pieces())
            self._bucket.request("write", self._path, lambda store: store.put(self._key, data, use_multipart=False))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._changed.notify_all()
        if self._thread and not self._failure:
            self._thread.join(min(5.0, self._bucket.timeout / 10))  # so that the abort is sent before an exit

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        started, longest = time.monotonic(), _STUCK_SHARE * self._bucket.timeout
        with self._changed:
            while not (self._failure or ready()):
                if self._closed:
                    raise CheckpointError(f"Cannot write {self._path}: it was closed.")
                waited = time.monotonic() - max(started, self._moved)
                if waited < longest:
                    self._changed.wait(longest - waited)
                else:
                    self._failure = self._spent(0, waited).refusal(self._bucket.probe(self._key))
                    self._changed.notify_all()
            if self._failure:
                raise self._failure

    def _pieces(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                while self._taken not in self._waiting or self._failure:
                    if self._closed or self._failure:
                        raise _Abandoned
                    if self._finishing and self._taken == self._size:
                        return
                    self._changed.wait()
                piece = self._waiting.pop(self._taken)
                self._taken, self._moved = self._taken + len(piece), time.monotonic()
                self._changed.notify_all()
            yield piece

    def _upload(self) -> None:
        failure = self._try_upload(secrets.token_hex(8))
        with self._changed:
            self._failure, self._done = self._failure or failure, True
            self._changed.notify_all()

    def _try_upload(self, mark: str) -> CheckpointError | None:
        """Upload, and return any error. obstore does not recover from a lost answer to the first or last request."""
        bucket, part = self._bucket, part_size(self._size)
        settings = {"chunk_size": part, "max_concurrency": self._in_flight, "attributes": {_MARK: mark}}
        try:
            bucket.uploader.put(self._key, self._pieces(), **settings)
            return None
        except Exception as error:
            fault, retries = bucket.diagnose(error), self._spent(*retries_in(error))

        def is_ours(store: Any) -> bool:
            return bool(store.get(self._key, options={"range": (0, 1)}).attributes.get(_MARK) == mark)

        with contextlib.suppress(CheckpointError):
            if self._finishing and bucket.request("examine", self._path, is_ours):
                return None
        if not fault.transient:
            return retries.refusal(fault)
        broken = _Broken(f"Cannot write {self._path}: {fault.cause}.")
        broken.fault, broken.retries = fault, retries
        return broken

    def _spent(self, count: int, seconds: float) -> Retries:
        """Return retries of which obstore has used up so many, and so much time."""
        retries = Retries(self._bucket, "write", self._path)
        retries.count, retries.started = count, retries.started - seconds
        return retries
