"""The errors that callers see, the logger that carries warnings, and the wording that their messages share."""

from __future__ import annotations

import logging
import textwrap
from collections.abc import Iterable, Mapping

log = logging.getLogger("shardkeep")

_WIDTH = 120
_LONGEST = 200  # a sentence about one key stays on one line, where a search of the logs finds it
_SHOWN = 5


class CheckpointError(Exception):
    """Base of every error that shardkeep raises.

    Attributes:
        ranks: The global ranks at fault, ascending. Empty when no rank is to blame.
        target_modified: After a load, whether part of the target may have been overwritten.
    """

    def __init__(self, message: str, *, ranks: Iterable[int] = (), target_modified: bool = False) -> None:
        super().__init__(printable(message))
        self.ranks: list[int] = sorted(set(ranks))
        self.target_modified = target_modified


class NotFoundError(CheckpointError):
    """The path holds no committed checkpoint."""


class ExistsError(CheckpointError):
    """The path already holds a checkpoint, or another job committed one there first."""


class DamageError(CheckpointError):
    """A committed checkpoint has a file that is missing, cut short or changed."""


class StateError(CheckpointError):
    """The state cannot be saved as it is, or does not fit the checkpoint."""


class TimedOut(CheckpointError, TimeoutError):
    """What a caller has waited for did not happen in the time that it gave."""


ERROR_TYPES = {cls.__name__: cls for cls in (CheckpointError, NotFoundError, ExistsError, DamageError, StateError)}


def as_checkpoint_error(error: BaseException) -> CheckpointError:
    """Return `error` itself, or a `CheckpointError` that describes it and has it as its cause."""
    if isinstance(error, CheckpointError):
        return error
    wrapped = CheckpointError(f"{type(error).__name__}: {error}" if str(error) else type(error).__name__)
    wrapped.__cause__ = error
    return wrapped


def check_count(name: str, count: object) -> None:
    if type(count) is not int or count < 1:
        raise CheckpointError(f"{name} must be an int of at least 1, not {count!r}.")
    if count >= 1 << 63:
        raise CheckpointError(f"{name} is too large: {count}.")


def printable(text: str) -> str:
    """Return `text` with escapes for the bytes of a path that is not UTF-8, so that it can be encoded."""
    return text.encode(errors="backslashreplace").decode()


def some(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    """Join the first few items for a message, and count the rest."""
    items = list(items)
    shown = separator.join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit} more"


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell ranks for a message: "rank 3", "ranks 0-7, 12"."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spans = (str(a) if a == b else f"{a}, {b}" if b == a + 1 else f"{a}-{b}" for a, b in runs)
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {some(spans, 16)}"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 1023.95 or unit == "PiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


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
