"""What a root holds that looks like a checkpoint, and is not a step under the run's name."""

from __future__ import annotations

import re

from shardkeep import _progress as progress
from shardkeep._errors import CheckpointError
from shardkeep._formats.registry import FORMATS, TRACKER, detect
from shardkeep._runs.naming import Naming, usual_step
from shardkeep._storage.directory import Directory

# Only by the usual words, since `data.pt` or `tokens.bin` beside a new run is no checkpoint.
_WORDS = "step|checkpoint|ckpt|iter|epoch|model|weights|snapshot|last|latest|best|final"
_FILE = re.compile(rf".*\.(ckpt|distcp)\Z|.*({_WORDS}).*\.(pt|pth|bin|safetensors)(\.tar)?\Z", re.IGNORECASE)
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
        below = sorted((each for each in names if usual_step(each) is not None), key=lambda each: usual_step(each) or 0)
        folders = [root.child(name), *map(root.child(name).child, below[-2:])]  # the last may be unfinished
        return bool(names) and any(detect(folder) for folder in folders)
    except CheckpointError:  # such as lost+found
        return usual_step(name) is not None
