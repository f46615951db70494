"""A Checkpointer with a local tier in front of its root."""

import contextlib
import errno
import os
import shutil
import signal
import threading
import time

import pytest
import storage_faults as faults
import torch
import torch.distributed as dist
from faults import mark, wait_for
from nodes import SMALL, data_file, failure_of, flip, part, state_of, whole
from object_store import s3, seaweed  # noqa: F401
from ranks import Died, Job, run_ranks
from soak import soak_tiers

import shardkeep as sk
from shardkeep._save import incremental
from shardkeep._save.payloads import UploadPayload


def tiered(folder, node="local", **options):
    return sk.Checkpointer(folder / "root", local_dir=folder / node, **options)


def state_at(value):
    return {"w": torch.full((8,), float(value)), "value": value}


def values_in(root):
    """Each committed step, with the value that a full read of it gives."""
    found = {}
    for step in sk.Checkpointer(root).steps():
        saved = sk.read(root / f"step-{step:08d}")
        assert saved["w"].tolist() == [saved["value"]] * 8
        found[step] = saved["value"]
    return found


def steps_in(root):
    values = values_in(root)
    assert list(values) == list(values.values())
    return list(values)


def save_and_upload(ckpt, step, state=None, **options):
    ckpt.save(step, state or state_at(step), **options).wait()
    ckpt._series.uploads.wait()


@contextlib.contextmanager
def slow_root():
    """Uploads make progress, but do not end until the block does. Gives an event that is set when one has begun."""
    entered, released, real = threading.Event(), threading.Event(), UploadPayload.plan

    def plan(payload, call, options):
        def dawdle():
            entered.set()
            while not released.wait(0.01):
                call.progress.tick()

        call.run(dawdle, "dawdling")
        return real(payload, call, options)

    UploadPayload.plan = plan
    try:
        yield entered
    finally:
        released.set()
        UploadPayload.plan = real


def full_root(folder, step):
    def among(call):
        return call.name == "pwrite" and f"step-{step:08d}" in call.path

    return faults.injecting(folder / "root", 0, faults.fail(errno.ENOSPC), among=among)


def test_each_tier_has_its_own_retention(tmp_path):
    with tiered(tmp_path, upload_every=2, keep_last=2, keep_every=5, local_keep_last=3) as ckpt:
        for step in range(1, 10):
            save_and_upload(ckpt, step)
        assert steps_in(tmp_path / "root") == [5, 6, 8]
        assert ckpt.steps() == [5, 6, 7, 8, 9]
        assert [sk.read(ckpt.path(step))["value"] for step in ckpt.steps()] == ckpt.steps()
        assert ckpt.path(8) == str(tmp_path / "root/step-00000008")
    assert steps_in(tmp_path / "root") == [5, 8, 9]
    assert steps_in(tmp_path / "local") == [7, 8, 9]
    assert [len(os.listdir(tmp_path / tier)) for tier in ("root", "local")] == [4, 4]  # with the run's record


def test_the_best_step_reaches_the_root_though_it_is_not_due(tmp_path):
    with tiered(tmp_path, upload_every=100, keep_best=1, local_keep_last=1) as ckpt, slow_root() as entered:
        for step, metric in enumerate([5, 4, 1, 3, 2, 6]):
            ckpt.save(step, state_at(step), metric=metric).wait()
            assert entered.wait(20)
        assert steps_in(tmp_path / "local") == [0, 2, 5]
    assert steps_in(tmp_path / "root") == [2, 5]


def test_saves_are_counted_over_restarts(tmp_path):
    for step in range(1, 5):
        save_and_upload(tiered(tmp_path, upload_every=3), step)
    assert steps_in(tmp_path / "root") == [3]


def test_a_slow_upload_stops_no_save_and_is_not_pruned(tmp_path):
    def rank(rank):
        ckpt = tiered(tmp_path, "ab"[rank], replicas=2, local_keep_last=1, keep_every=4, keep_last=9)
        with ckpt, slow_root() if rank == 1 else contextlib.nullcontext() as entered:
            for step in range(1, 8):
                ckpt.save(step, state_of(seed=step)).wait()
                assert rank == 0 or entered.wait(20)
            held = sorted(os.listdir(tmp_path / "ab"[rank])), list(tmp_path.glob("root/*/*.json"))
            dist.barrier()
        return held

    # The one under way, the one that the root keeps for good, and the two that were newest at the last commit.
    assert run_ranks(2, rank) == [(["shardkeep-run.json", *(f"step-0000000{n}" for n in (1, 4, 6, 7))], [])] * 2
    assert sk.Checkpointer(tmp_path / "root").steps() == [1, 4, 7]
    for step in (1, 4, 7):
        assert torch.equal(sk.read(tmp_path / f"root/step-0000000{step}")["w"], whole(SMALL, step))


