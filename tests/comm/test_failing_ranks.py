"""A rank, or the Store's server, fails at each point of a save and of a load."""

import errno
import itertools
import os
import signal
import time

import pytest
import torch.distributed as dist
from faults import HOST, TIMEOUT, call, label, mark, side_by_side, steps_in, wait_for
from ports import free_port
from ranks import Job, StoreProcess
from thread_ranks import PROMPT, ThreadJob, before_each, is_on_time

from shardkeep import CheckpointError
from shardkeep._comm.store_collective import StoreCollective

#: On one shared directory. A test below keeps these true, so that no round goes without its faults.
ROUNDS = {"save": 4, "load": 7}


def before_round(number, rank, action):
    """Within the block, a rank acts once, just before it joins the round with this number."""
    count = itertools.count()

    def hook(collective, *_):
        if collective.rank == rank and next(count) == number:
            action()

    return before_each(StoreCollective, "exchange", hook)


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def job_with_checkpoint(clock, path, **options):
    job = ThreadJob(clock, **options)
    assert job.run(lambda rank: job.call("save", path, rank).error) == [None] * 3
    return job


@pytest.mark.parametrize("operation", ROUNDS)
def test_the_number_of_rounds(clock, tmp_path, operation):
    job, ranks = job_with_checkpoint(clock, tmp_path), []
    with before_each(StoreCollective, "exchange", lambda collective, *_: ranks.append(collective.rank)):
        job.run(lambda rank: job.call(operation, tmp_path, rank))
    assert sorted(ranks) == sorted([0, 1, 2] * ROUNDS[operation])


@pytest.mark.parametrize("operation", ROUNDS)
def test_a_rank_raises_before_each_round(clock, tmp_path, operation):
    job = job_with_checkpoint(clock, tmp_path, server=0 if operation == "save" else "store")

    def fail_then_save(step):
        def main(rank):
            job.barrier()
            outcome = job.call(operation, tmp_path, rank)
            assert job.call("save", tmp_path, rank, step).error is None
            return outcome

        return job.run(main)

    for step, (victim, number) in enumerate(itertools.product([0, 2], range(ROUNDS[operation])), 2):
        with before_round(number, victim, disk_full):
            outcomes = fail_then_save(step)
        assert steps_in(tmp_path) == [step] * 3
        for outcome in outcomes:
            assert (outcome.error, outcome.ranks) == (CheckpointError, [victim])
            assert f"rank {victim} (host {HOST})" in outcome.message and "No space left" in outcome.message
            assert outcome.seconds < PROMPT


def strikes():
    """Yield the operation, the fault, its victim, the round that it precedes, and who serves the Store."""
    for operation, rounds in ROUNDS.items():
        for number in range(rounds):
            # To the others a dead rank and a frozen one look alike, so each round has each fault and each victim once.
            first, second = ("SIGKILL", "SIGSTOP") if number % 2 else ("SIGSTOP", "SIGKILL")
            yield operation, first, 0, number, "other"
            yield operation, second, 2, number, "rank0"
        for fault, number in [("SIGKILL", 0), ("SIGKILL", 2), ("SIGSTOP", 0), ("SIGSTOP", 1)]:
            yield operation, fault, 0, number, "rank0"
            yield operation, fault, "store", number, "other"


def loses_the_store(victim, server):
    return victim == "store" or (victim, server) == (0, "rank0")


def check_strike(case, outcomes, path):
    operation, fault, victim, number, server = case
    cause = "Lost the job's Store" if loses_the_store(victim, server) else f"Rank {victim} (host {HOST})"
    for outcome in outcomes:
        assert (outcome.error, outcome.ranks) == (CheckpointError, [] if victim == "store" else [victim])
        assert cause in outcome.message
    if fault == "SIGSTOP":
        assert steps_in(path) == [3] * 3
    elif operation == "save" and steps_in(path) != [1] * 3:
        assert steps_in(path) == [2] * 3 and number >= 2
        assert all("committed all the same" in each.message or "unknown" in each.message for each in outcomes)


