"""Which tensors of a state count as weights or optimizer state, and so must be finite under `check_finite`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import torch

from shardkeep._core.plans import Rule
from shardkeep._io.float_bits import BITS, INF_PASSES
from shardkeep._state.capture import Capture
from shardkeep._state.held import HeldTensor
from shardkeep._state.modules import EXTRA_STATE

_IN_EXTRA_STATE = re.compile(rf"(\A|[./]){EXTRA_STATE}(/|\Z)")


def weights_of(capture: Capture, tensors: Iterable[HeldTensor], twins: Mapping[str, str]) -> dict[str, str]:
    """Return the dtype of each floating-point weight, by its own key and by that of the twin that stores it.

    Weights come in many wrappings, so every tensor counts except NumPy arrays and scalars that are not trained. A
    module's buffers and extra state may hold Inf, as masks do, and their dtype is followed by `INF_PASSES`.
    """
    optimizers = tuple(held.key + "/" for held in capture.optimizers)
    scalars = {each.key for named in capture.parameters.values() for each in named if not each.shape}

    def is_trained(held: HeldTensor) -> bool:
        return held.key.startswith(optimizers) or held.key in scalars or isinstance(held.obj, torch.nn.Parameter)

    def may_hold_inf(held: HeldTensor) -> bool:
        return held.rule == Rule.BUFFER or bool(_IN_EXTRA_STATE.search(held.key))

    found = {
        held.key: held.dtype + INF_PASSES * may_hold_inf(held)
        for held in tensors
        if held.dtype in BITS and not held.numpy and (held.cut.shape or is_trained(held))
    }
    for key, twin in twins.items():
        if key in found:
            found[twin] = min(found[key], found.get(twin, found[key]))  # the stricter
    return found
