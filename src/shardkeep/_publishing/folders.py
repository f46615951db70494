"""A local Hugging Face folder that follows the versions. Each is built beside it from a copy, and then swapped in."""

from __future__ import annotations

import mmap
import os
import shutil
from collections.abc import Iterator

import msgspec
import torch

from shardkeep import _progress as progress
from shardkeep._core.boxes import whole
from shardkeep._errors import ExistsError, some
from shardkeep._formats import hf_writer
from shardkeep._formats.conversion import Conversion
from shardkeep._io.device_copy import Fence
from shardkeep._io.file_copy import write_small_file
from shardkeep._io.tensor_reads import ReadItem
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._load.patching import Contents, Patching, check_sums
from shardkeep._mapping.transformers_rules import Tensors
from shardkeep._storage.directory import Directory
from shardkeep._storage.posix import reporting

#: Says which version a folder has, and that a subscriber may replace it.
MARKER = "shardkeep-version.json"
_MARKER_LIMIT = 1 << 24


class _Marker(msgspec.Struct):
    version: int
    files: list[str]


def check_replaceable(folder: Directory) -> None:
    if folder.is_object_store:
        raise ExistsError(f"{folder.location} is in a bucket, and pull_folder keeps a local folder.")
    try:
        own = msgspec.json.decode(folder.read(MARKER, _MARKER_LIMIT) or b"", type=_Marker).files
    except msgspec.DecodeError:
        own = []
    if others := sorted(set(folder.names()) - {MARKER, *own}):
        raise ExistsError(
            f"{folder.location} has files that no subscriber put there, and a pull would remove them: {some(others)}. "
            "Move them away, and give those that belong to the model as files=."
        )


def write_folder(job: Conversion, old: Directory, number: int, held: Contents) -> Contents:
    """Fill `job.directory`, and read only the changes to those weights of `old` that are as `held` says."""
    planned = hf_writer.plan_model(job)
    files = planned.weights.items()
    items = [item for name, tensors in files for item in _mapped(old, job.directory, name, tensors)]
    reads = Patching(job.source, items, held, Fence())
    reads.run(Fence())
    check_sums([reads.partials])
    for name in planned.weights:
        with reporting("write", path := job.directory.path(name)), open(path, "rb") as file, progress.waiting():
            os.fsync(file.fileno())
    planned.write(job, [name for name in planned.names if name not in planned.weights])
    write_small_file(job.directory, MARKER, msgspec.json.encode(_Marker(number, sorted(job.directory.names()))))
    check_replaceable(old)  # files may have come meanwhile
    return reads.contents


def _mapped(old: Directory, new: Directory, name: str, tensors: Tensors) -> Iterator[ReadItem]:
    """Create a file of weights, and yield the reads that fill it through a mapping."""
    header, views = hf_writer.lay_out(name, tensors)
    size, at = len(header) + sum(view.nbytes for view in views), len(header)
    with reporting("write", new.path(name)), progress.waiting():
        if old.size(name) == size:
            shutil.copyfile(old.path(name), new.path(name))
        with open(new.path(name), "a+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)  # on a full disk, a write to the mapping would kill the process
            memory = mmap.mmap(file.fileno(), size)
    memory[:at] = header
    for view in (view for view in views if view.numel):
        target = torch.frombuffer(memory, dtype=DTYPES[view.dtype], count=view.numel, offset=at).view(view.shape)
        yield from view.reads(whole(view.shape), target)
        at += view.nbytes
