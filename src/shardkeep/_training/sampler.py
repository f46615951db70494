"""A sampler whose position is the same on all ranks, and so resumes at any data-parallel size."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Dataset, IterableDataset, Sampler

from shardkeep._errors import CheckpointError, StateError
from shardkeep._training.order import LONGEST, Ints, Merge, shuffled

_END = object()


class BlendedSampler(Sampler[int]):
    """One shuffled stream over the parts of a `ConcatDataset`, dealt to the ranks round-robin.

    Give it to a `DataLoader` as `sampler`, put it in the state, and loop over `sampler.track(loader)`.

    Args:
        dataset: What the loader reads: a `ConcatDataset`, or any one dataset with a length.
        weights: Each part's share of the stream. A part that runs out starts again in a new order. Without weights,
            the parts are mixed so that they run out together, and each epoch has every sample once.
        total: The samples, over all ranks and all runs, at which the stream ends. By default it is endless with
            weights, and one epoch without.
        seed: Chooses the shuffle. It must be the same on all ranks.
        shuffle: If false, each part is read in its own order.
        rank: This rank's index among the data-parallel ranks. By default, that in the default process group.
        world_size: The number of data-parallel ranks. Give it with `rank`.
    """

    def __init__(
        self,
        dataset: Dataset[Any] | Sized,
        *,
        weights: Iterable[float] | None = None,
        total: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._sizes = _sizes_of(dataset)
        self._weights = None if weights is None else _checked_weights(weights, self._sizes)
        self._total = None if total is None else _whole("total", total, 0, LONGEST)
        self._seed, self._shuffle = _whole("seed", seed, 0, 2**64 - 1), bool(shuffle)
        if (rank is None) != (world_size is None):
            raise CheckpointError("Give both rank and world_size, or neither.")
        if rank is None:
            in_job = dist.is_available() and dist.is_initialized()
            rank, world_size = (dist.get_rank(), dist.get_world_size()) if in_job else (0, 1)
        self._world_size = _whole("world_size", world_size, 1, 2**24)
        self._rank = _whole("rank", rank, 0, self._world_size - 1)
        self._fetching = False  # whether `track` is the one that asks for samples
        self._move_to([0] * len(self._sizes), 0)

    def _move_to(self, origin: list[int], position: int) -> None:
        """Set the position. `origin` has each part's count when this blend began; `position` counts samples since."""
        self._origin, self._position = origin, position
        self._untracked = False
        self._reader: object = None
        sizes = self._sizes
        # The stream is the rest of the present epoch, if there are no weights, and then a steady mix.
        self._rest = [0] * len(sizes)
        if self._weights is None:
            epoch = 1 + min(count // size for count, size in zip(origin, sizes, strict=True) if size)
            self._rest = [max(0, epoch * size - count) for count, size in zip(origin, sizes, strict=True)]
        self._opening, self._steady = Merge(self._rest) if any(self._rest) else None, Merge(self._weights or sizes)
        if self._total is not None:
            self._end = self._total - sum(origin)
        elif self._weights is None:
            self._end = sum(max(0, size - count) for count, size in zip(origin, sizes, strict=True))
        else:
            self._end = LONGEST

    def track(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Yield the loader's batches, and count each one as consumed when it is handed over.

        It goes on from the present position, also if a load changes that in the middle of the loop.
        """
        return self._track(loader, self._batch_size_of(loader))

    def _track(self, loader: DataLoader[Any], batch_size: int) -> Iterator[Any]:
        batches: Iterator[Any] | None = None
        reader = object()
        while True:
            self._fetching = True
            try:
                if batches is None or self._reader is not reader:
                    self._reader, self._untracked = reader, False
                    batches = self._start(loader)
                batch = next(batches, _END)
            finally:
                self._fetching = False
            if batch is _END:
                return
            self._position += min(batch_size, self._left()) * self._world_size
            self._untracked = False
            yield batch

    def _start(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Start the loader under a forked generator: drawing its workers' seed would shift dropout after a resume."""
        point = repr((self._seed, self._rank, sum(self._origin) + self._position))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(xxhash.xxh3_64_intdigest(point.encode()))
            return iter(loader)

    def _batch_size_of(self, loader: DataLoader[Any]) -> int:
        if not isinstance(loader, DataLoader):
            raise CheckpointError(f"track() takes a DataLoader, not {type(loader).__name__}.")
        batcher = loader.batch_sampler
        source = loader.sampler if batcher is None else batcher.sampler if isinstance(batcher, BatchSampler) else None
        if source is not self:
            raise CheckpointError("This loader does not read from this sampler. Make it with sampler=.")
        if not getattr(loader, "in_order", True):
            raise CheckpointError("With in_order=False, the batches that were consumed are not known. Leave it on.")
        if (size := sum(_sizes_of(loader.dataset))) != sum(self._sizes):
            raise CheckpointError(
                f"The loader's dataset has {size:,} samples, and the sampler's has {sum(self._sizes):,}. "
                "Give both the same one."
            )
        return batcher.batch_size if isinstance(batcher, BatchSampler) else 1

    def __iter__(self) -> Iterator[int]:
        """This rank's samples from the present position on. Iterating does not move the position."""
        world_size, start = self._world_size, self._position
        stop = start + self._left() * world_size
        block = world_size * max(1, min(1024, 2**18 // world_size))
        for at in range(start, stop, block):
            for index in self._indices(at, min(at + block, stop)):
                self._untracked |= not self._fetching
                yield index

    def __len__(self) -> int:
        """The samples that this rank has yet to consume."""
        if self._weights is not None and self._total is None:
            raise TypeError("A BlendedSampler with weights and no total is endless, so it has no length.")
        return self._left()

    def _left(self) -> int:
        return max(0, self._end - self._position) // self._world_size

    def _indices(self, start: int, stop: int) -> list[int]:
        opening, pieces = sum(self._rest), []
        if self._opening and start < opening:
            pieces.append(self._opening.stretch(start, min(stop, opening)))
        if stop > opening:
            parts, numbers = self._steady.stretch(max(0, start - opening), stop - opening)
            pieces.append((parts, numbers + np.array(self._rest)[parts]))
        parts, numbers = (np.concatenate(each)[self._rank :: self._world_size] for each in zip(*pieces, strict=True))
        numbers, sizes = numbers + np.array(self._origin)[parts], np.array(self._sizes)
        items = shuffled(numbers, sizes[parts], parts, self._seed) if self._shuffle else numbers % sizes[parts]
        indices: list[int] = (items + (np.cumsum(sizes) - sizes)[parts]).tolist()
        return indices

    def _consumed(self) -> list[int]:
        opening = sum(self._rest)
        counts: Ints
        if self._opening and self._position < opening:
            counts = self._opening.counts(self._position)
        else:
            counts = self._steady.counts(self._position - opening) + self._rest
        consumed: list[int] = (counts + self._origin).tolist()
        return consumed

    def state_dict(self) -> dict[str, Any]:
        """Return the position. `consumed` has the samples that all ranks together have had from each part."""
        if self._untracked:
            raise StateError(
                "This BlendedSampler was read without track(), so it cannot tell which samples were consumed and "
                "which were only prefetched. Write the loop as `for batch in sampler.track(loader)`."
            )
        return {
            "consumed": tuple(self._consumed()),
            "origin": tuple(self._origin),
            "sizes": tuple(self._sizes),
            "weights": tuple(self._weights or ()),
            "seed": self._seed,
            "shuffle": self._shuffle,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with this sampler's own weights and total. Parts may have been appended."""
        try:
            consumed, origin, sizes = (
                [_whole(name, count, 0, 2**63 - 1 if name == "sizes" else LONGEST) for count in state[name]]
                for name in ("consumed", "origin", "sizes")
            )
            weights, seed, shuffle = list(state["weights"]), state["seed"], state["shuffle"]
            if any(first > count for first, count, _ in zip(origin, consumed, sizes, strict=True)):
                raise ValueError("its counts run backwards")
        except (CheckpointError, KeyError, TypeError, ValueError) as error:
            raise StateError(f"This is not the state of a BlendedSampler: {error!r}.") from None
        if len(sizes) > len(self._sizes):
            raise StateError(
                f"The sampler was saved with {len(sizes)} datasets, and has {len(self._sizes)} now. They are known by "
                "their places: to retire one, keep it and give it a weight of 0."
            )
        for part, (count, saved, size) in enumerate(zip(consumed, sizes, self._sizes, strict=False)):
            if count and saved != size:
                raise StateError(
                    f"Dataset {part} had {saved:,} samples when the sampler was saved, and has {size:,} now, so "
                    "samples would be repeated and skipped. Append new data as a dataset of its own."
                )
        if shuffle != self._shuffle or (shuffle and seed != self._seed):
            raise StateError(
                f"The sampler was saved with seed={seed} and shuffle={shuffle}. Give it the same: in another order, "
                "samples would be repeated and skipped."
            )
        if sizes == self._sizes and weights == (self._weights or []):
            self._move_to(origin, sum(consumed) - sum(origin))
        else:
            self._move_to(consumed + [0] * (len(self._sizes) - len(sizes)), 0)


def _sizes_of(dataset: object) -> list[int]:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise CheckpointError(f"A BlendedSampler needs a dataset with a length and indices, not {type(dataset)}.")
    ends = dataset.cumulative_sizes if isinstance(dataset, ConcatDataset) else [len(dataset)]
    if not ends[-1]:
        raise CheckpointError("The dataset is empty.")
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def _checked_weights(weights: Iterable[float], sizes: list[int]) -> list[float]:
    numbers = None
    if not isinstance(weights, str | bytes | Mapping | set):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            numbers = [float(weight) for weight in weights]
    if numbers is None or len(numbers) != len(sizes):
        raise CheckpointError(f"weights must list a number for each part of the ConcatDataset, {len(sizes)} in all.")
    for part, (weight, size) in enumerate(zip(numbers, sizes, strict=True)):
        if not 0 <= weight < math.inf:
            raise CheckpointError(f"The weight of dataset {part} is {weight}. It must be finite, and 0 or more.")
        if weight and not size:
            raise CheckpointError(f"Dataset {part} is empty, so its weight must be 0, not {weight}.")
    if not any(numbers):
        raise CheckpointError("All weights are 0. At least one must be positive.")
    return numbers


def _whole(name: str, value: Any, lowest: int, highest: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and lowest <= (number := operator.index(value)) <= highest:
            return number
    raise CheckpointError(f"{name} must be an int from {lowest} to {highest:,}, not {value!r}.")
