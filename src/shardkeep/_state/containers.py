"""Python's containers as branches of a tree, and back."""

from __future__ import annotations

import argparse
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any, cast

from shardkeep._core import keys
from shardkeep._core.tree import SEQUENCES, Branch, BranchType
from shardkeep._errors import StateError
from shardkeep._state.records import Classes, Record
from shardkeep._state.values import FACTORIES, as_builtin, factory_name

_LARGE_DICT = 1024

#: The fields of a `Branch`, and the entries by name or position.
Opened = tuple[BranchType, str, Iterable[tuple[Any, Any]]]


def is_always_opened(obj: object) -> bool:
    """Whether `obj` gets a key per entry even if all are plain values. A large dict is one value, like a list."""
    return isinstance(obj, dict) and not isinstance(obj, Counter) and len(obj) <= _LARGE_DICT


def open_container(obj: object) -> Opened | None:
    if isinstance(obj, Record):
        return cast(BranchType, "dataclass" if obj.kind == "enum" else obj.kind), obj.name, obj.data.items()
    if isinstance(obj, defaultdict):
        return "defaultdict", factory_name(obj), obj.items()
    if isinstance(obj, dict):
        return "ordered_dict" if type(obj) is OrderedDict else "dict", "", obj.items()
    if isinstance(obj, deque):
        return "deque", "" if obj.maxlen is None else str(obj.maxlen), enumerate(obj)
    if isinstance(obj, list | tuple):
        return "list" if isinstance(obj, list) else "tuple", "", enumerate(obj)
    if isinstance(obj, argparse.Namespace | types.SimpleNamespace):
        return "namespace" if isinstance(obj, argparse.Namespace) else "simple_namespace", "", vars(obj).items()
    return open_container(other) if isinstance(other := as_builtin(obj), dict | list) else None


def make_container(key: str, node: Branch, items: dict[Any, Any], classes: Classes) -> Any:
    if node.type in SEQUENCES:
        if set(items) != set(range(len(items))):
            raise StateError(f"{keys.show(key)} is a {node.type} of which this rank would get only some positions.")
        ordered = [items[index] for index in range(len(items))]
        if node.type == "deque":
            return deque(ordered, int(node.detail) if node.detail.isdecimal() else None)
        return ordered if node.type == "list" else tuple(ordered)
    if node.type in ("namespace", "simple_namespace"):
        namespace = argparse.Namespace() if node.type == "namespace" else types.SimpleNamespace()
        vars(namespace).update(items)
        return namespace
    if node.type in ("dataclass", "namedtuple"):
        try:
            return classes.build(Record(node.type, node.detail, items))
        except StateError as error:
            raise StateError(f"{keys.show(key)}: {error}.") from error.__cause__
    if node.type == "defaultdict":
        return defaultdict(FACTORIES.get(node.detail), items)
    return OrderedDict(items) if node.type == "ordered_dict" else items
