"""A step of the Hugging Face Trainer to resume from: one of shardkeep's, or one that the stock Trainer saved."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable
from typing import Any

import torch

import shardkeep as sk
from shardkeep._support import FoundStep, log, manifests
from shardkeep.integrations._trainer_position import Position

TRAINER_STATE = "trainer_state.json"
_WEIGHTS = r"(adapter_|pytorch_)?model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?"
_STATE = re.compile(rf"{_WEIGHTS}|pytorch_model_fsdp(_0|\.bin)|optimizer(_0|\.pt|\.bin)|scheduler\.pt")
_SMALL_STATE = re.compile(r"scaler\.pt|rng_state(_[0-9]+)?\.pth")


def found_at(path: str, load: Callable[..., Any]) -> FoundStep:
    """Return a step that is outside the run. `load` is `shardkeep.load` with the run's settings."""
    is_stock = os.path.isfile(os.path.join(path, TRAINER_STATE)) and not manifests.generations(os.listdir(path))
    return FoundStep(path, "" if is_stock else "shardkeep", lambda state, **options: load(state, path, **options))


def open_step(found: FoundStep, load: Callable[..., Any]) -> OwnStep | StockStep:
    return OwnStep(found) if found.format == "shardkeep" else StockStep(found.path, load)


class OwnStep:
    """`files` are the small files that the Trainer wrote, such as its state, by name."""

    def __init__(self, found: FoundStep) -> None:
        self._found, state = found, dict[str, Any](position=None)
        try:
            report = found.load(state)
        except sk.StateError as error:
            raise sk.StateError(
                f"{found.path} was not saved by a Trainer. To start from its weights, load them with shardkeep.load."
            ) from error
        self.position: Position | None = Position(**state["position"])
        self.files = report.files
        self.has_optimizer = any(key.partition("/")[0] == "optimizer" for key in report.skipped)

    def load(self, state: dict[str, Any], module: torch.nn.Module) -> None:
        # A dict of adapters would take in the entries that it lacks.
        self._found.load(state, extra="error" if isinstance(state["model"], dict) else "restore")


class StockStep:
    position = None

    def __init__(self, path: str, load: Callable[..., Any]) -> None:
        self._path, self._load = path, load
        try:  # the stock Trainer writes this file last
            with open(os.path.join(path, TRAINER_STATE), "rb") as file:
                json.load(file)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise sk.NotFoundError(
                f"{path} has no manifest and no whole {TRAINER_STATE}: it is absent, or its save did not finish."
            ) from None
        names = os.listdir(path)
        if "latest" in names:
            raise sk.StateError(
                f"DeepSpeed saved {path}, and the Trainer's schedule cannot be resumed from that. shardkeep.load reads "
                "the model and the optimizer from its global_step folder."
            )
        others = (name for name in names if not _STATE.fullmatch(name))
        self.files = {name: self._at(name) for name in others if os.path.isfile(self._at(name))}
        self._optimizer = next((name for name in ("optimizer.pt", "optimizer.bin", "optimizer_0") if name in names), "")
        self.has_optimizer = bool(self._optimizer)
        self._weights = next((name for name in ("pytorch_model_fsdp_0", "pytorch_model_fsdp.bin") if name in names), "")

    def _at(self, name: str) -> str:
        return os.path.join(self._path, name)

    def load(self, state: dict[str, Any], module: torch.nn.Module) -> None:
        """The generators and the loss scale are left to the stock Trainer, which finds them among `files`."""
        is_partial = isinstance(state["model"], dict) and self._weights == "pytorch_model_fsdp.bin"
        self._load({"model": state["model"] if is_partial else module}, self._at(self._weights))
        if "optimizer" not in state:
            return
        target = {"model": module, "optimizer": state["optimizer"]}  # the model gives the parameters their names
        self._load(target, self._at(self._optimizer), allow_missing="model")
        state["scheduler"].load_state_dict(torch.load(self._at("scheduler.pt"), weights_only=True))


def remove_stock_files(path: str) -> None:
    """Remove the stock checkpoint that a step has replaced. `from_pretrained` would open it as if it were the step."""
    try:
        for name in sorted(os.listdir(path) if os.path.isdir(path) else (), key=lambda name: name != TRAINER_STATE):
            if name == TRAINER_STATE or _STATE.fullmatch(name) or _SMALL_STATE.fullmatch(name):
                with contextlib.suppress(FileNotFoundError):  # another node may be first
                    (shutil.rmtree if os.path.isdir(each := os.path.join(path, name)) else os.remove)(each)
    except OSError as error:
        log.warning("%s still has files of the checkpoint that it replaced: %s", path, error)
