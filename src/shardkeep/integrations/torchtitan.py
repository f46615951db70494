"""A checkpoint manager for torchtitan: `config.checkpointer = ShardkeepCheckpointManager.Config()`."""

# ruff: noqa: E402
from __future__ import annotations

from shardkeep.integrations._hosts import check_methods, require

require("torchtitan", "torchtitan")

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
import torchtitan

import shardkeep as sk
from shardkeep._support import FoundStep, TrainerCheckpointer, directory_at, log, some

if not torchtitan.__version__.startswith(("0.4.", "0.0.0")):  # a checkout has no version
    raise sk.CheckpointError(f"shardkeep does not know torchtitan {torchtitan.__version__}. Install torchtitan 0.4.")

from torchtitan.components.checkpointer import CheckpointManager

__all__ = ["ShardkeepCheckpointManager"]

#: The methods that the manager replaces or calls, with their parameters.
_METHODS = {
    "load": "step",
    "_load_checkpoint": "states checkpoint_id from_hf from_quantized",
    "_find_load_step": "folder max_step",
    "_states_to_load": "model_only",
    "_flattened_model_states_sd": "state_dict",
    "_save": "curr_step last_step",
    "_should_save": "curr_step last_step",
    "_is_purge_exempt": "step",
    "_create_checkpoint_id": "step folder",
    "maybe_wait_for_saving": "",
    "_close": "",
}
_SETTINGS = ("storage_options", "timeout")  # a load and an export take these too
_OPTIONS = (
    *("local_dir", "local_keep_last", "upload_every", "replicas", "link_unchanged", "files", "keep_every"),
    *("staging_bytes", "check_replicas", "check_finite", "save_every_seconds", "continue_on_failure", "on_save"),
    *_SETTINGS,
)


