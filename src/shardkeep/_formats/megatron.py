"""Megatron Core's `torch_dist` checkpoints: DCP's files under flat keys, with the common state beside them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from typing import Any

import msgspec

from shardkeep._core import keys
from shardkeep._core.boxes import Shape
from shardkeep._errors import CheckpointError, DamageError, log
from shardkeep._formats import dcp
from shardkeep._formats.conversion import MEGATRON_NOTE, Conversion, add_once, flatten, holds_tensor
from shardkeep._formats.dcp import DcpSource, Range
from shardkeep._formats.registry import TOKENIZER_FOLDER, TRACKER
from shardkeep._formats.torch_save.allow_list import extent
from shardkeep._formats.torch_save.archive_reader import Archive
from shardkeep._formats.torch_save.pickler import ValuePickler
from shardkeep._formats.torch_save.reader import Grafter
from shardkeep._io.block_writes import Part, write_parts
from shardkeep._io.source import Conventions, Visitor
from shardkeep._io.stored_file import FileSet
from shardkeep._mapping import gpt, quantization
from shardkeep._mapping.architecture import unrestored_flags
from shardkeep._mapping.families import OBJECT_KEY
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.model_config import CONFIG, encode_config, read_config
from shardkeep._mapping.streaming import TensorReader
from shardkeep._storage.directory import Directory

MARKER = "metadata.json"
_COMMON_FILE, _COMMON_OBJECT = "common.pt", "common_state/shard_0_1"
_INTEGRITY = "integrity.json"
_LARGEST_JSON = 64 << 20
_MEGATRON_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


#: Names a manifest's note. It has the "names" under which the common state lies, and its "encoded" copy if that is
#: small: every node has the manifest, so each rank can then read the common state by itself.
NOTE = MEGATRON_NOTE
#: Names the note of a checkpoint that has the loop's state dict as it is nested, and no Megatron shards.
DCP_NOTE = "megatron_dcp"
#: Goes after the name of a common entry if a sharded tensor has that key.
ASIDE = " (common)"


class MegatronSource(DcpSource):
    format = "megatron"
    conventions = Conventions(torch_optimizers=True)

    def __init__(self, files: FileSet, listing: str, location: str) -> None:
        self._common: Range | None = None
        super().__init__(files, listing, location)
        sharded = set(self.tree)
        if self._common is None:
            self._common = Range(_COMMON_FILE, 0, self.file(_COMMON_FILE).size)
            self.data_files[_COMMON_FILE] = 0
            self._stored[_COMMON_FILE] = [("", self._common)]
        with self.parsing(self._common.name):
            self._add_common(self.archive(self._common))
        self.notes = {NOTE: {"names": [key for key in self.tree if "/" not in key and key not in sharded]}}
        self.find_companions()
        self._hashes: dict[str, str] | None = None

    def read_metadata(self) -> bytes:
        backend = self._backend()
        if backend is None:
            raise DamageError(
                f"{self.location} has the files of a Megatron checkpoint, but its {MARKER} is missing or malformed. "
                "Megatron writes that last, so the save may not have finished."
            )
        if backend != "torch_dist":
            raise CheckpointError(
                f"{self.location} is a Megatron checkpoint in the {backend[:40]} format, which shardkeep does not "
                "read. Load it with Megatron Core 0.15 or older, and save it as torch_dist."
            )
        return super().read_metadata()

    def _backend(self) -> str | None:
        """Return the backend that `metadata.json` names. Other programs use that file name too."""
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError, DamageError):
            if self.file(MARKER).size <= _LARGEST_JSON:
                return str(json.loads(b"".join(self.contents(MARKER)))["sharded_backend"])
        return None

    def _add_common(self, archive: Archive) -> None:
        self.digest.update(archive.pickle())
        common = archive.load()
        common = common if archive.file.name == _COMMON_FILE else self.unwrap(common)
        if not isinstance(common, dict):
            raise ValueError("its common state is not a dict")
        # Sharded data is named by key, not by path, so it can share a name with the container that it came from.
        clashes = [name for name in common if type(name) is str and keys.component(name) in self.tree]
        Grafter(self, archive).add_all({n + ASIDE if n in clashes else n: value for n, value in common.items()})

    def key_for(self, name: str) -> str:
        return keys.component(name)

    def add_object(self, name: str, stored: Range) -> None:
        if name == _COMMON_OBJECT:
            self._common = stored
        else:
            super().add_object(name, stored)

    def unwrap(self, saved: Any) -> Any:
        return saved[0] if type(saved) is list and len(saved) == 1 else saved

    def true_shape(self, name: str) -> Shape | None:
        shape = (self.metadata.get("mcore_data") or {}).get(name, {}).get("nd_reformulated_orig_global_shape")
        return None if shape is None else extent(shape)

    def check_copy(self, name: str, directory: Directory, visitor: Visitor | None = None) -> None:
        """The hashes, and the files that are not data, may lie in another node's directory than this copy."""
        hashes = self._hashes = self._read_hashes() if self._hashes is None else self._hashes
        super().check_copy(name, directory, visitor)
        if name == next(iter(self.data_files)):
            for listed in sorted(hashes.keys() - self.data_files.keys()):
                self._check_hash(listed, hashes[listed])

    def check(self, name: str) -> None:
        super().check(name)
        if self._hashes and name in self._hashes:
            self._check_hash(name, self._hashes[name])
            self.checks = f"the structure, and the SHA-256 of each file in {_INTEGRITY}"

    def _read_hashes(self) -> dict[str, str]:
        if not self.copies(_INTEGRITY):
            return {}
        with self.parsing(_INTEGRITY):
            listed = json.loads(b"".join(self.contents(_INTEGRITY)))
            return dict(listed["files"]) if listed["algorithm"] == "sha256" else {}

    def _check_hash(self, name: str, expected: str) -> None:
        digest = hashlib.sha256()
        for piece in self.contents(name):
            digest.update(piece)
        if digest.hexdigest() != expected:
            raise DamageError(f"{self.path(name)} is damaged: it does not match its SHA-256 in {_INTEGRITY}.")


