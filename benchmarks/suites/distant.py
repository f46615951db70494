"""An S3 server with 30 ms added to each request: 2 GiB saved by the ranks, and 2 GiB in 256 files."""

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from harness import machine, threads
from harness.delay import delayed
from harness.ranks import largest, launch, timed
from harness.states import State, llama_shapes
from harness.suite import SUBJECT, Limit, Ratio, Row, interleave
from harness.trials import on_first_rank

import shardkeep
from shardkeep._tools.copy import gather
from suites.objects import Obstore, point_at

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import object_store

SIZE = 2 << 30
REPEATS = 5
DELAY, FILES, TENSORS = 0.03, 256, 4

_REQUESTS = {f"obstore:{count}-requests": count for count in (4, 8, 16, 32)}
_TARGETS = (Ratio("obstore", 0.85),)
_SAVE, _COPY, _LOAD = ("distant-save",), ("distant-copy",), ("distant-load", "distant-plan")
_MEMORY_SIZES = {"": SIZE * 3 // 10, "-tenfold": SIZE * 3}  # both are past what the requests in flight hold
_MEMORY = [f"distant-{call}-memory{suffix}" for call in ("save", "load") for suffix in _MEMORY_SIZES]
ROWS = [
    Row("distant-save", (SUBJECT, *list(_REQUESTS)[:3]), _TARGETS),
    Row("distant-copy", (SUBJECT, *list(_REQUESTS)[1::2]), _TARGETS),
    Row("distant-load", (SUBJECT, *list(_REQUESTS)[1:]), _TARGETS),
    Row("distant-plan", (SUBJECT,), (Limit(0.5),)),
    *(Row(name, (SUBJECT,), (), "MiB") for name in _MEMORY),
] * bool(object_store.find_weed())

_URL = f"s3://{object_store.BUCKET}/run"


class _Store(NamedTuple):
    endpoint: str
    server: object_store.Client

    def make_room(self, size):
        on_first_rank(self.server.empty)
        on_first_rank(os.sync)
        machine.recycle_memory(size * 13 // 10)  # the server writes through the page cache


def measure(plan):
    def only(names):
        return replace(plan, rows=[row for row in plan.rows if row.name in names])

    samples = {}
    with contextlib.closing(object_store.Seaweed(plan.directory)) as server, delayed(server.port, DELAY) as endpoint:
        store = _Store(endpoint, object_store.Client(server.port))
        if only(_COPY + _LOAD).rows:
            launch(1, _write_many_files, plan)
        for ranks, function, names in (plan.ranks, _save, _SAVE), (1, _copy, _COPY), (plan.ranks, _load, _LOAD):
            if only(names).rows:
                samples |= launch(ranks, function, only(names), store)
        for suffix, size in _MEMORY_SIZES.items() if only(_MEMORY).rows else ():
            for call in "save", "load":  # in new processes, which find no buffers or freed memory
                extra = launch(plan.ranks, _memory, store, call, plan.scaled(size))
                samples[f"distant-{call}-memory{suffix}"] = {SUBJECT: [extra]}
    return samples


def _save(plan, store):
    point_at(store.endpoint)
    state = State(llama_shapes(plan.scaled(SIZE))).fill()
    peers = {name: Obstore(count) for name, count in _REQUESTS.items()}

    def turn(name):
        store.make_room(state.nbytes)
        if name in peers:
            return {"distant-save": timed(peers[name].save, state, _URL)}
        return {"distant-save": timed(shardkeep.save, {"model": state.tensors}, _URL)}

    return dict(interleave(plan, turn))


def _shapes(plan):
    return {f"w{number}": (FILES * 64, plan.scaled(SIZE // FILES // TENSORS // 128)) for number in range(TENSORS)}


def _write_many_files(plan):
    tensors = State(_shapes(plan), None).fill().tensors

    def save(channel):
        rows = slice(64 * channel.rank, 64 * (channel.rank + 1))
        state = {key: shardkeep.Shard(whole[rows], whole.shape, (rows.start, 0)) for key, whole in tensors.items()}
        threads.save(channel, {"model": state}, plan.directory / "many")

    threads.ThreadJob(FILES).run(save)


def _files(source):
    files = {f"run/{path.relative_to(source)}": path for path in sorted(source.rglob("*.safetensors"))}
    assert len(files) == FILES
    return files


def _each(work, keys, count):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, keys))


def _copy(plan, store):
    """One process copies the files to the bucket, as `shardkeep gather` does."""
    point_at(store.endpoint)
    client, files = Obstore().store, _files(source := plan.directory / "many")

    def put(key):
        client.put(key, files[key].read_bytes(), use_multipart=False)

    def turn(name):
        store.make_room(plan.scaled(SIZE))
        machine.warm(source)
        work = (gather, source, _URL) if name == SUBJECT else (_each, put, files, _REQUESTS[name])
        return {"distant-copy": timed(*work)}

    return dict(interleave(plan, turn))


def _load(plan, store):
    """obstore gets the same files whole, and plans nothing."""
    point_at(store.endpoint)
    state, client, files = State(_shapes(plan)), Obstore().store, _files(source := plan.directory / "many")
    own = list(files)[dist.get_rank() :: dist.get_world_size()]
    store.make_room(state.nbytes)
    on_first_rank(gather, source, _URL)
    on_first_rank(os.sync)

    def get(key):
        assert len(client.get(key).bytes()) == files[key].stat().st_size

    def turn(name):
        if name != SUBJECT:
            return {"distant-load": timed(_each, get, own, _REQUESTS[name])}
        state.clear()
        reports = []
        seconds = timed(lambda: reports.append(shardkeep.load({"model": state.tensors}, _URL)))
        state.check(name)
        return {"distant-load": seconds, "distant-plan": largest(reports[0].seconds["plan"])}

    for name in plan.contenders:
        turn(name)  # opens connections
    return dict(interleave(plan, turn))


def _memory(store, call, size):
    point_at(store.endpoint)
    tree = {"model": State(llama_shapes(size)).fill().tensors}
    if call == "save":
        store.make_room(size // dist.get_world_size())
    return largest(machine.extra_memory(getattr(shardkeep, call), tree, _URL))
