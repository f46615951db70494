"""What a process's threads are doing, short enough for an error message."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections import Counter

_DEPTH = 8
_MOST = 6
# A thread whose innermost frame is one of these waits for another thread, which is the one of interest.
_WAITING = {"wait", "_wait_for_tstate_lock", "join", "_serve", "work"}


def describe_threads() -> str:
    """The other threads' stacks. Equal ones are given once, and those that only wait come last."""
    own = threading.get_ident()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    counts: Counter[tuple[bool, str]] = Counter()
    first: dict[tuple[bool, str], str] = {}
    for ident, top in sys._current_frames().items():
        if ident != own:
            frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(top)]
            shown = [each for each in frames if os.path.basename(each[0].co_filename) != "threading.py"][:_DEPTH]
            text = "".join(f'  File "{code.co_filename}", line {line} in {code.co_name}\n' for code, line in shown)
            key = (top.f_code.co_name in _WAITING, text)
            counts[key] += 1
            first.setdefault(key, names.get(ident, str(ident)))
    parts = []
    for key in sorted(counts, key=lambda key: (key[0], counts[key]))[:_MOST]:
        more = f" and {counts[key] - 1} more" if counts[key] > 1 else ""
        parts.append(f"Thread {first[key]}{more} (most recent call first):\n{key[1]}")
    return "".join(parts).rstrip()
