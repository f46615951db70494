"""The table of formats, how to tell them apart, and `open_source`. This module imports no torch."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardkeep._core import keys
from shardkeep._errors import CheckpointError, NotFoundError, some
from shardkeep._formats.native import discovery, manifest
from shardkeep._io.source import Source
from shardkeep._io.stored_file import FileSet, read_exactly
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import Path, StorageOptions, directory_at

#: One path, or the directories of several nodes.
Paths = Path | Sequence[Path]

#: In a Megatron run's directory, this file names the iteration that the training loop loads.
TRACKER = "latest_checkpointed_iteration.txt"
TOKENIZER_FOLDER = "tokenizer"
_INDEX = ".safetensors.index.json"
_USUAL = ("model.safetensors", "model" + _INDEX)  # in the order in which transformers looks for them
LEGACY_TORCH = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"

VERL_FILE = re.compile(r"(model|optim|extra_state)_world_size_([0-9]{1,7})_rank_[0-9]+\.pt")
VERL_FOLDER = "huggingface"
RANK_FILE = re.compile(r"(.+)_(0|[1-9][0-9]{0,5})\.pt")
_BINS = ("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
_NUMBERED_BIN = re.compile(r"pytorch_model-[0-9]{5}-of-[0-9]{5}\.bin")
_DEEPSPEED_FILE = re.compile(r"((bf16_)?zero_pp_rank_[0-9]+_)?mp_rank_[0-9]+_(model|optim)_states\.pt")


class Format(NamedTuple):
    """A row of `FORMATS`. The reader and the writer are given by name, so that they are imported only when used.

    Attributes:
        reader: Makes a `Source` from a `FileSet`, the name of the listing, and the path that the user gave.
        writer: Writes the files of a `Conversion`, or returns items for the save pipeline.
        find_listing: Given a directory and the names in it, returns the file that lists the entries, or None.
        is_file: Given a file's path and its first bytes, returns whether it is a checkpoint by itself.
        has_manifest: Whether a save commits with a manifest. Such a format can be written to any storage.
        has_ranks: Whether the format shows how many ranks saved it.
        takes_shard_size: Whether `max_shard_size` applies to its writer.
        fits_buckets: Whether its writer needs no rename or link, and writes the listing last.
    """

    title: str
    reader: str
    writer: str | None = None
    find_listing: Callable[[Directory, list[str]], str | None] | None = None
    is_file: Callable[[str, bytes], bool] | None = None
    has_manifest: bool = False
    has_ranks: bool = True
    takes_shard_size: bool = False
    fits_buckets: bool = False


def _native_listing(directory: Directory, names: list[str]) -> str | None:
    generations = manifest.generations(names)
    return manifest.file_name(generations[-1]) if generations else None


def _megatron_listing(directory: Directory, names: list[str]) -> str | None:
    is_marked = "metadata.json" in names and b'"sharded_backend"' in _head(directory, "metadata.json", 4096)
    return ".metadata" if is_marked or {".metadata", "common.pt"} <= set(names) else None


def _dcp_listing(directory: Directory, names: list[str]) -> str | None:
    return ".metadata" if ".metadata" in names else None


def _hf_listing(directory: Directory, names: list[str]) -> str | None:
    indexes = [name for name in names if name.endswith(_INDEX)]
    files = [name for name in names if name.endswith(".safetensors") and not name.startswith(".")]
    for choices in ([name for name in _USUAL if name in names][:1], indexes, files):
        if len(choices) == 1 and "-of-" not in choices[0] and not choices[0].startswith("rank-"):
            return choices[0]
    return None


def _is_hf_file(path: str, head: bytes) -> bool:
    above, _, name = path.rpartition("/")
    is_native = name.startswith("rank-") and manifest.SAVE_ID.match(above.rpartition("/")[2])
    return (name.endswith((".safetensors", _INDEX)) or head[8:10] == b'{"') and not is_native


def _is_torch_file(path: str, head: bytes) -> bool:
    return LEGACY_TORCH in head or (head.startswith(b"PK\x03\x04") and not path.endswith(".distcp"))


def _bin_listing(directory: Directory, names: list[str]) -> str | None:
    usual = (name for name in _BINS if name in names)
    return next(usual, None) or min(filter(_NUMBERED_BIN.fullmatch, names), default=None)


def _deepspeed_listing(directory: Directory, names: list[str]) -> str | None:
    """A step's directory, or one whose file `latest` names a step. Rank 0's file is the listing even if it is lost."""
    folder = _head(directory, "latest", 4096).decode("utf-8-sig", "replace").strip() if "latest" in names else ""
    if folder:
        names = directory.names(folder) if manifest.is_safe_name(folder) else []
    found = [name for name in names if _DEEPSPEED_FILE.fullmatch(name)]
    is_third = any(name.startswith("zero_") and name.endswith("model_states.pt") for name in found)
    return keys.join(folder, "zero_pp_rank_0_" * is_third + "mp_rank_00_model_states.pt") if found else None


def _verl_listing(directory: Directory, names: list[str]) -> str | None:
    match = next(filter(None, map(VERL_FILE.fullmatch, sorted(names))), None)
    return match and f"model_world_size_{match[2]}_rank_0.pt"


def _rank_files_listing(directory: Directory, names: list[str]) -> str | None:
    """Without their metadata, only a DTensor tells the files of ranks from `epoch_0.pt` and `epoch_1.pt`."""
    if not any(map(RANK_FILE.fullmatch, names)):
        return None
    if "metadata.pkl" in names and b"nested_path_to_metadata" in _head(directory, "metadata.pkl", 1 << 16):
        return "metadata.pkl"
    firsts = sorted(name for name in names if name.endswith("_0.pt"))[:32]
    return next((name for name in firsts if b"\nDTensor\n" in _head(directory, name, 1 << 16)), None)


#: A path has the first format that recognizes it.
FORMATS = {
    "shardkeep": Format(
        "shardkeep", "native.reader:open_native", "native.converter:write", _native_listing, has_manifest=True
    ),
    "megatron": Format("Megatron torch_dist", "megatron:MegatronSource", "megatron:write", _megatron_listing),
    "dcp": Format("PyTorch DCP", "dcp:DcpSource", "dcp:write", _dcp_listing),
    "torch": Format("torch.save", "torch_save.reader:TorchSource", is_file=_is_torch_file, has_ranks=False),
    "hf": Format(
        "Hugging Face safetensors",
        "hf:HfSource",
        "hf_writer:write",
        _hf_listing,
        _is_hf_file,
        has_ranks=False,
        takes_shard_size=True,
        fits_buckets=True,
    ),
    "hf-bin": Format("Hugging Face .bin", "hf_bin:HfBinSource", find_listing=_bin_listing, has_ranks=False),
    "deepspeed": Format("DeepSpeed ZeRO", "deepspeed:DeepSpeedSource", find_listing=_deepspeed_listing),
    "verl": Format("verl", "rank_files:VerlSource", find_listing=_verl_listing),
    "torch-checkpointing": Format(
        "torch-checkpointing", "rank_files:TorchCheckpointingSource", find_listing=_rank_files_listing
    ),
    # An adapter's folder is read as any other safetensors, so no path has this format.
    "peft": Format("PEFT adapter", "hf:HfSource", "hf_writer:write_adapter", has_ranks=False, fits_buckets=True),
}


class Detected(NamedTuple):
    """The format at a path, and the file that lists its entries. With `is_file`, the path is that file's own."""

    format: str
    listing: str
    is_file: bool = False

    def directory(self, path: Directory) -> Directory:
        return path.parent() if self.is_file else path

    def open(self, files: FileSet, location: str) -> Source:
        try:
            source: Source = resolve(FORMATS[self.format].reader)(files, self.listing, location)
        finally:
            files.release()
        return source


