"""Make a program that ends with a failure that it never saw exit with status 1, as if it had been raised.

Python lets no `atexit` function read or set the status, and `os._exit` would skip the other such functions and lose
what open files have buffered. So the status is set by an exit handler of the C library, which runs after Python ends.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os

from shardkeep._errors import log, some

#: What has failed and has not been raised to the program, or has not ended, by the object that knows of it.
unseen: dict[object, str] = {}

os.register_at_fork(after_in_child=unseen.clear)


class _Exit:
    """Sets the status when it is freed. `atexit` frees its functions after it has run all, which may wait or save."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if unseen:
            log.error("The program ends with a failure that it never waited for: %s.", some(unseen.values(), 3))
            libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
            for name, argument in (("_exit", 1), ("fflush", 0)):  # the last runs first
                libc["__cxa_atexit"](libc[name], pointer(argument), None)


@functools.cache
def watch() -> None:
    """Arrange the check at exit."""
    atexit.register(_Exit())
