"""A checkpoint that holds some chunks only as their changes from its base, which may be such a checkpoint too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import xxhash

from shardkeep._core.boxes import Box, whole
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._core.tree import Tensor
from shardkeep._errors import DamageError
from shardkeep._formats.native import delta_blocks, discovery
from shardkeep._formats.native.manifest import DELTA, Manifest, base_of
from shardkeep._formats.native.reader import NativeSource
from shardkeep._io.block_reads import BlockRange, fetch, merge, run_reads, whole_chunk
from shardkeep._io.buffer_pool import REQUEST, borrowed_buffer
from shardkeep._io.computed import computed_chunk
from shardkeep._io.source import Chunk, Visitor
from shardkeep._io.stored_file import FileSet, read_exactly
from shardkeep._lazy import cached_property
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import directory_at


class Stored(NamedTuple):
    """A chunk of a tensor, as every checkpoint of a chain names it."""

    key: str
    dtype: str
    rank: int
    box: Box

    @property
    def name(self) -> str:
        return f"{self.key}{self.box}"

    @property
    def width(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def size(self) -> int:
        return self.box.numel * self.width


class Changes(NamedTuple):
    """The entry that has the changes to a chunk, in the checkpoint at `location`."""

    location: str
    entry: Chunk


class DeltaSource(NativeSource):
    """The bases are opened when they are first needed, so a reader that has one in memory can do without its files."""

    has_hashes = False  # in the sense that its files' hashes are not those of the tensors
    shares_files = False
    checks = "every byte, and every tensor that the changes give, against its hash"

    def __init__(self, manifest: Manifest, files: FileSet, location: str = "") -> None:
        super().__init__(manifest, files, location)
        self.base_id, self._base_name = base_of(manifest)
        self._later = {self.save_id}

    @cached_property
    def base(self) -> NativeSource:
        own = self.file_set.directories[0]
        own = directory_at(own.resolved()) if own.link_target() else own  # such as a link named "latest"
        seen = discovery.look(directory := own.parent().child(self._base_name))
        if not seen.manifest or seen.manifest.save_id != self.base_id or self.base_id in self._later:
            fault = seen.summary.damage or ("It is another checkpoint now." if seen.manifest else "It is not there.")
            raise DamageError(f"{self.location} holds only the changes from {directory.location}. {fault}")
        if DELTA not in seen.manifest.required_features:
            return NativeSource(seen.manifest, FileSet([directory]))
        base = DeltaSource(seen.manifest, FileSet([directory]))
        base._later |= self._later
        return base

    def chain(self, held: str = "") -> Iterator[NativeSource]:
        """Yield this checkpoint and its bases, up to a full one or to the one whose base has the save id `held`."""
        source: NativeSource = self
        yield source
        while isinstance(source, DeltaSource) and source.base_id != held:
            yield (source := source.base)

    def stored(self, key: str, node: Tensor, box: Box) -> list[Stored]:
        key, node = self._resolve(key, node)
        return [Stored(key, node.dtype, rank, part) for rank, part, _, _ in self._parts(key, node, box)]

    def changes(self, stored: Stored, held: str = "") -> tuple[list[Changes], NativeSource | None]:
        """Return the changes to a chunk, oldest first, and the checkpoint that has it whole: None if that is `held`."""
        found: list[Changes] = []
        for source in self.chain(held):
            entry = source.find_entry(stored.rank, stored.name + DELTA, stored.box)
            if not isinstance(source, DeltaSource) or entry is None:
                return found[::-1], source
            if stored.width not in delta_blocks.WIDTHS or source.manifest.block_size != self.manifest.block_size:
                raise DamageError(f"{source.location} is damaged: {stored.name!r} cannot be stored as changes.")
            found.append(Changes(source.location, entry))
        return found[::-1], None

    def look_up(self, boxes: Sequence[tuple[str, Tensor, Box]], held: str = "") -> None:
        ranks = {each.rank for box in boxes for each in self.stored(*box)}
        for source in self.chain(held) if ranks else ():
            source.read_headers(ranks)

    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        chunks = []
        for stored in self.stored(key, node, box):
            changes, source = self.changes(stored)
            assert source is not None
            chunk = source.sized_entry(stored.rank, stored.name, stored.box, stored.dtype)
            if changes:
                fill = partial(_rebuild, stored, source.location, chunk, changes, self.manifest.block_size, [])
                chunk = computed_chunk(stored.name, self.location, stored.box, stored.size, fill, chunk.block_size)
            chunks.append(chunk)
        return chunks

    def check_whole(self) -> None:
        for source in self.chain():
            NativeSource.check_whole(source)

    def check_copy(self, name: str, directory: Directory, visitor: Visitor | None = None) -> None:
        super().check_copy(name, directory)

    def check_tensor(self, key: str, node: Tensor) -> None:
        for chunk in self.chunks(key, node, whole(node.shape)):
            run_reads(merge(whole_chunk(key, chunk)), lambda request, buffer: None, self.latency)


@contextlib.contextmanager
def decoding(changes: Changes, stored: Stored) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        where = f"{changes.location}/{changes.entry.file.name}"
        raise DamageError(f"{where} is damaged: the changes to {stored.key!r} are malformed: {error}.") from None


def _read(entry: Chunk, start: int, stop: int) -> bytes:
    """Read a part of an entry unverified. A few frames are far less than a block, and their result is verified."""
    return entry.file.attempt_and_release(
        lambda reader, where: read_exactly(reader, entry.offset + start, stop - start, where)
    )


def _rebuild(
    stored: Stored,
    location: str,
    base: Chunk,
    changes: list[Changes],
    block_size: int,
    tables: list[list[delta_blocks.Bits]],
    offset: int,
    target: memoryview,
) -> None:
    """Fill `target` with the bytes of a chunk from `offset`. `tables` keeps those of `changes` from call to call."""
    width, blocks = stored.width, -(-stored.size // block_size)

    def table(each: Changes) -> delta_blocks.Bits:
        size = each.entry.size
        with decoding(each, stored):
            tail = _read(each.entry, max(0, size - blocks * delta_blocks.ROW.itemsize), size)
            return delta_blocks.table_of(tail, blocks, size)

    if not tables:
        tables.append(list(map(table, changes)))
    stop = min(stored.size, -(-(offset + len(target)) // block_size) * block_size)
    step = REQUEST // block_size * block_size
    with borrowed_buffer() as buffer:
        for start in range(offset - offset % block_size, stop, step):
            (request,) = merge([BlockRange(stored.key, base, start, end := min(stop, start + step))])
            fetch(request, buffer)
            base.file.release()
            data = buffer.view[base.offset + start - request.base :][: end - start]
            first, last = start // block_size, -(-end // block_size)
            views = [data[at : at + block_size] for at in range(0, len(data), block_size)]
            for each, rows in zip(changes, tables[0], strict=True):
                low, high = delta_blocks.span_of(rows, first, last)
                frames = memoryview(_read(each.entry, low, high) if high > low else b"")
                for number, view in enumerate(views, first):
                    at, until = delta_blocks.span_of(rows, number, number + 1)
                    if until > at:
                        bits = delta_blocks.as_bits(view, width)
                        with decoding(each, stored):
                            positions, differences = delta_blocks.decode(
                                frames[at - low : until - low], width, len(bits)
                            )
                        bits[positions] += differences
            if list(map(xxhash.xxh3_64_intdigest, views)) != tables[0][-1]["hash"][first:last].tolist():
                raise DamageError(
                    f"A block of {stored.key!r} does not match its hash. {changes[-1].location} is damaged, or another "
                    f"of the checkpoints after {location} whose changes it builds on."
                )
            low, high = max(start, offset), min(end, offset + len(target))
            target[low - offset : high - offset] = data[low - start : high - start]
