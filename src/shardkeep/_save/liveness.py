"""Tell whether the process that began a save still runs."""

from __future__ import annotations

import os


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
