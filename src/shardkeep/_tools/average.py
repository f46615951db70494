"""`average`: a conversion whose source computes the mean of several checkpoints as it is read."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from shardkeep._core import keys as keypaths
from shardkeep._core.boxes import Box, flat_boxes, whole
from shardkeep._core.tree import COMPOSITES, Branch, Tensor, Tree, Value
from shardkeep._errors import CheckpointError, StateError, explain, some
from shardkeep._formats.conversion import is_training_state
from shardkeep._formats.registry import Paths, open_source
from shardkeep._io.computed import computed_chunk
from shardkeep._io.device_copy import Fence
from shardkeep._io.source import Chunk, Inventory, Source, Visitor
from shardkeep._io.stored_file import StoredFile
from shardkeep._io.tensor_reads import ReadItem, Reads
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._lazy import cached_property
from shardkeep._mapping import adapters, quantization
from shardkeep._mapping.mapped_tensors import FLOATS
from shardkeep._mapping.mapping import Mapping as Entries
from shardkeep._mapping.model_config import read_config
from shardkeep._storage import buffers
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import Path, StorageOptions
from shardkeep._tools.convert import ConvertReport, Format, convert_source, dtype_name

_STEP = 1 << 20  # elements that a thread sums at a time
_COMPARED = 1 << 15
_SCALES = ("lora_alpha", "alpha_pattern", "use_rslora")


def average(
    paths: Sequence[Paths],
    dst: Path,
    *,
    weights: Sequence[float] | None = None,
    keys: str | Iterable[str] | None = None,
    to: Format = "shardkeep",
    dtype: torch.dtype | str | None = None,
    files: Mapping[str, Path] | Path | None = None,
    storage_options: StorageOptions = None,
) -> ConvertReport:
    """Write the weighted mean of checkpoints, summed in float64. Runs in this process alone, in little memory.

    Integer tensors, step counts, state that differs by rank and all other values come from the last checkpoint.

    Args:
        paths: Checkpoints in any formats and layouts, with the same tensors.
        dst: A directory that is absent or empty. It appears whole or not at all.
        weights: One number for each checkpoint, on any scale. By default they are equal.
        keys: Glob patterns of what to write, such as "model". By default all, or for "hf" and "peft" the model.
        to: The format, as for `convert`.
        dtype: The type of the result's floating-point tensors. By default, that of the last checkpoint's.
        files: A config, a tokenizer or other files that the last checkpoint lacks, as for `convert`.
        storage_options: Settings for an object store, beyond those in the environment.
    """
    if isinstance(paths, str | bytes) or not isinstance(paths, Sequence) or not paths:
        raise CheckpointError(f"average takes a list of checkpoints, not {paths!r}.")
    shares, cast = _shares(weights, len(paths)), dtype_name(dtype)
    globs = None if keys is None else keypaths.as_globs(keys, "keys")

    def open_all() -> Source:
        with contextlib.ExitStack() as stack:
            sources = [stack.enter_context(contextlib.closing(open_source(each, storage_options))) for each in paths]
            return _Mean(sources, shares, globs, to in ("hf", "peft"), cast)

    return convert_source(
        open_all, "the checkpoints", dst, to=to, dtype=cast, files=files, storage_options=storage_options
    )


def _shares(weights: Any, count: int) -> list[float]:
    try:
        numbers = [1.0] * count if weights is None else [float(each) for each in weights]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or min(numbers) < 0 or not 0 < sum(numbers) < math.inf:
        raise CheckpointError(f"weights must be {count} numbers from 0 up that are not all 0, not {weights!r}.")
    return [each / sum(numbers) for each in numbers]


def _selected(source: Source, globs: list[str] | None, only_model: bool, is_last: bool) -> Tree:
    """Return the part of a tree that is written. Values come from the last checkpoint, so only it needs every key."""
    has_model = isinstance(source.tree.get("model"), Branch)
    if globs is None and only_model and not has_model:
        entries = Entries(source)
        entries.remove(*(key for key in entries.children(keypaths.ROOT) if is_training_state(entries, key)))
        return entries.tree
    if globs is None and not only_model:
        return source.tree
    names = {key: key for key in source.tree}
    if source.conventions.bare_weights and not has_model:
        names |= {keypaths.join("model", key): key for key in source.tree if key}
    globs = globs or ["model"]
    if is_last:
        chosen = [names[each] for each in keypaths.matching(names, globs, "keys", f"key of {source.location}")]
    else:
        chosen = [names[each] for each in filter(keypaths.matcher(globs, "keys"), names)]
    chosen += [node.same_as for key in chosen if isinstance(node := source.tree[key], Tensor) and node.same_as]
    kept = {ancestor for key in chosen for ancestor in keypaths.lineage(key)} | {keypaths.ROOT}
    return {key: node for key, node in source.tree.items() if key in kept}


def _by_name(source: Source, tree: Tree, as_weights: bool) -> dict[str, tuple[str, Tensor]]:
    """Return each tensor under a name that other formats give it too. The names of a tied one have one result."""
    dtypes = {keypaths.dotted(key): node.dtype for key, node in tree.items() if isinstance(node, Tensor)}
    quantized = [
        *quantization.scales_in(dtypes),
        *(name for name in dtypes if dtypes[name].startswith(("float8", "complex"))),
    ]
    if quantized := quantized + [k for k, node in tree.items() if isinstance(node, Branch) and node.type in COMPOSITES]:
        raise StateError(
            f"{some(map(repr, quantized), 3)} in {source.location} is quantized, sparse or complex. "
            "Leave that out with keys=, or convert the checkpoints to bfloat16 first."
        )
    prefix = "model." if as_weights and isinstance(tree.get("model"), Branch) else ""
    found = {}
    for key, node in tree.items():
        if isinstance(node, Tensor):
            stored = source.tree[node.same_as or key]
            assert isinstance(stored, Tensor)
            found[keypaths.dotted(key).removeprefix(prefix)] = node.same_as or key, stored
    return found


def _check_adapters(sources: list[Source]) -> None:
    """The result has the last one's config, which must give the others' weights the same meaning."""

    paths = {each.location: each.local_files.get(adapters.CONFIG) for each in sources}
    found = [(location, read_config(path)) for location, path in paths.items() if path]
    for (location, config), (next_location, other) in itertools.pairwise(found):
        scales = [name for name in _SCALES if (config.get(name) or None) != (other.get(name) or None)]
        if names := scales + adapters.differences(config, other):
            raise StateError(
                f"The adapters {location} and {next_location} differ in {some(names)}. Merge each into its base model, "
                "and average the models."
            )


class _Mean(Source):
    """The last checkpoint, with the mean in the place of each floating-point tensor."""

    checks = ""

    def __init__(
        self, sources: list[Source], shares: list[float], globs: list[str] | None, only_model: bool, dtype: str | None
    ) -> None:
        last = sources[-1]
        trees = [_selected(source, globs, only_model, source is last) for source in sources]
        super().__init__(last.file_set, last.location, dict(trees[-1]))
        self._sources, self._shares, self._last, self._planning = sources, shares, last, threading.Lock()
        self.format, self.conventions, self.world_size = last.format, last.conventions, last.world_size
        self.user_files, self.records = last.user_files, last.records
        self.notes = {name: note for name, note in last.notes.items() if name not in ("step", "metric")}
        _check_adapters(sources)
        as_weights = any(not isinstance(tree.get("model"), Branch) for tree in trees)
        named = [_by_name(source, tree, as_weights) for source, tree in zip(sources, trees, strict=True)]
        matches = [_match(last, named[-1], source, names) for source, names in zip(sources, named, strict=True)]
        self._terms: dict[str, list[dict[str, Tensor]]] = {}
        for key, node in trees[-1].items():
            if isinstance(node, Tensor):
                stored = node.same_as or key
                counts_steps = not node.shape and keypaths.dotted(key).rpartition(".")[2] == "step"
                if node.dtype in FLOATS and not counts_steps:
                    self._terms[stored] = self._terms[key] = [each[stored] for each in matches]
                    self.tree[key] = Tensor(dtype or node.dtype, node.shape, same_as=node.same_as, numpy=node.numpy)

    def chunks(self, key: str, node: Tensor, box: Box) -> list[Chunk]:
        with self._planning:
            if key not in self._terms:
                return self._last.chunks(key, node, box)
        return [computed_chunk(key, "the mean", whole(node.shape), node.nbytes, partial(self._fill, key, node))]

    def _fill(self, key: str, node: Tensor, offset: int, buffer: memoryview) -> None:
        result = torch.frombuffer(buffer, dtype=DTYPES[node.dtype])
        for at, part in enumerate(result.split(_STEP)):
            start = offset // result.element_size() + at * _STEP
            boxes = flat_boxes(whole(node.shape), start, start + len(part))
            total, wide = _zeros(2 * len(part), torch.float64).chunk(2)
            for source, share, stored in zip(self._sources, self._shares, self._terms[key], strict=True):
                if share:  # or 0 times Inf would give NaN
                    term, *twins = (self._read(source, name, saved, boxes) for name, saved in stored.items())
                    if not all(_are_equal(term, each) for each in twins):
                        raise StateError(
                            f"{some(map(repr, stored))} are tied in {self.location}, but differ in {source.location}. "
                            "Put a checkpoint last in which they are not tied."
                        )
                    total.add_(wide.copy_(term), alpha=share)
            part.copy_(total)
            if part.dtype is torch.float16 and (part.isinf() & total.isfinite()).any():
                raise StateError(f"The mean of {key!r} is infinite as float16. Choose a dtype of a wider range.")

    def _read(self, source: Source, key: str, node: Tensor, boxes: list[Box]) -> torch.Tensor:
        sizes = [box.numel for box in boxes]
        flat = _zeros(sum(sizes), DTYPES[node.dtype])
        views = zip(boxes, flat.split(sizes), strict=True)
        with self._planning:  # a source reads and caches its headers as it goes
            reads = Reads(source, [ReadItem(key, node, box, view.view(box.shape)) for box, view in views])
        for request in reads.requests:
            request.most_threads = 1
        reads.run(Fence())
        return flat

    @property
    def save_id(self) -> str:
        return self._last.save_id

    @property
    def committed_at(self) -> float:
        return self._last.committed_at

    @cached_property
    def local_files(self) -> dict[str, str]:
        return self._last.local_files

    def value(self, key: str, node: Value) -> bytes:
        return self._last.value(key, node)

    def rank_tree(self, rank: int) -> Tree:
        return self._last.rank_tree(rank)

    def shard_count(self, node: Tensor) -> int:
        return 1

    def file(self, name: str) -> StoredFile:
        return self._last.file(name)

    def inventory(self) -> Inventory:
        return self._last.inventory()

    def absent(self) -> list[str]:
        return [problem for source in self._sources for problem in source.absent()]

    def check_whole(self) -> None:
        for source in self._sources:
            source.check_whole()

    def check_copy(self, name: str, directory: Directory, visitor: Visitor | None = None) -> None:
        self._last.check_copy(name, directory)

    def close(self) -> None:
        for source in self._sources:
            source.close()


def _zeros(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Return memory that goes back to the system. In several threads, malloc would keep hundreds of megabytes."""
    return torch.frombuffer(buffers.allocate(count * dtype.itemsize), dtype=dtype, count=count)


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    pairs = zip(a.split(_COMPARED), b.split(_COMPARED), strict=True)
    return all(torch.allclose(x.double(), y.double(), 0, 0, equal_nan=True) for x, y in pairs)


