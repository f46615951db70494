"""What matching a target with a checkpoint has found so far."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from shardkeep._state.results import KEEP, Result


@dataclass
class Findings:
    """Keys by their outcome, and the warnings and errors that the load will report."""

    may_miss: Callable[[str], bool]
    may_resize: Callable[[str], bool]
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # these keep the target's own values
    absent: list[str] = field(default_factory=list)  # the checkpoint lacks these, and the options do not allow that
    notices: dict[str, list[str]] = field(default_factory=dict)
    problems: dict[str, list[str]] = field(default_factory=dict)  # what does not fit, under the advice for it
    skipped: list[str] = field(default_factory=list)  # saved entries that the model's own loader passes over
    optional: set[str] = field(default_factory=set)  # that loader gives these their first values if they are not saved
    kept: set[str] = field(default_factory=set)  # these are another checkpoint's to fill, as the base of an adapter is
    resized: set[str] = field(default_factory=set)  # these have another number of rows than was saved, and may
    float32: set[str] = field(default_factory=set)  # these should be float32, and their wrapper keeps them narrower

    def may_stay(self, key: str) -> bool:
        """Whether an entry may keep its own value with no word from the user."""
        return key in self.optional or key in self.kept

    def miss(self, key: str) -> None:
        """Note an entry of the target that the checkpoint lacks."""
        (self.missing if self.may_stay(key) or self.may_miss(key) else self.absent).append(key)

    def notice(self, template: str, key: str) -> None:
        """Note a warning. Those with one template are logged together, with their keys in place of `{}`."""
        self.notices.setdefault(template, []).append(key)

    def problem(self, text: str, advice: str = "") -> Result:
        self.problems.setdefault(advice, []).append(text)
        return KEEP
