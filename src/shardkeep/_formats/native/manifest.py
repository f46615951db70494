"""The manifest: a checkpoint's description and its commit record. `docs/format.md` specifies it."""

from __future__ import annotations

import re
from typing import Annotated, Any

import msgspec
import xxhash
from msgspec import Meta, Raw, Struct

from shardkeep._core import gc_pause, keys, limits
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._core.tree import COMPOSITES, Branch, Count, Layout, RankLocal, Tensor, Tree, Value
from shardkeep._errors import CheckpointError, DamageError, StateError, some
from shardkeep._io.source import BLOCK_SIZE
from shardkeep._io.stored_file import UserFile

VERSION = 1
#: The feature of a checkpoint that builds on another, and the end of the names of its entries that hold changes.
DELTA = "delta"
FEATURES = frozenset([*COMPOSITES.values(), DELTA])
HASH = "xxh3_64"
MAX_BYTES = limits.MAX_MANIFEST_BYTES
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_RANKS = 1 << 20
MAX_TENSOR_BYTES = limits.MAX_TENSOR_BYTES

SAVE_ID = re.compile(r"[0-9a-f]{16}\Z")
_NAME = re.compile(r"shardkeep-([0-9]{6,18})\.json\Z")
_TRAILER = re.compile(rb',"checksum":"([0-9a-f]{16})"}\n\Z')
_TRAILER_SIZE = 32
_UNSAFE_CHARACTER = re.compile("[\0\\\\\ud800-\udfff]")
_UNSAFE_PARTS = frozenset(["", ".", ".."])
_NUMPY_DTYPE = re.compile(r"(bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128))\Z")
_MALFORMED = (msgspec.MsgspecError, ValueError, RecursionError)

SaveId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class DataFile(Struct, frozen=True, gc=False):
    name: str
    rank: Count
    size: Count
    header_size: Count
    header_hash: str
    table_hash: str


class SavedDirectory(Struct, gc=False):
    """A directory that took part in the save, with the ranks that wrote to it as half-open ranges."""

    host: str
    path: str
    ranks: tuple[tuple[Count, Count], ...]


class Manifest(Struct, kw_only=True):
    format: str = "shardkeep"
    version: int = VERSION
    required_features: list[str] = []
    hash: str = HASH
    block_size: Annotated[int, Meta(ge=4096, le=BLOCK_SIZE, multiple_of=4096)] = BLOCK_SIZE
    save_id: SaveId
    generation: Count
    committed_at: Annotated[float, Meta(ge=0, le=2**37)]
    supersedes: list[SaveId]
    world_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    hosts: dict[str, tuple[tuple[Count, Count], ...]]
    places: list[SavedDirectory]
    data_files: list[DataFile]
    user_files: dict[str, UserFile]
    notes: dict[str, Any] = {}
    layouts: list[Layout]
    values: list[Raw]
    tree: Tree

    def user_file_name(self, name: str) -> str:
        return f"{self.save_id}/files/{name}"

    def host_of(self, rank: int) -> str:
        spans = ((host, start, stop) for host, ranges in self.hosts.items() for start, stop in ranges)
        return next((host for host, start, stop in spans if start <= rank < stop), "unknown")

    def records(self) -> dict[str, DataFile | UserFile]:
        """Return every file of the checkpoint by name, data files first."""
        user_files = {self.user_file_name(name): file for name, file in self.user_files.items()}
        return {file.name: file for file in self.data_files} | user_files

    def sizes(self) -> dict[str, int]:
        return {name: record.size for name, record in self.records().items()}


class RankTree(Struct):
    """The subtrees that one rank keeps for itself."""

    values: list[Raw]
    tree: Tree


class _Preamble(Struct):
    """The fields that say whether a manifest is readable. Only the first two keep their types in every version."""

    format: str
    version: int
    required_features: Raw = Raw(b"null")
    hash: Raw = Raw(b"null")


def file_name(generation: int) -> str:
    return f"shardkeep-{generation:06d}.json"


def generations(names: list[str]) -> list[int]:
    """The generations of the manifests among `names`, ascending."""
    found = ((int(match[1]), name) for name in names if (match := _NAME.match(name)))
    return sorted(generation for generation, name in found if name == file_name(generation))


