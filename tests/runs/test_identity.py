"""A local tier belongs to one root, and the order of a run's steps needs no clock."""

import errno
import re
import shutil
import time

import pytest
import storage_faults as faults
import torch
from folders import TESTS
from golden.make_run import Training
from models import refusal
from nodes import SMALL, state_of, whole
from object_store import s3, seaweed  # noqa: F401
from ranks import run_ranks
from runs import fill, folder, restored, state_at, steps_in, warnings_in

import shardkeep as sk


def killed(root, steps, **options):
    """A job whose last steps are in the local tier alone."""
    ckpt = sk.Checkpointer(root, **{"upload_every": 1000} | options)
    ckpt.restore(state_at(0))
    for step in steps:
        ckpt.save(step, state_at(step)).wait()
        ckpt._series.uploads.wait()
    ckpt.close(abort=True)


@pytest.mark.parametrize("kind", ["filesystem", "bucket"])
def test_two_runs_share_a_local_dir_and_never_touch_each_others_steps(tmp_path, caplog, request, kind):
    a, b = (tmp_path / name if kind == "filesystem" else request.getfixturevalue("s3").url(name) for name in "ab")
    local = {"local_dir": tmp_path / "local"}
    killed(a, [9000, 9100], **local)
    assert restored(b, **local) == (None, -1)
    fill(b, [10, 9100, 9101], plus=1, keep_every=10, **local)
    assert f"another run, whose root was {a}" in warnings_in(caplog)[0]
    assert restored(a, **local) == (9100, 9100) and restored(b, **local) == (9101, 9102)
    assert sk.Checkpointer(a, **local).steps() == [9000, 9100] and sk.Checkpointer(b).steps() == [10, 9100, 9101]
    killed(b, [9102], **local)
    fill(a, [9200], resume=True, **local)
    assert sk.read(sk.Checkpointer(b, **local).path(9102))["value"] == 9102
    assert sk.Checkpointer(a).steps() == [9200]


def test_runs_that_start_together_on_one_local_dir_each_get_their_own(tmp_path):
    def job(rank):
        options = {"local_dir": tmp_path / "local", "collective": False}
        killed(tmp_path / str(rank), [10, 20 + rank], **options)
        torch.distributed.barrier()
        return sk.Checkpointer(tmp_path / str(rank), **options).steps()

    assert run_ranks(4, job) == [[10, 20 + rank] for rank in range(4)]


def test_a_root_that_was_emptied_neither_resumes_the_old_run_nor_starts_beside_it(tmp_path):
    root, local = tmp_path / "root", {"local_dir": tmp_path / "local"}
    fill(root, [1, 2], **local)
    for path in root.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    message = refusal(restored, root, **local)
    shutil.copy(*re.search(r"To resume that run, copy (\S+) to (\S+)\. ", message).groups())
    assert restored(root, **local) == (2, 2)
    shutil.rmtree(root)
    for step in (1, 2):
        shutil.rmtree(folder(tmp_path / "local", step))
    assert restored(root, **local) == (None, -1)


def test_a_root_that_was_moved_keeps_its_local_tier_and_a_copy_does_not_share_it(tmp_path):
    local = {"local_dir": tmp_path / "local"}
    killed(tmp_path / "root", [1, 2, 3], upload_every=2, **local)
    shutil.copytree(tmp_path / "root", tmp_path / "fork")
    assert restored(tmp_path / "fork", **local) == (2, 2)
    fill(tmp_path / "fork", [4, 5, 6], resume=True, **local)
    (tmp_path / "link").symlink_to(tmp_path / "root")
    assert restored(tmp_path / "link", **local) == (3, 3)
    (tmp_path / "root").rename(tmp_path / "moved")
    assert restored(tmp_path / "moved", **local) == (3, 3)


@pytest.mark.parametrize("uploaded", [[], [1]])
def test_a_run_of_the_first_release_resumes_with_both_tiers(tmp_path, uploaded):
    root, local = tmp_path / "root", shutil.copytree(TESTS / "golden/v1-run", tmp_path / "local")
    for step in uploaded:
        shutil.copytree(folder(local, step), folder(root, step))
    for expected in (3, 4):
        training, ckpt = Training(), sk.Checkpointer(root, local_dir=local, upload_every=100, keep_every=2)
        assert ckpt.restore(training.state) == expected
        ckpt.save(expected + 1, training.state).wait()
        ckpt._series.uploads.wait()
        ckpt.close(abort=True)
    assert steps_in(root) == [2, 4] and steps_in(local)[-2:] == [4, 5] and sk.verify(folder(root, 2)).ok


def test_a_root_that_is_down_at_the_first_save_stops_no_local_save(tmp_path, caplog):
    root, local = tmp_path / "root", {"local_dir": tmp_path / "local"}
    fill(root, [1], **local)
    ckpt = sk.Checkpointer(root, upload_every=100, **local)
    with faults.injecting(root, 0, faults.fail(errno.EIO), lasting=True):
        ckpt.save(2, state_at(2)).wait()
    ckpt.close(abort=True)
    assert "root cannot be used now" in caplog.text and restored(root, **local) == (2, 2)


@pytest.mark.parametrize("resume", [False, True])
def test_steps_stamped_in_the_future_do_not_outrank_later_ones(tmp_path, monkeypatch, resume):
    root, real = tmp_path / "root", time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real() + 3600)
        fill(root, [1, 2], local_dir=tmp_path / "old", keep_last=1)
        patch.setattr(time, "time", lambda: real() + 7200)
        killed(root, [4], local_dir=tmp_path / "old")
    fill(root, [3, 4, 5], resume=resume, local_dir=tmp_path / "fresh", keep_last=1)
    assert steps_in(root) == [5] and restored(root, local_dir=tmp_path / "old") == (5, 5)


@pytest.mark.parametrize("private_root", [False, True])
@pytest.mark.parametrize("nodes", ["ab", "aabbc"])
def test_a_step_to_keep_is_uploaded_by_a_job_of_another_size(tmp_path, nodes, private_root):
    def tiered(node, **options):
        return sk.Checkpointer(tmp_path / f"root-{node * private_root}", local_dir=tmp_path / node, **options)

    def first(rank):
        ckpt = tiered("aab"[rank], upload_every=100)
        ckpt.save(100, state_of(seed=1) | {"own": sk.PerRank(rank)}).wait()
        ckpt.close(abort=True)

    def second(rank):
        with tiered(nodes[rank], keep_every=100) as ckpt:
            assert ckpt.restore(state_of(filled=False)) == 100
            ckpt.save(101, state_of(seed=2))

    run_ranks(3, first)
    run_ranks(len(nodes), second)
    copies = list(tmp_path.glob("root-*/step-00000100"))
    saved = sk.read(copies)
    assert torch.equal(saved["w"], whole(SMALL, 1)) and saved["own"] == [0, 1, 2] and sk.verify(copies).ok
