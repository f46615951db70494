"""Checkpoints for the Hugging Face Trainer and TRL: `class Trainer(ShardkeepMixin, SFTTrainer)`.

The Trainer has no place to plug in. So its own methods run on a scratch folder, with those that write tensors turned
off. What they write there, such as `trainer_state.json` or a subclass's files, commits with the tensors, and is put
into such a folder again at a resume.
"""

# ruff: noqa: E402
from __future__ import annotations

from shardkeep.integrations._hosts import require

require("transformers", "transformers")

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from shardkeep.integrations import _trainer_checks as checks
from shardkeep.integrations._trainer_export import export_model
from shardkeep.integrations._trainer_run import Run

__all__ = ["ShardkeepMixin"]

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


@dataclass
class _Session:
    """All that the mixin stores in a Trainer, under one name that no subclass will take."""

    run: Run | None = None
    trial: Any = None
    resume_from: str | bool | None = None
    output_dir: str | None = None  # which the Trainer is to take for its own
    writes_tensors: bool = True


class ShardkeepMixin(_Base):  # type: ignore[misc]
    """Gives a Trainer async, atomic checkpoints that resume at any world size. List it before the Trainer's class.

    Attributes:
        checkpoint_options: Options of `Checkpointer`. With "root", the checkpoints go there and not to `output_dir`.
        wait_before_on_save: Whether the callbacks' `on_save` is called only once the checkpoint is durable. By default
            it is, if any of them may read the checkpoint there.
    """

    checkpoint_options: ClassVar[Mapping[str, Any]] = {}
    wait_before_on_save: ClassVar[bool | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(ShardkeepMixin)]:
            raise TypeError(f"List ShardkeepMixin before the Trainer in the bases of {cls.__name__}.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        checks.check_release()
        checks.check_overrides(type(self), ShardkeepMixin)
        for each in (*args, *kwargs.values()):
            if isinstance(each, transformers.TrainingArguments):
                checks.check_arguments(each)  # before the Trainer starts DeepSpeed or makes a repository
        self._shardkeep = _Session()
        super().__init__(*args, **kwargs)
        checks.check_arguments(self.args)
        checks.check_trainer(self, self.checkpoint_options)
        self.add_callback(_Requests(self._shardkeep))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As the Trainer's. True resumes from the newest whole checkpoint, or starts afresh if there has been none."""
        is_path = isinstance(resume_from_checkpoint, os.PathLike)
        self._shardkeep.resume_from = os.fspath(resume_from_checkpoint) if is_path else resume_from_checkpoint
        return super().train(None, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the folder that `from_pretrained` opens. If the model is sharded, all ranks call this and write."""
        if not self._shardkeep.writes_tensors:
            return
        folder = os.fspath(output_dir or self.args.output_dir)
        is_flat = isinstance(self.model, FullyShardedDataParallel)
        is_sharded = is_flat or any(isinstance(each, DTensor) for each in self.model.state_dict().values())
        if not is_sharded and "://" not in folder:  # scripts call this on rank 0 alone
            super().save_model(folder, _internal_call)
            return
        if is_sharded or self.is_world_process_zero():
            export_model(self, folder, is_sharded)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with _running(self, kwargs.get("trial")) as run:
            resume_from = self._shardkeep.resume_from = kwargs["resume_from_checkpoint"] or self._shardkeep.resume_from
            kwargs["resume_from_checkpoint"] = str(run.scratch / "resumed") if resume_from else None
            return super()._inner_training_loop(*args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        # The run's length depends on the step that it resumes from, and only a load shows which step is whole.
        if (run := self._shardkeep.run) and not run.start:
            return run.begin(dataloader, self._shardkeep.resume_from)
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        found, run = super()._init_training_state(*args, **kwargs), self._shardkeep.run
        if not (run and run.start and run.prepared):
            return found
        self.state.best_model_checkpoint = run.best
        skipped = 0 if self.args.ignore_data_skip else run.start.skipped
        return run.start.epoch, skipped * self.args.gradient_accumulation_steps

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        run = self._shardkeep.run
        return (run and run.prepared) or super()._prepare_for_training(max_steps, train_dataloader, None)

    def _save_checkpoint(self, model: Any, trial: Any = None) -> None:
        stock = super()._save_checkpoint

        def write_files(folder: str) -> None:
            with _diverted(self._shardkeep, folder, writes_tensors=False):
                stock(model, trial)

        with _running(self, trial) as run:
            run.save(write_files)

    def _get_output_dir(self, trial: Any) -> Any:
        return self._shardkeep.output_dir or super()._get_output_dir(trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._shardkeep.writes_tensors:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if self._shardkeep.writes_tensors:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self._shardkeep.writes_tensors:
            super()._save_rng_state(output_dir)

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        with _running(self, trial) as run:
            run.checkpointer.finish()
            with _diverted(self._shardkeep, str(run.scratch), writes_tensors=True):  # or it would remove steps itself
                output = super()._finalize_training(trial, *args, **kwargs)
            run.remove_last()
        return output

    def _load_best_model(self) -> None:
        with _running(self, self._shardkeep.trial) as run:
            run.load_best()


@contextlib.contextmanager
def _running(trainer: ShardkeepMixin, trial: Any) -> Iterator[Run]:
    """Yield the run that is under way, or else one that ends with the block."""
    session = trainer._shardkeep
    if session.run:
        yield session.run
        return
    with tempfile.TemporaryDirectory(prefix="shardkeep-") as scratch:
        session.run, session.trial = Run(trainer, super(ShardkeepMixin, trainer), trial, Path(scratch)), trial
        try:
            with session.run.checkpointer:
                yield session.run
        finally:
            session.run = None


@contextlib.contextmanager
def _diverted(session: _Session, output_dir: str | None, writes_tensors: bool) -> Iterator[None]:
    session.output_dir, session.writes_tensors = output_dir, writes_tensors
    try:
        yield
    finally:
        session.output_dir, session.writes_tensors = None, True


class _Requests(transformers.TrainerCallback):
    """Passes on what the Checkpointer's `preemption` and `save_every_seconds` ask for."""

    def __init__(self, session: _Session) -> None:
        self._session = session

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session.run:
            request = self._session.run.checkpointer.request()
            control.should_save |= request.save
            control.should_training_stop |= request.stop
