"""A load through Megatron's API: compare the template with the checkpoint, fill it, and build the result."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from shardkeep import Parts, Shard, StateError, load
from shardkeep._support import (
    DTYPE_NAMES,
    Box,
    Path,
    explain,
    intersect,
    is_lossless,
    log,
    some,
    wait_for_pending,
    whole,
)
from shardkeep.megatron._catalog import Catalog, find_catalog
from shardkeep.megatron._claims import Claim, check_access, claim_of, side_collective
from shardkeep.megatron._kinds import FACTORY, LOCAL, OBJECT, is_sharded, kind_of
from shardkeep.megatron._lowering import dense, pieces_of, register_classes, restored
from shardkeep.megatron.dist_checkpointing.dict_utils import (
    dict_list_map_outplace,
    extract_matching_values,
    merge,
    nested_values,
)
from shardkeep.megatron.dist_checkpointing.validation import StrictHandling

_ABSENT: Any = object()


class _Built:
    """A factory with the shards that it built, as one leaf."""

    def __init__(self, factory: Any) -> None:
        self.merge_fn, self.shards = factory.merge_fn, factory.build()


class Loading:
    """One load. The constructor checks the template on all ranks, and only `read` touches the template."""

    def __init__(
        self, template: Any, path: Path, validate: bool, strict: StrictHandling, group: dist.ProcessGroup | None
    ) -> None:
        self._path, self._group = path, group
        self._target: dict[Any, Any] = {}
        self._filled: dict[int, torch.Tensor] = {}
        self._grown: list[torch.Tensor] = []
        self._narrowed: dict[str, None] = {}
        wait_for_pending()
        with side_collective("Megatron load", group) as call:
            self._catalog = find_catalog(call, path)
            if not isinstance(template, dict):
                raise StateError(f"A sharded state dict is a dict, not a {type(template).__name__}.")
            self._local, rest = extract_matching_values(template, lambda leaf: kind_of(leaf) == LOCAL)
            self._sharded = dict_list_map_outplace(
                lambda leaf: _Built(leaf) if kind_of(leaf) == FACTORY else leaf,
                extract_matching_values(rest, is_sharded)[0],
            )
            shards = _shards_in(self._sharded)
            claims = list(map(claim_of, shards))
            saved = self._catalog.sharded_keys()
            self.unexpected: set[str] = {shard.key for shard in shards} - saved
            missing = call.gather(claims, lambda each: _decide(each, saved, validate), (list[Claim], list[str]))
            self.missing: set[str] = set(missing if strict.value.endswith("_all") else ())
            self._report(strict)
            for shard, claim in zip(shards, claims, strict=True):
                if shard.key in saved:
                    self._ask_for(shard, claim)
            call.barrier()

    def _report(self, strict: StrictHandling) -> None:
        sentences = [
            f"{what}: {some(map(repr, sorted(keys)), 32)}."
            for what, keys in [
                ("Unexpected keys, which this rank asks for and the checkpoint lacks", self.unexpected),
                ("Missing keys, which the checkpoint has and no rank asks for", self.missing),
            ]
            if keys
        ]
        if sentences and strict.value.startswith(("raise", "assume")):
            raise StateError(
                explain(f"{self._path} does not fit the template.", {"See the strict argument.": sentences})
            )
        if sentences and strict.value.startswith("log"):
            log.warning("%s", explain(f"{self._path} does not fit the template.", {"": sentences}))

    def _ask_for(self, shard: Any, claim: Claim) -> None:
        region, catalog = claim.region, self._catalog
        if region.is_object:
            if shard.unique_key not in catalog.objects:
                cells = some(name for name, key in catalog.objects.items() if key == shard.key) or "a tensor"
                raise StateError(f"{shard.unique_key!r} was not saved, and objects do not reshard. There is: {cells}.")
            self._target[shard.unique_key] = None
            return
        node = catalog.tensors.get(region.key)
        if node is None:
            raise StateError(f"{region.key!r} is a ShardedTensor in the template, but was saved as a ShardedObject.")
        if node.shape != region.shape and not (shard.allow_shape_mismatch and len(node.shape) == len(region.shape)):
            raise StateError(
                f"{region.key!r} has the global shape {node.shape} in the checkpoint, but {region.shape} in the "
                "template. If only its padding differs, set allow_shape_mismatch."
            )
        data = shard.data
        if data is None:
            flat = region.flat and (max(0, region.flat[1] - region.flat[0]),)
            data = torch.empty(flat or shard.local_shape, dtype=shard.dtype, device="cpu")
        data = self._filled.setdefault(id(shard), dense(data))
        if not is_lossless(node.dtype, dtype := DTYPE_NAMES.get(data.dtype, "")):
            self._narrowed[f"{region.key!r} ({node.dtype} to {dtype})"] = None
        parts = self._target.setdefault(region.key, Parts([])).parts
        for box, view in pieces_of(region, data):
            if not box.fits(region.shape):
                raise StateError(f"The shard {box} of {region.key!r} lies outside its global shape {region.shape}.")
            kept = intersect(box, whole(node.shape))
            if kept != box:
                self._grown += _margins(view, box, node.shape)
            if kept:
                parts.append(Shard(view if kept == box else view[kept.within(box)], node.shape, kept.offset))

    def read(self, share_reads: bool | None) -> dict[Any, Any]:
        target = self._target | dict.fromkeys(self._catalog.common)
        register_classes()
        load(target, self._path, cast=True, share_reads=share_reads, group=self._group)
        for margin in self._grown:
            margin.zero_()
        if self._narrowed:
            log.warning("The template's dtype can lose information that was saved: %s.", some(self._narrowed))

        def loaded(leaf: Any) -> Any:
            if isinstance(leaf, _Built):
                parts = dict_list_map_outplace(loaded, leaf.shards)
                lacking = any(part is _ABSENT for part in nested_values([parts]))
                return _ABSENT if lacking else leaf.merge_fn(parts)
            if not is_sharded(leaf):
                return leaf
            if leaf.key in self.unexpected:
                return _ABSENT
            return restored(target[leaf.unique_key]) if kind_of(leaf) == OBJECT else self._filled[id(leaf)]

        # In a tuple, a loaded value stays one leaf even if it is a dict or a list.
        wrapped = dict_list_map_outplace(lambda leaf: (loaded(leaf),), self._sharded)
        found = extract_matching_values(wrapped, lambda leaf: leaf[0] is not _ABSENT)[0]
        result = common_of(self._catalog, target)
        merge(result, dict_list_map_outplace(lambda leaf: leaf.obj, self._local))
        merge(result, dict_list_map_outplace(lambda leaf: leaf[0], found))
        return result


def common_of(catalog: Catalog, loaded: dict[Any, Any]) -> dict[Any, Any]:
    return {name: loaded[stored] for stored, name in catalog.common.items()}


def _shards_in(tree: Any) -> list[Any]:
    shards = []
    for leaf in nested_values([tree]):
        shards += _shards_in(leaf.shards) if isinstance(leaf, _Built) else [leaf] * is_sharded(leaf)
    return shards


def _decide(claims: list[list[Claim]], saved: set[str], validate: bool) -> list[str]:
    if validate:
        check_access([[claim for claim in own if claim.region.key in saved] for own in claims])
    return sorted(saved - {claim.region.key for own in claims for claim in own})


def _margins(view: torch.Tensor, box: Box, shape: tuple[int, ...]) -> list[torch.Tensor]:
    """The parts of a box that lie beyond a saved shape."""
    starts = (max(0, size - at) for size, at in zip(shape, box.offset, strict=True))
    return [view[(slice(None),) * axis + (slice(start, None),)] for axis, start in enumerate(starts)]
