"""Write shardkeep's own format. Each tensor is one chunk, and per-rank state stays with its rank."""

from __future__ import annotations

import contextlib
import secrets
import socket
import time
from typing import Any

import msgspec

from shardkeep import _progress as progress
from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._core.tree import SEQUENCES, Branch, RankLocal, Tensor, Tree, Value
from shardkeep._errors import CheckpointError, StateError, printable
from shardkeep._formats.conversion import Conversion, LazyState
from shardkeep._formats.megatron import NOTE
from shardkeep._formats.native import datafile
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.native.manifest import Manifest, RankTree, SavedDirectory
from shardkeep._io import block_writes
from shardkeep._io.device_copy import Fence
from shardkeep._io.source import Source
from shardkeep._mapping.mapped_tensors import MappedTensor, Reader
from shardkeep._save.folder import SaveFolder, remove_save
from shardkeep._tools.output_directory import write_extra

_LARGEST_INLINE = 4096
_RECORDS = ("namespace", "simple_namespace", "dataclass", "namedtuple")


class _Plan:
    """The shared tree, whose data goes to the files of rank 0, or else what `rank` keeps for itself."""

    def __init__(self, contents: LazyState, reader: Reader, rank: int | None = None) -> None:
        self.tree: Tree = {}
        self.values: dict[bytes, int] = {}
        self.items: list[block_writes.WriteItem] = []
        self.written: dict[MappedTensor, str] = {}
        self.ranks: dict[int, _Plan] = {}
        self._contents, self._reader, self._rank = contents, reader, rank or 0

    def add(self, origin: str, key: str) -> None:
        saved = self._contents.saved
        node = self.tree[key] = saved.nodes[origin]
        if isinstance(node, RankLocal):
            for rank in node.holders():
                saved.take_from(origin, rank)
                self.ranks.setdefault(rank, _Plan(self._contents, self._reader, rank)).add(origin, key)
        elif isinstance(node, Tensor):
            self._add_tensor(key, self._contents.build(origin), node.numpy)
        elif isinstance(node, Value):
            data = saved.source.value(origin, node)
            if len(data) > _LARGEST_INLINE:
                self.items.append(block_writes.WriteItem.of_bytes(datafile.value_entry(key), data))
                self.tree[key] = Value(rank=self._rank)
            else:
                self.tree[key] = Value(self.values.setdefault(data, len(self.values)))
        else:
            for child in list(saved.children(origin)):
                self.add(child, keys.join(key, keys.last(child)))

    def _add_tensor(self, key: str, view: MappedTensor, numpy: bool) -> None:
        numpy = numpy and view.dtype != "bfloat16"  # which NumPy lacks
        self.tree[key] = Tensor(view.dtype, view.shape, rank=self._rank, same_as=self.written.get(view), numpy=numpy)
        if self.written.setdefault(view, key) == key and view.nbytes:
            name = f"{key}{whole(view.shape)}"
            self.items.append(
                block_writes.WriteItem(name, view.dtype, view.shape, view.nbytes, self._reader.filler(view))
            )

    def items_by_rank(self) -> dict[int, list[block_writes.WriteItem]]:
        items = {0: list(self.items)}
        for rank, own in self.ranks.items():
            tree = msgspec.json.encode(RankTree(list(map(msgspec.Raw, own.values)), own.tree))
            items.setdefault(rank, []).extend([*own.items, block_writes.WriteItem.of_bytes(datafile.RANK_TREE, tree)])
        return items


def _notes(source: Source, dtype: str | None) -> dict[str, Any]:
    notes = dict(source.notes)
    if note := source.notes.get(NOTE):
        notes[NOTE] = {"names": note.get("names", [])} if dtype else note  # its copy of the common state is not cast
    return notes


def write(job: Conversion) -> None:
    """The manifest comes last, so this is whole or absent on any storage. `location` is where it will be found."""
    directory, location, contents, root, reader = job.directory, job.location, job.state, job.root, job.reader
    extras = job.source.local_files
    top = contents.saved.nodes[root]
    if isinstance(top, Branch) and top.type in (*SEQUENCES, *_RECORDS):
        raise StateError(f"{keys.show(root)} is a {top.type}. Only a dict or a module can be converted.")
    plan = _Plan(contents, reader)
    plan.add(root, keys.ROOT)
    reader.expect([view for each in (plan, *plan.ranks.values()) for view in each.written])
    source = reader.source
    world_size = source.world_size if plan.ranks else 1
    save_id, host = secrets.token_hex(8), socket.gethostname()
    folder = SaveFolder(directory, save_id, 0)
    try:
        folder.join(overwrite=False)
        data_files = []
        for rank, share in plan.items_by_rank().items():
            for number, items in enumerate(block_writes.split_into_files(share)):
                folder.own_files.append(block_writes.file_name(save_id, rank, number))
                data_files.append(block_writes.write_file(directory, folder.own_files[-1], rank, items, Fence())[0])
        user_files = {name: write_extra(directory, f"{save_id}/files/{name}", extra) for name, extra in extras.items()}
        folder.sync()
        manifest = Manifest(
            save_id=save_id,
            generation=1,
            committed_at=time.time(),
            supersedes=[],
            world_size=world_size,
            hosts={host: ((0, world_size),)},
            places=[SavedDirectory(host, printable(location), ((0, world_size),))],
            data_files=data_files,
            user_files=user_files,
            notes=_notes(source, contents.dtype) if root == keys.ROOT else {},
            layouts=[],
            values=list(map(msgspec.Raw, plan.values)),
            tree=plan.tree,
        )
        encoded = manifests.encode(manifest)
        progress.tick()
    except BaseException:
        with contextlib.suppress(CheckpointError):
            remove_save(directory, save_id)
        raise
    folder.publish(encoded, 1)
    directory.sync()
    folder.remove_superseded(1, [])
