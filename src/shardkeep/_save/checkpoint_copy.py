"""Copy a whole checkpoint to one directory, byte for byte. What is written has been verified; the manifest is last."""

from __future__ import annotations

import contextlib
import secrets
import socket
from array import array
from collections.abc import Iterator
from concurrent.futures import Future

import msgspec
import xxhash

from shardkeep import _progress as progress
from shardkeep._core import keys
from shardkeep._errors import DamageError, ExistsError
from shardkeep._formats.native import discovery
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.native.datafile import check_data_file, read_header, whole_file
from shardkeep._formats.native.manifest import DataFile, SavedDirectory
from shardkeep._formats.native.reader import NativeSource
from shardkeep._io.block_reads import ReadRequest, fetch
from shardkeep._io.block_writes import write_bytes
from shardkeep._io.buffer_pool import REQUEST, Buffer, run_jobs
from shardkeep._io.stored_file import StoredFile, UserFile, check_user_file, read_exactly
from shardkeep._save.folder import SaveFolder
from shardkeep._storage.base import ALIGN, Reader, Writer, align_down
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory


def duplicate(
    source: NativeSource,
    target: Directory,
) -> int:
    """Give the bytes copied. Files that are there and sound stay, so this completes a part or resumes a copy."""
    manifest = source.manifest
    there = discovery.look(target).summary
    if there.generation and there.save_id != manifest.save_id:
        raise ExistsError(f"{target.location} already holds another checkpoint. Choose a new directory.")
    folder = SaveFolder(target, manifest.save_id, 0)
    folder.claim()
    for name in target.names(manifest.save_id):
        if name.startswith(TEMPORARY_PREFIX):  # of a copy that was killed
            target.remove(f"{manifest.save_id}/{name}")
    copied = 0
    user_files = {manifest.user_file_name(name): record for name, record in manifest.user_files.items()}
    files: dict[str, DataFile | UserFile] = {record.name: record for record in manifest.data_files} | user_files
    for name, record in files.items():
        with progress.reading(record.size):
            if is_valid(target, name, record, manifest.block_size):
                continue
            with replacing(target, name) as scratch:
                if isinstance(record, UserFile):
                    copy_user_file(source.file(name), record, target, scratch)
                else:
                    copy_data_file(source, record, target, scratch)
            copied += record.size
    for parent in {parent for name in files for parent in keys.lineage(keys.parent(name))}:
        target.sync(parent)
    folder.sync()
    if not there.generation:
        place = SavedDirectory(socket.gethostname(), target.label, ((0, manifest.world_size),))
        folder.publish(manifests.encode(msgspec.structs.replace(manifest, places=[place])), manifest.generation)
        target.sync()
    folder.remove_superseded(manifest.generation, [])
    return copied


@contextlib.contextmanager
def replacing(directory: Directory, name: str) -> Iterator[str]:
    """Gives a name to write to. What is at `name` stays until that is whole: though damaged, it may be a source."""
    if directory.is_object_store:
        yield name
        return
    scratch = f"{name.partition('/')[0]}/{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    directory.make(keys.parent(name))
    try:
        yield scratch
        directory.rename(scratch, name)
    finally:
        directory.remove(scratch)


def is_valid(directory: Directory, name: str, record: DataFile | UserFile, block_size: int) -> bool:
    if directory.size(name) != record.size:
        return False
    file = StoredFile(name, record.size, lambda: [directory])
    try:
        if isinstance(record, UserFile):
            check_user_file(file, record)
        else:
            check_data_file(file, record, block_size)
    except DamageError:
        return False
    return True


def copy_data_file(source: NativeSource, record: DataFile, target: Directory, name: str) -> None:
    index, file = source.index(record), source.file(record.name)
    requests = whole_file(file, index, source.manifest.block_size)
    table = array("Q", index.hashes).tobytes()

    # A span's first page starts with the end of the span before, which only that one has verified.
    tails: list[Future[bytes]] = [Future() for _ in range(len(requests) + 1)]

    def copy(job: tuple[int, ReadRequest], buffer: Buffer) -> None:
        number, request = job
        pages = align_down(request.stop - request.base)
        try:
            progress.tick()
            fetch(request, buffer)
            lead = tails[number].result()
            buffer.view[: len(lead)] = lead
            tails[number + 1].set_result(bytes(buffer.view[pages : request.stop - request.base]))
        except BaseException as error:
            tails[number + 1].set_exception(error)
            raise
        if pages:
            writer.write(request.base, buffer.view[:pages])

    writer = target.create(name, record.size)
    try:
        header = file.attempt(lambda reader, where: read_header(reader, record, where))
        write_bytes(writer, 0, header[: align_down(len(header))])
        tails[0].set_result(header[len(header) - len(header) % ALIGN :])
        run_jobs(list(enumerate(requests)), copy)
        write_bytes(writer, align_down(record.size - len(table)), tails[-1].result() + table)
        writer.finish()
    finally:
        writer.close()
        file.release()


def copy_user_file(file: StoredFile, record: UserFile, target: Directory, name: str) -> None:
    def copy(reader: Reader, where: str) -> None:
        if not target.is_object_store:
            target.remove(name)
        writer: Writer = target.create(name, record.size)
        try:
            digest = xxhash.xxh3_64()
            for offset in range(0, record.size, REQUEST):
                progress.tick()
                block_range = read_exactly(reader, offset, min(REQUEST, record.size - offset), where)
                digest.update(block_range)
                write_bytes(writer, offset, block_range)
            if digest.hexdigest() != record.hash:
                raise DamageError(f"{where} is damaged: it does not match its hash.")
            writer.finish()
        finally:
            writer.close()

    target.make(keys.parent(name))
    try:
        file.attempt(copy)
    finally:
        file.release()
