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
from shardkeep._mapping.tracing import Inexpressible, Traced
from shardkeep._mapping.transformers_rules import Tensors
from shardkeep._state.meta import meta_like
from shardkeep._state.modules import EXTRA_STATE


def has_hooks(module: nn.Module) -> bool:
    return any(map(internals.changes_keys_on_load, module.modules()))


def as_loaded(module: nn.Module, saved: Tensors, wanted: Collection[str]) -> Tensors:
    """Return the saved tensors as the hooks would pass them on. `wanted` has the names of the module's own entries."""
    own = {name for name, _ in _tensors(internals.hollow_copy(module, lambda tensor: tensor))}
    try:
        taken, unexpected = _run(module, saved)
        changed = any(taken.get(name) is not saved.get(name) for name in own)
        # The load ends with `load_state_dict`. A hook that also changes the module's own form would then act twice.
        again = _run(module, taken)[0] if changed else taken
    except Inexpressible as error:
        if all(name in saved for name in wanted) and not isinstance(error, _Kept):
            return saved
        raise StateError(
            f"The checkpoint's names are not the module's, and its load hooks need the operation {error}, which cannot "
            "run on shards. Get the weights with read(), and pass them to load_state_dict()."
        ) from None
    except Exception:  # the match says what does not fit
        return saved
    if any(again.get(name) is not tensor for name, tensor in taken.items()):
        return saved
    scales = quantization.scales_in({name: each.dtype for name, each in saved.items()})
    absent = tuple(internals.absent_submodules(module))  # torch passes over their entries without a word
    stay = {name for name in saved if name in scales or name.endswith(EXTRA_STATE) or name.startswith(absent)}
    stay |= set(wanted) - own  # what a module adds to its `state_dict()`
    # An entry that a hook has renamed may have no place either.
    stay |= unexpected if unexpected <= saved.keys() else saved.keys() - set(wanted)
    return {name: each for name, each in saved.items() if name in stay} | taken


class _Kept(Inexpressible):
    """A hook has kept a saved tensor somewhere other than in a parameter or a buffer."""


def _run(module: nn.Module, saved: Tensors) -> tuple[Tensors, set[str]]:
    """Return what a copy of the module loads into its parameters and buffers, and the names with no place."""
    hollow = internals.without_load_side_effects(internals.hollow_copy(module, meta_like))
    state = OrderedDict((name, Traced(each)) for name, each in saved.items() if not name.endswith(EXTRA_STATE))
    internals.set_current_versions(hollow, state)
    before = [(each, dict(vars(each))) for each in (*module.modules(), *hollow.modules())]
    try:
        with warnings.catch_warnings(), torch.inference_mode(False):
            warnings.simplefilter("ignore")
            unexpected = nn.Module.load_state_dict(hollow, state, strict=False, assign=True).unexpected_keys
        if any(isinstance(value, Traced) for each, _ in before for value in vars(each).values()):
            raise _Kept("of keeping a saved tensor in an attribute")
    finally:
        for each, attributes in before:  # a hook that is a bound method or a closure acts on the module itself
            if vars(each).keys() != attributes.keys() or any(vars(each)[k] is not v for k, v in attributes.items()):
                vars(each).clear()
                vars(each).update(attributes)
    return {name: each.mapped for name, each in _tensors(hollow) if isinstance(each, Traced)}, set(unexpected)


def _tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
