"""Turn a sharded state dict into one flat state to save: the ranks check their shards and choose the writers."""

from __future__ import annotations

import contextlib
import copy
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist
import xxhash

from shardkeep import CheckpointError, Parts, Shard, StateError
from shardkeep._support import ASIDE, NOTE, Collective, Path, Reply, encode_value, keys, log, name_ranks, some
from shardkeep.megatron._claims import Claim, ShardRegion, check_access, claim_of, side_collective
from shardkeep.megatron._kinds import FACTORY, LOCAL, kind_of
from shardkeep.megatron._lowering import dense, pieces_of, storable
from shardkeep.megatron._saving import Saving
from shardkeep.megatron.dist_checkpointing.core import CheckpointingException
from shardkeep.megatron.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from shardkeep.megatron.dist_checkpointing.mapping import apply_factories

_NOTED_BYTES = 1 << 20


class NoDirectory(CheckpointingException, FileNotFoundError):
    pass


class _Choice(NamedTuple):
    """What a rank keeps of the last agreement. It holds for as long as no rank's `basis` changes."""

    basis: bytes = b""
    validated: bool = False
    name: bytes = b""  # of the agreement
    own: Sequence[int] = ()  # the indices of the shards that go in this rank's local plan
    aside: Sequence[str] = ()  # the names in the common state that a tensor has as its key


class _Check(NamedTuple):
    """What a rank sends at every save."""

    agreement: bytes  # the name of its last one, if that still holds
    common: dict[str, int]  # a hash of each entry of its common state
    absent: bool  # whether the directory is missing


class _Structure(NamedTuple):
    """What a rank sends when some rank's shards have changed."""

    claims: list[Claim]
    names: list[str]  # of the common state, from rank 0
    group_leader: int | None


def sharded_save(
    sharded_state_dict: Any, path: Path, strategy: Any, validate: bool, preprocess: Callable[[Any], Any] | None
) -> Saving:
    """Check the shards, and return a save that has not started yet. Every rank calls this."""
    with side_collective("Megatron save") as call:
        saving = choose(call, sharded_state_dict, path, _group_leader(strategy), validate, preprocess)
    if isinstance(saving, NoDirectory):
        raise saving
    return saving


def choose(
    call: Collective,
    state_dict: Any,
    path: Path,
    group_leader: int | None,
    validate: bool,
    preprocess: Callable[[Any], Any] | None,
) -> Saving | NoDirectory:
    """Choose each shard's writers. Claims go to rank 0 only if some rank's have changed since the last save."""
    if not isinstance(state_dict, dict):
        raise StateError(f"A sharded state dict is a dict, not a {type(state_dict).__name__}.")
    apply_factories(state_dict)
    marked, common = extract_matching_values(state_dict, lambda leaf: kind_of(leaf) is not None)
    shards = [leaf for leaf in nested_values(marked) if kind_of(leaf) != LOCAL]
    for shard in shards:
        if kind_of(shard) == FACTORY:
            raise StateError(f"A factory built another, {shard.key!r}. It must build shards.")
    claims = list(map(claim_of, shards))
    is_first = call.rank == 0
    names = [name for name in common if isinstance(name, str)] if is_first else []
    structure = _Structure(claims, names, group_leader)
    basis = xxhash.xxh3_128_digest(msgspec.msgpack.encode(structure))
    choice: _Choice = call.cache.get("choice", _Choice())
    holds = choice.basis == basis and choice.validated >= validate
    absent = is_first and "://" not in str(path) and not os.path.isdir(path)
    compared = _digests(preprocess(copy.deepcopy(common)) if preprocess else common) if validate else {}
    check = _Check(choice.name * holds, compared, absent)
    unchanged, no_directory = call.gather(check, _compare, (_Check, tuple[bool, bool]), split=True)
    if no_directory:
        return NoDirectory(f"{path} is not a directory. Create it on rank 0 before the save.")
    if not unchanged:
        name, aside = call.gather(
            structure, lambda each: _decide(each, validate), (_Structure, tuple[bytes, list[str]]), split=True
        )
        own = call.part(call.rank, list[int])
        choice = call.cache["choice"] = _Choice(basis, validate, name, own, aside)
    state = _lower([(shards[index], claims[index]) for index in choice.own])
    note = _add_common(state, common, choice.aside) if is_first else {}
    call.barrier()
    return Saving(path, state, {NOTE: note})


