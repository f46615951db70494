"""Writes are cut at stripes, whatever the sizes of the entries, and the collector is only ever paused."""

import gc
import os
import random
import threading

import pytest
import safetensors.torch
import torch
from ranks import run_ranks

import shardkeep
from shardkeep._core import gc_pause
from shardkeep._core.boxes import whole
from shardkeep._formats.native.writer import WriteItem, write_file
from shardkeep._io import block_writes
from shardkeep._io.buffer_pool import REQUEST, WRITE_ALIGN
from shardkeep._io.device_copy import Fence
from shardkeep._storage import buffers
from shardkeep._storage.paths import directory_at


def write(tmp_path, tensors, staged=False):
    items = [WriteItem(name, whole(data.shape), name, "uint8", len(data), data) for name, data in tensors.items()]
    write_file(directory_at(tmp_path), "file", 0, items, Fence(), staged)
    return safetensors.torch.load_file(tmp_path / "file")


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_sizes_and_alignments_is_written_whole(tmp_path, seed, staged):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tensors = {}
    for number in range(rng.randint(1, 7)):
        size = rng.choice([4096, WRITE_ALIGN, REQUEST, REQUEST + 4096]) + rng.choice([0, 0, 0, -1, 1, -4095])
        skip = rng.choice([0, 0, 64])  # staged memory that is aligned as in the file is written from where it lies
        memory = torch.frombuffer(buffers.allocate(size + skip), dtype=torch.uint8)
        tensors[str(number)] = memory[skip : skip + size].random_()
    written = write(tmp_path, tensors, staged)
    assert all(torch.equal(written[name], tensor) for name, tensor in tensors.items())


@pytest.mark.parametrize("seed", range(6))
def test_an_async_save_copies_tensors_of_any_size_once(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    state = {"step": 3}
    for number in range(40):
        count, dtype = (
            rng.choice([7, 4096, 100_003, 1 << 19, 1_500_001]),
            rng.choice([torch.int8, torch.int16, torch.int64]),
        )
        state[f"w{number}"] = torch.empty(count, dtype=dtype).random_()
    copied, fill = [], block_writes._fill
    monkeypatch.setattr(block_writes, "_fill", lambda job, *args: (copied.append(job.size), fill(job, *args)))
    report = shardkeep.save_async(state, tmp_path / "ckpt").wait()
    assert sum(copied) <= REQUEST < report.bytes // 4
    (file,) = tmp_path.glob("ckpt/*/*.safetensors")
    written = {name.partition("[")[0]: tensor for name, tensor in safetensors.torch.load_file(file).items()}
    assert all(torch.equal(written[f"w{number}"], state[f"w{number}"]) for number in range(40))
    assert shardkeep.verify(tmp_path / "ckpt").ok


def test_a_tensor_that_changes_during_a_blocking_save_does_not_damage_it(tmp_path, monkeypatch):
    tensor, pwrite = torch.frombuffer(buffers.allocate(3 * REQUEST), dtype=torch.uint8), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: (tensor.add_(1), pwrite(*args))[1])
    shardkeep.save({"w": tensor}, tmp_path / "ckpt")
    assert shardkeep.verify(tmp_path / "ckpt").ok


def test_writes_between_the_first_and_the_last_start_at_stripes(tmp_path, monkeypatch):
    offsets, pwrite = set(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, at: offsets.add(at) or pwrite(descriptor, data, at))
    write(tmp_path, {str(number): torch.ones(3_000_001, dtype=torch.uint8) for number in range(4)})
    _header, _first, *inner, _table = sorted(offsets)
    assert [offset % WRITE_ALIGN for offset in inner] == [0, 0, 0]


@pytest.mark.parametrize("enabled", [True, False])
def test_a_save_leaves_the_collector_as_it_found_it(tmp_path, enabled):
    (gc.enable if enabled else gc.disable)()
    before = gc.get_threshold()
    try:
        shardkeep.save({"a": torch.ones(3)}, tmp_path / "good")
        with pytest.raises(shardkeep.CheckpointError):
            shardkeep.save({"a": torch.ones(3, device="meta")}, tmp_path / "bad")
        assert gc.isenabled() == enabled and gc.get_threshold() == before
    finally:
        gc.enable()


def test_a_process_forked_during_another_threads_pause_collects():
    def rank(_):
        entered, forked, before = threading.Event(), threading.Event(), gc.get_threshold()

        def plan():
            with gc_pause.paused():
                entered.set()
                forked.wait()

        threading.Thread(target=plan).start()
        entered.wait()
        assert gc.get_threshold() != before
        if not (child := os.fork()):
            os._exit(int(not gc.isenabled() or gc.get_threshold() != before))
        forked.set()
        return os.waitpid(child, 0)[1]

    assert run_ranks(1, rank) == [0]
