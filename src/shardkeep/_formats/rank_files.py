"""Checkpoints in which each rank has called `torch.save` on its own state: verl's, and torch-checkpointing's.

A top-level key has one file for each rank. Rank 0's lists the entries, and its DTensors say which ranks have the rest.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from shardkeep._core import keys
from shardkeep._core.boxes import Box, Shape, whole
from shardkeep._core.tree import Branch, RankLocal, Tree
from shardkeep._errors import CheckpointError, some
from shardkeep._formats.foreign import Unsupported
from shardkeep._formats.native.manifest import MAX_RANKS
from shardkeep._formats.registry import RANK_FILE, VERL_FILE, VERL_FOLDER
from shardkeep._formats.torch_save import pickle_parser
from shardkeep._formats.torch_save.archive_reader import Archive
from shardkeep._formats.torch_save.distributed import Distributed
from shardkeep._formats.torch_save.reader import ArchiveSource, Grafter, entries, local_shape
from shardkeep._formats.torch_save.shards import Shard, add_shards
from shardkeep._io.stored_file import FileSet
from shardkeep._state.records import Classes, Record
from shardkeep._state.values import Encoder
from shardkeep._torch_internals import SHARDED_TENSOR

#: Without DTensors, these keys are replicas if some ranks' files are equal. Any other key is each rank's own.
_REPLICATED = re.compile(r"model|optim")
_Mesh = tuple[Shape, dict[Shape, int]]


class _RankFilesSource(ArchiveSource):
    def _add_keys(self, world_size: int, file_of: dict[str, Callable[[int], str]]) -> None:
        """`file_of` gives each top-level key's file on a rank."""
        if not 0 < world_size <= MAX_RANKS:
            raise CheckpointError(f"{self.location} would have been saved by {world_size} ranks.")
        self.world_size, self._file_of = world_size, file_of
        self.data_files = {name(rank): 0 for name in file_of.values() for rank in range(world_size)}
        self._leaves: dict[str, dict[str, Any]] = {}
        self._rank_trees: dict[int, Tree] = {}
        self._meshes: dict[int, _Mesh] = {}
        for key, name in file_of.items():
            self.parsed(name(0), identifies=True)
            if any(isinstance(leaf, Distributed) for leaf in self._leaves_of(key, 0).values()):
                self._add_sharded(key)
            elif world_size == 1 or (_REPLICATED.match(key) and self._are_replicas(name)):
                self._add_rank(key, 0)
            else:
                self.add(key, RankLocal("declared", ((0, world_size),)))

    def _leaves_of(self, key: str, rank: int) -> dict[str, Any]:
        name = self._file_of[key](rank)
        with self._parsing:
            if name not in self._leaves:
                saved = self.parsed(name)[1]
                with self.parsing(name):
                    self._leaves[name] = dict(entries(key, saved, Encoder(Classes(), arrays=True)))
                    for each, leaf in self._leaves[name].items():
                        if isinstance(leaf, Branch | Record) and SHARDED_TENSOR in _class_of(leaf):
                            raise Unsupported(f"the ShardedTensor {each!r}, as FSDP1 saves it without a device mesh")
        return self._leaves[name]

    def _are_replicas(self, name: Callable[[int], str]) -> bool:
        first, *others = (self.parsed(name(rank))[0].checksums() for rank in (0, 1, self.world_size - 1))
        return all(first) and all(each == first for each in others)

    def _add_sharded(self, key: str) -> None:
        """Add rank 0's entries, and those of a rank from each further pipeline stage."""
        left = dict.fromkeys(range(self.world_size))
        while left:
            rank = next(iter(left))
            for covered in (rank, *self._add_rank(key, rank)):
                left.pop(covered, None)

    def _add_rank(self, key: str, rank: int) -> set[int]:
        """Add the entries of a rank's file that are new, and return the ranks in its DTensors' meshes."""
        name, meshes = self._file_of[key](rank), {}
        archive, leaves = self.parsed(name)[0], self._leaves_of(key, rank)
        grafter = Grafter(self, archive)
        for each, leaf in leaves.items():
            with self.parsing(name, each):
                if not isinstance(leaf, Distributed):
                    if each not in self.tree:
                        grafter.add_entry(each, leaf)
                    elif isinstance(leaf, Branch) and leaf.type == "list" and each.endswith("param_groups"):
                        self._check_same_groups(key, each, leaves)
                elif leaf.coordinate is not None:
                    if id(leaf.mesh) not in self._meshes:
                        self._meshes[id(leaf.mesh)] = leaf.members(rank, archive.integers)
                    mesh = meshes[id(leaf.mesh)] = self._meshes[id(leaf.mesh)]
                    if each not in self.tree:
                        self._add_distributed(key, each, leaf, mesh, rank)
        return {member for _, members in meshes.values() for member in members.values()}

    def _check_same_groups(self, key: str, groups: str, leaves: dict[str, Any]) -> None:
        if any(each.startswith(f"{groups}/") and each not in self.tree for each in leaves):
            raise Unsupported(f"other groups in {key!r} than rank 0's file")

    def _add_distributed(self, key: str, each: str, tensor: Distributed, mesh: _Mesh, own: int) -> None:
        sizes, members = mesh
        if (highest := max(members.values())) >= self.world_size or min(members.values()) < 0:
            self.file(self._file_of[key](highest))
            raise ValueError(f"its device mesh has rank {highest}, of {self.world_size}")
        shards: dict[Box, Shard] = {}
        for place, rank in sorted(members.items(), key=lambda item: item[1] != own):  # its own shard is the sample
            shape, boxes = tensor.boxes(sizes, place)
            fetch = partial(self._local, key, each, rank, place, shape)
            for box, within in boxes:
                shards.setdefault(
                    box, Shard(box, self._file_of[key](rank), fetch, None if within == whole(shape) else within)
                )
        add_shards(self, each, tensor.shape, list(shards.values()), tensor.local)

    def _local(self, key: str, each: str, rank: int, place: Shape, shape: Shape) -> tuple[Archive, Any]:
        tensor = self._leaves_of(key, rank).get(each)
        if not isinstance(tensor, Distributed) or (tensor.coordinate, local_shape(tensor.local)) != (place, shape):
            raise ValueError(f"it does not have the shard of rank {rank}, so it is of another rank or another save")
        return self.parsed(self._file_of[key](rank))[0], tensor.local

    def rank_tree(self, rank: int) -> Tree:
        if rank not in self._rank_trees:
            shared, self.tree = self.tree, {keys.ROOT: Branch("dict")}
            try:
                for key in (key for key in self._file_of if isinstance(shared[key], RankLocal)):
                    archive, saved = self.parsed(name := self._file_of[key](rank))
                    with self.parsing(name):
                        Grafter(self, archive, rank).add(key, saved)
                self._rank_trees[rank] = {key: node for key, node in self.tree.items() if key}
            finally:
                self.tree = shared
        return self._rank_trees[rank]