def _add_common(state: dict[Any, Any], common: dict[Any, Any], aside: Sequence[str]) -> dict[str, Any]:
    """Copy the common state into `state` now, which is when Megatron writes it. Return the manifest's note."""
    stored = {name + ASIDE if name in aside else name: value for name, value in common.items()}
    state |= copy.deepcopy(stored)
    note: dict[str, Any] = {"names": [keys.component(name) for name in stored if isinstance(name, str)]}
    tensor_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in nested_values(common))
    if tensor_bytes <= _NOTED_BYTES and len(encoded := _encoded(common)) in range(1, _NOTED_BYTES):
        note["encoded"] = encoded.decode()
    return note


def _group_leader(strategy: Any) -> int | None:
    """With the fully parallel wrapper, the first rank of the group whose replicas share the writing."""
    if not hasattr(strategy, "parallelization_group") or not dist.is_initialized():
        return None
    return min(dist.get_process_group_ranks(strategy.parallelization_group or dist.group.WORLD))


def _encoded(value: Any) -> bytes:
    """Encode a value, or return b"" if it is not plain data. The save walks or refuses such a value of rank 0's."""
    with contextlib.suppress(CheckpointError):
        return encode_value(value)
    return b""


def _digests(common: dict[Any, Any]) -> dict[str, int]:
    return {repr(name): xxhash.xxh3_64_intdigest(_encoded(value)) for name, value in common.items()}


def _compare(checks: list[_Check]) -> tuple[bool, bool]:
    agreements, commons, absent = zip(*checks, strict=True)
    first = commons[0]
    if differing := {rank: own.items() ^ first.items() for rank, own in enumerate(commons) if own != first}:
        which = some(sorted({name for pairs in differing.values() for name, _ in pairs}))
        log.warning("The common state of %s differs from rank 0's, which is saved: %s.", name_ranks(differing), which)
    return all(agreements) and len(set(agreements)) == 1, absent[0]


def _decide(structures: list[_Structure], validate: bool) -> Reply[tuple[bytes, list[str]]]:
    claims, names, teams = zip(*structures, strict=True)
    if validate:
        check_access(claims)
    writers: dict[ShardRegion, int] = {}
    for rank, own in enumerate(claims):
        for claim in own:
            if claim.main:
                writers.setdefault(claim.region, rank)
    written = {region.key for region in writers}
    if unwritten := {claim.region.key for own in claims for claim in own} - written:
        raise StateError(f"No rank has the main replica, with replica_id 0, of {some(map(repr, sorted(unwritten)))}.")
    parts = {}
    for rank, own in enumerate(claims):
        group_leader, chosen = teams[rank], {}
        for index, (region, main, _) in enumerate(own):
            writer = writers.get(region)
            helps = (
                group_leader is not None
                and writer is not None
                and teams[writer] == group_leader
                and not region.is_object
            )
            if (main and writer == rank) or (helps and region not in chosen):
                chosen[region] = index
        parts[rank] = list(chosen.values())
    tensors = {region.key for region in writers if not region.is_object}
    return Reply((secrets.token_bytes(8), [name for name in names[0] if name in tensors]), parts)


def _lower(shards: list[tuple[Any, Claim]]) -> dict[Any, Any]:
    state: dict[Any, Any] = {}
    for shard, (region, _, _) in shards:
        if region.is_object:
            state[shard.unique_key] = storable(shard.data)
            continue
        if shard.data is None:
            raise StateError(f"A shard of {region.key!r} has no data to save.")
        data = dense(shard.data)
        pieces = [Shard(view, region.shape, box.offset) for box, view in pieces_of(region, data)]
        state.setdefault(region.key, Parts([])).parts += pieces or [Shard(data.reshape(0), region.shape, (0,))]
    return state