@pytest.mark.clocked
def test_a_step_that_is_saved_again_during_its_upload(tmp_path):
    with tiered(tmp_path, timeout=0.5) as ckpt, slow_root() as entered:
        ckpt.save(1, state_at(10))
        assert entered.wait(20)
        again = ckpt.save(1, state_at(11))
        time.sleep(0.8)  # longer than the timeout
        assert not again.done() and values_in(tmp_path / "local") == {1: 10}
    assert values_in(tmp_path / "root") == values_in(tmp_path / "local") == {1: 11}


def test_a_failed_upload_stops_no_save_and_the_next_makes_up_for_it(tmp_path, caplog):
    with tiered(tmp_path) as ckpt, full_root(tmp_path, 1):
        save_and_upload(ckpt, 1)
        save_and_upload(ckpt, 2)
    assert "Step 1 was not copied" in caplog.text and "ENOSPC" in caplog.text
    assert sorted(os.listdir(tmp_path / "root")) == ["shardkeep-run-000001.json", "step-00000002"]


@pytest.mark.parametrize(("failing", "left"), [(2, [3]), (3, [2])], ids=["milestone", "last"])
def test_close_raises_if_the_root_lacks_a_step_that_it_should_keep(tmp_path, failing, left):
    ckpt = tiered(tmp_path, keep_every=2)
    with full_root(tmp_path, failing):
        for step in (1, 2, 3):
            save_and_upload(ckpt, step)
    assert f"Step {failing} was not copied" in failure_of(ckpt.close)[1]
    assert steps_in(tmp_path / "root") == left


def test_abort_stops_an_upload_and_the_next_job_makes_up_for_it(tmp_path):
    ckpt = tiered(tmp_path, keep_every=2, local_keep_last=1)
    save_and_upload(ckpt, 2)
    with slow_root() as entered:
        for step in (4, 5):
            ckpt.save(step, state_at(step)).wait()
        assert entered.wait(20)
        ckpt.close(abort=True)
    assert steps_in(tmp_path / "root") == [2]
    with tiered(tmp_path, keep_every=2, local_keep_last=1) as ckpt:
        assert ckpt.restore(state_at(0)) == 5
        ckpt.save(7, state_at(7))
    assert steps_in(tmp_path / "root") == [2, 4, 7]


def test_a_step_that_the_root_has_is_not_written_again(tmp_path):
    with tiered(tmp_path) as ckpt:
        ckpt.save(1, state_at(1))
    with faults.counting(tmp_path / "root/step-00000001") as calls, tiered(tmp_path, keep_every=1) as ckpt:
        ckpt.save(2, state_at(2))
    assert not [call for call in calls if call.changes] and steps_in(tmp_path / "root") == [1, 2]


def test_a_preempted_job_uploads_before_it_stops(tmp_path):
    def rank(rank):
        ckpt = tiered(tmp_path, "ab"[rank], upload_every=100, preemption=True)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        step = 0
        while not ckpt.after_step(step := step + 1, state_at(step)):
            dist.barrier()
        return step, steps_in(tmp_path / "root")

    for step, uploaded in run_ranks(2, rank):
        assert uploaded == [step]


def test_a_script_that_ends_finishes_its_uploads(tmp_path):
    def rank(rank):
        real = UploadPayload.plan

        def after_main(*args):
            threading.main_thread().join()
            return real(*args)

        UploadPayload.plan = after_main
        ckpt = tiered(tmp_path, "ab"[rank], keep_every=1)
        for step in (1, 2):
            ckpt.save(step, state_at(step))
        dist.destroy_process_group()
        threading._shutdown()  # what Python does when a script ends
        os._exit(0)

    with Job(2, rank, store_in_rank0=True) as job:
        assert job.results() == [Died(0)] * 2
    assert steps_in(tmp_path / "root") == [1, 2]


