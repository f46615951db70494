"""`Directory`, which keeps a checkpoint's files: a directory on a filesystem, or a prefix in an object store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Literal

from shardkeep import _progress as progress
from shardkeep._errors import DamageError, printable
from shardkeep._storage.base import Reader, Writer

TEMPORARY_PREFIX = ".shardkeep-tmp-"

Kind = Literal["folder", "file", "absent"]


class Directory(ABC):
    """A directory that need not exist yet. Names are relative. A failure is a `CheckpointError` that names the file."""

    location: str
    #: In an object store, all hosts see the same files, a file appears whole at `finish`, and requests are expensive.
    is_object_store = False

    @property
    def label(self) -> str:
        """The location as text that can be sent and stored. It is not a path to open."""
        return printable(self.location)

    def path(self, name: str) -> str:
        return f"{self.location}/{name}" if name else self.location

    def check(self, name: str, size: int) -> None:
        """Raise `DamageError` unless the file is there with `size` bytes."""
        self.check_size(name, size, self.size(name))

    def check_size(self, name: str, size: int, found: int | None) -> None:
        if found is None:
            raise DamageError(f"{self.path(name)} is missing.")
        if found != size:
            fault = "cut short" if found < size else "too long"
            raise DamageError(f"{self.path(name)} is {fault}: it has {found:,} bytes, and was saved with {size:,}.")

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        """The sizes of those of the files that are there."""
        return {name: size for name in names if (size := self.size(name)) is not None}

    @property
    def latency(self) -> float:
        """About how many seconds the storage takes to begin an answer."""
        return 0.0

    def through_page_cache(self) -> Directory:
        """Return this directory in a form whose reads fill the page cache, where other ranks then find the bytes."""
        return self

    def link_target(self) -> str | None:
        """Where this location leads, if it is a symbolic link."""
        return None

    def resolved(self) -> str:
        """The location with no links in it."""
        return self.location

    def check_usable(self) -> None:
        """Raise if something that is no directory stands at this location or on the way to it."""
        return None

    def remove_file(self, name: str) -> None:
        """As `remove`, for what is known to be no subdirectory."""
        self.remove(name)

    def empty(self, name: str, last: str = "") -> None:
        """Remove what a subdirectory holds, and its entry `last` after all others. A link is not followed."""
        if self.is_folder(name):
            for entry in sorted(self.names(name), key=lambda entry: entry == last):
                self.remove(f"{name}/{entry}")
                progress.tick()

    @abstractmethod
    def child(self, name: str) -> Directory: ...

    @abstractmethod
    def parent(self) -> Directory:
        """Return the parent directory. The root is its own parent."""

    @abstractmethod
    def kind(self) -> Kind:
        """What is at this location, with links followed."""

    @abstractmethod
    def names(self, name: str = "") -> list[str]:
        """What a subdirectory holds. Empty only if it is empty or absent: an unreadable one raises."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """The size of a regular file, or None if there is none."""

    @abstractmethod
    def modified(self, name: str) -> float:
        """When a file was last written, or 0 if it is gone."""

    @abstractmethod
    def usage(self, name: str) -> tuple[int, float]:
        """The bytes under a subdirectory, and when anything there last changed."""

    @abstractmethod
    def is_folder(self, name: str) -> bool:
        """Whether there is a subdirectory of that name. A link to one is not."""

    @abstractmethod
    def identity(self) -> str:
        """Return text that is equal for ranks of one host that see the same directory."""

    @property
    @abstractmethod
    def is_remote(self) -> bool:
        """Whether each read crosses a network."""

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes | None:
        """A small file's contents, or None if there is no such file."""

    @abstractmethod
    def open(self, name: str, size: int) -> Reader:
        """Open a file. If it is missing or has another size, this call or the first read raises `DamageError`."""

    @abstractmethod
    def create(self, name: str, size: int) -> Writer: ...

    @abstractmethod
    def make(self, name: str = "") -> list[Directory]:
        """Create a subdirectory and its parents. Return the directories that gained an entry, to be synced."""

    @abstractmethod
    def sync_parents(self) -> None:
        """Sync the directories above this one. Whoever created them, such as a save that died, may not have."""

    @abstractmethod
    def sync(self, name: str = "") -> None:
        """Make a subdirectory's entries durable."""

    @abstractmethod
    def publish(self, name: str, data: bytes, *, scratch: str = "", durable: bool = True) -> bool:
        """Create a file that appears whole or not at all. Return False if the name is taken.

        The caller syncs the directory. The contents are prepared in the subdirectory `scratch`, where a crash may leave
        them. After an error the file may have appeared all the same: a network filesystem can lose the answer to a call
        that it carried out.
        """

    @abstractmethod
    def renew(self, name: str, data: bytes) -> None:
        """Set the time of a published file, which holds `data`, to the present by the storage's own clock."""

    @abstractmethod
    def link(self, name: str, size: int, source: Directory, source_name: str) -> bool:
        """Create a file from an equal one without writing its bytes again. Return False if that cannot be done."""

    @abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """Rename a file, replacing any at `new_name`. An object store cannot, and raises."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file or a whole subdirectory, if it is there. Other processes may be removing it too."""

    @abstractmethod
    def remove_if_empty(self, name: str = "") -> None: ...