def is_safe_name(name: str) -> bool:
    """Whether a relative name stays inside its directory."""
    return not _UNSAFE_CHARACTER.search(name) and _UNSAFE_PARTS.isdisjoint(name.split("/"))


def base_of(manifest: Manifest) -> tuple[str, str]:
    """Return the save id of a delta's base, and the name of its directory, which lies beside the delta's."""
    save_id, name = manifest.notes.get("base"), manifest.notes.get("base_name")
    if not (isinstance(save_id, str) and SAVE_ID.match(save_id) and isinstance(name, str)):
        raise ValueError("it is a delta, and names no base")
    if not is_safe_name(name) or "/" in name:
        raise ValueError(f"its base, {name[:200]!r}, is not beside it")
    return save_id, name


def encode(manifest: Manifest) -> bytes:
    """Encode a manifest, unless a reader would refuse it. Committing such a one would remove a good checkpoint."""
    body = msgspec.json.encode(manifest)
    if len(body) - 1 + _TRAILER_SIZE > MAX_BYTES:
        raise limits.manifest_too_large(manifest.tree)
    try:
        with gc_pause.paused():
            _parse(body)
        if not generations([file_name(manifest.generation)]):
            raise ValueError("the directory has used up its generations")
    except _MALFORMED as error:
        raise StateError(f"This checkpoint would not load, so it is not saved: {str(error)[:300]}.") from None
    body = body[:-1]
    return body + b',"checksum":"%s"}\n' % xxhash.xxh3_64_hexdigest(body).encode()


def decode(data: bytes, where: str) -> Manifest:
    """Parse and check a manifest. Raises `DamageError`, or `CheckpointError` for one from a newer release."""
    trailer = _TRAILER.match(data[-_TRAILER_SIZE:])
    if trailer and trailer[1].decode() != xxhash.xxh3_64_hexdigest(memoryview(data)[:-_TRAILER_SIZE]):
        raise DamageError(f"{where} is damaged: its contents do not match its checksum.{_newer_hint(data)}")
    try:
        reason = _why_unsupported(data)
        if reason:
            raise CheckpointError(f"{where} {reason}. Upgrade shardkeep to open it.")
        if not trailer:
            raise ValueError("it does not end with its checksum, so it was cut or edited")
        return _parse(data)
    except _MALFORMED as error:
        raise DamageError(f"{where} is damaged: {str(error)[:300]}.") from None


def _parse(data: bytes) -> Manifest:
    manifest = msgspec.json.decode(data, type=Manifest)
    _check(manifest)
    return manifest


def decode_rank_tree(data: bytes, rank: int, shared: Tree, where: str) -> RankTree:
    try:
        local = msgspec.json.decode(data, type=RankTree)
        roots = {key for key, node in shared.items() if isinstance(node, RankLocal) and node.holds(rank)}
        if not roots <= local.tree.keys():
            raise ValueError(f"it lacks {some(sorted(roots - local.tree.keys()))}")
        _check_tree(local.tree, roots, [], len(local.values))
        for key, node in local.tree.items():
            if isinstance(node, RankLocal):
                raise ValueError(f"{key[:200]!r} is a per-rank entry inside another")
            if isinstance(node, Tensor) and (node.rank != rank or node.same_as is not None):
                raise ValueError(f"{key[:200]!r} is not stored with the rank that keeps it")
    except _MALFORMED as error:
        raise DamageError(f"The per-rank state in {where} is damaged: {str(error)[:300]}.") from None
    return local


def _why_unsupported(data: bytes) -> str | None:
    preamble = msgspec.json.decode(data, type=_Preamble)
    if preamble.format != "shardkeep" or preamble.version < 1:
        raise ValueError("it is not a shardkeep manifest")
    if preamble.version > VERSION:
        return f"has format version {preamble.version}, which is newer than this release reads ({VERSION})"
    unknown = sorted(msgspec.json.decode(preamble.required_features, type=set[str]) - FEATURES)
    if unknown:
        return f"needs features that this release lacks: {some(name[:80] for name in unknown)}"
    algorithm = msgspec.json.decode(preamble.hash, type=str)
    return None if algorithm == HASH else f"uses the hash {algorithm[:40]!r}, which this release lacks"


