"""The record of a step, the order of a run's steps, and the line of steps that was trained. There is no I/O here.

Each job that saves takes a number above those of all jobs before it, and stamps each commit later than every commit
that it has seen. So the pair of the two orders the steps whatever the clocks say.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct, ValidationError, convert
from msgspec.structs import asdict, replace

from shardkeep._core.tree import Count

#: A job's number, and a commit's time.
Position = tuple[int, float]
#: The steps after the first position, up to and with the second, are not among a step's ancestors.
Gap = tuple[Position, Position]

_RECENT_GAPS = 8

State = Literal[
    "committed",
    "damaged",  # its manifest is damaged or lost
    "unreadable",  # for a reason that is no damage, such as permissions
    "foreign",  # another library saved it
    "unknown",  # its folder has files that may be a checkpoint, in no format that can be read
]


class Step(Struct, array_like=True, frozen=True, kw_only=True):
    """What a step's folder holds. Unless it is committed, `committed_at` is only the time of its files."""

    step: int
    state: State = "committed"
    committed_at: float = 0.0
    written: float = 0.0  # the time of its manifest or its files, by the storage's clock
    damage: str = ""
    format: str = "shardkeep"
    save_id: str = ""
    metric: float | None = None
    bytes: int = 0
    world_size: int = 0
    serial: int = 0  # how many saves its Checkpointers had made
    job: int = 0  # 0 if no Checkpointer numbered it
    gaps: tuple[Gap, ...] = ()
    keep: tuple[int, ...] = ()  # the steps that stay while this one is the latest
    published: bool = False  # by a Publisher
    base: str = ""  # the save that a delta builds on
    contents: str = ""  # equal for steps that fill the same entries of a target

    @property
    def is_committed(self) -> bool:
        return self.state == "committed"

    @property
    def position(self) -> Position:
        return (self.job, self.committed_at) if self.is_committed else (-1, float(self.step))

    def is_in(self, gaps: Iterable[Gap]) -> bool:
        return any(after < self.position <= through for after, through in gaps)


class _Notes(Struct):
    metric: float | None = None
    serial: Count = 0
    job: Count = 0
    gaps: tuple[Gap, ...] = ()
    keep: tuple[Count, ...] = ()
    published: bool = False
    base: str = ""


def noted_step(number: int, committed_at: float, save_id: str, notes: dict[str, Any]) -> Step:
    """Return a committed step, with what a Checkpointer has put in the `notes` of its manifest."""
    try:
        noted = convert(notes, _Notes)
    except ValidationError:  # any program may write notes
        noted = _Notes()
    return Step(step=number, committed_at=committed_at, save_id=save_id, **asdict(noted))


def in_order(steps: Iterable[Step]) -> list[Step]:
    """Sort steps by their commits. One with no manifest to say when that was is placed by its number and its files."""
    steps = list(steps)
    ordered, job = [], 0
    for step in sorted((step for step in steps if step.is_committed), key=lambda step: (step.committed_at, step.step)):
        job = max(job, step.job)
        ordered.append(step if step.job or not job else replace(step, job=job))  # as after a plain `save` into a root
    ordered.sort(key=lambda step: step.position)
    # A step that this job has only just committed has no time from the storage, and is the newest.
    newest = max((step.written or math.inf for step in ordered), default=0.0)
    current = ordered[-1].step if ordered else -1
    first: list[Step] = []
    last: list[Step] = []
    for step in sorted((step for step in steps if not step.is_committed), key=lambda step: step.step):
        if step.state in ("foreign", "unknown"):
            # An export in the folder of a pruned step is new, and a step from before a rollback is high.
            (last if step.step > current and step.written >= newest else first).append(step)
        elif step.state == "damaged" and step.written > newest:
            last.append(step)
        else:
            ordered.insert(next((at for at, each in enumerate(ordered) if each.step > step.step), len(ordered)), step)
    return [*first, *ordered, *last]


def merge(lists: Iterable[Iterable[Step]]) -> list[Step]:
    """Merge the lists of several nodes into one record a step, in order. The last valid manifest of a step wins."""
    rank = ("unknown", "foreign", "damaged", "unreadable", "committed").index
    ranked = sorted(in_order(step for each in lists for step in each), key=lambda step: rank(step.state))
    return in_order({step.step: step for step in ranked}.values())


def line_of(steps: Sequence[Step]) -> list[Step]:
    """Return the last of `steps`, and those that training went through to reach it, latest first."""
    line: list[Step] = []
    gaps: set[Gap] = set()
    lowest = None
    for step in reversed(steps):
        if lowest is None or (step.step <= lowest and (step.state == "damaged" or not step.is_in(gaps))):
            line.append(step)
            gaps.update(step.gaps)
            if lowest is None or step.is_committed:
                lowest = step.step
    return line


def bases_of(needed: Iterable[Step], steps: Iterable[Step]) -> set[Step]:
    """Return those of `steps` that any of the `needed` deltas builds on, directly or through others."""
    by_id, found = {step.save_id: step for step in steps if step.save_id}, set[Step]()
    for step in needed:
        while step.base in by_id and by_id[step.base] not in found:
            found.add(step := by_id[step.base])
    return found


def gaps_after(parent: Step | None, newest: Position, steps: Sequence[Step]) -> tuple[Gap, ...]:
    """Return the gaps of a step that continues `parent`, and is committed after `newest`, with `steps` in view."""
    gap = (parent.position if parent else (-2, 0.0), newest)
    gaps = list(parent.gaps if parent else ())
    if parent is None or parent.job != newest[0] or any(step.is_in([gap]) for step in steps):
        gaps.append(gap)
    # The latest stay even if they look empty: a node that comes back may bring steps that lie in them.
    return (*(gap for gap in gaps[:-_RECENT_GAPS] if any(step.is_in([gap]) for step in steps)), *gaps[-_RECENT_GAPS:])
