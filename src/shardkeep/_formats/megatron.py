"""Megatron Core's `torch_dist` checkpoints: DCP's files under flat keys, with the common state beside them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from shardkeep._core import keys
from shardkeep._core.boxes import Shape
from shardkeep._errors import CheckpointError, DamageError
from shardkeep._formats.dcp import DcpSource, Range
from shardkeep._formats.native.reader import NativeSource
from shardkeep._formats.torch_save.allow_list import extent
from shardkeep._formats.torch_save.archive_reader import Archive
from shardkeep._formats.torch_save.reader import Grafter
from shardkeep._io.source import Source
from shardkeep._storage.directory import Directory

MARKER = "metadata.json"
_COMMON_FILE, _COMMON_OBJECT = "common.pt", "common_state/shard_0_1"
_INTEGRITY = "integrity.json"
_LARGEST_JSON = 64 << 20

#: Names a manifest's note. It has the "names" under which the common state lies, and its "encoded" copy if that is
#: small: every node has the manifest, so each rank can then read the common state by itself.
NOTE = "megatron"
#: Names the note of a checkpoint that has the loop's state dict as it is nested, and no Megatron shards.
DCP_NOTE = "megatron_dcp"
#: Goes after the name of a common entry if a sharded tensor has that key.
ASIDE = " (common)"


def note_of(source: Source) -> dict[str, Any] | None:
    """The note of a checkpoint that was saved through Megatron's API, in either format."""
    if isinstance(source, MegatronSource):
        return {"names": [key for key in source.tree if key and "/" not in key and key not in source.sharded_keys]}
    return source.manifest.notes.get(NOTE) if isinstance(source, NativeSource) else None


def backend_of(directory: Directory) -> str | None:
    """The backend that `metadata.json` names. Other programs use that file name too."""
    try:
        return str(json.loads(directory.read(MARKER, _LARGEST_JSON) or b"")["sharded_backend"])
    except (ValueError, LookupError, TypeError, RecursionError, DamageError):
        return None


class MegatronSource(DcpSource):
    format = "megatron"

    def __init__(self, directories: Sequence[Directory]) -> None:
        backend = next(filter(None, map(backend_of, directories)), None)
        location = directories[0].location
        if backend is None:
            raise DamageError(
                f"{location} has the files of a Megatron checkpoint, but its {MARKER} is missing or malformed. "
                "Megatron writes that last, so the save may not have finished."
            )
        if backend != "torch_dist":
            raise CheckpointError(
                f"{location} is a Megatron checkpoint in the {backend[:40]} format, which shardkeep does not read. "
                "Load it with Megatron Core 0.15 or older, and save it as torch_dist."
            )
        self._common: Range | None = None
        super().__init__(directories)
        #: The keys of the sharded tensors and objects. All else at the top of the tree is common state.
        self.sharded_keys = frozenset(self.tree) - {keys.ROOT}
        if self._common is None:
            self._common = Range(_COMMON_FILE, 0, self.file(_COMMON_FILE).size)
            self.data_files[_COMMON_FILE] = 0
            self._stored[_COMMON_FILE] = [("", self._common)]
        with self.parsing(self._common.name):
            self._add_common(self.archive(self._common))
        self.find_companions()
        self._hashes: dict[str, str] | None = None

    def _add_common(self, archive: Archive) -> None:
        self.digest.update(archive.pickle())
        common = archive.load()
        common = common if archive.file.name == _COMMON_FILE else self.unwrap(common)
        if not isinstance(common, dict):
            raise ValueError("its common state is not a dict")
        # Sharded data is named by key, not by place, so it can have the name of a container that it was taken out of.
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

    def check(self, name: str) -> None:
        super().check(name)
        hashes = self._hashes = self._read_hashes() if self._hashes is None else self._hashes
        if name == next(iter(self.data_files)):  # once is enough for those that list the others
            for listed in sorted(hashes.keys() - self.data_files.keys()):
                self._check_hash(listed, hashes[listed])
        if name in hashes:
            self._check_hash(name, hashes[name])
            self.checks = f"the structure, and the SHA-256 of each file in {_INTEGRITY}"

    def _read_hashes(self) -> dict[str, str]:
        if not self.holders(_INTEGRITY):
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
