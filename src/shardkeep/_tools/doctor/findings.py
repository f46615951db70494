"""What a check finds, and how the findings of all ranks become one list."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shardkeep._comm.collective import Collective


@dataclass(frozen=True)
class Finding:
    """One result. A "note" is a limit that checkpoints work with, and a "fail" one that they do not.

    Attributes:
        advice: What to do. Only a finding that is "ok" has none.
        ranks: The ranks that found this, if others found something else.
    """

    check: str
    status: Literal["ok", "note", "fail"]
    found: str
    advice: str = ""
    ranks: tuple[int, ...] = ()


def pool(call: Collective, own: Sequence[Finding]) -> list[Finding]:
    """Return the distinct findings of all ranks."""

    def merge(by_rank: list[Sequence[Finding]]) -> list[Finding]:
        checks: dict[str, dict[Finding, list[int]]] = {}
        for rank, findings in enumerate(by_rank):
            for finding in findings:
                checks.setdefault(finding.check, {}).setdefault(finding, []).append(rank)
        return [
            dataclasses.replace(finding, ranks=tuple(ranks) if len(distinct) > 1 else ())
            for distinct in checks.values()
            for finding, ranks in distinct.items()
        ]

    return call.gather(own, merge, (list[Finding], list[Finding]))
