"""Python values as `torch.save` archives, for formats that pickle them."""

from __future__ import annotations

import io
import pickle
import re
import types
from typing import Any

import torch

from shardkeep import _progress as progress
from shardkeep._errors import StateError, log, some
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.streaming import TensorReader
from shardkeep._state.records import GENERATOR, Record

_MOST_PICKLED = 32 << 20  # of tensors inside one value

# Whoever loads a pickle calls what it names. A record's name comes from the source, so only these are passed on.
_KNOWN_ENUMS = re.compile(
    r"signal:Signals|megatron\.core\.(enums|transformer\.enums):[A-Z][A-Za-z0-9]*"
    r"|megatron\.core\.rerun_state_machine:Rerun(Mode|State|Diagnostic)"
)


def _is_known_member(record: Record) -> bool:
    return record.kind == "enum" and record.data.get("value") is not None and bool(_KNOWN_ENUMS.fullmatch(record.name))


def _plain(record: Record) -> Any:
    """Return a record's fields, or an enum member's value. Some Pythons pickle only the name, which then stands in."""
    if record.kind != "enum":
        return record.data
    return record.data.get("name" if record.data.get("value") is None else "value")


class ValuePickler:
    """Pickles values, reading the tensors inside them. No class that a record names is imported."""

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._flattened: set[str] = set()

    def archive(self, name: str, value: Any) -> bytes:
        reader, flattened, room = self._reader, self._flattened, _MOST_PICKLED

        class Pickler(pickle._Pickler):  # the one in C can name only what it can import
            def save(self, obj: Any, save_persistent_id: bool = True) -> None:
                nonlocal room
                if isinstance(obj, MappedTensor):
                    room -= obj.nbytes
                    if room < 0:
                        raise StateError(
                            f"{name} must be pickled whole in this format, and has over {_MOST_PICKLED >> 20} MiB of "
                            f"tensors, such as {next(obj.saved()).key!r}. Convert a subtree that leaves it out."
                        )
                    obj = reader.tensor(obj).numpy() if obj.numpy else reader.tensor(obj)
                elif isinstance(obj, Record) and _is_known_member(obj):
                    self.write(pickle.GLOBAL + obj.name.replace(":", "\n").encode() + b"\n")  # type: ignore[attr-defined]
                    self.save((obj.data.get("value"),))
                    self.write(pickle.REDUCE)  # type: ignore[attr-defined]
                    return
                elif isinstance(obj, Record) and obj.name == GENERATOR and obj.data.keys() == {"args", "state"}:
                    self.save_reduce(torch.Generator, tuple(obj.data["args"]), obj.data["state"])  # type: ignore[attr-defined]
                    return
                elif isinstance(obj, Record):
                    flattened.add(obj.name)
                    obj = _plain(obj)
                super().save(obj, save_persistent_id)  # type: ignore[misc]

        module = types.ModuleType("pickle")
        vars(module)["Pickler"] = Pickler
        stream = io.BytesIO()
        torch.save(value, stream, pickle_module=module)
        progress.tick()
        return stream.getvalue()

    def warn(self) -> None:
        if self._flattened:
            log.warning(
                "Objects of these classes are written as plain data, an enum as its value or name, and others as "
                "dicts: %s.",
                some(sorted(self._flattened)),
            )
