"""Faults at the storage interface: errors, short writes, kills and power loss, at any call.

A *storage call* is a call of the operating system on a path under some root, by any thread of this process. To try a
fault at every one, count them first:

    with counting(root) as calls:
        work()
    for step in range(len(calls)):
        with injecting(other_root, step, fail(errno.EIO)):
            work()

For power loss, and for the death of all ranks at once, one run is enough: see `Journal`.
"""

import builtins
import contextlib
import errno
import fcntl
import itertools
import os
import pickle
import signal
import stat
import threading
from pathlib import Path
from typing import NamedTuple

_CHANGES = ("create", "pwrite", "ftruncate", "fsync", "mkdir", "rmdir", "link", "unlink", "rename", "replace")
_LOOKS = ("open", "stat", "lstat", "listdir", "scandir", "preadv")


class StorageCall(NamedTuple):
    name: str  # of the function in `os`, or "create" for an `open` that makes a file
    path: str  # for a link or a rename, the new one
    args: tuple

    @property
    def changes(self):
        return self.name in _CHANGES


@contextlib.contextmanager
def intercepting(root, hook, also=()):
    """Have `hook(call, proceed)` stand in for each storage call. `proceed()` makes it, or `proceed(*other_args)`.

    `also` names more functions of `os`, such as "close".
    """
    root, inside = os.path.realpath(root), threading.local()

    def wrap(name, real):
        def wrapper(*args, **options):
            if getattr(inside, "hook", False) or not args:
                return real(*args, **options)
            path = _path_of(args[name in ("link", "rename", "replace")], options.get("dir_fd"))
            if not f"{path}/".startswith(f"{root}/"):
                return real(*args, **options)
            creates = name == "open" and len(args) > 1 and isinstance(args[1], int) and args[1] & os.O_CREAT
            inside.hook = True
            try:
                call = StorageCall("create" if creates else name, path, args)
                return hook(call, lambda *other: real(*(other or args), **options))
            finally:
                inside.hook = False

        return wrapper

    places = [(os, name) for name in (*_CHANGES[1:], *_LOOKS, *also)] + [(builtins, "open")]
    originals = [(module, name, getattr(module, name)) for module, name in places]
    for module, name, real in originals:
        setattr(module, name, wrap(name, real))
    try:
        yield
    finally:
        for module, name, real in originals:
            setattr(module, name, real)


def _path_of(target, folder=None):
    if isinstance(target, int):
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/self/fd/{target}")
        return ""
    return os.path.abspath(os.path.join("" if folder is None else _path_of(folder), os.fsdecode(target)))


@contextlib.contextmanager
def counting(root):
    """Gives the list that the storage calls are added to."""
    calls = []

    def hook(call, proceed):
        calls.append(call._replace(args=()))
        return proceed()

    with intercepting(root, hook):
        yield calls


@contextlib.contextmanager
def injecting(root, step, fault, *, among=lambda call: True, lasting=False):
    """Have `fault` stand in for call number `step` of those that `among` picks, and if `lasting` for all later ones.

    Gives the list of the calls that it has hit. With `step=None` it hits none.
    """
    numbers, hit = itertools.count(), []

    def hook(call, proceed):
        if among(call) and (next(numbers) == step or (lasting and hit)):
            hit.append(call._replace(args=()))
            return fault(call, proceed)
        return proceed()

    with intercepting(root, hook):
        yield hit


def fail(code, *, done=False):
    """An error. With `done` the call takes effect first, as when a network filesystem loses the answer."""

    def fault(call, proceed):
        if done:
            result = proceed()
            if call.name in ("open", "create") and isinstance(result, int):
                os.close(result)
        raise OSError(code, os.strerror(code))

    return fault


def short_write(call, proceed):
    """Take half of a write. Direct I/O takes whole pages."""
    if call.name != "pwrite":
        return proceed()
    descriptor, data, offset = call.args
    half = (len(data) + 1) // 2
    return proceed(descriptor, data[: half - half % 4096 or half], offset)


def kill(call, proceed):
    """SIGKILL before the call, or half-way through a write."""
    if call.name == "pwrite":
        short_write(call, proceed)
    os.kill(os.getpid(), signal.SIGKILL)