def write(job: Conversion) -> None:
    source, files, is_whole = job.source, job.model_files(), job.root == keys.ROOT
    if DCP_NOTE in source.notes and is_whole:
        dcp.write(job)  # which is what `--ckpt-format fsdp_dtensor` and `torch_dcp` read
        _add_tracker(job.directory, job.state.mapping(job.root).get("iteration"))
        return
    top_names = (str(job.state.name(key)) for key in job.state.saved.children(keys.ROOT))
    is_megatron = job.from_megatron or job.has_gpt or any(map(OBJECT_KEY.match, top_names))
    others: dict[str, bytes] = {}
    if not is_megatron and CONFIG in files and "model_type" in read_config(files[CONFIG]):
        saved = job.read(CONFIG)
        tensors, config = quantization.dequantized_model(job.model_tensors(), saved, job.dtype or "bfloat16")
        state = gpt.to_megatron(tensors, config, files[CONFIG], job.dtype, job.reader)
        others = {} if config == saved else {CONFIG: encode_config(config)}
        job.flags = unrestored_flags(state["args"])
    else:
        if not is_megatron and (CONFIG in files or any(name.endswith("embed_tokens.weight") for name in source.tree)):
            log.warning("No config.json gives a model_type, so tensors keep their names and are not mapped to GPT's.")
        state = job.state.mapping(job.root)
    noted = source.notes.get(NOTE, {}).get("names", ()) if is_whole else ()
    _write_state(job.directory, state, job.reader, set(noted), nested_is_common=is_megatron)
    job.add_files({f"{TOKENIZER_FOLDER}/{name}": each for name, each in (files | others).items()})
    _add_tracker(job.directory, state.get("iteration"))


def _write_state(
    directory: Directory, state: dict[Any, Any], reader: TensorReader, noted: set[str], *, nested_is_common: bool
) -> None:
    """Write a state. Top-level tensors and objects become sharded entries, unless `noted` as common state."""
    entries: dict[str, Any] = {}
    common: dict[Any, Any] = {}
    for name, value in state.items():
        if isinstance(name, str) and keys.component(name) in noted:
            own = name.removesuffix(ASIDE)
            common[own if isinstance(state.get(own), MappedTensor) else name] = value
        elif isinstance(name, str) and OBJECT_KEY.match(name):
            add_once(entries, name, [value])
        elif isinstance(value, MappedTensor) or (holds_tensor(value) and not nested_is_common):
            for key, leaf in flatten({name: value}).items():
                add_once(entries if isinstance(leaf, MappedTensor) else common, key, leaf)
        else:
            common[name] = value
    values = ValuePickler(reader)
    pickled = values.archive("Megatron's common state", common)
    notes: dict[str, Any] = {key: {} for key, value in entries.items() if isinstance(value, MappedTensor)}
    dcp.write_entries(directory, entries, values, reader, {"mcore_data": notes})
    values.warn()
    for name, data in (_COMMON_FILE, pickled), (MARKER, msgspec.json.encode(_MEGATRON_BACKENDS)):
        write_parts(directory, name, [Part.of_bytes(data)])


def _add_tracker(directory: Directory, iteration: object) -> None:
    """Let Megatron's `--load` take this checkpoint. Given a directory with no tracker file, it trains from scratch.

    Megatron looks in a subdirectory, which gets a link to each file. A link to the parent would make copiers loop.
    """
    is_resumed = type(iteration) is int and iteration > 0
    folder, names = f"iter_{iteration:07d}" if is_resumed else "release", directory.names()
    directory.make(folder)
    try:
        for name in names:
            os.symlink(f"../{name}", directory.path(f"{folder}/{name}"))
    except OSError as error:
        log.warning(
            "Links cannot be made here (%s). For Megatron's --load, move the files to %s/.", error.strerror, folder
        )
    directory.sync(folder)
    text = str(iteration) if is_resumed else folder
    write_parts(directory, TRACKER, [Part.of_bytes(text.encode())])
