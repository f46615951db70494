"""Rank 0's CPU time in a save through Megatron's API, with 1,024 ranks of 260 shards as threads of one process."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from harness.suite import SUBJECT, Limit, Row

from shardkeep._comm.collective import Collective
from shardkeep.megatron._choosing import choose
from shardkeep.megatron.dist_checkpointing.mapping import ShardedObject, ShardedTensor

TP, PP, DP, WEIGHTS = 8, 8, 16, 86
REPEATS = 3

ROWS = [Row("megatron-first", (SUBJECT,), (), "ms"), Row("megatron-again", (SUBJECT,), (Limit(100),), "ms")]


class Meeting:
    def __init__(self, size):
        self.size, self.barrier = size, threading.Barrier(size, timeout=600)
        self.blobs, self.reply = [None] * size, (b"", {})
        self.turn = threading.Lock()  # one rank runs at a time, or they would spend minutes passing the GIL around
        self.kept = [{} for _ in range(size)]


class InMemory(Collective):
    """Rounds with no Store, and work on the caller's thread, so that a rank's cost is its thread's CPU time."""

    def __init__(self, meeting, rank):
        super().__init__("save", 600)
        self.rank, self.world_size, self.cache, self._meeting = rank, meeting.size, meeting.kept[rank], meeting
        self.waited = 0.0

    def exchange(self, blobs=(), decide=None, *, cache_as=""):
        meeting = self._meeting
        meeting.blobs[self.rank] = blobs
        self._wait()
        if self.rank == 0:
            meeting.reply = decide(meeting.blobs) if decide else (b"", {})
        self._wait()
        common, self._parts = meeting.reply
        self.rounds += 1
        return common

    def _wait(self):
        start = time.thread_time()
        self._meeting.turn.release()
        try:
            self._meeting.barrier.wait()
        finally:
            self._meeting.turn.acquire()
        self.waited += time.thread_time() - start  # waking a thousand threads is no part of a save

    def run(self, work, doing):
        return work()


def state_of(rank, size, step):
    """Each weight has a key of its own, and two moments that the data-parallel ranks cut up. Two shards are objects."""
    tp, dp, pp, replicas = rank % TP, rank // TP % (size // TP // PP), rank * PP // size, size // TP // PP
    shard, state = ShardedTensor.from_rank_offsets, {}
    for key in (f"decoder.layers.{pp}.{number}.weight" for number in range(WEIGHTS)):
        state[key] = shard(key, torch.zeros(replicas, 2), (0, tp, TP), replica_id=(0, 0, dp))
        for moment in (f"optimizer.state.{name}.{key}" for name in ("exp_avg", "exp_avg_sq")):
            state[moment] = shard(moment, torch.zeros(1, 2), (0, tp * replicas + dp, TP * replicas))
    generator = torch.full((5056,), (rank + step) % 256, dtype=torch.uint8)
    state["rng"] = ShardedObject("rng_state", [{"torch": generator}], (PP, TP), (pp, tp), replica_id=dp)
    state["rerun"] = ShardedObject("rerun_state_machine_state", {"iteration": step}, (size,), (rank,))
    return {"model": state, "iteration": step}


def measure(plan):
    meeting = Meeting(TP * PP * plan.scaled(DP))

    def in_turn(rank, step):
        with meeting.turn:
            return save(rank, step)

    def save(rank, step):
        state, path = state_of(rank, meeting.size, step), plan.directory / str(step)
        calls = [InMemory(meeting, rank) for _ in range(2)]
        start = time.thread_time()
        try:
            saving = choose(calls[0], state, path, rank % TP + rank * PP // meeting.size * TP, True, None)
            saving._open_call = lambda: calls[1]
            saving.run()
        except BaseException:
            meeting.barrier.abort()
            raise
        return 1e3 * (time.thread_time() - start - sum(call.waited for call in calls))

    times = []
    gc.disable()  # a real rank 0 has only its own objects to collect
    try:
        for step in range(1 + plan.repeats):
            (plan.directory / str(step)).mkdir()
            with ThreadPoolExecutor(meeting.size) as pool:
                first, *_ = pool.map(in_turn, range(meeting.size), [step] * meeting.size)
            times.append(first)
            gc.collect()
    finally:
        gc.enable()
    return {"megatron-first": {SUBJECT: times[:1]}, "megatron-again": {SUBJECT: times[1:]}}