class Halted(BaseException):
    """Raised by `halt`."""


def halt(call, proceed):
    """With `lasting`, a death as storage sees it: no later call takes effect, but the process lives for the next case.

    The other ranks learn of it at once, and not after their timeout.
    """
    if threading.current_thread().name == "shardkeep-clean-up":
        raise OSError(errno.EIO, "halted")  # nobody is there to catch `Halted`
    raise Halted


class Journal:
    """Records a tree after every change that any process makes to it, and gives what a crash at each would leave.

    What `root` holds now counts as durable. A journal can be sent to ranks. It is for small files.
    """

    def __init__(self, root):
        self.root, self._file = Path(root), Path(f"{root}.journal")
        self._top, self._open = os.stat(root).st_ino, {}
        self._file.write_bytes(pickle.dumps(("start", None, self._scan())))

    def __getstate__(self):
        return vars(self) | {"_open": {}}

    def __del__(self):
        for descriptor in self._open.values():
            os.close(descriptor)

    def _scan(self):
        """The contents of each inode: bytes, or for a directory the inode of each name."""
        inodes, pins = {}, Path(f"{self.root}.pins")
        pins.mkdir(exist_ok=True)

        def visit(path):
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                if status.st_ino not in self._open:  # a descriptor keeps the inode's number from being reused
                    self._open[status.st_ino] = os.open(path, getattr(os, "O_PATH", 0o10000000))  # conda lacks it
                inodes[status.st_ino] = {name: visit(path / name) for name in os.listdir(path)}
            else:
                with contextlib.suppress(FileExistsError):  # so does a second link
                    os.link(path, pins / str(status.st_ino))
                inodes[status.st_ino] = path.read_bytes()
            return status.st_ino

        visit(self.root)
        return inodes

    def recording(self):
        def hook(call, proceed):
            if not call.changes:
                return proceed()
            with open(self._file, "ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                result = proceed()
                synced = os.fstat(call.args[0]).st_ino if call.name == "fsync" else None
                file.write(pickle.dumps((f"{call.name} {call.path}", synced, self._scan())))
            return result

        return intercepting(self.root, hook)

    def note(self, label):
        """Add a step of that name, such as "returned"."""
        with open(self._file, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(pickle.dumps((label, None, self._scan())))

    def crashes(self):
        """For each step: its label, and the trees that a crash after it may leave, by the kind of crash.

        A tree maps relative paths to bytes, or to None for a directory. The kinds are "kill", which loses nothing, and
        power losses that keep what was synced, and of the rest: nothing; names but no contents; only removals; or the
        names in one directory.
        """
        durable = None
        with open(self._file, "rb") as file:
            while file.peek(1):
                label, synced, live = pickle.load(file)
                durable = durable or dict(live)
                for inode, content in live.items():
                    if inode == synced or inode not in durable:
                        durable[inode] = content if inode == synced else type(content)()
                folders = {inode: names for inode, names in live.items() if isinstance(names, dict)}
                removals = {inode: dict(names.items() & durable[inode].items()) for inode, names in folders.items()}
                kept = {"kill": live, "synced": {}, "names": folders, "removals": removals}
                kept |= {f"names in {inode}": {inode: names} for inode, names in folders.items()}
                yield label, {kind: dict(_walk(durable | extra, self._top)) for kind, extra in kept.items()}


def _walk(inodes, folder, prefix=""):
    for name, inode in sorted(inodes[folder].items()):
        is_folder = isinstance(inodes[inode], dict)
        yield prefix + name, None if is_folder else inodes[inode]
        if is_folder:
            yield from _walk(inodes, inode, f"{prefix}{name}/")


def tree_of(root):
    """What a directory holds, in the form that `Journal.crashes` gives."""
    paths = sorted(Path(root).rglob("*"))
    return {str(path.relative_to(root)): None if path.is_dir() else path.read_bytes() for path in paths}


def plant(tree, root):
    """Create a directory that holds `tree`."""
    root.mkdir(parents=True)
    for name, content in tree.items():
        (root / name).mkdir() if content is None else (root / name).write_bytes(content)
    return root
