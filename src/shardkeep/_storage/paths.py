"""Turn a user's path or URL into a `Directory`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from shardkeep._errors import CheckpointError
from shardkeep._storage.bucket import SCHEMES, bucket_for
from shardkeep._storage.directory import Directory
from shardkeep._storage.objects import ObjectDirectory
from shardkeep._storage.posix import PosixDirectory

Path = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None


def directory_at(
    path: str | os.PathLike[str] | Directory, storage_options: StorageOptions = None, timeout: float = 300.0
) -> Directory:
    """Return the directory at a path or URL, without reading it. `storage_options` and `timeout` are for URLs."""
    if isinstance(path, Directory):
        return path
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    scheme, is_url, rest = text.partition(":/") if isinstance(text, str) else ("", "", "")
    if not is_url or (scheme := scheme.lower()) not in SCHEMES:
        return PosixDirectory(path)
    if not rest.startswith("/"):
        raise CheckpointError(f"This path starts with {scheme}:/ and not {scheme}://. Give a URL as a str, not a Path.")
    bucket, _, prefix = rest[1:].partition("/")
    # The URL is not quoted, since what is wrong with it may be a secret.
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or "?" in prefix:
        raise CheckpointError(
            f"A URL is {scheme}://bucket/prefix, with no credentials, port or query. Those go in storage_options or "
            "the environment."
        )
    parts = [part for part in prefix.split("/") if part]
    if {".", ".."} & set(parts) or not prefix.isprintable():
        raise CheckpointError(f"{text!r} has a part that is '.' or '..', or a character that no key can hold.")
    return ObjectDirectory(bucket_for(scheme, bucket, storage_options, timeout), "/".join(parts))
