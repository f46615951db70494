"""The torch dtypes that have a name in checkpoints. An older torch lacks some."""

from __future__ import annotations

import torch

from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._errors import StateError

DTYPE_NAMES = {dtype: name for name in ITEMSIZE if isinstance(dtype := getattr(torch, name, None), torch.dtype)}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def torch_dtype(key: str, name: str) -> torch.dtype:
    """Return the dtype of a saved tensor, or raise an error that names its key."""
    if name not in DTYPES:
        raise StateError(f"{key!r} has the dtype {name}, which this version of torch lacks.")
    return DTYPES[name]
