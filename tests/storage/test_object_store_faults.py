"""An S3 server that throttles, stalls and cuts connections."""

import contextlib
import re
import threading
import time

import obstore
import pytest
import torch
from object_store import s3, seaweed  # noqa: F401
from ranks import run_ranks

import shardkeep as sk
from shardkeep._storage import object_files
from shardkeep._storage.objects import LARGEST_COPY, ObjectDirectory
from shardkeep._storage.paths import directory_at

# ruff: noqa: F811, SIM118

MIB = 1 << 20


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def outcome_of(work):
    started = time.monotonic()
    try:
        return work()
    except sk.CheckpointError as error:
        return type(error), str(error), error.ranks, time.monotonic() - started


def save_rows(rank, url, timeout):
    state = {"rows": sk.Shard(torch.full((1, 3), rank), (4, 3), (rank, 0))}
    return outcome_of(lambda: sk.save(state, url, timeout=timeout))


@pytest.mark.clocked
def test_a_throttled_rank_retries_and_then_fails_all_ranks(s3):
    rule = s3.proxy.fail("503", path="rank-00002", times=3)
    run_ranks(4, save_rows, s3.url("a"), 60)
    assert rule.hits == 3 and sk.read(s3.url("a"))["rows"][:, 0].tolist() == [0, 1, 2, 3]
    s3.proxy.fail("503", method="PUT", path="rank-00002")
    for kind, message, ranks, seconds in run_ranks(4, save_rows, s3.url("b"), 3):
        assert (kind, ranks) == (sk.CheckpointError, [2]) and "503 SlowDown" in message and 2 < seconds < 15
    assert not s3.keys("b/shardkeep")


@pytest.mark.clocked
def test_a_throttled_listing_is_retried_by_one_rank_and_never_means_no_checkpoint(s3):
    url, first = s3.url("run"), s3.new_proxy()
    endpoints = [first.endpoint, s3.proxy.endpoint]
    with sk.Checkpointer(url) as ckpt:
        ckpt.save(7, {"a": 1})
    s3.proxy.requests.clear()

    def restore(rank, timeout):
        with sk.Checkpointer(url, timeout=timeout, storage_options={"endpoint": endpoints[rank > 0]}) as ckpt:
            return outcome_of(lambda: ckpt.restore({"a": 0}))

    rule = first.fail("503", method="LIST", times=3)
    assert run_ranks(4, restore, 60) == [7] * 4 and rule.hits == 3
    first.fail("503", method="LIST")
    for kind, message, *_ in run_ranks(4, restore, 3):
        assert kind is sk.CheckpointError and "Cannot list" in message and "503" in message
    assert not s3.proxy.seen("LIST")


@pytest.mark.parametrize(
    ("method", "path"), [("GET", "json"), ("GET", "safetensors"), ("LIST", "prefix=.*step-.*/.+/")]
)
def test_a_refused_read_does_not_fall_back_to_an_older_step(s3, method, path):
    with sk.Checkpointer(s3.url()) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"a": torch.ones(3) * step})
        ckpt.wait()
        s3.proxy.fail("403", method=method, path=f"(?=.*step-00000002).*{path}")
        with pytest.raises(sk.CheckpointError, match="access was denied") as caught:
            sk.Checkpointer(s3.url()).restore({"a": torch.zeros(3)})
    assert type(caught.value) is sk.CheckpointError


@pytest.mark.parametrize("fault", ["503", "cut", "lose"])
def test_every_kind_of_request_survives_a_fault(s3, fault):
    kinds = [("LIST", ""), ("PUT", "writing"), ("PUT", "partNumber=1"), ("POST", "uploadId"), ("PUT", "json")]
    kinds += [("GET", "json"), ("GET", "safetensors"), ("HEAD", ""), ("DELETE", ""), ("POST", "uploads")]
    rules = [s3.proxy.fail(fault, method=method, path=path, times=1) for method, path in kinds]
    weight = torch.arange(4 * MIB + 99, dtype=torch.int32)
    sk.save({"w": weight}, s3.url())
    sk.load(state := {"w": torch.zeros_like(weight)}, s3.url())
    assert torch.equal(state["w"], weight) and [rule.hits for rule in rules] == [1] * len(rules)
    assert len(s3.keys()) == 2


