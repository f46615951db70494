"""Loads that read straight into the tensors: they give the saved bits, say what they touched, and stop if they fail."""

import os
import random
import shutil
import threading
from itertools import pairwise

import pytest
import safetensors.torch
import torch
from nodes import data_file, evict, failure_of, flip
from ranks import run_ranks
from storage_faults import intercepting

import shardkeep as sk
from shardkeep._storage import buffers
from shardkeep._storage.page_cache import PageCache

MIB = 1 << 20
SAVED = torch.arange(1, 3 * MIB + 12, dtype=torch.int32)  # 12 MiB and a part of a block


def warm(root):
    for path in filter(os.path.isfile, root.rglob("*")):
        path.read_bytes()


@pytest.fixture(params=["cold", "warm", "patchy", "memory"])
def place(request, tmp_path, quick_folder):
    """A folder, and a function that puts the page cache in the state that the parameter names."""
    cache = request.param
    root = quick_folder() if cache == "memory" else tmp_path

    def prepare():
        evict(root)
        if cache != "cold":
            warm(root)
        for path in root.rglob("*.safetensors") if cache == "patchy" else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 6 * MIB, 2 * MIB, os.POSIX_FADV_DONTNEED)

    yield root, prepare
    shutil.rmtree(root)


def reads_into(tensor, root, work):
    """The bytes that `work()` has the kernel put straight into the tensor."""
    counts = []

    def hook(call, proceed):
        result = proceed()
        if call.name == "preadv" and 0 <= buffers.address_of(call.args[1][0]) - tensor.data_ptr() < tensor.nbytes:
            counts.append(result)
        return result

    with intercepting(root, hook):
        work()
    return sum(counts)


@pytest.mark.parametrize("rows", [slice(None), slice(MIB, None)], ids=["whole", "rows"])
@pytest.mark.parametrize("path", ["ckpt", "model.safetensors"])
def test_bytes_in_memory_are_copied_once(quick_folder, path, rows):
    root = quick_folder()
    if os.stat(root).st_dev != os.stat("/dev/shm").st_dev:
        pytest.skip("needs room in /dev/shm")
    sk.save({"w": SAVED}, root / "ckpt")
    safetensors.torch.save_file({"w": SAVED}, root / "model.safetensors")
    target = torch.zeros_like(SAVED[rows])
    state = {"w": sk.Shard(target, SAVED.shape, (rows.start or 0,))}
    assert reads_into(target, root, lambda: sk.load(state, root / path)) >= target.nbytes - 64
    assert torch.equal(target, SAVED[rows])


@pytest.mark.parametrize("seed", range(4))
def test_any_rows_load_from_any_rows_and_nothing_around_them_changes(place, seed):
    (root, prepare), rng = place, random.Random(seed)
    whole = torch.randint(1, 1 << 30, (3072, 1024), dtype=torch.int32, generator=torch.Generator().manual_seed(seed))

    def cuts():
        """256 rows are a block."""
        inner = {256 * rng.randrange(1, 12) + rng.choice([0, 0, 0, 1, -7]) for _ in range(rng.randrange(4))}
        return list(pairwise([0, *sorted(inner), 3072]))

    sk.save({"w": sk.Parts([sk.Shard(whole[a:b], whole.shape, (a, 0)) for a, b in cuts()])}, root / "ckpt")
    safetensors.torch.save_file({"odd": torch.ones(3, dtype=torch.int8), "w": whole}, root / "model.safetensors")
    torch.save({"w": whole}, root / "state.pt")
    for name in "ckpt", "model.safetensors", "state.pt":
        for start, stop in cuts():
            memory, expected = torch.zeros_like(whole), torch.zeros_like(whole)
            expected[start:stop] = whole[start:stop]
            prepare()
            sk.load({"w": sk.Shard(memory[start:stop], whole.shape, (start, 0))}, root / name, extra="ignore")
            assert torch.equal(memory, expected), (name, start, stop)


