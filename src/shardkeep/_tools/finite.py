"""Count NaN and Inf by key, in the tensors and the Python values of a checkpoint."""

from __future__ import annotations

import base64
import math
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from shardkeep import _progress as progress
from shardkeep._core import keys
from shardkeep._core.boxes import split_box, whole
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._core.tree import Tensor, Tree, Value, ranks_with_own_state
from shardkeep._errors import DamageError
from shardkeep._io.float_bits import BITS, count_bits
from shardkeep._io.source import Source
from shardkeep._storage.directory import Directory

_MAPPINGS = ("dict", "ordered_dict", "counter", "namespace", "simple_namespace")
_NAMED_MAPPINGS = ("defaultdict", "dataclass", "namedtuple")
_SHARED = -1
_Found = Iterator[tuple[str, int, int]]


class Scan:
    """Collects the counts of one checkpoint, by key and, for per-rank state, by rank."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._nan: Counter[tuple[str, int]] = Counter()
        self._inf: Counter[tuple[str, int]] = Counter()
        self._keepers = ranks_with_own_state(source.tree)

    def check_copy(self, name: str, directory: Directory) -> None:
        """Verify a file of a format with hashes, and count in the same pass. A damaged file adds nothing."""
        found: list[tuple[tuple[str, int], int, int]] = []

        def count(key: str, node: Tensor, rank: int | None, data: memoryview) -> None:
            nan, inf = count_bits(node.dtype, data)
            if nan or inf:
                found.append(((key, _SHARED if rank is None else rank), nan, inf))

        self._source.check_copy(name, directory, count)
        for entry, nan, inf in found:
            self._nan[entry] += nan
            self._inf[entry] += inf

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Return the tensors that could hold NaN or Inf. Tied tensors come once."""
        nodes = self._source.tree.items()
        return [(k, n) for k, n in nodes if isinstance(n, Tensor) and n.dtype in BITS and n.same_as is None]

    def read_tensor(self, key: str, node: Tensor) -> None:
        """Count in a tensor of another format, whose bytes may be strided or spread over archives."""
        import torch

        from shardkeep._io.device_copy import memory_of
        from shardkeep._io.tensor_reads import STEP_BYTES, read_box

        for sub_box in split_box(whole(node.shape), STEP_BYTES // ITEMSIZE[node.dtype]):
            box = read_box(self._source, key, node, sub_box, getattr(torch, node.dtype))
            nan, inf = count_bits(node.dtype, memory_of(box))
            self._nan[key, _SHARED] += nan
            self._inf[key, _SHARED] += inf

    def findings(self, damaged: Callable[[DamageError], None]) -> _Found:
        """Each key with its NaNs and Infs, tensors and values alike, in the order of the tree."""
        yield from self._findings_in(self._source.tree, _SHARED, damaged)
        for rank in sorted(self._keepers):
            try:
                yield from self._findings_in(self._source.rank_tree(rank), rank, damaged)
            except DamageError as error:
                damaged(error)

    def _findings_in(self, tree: Tree, rank: int, damaged: Callable[[DamageError], None]) -> _Found:
        for key, node in tree.items():
            progress.tick()
            nans: Counter[str] = Counter()
            infs: Counter[str] = Counter()
            if isinstance(node, Tensor):
                nans[key], infs[key] = self._nan[node.same_as or key, rank], self._inf[node.same_as or key, rank]
            elif isinstance(node, Value):
                try:
                    for name, nan, inf in _in_encoded(key, self._source.value(key, node)):
                        nans[name] += nan
                        infs[name] += inf
                except DamageError as error:
                    damaged(error)
            for name in nans:
                if nans[name] or infs[name]:
                    yield name if rank == _SHARED else f"{name}@{rank}", nans[name], infs[name]


def _in_encoded(key: str, encoded: bytes) -> _Found:
    if not any(tag in encoded for tag in (b'"float"', b'"tensor"', b'"numpy')):  # finite floats have no tag
        return
    try:
        yield from _in_value(key, msgspec.json.decode(encoded))
    except (ValueError, TypeError, LookupError, RecursionError, struct.error, msgspec.MsgspecError) as error:
        raise DamageError(f"The saved value of {keys.show(key)} is malformed: {str(error)[:200]}.") from None


def _in_value(key: str, value: Any, named: bool = True) -> _Found:
    """Yield the counts in a value. A mapping's members get keys of their own, unless the mapping is in a sequence."""
    if isinstance(value, list):
        for item in value:
            if isinstance(item, list | dict):
                yield from _in_value(key, item, named=False)
        return
    if not isinstance(value, dict):
        return
    ((tag, body),) = value.items()
    if tag == "float":
        number = struct.unpack(">d", bytes.fromhex(body))[0]
        yield key, int(math.isnan(number)), int(math.isinf(number))
    elif tag == "complex":
        parts = [found for part in body for found in _in_value(key, part)]
        is_nan = any(nan for _, nan, _ in parts)
        yield key, int(is_nan), int(not is_nan and any(inf for _, _, inf in parts))
    elif tag == "tensor":
        yield key, *count_bits(body[0], base64.b64decode(body[2]))
    elif tag in ("numpy", "numpy_scalar"):
        if data := base64.b64decode(body[2]):
            yield from _in_array(key, np.frombuffer(data, np.lib.format.descr_to_dtype(_descr(body[0]))))
    elif named and tag in (*_MAPPINGS, *_NAMED_MAPPINGS):
        for name, item in body if tag in _MAPPINGS else body[1]:
            yield from _in_value(keys.join(key, keys.component(name)) if type(name) in (str, int) else key, item)
    else:
        yield from _in_value(key, body, named=False)


def _descr(encoded: Any) -> Any:
    if isinstance(encoded, dict):
        return tuple(map(_descr, encoded["tuple"]))
    return list(map(_descr, encoded)) if isinstance(encoded, list) else encoded


def _in_array(key: str, array: np.ndarray[Any, Any]) -> _Found:
    for field in array.dtype.names or ():
        yield from _in_array(key, array[field])
    if array.dtype.kind in "fc":
        is_nan = np.isnan(array)
        yield key, int(np.count_nonzero(is_nan)), int(np.count_nonzero(np.isinf(array) & ~is_nan))
