"""What the CUDA path needs from the host, as far as a machine with no GPU can show it."""

import os
import threading
from unittest import mock

import pytest
import torch
from models import assert_equal
from ranks import run_ranks

import shardkeep as sk
from shardkeep._io import block_writes, buffer_pool, device_copy, tensor_reads
from shardkeep._io.buffer_pool import REQUEST
from shardkeep._storage import buffers


def pretend_two_gpus():
    """Stand-ins for the driver, under torch's own lazy start. Gives the generators."""
    cuda = torch.cuda
    cuda.default_generators = torch.Generator(), torch.Generator()
    cuda.is_available, cuda.device_count, cuda._cudart = lambda: True, lambda: 2, object()
    cuda.random.device_count = cuda.device_count
    torch._C._cuda_init, torch._C._cuda_getDevice, torch._C._cuda_getDeviceCount = lambda: None, lambda: 1, lambda: 2
    cuda._queued_calls.clear()
    return cuda.default_generators


@pytest.mark.parametrize("started", [False, True])
def test_an_earlier_seed_does_not_replace_the_cuda_generator_that_was_loaded(tmp_path, started):
    def first(rank):
        generator = pretend_two_gpus()[1]
        torch.cuda.init()
        generator.manual_seed(7)
        sk.save({"rng": sk.RNG()}, tmp_path)

    def second(rank):
        generators = pretend_two_gpus()
        torch.cuda.manual_seed_all(1)
        if started:
            torch.cuda.init()
        sk.load({"rng": sk.RNG()}, tmp_path)
        torch.cuda.init()
        return [generator.initial_seed() for generator in generators]

    run_ranks(1, first, init=False)
    assert run_ranks(1, second, init=False) == [[1, 7] if started else [7, 7]]


def test_a_forked_worker_shares_no_buffer_that_a_device_writes_to():
    def job(rank):
        small = buffers.allocate(1)
        with buffer_pool.borrowed_buffer() as slot:
            slot.view[0] = small[0] = 1
        if (child := os.fork()) == 0:
            with buffer_pool.borrowed_buffer() as own:
                os._exit(slot.view[0] + 2 * small[0] + 4 * (own is slot))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), slot.view[0], small[0]

    assert run_ranks(1, job, init=False) == [(0, 1, 1)]


def test_a_thread_that_gets_no_buffer_fails_the_work(monkeypatch):
    caller, slot = threading.current_thread(), buffer_pool.Buffer()

    def make_slot():
        if threading.current_thread() is not caller:
            raise MemoryError
        return slot

    monkeypatch.setattr(buffer_pool, "Buffer", make_slot)
    monkeypatch.setattr(buffer_pool, "_idle", Forgetful())
    with pytest.raises(MemoryError):
        buffer_pool.run_jobs([1, 2], lambda job, slot: None)


class Forgetful(list):
    def append(self, slot):
        """Every thread must then make its own."""


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_dense_tensor_that_the_host_cannot_address_takes_one_flat_copy_a_request(dtype, mode, tmp_path, monkeypatch):
    with mode():
        large = torch.randn(7, 11, 2 * REQUEST // 77 // dtype.itemsize + 5).relu().to(dtype)
        saved = {"large": large, "scalar": large[1, 2, 3], "odd stride": large[2:3, 0, 1]}
        target = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    for module in device_copy, block_writes, tensor_reads:
        monkeypatch.setattr(module, "is_flat", lambda tensor: False)
    with mock.patch.object(device_copy.Copier, "copy", autospec=True, side_effect=device_copy.Copier.copy) as copy:
        sk.save(saved, tmp_path)
        sk.load(dict(target), tmp_path)
    assert_equal(target, saved)
    assert [(call.args[1].ndim, call.args[1].dtype) for call in copy.call_args_list] == [(1, torch.uint8)] * 2 * 5


def test_columns_travel_as_the_span_that_holds_them():
    whole = torch.arange(600).view(6, 10, 10)
    for view in whole[1:4, 2:5], whole[:, 3, 7:], whole.permute(2, 0, 1)[4:], whole[2, 2].expand(3, 10):
        sent = device_copy.send_with_gaps(view, torch.device("cpu"))
        assert torch.equal(sent, view)
        assert sent.untyped_storage().nbytes() == 8 * (view.max() - view.min() + 1)


@pytest.mark.parametrize("save", [sk.save, lambda *args: sk.save_async(*args).wait()], ids=["sync", "async"])
def test_a_pinned_tensor_is_read_once_the_callers_stream_has_filled_it(save, tmp_path, monkeypatch):
    tensor = torch.zeros(5)
    streams = {1: mock.Mock(synchronize=lambda: tensor.fill_(7))}  # device 0 is not in use
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: self.data_ptr() == tensor.data_ptr())
    fake = {"is_initialized": lambda: True, "device_count": lambda: 2}
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", streams.__contains__, raising=False)
    with mock.patch.multiple(torch.cuda, current_stream=streams.__getitem__, **fake):
        save({"w": tensor}, tmp_path)
    assert sk.read(tmp_path)["w"].tolist() == [7] * 5


@pytest.mark.parametrize("had_cuda", [True, False])
def test_at_another_world_size_cuda_generators_keep_their_seeds_and_move_together(had_cuda, tmp_path):
    with mock.patch.multiple(torch.cuda, is_initialized=lambda: had_cuda, get_rng_state=lambda: torch.ones(16).byte()):
        sk.save({"rng": sk.RNG()}, tmp_path)

    def job(rank):
        generator, seed = mock.Mock(), mock.Mock()
        fake = {"is_available": lambda: True, "init": lambda: None, "default_generators": [generator]}
        with mock.patch.multiple(torch.cuda, manual_seed_all=seed, **fake):
            sk.load({"rng": sk.RNG()}, tmp_path)
        assert not seed.called
        return [(name, *args) for name, args, _ in generator.mock_calls]

    one, other = run_ranks(2, job)
    assert one == other
    assert [(name, offset % 4, offset > 0) for name, offset in one] == [("set_offset", 0, True)] * had_cuda
