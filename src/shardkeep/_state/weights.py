"""Which tensors of a state count as weights or optimizer state, and so must be finite under `check_finite`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from shardkeep._core.plans import Rule
from shardkeep._io.float_bits import BITS
from shardkeep._state.capture import Capture
from shardkeep._state.held import HeldTensor
from shardkeep._state.modules import EXTRA_STATE


def weights_of(capture: Capture, tensors: Iterable[HeldTensor], twins: Mapping[str, str]) -> dict[str, str]:
    """Return the dtype of each floating-point weight, by its own key and by that of the twin that stores it.

    Weights come in many wrappings, so every tensor counts except where Inf has a common use: in a module's buffers and
    extra state, in NumPy arrays, and in scalars that are not trained.
    """
    optimizers = tuple(held.key + "/" for held in capture.optimizers)
    scalars = {each.key for named in capture.parameters.values() for each in named if not each.shape}

    def is_trained(held: HeldTensor) -> bool:
        return held.key.startswith(optimizers) or held.key in scalars or isinstance(held.obj, torch.nn.Parameter)

    found = {
        held.key: held.dtype
        for held in tensors
        if held.dtype in BITS
        and held.rule != Rule.BUFFER
        and not held.numpy
        and EXTRA_STATE not in held.key
        and (held.cut.shape or is_trained(held))
    }
    return found | {twin: found[key] for key, twin in twins.items() if key in found}
