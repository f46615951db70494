"""What the sources of all other formats share: their files, and a tree that is built entry by entry."""

from __future__ import annotations

import contextlib
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from shardkeep import _progress as progress
from shardkeep._core import keys
from shardkeep._core.boxes import Box
from shardkeep._core.tree import Branch, Node, Tensor, Value
from shardkeep._errors import CheckpointError, DamageError, StateError
from shardkeep._formats.native.manifest import is_safe_name
from shardkeep._formats.registry import TOKENIZER_FOLDER
from shardkeep._io.source import Chunk, Conventions, Inventory, Source, Visitor
from shardkeep._io.stored_file import FileSet, StoredFile, read_exactly
from shardkeep._storage.base import ALIGN, align_down, align_up
from shardkeep._storage.directory import Directory
from shardkeep._storage.posix import PosixDirectory

#: With no hashes to check, reads need be no coarser than this.
BLOCK = ALIGN
MAX_METADATA = 2 << 30
_LONGEST_KEY = 4096
_KEPT_READS = 512  # a few pages for each thread that reads headers
_STEP = 4 << 20
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, struct.error)

_COMPANION = re.compile(
    r"((generation|adapter|(video_)?preprocessor|processor)_)?config\.json|run_config\.yaml|chat_template\.(jinja|json)"
    r"|(added_tokens|special_tokens_map|tekken|normalizer|emoji)\.json|bpe\.codes|.*\.(tiktoken|spm)"
    r"|.*(tokenizer|tiktoken|vocab|merges|spm|piece).*\.(json|txt|model(\.v[0-9]+)?)"
)
_FOLDERS = (TOKENIZER_FOLDER, "additional_chat_templates")  # Megatron keeps a tokenizer in a folder


class Unsupported(Exception):
    """A sound file that we cannot read. The message says what it has, and `parsing` adds the file's name."""


