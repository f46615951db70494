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
from runs import damage, fill, folder, restored, state_at, steps_in, warnings_in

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


@pytest.mark.parametrize("node", ["local", "another"])
def test_a_copy_of_a_root_takes_no_later_step_of_an_original_that_is_gone(tmp_path, node):
    a, b, local = tmp_path / "a", tmp_path / "b", {"local_dir": tmp_path / "local"}
    fill(a, [100], **local)
    shutil.copytree(a, b)
    fill(b, [120], resume=True, local_dir=tmp_path / node)
    fill(a, [200], resume=True, **local)
    killed(a, [300], **local)
    shutil.rmtree(a)
    assert restored(b, **local) == (120, 120)


def test_a_copy_of_a_root_that_was_once_moved_has_its_own_local_steps(tmp_path):
    a, b, local = tmp_path / "a", tmp_path / "b", {"local_dir": tmp_path / "local"}
    fill(tmp_path / "first", [100], **local)
    (tmp_path / "first").rename(a)
    fill(a, [110], resume=True, **local)
    shutil.copytree(a, b)
    killed(b, [120, 130], **local)
    assert restored(a, **local) == (110, 110) and restored(b, **local) == (130, 130)


def test_an_upgraded_run_takes_no_other_steps_that_have_no_record(tmp_path):
    root, own = tmp_path / "root", shutil.copytree(TESTS / "golden/v1-run", tmp_path / "own")
    with sk.Checkpointer(root, local_dir=own) as ckpt:
        ckpt.save(ckpt.restore(Training().state) + 1, state_at(4))
    sk.save(state_at(1000), folder(tmp_path / "other", 1000))
    fill(root, [5, 6, 1001], resume=True, keep_every=1000, local_dir=tmp_path / "other")
    assert 1000 not in steps_in(root) and steps_in(tmp_path / "other") == [1000]
    same = shutil.copytree(TESTS / "golden/v1-run", tmp_path / "same")
    assert sk.Checkpointer(root, local_dir=same).steps() == sorted({*steps_in(root), *steps_in(same)})


@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_root_that_is_given_as_local_dir_loses_nothing(tmp_path, is_swapped):
    old, new = tmp_path / "old", tmp_path / "new"
    fill(old, [1, 2, 3, 4], local_dir=new if is_swapped else None)
    assert "is the root of a run" in refusal(restored, new, local_dir=old)
    fill(new, [5, 6, 7], local_dir=old)
    assert steps_in(old) == [1, 2, 3, 4]


def test_a_damaged_record_stops_only_a_run_that_it_may_belong_to(tmp_path):
    a, b, local = tmp_path / "a", tmp_path / "b", {"local_dir": tmp_path / "local"}
    fill(a, [10], **local)
    killed(b, [9000], **local)
    (tmp_path / "local/shardkeep-run.json").write_text("")
    assert restored(b, **local) == (9000, 9000) and "choose another local_dir" in refusal(restored, a, **local)


def test_a_root_that_has_lost_its_record_does_not_pass_over_newer_local_steps(tmp_path):
    root, local = tmp_path / "root", {"local_dir": tmp_path / "local"}
    fill(root, [100], **local)
    killed(root, [200], **local)
    next(root.glob("*.json")).unlink()
    shutil.copy(*re.search(r"copy (\S+) to (\S+)\. ", refusal(restored, root, **local)).groups())
    assert restored(root, **local) == (200, 200)


def test_uploading_abandoned_steps_does_not_prune_the_step_of_the_rollback(tmp_path):
    root, options = tmp_path / "root", {"local_dir": tmp_path / "local", "keep_last": 2}
    fill(root, [650, 750], **options)
    killed(root, [800, 900], **options)
    fill(root, [760], resume=750, keep_every=100, **options)
    assert steps_in(root) == [750, 760, 800, 900]


def test_a_step_that_is_asked_for_never_falls_back_to_the_save_that_it_replaced(tmp_path):
    root, local = tmp_path / "root", {"local_dir": tmp_path / "local"}
    fill(root, [800], plus=1, **local)
    killed(root, [800], **local)
    damage(tmp_path / "local", 800)
    with pytest.raises(sk.DamageError):
        sk.Checkpointer(root, **local).restore(state_at(0), step=800)


def test_a_step_that_is_converted_to_another_number_is_the_latest(tmp_path):
    fill(tmp_path, [100])
    fill(tmp_path, [200], resume=True)
    sk.convert(folder(tmp_path, 100), folder(tmp_path, 300), to="shardkeep")
    assert restored(tmp_path) == (300, 100)
