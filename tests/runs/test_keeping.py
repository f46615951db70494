"""What a run keeps and falls back to after rollbacks, forgotten restores, other jobs and bad steps."""

import errno
import json
import os
import threading
import time

import pytest
import storage_faults as faults
import torch
from models import refusal
from object_store import s3, seaweed  # noqa: F401
from ranks import run_ranks
from runs import age, damage, fill, folder, restored, state_at, steps_in, warnings_in

import shardkeep as sk
from shardkeep._save import liveness
from shardkeep._save.sinks import DirectorySink


def test_a_job_that_forgot_to_restore_deletes_nothing_of_the_long_run(tmp_path, caplog):
    fill(tmp_path, [98000, 99000, 100000], keep_last=3)
    fill(tmp_path, [1, 2, 3, 4], keep_last=3)
    assert steps_in(tmp_path) == [2, 3, 4, 98000, 99000, 100000]
    (warning,) = warnings_in(caplog)
    assert "at step 1," in warning and "step-00100000" in warning
    assert restored(tmp_path) == (4, 4) and len(warnings_in(caplog)) == 2
    fill(tmp_path, [101000], resume=100000, keep_last=3)
    assert steps_in(tmp_path) == [99000, 100000, 101000]


def test_saving_old_steps_again_deletes_no_later_one(tmp_path):
    options = {"keep_last": 3, "keep_every": 100}
    fill(tmp_path, [100, 200, 300, 310, 320, 330], **options)
    with sk.Checkpointer(tmp_path, **options) as ckpt:
        for step in (100, 200, 300):
            ckpt.restore(state := state_at(0), step=step)
            ckpt.save(step, {"w": state["w"]})
    assert steps_in(tmp_path) == [100, 200, 300, 310, 320, 330]


@pytest.mark.parametrize("part", ["data", "manifest", "lost manifest"])
def test_the_step_of_a_rollback_outlives_the_abandoned_ones_and_is_the_fallback(tmp_path, part):
    fill(tmp_path, [700, 800, 900], keep_last=3)
    age(tmp_path, 5)
    fill(tmp_path, [750], resume=700, keep_last=3)
    assert steps_in(tmp_path) == [700, 750, 800, 900]
    damage(tmp_path, 750, part)
    assert restored(tmp_path) == (700, 700)
    fill(tmp_path, [850, 950], resume=True, keep_last=3)
    assert {700, 850, 950} == set(steps_in(tmp_path)) - {750}


