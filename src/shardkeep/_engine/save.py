"""The save protocol: plan, write, vote, publish."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from shardkeep._cluster.call import Call, Reply
from shardkeep._engine import replicas, user_files, writing
from shardkeep._engine.copying import Fence
from shardkeep._engine.mirroring import Mirror
from shardkeep._engine.offering import Offer, part_names, plan_offers
from shardkeep._engine.site import Site
from shardkeep._engine.unchanged import Memory, Reuse
from shardkeep._errors import ERROR_TYPES, CheckpointError, ExistsError, log, printable, some
from shardkeep._formats import manifest as manifests
from shardkeep._formats.discovery import Sighting
from shardkeep._formats.manifest import DataFile, Manifest, Place, UserFile
from shardkeep._plan.planner import Plan
from shardkeep._plan.tree import as_ranges
from shardkeep._storage.directory import Directory

_ANCESTORS = 32  # how many superseded saves a manifest remembers; older ones lose by their commit time

_encode = msgspec.msgpack.encode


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
    earlier: Memory | None = None  # what this rank wrote last, if unchanged tensors are to be linked
    not_before: float = 0.0  # the commit time must be later
    committed_at: float | None = None  # of the save that this one is a copy of


class _Vote(msgspec.Struct, array_like=True):
    host: str
    path: str
    leader: int
    found: Sighting
    files: list[DataFile]
    seconds: float
    replicas: replicas.Summary


class Verdict(msgspec.Struct, array_like=True):
    dispute: replicas.Dispute | None = None
    generation: int = 0
    supersedes: list[str] = []
    arbiter: int = 0  # the leader that publishes first, and so settles a race with another job
    places: int = 1
    size: int = 0
    slowest: int = 0
    committed_at: float = 0.0
    notes: dict[str, Any] = {}


class Save:
    """One rank's part in a save. Use it as a context manager around the call, so that a failure is cleared up."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.seconds: dict[str, float] = {}
        self.save_id = ""
        self.verdict = Verdict()
        #: Whether the save has failed and is known never to commit.
        self.abandoned = False
        self._clock = time.monotonic()
        self._site: Site | None = None
        self._lost = False  # the vote passed, and yet nothing was published
        self._published = False
        self._plan = Plan()
        self._user_files: dict[str, UserFile] = {}
        self._files: list[DataFile] = []
        self._mirror: Mirror | None = None
        #: The bytes of this rank's share, and what can be taken over from its last save. Set before the first write.
        self.size = 0
        self.reuse: Reuse | None = None

    @property
    def site(self) -> Site:
        assert self._site is not None
        return self._site

    def __enter__(self) -> Save:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        call = self.call
        self._plan = Plan()
        if self._mirror:
            self._mirror.close()
            self._mirror = None
        if error is None:
            return
        if call.commit_round is None or self._lost or (call.settled and call.rounds < call.commit_round):
            self.abandoned = True
            if self._site:
                self._site.abandon()
        elif isinstance(error, CheckpointError):
            outcome = (
                "The new checkpoint is committed all the same."
                if self._published and not isinstance(error, ExistsError)
                else "The outcome is unknown: the path holds the old checkpoint or the new one, whole."
            )
            error.args = (f"{error} {outcome}",)

    def lap(self, phase: str) -> None:
        now = time.monotonic()
        self.seconds[phase] = self.seconds.get(phase, 0.0) + now - self._clock
        self._clock = now

    def run(self, offer: Offer, options: SaveOptions) -> SaveReport:
        call = self.call
        blobs = call.run(lambda: offer.blobs(call.world_size == 1, call.progress), "describing the state")
        share = offer.share(*self.plan(blobs, options), call.rank)
        self.size = sum(item.size for item in share.items)
        found = self.hash_replicas(share.compared, offer.fence, options)
        self.write(share.items, offer.fence, options)
        return self.commit(found, options)

    def plan(self, blobs: list[bytes], options: SaveOptions) -> tuple[bytes, bytes]:
        """Meet the other ranks, and give this rank's orders and seats."""
        call = self.call
        claims = call.run(lambda: options.files.claims(call.progress), "reading files=") if options.files else {}
        reply = call.exchange([*blobs, _encode(claims)], self._decide_plan, memo="offer")
        self.save_id, self._user_files = msgspec.msgpack.decode(reply, type=tuple[str, dict[str, UserFile]])
        self._site = Site(options.directory, self.save_id, call.rank)
        orders, seats = call.parts(*part_names(blobs, call.rank))
        self.lap("plan")
        return orders, seats

    def _decide_plan(self, offers: list[Sequence[bytes]]) -> Reply:
        claims = {blobs[-1]: msgspec.msgpack.decode(blobs[-1], type=user_files.Claims) for blobs in offers}
        agreed = user_files.agree([claims[blobs[-1]] for blobs in offers])
        self._plan, parts = plan_offers(offers)
        return Reply(_encode((secrets.token_hex(8), agreed)), parts)

    def hash_replicas(self, compared: replicas.Compared, fence: Fence, options: SaveOptions) -> replicas.Digests:
        if not (options.check_replicas and compared):
            return {}
        return self.call.run(lambda: replicas.hash_replicas(compared, fence, self.call.progress), "hashing replicas")

    def write(self, items: Sequence[writing.Item], fence: Fence, options: SaveOptions) -> None:
        """Write some of this rank's share, durably, to files of its own. Every rank calls this at least once."""
        call, site = self.call, self.site
        doing = f"writing to {site.directory.location}"
        if options.copies > 1 and self._mirror is None:
            call.run(lambda: site.join(options.overwrite), doing)
            earlier = self.reuse.earlier.directory if self.reuse else None
            self._mirror = Mirror(call, site, options.copies, self.size, earlier)

        def write() -> None:
            if site.leader < 0:
                site.join(options.overwrite)
            kept, groups = self.reuse.sort(items, fence, call.progress) if self.reuse else ([], [list(items)])
            groups += [group for file, group in kept if not self._link(file, group)]
            for group in itertools.chain.from_iterable(map(writing.split_into_files, groups)):
                name = self._next_name()
                file, hashes = writing.write_file(
                    self._mirror or site.directory, name, call.rank, group, fence, call.progress
                )
                self._files.append(file)
                if self.reuse:
                    self.reuse.stored(file, group, writing.item_digests(group, hashes))
            site.sync()

        call.run(write, doing)
        self.lap("write")

    def _next_name(self) -> str:
        site = self.site
        site.own_files.append(writing.file_name(site.save_id, self.call.rank, len(site.own_files)))
        return site.own_files[-1]

    def _link(self, earlier: DataFile, items: list[writing.Item]) -> bool:
        assert self.reuse is not None and self.reuse.earlier.directory is not None
        name = self._next_name()
        with self.call.excused():  # an object store copies in one request, with a deadline of its own
            if self._mirror:
                linked = self._mirror.link(name, earlier.size, earlier.name)
            else:
                linked = self.site.directory.link(name, earlier.size, self.reuse.earlier.directory, earlier.name)
        if linked:
            self._files.append(msgspec.structs.replace(earlier, name=name))
            self.reuse.stored(self._files[-1], items, None)
        return linked

    def adopt(self, manifest: Manifest, directory: Directory) -> None:
        """In place of `plan` and `write`, for a copy of a committed save whose files the caller puts in `directory`."""
        self.save_id, self._user_files = manifest.save_id, manifest.user_files
        self._site = Site(directory, manifest.save_id, self.call.rank)
        self._plan = Plan(manifest.tree, manifest.layouts, list(map(bytes, manifest.values)))
        self._files = [file for file in manifest.data_files if file.rank == self.call.rank]

    def commit(self, found: replicas.Digests, options: SaveOptions) -> SaveReport:
        call, site = self.call, self.site
        location = site.directory.location
        if self._user_files and options.committed_at is None:
            options.files.copy(call, site.directory, f"{site.save_id}/files", self._user_files, site.leader)
        summary = replicas.summarise(found)
        vote = _Vote(
            call.host, printable(location), site.leader, site.found, self._files, self.seconds["write"], summary
        )
        reply = call.vote([_encode(vote)], lambda votes: self._decide_commit(votes, site.save_id, options))
        verdict = self.verdict = msgspec.msgpack.decode(reply, type=Verdict)
        if verdict.dispute:
            self._lost = True
            replicas.raise_dispute(call, verdict.dispute, found)
        self._publish(site, verdict)
        self.lap("commit")
        return SaveReport(location, verdict.size, self.seconds, call.global_rank(verdict.slowest))

    def _decide_commit(self, blobs: list[Sequence[bytes]], save_id: str, options: SaveOptions) -> Reply:
        decode = msgspec.msgpack.Decoder(_Vote).decode
        votes = [decode(blob) for (blob,) in blobs]
        if dispute := replicas.find_dispute([vote.replicas for vote in votes]):
            return Reply(_encode(Verdict(dispute)))
        members: dict[int, list[int]] = {}
        hosts: dict[str, list[int]] = {}
        for rank, vote in enumerate(votes):
            members.setdefault(vote.leader, []).append(rank)
            hosts.setdefault(vote.host, []).append(rank)
        if len(paths := list(dict.fromkeys(vote.path for vote in votes))) > 1:
            log.info("The ranks save to different paths (%s). Together these hold one checkpoint.", some(paths, 4))
        found = sorted((votes[leader].found for leader in members), key=lambda sighting: -sighting.generation)
        older = [each.save_id for each in found if each.save_id]
        ancestors = [*dict.fromkeys(ancestor for each in found for ancestor in each.supersedes)][:_ANCESTORS]
        manifest = Manifest(
            save_id=save_id,
            generation=found[0].generation + 1,
            committed_at=options.committed_at
            or max(time.time(), options.not_before + 1e-3, *(each.committed_at + 1e-3 for each in found)),
            supersedes=list(dict.fromkeys(older + ancestors)),
            world_size=len(votes),
            hosts={host: as_ranges(ranks) for host, ranks in hosts.items()},
            places=[Place(votes[rank].host, votes[rank].path, as_ranges(ranks)) for rank, ranks in members.items()],
            data_files=[file for vote in votes for file in vote.files],
            user_files=self._user_files,
            notes=options.notes,
            layouts=self._plan.layouts,
            values=list(map(msgspec.Raw, self._plan.values)),
            tree=self._plan.tree,
        )
        data = manifests.encode(manifest)
        verdict = Verdict(
            generation=manifest.generation,
            supersedes=manifest.supersedes,
            arbiter=min(members, key=lambda leader: (votes[leader].host, votes[leader].path)),
            places=len(members),
            size=len(data) + sum(manifest.sizes().values()),
            committed_at=manifest.committed_at,
            notes=manifest.notes,
            slowest=max(range(len(votes)), key=lambda rank: votes[rank].seconds),
        )
        return Reply(_encode(verdict), {"manifest": data})

    def _publish(self, site: Site, verdict: Verdict) -> None:
        """Publish in the arbiter's directory, then in the others. The old save goes when the new is durable in all."""
        call, generation = self.call, verdict.generation
        manifest = call.parts("manifest")[0] if site.leads else b""
        doing = f"committing {site.directory.location}"

        def prepare() -> CheckpointError | None:
            return _failure_of(site.prepare, manifest)

        def publish() -> CheckpointError | None:
            failure = _failure_of(site.publish, manifest, generation)
            if failure and not site.holds(manifest, generation):
                return failure
            site.directory.sync()
            try:
                site.confirm(generation)
            except ExistsError as overtaken:
                return overtaken
            return None

        def clear() -> None:
            site.remove_superseded(generation, verdict.supersedes, call.progress)

        if verdict.places > 1:
            self._give_up_on(call.run(prepare, doing) if site.leads else None)
        self._give_up_on(call.run(publish, doing) if call.rank == verdict.arbiter else None)
        self._published = True
        if verdict.places > 1:
            if site.leads and call.rank != verdict.arbiter and (failure := call.run(publish, doing)):
                raise failure
            call.exchange()
        if site.leads:
            call.run(clear, f"removing the checkpoint that {site.directory.location} held before")
        call.exchange()

    def _give_up_on(self, error: CheckpointError | None) -> None:
        """A round after a step whose failure means that no manifest exists, so that all ranks may remove their data."""
        call = self.call
        own = [
            _encode(
                (type(error).__name__, f"On rank {call.rank} (host {call.host}): {printable(str(error))}", call.rank)
            )
        ]
        failure = call.exchange(own if error else [], lambda blobs: Reply(next((b[0] for b in blobs if b), b"")))
        if failure:
            self._lost = True
            kind, message, rank = msgspec.msgpack.decode(failure)
            raise error if error and call.world_size == 1 else ERROR_TYPES[kind](message, ranks=[rank])


def _failure_of(step: Callable[..., None], *args: object) -> CheckpointError | None:
    try:
        step(*args)
    except CheckpointError as error:
        return error
    return None
