"""What ranks write to the Store during a call."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import msgspec


class Identity(msgspec.Struct, array_like=True, frozen=True):
    """What tells one call from another. The ranks in one call must agree on the first two fields."""

    operation: str
    step: int | None = None
    name: int = 0  # a hash of the path's last part
    collectives: int = 0  # how many the training group has run

    def __str__(self) -> str:
        return self.operation if self.step is None else f"{self.operation} of step {self.step}"

    def is_closer_to(self, later: Identity, earlier: Identity) -> bool:
        """Whether some field says that this is the `later` call, and none says that it is the `earlier` one."""
        fields = zip(*map(msgspec.structs.astuple, (self, later, earlier)), strict=True)
        votes: list[int] = [(mine == new) - (mine == old) for mine, new, old in fields]
        return max(votes) > 0 and min(votes) >= 0

    def is_ahead_of(self, other: Identity) -> bool:
        """Whether this may be a later call. The path does not count: ranks in one call may pass different paths."""
        return self.collectives > other.collectives or self.step != other.step


class Arrival(msgspec.Struct, array_like=True):
    """A rank's message in one round. A blob is sent whole, or as a list that holds its digest."""

    rank: int
    blobs: list[bytes | list[bytes]]
    identity: Identity | None = None
    hosts_store: bool = False
    busy: bool = False  # only says that the rank is in the call, and still at work on its first message

    def frame(self) -> bytes:
        body = msgspec.msgpack.encode(self)
        return struct.pack("<I", len(body)) + body


_decode_arrival = msgspec.msgpack.Decoder(Arrival).decode


def arrivals_in(frames: bytes, start: int = 0) -> Iterator[Arrival]:
    while start < len(frames):
        stop = start + 4 + struct.unpack_from("<I", frames, start)[0]
        yield _decode_arrival(frames[start + 4 : stop])
        start = stop


class Go(msgspec.Struct, array_like=True, tag=0):
    """The verdict that a round succeeded. With `recheck`, all ranks repeat the round to prove that they are alive."""

    common: bytes | None = b""  # None if it has a key of its own
    parts: dict[str, bytes] | None = None  # None if they have keys of their own
    recheck: bool = False
    store_rank: int | None = None


class Abort(msgspec.Struct, array_like=True, tag=1):
    """The verdict that the call failed. It stays in the Store, as the abort record, until the next rendezvous."""

    error: str
    message: str
    ranks: list[int]
    at: float
    silent: bool = False  # `ranks` are blamed for silence, and so will not read this soon
    callers: dict[int, Identity] | None = None  # some of the ranks that came, if others may never have
    reason: str = ""  # as `Collective.reason`

    def missed(self, rank: int) -> bool:
        return self.silent and self.callers is not None and rank in self.ranks


encode = msgspec.msgpack.encode
decode_verdict = msgspec.msgpack.Decoder(Go | Abort).decode
