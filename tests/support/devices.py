"""The device of the tests that `make gpu` runs. With `TEST_DEVICE=cpu`, those that need no stream are rehearsed."""

import os

import pytest
import torch

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
BACKEND = "nccl" if DEVICE == "cuda" else "gloo"

needs_device = [pytest.mark.cuda, pytest.mark.skipif(not getattr(torch, DEVICE).is_available(), reason="needs a GPU")]
gpu_only = pytest.mark.skipif(DEVICE != "cuda", reason="cannot be rehearsed on the host")


def most_ranks():
    """Two, if the backend can have them. NCCL takes one rank a GPU."""
    return min(2, torch.cuda.device_count()) if DEVICE == "cuda" else 2
