"""A prefix in an object store. Folders are only the common beginnings of keys, and what is stored is durable."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from shardkeep import _progress as progress
from shardkeep._errors import CheckpointError, DamageError, log
from shardkeep._storage.bucket import Bucket
from shardkeep._storage.directory import Directory, Kind
from shardkeep._storage.object_files import ObjectReader, ObjectWriter

LARGEST_COPY = 5_000_000_000  # in one request, and obstore cannot copy in parts
_PAGE = 1000

Meta = dict[str, Any]


class ObjectDirectory(Directory):
    is_object_store = True

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket, self._prefix = bucket, prefix
        self.location = f"{bucket.scheme}://{bucket.name}/{prefix}".rstrip("/")

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    def child(self, name: str) -> Directory:
        return ObjectDirectory(self._bucket, self._key(name))

    def parent(self) -> Directory:
        return ObjectDirectory(self._bucket, self._prefix.rpartition("/")[0])

    def kind(self) -> Kind:
        if not self._prefix:
            self.names()  # raises if there is no such bucket
            return "folder"
        return "folder" if self.is_folder("") else "absent" if self.size("") is None else "file"

    def names(self, name: str = "") -> list[str]:
        key = self._key(name)
        found = self._bucket.request("list", self.path(name), lambda store: store.list_with_delimiter(key or None))
        paths = {*found["common_prefixes"], *(meta["path"] for meta in found["objects"])}
        return sorted(path.rpartition("/")[2] for path in paths - {key})  # a console's "folder" is listed in itself

    def remembering(self, listings: dict[str, list[str]]) -> ObjectDirectory:
        """Return this directory with `listings` as a cache for `names`. New listings are added to that dict."""
        return _Remembering(self._bucket, self._prefix, listings)

    def _pages(self, name: str) -> Iterator[list[Meta]]:
        """Yield the objects under a folder, in pages. After an error the listing resumes from its last key."""
        key, last = self._key(name), None
        stream: Iterator[list[Meta]] | None = None

        def next_page(store: Any) -> list[Meta]:
            nonlocal stream
            current, stream = stream or store.list(key or None, offset=last, chunk_size=_PAGE), None
            page = next(current, [])
            stream = current
            return page

        while page := self._bucket.request("list", self.path(name), next_page):
            last = page[-1]["path"]
            yield [meta for meta in page if meta["path"] != key]

    def _head(self, name: str) -> Meta | None:
        return self._bucket.request("examine", self.path(name), lambda store: store.head(self._key(name)), {404: None})

    def size(self, name: str) -> int | None:
        meta = self._head(name)
        return None if meta is None else int(meta["size"])

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        by_key = {self._key(name): name for name in names}
        found = {name: size for name in by_key.values() if "/" not in name and (size := self.size(name)) is not None}
        for folder in {name.partition("/")[0] for name in by_key.values() if "/" in name}:
            for page in self._pages(folder):
                found |= {by_key[meta["path"]]: meta["size"] for meta in page if meta["path"] in by_key}
        return found

    def modified(self, name: str) -> float:
        meta = self._head(name)
        return 0.0 if meta is None else float(meta["last_modified"].timestamp())

    def usage(self, name: str) -> tuple[int, float]:
        found = [meta for page in self._pages(name) for meta in page] or list(filter(None, [self._head(name)]))
        changed = max((meta["last_modified"].timestamp() for meta in found), default=0.0)
        return sum(meta["size"] for meta in found), changed

    def is_folder(self, name: str) -> bool:
        return bool(self.names(name))

    def identity(self) -> str:
        return self.location

    @property
    def is_remote(self) -> bool:
        return True

    @property
    def latency(self) -> float:
        return self._bucket.latency

    def read(self, name: str, limit: int) -> bytes | None:
        def get(store: Any) -> bytes | None:
            answer = store.get(self._key(name))
            if (size := answer.meta["size"]) > limit:
                raise DamageError(f"{self.path(name)} has {size:,} bytes; the limit for this file is {limit:,}.")
            return bytes(answer.bytes())

        return self._bucket.request("read", self.path(name), get, {404: None})

    def open(self, name: str, size: int) -> ObjectReader:
        if not size:  # no read will ask
            self.check(name, size)
        return ObjectReader(self._bucket, self._key(name), self.path(name), size, partial(self.check, name, size))

    def create(self, name: str, size: int) -> ObjectWriter:
        return ObjectWriter(self._bucket, self._key(name), self.path(name), size)

    def make(self, name: str = "") -> list[Directory]:
        return []

    def sync_parents(self) -> None:
        pass

    def sync(self, name: str = "") -> None:
        pass

    def publish(self, name: str, data: bytes, *, scratch: str = "", durable: bool = True) -> bool:
        bucket = self._bucket

        def put(mode: str) -> bool | None:
            """Return whether the object was written, or None if the store says that it has no such mode."""

            def send(store: Any) -> bool | None:
                return bool(store.put(self._key(name), data, mode=mode, use_multipart=False))

            answers: dict[int, bool | None] = {304: False, 409: False, 412: False, 501: None}
            return bucket.request("write", self.path(name), send, answers if mode == "create" else None)

        # Some stores ignore the condition, so it is trusted only once it has been seen to hold.
        if not bucket.creates_once and self.size(name) is not None:
            return False
        created = None if bucket.creates_once is False else put("create")
        if bucket.creates_once is None:
            bucket.creates_once = created is False or (created is True and put("create") is False)
            if not bucket.creates_once:
                log.warning(
                    "The store of %s has no create-only put. A checkpoint is still whole or absent, but two jobs that "
                    "commit to one path at the same instant can both report success.",
                    self.location,
                )
        return bool(put("overwrite")) if created is None else created

    def renew(self, name: str, data: bytes) -> None:
        self._bucket.request(
            "write", self.path(name), lambda store: store.put(self._key(name), data, use_multipart=False), optional=True
        )

    def link(self, name: str, size: int, source: Directory, source_name: str) -> bool:
        if not isinstance(source, ObjectDirectory) or not self._bucket.shares_store_with(source._bucket):
            return False
        if size > LARGEST_COPY or source.size(source_name) != size:
            return False
        try:
            self._bucket.request(
                "copy to", self.path(name), lambda s: s.copy(source._key(source_name), self._key(name)), optional=True
            )
        except CheckpointError as error:
            log.info("%s Writing it instead.", error)
            return False
        return self.size(name) == size  # Azure may answer before it has copied

    def rename(self, name: str, new_name: str) -> None:
        raise CheckpointError(f"Cannot rename {self.path(name)}: an object store has no such operation.")

    def remove(self, name: str) -> None:
        self.empty(name)
        self.remove_file(name)

    def remove_file(self, name: str) -> None:
        self._delete([self._key(name)], name)

    def empty(self, name: str, last: str = "") -> None:
        spared, seen = self._key(f"{name}/{last}".lstrip("/")), False
        top, folders = self._key(name), set()
        for page in self._pages(name):
            keys = [meta["path"] for meta in page]
            seen |= spared in keys
            folders |= {key[:at] for key in keys for at in range(len(top) + 1, len(key)) if key[at] == "/"}
            self._delete([key for key in keys if key != spared], name)
            progress.tick()
        # Stores that are built on a filesystem, such as SeaweedFS, go on listing a folder that was emptied.
        self._delete([*sorted(folders, reverse=True), *[spared] * seen], name)

    def _delete(self, keys: list[str], name: str) -> None:
        def delete(store: Any) -> bool:
            store.delete(keys)
            return True

        # Google and Azure stop at a key that another process has removed.
        if keys and not self._bucket.request("remove", self.path(name), delete, {404: False}) and len(keys) > 1:
            for key in keys:
                self._delete([key], name)

    def remove_if_empty(self, name: str = "") -> None:
        """Delete a folder's own key, which removes nothing below the folder."""
        with contextlib.suppress(CheckpointError):
            if self._key(name) and self.size(name) is None:
                self.remove_file(name)


class _Remembering(ObjectDirectory):
    def __init__(self, bucket: Bucket, prefix: str, listings: dict[str, list[str]]) -> None:
        super().__init__(bucket, prefix)
        self._listings = listings

    def names(self, name: str = "") -> list[str]:
        if name not in self._listings:
            self._listings[name] = super().names(name)
        return list(self._listings[name])
