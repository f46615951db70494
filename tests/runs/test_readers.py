"""Other jobs that read a run while it trains: `follow`, holds, and `restore` beside a pruner."""

import errno
import logging
import os
import signal
import threading
import time

import pytest
import storage_faults as faults
import torch
from faults import mark, wait_for
from models import refusal
from nodes import load_and_check, state_of
from object_store import s3, seaweed  # noqa: F401
from ranks import Died, Job, run_ranks
from runs import age, damage, fill, folder, state_at, steps_in, warnings_in

import shardkeep as sk
from shardkeep._runs import holds
from shardkeep._save import liveness


@pytest.fixture(params=["filesystem", "bucket"])
def root(request, tmp_path):
    return tmp_path / "run" if request.param == "filesystem" else request.getfixturevalue("s3").url("run")


def numbers(root, **options):
    return [step.number for step in sk.follow(root, idle_timeout=0, **options)]


def test_follow_gives_each_commit_once_and_its_step_is_not_pruned_meanwhile(root):
    assert numbers(root) == []
    fill(root, [1, 2, 3])
    assert numbers(root) == [1, 2, 3] and numbers(root, after=2) == [3]
    seen = []
    for step in sk.follow(root, idle_timeout=0):
        if len(seen) == 0:
            fill(root, [4, 5], resume=True, keep_last=1)
            assert sk.Checkpointer(root).steps() == [1, 5]
        elif len(seen) == 1:
            fill(root, [5], plus=50, resume=True, keep_last=1)
        seen.append((step.number, sk.read(step.path)["value"]))
    assert seen == [(1, 1), (5, 55), (5, 55)] and sk.Checkpointer(root).steps() == [5]


@pytest.mark.parametrize("leave", ["break", "raise"])
def test_leaving_the_loop_releases_the_step(tmp_path, leave):
    def evaluate():
        for _ in sk.follow(tmp_path):
            if leave == "break":
                break
            raise sk.CheckpointError("the evaluation failed")

    fill(tmp_path, [1])
    refusal(evaluate) if leave == "raise" else evaluate()
    assert len(os.listdir(folder(tmp_path, 1))) == 2


def test_follow_waits_for_new_steps_and_ends_when_idle(tmp_path, clock):
    def train():
        for step in (1, 2):
            clock.sleep(500)
            sk.save(state_at(step), folder(tmp_path / "run", step))

    threading.Thread(target=train).start()
    seen = [(step.number, clock.now()) for step in sk.follow(tmp_path / "run", idle_timeout=600)]
    assert [number for number, _ in seen] == [1, 2] and 500 <= seen[0][1] < 510
    assert 600 <= clock.now() - seen[1][1] < 610


@pytest.mark.parametrize("private", [False, True])
def test_all_ranks_follow_together(tmp_path, private):
    def job(rank):
        root, seen = tmp_path / f"node{rank * private}", []
        with sk.Checkpointer(root, keep_last=1) as ckpt:
            ckpt.save(1, state_of(seed=1)).wait()
            for step in sk.follow(root, idle_timeout=0.2 * rank):
                if step.number < 3:
                    ckpt.save(step.number + 1, state_of(seed=step.number + 1)).wait()
                load_and_check(step.path, dim=1, seed=step.number)
                seen.append(step.number)
        return seen

    assert run_ranks(2, job) == [[1, 2, 3]] * 2


@pytest.mark.parametrize("where", ["this machine", "another"])
def test_the_hold_of_a_dead_reader_expires(tmp_path, where):
    def reader(rank):
        if where == "another":
            liveness.own_signature = lambda: "another-machine 0 1 2"
        for _ in sk.follow(tmp_path):
            os.kill(os.getpid(), signal.SIGKILL)

    fill(tmp_path, [1])
    with Job(1, reader) as job:
        assert job.results() == [Died(-9)]
    if where == "another":
        fill(tmp_path, [2], keep_last=1)
        assert steps_in(tmp_path) == [1, 2]
        age(tmp_path, liveness.LEASE)
    fill(tmp_path, [3], keep_last=1)
    assert os.listdir(tmp_path) == ["step-00000003"]


