"""How a run spells its steps' directories, and which other names look like steps."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable
from typing import Any

from shardkeep._errors import CheckpointError
from shardkeep._formats.native.manifest import is_safe_name

DEFAULT_NAME = "step-{step:08d}"

_TEMPLATE = re.compile(r"([^{}/]*)\{step(?::(?:0([0-9]{1,2}))?d?)?\}([^{}/]*)\Z")
_USUAL = re.compile(r"((?:global_?)?(?:step|checkpoint|ckpt|iter|iteration|epoch)[-_=]?)([0-9]{1,18})\Z", re.IGNORECASE)


class Naming:
    """A template such as "step-{step:08d}"."""

    def __init__(self, template: object = DEFAULT_NAME) -> None:
        match = _TEMPLATE.match(template) if isinstance(template, str) else None
        if not match or not is_safe_name(f"{match[1]}0{match[3]}"):
            raise CheckpointError(
                f"name must be one directory's name with one {{step}}, such as 'checkpoint-{{step}}' or "
                f"{DEFAULT_NAME!r}, not {template!r}."
            )
        self.template = match[0]
        self._pattern = re.compile(rf"{re.escape(match[1])}([0-9]{{1,99}}){re.escape(match[3])}\Z")

    def of(self, step: int) -> str:
        return self.template.format(step=step)

    def step_of(self, name: str) -> int | None:
        match = self._pattern.match(name)
        return int(match[1]) if match and self.of(int(match[1])) == name and int(match[1]) < 2**63 else None


def usual_step(name: str) -> int | None:
    """Return the number in a name that trainers give their steps, such as "checkpoint-500"."""
    return int(match[2]) if (match := _USUAL.match(name)) else None


def namings_of(names: Iterable[str]) -> list[Naming]:
    """Return templates that spell all the usual names among `names`. The default comes first, if any name has it."""
    found: list[Naming] = []
    default = Naming()
    matches = filter(None, map(_USUAL.match, names))
    # Padded numbers come first, since their template also spells the longer ones.
    for match in sorted(matches, key=lambda match: (default.step_of(match[0]) is None, match[2][0] != "0")):
        if all(naming.step_of(match[0]) is None for naming in found):
            width = f":0{len(match[2])}d" if match[2] != str(int(match[2])) else ""
            found.append(Naming(f"{match[1]}{{step{width}}}") if default.step_of(match[0]) is None else default)
    return found


def as_step(step: Any) -> int | None:
    try:
        number = operator.index(step)
    except TypeError:
        return None
    return number if 0 <= number < 2**63 and not isinstance(step, bool) else None


def checked_step(step: Any) -> int:
    if (number := as_step(step)) is None:
        raise CheckpointError(f"A step is an int from 0 up, not {step!r}.")
    return number
