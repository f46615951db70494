"""The Checkpointer: what it keeps, what it restores, how it reports, and `shardkeep ls`."""

import errno
import json
import logging
import math
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest
import storage_faults as faults
import torch
import torch.distributed as dist
from models import refusal
from ranks import Died, Job, run_ranks

import shardkeep as sk
from shardkeep._save.liveness import LEASE

on_both_kinds_of_root = pytest.mark.parametrize("private", [False, True], ids=["shared", "private"])


def root_of(folder, rank, private):
    return folder / f"node{rank * private}"


def state_at(value, rank=0):
    return {f"rank{rank}": torch.full((8,), float(100 * value + rank)), "value": value}


def restored(ckpt, rank=0, **options):
    """The step and the value in it, which is the same for the tensors."""
    state = state_at(-1, rank)
    step = ckpt.restore(state, **options)
    assert state[f"rank{rank}"].tolist() == [100 * state["value"] + rank] * 8
    return step, state["value"]


def fill(root, steps, rank=0, **options):
    with sk.Checkpointer(root, **options) as ckpt:
        for step in steps:
            ckpt.save(step, state_at(step, rank))


def folders(root):
    return [int(name.removeprefix("step-")) for name in sorted(os.listdir(root))]


def flip(root, step, pattern):
    (path,) = root.glob(f"step-{step:08d}/{pattern}")
    data = bytearray(path.read_bytes())
    data[4096 if path.suffix == ".safetensors" else len(data) // 2] ^= 1
    path.write_bytes(data)


def assert_only(root, steps):
    """Each step has one manifest and one save, and nothing else is there."""
    assert folders(root) == steps
    assert [len(os.listdir(folder)) for folder in root.iterdir()] == [2] * len(steps), faults.tree_of(root).keys()


@on_both_kinds_of_root
def test_retention(tmp_path, private):
    metrics = {1: 5.0, 2: 1.0, 3: math.nan, 4: torch.tensor(9.0), 5: 2.0, 6: None, 7: 2.0, 8: 3.0}
    cases = [
        ({}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"keep_last": 2}, [7, 8]),
        ({"keep_every": 3}, [3, 6, 8]),
        ({"keep_best": 2}, [2, 7, 8]),
        ({"keep_last": 2, "keep_every": 5, "keep_best": 1, "best": "max"}, [4, 5, 7, 8]),
    ]

    def job(rank):
        for number, (options, kept) in enumerate(cases):
            root = root_of(tmp_path / str(number), rank, private)
            for steps in (range(1, 6), range(6, 9)):  # the metrics outlive a job
                with sk.Checkpointer(root, **options) as ckpt:
                    for step in steps:
                        ckpt.save(step, state_at(step, rank), metric=metrics[step] if rank == 0 else 0)
            assert ckpt.steps() == kept
            assert_only(root, kept)

    run_ranks(2, job)


@on_both_kinds_of_root
def test_latest_goes_by_commit_order_and_a_step_can_be_saved_again(tmp_path, private):
    def job(rank):
        root = root_of(tmp_path, rank, private)
        fill(root, [500, 700, 900], rank)
        real = time.time
        time.time = lambda: real() - 3600
        with sk.Checkpointer(root, keep_last=2) as ckpt:
            assert restored(ckpt, rank, step=500) == (500, 500)
            ckpt.save(600, state_at(600, rank))
            assert restored(ckpt, rank) == (600, 600) and ckpt.steps() == [500, 600, 700, 900]
            ckpt.save(900, state_at(901, rank))
        assert restored(sk.Checkpointer(root), rank) == (900, 901)
        assert_only(root, [600, 900])

    run_ranks(2, job)


def test_a_new_node_and_another_order_of_nodes(tmp_path):
    run_ranks(2, lambda rank: fill(tmp_path / f"node{rank}", [1, 2], rank))

    def job(rank):
        root = tmp_path / f"node{2 - rank}"
        with sk.Checkpointer(root, keep_last=1) as ckpt:
            assert restored(ckpt, rank % 2) == (2, 2)
            ckpt.save(3, state_at(3, rank))
        assert_only(root, [3])

    run_ranks(3, job)


