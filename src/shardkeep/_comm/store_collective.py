"""A call that all ranks make together.

Each round, every rank appends its message to an inbox, and rank 0 answers with a verdict. Any rank may instead make the
verdict an abort. A verdict is written with `compare_set`, so the first one stands and all ranks read the same.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import xxhash

from shardkeep._comm import aborts, clock, messages, store_client
from shardkeep._comm.call_keys import CallKeys, Inboxes
from shardkeep._comm.channel import Channel
from shardkeep._comm.collective import Collective, Decide, Encoded
from shardkeep._comm.interrupts import is_interrupt, on_error
from shardkeep._comm.messages import Abort, Arrival, Go, Identity
from shardkeep._comm.rendezvous import LateJoiner, predates_this_process
from shardkeep._comm.store_client import Store, StoreClient, StoreLost
from shardkeep._comm.watchdog import Watchdog
from shardkeep._errors import CheckpointError, as_checkpoint_error, log, name_ranks, some

T = TypeVar("T")

WARN_EVERY = 30.0
_RANKS_THAT_WARN = 8
_INLINE_REPLY = 16 << 10
_INLINE_COMMON = 1 << 20


class _Aborted(Exception):
    def __init__(self, verdict: Abort) -> None:
        self.verdict = verdict


class _NewEpoch(Exception):
    """The keys that this rank was using turned out to be a dead job's."""


