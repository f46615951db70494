"""The allow-list: from a parsed pickle to plain data. Whatever is not listed here becomes a `Record`."""

from __future__ import annotations

import argparse
import io
import pathlib
import re
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import torch

from shardkeep._core import keys
from shardkeep._core.boxes import Box, Shape
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._core.tree import MAX_AXES, SPEC
from shardkeep._formats.foreign import Unsupported
from shardkeep._formats.native.manifest import MAX_TENSOR_BYTES
from shardkeep._formats.torch_save.distributed import Distributed
from shardkeep._formats.torch_save.pickle_parser import PERSISTENT, Obj
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._state.composites import described
from shardkeep._state.records import BYTES_IO, Classes, Record
from shardkeep._state.values import FACTORIES
from shardkeep._torch_internals import CACHES, DTENSOR_SPEC, LOCAL_TENSOR, SPARSE_PARTS

STORAGES = {
    "torch:BoolStorage": "bool",
    "torch:ByteStorage": "uint8",
    "torch:CharStorage": "int8",
    "torch:ShortStorage": "int16",
    "torch:IntStorage": "int32",
    "torch:LongStorage": "int64",
    "torch:HalfStorage": "float16",
    "torch:BFloat16Storage": "bfloat16",
    "torch:FloatStorage": "float32",
    "torch:DoubleStorage": "float64",
    "torch:ComplexFloatStorage": "complex64",
    "torch:ComplexDoubleStorage": "complex128",
}
_TENSORS = ("torch._utils:_rebuild_tensor", "torch._utils:_rebuild_tensor_v2", "torch._utils:_rebuild_tensor_v3")
_PARAMETERS = ("torch._utils:_rebuild_parameter", "torch._utils:_rebuild_parameter_with_state")
_WRAPPER = "torch._utils:_rebuild_wrapper_subclass"
_DTENSOR = re.compile(r"torch\.distributed\.[\w.]+:DTensor")
_OF_MESH = ("mesh", "_layout", "_rank_map", "_coordinate_on_dim")
_OF_SPEC = ("placements", "shard_order", "use_strided_shard_as_shard_order")
_NUMPY_TYPE = re.compile(r"[biufcSU][0-9]{1,6}\Z")
_PATH = re.compile(r"pathlib(\._local)?:(Pure)?(Posix|Windows)?Path\Z")


@dataclass(frozen=True, slots=True)
class StorageView:
    """A tensor in an archive: some elements of the record `data/<storage>`. Offset and strides count elements."""

    storage: str
    dtype: str
    offset: int
    shape: Shape
    strides: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]

    @property
    def reach(self) -> int:
        """The bytes from the first element to the end of the last."""
        last = sum(step * (size - 1) for step, size in zip(self.strides, self.shape, strict=True))
        return (last + 1) * ITEMSIZE[self.dtype] if self.nbytes else 0

    def narrowed(self, box: Box) -> StorageView:
        if not box.fits(self.shape):
            raise ValueError(f"a tensor of shape {list(self.shape)} has no part {box}")
        skipped = sum(at * step for at, step in zip(box.offset, self.strides, strict=True))
        return replace(self, offset=self.offset + skipped, shape=box.shape)


def count(number: Any) -> int:
    if type(number) is not int or not 0 <= number <= MAX_TENSOR_BYTES:
        raise ValueError("a size or an offset is not a count")
    return number


def extent(sizes: Any) -> Shape:
    """A shape or an offset, from a sequence or a `torch.Size`."""
    if type(sizes) is Obj and sizes.name == "torch:Size" and sizes.args:
        sizes = sizes.args[0]
    if type(sizes) not in (tuple, list, torch.Size) or len(sizes) > MAX_AXES:
        raise ValueError("a shape is malformed")
    return tuple(map(count, sizes))


def dtype_name(obj: Any) -> str:
    name: str = obj.name.removeprefix("torch:")
    if name not in ITEMSIZE:
        raise ValueError(f"it has the unknown dtype {name[:40]!r}")
    return name


