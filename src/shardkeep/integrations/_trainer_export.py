"""`save_model` as an export, into a folder that may hold the run's checkpoints."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import shardkeep as sk
from shardkeep._support import DEFAULT_TIMEOUT, WEIGHT_FILE, directory_at, log, open_collective, resolve_group

_STAGED = ".shardkeep-model"


def settings_of(trainer: Any) -> dict[str, Any]:
    """Return those of the Checkpointer's options that a load or an export takes too."""
    return {name: value for name, value in trainer.checkpoint_options.items() if name in ("timeout", "storage_options")}


def save_processor(trainer: Any, folder: Path) -> dict[str, str]:
    processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    if processor is not None and trainer.is_world_process_zero():
        processor.save_pretrained(folder)
    return files_in(folder)


def files_in(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): str(path) for path in folder.rglob("*") if path.is_file()}


def export_model(trainer: Any, folder: str, collective: bool) -> None:
    adapters, settings = getattr(trainer.model, "peft_config", None) or {}, settings_of(trainer)
    with tempfile.TemporaryDirectory(prefix="shardkeep-") as scratch:
        if trainer.is_world_process_zero():
            torch.save(trainer.args, os.path.join(scratch, "training_args.bin"))
        files = save_processor(trainer, Path(scratch))
        export: Callable[[str], object] = partial(
            sk.export, trainer.model, to="peft" if adapters else "hf", files=files, collective=collective, **settings
        )
        if "://" in folder:
            export(folder)
            return
        try:
            if len(adapters) > 1:
                raise sk.StateError("It has several adapters.")
            _export_into(folder, export, settings.get("timeout", DEFAULT_TIMEOUT))
        except sk.StateError as error:  # on all ranks. At the end of a run, a slow save is better than none.
            if trainer.is_world_process_zero():
                log.warning("The model is gathered on rank 0, since it cannot be written in parallel. %s", error)
            gathering = StateDictOptions(full_state_dict=True, cpu_offload=True)
            trainer._save(folder, get_model_state_dict(trainer.model, options=gathering))


def _export_into(folder: str, export: Callable[[str], object], timeout: float) -> None:
    """Export to a hidden folder inside `folder`, and then move the files up."""
    staged = os.path.join(folder, _STAGED)

    def on_first_rank(work: Callable[[], object]) -> None:
        with open_collective("save_model", folder, timeout, resolve_group(None, True)) as call:
            if call.rank == 0:
                call.run(work, f"writing to {folder}")
            call.barrier()

    on_first_rank(lambda: shutil.rmtree(staged, ignore_errors=True))
    export(staged)
    on_first_rank(lambda: _move_up(staged, folder))


def _is_listing(name: str) -> bool:
    return bool(WEIGHT_FILE.match(name)) and "-of-" not in name


def _move_up(staged: str, folder: str) -> None:
    """The file that `from_pretrained` looks for goes first and comes last, so no instant has a mix of two models."""
    for name in sorted(filter(WEIGHT_FILE.match, os.listdir(folder)), key=_is_listing, reverse=True):
        os.remove(os.path.join(folder, name))
    files = files_in(Path(staged))
    for name in sorted(files, key=_is_listing):
        os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
        os.replace(files[name], os.path.join(folder, name))
    shutil.rmtree(staged)
    directory_at(folder).sync()