@pytest.mark.parametrize("case", list(strikes()), ids=label)
def test_a_process_dies_or_is_frozen(clock, tmp_path, case):
    """After a freeze the victim is thawed, and all ranks save again."""
    operation, fault, victim, number, server = case
    job = job_with_checkpoint(clock, tmp_path, server=0 if server == "rank0" else "store")
    others = [rank for rank in range(3) if rank != victim]

    def act():
        job.mark("struck")
        (job.kill if fault == "SIGKILL" else job.freeze)(victim)

    def main(rank):
        job.barrier()
        outcome = job.call(operation, tmp_path, rank, 2)
        if fault == "SIGSTOP":
            job.mark(f"ended{rank}")
            job.wait_for("thawed")
            # The next call starts at once, while the thawed rank is still in the last one.
            assert job.call("save", tmp_path, rank, 3).error is None
        return outcome

    with before_round(number, 1 if victim == "store" else victim, act):
        job.start(main)
        if fault == "SIGSTOP":
            job.wait_for(*(f"ended{rank}" for rank in others))
            job.thaw(victim)
            job.mark("thawed")
            job.results()
        outcomes = job.results(others)
    check_strike(case, outcomes, tmp_path)
    for outcome in outcomes:
        seconds = outcome.ended - job.wait_for("struck")
        if fault == "SIGKILL" and loses_the_store(victim, server):
            assert seconds < PROMPT
        else:
            assert is_on_time(seconds)


def send_signal(folder, operation, fault, victim, number, server):
    """The same with real processes, sockets and signals."""
    path, struck = folder / "checkpoint", folder / "struck"
    others = [rank for rank in range(3) if rank != victim]

    def job(rank, store_pid):
        def act():
            mark(struck)
            os.kill(store_pid if victim == "store" else os.getpid(), getattr(signal, fault))

        call("save", path, rank)
        dist.barrier()
        with before_round(number, 1 if victim == "store" else victim, act):
            outcome = call(operation, path, rank, 2, timeout=TIMEOUT)
        if fault == "SIGKILL":
            return outcome
        mark(folder / f"ended{rank}")
        wait_for(folder / "thawed")
        # The next call starts at once, while the thawed rank is still in the last one.
        assert call("save", path, rank, 3, timeout=20).error is None
        return outcome

    with StoreProcess() as store:
        where = {"store_in_rank0": True} if server == "rank0" else {"port": store.port}
        with Job(3, job, store.pid, **where) as ranks:
            if fault == "SIGSTOP":
                wait_for(*(folder / f"ended{rank}" for rank in others))
                os.kill(store.pid if victim == "store" else ranks.processes[victim].pid, signal.SIGCONT)
                mark(folder / "thawed")
                ranks.results()
            return ranks.results(others), wait_for(struck), path


SIGNALS = [
    ("save", "SIGKILL", 2, 2, "rank0"),
    ("load", "SIGSTOP", 0, 2, "other"),
    ("save", "SIGKILL", 0, 2, "rank0"),
    ("load", "SIGSTOP", 0, 1, "rank0"),
    ("load", "SIGKILL", "store", 0, "other"),
    ("save", "SIGSTOP", "store", 1, "other"),
]
signalled_jobs = side_by_side(send_signal, SIGNALS)


@pytest.mark.parametrize("case", SIGNALS, ids=label)
@pytest.mark.clocked
def test_a_real_process_dies_or_is_frozen(signalled_jobs, case):
    outcomes, struck_at, path = signalled_jobs[case].result()
    check_strike(case, outcomes, path)
    for outcome in outcomes:
        assert outcome.ended - max(struck_at, outcome.started) < TIMEOUT + 2


def strike_before_any_call(folder, fault, server):
    """The ranks have had no rendezvous, so none has been told who serves the Store."""

    def job(rank, store_pid, port):
        if server == "rank0":
            os.environ["MASTER_PORT"] = str(port)
            dist.init_process_group("gloo")
        mark(folder / f"ready{rank}")
        if rank == 0:
            wait_for(folder / "ready1", folder / "ready2")
            mark(folder / "struck")
            os.kill(os.getpid() if server == "rank0" else store_pid, getattr(signal, fault))
        wait_for(folder / "struck")
        time.sleep(0.2)
        return call("save", folder / "checkpoint", rank, timeout=1)

    with StoreProcess() as store, Job(3, job, store.pid, free_port(), port=store.port, init=server != "rank0") as ranks:
        wait_for(folder / "struck")  # tells a job that never started from a save that never ended
        return ranks.results([1, 2] if server == "rank0" else None)


EARLY = list(itertools.product(["SIGKILL", "SIGSTOP"], ["rank0", "other"]))
early_jobs = side_by_side(strike_before_any_call, EARLY)


@pytest.mark.parametrize("case", EARLY, ids=label)
@pytest.mark.clocked
def test_the_store_is_lost_before_the_first_call(early_jobs, case):
    for outcome in early_jobs[case].result():
        assert "Lost the job's Store" in outcome.message and "127.0.0.1" in outcome.message
        assert outcome.ranks == ([0] if case[1] == "rank0" else [])
        assert outcome.seconds < 1 + 2
