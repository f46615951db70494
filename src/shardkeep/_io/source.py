"""`Source`: a readable checkpoint of any format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from shardkeep._core.boxes import Box, Shape, whole
from shardkeep._core.tree import Layout, Tensor, Tree, Value
from shardkeep._io.stored_file import FileSet, StoredFile, UserFile
from shardkeep._lazy import cached_property
from shardkeep._storage.base import Files
from shardkeep._storage.directory import Directory

#: The bytes under one hash, in the files that we write.
BLOCK_SIZE = 1 << 20
#: Puts the bytes from an offset on into a buffer. Several threads call it at once, a writer's with whole blocks.
Fill = Callable[[int, memoryview], None]
#: Called with verified bytes of a tensor, its key, its node, and the rank whose own state it is, if any.
Visitor = Callable[[str, Tensor, int | None, memoryview], None]


class Chunk(NamedTuple):
    """A box of a tensor, stored in row-major order at `offset` of a file, or else with `strides` between elements."""

    file: StoredFile
    offset: int
    size: int
    box: Box
    hashes: Sequence[int]  # of all the file's blocks; empty in a format that has none
    first_block: int
    block_size: int
    strides: Shape | None = None


class Conventions(NamedTuple):
    """The ways in which a format's own loader matches entries by something other than their keys."""

    torch_optimizers: bool = False  # optimizers are in the form of `state_dict()`, by position or by name
    flat_names: bool = False  # an entry is known by its dotted name alone
    whole_values: bool = False  # a value is one entry to DCP, even if it is a dict
    bare_weights: bool = False  # the checkpoint may be one model's weights, with no key above them
    drops_ties: bool = False  # only one of the weights that share their memory is stored


@dataclass(frozen=True)
class PartInfo:
    """One directory that took part in a save.

    Attributes:
        host: The host that it was on.
        path: Its path on that host.
        ranks: The ranks that wrote to it.
        bytes: The size of its data files.
        absent: Those of its files that are in none of the directories given.
    """

    host: str
    path: str
    ranks: list[int]
    bytes: int
    absent: list[str]


@dataclass(frozen=True)
class ShardInfo:
    """A box of a tensor.

    Attributes:
        holders: The ranks that had it in memory. None where only the writer was recorded.
        writers: The ranks whose files have some of it, for any of the layout's keys. None in a format without ranks.
    """

    offset: Shape
    shape: Shape
    holders: tuple[int, ...] | None
    writers: tuple[int, ...] | None


class Inventory(NamedTuple):
    """Which of a checkpoint's files are within reach."""

    bytes: int
    complete: bool
    parts: list[PartInfo]


