"""The format's limits on the entries of a tree. A reader holds a manifest to them, and a save holds a state to them."""

from __future__ import annotations

import re
from collections.abc import Collection
from math import prod

from shardkeep._core import keys
from shardkeep._core.boxes import Shape
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._errors import StateError

MAX_MANIFEST_BYTES = 256 << 20
MAX_TENSOR_BYTES = 1 << 62
#: The characters of a key that is saved. JSON spells one with up to 6 bytes, and a data file's header must hold that.
MAX_KEY = 16_000_000

_DEQUE_LIMIT = re.compile(r"[0-9]{0,18}\Z")


def brief(key: str) -> str:
    shown = keys.show(key[:200])
    return shown if len(shown) <= 200 else shown[:200] + "..."


def branch_fault(key: str, kind: str, detail: str) -> str | None:
    if key.count("/") >= keys.MAX_DEPTH:
        return f"{brief(key)} is nested more than {keys.MAX_DEPTH} deep"
    if kind == "deque" and not _DEQUE_LIMIT.match(detail):
        return f"{brief(key)} is a deque with an impossible limit, which must have at most 18 digits"
    return None


def empty_tensor_fault(key: str, dtype: str, shape: Shape) -> str | None:
    """An empty tensor needs no bytes, but its strides must not overflow."""
    if prod(filter(None, shape)) * ITEMSIZE[dtype] > MAX_TENSOR_BYTES:
        return f"{brief(key)} has an impossible shape, whose axes multiply to more than 2^62 bytes"
    return None


def check_key(parent: str, name: str) -> None:
    """Refuse to save a key that is too long. `name` is its last part, which need not be escaped yet."""
    if len(parent) + len(name) > MAX_KEY:
        key = keys.join(parent[:200], name[:200])
        raise StateError(f"The key {brief(key)} has more than {MAX_KEY:,} characters. Store long text as a value.")


def manifest_too_large(tree: Collection[str]) -> StateError:
    longest = max(tree, key=len)
    return StateError(
        f"The manifest would pass its limit of {MAX_MANIFEST_BYTES:,} bytes. It has {len(tree):,} keys, and the "
        f"longest is {brief(longest)}, of {len(longest):,} characters. Save fewer entries, or shorten their keys."
    )