@on_both_kinds_of_root
def test_restore_falls_back_on_all_ranks_together(tmp_path, private):
    def job(rank):
        root = root_of(tmp_path, rank, private)
        fill(root, [1, 2, 3, 4], rank)
        if rank == 1:
            flip(root, 4, "*/rank-00001*")
            next(root.glob("step-00000003/*/rank-00001*")).unlink()
        if rank == 0 or private:
            flip(root, 2, "*.json")
        dist.barrier()
        warnings = []
        logging.getLogger("shardkeep").addFilter(lambda record: warnings.append(record.getMessage()))
        with sk.Checkpointer(root, keep_last=2) as ckpt:
            with pytest.raises(sk.DamageError):
                ckpt.restore(state_at(0, rank), step=4)
            assert restored(ckpt, rank) == (1, 1)
            assert rank or sum("cannot be restored" in warning for warning in warnings) == 3
            ckpt.save(5, state_at(5, rank)).wait()
            assert 1 in ckpt.steps()  # damaged steps take no sound one's place
            ckpt.save(6, state_at(6, rank)).wait()
            assert_only(root, [5, 6])
            dist.barrier()
            for step in (5, 6) if rank == 0 else ():
                flip(root, step, "*/rank-00000*")
            with pytest.raises(sk.DamageError, match="Every checkpoint"):
                ckpt.restore(state_at(0, rank))

    run_ranks(2, job)


def test_a_mismatch_is_not_a_reason_to_fall_back(tmp_path):
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"w": torch.ones(2)})
        ckpt.save(2, {"w": torch.ones(3)})
        with pytest.raises(sk.StateError):
            ckpt.restore({"w": torch.zeros(2)})
        assert ckpt.restore({"w": torch.zeros(3), "new": 0}, allow_missing=iter(["new"])) == 2


def test_an_empty_root_and_an_unreadable_one_differ(tmp_path):
    def job(rank):
        ckpt = sk.Checkpointer(tmp_path / f"node{rank}")
        assert ckpt.restore({}) is None and ckpt.steps() == []
        assert "has no checkpoint" in refusal(ckpt.restore, {}, required=True)
        assert "extra must be" in refusal(ckpt.restore, {}, extra="skip")
        ckpt.save(1, state_at(1, rank))
        assert "It has steps 1" in refusal(ckpt.restore, {}, step=2)
        for place in ("node1", "node1/step-00000001"):
            listings = {"among": lambda call: call.name == "listdir", "lasting": True}
            with faults.injecting(tmp_path / place, 0, faults.fail(errno.EACCES), **listings):
                assert "Permission denied" in refusal(ckpt.restore, {})

    run_ranks(2, job)
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    for root in ("file", "file/run", "link", "link/run"):
        assert "not a directory" in refusal(sk.Checkpointer(tmp_path / root).restore, {})
    assert "is a checkpoint" in refusal(sk.Checkpointer(tmp_path / "node0/step-00000001").restore, {})


def test_pruning_spares_what_is_not_its_own(tmp_path):
    root = tmp_path / "run"
    fill(root, [2])
    sk.save(state_at(1), tmp_path / "base")
    (root / "step-00000001").symlink_to(tmp_path / "base")
    for name in ("log.txt", "step-00000002/scores.txt"):
        (root / name).write_text("mine")
    fill(root, [3], keep_last=1)
    assert sorted(os.listdir(root)) == ["log.txt", "step-00000002", "step-00000003"]
    assert os.listdir(root / "step-00000002") == ["scores.txt"]
    assert sk.verify(tmp_path / "base").ok


@on_both_kinds_of_root
def test_a_crash_at_each_step_of_a_save_and_its_pruning(tmp_path, private):
    live = tmp_path / "live"
    run_ranks(2, lambda rank: fill(root_of(live, rank, private), [1], rank))
    journal = faults.Journal(live)

    def save(rank):
        with journal.recording():
            fill(root_of(live, rank, private), [2], rank, keep_last=1)

    run_ranks(2, save)
    trees = {}
    for _, outcomes in journal.crashes():
        trees |= {tuple(outcomes[kind].items()): None for kind in ("kill", "synced", "removals")}
    cases = [faults.plant(dict(tree), tmp_path / str(number)) for number, tree in enumerate(trees)]
    for case in cases:
        for step in {manifest.parent.name for manifest in case.glob("*/*/shardkeep-*.json")}:
            assert sk.verify(list(case.glob(f"*/{step}"))).ok, (case, step)

    for path in tmp_path.glob("[0-9]*/**/*"):  # until then, a save with no readable marker may be another job's
        os.utime(path, (time.time() - LEASE,) * 2)

    def resume(rank):
        found = set()
        for case in cases:
            with sk.Checkpointer(root_of(case, rank, private), keep_last=1) as ckpt:
                found.add(restored(ckpt, rank))
                ckpt.save(3, state_at(3, rank))
            assert_only(root_of(case, rank, private), [3])
        return found

    assert run_ranks(2, resume) == [{(1, 1), (2, 2)}] * 2


