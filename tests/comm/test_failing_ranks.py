"""A rank, or the Store's server, fails at each point of a save and of a load."""

import errno
import itertools
import os
import signal
import time

import pytest
import torch.distributed as dist
from faults import HOST, PATIENT, TIMEOUT, call, label, mark, side_by_side, steps_in, wait_for
from ports import free_port
from ranks import Job, StoreProcess, run_ranks

from shardkeep import CheckpointError
from shardkeep._comm.store_collective import StoreCollective

OPERATIONS = ["save", "load"]
#: On one shared directory. A test below keeps these true, so that no round goes without its faults.
ROUNDS = {"save": 4, "load": 7}


def before_round(number, action):
    """Have this process act once, just before it joins a round of its next call."""
    exchange, count = StoreCollective.exchange, itertools.count()

    def hooked(*args, **options):
        if next(count) == number:
            StoreCollective.exchange = exchange
            action()
        return exchange(*args, **options)

    StoreCollective.exchange = hooked
    return count


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.clocked
def test_a_rank_raises_before_each_round(tmp_path, operation):
    cases = list(itertools.product([0, 2], range(ROUNDS[operation])))

    def job(rank):
        call("save", tmp_path, rank)
        exchange, count = StoreCollective.exchange, before_round(-1, None)
        call(operation, tmp_path, rank)
        StoreCollective.exchange = exchange
        assert next(count) == ROUNDS[operation]
        outcomes = []
        for step, (victim, number) in enumerate(cases, 2):
            if rank == victim:
                before_round(number, disk_full)
            dist.barrier()
            outcomes.append(call(operation, tmp_path, rank, timeout=PATIENT))
            assert call("save", tmp_path, rank, step).error is None
            assert steps_in(tmp_path) == [step] * 3
        return outcomes

    for outcomes in run_ranks(3, job, store_in_rank0=operation == "save"):
        for (victim, _), outcome in zip(cases, outcomes, strict=True):
            assert (outcome.error, outcome.ranks) == (CheckpointError, [victim])
            assert f"rank {victim} (host {HOST})" in outcome.message and "No space left" in outcome.message
            assert outcome.seconds < 2


def strike(folder, operation, fault, victim, number, server):
    """`victim` is a rank or "store". After a freeze it is thawed, and all ranks save again."""
    path, struck = folder / "checkpoint", folder / "struck"
    others = [rank for rank in range(3) if rank != victim]

    def job(rank, store_pid):
        def act():
            mark(struck)
            os.kill(store_pid if victim == "store" else os.getpid(), getattr(signal, fault))

        call("save", path, rank)
        if rank == (1 if victim == "store" else victim):
            before_round(number, act)
        dist.barrier()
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


def strikes():
    for operation, rounds in ROUNDS.items():
        for number in range(rounds):
            # To the others a dead rank and a frozen one look alike, so each round has each fault and each victim once.
            first, second = ("SIGKILL", "SIGSTOP") if number % 2 else ("SIGSTOP", "SIGKILL")
            yield operation, first, 0, number, "other"
            yield operation, second, 2, number, "rank0"
        for fault, number in [("SIGKILL", 0), ("SIGKILL", 2), ("SIGSTOP", 0), ("SIGSTOP", 1)]:
            yield operation, fault, 0, number, "rank0"
            yield operation, fault, "store", number, "other"


STRIKES = list(strikes())
struck_jobs = side_by_side(strike, STRIKES)


@pytest.mark.parametrize("case", STRIKES, ids=label)
@pytest.mark.clocked
def test_a_process_dies_or_is_frozen(struck_jobs, case):
    operation, fault, victim, number, server = case
    outcomes, struck_at, path = struck_jobs[case].result()
    store_is_lost = victim == "store" or (victim, server) == (0, "rank0")
    for outcome in outcomes:
        assert (outcome.error, outcome.ranks) == (CheckpointError, [] if victim == "store" else [victim])
        assert outcome.ended - max(struck_at, outcome.started) < TIMEOUT + 2
        assert ("Lost the job's Store" if store_is_lost else f"Rank {victim} (host {HOST})") in outcome.message
    if fault == "SIGSTOP":
        assert steps_in(path) == [3] * 3
    elif operation == "save" and steps_in(path) != [1] * 3:
        assert steps_in(path) == [2] * 3 and number >= 2
        assert all("committed all the same" in each.message or "unknown" in each.message for each in outcomes)


def strike_before_any_call(folder, fault, server):
    """The ranks have never met, so none has been told who serves the Store."""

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
