"""What a load does when the template and the checkpoint have different keys."""

from __future__ import annotations

from enum import Enum

__all__ = ["StrictHandling", "parse_strict_flag"]


class StrictHandling(Enum):
    """The modes of `strict`. A key is unexpected if asked for here but not saved, and missing if no rank asks for it.

    The `_ALL` modes look at both kinds, and the `_UNEXPECTED` modes at the first.
    """

    ASSUME_OK_UNEXPECTED = "assume_ok_unexpected"
    LOG_UNEXPECTED = "log_unexpected"
    LOG_ALL = "log_all"
    RAISE_UNEXPECTED = "raise_unexpected"
    RAISE_ALL = "raise_all"
    RETURN_UNEXPECTED = "return_unexpected"
    RETURN_ALL = "return_all"
    IGNORE_ALL = "ignore_all"


def parse_strict_flag(strict: str | Enum) -> StrictHandling:
    """Return the mode that `strict` names. It may be a member of a real Megatron's enum."""
    try:
        return StrictHandling(strict.value if isinstance(strict, Enum) else strict)
    except ValueError:
        modes = ", ".join(mode.value for mode in StrictHandling)
        raise ValueError(f"strict must be one of {modes}, not {strict!r}.") from None
