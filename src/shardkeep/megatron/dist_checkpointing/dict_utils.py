"""Work on trees of dicts and lists. Everything else, a tuple included, is a leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

__all__ = [
    "dict_list_map_inplace",
    "dict_list_map_outplace",
    "diff",
    "extract_matching_values",
    "map_reduce",
    "merge",
    "nested_items_iter",
    "nested_values",
]


def _entries(x: dict[Any, Any] | list[Any]) -> list[tuple[Any, Any]]:
    return list(x.items() if isinstance(x, dict) else enumerate(x))


def extract_matching_values(
    x: Any, predicate: Callable[[Any], bool], return_lists_as_dicts: bool = False
) -> tuple[Any, Any]:
    """Split a tree into the leaves that match and the rest. Containers that were empty go with the rest.

    Lists close up over what they lose, unless `return_lists_as_dicts` keeps each position as a key.
    """
    if not isinstance(x, dict | list):
        raise ValueError(f"Only a dict or a list can be split, not a {type(x).__name__}.")
    matching, rest = {}, {}
    for name, value in _entries(x):
        if isinstance(value, dict | list) and value:
            inside, outside = extract_matching_values(value, predicate, return_lists_as_dicts)
            if inside:
                matching[name] = inside
            if outside:
                rest[name] = outside
        elif isinstance(value, dict | list) and isinstance(x, dict):
            rest[name] = {} if isinstance(value, dict) or return_lists_as_dicts else []
        else:
            (matching if predicate(value) else rest)[name] = value
    if isinstance(x, list) and not return_lists_as_dicts:
        return list(matching.values()), list(rest.values())
    return matching, rest


def diff(x1: Any, x2: Any, prefix: tuple[Any, ...] = ()) -> tuple[list[Any], list[Any], list[Any]]:
    """The paths only in `x1`, those only in `x2`, and a `(path, type, type)` for each leaf that differs.

    Of two lists, the positions that only one has are given as bare indices, the last first.
    """
    if isinstance(x1, dict) and isinstance(x2, dict):
        left: list[Any] = [(*prefix, name) for name in x1 if name not in x2]
        right: list[Any] = [(*prefix, name) for name in x2 if name not in x1]
        shared = [name for name in x1 if name in x2]
    elif _is_sequence(x1) and _is_sequence(x2):
        shared = list(range(min(len(x1), len(x2))))
        left, right = (list(reversed(range(len(shared), len(x)))) for x in (x1, x2))
    else:
        return [], [], [] if _equal(x1, x2) else [(prefix, type(x1), type(x2))]
    mismatch = []
    for name in shared:
        below = diff(x1[name], x2[name], (*prefix, name))
        left += below[0]
        right += below[1]
        mismatch += below[2]
    return left, right, mismatch


def _is_sequence(x: object) -> bool:
    return isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.ndim > 0)


def _equal(a: Any, b: Any) -> bool:
    try:
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            return bool((a == b.to(a.device)).all())
        if hasattr(a, "replica_id") and hasattr(b, "replica_id"):
            return type(a) is type(b) and not any(diff(a.data, b.data))
        return bool(a == b)
    except (RuntimeError, ValueError):  # shapes that do not broadcast, or a result with no one truth value
        return False


def nested_items_iter(x: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each leaf, as its container, its key there, and itself."""
    for name, value in _entries(x):
        if isinstance(value, dict | list):
            yield from nested_items_iter(value)
        else:
            yield x, name, value


def nested_values(x: Any) -> Iterator[Any]:
    return (value for _, _, value in nested_items_iter(x))


def dict_list_map_inplace(f: Callable[[Any], Any], x: Any) -> Any:
    if not isinstance(x, dict | list):
        return f(x)
    for container, name, value in nested_items_iter(x):
        container[name] = f(value)
    return x


def dict_list_map_outplace(f: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, dict):
        return {name: dict_list_map_outplace(f, value) for name, value in x.items()}
    return [dict_list_map_outplace(f, value) for value in x] if isinstance(x, list) else f(x)


def merge(x1: Any, x2: Any, key: tuple[Any, ...] = ()) -> Any:
    """Add the leaves of `x2` to `x1`, and return `x1`. Lists merge by position, so their lengths must agree."""
    if isinstance(x1, list) and isinstance(x2, list):
        if len(x1) != len(x2):
            raise ValueError(
                f"The lists at {key} have {len(x1)} and {len(x2)} items, and cannot be merged. If one list mixes "
                "sharded items with others, use a dict in its place."
            )
    elif not (isinstance(x1, dict) and isinstance(x2, dict)):
        raise ValueError(f"Both sides have a value at {key}: a {type(x1).__name__} and a {type(x2).__name__}.")
    for name, value in _entries(x2):
        x1[name] = merge(x1[name], value, (*key, name)) if isinstance(x1, list) or name in x1 else value
    return x1


def _same(x: Any) -> Any:
    return x


def map_reduce(
    xs: Iterable[Any],
    key_fn: Callable[[Any], Any] = _same,
    value_fn: Callable[[Any], Any] = _same,
    reduce_fn: Callable[[list[Any]], Any] = _same,
) -> dict[Any, Any]:
    """Group the values of `xs` by key, and reduce each group."""
    groups: dict[Any, list[Any]] = {}
    for x in xs:
        groups.setdefault(key_fn(x), []).append(value_fn(x))
    return {key: reduce_fn(values) for key, values in groups.items()}
