"""Serve the items of one rank's load plan."""

from __future__ import annotations

import contextlib
import functools
import io
import operator
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner
from torch.distributed.checkpoint.planner import ReadItem as DcpReadItem

from shardkeep import Record, StateError
from shardkeep._support import DTYPES, Box, Classes, Fence, ReadItem, Reads, Source, Tensor, progress, read_box
from shardkeep.integrations.dcp._items import keeps_methods
from shardkeep.integrations.dcp._names import Entry, Members, Names, View

_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


class _Registered(Classes):
    """Builds registered classes only. DCP blanks a target's objects first, and its users expect no `Record`."""

    def build(self, record: Record, with_safe_globals: bool = False) -> Any:
        built = super().build(record, with_safe_globals)
        if isinstance(built, Record):
            raise StateError(
                f"it holds a {record.name}, and a checkpoint stores no code. Give that class to shardkeep.register if "
                "its objects are plain data, or get its data with shardkeep.read"
            )
        return built


class Filling:
    """Fills one rank's target. Create it and call `resolve` on the calling thread. Only `run` touches the target.

    With the default hooks, all tensors are read at once and in place. A planner's own hooks may hand out one buffer
    again and again, so they get one item at a time, as from DCP's reader.
    """

    def __init__(self, source: Source, view: View, planner: LoadPlanner) -> None:
        self._source, self._view, self._planner = source, view, planner
        self._tensors: list[tuple[DcpReadItem, Entry, torch.Tensor | None]] = []
        self._values: list[tuple[DcpReadItem, Entry | Members]] = []
        self._built: dict[str, Any] = {}
        self._singly: list[tuple[DcpReadItem, str, Tensor, Box]] = []
        self._reads = Reads(source, [])
        self._fence = Fence()
        self._inference = torch.is_inference_mode_enabled()
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    @property
    def bytes(self) -> int:
        return self._reads.bytes

    @property
    def touched(self) -> bool:
        return self._reads.touched

    def resolve(self, names: Names, items: list[DcpReadItem]) -> None:
        in_place = keeps_methods(self._planner, DefaultLoadPlanner, *_HOOKS)
        for item in items:
            entry = names.find(item.storage_index.fqn)
            if item.type == LoadItemType.BYTE_IO:
                self._values.append((item, entry))
            elif not isinstance(entry, Entry) or entry.within:
                raise _no_tensor(item)
            elif 0 not in item.lengths:
                target = self._target(item) if in_place else None
                is_plain = type(target) is torch.Tensor and target.layout is torch.strided
                self._tensors.append((item, entry, target if is_plain else None))
        self._fence = Fence(target for _, _, target in self._tensors if target is not None)

    def prepare(self) -> None:
        view = self._view
        read_items: dict[object, ReadItem] = {}
        for item, entry, target in self._tensors:
            node = view.saved.tree[view.settle(entry.key)]
            if not isinstance(node, Tensor):
                raise _no_tensor(item)
            box = Box(tuple(item.storage_offsets), tuple(item.lengths))
            if not box.fits(node.shape):
                raise StateError(f"The planner asks for {box} of {entry.key!r}, whose shape is {list(node.shape)}.")
            if target is None:
                self._singly.append((item, entry.key, node, box))
            else:  # of tied tensors the last wins, and two threads never fill one
                memory = target.device, target.data_ptr(), target.dtype, target.shape, target.stride()
                read_items[memory] = ReadItem(entry.key, node, box, target)
        view.classes = _Registered()
        for _, saved in self._values:
            if isinstance(saved, Entry) and saved.key not in self._built:
                self._built[saved.key] = view.build(view.settle(saved.key))
                progress.tick()
        self._reads = Reads(self._source, [*read_items.values(), *view.read_items])

    def run(self) -> None:
        try:
            self._reads.run(self._fence)
        finally:
            targets = (target for _, _, target in self._tensors if target is not None and not target.is_inference())
            torch.autograd.graph.increment_version(list(targets) if self.touched else [])
        stream = contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        with stream, torch.inference_mode(self._inference), torch.no_grad():
            for item, key, node, box in self._singly:
                saved = read_box(self._source, key, node, box, DTYPES[node.dtype])
                self._reads.touched = True
                self._planner.commit_tensor(item, self._target(item).copy_(saved))
            for item, entry in self._values:
                data = io.BytesIO()
                torch.save(self._value(item, entry), data)  # the form in which a planner takes a value
                data.seek(0)
                progress.tick()
                self._reads.touched = True
                self._planner.load_bytes(item, data)

    def _target(self, item: DcpReadItem) -> torch.Tensor:
        target = self._planner.resolve_tensor(item).detach()
        if target.shape != item.lengths:
            raise StateError(
                f"The planner asks for {list(item.lengths)} of {item.storage_index.fqn!r}, but gave a tensor of shape "
                f"{list(target.shape)} to put it in."
            )
        return target

    def _value(self, item: DcpReadItem, entry: Entry | Members) -> Any:
        if isinstance(entry, Entry):
            return functools.reduce(operator.getitem, entry.within, self._built[entry.key])
        present = getattr(self._planner, "state_dict", {}).get(item.dest_index.fqn)
        by_number = isinstance(present, list) and any(isinstance(member, int) for member in present)
        return entry.numbers if by_number else entry.names


def _no_tensor(item: DcpReadItem) -> StateError:
    return StateError(f"The planner asks for {item.storage_index.fqn!r} as a tensor, but it was not saved as one.")