@on_both_kinds_of_root
def test_quota_on_the_commit_and_a_full_disk_on_a_shard(tmp_path, private):
    def job(rank):
        root = root_of(tmp_path, rank, private)
        fill(root, [1], rank)
        for step, code, among in [
            (2, errno.EDQUOT, lambda call: call.name in ("link", "rename") and "/shardkeep-" in call.path),
            (3, errno.ENOSPC, lambda call: call.name == "pwrite" and "rank-00001" in call.path),
        ]:
            with faults.injecting(root, 0, faults.fail(code), among=among, lasting=True):
                assert os.strerror(code) in refusal(fill, root, [step], rank, keep_last=1)
            assert restored(sk.Checkpointer(root), rank) == (step - 1, step - 1)
            fill(root, [step], rank, keep_last=1)
            assert_only(root, [step])

    run_ranks(2, job)


def test_what_a_crash_left_is_cleared_before_the_next_save_needs_the_room(tmp_path):
    def crash(rank):
        fill(tmp_path, [1])
        with faults.injecting(
            tmp_path, 0, faults.kill, among=lambda call: call.name == "link" and "shardkeep-0" in call.path
        ):
            fill(tmp_path, [2])

    with Job(1, crash) as job:
        assert job.results() == [Died(-9)]
    assert restored(sk.Checkpointer(tmp_path)) == (1, 1) and folders(tmp_path) == [1, 2]  # a reader removes nothing

    def room_for_two(call, proceed):
        is_full = call.name == "pwrite" and len(list(tmp_path.rglob("*.safetensors"))) > 2
        return faults.fail(errno.ENOSPC)(call, proceed) if is_full else proceed()

    with faults.intercepting(tmp_path, room_for_two):
        fill(tmp_path, [3, 4], keep_last=1)
    assert_only(tmp_path, [4])


def test_a_step_that_cannot_be_pruned_does_not_fail_the_save(tmp_path, caplog):
    fill(tmp_path, [1])
    with faults.injecting(tmp_path / "step-00000001", 0, faults.fail(errno.EPERM), among=lambda call: call.changes):
        fill(tmp_path, [2], keep_last=1)
    assert "could not be removed" in caplog.text and sk.verify(tmp_path / "step-00000001").ok
    fill(tmp_path, [3], keep_last=1)
    assert_only(tmp_path, [3])


@on_both_kinds_of_root
def test_a_failure_is_raised_once_or_training_goes_on(tmp_path, private):
    def job(rank):
        root, bad = root_of(tmp_path, rank, private), {"bad": threading.Lock() if rank else 0}
        ckpt = sk.Checkpointer(root, keep_last=1)
        ckpt.save(1, bad)
        assert "'bad'" in refusal(ckpt.save, 2, state_at(2, rank))
        ckpt.save(2, state_at(2, rank))
        ckpt.save(3, bad)
        assert "'bad'" in refusal(ckpt.close) and ckpt.steps() == [2]
        assert "closed" in refusal(ckpt.save, 4, {})
        with sk.Checkpointer(root, keep_last=1, continue_on_failure=True) as ckpt:
            ckpt.save(4, bad)
            ckpt.save(5, state_at(5, rank))
        assert_only(root, [5])
        with pytest.raises(ZeroDivisionError), sk.Checkpointer(root) as ckpt:
            ckpt.save(6, bad)
            raise ZeroDivisionError
        ckpt = sk.Checkpointer(root)
        assert "step 8" in refusal(ckpt.save(7 + rank, state_at(7, rank)).wait)
        assert "A step is an int" in refusal(ckpt.save(-1, state_at(9, rank)).wait)
        ckpt.save(10, state_at(10, rank)).wait()
        assert_only(root, [5, 10])

    run_ranks(2, job)


