"""Which steps a Checkpointer keeps."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from shardkeep._errors import CheckpointError, check_count
from shardkeep._runs.steps import Step, line_of


@dataclass(frozen=True)
class Retention:
    """The keep rules. A step stays if any rule keeps it. With no rule, all stay. The latest always does.

    With `named`, so do the steps that the latest names in its `keep`.
    """

    last: int | None = None
    every: int | None = None
    best: int | None = None
    mode: Literal["min", "max"] = "min"
    named: bool = True

    def __post_init__(self) -> None:
        for name, count in (("keep_last", self.last), ("keep_every", self.every), ("keep_best", self.best)):
            if count is not None:
                check_count(name, count)
        if self.mode not in ("min", "max"):
            raise CheckpointError(f"best must be 'min' or 'max', not {self.mode!r}.")

    def expired(self, steps: Sequence[Step], unusable: Collection[str] = ()) -> list[Step]:
        """Return the steps to delete, of `steps` in commit order. A step above the latest is never among them."""
        committed = [step for step in steps if step.is_committed]
        if not committed or (self.last is None and self.every is None and self.best is None):
            return []
        line, count = line_of(committed), self.last or 1
        passed = [step for step in steps if step.step <= line[0].step and step.state in ("committed", "damaged")]
        valid = {step for step in committed if step.save_id not in unusable}
        abandoned = sorted(set(passed) - set(line), key=lambda step: -step.step)
        latest = [step for step in (*line, *abandoned) if step in valid][:count]
        # A damaged step takes no valid one's place, and may be mended until enough valid ones have passed it.
        lowest = min(step.step for step in latest) if len(latest) == count else -1
        kept = {*latest, *self.best_of([step for step in committed if step in valid])}
        kept.update(step for step in passed if self.is_multiple(step) or (step not in valid and step.step > lowest))
        return [step for step in passed if step not in kept and not (self.named and step.step in line[0].keep)]

    def is_multiple(self, step: Step) -> bool:
        return self.every is not None and step.step % self.every == 0

    def best_of(self, steps: Sequence[Step]) -> list[Step]:
        """Return the `best` steps by metric. Of equal metrics, the later step is better."""
        sign = 1 if self.mode == "min" else -1
        scored = sorted((step for step in steps if step.metric is not None), key=lambda step: step.position)[::-1]
        return sorted(scored, key=lambda step: sign * (step.metric or 0.0))[: self.best or 0]
