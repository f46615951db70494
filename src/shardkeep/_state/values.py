"""Python values as JSON. What JSON cannot say becomes an object with one key, the type's tag."""

from __future__ import annotations

import argparse
import base64
import math
import pathlib
import re
import struct
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableSequence, Set
from typing import Any

import msgspec
import numpy as np
import torch

from shardkeep._core import keys
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._errors import DamageError, StateError
from shardkeep._io.device_copy import wait_for_copies
from shardkeep._io.torch_dtypes import DTYPE_NAMES, DTYPES
from shardkeep._state.markers import RNG, Parts, PerRank, Shard
from shardkeep._state.records import KINDS, Classes, Record, is_plain_class

FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (list, dict, set, int, float, str, Counter, OrderedDict)}
_PATHS = {"path": pathlib.Path, "posix_path": pathlib.PurePosixPath, "windows_path": pathlib.PureWindowsPath}
# No string can hold this text, since its quotes would be escaped there.
_LARGE_BYTES = re.compile(rb'{"(bytes|bytearray)":("[^"]{65536,}")}')
_DICT_AS_KEY = "has a dict as a key or set member, which a load could not hash. Use a tuple of its items."


class NotPlain(Exception):
    """The value holds a tensor or an object with state, so it has to be walked."""


def is_stateful(obj: object) -> bool:
    owner = type(obj) if isinstance(obj, Mapping) else obj  # a dict with attribute access may raise, or gain an entry
    methods = (getattr(owner, "state_dict", None), getattr(owner, "load_state_dict", None))
    return not isinstance(obj, type) and all(map(callable, methods))


def is_tensor_like(array: np.ndarray[Any, Any]) -> bool:
    """Whether torch has this array's element type."""
    return type(array) in (np.ndarray, np.memmap) and array.dtype.isnative and array.dtype.name in ITEMSIZE


def as_builtin(obj: Any) -> Any:
    """Return another library's mapping, sequence or set, such as OmegaConf's, as one of Python's own."""
    if isinstance(obj, Mapping):
        return dict(obj.items())
    # A sequence that cannot be changed through its items, such as a replay buffer, has its state elsewhere.
    if isinstance(obj, MutableSequence | tuple) and not isinstance(obj, bytearray):
        return tuple(obj) if isinstance(obj, tuple) else list(obj)
    return set(obj) if isinstance(obj, Set) else obj


def factory_name(mapping: defaultdict[Any, Any]) -> str:
    return next((name for name, cls in FACTORIES.items() if cls is mapping.default_factory), "")


def _holds_dict(key: object) -> bool:
    """Whether a hashable value would lose its hash, as a frozen dict does by coming back as a plain one."""
    if isinstance(key, tuple):
        return any(map(_holds_dict, key))
    return not isinstance(key, frozenset) and isinstance(as_builtin(key), dict | list | set)


def _b64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