class ForeignSource(Source):
    """The base of other libraries' formats, which have no block hashes. A subclass's constructor adds the entries.

    A data file is examined only when something in it is asked for.
    """

    conventions = Conventions(torch_optimizers=True)

    def __init__(self, files: FileSet, listing: str, location: str) -> None:
        super().__init__(files, location, {keys.ROOT: Branch("dict")})
        #: The file that lists the entries, and a hash of all that `read_listing` has read.
        self.listing, self.digest = listing, xxhash.xxh3_64()
        self._finders: dict[tuple[str, int], Callable[[Box], list[Chunk]]] = {}
        self._shard_counts: dict[int, int] = {}  # by the identity of a node
        self._values: list[Callable[[], bytes]] = []
        self._kept: dict[tuple[str, int], bytes] = {}
        self._lock = threading.Lock()

    @property
    def save_id(self) -> str:
        return self.digest.hexdigest()

    @property
    def committed_at(self) -> float:
        return max(directory.modified(self.listing) for directory in self.file_set.directories)

    def value(self, key: str, node: Value) -> bytes:
        assert node.index is not None
        return self._values[node.index]()

    def shard_count(self, node: Tensor) -> int:
        return self._shard_counts.get(id(node), 1)

    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        return self._finders[node.same_as or key, node.rank](box)

    def inventory(self) -> Inventory:
        sizes = {}
        for name in (*self.data_files, *self.user_files):
            with contextlib.suppress(DamageError):
                sizes[name] = self.file(name).size
        return Inventory(sum(sizes.values()), sizes.keys() >= self.data_files.keys(), [])

    def absent(self) -> list[str]:
        problems = []
        for name in self.data_files:
            try:
                if not self.copies(name):
                    self.file(name)
            except DamageError as error:
                problems.append(str(error))
        return problems

    def check_whole(self) -> None:
        for name in self.data_files:
            self.file(name)

    def check_copy(self, name: str, directory: Directory, visitor: Visitor | None = None) -> None:
        everywhere, self.file_set, self._kept = self.file_set, FileSet([directory]), {}
        try:
            self.check(name)
        finally:
            self.close()
            self.file_set, self._kept = everywhere, {}

    def check(self, name: str) -> None:
        """Read a data file, and raise `DamageError` for whatever the format lets us find."""
        for _ in self.contents(name):
            pass

    def path(self, name: str) -> str:
        return self.file_set.path(name)

    def file(self, name: str) -> StoredFile:
        if known := self.file_set.opened.get(name):
            return known
        if not is_safe_name(name):
            raise DamageError(f"{self.location} is damaged: {name[:200]!r} is not a file inside its directory.")
        size = self.file_set.size(name)
        if size is None:
            raise DamageError(f"{self.path(name)} is missing.")
        self.check_size(name, size)
        progress.tick()
        return self._stored_file(name, size)

    def check_size(self, name: str, size: int) -> None:
        if size < (least := self.data_files.get(name, 0)):
            raise DamageError(f"{self.path(name)} is cut short: it has {size:,} bytes, and needs {least:,}.")

    def read(self, file: StoredFile, offset: int, size: int) -> bytes:
        """Read a range. Small reads are cached by page: headers lie side by side, and a request to a store is slow."""
        start = align_down(offset)
        if offset + size > start + 2 * ALIGN:
            return self._fetch(file, offset, size)
        pages = self._kept.get((file.name, start))
        if pages is None or len(pages) < offset + size - start:
            pages = self._fetch(file, start, max(offset + size, min(file.size, align_up(offset) + ALIGN)) - start)
            with self._lock:
                if len(self._kept) > _KEPT_READS:
                    self._kept.clear()
                self._kept[file.name, start] = pages
                self._kept.setdefault((file.name, start + ALIGN), pages[ALIGN:])
        return pages[offset - start : offset - start + size]

    def _fetch(self, file: StoredFile, offset: int, size: int) -> bytes:
        progress.tick()
        if not size:
            return b""
        self.file_set.keep_open(file)
        return file.attempt_and_release(lambda reader, where: read_exactly(reader, offset, size, where))

    def contents(self, name: str) -> Iterator[bytes]:
        file = self.file(name)
        return (self._fetch(file, at, min(_STEP, file.size - at)) for at in range(0, file.size, _STEP))

    def read_listing(self, name: str) -> bytes:
        """Read a whole listing, and add it to `digest`."""
        if self.file(name).size > MAX_METADATA:
            raise DamageError(f"{self.path(name)} is too large: the limit is {MAX_METADATA:,} bytes.")
        data = b"".join(self.contents(name))
        self.digest.update(data)
        return data

    @contextlib.contextmanager
    def parsing(self, name: str, key: str = "") -> Iterator[None]:
        """Turn any error from parsing the file `name` into a `DamageError` that names the file."""
        try:
            yield
        except Unsupported as error:
            raise CheckpointError(f"{self.path(name)} is unsupported: it has {error}.") from None
        except (*_MALFORMED, StateError) as error:
            if isinstance(error, CheckpointError):
                raise DamageError(f"{self.path(name)} cannot be read: {str(error)[:300]}") from error
            reason = str(error) if isinstance(error, ValueError) else f"it is malformed ({error!r})"
            place = f" at {key[:200]!r}" if key else ""
            raise DamageError(f"{self.path(name)} is damaged{place}: {reason[:300]}.") from error

    def add(self, key: str, node: Node) -> None:
        if key in self.tree:
            raise ValueError(f"it has two entries under {key[:200]!r}")
        if len(key) > _LONGEST_KEY or key.count("/") >= keys.MAX_DEPTH:
            raise ValueError(f"the key {key[:200]!r} is too long")
        if not isinstance(self.tree.get(keys.parent(key)), Branch):
            raise ValueError(f"{key[:200]!r} lies inside another entry")
        self.tree[key] = node

    def add_tensor(self, key: str, node: Tensor, find: Callable[[Box], list[Chunk]], shards: int = 1) -> None:
        self.add(key, node)
        self._finders[key, node.rank] = find
        if shards > 1:
            self._shard_counts[id(node)] = shards

    def add_value(self, key: str, encode: Callable[[], bytes]) -> None:
        self.add(key, Value(len(self._values)))
        self._values.append(encode)

    def find_companions(self, folder: str = "") -> None:
        """List the config and tokenizer files in a folder as user files."""

        def head(name: str) -> bytes:
            return (
                next(self.contents(keys.join(folder, name)), b"")
                if self.file_set.size(keys.join(folder, name))
                else b""
            )

        found = _companions(lambda name: self.file_set.names(keys.join(folder, name).rstrip("/")), head)
        places = {name: keys.join(folder, name) for name in found}
        self.user_files = {name: at for name, at in places.items() if self.file_set.size(at) is not None}


def _companions(names: Callable[[str], list[str]], head: Callable[[str], bytes]) -> list[str]:
    """Return the files that describe a model, given functions that list a folder and read the start of a file."""
    top = names("")
    found = list(filter(_COMPANION.fullmatch, top))
    code = [name for name in top if name.endswith(".py")]
    if code and any(b'"auto_map"' in head(name) for name in found if name.endswith("config.json")):
        found += code  # it is never run
    return found + [f"{folder}/{name}" for folder in _FOLDERS if folder in top for name in names(folder)]


def companions_in(folder: str) -> dict[str, str]:
    directory = PosixDirectory(folder)

    def head(name: str) -> bytes:
        with open(directory.path(name), "rb") as file:
            return file.read(_STEP)

    return {name: directory.path(name) for name in directory.sizes(_companions(directory.names, head))}


def local_files(files: Any, required: bool = True) -> Any:
    """Return the option `files` as a dict. It may also be one file, or a folder with a config or a tokenizer."""
    if not isinstance(files, str | os.PathLike):
        return files
    directory = PosixDirectory(files)
    if directory.kind() == "file":
        return {os.path.basename(directory.location): directory.location}
    if not required:  # rank 0's will do
        return {}
    if not (found := companions_in(directory.location)):
        raise CheckpointError(f"{directory.location} has no config and no tokenizer. Give the model's local folder.")
    return found


def constant(value: Any) -> Callable[..., Any]:
    return lambda *_: value
