"""Filesystems that keep padding, fail at `close`, lack an operation or stall in `fsync`, and workers that fork."""

import contextlib
import errno
import fcntl
import itertools
import os
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from storage_faults import counting, fail, intercepting, tree_of
from versions import paths_in, read_version, save_version

import shardkeep as sk
from shardkeep import _progress as progress
from shardkeep._storage import mounts, posix_files
from shardkeep._storage.paths import directory_at

ROWS = 30_001  # over a MiB, so that direct I/O is used


def is_data(call):
    return "rank-" in call.path


def test_a_file_never_passes_its_size(tmp_path, monkeypatch):
    largest, fallocate = {}, mock.Mock(wraps=posix_files._libc.fallocate)
    monkeypatch.setattr(posix_files._libc, "fallocate", fallocate)

    def hook(call, proceed):
        result = proceed()
        if call.name == "pwrite" and is_data(call):
            largest[call.path] = max(largest.get(call.path, 0), os.fstat(call.args[0]).st_size)
        assert call.name != "ftruncate"
        return result

    with intercepting(tmp_path, hook):
        save_version(1, tmp_path / "ckpt", ROWS)
    ((path, size),) = largest.items()
    assert size == os.path.getsize(path) and size % 4096
    assert all(call.args[3] == size for call in fallocate.call_args_list)
    assert read_version([tmp_path / "ckpt"], ROWS) == 1


@pytest.mark.parametrize("change", [-1, 1])
def test_a_file_that_has_another_size_once_closed_fails_the_save(tmp_path, change):
    def hook(call, proceed):
        result = proceed()
        if call.name == "close" and is_data(call):
            os.truncate(call.path, os.path.getsize(call.path) + change)
        return result

    save_version(1, tmp_path / "ckpt")
    before = tree_of(tmp_path)
    with intercepting(tmp_path, hook, ["close"]), pytest.raises(sk.CheckpointError, match="filesystem kept .*URL"):
        save_version(2, tmp_path / "ckpt", overwrite=True)
    assert tree_of(tmp_path) == before


@contextlib.contextmanager
def failing_close(root, step):
    """Have close number `step` of the files that were open for writing report a full disk. Gives their paths."""
    numbers, hit = itertools.count(), []

    def hook(call, proceed):
        if call.name == "close" and fcntl.fcntl(call.args[0], fcntl.F_GETFL) & os.O_WRONLY and next(numbers) == step:
            hit.append(call.path)
            return fail(errno.ENOSPC, done=True)(call, proceed)
        return proceed()

    with intercepting(root, hook, ["close"]):
        yield hit


def error_of(work, *args, **options):
    try:
        work(*args, **options)
    except sk.CheckpointError as error:
        return str(error)
    return ""


def test_each_close_that_fails_fails_the_save_and_the_old_checkpoint_stays(tmp_path):
    save_version(1, tmp_path / "ckpt", ROWS)
    before, hits = tree_of(tmp_path), []
    for step in itertools.count():
        with failing_close(tmp_path, step) as hit:
            error = error_of(save_version, 2, tmp_path / "ckpt", ROWS, overwrite=True)
        if not hit:
            break
        assert "ENOSPC" in error and tree_of(tmp_path) == before, hit
        hits += hit
    assert not error and all(any(part in path for path in hits) for part in ("rank-", "notes/number", "-tmp-"))


@pytest.mark.parametrize("to", ["shardkeep", "dcp", "megatron", "hf"])
def test_each_close_that_fails_fails_a_conversion(tmp_path, to):
    sk.save({"model": {"w": torch.ones(100_001)}}, tmp_path / "ckpt")
    for step in itertools.count():
        with failing_close(tmp_path, step) as hit:
            error = error_of(sk.convert, tmp_path / "ckpt", tmp_path / "out", to=to)
        if not hit:
            break
        assert "ENOSPC" in error and os.listdir(tmp_path) == ["ckpt"], hit
    assert step and not error


