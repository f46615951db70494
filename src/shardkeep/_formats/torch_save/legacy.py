"""What `torch.save` wrote before torch 1.6: five pickles, and then each storage as its length and its elements."""

from __future__ import annotations

from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._formats.foreign import MAX_METADATA, Unsupported
from shardkeep._formats.torch_save import pickle_parser
from shardkeep._formats.torch_save.allow_list import STORAGES, count
from shardkeep._formats.torch_save.archive_reader import Archive, Member

_FIRST_READ = 64 << 10


class LegacyArchive(Archive):
    def _list(self) -> None:
        at, pickles = 0, []
        for _ in range(5):  # a magic number, a version, the machine, the object, and the names of its storages
            pickles.append((at, *self._pickle_at(at)))
            at += pickles[-1][1]
        if not pickles[2][2].root.get("little_endian", True):
            raise Unsupported("big-endian tensors")
        self._add("data.pkl", *pickles[3][:2])
        sizes = {}
        for _, cls, name, _, length, *views in pickles[3][2].storages:
            if any(views):
                raise Unsupported("views of storages, as torch wrote them before 0.4")
            sizes[name] = count(length) * ITEMSIZE[STORAGES[cls.name]]
        for name in pickles[4][2].root:
            self._add(f"data/{name}", at + 8, sizes[name])
            at += 8 + sizes[name]
        if at > self.size:
            raise ValueError(f"it is cut short: it has {self.size:,} bytes, and needs {at:,}")

    def _add(self, name: str, offset: int, size: int) -> None:
        self._records[name], self._data_offsets[name] = Member(offset, size, 0), offset

    def _pickle_at(self, offset: int) -> tuple[int, pickle_parser.Parsed]:
        """Return a pickle's size and contents. Nothing says where it ends, so read more until it does."""
        size, most = _FIRST_READ, min(self.size - offset, MAX_METADATA)
        while True:
            try:
                parsed = pickle_parser.parse_start(self._read(offset, min(size, most)))
                return parsed.size, parsed
            except pickle_parser.CutShort:
                if size >= most:
                    raise
                size *= 4
