"""Make one whole checkpoint from the directories of several nodes."""

from __future__ import annotations

from dataclasses import dataclass

from shardkeep import _progress as progress
from shardkeep._comm.collective import DEFAULT_TIMEOUT, Collective
from shardkeep._formats.native.reader import NativeSource, require_native
from shardkeep._formats.registry import Paths, open_source
from shardkeep._save.options import SaveOptions
from shardkeep._save.payloads import CopyPayload
from shardkeep._save.pipeline import Save
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import Path, directory_at


@dataclass(frozen=True)
class GatherReport:
    """What a copy wrote. The checkpoint at `path` has `bytes`, of which `copied` were not there before."""

    path: str
    bytes: int
    copied: int


def gather(sources: Paths, target: Path) -> GatherReport:
    directory = directory_at(target)
    with Collective("gather", DEFAULT_TIMEOUT) as call:
        source = call.run(lambda: open_source(sources), f"opening {sources}")
        advice = "only that can be copied. `shardkeep convert SRC DST --to shardkeep` takes any format."
        return _copy(call, require_native(source, advice), directory)


def gather_from_ranks(source: Path, target: Path) -> GatherReport | None:
    """Copy a checkpoint from all nodes. Each rank passes its node's directory; rank 0 writes, and gets the report."""
    from shardkeep._comm.process_groups import open_collective, resolve_group
    from shardkeep._load.opening import open_manifest

    with open_collective("gather", "", DEFAULT_TIMEOUT, resolve_group(None, True)) as call:
        opened, _ = open_manifest(call, directory_at(source))
        report = _copy(call, opened, directory_at(target)) if call.rank == 0 else None
        call.barrier()
        return report


def _copy(outer: Collective, source: NativeSource, target: Directory) -> GatherReport:
    def copy() -> GatherReport:
        size = sum(source.manifest.sizes().values())
        progress.expect(size)
        with Save(call := Collective("copy", DEFAULT_TIMEOUT)) as saving, call:
            saving.run(CopyPayload(source), SaveOptions(target, overwrite=True, resume=True))
        return GatherReport(target.location, size, saving.copied_bytes)

    return outer.run(copy, f"copying to {target.location}")
