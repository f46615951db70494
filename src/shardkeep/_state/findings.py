"""What matching a target with a checkpoint has found so far."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardkeep._state.results import KEEP, Result

_WIDTH = 120
_LONGEST = 200  # a sentence about one key stays on one line, where a search of the logs finds it
_SHOWN = 5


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


def explain(heading: str, problems: Mapping[str, list[str]]) -> str:
    """Return one problem as a sentence, and several as a list in which each piece of advice stands once."""
    (advice, (first, *others)), *other_kinds = problems.items()
    if not (others or other_kinds) and len(first) <= _LONGEST:
        return f"{heading} {first} {advice}".rstrip()
    lines = [heading]
    for advice, texts in list(problems.items())[:_SHOWN]:
        lines += (_wrapped(f"- {text}") for text in texts[:_SHOWN])
        if len(texts) > _SHOWN:
            lines.append(f"- and {len(texts) - _SHOWN} more.")
        if advice:
            lines.append(_wrapped(advice))
    if hidden := sum(map(len, list(problems.values())[_SHOWN:])):
        lines.append(f"There are {hidden} more problems.")
    return "\n".join(lines)


def _wrapped(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    return textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
