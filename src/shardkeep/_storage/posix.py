"""A directory on a POSIX filesystem."""

from __future__ import annotations

import contextlib
import copy
import errno
import fcntl
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator

from shardkeep._errors import CheckpointError, DamageError
from shardkeep._storage import descriptors, mounts
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory, Kind
from shardkeep._storage.posix_files import PosixReader, PosixWriter, write_all

_ADVICE = {
    errno.ENOSPC: " Free some space, or save elsewhere.",
    errno.EDQUOT: " Free some of the quota, or save elsewhere.",
    errno.EACCES: " Check the permissions.",
    errno.EROFS: " Choose a writable place.",
}
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EXDEV)
_GONE = (errno.ENOENT, errno.ESTALE)  # NFS says the latter of what another host has removed
_REMOVALS = 10
_LONGEST_TURN = 5.0  # seconds


def storage_error(action: str, path: str, error: OSError) -> CheckpointError:
    advice = _ADVICE.get(error.errno or 0, "")
    code = errno.errorcode.get(error.errno or 0, type(error).__name__)
    kind = DamageError if action in ("open", "read") and error.errno in _GONE else CheckpointError
    return kind(f"Cannot {action} {path}: {error.strerror or error} ({code}).{advice}")


@contextlib.contextmanager
def reporting(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise storage_error(action, path, error) from error


class PosixDirectory(Directory):
    _reads_direct = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
        if not isinstance(text, str) or not text or "\0" in text:
            raise CheckpointError(f"A checkpoint's path is a non-empty str or PathLike, not {path!r}.")
        scheme, is_url, rest = text.partition("://")
        if is_url and scheme.isalnum():
            if scheme != "file":
                raise CheckpointError(
                    f"{scheme}:// paths are not supported. Give a local path, or s3://, gs:// or az://."
                )
            text = rest
        # Not normalised: `link/..` is not the directory that holds `link`.
        text = os.path.expanduser(text)
        self.location = (text if os.path.isabs(text) else os.path.join(os.getcwd(), text)).rstrip("/") or "/"

    def child(self, name: str) -> Directory:
        return PosixDirectory(self.path(name))

    def parent(self) -> Directory:
        return PosixDirectory(os.path.dirname(self.location))

    def kind(self) -> Kind:
        status = self._examine("", follow_links=True)
        return "absent" if status is None else "folder" if stat.S_ISDIR(status.st_mode) else "file"

    def _examine(self, name: str, *, follow_links: bool = False) -> os.stat_result | None:
        with reporting("examine", self.path(name)):
            return _status(self.path(name), follow_links)

    def link_target(self) -> str | None:
        return os.readlink(self.location) if os.path.islink(self.location) else None

    def resolved(self) -> str:
        return os.path.realpath(self.location)

    def check_usable(self) -> None:
        if not os.path.isdir(path := nearest_existing(self.location)):
            raise CheckpointError(f"{path} is not a directory: it is a file, or a link to nothing.")

    def names(self, name: str = "") -> list[str]:
        with reporting("list", self.path(name)):
            try:
                return sorted(os.listdir(self.path(name)))
            except (FileNotFoundError, NotADirectoryError):
                return []

    def size(self, name: str) -> int | None:
        status = self._examine(name, follow_links=True)
        return status.st_size if status and stat.S_ISREG(status.st_mode) else None

    def modified(self, name: str) -> float:
        status = self._examine(name, follow_links=True)
        return status.st_mtime if status else 0.0

    def usage(self, name: str) -> tuple[int, float]:
        status = self._examine(name)
        if status is None:
            return 0, 0.0
        if not stat.S_ISDIR(status.st_mode):
            return status.st_size, status.st_mtime
        below = [self.usage(f"{name}/{entry}") for entry in self.names(name)]
        return sum(size for size, _ in below), max([status.st_mtime, *(changed for _, changed in below)])

    def is_folder(self, name: str) -> bool:
        status = self._examine(name)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def identity(self) -> str:
        try:
            status = os.stat(self.location)
        except OSError:
            return ""
        return f"{status.st_dev}:{status.st_ino}:{status.st_ctime_ns}"

    @property
    def is_remote(self) -> bool:
        return mounts.mount_of(self.location).is_remote

    @property
    def latency(self) -> float:
        return mounts.mount_of(self.location).latency

    def through_page_cache(self) -> Directory:
        directory = copy.copy(self)
        directory._reads_direct = False
        return directory

    def read(self, name: str, limit: int) -> bytes | None:
        size = self.size(name)
        if size is None:
            return None
        if size > limit:
            raise DamageError(f"{self.path(name)} has {size:,} bytes; the limit for this file is {limit:,}.")
        with reporting("read", self.path(name)):
            try:
                with descriptors.opened(self.path(name), os.O_RDONLY) as held, open(held, "rb", closefd=False) as file:
                    return file.read(size)
            except FileNotFoundError:
                return None

    def open(self, name: str, size: int) -> PosixReader:
        self.check(name, size)
        return PosixReader(self.path(name), size, reporting, self._reads_direct)

    def create(self, name: str, size: int) -> PosixWriter:
        with reporting("create", self.path(name)):
            mounts.check_writable(os.path.dirname(self.path(name)), _link)
        return PosixWriter(self.path(name), size, reporting)

    def make(self, name: str = "") -> list[Directory]:
        path = self.path(name)
        changed: list[Directory] = []
        while not os.path.isdir(path) and path != "/":
            path = os.path.dirname(path)
            changed.append(PosixDirectory(path))
        with reporting("create the directory", self.path(name)):
            try:
                os.makedirs(self.path(name), exist_ok=True)
            except FileNotFoundError:  # a save that failed has just removed a parent, which it found empty
                os.makedirs(self.path(name), exist_ok=True)
        return changed

    def sync_parents(self) -> None:
        path = os.path.realpath(self.location)
        while not os.path.ismount(path):
            path = os.path.dirname(path)
            if os.access(path, os.R_OK | os.W_OK):  # this user added no entry to any other
                PosixDirectory(path).sync()

    def sync(self, name: str = "") -> None:
        with reporting("sync", self.path(name)):
            descriptor = os.open(self.path(name), os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network filesystems have nothing to sync
                    raise
            finally:
                os.close(descriptor)

    def publish(self, name: str, data: bytes, *, scratch: str = "", durable: bool = True) -> bool:
        path, temporary = self.path(name), f"{self.path(scratch)}/{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
        with reporting("write", path):
            mounts.check_writable(self.path(scratch), _link)
            try:
                with descriptors.opened(temporary, descriptors.CREATE) as descriptor:
                    write_all(descriptor, 0, memoryview(data))
                    if durable:
                        os.fsync(descriptor)
                return _link(temporary, path)
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(temporary)

    def renew(self, name: str, data: bytes) -> None:
        with reporting("write", self.path(name)):
            os.utime(self.path(name))

    def link(self, name: str, size: int, source: Directory, source_name: str) -> bool:
        if not isinstance(source, PosixDirectory) or source.size(source_name) != size:
            return False
        try:
            os.link(source.path(source_name), self.path(name))
        except OSError:
            return False
        return True

    def rename(self, name: str, new_name: str) -> None:
        with reporting("write", self.path(new_name)):
            os.replace(self.path(name), self.path(new_name))

    def remove(self, name: str) -> None:
        with reporting("remove", self.path(name)):
            _remove(self.path(name))

    def remove_if_empty(self, name: str = "") -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path(name))


def nearest_existing(path: str) -> str:
    """Return a path if anything is there, a broken link too, and otherwise its closest ancestor that exists."""
    path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _status(path: str, follow_links: bool = False) -> os.stat_result | None:
    """Return a path's status, or None if nothing is there. `os.path.exists` would also take a failure for absence."""
    try:
        return os.stat(path) if follow_links else os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _remove(path: str) -> None:
    """Remove a file or a tree. Skip what another process has removed first, and start again if anything is left."""

    def pass_over_gone(_call: object, _path: str, raised: tuple[object, BaseException, object]) -> None:
        if getattr(raised[1], "errno", None) not in (*_GONE, errno.ENOTEMPTY):
            raise raised[1]

    for _ in range(_REMOVALS):
        try:
            if (status := _status(path)) is None:
                return
            if stat.S_ISDIR(status.st_mode):
                shutil.rmtree(path, onerror=pass_over_gone)
            else:
                os.unlink(path)
        except OSError as error:
            if error.errno not in _GONE:
                raise
    if _status(path):
        raise OSError(errno.ENOTEMPTY, "files keep appearing there, or the filesystem's view of it is stale")


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except FileExistsError:
        there = _status(target)  # NFS reports this for a retried call that did succeed
        return there is not None and os.path.samestat(os.stat(source), there)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # Still whole, but two hosts, or two jobs, that do this in the same instant can both think that they won.
        with _taking_turns(os.path.dirname(source)):
            if _status(target):
                return False
            with mounts.needing("link or rename a file", os.path.dirname(target), mounts.UNSUPPORTED):
                os.rename(source, target)
    return True


@contextlib.contextmanager
def _taking_turns(folder: str) -> Iterator[None]:
    """Lock a folder against the other ranks of this host. Go on without the lock if there is none, or it stays held."""
    with descriptors.opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        deadline = time.monotonic() + _LONGEST_TURN
        while time.monotonic() < deadline:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.005)
                continue
            except OSError:
                pass
            break
        yield
