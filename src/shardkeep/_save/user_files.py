"""The files that commit with a checkpoint. Every directory gets every file, whichever ranks have it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import xxhash

from shardkeep import _progress as progress
from shardkeep._comm.collective import Collective, run_alone_or_here
from shardkeep._core import keys
from shardkeep._errors import CheckpointError, name_ranks
from shardkeep._formats.native.manifest import is_safe_name
from shardkeep._io.block_writes import write_bytes
from shardkeep._io.buffer_pool import REQUEST
from shardkeep._io.file_copy import sync_folders
from shardkeep._io.stored_file import UserFile
from shardkeep._storage.base import Writer
from shardkeep._storage.directory import Directory
from shardkeep._storage.object_files import restarting
from shardkeep._storage.paths import directory_at
from shardkeep._storage.posix import reporting

_CLOSE_WAIT = 2.0
_MOST_FROZEN = 32 << 20

#: For each name that a rank passes: the file's record, or its path if the rank has no such file.
Claims = dict[str, UserFile | str]
_Copiers = dict[str, tuple[list[int], list[int]]]


class UserFiles:
    def __init__(self, files: Any = None) -> None:
        if files is not None and not isinstance(files, Mapping):
            raise CheckpointError(
                f"files takes a dict from names to paths, such as {{'vocab.txt': path}}, not {files!r}."
            )
        self._paths: dict[str, str] = {}
        for name, path in (files or {}).items():
            if not isinstance(name, str) or not is_safe_name(name):
                raise CheckpointError(
                    f"files has the name {name!r}. A name is a relative path such as 'tokenizer/vocab.txt', with no "
                    "backslash and no part that is empty, '.' or '..'."
                )
            if not isinstance(path, str | os.PathLike):
                raise CheckpointError(f"files[{name!r}] must be the path of a file, not a {type(path).__name__}.")
            self._paths[name] = os.path.abspath(os.path.expanduser(path))
        self._claims: Claims = {}
        self._frozen: dict[str, list[bytes]] = {}

    def __bool__(self) -> bool:
        return bool(self._paths)

    def freeze(self) -> None:
        """For an async save: read small files now, so that the caller may change or remove them."""
        room = _MOST_FROZEN
        for name, path in self._paths.items():
            if os.path.isfile(path) and (size := os.path.getsize(path)) <= room:
                self._frozen[name] = list(self._pieces(name))
                room -= size
        self.claims()  # a larger file that changes from now on fails the save

    def claims(self) -> Claims:
        for name, path in self._paths.items():
            if name in self._claims:
                continue
            if os.path.isdir(path):
                raise CheckpointError(f"files[{name!r}] is the directory {path}. Give each file in it a name.")
            if name not in self._frozen and not os.path.exists(path):
                self._claims[name] = directory_at(path).label
                continue
            if name not in self._frozen and not os.path.isfile(path):
                raise CheckpointError(f"files[{name!r}] is {path}, which is not a regular file. Copy it to one.")
            digest, size = xxhash.xxh3_64(), 0
            for piece in self._pieces(name):
                digest.update(piece)
                size += len(piece)
            self._claims[name] = UserFile(size, digest.hexdigest())
        return self._claims

    def contents(self) -> Iterator[tuple[str, bytes]]:
        return ((name, b"".join(self._pieces(name))) for name in self._paths)

    def _pieces(self, name: str) -> Iterator[bytes]:
        if name in self._frozen:
            yield from self._frozen[name]
            return
        with reporting("read", self._paths[name]), open(self._paths[name], "rb") as file:
            while piece := file.read(REQUEST):
                progress.tick()
                yield piece

    def copy(
        self, call: Collective, directory: Directory, folder: str, agreed: dict[str, UserFile], leader: int
    ) -> None:
        """Put the files under `folder` of every directory. `leader` is the leader of this rank's directory."""
        held = [name for name, claim in self._claims.items() if isinstance(claim, UserFile)]
        chosen = call.gather((leader, held), _choose_copiers, (tuple[int, list[str]], _Copiers))
        for name, copiers in chosen.items():
            restarting(partial(self._copy_one, call, directory, f"{folder}/{name}", name, agreed[name], *copiers))

    def bring_to_first(self, call: Collective, scratch: Directory) -> dict[str, str]:
        """Return on rank 0 a local path for each file. Those that only other ranks have are copied to `scratch`."""

        def decide(claims: list[Claims]) -> dict[str, tuple[int, UserFile]]:
            def holder(name: str) -> int:
                return next(rank for rank, each in enumerate(claims) if isinstance(each.get(name), UserFile))

            return {name: (holder(name), record) for name, record in agree(claims).items()}

        found = call.gather(call.run(self.claims, "reading files="), decide, (Claims, dict[str, tuple[int, UserFile]]))
        for name, (holder, record) in found.items():
            if holder:
                self._copy_one(call, scratch, name, name, record, [holder], [0])
        paths = found.items() if call.rank == 0 else ()
        return {name: scratch.path(name) if holder else self._paths[name] for name, (holder, _) in paths}

    def _copy_one(
        self,
        call: Collective,
        directory: Directory,
        to: str,
        name: str,
        record: UserFile,
        having: list[int],
        lacking: list[int],
    ) -> None:
        source = self._pieces(name) if call.rank in having else None
        digest = xxhash.xxh3_64()
        with contextlib.ExitStack() as stack:
            writer: Writer | None = None
            if source or call.rank in lacking:
                call.run(lambda: directory.make(keys.parent(to)), f"creating {to}")
                writer = call.run(lambda: directory.create(to, record.size), f"creating {to}")
                stack.callback(_close, writer, call.timeout)
            for offset in range(0, record.size, REQUEST):
                piece = call.run(lambda: next(source, b""), f"reading {name}") if source else b""
                if lacking:  # these are small files, so the Store will do
                    piece = call.broadcast(piece, bytes, having[0], receive=call.rank in lacking) or piece
                if writer:
                    digest.update(piece)
                    call.run(lambda: write_bytes(writer, offset, piece), f"writing {to}")  # noqa: B023
            if writer:
                if digest.hexdigest() != record.hash:
                    raise CheckpointError(f"files[{name!r}] changed while it was being saved.")
                call.run(lambda: _finish(writer, directory, to), f"writing {to}")


