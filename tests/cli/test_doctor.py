"""`shardkeep doctor`: what it finds on sound and faulty storage and clusters, and that it leaves nothing."""

import errno
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
from mounts import mounted
from object_store import s3, seaweed  # noqa: F401
from ranks import Job, run_ranks
from storage_faults import fail, injecting, intercepting, tree_of

import shardkeep as sk
from shardkeep._tools.doctor import cluster, examination, round_trip
from shardkeep._tools.doctor.examination import examine

# ruff: noqa: F811

ON_FILES = {"versions", "open files", "sharing", "storage", "direct I/O", "rename", "links", "create-only"}
ON_FILES |= {"round trip", "network", "pinning"}


@pytest.fixture(autouse=True)
def small_and_patient(monkeypatch):
    make_small_and_patient(monkeypatch.setattr)


def make_small_and_patient(set_value=setattr):
    set_value(round_trip, "_SIZES", (1 << 20,))
    set_value(examination, "TIMEOUT", 60.0)
    set_value(examination, "_DEADLINE", 120.0)


def by_check(report):
    assert all(bool(finding.advice) == (finding.status != "ok") for finding in report.findings)
    return {finding.check: finding for finding in report.findings}


def failed(report):
    failures = {check: finding.found for check, finding in by_check(report).items() if finding.status == "fail"}
    assert report.ok == (not failures)
    return failures


def test_it_reports_as_json_and_removes_the_directories_that_it_made(tmp_path, in_process):
    done = in_process("doctor", tmp_path / "a/b", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr, report["ok"], report["world_size"]) == (0, "", True, 1)
    assert {finding["check"] for finding in report["findings"]} == ON_FILES
    assert report["round_trip"]["bytes"] == 1 << 20 and not os.listdir(tmp_path)


def test_it_leaves_a_checkpoint_and_an_empty_directory_as_they_were(tmp_path, in_process):
    sk.save({"w": torch.ones(3)}, tmp_path / "ckpt")
    (tmp_path / "empty").mkdir()
    before = tree_of(tmp_path)
    for name in ("ckpt", "empty"):
        done = in_process("doctor", tmp_path / name)
        assert done.returncode == 0 and "MiB/s" in done.stdout and "OK: Checkpoints work" in done.stdout
    assert tree_of(tmp_path) == before