def resolve(name: str) -> Any:
    """Import a format's reader or writer."""
    return pkgutil.resolve_name(f"{__package__}.{name}")


def directories_of(path: Paths | list[Directory], storage_options: StorageOptions = None) -> list[Directory]:
    if not isinstance(path, list | tuple):
        return [directory_at(path, storage_options)]  # type: ignore[arg-type]
    if not path:
        raise CheckpointError("The list of directories is empty.")
    directories = [directory_at(each, storage_options) for each in path]
    return list({directory.location: directory for directory in directories}.values())


def open_source(path: Paths | list[Directory], storage_options: StorageOptions = None, *, whole: bool = True) -> Source:
    """Open a checkpoint of any format in this process alone. Unless `whole`, it may lack some of its data files."""
    paths = directories_of(path, storage_options)
    found = {each: detected for each in paths if (detected := detect(each))}
    if not found:
        raise explain(paths[0]) or discovery.not_found(paths[0])

    def open_at(each: Directory) -> Source:
        others = [other for other in paths if other is not each]
        return found[each].open(FileSet([found[each].directory(each), *others]), each.location)

    first, *rest = found
    differing = [each for each in rest if found[each].format != found[first].format]
    if not differing:
        if FORMATS[found[first].format].has_manifest:  # the manifests say which save counts
            source = found[first].open(FileSet(paths), paths[0].location)
        else:
            source = open_at(first)
            differing = [each for each in rest if open_at(each).save_id != source.save_id]
    if differing:
        raise CheckpointError(f"{first.location} and {differing[0].location} hold different checkpoints. Give one.")
    if whole:
        source.check_whole()
    return source


def detect(path: Directory) -> Detected | None:
    names = path.names()
    if not names:
        return _detect_file(path)
    for name, row in FORMATS.items():
        if row.find_listing and (listing := row.find_listing(path, names)):
            is_run = not row.has_manifest and TRACKER in names and ".metadata" in names and _has_trained_on(path, names)
            return None if is_run else Detected(name, listing)
    return None


def _detect_file(path: Directory) -> Detected | None:
    parent, name = path.parent(), path.location.rpartition("/")[2]
    if parent.location == path.location or parent.size(name) is None:
        return None
    head = _head(parent, name, 32)
    matches = (each for each, row in FORMATS.items() if row.is_file and row.is_file(path.location, head))
    return next((Detected(each, name, is_file=True) for each in matches), None)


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
    """Whether a run has saved iterations inside a converted checkpoint, whose top-level files are then stale."""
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
