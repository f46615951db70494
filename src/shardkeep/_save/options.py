"""The options of a save."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from shardkeep._errors import check_count
from shardkeep._save.incremental import SavedFiles
from shardkeep._save.user_files import UserFiles
from shardkeep._storage.directory import Directory


@dataclass
class SaveOptions:
    directory: Directory
    overwrite: bool = False
    files: UserFiles = field(default_factory=UserFiles)
    replicas: int = 1
    check_replicas: bool = True
    notes: dict[str, Any] = field(default_factory=dict)
    #: What this rank wrote in its last save, if unchanged tensors are to be linked from there.
    earlier: SavedFiles | None = None
    #: A time that the commit must come after, even if the clock has been set back.
    not_before: float = 0.0
    #: Whether NaN or Inf in weights or optimizer state fails the save.
    check_finite: bool = False
    #: Whether a Checkpointer judges this save by its marker, which must then precede all data and be renewed.
    is_step: bool = False
    #: Whether the directory may hold valid files of this very save. They stay, also after a failure.
    resume: bool = False
    #: The seconds that a failed save waits for its files to be removed, in place of the short default.
    clean_up_timeout: float | None = None

    def __post_init__(self) -> None:
        check_count("replicas", self.replicas)
