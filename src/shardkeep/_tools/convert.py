"""`convert`: choose what goes to the target format, and write it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective
from shardkeep._core import keys
from shardkeep._core.tree import Branch, Tensor, Tree
from shardkeep._errors import CheckpointError, StateError, log, some
from shardkeep._formats import dcp_writer, hf_writer
from shardkeep._formats.conversion import LazyState, flatten
from shardkeep._formats.megatron import DCP_NOTE, note_of
from shardkeep._formats.native import writer
from shardkeep._formats.native.reader import NativeSource
from shardkeep._formats.opening import Path, Paths, open_source
from shardkeep._mapping import gpt
from shardkeep._mapping.architecture import is_plain_utf8, unrestored_flags
from shardkeep._mapping.families import EMBEDDING, HEAD
from shardkeep._mapping.mapped_tensors import FLOATS, MappedTensor, Reader
from shardkeep._mapping.model_config import read_config
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import StorageOptions, directory_at
from shardkeep._storage.posix import PosixDirectory
from shardkeep._tools.output_directory import Extras, check_free, staged, write_extra

Format = Literal["shardkeep", "dcp", "megatron", "hf"]

_CONFIG = "config.json"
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
    """

    path: str
    tensors: int
    bytes: int
    flags: tuple[str, ...] = ()


def convert(
    src: Paths,
    dst: Path,
    *,
    to: Format,
    key: str | None = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    storage_options: StorageOptions = None,
) -> ConvertReport:
    """Write a checkpoint in another format. Runs in this process alone, in little memory whatever the model's size.

    A Megatron GPT becomes a Hugging Face model with `to="hf"`, and such a model becomes one with `to="megatron"`.

    Args:
        src: A checkpoint of any format that `read` takes, or a list of the directories of all nodes.
        dst: A directory that is absent or empty. It appears whole or not at all. Only shardkeep's own format can be
            written to an object store.
        to: "shardkeep", "dcp", "megatron" or "hf".
        key: The subtree to convert. By default all, but "model" for a Hugging Face model in a larger state.
        dtype: The type that floating-point tensors are cast to, such as "bfloat16".
        max_shard_size: For "hf", the most bytes of tensors in a file: a count, or such as "2GiB". By default "5GB".
        storage_options: Settings for an object store, beyond those in the environment.
    """
    if to not in get_args(Format):
        raise CheckpointError(f"The format to convert to is one of {', '.join(get_args(Format))}, not {to!r}.")
    if key is not None and not isinstance(key, str):
        raise CheckpointError(f"key names a subtree, such as 'model', and cannot be {key!r}.")
    if max_shard_size is not None and to != "hf":
        raise CheckpointError(f"A largest shard size applies to the format 'hf', and not to {to!r}.")
    shard_size = hf_writer.DEFAULT_SHARD_SIZE if max_shard_size is None else hf_writer.parse_size(max_shard_size)
    cast, target = _dtype_name(dtype), directory_at(dst, storage_options)
    if to != "shardkeep" and not isinstance(target, PosixDirectory):
        raise CheckpointError(
            f"The format {to!r} can only be written to a filesystem, and {target.location} is not on one. "
            "Convert to a local directory, and upload that."
        )

    def write(directory: Directory) -> ConvertReport:
        contents, reader = LazyState(source, cast), Reader(source)
        job = _Job(directory, contents, reader, dict(source.files), note_of(source) is not None)
        if to == "shardkeep":
            writer.write(directory, target.location, contents, contents.find(key), job.files, reader)
        elif to == "dcp":
            job.dcp(key)
        elif to == "megatron":
            job.megatron(key)
        else:
            job.hf(key, cast, shard_size)
        return ConvertReport(target.location, reader.tensors, reader.total, job.flags)

    # The directory is renamed or removed on this thread, so that it happens after Ctrl-C too.
    with Collective("convert", DEFAULT_TIMEOUT) as call, contextlib.ExitStack() as stack:
        call.run(lambda: check_free(target), f"examining {target.location}")
        source = call.run(lambda: open_source(src, storage_options), f"opening {src}")
        stack.callback(source.close)
        directory = stack.enter_context(staged(target)) if isinstance(target, PosixDirectory) else target
        return call.run(lambda: write(directory), f"converting {src}")


def _dtype_name(dtype: object) -> str | None:
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    if dtype is not None and name not in FLOATS:
        raise CheckpointError(f"The dtype to convert to is one of {', '.join(FLOATS)}, not {dtype!r}.")
    return None if dtype is None else name


