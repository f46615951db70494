"""A rank's share of one version, copied to host memory and cast."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from shardkeep._comm.collective import Collective
from shardkeep._comm.interrupts import Flag
from shardkeep._core import keys
from shardkeep._core.plans import Rule
from shardkeep._core.tree import COMPOSITES
from shardkeep._errors import StateError
from shardkeep._formats.native.writer import WriteItem
from shardkeep._io.torch_dtypes import DTYPES
from shardkeep._mapping import quantization
from shardkeep._mapping.mapped_tensors import FLOATS
from shardkeep._save.arena import Arena
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import StatePayload
from shardkeep._save.sinks import Batch
from shardkeep._state.held import HeldBranch


class Snapshot(StatePayload):
    """Make it on the calling thread. That thread then waits in `hold_caller`, for the plan and the copy."""

    stage_phase = "stage"

    def __init__(self, local_plan: LocalPlan, dtype: str | None, arena: Arena, world_size: int) -> None:
        super().__init__(local_plan)
        self._cast = _cast(local_plan, dtype) if dtype else set()
        self._encoded, self._arena, self._free = local_plan.encode(world_size == 1), arena, Flag()

    def take(self, call: Collective, options: SaveOptions) -> list[WriteItem]:
        """Return this rank's items, with their tensors in the arena."""
        share, fence = self.writes(call.rank), self.local_plan.fence
        tensors = {item.name: item.data for item in share.items if isinstance(item.data, torch.Tensor)}
        dtypes = {item.name: DTYPES[item.dtype] for item in share.items}
        like = [torch.empty(each.shape, dtype=dtypes[name], device="meta") for name, each in tensors.items()]

        def copy() -> list[torch.Tensor]:
            self._arena.used = 0
            with call.progress.waiting():  # pinning takes seconds, in one piece
                self._arena.reserve(list(tensors.values()), like)
            return self._arena.copy(list(tensors.values()), fence, like)

        copies = dict(zip(tensors, call.run(copy, "copying"), strict=True))
        self._hash_replicas(call, share.compared, options)
        items = [item._replace(data=copies.get(item.name, item.data)) for item in share.items]
        self.release()
        call.run(lambda: self._check_range(items), "checking the cast")
        return items

    def _check_range(self, items: list[WriteItem]) -> None:
        for item in items:
            is_narrowed = item.dtype == "float16" and item.key in self._cast
            if is_narrowed and isinstance(item.data, torch.Tensor) and any(end.isinf() for end in item.data.aminmax()):
                raise StateError(f"{item.key!r} has a number that is infinite as float16. Choose bfloat16.")

    def stage(self, call: Collective, options: SaveOptions) -> Iterator[Batch]:
        yield Batch(self.take(call, options), staged=True)

    def hold_caller(self) -> None:
        self._free.wait()

    def hold_step(self) -> None:
        """Nothing is left for the optimizer's step to wait for."""

    def release(self) -> None:
        self.local_plan.drop_tensors()
        self._free.set()


def _cast(local_plan: LocalPlan, dtype: str) -> set[str]:
    """Give the weights their new dtype, and return their keys.

    Buffers, such as a router's bias, keep theirs. So do scalars, and the scales of quantized weights.
    """
    entries, cast = local_plan.flat.entries, set()
    scales = quantization.scales_in({keys.dotted(held.key): held.dtype for held in local_plan.tensors})
    for held in local_plan.tensors:
        parent = entries[keys.parent(held.key)]
        is_inner = isinstance(parent, HeldBranch) and parent.type in COMPOSITES
        stays = is_inner or held.numpy or held.key in local_plan.flat.own or keys.dotted(held.key) in scales
        if held.dtype != dtype and held.dtype in FLOATS and held.rule == Rule.STRICT and held.cut.shape and not stays:
            held.dtype = dtype
            cast.add(held.key)
    return cast
