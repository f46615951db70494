"""Import this before `megatron`, and Megatron Core trains and checkpoints with no GPU: "cuda" then means the host.

It patches torch for the whole process, so import it inside a rank's function and never in pytest's own process.
Nothing here touches Megatron's checkpoint code, and shardkeep still sees a machine without CUDA.
"""

import collections
import contextlib
import functools
import importlib
import multiprocessing
import os
import pathlib
import signal
import sys
import types
import warnings
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # like the next five, it must see the real factories, and no Triton
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.optim
import torch.distributed.tensor

_FACTORIES = "empty empty_like tensor as_tensor zeros zeros_like ones ones_like full arange rand randn randint"


def _on_host(device):
    return "cpu" if isinstance(device, int) or "cuda" in str(device) else device


def _without_cuda(real):
    @functools.wraps(real)
    def call(*args, pin_memory=False, **options):
        if options.get("device") is not None:
            options["device"] = _on_host(options["device"])
        return real(*args, **options)

    return call


def _to(tensor, *args, real=_without_cuda(torch.Tensor.to), **options):  # noqa: B008
    if args and isinstance(args[0], str | int | torch.device):
        args = (_on_host(args[0]), *args[1:])
    return real(tensor, *args, **options)


def _type(tensor, *args, real=torch.Tensor.type, **options):
    """Megatron's optimizers tell parameters apart by names such as `torch.cuda.FloatTensor`."""
    result = real(tensor, *args, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


class _Idle(contextlib.nullcontext):
    """A stream or an event. On the host, all work is done by the time that it is queued."""

    def __init__(self, *_, **__):
        super().__init__(self)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Idle


def _all_gather(output_tensor, input_tensor, group=None, async_op=False):
    """Megatron-FSDP gathers in place, and expects work to be queued on a stream."""
    parts = [torch.empty_like(input_tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, input_tensor.contiguous(), group)
    output_tensor.copy_(torch.stack(parts).view_as(output_tensor))
    return _Idle()


def _reduce_scatter(output, input, op=dist.ReduceOp.SUM, group=None, async_op=False):
    total = input.float().contiguous().clone()
    dist.all_reduce(total, op, group)
    output.copy_(total.view(dist.get_world_size(group), -1)[dist.get_rank(group)].view_as(output))
    return _Idle()


def _returns(value):
    return lambda *_, **__: value


for _name in _FACTORIES.split():
    setattr(torch, _name, _without_cuda(getattr(torch, _name)))
torch.Tensor.to, torch.Tensor.type, torch.Tensor.record_stream = _to, _type, _returns(None)
torch.Tensor.cuda = torch.Tensor.pin_memory = torch.nn.Module.cuda = lambda self, *_, **__: self
_MEMORY = ["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "device_memory_used"]
vars(torch.cuda).update(
    dict.fromkeys(["set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"], _returns(None)),
    **dict.fromkeys(["Stream", "Event", "current_stream", "default_stream", "stream"], _Idle),
    **dict.fromkeys(_MEMORY, _returns(0)),
    current_device=_returns(0),
    is_current_stream_capturing=_returns(False),
    device_count=lambda: int(os.environ.get("WORLD_SIZE", 1)),
    manual_seed=torch.default_generator.manual_seed,
    get_rng_state=lambda *_, **__: torch.get_rng_state(),
    set_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
    memory_stats=_returns(collections.defaultdict(int)),
    get_device_properties=_returns(types.SimpleNamespace(major=8, minor=0, total_memory=1 << 34, name="cpu")),
    get_device_capability=_returns((8, 0)),
)
torch.compile = lambda function=None, **_: function or (lambda later: later)  # compiling would take most of the time
dist.all_gather_into_tensor, dist.reduce_scatter_tensor, dist._coalescing_manager = _all_gather, _reduce_scatter, _Idle
torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _returns(None)
vars(np).setdefault("product", np.prod)  # Megatron Core 0.15 calls it, and NumPy 2 has dropped it
# Python 3.10 pickles a signal by its name, and Megatron then refuses its own checkpoint.
torch.serialization.add_safe_globals([(signal.SIGTERM, "signal.SIGTERM")])
pathlib.PosixPath.__module__ = "pathlib"  # likewise for the `pathlib._local` of Python 3.13


def import_without_triton(name):
    """Megatron imports Triton kernels that a run on the host never calls."""
    modules = ["triton", "triton.language", "triton.language.extra", "triton.language.extra.libdevice"]
    sys.modules.update({each: mock.MagicMock(__version__="3.0.0", __spec__=mock.MagicMock()) for each in modules})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # one for each GPU library that is not installed
            return importlib.import_module(name)
    finally:
        for each in modules:
            del sys.modules[each]


_random = import_without_triton("megatron.core.tensor_parallel.random")
_random._set_cuda_rng_state, _random._get_cuda_rng_state = torch.cuda.set_rng_state, torch.cuda.get_rng_state


@contextlib.contextmanager
def helper_processes():
    """Around Megatron's own saves. The queue server that they would spawn imports torch, and outlives a killed rank."""
    try:
        from megatron.core.dist_checkpointing.strategies import filesystem_async
    except ImportError:  # from 0.20 on, a blocking save needs none
        yield
        return
    with multiprocessing.get_context("fork").Manager() as manager:
        filesystem_async._results_queue = manager.Queue()
        try:
            yield
        finally:
            filesystem_async._results_queue = None
