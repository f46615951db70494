"""Payloads: what a save writes. `staging.py` has the one for async saves."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from shardkeep._comm.collective import Collective, Reply
from shardkeep._core.planner import Plan
from shardkeep._core.plans import EncodedPlan
from shardkeep._core.tree import Ranges, as_ranges, in_ranges
from shardkeep._errors import CheckpointError, ExistsError
from shardkeep._formats.native import discovery
from shardkeep._formats.native.converter import Converted
from shardkeep._formats.native.manifest import Manifest, SavedDirectory
from shardkeep._formats.native.reader import NativeSource
from shardkeep._io.stored_file import UserFile
from shardkeep._lazy import cached_property
from shardkeep._save import replica_check, user_files
from shardkeep._save.commit import Draft
from shardkeep._save.global_plan import part_names, plan_globally
from shardkeep._save.incremental import guess_unchanged
from shardkeep._save.local_plan import LocalPlan, LocalWrites
from shardkeep._save.options import SaveOptions
from shardkeep._save.sinks import Batch, FileCopy
from shardkeep._storage.directory import Directory

#: Where this rank has put data files before, by their hashes.
Uploaded = dict[tuple[str, str], tuple[Directory, str]]
_PlanReply = tuple[str, dict[str, UserFile], bytes]  # the save's id, its user files, and a hash of the assignments


class Payload(ABC):
    """The first two stages of the save pipeline, which depend on where the data comes from."""

    #: The phase of the report that the time between batches counts towards.
    stage_phase = "write"
    #: Whether the batches hold the user files. If not, these come from `SaveOptions.files`.
    has_user_files = False

    def __init__(self) -> None:
        #: The bytes that this rank writes. It is known before the first batch.
        self.size = 0
        #: The hashes of the replicas that the ranks must agree on. They are known after the last batch.
        self.replica_hashes: replica_check.Digests = {}

    @abstractmethod
    def plan(self, call: Collective, options: SaveOptions) -> Draft:
        """Agree with the other ranks on what each one writes."""

    @abstractmethod
    def stage(self, call: Collective, options: SaveOptions) -> Iterator[Batch]:
        """Yield at least one batch. Each is written before the next is asked for."""

    @cached_property
    def guesses(self) -> dict[str, str]:
        """What `IncrementalSink` groups the tensors by."""
        return {}


class _PlanRequest(NamedTuple):
    """What a rank sends to be planned. The last four fields are its `EncodedPlan`."""

    known: bytes  # the hash of the assignments that the rank has from its last save
    replicas: int
    claims: user_files.Claims
    features: list[str]
    structure: bytes
    geometry: bytes
    contents: bytes
    overlay: bytes


class StatePayload(Payload):
    """A user's state, written straight from its tensors."""

    def __init__(self, local_plan: LocalPlan) -> None:
        super().__init__()
        self.local_plan = local_plan
        self._encoded: EncodedPlan | None = None
        self._assignments: list[bytes] = []
        self._check_finite = False

    @cached_property
    def guesses(self) -> dict[str, str]:
        return guess_unchanged(self.local_plan)

    def plan(self, call: Collective, options: SaveOptions) -> Draft:
        self._check_finite = options.check_finite
        claims = call.run(options.files.claims, "reading files=") if options.files else {}
        return self.assign(call, options.replicas, claims)

    def assign(self, call: Collective, replicas: int, claims: user_files.Claims) -> Draft:
        """Send this rank's local plan to rank 0, and fetch the assignments unless they are those of its last save."""
        global_plan, features = Plan(), set[str]()

        def decide(requests: list[_PlanRequest]) -> Reply[_PlanReply]:
            nonlocal global_plan
            _check_same_replicas([request.replicas for request in requests])
            features.update(*(request.features for request in requests))
            agreed = user_files.agree([request.claims for request in requests])
            planned = plan_globally([request[4:] for request in requests], call.cache.get("planned"))
            call.cache["planned"], global_plan = planned, planned.plan
            is_known = all(request.known == planned.digest for request in requests)
            return Reply((secrets.token_hex(8), agreed, planned.digest), {} if is_known else planned.parts)

        encoded = self._encoded or call.run(
            lambda: self.local_plan.encode(call.world_size == 1), "describing the state"
        )
        known, self._assignments = call.cache.get("assignments", (b"", []))
        request, types = (
            _PlanRequest(known, replicas, claims, self.local_plan.features, *encoded),
            (_PlanRequest, _PlanReply),
        )
        save_id, agreed, digest = call.gather(request, decide, types, split=True, cache_as="plan")
        if digest != known:
            self._assignments = [call.part(name, bytes) for name in part_names(encoded, call.rank)]
            call.cache["assignments"] = digest, self._assignments
        return Draft(save_id, global_plan, agreed, features=features)

    def writes(self, rank: int) -> LocalWrites:
        """Return the items that the plan assigns to this rank."""
        assignments, replica_indexes = self._assignments
        writes = self.local_plan.writes(assignments, replica_indexes, rank, self._check_finite)
        self.size = sum(item.size for item in writes.items)
        return writes

    def stage(self, call: Collective, options: SaveOptions) -> Iterator[Batch]:
        writes = self.writes(call.rank)
        self._hash_replicas(call, writes.compared, options)
        yield Batch(writes.items, self.local_plan.fence)

    def _hash_replicas(self, call: Collective, compared: replica_check.Compared, options: SaveOptions) -> None:
        if options.check_replicas and compared:
            hashes = call.run(lambda: replica_check.hash_replicas(compared, self.local_plan.fence), "hashing replicas")
            for shard_id, by_key in hashes.items():
                self.replica_hashes.setdefault(shard_id, {}).update(by_key)


