"""The parts of the CUDA path that the host can run. `test_cuda.py` has the real thing."""

from unittest import mock

import pytest
import torch
from models import assert_equal
from ranks import run_ranks

import shardkeep as sk
from shardkeep._engine import copying, writing
from shardkeep._engine.ring import REQUEST


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_dense_tensor_that_the_host_cannot_address_takes_one_flat_copy_a_request(dtype, mode, tmp_path, monkeypatch):
    with mode():
        large = torch.randn(7, 11, 2 * REQUEST // 77 // dtype.itemsize + 5).relu().to(dtype)
        saved = {"large": large, "scalar": large[1, 2, 3], "odd stride": large[2:3, 0, 1]}
        target = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    for module in copying, writing:
        monkeypatch.setattr(module, "is_flat", lambda tensor: False)
    with mock.patch.object(copying.Copier, "copy", autospec=True, side_effect=copying.Copier.copy) as copy:
        sk.save(saved, tmp_path)
        sk.load(dict(target), tmp_path)
    assert_equal(target, saved)
    assert [(call.args[1].ndim, call.args[1].dtype) for call in copy.call_args_list] == [(1, torch.uint8)] * 2 * 5


def test_columns_travel_as_the_span_that_holds_them():
    whole = torch.arange(600).view(6, 10, 10)
    for view in whole[1:4, 2:5], whole[:, 3, 7:], whole.permute(2, 0, 1)[4:], whole[2, 2].expand(3, 10):
        sent = copying.send_with_gaps(view, torch.device("cpu"))
        assert torch.equal(sent, view)
        assert sent.untyped_storage().nbytes() == 8 * (view.max() - view.min() + 1)


@pytest.mark.parametrize("save", [sk.save, lambda *args: sk.save_async(*args).wait()], ids=["sync", "async"])
def test_a_pinned_tensor_is_read_once_the_callers_stream_has_filled_it(save, tmp_path, monkeypatch):
    tensor = torch.zeros(5)
    streams = {1: mock.Mock(synchronize=lambda: tensor.fill_(7))}  # device 0 is not in use
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: self.data_ptr() == tensor.data_ptr())
    fake = {"is_initialized": lambda: True, "device_count": lambda: 2, "memory_reserved": streams.__contains__}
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
