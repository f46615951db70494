"""Enums, dataclasses and named tuples: stored as a name and data, and rebuilt only from classes that we were given."""

from __future__ import annotations

import dataclasses
import enum
import io
from typing import Any, TypeVar

from shardkeep._errors import StateError, some

C = TypeVar("C", bound=type)

#: The name of the record that stands for an `io.BytesIO`, which is Transformer Engine's older extra state.
BYTES_IO = "_io:BytesIO"
#: The name of the record that stands for a `torch.Generator`. It has the "args" and the "state" of its pickle.
GENERATOR = "torch._C:Generator"
KINDS = ("enum", "dataclass", "namedtuple")

_registered: dict[str, type] = {}


@dataclasses.dataclass(frozen=True)
class Record:
    """A saved enum member, dataclass or named tuple whose class is unknown here. Saving it again loses nothing.

    Attributes:
        kind: "enum", "dataclass" or "namedtuple".
        name: The class's module and name.
        data: The fields by name. An enum member has "name" and "value".
    """

    kind: str
    name: str
    data: dict[str, Any]

    def __hash__(self) -> int:
        return hash((self.kind, self.name))


def register(cls: C) -> C:
    """Let loads and reads rebuild an enum, dataclass or named tuple. Also works as a class decorator."""
    if not isinstance(cls, type) or kind_of(cls) is None:
        raise StateError(f"register takes an enum, dataclass or named tuple class, not {cls!r}.")
    _registered[name_of(cls)] = cls
    return cls


def name_of(cls: type) -> str:
    # A script is `__main__` in the parent and `__mp_main__` in the processes that it spawns.
    return f"{'__main__' if cls.__module__ == '__mp_main__' else cls.__module__}:{cls.__qualname__}"


def kind_of(cls: type) -> str | None:
    if issubclass(cls, enum.Enum):
        return "enum"
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    return "namedtuple" if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


class Classes:
    """The classes that a load may build: those registered, and those of objects in the target."""

    def __init__(self) -> None:
        self._known = dict(_registered)

    def take_apart(self, obj: Any) -> Record | None:
        """`obj` as a record, if it is one. Its class becomes known."""
        if isinstance(obj, Record):
            if obj.kind not in KINDS or type(obj.name) is not str:
                raise ValueError(f"a Record's kind is one of {', '.join(KINDS)}, and its name is a str")
            return obj
        if type(obj) is io.BytesIO and not obj.closed:
            return Record("dataclass", BYTES_IO, {"data": obj.getvalue()})
        kind = kind_of(type(obj))
        if kind is None:
            return None
        name = name_of(type(obj))
        self._known[name] = type(obj)
        if kind == "enum":
            return Record(kind, name, {"name": obj.name, "value": obj.value})
        if kind == "namedtuple":
            return Record(kind, name, dict(zip(obj._fields, obj, strict=True)))
        fields = {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj) if hasattr(obj, field.name)}
        # Attributes that `__post_init__` or later code added are state too.
        added = {name: value for name, value in getattr(obj, "__dict__", {}).items() if not name.startswith("__")}
        return Record(kind, name, fields | added)

    def build(self, record: Record) -> Any:
        if record.name == BYTES_IO and type(record.data.get("data")) is bytes:
            return io.BytesIO(record.data["data"])
        cls = self._find(record)
        if cls is None:
            return record
        try:
            return _build(cls, record)
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise StateError(f"the saved {record.name} does not fit today's class: {error}") from error

    def _find(self, record: Record) -> type | None:
        cls = self._known.get(record.name)
        if cls is None:  # the class may have moved to another module
            short = record.name.partition(":")[2]
            moved = [known for known in self._known.values() if known.__qualname__ == short]
            cls = moved[0] if len(moved) == 1 else None
        return cls if cls is not None and kind_of(cls) == record.kind else None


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
    for field in dataclasses.fields(cls):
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