class Converter:
    """Turns a parsed pickle into data. A pickle can repeat an object, so the result is capped by its `size`.

    With `as_value`, the result is to be one value, so a tensor that is not dense stays an inert record.
    """

    def __init__(self, size: int, tensor: Callable[[StorageView], Any], as_value: bool = False) -> None:
        self._room, self._tensor, self._as_value = (8 << 20) + 64 * size, tensor, as_value
        self._meshes: dict[Obj, dict[str, Any]] = {}
        self._depth = 0

    def convert(self, obj: Any) -> Any:
        cls = type(obj)
        self._room -= 8 + (len(obj) if cls in (str, bytes, bytearray) else obj.bit_length() // 8 if cls is int else 0)
        if self._room < 0:
            raise ValueError("its pickle repeats its contents too many times")
        if cls not in (Obj, dict, list, tuple, set, frozenset):
            return obj
        self._depth += 1
        if self._depth >= keys.MAX_DEPTH:
            raise Unsupported(
                f"objects that refer to each other in a cycle, or are nested more than {keys.MAX_DEPTH} deep"
            )
        if cls is dict:
            made = {self.convert(name): self.convert(value) for name, value in obj.items()}
        else:
            made = self._object(obj) if cls is Obj else cls(map(self.convert, obj))
        self._depth -= 1
        return made

    def _object(self, obj: Obj) -> Any:
        name, args = obj.name, obj.args
        self._room -= len(name)
        if args is None and name.startswith("signal:SIG"):  # Python 3.10 pickles these, of Megatron's `args`, by name
            return Record("enum", "signal:Signals", {"name": name.partition(":")[2], "value": None})
        if args is None:
            is_dtype = name.startswith("torch:") and name[6:] in DTYPES
            return DTYPES[name[6:]] if is_dtype else Record("dataclass", "builtins:type", {"name": name})
        if name in _TENSORS:
            stored = self._tensor(_view(name, args))
            # With the conjugate or negative bit, the bytes are not the tensor's values.
            bits = next((arg for arg in args[6:] if type(arg) is dict and any(arg.values())), None)
            return Record("dataclass", name, {"stored": stored, "bits": self.convert(bits)}) if bits else stored
        if name in _PARAMETERS:
            return self.convert(args[0])
        if name == "torch._tensor:_rebuild_from_type_v2" and args[0].name in _TENSORS:
            return self.convert(Obj(args[0].name, args[2]))
        if name == "torch._tensor:_rebuild_from_type_v2" and args[0].name == _WRAPPER and not self._as_value:
            return self._subclass(args[2], _attributes(args[3]))
        if name == "torch._utils:_rebuild_sparse_tensor" and not self._as_value:
            return self._sparse(args[0].args[0], args[1])
        if name.startswith("omegaconf.") and (held := {"_content", "_val"} & _attributes(obj.state).keys()):
            return self.convert(_attributes(obj.state)[held.pop()])  # each of its nodes also refers to its parent
        if name == "_codecs:encode" and args[1] == "latin1":
            return str.encode(self.convert(args[0]), "latin1")
        if name == "collections:defaultdict":
            factory = FACTORIES.get(args[0].name.partition(":")[2]) if args and args[0] else None
            return defaultdict(factory, self.convert(obj.pairs or {}))
        if name.startswith("numpy") and (array := self._numpy(obj, args)) is not None:
            return array
        if name in ("copyreg:_reconstructor", "copy_reg:_reconstructor"):
            name, args = args[0].name, ()
        parts = map(self.convert, (args, obj.state, obj.items, obj.pairs))
        return _build(name, obj.is_new, *parts)

    def _subclass(self, made: tuple[Any, ...], state: dict[str, Any]) -> Any:
        name, dtype, shape = made[0].name, dtype_name(made[1]), extent(made[2])
        if prod(filter(None, shape)) * ITEMSIZE[dtype] > MAX_TENSOR_BYTES:
            raise ValueError("a tensor has an impossible shape")
        if _DTENSOR.fullmatch(name):
            spec = _attributes(state[DTENSOR_SPEC].state)
            if (mesh := spec["mesh"]) not in self._meshes:  # every DTensor refers to it, and it lists all ranks
                fields = _attributes(mesh.state)
                self._meshes[mesh] = self.convert({each: fields[each] for each in _OF_MESH if each in fields})
            spec = self.convert({each: spec[each] for each in _OF_SPEC if each in spec})
            return Distributed(self.convert(state[LOCAL_TENSOR]), shape, self._meshes[mesh], spec)
        state = self.convert({field: value for field, value in state.items() if field not in CACHES})
        inner = {field: value for field, value in state.items() if _is_tensor(value)}
        first, *others = inner.values() or [None]
        if not others and isinstance(first, StorageView) and (first.dtype, first.shape) == (dtype, shape):
            return first  # as a save stores it
        attributes = described({field: each for field, each in state.items() if field not in inner}, Classes(), {})
        return Record(
            "subclass", name, inner | {SPEC: {"shape": list(shape), "dtype": DTYPES[dtype], "attributes": attributes}}
        )

    def _sparse(self, layout: str, data: tuple[Any, ...]) -> Record:
        names = {str(each): parts for each, parts in SPARSE_PARTS.items()}[layout]
        parts = dict(zip(names, self.convert(data[: len(names)]), strict=True))
        context = {"coalesced": data[3:] == (True,)} if len(names) == 2 else {}
        spec = {"shape": list(extent(data[len(names)])), "dtype": DTYPES[parts["values"].dtype], "context": context}
        return Record("sparse", layout.removeprefix("torch."), parts | {SPEC: spec})

    def _numpy(self, obj: Obj, args: tuple[Any, ...]) -> Any:
        function = obj.name.partition(":")[2]
        if function == "dtype":
            return _numpy_dtype(obj)
        if function == "scalar":
            shape, described, order, data = (), args[0], "C", args[1]
        elif function == "_reconstruct" and obj.state:
            _, shape, described, fortran, data = obj.state
            order = "F" if fortran else "C"
        elif function == "_frombuffer" and len(args) == 4:
            data, described, shape, order = args
        else:
            return None
        dtype = _numpy_dtype(described)
        if dtype is None:
            return None
        array = np.frombuffer(self.convert(data), dtype).reshape(extent(shape), order="F" if order == "F" else "C")
        return array[()] if function == "scalar" else array


def _attributes(state: Any) -> dict[str, Any]:
    """Return an object's pickled attributes, with those in its slots."""
    own, slots = state if type(state) is tuple else (state, None)
    return {**(own or {}), **(slots or {})}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, StorageView) or (isinstance(value, Record) and value.kind == "subclass")


