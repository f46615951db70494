"""From the flat items that DCP gives one rank to write, back to that rank's part of the nested state."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from shardkeep import Parts, Shard, StateError
from shardkeep._support import MAGIC, HeldObject, HeldOptimizer, HeldPerRank, LocalPlan, nodes_of
from shardkeep.integrations.dcp._names import Steps

_ELSEWHERE = Parts([])  # a placeholder, which adds no entry


class _Container(dict[str | int, Any]):
    """A dict or a list that DCP walked. The names of a list's members are ints, and those of a dict's never are."""


def local_plan_of(plan: SavePlan, planner: SavePlanner) -> tuple[LocalPlan, list[WriteResult]]:
    entries: dict[str, Any] = {}
    results = []
    for item in plan.items:
        name = item.index.fqn
        try:
            data = planner.resolve_data(item)
        except Exception as error:
            raise StateError(f"Getting the data of {name!r} raised {type(error).__name__}: {error}") from error
        if item.type == WriteItemType.BYTE_IO:
            entries[name], size = _value(name, data)
        else:
            shard = _shard(item, data, planner)
            entries.setdefault(name, Parts([])).parts.append(shard)
            size = shard.tensor.numel() * shard.tensor.element_size()
        results.append(WriteResult(item.index, size, None))
    local_plan = LocalPlan(_nest(entries, _paths(plan.planner_data)))
    for held in nodes_of(local_plan.capture.root):
        if isinstance(held, HeldObject | HeldOptimizer | HeldPerRank):
            raise StateError(
                f"{held.key!r} is a {type(held.obj).__name__}, which DCP would pickle: only data is stored, never "
                "code. DCP calls state_dict() only at the top level of a state. Put plain data in its place, or use "
                "shardkeep.save."
            )
    return local_plan, results


def _value(name: str, data: object) -> tuple[Any, int]:
    """Undo the planner's `torch.save`. That is safe: this process just made the pickle, and never stores it."""
    raw = data.getvalue() if isinstance(data, io.BytesIO) else b""
    if not raw.startswith(MAGIC):
        raise StateError(
            f"The planner gave {name!r} in a form of its own. Values are stored as data, so it must give what "
            "torch.save writes, as DefaultSavePlanner does."
        )
    try:
        return torch.load(io.BytesIO(raw), map_location="cpu", weights_only=False), len(raw)
    except Exception as error:
        raise StateError(f"{name!r} is not plain data: unpickling it raised {type(error).__name__}: {error}") from error


def _shard(item: WriteItem, data: object, planner: SavePlanner) -> Shard:
    name, planned = item.index.fqn, item.tensor_data
    if planned is None or not isinstance(data, torch.Tensor):
        raise StateError(f"The planner listed {name!r} as a tensor, but gave a {type(data).__name__} or no shape.")
    if data.shape != planned.chunk.sizes and (data.numel() or 0 not in planned.chunk.sizes):
        raise StateError(
            f"The planner listed a shard of {name!r} with shape {list(planned.chunk.sizes)}, but gave one of "
            f"{list(data.shape)}. Change shapes in set_up_planner, before the plan is made."
        )
    # All items are resolved before any is written, and a planner that computes them may reuse its buffer.
    tensor = data if _is_in_state(item, data, planner) else data.detach().to("cpu", copy=True)
    return Shard(tensor, planned.size, planned.chunk.offsets)


def _is_in_state(item: WriteItem, data: torch.Tensor, planner: SavePlanner) -> bool:
    if not isinstance(planner, DefaultSavePlanner):
        return False
    if keeps_methods(planner, DefaultSavePlanner, "resolve_data", "lookup_object", "transform_object"):
        return True
    try:
        held = DefaultSavePlanner.lookup_object(planner, item.index)
        return bool(held.data_ptr() == data.data_ptr())
    except (ValueError, AttributeError, RuntimeError):  # the planner made up the name, or the tensor
        return False


def keeps_methods(planner: object, default: type, *names: str) -> bool:
    """Whether a planner does these things as the default one does."""
    return all(getattr(getattr(planner, name, None), "__func__", None) is getattr(default, name) for name in names)


def _paths(noted: object) -> dict[str, Steps]:
    """Where each flat name was in the state. A name that the planner has changed since then stays flat."""
    return {
        name: tuple(path)
        for name, path in (noted.items() if isinstance(noted, Mapping) else ())
        if isinstance(path, tuple | list) and path and isinstance(path[0], str) and ".".join(map(str, path)) == name
    }


def _nest(entries: dict[str, Any], paths: dict[str, Steps]) -> dict[Any, Any]:
    root = _Container()
    for name, value in entries.items():
        *way, last = paths.get(name, (name,))
        container = root
        for step in way:
            container = container.setdefault(step, _Container())
            if not isinstance(container, _Container):
                break
        if not isinstance(container, _Container) or last in container:
            raise StateError(f"The planner puts {name!r} in the place of another entry. Give it a name of its own.")
        container[last] = value
    positions: dict[Steps, set[int]] = {}
    for path in paths.values():
        for depth, step in enumerate(path):
            if isinstance(step, int):
                positions.setdefault(path[:depth], set()).add(step)

    def finish(at: Steps, value: Any) -> Any:
        """Build the containers. A spare `_ELSEWHERE` keeps one with only values here from being stored as one value."""
        if not isinstance(value, _Container):
            return value
        members = {step: finish((*at, step), member) for step, member in value.items()}
        if at not in positions:
            return members | {0: _ELSEWHERE}
        # DCP has no item for an empty dict, which leaves a gap in a list.
        used = positions[at]
        return [*(members.get(n, _ELSEWHERE) if n in used else {} for n in range(max(used) + 1)), _ELSEWHERE]

    return dict(finish((), root))
