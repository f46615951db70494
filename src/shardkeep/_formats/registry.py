"""Tell which other format a path holds. This module imports no torch: it runs before any checkpoint is opened."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from shardkeep._errors import CheckpointError, NotFoundError, some
from shardkeep._formats.native import manifest
from shardkeep._io.stored_file import read_exactly
from shardkeep._storage.directory import Directory

if TYPE_CHECKING:
    from shardkeep._formats.foreign import ForeignSource

NATIVE = "shardkeep"
_INDEX = ".safetensors.index.json"
_USUAL = ("model.safetensors", "model" + _INDEX)  # in the order in which transformers looks for them
_OLD_TORCH = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
#: In a Megatron run's directory, it names the iteration that the training loop loads.
TRACKER = "latest_checkpointed_iteration.txt"


class Seen(NamedTuple):
    """`name` is the file of `directory` that lists the entries, and `location` is what the user gave."""

    format: str
    directory: Directory
    location: str
    name: str = ""


def detect(directory: Directory) -> Seen | None:
    """A shardkeep manifest wins over anything beside it."""
    names, location = directory.names(), directory.location
    if not names:
        return _detect_file(directory)
    if manifest.generations(names):
        return Seen(NATIVE, directory, location)
    if TRACKER in names and ".metadata" in names and _has_trained_on(directory, names):
        return None
    if "metadata.json" in names and b'"sharded_backend"' in _head(directory, "metadata.json", 4096):
        return Seen("megatron", directory, location)
    if ".metadata" in names:
        return Seen("megatron" if "common.pt" in names else "dcp", directory, location)
    indexes = [name for name in names if name.endswith(_INDEX)]
    files = [name for name in names if name.endswith(".safetensors") and not name.startswith(".")]
    for choices in ([name for name in _USUAL if name in names][:1], indexes, files):
        if len(choices) == 1 and "-of-" not in choices[0] and not choices[0].startswith("rank-"):
            return Seen("hf", directory, location, choices[0])
    return None


def explain(directory: Directory) -> NotFoundError | None:
    """An error for a directory that has some of another format's files, and is no checkpoint."""
    names = directory.names()
    files = [name for name in names if name.endswith((".safetensors", ".pt", ".pth", ".bin", ".ckpt", _INDEX))]
    if "__0.metadata" in names:
        what = "DCP saved it with use_collectives=False, and shardkeep does not read metadata that is kept by rank"
    elif TRACKER in names:
        steps = [name for name in names if name.startswith("iter_") or name == "release"]
        what = f"it is a Megatron run. Give one of its checkpoints: {some(steps[::-1], 4)}"
    elif any(name.endswith(".distcp") for name in names):
        what = "it has DCP data files and no .metadata. The save did not finish, or that file is on rank 0's node"
    elif any("-of-" in name and name.endswith(".safetensors") for name in files):
        what = f"it has safetensors shards, and no model{_INDEX} to list them"
    elif files and not any(name.startswith("rank-") for name in files):
        what = f"it has no manifest or index. To read one of its files, give that file's path: {some(files, 4)}"
    else:
        return None
    return NotFoundError(f"No checkpoint at {directory.location}: {what}.")


def _has_trained_on(directory: Directory, names: list[str]) -> bool:
    """Whether a run has saved into a converted checkpoint's directory, whose top then holds only the run's start."""
    for folder in (directory.child(name) for name in names if name.startswith("iter_")):
        if manifest.generations(folder.names()):
            return True
        if folder.size(".metadata") is not None and not folder.child(".metadata").link_target():
            own, top = (each.read(".metadata", manifest.MAX_BYTES) for each in (folder, directory))
            if own != top:  # a tool that copies may have followed the links
                return True
    return False


def _head(directory: Directory, name: str, limit: int) -> bytes:
    size = directory.size(name)
    if not size:
        return b""
    reader = directory.open(name, size)
    try:
        return read_exactly(reader, 0, min(size, limit), directory.path(name))
    finally:
        reader.close()


def _detect_file(path: Directory) -> Seen | None:
    location, parent = path.location, path.parent()
    above, _, name = location.rpartition("/")
    if parent.location == location or parent.size(name) is None:
        return None
    head = _head(parent, name, 32)
    if head.startswith(b"PK\x03\x04") and not name.endswith(".distcp"):
        return Seen("torch", parent, location, name)
    if _OLD_TORCH in head:
        raise CheckpointError(
            f"{location} is in the format that torch.save used before PyTorch 1.6, which cannot be read in place. "
            "Load it with torch, and save it again."
        )
    is_ours = name.startswith("rank-") and manifest.SAVE_ID.match(above.rpartition("/")[2])
    if (name.endswith((".safetensors", _INDEX)) or head[8:10] == b'{"') and not is_ours:
        return Seen("hf", parent, location, name)
    return None


def open_foreign(seen: Seen, others: Sequence[Directory]) -> ForeignSource:
    """`others` are further directories that may hold some of its files."""
    from shardkeep._formats import dcp, hf, megatron
    from shardkeep._formats.torch_save import reader

    directories = [seen.directory, *others]
    source: ForeignSource
    if seen.format == "torch":
        source = reader.TorchSource(seen.directory, seen.name)
    elif seen.format == "hf":
        source = hf.HfSource(directories, seen.name, seen.location)
    else:
        source = (megatron.MegatronSource if seen.format == "megatron" else dcp.DcpSource)(directories)
    source.close()
    return source
