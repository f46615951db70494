"""A call that all ranks make together.

Each round, every rank appends its message to one key, and rank 0 answers with a verdict. Any rank may instead make the
verdict an abort. A verdict is written with `compare_set`, so the first one stands and all ranks read the same.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import TracebackType
from typing import TypeVar

import xxhash

from shardkeep._cluster import link, messages
from shardkeep._cluster.call import Call, Decide, Reply
from shardkeep._cluster.channel import Channel
from shardkeep._cluster.link import Store, StoreLost, peek
from shardkeep._cluster.messages import Abort, Arrival, Go, Identity
from shardkeep._cluster.rejoin import Latecomer, predates_this_process
from shardkeep._cluster.watch import Watch
from shardkeep._errors import ERROR_TYPES, CheckpointError, as_checkpoint_error, log, name_ranks, printable, some

T = TypeVar("T")

WARN_EVERY = 30.0
_INLINE_REPLY = 16 << 10


class _Aborted(Exception):
    def __init__(self, verdict: Abort) -> None:
        self.verdict = verdict


class _NewEra(Exception):
    """The keys that this rank was using turned out to be a dead job's."""


class GroupCall(Call):
    def __init__(self, channel: Channel, identity: Identity, timeout: float) -> None:
        super().__init__(identity.operation, timeout)
        channel.calls += 1
        self.channel, self.rank, self.world_size = channel, channel.rank, channel.world_size
        self._number, self._identity = channel.calls, identity
        self._position = 0  # of the next verdict; the roll call has one too
        self._met = False
        self._used: list[str] = []
        self._watch = Watch(channel, timeout)
        self._slowest_poll = min(0.5, max(0.02, self.world_size / 2048))
        self._next_poll = 0.0
        self._moved = False
        self._accuse_at: float | None = None
        self._delete_soon: list[str] = []
        self._digests: set[bytes] = set()

    def key(self, name: str) -> str:
        return self.channel.key(f"{self._number}/{name}")

    def store(self, operation: Callable[[Store], T]) -> T:
        return self.channel.link.run(operation, self.timeout, self._check_interruption)

    def discard_later(self, *keys: str) -> None:
        """Have keys that were used after the meeting deleted once all ranks are in the next call."""
        self.channel.garbage += keys

    def global_rank(self, rank: int) -> int:
        return self.channel.global_ranks[rank]

    def exchange(self, blobs: Sequence[bytes] = (), decide: Decide | None = None, *, memo: str = "") -> bytes:
        self._check_interruption()
        verdict = self._round(blobs, decide, memo) if self._met else self._meet(blobs, decide, memo)
        self._parts = verdict.parts or {}
        return verdict.common

    def parts(self, *names: str) -> list[bytes]:
        if self._parts:
            return super().parts(*names)
        keys = [self.key(f"{self._position - 1}/part/{name}") for name in names]
        return self.store(lambda store: link.fetch(store, keys))

    def _meet(self, blobs: Sequence[bytes], decide: Decide | None, memo: str) -> Go:
        channel = self.channel
        while True:
            try:
                if not channel.confirmed:
                    self.store(channel.take_seat)
                verdict = self._round(blobs, decide, memo)
                if not verdict.roll_call:
                    break
            except _NewEra:
                self._position = 0
            except _Aborted as aborted:
                self._after_tombstone(aborted)
        self._met = channel.confirmed = True
        channel.learn_store_rank(verdict.store_rank)
        self._delete_soon, channel.garbage = channel.garbage, []  # all are here, so none reads an earlier call's keys
        return verdict

    def _after_tombstone(self, aborted: _Aborted) -> None:
        """Return if the abort that ended the meeting is not about this call. Otherwise raise."""
        verdict, latecomer = aborted.verdict, Latecomer(self.channel, self.store, self.timeout, self._pause)
        if not self.channel.confirmed and predates_this_process(verdict) and latecomer.new_era():
            self._position = 0
        elif verdict.identities is not None and self.rank in verdict.ranks:
            number = latecomer.later_call(self._number, self._identity, verdict)
            if number is None:
                verdict.message = f"This rank came too late. {verdict.message}"
                raise aborted
            self._number = self.channel.calls = number
            self._position = 0
        else:
            raise aborted
        self._watch = Watch(self.channel, self.timeout)

    def _round(self, blobs: Sequence[bytes], decide: Decide | None, memo: str) -> Go:
        self._arrive(blobs, memo)
        inbox: dict[int, Arrival] = {}
        cursor = 0
        started = warned = time.monotonic()
        inbox_key = self.key(f"{self._position}/in")

        def poll(store: Store) -> tuple[bytes | None, bytes]:
            return self._poll(store), store.get(inbox_key) if self.rank == 0 else b""

        while True:
            raw, frames = self.store(poll)
            if raw is None:
                inbox |= {arrival.rank: arrival for arrival in messages.arrivals_in(frames, cursor)}
                cursor = len(frames)
                if len(inbox) == self.world_size:
                    raw = self._coordinate([inbox[rank] for rank in range(self.world_size)], decide, memo)
                elif self._interruption and self.commit_round == self.rounds + 1:
                    veto = self._verdict_for(self._interruption)
                    raw = self.store(partial(self._decree, verdict=veto))
                elif self._watch.due():
                    raw = self._keep_watch(list(inbox), time.monotonic() - started, beat=True)
            if raw is not None:
                verdict = self._accept(raw)
                if memo and not verdict.roll_call:
                    self.channel.sent[memo] = self._digests
                return verdict
            if time.monotonic() - warned > WARN_EVERY and self.rank < 8:
                warned = time.monotonic()
                late = self.store(lambda store: self.channel.describe(store, self._absent(store)[0] or [0]))
                log.warning("This %s has waited %.0f s for %s.", self.operation, warned - started, late)
            self._pause(time.monotonic() - started)

    def _pause(self, waited: float) -> None:
        self._wake.wait(min(self._slowest_poll, max(5e-5 * self.world_size, waited / 8)))
        self._check_interruption()

    def _poll(self, store: Store) -> bytes | None:
        # The verdict is read first: one that was there before the era was checked is known to belong to it.
        raw = peek(store, self.key(f"{self._position}/verdict"))
        return b"" if self.channel.take_seat(store) else raw

    def _accept(self, raw: bytes) -> Go:
        if not raw:
            raise _NewEra
        verdict: Go | Abort = messages.decode_verdict(raw)
        if isinstance(verdict, Abort):
            raise _Aborted(verdict)
        self._position += 1
        self.rounds += not verdict.roll_call
        return verdict

    def _arrive(self, blobs: Sequence[bytes], memo: str) -> None:
        known = self.channel.sent.pop(memo, set())
        room = min(16 << 10, (2 << 20) // self.world_size)
        arrival = Arrival(self.rank, [], None if self._met else self._identity, self.channel.hosts_store)
        uploads = {}
        self._digests = set()
        for blob in blobs:
            if len(blob) <= max(room, 16):
                room -= len(blob)
                arrival.blobs.append(blob)
            else:
                digest = xxhash.xxh3_128_digest(blob)
                arrival.blobs.append([digest])
                self._digests.add(digest)
                if digest not in known:
                    uploads[self._blob_key(digest)] = blob
        inbox_key = self.key(f"{self._position}/in")
        garbage, self._delete_soon = self._delete_soon, []

        def post(store: Store) -> None:
            for key, blob in uploads.items():
                if store.add(f"{key}/claim", 1) == 1:
                    self._used += [f"{key}/claim", *link.put(store, {key: blob})]
            store.append(inbox_key, arrival.frame())
            for key in garbage:
                store.delete_key(key)

        if self.rank == 0:
            self._used.append(inbox_key)
        self.store(post)

    def _blob_key(self, digest: bytes) -> str:
        return self.key(f"{self._position}/blob/{digest.hex()}")

    def _coordinate(self, arrivals: list[Arrival], decide: Decide | None, memo: str) -> bytes:
        if not self.channel.confirmed and self._position == 0:
            # These arrivals may be a dead job's. Only live ranks can come a second time.
            return self.store(lambda store: self._decree(store, Go(roll_call=True)))
        try:
            if not self._met:
                _check_same_call(arrivals)
            blobs = self._resolve(arrivals, memo)
            reply = self._decide(decide, blobs) if decide else Reply()
        except CheckpointError as error:
            verdict = Abort(type(error).__name__, printable(str(error)), error.ranks, time.time())
            return self.store(lambda store: self._decree(store, verdict))
        store_rank = next((arrival.rank for arrival in arrivals if arrival.hosts_store), None)
        go = Go(reply.common, reply.parts, store_rank=store_rank)

        def answer(store: Store) -> bytes:
            if sum(map(len, reply.parts.values())) + 16 * len(reply.parts) > _INLINE_REPLY:
                go.parts = None
                parts = {self.key(f"{self._position}/part/{name}"): part for name, part in reply.parts.items()}
                self._used += link.put(store, parts)
            return self._decree(store, go)

        return self.store(answer)

    def _decide(self, decide: Decide, blobs: list[Sequence[bytes]]) -> Reply:
        if self.world_size <= 64 and sum(len(blob) for each in blobs for blob in each) < 1 << 20:
            return decide(blobs)  # too quick to need a heartbeat
        with self.excused():
            return self.run(lambda: decide(blobs), "planning")

    def _resolve(self, arrivals: list[Arrival], memo: str) -> list[Sequence[bytes]]:
        digests = {blob[0] for arrival in arrivals for blob in arrival.blobs if isinstance(blob, list)}
        cached = self.channel.received.get(memo, {})
        blobs = {digest: cached[digest] for digest in digests & cached.keys()}
        if new := list(digests - blobs.keys()):
            keys = [self._blob_key(digest) for digest in new]
            blobs |= dict(zip(new, self.store(lambda store: link.fetch(store, keys)), strict=True))
        if memo:
            self.channel.received[memo] = blobs
        return [[blobs[blob[0]] if isinstance(blob, list) else blob for blob in arrival.blobs] for arrival in arrivals]

    def _decree(self, store: Store, verdict: Go | Abort) -> bytes:
        """Offer a verdict for this round, and give the one that stands."""
        key, offered = self.key(f"{self._position}/verdict"), messages.encode(verdict)
        standing = bytes(store.compare_set(key, "", offered))
        if standing == offered:
            self._used.append(key)
        return standing

    def _absent(self, store: Store) -> tuple[list[int], list[Identity]]:
        """The ranks that have not come to this round, and the identities of those that have."""
        arrivals = list(messages.arrivals_in(peek(store, self.key(f"{self._position}/in")) or b""))
        identities = dict.fromkeys(arrival.identity for arrival in arrivals if arrival.identity)
        return sorted(set(range(self.world_size)) - {arrival.rank for arrival in arrivals}), list(identities)[:1024]

    def _keep_watch(self, present: list[int], waited: float, *, beat: bool) -> bytes | None:
        """Beat, and abort the call if a rank has been silent for too long."""

        def watch(store: Store) -> bytes | None:
            silent = self._watch.silent(store, None if self._met else present, beat=beat)
            overdue = not self._met and waited > self.timeout
            if not silent and not overdue:
                return None
            if self.rank != 0 and not self._may_accuse(store):
                return None
            absent, identities = self._absent(store) if overdue else ([], [])
            if absent:
                cause = f"did not call {self._identity} within {self.timeout:g} s. Every rank must call it"
            elif silent:
                cause = f"made no progress for {self.timeout:g} s during this {self.operation}: dead, frozen or cut off"
            else:
                return None
            ranks = sorted({*absent, *silent})
            message = f"{_capital(self.channel.describe(store, ranks))} {cause}."
            return self._decree(store, Abort("", message, ranks, time.time(), True, identities if absent else None))

        return self.store(watch)

    def _may_accuse(self, store: Store) -> bool:
        """Let one rank look for the culprit at once, and the thousands of others only if it does not."""
        if self._accuse_at is None:
            self._used.append(self.key("accuser"))
            self._accuse_at = time.monotonic() + (store.add(self.key("accuser"), 1) > 1) * 4 * self._watch.interval
        return time.monotonic() >= self._accuse_at

    def _while_working(self, moved: bool) -> None:
        self._moved = self._moved or moved
        if not self._met or time.monotonic() < self._next_poll:
            if not self._met and self.channel.seated and self._watch.due():
                self._keep_watch([], 0.0, beat=moved)
            return
        self._next_poll = time.monotonic() + self._slowest_poll
        raw = self.store(self._poll)
        if raw is None and self._watch.due():
            raw = self._keep_watch([], 0.0, beat=self._moved)
            self._moved = False
        if raw is not None:
            self._accept(raw)  # no round can succeed without this rank, so this raises

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.stopped = True
        try:
            if isinstance(error, StoreLost):
                raise error
            verdict = error.verdict if isinstance(error, _Aborted) else self._abort(error) if error else None
        except StoreLost as lost:
            self.settled = False
            if isinstance(error, StoreLost):
                raise self._store_error(lost) from lost.__cause__
            if isinstance(error, Exception):
                own = as_checkpoint_error(error)
                raise self._error(self._verdict_for(own)) from error
            return
        else:
            self._leave(verdict)
        finally:
            self.channel.garbage += [*self._delete_soon, *self._used]
        if verdict and isinstance(error, Exception):
            raise self._error(verdict) from (None if isinstance(error, _Aborted) else error)

    def _verdict_for(self, error: CheckpointError) -> Abort:
        message = str(error) if error.ranks else f"On rank {self.rank} (host {self.host}): {error}"
        return Abort(type(error).__name__, printable(message[:8192]), error.ranks or [self.rank], time.time())

    def _abort(self, error: BaseException) -> Abort:
        """Tell the other ranks, and give the abort that stands: another rank may have been first."""
        own = self._verdict_for(as_checkpoint_error(error))

        def decree(store: Store) -> Abort:
            self.channel.take_seat(store)
            while True:
                try:
                    self._accept(self._decree(store, own))
                except _Aborted as aborted:
                    return aborted.verdict

        urgent = not isinstance(error, Exception) or self._wake.is_set()
        return self.channel.link.run(decree, min(self.timeout, 0.5 if urgent else 5.0))

    def _leave(self, verdict: Abort | None) -> None:
        """The rank that hosts the Store leaves last, since its exit would take the verdict away."""
        channel = self.channel
        if self._met and not channel.member_hosts_store:
            return
        key = self.key("left")
        self._used.append(key)
        expected = self.world_size - (len(verdict.ranks) if verdict and verdict.silent else 0)
        started = time.monotonic()
        with contextlib.suppress(StoreLost):
            left = channel.link.run(lambda store: store.add(key, 1), 0.5)
            while channel.hosts_store and left < expected:
                waited = time.monotonic() - started
                if waited > (0.5 + 2 * self._slowest_poll if verdict else min(self.timeout, 10.0)):
                    break
                time.sleep(min(self._slowest_poll, max(1e-4, waited / 8)))
                left = channel.link.run(lambda store: store.add(key, 0), 0.5)

    def _error(self, verdict: Abort) -> CheckpointError:
        ranks = [self.channel.global_ranks[rank] for rank in verdict.ranks]
        message = verdict.message
        if ranks != verdict.ranks:
            message += f" (Ranks are numbered within the group. In the job: {name_ranks(ranks)}.)"
        return ERROR_TYPES.get(verdict.error, CheckpointError)(message, ranks=ranks)

    def _store_error(self, lost: StoreLost) -> CheckpointError:
        rank, address = self.channel.store_rank, self.channel.store_address
        server = "The process that serves it" if rank is None else f"Rank {rank}, which serves it"
        return CheckpointError(
            f"Lost the job's Store during this {self.operation} ({lost}). "
            f"{server}{f' at {address}' if address else ''}{'' if rank is None else ','} is dead, frozen or cut off.",
            ranks=[] if rank is None else [rank],
        )


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _check_same_call(arrivals: list[Arrival]) -> None:
    callers: dict[str, list[int]] = {}
    for arrival in arrivals:
        callers.setdefault(str(arrival.identity), []).append(arrival.rank)
    if len(callers) > 1:
        majority = max(callers.values(), key=len)
        calls = some((f"{name_ranks(ranks)} called {call}" for call, ranks in callers.items()), 4, "; ")
        raise CheckpointError(
            f"The ranks are in different calls: {calls}. All must make the same calls in the same order.",
            ranks=[rank for ranks in callers.values() if ranks is not majority for rank in ranks],
        )
