"""For `--quick`: skip a test at the moment that it, or one of its fixtures, would start a process."""

import contextlib
import multiprocessing.process
import os
import subprocess
import traceback
from unittest import mock

import pytest

REASON = "starts a process"
_STARTERS = [(multiprocessing.process.BaseProcess, "start"), (subprocess.Popen, "_execute_child"), (os, "fork")]


def _skipping(start):
    def guarded(*args, **options):
        # Some libraries run a program while they are imported, and an import must not be left half done.
        if not any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)):
            pytest.skip(REASON)
        return start(*args, **options)

    return guarded


@contextlib.contextmanager
def skipping_at_new_processes():
    with contextlib.ExitStack() as stack:
        for owner, name in _STARTERS:
            stack.enter_context(mock.patch.object(owner, name, _skipping(getattr(owner, name))))
        yield
