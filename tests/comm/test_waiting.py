"""What a wait does: it outlasts slow storage, ends on a stall, an error or Ctrl-C, and says whom it is for."""

import logging
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from faults import HOST, PATIENT, TIMEOUT, attempt, call, label, mark, side_by_side, steps_in, wait_for
from ranks import Job, StoreProcess, run_ranks
from thread_ranks import PROMPT, ThreadJob, before_each, is_on_time
from virtual_clock import STRIDE

import shardkeep
from shardkeep import CheckpointError, StateError
from shardkeep import _progress as progress
from shardkeep._save.user_files import UserFiles
from shardkeep._storage.posix_files import PosixReader, PosixWriter

TRANSFERS = {"save": (PosixWriter, "write"), "load": (PosixReader, "read_into")}
#: Twice the default timeout.
LONG = 600
#: Longer than any test lasts in virtual time.
FOREVER = 1e6


def job_with_checkpoint(clock, path, world_size=3):
    job = ThreadJob(clock, world_size)
    assert job.run(lambda rank: job.call("save", path, rank).error) == [None] * world_size
    return job


# With 32 MiB, the last 4 of 8 requests are all under way at half time, and none starts for a whole timeout.
@pytest.mark.parametrize(
    ("operation", "slow_rank", "size"),
    [("save", 0, 80 << 20), ("save", 0, 32 << 20), ("load", 1, 32 << 20)],
)
def test_slow_storage_is_outlasted(clock, tmp_path, operation, slow_rank, size):
    """Storage takes twice as long as the timeout, and moves all the while."""
    job, free_at = ThreadJob(clock, 2), 0.0
    states = [{f"rank{n}": torch.arange(size // 4 if n == slow_rank else 8, dtype=torch.int32)} for n in range(2)]
    targets = [{key: torch.zeros_like(value) for key, value in state.items()} for state in states]
    one_at_a_time = threading.Lock()

    def crawl(_, offset, data):
        nonlocal free_at
        with one_at_a_time:
            free_at = done_at = max(free_at, clock.now()) + LONG * len(data) / size
        clock.sleep(done_at - clock.now())

    for function, given in (shardkeep.save, states), (shardkeep.load, targets):
        is_slow = function.__name__ == operation
        with before_each(*TRANSFERS[function.__name__], crawl if is_slow else lambda *_: None):
            outcomes = job.run(lambda rank: attempt(function, given[rank], tmp_path, group=job.group(rank)))  # noqa: B023
        for outcome in outcomes:
            assert outcome.message == "" and outcome.seconds == pytest.approx(LONG * is_slow, abs=PROMPT)
    for state, target in zip(states, targets, strict=True):
        assert all(map(torch.equal, state.values(), target.values()))


def slow_hashing(clock, slow_rank):
    """Within the block, one rank's `files=` take long to hash, which comes before the rendezvous."""

    def crawl(_):
        for _ in range(10 * (clock.process == slow_rank)):
            clock.sleep(LONG / 10)
            progress.tick()

    return before_each(UserFiles, "claims", crawl)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "vocabulary").write_text("a b")
    return {"vocabulary": tmp_path / "vocabulary"}


@pytest.mark.parametrize("slow_rank", [0, 2])
def test_slow_work_before_the_rendezvous_is_outlasted(clock, tmp_path, files, slow_rank):
    job, path = ThreadJob(clock), tmp_path / "checkpoint"
    with slow_hashing(clock, slow_rank):
        outcomes = job.run(lambda rank: job.call("save", path, rank, files=files if rank == slow_rank else None))
    for outcome in outcomes:
        assert outcome.message == "" and outcome.seconds >= LONG
    assert steps_in(path) == [1] * 3


def test_an_error_reaches_a_rank_before_the_rendezvous(clock, tmp_path, files):
    job, path = ThreadJob(clock, 2), tmp_path / "checkpoint"

    def main(rank):
        if rank == 0:
            return job.call("save", path, rank, files=files)
        clock.sleep(100)
        return attempt(shardkeep.save, {"bad": object()}, path, group=job.group(rank))

    with slow_hashing(clock, 0):
        busy, failing = job.run(main)
    assert (busy.error, busy.ranks, busy.message) == (StateError, [1], failing.message)
    assert busy.ended - failing.started < PROMPT


@pytest.mark.parametrize(
    ("operation", "victim", "other_raises"),
    [("save", 0, False), ("load", 2, False), ("save", 2, True), ("load", 0, True)],
)
def test_stalled_storage(clock, tmp_path, operation, victim, other_raises):
    """One rank's storage never answers. That rank is named, unless another rank's error comes first."""
    job = job_with_checkpoint(clock, tmp_path)

    def transfer(*_):
        if clock.process == victim:
            job.mark("stalled")
            clock.sleep(FOREVER)
        elif clock.process == 1 and other_raises:
            job.wait_for("stalled")
            job.mark("refused")
            raise PermissionError("Permission denied")

    with before_each(*TRANSFERS[operation], transfer):
        outcomes = job.run(lambda rank: job.call(operation, tmp_path, rank, 2))
    for outcome in outcomes:
        assert (outcome.error, outcome.ranks) == (CheckpointError, [1 if other_raises else victim])
        assert HOST in outcome.message and ("Permission denied" if other_raises else "progress") in outcome.message
        if other_raises:
            assert outcome.ended - job.wait_for("refused") < PROMPT
        else:
            assert is_on_time(outcome.ended - job.wait_for("stalled"))
    assert steps_in(tmp_path) == [1] * 3
    assert job.run(lambda rank: job.call("save", tmp_path, rank, 3).error) == [None] * 3


@pytest.mark.parametrize(
    ("operation", "waiting_for"),
    [("save", "rank"), ("load", "rank"), ("save", "storage"), ("load", "storage"), ("save", "store")],
)
def test_ctrl_c(clock, tmp_path, operation, waiting_for):
    """Rank 0 is interrupted, and rank 1 hears of it. All ranks then save."""
    job = job_with_checkpoint(clock, tmp_path, 2)

    def main(rank):
        if rank == 1 and waiting_for != "storage":
            job.wait_for("interrupted")
        outcome = job.call(operation, tmp_path, rank, 2)
        if rank == 0 and waiting_for == "store":
            job.thaw("store")
        job.mark("interrupted")
        return outcome

    if waiting_for == "store":
        job.freeze("store")
    stalled = 0 if waiting_for == "storage" else "no rank"
    with before_each(*TRANSFERS[operation], lambda *_: clock.sleep(FOREVER * (clock.process == stalled))):
        job.start(main)
        clock.sleep(10)
        job.mark("pressed")
        job.press_ctrl_c(0)
        interrupted, other = job.results()
    assert interrupted.error is KeyboardInterrupt
    assert (other.error, other.ranks) == (CheckpointError, [0]) and "KeyboardInterrupt" in other.message
    assert max(interrupted.ended, other.ended) - job.wait_for("pressed") < PROMPT
    assert job.run(lambda rank: job.call("save", tmp_path, rank, 3).error) == [None] * 2
    assert steps_in(tmp_path, 2) == [3, 3]


@pytest.mark.parametrize("waiting_for", ["caller", "writer", "store"])
def test_a_rank_says_every_30_seconds_whom_it_waits_for(clock, tmp_path, monkeypatch, waiting_for):
    job, heard = job_with_checkpoint(clock, tmp_path), {0: [], 1: [], 2: []}
    listener, started = logging.Handler(logging.WARNING), clock.now()
    listener.emit = lambda record: heard[clock.process].append((clock.now() - started, record.getMessage()))
    monkeypatch.setattr(logging.getLogger("shardkeep"), "handlers", [listener])

    def hold_up(where):
        if clock.process == 2 and waiting_for in where:
            clock.sleep(max(0, started + 75 - clock.now()))

    def main(rank):
        hold_up(["caller", "store"])
        if rank == 2 and waiting_for == "store":
            job.thaw("store")
        return job.call("save", tmp_path, rank, 2).message

    if waiting_for == "store":
        job.freeze("store")
    with before_each(PosixWriter, "write", lambda *_: hold_up(["writer"])):
        assert job.run(main) == [""] * 3
    awaited = "the job's Store" if waiting_for == "store" else f"rank 2 (host {HOST})"
    for rank in 0, 1:
        (first, _), (second, _) = heard[rank]
        assert 30 < first <= 30 + STRIDE + PROMPT and 30 <= round(second - first, 6) <= 30 + STRIDE
        for seconds, message in heard[rank]:
            assert message in [f"This save has waited {int(seconds) + up} s for {awaited}." for up in (0, 1)]


def slow_storage(folder, operation, slow_rank):
    """Storage takes twice as long as the call's timeout and the training group's, and moves all the while."""

    def job(rank):
        state = {f"rank{rank}": torch.arange(8 << 20 if rank == slow_rank else 8, dtype=torch.int32)}
        if operation == "load":
            shardkeep.save(state, folder, timeout=PATIENT)
        training = dist.new_group()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT), training)
        one_at_a_time = threading.Lock()

        def crawl(_, offset, data):
            with one_at_a_time:
                time.sleep(2 * TIMEOUT * len(data) / (32 << 20))

        target = {key: torch.zeros_like(value) for key, value in state.items()}
        options = {"timeout": TIMEOUT, "group": training}
        dist.barrier()
        with before_each(*TRANSFERS[operation], crawl):
            given = state if operation == "save" else target
            outcome = attempt(getattr(shardkeep, operation), given, folder, **options)
        dist.barrier(training)
        if operation == "save":
            shardkeep.load(target, folder, timeout=PATIENT)
        assert torch.equal(target[f"rank{rank}"], state[f"rank{rank}"])
        return outcome

    outcomes = run_ranks(2, job)
    assert [outcome.message for outcome in outcomes] == ["", ""]
    assert outcomes[slow_rank].seconds > 1.9 * TIMEOUT


