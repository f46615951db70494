"""The keys of one call, and the Store operations on them."""

from __future__ import annotations

from shardkeep._cluster import messages
from shardkeep._cluster.channel import Channel
from shardkeep._cluster.link import Store, peek
from shardkeep._cluster.messages import Abort, Arrival, Go, Identity


class Board:
    """Each round has an inbox, which every rank appends to, and a verdict, of which the first one written stands."""

    def __init__(self, channel: Channel, number: int) -> None:
        self.channel, self.number = channel, number
        self.position = 0  # of the next verdict; the roll call has one too
        #: The keys that it falls to this rank to delete.
        self.used: list[str] = []

    def key(self, name: str) -> str:
        return self.channel.key(f"{self.number}/{name}")

    def round_key(self, name: str) -> str:
        return self.key(f"{self.position}/{name}")

    def poll(self, store: Store) -> bytes | None:
        """This round's verdict if it has one, or `b""` if these keys have turned out to be a dead job's."""
        # The verdict is read first: one that was there before the era was checked is known to belong to it.
        raw = peek(store, self.round_key("verdict"))
        return b"" if self.channel.take_seat(store) else raw

    def decree(self, store: Store, verdict: Go | Abort) -> bytes:
        """Offer a verdict for this round, and give the one that stands."""
        key, offered = self.round_key("verdict"), messages.encode(verdict)
        standing = bytes(store.compare_set(key, "", offered))
        if standing == offered:
            self.used += [key, self.round_key("in")]
        return standing

    def abort(self, store: Store, own: Abort) -> tuple[Abort, int]:
        """Abort the first open round. Gives the abort that stands, and how many rounds succeeded on the way to it."""
        self.channel.take_seat(store)
        ahead = Board(self.channel, self.number)
        ahead.position, ahead.used = self.position, self.used
        passed = 0
        while isinstance(verdict := messages.decode_verdict(ahead.decree(store, own)), Go):
            ahead.position += 1
            passed += not verdict.roll_call
        return verdict, passed

    def arrivals(self, store: Store) -> list[Arrival]:
        return list(messages.arrivals_in(peek(store, self.round_key("in")) or b""))

    def absent(self, arrivals: list[Arrival]) -> list[int]:
        return sorted(set(range(self.channel.world_size)) - {arrival.rank for arrival in arrivals})

    def awaited(self, store: Store) -> str:
        """Name the ranks that hold up this round."""
        ready = [arrival for arrival in self.arrivals(store) if not arrival.busy]
        return self.channel.describe(store, self.absent(ready) or [0])


def callers_in(arrivals: list[Arrival]) -> dict[int, Identity]:
    return {arrival.rank: arrival.identity for arrival in arrivals if arrival.identity}
