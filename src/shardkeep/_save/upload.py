"""Copy a committed save to a slower place, all ranks together. It commits there as any save does."""

from __future__ import annotations

from shardkeep._core import keys
from shardkeep._formats.native.manifest import DataFile, Manifest
from shardkeep._load.opening import open_manifest
from shardkeep._save.checkpoint_copy import copy_data_file, copy_user_file
from shardkeep._save.incremental import link_file
from shardkeep._save.pipeline import Save, SaveOptions
from shardkeep._save.user_files import UserFiles
from shardkeep._storage.directory import Directory

#: Where this rank put files before, by their hashes.
Uploaded = dict[tuple[str, str], tuple[Directory, str]]


def upload(saving: Save, source: Directory, target: Directory, earlier: Uploaded) -> tuple[Manifest, Uploaded]:
    """There are as many ranks as made the save, and each copies the files of its number."""
    call = saving.call
    reader, _ = open_manifest(call, source)
    manifest = reader.manifest
    saving.adopt(manifest, target)
    folder, own = saving.folder, [file for file in manifest.data_files if file.rank == call.rank]

    def link(file: DataFile) -> bool:
        known = earlier.get((file.header_hash, file.table_hash))
        return known is not None and link_file(target, file.name, file.size, *known)

    def copy() -> None:
        folder.join(overwrite=True)
        for file in own:
            folder.own_files.append(file.name)
            target.remove_file(file.name)  # an upload of this save may have been cut off
            if not link(file):
                copy_data_file(reader, file, target, file.name)
        for name, record in manifest.user_files.items() if folder.leads else ():
            stored = manifest.user_file_name(name)
            copy_user_file(reader.file(stored), record, target, stored)
            for name in keys.lineage(keys.parent(stored)):
                target.sync(name)
        folder.sync()

    call.run(copy, f"copying to {target.location}")
    saving.lap("write")
    saving.commit({}, SaveOptions(target, UserFiles(None), notes=manifest.notes, committed_at=manifest.committed_at))
    return manifest, {(file.header_hash, file.table_hash): (target, file.name) for file in own}
