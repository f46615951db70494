"""Modules that change their keys as they load, with a hook or with their own `_load_from_state_dict`.

If the saved names are not the module's, its hooks run on a copy that has no data, with tensors that only record how
they are rearranged. Nothing in the module is touched.
"""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Collection

import torch
from torch import nn

from shardkeep import _torch_internals as internals
from shardkeep._errors import StateError
from shardkeep._mapping import quantization
from shardkeep._mapping.mapped_tensors import MappedTensor
from shardkeep._mapping.tracing import Inexpressible, Traced
from shardkeep._state.modules import EXTRA_STATE


def has_hooks(module: nn.Module) -> bool:
    return any(map(internals.changes_keys_on_load, module.modules()))


def as_loaded(module: nn.Module, saved: dict[str, MappedTensor], wanted: Collection[str]) -> dict[str, MappedTensor]:
    """Return the saved tensors with those that the hooks make for `wanted` names, and without those that they take."""

    def placeholder(tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty

    hollow = internals.without_load_side_effects(internals.hollow_copy(module, placeholder))
    state = OrderedDict((name, Traced(each)) for name, each in saved.items() if not name.endswith(EXTRA_STATE))
    internals.set_current_versions(hollow, state)
    unexpected = None
    with warnings.catch_warnings(), torch.inference_mode(False):
        warnings.simplefilter("ignore")
        try:
            unexpected = nn.Module.load_state_dict(hollow, state, strict=False, assign=True).unexpected_keys
        except Inexpressible as error:
            if absent := next((name for name in wanted if name not in saved), None):
                raise StateError(
                    f"The checkpoint lacks {absent!r}, and the module's load hooks need the operation {error}, which "
                    "cannot run on shards. Get the weights with read(), and pass them to load_state_dict()."
                ) from None
        except Exception:  # the match says what does not fit
            pass
    if unexpected is None:
        return saved
    tensors = (*hollow.named_parameters(remove_duplicate=False), *hollow.named_buffers(remove_duplicate=False))
    made = {name: each.mapped for name, each in tensors if isinstance(each, Traced) and name not in saved}
    scales = quantization.scales_in({name: each.dtype for name, each in saved.items()})
    stay = {*wanted, *scales, *unexpected}
    kept = {name: each for name, each in saved.items() if name in stay or name not in state}
    # A hook may have given an entry a name for which the module has no place either.
    return saved | made if set(unexpected) - saved.keys() else kept | made
