"""From what a user gives as a path to the storage behind it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from shardkeep._storage.directory import Directory
from shardkeep._storage.posix import PosixDirectory

StorageOptions = Mapping[str, Any] | None


def directory_at(
    path: str | os.PathLike[str] | Directory, storage_options: StorageOptions = None, timeout: float = 300.0
) -> Directory:
    """Nothing is read yet. `storage_options` and `timeout` are for object stores."""
    return path if isinstance(path, Directory) else PosixDirectory(path)
