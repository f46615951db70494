"""`convert`: choose what goes to the target format, and write it."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch

from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective
from shardkeep._core import keys
from shardkeep._errors import CheckpointError, log, size
from shardkeep._formats.conversion import Conversion
from shardkeep._formats.foreign import local_files
from shardkeep._formats.registry import FORMATS, Paths, open_source, resolve
from shardkeep._io.source import Source
from shardkeep._mapping.mapped_tensors import FLOATS
from shardkeep._mapping.model_config import CONFIG
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import ConvertedPayload
from shardkeep._save.pipeline import Save
from shardkeep._save.user_files import UserFiles
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import Path, StorageOptions, directory_at
from shardkeep._tools.output_directory import check_free, staged
from shardkeep._tools.replacing import files_to_replace

Format = Literal["shardkeep", "dcp", "megatron", "hf", "peft"]

_SIZE = re.compile(r"\s*([0-9]{1,30}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*\Z", re.IGNORECASE)
DEFAULT_SHARD_SIZE = 5 * 10**9

_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


@dataclass(frozen=True)
class ConvertReport:
    """What a conversion wrote.

    Attributes:
        path: The new checkpoint's directory.
        tensors: The number of tensors written.
        bytes: Their size.
        flags: For a Hugging Face model that became a Megatron one, the flags that its training script needs beside
            `--use-checkpoint-args`, which does not restore them.
        replaced: The files of the checkpoint that `overwrite` removed, or in a dry run would remove.
    """

    path: str
    tensors: int
    bytes: int
    flags: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()


def convert(
    src: Paths,
    dst: Path,
    *,
    to: Format,
    key: str | None = None,
    drop: str | Iterable[str] = (),
    dtype: torch.dtype | str | None = None,
    files: Mapping[str, Path] | Path | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> ConvertReport:
    """Write a checkpoint in another format. Runs in this process alone, in little memory whatever the model's size.

    A Megatron GPT becomes a Hugging Face model with `to="hf"`, and such a model becomes one with `to="megatron"`.

    Args:
        src: A checkpoint of any format that `read` takes, or a list of the directories of all nodes.
        dst: A directory that is absent or empty. It appears whole or not at all. "dcp" and "megatron" cannot be written
            to an object store.
        to: "shardkeep", "dcp", "megatron", "hf" or "peft".
        key: The subtree to convert, or a prefix inside a module. By default all, but "model" for a Hugging Face model
            in a larger state.
        drop: Glob patterns of saved keys that are left out.
        dtype: The type that floating-point tensors are cast to, such as "bfloat16".
        files: A config, a tokenizer or other files that the checkpoint lacks: a folder, or a dict from names to paths.
        max_shard_size: For "hf", the most bytes of tensors in a file: a count, or such as "2GiB". By default "5GB".
        overwrite: Replace a checkpoint at `dst`, once the new one is whole. It is an error if `dst` holds the source
            or any other file, or is a step of a Checkpointer's or Megatron's run.
        dry_run: Check `dst`, and report the files that would be replaced. Nothing is written or removed.
        storage_options: Settings for an object store, beyond those in the environment.
    """
    options: dict[str, Any] = {"key": key, "drop": drop, "dtype": dtype, "files": files, "dry_run": dry_run}
    options |= {"max_shard_size": max_shard_size, "overwrite": overwrite, "storage_options": storage_options}
    return convert_source(partial(open_source, src, storage_options), str(src), dst, to=to, **options)


def convert_source(
    open_it: Callable[[], Source],
    src: str,
    dst: Path,
    *,
    to: Format,
    key: str | None = None,
    drop: str | Iterable[str] = (),
    dtype: torch.dtype | str | None = None,
    files: Mapping[str, Path] | Path | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> ConvertReport:
    """`convert`, for any source. `src` names that in messages."""
    since = time.monotonic()
    writer = FORMATS[to].writer if to in get_args(Format) else None
    if writer is None:
        raise CheckpointError(f"The format to convert to is one of {', '.join(get_args(Format))}, not {to!r}.")
    if key is not None and not isinstance(key, str):
        raise CheckpointError(f"key names a subtree, such as 'model', and cannot be {key!r}.")
    if max_shard_size is not None and not FORMATS[to].takes_shard_size:
        raise CheckpointError(f"A largest shard size applies to the format 'hf', and not to {to!r}.")
    shard_size = DEFAULT_SHARD_SIZE if max_shard_size is None else parse_size(max_shard_size)
    cast, target = dtype_name(dtype), directory_at(dst, storage_options)
    patterns = keys.as_globs(drop, "drop")
    if target.is_object_store and not (FORMATS[to].has_manifest or FORMATS[to].fits_buckets):
        raise CheckpointError(
            f"The format {to!r} can only be written to a filesystem, and {target.location} is not on one. "
            "Convert to a local directory, and upload that."
        )

    def replaceable() -> tuple[str, ...]:
        if not overwrite:
            return ()
        makes_config = to == "hf" and Conversion(source, target, key, cast, shard_size).has_gpt
        return files_to_replace(target, source, [*source.user_files, *given, *[CONFIG] * makes_config])

    def write(directory: Directory) -> ConvertReport:
        job = Conversion(source, directory, key, cast, shard_size, given, patterns)
        if converted := resolve(writer)(job):
            options = SaveOptions(directory, files=UserFiles(job.files), clean_up_timeout=DEFAULT_TIMEOUT)
            options.overwrite = bool(replaced)  # in an object store, the commit itself replaces the old save
            with Save(inner := Collective("convert", DEFAULT_TIMEOUT)) as saving, inner:
                saving.run(ConvertedPayload(converted, target.label), options)
        removed = replaceable() if replaced and directory is not target else replaced  # files may have come since
        return ConvertReport(target.location, job.reader.tensors, job.reader.total, job.flags, removed)

    # The directory is renamed or removed on this thread, so that it happens after Ctrl-C too.
    with Collective("convert", DEFAULT_TIMEOUT) as call, contextlib.ExitStack() as stack:
        call.run(lambda: check_free(target, overwrite), f"examining {target.location}")
        given = UserFiles(call.run(lambda: local_files(files), "reading files=")).bring_to_first(call, target)
        source = call.run(open_it, f"opening {src}")
        stack.callback(source.close)
        replaced = call.run(replaceable, f"examining {target.location}")
        if dry_run:
            return ConvertReport(target.location, 0, 0, replaced=replaced)
        commits_itself = target.is_object_store and FORMATS[to].has_manifest
        directory = target if commits_itself else stack.enter_context(staged(target, bool(replaced)))
        report = call.run(lambda: write(directory), f"converting {src}")
    log.info("Converted %s to %s: %s in %.2f s.", src, report.path, size(report.bytes), time.monotonic() - since)
    return report


def parse_size(given: object) -> int:
    count = given if type(given) is int else 0
    if isinstance(given, str) and (match := _SIZE.match(given)):
        power = " kmgt".index((match[2] or " ").lower())
        count = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if count < 1:
        raise CheckpointError(
            f"The largest shard's size is a count of bytes, or such as '5GB' or '2GiB', not {given!r}."
        )
    return count


def dtype_name(dtype: object) -> str | None:
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    if dtype is not None and name not in FLOATS:
        raise CheckpointError(f"The dtype to convert to is one of {', '.join(FLOATS)}, not {dtype!r}.")
    return None if dtype is None else name
