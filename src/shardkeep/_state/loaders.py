"""Stateful data loaders, whose `state_dict()` does not say all that a resume must know. No library is imported."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from shardkeep import _torch_internals as internals


def counts_own_data(obj: object) -> bool:
    """Whether `obj` may count one rank's batches. Even equal counts then do not hold at another world size."""
    return (isinstance(obj, DataLoader | DistributedSampler) or _is_of_nodes(obj)) and not splits_batches(obj)


def splits_batches(obj: object) -> bool:
    """Whether `obj` is an Accelerate loader that counts the whole job's batches. Undetectable in a one-rank job."""
    samplers = (obj.batch_sampler, obj.sampler) if isinstance(obj, DataLoader) else ()
    return any(getattr(sampler, "split_batches", False) for sampler in samplers)


def current_state(obj: Any) -> Any:
    """Return `state_dict()`, or a position just loaded: some loaders report their old one until the next batch."""
    method = getattr(obj.state_dict, "__qualname__", "")  # a subclass that overrides it has a form of its own
    if method in ("DataLoaderAdapter.state_dict", "StatefulDataLoader.state_dict"):
        if (loaded := getattr(obj, "next_iter_state", None)) is not None:
            return loaded
    elif method == "StatefulDistributedSampler.state_dict" and getattr(obj, "next_yielded", None) is not None:
        return obj.state_dict() | {"yielded": obj.next_yielded}
    return obj.state_dict()


def load_state(obj: Any, state: Any) -> None:
    """Call `load_state_dict()` on an object whose `state_dict()` may have been called before."""
    if _is_of_nodes(obj):
        iter(obj)  # takes the iterator that `state_dict()` made, which the loop would get in place of a restored one
        obj.load_state_dict(state)
        iter(obj)  # applies the state, so that `state_dict()` returns it. The loop's own `iter` needs it again.
    obj.load_state_dict(state)


def _is_of_nodes(obj: object) -> bool:
    return isinstance(obj, internals.loaded_class("torchdata.nodes.loader", "Loader"))
