"""From `--hosts` to the number of ranks on each."""

from __future__ import annotations

import re
from collections.abc import Sequence

from shardkeep._bench.settings import Host
from shardkeep._errors import CheckpointError

# A name never starts with a dash, since it becomes an argument of mpirun and ssh.
_HOST = re.compile(r"(?:(?P<name>\w[\w.@-]*)|\[(?P<address>[0-9a-fA-F:.]+)\])(?::(?P<slots>\d{1,7}))?", re.ASCII)


def place(given: Sequence[str], processes: int, oversubscribe: bool) -> tuple[Host, ...]:
    """Hosts with slots fill in order. The others share the rest evenly, with the spare ranks on the first."""
    if not given:
        return ()
    hosts = [_parse(word) for text in given for word in re.findall(r"[^\s,]+", text)]
    if not hosts:
        raise CheckpointError("--hosts names no host.")
    counts, left = [], processes
    for _, slots in hosts:
        counts.append(min(slots or 0, left))
        left -= counts[-1]
    takers = [index for index, (_, slots) in enumerate(hosts) if slots is None]
    if left and not takers and not oversubscribe:
        raise CheckpointError(
            f"--hosts has {processes - left} slots for {processes} processes. Add slots, or give --oversubscribe."
        )
    takers = takers or list(range(len(hosts)))
    for turn, index in enumerate(takers):
        counts[index] += left // len(takers) + (turn < left % len(takers))
    ranks: dict[str, int] = {}
    for (name, _), count in zip(hosts, counts, strict=True):
        ranks[name] = ranks.get(name, 0) + count
    return tuple(Host(name, count) for name, count in ranks.items() if count)


def _parse(word: str) -> tuple[str, int | None]:
    match = _HOST.fullmatch(word)
    if not match or (match["slots"] and not int(match["slots"])):
        raise CheckpointError(f"{word!r} in --hosts is neither HOST nor HOST:SLOTS, with at least one slot.")
    return match["name"] or match["address"], int(match["slots"]) if match["slots"] else None