@pytest.mark.parametrize(("status", "raised"), [(None, sk.StateError), (0, sk.StateError), (3, SystemExit)])
def test_an_exit_does_not_report_success_after_a_failed_save(tmp_path, status, raised):
    with pytest.raises(raised), sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"bad": threading.Lock()})
        raise SystemExit(status)


@pytest.mark.clocked
def test_close_can_abort(tmp_path):
    fill(tmp_path, [1])
    ckpt, writing = sk.Checkpointer(tmp_path, keep_last=1), threading.Event()

    def slow(call, proceed):
        writing.set()
        time.sleep(0.3)
        return proceed()

    with faults.injecting(tmp_path, 0, slow, among=lambda call: call.name == "pwrite"):
        ckpt.save(2, state_at(2))
        assert writing.wait(30)
        ckpt.close(abort=True)
    assert ckpt.steps() == [1] and not list(tmp_path.glob("step-00000002/*"))


def test_the_log_line_and_the_callback_give_the_same_figures(tmp_path, caplog):
    calls = []

    def on_save(metrics):
        calls.append(metrics)
        raise RuntimeError("the dashboard is down")

    with caplog.at_level(logging.INFO, "shardkeep"):
        fill(tmp_path, [1, 2], on_save=on_save)
    lines = [message for message in caplog.messages if message.startswith("Saved step")]
    assert [metrics.step for metrics in calls] == [1, 2]
    for metrics, line in zip(calls, lines, strict=True):
        assert metrics.bytes == sum(map(len, filter(None, faults.tree_of(metrics.path).values())))
        assert metrics.bytes_per_second == metrics.bytes / metrics.seconds and metrics.pause > 0
        assert f"paused {metrics.pause:.3f} s, committed after {metrics.seconds:.2f} s" in line


@pytest.mark.parametrize(
    "option",
    [
        {"keep_last": 0},
        {"keep_every": 1.5},
        {"keep_best": True},
        {"best": "low"},
        {"save_every_seconds": 0},
        {"on_save": 1},
    ],
    ids=str,
)
def test_bad_options(tmp_path, option):
    assert refusal(sk.Checkpointer, tmp_path, **option).startswith(*option)


@pytest.mark.parametrize(
    "option", [{"rename": ["a"]}, {"share_reads": "yes"}, {"extra": "no"}, {"timeout": 5}], ids=str
)
def test_a_bad_option_of_restore_shows_before_there_is_anything_to_restore(tmp_path, option):
    with pytest.raises(sk.CheckpointError, match=rf"^(restore has no option )?{next(iter(option))}\b"):
        sk.Checkpointer(tmp_path).restore({"a": 0}, **option)


@pytest.mark.parametrize("step", [-1, "7", True])
def test_only_a_step_has_a_path(tmp_path, step):
    with pytest.raises(sk.CheckpointError, match="A step is an int from 0 up"):
        sk.Checkpointer(tmp_path).path(step)


def ls(*args):
    script = "import sys; sys.modules['torch'] = None; from shardkeep._cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "ls", *map(str, args)], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_ls(tmp_path):
    roots = [tmp_path / "node0", tmp_path / "node1"]
    run_ranks(2, lambda rank: fill(roots[rank], [9, 5, 6], rank))
    (roots[1] / "step-00000007").mkdir()
    status, text = ls(*roots, "--json")
    report = json.loads(text)
    assert (status, report["latest"], report["unfinished"]) == (0, 6, [7])
    assert [(step["step"], step["world_size"]) for step in report["steps"]] == [(9, 2), (5, 2), (6, 2)]

    shutil.rmtree(roots[1] / "step-00000006")
    for root in roots:
        flip(root, 9, "*.json")
    status, text = ls(*roots)
    rows = {line.split()[0]: line for line in text.splitlines()}
    assert status == 1 and "latest" in rows["5"] and "1 file missing" in rows["6"] and "damaged" in rows["9"]
    assert ls(tmp_path) == (0, f"No committed steps in {tmp_path}.\n")
    assert ls(tmp_path / "typo") == (2, f"Error: {tmp_path}/typo does not exist.\n")