@pytest.mark.clocked
def test_a_rank_that_dies_costs_a_long_queue_no_more_than_two_timeouts(tmp_path):
    def rank(rank):
        ckpt = tiered(tmp_path, "ab"[rank], keep_every=1, timeout=1.5)
        with slow_root():
            for step in range(6):
                ckpt.save(step, state_at(step)).wait()
            dist.barrier()
            if rank == 1:
                os._exit(0)
        channel = ckpt._series.uploads._channel
        return failure_of(ckpt.close), channel.calls

    with Job(2, rank) as job:
        (_, message, ranks, _), calls = job.results()[0]
    assert "Step 5 was not copied" in message and ranks == [1] and calls == 2


def test_an_error_on_one_rank_starts_no_upload_for_the_others_to_miss(tmp_path):
    def rank(rank):
        ckpt = tiered(tmp_path, "ab"[rank], upload_every=9)
        ckpt.save(1, state_at(1)).wait()
        if rank == 0:
            with pytest.raises(ZeroDivisionError), ckpt:
                raise ZeroDivisionError
            mark(tmp_path / "left")
        wait_for(tmp_path / "left", seconds=20)

    run_ranks(2, rank)


@pytest.mark.clocked
def test_uploads_go_on_after_one_that_a_rank_missed(tmp_path):
    def rank(rank):
        with tiered(tmp_path, "ab"[rank], timeout=1.5) as ckpt:
            save_and_upload(ckpt, 1)
            if rank == 1:  # as if the save had failed on this rank alone, just after its commit
                ckpt._series.uploads._add = lambda steps: vars(ckpt._series.uploads).pop("_add")
            save_and_upload(ckpt, 2)
            dist.barrier()
            save_and_upload(ckpt, 3)

    run_ranks(2, rank)
    assert steps_in(tmp_path / "root") == [1, 3]


