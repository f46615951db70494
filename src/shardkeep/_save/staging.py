"""Free the caller's tensors from an async save as early as possible.

A rank copies only what it will write, and the plan says what that is. So the caller waits for the plan, unless the rank
holds little more than it wrote last time, or the other ranks are late: then the rank copies all that it holds.

With `overlap`, the tensors that only an optimizer changes are *deferred*: the caller does not wait for them, and
`optimizer.step` does, in the same way.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch

from shardkeep import _progress as progress
from shardkeep._comm.collective import Collective
from shardkeep._comm.interrupts import Flag, guarded
from shardkeep._core import gc_pause, keys
from shardkeep._errors import StateError, log, some
from shardkeep._formats.native.writer import WriteItem
from shardkeep._io.device_copy import Fence
from shardkeep._save import replica_check
from shardkeep._save.arena import Arena, footprint
from shardkeep._save.incremental import guess_unchanged
from shardkeep._save.local_plan import LocalPlan, LocalWrites
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import StatePayload
from shardkeep._save.sinks import Batch
from shardkeep._state.held import Held, HeldBranch, HeldOptimizer, HeldTensor, nodes_of
from shardkeep._state.optimizers import STATE, unwrapped
from shardkeep._torch_internals import version_of

_LITTLE = 16 << 20
_GRACE = 2.0  # seconds after which the other ranks count as late
_SLOW_HASHING = 1.0  # seconds


class _Phase:
    """Tensors that the caller waits for together."""

    def __init__(self, tensors: list[HeldTensor]) -> None:
        self.tensors = tensors
        self.copied = False  # all of them, before the plan was known
        self.free = Flag()


class StagedPayload(StatePayload):
    """A user's state, copied to host memory before it is written. Make it on the calling thread.

    `gate` makes an optimizer's `step` call `hold_step`, and returns whether it could. Without it, nothing is deferred.
    """

    stage_phase = "stage"

    def __init__(
        self,
        local_plan: LocalPlan,
        options: SaveOptions,
        gate: Callable[[object], bool] | None,
        cap: int | None,
        world_size: int,
    ) -> None:
        super().__init__(local_plan)
        self._encoded = local_plan.encode(world_size == 1)
        with gc_pause.paused():
            if options.earlier:
                self.guesses = guess_unchanged(local_plan)  # now, since the state's objects are soon dropped
            self._divide(gate, cap, world_size)
        self._copy_if_little()

    def _divide(self, gate: Callable[[object], bool] | None, cap: int | None, world_size: int) -> None:
        """Divide the tensors between the two phases."""
        local_plan, self._cap = self.local_plan, cap
        self._grace = _GRACE + world_size / 1024
        optimizers = _gated_optimizers(local_plan, gate) if gate else []
        owned = [(p.key, tensor) for held in optimizers for group in held.groups for tensor, ps in group for p in ps]
        roots = tuple(keys.join(held.key, STATE) + "/" for held in optimizers)
        self._deferred = {key for key, _ in owned} | {
            held.key for held in local_plan.tensors if held.key.startswith(roots)
        }
        self._call = _Phase([held for held in local_plan.tensors if held.key not in self._deferred])
        self._step = _Phase([held for held in local_plan.tensors if held.key in self._deferred])
        # FSDP1's original parameters share memory with the pieces, and a DTensor with its own, but not a counter.
        watched = {id(tensor): (key, tensor) for key, tensor in owned}
        for held in self._step.tensors:
            for each in (held.obj, *held.pieces):
                if isinstance(each, torch.Tensor):
                    watched[id(each)] = held.key, each
            held.pieces = [piece.detach() for piece in held.pieces]  # `parameter.data = ...` moves no counter
        self._versions = [(key, tensor, version_of(tensor)) for key, tensor in watched.values()]
        self._changed: list[str] = []
        self._lock = threading.Lock()
        self._planned = False
        self._arena = Arena.take(cap)
        self._copying = 0

    def _copy_if_little(self) -> None:
        limit = _LITTLE + (0 if self._deferred else self._arena.share)
        self._copy_all(self._call, limit if self._cap is None else min(limit, self._cap), self._arena)

    def hold_caller(self) -> None:
        """Block the calling thread until the tensors that are not deferred may change. The save must have started."""
        self._hold(self._call)

    def hold_step(self) -> None:
        if self._deferred:
            self._hold(self._step)

    def _hold(self, phase: _Phase) -> None:
        if not phase.free.wait(self._grace):
            self._copy_for_late_ranks(phase)
        phase.free.wait()

    @guarded
    def _copy_for_late_ranks(self, phase: _Phase) -> None:
        with self._lock:
            if not (self._planned or phase.copied):
                self._copy_all(phase, self._room(), self._arena_for_all())

    def _arena_for_all(self) -> Arena:
        """Return the arena for a copy of all tensors. Replicas copied for a late rank are neither pinned nor kept."""
        held = sum(piece.nbytes for tensor in self.local_plan.tensors for piece in tensor.pieces)
        return self._arena if self._cap is not None or held <= self._arena.share + _LITTLE else Arena(pins=False)

    def _room(self) -> int | None:
        return None if self._cap is None else self._cap - self._arena.used

    def _copy_all(self, phase: _Phase, limit: int | None, arena: Arena) -> None:
        pieces = {id(piece): piece for held in phase.tensors for piece in held.pieces}
        if limit is None or sum(map(footprint, pieces.values())) <= limit:
            self._copying += 1
            copies = arena.copy(list(pieces.values()), self.local_plan.fence)
            self._copying -= 1
            by_source = dict(zip(pieces, copies, strict=True))
            for held in phase.tensors:
                held.pieces = [by_source[id(piece)] for piece in held.pieces]
            phase.copied = True
            self._free(phase)

    def _free(self, phase: _Phase) -> None:
        if phase is self._step and not phase.free.is_set():
            changed = (repr(key) for key, tensor, version in self._versions if version_of(tensor) != version)
            self._changed, self._versions = list(dict.fromkeys(changed)), []
        phase.free.set()

    def stage(self, call: Collective, options: SaveOptions) -> Iterator[Batch]:
        with self._lock:
            self._planned = True
        share, fence, room = self.writes(call.rank), self.local_plan.fence, self._room()
        self._arena.share = self.size
        staged: dict[_Phase, list[WriteItem]] = {self._call: [], self._step: []}
        streamed: dict[_Phase, list[WriteItem]] = {self._call: [], self._step: []}
        ready = []
        for item in share.items:
            phase = self._phase_of(item.key)
            if not isinstance(item.data, torch.Tensor) or phase.copied:
                ready.append(item)
            elif room is None or footprint(item.data) <= room:
                room = None if room is None else room - footprint(item.data)
                staged[phase].append(item)
            else:
                streamed[phase].append(item)
        to_reserve = _tensors(staged[self._call] + staged[self._step])
        for phase in (self._call, self._step):
            if staged[phase]:
                ready += self._stage(call, staged[phase], to_reserve)
                to_reserve = []
            since = time.monotonic()
            self._hash_replicas(call, self._compared(share, phase), options)
            if time.monotonic() - since > _SLOW_HASHING and not phase.free.is_set() and call.rank == 0:
                _say_hashing_is_slow()
            if streamed[phase]:
                yield Batch(streamed[phase], fence)  # what passes the cap goes straight to storage
            self._free(phase)
        if self._changed:
            raise StateError(
                f"{some(self._changed, 4)} changed while being copied. With overlap=True, only optimizer.step() may "
                "change parameters and optimizer state until the copy is done. Save without overlap."
            )
        share = staged = streamed = item = None  # type: ignore[assignment]
        self._drop_sources()
        yield Batch(ready, fence, staged=True)

    def _stage(self, call: Collective, items: list[WriteItem], to_reserve: list[torch.Tensor]) -> list[WriteItem]:
        self._copying += 1
        copies = call.run(partial(_copy, self._arena, to_reserve, _tensors(items), self.local_plan.fence), "copying")
        self._copying -= 1
        return [item._replace(data=copy) for item, copy in zip(items, copies, strict=True)]

    def _phase_of(self, key: str) -> _Phase:
        return self._step if key in self._deferred else self._call

    def _compared(self, share: LocalWrites, phase: _Phase) -> replica_check.Compared:
        parts = {
            shard_id: {key: piece for key, piece in pieces.items() if self._phase_of(key) is phase}
            for shard_id, pieces in share.compared.items()
        }
        return {shard_id: pieces for shard_id, pieces in parts.items() if pieces}

    def _drop_sources(self) -> None:
        self.local_plan.drop_tensors()
        self._versions = []

    def release(self) -> None:
        """Release the arena, and unblock the caller and the optimizer, once the save has succeeded or failed."""
        with self._lock:
            self._planned = True
            self._drop_sources()
            if not self._copying:
                self._arena.release()
            self._arena = Arena()
        self._call.free.set()
        self._step.free.set()


@cache
def _say_hashing_is_slow() -> None:
    log.warning(
        "Training waited over %g s while this save hashed the tensors that several ranks hold, as under DDP. That is "
        "the cost of check_replicas, which proves them equal. With overlap=True, parameters and optimizer state are "
        "hashed beside the next forward and backward.",
        _SLOW_HASHING,
    )


def _copy(
    arena: Arena, to_reserve: list[torch.Tensor], tensors: list[torch.Tensor], fence: Fence
) -> list[torch.Tensor]:
    with progress.waiting():  # pinning takes seconds, in one piece
        arena.reserve(to_reserve)
    return arena.copy(tensors, fence)


def _tensors(items: list[WriteItem]) -> list[torch.Tensor]:
    return [item.data for item in items if isinstance(item.data, torch.Tensor)]


def _gated_optimizers(local_plan: LocalPlan, gate: Callable[[object], bool]) -> list[HeldOptimizer]:
    """Return the optimizers whose tensors may be deferred. One with a custom `state_dict` has no groups, and is not."""
    optimizers = list(_optimizers_in(local_plan.capture.root))
    if not all(gate(unwrapped(held.obj)) for held in optimizers):
        return []  # an optimizer with no gate may share parameters, or under `Parts` a key, with the others
    return [held for held in optimizers if held.groups]


def _optimizers_in(held: Held) -> Iterator[HeldOptimizer]:
    """Yield the optimizers in a tree. Unlike `nodes_of`, this skips the thousands of entries of their state."""
    if isinstance(held, HeldOptimizer):
        yield held
    elif isinstance(held, HeldBranch):
        for child in held.children.values():
            if not isinstance(child, HeldTensor):
                yield from _optimizers_in(child)
    else:
        yield from (node for node in nodes_of(held) if isinstance(node, HeldOptimizer))
