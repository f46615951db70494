"""What a rank does when it finds a tombstone in place of the meeting it came for."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardkeep._cluster import messages
from shardkeep._cluster.board import Board, identities_in
from shardkeep._cluster.channel import Channel
from shardkeep._cluster.link import Store, peek
from shardkeep._cluster.messages import Abort, Identity


def predates_this_process(verdict: Abort) -> bool:
    """Whether a tombstone looks like a dead job's. Clocks differ, so this is only a reason to wait and see."""
    try:
        with open("/proc/self/stat") as file:
            started = int(file.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        return time.time() - verdict.at > time.clock_gettime(time.CLOCK_BOOTTIME) - started
    except (OSError, AttributeError):
        return False


@dataclass
class Latecomer:
    channel: Channel
    store: Callable[[Callable[[Store], Any]], Any]
    timeout: float
    pause: Callable[[float], None]

    def new_era(self) -> bool:
        """Wait for a rank that sat in the dead job's era to open the next one."""
        return bool(self._wait_for(self.channel.take_seat))

    def later_call(self, number: int, identity: Identity, tombstone: Abort) -> int | None:
        """The number of the call that this rank is really making, or None if it is late for the one that failed.

        A rank that skipped a call and a rank that is late for it see the same tombstone. The first must catch up, and
        the second must never bring old state to a later save, so catching up takes evidence.
        """
        while (earlier_ones := tombstone.identities) and identity not in earlier_ones:
            number += 1
            following = self._wait_for(lambda store, number=number: self._look(store, number))  # type: ignore[misc]
            if isinstance(following, Abort):
                tombstone = following
                if identity in (tombstone.identities or ()):
                    return number
            elif following and any(
                all(identity.is_closer_to(later, earlier) for earlier in earlier_ones) for later in following
            ):
                return number
            else:
                break
        return None

    def _look(self, store: Store, number: int) -> Abort | list[Identity]:
        """A call's tombstone if it too failed for want of this rank, or else the identities of the ranks in it."""
        board = Board(self.channel, number)
        raw = peek(store, board.round_key("verdict"))
        verdict = raw and messages.decode_verdict(raw)
        if isinstance(verdict, Abort) and verdict.identities:
            return verdict
        return identities_in(board.arrivals(store))

    def _wait_for(self, look: Callable[[Store], Any]) -> Any:
        started = time.monotonic()
        while not (found := self.store(look)) and (waited := time.monotonic() - started) < self.timeout:
            self.pause(waited)
        return found