def test_a_rollback_that_leaps_over_the_abandoned_steps_still_knows_them(tmp_path):
    fill(tmp_path, [700, 800, 900])
    fill(tmp_path, [1000], resume=700, keep_last=3)
    assert steps_in(tmp_path) == [700, 900, 1000]
    for _ in range(12):  # more restarts than a manifest remembers for their own sake
        fill(tmp_path, [1000], resume=True)
    damage(tmp_path, 1000)
    assert restored(tmp_path) == (700, 700)
    damage(tmp_path, 700)
    assert "not trained from: 900" in refusal(restored, tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fallback_never_leaves_bytes_of_the_damaged_step(tmp_path, ranks):
    def job(rank):
        with sk.Checkpointer(tmp_path) as ckpt:
            ckpt.save(1, state_at(1))
            ckpt.save(2, state_at(2) | {"ema": torch.full((5 << 20,), 2.0)})
        if rank == 0:
            path = max(folder(tmp_path, 2).glob("*/rank-*"), key=lambda path: path.stat().st_size)
            with path.open("r+b") as file:
                os.pwrite(file.fileno(), b"x", path.stat().st_size * 9 // 10)
        state, ckpt = state_at(0) | {"ema": torch.zeros(5 << 20)}, sk.Checkpointer(tmp_path)
        assert ckpt.restore(state, allow_missing=["ema"]) == 1 and ckpt.last_load.missing == ["ema"]
        assert not state["ema"].any() and state["w"].tolist() == [1] * 8

    run_ranks(ranks, job)


def test_a_fallback_that_would_mix_two_steps_raises(tmp_path):
    with sk.Checkpointer(tmp_path, link_unchanged=False) as ckpt:
        ckpt.save(1, state_at(1))
        for step in (2, 3):
            ckpt.save(step, state_at(step) | {"ema": torch.full((5 << 20,), 2.0)})
    for path in tmp_path.glob("step-0000000[23]/*/rank-*"):
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"x", path.stat().st_size * 9 // 10)
    with pytest.raises(sk.DamageError, match=r"would mix.*restore\(step=1\)") as raised:
        sk.Checkpointer(tmp_path).restore(state_at(0) | {"ema": torch.zeros(5 << 20)}, allow_missing="ema")
    assert raised.value.target_modified


def test_a_step_put_there_by_a_plain_save_is_the_latest(tmp_path):
    for step in (1, 2):
        fill(tmp_path, [step], resume=True)
    sk.save(state_at(50), folder(tmp_path, 50))
    assert restored(tmp_path) == (50, 50)
    fill(tmp_path, [51], resume=True, keep_last=2)
    assert steps_in(tmp_path) == [50, 51]


def denied(root, among):
    return faults.injecting(root, 0, faults.fail(errno.EACCES), among=among, lasting=True)


@pytest.mark.parametrize("bars", ["writing", "reading"])
def test_one_step_without_permission_spoils_no_other(tmp_path, caplog, bars):
    fill(tmp_path, [1, 2])
    with denied(folder(tmp_path, 1), lambda call: call.changes or bars == "reading"):
        fill(tmp_path, [3, 4, 5], resume=True, keep_last=1)
    assert steps_in(tmp_path) == [1, 5] and sk.verify(folder(tmp_path, 1)).ok
    (warning,) = warnings_in(caplog)
    assert warning.startswith("Step 1 ") and "Permission denied" in warning


def test_a_full_disk_does_not_stop_the_pruning(tmp_path):
    fill(tmp_path, [1])
    with faults.injecting(folder(tmp_path, 1), 0, faults.fail(errno.ENOSPC), among=lambda call: call.name == "create"):
        fill(tmp_path, [2], keep_last=1)
    assert os.listdir(tmp_path) == ["step-00000002"]


@pytest.mark.parametrize("by", ["pruning", "gc"])
def test_a_file_of_another_program_in_a_saves_folder_keeps_none_of_ours(tmp_path, in_process, by):
    fill(tmp_path, [1])
    (save,) = (path for path in folder(tmp_path, 1).iterdir() if path.is_dir())
    (save / ".DS_Store").write_text("finder")
    if by == "gc":
        next(folder(tmp_path, 1).glob("*.json")).unlink()
        (save / ".writing").write_text("0 elsewhere\n")
        assert json.loads(in_process("gc", tmp_path, "--stale-after", 0, "--json").stdout)["bytes"] > 4096
    fill(tmp_path, [2, 3], keep_last=1)
    assert [path.name for path in folder(tmp_path, 1).rglob("*") if path.is_file()] == [".DS_Store"]
    assert sk.Checkpointer(tmp_path).steps() == [3]


@pytest.mark.parametrize("kind", ["filesystem", "bucket"])
def test_a_save_under_way_in_another_container_is_left_alone(tmp_path, monkeypatch, request, kind):
    root = tmp_path if kind == "filesystem" else request.getfixturevalue("s3").url("run")
    monkeypatch.setattr(liveness, "own_signature", lambda: "another-container 0 1 2")
    written, go_on, write = threading.Event(), threading.Event(), DirectorySink.write

    def slow(sink, batch):
        files = write(sink, batch)
        written.set()
        assert go_on.wait(60)
        return files

    def other_job(rank):
        real = time.time
        time.time = lambda: real() + 86400
        fill(root, [1, 2], keep_last=1)

    monkeypatch.setattr(DirectorySink, "write", slow)
    with sk.Checkpointer(root) as ckpt:
        ckpt.save(7, state_at(7))
        assert written.wait(60)
        run_ranks(1, other_job)
        go_on.set()
    assert restored(root) == (7, 7)


def test_a_slow_save_renews_its_marker_and_a_dead_one_is_cleared_after_the_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "own_signature", lambda: "another-container 0 1 2")
    monkeypatch.setattr(liveness, "LEASE", 0.1)
    write = DirectorySink.write

    def slow(sink, batch):
        (marker,) = tmp_path.glob("step-00000001/*/.writing")
        os.utime(marker, (0, 0))
        deadline = time.monotonic() + 30
        while not marker.stat().st_mtime:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return write(sink, batch)

    with monkeypatch.context() as patch:
        patch.setattr(DirectorySink, "write", slow)
        fill(tmp_path, [1])
    monkeypatch.setattr(liveness, "LEASE", 300)
    dead = folder(tmp_path, 9) / ("0" * 16)
    dead.mkdir(parents=True)
    for name in (".writing", "rank-00000-0.safetensors"):
        (dead / name).write_text("0 another-container 0 1 2\n")
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(2, state_at(2)).wait()
        assert len(os.listdir(dead)) == 2
        age(dead, 300)
        ckpt.save(3, state_at(3)).wait()
        assert not dead.parent.exists()


def test_two_containers_on_one_root_lose_no_save_that_returned(tmp_path):
    def job(rank):
        liveness.own_signature = lambda: f"container-{rank} 0 1 2"
        with sk.Checkpointer(tmp_path, collective=False) as ckpt:
            for step in range(rank, 100, 2):
                ckpt.save(step, state_at(step)).wait()

    run_ranks(2, job)
    assert [sk.read(folder(tmp_path, step))["value"] for step in range(100)] == list(range(100))


def test_two_jobs_on_one_root_keep_each_others_latest_and_say_so(tmp_path, caplog):
    with sk.Checkpointer(tmp_path, keep_last=2) as high, sk.Checkpointer(tmp_path, keep_last=2) as low:
        for step in range(1, 5):
            high.save(500 + step, state_at(500 + step)).wait()
            low.save(step, state_at(step)).wait()
        high.save(505, state_at(505))
    assert steps_in(tmp_path) == [3, 4, 504, 505] and restored(tmp_path) == (505, 505)
    assert sum("Another job has saved" in warning for warning in warnings_in(caplog)) == 2


@pytest.mark.parametrize("fault", ["cut", "removed"])
def test_a_file_that_the_storage_has_not_kept_fails_the_save_and_the_old_step_stays(tmp_path, monkeypatch, fault):
    fill(tmp_path, [1])
    write = DirectorySink.write

    def losing(sink, batch):
        files = write(sink, batch)
        for path in folder(tmp_path, 2).glob("*/rank-*"):
            os.truncate(path, 100) if fault == "cut" else path.unlink()
        return files

    monkeypatch.setattr(DirectorySink, "write", losing)
    assert "did not keep what was written" in refusal(fill, tmp_path, [2], keep_last=1)
    assert restored(tmp_path) == (1, 1)


def test_a_save_takes_as_many_storage_calls_beside_2000_steps_as_beside_20(quick_folder):
    counts = []
    for count in (20, 2000):
        root = quick_folder()
        fill(root, [0])
        tree = faults.tree_of(folder(root, 0))
        for step in range(1, count):
            faults.plant(tree, folder(root, step))
        with sk.Checkpointer(root, keep_every=1) as ckpt:
            for step in range(count, count + 6):
                with faults.counting(root) as calls:
                    ckpt.save(step, state_at(step)).wait()
        counts.append(len(calls))
        assert sum(call.name in ("listdir", "scandir") for call in calls) < 25
    assert counts[1] <= counts[0] + 4
