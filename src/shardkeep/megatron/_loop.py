"""What `install()` replaces in Megatron-LM's training loop, which does some of its saving and loading itself.

With `--ckpt-format fsdp_dtensor` or `torch_dcp`, the loop calls `torch.distributed.checkpoint`. torch is never patched:
the loop's module gets a view of it in which those calls are ours.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata

from shardkeep import CheckpointError, NotFoundError
from shardkeep._support import DCP_NOTE, Path, directory_at, discovery, log, manifests
from shardkeep.integrations.dcp import ShardkeepReader
from shardkeep.megatron import _trackers
from shardkeep.megatron._claims import refuse_msc, side_collective
from shardkeep.megatron._lowering import register_classes
from shardkeep.megatron._saving import Saving
from shardkeep.megatron.dist_checkpointing.strategies.async_utils import _request_for

Function = Callable[..., Any]


class Loop:
    """Wrappers for functions of `megatron.training.checkpointing`. Each takes the original as its first argument."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._trackers = [_trackers.TRAIN_STATE] * hasattr(module, "read_train_state") + [_trackers.TRACKER]

    def save_checkpoint(self, original: Function, *args: Any, **options: Any) -> Any:
        given, settings = inspect.signature(original).bind(*args, **options).arguments, self._module.get_args()
        non_persistent = bool(given.get("non_persistent_ckpt"))
        if non_persistent and settings.non_persistent_ckpt_type == "local":
            _say_bypassed("--non-persistent-ckpt-type local")
        elif (given.get("ckpt_format") or settings.ckpt_format) == "torch":
            _say_bypassed("--ckpt-format torch")
        interval = getattr(settings, "save_retain_interval", None)
        with _trackers.loop_save(_trackers.LoopSave(self._trackers, interval, non_persistent)):
            return original(*args, **options)

    def load_checkpoint(self, original: Function, *args: Any, **options: Any) -> Any:
        given, settings = inspect.signature(original).bind(*args, **options).arguments, self._module.get_args()
        load = given.get("load_dir", getattr(settings, given.get("load_arg", "load")))
        roots = [load, settings.pretrained_checkpoint]
        if settings.non_persistent_ckpt_type == "global":
            roots.append(settings.non_persistent_global_ckpt_dir or (load and os.path.join(load, "non_persistent")))
        for root in [settings.save, *roots]:  # `save` too, or the job would train until its first save
            refuse_msc(root)
        step = given.get("ckpt_step", getattr(settings, "ckpt_step", None))
        for root in filter(None, roots):
            lacked, run = _trackers.agree(root, self._trackers, step, given.get("checkpoint_group"))
            if run and settings.save and os.path.realpath(root) == os.path.realpath(settings.save):
                _trackers.Tracking.run = run
            if lacked and getattr(settings, "use_checkpoint_args", False):
                raise CheckpointError(
                    f"Some nodes lacked the latest files of {root} when --use-checkpoint-args was applied, so their "
                    "ranks may have built another model. They have the files now: start the job again."
                )
        return original(*args, **options)

    def load_args(self, original: Function, settings: Any, load_arg: str = "load", *args: Any, **options: Any) -> Any:
        """A node that lacks `--ckpt-step` goes on to `load_checkpoint`, which fetches its files and stops the job."""
        try:
            return original(settings, load_arg, *args, **options)
        except FileNotFoundError:
            step = getattr(settings, "ckpt_step", None)
            if not step or directory_at(getattr(settings, load_arg)).is_folder(f"iter_{step:07d}"):
                raise
            return settings

    def checkpoint_format(self, original: Function, path: Path, *args: Any, **options: Any) -> Any:
        directory = directory_at(path)
        manifest = discovery.find([directory]).manifest if manifests.generations(directory.names()) else None
        if manifest is None or DCP_NOTE not in manifest.notes:
            return original(path, *args, **options)
        uses_fsdp = getattr(args[0], "use_megatron_fsdp", False) if args else options.get("use_megatron_fsdp")
        return "fsdp_dtensor" if uses_fsdp else "torch_dcp"


@functools.cache
def _say_bypassed(flag: str) -> None:
    log.warning("With %s, Megatron writes the checkpoint itself, and not through shardkeep.", flag)


def plan_async(original: Function, state_dict: Any, writer: Any, *args: Any, **options: Any) -> Any:
    """In place of `save_state_dict_async_plan`, which other code than the loop may call too."""
    if _trackers.Tracking.within is None:
        return original(state_dict, writer, *args, **options)
    return _saving_of(state_dict, writer.checkpoint_dir)


def request_async(original: Function, writer: Any, planned: Any, *args: Any, **options: Any) -> Any:
    """In place of `get_save_and_finalize_callbacks`."""
    return _request_for(planned) if isinstance(planned, Saving) else original(writer, planned, *args, **options)


def _saving_of(state_dict: dict[str, Any], path: Path) -> Saving:
    """Make a save of the loop's state. As in DCP, an unsharded entry is saved once, by the lowest rank that has it."""
    refuse_msc(path)
    state = {name: value for name, value in state_dict.items() if name.startswith(("model", "optimizer"))}
    generators = state_dict.get("rng_state")  # with fsdp_dtensor, a dict keyed by the TP and PP ranks
    regions = list(generators) if isinstance(generators, dict) else []
    with side_collective("Megatron save") as call:
        owners = call.gather(regions, _first_holders, (list[str], dict[str, int]))
    if call.rank == 0:
        state = dict(state_dict)
    elif generators and (own := {region: generators[region] for region in regions if owners[region] == call.rank}):
        state["rng_state"] = own
    return Saving(path, state, {DCP_NOTE: True})


def _first_holders(held: list[list[str]]) -> dict[str, int]:
    return {region: rank for rank, regions in reversed(list(enumerate(held))) for region in regions}


class _NoCheckpoint(NotFoundError, FileNotFoundError):
    """The loop takes a `FileNotFoundError` to mean that the run starts afresh."""


class Reader(ShardkeepReader):
    def __init__(self, path: Path) -> None:
        refuse_msc(path)
        register_classes()
        super().__init__(path, per_rank="first")

    def read_metadata(self) -> Metadata:
        if directory_at(self.checkpoint_id).kind() == "absent":
            raise _NoCheckpoint(f"{self.checkpoint_id} does not exist.")
        return super().read_metadata()


class _View:
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **names: Any) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def torch_for_the_loop() -> object:
    def save(state_dict: dict[str, Any], storage_writer: Path) -> None:
        _saving_of(state_dict, storage_writer).run()

    def load(state_dict: dict[str, Any], checkpoint_id: Path) -> None:
        dcp.load(state_dict, storage_reader=Reader(checkpoint_id))

    checkpoint = _View(dcp, save=save, load=load, FileSystemWriter=os.fspath, FileSystemReader=Reader)
    return _View(torch, distributed=_View(torch.distributed, checkpoint=checkpoint))
