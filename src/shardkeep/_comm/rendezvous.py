"""What a rank does when it finds an abort record in place of the rendezvous that it came for."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardkeep._comm import clock, messages
from shardkeep._comm.call_keys import CallKeys, callers_in
from shardkeep._comm.channel import Channel
from shardkeep._comm.messages import Abort, Identity
from shardkeep._comm.store_client import Store, peek

_GLANCE = 1.0  # seconds that a rank may keep another rank's error to itself
_SINCE_BOOT = 7  # Linux's CLOCK_BOOTTIME, which some of conda's builds of Python have no name for


def predates_this_process(verdict: Abort) -> bool:
    """Whether an abort record looks like a dead job's. Clocks differ, so this is only a reason to wait and see."""
    try:
        with open("/proc/self/stat") as file:
            started = int(file.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        return time.time() - verdict.at > time.clock_gettime(_SINCE_BOOT) - started
    except OSError:
        return False


@dataclass
class LateJoiner:
    channel: Channel
    store: Callable[[Callable[[Store], Any]], Any]
    timeout: float
    pause: Callable[[float], None]

    def new_epoch(self) -> bool:
        """Wait for a rank that was in the dead job's epoch to open the next one."""
        return bool(self._wait_for(self.channel.join_epoch, self.timeout))

    def later_call(self, number: int, identity: Identity, abort_record: Abort) -> int | None:
        """Return the number of the call that this rank is really making, or None if it is late for the failed call.

        A rank that skipped a call and a rank that is late for it see the same abort record. The first must catch up,
        and the second must never bring old state to a later save, so catching up takes evidence: a rank that was in the
        failed call has since changed what it calls, and now calls what this rank does.
        """
        earlier = {rank: call for rank, call in (abort_record.callers or {}).items() if rank != self.channel.rank}
        timeout = self.timeout if abort_record.silent else min(self.timeout, _GLANCE)
        while earlier and identity not in earlier.values():
            number += 1
            found = self._wait_for(partial(self._look, number=number, witnesses=earlier), timeout)
            if not found:
                break
            later, failed = found
            if any(identity.is_closer_to(later[rank], earlier[rank]) for rank in later):
                return number
            if not failed:
                break
            earlier = later
        return None

    def _look(self, store: Store, number: int, witnesses: Collection[int]) -> tuple[dict[int, Identity], bool] | None:
        """Return what the witnesses called under `number` and whether that failed too, or None if none has arrived."""
        call_keys = CallKeys(self.channel, number)
        raw = peek(store, call_keys.round_key("verdict"))
        verdict = messages.decode_verdict(raw) if raw else None
        callers = callers_in(call_keys.arrivals(store))
        if isinstance(verdict, Abort):
            callers |= verdict.callers or {}
        later = {rank: call for rank, call in callers.items() if rank in witnesses}
        return (later, isinstance(verdict, Abort)) if later else None

    def _wait_for(self, look: Callable[[Store], Any], timeout: float) -> Any:
        started = clock.now()
        while not (found := self.store(look)) and (waited := clock.now() - started) < timeout:
            self.pause(waited)
        return found
