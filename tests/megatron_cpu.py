"""Import this before `megatron`, and Megatron Core builds models and checkpoints them with no GPU.

It patches torch for the whole process, so import it inside a rank's function and never in pytest's own process.
"""

import warnings

import numpy as np
import torch
import torch.distributed.optim  # compiles calls of torch's factories when imported, so it must see the real ones


def _without_cuda(name):
    real = getattr(torch, name)

    def factory(*args, device=None, **options):
        return real(*args, device="cpu" if "cuda" in str(device) else device, **options)

    factory.__name__ = name
    setattr(torch, name, factory)


for _factory in ("empty", "empty_like", "tensor", "zeros"):
    _without_cuda(_factory)

vars(torch.cuda).update(
    current_device=lambda: "cpu",
    device_count=lambda: 1,
    set_device=lambda device: None,
    synchronize=lambda device=None: None,
)
torch.Tensor.cuda = lambda tensor, *_, **__: tensor
vars(np).setdefault("product", np.prod)  # Megatron Core 0.15 calls it, and NumPy 2 has dropped it

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # one for each GPU library that is not installed
    import megatron.core  # noqa: F401
