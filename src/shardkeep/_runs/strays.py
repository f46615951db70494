"""What a root holds that looks like a checkpoint, and is not a step under the run's name."""

from __future__ import annotations

import re

from shardkeep import _progress as progress
from shardkeep._errors import CheckpointError
from shardkeep._formats.registry import FORMATS, TRACKER, detect
from shardkeep._runs.naming import Naming, usual_step
from shardkeep._storage.directory import Directory

_FILE = re.compile(r".*\.(ckpt|distcp)\Z|.*(step|checkpoint|ckpt|iter|epoch|model).*\.(pt|pth|bin)\Z", re.IGNORECASE)
_ABOVE_STEPS = ("checkpoint", "checkpoints")
_MOST = 8


def find_strays(root: Directory, naming: Naming, but: str = "") -> list[str]:
    """Return a few such names, the highest steps first. `but` is a location to pass over."""
    if detected := detect(root) if root.names() else None:
        return [f"{detected.listing} ({FORMATS[detected.format].title})"]
    found: list[str] = []
    for name in sorted(root.names(), key=lambda name: -(usual_step(name) or 0)):
        progress.tick()
        if naming.step_of(name) is None and root.path(name) != but and _is_stray(root, name):
            found.append(name)
        if len(found) == _MOST:
            break
    return found


def _is_stray(root: Directory, name: str) -> bool:
    if name == TRACKER or _FILE.match(name):
        return True
    try:
        names = root.names(name)
        if usual_step(name) is not None:
            return bool(names)
        if name in _ABOVE_STEPS and any(usual_step(each) is not None or _FILE.match(each) for each in names):
            return True
        return bool(names) and detect(root.child(name)) is not None
    except CheckpointError:  # such as lost+found
        return usual_step(name) is not None