@pytest.mark.parametrize("where", [0.01, 0.55, 0.9999])
def test_a_damaged_block_raises_and_the_error_tells_the_truth_about_the_target(place, where):
    root, prepare = place
    sk.save({"w": SAVED}, root / "ckpt")
    file = data_file(root / "ckpt", 0)
    flip(file, (4096 + where * SAVED.nbytes) / file.stat().st_size)
    prepare()
    target = torch.zeros_like(SAVED)
    kind, message, _, modified = failure_of(sk.load, {"w": target}, root / "ckpt")
    assert kind == "DamageError" and "a block of 'w'" in message
    assert modified or not target.any()


def test_a_damaged_block_is_replaced_from_another_copy(place):
    root, prepare = place

    def job(rank):
        sk.save({"w": SAVED}, root / "ab"[rank], replicas=2)
        if rank == 0:
            for file in root.glob("a/*/*.safetensors"):
                flip(file)
            prepare()
        target = torch.zeros_like(SAVED)
        report = sk.load({"w": target}, root / "ab"[rank])
        return torch.equal(target, SAVED), report.peer_bytes > MIB

    assert run_ranks(2, job) == [(True, True), (True, False)]


def test_a_peers_damaged_block_is_never_returned(place):
    root, prepare = place
    sk.save({"w": SAVED}, root / "a")
    flip(data_file(root / "a", 0))
    prepare()

    def job(rank):
        return failure_of(sk.load, {"w": torch.zeros_like(SAVED)} if rank else {}, root / "ab"[rank], extra="ignore")

    for kind, message, _, modified in run_ranks(2, job):
        assert kind == "DamageError" and "a block of 'w'" in message and modified


def test_a_file_that_is_cut_while_it_is_served_is_an_error_and_no_crash(tmp_path):
    sk.save({"w": SAVED}, tmp_path / "a")
    warm(tmp_path)

    def job(rank):
        has = PageCache.has

        def cut_once_found(cache, offset, size):
            found = has(cache, offset, size)
            if size > MIB:
                os.truncate(data_file(tmp_path / "a", 0), 8192)
            return found

        PageCache.has = cut_once_found
        return failure_of(
            sk.load, {"w": torch.zeros_like(SAVED)} if rank else {}, tmp_path / "ab"[rank], extra="ignore"
        )

    assert all(kind == "DamageError" and "cut short" in message for kind, message, _, _ in run_ranks(2, job))


def test_a_file_that_is_cut_within_its_last_page_is_not_lent(tmp_path):
    (path := tmp_path / "file").write_bytes(b"x" * (MIB + 100))
    with path.open("rb") as file:
        cache = PageCache(file.fileno(), MIB + 100)
        with cache.lend(0, MIB + 100) as whole:
            assert whole == path.read_bytes()
        os.truncate(path, MIB + 60)
        with cache.lend(0, MIB + 100) as cut:
            assert cut is None


def test_a_write_to_the_target_by_another_thread_is_not_called_damage(quick_folder):
    root, target = quick_folder(), torch.zeros_like(SAVED)
    sk.save({"w": SAVED}, root / "ckpt")

    def hook(call, proceed):
        result = proceed()
        if call.name == "preadv" and buffers.address_of(call.args[1][0]) == target.data_ptr():
            target[0] = -1
        return result

    with intercepting(root, hook):
        sk.load({"w": target}, root / "ckpt")
    assert torch.equal(target, SAVED)


@pytest.mark.clocked
def test_a_read_that_comes_back_after_the_load_has_failed_leaves_the_target_alone(tmp_path_factory):
    root, target, failed = tmp_path_factory.mktemp("disk"), torch.zeros_like(SAVED), threading.Event()
    sk.save({"w": SAVED}, root / "ckpt")
    evict(root)
    stalled = []

    def hook(call, proceed):
        if call.name == "preadv" and len(call.args) == 3 and len(call.args[1][0]) >= MIB:  # a read that may wait
            stalled.append(threading.current_thread())
            failed.wait(30)
        return proceed()

    with intercepting(root, hook):
        _, message, _, _ = failure_of(sk.load, {"w": target}, root / "ckpt", timeout=1)
        target.fill_(-1)
        failed.set()
        for thread in stalled:
            thread.join(2)
    assert stalled and "No progress" in message and target.eq(-1).all()
