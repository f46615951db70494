"""The entry point, which turns every outcome into an exit status and at most one message."""

from __future__ import annotations

import atexit
import gc
import os
import sys

_INTERRUPTED = 130


def main() -> None:
    # Imports and a large manifest make many objects and no garbage, so the garbage collector would only cost time.
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    try:
        from shardkeep._cli.app import run  # Inside the `try`, a Ctrl-C during the import prints no traceback.

        status = int(run(sys.argv[1:]))
    except KeyboardInterrupt:
        status = _INTERRUPTED
    finally:
        gc.set_threshold(*thresholds)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would flush again at exit, and print a second error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)
