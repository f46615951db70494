"""Ranks that never call, call late, skip a call or make another one."""

import itertools

import pytest
import torch.distributed as dist
from faults import HOST, PATIENT, TIMEOUT, attempt, call, label, mark, side_by_side, steps_in, wait_for
from ranks import run_ranks

import shardkeep
from shardkeep import CheckpointError, StateError


def warm_up(folder, rank, first):
    """Before its first call a job knows less: its keys may be a dead job's."""
    if first == "later":
        assert call("save", folder / "warm", rank).error is None


def check_names_absentees(outcome, absentees, operation, first):
    assert (outcome.error, outcome.ranks) == (CheckpointError, absentees)
    assert f"did not call {operation}" in outcome.message
    assert ("host unknown" if first == "first" else HOST) in outcome.message
    assert outcome.seconds < TIMEOUT + 2


def skip(folder, operation, victim, first, evidence, times):
    """The next call differs from the skipped ones by its path, or by a training step between them."""
    paths = [folder / ("last" if evidence == "collective" else f"step{step}") for step in range(times + 1)]

    def job(rank):
        warm_up(folder, rank, first)
        outcomes = []
        for step in range(times):
            if rank != victim:
                outcomes.append(call(operation, paths[step], rank, step, timeout=TIMEOUT))
                mark(folder / f"failed{step}")
            if evidence == "collective":
                dist.barrier()
            wait_for(folder / f"failed{step}")
        assert call("save", paths[-1], rank, 7, timeout=20).error is None
        assert steps_in(paths[-1]) == [7] * 3
        assert call("load", paths[-1], rank, timeout=20).error is None
        return outcomes

    return [outcome for outcomes in run_ranks(3, job) for outcome in outcomes]


def late(folder, operation, victims, first, paths):
    """The victims come, one after another, when the rest have given up and are in their next save."""

    def job(rank):
        def path(step):
            return folder / {"same": "last", "by step": f"step{step}", "by node": f"node{rank in victims}"}[paths]

        warm_up(folder, rank, first)
        if rank in victims:
            wait_for(folder / ("gave up" if rank == victims[0] else "first victim gave up"))
        outcome = call(operation, path(1), rank, 1, timeout=TIMEOUT)
        mark(folder / ("first victim gave up" if rank in victims else "gave up"))
        assert call("save", path(2), rank, 2, timeout=20).error is None
        return outcome, path(2)

    outcomes, used = zip(*run_ranks(3, job), strict=True)
    return outcomes, steps_in(list(set(used)))


SKIPS = [
    ("save", 2, "first", "path", 1),
    ("save", 0, "later", "collective", 1),
    ("load", 0, "first", "collective", 1),
    ("load", 1, "later", "path", 1),
    ("save", 1, "later", "path", 2),
    ("save", 0, "first", "collective", 2),
]
LATE = [
    ("save", (2,), "later", "same"),
    ("save", (0,), "first", "same"),
    ("save", (0,), "later", "by step"),
    ("load", (1,), "first", "by step"),
    ("save", (1, 2), "later", "by node"),
]
jobs = side_by_side(
    lambda folder, scenario, *case: {"skip": skip, "late": late}[scenario](folder, *case),
    [("skip", *case) for case in SKIPS] + [("late", *case) for case in LATE],
)


@pytest.mark.parametrize("case", [("skip", *case) for case in SKIPS], ids=label)
@pytest.mark.clocked
def test_a_rank_that_never_calls_is_named_and_catches_up(jobs, case):
    _, operation, victim, first, _, times = case
    outcomes = jobs[case].result()
    assert len(outcomes) == 2 * times
    for outcome in outcomes:
        check_names_absentees(outcome, [victim], operation, first)


@pytest.mark.parametrize("case", [("late", *case) for case in LATE], ids=label)
@pytest.mark.clocked
def test_a_late_rank_never_joins_a_later_save(jobs, case):
    _, operation, victims, first, _ = case
    outcomes, steps = jobs[case].result()
    assert steps == [2] * 3
    for rank, outcome in enumerate(outcomes):
        check_names_absentees(outcome, list(victims), operation, first)
        assert ("came too late" in outcome.message) == (rank in victims)


def test_a_call_that_one_rank_made_and_failed_does_not_fail_the_next(tmp_path):
    def job(rank):
        for step in range(3):
            if rank == step:
                assert attempt(shardkeep.save, {"bad": object()}, tmp_path).error is StateError
            dist.barrier()
            assert call("save", tmp_path, rank, step, timeout=20).error is None
            assert steps_in(tmp_path) == [step] * 3

    run_ranks(3, job)


@pytest.mark.clocked
def test_ranks_in_different_calls_are_told_so(tmp_path):
    call("save", tmp_path, 0)
    cases = list(itertools.product([0, 2], [("save", "load"), ("load", "save")]))

    def job(rank):
        for step, (odd, (most, other)) in enumerate(cases):
            dist.barrier()
            outcome = call(other if rank == odd else most, tmp_path, rank, 50, timeout=PATIENT)
            assert (outcome.error, outcome.ranks) == (CheckpointError, [odd])
            assert "different calls" in outcome.message and f"rank {odd} called {other}" in outcome.message
            assert outcome.seconds < 2
            assert call("save", tmp_path, rank, step).error is None
            assert steps_in(tmp_path) == [step] * 3

    run_ranks(3, job)
