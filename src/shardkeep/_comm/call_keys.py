"""The keys of one call, and the Store operations on them."""

from __future__ import annotations

from shardkeep._comm import messages
from shardkeep._comm.channel import Channel
from shardkeep._comm.messages import Abort, Arrival, Go, Identity
from shardkeep._comm.store_client import Store, peek

RANKS_PER_INBOX = 256


class CallKeys:
    """The Store keys of one call. A round has inboxes, which ranks append to, and a verdict. The first verdict wins."""

    def __init__(self, channel: Channel, number: int, part: int = 0) -> None:
        self.channel, self.number, self.part = channel, number, part
        self.position = 0  # of the next verdict; a recheck has one too
        #: The keys that this rank must delete.
        self.used: list[str] = []

    def key(self, name: str) -> str:
        return self.channel.key(f"{self.number}.{self.part}/{name}" if self.part else f"{self.number}/{name}")

    def round_key(self, name: str) -> str:
        return self.key(f"{self.position}/{name}")

    def inbox_key(self, rank: int) -> str:
        return self.round_key(f"in/{rank // RANKS_PER_INBOX}")

    def inbox_keys(self) -> list[str]:
        return [self.inbox_key(rank) for rank in range(0, self.channel.world_size, RANKS_PER_INBOX)]

    def part_key(self, name: object) -> str:
        return self.round_key(f"part/{name}")

    def pass_round(self, verdict: Go) -> int:
        """Return the next position. Each rank deletes its own part of a reply, so rank 0 need not delete them all."""
        if verdict.parts is None and not verdict.recheck:
            self.used.append(self.part_key(self.channel.rank))
        return self.position + 1

    def poll(self, store: Store) -> bytes | None:
        """Return this round's verdict, None if it has none yet, or `b""` if these keys turn out to be a dead job's."""
        # The verdict is read first: one that was there before the epoch was checked belongs to that epoch.
        raw = peek(store, self.round_key("verdict"))
        return b"" if self.channel.join_epoch(store) else raw

    def propose(self, store: Store, verdict: Go | Abort) -> bytes:
        """Propose a verdict for this round, and return the one that stands."""
        key, proposed = self.round_key("verdict"), messages.encode(verdict)
        standing = bytes(store.compare_set(key, "", proposed))
        if standing == proposed:
            self.used += [key, *self.inbox_keys()]
        return standing

    def abort(self, store: Store, own: Abort) -> tuple[Abort, int]:
        """Abort the first open round. Return the abort that stands, and how many rounds succeeded on the way to it."""
        self.channel.join_epoch(store)
        ahead = CallKeys(self.channel, self.number, self.part)
        ahead.position, ahead.used = self.position, self.used
        passed = 0
        while isinstance(verdict := messages.decode_verdict(ahead.propose(store, own)), Go):
            ahead.position = ahead.pass_round(verdict)
            passed += not verdict.recheck
        return verdict, passed

    def arrivals(self, store: Store) -> list[Arrival]:
        return [arrival for key in self.inbox_keys() for arrival in messages.arrivals_in(peek(store, key) or b"")]

    def absent(self, arrivals: list[Arrival]) -> list[int]:
        return sorted(set(range(self.channel.world_size)) - {arrival.rank for arrival in arrivals})

    def awaited(self, store: Store) -> str:
        """Name the ranks that hold up this round."""
        ready = [arrival for arrival in self.arrivals(store) if not arrival.busy]
        return self.channel.describe(store, self.absent(ready) or [0])


class Inboxes:
    """Rank 0's view of a round's inboxes. A full inbox is not read again, and a poll stops at one that is not full."""

    def __init__(self, call_keys: CallKeys) -> None:
        self._size = call_keys.channel.world_size
        self._keys = call_keys.inbox_keys()
        self._cursors = dict.fromkeys(range(len(self._keys)), 0)
        self.ready: dict[int, Arrival] = {}
        self.present: set[int] = set()

    def read(self, store: Store, *, everywhere: bool) -> None:
        for number, cursor in list(self._cursors.items()):
            # The first inbox holds rank 0's own message, so it exists.
            frames = (peek(store, self._keys[number]) or b"") if number else store.get(self._keys[0])
            for arrival in messages.arrivals_in(frames, cursor):
                self.present.add(arrival.rank)
                if not arrival.busy:
                    self.ready[arrival.rank] = arrival
            self._cursors[number] = len(frames)
            first = number * RANKS_PER_INBOX
            if all(rank in self.ready for rank in range(first, min(first + RANKS_PER_INBOX, self._size))):
                del self._cursors[number]
            elif not everywhere:
                return


def callers_in(arrivals: list[Arrival]) -> dict[int, Identity]:
    return {arrival.rank: arrival.identity for arrival in arrivals if arrival.identity}
