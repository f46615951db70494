"""Host tensors that a GPU may still be copying to or from."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from shardkeep._torch_internals import has_cuda_context


def wait_for_copies(tensors: Iterable[torch.Tensor]) -> None:
    """On the calling thread. `to("cpu", non_blocking=True)` gives a pinned tensor before its bytes have arrived."""
    if torch.cuda.is_initialized() and any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
        # Asking an unused device for its stream would open a context on it.
        for device in filter(has_cuda_context, range(torch.cuda.device_count())):
            torch.cuda.current_stream(device).synchronize()