class Encoder:
    """Encodes Python values as JSON. With `arrays`, small tensors are encoded too; without, they raise `NotPlain`.

    With `hollow`, the contents of bytes are left out. That is for the target of a load, whose values are only checked.
    """

    def __init__(self, classes: Classes, *, arrays: bool = False, hollow: bool = False) -> None:
        self._classes, self._arrays, self._hollow = classes, arrays, hollow
        self._key = keys.ROOT
        self._path: list[object] = []
        self._open: set[int] = set()

    def encode(self, value: Any, key: str) -> bytes:
        self._key, self._path, self._open = key, [], set()
        return msgspec.json.encode(self._any(value))

    def component(self, key: str, name: Any) -> str:
        """Return the key component for `name`, a key of the dict at `key`."""
        if type(name) is str or type(name) is int:
            return keys.component(name)
        if _holds_dict(name):
            raise StateError(f"{keys.show(key)} {_DICT_AS_KEY}")
        try:
            return keys.encoded_component(self.encode(name, key).decode())
        except NotPlain:
            raise StateError(f"{keys.show(key)} has a {type(name).__name__} as a key. Use a name instead.") from None

    def _fail(self, problem: str) -> StateError:
        key = self._key
        for name in self._path:
            key = keys.join(key, keys.component(name if isinstance(name, str | int) else repr(name)))
        return StateError(f"{keys.show(key)} {problem}")

    def _any(self, value: Any) -> Any:
        cls = type(value)
        if cls is int:
            return value if -(2**63) <= value < 2**63 else {"int": hex(value)}
        if cls is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if cls is str:
            if value.isascii() or value.encode(errors="ignore").decode() == value:
                return value
            return {"str": _b64(value.encode(errors="surrogatepass"))}
        if cls is bool or value is None:
            return value
        if id(value) in self._open:
            raise self._fail("refers to a container that it is inside of. A state is a tree, with no cycle.")
        if len(self._open) >= keys.MAX_DEPTH:
            raise self._fail(f"is nested more than {keys.MAX_DEPTH} deep.")
        self._open.add(id(value))
        encoded = self._compound(value, cls)
        self._open.remove(id(value))
        return encoded

    def _child(self, name: object, value: Any) -> Any:
        self._path.append(name)
        encoded = self._any(value)
        self._path.pop()
        return encoded

    def _items(self, values: Any) -> list[Any]:
        if set(map(type, values)) == {int} and min(values) >= -(2**63) and max(values) < 2**63:
            return list(values)
        return [self._child(index, value) for index, value in enumerate(values)]

    def _pairs(self, mapping: Any) -> list[Any]:
        return [[self._member(name), self._child(name, value)] for name, value in mapping.items()]

    def _member(self, value: Any) -> Any:
        if type(value) is not str and _holds_dict(value):
            raise self._fail(_DICT_AS_KEY)
        try:
            return self._any(value)
        except NotPlain:
            raise self._fail("has a tensor or an object as a key or set member. Use a name instead.") from None

    def _compound(self, value: Any, cls: type) -> Any:
        if cls is list:
            return self._items(value)
        if cls is tuple or cls is torch.Size:
            return {"tuple" if cls is tuple else "size": self._items(value)}
        if cls is set or cls is frozenset:
            return {cls.__name__: sorted(map(self._member, value), key=msgspec.json.encode)}
        if cls is bytes or cls is bytearray:
            return {cls.__name__: "" if self._hollow else value}  # msgspec writes Base64
        if cls is complex:
            return {"complex": self._items((value.real, value.imag))}
        if cls is range or cls is slice:
            return {cls.__name__: self._items((value.start, value.stop, value.step))}
        if cls is deque:
            return {"deque": [value.maxlen, self._items(value)]}
        if cls is torch.dtype or cls is torch.device:
            return {cls.__name__: str(value).removeprefix("torch.")}
        if cls is argparse.Namespace or cls is types.SimpleNamespace:
            return {"namespace" if cls is argparse.Namespace else "simple_namespace": self._pairs(vars(value))}
        if isinstance(value, pathlib.PurePath):
            return {next(tag for tag, path in _PATHS.items() if isinstance(value, path)): self._any(str(value))}
        if isinstance(value, torch.Tensor | np.ndarray | np.generic | np.dtype):
            return self._array(value)
        if isinstance(value, Shard | Parts | PerRank | RNG | torch.Generator) or is_stateful(value):
            if not self._arrays:
                raise NotPlain
        elif record := self._classes.take_apart(value):
            if record.kind not in KINDS and not self._arrays:
                raise NotPlain
            return {record.kind if record.kind in KINDS else "dataclass": [record.name, self._pairs(record.data)]}
        elif isinstance(value, defaultdict):
            return {"defaultdict": [factory_name(value), self._pairs(value)]}
        elif isinstance(value, dict):
            tag = "counter" if isinstance(value, Counter) else "ordered_dict" if cls is OrderedDict else "dict"
            return {tag: self._pairs(value)}
        elif cls is type(torch.__version__):
            return str(value)
        elif (container := as_builtin(value)) is not value:
            return self._compound(container, type(container))
        by_attributes = "pass its class to sk.register to store its attributes, " * is_plain_class(cls)
        raise self._fail(
            f"is a {cls.__module__}.{cls.__qualname__}, which a checkpoint cannot hold: only data is stored, never "
            f"code. Convert it to plain data, give it state_dict and load_state_dict methods, {by_attributes}or leave "
            "it out."
        )

    def _array(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return {"numpy_dtype": self._any(np.lib.format.dtype_to_descr(value))}
        if not self._arrays and (isinstance(value, torch.Tensor) or is_tensor_like(value)):
            raise NotPlain
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.dtype in DTYPE_NAMES:
            wait_for_copies([value])
            flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().reshape(-1))
            data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
            return {"tensor": [DTYPE_NAMES[value.dtype], list(value.shape), _b64(data)]}
        if type(value) is np.ndarray and value.dtype == object:
            return {"numpy_objects": [list(value.shape), self._items(list(value.flat))]}
        if (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            array = np.asarray(value)
            layout = [self._any(np.lib.format.dtype_to_descr(array.dtype)), list(array.shape), _b64(array.tobytes())]
            return {"numpy_scalar" if isinstance(value, np.generic) else "numpy": layout}
        raise self._fail(f"is a {type(value).__name__} of {value.dtype}, which cannot be stored here.")


def decode(data: bytes, classes: Classes, key: str) -> Any:
    try:
        rest, large = _take_large_bytes(data)
        return _Decoder(classes, large).any(msgspec.json.decode(rest))
    except StateError as error:
        raise StateError(f"{keys.show(key)}: {error}.") from error.__cause__
    except Exception as error:
        raise DamageError(f"The saved value of {keys.show(key)} is malformed: {str(error)[:200]}.") from None


def _take_large_bytes(data: bytes) -> tuple[bytes, dict[int, Any]]:
    """Decode large bytes straight from the JSON, with no copy as text. Return the JSON with numbers in their place."""
    large: dict[int, Any] = {}

    def take(match: re.Match[bytes]) -> bytes:
        body = memoryview(data)[slice(*match.span(2))]
        large[match.start()] = msgspec.json.decode(body, type=bytes if match[1] == b"bytes" else bytearray)
        return b'{"%s":%d}' % (match[1], match.start())

    return _LARGE_BYTES.sub(take, data), large


class _Decoder:
    def __init__(self, classes: Classes, large: dict[int, Any]) -> None:
        self._classes, self._large = classes, large

    def any(self, data: Any) -> Any:
        if type(data) is list:
            return [self.any(item) if type(item) in (list, dict) else item for item in data]
        if type(data) is not dict:
            return data
        ((tag, body),) = data.items()
        if type(body) is int and tag in ("bytes", "bytearray"):
            return self._large.pop(body)
        if tag in _FORMS:
            msgspec.convert(body, _FORMS[tag])
        if tag in KINDS:
            return self._classes.build(Record(tag, str(body[0]), dict(self.any(body[1]))))
        return _BUILDERS[tag](self.any(body))


def _with_attributes(obj: Any, pairs: Any) -> Any:
    vars(obj).update(pairs)
    return obj


def _numpy(descr: Any, shape: list[int], data: str) -> Any:
    dtype = np.lib.format.descr_to_dtype(descr)
    raw = bytearray(base64.b64decode(data))
    if dtype.hasobject or len(raw) != math.prod(shape) * dtype.itemsize:
        raise ValueError("an array's size does not match its shape")
    return np.ndarray(shape, dtype, raw)


def _numpy_objects(shape: list[int], items: list[Any]) -> Any:
    return np.fromiter(items, dtype=object, count=len(items)).reshape(shape)


def _tensor(dtype: str, shape: list[int], data: str) -> torch.Tensor:
    raw = bytearray(base64.b64decode(data))
    flat = torch.frombuffer(raw, dtype=DTYPES[dtype]) if raw else torch.empty(0, dtype=DTYPES[dtype], device="cpu")
    return flat.reshape(shape).clone()


def _dtype(name: str) -> torch.dtype:
    return {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}[f"torch.{name}"]


# Bodies that are iterated or multiplied. A range or a string in their place could ask for any amount of memory.
_Pairs = list[tuple[Any, Any]]
_FORMS: dict[str, Any] = {
    **dict.fromkeys(["tuple", "set", "frozenset", "size", "complex", "range", "slice"], list),
    **dict.fromkeys(["dict", "ordered_dict", "counter", "namespace", "simple_namespace"], _Pairs),
    **dict.fromkeys(["defaultdict", "enum", "dataclass", "namedtuple"], tuple[Any, _Pairs]),
    **dict.fromkeys(["tensor", "numpy", "numpy_scalar"], tuple[Any, list[int], str]),
    "deque": tuple[Any, list[Any]],
    "numpy_objects": tuple[list[int], list[Any]],
}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda body: int(body, 16),
    "float": lambda body: struct.unpack(">d", bytes.fromhex(body))[0],
    "str": lambda body: base64.b64decode(body).decode(errors="surrogatepass"),
    "bytes": base64.b64decode,
    "bytearray": lambda body: bytearray(base64.b64decode(body)),
    "complex": lambda body: complex(*body),
    "range": lambda body: range(*body),
    "slice": lambda body: slice(*body),
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": lambda body: deque(body[1], body[0]),
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": lambda body: Counter(dict(body)),
    "defaultdict": lambda body: defaultdict(FACTORIES.get(body[0]), body[1]),
    "namespace": lambda body: _with_attributes(argparse.Namespace(), body),
    "simple_namespace": lambda body: _with_attributes(types.SimpleNamespace(), body),
    **_PATHS,
    "size": torch.Size,
    "dtype": _dtype,
    "device": torch.device,
    "tensor": lambda body: _tensor(*body),
    "numpy": lambda body: _numpy(*body),
    "numpy_scalar": lambda body: _numpy(*body)[()],
    "numpy_objects": lambda body: _numpy_objects(*body),
    "numpy_dtype": np.lib.format.descr_to_dtype,
}
