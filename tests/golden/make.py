"""Write the golden checkpoint: `PYTHONPATH=tests/support python tests/golden/make.py NEW_DIRECTORY`.

`v1` was made by this script. It stands for the checkpoints that users have, so it is never made again.
"""

import argparse
import dataclasses
import enum
import pathlib
import random
import shutil
import sys
import tempfile
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from unittest import mock

import numpy as np
import torch
from ranks import run_ranks

import shardkeep as sk

Color = enum.Enum("Color", {"RED": 1}, module="golden")
Point = namedtuple("Point", "x y", module="golden")
Config = dataclasses.make_dataclass("Config", ["width"])
Config.__module__ = "golden"


class Loader:
    def __init__(self, cursor):
        self.cursor = cursor

    def state_dict(self):
        return {"cursor": self.cursor}

    def load_state_dict(self, state):
        self.cursor = state["cursor"]


def new_model():
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(3, 2), "head": torch.nn.Linear(2, 3)})
    model.head.weight = model.embed.weight
    model.register_buffer("seen", torch.zeros(1))
    model.register_buffer("scale", torch.ones(2), persistent=False)
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.25)


def values():
    return {
        "none": None,
        "bool": True,
        "int": -7,
        "big": -(2**70),
        "float": 2.0,
        "minus_zero": -0.0,
        "nan": float("nan"),
        "inf": float("-inf"),
        "str": "naïve\n",
        "surrogate": "\ud800",
        "bytes": b"\0\xff",
        "bytearray": bytearray(b"ab"),
        "complex": 1 - 2j,
        "range": range(1, 9, 2),
        "slice": slice(None, 4, None),
        "list": [1, [2.5], {"a": 1}],
        "tuple": (1, "two"),
        "set": {2, 1},
        "frozenset": frozenset("a"),
        "deque": deque([1, 2], 4),
        "mappings": [OrderedDict(b=1, a=2), defaultdict(list, a=[1])],
        "counter": Counter("aab"),
        "namespace": argparse.Namespace(lr=0.5),
        "simple_namespace": types.SimpleNamespace(n=1),
        "paths": [pathlib.Path("a/b"), pathlib.PurePosixPath("/c"), pathlib.PureWindowsPath("d:/e")],
        "size": torch.Size([2, 3]),
        "dtype": torch.bfloat16,
        "device": torch.device("cuda", 1),
        "numpy": np.array(["ab", "c"]),
        "numpy_scalar": np.float32(1.5),
        "numpy_objects": np.array([1, "a"], dtype=object),
        "numpy_dtype": np.dtype("<i2"),
        "enum": Color.RED,
        "namedtuple": Point(1, 2),
        "dataclass": Config(8),
    }


def state_of(rank):
    model, optimizer = new_model()
    with torch.no_grad():
        model.embed.weight.copy_(torch.arange(6).view(3, 2))
        model.head.bias.fill_(1)
        model.seen.fill_(rank + 1)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 2)
    optimizer.step()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(100 + rank)
    start, stop = [(0, 3), (3, 3), (3, 5)][rank]
    one = [torch.tensor(n) for n in range(10)]
    return {
        "model": model,
        "optimizer": optimizer,
        "rows": sk.Shard(torch.arange(20.0).view(5, 4)[start:stop], (5, 4), (start, 0)),
        "columns": sk.Shard(torch.arange(12).view(2, 6)[:, 2 * rank : 2 * rank + 2], (2, 6), (0, 2 * rank)),
        "replicated": torch.arange(100, dtype=torch.int16).view(1, 10, 10),
        "halves": torch.tensor([1.5, -2], dtype=torch.bfloat16),
        "as_bytes": torch.tensor([1 + 2j], dtype=torch.complex128),
        "empty": torch.empty(0, 3),
        "array": np.array([True, False]),
        "stages": {f"stage{rank}": torch.tensor(rank, dtype=torch.uint8)},
        "own": sk.PerRank({"position": 10 * rank, "tensor": torch.full((rank + 1,), rank)}),
        "loader": Loader(7 * rank),
        "rng": sk.RNG(),
        "large": list(range(1500)),
        "values": values(),
        "keys": {1: "int", "1": "digits", "": "empty", "a/b%": "slash", "#": "hash", (1, "/"): "tuple", None: "none"},
        "branches": {
            "list": [one[0]],
            "tuple": (one[1], 1),
            "deque": deque([one[2]], 3),
            "ordered_dict": OrderedDict(b=one[3], a=1),
            "defaultdict": defaultdict(int, a=one[4]),
            "namespace": argparse.Namespace(t=one[5]),
            "simple_namespace": types.SimpleNamespace(t=one[6]),
            "dataclass": Config(one[7]),
            "namedtuple": Point(one[8], 0),
            "empty": {},
        },
    }


def make(destination):
    def save(rank, folder):
        files = {"tokenizer/vocab.txt": f"{folder}/vocab.txt"} if rank == 1 else None
        # Only replicas of many megabytes are split among their holders, unless the threshold is lowered.
        with mock.patch("shardkeep._core.planner._SMALLEST_PART", 64), mock.patch("socket.gethostname", lambda: "node"):
            sk.save(state_of(rank), f"{folder}/v1", files=files)

    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "vocab.txt").write_bytes(b"a\r\nb\n")
        run_ranks(3, save, folder)
        shutil.copytree(f"{folder}/v1", destination)


if __name__ == "__main__":
    from golden import make as importable  # the ranks find its classes by name

    importable.make(sys.argv[1])