def _newer_hint(data: bytes) -> str:
    try:
        reason = _why_unsupported(data)
    except _MALFORMED:
        return ""
    return f" It also says that it {reason}." if reason else ""


def _check(manifest: Manifest) -> None:
    sizes = manifest.sizes()
    for name in sizes:
        if not is_safe_name(name):
            raise ValueError(f"the file name {name[:200]!r} is not that of a file inside the checkpoint's directory")
    if len(sizes) != len(manifest.data_files) + len(manifest.user_files):
        raise ValueError("it lists a file twice")
    for file in manifest.data_files:
        if not 8 < file.header_size <= min(file.size, MAX_HEADER_BYTES) or file.rank >= manifest.world_size:
            raise ValueError(f"its record of {file.name} is impossible")
    for layout in manifest.layouts:
        if not len(layout.offsets) == len(layout.shapes) == len(layout.holders):
            raise ValueError("a layout's lists differ in length")
    for groups in (list(manifest.hosts.values()), [place.ranks for place in manifest.places]):
        if sum(_count_ranks(ranges, manifest.world_size) for ranges in groups) > manifest.world_size:
            raise ValueError("it puts a rank in two places")
    for key, node in manifest.tree.items():
        if isinstance(node, RankLocal) and _count_ranks(node.ranks, manifest.world_size) > len(manifest.data_files):
            raise ValueError(f"{key[:200]!r} is kept by more ranks than have files")
    if not isinstance(manifest.tree.get(keys.ROOT), Branch):
        raise ValueError("its tree has no root")
    stored = _check_tree(manifest.tree, {keys.ROOT}, manifest.layouts, len(manifest.values))
    on_disk = sum(file.size for file in manifest.data_files)
    if DELTA in manifest.required_features:
        base_of(manifest)
    elif stored > on_disk:
        raise ValueError(f"it declares {stored:,} bytes of tensors, but its files have only {on_disk:,}")


def _count_ranks(ranges: tuple[tuple[int, int], ...], world_size: int) -> int:
    edges = [edge for span in ranges for edge in span]
    if not edges or edges[-1] > world_size or any(a >= b for a, b in zip(edges, edges[1:], strict=False)):  # noqa: RUF007
        raise ValueError("a list of ranks is impossible")
    return sum(stop - start for start, stop in ranges)


def _check_tree(tree: Tree, roots: set[str], layouts: list[Layout], values: int) -> int:
    """Check what can be checked without reading data, and return the bytes of tensors that the tree declares."""
    branches: set[str] = set()
    stored = 0
    for key, node in tree.items():
        if key not in roots:
            parent, slash, name = key.rpartition("/")
            if parent not in branches or not name or (slash and not parent):
                raise ValueError(f"{key[:200]!r} has no parent")
        if isinstance(node, Tensor):
            _check_tensor(key, node, tree, layouts)
            stored += node.nbytes if node.same_as is None else 0
        elif isinstance(node, Branch):
            if fault := limits.branch_fault(key, node.type, node.detail):
                raise ValueError(fault)
            branches.add(key)
        elif isinstance(node, Value) and node.index is not None and node.index >= values:
            raise ValueError(f"{key!r} points at no value")
    return stored


def _check_tensor(key: str, node: Tensor, tree: Tree, layouts: list[Layout]) -> None:
    if node.dtype not in ITEMSIZE:
        raise ValueError(f"{key!r} has the unknown dtype {node.dtype[:40]!r}")
    if node.numpy and not _NUMPY_DTYPE.match(node.dtype):
        raise ValueError(f"{key!r} is a NumPy array of {node.dtype}, which NumPy lacks")
    if 0 in node.shape and (fault := limits.empty_tensor_fault(key, node.dtype, node.shape)):
        raise ValueError(fault)
    if node.same_as is not None:
        twin = tree.get(node.same_as)
        if not (isinstance(twin, Tensor) and twin.same_as is None and twin.shape == node.shape):
            raise ValueError(f"{key!r} is tied to no such tensor")
        if twin.dtype != node.dtype:
            raise ValueError(f"{key!r} is tied to a tensor of another dtype")
    elif node.layout is not None and (node.layout >= len(layouts) or layouts[node.layout].shape != node.shape):
        raise ValueError(f"{key!r} has no layout of its shape")
