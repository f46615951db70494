"""Tell whether the process behind a save or a hold still runs: by looking it up, or by a file that it renews."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time

from shardkeep._comm import clock
from shardkeep._errors import CheckpointError
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory

#: Seconds with no change after which a process that cannot be looked up counts as dead. NFS caches times for 60.
LEASE = 300.0


def _machine() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()}:{os.stat('/proc/self/ns/pid').st_ino}"


def _started(pid: str) -> str | None:
    with open(f"/proc/{pid}/stat") as file:
        fields = file.read().rpartition(")")[2].split()
    return None if fields[0] in "ZX" else fields[19]


def own_signature() -> str:
    """Return text that identifies this process across machines and reboots, or "" where the system cannot say."""
    try:
        return f"{_machine()} {os.getuid()} {os.getpid()} {_started(str(os.getpid()))}"
    except OSError:
        return ""


def is_alive(signature: str) -> bool | None:
    """Return whether a process runs, or None if it is on another machine or may be hidden from this user."""
    try:
        machine, user, pid, started = signature.split()
        if machine != _machine() or not pid.isdecimal():
            return None
    except (OSError, ValueError):
        return None
    try:
        return _started(pid) == started
    except (FileNotFoundError, ProcessLookupError):
        return False if os.getuid() == 0 or user == str(os.getuid()) else None
    except OSError:
        return None


def has_ended(directory: Directory, name: str, signature: str = "") -> bool:
    """Whether a process is dead, or cannot be looked up and has let the file or folder `name` go stale."""
    alive = is_alive(signature)
    return _now(directory) - directory.usage(name)[1] >= LEASE if alive is None else not alive


def _now(directory: Directory) -> float:
    """Return the time by the storage's clock, which stamps the files and may differ from this host's."""
    name = TEMPORARY_PREFIX + secrets.token_hex(8)
    try:
        directory.publish(name, b"", durable=False)
        now = directory.modified(name)
        directory.remove_file(name)
    except CheckpointError:  # the disk may be full
        return time.time()
    return now


class Renewal:
    """Renews a file on a thread, until `stop`."""

    def __init__(self, directory: Directory, name: str, data: bytes) -> None:
        stopped = threading.Event()
        self.stop = stopped.set

        def renew() -> None:
            while not clock.wait(stopped, LEASE / 10):
                with contextlib.suppress(CheckpointError):
                    directory.renew(name, data)

        threading.Thread(target=renew, name="shardkeep-renewal", daemon=True).start()
