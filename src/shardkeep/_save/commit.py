"""The end of a save: the ranks' votes become a manifest, which is then published in every directory."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from shardkeep._comm.collective import Collective, Reply
from shardkeep._core.planner import Plan
from shardkeep._core.tree import as_ranges
from shardkeep._errors import ERROR_TYPES, CheckpointError, ExistsError, StateError, explain, log, some
from shardkeep._formats.native import manifest as manifests
from shardkeep._formats.native.discovery import ManifestSummary
from shardkeep._formats.native.manifest import DataFile, Manifest, SavedDirectory
from shardkeep._io.phases import Phases
from shardkeep._io.stored_file import UserFile
from shardkeep._save import replica_check
from shardkeep._save.folder import SaveFolder

_ANCESTORS = 32  # how many superseded saves a manifest remembers; older ones lose by their commit time
_KEYS_NAMED = 8

_Failure = tuple[str, str, int]  # the type of an error, its message, and the rank


class Vote(msgspec.Struct, array_like=True):
    host: str
    path: str
    leader: int
    found: ManifestSummary
    files: list[DataFile]
    delay: float  # see `delay_of`
    replicas: replica_check.Summary
    not_finite: list[str] = []

    def object_to(self, keys: Iterable[str]) -> None:
        """Vote against a save for the NaN or Inf under `keys`. A vote takes only as many as the error can use."""
        self.not_finite = sorted(keys)[: _KEYS_NAMED + 1]


def delay_of(phases: Phases) -> float:
    """Return a figure that is largest on the rank that held a save up most, with no clock in common.

    The plan's rounds end on all ranks together, so the rank that came to them last has spent the least time in them.
    """
    seconds = phases.seconds
    return seconds.get("stage", 0.0) + seconds["write"] - (seconds["plan"] - phases.before["plan"])


class CommitDecision(msgspec.Struct, array_like=True):
    mismatch: replica_check.Mismatch | None = None
    generation: int = 0
    supersedes: list[str] = []
    arbiter: int = 0  # the leader that publishes first, and so settles a race with another job
    places: int = 1
    size: int = 0
    slowest: int = 0
    committed_at: float = 0.0
    notes: dict[str, Any] = {}


@dataclass
class Draft:
    """What rank 0 knows of the manifest before the vote."""

    save_id: str
    plan: Plan
    user_files: dict[str, UserFile]
    notes: dict[str, Any] = field(default_factory=dict)
    not_before: float = 0.0
    features: Iterable[str] = ()  # that a reader needs for the shared tree or for any rank's own
    #: Changes the finished manifest, for a save that stands for another one or for other ranks.
    amend: Callable[[Manifest], Manifest] | None = None


def count_votes(votes: list[Vote], draft: Draft) -> Reply[CommitDecision]:
    """On rank 0: return the verdict for all ranks, and the manifest for the leaders."""
    _check_finite(votes)
    if mismatch := replica_check.find_mismatch([vote.replicas for vote in votes]):
        return Reply(CommitDecision(mismatch), {})
    members: dict[int, list[int]] = {}
    hosts: dict[str, list[int]] = {}
    for rank, vote in enumerate(votes):
        members.setdefault(vote.leader, []).append(rank)
        hosts.setdefault(vote.host, []).append(rank)
    if len(paths := list(dict.fromkeys(vote.path for vote in votes))) > 1:
        if odd := [rank for rank, vote in enumerate(votes) if "://" in vote.path and vote.path != votes[0].path]:
            raise CheckpointError(
                f"Rank 0 saves to {votes[0].path} and rank {odd[0]} to {votes[odd[0]].path}. Give all ranks one URL.",
                ranks=odd,
            )
        log.info("The ranks save to different paths (%s). Together these hold one checkpoint.", some(paths, 4))
    found = sorted((votes[leader].found for leader in members), key=lambda summary: -summary.generation)
    older = [each.save_id for each in found if each.save_id]
    ancestors = [*dict.fromkeys(ancestor for each in found for ancestor in each.supersedes)][:_ANCESTORS]
    manifest = Manifest(
        required_features=sorted(draft.features),
        save_id=draft.save_id,
        generation=found[0].generation + 1,
        committed_at=max(time.time(), draft.not_before + 1e-3, *(each.committed_at + 1e-3 for each in found)),
        supersedes=list(dict.fromkeys(older + ancestors)),
        world_size=len(votes),
        hosts={host: as_ranges(ranks) for host, ranks in hosts.items()},
        places=[
            SavedDirectory(votes[rank].host, votes[rank].path, as_ranges(ranks)) for rank, ranks in members.items()
        ],
        data_files=[file for vote in votes for file in vote.files],
        user_files=draft.user_files,
        notes=draft.notes,
        layouts=draft.plan.layouts,
        values=list(map(msgspec.Raw, draft.plan.values)),
        tree=draft.plan.tree,
    )
    supersedes = manifest.supersedes
    manifest = draft.amend(manifest) if draft.amend else manifest
    data = manifests.encode(manifest)
    verdict = CommitDecision(
        generation=manifest.generation,
        supersedes=supersedes,
        arbiter=min(members, key=lambda leader: (votes[leader].host, votes[leader].path)),
        places=len(members),
        size=len(data) + sum(manifest.sizes().values()),
        committed_at=manifest.committed_at,
        notes=manifest.notes,
        slowest=max(range(len(votes)), key=lambda rank: votes[rank].delay),
    )
    return Reply(verdict, {"manifest": data})


def _check_finite(votes: list[Vote]) -> None:
    if ranks := [rank for rank, vote in enumerate(votes) if vote.not_finite]:
        found = sorted({key for vote in votes for key in vote.not_finite})
        named = ", ".join(map(repr, found[:_KEYS_NAMED])) + " and more" * (len(found) > _KEYS_NAMED)
        advice = "If an Inf is intended, as in a mask, make it a buffer and put the module itself in the state."
        heading = f"check_finite refuses the save to {votes[0].path}."
        raise StateError(explain(heading, {advice: [f"There is NaN or Inf in {named}."]}), ranks=ranks)


class Committer:
    """Publishes a manifest. After a failure, `lost` and `published` tell whether the save has committed."""

    def __init__(self, call: Collective) -> None:
        self._call = call
        self.lost = False  # the vote passed, and yet nothing was published
        self.published = False

    def publish(self, folder: SaveFolder, verdict: CommitDecision) -> None:
        """Publish in the arbiter's directory, then in the others. Remove the old save once the new one is durable."""
        call, generation = self._call, verdict.generation
        manifest = call.part("manifest", bytes) if folder.leads else b""
        doing = f"committing {folder.directory.location}"

        def prepare() -> CheckpointError | None:
            return _failure_of(folder.prepare, manifest)

        def publish() -> CheckpointError | None:
            failure = _failure_of(folder.publish, manifest, generation)
            if failure and not folder.holds(manifest, generation):
                return failure
            folder.directory.sync()
            try:
                folder.confirm(generation)
            except ExistsError as overtaken:
                return overtaken
            return None

        def clear() -> None:
            folder.remove_superseded(generation, verdict.supersedes)

        if verdict.places > 1:
            self._give_up_on(call.run(prepare, doing) if folder.leads else None)
        self._give_up_on(call.run(publish, doing) if call.rank == verdict.arbiter else None)
        self.published = True
        if verdict.places > 1:
            if folder.leads and call.rank != verdict.arbiter and (failure := call.run(publish, doing)):
                raise failure
            call.barrier()
        if folder.leads:
            call.run(clear, f"removing the checkpoint that {folder.directory.location} held before")
        call.barrier()

    def _give_up_on(self, error: CheckpointError | None) -> None:
        """Raise any rank's `error` on all ranks. Such an error leaves no manifest, so all may remove their data."""
        call = self._call
        own = (type(error).__name__, f"On rank {call.rank} (host {call.host}): {error}", call.rank) if error else None
        failure = call.gather(own, _first_failure, (_Failure | None, _Failure | None))
        if failure:
            self.lost = True
            kind, message, rank = failure
            raise error if error and call.world_size == 1 else ERROR_TYPES[kind](message, ranks=[rank])


def _first_failure(failures: list[_Failure | None]) -> _Failure | None:
    return next(filter(None, failures), None)


def _failure_of(step: Callable[..., None], *args: object) -> CheckpointError | None:
    try:
        step(*args)
    except CheckpointError as error:
        return error
    return None
