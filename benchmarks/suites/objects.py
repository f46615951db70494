"""A Llama-shaped state of 1 GiB, saved to an S3 server on this machine and loaded back."""

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import machine
from harness.contenders import Shardkeep
from harness.ranks import largest, launch, timed
from harness.states import State, llama_shapes
from harness.suite import Ratio, Row, interleave
from harness.trials import on_first_rank

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import object_store

SIZE = 1 << 30
REPEATS = 3

_ALL = ("shardkeep", "obstore", "dcp")
_TARGETS = (Ratio("obstore", 0.85), Ratio("dcp", 1))
ROWS = [
    Row("s3-save", _ALL, _TARGETS),
    Row("s3-load", _ALL, _TARGETS),
    Row("s3-save-memory", ("shardkeep",), (), "MiB"),
    Row("s3-load-memory", ("shardkeep",), (), "MiB"),
] * bool(object_store.find_weed())


class Obstore:
    """As many bytes as the state has, in one object a rank, from one buffer and to none. It moves no tensor."""

    keeps_data = False
    PART = 16 << 20

    def __init__(self, requests=6):
        from obstore.store import S3Store

        self.store = S3Store(object_store.BUCKET, client_options={"allow_http": True})
        self._requests, self._part = requests, os.urandom(self.PART)

    def save(self, state, path):
        parts = (memoryview(self._part)[: state.nbytes - at] for at in range(0, state.nbytes, self.PART))
        self.store.put(f"run/{dist.get_rank()}", parts, chunk_size=self.PART, max_concurrency=self._requests)

    def load(self, state, path):
        def get(at):
            return len(self.store.get_range(f"run/{dist.get_rank()}", start=at, end=min(state.nbytes, at + self.PART)))

        with ThreadPoolExecutor(self._requests) as pool:
            assert sum(pool.map(get, range(0, state.nbytes, self.PART))) == state.nbytes

    def clear(self):
        for page in self.store.list("run"):
            self.store.delete([meta["path"] for meta in page])


class Dcp:
    """Given a URL, it goes through fsspec and s3fs."""

    keeps_data = True

    def save(self, state, path):
        dcp.save({"model": state.tensors}, checkpoint_id=path)

    def load(self, state, path):
        dcp.load({"model": state.tensors}, checkpoint_id=path)


def measure(plan):
    with contextlib.closing(object_store.Seaweed(plan.directory)) as server:
        return launch(plan.ranks, _rank, plan, server.endpoint)


def point_at(endpoint):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(object_store.environment(endpoint))


def _rank(plan, endpoint):
    point_at(endpoint)
    state, url = State(llama_shapes(plan.scaled(SIZE))).fill(), f"s3://{object_store.BUCKET}/run"
    contenders = {"shardkeep": Shardkeep(), "obstore": Obstore(), "dcp": Dcp()}
    # The process's first calls, which find no buffers or freed memory.
    memory = {
        f"s3-{call}-memory": {"shardkeep": [largest(machine.extra_memory(getattr(Shardkeep(), call), state, url))]}
        for call in ("save", "load")
    }

    def turn(name):
        on_first_rank(contenders["obstore"].clear)
        on_first_rank(os.sync)
        machine.recycle_memory(state.nbytes * 13 // 10)  # the server writes through the page cache
        figures = {"s3-save": timed(contenders[name].save, state.fill(), url)}
        state.clear()
        figures["s3-load"] = timed(contenders[name].load, state, url)
        if contenders[name].keeps_data:
            state.check(name)
        return figures

    return dict(interleave(plan, turn)) | memory