def test_the_tiers_may_not_be_one_directory(tmp_path):
    (tmp_path / "local").symlink_to(tmp_path / "root")
    assert "same directory" in failure_of(tiered, tmp_path)[1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Four ranks as two nodes. Step 2 is in both tiers, and step 3 on the nodes alone."""
    folder = tmp_path_factory.mktemp("tiers")
    (folder / "vocab").write_text("words")

    def rank(rank):
        ckpt = tiered(folder, "aabb"[rank], replicas=2, upload_every=2, files={"vocab": folder / "vocab"})
        for step in (1, 2, 3):
            save_and_upload(ckpt, step, state_of(seed=step))

    run_ranks(4, rank)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def restore(folder, nodes, **options):
    """The step, and for each place the writers of the files that were read there."""

    def rank(rank):
        state = state_of(dim=1, filled=False)
        with faults.counting(folder) as calls, tiered(folder, nodes[rank]) as ckpt:
            step = ckpt.restore(state, **options)
        assert torch.equal(state["w"].tensor, part(SMALL, 1, seed=step).tensor)
        read = [call.path for call in calls if call.name == "preadv" and call.path.endswith(".safetensors")]
        return step, {(os.path.relpath(path, folder).split("/")[0], int(path.split("-")[-2])) for path in read}

    steps, reads = zip(*run_ranks(len(nodes), rank), strict=True)
    assert len(set(steps)) == 1
    places = {}
    for place, writer in sorted(set().union(*reads)):
        places.setdefault(place, []).append(writer)
    return steps[0], places


def test_the_newest_step_comes_from_the_node_that_is_left(folder):
    shutil.rmtree(folder / "a")
    assert restore(folder, "abx") == (3, {"b": [0, 1, 2, 3]})


def test_with_all_nodes_replaced_the_job_resumes_from_the_root(folder):
    assert restore(folder, "xyz") == (2, {"root": [0, 1, 2, 3]})
    assert sk.verify(folder / "root/step-00000002").ok
    assert [file.read_text() for file in folder.glob("root/*/*/files/vocab")] == ["words"]


def test_each_file_comes_from_the_nearest_place(folder):
    for node, writers in {"a": (1, 2, 3), "b": (0, 3)}.items():
        for writer in writers:
            data_file(folder / node / "step-00000002", writer).unlink()
    assert restore(folder, "ab", step=2) == (2, {"a": [0], "b": [1, 2], "root": [3]})


def test_a_damaged_replica_of_a_lost_node_is_rejected_for_the_durable_copy(folder):
    shutil.rmtree(folder / "a")
    for step in (2, 3):
        flip(data_file(folder / f"b/step-0000000{step}", 0), 0.8)
    assert restore(folder, "aabb") == (2, {"b": [0, 1, 2, 3], "root": [0]})


def test_a_root_with_another_save_of_the_step_lends_no_block(tmp_path):
    ckpt = tiered(tmp_path, upload_every=2)
    for step, value in [(0, 0), (1, 10), (1, 11)]:
        save_and_upload(ckpt, step, state_at(value))
    data_file(tmp_path / "local/step-00000001", 0).unlink()
    state = state_at(-1)
    assert tiered(tmp_path).restore(state) == 1
    assert state["value"] == 10 and state["w"].tolist() == [10] * 8


def test_an_object_store_as_the_root_gets_frozen_tensors_once(tmp_path, s3):  # noqa: F811
    shape = (512, 512)

    def train(rank):
        options = {"replicas": 2, "keep_last": 1}
        with sk.Checkpointer(s3_root, local_dir=tmp_path / "ab"[rank], **options) as ckpt:
            for step in (1, 2):
                save_and_upload(ckpt, step, {"base": part(shape, 0), "head": part(SMALL, 0, seed=step)})

    def resume(rank):
        state = {"base": part(shape, 1, filled=False), "head": part(SMALL, 1, filled=False)}
        assert sk.Checkpointer(s3_root, local_dir=tmp_path / "xyz"[rank]).restore(state) == 2
        assert torch.equal(state["base"].tensor, part(shape, 1).tensor)
        assert torch.equal(state["head"].tensor, part(SMALL, 1, seed=2).tensor)

    s3_root = s3.url("run")
    run_ranks(2, train)
    assert len(s3.proxy.seen("COPY", "step-00000002")) == 2
    assert sum(request.received for request in s3.proxy.seen("PUT", "step-00000002")) < 50_000
    assert {key.split("/")[1] for key in s3.keys("run")} == {"shardkeep-run-000001.json", "step-00000002"}
    run_ranks(3, resume)


def test_links_in_an_object_store_with_no_local_tier(s3):  # noqa: F811
    base = torch.nn.Parameter(torch.rand(100_000), requires_grad=False)
    with sk.Checkpointer(s3.url("run"), keep_last=1) as ckpt:
        for step in range(3):
            base.data[-1] = step // 2
            ckpt.save(step, {"base": base}).wait()
            assert torch.equal(sk.read(ckpt.path(step))["base"], base)
    assert [len(s3.proxy.seen("COPY", f"step-0000000{step}")) for step in range(3)] == [0, 1, 0]


def test_a_crash_at_any_point_of_linking_uploading_and_pruning(tmp_path, monkeypatch):
    monkeypatch.setattr(incremental, "_WORTH_A_FILE", 1)
    live, base = tmp_path / "live", torch.nn.Parameter(torch.arange(9.0), requires_grad=False)
    live.mkdir()
    journal = faults.Journal(live)
    with journal.recording(), tiered(live, keep_last=1, local_keep_last=1) as ckpt:
        for step in (1, 2):
            ckpt.save(
                step, {"base": base, "value": step, "w": torch.full((8,), float(step), requires_grad=True)}
            ).wait()
            journal.note(f"local {step}")
            ckpt._series.uploads.wait()
            journal.note(f"root {step}")
    assert sum(label.startswith("link") and label.endswith(".safetensors") for label, _ in journal.crashes()) == 2
    found, least = {}, {"local": 0, "root": 0}
    for label, trees in journal.crashes():
        if (tier := label.split()[0]) in least:
            least[tier] = int(label.split()[1])
        for kind, tree in trees.items():
            for tier in least:
                files = tuple(item for item in tree.items() if item[0].startswith(tier))
                if files not in found:
                    found[files] = steps_in(faults.plant(dict(files), tmp_path / str(len(found))) / tier)
                assert max(found[files], default=0) >= least[tier], (label, kind, tier)
    assert least == {"local": 2, "root": 2}


def test_short_soak(tmp_path):
    assert soak_tiers(4, seed=0, scratch=tmp_path).total() == 4
