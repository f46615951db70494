"""Ranks that never call, call late, skip a call or make another one."""

import pytest
import torch.distributed as dist
from faults import HOST, attempt, call, steps_in
from ranks import run_ranks
from thread_ranks import PROMPT, ThreadJob, is_on_time

import shardkeep
from shardkeep import CheckpointError, StateError


def new_job(clock, folder, first):
    """Before its first call a job knows less: its keys may be a dead job's."""
    job = ThreadJob(clock)
    if first == "later":
        assert job.run(lambda rank: job.call("save", folder / "warm", rank).error) == [None] * 3
    return job


def check_names_absentees(outcome, absentees, operation, first):
    assert (outcome.error, outcome.ranks) == (CheckpointError, absentees)
    assert f"did not call {operation} within 300 s" in outcome.message
    assert ("host unknown" if first == "first" else HOST) in outcome.message


@pytest.mark.parametrize(
    ("operation", "victim", "first", "evidence", "times"),
    [
        ("save", 2, "first", "path", 1),
        ("save", 0, "later", "collective", 1),
        ("load", 0, "first", "collective", 1),
        ("load", 1, "later", "path", 1),
        ("save", 1, "later", "path", 2),
        ("save", 0, "first", "collective", 2),
    ],
)
def test_a_rank_that_never_calls_is_named_and_catches_up(clock, tmp_path, operation, victim, first, evidence, times):
    """The next call differs from the skipped ones by its path, or by a training step between them."""
    paths = [tmp_path / ("last" if evidence == "collective" else f"step{step}") for step in range(times + 1)]
    job = new_job(clock, tmp_path, first)

    def main(rank):
        outcomes = []
        for step in range(times):
            if rank != victim:
                outcomes.append(job.call(operation, paths[step], rank, step))
                job.mark(f"failed{step}")
            if evidence == "collective":
                job.barrier()
            job.wait_for(f"failed{step}")
        assert job.call("save", paths[-1], rank, 7).error is None
        assert steps_in(paths[-1]) == [7] * 3
        assert job.call("load", paths[-1], rank).error is None
        return outcomes

    by_rank = job.run(main)
    assert [len(outcomes) for outcomes in by_rank] == [times * (rank != victim) for rank in range(3)]
    for outcomes in zip(*filter(None, by_rank), strict=True):
        for outcome in outcomes:
            check_names_absentees(outcome, [victim], operation, first)
            assert is_on_time(outcome.ended - min(each.started for each in outcomes))


@pytest.mark.parametrize(
    ("operation", "victims", "first", "paths"),
    [
        ("save", [2], "later", "same"),
        ("save", [0], "first", "same"),
        ("save", [0], "later", "by step"),
        ("load", [1], "first", "by step"),
        ("save", [1, 2], "later", "by node"),
    ],
    ids=str,
)
def test_a_late_rank_never_joins_a_later_save(clock, tmp_path, operation, victims, first, paths):
    """The victims come, one after another, when the rest have given up and are in their next save."""
    job = new_job(clock, tmp_path, first)

    def path(rank, step):
        return tmp_path / {"same": "last", "by step": f"step{step}", "by node": f"node{rank in victims}"}[paths]

    def main(rank):
        if rank in victims:
            job.wait_for("gave up" if rank == victims[0] else "first victim gave up")
        outcome = job.call(operation, path(rank, 1), rank, 1)
        job.mark("first victim gave up" if rank in victims else "gave up")
        assert job.call("save", path(rank, 2), rank, 2).error is None
        return outcome

    for rank, outcome in enumerate(job.run(main)):
        check_names_absentees(outcome, victims, operation, first)
        assert ("came too late" in outcome.message) == (rank in victims)
        assert outcome.seconds < PROMPT if rank in victims else is_on_time(outcome.seconds)
    assert steps_in(list({path(rank, 2) for rank in range(3)})) == [2] * 3


@pytest.mark.parametrize("late", [0, 2])
def test_a_rank_that_comes_just_before_the_timeout_is_in_time(clock, tmp_path, late):
    job = ThreadJob(clock)

    def main(rank):
        clock.sleep(299.9 * (rank == late))
        return job.call("save", tmp_path, rank).message

    assert job.run(main) == [""] * 3
    assert steps_in(tmp_path) == [1] * 3


def test_a_call_that_one_rank_made_and_failed_does_not_fail_the_next(tmp_path):
    def job(rank):
        for step in range(3):
            if rank == step:
                assert attempt(shardkeep.save, {"bad": object()}, tmp_path).error is StateError
            dist.barrier()
            assert call("save", tmp_path, rank, step, timeout=20).error is None
            assert steps_in(tmp_path) == [step] * 3

    run_ranks(3, job)


def test_ranks_in_different_calls_are_told_so(clock, tmp_path):
    call("save", tmp_path, 0)
    cases = [(odd, *calls) for odd in (0, 2) for calls in [("save", "load"), ("load", "save")]]
    job = ThreadJob(clock)

    def main(rank):
        for step, (odd, most, other) in enumerate(cases):
            job.barrier()
            outcome = job.call(other if rank == odd else most, tmp_path, rank, 50)
            assert (outcome.error, outcome.ranks) == (CheckpointError, [odd])
            assert "different calls" in outcome.message and f"rank {odd} called {other}" in outcome.message
            assert outcome.seconds < PROMPT
            assert job.call("save", tmp_path, rank, step).error is None
            assert steps_in(tmp_path) == [step] * 3

    job.run(main)