def ctrl_c(folder, operation, waiting_for):
    """Rank 0 is interrupted, and rank 1 hears of it. All ranks then save."""
    path = folder / "checkpoint"

    def job(rank, store_pid):
        def press():
            mark(folder / "pressed")
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        call("save", path, rank)
        dist.barrier()
        stalled = waiting_for == "storage" and rank == 0
        if rank == 0:
            if waiting_for == "store":
                os.kill(store_pid, signal.SIGSTOP)
            threading.Timer(1, press).start()
        elif waiting_for != "storage":
            wait_for(folder / "interrupted")
        with before_each(*TRANSFERS[operation], lambda *_: time.sleep(PATIENT * stalled)):
            outcome = call(operation, path, rank, 2, timeout=PATIENT)
        os.kill(store_pid, signal.SIGCONT)
        mark(folder / "interrupted")
        if rank == 1:
            mark(folder / "heard")
        wait_for(folder / "heard")
        assert call("save", path, rank, 3, timeout=20).error is None
        return outcome

    with StoreProcess() as store, Job(2, job, store.pid, port=store.port) as ranks:
        interrupted, other = ranks.results()
    assert interrupted.error is KeyboardInterrupt
    assert interrupted.ended - wait_for(folder / "pressed") < 2
    assert (other.error, other.ranks) == (CheckpointError, [0]) and "KeyboardInterrupt" in other.message
    assert other.seconds < 10
    assert steps_in(path, 2) == [3, 3]


REAL_CASES = [
    ("slow_storage", "save", 0),
    ("ctrl_c", "save", "rank"),
    ("ctrl_c", "load", "storage"),
    ("ctrl_c", "save", "store"),
]
jobs = side_by_side(lambda folder, scenario, *case: globals()[scenario](folder, *case), REAL_CASES)


@pytest.mark.parametrize("case", REAL_CASES, ids=label)
@pytest.mark.clocked
def test_a_wait_of_real_processes(jobs, case):
    jobs[case].result()
