"""Made-up jobs of any size: what each rank would hold, offer and vote, with no tensor behind it."""

from bisect import bisect_right
from functools import cache
from itertools import accumulate
from math import prod

import msgspec
import xxhash

from shardkeep._core import gc_pause
from shardkeep._core.boxes import Box, flat_boxes, whole
from shardkeep._core.plans import UNKNOWN_TIE, BranchItem, Cut, Rule, TensorItem, ValueItem
from shardkeep._formats.native import datafile, manifest
from shardkeep._formats.native.discovery import ManifestSummary
from shardkeep._formats.native.reader import NativeSource
from shardkeep._formats.native.writer import file_name
from shardkeep._io.stored_file import FileSet
from shardkeep._save.commit import Draft, Vote, count_votes

LAYOUTS = ("fsdp", "hsdp", "3d", "flat", "one-buffer")
LAYERS = 121  # of 9 tensors, and 3 more: 1,092
SAVE_ID = "0123456789abcdef"

_WIDTH, _KV, _MLP, _VOCABULARY = 16384, 1024, 53248, 128256  # Llama 3 405B's
_LAYER = {
    "self_attn.q_proj": (_WIDTH, _WIDTH),
    "self_attn.k_proj": (_KV, _WIDTH),
    "self_attn.v_proj": (_KV, _WIDTH),
    "self_attn.o_proj": (_WIDTH, _WIDTH),
    "mlp.gate_proj": (_MLP, _WIDTH),
    "mlp.up_proj": (_MLP, _WIDTH),
    "mlp.down_proj": (_WIDTH, _MLP),
    "input_layernorm": (_WIDTH,),
    "post_attention_layernorm": (_WIDTH,),
}
_ENDS = {"embed_tokens": (_VOCABULARY, _WIDTH), "norm": (_WIDTH,), "lm_head": (_VOCABULARY, _WIDTH)}
_encode = msgspec.msgpack.encode


def _chunk(shape, axis, index, count):
    step = -(-shape[axis] // count)
    size = min(step, shape[axis] - index * step)
    offset = tuple(index * step * (each == axis) for each in range(len(shape)))
    return (Box(offset, (*shape[:axis], size, *shape[axis + 1 :])),) if size > 0 else ()


class _Buffer:
    """Tensors laid end to end, and cut into equal ranges."""

    def __init__(self, shapes):
        self._shapes = list(shapes.items())
        self._starts = [0, *accumulate(map(prod, shapes.values()))]

    def held(self, rank, size):
        start, stop = (self._starts[-1] * each // size for each in (rank, rank + 1))
        for number in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1)):
            (name, shape), base = self._shapes[number], self._starts[number]
            yield name, tuple(flat_boxes(whole(shape), max(0, start - base), min(prod(shape), stop - base)))