def _close(writer: Writer, timeout: float) -> None:
    """After `finish` there is nothing left to fail. Before it, the save has failed, and the storage may be frozen."""
    with contextlib.suppress(CheckpointError):
        run_alone_or_here("save", writer.close, "closing a file", min(timeout, _CLOSE_WAIT))


def _finish(writer: Writer, directory: Directory, name: str) -> None:
    writer.finish()
    sync_folders(directory, name)


def _choose_copiers(ranks: list[tuple[int, list[str]]]) -> _Copiers:
    """Return, for each file, one holder in each directory that has any, and the leaders of the other directories."""
    copiers: dict[str, dict[int, int]] = {}
    leaders = set()
    for rank, (leader, held) in enumerate(ranks):
        leaders.add(leader)
        for name in held:
            copiers.setdefault(name, {}).setdefault(leader, rank)
    return {name: (list(found.values()), sorted(leaders - found.keys())) for name, found in copiers.items()}


def agree(claims: Sequence[Claims]) -> dict[str, UserFile]:
    """On rank 0: return the record of each file. Some rank must have the file, and all copies must be equal."""
    agreed: dict[str, tuple[int, UserFile]] = {}
    for rank, each in enumerate(claims):
        for name, claim in each.items():
            if isinstance(claim, UserFile) and agreed.setdefault(name, (rank, claim))[1] != claim:
                ranks = [agreed[name][0], rank]
                raise CheckpointError(
                    f"files[{name!r}] differs between {name_ranks(ranks)}. Give it on one rank, or under two names.",
                    ranks=ranks,
                )
    for rank, each in enumerate(claims):
        for name, claim in each.items():
            if name not in agreed:
                raise CheckpointError(f"files[{name!r}] is {claim}, which does not exist.", ranks=[rank])
            if clash := next((folder for folder in keys.lineage(keys.parent(name)) if folder in agreed), None):
                raise CheckpointError(f"files has both {clash!r} and {name!r}. Rename one.", ranks=[rank])
    return {name: record for name, (_, record) in agreed.items()}
