"""The state of the global random generators."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
import xxhash

from shardkeep._errors import log


def get_state() -> dict[str, Any]:
    state = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_state(state: dict[str, Any]) -> None:
    if "seed" in state:
        random.seed(state["seed"])
        np.random.seed(divmod(state["seed"], 2**32))
        torch.default_generator.manual_seed(state["seed"])
        if "offset" in state and torch.cuda.is_available():
            torch.cuda.init()  # opens no context, and applies the script's `manual_seed`
            for generator in torch.cuda.default_generators:
                generator.set_offset(state["offset"])
        return
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        _set_cuda_state(state["cuda"])
    elif "cuda" in state:
        log.warning("The checkpoint has a CUDA generator's state, which this machine cannot take.")


def _set_cuda_state(state: torch.Tensor) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state)
        return
    # torch would put this off until CUDA starts, and then apply the script's earlier `manual_seed` after it.
    torch.cuda.init()  # opens no context
    for device in range(torch.cuda.device_count()):  # the script has yet to choose one
        torch.cuda.set_rng_state(state, device)


def derive(saved: bytes, rank: int, world_size: int) -> dict[str, Any]:
    """Derive a state for a rank that saved none. It is repeatable, and the CPU generators differ by rank.

    A CUDA generator keeps the seed that the script gave it, and all move to one new offset in their streams. So ranks
    that were seeded alike go on drawing alike, which DTensor's random operations need of the ranks of a mesh.
    """
    common = xxhash.xxh3_64_intdigest(b"%d/" % world_size + saved)
    # torch's CPU generator keeps 32 bits of a seed, so hashing the rank in could give two ranks one stream.
    cuda = {"offset": common % 2**56 * 4} if b'"cuda"' in saved else {}  # Philox moves in fours
    return {"seed": (common + rank) % 2**64} | cuda
