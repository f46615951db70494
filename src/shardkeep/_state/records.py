"""Enums, dataclasses, named tuples and plain objects: stored as a name and data, and rebuilt from given classes."""

from __future__ import annotations

import dataclasses
import enum
import io
import types
from typing import Any, TypeVar

import torch

from shardkeep._core.tree import COMPOSITES
from shardkeep._errors import StateError, some
from shardkeep._lazy import cached_property

C = TypeVar("C", bound=type)

#: The name of the record that stands for an `io.BytesIO`, which is Transformer Engine's older extra state.
BYTES_IO = "_io:BytesIO"
#: The name of the record that stands for a `torch.Generator`. It has the "args" and the "state" of its pickle.
GENERATOR = "torch._C:Generator"
KINDS = ("enum", "dataclass", "namedtuple")

_HEAP, _MUTABLE_HEAP = 1 << 9, 1 << 9 | 1 << 8  # CPython's flags for a type made at run time, and for an immutable one

_registered: dict[str, type] = {}


@dataclasses.dataclass(frozen=True)
class Record:
    """A saved object whose class is unknown here. Saving it again loses nothing.

    Attributes:
        kind: "enum", "namedtuple", "dataclass" for that or a plain object, or "subclass" for a tensor subclass.
        name: The class's module and name.
        data: The fields by name. An enum member has "name" and "value".
    """

    kind: str
    name: str
    data: dict[str, Any]

    def __hash__(self) -> int:
        return hash((self.kind, self.name))


def register(cls: C) -> C:
    """Let loads and reads rebuild a class's objects. Also works as a class decorator.

    The class is an enum, a dataclass, a named tuple, a tensor subclass, or a plain class. Objects of a plain class can
    then be saved too, by their attributes.
    """
    if not (isinstance(cls, type) and (kind_of(cls) or is_plain_class(cls) or issubclass(cls, torch.Tensor))):
        raise StateError(
            "register takes an enum, a dataclass, a named tuple, a tensor subclass, or a class whose objects are no "
            f"more than their attributes, not {cls!r}."
        )
    _registered[name_of(cls)] = cls
    return cls


def name_of(cls: type) -> str:
    # A script is `__main__` in the parent and `__mp_main__` in the processes that it spawns.
    return f"{'__main__' if cls.__module__ == '__mp_main__' else cls.__module__}:{cls.__qualname__}"


def is_plain_class(cls: type) -> bool:
    """Whether a class and all its bases are written in Python, so that an object's attributes are all of its state."""
    return cls is not object and all(
        base.__flags__ & _MUTABLE_HEAP == _HEAP and _has_own_layout(base) for base in cls.__mro__[:-1]
    )


def _has_own_layout(cls: type) -> bool:
    return not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _safe_globals() -> dict[str, type]:
    """Return the classes that `torch.load(weights_only=True)` may build."""
    listed = (each[0] if isinstance(each, tuple) else each for each in torch.serialization.get_safe_globals())
    return {name_of(cls): cls for cls in listed if isinstance(cls, type)}


def attributes_of(obj: object) -> dict[str, Any]:
    members = (each for base in type(obj).__mro__ for each in vars(base).values())
    slots = [each.__name__ for each in members if isinstance(each, types.MemberDescriptorType)]
    found = {name: getattr(obj, name) for name in slots if hasattr(obj, name)} | getattr(obj, "__dict__", {})
    return {name: value for name, value in found.items() if not name.startswith("__")}


def kind_of(cls: type) -> str | None:
    if issubclass(cls, enum.Enum):
        return "enum"
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    return "namedtuple" if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


