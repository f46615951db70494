"""What `convert(overwrite=True)` may remove: one checkpoint's own files, and those that the new one has again."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterator

from shardkeep import _progress as progress
from shardkeep._core import keys
from shardkeep._errors import CheckpointError, ExistsError, some
from shardkeep._formats.hf_writer import WEIGHT_FILE
from shardkeep._formats.native import manifest
from shardkeep._formats.registry import FORMATS, TOKENIZER_FOLDER, TRACKER, Detected, detect
from shardkeep._io.source import Source
from shardkeep._io.stored_file import FileSet
from shardkeep._storage.directory import Directory
from shardkeep._tools.output_directory import UNFINISHED

_MARKERS = {"megatron": (TRACKER, "metadata.json", "integrity.json"), "dcp": (TRACKER,)}
_MOST_NAMED = 5


def files_to_replace(target: Directory, source: Source | None, coming: Collection[str]) -> tuple[str, ...]:
    """Return the files at `target`, or raise if any must stay. `coming` names the new checkpoint's user files."""
    if not target.names():
        return ()
    if source and _holds(target, source):
        raise _refusal(target, "the source is read from there")
    found = detect(target)
    is_unfinished = found is None and target.is_object_store and UNFINISHED in target.names()
    if found is None and not is_unfinished:
        raise _refusal(target, "it is not a checkpoint")
    if target.is_object_store and found and not FORMATS[found.format].has_manifest:
        raise _refusal(target, "in an object store, only a checkpoint in shardkeep's format can be replaced whole")
    if not (target.is_object_store or os.access(target.location, os.W_OK)):
        raise _refusal(target, "it is write-protected")
    own = _own_files(target, found) if found else {UNFINISHED, *filter(WEIGHT_FILE.match, target.names())}
    again = set(map(_plain, coming))
    files, others = [], []
    for name in _walk(target, ""):
        files.append(name)
        if not (name in own or _plain(name) in again or _is_link_within(target, name)):
            others.append(name)
            if len(others) > _MOST_NAMED:
                break
    if others:
        named = some(others[:_MOST_NAMED]) + " and more" * (len(others) > _MOST_NAMED)
        raise _refusal(target, f"beside a checkpoint it holds {named}, which would be lost")
    return tuple(files)


def _refusal(target: Directory, reason: str) -> ExistsError:
    return ExistsError(f"{target.location} is not overwritten: {reason}. Choose another name.")


def _holds(target: Directory, source: Source) -> bool:
    """Whether a directory or a file of `source` lies at or under `target`, by whichever links or mounts."""
    names = ["", *source.data_files, *source.user_files.values()]
    paths = {each.child(name).resolved() for each in source.file_set.directories for name in names}
    above = {ancestor for path in paths for ancestor in keys.lineage(path)}
    if target.is_object_store:
        return target.location in above
    return any(
        os.path.isabs(path) and os.path.exists(path) and os.path.samefile(path, target.location) for path in above
    )


def _own_files(target: Directory, found: Detected) -> set[str]:
    try:
        old = found.open(FileSet([target]), target.location)
    except CheckpointError as error:
        raise _refusal(target, f"its files cannot be told from others. {str(error).rstrip('.')}") from error
    with contextlib.closing(old):
        # Swapped arguments must not cost a run its step. A conversion of a step has its notes too, but seldom its name.
        numbers = [int(digits) for digits in re.findall("[0-9]+", keys.last(target.resolved()))]
        if old.notes.get("step") in numbers or target.parent().size(TRACKER) is not None:
            raise _refusal(target, "it is a step of a run")
        own = {found.listing, *old.data_files, *_MARKERS.get(found.format, ())}
        # In other formats, a config or a tokenizer only lies beside the weights, and the user may have put it there.
        own.update(old.user_files[name] for name in old.records)
        return own | set(map(manifest.file_name, manifest.generations(target.names())))


def _plain(name: str) -> str:
    return name.removeprefix(f"{TOKENIZER_FOLDER}/")


def _walk(directory: Directory, folder: str) -> Iterator[str]:
    for entry in directory.names(folder):
        progress.tick()
        name = keys.join(folder, entry)
        yield from _walk(directory, name) if directory.is_folder(name) else [name]


def _is_link_within(directory: Directory, name: str) -> bool:
    """Whether this is a link to another entry of `directory`, as in the folder that Megatron's --load opens."""
    entry = directory.child(name)
    return entry.link_target() is not None and entry.resolved().startswith(directory.resolved() + "/")
