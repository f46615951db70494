"""A captured state as a flat map of entries, from which a save makes this rank's local plan."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from shardkeep._core import keys, limits
from shardkeep._core.plans import UNKNOWN_TIE
from shardkeep._core.tree import Reason
from shardkeep._errors import StateError
from shardkeep._state.capture import Capture
from shardkeep._state.held import (
    Held,
    HeldBranch,
    HeldObject,
    HeldOptimizer,
    HeldParts,
    HeldPerRank,
    HeldTensor,
    HeldUnsaved,
    HeldValue,
)

Entry = HeldTensor | HeldValue | HeldUnsaved | HeldBranch


@dataclass
class Flat:
    """Entries by key, parents first. Those at or under a key of `rank_local` are this rank's own."""

    entries: dict[str, Entry] = field(default_factory=dict)
    rank_local: dict[str, Reason] = field(default_factory=dict)
    own: set[str] = field(default_factory=set)


def flatten(capture: Capture) -> Flat:
    flat = Flat()
    repeated: dict[str, list[Entry]] = {}
    _add(flat, repeated, capture.root, False)
    for key, later in repeated.items():
        flat.entries[key] = _merge(capture, flat.entries[key], later)
    if not isinstance(flat.entries.get(keys.ROOT), HeldBranch):
        raise StateError("The state's state_dict() is not a dict. Put the object in one: {'name': obj}.")
    _check_limits(flat)
    return flat


def _check_limits(flat: Flat) -> None:
    """Refuse what a load would, before anything is sent or written."""
    limits.check_key(keys.ROOT, max(flat.entries, key=len))
    if sum(map(len, flat.entries)) - sum(map(len, flat.own)) > limits.MAX_MANIFEST_BYTES:
        raise limits.manifest_too_large(flat.entries)
    for key, held in flat.entries.items():
        fault = None
        if type(held) is HeldBranch:
            fault = limits.branch_fault(key, held.type, held.detail)
        elif type(held) is HeldTensor and not held.pieces and 0 in held.cut.shape:
            fault = limits.empty_tensor_fault(key, held.dtype, held.cut.shape)
        if fault:
            raise StateError(f"{fault}.")


def _add(flat: Flat, repeated: dict[str, list[Entry]], held: Held, own: bool) -> None:
    if isinstance(held, HeldTensor | HeldValue | HeldBranch | HeldUnsaved):
        if own:
            if isinstance(held, HeldTensor) and held.distributed:
                raise StateError(f"{held.key!r} is sharded, and inside PerRank. Give PerRank the local tensor.")
            flat.own.add(held.key)
        if flat.entries.setdefault(held.key, held) is not held:
            repeated.setdefault(held.key, []).append(held)
        if isinstance(held, HeldBranch):
            for child in held.children.values():
                _add(flat, repeated, child, own)
    elif isinstance(held, HeldParts):
        for part in held.parts:
            _add(flat, repeated, part, own)
    elif isinstance(held, HeldPerRank):
        _add(flat, repeated, held.inner, True)
        if not own and held.key in flat.entries:
            flat.rank_local[held.key] = held.reason
    else:
        assert isinstance(held, HeldObject | HeldOptimizer) and held.state is not None
        _add(flat, repeated, held.state, own)


def _merge(capture: Capture, a: Entry, later: list[Entry]) -> Entry:
    """Join all the members of a `Parts` that have the same key."""
    clash = StateError(
        f"Two of the Parts on this rank hold different things under {a.key!r}. Parts are merged by name: give "
        "pipeline chunks their layers' global names, or put them in a dict under distinct keys."
    )
    for b in later:
        differs = isinstance(a, HeldValue) and isinstance(b, HeldValue) and a.encoded != b.encoded
        if differs or type(a) is not type(b):
            raise clash
    if not isinstance(a, HeldTensor):
        return a
    pieces = dict(zip(a.cut.boxes, a.pieces, strict=True))
    family, distributed = a.cut.family, a.distributed
    for b in later:
        assert isinstance(b, HeldTensor)
        if a.dtype != b.dtype or a.cut.shape != b.cut.shape:
            raise StateError(
                f"The Parts of {a.key!r} disagree: one is {a.dtype} {list(a.cut.shape)}, and another {b.dtype} "
                f"{list(b.cut.shape)}. Shards of one tensor share a dtype and a global shape."
            )
        for box, piece in zip(b.cut.boxes, b.pieces, strict=True):
            if pieces.setdefault(box, piece) is not piece and not _same_bits(pieces[box], piece):
                raise clash
        family, distributed = family if family == b.cut.family else 0, distributed or b.distributed
    cut = capture.lowering.cut(a.key, a.cut.shape, list(pieces), family)
    return HeldTensor(a.key, a.obj, a.dtype, cut, list(pieces.values()), a.rule, distributed)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    left, right = (t.detach().resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8) for t in (a, b))
    return torch.equal(left, right.to(left.device))


class Ties:
    """Finds tensors that are the same memory seen the same way."""

    def __init__(self) -> None:
        self._seen: dict[int, list[HeldTensor]] = {}
        #: For each tensor that was found to be tied, the key of the first with its memory.
        self.twins: dict[str, str] = {}

    def earlier(self, held: HeldTensor) -> HeldTensor | None:
        """Return the first tensor seen that `held` is tied to. If there is none, remember `held`."""
        others = self._seen.setdefault(held.pieces[0].data_ptr(), [])
        for other in others:
            if other.cut[:2] == held.cut[:2] and list(map(_view, other.pieces)) == list(map(_view, held.pieces)):
                self.twins[held.key] = other.key
                return other
        others.append(held)
        return None

    def name(self, held: HeldTensor) -> str:
        if not held.pieces:
            return UNKNOWN_TIE  # an empty shard has no memory to tell by
        other = self.earlier(held)
        return other.key if other else ""


def overlapping(tensors: Iterable[HeldTensor]) -> set[HeldTensor]:
    """Return the tensors whose memory overlaps another's, as a flat buffer and its views do."""
    ranges = [(start := piece.data_ptr(), start + _reach(piece), held) for held in tensors for piece in held.pieces]
    ranges.sort(key=lambda each: each[0])
    found: set[HeldTensor] = set()
    end, farthest = 0, None
    for start, stop, held in ranges:
        if farthest and start < end and held is not farthest:
            found.update((held, farthest))
        if stop > end:
            end, farthest = stop, held
    return found


def _reach(piece: torch.Tensor) -> int:
    if piece.is_contiguous():
        return piece.nbytes
    last = sum(step * (size - 1) for step, size in zip(piece.stride(), piece.shape, strict=True))
    return (last + 1) * piece.element_size()


def _view(piece: torch.Tensor) -> tuple[object, ...]:
    return piece.data_ptr(), piece.device, piece.dtype, piece.stride(), piece.is_conj(), piece.is_neg()