@pytest.mark.parametrize("code", ["RequestTimeout", "BadDigest", "ThrottlingException"])
def test_a_transient_400_is_retried_for_a_part_and_for_a_single_request(s3, code):
    kinds = [("PUT", "partNumber=2&"), ("POST", "uploads"), ("POST", "uploadId"), ("PUT", "json"), ("GET", "safet")]
    rules = [s3.proxy.fail(f"400 {code}", method=method, path=path, times=1) for method, path in kinds]
    weight = torch.arange(4 * MIB + 99, dtype=torch.int32)
    sk.save({"w": weight}, s3.url())
    assert torch.equal(sk.read(s3.url())["w"], weight) and [rule.hits for rule in rules] == [1] * len(rules)
    assert len(s3.keys()) == 2


def test_an_upload_starts_again_while_its_file_is_still_being_written(s3):
    rule = s3.proxy.fail("400 RequestTimeout", path="partNumber=1&", times=1)
    weight = torch.arange(44 * MIB, dtype=torch.int32)  # more than the writer takes ahead of the store
    sk.save({"w": weight}, s3.url())
    assert rule.hits == 1 and torch.equal(sk.read(s3.url())["w"], weight)


def test_copies_conversions_and_user_files_survive_a_refused_part(s3, tmp_path):
    (tmp_path / "vocab").write_bytes(contents := bytes(range(256)) * (17 * MIB // 256))
    state, files = {"w": torch.arange(4 * MIB + 99, dtype=torch.int32)}, {"vocab": tmp_path / "vocab"}
    rules = [
        s3.proxy.fail("400 BadDigest", path=f"/{name}/.*{file}.*partNumber=2&", times=1)
        for name in ("step-00000001", "converted")
        for file in ("vocab", "safetensors")
    ]
    with sk.Checkpointer(s3.url(), local_dir=tmp_path / "local", files=files) as ckpt:
        path = ckpt.save(1, state).wait().path
    sk.convert(path, s3.url("converted"), to="shardkeep")
    assert [rule.hits for rule in rules] == [1] * 4
    for name in ("step-00000001", "converted"):
        assert torch.equal(sk.read(s3.url(name))["w"], state["w"]) and sk.verify(s3.url(name)).ok
    assert [s3.get(key) == contents for key in s3.keys() if key.endswith("vocab")] == [True, True]


@pytest.mark.clocked
@pytest.mark.parametrize(
    ("fault", "path"), [("400 RequestTimeout", "partNumber=2&"), ("503", "partNumber=2&"), ("400 Throttling", "json")]
)
def test_retries_end_within_the_timeout_and_the_error_counts_them(s3, fault, path):
    rule = s3.proxy.fail(fault, method="PUT", path=path)
    kind, message, _, seconds = outcome_of(lambda: sk.save({"w": torch.zeros(4 * MIB + 9)}, s3.url(), timeout=6))
    assert kind is sk.CheckpointError and fault in message and 4 < seconds < 9
    assert f" s and {rule.hits - 1} retries;" in message and not s3.keys("shardkeep")


@pytest.mark.parametrize("path", ["partNumber=2&", "json"])
def test_any_other_400_fails_at_once_and_claims_no_retry(s3, path):
    rule = s3.proxy.fail("400 InvalidRequest", method="PUT", path=path)
    kind, message, *_ = outcome_of(lambda: sk.save({"w": torch.zeros(4 * MIB + 9)}, s3.url()))
    assert kind is sk.CheckpointError and "400 InvalidRequest" in message
    assert rule.hits == 1 and not re.search("retr|Gave up", message)


@pytest.mark.clocked
def test_a_request_that_was_sent_once_claims_no_retry(s3):
    rule = s3.proxy.fail("stall")
    with pytest.raises(sk.CheckpointError, match=r"did not answer in time. Gave up after [\d.]+ s;"):
        directory_at(s3.url(), None, 3).renew("f", b"")
    assert rule.hits == 1


@pytest.mark.clocked
def test_a_stalled_request_is_sent_again_and_an_endless_stall_is_named(s3):
    directory = directory_at(s3.url(), None, 1.5)
    s3.put("f", b"123")
    rule = s3.proxy.fail("stall", times=1)
    assert directory.read("f", 9) == b"123" and rule.hits == 1
    s3.proxy.fail("stall")
    with pytest.raises(sk.CheckpointError, match="did not answer in time"):
        directory.names()


@pytest.mark.parametrize("part", [1, 3])
def test_a_failed_upload_is_aborted(s3, part):
    s3.proxy.fail("403", method="PUT", path=f"partNumber={part}&")
    with pytest.raises(sk.CheckpointError, match="access was denied"):
        sk.save({"w": torch.zeros(9 * MIB)}, s3.url())
    eventually(lambda: not s3.keys())
    if obstore.__version__.startswith("0.11."):
        pytest.xfail("obstore 0.11, the last for Python 3.10, does not abort an upload")
    eventually(lambda: not s3.uploads())


@pytest.mark.clocked
def test_an_outage_during_an_upload_is_named(s3):
    s3.proxy.fail("503", path="safetensors", after=1)
    with pytest.raises(sk.CheckpointError, match="503"):
        sk.save({"w": torch.zeros(5 * MIB)}, s3.url(), timeout=3)
    assert not s3.keys("shardkeep")


@pytest.mark.parametrize(("threads", "most"), [("6", 160 * MIB), ("", 320 * MIB)], ids=["six parts", "default"])
def test_writes_wait_for_a_stalled_upload_and_closing_aborts_it(s3, monkeypatch, threads, most):
    monkeypatch.setenv("SHARDKEEP_IO_THREADS", threads)
    s3.proxy.fail("stall", path="partNumber")
    writer, written, piece = directory_at(s3.url()).create("f", 1 << 30), [], memoryview(bytes(4 * MIB))

    def feed():
        with contextlib.suppress(sk.CheckpointError):
            for offset in range(0, 1 << 30, len(piece)):
                writer.write(offset, piece)
                written.append(offset)

    (feeder := threading.Thread(target=feed, daemon=True)).start()
    eventually(lambda: len(s3.proxy.seen(path="partNumber")) >= 6)
    feeder.join(0.3)
    assert len(written) * len(piece) <= most and s3.uploads() == ["f"]
    threading.Timer(0.1, s3.proxy.heal).start()
    writer.close()
    feeder.join(20)
    eventually(lambda: not s3.uploads())
    assert not feeder.is_alive() and not s3.keys()


@pytest.mark.parametrize("fault", ["501", "unconditional"])
def test_a_store_with_no_create_only_put_works_with_a_warning(s3, fault, caplog):
    s3.proxy.fail(fault, method="PUT", path="writing|json", times=1 if fault == "501" else 99)
    sk.save({"a": 1}, s3.url())
    sk.save({"a": 2}, s3.url(), overwrite=True)
    assert caplog.text.count("no create-only put") == 1 and sk.read(s3.url()) == {"a": 2}
    assert not directory_at(s3.url()).publish("shardkeep-000002.json", b"{}") and sk.verify(s3.url()).ok


def test_of_two_jobs_on_one_path_the_later_commit_raises(s3, caplog):
    s3.proxy.fail("stall", method="PUT", path="json", times=1)
    slow = sk.save_async({"a": "slow"}, s3.url())
    eventually(lambda: s3.proxy.seen("PUT", "json"))
    url = s3.url()
    run_ranks(1, lambda rank: sk.save({"a": "quick"}, url))
    s3.proxy.heal()
    with pytest.raises(sk.ExistsError, match="Another job"):
        slow.wait()
    assert sk.read(url) == {"a": "quick"} and "create-only" not in caplog.text


@pytest.mark.parametrize("size", [17 * MIB, 160_000 * MIB, 160_000 * MIB + 1, 5 << 40])
def test_parts_stay_within_the_limits_of_s3(size):
    part = object_files.part_size(size)
    assert 5 * MIB <= part <= 5 << 30 and part * 10_000 >= size


def test_what_s3_cannot_hold_or_copy_is_not_sent(s3, monkeypatch):
    directory = directory_at(s3.url())
    with pytest.raises(sk.CheckpointError, match="5 TiB"):
        directory.create("f", (5 << 40) + 1)
    monkeypatch.setattr(ObjectDirectory, "size", lambda self, name: LARGEST_COPY + 1)
    assert not directory.link("g", LARGEST_COPY + 1, directory, "f") and not s3.proxy.requests


@pytest.mark.clocked
def test_a_copy_that_takes_too_long_is_not_sent_again(s3):
    s3.put("f", b"123")
    directory, rule = directory_at(s3.url(), None, 5), s3.proxy.fail("stall", method="COPY")
    assert not directory.link("g", 3, directory, "f") and rule.hits == 1