@dataclass
class _Job:
    directory: Directory
    contents: LazyState
    reader: Reader
    files: dict[str, str]
    from_megatron: bool
    flags: tuple[str, ...] = ()

    @property
    def _tree(self) -> Tree:
        return self.reader.source.tree

    def dcp(self, key: str | None) -> None:
        dcp_writer.write_dcp(self.directory, self.contents.mapping(self.contents.find(key)), self.reader)
        self._add_files(self.files)

    def megatron(self, key: str | None) -> None:
        files, root, source = _without_folder(self.files), self.contents.find(key), self.reader.source
        if isinstance(source, NativeSource) and DCP_NOTE in source.manifest.notes and root == keys.ROOT:
            self.dcp(key)  # which is what `--ckpt-format fsdp_dtensor` and `torch_dcp` read
            dcp_writer.add_tracker(self.directory, self.contents.mapping(root).get("iteration"), self.reader)
            return
        is_megatron = (
            self.from_megatron or self._has_gpt(root) or any(map(dcp_writer.OBJECT_KEY.match, self._top_names()))
        )
        if not is_megatron and _CONFIG in files and "model_type" in read_config(files[_CONFIG]):
            state = gpt.to_megatron(self._tensors(self._model_key(key)), files[_CONFIG], self.reader)
            self.flags = unrestored_flags(state["args"])
        else:
            if not is_megatron and (
                _CONFIG in files or any(name.endswith("embed_tokens.weight") for name in self._tree)
            ):
                log.warning(
                    "No config.json gives a model_type, so tensors keep their names and are not mapped to GPT's."
                )
            state = self.contents.mapping(root)
        noted = (note_of(self.reader.source) or {}).get("names", ()) if root == keys.ROOT else ()
        dcp_writer.write_megatron(self.directory, state, self.reader, set(noted), nested_is_common=is_megatron)
        self._add_files({f"tokenizer/{name}": path for name, path in files.items()})
        dcp_writer.add_tracker(self.directory, state.get("iteration"), self.reader)

    def hf(self, key: str | None, dtype: str | None, shard_size: int) -> None:
        files, root = _without_folder(self.files), self.contents.find(key)
        saved = read_config(files[_CONFIG]) if _CONFIG in files else {}
        if self._has_gpt(root):
            tensors, config = gpt.to_hf(self.contents.mapping(root), files)
            dtype = next(iter(tensors.values())).dtype
        else:
            if self.from_megatron:
                log.warning("This Megatron checkpoint has no %r, so its tensors keep their names.", EMBEDDING.megatron)
            tensors, config = self._tensors(self._model_key(key)), saved
            (head,) = HEAD.parts
            names_of_head = sum(view is tensors.get(head) for view in tensors.values())
            if config and config.get("tie_word_embeddings", True) and names_of_head > 1:
                del tensors[head]
        if dtype and config:
            names = [name for name in ("dtype", "torch_dtype") if name in config] or ["dtype", "torch_dtype"]
            config = config | dict.fromkeys(names, dtype)
        hf_writer.write(self.directory, tensors, shard_size, self.reader)
        extras: dict[str, str | bytes] = {n: path for n, path in files.items() if not hf_writer.WEIGHT_FILE.match(n)}
        if config != saved or (_CONFIG in files and not is_plain_utf8(files[_CONFIG])):
            extras[_CONFIG] = hf_writer.as_json(config)
        self._add_files(extras)

    def _has_gpt(self, root: str) -> bool:
        return keys.join(root, EMBEDDING.megatron) in self._tree

    def _top_names(self) -> list[str]:
        return [str(self.contents.name(key)) for key in self.contents.saved.children(keys.ROOT)]

    def _model_key(self, key: str | None) -> str:
        """A state of nothing but a model's tensors has no container for them."""
        if key is not None:
            return self.contents.find(key)
        if isinstance(self._tree.get("model"), Branch):
            return "model"
        tops = {top: self._tree[top] for top in self.contents.saved.children(keys.ROOT)}
        containers = [repr(top) for top, node in tops.items() if isinstance(node, Branch)]
        if containers and not self.from_megatron and not any(isinstance(node, Tensor) for node in tops.values()):
            raise StateError(
                f"{self.reader.source.location} has no 'model'. Give one of these keys: {some(containers)}."
            )
        return keys.ROOT

    def _tensors(self, root: str) -> dict[str, MappedTensor]:
        flat: dict[str, Any] = flatten(self.contents.mapping(root))
        tensors = {name: value for name, value in flat.items() if isinstance(value, MappedTensor)}
        if not tensors:
            raise StateError(f"There is no tensor in {keys.show(root)}.")
        if others := [repr(name) for name, value in flat.items() if name not in tensors and value is not None]:
            log.warning("These entries are not tensors, and are left out: %s.", some(others))
        return tensors

    def _add_files(self, extras: Extras) -> None:
        for name, contents in extras.items():
            if self.directory.size(name) is not None:
                raise StateError(f"The saved file {name!r} has a name that this format needs for itself.")
            write_extra(self.directory, name, contents)


def _without_folder(files: Mapping[str, str]) -> dict[str, str]:
    """Megatron keeps a tokenizer in `tokenizer/`, and Hugging Face beside the weights."""
    moved = {name.removeprefix("tokenizer/"): path for name, path in files.items()}
    return moved if len(moved) == len(files) else dict(files)
