"""The typed methods of a collective, for a process alone and for ranks on a Store."""

from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
from faults import attempt
from thread_ranks import PROMPT, TIMEOUT, ThreadJob

from shardkeep import CheckpointError, StateError
from shardkeep._comm import store_client
from shardkeep._comm.collective import Collective, Reply, distinct, ranks_by_value
from shardkeep._comm.messages import Identity
from shardkeep._comm.store_collective import StoreCollective

#: Too large to travel inside a rank's message, or inside a verdict.
LARGE = 100_000


class Request(NamedTuple):
    shape: tuple[int, ...]
    plan: bytes


def open_on(job, rank):
    if job.world_size == 1:
        return Collective("save", TIMEOUT)
    return StoreCollective(job.channels[rank], Identity("save"), TIMEOUT)


def on_ranks(job, function):
    """Return `function(collective)` of every rank, in one new collective."""

    def main(rank):
        with open_on(job, rank) as call:
            return function(call)

    return job.run(main)


@pytest.fixture(params=[1, 3], ids=["alone", "three ranks"])
def job(request, clock):
    return ThreadJob(clock, request.param)


def test_gather_decides_once_in_rank_order_and_keeps_types(job):
    seen = []

    def decide(values):
        seen.append(values)
        return {"ranks": {rank for rank, _ in values}}

    results = on_ranks(job, lambda call: call.gather((call.rank, "x"), decide, (tuple[int, str], dict[str, set[int]])))
    assert seen == [[(rank, "x") for rank in range(job.world_size)]]
    assert results == [{"ranks": set(range(job.world_size))}] * job.world_size


def test_equal_values_reach_decide_as_one_object(clock):
    def decide(values):
        return len(distinct(values)), ranks_by_value(values)

    types = list[int], tuple[int, list[tuple[list[int], list[int]]]]
    results = on_ranks(ThreadJob(clock), lambda call: call.gather([call.rank % 2], decide, types))
    assert results == [(2, [([0], [0, 2]), ([1], [1])])] * 3


def test_split_shares_each_field_by_itself(job):
    seen = []

    def main(call):
        call.gather(Request((2, 3), b"%d" % call.rank), seen.extend, (Request, None), split=True)

    on_ranks(job, main)
    assert [(each.shape, each.plan) for each in seen] == [((2, 3), b"%d" % rank) for rank in range(job.world_size)]
    assert len(distinct(each.shape for each in seen)) == 1


def test_cache_as_sends_a_large_field_only_when_it_has_changed(clock):
    job = ThreadJob(clock)
    on_ranks(job, Collective.barrier)  # a job's first round runs twice

    def uploads(step, plans, cache_as):
        seen = []

        def main(call):
            request = Request((step,), plans[call.rank].encode() * LARGE)
            call.gather(request, seen.extend, (Request, None), split=True, cache_as=cache_as)

        with mock.patch.object(store_client, "put", wraps=store_client.put) as put:
            on_ranks(job, main)
        assert seen == [((step,), plan.encode() * LARGE) for plan in plans]
        return "".join(sorted(chr(blob[0]) for each in put.call_args_list for blob in each.args[1].values()))

    assert uploads(1, "aab", "plan") == "ab"
    assert uploads(2, "aab", "plan") == ""
    assert uploads(3, "aac", "plan") == "c"
    assert uploads(4, "aac", "other") == uploads(5, "aac", "") == uploads(6, "aac", "") == "ac"
    assert uploads(7, "aac", "plan") == ""


@pytest.mark.parametrize("size", [1, LARGE])
def test_a_reply_has_a_part_for_each_rank_and_parts_by_name(job, size):
    def decide(ranks):
        return Reply("common", {"shared": b"bytes"} | {rank: (rank, "x" * size) for rank in ranks})

    def main(call):
        common = call.gather(call.rank, decide, (int, str))
        return common, call.part(call.rank, tuple[int, str]), call.part("shared", bytes)

    assert on_ranks(job, main) == [("common", (rank, "x" * size), b"bytes") for rank in range(job.world_size)]


def test_an_error_in_decide_is_raised_on_every_rank(job):
    def decide(_):
        raise StateError("The plans differ.")

    def main(rank):
        with pytest.raises(StateError, match="The plans differ"), open_on(job, rank) as call:
            call.gather(0, decide, (int, None))

    job.run(main)


@pytest.mark.parametrize("size", [1, LARGE])
def test_broadcast_returns_the_value_of_the_source_to_the_ranks_that_want_it(job, size):
    last = job.world_size - 1

    def main(call):
        own = (call.rank, "x" * size)
        return call.broadcast(own, tuple[int, str]), call.broadcast(own, tuple[int, str], last, receive=call.rank != 1)

    expected = [((0, "x" * size), None if rank == 1 else (last, "x" * size)) for rank in range(job.world_size)]
    assert on_ranks(job, main) == expected


def test_barrier_returns_when_the_last_rank_has_come(job, clock):
    def main(call):
        clock.sleep(10 * call.rank)
        call.barrier()
        return clock.now()

    last = 10 * (job.world_size - 1)
    assert all(last <= time < last + PROMPT for time in on_ranks(job, main))


@pytest.mark.parametrize("fails", [False, True])
def test_closing_closes_in_reverse_order_after_the_rank_has_left(job, fails):
    def main(rank):
        closed, call = [], open_on(job, rank)

        def use():
            with call:
                for name in "first", "second":
                    resource = SimpleNamespace(close=lambda name=name: closed.append(name))
                    assert call.closing(resource) is resource
                call.barrier()
                assert not closed
                if fails and rank == 0:
                    raise OSError("no luck")
                call.barrier()

        return attempt(use).error, closed

    assert job.run(main) == [(CheckpointError if fails else None, ["second", "first"])] * job.world_size


def test_a_failing_rank_tells_the_others_before_it_closes(clock):
    job = ThreadJob(clock)

    def main(rank):
        with pytest.raises(CheckpointError, match="no luck"), open_on(job, rank) as call:
            if rank == 0:
                call.closing(SimpleNamespace(close=lambda: job.wait_for(1, 2)))
                raise OSError("no luck")
            call.barrier()
        job.mark(rank)

    job.run(main)
    assert clock.now() < PROMPT
