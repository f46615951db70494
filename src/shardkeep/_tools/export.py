"""`export`: a conversion whose source is the model in the ranks' memory, and whose files the ranks share out."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import torch
import torch.distributed as dist
import xxhash
from torch import nn

from shardkeep._comm.collective import Collective, run_alone_or_here
from shardkeep._comm.interrupts import guarded
from shardkeep._comm.process_groups import check_timeout, resolve_group
from shardkeep._core import keys
from shardkeep._errors import CheckpointError, ExistsError, StateError, log, size, some
from shardkeep._formats import hf_writer
from shardkeep._formats.conversion import Conversion
from shardkeep._formats.foreign import local_files
from shardkeep._formats.registry import detect
from shardkeep._io.phases import Phases
from shardkeep._mapping import adapters
from shardkeep._mapping.model_config import CONFIG
from shardkeep._mapping.transformers_rules import Rules
from shardkeep._save import user_files
from shardkeep._save.async_save import open_after_pending
from shardkeep._save.live_source import LiveSource
from shardkeep._save.local_plan import LocalPlan
from shardkeep._state.markers import Parts
from shardkeep._storage.directory import Directory
from shardkeep._storage.paths import Path, StorageOptions, directory_at
from shardkeep._storage.posix import PosixDirectory
from shardkeep._tools.convert import ConvertReport, dtype_name, parse_size
from shardkeep._tools.live_model import described_module, files_beside, is_module
from shardkeep._tools.output_directory import check_free, staged
from shardkeep._tools.replacing import files_to_replace

Format = Literal["hf", "peft"]

_CLEAN_UP_WAIT = 10.0


@guarded
def export(
    state: Any,
    path: Path,
    *,
    to: Format,
    dtype: torch.dtype | str | None = None,
    files: Mapping[str, Path] | Path | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    timeout: float = 300,
    group: dist.ProcessGroup | None = None,
    collective: bool = True,
) -> ConvertReport:
    """Write a model as the folder that `from_pretrained` opens, with no gather. Every rank calls this.

    Args:
        state: The model, in any layout, or a dict that has it as "model" or as its only module.
        path: A directory that is absent or empty, or a bucket's URL. It appears whole or not at all. On node-local
            disks, it appears on rank 0's node.
        to: "hf" for the whole model, with a plain LoRA adapter merged into it, or "peft" for the adapter alone.
        dtype: The type that floating-point weights are cast to. Those that transformers keeps in float32 stay so.
        files: The tokenizer and other files that go along: a folder, or a dict from names to paths as in `save`. By
            default, those that lie beside the config that the model was made from.
        max_shard_size: The most bytes of tensors in a file: a count, or such as "2GiB". Each file has one writer.
        overwrite: Replace a model at `path`, once the new one is whole. It is an error if `path` holds anything else.
        storage_options: Settings for an object store, beyond those in the environment.
        timeout: Seconds without progress after which every rank raises.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        collective: If false, this rank exports by itself, even inside a job.

    Raises:
        CheckpointError: On every rank.
    """
    call = open_after_pending("export", path, timeout, resolve_group(group, collective))
    with tempfile.TemporaryDirectory(prefix="shardkeep-") as scratch, _Export(call, scratch) as exporting, call:
        check_timeout(timeout)
        if to not in get_args(Format):
            raise CheckpointError(f"The format to export to is one of {', '.join(get_args(Format))}, not {to!r}.")
        target = call.run(lambda: directory_at(path, storage_options, timeout), "reading settings")
        with (phase := Phases("save"))("export"):
            report = exporting.run(
                _model_of(state), target, to, dtype_name(dtype), files, parse_size(max_shard_size), overwrite
            )
    if call.rank == 0:
        log.info("Exported %s to %s in %.2f s.", size(report.bytes), report.path, phase.seconds["export"])
    return report


class _Export:
    """One rank's part in an export. Enter it around the collective, so that a failure is cleared up."""

    def __init__(self, call: Collective, scratch: str) -> None:
        self._call, self._scratch = call, scratch
        self._output = contextlib.ExitStack()

    def __enter__(self) -> _Export:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        def clean_up() -> None:
            self._output.__exit__(kind, error, traceback)

        if error:
            with contextlib.suppress(CheckpointError):  # the storage may be what has failed
                run_alone_or_here("export", clean_up, "clearing up", min(self._call.timeout, _CLEAN_UP_WAIT))

    def run(
        self, model: Any, target: Directory, to: Format, dtype: str | None, files: Any, shard_size: int, overwrite: bool
    ) -> ConvertReport:
        call, local_plan = self._call, LocalPlan({"model": model})
        inner = described_module(model)
        if inner is not None and to == "hf":
            adapters.check_unmerged(inner)
        gathered = self._gather_files(inner, to, files)

        def replaceable() -> tuple[str, ...]:
            if not overwrite:
                return ()
            if (old := detect(target)) and (old.format != "hf" or (old.listing == adapters.WEIGHTS) != (to == "peft")):
                kind = "an adapter" if to == "peft" else "a Hugging Face model"
                raise ExistsError(
                    f"{target.location} is not overwritten: it has a checkpoint that is not {kind}, and an export "
                    "would not replace what that holds. Choose another name."
                )
            return files_to_replace(target, None, [*gathered, CONFIG])

        def begin() -> tuple[Directory, tuple[str, ...]]:
            check_free(target, overwrite)
            replaced = replaceable()
            return self._output.enter_context(staged(target, bool(replaced))), replaced

        own, replaced = call.run(begin, f"creating {target.location}") if call.rank == 0 else (None, ())
        directory, writers = self._find_writers(target, own)
        source = LiveSource(call, local_plan)

        def plan() -> tuple[Conversion, hf_writer.Folder]:
            job = Conversion(source, directory, None, dtype, shard_size, gathered)
            if call.rank:
                job.warn = log.debug
            if inner is not None:
                job.rules = Rules.of_module(inner)
                job.adapter = adapters.active_adapter(inner) if adapters.configs_of(inner) else None
            return job, (hf_writer.plan_model if to == "hf" else hf_writer.plan_adapter)(job)

        planned = call.run(plan, "planning the files") if call.rank == 0 else None
        summary = call.broadcast(planned and _Summary.of(planned[1]), _Summary)
        assert summary is not None
        # A few files go to ranks that lie far apart, and so on many nodes.
        count = len(summary.shards)
        share = [name for at, name in enumerate(summary.shards) if writers[at * len(writers) // count] == call.rank]
        source.share_tree(bool(share))

        def write() -> None:
            job, folder = planned or plan()
            if _Summary.of(folder) != summary:
                raise CheckpointError(
                    f"Rank {call.rank} would write other files than rank 0. Give all ranks the same arguments, and the "
                    "same release of transformers."
                )
            folder.write(job, share)
            directory.sync()

        if share:
            call.run(write, f"writing to {target.location}")
        call.barrier()

        def commit() -> tuple[str, ...]:
            assert planned is not None
            job, folder = planned
            folder.write(job, [name for name in folder.names if name not in summary.shards])
            removed = replaceable() if replaced else ()  # files may have come since
            self._output.close()
            return removed

        removed = call.run(commit, f"writing to {target.location}") if call.rank == 0 else None
        removed = call.broadcast(removed, tuple[str, ...])
        return ConvertReport(target.location, summary.tensors, summary.bytes, replaced=removed or ())

    def _gather_files(self, module: nn.Module | None, to: Format, files: Any) -> dict[str, str]:
        """Return the files that go along. Rank 0 has them all, and the others those that decide the weights."""
        call = self._call
        given = user_files.UserFiles(call.run(lambda: local_files(files, call.rank == 0), "reading files="))
        found = given.bring_to_first(call, PosixDirectory(self._scratch).child("given"))
        if call.rank == 0:
            found = call.run(
                lambda: files_beside(module, to, found, files is None, self._scratch), "writing the config"
            )

        def read() -> dict[str, bytes]:
            return {name: _contents(found[name]) for name in (CONFIG, adapters.CONFIG) if name in found}

        configs = call.broadcast(call.run(read, "reading the config") if call.rank == 0 else None, dict[str, bytes])
        for name, data in (configs or {}).items() if call.rank else ():
            found[name] = os.path.join(self._scratch, name)
            with open(found[name], "wb") as file:
                file.write(data)
        return found

    def _find_writers(self, target: Directory, own: Directory | None) -> tuple[Directory, list[int]]:
        """Return the directory that rank 0 has made, as this rank would reach it, and the ranks that see it."""
        call = self._call
        made = call.broadcast(own and os.fsencode(own.location), bytes) or b""
        directory = target
        if not target.is_object_store:
            directory = PosixDirectory(os.path.dirname(call.run(target.resolved, f"examining {target.location}")))
            directory = directory.child(os.path.basename(os.fsdecode(made)))

        def sees() -> bool:
            return os.fsencode(target.location) == made if target.is_object_store else directory.kind() == "folder"

        def seeing(ranks: list[bool]) -> list[int]:
            return [rank for rank, each in enumerate(ranks) if each]

        return directory, call.gather(call.run(sees, f"looking for {target.location}"), seeing, (bool, list[int]))


class _Summary(NamedTuple):
    """A folder in brief. `shards` are the files of weights, unless the only one is the listing."""

    shards: list[str]
    tensors: int
    bytes: int
    hash: str

    @classmethod
    def of(cls, folder: hf_writer.Folder) -> _Summary:
        tensors = [(file, *item) for file, held in folder.weights.items() for item in held.items()]
        layout = repr([(file, name, each.dtype, each.shape) for file, name, each in tensors])
        shards = [name for name in folder.weights if name != folder.listing]
        size = sum(each.nbytes for _, _, each in tensors)
        return cls(shards, len(tensors), size, xxhash.xxh3_64_hexdigest(layout.encode()))


def _contents(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _model_of(state: Any) -> Any:
    if isinstance(state, nn.Module | Parts):
        return state
    if not isinstance(state, Mapping):
        raise StateError(f"export takes a module, or a dict that has one, and not a {type(state).__name__}.")
    modules = [name for name, each in state.items() if is_module(each)]
    if (name := keys.of_model(state, modules)) is not None:
        return state[name]
    found = f"the modules {some(map(repr, modules))}" if modules else "no module"
    raise StateError(f"The state has {found}, and no 'model'. Pass the model to export by itself.")
