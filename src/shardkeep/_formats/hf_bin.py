"""A Hugging Face model in `pytorch_model*.bin` files, with or without their index."""

from __future__ import annotations

import re

from shardkeep._errors import DamageError, some
from shardkeep._formats.hf import NOTE, files_in_index
from shardkeep._formats.torch_save.reader import ArchiveSource, Grafter
from shardkeep._io.source import Conventions
from shardkeep._io.stored_file import FileSet
from shardkeep._mapping.model_config import CONFIG

_NUMBERED = re.compile(r"pytorch_model-[0-9]{5}-of-([0-9]{5})\.bin")


class HfBinSource(ArchiveSource):
    format = "hf-bin"
    conventions = Conventions(torch_optimizers=True, bare_weights=True, drops_ties=True)

    def __init__(self, files: FileSet, listing: str, location: str) -> None:
        super().__init__(files, listing, location)
        listed: dict[str, set[str]] = {listing: set()}
        if listing.endswith(".json"):
            listed = files_in_index(self, listing)
        elif match := _NUMBERED.fullmatch(listing):
            listed = {f"pytorch_model-{n:05d}-of-{match[1]}.bin": set() for n in range(1, int(match[1]) + 1)}
        self.data_files = dict.fromkeys(sorted(listed), 0)
        for name in self.data_files:
            archive, saved = self.parsed(name, identifies=True)
            with self.parsing(name):
                if not isinstance(saved, dict):
                    raise ValueError("it does not hold a dict of weights")
                Grafter(self, archive).add_all(saved)
            if absent := sorted(listed[name] - saved.keys()):
                raise DamageError(f"{self.path(name)} lacks {some(map(repr, absent))}, which {listing} puts there.")
        self._parsed.clear()
        self.find_companions()
        if CONFIG in self.user_files:
            self.notes = {NOTE: True}
