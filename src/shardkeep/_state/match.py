"""Match a target with a checkpoint. Nothing of the target is touched: the result says what to read and to put back."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from shardkeep._core import keys
from shardkeep._core.boxes import Box, intersect, whole
from shardkeep._core.dtypes import can_cast, is_lossless
from shardkeep._core.plans import Rule
from shardkeep._core.tree import COMPOSITES, SEQUENCES, SPEC, STATEFUL, Branch, Node, RankLocal, Tensor, Unsaved, Value
from shardkeep._errors import StateError, explain, some
from shardkeep._io.source import Source
from shardkeep._io.tensor_reads import ReadItem
from shardkeep._io.torch_dtypes import DTYPE_NAMES
from shardkeep._mapping import quantization
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.mapping import Mapping
from shardkeep._mapping.rename import Renamer
from shardkeep._mapping.streaming import Expected
from shardkeep._mapping.transformers_rules import VOCABULARY
from shardkeep._state import composites, values
from shardkeep._state.build import NOTHING
from shardkeep._state.capture import Capture
from shardkeep._state.findings import Findings
from shardkeep._state.flatten import Ties, overlapping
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
    is_module_state,
    leaves_of,
    nodes_of,
)
from shardkeep._state.loaders import splits_batches
from shardkeep._state.modules import may_change_size
from shardkeep._state.optimizer_target import OptimizerTarget
from shardkeep._state.options import LoadOptions
from shardkeep._state.per_rank import RankChooser
from shardkeep._state.results import KEEP, Filled, Result, Supplied

_UNUSED_RULES = "These rules of rename= change no saved key: {}."
_ALLOW = "To keep the target's own values, list them in allow_missing=; if they have new names, use rename=."
_RESIZE = "If the vocabulary has grown or was padded, list it in allow_resized=."


def hash_head(held: HeldUnsaved) -> str:
    if held.head is None or not held.head.numel():
        return ""
    return xxhash.xxh3_64_hexdigest(held.head.cpu().view(torch.uint8).numpy().tobytes())


class Match:
    """A target matched with a checkpoint. `add_extras` ends the match, once the other ranks' keys are known.

    `arrange` may change the checkpoint's entries, after `rename` has.
    """

    def __init__(
        self,
        capture: Capture,
        source: Source | Mapping,
        options: LoadOptions,
        rank: int,
        world_size: int,
        read: Callable[[list[ReadItem]], None],
        arrange: Callable[[Mapping, Findings], None] | None = None,
    ) -> None:
        self.capture, self.options = capture, options
        rename = options.rename
        renamer = None if rename is None else Renamer(rename, {held.key for held in nodes_of(capture.root)})
        self.saved = Mapping(source, renamer)
        per_rank = (key for key, node in source.tree.items() if isinstance(node, RankLocal))
        self._unused_rules = renamer.unused_rules(per_rank) if renamer else []
        self.findings = Findings(options.may_miss, options.may_resize)
        if arrange:
            arrange(self.saved, self.findings)
        if self._unused_rules:
            self.findings.notices[_UNUSED_RULES] = self._unused_rules
        self._ranks = RankChooser(self.saved, capture.classes, options, self.findings, rank, world_size, read)
        self.builder = self._ranks.builder
        #: What to read, and what must turn out equal although it shares memory with another tensor of the target.
        self.read_items = self.builder.read_items
        self.expected: list[Expected] = []
        self.asked: set[str] = set()
        #: The tensors of the target that are of a subclass, or may hold one, and are being filled.
        self.filled_subclasses: list[torch.Tensor] = []
        self._filled_options: dict[int, torch.Tensor] = {}
        self._ties = Ties()
        self._sources: dict[HeldTensor, MappedTensor] = {}
        self._branches: list[tuple[HeldBranch, Filled, bool]] = []
        self.result = self.match(capture.root, 0)
        for held in filter(overlapping(self._sources).__contains__, self._sources):
            self.expected += (
                Expected(held.key, self._sources[held], *part) for part in _parts(held, self._sources[held])
            )
        self._raise_problems()

    def match(self, held: Held, depth: int) -> Result:
        """Match one node of the target. `depth` counts levels below an object's `state_dict`, and is 0 outside any."""
        key = held.key
        if isinstance(held, HeldParts):
            return [self.match(part, depth) for part in held.parts]
        if isinstance(held, HeldPerRank):
            return self.match(held.inner, depth)
        node = self.saved.tree.get(key)
        if isinstance(held, HeldUnsaved):
            return self._unsaved(held, node)
        if node is None or isinstance(node, Unsaved):
            return self.miss(held, depth)
        self.asked.add(key)
        if isinstance(node, RankLocal):
            chosen = self._ranks.choose(key, node, counts_for_all=splits_batches(held.obj))
            if chosen is not None:
                return self._supplied(held, chosen)
            node = self.saved.tree[key]
        if isinstance(held, HeldTensor):
            return self._tensor(held, node, depth)
        if isinstance(held, HeldObject):
            is_module = isinstance(held.state, HeldBranch) and held.state.type == "module"
            return self.match(held.state, 0 if is_module else 1)
        if isinstance(held, HeldOptimizer):
            if held.state:
                return self.match(held.state, depth)
            target = OptimizerTarget(held, self.capture, self.builder, self.findings, self.match, self._filled_options)
            return target.result()
        if isinstance(held, HeldBranch) and isinstance(held.obj, torch.Tensor):
            return self._composite(held, node)
        if isinstance(held, HeldBranch) and isinstance(node, Branch):
            if (node.type not in COMPOSITES or node.type == held.type) and (held.type in SEQUENCES) == (
                node.type in SEQUENCES
            ):
                return self._branch(held, node, depth)
        elif isinstance(held, HeldValue):
            return self._replace(held, node)
        if held.type not in STATEFUL and self._may_be_replaced(held, depth):
            return self._replace(held, node)
        return self.findings.problem(
            f"{keys.show(key)} is a {held.type} in the target, but {_describe(node)} in the checkpoint."
        )

    def miss(self, held: Held, depth: int = 0) -> Result:
        leaves = list(leaves_of(held))
        if depth > 2 and all(_is_plain(leaf) and not self.options.may_miss(leaf.key) for leaf in leaves):
            return NOTHING  # deep in an object's state, entries are data, and come and go
        for leaf in leaves:
            self.findings.miss(leaf.key)
        return KEEP

    def _unsaved(self, held: HeldUnsaved, node: Node | None) -> Result:
        if isinstance(node, Unsaved) and node.hash != hash_head(held):
            self.findings.missing.append(held.key)
            self.findings.notice(
                "These non-persistent buffers are not in checkpoints, and differ from the saved model's: {}. "
                "If the model was built on the meta device, initialize them.",
                held.key,
            )
        return NOTHING

    def _may_be_replaced(self, held: Held, depth: int) -> bool:
        return all(_is_plain(node) or (depth > 1 and _is_loose(node)) for node in nodes_of(held))

    def _replace(self, held: Held, node: Node) -> Result:
        # Only `None` at a sharded tensor's own key asks for the whole tensor. Anything else would get it by accident.
        is_tensor = isinstance(node, Tensor) or (isinstance(node, Branch) and node.type in COMPOSITES)
        if not (is_tensor and held.obj is None):
            sharded = next(self._sharded_in(held.key), None)
            if sharded is not None:
                return self.findings.problem(
                    f"{sharded!r} was saved in shards, and the target has no tensor to load it into."
                )
        if isinstance(node, Branch) and _is_empty_sequence(held.obj) and self.options.extra != "restore":
            self._branch(HeldBranch(held.key, held.obj, node.type), node, 0)  # its entries are extra
            return KEEP
        return Supplied(self._create(held.key))

    def _create(self, key: str) -> Any:
        known = len(self.findings.missing)
        value = self.builder.build(key)
        left_out = set(self.findings.missing[known:])
        if value is not NOTHING:
            self.findings.loaded += (leaf for leaf in self.saved.leaves(key) if leaf not in left_out)
        self._ask_all(key)
        return value

    def _ask_all(self, key: str) -> None:
        self.asked.add(key)
        for child in self.saved.children(key):
            self._ask_all(child)

    def _branch(self, held: HeldBranch, node: Branch, depth: int) -> Result:
        has_weights = held.type == "module" or is_module_state(held.obj)
        below = depth + 1 if depth and not has_weights else 0
        children = {}
        for name, child in held.children.items():
            if depth and held.type in SEQUENCES and self._was_popped(child, below):
                children[name] = NOTHING
            else:
                children[name] = self.match(child, 1 if has_weights and may_change_size(name) else below)
        filled = Filled(node, children)
        self._branches.append((held, filled, depth > 0))
        return filled

    def _composite(self, held: HeldBranch, node: Node) -> Result:
        """Match a tensor subclass, whose inner tensors are filled, or a sparse tensor, whose parts are replaced."""
        key, own_spec = held.key, held.children[SPEC]
        assert isinstance(own_spec, HeldValue)
        if not (isinstance(node, Branch) and own_spec.key in self.saved.tree):
            return self.findings.problem(
                f"{key!r} is {composites.kind_text(held)} in the target, but {_describe(node)} in the checkpoint.",
                "Load into the kind that was saved, and quantize or convert it afterwards.",
            )
        classes, spec = self.capture.classes, self._create(own_spec.key)
        problem = composites.mismatch(held, values.decode(own_spec.encoded, classes, key), node, spec, classes)
        inner = {keys.last(each): self.saved.tree[each] for each in self.saved.children(key)}
        if problem := problem or composites.other_parts(held, inner):
            return self.findings.problem(f"{key!r} {problem}.")
        if held.type == "sparse":
            self.builder.devices[key] = held.obj.device
            return Supplied(self._create(key))
        if problem := composites.other_blocks(held, inner):
            return self.findings.problem(
                f"{key!r} {problem}.", "Load it with the settings and the layout that saved it."
            )
        for name, child in held.children.items():
            if name != SPEC and isinstance(result := self.match(child, 0), Supplied):
                return self.findings.problem(
                    f"{child.key!r} differs by rank, and cannot take {type(result.value).__name__}."
                )
        self.filled_subclasses.append(held.obj)
        return KEEP

    def _was_popped(self, held: Held, depth: int) -> bool:
        """Whether this is data at the end of an object's list, which was shorter when it was saved."""
        is_absent = held.key not in self.saved.tree and not self.options.may_miss(held.key)
        return is_absent and self._may_be_replaced(held, depth)

    def _tensor(self, held: HeldTensor, node: Node, depth: int) -> Result:
        key = held.key
        is_data = depth > 0 and _is_loose(held)
        if not isinstance(node, Tensor):
            if is_data:
                return self._replace(held, node)
            return self.findings.problem(f"{key!r} is a tensor in the target, but {_describe(node)} in the checkpoint.")
        if node.shape != held.cut.shape:
            if is_data and (not held.pieces or node.shape[1:] == held.cut.shape[1:]):
                return self._replace(held, node)  # an object's buffer that grows
            in_rows = bool(node.shape and held.cut.shape) and node.shape[1:] == held.cut.shape[1:]
            if not (in_rows and (key in self.findings.resized or self.findings.may_resize(key))):
                saved, own = list(node.shape), list(held.cut.shape)
                return self.findings.problem(
                    f"{key!r} has shape {saved} in the checkpoint, but {own} in the target.",
                    _RESIZE if in_rows and VOCABULARY.search(keys.last(key)) else "",
                )
            self.findings.resized.add(key)
        if node.dtype != held.dtype and not self._may_cast(held, node.dtype, "in the checkpoint"):
            return KEEP
        self.findings.loaded.append(key)
        if hasattr(held.obj, "__tensor_flatten__"):
            self.filled_subclasses.append(held.obj)
        if not held.pieces:
            return KEEP
        if held.numpy and not (held.obj.flags.writeable and np.shares_memory(held.obj, held.pieces[0].numpy())):
            return Supplied(self.builder.build(key))
        if not all(piece.is_contiguous() or _has_room(piece) for piece in held.pieces):
            return self.findings.problem(
                f"{key!r} is a tensor whose elements share memory, as after expand().", "Clone it first."
            )
        mapped = self.saved.tensor(key, node)
        twin = self._ties.earlier(held)
        if twin is None:
            self._sources[held] = mapped
        elif self._sources[twin] == mapped:
            return KEEP
        for box, piece in _parts(held, mapped):
            if twin is None:
                self.read_items += mapped.reads(box, piece)
            else:
                self.expected.append(Expected(key, mapped, box, piece))
        return KEEP

    def _may_cast(self, held: HeldTensor, dtype: str, where: str) -> bool:
        if is_lossless(dtype, held.dtype):
            return True
        if self.options.cast and can_cast(dtype, held.dtype):
            if held.key in self.findings.float32:
                self.findings.notice(
                    "These tensors are rounded, though transformers keeps them in float32: {}.", held.key
                )
            return True
        both = f"{held.key!r} is {dtype} {where} and {held.dtype} in the target"
        if held.key in self.findings.float32:
            self.findings.problem(f"{both}, and transformers keeps it in float32.", "Make it so before it is wrapped.")
        elif can_cast(dtype, held.dtype):
            self.findings.problem(f"{both}.", "That cast can lose information. Pass cast=True to accept that.")
        else:
            self.findings.problem(f"{both}, and one cannot be cast to the other.")
        return False

    def _supplied(self, held: Held, chosen: Supplied) -> Result:
        value = chosen.value
        if value is NOTHING:
            return KEEP
        if not isinstance(held, HeldTensor):
            return chosen
        if getattr(value, "shape", None) != held.cut.shape:
            return self.findings.problem(
                f"The per_rank function must give a tensor of shape {list(held.cut.shape)} for {held.key!r}.",
                "To take any shape, put None in the tensor's place.",
            )
        dtype = str(value.dtype).removeprefix("torch.")
        return chosen if self._may_cast(held, dtype, "from the per_rank function") else KEEP

    def _sharded_in(self, key: str) -> Iterator[str]:
        for leaf in self.saved.leaves(key):
            node = self.saved.tree[leaf]
            if isinstance(node, Tensor) and self.saved.source.shard_count(node) > 1:
                yield leaf

    def add_extras(self, asked_by_any: Container[str]) -> list[str]:
        """Deal with the saved entries that no rank asks for, and return the keys that stay unread.

        `asked_by_any` has the source's own keys.
        """
        skipped = list(self.findings.skipped)
        unplaced: list[str] = []
        scales = quantization.scales_of(self.read_items, self.saved.source.tree)
        for held, filled, in_object in self._branches:
            unasked = [key for key in self.saved.children(held.key) if keys.last(key) not in held.children]
            for key in unasked:
                node = self.saved.tree[key]
                # Within an object, a plain value is this rank's to restore, whatever the other ranks have.
                is_own = key in self.saved.own or (in_object and isinstance(node, Value))
                if isinstance(node, Unsaved) or (key in self.asked and not in_object):
                    continue
                if not is_own and all(stored in asked_by_any for stored in self.saved.stored_keys(key)):
                    continue
                is_skipped = self.options.extra == "ignore" or held is self.capture.root
                is_created = not is_skipped and self.options.extra == "restore" and self._can_create(held, key)
                if item := scales.get(keys.dotted(self.saved.stored_key(key))):
                    is_raw = DTYPE_NAMES[item.target.dtype] == item.node.dtype
                    if is_raw and held is self.capture.root:  # the user has chosen keys, and gets their very bytes
                        self.findings.notice("These scales of quantized weights were not loaded: {}.", key)
                    elif not (is_raw and is_created):
                        raise StateError(quantization.refusal(item.key, key))
                if is_skipped:
                    skipped += self.saved.leaves(key)
                elif not is_created:
                    unplaced += self.saved.leaves(key)
                elif (value := self._create(key)) is not NOTHING:
                    filled.added[self.builder.name(key)] = value
        if unplaced:
            self.findings.problem(
                f"The checkpoint has entries that no rank's target has a place for: {some(map(repr, unplaced))}.",
                "Add them to the target, map them with rename=, or pass extra='ignore'.",
            )
        self._raise_problems()
        return skipped

    def _can_create(self, parent: HeldBranch, key: str) -> bool:
        def has_weights(key: str) -> bool:
            node = self.saved.tree[key]
            return isinstance(node, Branch) and (
                node.type in ("module", "optimizer") or any(map(has_weights, self.saved.children(key)))
            )

        above = self.saved.tree[parent.key]
        if parent.closed or (isinstance(above, Branch) and above.type == "module"):
            return False
        return not has_weights(key) and next(self._sharded_in(key), None) is None

    def _raise_problems(self) -> None:
        problems, absent = self.findings.problems, self.findings.absent
        if absent:
            spare = [key for key in self.saved.children(keys.parent(absent[0])) if key not in self.asked]
            hint = f" Beside the first, it has {some(map(repr, spare), 4)}." if spare else ""
            advice = f"{self.saved.source.advice} {_ALLOW}".lstrip()
            problems = {advice: [f"The checkpoint lacks {some(map(repr, absent))}.{hint}"], **problems}
        if problems:
            message = explain(f"{self.saved.source.location} does not fit the target.", problems)
            if self._unused_rules:
                message += "\n" + _UNUSED_RULES.format(some(map(repr, self._unused_rules)))
            raise StateError(message)