class Source(ABC):
    """A tree, the chunks of each tensor, and the files that hold them. Opening a source reads no tensor data."""

    #: The name of the format in `_formats.registry.FORMATS`, and the checkpoint's version of it, if it has one.
    format: str
    version = 0
    #: What `check_copy` can tell, in words.
    checks: str
    #: Whether chunks carry hashes, so that a read can take a block from any copy.
    has_hashes = False
    #: Whether all chunks lie in `data_files`, so that ranks can read them for each other.
    shares_files = True
    conventions = Conventions()
    #: A sentence for the user whose target has entries that the checkpoint lacks.
    advice = ""

    def __init__(self, file_set: FileSet, location: str, tree: Tree) -> None:
        self.file_set, self.location, self.tree = file_set, location, tree
        self.world_size = 1
        self.notes: dict[str, Any] = {}
        #: The files with tensors and values, each with the least size that it must have.
        self.data_files: dict[str, int] = {}
        #: The name within the checkpoint of each user file, and the records of those that have one.
        self.user_files: dict[str, str] = {}
        self.records: dict[str, UserFile] = {}

    @property
    @abstractmethod
    def save_id(self) -> str:
        """Text that differs between checkpoints, as far as the format can tell."""

    @property
    @abstractmethod
    def committed_at(self) -> float: ...

    # Entries

    @abstractmethod
    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        """Return the chunks that touch a non-empty `box` of a tensor. Together they hold all of the box."""

    def look_up(self, boxes: Sequence[tuple[str, Tensor, Box]]) -> None:
        """Prefetch what `chunks` will need for these boxes."""
        return None

    @abstractmethod
    def value(self, key: str, node: Value) -> bytes:
        """Return a Python value, encoded."""

    def inline_value(self, node: Value) -> bytes | None:
        """Return an encoded value if that takes no read."""
        return None

    def rank_tree(self, rank: int) -> Tree:
        """Return the subtrees that `rank` kept for itself."""
        return {}

    # Layouts

    @abstractmethod
    def shard_count(self, node: Tensor) -> int:
        """Return the number of distinct boxes that the ranks held of a tensor."""

    def layout(self, node: Tensor) -> Layout | None:
        """Return which ranks held which boxes of a tensor, if that was recorded."""
        return None

    def layout_id(self, key: str, node: Tensor) -> Hashable:
        """Return a value that is equal for tensors that are cut alike."""
        return node.shape, tuple(sorted(self.shards({key: node}), key=lambda shard: shard.offset))

    def shards(self, tensors: dict[str, Tensor]) -> list[ShardInfo]:
        """Return the boxes of tensors that have one `layout_id`."""
        key, node = next(iter(tensors.items()))
        self.look_up([(key, node, whole(node.shape))])
        chunks = self.chunks(key, node, whole(node.shape))
        return [ShardInfo(*chunk.box, None, self._writers(chunk.file.name)) for chunk in chunks]

    def _writers(self, name: str) -> tuple[int, ...] | None:
        return None

    # Files

    @abstractmethod
    def file(self, name: str) -> StoredFile:
        """Return a data file or a user file, by its name within the checkpoint."""

    @cached_property
    def is_remote(self) -> bool:
        return any(directory.is_remote for directory in self.file_set.directories)

    @cached_property
    def latency(self) -> float:
        """As `Directory.latency`. Ask once some of the checkpoint has been read."""
        return max((directory.latency for directory in self.file_set.directories), default=0.0)

    def copies(self, name: str) -> dict[Directory, int]:
        """Return the directories whose copy of a file is worth reading, each with the size of that copy."""
        return self.file_set.copies(name)

    def listing_copies(self) -> list[Directory]:
        """Return the directories with the file that lists the entries."""
        return list(self.file_set.directories[:1])

    @cached_property
    def local_files(self) -> dict[str, str]:
        """A local path for each user file."""
        files = self.user_files.items()
        return {name: self.file_set.local_path(self.file(at), self.records.get(name)) for name, at in files}

    @abstractmethod
    def inventory(self) -> Inventory: ...

    @abstractmethod
    def absent(self) -> list[str]:
        """Return a message for each file that is missing, and for each copy that `copies` leaves out."""

    @abstractmethod
    def check_whole(self) -> None:
        """Raise `DamageError` unless every file is within reach."""

    @abstractmethod
    def check_copy(self, name: str, directory: Directory, visitor: Visitor | None = None) -> None:
        """Read one copy of a file, and raise `DamageError` for whatever the format lets us find.

        A format with hashes calls `visitor` with each tensor's bytes on the way.
        """

    def check_tensor(self, key: str, node: Tensor) -> None:
        """Raise `DamageError` for what is wrong with a tensor, and that `check_copy` cannot find."""
        self.chunks(key, node, whole(node.shape))

    def close(self) -> None:
        """Close the files. A later read opens them again."""
        self.file_set.release()

    def _stored_file(self, name: str, size: int) -> StoredFile:
        files = self.file_set
        if name not in files.opened:
            locations: Callable[[], Sequence[Files]] = partial(files.locations, name)
            if len(files.directories) > 1:
                locations = list(self.copies(name)).copy
            files.opened.setdefault(name, StoredFile(name, size, locations))
        return files.opened[name]
