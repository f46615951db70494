"""What the mixin needs of the Hugging Face Trainer, and what it refuses when one is built."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import transformers

from shardkeep import Checkpointer, CheckpointError
from shardkeep._support import some
from shardkeep.integrations._hosts import check_methods

#: The methods that the mixin replaces or calls, with their parameters.
METHODS = {
    "train": "resume_from_checkpoint trial ignore_keys_for_eval",
    "_inner_training_loop": "batch_size args resume_from_checkpoint trial ignore_keys_for_eval",
    "set_initial_training_values": "args dataloader",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_finalize_training": "trial num_train_samples start_time",
    "_get_output_dir": "trial",
    "_get_train_sampler": "train_dataset",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_scaler": "output_dir",
    "_save_rng_state": "output_dir",
    "_save": "output_dir state_dict",
    "save_model": "output_dir _internal_call",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_scaler": "checkpoint",
    "_load_best_model": "",
}
#: For each of transformers' own callbacks with an `on_save`, the setting without which that reads no checkpoint.
UPLOAD_SETTINGS = {
    "WandbCallback": "_log_model",
    "MLflowCallback": "_log_artifacts",
    "ClearMLCallback": "_log_model",
    "FlyteCallback": "sync_checkpoints",
    "DVCLiveCallback": "_log_model",
    "SwanLabCallback": "",
    "TrackioCallback": "",
    "TrainerCallback": "",
}
_NEVER_CALLED = ("_save", "_load_from_checkpoint")
_NOT_PASSED_ON = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state", "_load_best_model")
_SET_BY_ARGUMENTS = {"name": "checkpoint-N is the Trainer's", "group": "all ranks save", "collective": "all ranks save"}


def check_release() -> None:
    release = f"transformers {transformers.__version__}"
    if not transformers.__version__.startswith("5."):
        raise CheckpointError(f"ShardkeepMixin does not know {release}. Install transformers 5.27.")
    check_methods(transformers.Trainer, METHODS, release, "transformers 5.27")


def check_overrides(cls: type, mixin: type) -> None:
    """Refuse a class that keeps state of its own in a method that would not be called."""
    classes = cls.__mro__[: cls.__mro__.index(transformers.Trainer)]
    for at, each in enumerate(classes):
        skipped = _NEVER_CALLED + (_NOT_PASSED_ON if at > classes.index(mixin) else ())
        if each is not mixin and (name := next((name for name in skipped if name in vars(each)), None)):
            advice = "Write its files in _save_checkpoint and read them in _load_optimizer_and_scheduler"
            raise _unserved(f"{each.__name__}, since a checkpoint would go without its {name}", advice)


def check_arguments(args: Any) -> None:
    if args.deepspeed or getattr(args, "deepspeed_plugin", None):
        raise _unserved(
            "DeepSpeed, which keeps the weights and the optimizer in buffers of its own", "Use FSDP2 or DDP"
        )
    if args.push_to_hub and args.hub_strategy != "end" and args.save_strategy != "no":
        raise _unserved(
            "a push to the Hub at each save, since a checkpoint is no model folder", "Set hub_strategy='end'"
        )
    if "://" in str(args.output_dir):
        raise CheckpointError(
            "The Trainer writes its logs and its model to output_dir, so that must be local. For checkpoints in a "
            f"bucket, set checkpoint_options = {{'root': {args.output_dir!r}}} in the class."
        )


def check_trainer(trainer: Any, options: object) -> None:
    if not isinstance(options, Mapping):
        raise CheckpointError(f"checkpoint_options must be a dict of the Checkpointer's options, not {options!r}.")
    if fixed := [f"{name!r} ({reason})" for name, reason in _SET_BY_ARGUMENTS.items() if name in options]:
        raise CheckpointError(f"checkpoint_options cannot set {some(fixed)}.")
    if unknown := [repr(name) for name in options if name not in inspect.signature(Checkpointer).parameters]:
        raise CheckpointError(f"checkpoint_options has {some(unknown)}, which is no option of the Checkpointer.")
    if trainer.args.device.type not in ("cpu", "cuda"):
        raise _unserved(f"the device {trainer.args.device.type}", "Use CUDA or the CPU")
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if plugin and plugin.fsdp_version != 2 and getattr(trainer.model, "peft_config", None):
        raise _unserved("PEFT under FSDP1, which flattens the adapters into the base model", "Use FSDP2")


def _unserved(what: str, advice: str) -> CheckpointError:
    return CheckpointError(f"ShardkeepMixin does not support {what}. {advice}, or leave the mixin out.")


def reads_checkpoint(callback: Any) -> bool:
    """Whether a callback's `on_save` may expect the checkpoint's folder to be there."""
    owner = next((cls for cls in type(callback).__mro__ if "on_save" in vars(cls)), None)
    if owner is None or not owner.__module__.startswith("transformers.") or owner.__name__ not in UPLOAD_SETTINGS:
        return True
    setting = UPLOAD_SETTINGS[owner.__name__]
    value = getattr(callback, setting, True) if setting else False
    return getattr(value, "value", value) not in (None, False, "false", "end")
