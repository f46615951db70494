"""Free the caller's tensors from an async save as early as possible.

A rank copies only what it will write, and the plan says what that is. So the call waits for the plan, unless there is
little to copy or the other ranks are late: then it copies all that it holds. With `overlap`, the tensors that only an
optimizer changes are *deferred*: the call does not wait for them, and `optimizer.step` does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from shardkeep._engine import replicas
from shardkeep._engine.arena import ARENA, footprint
from shardkeep._engine.offering import Offer, Share
from shardkeep._engine.save import Save, SaveOptions
from shardkeep._engine.writing import Item
from shardkeep._errors import StateError, some
from shardkeep._plan import keys
from shardkeep._state.held import HeldOptimizer, HeldTensor, nodes_of
from shardkeep._state.internals import version_of
from shardkeep._state.optimizers import STATE

_LITTLE = 16 << 20


class Staging:
    def __init__(self, offer: Offer, overlap: bool, cap: int | None, world_size: int) -> None:
        self._offer, self._cap = offer, cap
        self._grace = 2.0 + world_size / 1024
        held = [node for node in nodes_of(offer.capture.root) if isinstance(node, HeldOptimizer)] if overlap else []
        self.optimizers = [each.obj for each in held]
        self._deferred = _owned_by(held, offer)
        self._versions = {key: _versions(tensor) for key, tensor in self._deferred.items()}
        self._lock = threading.Lock()
        self._planned = self._copied_all = False
        #: Set when the call may return, and when the optimizers may step.
        self.call_free, self.step_free = threading.Event(), threading.Event()
        ARENA.reset(cap)

    def copy_if_little(self) -> None:
        """On the calling thread, before the save starts."""
        self._copy_all(min(_LITTLE, _LITTLE if self._cap is None else self._cap))

    def hold_caller(self) -> None:
        """On the calling thread, once the save has started."""
        if not self.call_free.wait(self._grace):
            with self._lock:
                if not self._planned:
                    self._copy_all(self._cap)
        self.call_free.wait()

    def _copy_all(self, limit: int | None) -> None:
        eager = [held for held in self._offer.tensors if held.key not in self._deferred]
        pieces = [piece for held in eager for piece in held.pieces]
        if limit is None or sum(map(footprint, pieces)) <= limit:
            copies = iter(ARENA.copy(pieces, self._offer.fence, lambda: None))
            for held in eager:
                held.pieces = [next(copies) for _ in held.pieces]
            self._copied_all = True
            self.call_free.set()

    def write(self, saving: Save, share_of: Callable[[], Share], options: SaveOptions) -> replicas.Digests:
        """On the save's thread, once the plan is known. Gives the hashes of the replicas."""
        with self._lock:
            self._planned = True
        share, call, fence = share_of(), saving.call, self._offer.fence
        groups: dict[tuple[bool, bool], list[Item]] = {(a, b): [] for a in (False, True) for b in (False, True)}
        ready = []
        room = None if self._cap is None else self._cap - ARENA.used
        for item in share.items:
            deferred = item.name.rpartition("[")[0] in self._deferred
            if not isinstance(item.data, torch.Tensor) or (self._copied_all and not deferred):
                ready.append(item)
                continue
            fits = room is None or footprint(item.data) <= room
            room = room - footprint(item.data) if room is not None and fits else room
            groups[deferred, fits].append(item)
        ARENA.reserve(_tensors(groups[False, True] + groups[True, True]))
        found: replicas.Digests = {}
        for deferred, free in ((False, self.call_free), (True, self.step_free)):
            staged = groups[deferred, True]
            if staged:
                copies = call.run(lambda: ARENA.copy(_tensors(staged), fence, call.progress), "copying")  # noqa: B023
                ready += [item._replace(data=copy) for item, copy in zip(staged, copies, strict=True)]
            for spot, digests in saving.hash_replicas(self._compared(share, deferred), fence, options).items():
                found.setdefault(spot, {}).update(digests)
            if groups[deferred, False]:
                saving.write(groups[deferred, False], fence, options)  # what passes the cap goes straight to storage
            if deferred:
                self._check_unchanged()
            free.set()
        saving.lap("stage")
        saving.write(ready, fence, options)
        return found

    def _compared(self, share: Share, deferred: bool) -> replicas.Compared:
        parts = {
            spot: {key: piece for key, piece in pieces.items() if (key in self._deferred) == deferred}
            for spot, pieces in share.compared.items()
        }
        return {spot: pieces for spot, pieces in parts.items() if pieces}

    def _check_unchanged(self) -> None:
        if changed := [repr(key) for key, held in self._deferred.items() if _versions(held) != self._versions[key]]:
            raise StateError(
                f"{some(changed, 4)} changed while being copied. With overlap=True, only optimizer.step() may change "
                "parameters and optimizer state until the copy is done. Save without overlap."
            )

    def release(self) -> None:
        """The save has ended, well or badly. Python's collector may be off, so let go of the tensors by hand."""
        with self._lock:
            self._planned = True
            for held in (*self._offer.tensors, *self._offer.capture.tensors):
                held.obj, held.pieces = None, []
            self._offer.flat.entries.clear()
        self.call_free.set()
        self.step_free.set()


def _tensors(items: list[Item]) -> list[torch.Tensor]:
    return [item.data for item in items if isinstance(item.data, torch.Tensor)]


def _owned_by(optimizers: list[HeldOptimizer], offer: Offer) -> dict[str, HeldTensor]:
    """The parameters and state of optimizers. One whose `state_dict` has a form of its own has no groups here."""
    owned = {p.key for held in optimizers for group in held.groups for _, parameters in group for p in parameters}
    roots = tuple(keys.join(held.key, STATE) + "/" for held in optimizers if held.groups)
    return {held.key: held for held in offer.tensors if held.key in owned or held.key.startswith(roots)}


def _versions(held: HeldTensor) -> list[int]:
    return [version_of(tensor) for tensor in (held.obj, *held.pieces) if isinstance(tensor, torch.Tensor)]