class Classes:
    """The classes that a load may build: those registered, and those of objects in the target.

    Plain classes among torch's safe globals count as registered. So do the others there, within a tensor subclass.
    """

    def __init__(self) -> None:
        self._known = dict(_registered)

    @cached_property
    def _safe(self) -> dict[str, type]:
        return _safe_globals()

    def know(self, cls: type) -> str:
        self._known[name := name_of(cls)] = cls
        return name

    def _kind_of(self, cls: type) -> str | None:
        if kind := kind_of(cls):
            return kind
        is_given = self._known.get(name_of(cls)) is cls or self._safe_plain(name_of(cls)) is cls
        return "dataclass" if is_given and is_plain_class(cls) else None

    def _safe_plain(self, name: str) -> type | None:
        cls = None if name.startswith(("torch.", "builtins:", "collections:")) else self._safe.get(name)
        return cls if cls is not None and kind_of(cls) is None and is_plain_class(cls) else None

    def take_apart(self, obj: Any) -> Record | None:
        """`obj` as a record, if it is one. Its class becomes known."""
        if isinstance(obj, Record):
            if obj.kind not in (*KINDS, *COMPOSITES) or type(obj.name) is not str:
                raise ValueError(f"a Record's kind is one of {', '.join(KINDS)}, and its name is a str")
            return obj
        if type(obj) is io.BytesIO and not obj.closed:
            return Record("dataclass", BYTES_IO, {"data": obj.getvalue()})
        kind = self._kind_of(type(obj))
        if kind is None:
            return None
        name = self.know(type(obj))
        if kind == "enum":
            return Record(kind, name, {"name": obj.name, "value": obj.value})
        if kind == "namedtuple":
            return Record(kind, name, dict(zip(obj._fields, obj, strict=True)))
        if not dataclasses.is_dataclass(obj):
            has_own = getattr(type(obj), "__getstate__", None) is not getattr(object, "__getstate__", None)
            if not isinstance(state := obj.__getstate__() if has_own else attributes_of(obj), dict):
                raise ValueError(f"the __getstate__ of {name} does not give a dict")
            return Record(kind, name, dict(state))
        fields = {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj) if hasattr(obj, field.name)}
        # Attributes that `__post_init__` or later code added are state too.
        added = {name: value for name, value in getattr(obj, "__dict__", {}).items() if not name.startswith("__")}
        return Record(kind, name, fields | added)

    def build(self, record: Record, with_safe_globals: bool = False) -> Any:
        if record.name == BYTES_IO and type(record.data.get("data")) is bytes:
            return io.BytesIO(record.data["data"])
        cls = self.find(record.name, with_safe_globals)
        if cls is None or (kind_of(cls) or ("dataclass" if is_plain_class(cls) else None)) != record.kind:
            return record
        try:
            return _build(cls, record)
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise StateError(f"the saved {record.name} does not fit today's class: {error}") from error

    def find(self, name: str, with_safe_globals: bool = False) -> type | None:
        cls = self._known.get(name) or (self._safe.get(name) if with_safe_globals else self._safe_plain(name))
        if cls is None:  # the class may have moved to another module
            moved = [known for known in self._known.values() if known.__qualname__ == name.partition(":")[2]]
            cls = moved[0] if len(moved) == 1 else None
        return cls


def _build(cls: Any, record: Record) -> Any:
    data = record.data
    if record.kind == "enum":
        return cls[data["name"]] if data["name"] in cls.__members__ else cls(data["value"])
    if record.kind == "namedtuple":
        if tuple(data) == cls._fields:  # they already hold what a subclass's `__new__` made of its arguments
            return cls._make(data.values())
        by_position = list(data) == [f"_{position}" for position in range(len(data))]  # as a pickle has them
        return cls(*data.values()) if by_position else cls(**data)
    if special := [name for name in data if name.startswith("__")]:
        raise ValueError(f"{some(special)} cannot be a field")
    obj = object.__new__(cls)  # the saved fields already hold what `__post_init__` made of them
    if not dataclasses.is_dataclass(cls) and hasattr(cls, "__setstate__"):
        obj.__setstate__(dict(data))
        return obj
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.name in data:
            continue
        if field.default is not dataclasses.MISSING:
            object.__setattr__(obj, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(obj, field.name, field.default_factory())
        elif field.init:
            raise ValueError(f"the field {field.name!r} was not saved and has no default")
    for name, value in data.items():
        object.__setattr__(obj, name, value)
    return obj
