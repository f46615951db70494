"""A reader's hold on a step, which keeps it from being removed.

The reader writes its hold and then looks for `PRUNING`. The pruner writes `PRUNING` and then looks for holds. So at
least one of them sees the other.
"""

from __future__ import annotations

import contextlib
import errno
import secrets

from shardkeep._errors import CheckpointError
from shardkeep._formats.native import manifest as manifests
from shardkeep._save import liveness
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory

#: In a step's folder from before its manifest is removed until its data is gone.
PRUNING = ".pruning"
_HOLD = ".hold-"


class Hold:
    """A hold on the step in `folder`. It lapses when this process dies."""

    def __init__(self, folder: Directory) -> None:
        self._folder, self._name = folder, _HOLD + secrets.token_hex(8)
        self._renewal: liveness.Renewal | None = None
        #: Why the hold could not be written, if it could not.
        self.failure = ""

    def take(self) -> bool:
        """Try to write the hold, and return False if the step is being pruned."""
        folder, signature = self._folder, liveness.own_signature().encode()
        try:
            folder.publish(self._name, signature, durable=False)
            self._renewal = liveness.Renewal(folder, self._name, signature)
        except CheckpointError as error:
            self.failure = str(error) if manifests.generations(folder.names()) else ""
        return PRUNING not in folder.names()

    def release(self) -> None:
        if self._renewal:
            self._renewal.stop()
            with contextlib.suppress(CheckpointError):
                self._folder.remove_file(self._name)
                self._folder.remove_if_empty()


def is_held(folder: Directory) -> bool:
    for name in folder.names():
        signature = folder.read(name, 4096) if name.startswith(_HOLD) else None
        if signature is not None and not liveness.has_ended(folder, name, signature.decode(errors="replace")):
            return True
    return False


def mark(folder: Directory) -> bool:
    """Say that a step is about to be removed. If a reader holds it, take that back and return False."""
    if is_held(folder):
        return False
    try:
        if not folder.link_target() and folder.kind() == "folder":  # a link's target is not ours
            folder.publish(PRUNING, b"", durable=False)
            folder.sync()  # or after a power loss the step could seem to have lost its manifest
    except CheckpointError as error:
        if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
            raise  # a full disk needs the pruning most
    if is_held(folder):
        folder.remove_file(PRUNING)
        return False
    return True


def unmark(folder: Directory, *, is_gone: bool) -> None:
    """Remove the mark, and from a step that is gone what dead readers have left."""
    for name in folder.names():
        if name == PRUNING or (is_gone and name.startswith((_HOLD, TEMPORARY_PREFIX))):
            folder.remove_file(name)
