"""A captured state as the flat map of entries that this rank offers to a save."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from shardkeep._errors import StateError
from shardkeep._plan import keys
from shardkeep._plan.offer import UNKNOWN_TIE
from shardkeep._plan.tree import Reason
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
    _add(capture, flat, capture.root, False)
    if not isinstance(flat.entries.get(keys.ROOT), HeldBranch):
        raise StateError("The state's state_dict() is not a dict. Put the object in one: {'name': obj}.")
    return flat


def _add(capture: Capture, flat: Flat, held: Held, own: bool) -> None:
    if isinstance(held, HeldTensor | HeldValue | HeldBranch | HeldUnsaved):
        if own:
            if isinstance(held, HeldTensor) and held.distributed:
                raise StateError(f"{held.key!r} is sharded, and inside PerRank. Give PerRank the local tensor.")
            flat.own.add(held.key)
        earlier = flat.entries.setdefault(held.key, held)
        if earlier is not held:
            flat.entries[held.key] = _merge(capture, earlier, held)
        if isinstance(held, HeldBranch):
            for child in held.children.values():
                _add(capture, flat, child, own)
    elif isinstance(held, HeldParts):
        for part in held.parts:
            _add(capture, flat, part, own)
    elif isinstance(held, HeldPerRank):
        _add(capture, flat, held.inner, True)
        if not own and held.key in flat.entries:
            flat.rank_local[held.key] = held.reason
    else:
        assert isinstance(held, HeldObject | HeldOptimizer) and held.state is not None
        _add(capture, flat, held.state, own)


def _merge(capture: Capture, a: Entry, b: Entry) -> Entry:
    """Join two of a `Parts` that have the same key."""
    clash = StateError(
        f"Two of the Parts on this rank hold different things under {a.key!r}. Parts are merged by name: give "
        "pipeline chunks their layers' global names, or put them in a dict under distinct keys."
    )
    if type(a) is not type(b) or (isinstance(a, HeldValue) and isinstance(b, HeldValue) and a.encoded != b.encoded):
        raise clash
    if not (isinstance(a, HeldTensor) and isinstance(b, HeldTensor)):
        return a
    if a.dtype != b.dtype or a.cut.shape != b.cut.shape:
        raise StateError(
            f"The Parts of {a.key!r} disagree: one is {a.dtype} {list(a.cut.shape)}, and another {b.dtype} "
            f"{list(b.cut.shape)}. Shards of one tensor share a dtype and a global shape."
        )
    pieces = dict(zip(a.cut.boxes, a.pieces, strict=True))
    for box, piece in zip(b.cut.boxes, b.pieces, strict=True):
        if pieces.setdefault(box, piece) is not piece and not _same_bits(pieces[box], piece):
            raise clash
    cut = capture.lowering.cut(a.key, a.cut.shape, list(pieces), a.cut.family * (a.cut.family == b.cut.family))
    return HeldTensor(a.key, a.obj, a.dtype, cut, list(pieces.values()), a.rule, a.distributed or b.distributed)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    left, right = (t.detach().resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8) for t in (a, b))
    return torch.equal(left, right.to(left.device))


class Ties:
    """Finds tensors that are the same memory seen the same way."""

    def __init__(self) -> None:
        self._seen: dict[int, list[HeldTensor]] = {}

    def earlier(self, held: HeldTensor) -> HeldTensor | None:
        """The first tensor given that `held` is tied to."""
        others = self._seen.setdefault(held.pieces[0].data_ptr(), [])
        for other in others:
            if other.cut[:2] == held.cut[:2] and list(map(_view, other.pieces)) == list(map(_view, held.pieces)):
                return other
        others.append(held)
        return None

    def name(self, held: HeldTensor) -> str:
        if not held.pieces:
            return UNKNOWN_TIE  # an empty shard has no memory to tell by
        other = self.earlier(held)
        return other.key if other else ""


def overlapping(tensors: Iterable[HeldTensor]) -> set[HeldTensor]:
    """The tensors whose ranges of memory meet another's, as a flat buffer's and those of its views do."""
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