def _parts(held: HeldTensor, mapped: MappedTensor) -> Iterable[tuple[Box, torch.Tensor]]:
    """Return the boxes of a target with their tensors, as far as the saved tensor has rows for them."""
    pairs = zip(held.cut.boxes, held.pieces, strict=True)
    if mapped.shape == held.cut.shape:
        return pairs
    saved = whole(mapped.shape)
    return [(part, piece.detach()[part.within(box)]) for box, piece in pairs if (part := intersect(box, saved))]


def _is_loose(held: Held) -> bool:
    return isinstance(held, HeldTensor) and held.rule == Rule.LOOSE and not held.distributed


def _is_plain(held: Held) -> bool:
    return isinstance(held, HeldValue | HeldBranch)


def _has_room(piece: torch.Tensor) -> bool:
    """Whether each element has memory of its own."""
    reach = 0
    for step, size in sorted(zip(piece.stride(), piece.shape, strict=True)):
        if size > 1 and step <= reach:
            return False
        reach += step * (size - 1)
    return True


def _is_empty_sequence(obj: object) -> bool:
    return isinstance(obj, list | tuple) and not obj


def _describe(node: Node) -> str:
    if isinstance(node, Branch):
        return composites.kind_text(node) if node.type in COMPOSITES else f"a {node.type}"
    return f"a tensor of shape {list(node.shape)}" if isinstance(node, Tensor) else "a Python value"