class Job:
    """`size` is a multiple of 64. A tensor's kind is a name that it shares with those that are cut the same way."""

    def __init__(self, layout, size, layers=LAYERS):
        self.layout, self.size = layout, size
        tensors = [(f"layers.{n}.{kind}", kind, n * 8 // layers) for n in range(layers) for kind in _LAYER]
        tensors = [("embed_tokens", "embed_tokens", 0), *tensors, ("norm", "norm", 7), ("lm_head", "lm_head", 7)]
        self.shapes = {f"{name}.weight": (_LAYER | _ENDS)[kind] for name, kind, _ in tensors}
        self._kinds = {
            f"{name}.weight": f"{name}.weight" if layout == "one-buffer" else kind for name, kind, _ in tensors
        }
        self._stages = {f"{name}.weight": stage if layout == "3d" else 0 for name, _, stage in tensors}
        self._shapes = {kind: self.shapes[key] for key, kind in self._kinds.items()}
        self._buffers = [_Buffer(self.shapes)] if layout == "one-buffer" else [_Buffer(_LAYER), _Buffer(_ENDS)]

    def _stage(self, rank):
        return rank * 8 // self.size if self.layout == "3d" else 0

    def _boxes(self, rank):
        """By kind, for the kinds of which the rank holds something."""
        if self.layout in ("flat", "one-buffer"):
            return {kind: boxes for buffer in self._buffers for kind, boxes in buffer.held(rank, self.size)}
        count = {"fsdp": self.size, "hsdp": 64, "3d": 8}[self.layout]
        held = {}
        for kind, shape in self._shapes.items():
            axis = int(self.layout == "3d" and kind.endswith(("o_proj", "down_proj")))
            is_whole = self.layout == "3d" and len(shape) == 1
            held[kind] = (whole(shape),) if is_whole else _chunk(shape, axis, rank % count, count)
        return {kind: boxes for kind, boxes in held.items() if boxes}

    def held(self, rank):
        """By key."""
        boxes, stage = self._boxes(rank), self._stage(rank)
        return {key: boxes[kind] for key, kind in self._kinds.items() if kind in boxes and self._stages[key] == stage}

    @staticmethod
    def contents(step):
        return _encode([b"%d" % step])

    def local_plans(self):
        """What `Offer.blobs` gives on each rank for declared replicas and a step count."""
        describe = cache(self._describe)
        local_plans = []
        for rank in range(self.size):
            boxes = self._boxes(rank)
            cuts = {kind: Cut(self._shapes[kind], each, 1) for kind, each in boxes.items()}
            numbers = {cut: number for number, cut in enumerate(dict.fromkeys(cuts.values()))}
            structure, overlay, empty = describe(self._stage(rank), tuple((k, numbers[cut]) for k, cut in cuts.items()))
            local_plans.append([structure, _encode([*empty, *numbers]), self.contents(0), overlay])
        return local_plans

    def _describe(self, stage, numbers):
        numbers = dict(numbers)
        kinds = {key: kind for key, kind in self._kinds.items() if self._stages[key] == stage}
        filled = [key for key, kind in kinds.items() if kind in numbers]
        is_sparse = 2 * len(filled) < len(kinds)
        hollow = [key for key, kind in kinds.items() if is_sparse or kind not in numbers]
        empty = list(dict.fromkeys(self.shapes[key] for key in hollow))
        items = {key: _item(len(empty) + numbers[kinds[key]], "") for key in filled}
        structure = {"": BranchItem("dict"), "step": ValueItem(0)} | dict.fromkeys(kinds) | items
        structure |= {key: _item(empty.index(self.shapes[key]), UNKNOWN_TIE) for key in hollow}
        return (
            self._shared(_encode(structure)),
            _encode(items if is_sparse else {}),
            [Cut(shape, ()) for shape in empty],
        )

    @staticmethod
    @cache
    def _shared(blob):
        """Equal blobs reach the coordinator as one object."""
        return blob

    def votes(self, files=()):
        """One file a rank. Those that are not given are made up."""
        size = 4096 + 4 * sum(map(prod, self.shapes.values())) // self.size
        given = {file.rank: file for file in files}
        votes = []
        for rank in range(self.size):
            file = given.get(rank) or manifest.DataFile(file_name(SAVE_ID, rank, 0), rank, size, 4096, SAVE_ID, SAVE_ID)
            votes.append(
                [_encode(Vote(f"node-{rank // 8:04d}", "/checkpoints/run", 0, ManifestSummary(), [file], 1.0, []))]
            )
        return votes


def _item(cut, tie):
    return TensorItem("bfloat16", cut, Rule.STRICT, -1, tie, False)


def manifest_of(plan, votes):
    """From encoded votes, so that decoding them counts towards rank 0's time."""
    with gc_pause.paused():
        decoded = [msgspec.msgpack.decode(blob, type=Vote) for (blob,) in votes]
        return count_votes(decoded, Draft(SAVE_ID, plan, {})).parts["manifest"]


def imbalance(plan, size):
    """By how many percent a rank's bytes pass the mean of the ranks that hold one box with it, at the worst."""
    loads = [0] * size
    replica_groups = set()
    for node in plan.tree.values():
        if getattr(node, "layout", None) is not None:
            layout = plan.layouts[node.layout]
            for index in range(len(layout.holders)):
                for chunk, rank in layout.chunks(index, node.turn, node.split):
                    loads[rank] += chunk.numel
    for layout in plan.layouts:
        replica_groups.update(layout.holders)
    return max(
        100 * (max(loads[r] for r in replica_group) * len(replica_group) / sum(loads[r] for r in replica_group) - 1)
        for replica_group in replica_groups
    )


class Headers:
    """The files from which one rank would read its boxes, in memory, with zeros for data."""

    location = "memory"

    def __init__(self, plan, held):
        entries = {}
        numbers = [
            {Box(*box): n for n, box in enumerate(zip(each.offsets, each.shapes, strict=True))} for each in plan.layouts
        ]
        for key, boxes in held.items():
            node = plan.tree[key]
            for box in boxes:
                parts = [(box, node.rank)]
                if node.layout is not None:
                    parts = plan.layouts[node.layout].chunks(numbers[node.layout][box], node.turn, node.split)
                for chunk, rank in parts:
                    entries.setdefault(rank, []).append((f"{key}{chunk}", node.dtype, chunk.shape, 2 * chunk.numel))
        self.files, self._headers = [], {}
        for rank, each in entries.items():
            name, header = file_name(SAVE_ID, rank, 0), datafile.build_header(each, manifest.BLOCK_SIZE)
            table = bytes(8 * sum(-(-size // manifest.BLOCK_SIZE) for *_, size in each))
            size = len(header) + sum(size for *_, size in each) + len(table)
            hashes = xxhash.xxh3_64_hexdigest(header), xxhash.xxh3_64_hexdigest(table)
            self.files.append(manifest.DataFile(name, rank, size, len(header), *hashes))
            self._headers[name] = header

    def open(self, name, size):
        return _Reader(self._headers[name])

    def plan_load(self, data, held):
        source = NativeSource(manifest.decode(data, self.location), FileSet([self]))
        return [source.chunks(key, source.tree[key], box) for key, boxes in held.items() for box in boxes]


class _Reader:
    def __init__(self, header):
        self._header = header

    def read_into(self, offset, buffer):
        buffer[:] = self._header[offset:][: len(buffer)].ljust(len(buffer), b"\0")
        return len(buffer)

    def close(self):
        pass