class ShardkeepCheckpointManager(CheckpointManager):  # type: ignore[misc]
    """torchtitan's `CheckpointManager`, with shardkeep's checkpoints. It also resumes from those that DCP saved.

    torchtitan builds it from a `ShardkeepCheckpointManager.Config`. That has the fields of `CheckpointManager.Config`,
    and `options`, a dict of the Checkpointer's options such as `local_dir` and `replicas`.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):  # type: ignore[misc]
        options: dict[str, Any] = dataclasses.field(default_factory=dict)
        """Options of shardkeep's Checkpointer, such as `local_dir` and `replicas`."""

    def __init__(self, config: Config, **parts: Any) -> None:
        check_methods(CheckpointManager, _METHODS, f"torchtitan {torchtitan.__version__}", "torchtitan 0.4")
        if unknown := [repr(name) for name in config.options if name not in _OPTIONS]:
            raise sk.CheckpointError(f"options cannot set {some(unknown)}. It takes {', '.join(_OPTIONS)}.")
        self._checkpointer: TrainerCheckpointer | None = None
        # The base class would start a process group for its async saves, and a thread for its pruning.
        without: dict[str, Any] = {"async_mode": "disabled", "keep_latest_k": 0}
        super().__init__(dataclasses.replace(config, **without), **parts)
        self._blocks = config.async_mode == "disabled"
        self._settings = {name: value for name, value in config.options.items() if name in _SETTINGS}
        self._storage = _Storage(self._settings.get("storage_options"))
        self._exempt: set[int] = set()
        keep_last = config.keep_latest_k or None
        self._checkpointer = TrainerCheckpointer(self.folder, name="step-{step}", keep_last=keep_last, **config.options)

    @property
    def _steps(self) -> TrainerCheckpointer:
        assert self._checkpointer is not None
        return self._checkpointer

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Resume from `step` or the newest whole one. With none, do the initial load that the config asks for."""
        restored = self._steps.restore_with(self._resume, None if step == -1 else step)
        self._exempt = set(filter(self._is_purge_exempt, self._steps.listed()))
        return restored is not None or bool(super().load())

    def _find_load_step(self, folder: str = "", max_step: int | None = None) -> int:
        return -1  # the base class is asked only for the initial load

    def _resume(self, found: FoundStep) -> None:
        if found.format not in ("shardkeep", "dcp"):
            raise sk.NotFoundError(f"{found.path} is an export, or a save that did not finish.")
        saved = {key.partition("/")[0] for key in found.load({}).skipped}
        is_seed = os.path.basename(found.path) == "step-0"
        states = self._states_to_load(is_seed)
        if "train_state" in states and "train_state" not in saved:
            raise sk.NotFoundError(f"{found.path} has only the model.")
        skipped = self._fill(states, found).skipped
        if weights := [repr(key) for key in skipped if key.partition("/")[0] not in self.states and "." in key]:
            raise sk.StateError(f"{found.path} has weights that this model lacks: {some(weights)}.")
        if "ema" in self.states and "ema" not in states:
            self.states["ema"].load_state_dict({})  # which starts it from the weights

    def _fill(self, states: Mapping[str, Any], found: FoundStep) -> Any:
        state = self._as_dicts(states)
        if "dp_world_size" in (loader := state.get("dataloader", {})):
            found.load(saved := {"dataloader": {"dp_world_size": None}}, extra="ignore")
            if (size := saved["dataloader"]["dp_world_size"]) != loader["dp_world_size"]:
                raise sk.StateError(
                    f"{found.path} has the data positions of {size} data-parallel ranks, and this job has "
                    f"{loader['dp_world_size']}. torchtitan's loader cannot resume from that. To go on with the data "
                    "from its start, set exclude_from_loading=['dataloader'] for one run, and change the data's seed."
                )
            if found.format == "shardkeep":  # a loader's state takes another form once it has run
                state["dataloader"] = dict.fromkeys(loader)
        report = found.load(state, per_rank={"train_state": "first"})
        for name, each in states.items():
            each.load_state_dict(state if name == "model" else state[name])
        return report

    def _as_dicts(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """As under DCP: the weights are top-level keys, and the ranks' dicts are merged by key."""
        flat = self._flattened_model_states_sd(dict(states))
        return {name: each.state_dict() if name in states else each for name, each in flat.items()}

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        def load(state: Any, **options: Any) -> Any:
            return sk.load(state, checkpoint_id, cast=True, **options, **self._settings)

        if from_quantized:  # each model's adapter brings a reader for its own packing
            super()._load_checkpoint(states, checkpoint_id, from_hf=from_hf, from_quantized=True)
        elif from_hf:
            load(weights := self.sd_adapter.to_hf(self._as_dicts(states)))
            states["model"].load_state_dict(self.sd_adapter.from_hf(weights))
        else:
            self._fill(states, FoundStep(checkpoint_id, "", load))

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        is_due = self._steps.request().save and not self.load_only
        if not (is_due or self._should_save(curr_step, last_step)):
            return False
        if not (last_step and self.last_save_model_only):
            self._save_step(curr_step, self._as_dicts(self.states), self._blocks or last_step)
            return True
        self._steps.finish()  # the root must have a step to resume from
        weights = {
            name: each.to(self.export_dtype) if torch.is_tensor(each) and each.is_floating_point() else each
            for name, each in self.states["model"].state_dict().items()
        }
        if not self.last_save_in_hf:
            self._save_step(curr_step, weights, True)
            return True
        try:
            assets = self.sd_adapter.hf_assets_path
            files = assets if assets and os.path.isdir(assets) else None
            path, state = self._create_checkpoint_id(curr_step), {"model": self.sd_adapter.to_hf(weights)}
            sk.export(state, path, to="hf", files=files, overwrite=True, **self._settings)
        except (sk.StateError, sk.ExistsError):
            log.error("The export of step %d is refused, so the step is saved as a checkpoint.", curr_step)
            self._save_step(curr_step, self._as_dicts(self.states), True)
            raise
        return True

    def _save_step(self, step: int, state: dict[str, Any], wait: bool) -> None:
        self._exempt.update(filter(self._is_purge_exempt, [step]))
        self._steps.save(step, state, keep=self._exempt)
        if wait:
            self._steps.wait()

    def maybe_wait_for_saving(self) -> None:
        if self._checkpointer:
            self._checkpointer.wait()

    def _close(self) -> None:
        checkpointer, self._checkpointer = self._checkpointer, None
        if checkpointer:
            checkpointer.close()

    def __del__(self) -> None:
        """A save that is under way ends by itself. To wait here could block whichever thread collects garbage."""


class _Storage:
    """What the base class asks of the storage for an initial load. Its own would need fsspec's driver for a bucket."""

    def __init__(self, storage_options: Any) -> None:
        self._options = storage_options

    def isdir(self, path: str) -> bool:
        return directory_at(path, self._options).kind() == "folder"
