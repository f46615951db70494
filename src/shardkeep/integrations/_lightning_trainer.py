"""The checkpoint methods of a Trainer's strategy.

A checkpoint has the keys of Lightning's own dict, as the hooks left it. A load builds that dict again and gives it to
Lightning, which calls the hooks and then has the strategy put the weights and the optimizers' state in place.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, MutableSequence
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer

import shardkeep as sk
from shardkeep._support import Classes, Encoder, Path, Policy, log, plain_name, some
from shardkeep.integrations import _lightning_state as states
from shardkeep.integrations._lightning_loading import Reading, Route, dig
from shardkeep.integrations._lightning_options import WithOptions
from shardkeep.integrations._lightning_paths import Found, Paths

_LOADERS = ("loops", "fit_loop", "state_dict", "combined_loader")
_WEIGHTS = ("state_dict", "current_model_state")  # the second is WeightAveraging's
_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_HYPER_PARAMETER_CLASSES = ("hparams_type", "datamodule_hparams_type")
_SAME_ON_ALL_RANKS = (
    "epoch", "global_step", "pytorch-lightning_version", "lr_schedulers", "hparams_name", "datamodule_hparams_name",
)  # fmt: skip
_WAIT_AFTER_EXCEPTION = 30.0  # seconds for the other ranks to raise too


class TrainerCheckpoints(WithOptions, Strategy):
    _removed: tuple[str, ...] = ()  # by rank 0, which has yet to tell the other nodes
    _may_have_removed = False  # the same on all ranks
    _is_alone = False  # after an exception that the other ranks did not have

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._module.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return states.named_state(optimizer, states.parameter_names(self._module))

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None) -> None:
        paths = self._paths(storage_options)
        if self._module.trainer.interrupted:
            paths = self._paths_after_exception(paths)
        if paths.collective:
            self._prune_other_nodes()
        paths.save(self._state_of(checkpoint), filepath)
        self._may_have_removed = True

    def _paths_after_exception(self, paths: Paths) -> Paths:
        """Choose between saving together and alone. The other ranks may be stuck in a training step, and never come."""
        if not self._is_alone:
            try:
                dataclasses.replace(paths, timeout=min(paths.timeout, _WAIT_AFTER_EXCEPTION)).run_on_all("save")
                return paths
            except sk.CheckpointError as error:
                if not (self._is_replicated and self.is_global_zero):
                    reason = "Only rank 0 saves alone" if self._is_replicated else "A sharded model needs them all"
                    raise sk.CheckpointError(
                        f"Rank {paths.rank} saved no checkpoint, since not every rank had the exception. "
                        f"{reason}. {error}",
                        ranks=error.ranks,
                    ) from error
                log.warning("Not every rank had the exception, so rank 0 saves alone, with only its own state.")
                self._is_alone = True
        return dataclasses.replace(paths, collective=False, save_options={})

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_alone:
            super().barrier(*args, **kwargs)  # type: ignore[safe-super]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._is_alone else super().reduce_boolean_decision(decision, all)

    def _state_of(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        # A rank that saves alone cannot tell what differs by rank, so it claims nothing of the user's for the others.
        own = sk.PerRank if self._is_alone else states.Own
        state: dict[str, Any] = {}
        for key, value in checkpoint.items():
            if key in _WEIGHTS:
                state[key] = states.Weights(value, self._module)
            elif key == "callbacks":
                state[key] = {name: own(each) for name, each in value.items()}
            elif key in ("optimizer_states", "loops"):
                state[key] = value
            elif key in _HYPER_PARAMETERS:
                if self.is_global_zero:  # a run's name may hold the time, and its arguments the rank
                    state[key] = states.Own(self._storable(key, value))
            elif key in (*_SAME_ON_ALL_RANKS, type(self.precision_plugin).__qualname__):
                state[key] = states.Own(value)
            elif key not in _HYPER_PARAMETER_CLASSES:
                state[key] = own(value)
        if isinstance(loop := dig(state, _LOADERS[:-1]), dict) and _LOADERS[-1] in loop:
            # Equal positions are no sign that they hold at another world size: each counts its own rank's batches.
            loop[_LOADERS[-1]] = sk.PerRank(loop[_LOADERS[-1]])
        return state

    def _storable(self, key: str, hyper_parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Drop hyperparameters that are not plain data. A resume never reads them, so they must not fail the save."""
        kept = {}
        for name, value in _plain(hyper_parameters).items():
            try:
                Encoder(Classes(), arrays=True).encode(value, key)
                kept[name] = value
            except sk.StateError:
                continue
        if lost := [repr(name) for name in hyper_parameters if name not in kept]:
            log.warning(
                "These %s are not plain data, and are not saved: %s. Pass them to load_from_checkpoint yourself, and "
                "name them in save_hyperparameters(ignore=...).",
                key,
                some(lost),
            )
        return kept

    def remove_checkpoint(self, filepath: Path) -> None:
        """Remove a checkpoint on rank 0 only. With a metric that differs by rank, others make other calls, or none."""
        if self.is_global_zero:
            self._paths().remove(filepath)
            self._removed += (str(filepath),)

    def _prune_other_nodes(self) -> None:
        if self._may_have_removed:
            removed, self._removed, self._may_have_removed = list(self._removed), (), False
            self._paths().remove_on_other_nodes(removed)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self._prune_other_nodes()

    def on_train_end(self) -> None:
        super().on_train_end()
        self._prune_other_nodes()

    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> dict[str, Any]:
        module, paths = self._module, self._paths()
        found = paths.find(checkpoint_path)
        is_fitting = module.trainer.state.fn == "fit"
        present = set(map(plain_name, module.state_dict()))
        sharded = states.sharded_weights(module)
        # Weights that the model lacks would be read whole, which is of use only to a hook that renames them.
        reads_all = not sharded or module.strict_loading or is_overridden("on_load_checkpoint", module)

        def like(route: Route) -> object:
            """Find the sharded parameter that a route names. Optimizer state and averaged weights use those names."""
            names = (plain_name(name) for name in route if isinstance(name, str))
            return next((sharded[name] for name in names if name in sharded), None)

        def should_read(route: Route) -> bool:
            if len(route) == 2 and route[0] == "state_dict":
                return reads_all or route[1] in present
            return is_fitting or not (route == ("optimizer_states",) or _is_lightnings_optimizer(found.kind, route))

        reading = Reading(found, like, should_read, self._is_replicated)
        checkpoint = reading.run(paths, self._resume_policies(found, is_fitting), weights_only, {})
        for key in [key for key in checkpoint if _is_lightnings_optimizer(found.kind, (key,))]:
            checkpoint.setdefault("optimizer_states", {})[int(key.removeprefix("optimizer_"))] = checkpoint.pop(key)
        if isinstance(numbered := checkpoint.get("optimizer_states"), dict):
            checkpoint["optimizer_states"] = [numbered[number] for number in sorted(numbered)]
        if "pytorch-lightning_version" not in checkpoint:
            raise sk.StateError(
                f"{found.path} was not saved by a Trainer: it has {some(map(repr, checkpoint))}. To start from its "
                "weights, call shardkeep.load in the module's configure_model()."
            )
        for key in checkpoint.keys() & _WEIGHTS:
            checkpoint[key] = states.as_named_in(module, checkpoint[key])
        return checkpoint

    def _resume_policies(self, found: Found, is_fitting: bool) -> dict[str, Policy]:
        """Return the per-rank policies. Progress, scores (schedulers' too) and timers are rank 0's, as in Lightning."""
        loaders, kinds = "/".join(_LOADERS), (ModelCheckpoint, EarlyStopping, Timer)
        callbacks = self._module.trainer.callbacks  # type: ignore[attr-defined]
        names = [cls.__qualname__ for cls in (*kinds, *map(type, callbacks)) if issubclass(cls, kinds)]
        defaults: dict[str, Policy] = {loaders: "error" if isinstance(self._per_rank, Mapping) else self._per_rank}
        for pattern in ("loops", "lr_schedulers", *(f"callbacks/{name}{end}" for name in names for end in ("", "{*"))):
            defaults[pattern] = "first"
        policies = self._policies(found, defaults)
        if not is_fitting:
            del policies[loaders]
            policies = {loaders: "keep", **policies}
        return policies

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        states.load_module(self._module, checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        names = states.parameter_names(self._module)
        # Not strict: a hook empties the list to start with fresh optimizers.
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            states.load_optimizer(optimizer, saved, names)


def _is_lightnings_optimizer(kind: str, route: Route) -> bool:
    """Whether `route` is an `optimizer_N`, which Lightning's distributed checkpoints have in place of a list."""
    return kind == "distributed" and len(route) == 1 and str(route[0]).removeprefix("optimizer_").isdecimal()


def _plain(value: Any) -> Any:
    """Containers of other classes, such as OmegaConf's, as dicts and lists."""
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, MutableSequence) and type(value) is not bytearray else value
