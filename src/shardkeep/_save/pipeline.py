"""The save protocol: plan, write, vote, publish."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from shardkeep._comm.collective import Collective, Reply
from shardkeep._core.planner import Plan
from shardkeep._core.plans import EncodedPlan
from shardkeep._errors import CheckpointError, ExistsError
from shardkeep._formats.native.manifest import DataFile, Manifest
from shardkeep._io import block_writes
from shardkeep._io.device_copy import Fence
from shardkeep._io.stored_file import UserFile
from shardkeep._save import replica_check, user_files
from shardkeep._save.commit import Draft, Publisher, Verdict, Vote, count_votes
from shardkeep._save.folder import SaveFolder
from shardkeep._save.global_plan import part_names, plan_globally
from shardkeep._save.incremental import Reuse, SavedFiles, link_file
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.replication import Replicator
from shardkeep._storage.directory import Directory

_PlanReply = tuple[str, dict[str, UserFile], bytes]


class _PlanRequest(NamedTuple):
    held: bytes
    copies: int
    claims: user_files.Claims
    structure: bytes
    geometry: bytes
    contents: bytes
    overlay: bytes


@dataclass(frozen=True)
class SaveReport:
    """What a save did.

    Attributes:
        path: This rank's directory.
        bytes: The size of the checkpoint's files, over all ranks.
        seconds: This rank's time in each phase: "plan", "write" and "commit". An async save adds "stage", and the
            "pause" for which its caller waited.
        slowest_rank: The rank that took longest to write.
    """

    path: str
    bytes: int
    seconds: dict[str, float]
    slowest_rank: int


@dataclass
class SaveOptions:
    directory: Directory
    files: user_files.UserFiles
    overwrite: bool = False
    check_replicas: bool = True
    copies: int = 1
    notes: dict[str, Any] = field(default_factory=dict)
    earlier: SavedFiles | None = None  # what this rank wrote last, if unchanged tensors are to be linked
    not_before: float = 0.0  # the commit time must be later
    committed_at: float | None = None  # of the save that this one is a copy of


class Save:
    """One rank's part in a save. Use it as a context manager around the call, so that a failure is cleared up."""

    def __init__(self, call: Collective) -> None:
        self.call = call
        self.seconds: dict[str, float] = {}
        self.save_id = ""
        self.verdict = Verdict()
        #: Whether the save has failed and is known never to commit.
        self.abandoned = False
        self._clock = time.monotonic()
        self._folder: SaveFolder | None = None
        self._publisher = Publisher(call)
        self._plan = Plan()
        self._user_files: dict[str, UserFile] = {}
        self._files: list[DataFile] = []
        self._replicator: Replicator | None = None
        #: The bytes of this rank's share, and what can be taken over from its last save. Set before the first write.
        self.size = 0
        self.reuse: Reuse | None = None

    @property
    def folder(self) -> SaveFolder:
        assert self._folder is not None
        return self._folder

    def __enter__(self) -> Save:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        call = self.call
        self._plan = Plan()
        if self._replicator:
            self._replicator.close()
            self._replicator = None
        if error is None:
            return
        if call.commit_round is None or self._publisher.lost or (call.settled and call.rounds < call.commit_round):
            self.abandoned = True
            if self._folder:
                self._folder.abandon()
        elif isinstance(error, CheckpointError):
            outcome = (
                "The new checkpoint is committed all the same."
                if self._publisher.published and not isinstance(error, ExistsError)
                else "The outcome is unknown: the path holds the old checkpoint or the new one, whole."
            )
            error.args = (f"{error} {outcome}",)

    def lap(self, phase: str) -> None:
        now = time.monotonic()
        self.seconds[phase] = self.seconds.get(phase, 0.0) + now - self._clock
        self._clock = now

    def run(self, local_plan: LocalPlan, options: SaveOptions) -> SaveReport:
        call = self.call
        blobs = call.run(lambda: local_plan.blobs(call.world_size == 1), "describing the state")
        share = local_plan.share(*self.plan(blobs, options), call.rank)
        self.size = sum(item.size for item in share.items)
        found = self.hash_replicas(share.compared, local_plan.fence, options)
        self.write(share.items, local_plan.fence, options)
        return self.commit(found, options)

    def plan(self, blobs: EncodedPlan, options: SaveOptions) -> tuple[bytes, bytes]:
        """Meet the other ranks, and give this rank's orders and seats."""
        call = self.call
        claims = call.run(lambda: options.files.claims(), "reading files=") if options.files else {}
        held, parts = call.cache.get("parts", (b"", []))
        request = _PlanRequest(held, options.copies, claims, *blobs)
        self.save_id, self._user_files, digest = call.gather(
            request, self._decide_plan, (_PlanRequest, _PlanReply), split=True, cache_as="plan"
        )
        self._folder = SaveFolder(options.directory, self.save_id, call.rank)
        if digest != held:
            parts = [call.part(name, bytes) for name in part_names(blobs, call.rank)]
            call.cache["parts"] = digest, parts
        assignments, replica_indexes = parts
        self.lap("plan")
        return assignments, replica_indexes

    def _decide_plan(self, messages: list[_PlanRequest]) -> Reply[_PlanReply]:
        held, copies, claims = zip(*(message[:3] for message in messages), strict=True)
        if other := next((rank for rank, each in enumerate(copies) if each != copies[0]), None):
            raise CheckpointError(
                f"replicas is {int(copies[0])} on rank 0 and {int(copies[other])} on rank {other}. "
                "Give all ranks the same.",
                ranks=[0, other],
            )
        agreed = user_files.agree(claims)
        local_plans = [message[3:] for message in messages]
        planned = self.call.cache["planned"] = plan_globally(local_plans, self.call.cache.get("planned"))
        self._plan = planned.plan
        parts = {} if set(held) == {planned.digest} else planned.parts
        return Reply((secrets.token_hex(8), agreed, planned.digest), parts)

    def hash_replicas(
        self, compared: replica_check.Compared, fence: Fence, options: SaveOptions
    ) -> replica_check.Digests:
        if not (options.check_replicas and compared):
            return {}
        return self.call.run(lambda: replica_check.hash_replicas(compared, fence), "hashing replicas")

    def write(self, items: Sequence[block_writes.WriteItem], fence: Fence, options: SaveOptions) -> None:
        """Write some of this rank's share, durably, to files of its own. Every rank calls this at least once."""
        call, folder = self.call, self.folder
        doing = f"writing to {folder.directory.location}"
        if options.copies > 1 and self._replicator is None:
            call.run(lambda: folder.join(options.overwrite), doing)
            earlier = self.reuse.earlier.directory if self.reuse else None
            self._replicator = Replicator(call, folder, options.copies, self.size, earlier)

        def write() -> None:
            if folder.leader < 0:
                folder.join(options.overwrite)
            kept, groups = self.reuse.sort(items, fence) if self.reuse else ([], [list(items)])
            groups += [group for file, group in kept if not self._link(file, group)]
            for group in itertools.chain.from_iterable(map(block_writes.split_into_files, groups)):
                name = self._next_name()
                file, hashes = block_writes.write_file(
                    self._replicator or folder.directory, name, call.rank, group, fence
                )
                self._files.append(file)
                if self.reuse:
                    self.reuse.stored(file, group, block_writes.item_digests(group, hashes))
            folder.sync()

        call.run(write, doing)
        self.lap("write")

    def _next_name(self) -> str:
        folder = self.folder
        folder.own_files.append(block_writes.file_name(folder.save_id, self.call.rank, len(folder.own_files)))
        return folder.own_files[-1]

    def _link(self, earlier: DataFile, items: list[block_writes.WriteItem]) -> bool:
        assert self.reuse is not None and self.reuse.earlier.directory is not None
        name = self._next_name()
        if self._replicator:
            linked = self._replicator.link(name, earlier.size, earlier.name)
        else:
            source = self.reuse.earlier.directory
            linked = link_file(self.folder.directory, name, earlier.size, source, earlier.name)
        if linked:
            self._files.append(msgspec.structs.replace(earlier, name=name, rank=self.call.rank))
            self.reuse.stored(self._files[-1], items, None)
        return linked

    def adopt(self, manifest: Manifest, directory: Directory) -> None:
        """In place of `plan` and `write`, for a copy of a committed save whose files the caller puts in `directory`."""
        self.save_id, self._user_files = manifest.save_id, manifest.user_files
        self._folder = SaveFolder(directory, manifest.save_id, self.call.rank)
        self._plan = Plan(manifest.tree, manifest.layouts, list(map(bytes, manifest.values)))
        self._files = [file for file in manifest.data_files if file.rank == self.call.rank]

    def commit(self, found: replica_check.Digests, options: SaveOptions) -> SaveReport:
        call, folder = self.call, self.folder
        location = folder.directory.location
        if self._user_files and options.committed_at is None:
            options.files.copy(call, folder.directory, f"{folder.save_id}/files", self._user_files, folder.leader)
        summary = replica_check.summarise(found)
        vote = Vote(
            call.host, folder.directory.label, folder.leader, folder.found, self._files, self.seconds["write"], summary
        )
        verdict = self.verdict = call.vote(
            vote, lambda votes: self._decide_commit(votes, folder.save_id, options), (Vote, Verdict)
        )
        if verdict.mismatch:
            self._publisher.lost = True
            replica_check.raise_mismatch(call, verdict.mismatch, found)
        self._publisher.publish(folder, verdict)
        self.lap("commit")
        return SaveReport(location, verdict.size, self.seconds, call.global_rank(verdict.slowest))

    def _decide_commit(self, votes: list[Vote], save_id: str, options: SaveOptions) -> Reply[Verdict]:
        draft = Draft(save_id, self._plan, self._user_files, options.notes, options.not_before, options.committed_at)
        return count_votes(votes, draft)
