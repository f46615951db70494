"""States of DTensors whose every element is known from its key and place, so that any load can be checked."""

import math

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

_LAYERS = 32
_NOISE = np.random.default_rng(0).integers(-(2**15), 2**15, 1 << 20, dtype=np.int16)


def llama_shapes(size):
    """The 291 tensors of Llama 2 7B, narrowed to about `size` bytes of bfloat16."""
    mlp_ratio, vocabulary_ratio = 11008 / 4096, 32000 / 4096
    squares = _LAYERS * (4 + 3 * mlp_ratio) + 2 * vocabulary_ratio
    hidden = 8 * max(1, round(math.sqrt(size / 2 / squares) / 8))
    mlp, vocabulary = (8 * round(hidden * ratio / 8) for ratio in (mlp_ratio, vocabulary_ratio))
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {"embed_tokens": (vocabulary, hidden)}
    shapes |= {f"layers.{number}.{name}": shape for number in range(_LAYERS) for name, shape in layer.items()}
    shapes |= {"norm": (hidden,), "lm_head": (vocabulary, hidden)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def small_shapes(count):
    """Tensors of 4 KiB."""
    return {f"experts.{number}.weight": (32, 64) for number in range(count)}


class State:
    """This rank's part of some bfloat16 tensors, cut by rows (`axis` 0), by columns (-1) or not at all (None).

    It starts as zeros.
    """

    def __init__(self, shapes, axis=0):
        rank, world_size = dist.get_rank(), dist.get_world_size()
        mesh = init_device_mesh("cpu", (world_size,))
        self.tensors, self.local, self._offsets = {}, {}, {}
        for key, shape in shapes.items():
            if axis is None:
                self.tensors[key] = self.local[key] = torch.zeros(shape, dtype=torch.bfloat16)
                self._offsets[key] = [0] * len(shape)
                continue
            dim = axis % len(shape)
            step = -(-shape[dim] // world_size)
            start, stop = (min(shape[dim], step * number) for number in (rank, rank + 1))
            local = self.local[key] = torch.zeros(*shape[:dim], stop - start, *shape[dim + 1 :], dtype=torch.bfloat16)
            self._offsets[key] = [start * (each == dim) for each in range(len(shape))]
            stride = tuple(math.prod(shape[each + 1 :]) for each in range(len(shape)))
            self.tensors[key] = DTensor.from_local(local, mesh, [Shard(dim)], shape=torch.Size(shape), stride=stride)
        self.nbytes = sum(local.nbytes for local in self.local.values())

    def _patterns(self):
        """For each tensor: its bits, and noise for its rows and columns. An element is the sum of the two."""
        for number, (key, local) in enumerate(self.local.items()):
            bits = np.atleast_2d(local.view(torch.int16).numpy())
            row, column = [0, *self._offsets[key]][-2:]
            rows = _NOISE[number * 7919 % 400_009 + row :][: bits.shape[0], None]
            yield key, bits, rows, _NOISE[number * 104_729 % 400_031 + column + 1 :][: bits.shape[1]]

    def fill(self):
        for _, bits, rows, columns in self._patterns():
            np.add(rows, columns, out=bits)
        return self

    def clear(self):
        for local in self.local.values():
            local.zero_()

    def check(self, who):
        for key, bits, rows, columns in self._patterns():
            if not np.array_equal(bits, rows + columns):
                raise AssertionError(f"{who} loaded wrong data into {key!r}.")