def _numpy_dtype(obj: Obj) -> Any:
    if not (obj.args and _NUMPY_TYPE.match(obj.args[0])):
        return None
    return np.dtype(obj.args[0]).newbyteorder(">" if obj.state and obj.state[1] == ">" else "=")


def _view(name: str, args: tuple[Any, ...]) -> StorageView:
    if args[0].name != PERSISTENT:
        raise ValueError("a tensor has no storage")
    _, cls, storage, *_ = args[0].args[0]
    if type(storage) is not str or len(storage) > 256:
        raise ValueError("a storage has no name")
    dtype = dtype_name(args[6]) if name.endswith("v3") else STORAGES[cls.name]
    shape, strides = extent(args[2]), extent(args[3])
    if len(shape) != len(strides) or prod(filter(None, shape)) * ITEMSIZE[dtype] > MAX_TENSOR_BYTES:
        raise ValueError("a tensor has an impossible shape")
    return StorageView(storage, dtype, count(args[1]), shape, strides)


def _build(name: str, is_new: bool, args: tuple[Any, ...], state: Any, items: Any, pairs: Any) -> Any:
    kinds = tuple(map(type, args))
    if name == "collections:OrderedDict" and kinds in ((), (list,)):
        return OrderedDict(*args) | (pairs or {})
    if name == "collections:Counter" and kinds in ((), (dict,)):
        return Counter(*args)
    if name == "collections:deque" and kinds in ((), (tuple, int)):
        return deque(items or (), *args[1:])
    if name in ("argparse:Namespace", "types:SimpleNamespace") and type(state or {}) is dict:
        namespace = argparse.Namespace() if name == "argparse:Namespace" else types.SimpleNamespace()
        vars(namespace).update(state or {})
        return namespace
    if _PATH.match(name) and set(kinds) <= {str}:
        pure = pathlib.PurePosixPath if "Pure" in name else pathlib.Path
        return (pathlib.PureWindowsPath if "Windows" in name else pure)(*args)
    if name == BYTES_IO and type(state) is tuple:
        return Record("dataclass", BYTES_IO, {"data": io.BytesIO(state[0]).getvalue()})
    cls, signatures = _PLAIN.get(name, (None, ()))
    if kinds in signatures:
        return cls(*args)
    if len(args) == 1 and not is_new and state is None and items is None and pairs is None:
        return Record("enum", name, {"name": "", "value": args[0]})  # members are pickled as a call with their value
    if name == "builtins:getattr" and kinds == (Record, str) and args[0].name == "builtins:type":
        return Record("enum", str(args[0].data.get("name")), {"name": args[1], "value": None})  # or else by name
    if args and is_new and state is None:
        return Record("namedtuple", name, {f"_{position}": arg for position, arg in enumerate(args)})
    if pairs is not None and not args and not items:
        return pairs  # a subclass of dict, which a save would also store as a dict
    if type(state) is tuple and len(state) == 2 and type(state[0] or {}) is dict and type(state[1]) is dict:
        state = (state[0] or {}) | state[1]  # attributes and slots
    if type(state) is dict and all(type(field) is str for field in state):
        fields, state = state, None
    else:
        fields = {}
    rest = {"args": args or None, "state": state, "items": items, "pairs": pairs}
    return Record("dataclass", name, {part: value for part, value in rest.items() if value is not None} | fields)


# Only these argument types: `bytes(10**12)` and `set(range(10**12))` are short pickles.
_PLAIN: dict[str, tuple[Any, Any]] = {
    "builtins:set": (set, [(), (list,)]),
    "builtins:frozenset": (frozenset, [(), (list,)]),
    "builtins:bytes": (bytes, [()]),
    "builtins:bytearray": (bytearray, [(), (bytes,)]),
    "builtins:complex": (complex, [(float, float)]),
    "builtins:range": (range, [(int, int, int)]),
    "builtins:xrange": (range, [(int, int, int)]),
    "builtins:slice": (
        slice,
        [(a, b, c) for a in (int, type(None)) for b in (int, type(None)) for c in (int, type(None))],
    ),
    "torch:Size": (torch.Size, [(tuple,)]),
    "torch:device": (torch.device, [(str,), (str, int)]),
    "torch.torch_version:TorchVersion": (str, [(str,)]),
}
