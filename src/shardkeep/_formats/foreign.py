"""What the sources of all other formats share: their files, and a tree that is built entry by entry."""

from __future__ import annotations

import contextlib
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xxhash

from shardkeep import _progress as progress
from shardkeep._core import keys
from shardkeep._core.boxes import Box
from shardkeep._core.tree import Branch, Node, Tensor, Tree, Value
from shardkeep._errors import CheckpointError, DamageError, StateError
from shardkeep._formats.native.manifest import is_safe_name
from shardkeep._io.source import Chunk
from shardkeep._io.stored_file import StoredFile, local_path, read_exactly
from shardkeep._storage.base import ALIGN, align_down, align_up
from shardkeep._storage.directory import Directory

#: With no hashes to check, reads need be no coarser than this.
BLOCK = ALIGN
MAX_METADATA = 2 << 30
_LONGEST_KEY = 4096
_KEPT_READS = 64
_MOST_OPEN = 32
_STEP = 4 << 20
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, struct.error)

_COMPANIONS = frozenset(
    [
        "config.json", "generation_config.json", "adapter_config.json", "preprocessor_config.json",
        "processor_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model",
        "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model",
        "tekken.json", "chat_template.jinja", "chat_template.json", "run_config.yaml", "special_tokens_map.json",
    ]
)  # fmt: skip


class ForeignSource:
    """Opening one reads what lists its entries. Data files are examined when something in them is asked for."""

    format = ""
    #: What `check` can tell, in words.
    checks = ""

    def __init__(self, directories: Sequence[Directory], location: str) -> None:
        self.directories, self.location = directories, location
        self.tree: Tree = {keys.ROOT: Branch("dict")}
        self.world_size = 1
        #: The data files, with the least size that each must have.
        self.data_files: dict[str, int] = {}
        #: The file that lists the entries, and a hash of all such.
        self.listing, self.digest = "", xxhash.xxh3_64()
        self.companions: list[str] = []
        self.shards: dict[str, int] = {}
        self._finders: dict[str, Callable[[Box], list[Chunk]]] = {}
        self._sharded: dict[int, Tensor] = {}
        self._values: list[Callable[[], bytes]] = []
        self._files: dict[str, StoredFile] = {}
        self._open: dict[StoredFile, None] = {}
        self._kept: dict[tuple[str, int], bytes] = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def files(self) -> dict[str, str]:
        return {name: local_path(self.file(name), self.holders(name)[0].path(name)) for name in self.companions}

    def rank_tree(self, rank: int) -> Tree:
        return {}

    def value(self, key: str, node: Value) -> bytes:
        assert node.index is not None
        return self._values[node.index]()

    def is_sharded(self, node: Tensor) -> bool:
        return id(node) in self._sharded

    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        return self._finders[node.same_as or key](box)

    def look_up(self, boxes: Sequence[tuple[str, Tensor, Box]]) -> None:
        """Get ready for `chunks` to be asked for all of these."""

    def close(self) -> None:
        for file in list(self._files.values()):
            file.release()

    def check(self, name: str) -> None:
        """Read a data file, and raise `DamageError` for whatever the format lets us find."""
        for _ in self.contents(name):
            pass

    @contextlib.contextmanager
    def only_in(self, directory: Directory, name: str) -> Iterator[None]:
        """Read a file from this copy and no other."""
        everywhere, usual = self.directories, self._files.pop(name, None)
        self.directories, self._kept = [directory], {}
        try:
            yield
        finally:
            if file := self._files.pop(name, None):
                file.release()
            self.directories, self._kept = everywhere, {}
            self._files |= {name: usual} if usual else {}

    def path(self, name: str) -> str:
        return self.directories[0].path(name)

    def holders(self, name: str) -> list[Directory]:
        return [directory for directory in self.directories if directory.size(name) is not None]

    def file(self, name: str) -> StoredFile:
        if name not in self._files:
            if not is_safe_name(name):
                raise DamageError(f"{self.location} is damaged: {name[:200]!r} is not a file inside its directory.")
            sizes = [size for directory in self.directories if (size := directory.size(name)) is not None]
            if not sizes:
                raise DamageError(f"{self.path(name)} is missing.")
            if max(sizes) < (least := self.data_files.get(name, 0)):
                raise DamageError(f"{self.path(name)} is cut short: it has {max(sizes):,} bytes, and needs {least:,}.")
            places = self.directories if len(self.directories) == 1 else self.holders(name)
            self._files.setdefault(name, StoredFile(name, max(sizes), lambda: places))
            progress.tick()
        return self._files[name]

    def read(self, file: StoredFile, offset: int, size: int) -> bytes:
        """Small reads are kept by the page: headers lie side by side, and a request to a store is slow."""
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
        with self._lock:
            self._open[file] = None
            if len(self._open) > _MOST_OPEN:
                oldest = next(iter(self._open))
                del self._open[oldest]
                oldest.release()
        return file.attempt(lambda reader, where: read_exactly(reader, offset, size, where)) if size else b""

    def contents(self, name: str) -> Iterator[bytes]:
        file = self.file(name)
        return (self._fetch(file, at, min(_STEP, file.size - at)) for at in range(0, file.size, _STEP))

    def read_listing(self, name: str) -> bytes:
        """A whole file that says what the checkpoint holds."""
        if self.file(name).size > MAX_METADATA:
            raise DamageError(f"{self.path(name)} is too large: the limit is {MAX_METADATA:,} bytes.")
        data = b"".join(self.contents(name))
        self.digest.update(data)
        return data

    @contextlib.contextmanager
    def parsing(self, name: str, key: str = "") -> Iterator[None]:
        """Whatever goes wrong with the contents of a file is damage to that file."""
        try:
            yield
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
        self._finders[key] = find
        if shards > 1:
            self._sharded[id(node)], self.shards[key] = node, shards

    def add_value(self, key: str, encode: Callable[[], bytes]) -> None:
        self.add(key, Value(len(self._values)))
        self._values.append(encode)

    def find_companions(self) -> None:
        """Config and tokenizer files. Megatron keeps the latter in a folder."""
        for directory in self.directories:
            names = directory.names()
            found = [name for name in names if name in _COMPANIONS or name.endswith(".tiktoken")]
            if "tokenizer" in names:
                found += (f"tokenizer/{name}" for name in directory.names("tokenizer"))
            self.companions += (n for n in found if n not in self.companions and directory.size(n) is not None)


def constant(value: Any) -> Callable[..., Any]:
    return lambda *_: value
