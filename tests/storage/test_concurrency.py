"""The number of requests in flight follows the cores, the latency and the user's setting."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from folders import ROOT
from nodes import data_file
from object_store import s3, seaweed  # noqa: F401
from storage_faults import intercepting

import shardkeep as sk
from shardkeep._storage import concurrency
from shardkeep._storage.paths import directory_at
from shardkeep._tools.copy import gather

SETTING, MIB, FILES = "SHARDKEEP_IO_THREADS", 1 << 20, 12


@pytest.mark.parametrize(
    ("cores", "ranks", "latency", "threads"),
    [(2, 2, 0, 4), (48, 8, 0, 6), (256, 8, 0, 8), (2, 2, 0.03, 26), (256, 1, 5, 32)],
)
def test_threads_grow_with_cores_and_latency(monkeypatch, cores, ranks, latency, threads):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert concurrency.for_storage(latency) == threads


@pytest.mark.parametrize("count", [1, 11])
def test_the_setting_is_the_number_of_threads_that_write_and_read(tmp_path, monkeypatch, count):
    monkeypatch.setenv(SETTING, f" {count} ")
    state = {"w": torch.arange(12 * MIB, dtype=torch.int32)}
    target = {"w": torch.zeros(12 * MIB, dtype=torch.int64)}  # a cast, so that each request is one read
    for name, work in (
        ("pwrite", lambda: sk.save(state, tmp_path / "a")),
        ("preadv", lambda: sk.load(target, tmp_path / "a")),
    ):
        threads, together = set(), threading.Barrier(count)

        def hook(call, proceed, name=name, threads=threads, together=together):
            size = call.name == name and len(call.args[1] if name == "pwrite" else call.args[1][0])
            if size > MIB and threading.get_ident() not in threads:
                threads.add(threading.get_ident())
                together.wait(30)
            return proceed()

        with intercepting(tmp_path, hook):
            work()
        assert len(threads) == count
    assert torch.equal(target["w"], state["w"].long())


@pytest.mark.parametrize("text", ["0", "-1", "257", "4.0", "many", pytest.param("9" * 5000, id="long")])
def test_a_bad_setting_is_named_and_nothing_is_lost(tmp_path, monkeypatch, text):
    sk.save({"w": torch.ones(3)}, tmp_path / "a")
    monkeypatch.setenv(SETTING, text)
    target = {"w": torch.zeros(3)}
    for work in (lambda: sk.save(target, tmp_path / "a", overwrite=True), lambda: sk.load(target, tmp_path / "a")):
        with pytest.raises(sk.CheckpointError, match=f"{SETTING} must be a whole number from 1 to 256"):
            work()
    monkeypatch.delenv(SETTING)
    assert sk.read(tmp_path / "a")["w"].tolist() == [1, 1, 1]


def most_in_flight(s3, work, expected, **which):  # noqa: F811
    """Hold up the requests that match, until `expected` have come and no more follow. Gives how many did."""
    rule = s3.proxy.fail("stall", **which)
    with ThreadPoolExecutor(1) as pool:
        result, deadline = pool.submit(work), time.monotonic() + 30
        while rule.hits < expected and time.monotonic() < deadline and not result.done():
            time.sleep(0.01)
        time.sleep(0.3)
        count = rule.hits
        s3.proxy.heal()
        result.result()
    return count


@pytest.fixture
def many_files(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from harness.threads import ThreadJob, save

    def work(channel):
        save(
            channel,
            {"w": sk.Shard(torch.full((2,), channel.rank), (2 * FILES,), (2 * channel.rank,))},
            tmp_path / "many",
        )

    ThreadJob(FILES).run(work)
    return tmp_path / "many"


def test_the_headers_of_many_files_are_read_together(s3, many_files):  # noqa: F811
    gather(many_files, s3.url("ckpt"))
    target = {"w": torch.zeros(2 * FILES, dtype=torch.int64)}
    assert most_in_flight(s3, lambda: sk.load(target, s3.url("ckpt")), FILES, method="GET", path="rank-") == FILES
    assert target["w"].tolist() == [at // 2 for at in range(2 * FILES)]


def test_the_headers_of_hugging_face_shards_are_read_together(s3):  # noqa: F811
    names = {f"w{number}": f"part-{number}.safetensors" for number in range(FILES)}
    for number, (key, name) in enumerate(names.items()):
        s3.put(f"hf/{name}", safetensors.torch.save({key: torch.tensor([number])}))
    s3.put("hf/model.safetensors.index.json", repr({"weight_map": names}).replace("'", '"').encode())
    target = {key: torch.tensor([-1]) for key in names}
    assert most_in_flight(s3, lambda: sk.load(target, s3.url("hf")), FILES, method="GET", path="part-") == FILES
    assert [int(tensor) for tensor in target.values()] == list(range(FILES))


def test_small_files_are_copied_together(s3, many_files, monkeypatch):  # noqa: F811
    monkeypatch.setenv(SETTING, "5")
    assert most_in_flight(s3, lambda: gather(many_files, s3.url("ckpt")), 5, method="PUT", path="rank-") == 5
    for rank in range(FILES):
        file = data_file(many_files, rank)
        assert s3.get(f"ckpt/{file.relative_to(many_files)}") == file.read_bytes()
    assert sk.verify(s3.url("ckpt")).ok


def test_the_setting_is_the_number_of_parts_in_flight(s3, monkeypatch):  # noqa: F811
    monkeypatch.setenv(SETTING, "3")
    state = {"w": torch.ones(70 * MIB, dtype=torch.uint8)}
    assert most_in_flight(s3, lambda: sk.save(state, s3.url("ckpt")), 3, method="PUT", path="partNumber") == 3


def test_the_latency_is_that_of_a_request_and_not_of_a_listings_last_page(s3, monkeypatch):  # noqa: F811
    s3.put("ckpt/folder/file", b"1")
    admit = s3.proxy._admit
    monkeypatch.setattr(s3.proxy, "_admit", lambda request: (time.sleep(0.1), admit(request))[1])
    directory = directory_at(s3.url("ckpt"))
    assert directory.sizes(["absent", "folder/file"]) == {"folder/file": 1}
    assert directory.latency >= 0.1