@pytest.mark.parametrize("step", [1, 2])
def test_a_close_of_either_copy_that_fails_fails_a_replicated_save(tmp_path, step):
    paths = paths_in(tmp_path, "private")

    def job(rank):
        save_version(1, paths[rank], replicas=2)
        dist.barrier()
        with failing_close(tmp_path, step if rank else None) as hit:  # after the marker come the two data files
            return error_of(save_version, 2, paths[rank], overwrite=True, replicas=2), hit

    (error, _), (other, (hit,)) = run_ranks(2, job)
    assert "rank-" in hit and "ENOSPC" in error and "ENOSPC" in other
    assert [read_version([path]) for path in paths] == [1, 1]


def held_under(root, pid):
    links = [os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir() if each.is_symlink()]
    return [name for name in [*links, *Path(f"/proc/{pid}/maps").read_text().splitlines()] if str(root) in name]


class Pid(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return os.getpid()


@pytest.mark.parametrize(
    ("doing", "at"), [("save", "pwrite"), ("save", "create"), ("save", "fsync"), ("load", "preadv"), ("load", "open")]
)
def test_a_worker_forked_in_the_middle_keeps_no_file_open(tmp_path, doing, at):
    def job(rank):
        state, reached, forking, forked = {"w": torch.ones(1 << 20)}, *(threading.Event() for _ in range(3))
        sk.save(state, tmp_path / "old")
        os.register_at_fork(before=forking.set)

        def hook(call, proceed):
            result = proceed()
            if call.name == at and is_data(call) and not reached.is_set():
                reached.set()
                # A fork waits for an `open` that is under way, whose descriptor is not on record yet.
                assert (forking if at in ("create", "open") else forked).wait(60)
            return result

        work = {"save": lambda: sk.save(state, tmp_path / "new"), "load": lambda: sk.load(state, tmp_path / "old")}
        reports = []
        patience = mock.patch("shardkeep._storage.descriptors._LONGEST_DELAY", 60)
        with patience, intercepting(tmp_path, hook):
            thread = threading.Thread(target=lambda: reports.append(work[doing]()))
            thread.start()
            assert reached.wait(60) and held_under(tmp_path, os.getpid())
            loader = iter(torch.utils.data.DataLoader(Pid(), num_workers=1, multiprocessing_context="fork"))
            forked.set()
            thread.join()
        held = held_under(tmp_path, int(next(loader)))
        del loader
        return held, len(reports)

    assert run_ranks(1, job, init=False) == [([], 1)]
    assert all(sk.verify(path).ok for path in tmp_path.iterdir())


@pytest.mark.clocked
def test_a_stalled_open_does_not_hold_up_a_fork(tmp_path):
    def job(rank):
        os.mkfifo(tmp_path / "f")  # opening it blocks until there is a writer
        threading.Thread(target=posix_files.descriptors.open, args=(tmp_path / "f", os.O_RDONLY), daemon=True).start()
        time.sleep(0.2)
        started = time.monotonic()
        if not (child := os.fork()):
            os._exit(int(not directory_at(tmp_path).publish("g", b"1")))
        return time.monotonic() - started, os.waitpid(child, 0)[1]

    ((seconds, status),) = run_ranks(1, job, init=False)
    assert seconds < 2 and status == 0


def lacking(*names):
    return lambda call, proceed: fail(errno.ENOSYS)(call, proceed) if call.name in names else proceed()


def appending_only(call, proceed):
    if call.name == "pwrite" and call.args[2] != os.fstat(call.args[0]).st_size:
        return fail(errno.EINVAL)(call, proceed)
    return proceed()


def link_gives_eio(call, proceed):
    return fail(errno.EIO)(call, proceed) if call.name == "link" else proceed()


@pytest.fixture
def on_mount(tmp_path, monkeypatch):
    return lambda kind: monkeypatch.setattr(mounts, "mount_of", lambda path: mounts.Mount(kind, str(tmp_path)))


@pytest.mark.parametrize(
    ("kind", "behaviour", "cause"),
    [
        ("fuse", appending_only, "out of order"),
        ("fuse", lacking("link", "rename"), "link or rename"),
        ("fuse.other", link_gives_eio, "link or rename"),
        ("cifs", lacking("link", "rename"), "link or rename"),
    ],
)
def test_a_mount_that_lacks_an_operation_is_refused_before_any_data(tmp_path, on_mount, kind, behaviour, cause):
    on_mount(kind)
    refused = pytest.raises(sk.CheckpointError, match=f"{cause}.*bucket's URL")
    with intercepting(tmp_path, behaviour), counting(tmp_path) as calls, refused:
        save_version(1, tmp_path / "run/ckpt")
    assert calls and not any(map(is_data, calls)) and not os.listdir(tmp_path)


def test_a_mount_is_tried_once_and_a_full_one_is_not_refused(tmp_path, on_mount):
    def full(call, proceed):
        return fail(errno.ENOSPC)(call, proceed) if call.name == "pwrite" else proceed()

    def files_created(name):
        with intercepting(tmp_path, lacking("link")), counting(tmp_path) as calls:
            save_version(1, tmp_path / name)
        assert read_version([tmp_path / name]) == 1
        return sum(call.name == "create" for call in calls)

    local = files_created("local")
    on_mount("fuse.other")
    with intercepting(tmp_path, full), pytest.raises(sk.CheckpointError, match=r"ENOSPC\)\. Free some space"):
        save_version(1, tmp_path / "full")
    assert [files_created("first"), files_created("second")] == [local + 1, local]


@pytest.mark.parametrize("name", ["fsync", "close"])
def test_the_call_that_may_upload_is_on_record_while_it_runs(tmp_path, name):
    causes = []

    def hook(call, proceed):
        if call.name == name:
            causes.append(outer.stall_cause)
        return proceed()

    with progress.reporting_to(outer := progress.Progress()), progress.reporting_to(progress.Progress()):
        writer = directory_at(tmp_path).create("f", 0)
        with intercepting(tmp_path, hook, ["close"]):
            writer.finish()
    assert len(causes) == 1 and f"The {name} of {tmp_path}/f" in causes[0]
    assert outer.stall_cause == "Is the storage stalled?"


@pytest.mark.clocked
def test_the_error_names_an_fsync_that_outlasts_the_timeout(tmp_path):
    failed = threading.Event()

    def hook(call, proceed):
        if call.name == "fsync" and is_data(call):
            failed.wait(30)
        return proceed()

    with intercepting(tmp_path, hook):
        error = error_of(sk.save, {"w": torch.ones(3)}, tmp_path / "ckpt", timeout=1)
        failed.set()
    assert all(part in error for part in ("No progress in 1 s", "fsync of", "gcsfuse", "longer timeout", "URL")), error


def test_a_forked_worker_does_not_wait_for_storage_to_let_go_of_a_file(tmp_path):
    def job(rank):
        posix_files.descriptors.open(str(tmp_path / "f"), posix_files.descriptors.CREATE)
        with mock.patch("os.dup2", lambda *_, **__: threading.Event().wait()):  # as FUSE's flush on a frozen mount
            if not (child := os.fork()):
                os._exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert run_ranks(1, job, init=False) == [7]


@pytest.mark.clocked
def test_a_mount_that_hangs_does_not_hold_up_calls_on_another(tmp_path, monkeypatch):
    state, thawed, mount_of = {"w": torch.ones(ROWS * 10)}, threading.Event(), mounts.mount_of
    sk.save(state, tmp_path / "frozen")
    monkeypatch.setattr(mounts, "mount_of", lambda path: ("frozen/" in path and thawed.wait(30), mount_of(path))[1])
    try:
        assert "No progress" in error_of(sk.load, state, tmp_path / "frozen", timeout=1)
        sk.save(state, tmp_path / "sound", timeout=5)
        sk.load(state, tmp_path / "sound", timeout=5)
    finally:
        thawed.set()