class StoreCollective(Collective):
    def __init__(self, channel: Channel, identity: Identity, timeout: float) -> None:
        super().__init__(identity.operation, timeout)
        self.settled = False  # until this rank has read how the collective ended
        self.channel, self.rank, self.world_size = channel, channel.rank, channel.world_size
        self.cache = channel.cache
        self._identity = identity
        self._call_keys = CallKeys(channel, channel.calls + (not channel.part), channel.part or 0)
        self._watchdog = Watchdog(self._call_keys, identity, timeout)
        self._met = False
        self._said_busy = ""  # in which inbox
        self._slowest_poll = min(0.5, max(0.02, self.world_size / 2048))
        self._poll_interval = max(self._poll_interval, min(self.world_size / 1024, timeout / 8, 0.5))
        self._next_poll = 0.0
        self._latency = 0.0
        self._moved = False
        self._digests: set[bytes] = set()
        self._earlier_keys = len(channel.garbage)  # an interrupt may abort the next call while this one is under way
        self._is_counted = False
        on_error("collective", self.abandon)
        self._count()

    def _count(self) -> None:
        channel, part = self.channel, None if self.channel.part is None else self._call_keys.part + 1
        if not self._is_counted:
            channel.calls, channel.part, self._is_counted = self._call_keys.number, part, True

    def abandon(self, error: BaseException) -> None:
        self._count()
        super().abandon(error)

    def key(self, name: str) -> str:
        return self._call_keys.key(name)

    def store(self, operation: Callable[[Store], T]) -> T:
        started = warned = clock.now()

        def check() -> None:
            nonlocal warned
            self._check_interruption()
            if clock.now() - warned > WARN_EVERY:
                warned = clock.now()
                self._warn(warned - started, "the job's Store")

        result = self.channel.client.run(operation, self.timeout, check, self._poll_interval)
        self._latency = clock.now() - started
        return result

    def _back_off(self) -> float:
        """Return the least poll interval. On a busy Store or interpreter, fast polls hold up the awaited ranks."""
        return min(8 * self._latency, self.timeout / 8, self.world_size / 512, 1.0) if self.rank else 0.0

    def _warn(self, waited: float, awaited: str) -> None:
        if self.rank < _RANKS_THAT_WARN:
            log.warning("This %s has waited %.0f s for %s.", self.operation, waited, awaited)

    def discard_later(self, *keys: str) -> None:
        """Have keys that were used after the rendezvous deleted once all ranks are in the next call."""
        self.channel.garbage += keys

    discard_at_end = discard_later
    listens_on = ""

    @property
    def client(self) -> StoreClient:
        return self.channel.client

    @property
    def store_address(self) -> str:
        return self.channel.store_address

    def clone_store(self) -> Store:
        return self.channel.store.clone()

    def describe(self, rank: int) -> str:
        return self.store(lambda store: self.channel.describe(store, [rank]))

    def global_rank(self, rank: int) -> int:
        return self.channel.global_ranks[rank]

    def exchange(self, blobs: Sequence[bytes] = (), decide: Decide | None = None, *, cache_as: str = "") -> bytes:
        self._check_interruption()
        verdict = self._round(blobs, decide, cache_as) if self._met else self._rendezvous(blobs, decide, cache_as)
        self._parts = verdict.parts or {}
        if verdict.common is not None:
            return verdict.common
        key = self.key(f"{self._call_keys.position - 1}/common")
        return self.store(lambda store: store_client.fetch(store, [key]))[0]

    def _fetch_part(self, name: str) -> bytes:
        if self._parts:
            return self._parts[name]
        key = self.key(f"{self._call_keys.position - 1}/part/{name}")
        return self.store(lambda store: store_client.fetch(store, [key]))[0]

    def _rendezvous(self, blobs: Sequence[bytes], decide: Decide | None, cache_as: str) -> Go:
        channel = self.channel
        while True:
            try:
                if not channel.confirmed or channel.owed_aborts:
                    self.store(self._enter)
                verdict = self._round(blobs, decide, cache_as)
                if not verdict.recheck:
                    break
            except _NewEpoch:
                self._start_over(self._call_keys.number)
            except _Aborted as aborted:
                self._after_abort_record(aborted)
        self._met = channel.confirmed = True
        channel.learn_store_rank(verdict.store_rank)
        channel.unread += channel.garbage[: self._earlier_keys]  # all are here, so none reads an earlier call's keys
        del channel.garbage[: self._earlier_keys]
        return verdict

    def _enter(self, store: Store) -> None:
        channel = self.channel
        owed, channel.owed_aborts = channel.owed_aborts, []
        for abort in owed:
            abort(store)
        channel.join_epoch(store)

    def _start_over(self, number: int) -> None:
        self._call_keys.number = self.channel.calls = number
        self._call_keys.position = 0
        self._watchdog = Watchdog(self._call_keys, self._identity, self.timeout)

    def _after_abort_record(self, aborted: _Aborted) -> None:
        """Return if the abort that ended the rendezvous is not about this call. Otherwise raise."""
        verdict, late_joiner = aborted.verdict, LateJoiner(self.channel, self.store, self.timeout, self._pause)
        if not self.channel.confirmed and predates_this_process(verdict) and late_joiner.new_epoch():
            self._start_over(self._call_keys.number)
        elif self._may_have_skipped(verdict):
            number = late_joiner.later_call(self._call_keys.number, self._identity, verdict)
            if number is None:
                if verdict.missed(self.rank):
                    verdict.message = f"This rank came too late. {verdict.message}"
                raise aborted
            self._start_over(number)
        else:
            raise aborted

    def _round(self, blobs: Sequence[bytes], decide: Decide | None, cache_as: str) -> Go:
        self._arrive(blobs, cache_as)
        inboxes = Inboxes(self._call_keys)
        started = warned = clock.now()

        def poll(store: Store) -> bytes | None:
            raw = self._call_keys.poll(store)
            if raw is None and self.rank == 0:
                inboxes.read(store, everywhere=not self._met and self._watchdog.due())
            return raw

        while True:
            raw = self.store(poll)
            if raw is None:
                if len(inboxes.ready) == self.world_size:
                    raw = self._coordinate([inboxes.ready[rank] for rank in range(self.world_size)], decide, cache_as)
                elif self._interruption and self.commit_round == self.rounds + 1:
                    veto = aborts.verdict_for(self._interruption, self.rank, self.host, self.reason)
                    raw = self.store(partial(self._call_keys.propose, verdict=veto))
                elif self._watchdog.due():
                    raw = self._run_watchdog(sorted(inboxes.present), clock.now() - started, beat=True)
            if raw is not None:
                verdict = self._accept(raw)
                if cache_as and not verdict.recheck:
                    self.channel.sent[cache_as] = self._digests
                return verdict
            if clock.now() - warned > WARN_EVERY and self.rank < _RANKS_THAT_WARN:
                warned = clock.now()
                self._warn(warned - started, self.store(self._call_keys.awaited))
            self._pause(clock.now() - started)

    def _pause(self, waited: float) -> None:
        clock.wait(self._wake, max(self._back_off(), min(self._slowest_poll, max(5e-5 * self.world_size, waited / 8))))
        self._check_interruption()

    def _accept(self, raw: bytes) -> Go:
        if not raw:
            raise _NewEpoch
        verdict: Go | Abort = messages.decode_verdict(raw)
        if isinstance(verdict, Abort):
            raise _Aborted(verdict)
        # In one statement: with a passed vote left uncounted, this rank would delete the files of a committed save.
        self._call_keys.position, self.rounds = self._call_keys.pass_round(verdict), self.rounds + (not verdict.recheck)
        return verdict

    def _arrive(self, blobs: Sequence[bytes], cache_as: str) -> None:
        known = self.channel.sent.pop(cache_as, set())
        room = min(16 << 10, max(512, (2 << 20) // self.world_size))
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
        inbox_key = self._call_keys.inbox_key(self.rank)
        garbage, self.channel.unread = self.channel.unread, []

        def post(store: Store) -> None:
            for key, blob in uploads.items():
                if store.add(f"{key}/claim", 1) == 1:
                    self._call_keys.used += [f"{key}/claim", *store_client.put(store, {key: blob})]
            store.append(inbox_key, arrival.frame())
            for key in garbage:
                store.delete_key(key)

        self.store(post)

    def _blob_key(self, digest: bytes) -> str:
        return self._call_keys.round_key(f"blob/{digest.hex()}")

    def _coordinate(self, arrivals: list[Arrival], decide: Decide | None, cache_as: str) -> bytes:
        if not self.channel.confirmed and self._call_keys.position == 0:
            # These arrivals may be a dead job's. Only live ranks can come a second time.
            return self.store(lambda store: self._call_keys.propose(store, Go(recheck=True)))
        try:
            if not self._met:
                _check_same_call(arrivals)
            blobs = self._resolve(arrivals, cache_as)
            common, parts = self._decide(decide, blobs) if decide else (b"", {})
        except CheckpointError as error:
            verdict = Abort(type(error).__name__, str(error), error.ranks, time.time())
            return self.store(lambda store: self._call_keys.propose(store, verdict))
        store_rank = next((arrival.rank for arrival in arrivals if arrival.hosts_store), None)
        go = Go(common, parts, store_rank=store_rank)

        def answer(store: Store) -> bytes:
            call_keys = self._call_keys
            if len(common) > _INLINE_COMMON:
                go.common = None
                call_keys.used += store_client.put(store, {call_keys.round_key("common"): common})
            if sum(map(len, parts.values())) + 16 * len(parts) <= _INLINE_REPLY:
                return call_keys.propose(store, go)
            go.parts = None
            keys = store_client.put(store, {call_keys.part_key(name): part for name, part in parts.items()})
            standing = call_keys.propose(store, go)
            theirs = set(map(call_keys.part_key, range(self.world_size))) if standing == messages.encode(go) else set()
            call_keys.used += [key for key in keys if key not in theirs]
            return standing

        return self.store(answer)

    def _decide(self, decide: Decide, blobs: list[Sequence[bytes]]) -> Encoded:
        if self.world_size <= 64 and sum(len(blob) for each in blobs for blob in each) < 1 << 20:
            return decide(blobs)  # too quick to need a heartbeat
        with self.progress.waiting():
            return self.run(lambda: decide(blobs), "planning")

    def _resolve(self, arrivals: list[Arrival], cache_as: str) -> list[Sequence[bytes]]:
        digests = {blob[0] for arrival in arrivals for blob in arrival.blobs if isinstance(blob, list)}
        cached = self.channel.received.get(cache_as, {})
        blobs = {digest: cached[digest] for digest in digests & cached.keys()}
        if new := list(digests - blobs.keys()):
            keys = [self._blob_key(digest) for digest in new]
            blobs |= dict(zip(new, self.store(lambda store: store_client.fetch(store, keys)), strict=True))
        if cache_as:
            self.channel.received[cache_as] = blobs
        return [[blobs[blob[0]] if isinstance(blob, list) else blob for blob in arrival.blobs] for arrival in arrivals]

    def _run_watchdog(self, present: list[int], waited: float, *, beat: bool) -> bytes | None:
        return self.store(lambda store: self._watchdog.keep(store, None if self._met else present, waited, beat=beat))

    def _while_working(self, moved: bool) -> None:
        self._moved = self._moved or moved
        if clock.now() < self._next_poll or not (self._met or self._watchdog.due()):
            return
        self._next_poll = clock.now() + max(self._slowest_poll, self._back_off())
        raw = self.store(self._call_keys.poll if self._met else self._say_busy)
        if raw is None and self._watchdog.due():
            raw = self._run_watchdog([], 0.0, beat=self._moved)
            self._moved = False
        verdict = messages.decode_verdict(raw) if raw else None
        if isinstance(verdict, Abort) and (self._met or not self._may_be_about_another_call(verdict)):
            raise _Aborted(verdict)

    def _say_busy(self, store: Store) -> bytes | None:
        """Report that this rank is in the call, so that long work before the rendezvous is not taken for absence."""
        self._enter(store)
        inbox_key = self._call_keys.inbox_key(self.rank)
        if self._said_busy != inbox_key:
            self._said_busy = inbox_key
            self._call_keys.used.append(inbox_key)
            store.append(inbox_key, Arrival(self.rank, [], self._identity, busy=True).frame())
        return self._call_keys.poll(store)

    def _may_be_about_another_call(self, verdict: Abort) -> bool:
        return self._may_have_skipped(verdict) or (not self.channel.confirmed and predates_this_process(verdict))

    def _may_have_skipped(self, verdict: Abort) -> bool:
        if self._call_keys.part:  # all ranks came to the first part
            return False
        if verdict.silent:
            return verdict.missed(self.rank)
        return any(map(self._identity.is_ahead_of, (verdict.callers or {}).values()))

    def _leave(self, error: BaseException | None) -> None:
        channel = self.channel
        urgent = error is not None and (is_interrupt(error) or self._wake.is_set())
        try:
            if isinstance(error, StoreLost):
                self._owe(aborts.verdict_for_lost_store(channel, self.operation, error))
                raise aborts.store_error(channel, self.operation, error) from error.__cause__
            if error is None or isinstance(error, _Aborted):
                verdict, self.settled = error.verdict if error else None, True
            else:
                verdict = self._abort(error, urgent)
            self.reason = verdict.reason if verdict else ""
            if self.settled and (channel.member_hosts_store or not self._met):
                timeout = (0.3 if urgent else 0.8) + 2 * self._slowest_poll if verdict else min(self.timeout, 10.0)
                aborts.leave(self._call_keys, verdict, timeout, self._slowest_poll)
        finally:
            channel.garbage += self._call_keys.used
        if verdict and error and not is_interrupt(error):
            raise aborts.error_for(verdict, channel) from (None if isinstance(error, _Aborted) else error)

    def _abort(self, error: BaseException, urgent: bool) -> Abort:
        """Tell the other ranks, and return the abort that stands: another rank may have been first."""
        reason = "interrupt" if is_interrupt(error) else self.reason
        own = aborts.verdict_for(as_checkpoint_error(error), self.rank, self.host, reason)
        if not self._met:
            own.callers = {self.rank: self._identity}
        try:
            timeout = min(self.timeout, 0.5 if urgent else 5.0)
            standing, passed = self.channel.client.run(partial(self._call_keys.abort, own=own), timeout)
        except StoreLost:
            self._owe(own)
            return own
        self.rounds, self.settled = self.rounds + passed, True
        return standing

    def _owe(self, verdict: Abort) -> None:
        """Keep an abort to write if the Store comes back. Ranks left in this call would otherwise miss the next too."""
        self.settled = False
        abort = partial(self._call_keys.abort, own=verdict)
        self.channel.owed_aborts.append(abort)
        self.channel.client.if_it_answers(abort)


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
