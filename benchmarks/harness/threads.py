"""Hundreds of ranks as threads of this process, on one TCPStore."""

import resource
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.distributed import TCPStore

from shardkeep import Shard
from shardkeep._comm.channel import Channel
from shardkeep._comm.messages import Identity
from shardkeep._comm.store_collective import StoreCollective
from shardkeep._load.opening import open_manifest
from shardkeep._load.pipeline import Load
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import StatePayload
from shardkeep._save.pipeline import Save
from shardkeep._state.options import LoadOptions
from shardkeep._storage.paths import directory_at


class Meter:
    """One rank's use of a shared link. Polls and heartbeats, which go by the clock, count apart."""

    def __init__(self, link):
        self._link = link
        self._store = None
        self.counts = Counter()
        self.largest = 0

    def run(self, operation, *limits):
        def metered(store):
            self._store = store
            return operation(self)

        return self._link.run(metered, *limits)

    def __getattr__(self, name):
        def operation(keys, *values):
            result = getattr(self._store, name)(keys, *values)
            sizes = [
                len(value)
                for each in (*values, result)
                for value in (each if isinstance(each, list) else [each])
                if isinstance(value, bytes | str)
            ]
            key = keys if isinstance(keys, str) else keys[0]
            polls = name == "check" or "/beat/" in key or (name == "get" and "/in/" in key)
            self.counts.update({"polls": 1} if polls else {"operations": 1, "bytes": sum(sizes)})
            self.counts["parts"] += "/part/" in key and name != "delete_key"
            self.counts["deletes"] += name == "delete_key"
            self.largest = max([self.largest, *sizes])
            return result

        return operation


class ThreadJob:
    def __init__(self, size):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8 * size)), hard))
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self.store = TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.channels = [Channel(self.store, rank, size) for rank in range(size)]
        self.meters = [Meter(channel.client) for channel in self.channels]
        for channel, meter in zip(self.channels, self.meters, strict=True):
            channel.client = meter

    def run(self, work):
        """Give `work(channel)` for each rank. The meters then hold the counts of this run alone."""
        for meter in self.meters:
            meter.counts.clear()
        # A thread that waits for the GIL wakes once an interval. At the default of 5 ms, a thousand of them can take
        # all cores for that alone, and then the job crawls for minutes and starves every other process.
        usual = sys.getswitchinterval()
        sys.setswitchinterval(1)
        try:
            with ThreadPoolExecutor(len(self.channels)) as pool:
                return list(pool.map(work, self.channels))
        finally:
            sys.setswitchinterval(usual)


def save(channel, state, path, timeout=120):
    call = StoreCollective(channel, Identity("save"), timeout)
    with Save(call) as saving, call:
        return saving.run(StatePayload(LocalPlan(state)), SaveOptions(directory_at(path), overwrite=True))


def load(channel, state, path, timeout=120):
    """Gives the number of calls to storage."""
    calls = []

    def counted(method):
        def call(*args, **options):
            calls.append(method.__name__)
            result = method(*args, **options)
            if method.__name__ == "open":
                result.read_into, result.read_in_place = counted(result.read_into), counted(result.read_in_place)
            return result

        return call

    directory = directory_at(path)
    for name in ("open", "read", "names", "size", "sizes", "check", "identity"):
        setattr(directory, name, counted(getattr(directory, name)))
    call = StoreCollective(channel, Identity("load"), timeout)
    with Load(call) as loading, call:
        loading.run(state, *open_manifest(call, directory), LoadOptions())
    return len(calls)


def rows_of(channel, step, tensors=4):
    """A state in which a rank holds two rows of each tensor, filled with numbers that tell all of them apart."""
    rank, shape = channel.rank, (2 * channel.world_size, 4)
    state = {
        f"w{n}": Shard(torch.full((2, 4), step * 1e5 + n * 1e3 + rank), shape, (2 * rank, 0)) for n in range(tensors)
    }
    return state | {"step": step}