def test_a_path_where_nothing_can_be_made_is_an_error(tmp_path, in_process):
    (tmp_path / "file").touch()
    done = in_process("doctor", tmp_path / "file/below", "--json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and "file/below" in done.stderr


@pytest.mark.parametrize(("quick", "size"), [(0, 1 << 20), (600, 2 << 20)])
def test_the_round_trip_grows_only_on_quick_storage(tmp_path, monkeypatch, quick, size):
    monkeypatch.setattr(round_trip, "_SIZES", (1 << 20, 2 << 20))
    monkeypatch.setattr(round_trip, "_QUICK", quick)
    assert examine(tmp_path).round_trip.bytes == size


def test_missing_abilities_are_notes(tmp_path):
    def hook(call, proceed):
        is_direct = call.name == "open" and isinstance(call.args[1], int) and call.args[1] & os.O_DIRECT
        return fail(errno.ENOTSUP)(call, proceed) if is_direct or call.name in ("link", "replace") else proceed()

    with intercepting(tmp_path, hook):
        report = examine(tmp_path)
    assert report.ok and not os.listdir(tmp_path)
    assert {by_check(report)[check].status for check in ("direct I/O", "links", "rename", "create-only")} == {"note"}


def test_storage_that_changes_bytes_fails_the_round_trip(tmp_path, in_process):
    def spoil(call, proceed):
        data = call.args[1]
        data[len(data) // 2] ^= 1
        return proceed()

    def is_block(call):
        return call.name == "pwrite" and "rank-" in call.path and len(call.args[1]) > 1 << 19

    with injecting(tmp_path, 0, spoil, among=is_block):
        done = in_process("doctor", tmp_path)
    assert done.returncode == 1 and "damaged" in done.stdout and "FAILED: 1 check" in done.stdout
    assert not os.listdir(tmp_path)


def test_a_disk_that_is_full_from_any_write_on_fails_one_check_and_nothing_stays(tmp_path):
    checks = set()
    for step in itertools.count():
        with injecting(tmp_path, step, fail(errno.ENOSPC), among=lambda c: c.name == "pwrite", lasting=True) as hit:
            failures = failed(examine(tmp_path / "a/b"))
        assert ["ENOSPC" in found for found in failures.values()] == [True] * bool(hit) and not os.listdir(tmp_path)
        checks.update(failures)
        if not hit:
            break
    assert checks == {"storage", "round trip"}


def test_ctrl_c_leaves_nothing(tmp_path):
    def job(rank):
        def interrupt(call, proceed):
            os.kill(os.getpid(), signal.SIGINT)
            return proceed()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with (
            injecting(tmp_path, 0, interrupt, among=lambda call: "rank-" in call.path),
            pytest.raises(KeyboardInterrupt),
        ):
            examine(tmp_path / "a/b")

    run_ranks(1, job, init=False)
    assert not os.listdir(tmp_path)


@pytest.mark.clocked
@pytest.mark.parametrize(("timeout", "deadline", "cause"), [(1, 60, "No progress"), (3, 1, "did not end within")])
def test_storage_that_freezes_is_reported_on_time(tmp_path, monkeypatch, timeout, deadline, cause):
    monkeypatch.setattr(examination, "TIMEOUT", timeout)
    monkeypatch.setattr(examination, "_DEADLINE", deadline)
    frozen, thawed = threading.Event(), threading.Event()

    def hook(call, proceed):
        assert threading.current_thread() is not threading.main_thread()
        if call.name == "pwrite" or frozen.is_set():
            frozen.set()
            thawed.wait(30)
            return fail(errno.EIO)(call, proceed)
        return proceed()

    started = time.monotonic()
    with intercepting(tmp_path, hook):
        failures = failed(examine(tmp_path))
        thawed.set()
    assert cause in failures["storage"] and "No progress" in failures["clean-up"]
    assert time.monotonic() - started < timeout + 5


@pytest.mark.parametrize("can_pin", [True, False])
def test_pinning_with_a_stand_in_for_cuda(monkeypatch, can_pin):
    cuda = mock.MagicMock(**{"device_count.return_value": 2, "get_device_name.return_value": "H100"})
    cuda.cudart().cudaHostRegister.return_value = int(not can_pin)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "empty", mock.Mock())
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert cluster._try_pinning().status == ("ok" if can_pin else "note")
    assert cuda.cudart().cudaHostUnregister.call_count == can_pin
    cuda.device.assert_called_with(torch.device("cuda", 1))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pinning_on_a_gpu(tmp_path):
    assert by_check(examine(tmp_path))["pinning"].status == "ok"


def examined_by(paths, prepare=lambda rank: None):
    def job(rank):
        make_small_and_patient()
        prepare(rank)
        return examine(paths[rank])

    return run_ranks(len(paths), job)[0]


@pytest.mark.parametrize(("nodes", "sharing"), [("aaa", "All ranks share"), ("aab", "2 private directories")])
def test_ranks_find_out_what_they_share(tmp_path, nodes, sharing):
    report = examined_by([tmp_path / node / "run" for node in nodes])
    assert not failed(report) and sharing in by_check(report)["sharing"].found
    assert by_check(report)["network"].status == "ok" and report.round_trip.bytes == 3 << 20
    assert len(report.findings) == len(ON_FILES) and not os.listdir(tmp_path)


def test_the_rank_that_differs_is_named(tmp_path):
    def prepare(rank):
        if rank:
            cluster.__version__ = "0.0.1"
            os.environ["GLOO_SOCKET_IFNAME"] = "no-such-if"
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    report = examined_by([tmp_path] * 2, prepare)
    findings, failures = by_check(report), failed(report)
    assert (findings["versions"].status, findings["versions"].ranks) == ("note", (1,))
    assert findings["open files"].ranks == (1,) and "ulimit -n" in findings["open files"].advice
    assert set(failures) == {"open files", "network"} and "GLOO_SOCKET_IFNAME" in failures["network"]
    assert not os.listdir(tmp_path)


@pytest.mark.clocked
def test_the_others_report_and_clear_up_after_a_rank_that_dies(tmp_path):
    def job(rank):
        make_small_and_patient()
        examination.TIMEOUT = 2.0
        if rank:
            cluster.network = lambda call: os._exit(1)
        return examine(tmp_path / "run")

    with Job(2, job, deadline=40) as ranks:
        assert "Rank 1" in failed(ranks.results()[0])["network"] and not os.listdir(tmp_path)


@pytest.mark.clocked
def test_under_torchrun_rank_0_prints_one_report(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "shardkeep", "doctor", "a/b", "--json"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(torchrun, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            report = json.loads(process.communicate(timeout=120)[0])
        finally:
            process.terminate()  # torchrun then ends its ranks
    assert (process.returncode, report["ok"], report["world_size"]) == (0, True, 2), report
    assert not os.listdir(tmp_path)


def test_a_bucket(s3):
    report = examined_by([s3.url("a/b")] * 2)
    statuses = {check: finding.status for check, finding in by_check(report).items()}
    assert statuses == dict.fromkeys(ON_FILES - {"direct I/O", "rename"}, "ok") | {"pinning": statuses["pinning"]}
    assert not s3.keys() and not s3.uploads()


def test_a_bucket_with_no_create_only_put_and_one_that_refuses_writes(s3):
    s3.proxy.fail("unconditional", method="PUT")
    report = examine(s3.url("run"))
    assert report.ok and by_check(report)["create-only"].status == "note"
    s3.proxy.heal()
    s3.proxy.fail("403", method="PUT")
    assert list(failed(examine(s3.url("run")))) == ["storage"] and not s3.keys()


def test_s3fs_works_with_notes(s3, tmp_path):
    with mounted("s3fs", s3, tmp_path) as point:
        report = examined_by([point / "a/b"] * 2)
        findings = by_check(report)
        assert not failed(report) and "fuse.s3fs" in findings["storage"].found and not os.listdir(point)
        assert [findings[check].status for check in ("sharing", "links", "create-only")] == ["ok", "note", "note"]
    assert not s3.keys()


def test_rclone_fails_with_what_to_use(s3, tmp_path):
    with mounted("rclone-writes", s3, tmp_path) as point:
        assert "bucket's URL" in failed(examine(point / "a/b"))["storage"] and not os.listdir(point)


def test_a_rank_may_start_long_after_the_others(tmp_path):
    def job(rank):
        examination.TIMEOUT = 4
        time.sleep(6 * rank)
        return examine(tmp_path).ok

    assert run_ranks(2, job) == [True, True]
