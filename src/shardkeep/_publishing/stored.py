"""Versions in a directory or a bucket. They are the steps of a run, and most hold only the changes from the last."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from shardkeep._comm.collective import Collective
from shardkeep._core.boxes import whole
from shardkeep._core.dtypes import ITEMSIZE
from shardkeep._errors import CheckpointError, NotFoundError, log, name_ranks
from shardkeep._formats.native import delta_blocks
from shardkeep._formats.native.manifest import DELTA
from shardkeep._formats.native.writer import WriteItem
from shardkeep._io.buffer_pool import run_each
from shardkeep._io.device_copy import bytes_of, memory_of
from shardkeep._io.source import BLOCK_SIZE, Source
from shardkeep._load.opening import open_manifest
from shardkeep._load.peer_files import PeerFiles
from shardkeep._publishing.snapshot import Snapshot
from shardkeep._publishing.versions import Prepared, Version
from shardkeep._runs.catalog import Catalog
from shardkeep._runs.following import holding
from shardkeep._runs.naming import Naming
from shardkeep._runs.retention import Retention
from shardkeep._runs.steps import Step, line_of
from shardkeep._runs.tier import Tier
from shardkeep._save.arena import Arena
from shardkeep._save.commit import Draft
from shardkeep._save.local_plan import LocalPlan
from shardkeep._save.options import SaveOptions
from shardkeep._save.pipeline import Save
from shardkeep._save.sinks import Batch
from shardkeep._storage import concurrency
from shardkeep._storage.directory import TEMPORARY_PREFIX, Directory
from shardkeep._training.step_save import Series, StepHooks
from shardkeep._training.tiers import Tiers

#: A subscriber that has met damage leaves this in the root.
FULL_REQUEST = "shardkeep-full-version-wanted"


class _Base(NamedTuple):
    """The last version, which is still in memory. `chain` has its save id, after those of the versions below it."""

    number: int
    chain: tuple[str, ...]
    items: dict[str, WriteItem]


class StoredOutlet:
    """One arena has the last version. The next is copied to the other, and its changes are written over the first."""

    def __init__(self, call: Collective, root: Directory, dtype: str | None, keep: int, full_every: int) -> None:
        _check_shared(call, root)
        self.address, self._dtype, self._full_every = root.location, dtype, full_every
        self.tier = Tier(root, Naming(), Retention(keep))
        self.series = Series(Tiers(self.tier, None), None, None)
        self.base: _Base | None = None
        self._arenas = [Arena(), Arena()]
        self._list(call)

    def hooks(self, number: int, since: float) -> _Hooks:
        return _Hooks(self.series, number, since)

    def options(self, number: int) -> SaveOptions:
        return SaveOptions(self.tier.folder(number), True, notes={"step": number, "published": True}, is_step=True)

    def prepare(self, state: Any, options: SaveOptions, saving: Save) -> Prepared:
        snapshot = _Changes(LocalPlan(state), self._dtype, self._arenas[0], saving.call.world_size)
        snapshot.take_base = partial(self._take_base, saving.call, options.notes["step"])

        def publish() -> Any:
            report = saving.run(snapshot, options)
            self.base = _Base(options.notes["step"], (*snapshot.chain, saving.save_id), snapshot.items)
            self._arenas.reverse()
            return report

        return snapshot, publish

    def _list(self, call: Collective) -> list[Step]:
        steps = self.tier.listing(call).steps
        others = (step for step in steps if step.state in ("committed", "foreign") and not step.published)
        if other := next(others, None):
            raise CheckpointError(
                f"{self.tier.folder(other.step).location} is no published version, and a publisher could remove it. "
                "Give the publisher a directory of its own."
            )
        return steps

    def _take_base(self, call: Collective, number: int) -> _Base | None:
        """Return the version to encode the changes from, if the next one need not be full. These are rounds."""
        base, self.base = self.base, None
        steps = self._list(call)
        if is_wanted := call.rank == 0 and FULL_REQUEST in self.tier.catalog.names:
            call.run(lambda: self.tier.root.remove_file(FULL_REQUEST), f"writing to {self.address}")
        present = {step.save_id for step in steps if step.is_committed}
        is_usable = base and number > base.number and len(base.chain) < self._full_every and present >= set(base.chain)
        own = base.chain[-1] if base and is_usable and not is_wanted else ""
        return base if call.gather(own, lambda ids: len(set(ids)) == 1 and bool(ids[0]), (str, bool)) else None

    def close(self) -> None:
        self.base, self._arenas = None, []


class _Hooks(StepHooks):
    """Nothing is listed or swept before the plan, since training waits for that."""

    def before_plan(self, saving: Save, options: SaveOptions) -> None:
        pass

    def before_write(self, saving: Save, options: SaveOptions) -> None:
        super().before_plan(saving, options)


def _check_shared(call: Collective, root: Directory) -> None:
    """A reader of a delta opens its bases by itself, and takes no file from other ranks."""
    if call.world_size == 1 or root.is_object_store:
        return
    name, doing = call.broadcast(TEMPORARY_PREFIX + secrets.token_hex(8), str) or "", f"writing to {root.location}"
    if call.rank == 0:
        call.run(lambda: (root.make(), root.publish(name, b"", durable=False)), doing)
    call.barrier()
    sees = call.run(lambda: root.size(name) is not None, f"reading {root.location}")
    blind = call.gather(sees, lambda ranks: [rank for rank, each in enumerate(ranks) if not each], (bool, list[int]))
    if call.rank == 0:
        call.run(lambda: root.remove_file(name), doing)
    if blind:
        raise CheckpointError(
            f"{root.location} is another directory on {name_ranks(blind)} than on rank 0. Publish to a shared "
            "filesystem, a bucket or a tcp:// address.",
            ranks=blind,
        )


class _Changes(Snapshot):
    take_base: Callable[[], _Base | None]
    #: The snapshot, and the versions that it was stored as the changes from.
    items: dict[str, WriteItem]
    chain: tuple[str, ...] = ()

    def plan(self, call: Collective, options: SaveOptions) -> Draft:
        self._draft = super().plan(call, options)
        return self._draft

    def stage(self, call: Collective, options: SaveOptions) -> Iterator[Batch]:
        self.items = {item.name: item for item in self.take(call, options)}
        written = dict(self.items)

        def encode(item: WriteItem) -> None:
            if base and (changes := _changes(base.items.get(item.name), item)):
                written[item.name] = changes

        if base := self.take_base():
            call.run(lambda: run_each(list(written.values()), encode, concurrency.for_memory()), "comparing")
            if call.gather(any(written[name] is not item for name, item in self.items.items()), any, (bool, bool)):
                self.chain, self._draft.features = base.chain, {*self._draft.features, DELTA}
                options.notes |= {"base": base.chain[-1], "base_name": Naming().of(base.number)}
        yield Batch(list(written.values()), staged=not self.chain)


def _changes(old: WriteItem | None, new: WriteItem) -> WriteItem | None:
    """Return the item that takes the place of `new`, if it is smaller. Its data overwrites that of `old`."""
    if not (old and isinstance(old.data, torch.Tensor) and isinstance(new.data, torch.Tensor)):
        return None
    if old.dtype != new.dtype or (width := ITEMSIZE[new.dtype]) not in delta_blocks.WIDTHS:
        return None
    before, after = (delta_blocks.as_bits(memory_of(each), width) for each in (old.data, new.data))
    if (size := delta_blocks.encode_in_place(before, after, BLOCK_SIZE)) is None:
        return None
    return WriteItem(new.key, whole((size,)), new.name + DELTA, "uint8", size, bytes_of(old.data)[:size])


class StoredFeed:
    def __init__(self, root: Directory) -> None:
        self.address, self._catalog, self._has_warned = root.location, Catalog(root, Naming()), False
        self._damage = ""  # the last that was logged

    def versions(self) -> list[Version]:
        listing = self._catalog.here()
        for step in listing.steps[-1:]:
            if step.damage and step.damage != self._damage:
                self._damage = step.damage
                log.warning("Version %d is passed over. %s", step.step, step.damage)
        steps = line_of(listing.committed)
        return [Version(step.step, step.save_id, step.position) for step in steps]

    @contextlib.contextmanager
    def holding(self, open_call: Callable[[], Collective], version: Version) -> Iterator[None]:
        with holding(open_call, self._catalog.folder(version.number)) as hold:
            if hold and hold.failure and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "A version may be removed while it is read, and a later one is then taken. %s", hold.failure
                )
            yield

    def open(self, call: Collective, version: Version) -> tuple[Source, PeerFiles]:
        self._catalog.forget(version.number)
        source, files = open_manifest(call, self._catalog.folder(version.number))
        if source.save_id != version.save_id:
            raise NotFoundError(f"{source.location} has been published again.")
        return source, files

    def report_damage(self) -> None:
        with contextlib.suppress(CheckpointError):  # a subscriber may have no right to write
            self._catalog.root.publish(FULL_REQUEST, b"A subscriber could not read a version.\n", durable=False)

    def close(self) -> None:
        pass
