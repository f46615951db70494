"""Make new objects from saved entries. Their tensors are allocated at once and filled later."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardkeep._core import keys
from shardkeep._core.boxes import whole
from shardkeep._core.tree import COMPOSITES, SEQUENCES, Branch, RankLocal, Tensor, Unsaved, Value
from shardkeep._errors import DamageError, StateError
from shardkeep._io.source import Source
from shardkeep._io.tensor_reads import ReadItem
from shardkeep._io.torch_dtypes import torch_dtype
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.mapping import Mapping
from shardkeep._state import composites, values
from shardkeep._state.containers import make_container
from shardkeep._state.records import Classes

#: What `per_rank` returns for an entry that this rank does not get.
NOTHING: Any = object()


class Builder:
    """Builds new objects from saved subtrees, and collects the read items that fill their tensors.

    `per_rank` builds the entries that differ by rank. By default they come as a list by rank, or as the first rank's
    if they are module buffers, whose keys go to `differing_buffers`.
    """

    def __init__(
        self, saved: Source | Mapping, classes: Classes, per_rank: Callable[[str, RankLocal], Any] | None = None
    ) -> None:
        self.saved, self.classes = saved if isinstance(saved, Mapping) else Mapping(saved), classes
        self.read_items: list[ReadItem] = []
        self.differing_buffers: list[str] = []
        #: The device for new tensors at or below some keys. Others are on the CPU.
        self.devices: dict[str, torch.device] = {}
        self._per_rank = per_rank or self._for_no_rank
        self._tensors: dict[MappedTensor, torch.Tensor] = {}

    def build(self, key: str, keep: Callable[[str], bool] | None = None) -> Any:
        """Build the saved subtree at `key`. With `keep`, dicts get only the entries that `keep` accepts."""
        node = self.saved.tree[key]
        if isinstance(node, Tensor):
            return self._tensor(key, node)
        if isinstance(node, Value):
            return values.decode(self.saved.value(key, node), self.classes, key)
        if isinstance(node, RankLocal):
            return self._per_rank(key, node)
        if isinstance(node, Unsaved):
            return NOTHING
        inner = keep if node.type not in (*SEQUENCES, *COMPOSITES, "dataclass", "namedtuple") else None
        children = {child: self.build(child, inner) for child in self.saved.children(key) if not inner or inner(child)}
        items = {self.name(child): value for child, value in children.items() if value is not NOTHING}
        return self.container(key, node, items)

    def every_rank(self, key: str, node: RankLocal) -> list[Any]:
        """What each holder kept under a per-rank key, in rank order."""
        built = []
        for rank in node.holders():
            self.saved.take_from(key, rank)
            built.append(self.build(key))
        return built

    def _for_no_rank(self, key: str, node: RankLocal) -> Any:
        if node.reason != "buffer":
            return self.every_rank(key, node)
        self.differing_buffers.append(key)
        self.saved.take_from(key, node.ranks[0][0])
        return self.build(key)

    def name(self, key: str) -> Any:
        try:
            name = keys.parse_component(keys.last(key), lambda data: values.decode(data, self.classes, key))
            hash(name)
        except (ValueError, TypeError):
            raise DamageError(f"The saved key {key[:200]!r} is malformed.") from None
        return name

    def container(self, key: str, node: Branch, items: dict[Any, Any]) -> Any:
        if node.type not in COMPOSITES:
            return make_container(key, node, items, self.classes)
        made = composites.assemble(key, node, items, self.classes)
        if node.type == "sparse" and isinstance(made, torch.Tensor):
            check = composites.checker(key, made)
            if self.read_items and not self.read_items[-1].adjust:
                self.read_items[-1] = self.read_items[-1]._replace(adjust=check)
        return made

    def _tensor(self, key: str, node: Tensor) -> Any:
        mapped = self.saved.tensor(key, node)
        tensor = self._tensors.get(mapped)
        if tensor is None:
            above = keys.lineage(key) if self.devices and not node.numpy else ()
            device = next((self.devices[each] for each in above if each in self.devices), torch.device("cpu"))
            tensor = self._tensors[mapped] = allocate(key, node, node.dtype, device)
            if tensor.numel():
                self.read_items += mapped.reads(whole(node.shape), tensor)
        return tensor.numpy() if node.numpy else tensor


def allocate(key: str, node: Tensor, dtype: str, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(node.shape, dtype=torch_dtype(key, dtype), device=device)
    except RuntimeError as error:
        raise StateError(f"There is no memory for {key!r}, of {node.nbytes:,} bytes, on {device}.") from error