def test_a_long_evaluation_on_another_machine_renews_its_hold(root, monkeypatch):
    monkeypatch.setattr(liveness, "own_signature", lambda: "another-machine 0 1 2")
    monkeypatch.setattr(liveness, "LEASE", 0.1)
    fill(root, [1])
    for step in sk.follow(root, idle_timeout=0):
        directory = sk._storage.paths.directory_at(step.path)
        (name,) = (name for name in directory.names() if name.startswith(".hold-"))
        first, deadline = directory.modified(name), time.monotonic() + 30
        while directory.modified(name) == first:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_reader_and_a_pruner_that_come_at_once_never_both_go_on(tmp_path, monkeypatch):
    """The reader comes before each storage call of the pruning in turn."""
    fill(tmp_path / "count", [1])
    with faults.counting(folder(tmp_path / "count", 1)) as calls:
        fill(tmp_path / "count", [2], keep_last=1)
    outcomes = set()
    for number in range(len(calls)):
        root, taken = tmp_path / str(number), []

        def come(call, proceed, root=root, taken=taken):
            reader = sk.follow(root, idle_timeout=0)
            taken += [reader, next(reader)]
            return proceed()

        fill(root, [1])
        with faults.injecting(folder(root, 1), number, come):
            fill(root, [2], keep_last=1)
        assert sk.verify(taken[1].path).ok
        outcomes.add(taken[1].number)
        taken[0].close()
    assert outcomes == {1, 2}


def test_a_reader_that_cannot_write_is_told_once_and_still_follows(tmp_path, caplog):
    fill(tmp_path, [1, 2, 3])
    damage(tmp_path, 2, "manifest")
    with faults.injecting(tmp_path, 0, faults.fail(errno.EROFS), among=lambda call: call.changes, lasting=True):
        assert numbers(tmp_path) == [1, 3]
    damaged, unwritable = warnings_in(caplog)
    assert "Step 2 is left out" in damaged and "cannot write" in unwritable


def test_follow_says_what_it_finds_under_another_name(tmp_path, caplog):
    fill(tmp_path, [1], name="checkpoint-{step}")
    assert numbers(tmp_path) == [] and "has checkpoint-1" in warnings_in(caplog)[0]
    assert numbers(tmp_path, name="checkpoint-{step}") == [1]


@pytest.mark.parametrize("option", [{"after": "3"}, {"idle_timeout": -1}, {"name": "x"}, {"timeout": 0}], ids=str)
def test_a_bad_option_shows_at_the_call(tmp_path, option):
    assert next(iter(option)).replace("after", "A step") in refusal(sk.follow, tmp_path, **option)


@pytest.mark.parametrize(("can_write", "count"), [(True, 1000), (False, 200)])
def test_restores_beside_a_fast_trainer_that_keeps_one_step(quick_folder, stride, can_write, count):
    place, count = quick_folder(), count // stride

    def job(rank):
        ckpt, warnings = sk.Checkpointer(place / "run", keep_last=1, collective=False), []
        logging.getLogger("shardkeep").addFilter(lambda record: record.levelno < 30 or warnings.append(record.msg))
        if rank == 0:
            step = 0
            while not (place / "done").exists():
                ckpt.save(step := step + 1, state_at(step) | {"big": torch.full((1 << 18,), step)}).wait()
                mark(place / "begun")
            return warnings
        wait_for(place / "begun")
        seen, state = [], state_at(0) | {"big": torch.zeros(1 << 18, dtype=torch.int64)}
        refused = faults.fail(errno.EROFS)
        try:
            with faults.injecting(place / "run", None if can_write else 0, refused, among=changes, lasting=True):
                for _ in range(count):
                    seen.append(ckpt.restore(state))
                    assert state["value"] == seen[-1] and set(state["big"].unique().tolist()) == {seen[-1]}
        finally:
            mark(place / "done")
        assert seen == sorted(seen) and len(set(seen)) > count / 20
        return warnings

    def changes(call):
        return call.changes

    assert run_ranks(2, job, deadline=300) == [[], []]


def test_a_restore_that_was_overtaken_holds_the_next_step(tmp_path):
    fill(tmp_path, [1])
    saves = iter(range(2, 9))

    def train_on(call, proceed):
        run_ranks(1, lambda rank, step: fill(tmp_path, [step], resume=True, keep_last=1), next(saves))
        return proceed()

    opens = {"among": lambda call: call.name == "open" and call.path.endswith(".safetensors"), "lasting": True}
    with faults.injecting(tmp_path, 0, train_on, **opens):
        assert sk.Checkpointer(tmp_path).restore(state_at(0)) == 2
    assert not list(tmp_path.glob("*/.hold-*")) and not list(tmp_path.glob(f"*/{holds.PRUNING}"))


@pytest.mark.parametrize("then", [[], [61]])
def test_steps_that_are_saved_again_in_a_long_run_come_in_their_turn(quick_folder, then):
    root = quick_folder()
    fill(root, range(1, 61))
    steps = sk.follow(root, idle_timeout=0)
    assert [next(steps).number for _ in range(60)] == list(range(1, 61))
    fill(root, [31, 32, 33, *then], resume=30)
    assert [step.number for step in steps] == [31, 32, 33, *then]
