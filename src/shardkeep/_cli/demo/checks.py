"""The checks that compare the resumed job with the unbroken one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardkeep._errors import some

# Three ranks add up gradients in another order than two, so from the first step on only rounding may differ.
TOLERANCE = 1e-4

#: For each part of the state, a hash of each whole tensor in it.
Hashes = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Seen:
    """One rank's record: the hashes of its state at the save or after the load, and its loss at each later step."""

    step: int
    hashes: Hashes
    losses: dict[int, float]


@dataclass(frozen=True)
class Unbroken(Seen):
    first_loss: float
    bytes: int


@dataclass(frozen=True)
class Resumed(Seen):
    peer_bytes: int


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Loss:
    step: int
    unbroken: float
    resumed: float


@dataclass(frozen=True)
class Report:
    saved_on: int
    resumed_on: int
    checks: list[Check]
    losses: list[Loss]
    peer_bytes: list[int]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)


def judge(unbroken: Unbroken, resumed: Sequence[Resumed], saved_on: int) -> Report:
    checks = [
        _same_bits(part, saved, [rank.hashes[part] for rank in resumed]) for part, saved in unbroken.hashes.items()
    ]
    losses = [Loss(step, loss, resumed[0].losses.get(step, math.nan)) for step, loss in unbroken.losses.items()]
    checks.append(_same_course(losses, unbroken.step, resumed))
    return Report(saved_on, len(resumed), checks, losses, [rank.peer_bytes for rank in resumed])


def _same_bits(part: str, saved: dict[str, str], loaded: list[dict[str, str]]) -> Check:
    wrong = sorted({name for each in loaded for name in {*saved, *each} if saved.get(name) != each.get(name)})
    if wrong:
        return Check(part, False, f"{len(wrong)} of {len(saved)} tensors differ: {some(wrong, 3)}")
    return Check(part, True, f"all {len(saved)} tensors are bit-equal after the load")


def _same_course(losses: list[Loss], step: int, resumed: Sequence[Resumed]) -> Check:
    if steps := {rank.step for rank in resumed} - {step}:
        return Check("loss", False, f"resumed after step {some(steps)}, not {step}")
    gaps = [abs(loss.unbroken - loss.resumed) for loss in losses]
    gap = math.nan if any(map(math.isnan, gaps)) else max(gaps)
    detail = f"differs from the unbroken run by at most {gap:.0e}; rounding may explain {TOLERANCE:.0e}"
    return Check("loss", gap <= TOLERANCE, detail)