def _match(
    last: Source, wanted: dict[str, tuple[str, Tensor]], source: Source, found: dict[str, tuple[str, Tensor]]
) -> dict[str, dict[str, Tensor]]:
    """Return the tensors of `source` for each that the last checkpoint stores, by all of its tied names."""
    matched: dict[str, dict[str, Tensor]] = {}
    problems = []
    for name in (name for name in wanted if name in found):
        (key, node), (_, other) = wanted[name], found[name]
        # A format without ties has the weight under each of its names.
        matched.setdefault(key, {})[found[name][0]] = other
        if node.shape != other.shape or (node.dtype in FLOATS) != (other.dtype in FLOATS):
            problems.append(
                f"has {name!r} as {other.dtype} {list(other.shape)}, and not {node.dtype} {list(node.shape)}"
            )
    used = {found[name][0] for name in wanted if name in found}
    if lacking := [repr(name) for name, (key, _) in wanted.items() if key not in matched]:
        problems.append(f"lacks {some(lacking, 4)}")
    if others := [repr(name) for name, (key, _) in found.items() if key not in used]:
        problems.append(f"also has {some(others, 4)}")
    if problems:
        advice = "If they are one model in two formats, convert them to one. Otherwise choose with keys= or --keys."
        heading = f"{source.location} cannot be averaged with {last.location}."
        raise StateError(explain(heading, {advice: [f"It {problem}." for problem in problems]}))
    return matched