def _check_same_replicas(replicas: list[int]) -> None:
    if other := next((rank for rank, each in enumerate(replicas) if each != replicas[0]), None):
        raise CheckpointError(
            f"replicas is {replicas[0]} on rank 0 and {replicas[other]} on rank {other}. Give all ranks the same.",
            ranks=[0, other],
        )


class UploadPayload(Payload):
    """A committed save, copied by any number of ranks. They divide the ranks that made it among them, in order."""

    has_user_files = True

    def __init__(self, source: NativeSource, earlier: Uploaded) -> None:
        super().__init__()
        self._source, self._earlier = source, earlier
        self.uploaded: Uploaded = {}

    def plan(self, call: Collective, options: SaveOptions) -> Draft:
        original = self._source.manifest
        plan = Plan(original.tree, original.layouts, list(map(bytes, original.values)))

        def amend(manifest: Manifest) -> Manifest:
            if original.world_size != call.world_size:
                places = [replace(place, ranks=self._writers(place.ranks, call)) for place in manifest.places]
                places = [place for place in places if place.ranks]
                manifest = replace(manifest, world_size=original.world_size, hosts=original.hosts, places=places)
            return replace(manifest, committed_at=original.committed_at, notes=original.notes)

        return Draft(original.save_id, plan, original.user_files, features=original.required_features, amend=amend)

    def _writers(self, ranks: Ranges, call: Collective) -> Ranges:
        """Return the ranks of the original save whose data files `ranks` copy."""
        saved_by = self._source.manifest.world_size
        spans = (range(*(-(-edge * saved_by // call.world_size) for edge in span)) for span in ranks)
        return as_ranges([rank for span in spans for rank in span])

    def stage(self, call: Collective, options: SaveOptions) -> Iterator[Batch]:
        copies, writers = [], self._writers(((call.rank, call.rank + 1),), call)
        for name, record in self._source.manifest.records().items():
            if isinstance(record, UserFile):
                copies.append(FileCopy(self._source, name, record))
            elif in_ranges(writers, record.rank):
                hashes = record.header_hash, record.table_hash
                copies.append(FileCopy(self._source, name, record, self._earlier.get(hashes)))
                self.uploaded[hashes] = options.directory, name
        yield Batch(copies=copies)


class CopyPayload(Payload):
    """A committed save, copied whole by one process. Its manifest stays as it is, but for the list of directories."""

    has_user_files = True

    def __init__(self, source: NativeSource) -> None:
        super().__init__()
        self._source = source

    def plan(self, call: Collective, options: SaveOptions) -> Draft:
        original, target = self._source.manifest, options.directory
        there = call.run(lambda: discovery.look(target).summary, f"looking in {target.location}")
        if there.generation and there.save_id != original.save_id:
            raise ExistsError(f"{target.location} already holds another checkpoint. Choose a new directory.")
        places = [SavedDirectory(call.host, target.label, ((0, original.world_size),))]
        return Draft(original.save_id, Plan(), {}, amend=lambda _: replace(original, places=places))

    def stage(self, call: Collective, options: SaveOptions) -> Iterator[Batch]:
        yield Batch(copies=[FileCopy(self._source, *file) for file in self._source.manifest.records().items()])


class ConvertedPayload(Payload):
    """A checkpoint of any format, which one process writes for all its ranks. It will be found at `location`."""

    def __init__(self, converted: Converted, location: str) -> None:
        super().__init__()
        self._converted, self._location = converted, location

    def plan(self, call: Collective, options: SaveOptions) -> Draft:
        converted, everyone = self._converted, ((0, self._converted.world_size),)
        files = user_files.agree([call.run(options.files.claims, "reading the saved files")])

        def amend(manifest: Manifest) -> Manifest:
            hosts, places = {call.host: everyone}, [SavedDirectory(call.host, self._location, everyone)]
            return replace(manifest, world_size=converted.world_size, hosts=hosts, places=places, notes=converted.notes)

        return Draft(
            secrets.token_hex(8),
            Plan(converted.tree, [], converted.values),
            files,
            features=converted.features,
            amend=amend,
        )

    def stage(self, call: Collective, options: SaveOptions) -> Iterator[Batch]:
        return (Batch(items, rank=rank) for rank, items in self._converted.items.items())