def _class_of(leaf: Branch | Record) -> str:
    return leaf.detail if isinstance(leaf, Branch) else leaf.name


class VerlSource(_RankFilesSource):
    format = "verl"

    def __init__(self, files: FileSet, listing: str, location: str) -> None:
        super().__init__(files, listing, location)
        found = [match for name in files.names("") if (match := VERL_FILE.fullmatch(name))]
        if len(sizes := sorted({int(match[2]) for match in found})) > 1:
            raise CheckpointError(f"{location} has the files of saves by {some(map(str, sizes))} ranks. Keep one save.")
        names = {"model": "model", "optim": "optimizer", "extra_state": "extra_state"}
        kinds = [kind for kind in names if any(match[1] == kind for match in found)]
        self._add_keys(sizes[0], {names[kind]: f"{kind}_world_size_{sizes[0]}_rank_{{}}.pt".format for kind in kinds})
        self.find_companions(VERL_FOLDER if VERL_FOLDER in files.names("") else "")


class TorchCheckpointingSource(_RankFilesSource):
    format = "torch-checkpointing"

    def __init__(self, files: FileSet, listing: str, location: str) -> None:
        super().__init__(files, listing, location)
        found = [match for name in files.names("") if (match := RANK_FILE.fullmatch(name))]
        world_size = 1 + max((int(match[2]) for match in found), default=0)
        items = {match[1] for match in found}
        if listing.endswith(".pkl"):
            with self.parsing(listing):
                metadata = pickle_parser.parse(self.read_listing(listing))
                world_size = metadata["world_size"] + 0
                for item, described in metadata["metadata"].items():
                    items.add(item + "")
                    for rank, layout in described["rank_to_layout_info"].items():
                        if layout and str(layout["file_path"]) != f"{item}_{rank}.pt":
                            raise Unsupported(f"a layout of its own for {item!r:.80}")
        self._add_keys(world_size, {keys.component(item): partial("{}_{}.pt".format, item) for item in sorted(items)})
