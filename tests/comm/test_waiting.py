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
from faults import HOST, PATIENT, TIMEOUT, attempt, call, label, mark, side_by_side, state_at, steps_in, wait_for
from ranks import Job, StoreProcess, run_ranks

import shardkeep
from shardkeep import CheckpointError, StateError
from shardkeep import _progress as progress
from shardkeep._comm import store_collective
from shardkeep._save.user_files import UserFiles
from shardkeep._storage.posix_files import PosixReader, PosixWriter

TRANSFERS = {"save": (PosixWriter, "write"), "load": (PosixReader, "read_into")}


def before_each(owner, name, action):
    """Make a method act first, and give the function that undoes this."""
    original = getattr(owner, name)

    def hooked(*args):
        action(*args)
        return original(*args)

    setattr(owner, name, hooked)
    return lambda: setattr(owner, name, original)


def slow_storage(folder, operation, slow_rank):
    """Storage takes twice as long as both timeouts, and moves all the while."""

    def job(rank):
        state = {f"rank{rank}": torch.arange(8 << 20 if rank == slow_rank else 8, dtype=torch.int32)}
        if operation == "load":
            shardkeep.save(state, folder, timeout=PATIENT)
        training = dist.new_group()
        training.set_timeout(timedelta(seconds=TIMEOUT))
        one_at_a_time = threading.Lock()

        def crawl(_, offset, data):
            with one_at_a_time:
                time.sleep(2 * TIMEOUT * len(data) / (32 << 20))

        undo = before_each(*TRANSFERS[operation], crawl)
        target = {key: torch.zeros_like(value) for key, value in state.items()}
        options = {"timeout": TIMEOUT, "group": training}
        dist.barrier()
        outcome = attempt(getattr(shardkeep, operation), state if operation == "save" else target, folder, **options)
        undo()
        dist.barrier(training)
        if operation == "save":
            shardkeep.load(target, folder, timeout=PATIENT)
        assert torch.equal(target[f"rank{rank}"], state[f"rank{rank}"])
        return outcome

    outcomes = run_ranks(2, job)
    assert [outcome.message for outcome in outcomes] == ["", ""]
    assert outcomes[slow_rank].seconds > 1.9 * TIMEOUT


def work_before_the_meeting(folder, rank, seconds, **options):
    """Save with a file that takes long to hash."""

    def crawl(_):
        for _ in range(int(seconds * 10)):
            time.sleep(0.1)
            progress.tick()

    (folder / "vocabulary").write_text("a b")
    before_each(UserFiles, "claims", crawl)
    return call("save", folder / "checkpoint", rank, files={"vocabulary": folder / "vocabulary"}, **options)


def slow_before_the_meeting(folder, slow_rank):
    def job(rank):
        if rank == slow_rank:
            return work_before_the_meeting(folder, rank, 2 * TIMEOUT, timeout=TIMEOUT)
        return call("save", folder / "checkpoint", rank, timeout=TIMEOUT)

    assert [outcome.message for outcome in run_ranks(3, job)] == [""] * 3
    assert steps_in(folder / "checkpoint") == [1] * 3


def error_reaches_a_rank_before_the_meeting(folder):
    def job(rank):
        if rank == 0:
            return work_before_the_meeting(folder, rank, PATIENT)
        time.sleep(0.5)
        return attempt(shardkeep.save, {"bad": object()}, folder / "checkpoint")

    busy, failing = run_ranks(2, job)
    assert (busy.error, busy.ranks, busy.message) == (StateError, [1], failing.message)
    assert busy.ended - max(busy.started, failing.started) < 2


def stall(folder, operation, victim, other_raises):
    """One rank's storage never answers. It is named, unless another rank's error comes first."""

    def job(rank):
        def hang(*_):
            mark(folder / "stalled")
            time.sleep(PATIENT)

        def refuse(*_):
            wait_for(folder / "stalled")
            mark(folder / "refused")
            raise PermissionError("Permission denied")

        call("save", folder / "checkpoint", rank)
        action = hang if rank == victim else refuse if rank == 1 and other_raises else lambda *_: None
        undo = before_each(*TRANSFERS[operation], action)
        outcome = call(operation, folder / "checkpoint", rank, 2, timeout=PATIENT if other_raises else TIMEOUT)
        undo()
        assert steps_in(folder / "checkpoint") == [1] * 3
        assert call("save", folder / "checkpoint", rank, 3).error is None
        return outcome

    for outcome in run_ranks(3, job):
        assert (outcome.error, outcome.ranks) == (CheckpointError, [1 if other_raises else victim])
        assert HOST in outcome.message and ("Permission denied" if other_raises else "progress") in outcome.message
        if other_raises:
            assert outcome.ended - wait_for(folder / "refused") < 2
        else:
            assert outcome.ended - wait_for(folder / "stalled") < TIMEOUT + 2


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
        undo = before_each(*TRANSFERS[operation], lambda *_: time.sleep(PATIENT * stalled))
        if rank == 0:
            if waiting_for == "store":
                os.kill(store_pid, signal.SIGSTOP)
            threading.Timer(1, press).start()
        elif waiting_for != "storage":
            wait_for(folder / "interrupted")
        outcome = call(operation, path, rank, 2, timeout=PATIENT)
        undo()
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


def warning(folder, waiting_for):
    def job(rank, store_pid):
        messages = []

        class Listener(logging.Handler):
            def emit(self, record):
                messages.append(record.getMessage())
                if len(messages) == 2:
                    mark(folder / f"warned{rank}")

        call("save", folder / "checkpoint", rank)
        dist.barrier()
        assert store_collective.WARN_EVERY == 30
        store_collective.WARN_EVERY = 1.0
        logging.getLogger("shardkeep").addHandler(Listener(logging.WARNING))

        def hold_up(*_):
            wait_for(folder / "warned0", folder / "warned1")
            os.kill(store_pid, signal.SIGCONT)

        if rank == 2 and waiting_for == "writer":
            before_each(PosixWriter, "write", hold_up)
        elif rank == 2:
            if waiting_for == "store":
                os.kill(store_pid, signal.SIGSTOP)
            mark(folder / "ready")
            hold_up()
        elif waiting_for == "store":
            wait_for(folder / "ready")
        shardkeep.save(state_at(2, rank), folder / "checkpoint", overwrite=True)
        return messages

    with StoreProcess() as store, Job(3, job, store.pid, port=store.port) as ranks:
        heard = ranks.results()
    for messages in heard[:2]:
        awaited = "the job's Store" if waiting_for == "store" else f"rank 2 (host {HOST})"
        assert messages[1].startswith("This save has waited") and messages[1].endswith(f" s for {awaited}.")


CASES = [
    ("slow_storage", "save", 0),
    ("slow_storage", "load", 1),
    ("slow_before_the_meeting", 0),
    ("slow_before_the_meeting", 2),
    ("stall", "save", 0, False),
    ("stall", "load", 2, False),
    ("stall", "save", 2, True),
    ("stall", "load", 0, True),
    ("error_reaches_a_rank_before_the_meeting",),
    ("ctrl_c", "save", "rank"),
    ("ctrl_c", "load", "rank"),
    ("ctrl_c", "save", "storage"),
    ("ctrl_c", "load", "storage"),
    ("ctrl_c", "save", "store"),
    ("warning", "caller"),
    ("warning", "writer"),
    ("warning", "store"),
]
jobs = side_by_side(lambda folder, scenario, *case: globals()[scenario](folder, *case), CASES)


@pytest.mark.parametrize("case", CASES, ids=label)
@pytest.mark.clocked
def test_a_wait(jobs, case):
    jobs[case].result()
