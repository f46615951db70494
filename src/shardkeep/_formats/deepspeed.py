"""DeepSpeed's ZeRO checkpoints, as a model with its float32 weights, an optimizer by name, and the client's state.

Each rank's file has flat buffers: its part of every group's weights, and of each moment. In ZeRO 1 and 2, a group's
parameters follow one another and the whole is cut between the ranks. In ZeRO 3, each parameter is cut by itself.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

from shardkeep._core import keys
from shardkeep._core.boxes import Box, Shape, flat_boxes, flat_span, intersect, whole
from shardkeep._core.tree import Branch, Tensor
from shardkeep._errors import log
from shardkeep._formats.foreign import Unsupported
from shardkeep._formats.native.manifest import MAX_RANKS
from shardkeep._formats.torch_save.allow_list import StorageView, count, extent
from shardkeep._formats.torch_save.reader import ArchiveSource, Grafter
from shardkeep._io.source import Chunk
from shardkeep._io.stored_file import FileSet

_PARALLELISM = {
    "expert": re.compile(r"(layer_[0-9]+_)?expert_|expp_rank_"),
    "pipeline": re.compile(r"layer_[0-9]+-model"),
    "tensor or pipeline": re.compile(r".*mp_rank_(?!00_)"),
}
#: What the model's file has for DeepSpeed's own use. The rest, such as `global_steps`, goes to the top of the tree.
_BOOKKEEPING = frozenset(
    [
        "module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments",
        "shared_params", "sparse_tensor_module_names", "universal_checkpoint_info",
    ]
)  # fmt: skip
_MODEL, _OPTIMIZER, _ZERO = "model", "optimizer", "optimizer_state_dict"

#: Finds a flat buffer in the object of one rank's file.
_Find = Callable[[Any], Any]


class _Flat(NamedTuple):
    """Where a parameter lies: its first element is number `start` of the ranks' runs of `run` elements, in rank order.

    A rank's run begins at `offset` of its buffer.
    """

    shape: Shape
    run: int
    start: int = 0
    offset: int = 0


class DeepSpeedSource(ArchiveSource):
    format = "deepspeed"

    def __init__(self, files: FileSet, listing: str, location: str) -> None:
        super().__init__(files, listing, location)
        self._folder, self.data_files = keys.parent(listing), {listing: 0}
        names = files.names(self._folder)
        with self.parsing(listing):
            for kind, pattern in _PARALLELISM.items():
                if any(map(pattern.match, names)):
                    raise Unsupported(f"been saved with DeepSpeed's {kind} parallelism")
            archive, saved = self.parsed(listing, identifies=True)
            if saved.get("mp_world_size", 1) > 1 or saved.get("ds_autoep_layers"):
                raise Unsupported("been saved with DeepSpeed's tensor, pipeline or expert parallelism")
            self._grafter = Grafter(self, archive)
            self.add(_MODEL, Branch("module"))
            if saved.get("param_shapes") is None:  # it was trained without ZeRO
                self._grafter.add_all(saved["module"], _MODEL)
                self._grafter.add_all({_OPTIMIZER: saved["optimizer"]} if saved.get("optimizer") else {})
            else:
                self._prefix = "bf16_" * any(name.startswith("bf16_zero_") for name in names)
                self._add_zero(saved)
            rest = {name: value for name, value in saved.items() if name not in _BOOKKEEPING}
            self._grafter.add_all({f"client_{n}" if n == _MODEL else n: value for n, value in rest.items()})
        self.find_companions()

    def _optimizer_file(self, rank: int) -> str:
        return keys.join(self._folder, f"{self._prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")

    def _model_file(self, rank: int) -> str:
        return keys.join(self._folder, f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")

    def _add_zero(self, saved: dict[str, Any]) -> None:
        first = self._optimizer_file(0)
        with self.parsing(first):
            zero = self.parsed(first, identifies=True)[1][_ZERO]
            counts = zero["partition_count"]
            if len(sizes := set(counts if isinstance(counts, list) else [counts])) != 1:
                raise Unsupported("been saved with DeepSpeed's expert parallelism")
            if not 0 < (world_size := count(sizes.pop())) <= MAX_RANKS:
                raise ValueError(f"it has {world_size} ranks")
            self.world_size, is_third = world_size, "fp32_flat_groups" in zero
            self.data_files |= {self._optimizer_file(rank): 0 for rank in range(world_size)}
            weights = "fp32_flat_groups" if is_third else "single_partition_of_fp32_groups"
            groups = list((self._by_parameter if is_third else self._by_group)(saved["param_shapes"], zero))
            for number, group in enumerate(groups):
                for name, flat in group.items():
                    self._add_flat(_key(_MODEL, name), flat, self._optimizer_file, _finder(_ZERO, weights, number))
        self._add_untrained(saved, is_third)
        with self.parsing(first):
            self._add_optimizer(zero, "optimizer_state_dict" if is_third else "base_optimizer_state", groups)

    def _by_group(self, shapes: list[dict[str, Any]], zero: dict[str, Any]) -> Iterator[dict[str, _Flat]]:
        gaps = zero.get("param_alignment_paddings") or [[0] * len(group) for group in shapes]
        for number, (group, buffer) in enumerate(zip(shapes, zero["single_partition_of_fp32_groups"], strict=True)):
            # Only the optimizer for bfloat16, which has no stage, keeps the padding in its buffers.
            padding = count(zero["group_paddings"][number]) if "zero_stage" in zero else 0
            run, start, flats = buffer.shape[0] + padding, 0, {}
            for (name, shape), gap in zip(group.items(), gaps[number], strict=True):
                flats[name] = _Flat(extent(shape), run, start)
                start += prod(flats[name].shape) + count(gap)
            if start > run * self.world_size:
                raise ValueError("its buffers are smaller than the parameters that the model's file lists")
            yield flats

    def _by_parameter(self, shapes: list[dict[str, Any]], zero: dict[str, Any]) -> Iterator[dict[str, _Flat]]:
        for group, buffer in zip(shapes, zero["fp32_flat_groups"], strict=True):
            offset, flats = 0, {}
            for name, shape in group.items():
                flats[name] = _Flat(extent(shape), -(-prod(extent(shape)) // self.world_size), 0, offset)
                offset += flats[name].run
            if offset and not buffer.nbytes:
                raise Unsupported("its weights offloaded to NVMe")
            if buffer.shape != (offset,):
                raise ValueError("its buffers do not have the size of the parameters that the model's file lists")
            yield flats

    def _add_untrained(self, saved: dict[str, Any], is_third: bool) -> None:
        """Add frozen parameters, buffers and extra state, and the further names of tied parameters."""
        for name, shape in (saved.get("frozen_param_shapes") or {}).items() if is_third else ():
            if saved["frozen_param_fragments"][name].dtype == "int8":
                raise Unsupported(f"the frozen weight {name!r} quantized, and not its scales")
            flat = _Flat(extent(shape), -(-prod(extent(shape)) // self.world_size))
            self.data_files |= {self._model_file(rank): 0 for rank in range(self.world_size)}
            self._add_flat(_key(_MODEL, name), flat, self._model_file, _finder("frozen_param_fragments", name))
        ties, buffers = dict(saved.get("shared_params") or {}), set(saved["buffer_names"])
        for name, value in saved["module"].items():
            is_hollow = is_third and isinstance(value, StorageView) and not value.nbytes and name not in buffers
            if not (is_hollow or name in ties or _key(_MODEL, name) in self.tree):
                self._grafter.add(_key(_MODEL, name), value)
        for name, stored in ties.items():
            if isinstance(node := self.tree.get(_key(_MODEL, stored)), Tensor) and _key(_MODEL, name) not in self.tree:
                self.add(
                    _key(_MODEL, name), Tensor(node.dtype, node.shape, same_as=node.same_as or _key(_MODEL, stored))
                )

    def _add_optimizer(self, zero: dict[str, Any], part: str, groups: list[dict[str, _Flat]]) -> None:
        inner = zero.get(part)
        numbers = [n for group in inner["param_groups"] for n in group["params"]] if isinstance(inner, dict) else []
        slots = [inner["state"].get(number, {}) for number in numbers] if isinstance(inner, dict) else []
        sizes = [max((flat.offset + flat.run for flat in group.values()), default=0) for group in groups]
        if (
            zero.get("whole_param_optimizer_states")
            or len(slots) != len(groups)
            or not all(
                _is_cut_alike(value, size) for each, size in zip(slots, sizes, strict=True) for value in each.values()
            )
        ):
            log.warning("The optimizer's state in %s is not cut as the weights are, and is not read.", self.location)
            return
        assert isinstance(inner, dict)
        names = dict(zip(numbers, groups, strict=True))
        listed = [{**each, "params": [n for at in each["params"] for n in names[at]]} for each in inner["param_groups"]]
        steps = {
            number: {"step": group["step"]}
            for group in inner["param_groups"]
            if "step" in group
            for number in group["params"]
        }
        own = Grafter(self, self.parsed(self._optimizer_file(0))[0], rank=0)  # so that no two counters are tied
        own.add(
            _OPTIMIZER,
            {"state": {}, "param_groups": [{k: v for k, v in each.items() if k != "step"} for each in listed]},
        )
        for number, state in zip(numbers, slots, strict=True):
            for name, flat in names[number].items() if state else ():
                self.add(parent := _key(f"{_OPTIMIZER}/state", name), Branch("dict"))
                for slot, value in (steps.get(number, {}) | state).items():
                    if isinstance(value, StorageView) and value.shape:
                        self._add_flat(
                            _key(parent, slot), flat, self._optimizer_file, _finder(_ZERO, part, "state", number, slot)
                        )
                    else:
                        own.add(_key(parent, slot), value)

    def _add_flat(self, key: str, flat: _Flat, file_of: Callable[[int], str], find: _Find) -> None:
        node = Tensor(find(self.parsed(file_of(0))[1]).dtype, flat.shape)
        self.add_tensor(
            key, node, partial(self._chunks, key, node, flat, file_of, find), len(_ranks(flat, 0, prod(flat.shape)))
        )

    def _chunks(
        self, key: str, node: Tensor, flat: _Flat, file_of: Callable[[int], str], find: _Find, box: Box
    ) -> list[Chunk]:
        everything, chunks = whole(flat.shape), []
        for rank in _ranks(flat, *flat_span(box, everything)):
            begin = rank * flat.run - flat.start  # the element of the parameter at which this rank's run begins
            at = max(0, begin)
            for part in flat_boxes(everything, at, min(everything.numel, begin + flat.run)):
                if intersect(part, box):
                    archive, saved = self.parsed(file_of(rank))
                    with self.parsing(file_of(rank), key):
                        buffer, first = find(saved), flat.offset + at - begin
                        if buffer.dtype != node.dtype or buffer.strides != (1,) or first + part.numel > buffer.shape[0]:
                            raise ValueError("its buffer is not as rank 0's, so it may be of another save")
                        run = archive.chunk(buffer.narrowed(Box((first,), (part.numel,))), whole((part.numel,)))
                        chunks.append(run._replace(box=part))
                at += part.numel
        return chunks


def _key(parent: str, name: Any) -> str:
    return keys.join(parent, keys.component(name))


def _finder(*path: Any) -> _Find:
    def find(saved: Any) -> Any:
        for step in path:
            saved = saved[step]
        return saved

    return find


def _ranks(flat: _Flat, start: int, stop: int) -> range:
    """Return the ranks that have a range of a parameter's elements."""
    return (
        range((flat.start + start) // flat.run, (flat.start + stop - 1) // flat.run + 1) if start < stop else range(0)
    )


def _is_cut_alike(value: Any, size: int) -> bool:
    if isinstance(value, StorageView):
        return value.shape in ((), (size,))
    return value is None or isinstance(value, int | float)
