"""The tensors of a checkpoint, and the box of each that a rank holds.

Sizes follow MLPerf Storage: float16 weights, with a copy of each norm for every tensor-parallel rank, and three flat
float32 optimizer buffers that all ranks share evenly. Every tensor is cut along its first axis among its holders, in
order of rank. The first ranks of a job therefore hold a leading slice, which a subset saves as the whole tensor.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from shardkeep._core.boxes import Shape
from shardkeep._core.dtypes import ITEMSIZE

_OPTIMIZER_BUFFERS = ("master", "exp_avg", "exp_avg_sq")
_OPTIMIZER_PADDING = 5  # times the hidden size, in each rank's share of each buffer


class Model(msgspec.Struct, frozen=True, kw_only=True):
    """A decoder-only transformer. With experts, the first `dense_layers` layers have none."""

    name: str
    vocabulary: int
    hidden: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    query_width: int
    kv_width: int
    tied: bool = False
    gated: bool = True
    experts: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    dense_layers: int = 0

    def layer(self, index: int) -> Iterator[tuple[str, Shape]]:
        hidden, inputs = self.hidden, 2 if self.gated else 1
        yield "attention_norm", (hidden,)
        yield "attention.qkv", (self.query_width + 2 * self.kv_width, hidden)
        yield "attention.out", (hidden, self.query_width)
        yield "mlp_norm", (hidden,)
        sparse = self.experts and index >= self.dense_layers
        if sparse:
            yield "router", (hidden, self.experts)
            yield "experts.up", (self.experts * inputs * self.expert_ffn, hidden)
            yield "experts.down", (self.experts * hidden, self.expert_ffn)
        if ffn := self.shared_ffn if sparse else self.ffn:
            yield "mlp.up", (inputs * ffn, hidden)
            yield "mlp.down", (hidden, ffn)

    def stage(self, index: int, stages: int) -> Iterator[tuple[str, Shape]]:
        """Yield the weights of one pipeline stage. Early stages take the spare layers."""
        each, spare = divmod(self.layers, stages)
        first = index * each + min(index, spare)
        if index == 0:
            yield "embedding", (self.vocabulary, self.hidden)
        for layer in range(first, first + each + (index < spare)):
            for name, shape in self.layer(layer):
                yield f"layers.{layer}.{name}", shape
        if index == stages - 1:
            yield "norm", (self.hidden,)
            if not self.tied:
                yield "head", (self.vocabulary, self.hidden)

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for _, shape in self.stage(0, 1))


class Layout(msgspec.Struct, frozen=True):
    """A job's parallelism. Ranks count through TP first, then PP, then DP.

    Under ZeRO 3 all replicas share the weights. Otherwise the first replica holds them.
    """

    tp: int
    pp: int
    dp: int
    zero: int

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    def __str__(self) -> str:
        return f"TP {self.tp} x PP {self.pp} x DP {self.dp}, ZeRO {self.zero}"


def _llama(size: str, hidden: int, ffn: int, layers: int, heads: int, kv_heads: int) -> Model:
    return Model(
        name=f"llama3-{size}",
        vocabulary=128256,
        hidden=hidden,
        ffn=ffn,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        query_width=hidden,
        kv_width=hidden // heads * kv_heads,
    )


# These are MLPerf's figures, also where the released models differ: 70b has 64 heads, not 128.
LLAMAS: dict[str, tuple[Model, Layout]] = {
    model.name: (model, layout)
    for model, layout in [
        (_llama("8b", 4096, 14336, 32, 32, 8), Layout(1, 1, 8, 3)),
        (_llama("70b", 8192, 28672, 80, 128, 8), Layout(8, 1, 8, 3)),
        (_llama("405b", 16384, 53248, 126, 128, 8), Layout(8, 32, 2, 1)),
        (_llama("1t", 25872, 98304, 128, 192, 32), Layout(8, 64, 2, 1)),
    ]
}


class Part(NamedTuple):
    """One rank's box of a tensor. It is never empty, and `dtype` is torch's name for the type."""

    key: str
    dtype: str
    global_shape: Shape
    offset: Shape
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


class _Tensor(NamedTuple):
    key: str
    dtype: str
    shape: Shape


class _Group(NamedTuple):
    """Tensors that the same ranks hold. The first `running` of the holders take part."""

    tensors: list[_Tensor]
    holders: Sequence[int]
    running: int

    def parts(self, rank: int) -> Iterator[Part]:
        index, count = bisect_left(self.holders, rank), len(self.holders)
        if index == count or self.holders[index] != rank:
            return
        for key, dtype, (rows, *rest) in self.tensors:
            start, stop, end = (-(-rows * at // count) for at in (index, index + 1, self.running))
            if start < stop:
                yield Part(key, dtype, (end, *rest), (start, *[0] * len(rest)), (stop - start, *rest))


class Workload:
    """What the first `processes` ranks of a job save. Their parts cover each tensor exactly once."""

    def __init__(self, model: Model, layout: Layout, processes: int, scale: float = 1.0) -> None:
        self.model, self.layout, self.processes, self.scale = model, layout, processes, scale
        self._stages = [self._stage(index) for index in range(layout.pp)]
        share = model.parameters // layout.ranks + _OPTIMIZER_PADDING * model.hidden
        shape = (max(1, round(share * scale)) * layout.ranks,)
        buffers = [_Tensor(f"optimizer.{name}", "float32", shape) for name in _OPTIMIZER_BUFFERS]
        self._optimizer = _Group(buffers, range(layout.ranks), processes)

    def parts(self, rank: int) -> list[Part]:
        if not 0 <= rank < self.processes:
            raise IndexError(f"rank {rank} is not one of {self.processes}")
        stage = self._stages[rank // self.layout.tp % self.layout.pp]
        return [*stage.parts(rank), *self._optimizer.parts(rank)]

    def bytes_of(self, rank: int) -> int:
        return sum(part.nbytes for part in self.parts(rank))

    @property
    def tensors(self) -> int:
        return sum(len(group.tensors) for group in [*self._stages, self._optimizer] if group.running)

    @property
    def optimizer_bytes(self) -> int:
        return self.processes * sum(part.nbytes for part in self._optimizer.parts(0))

    def _stage(self, index: int) -> _Group:
        tp, pp = self.layout.tp, self.layout.pp
        replicas = self.layout.dp if self.layout.zero == 3 else 1
        holders = [(replica * pp + index) * tp + at for replica in range(replicas) for at in range(tp)]
        tensors = []
        for name, shape in self.model.stage(index, pp):
            stored = (tp * shape[0],) if len(shape) == 1 else shape
            tensors.append(_Tensor(f"model.{name}", "float16", self._scaled(stored, len(holders))))
        return _Group(tensors, holders, bisect_left(holders, self.processes))

    def _scaled(self, shape: Shape, holders: int) -> Shape:
        """Shrink both axes of a matrix, and leave a row to every holder that had one."""
        if self.scale == 1:
            return shape
        rest = [max(1, round(size * math.sqrt(self.scale))) for size in shape[1:]]
        rows = round(math.prod(shape) * self.scale / math.prod(rest))
        return (max(rows, min(holders, shape[0])), *rest)
