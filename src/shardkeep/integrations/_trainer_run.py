"""The checkpoints of one `Trainer.train` call: what a step holds, which steps stay, and how a run resumes."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import shardkeep as sk
from shardkeep._support import FoundStep, TrainerCheckpointer, adapter_state, describe, log, wait_for_pending
from shardkeep.integrations._trainer_checks import reads_checkpoint
from shardkeep.integrations._trainer_export import files_in, save_processor, settings_of
from shardkeep.integrations._trainer_position import Schedule, Start, position_at, resume, stock_position
from shardkeep.integrations._trainer_steps import TRAINER_STATE, found_at, open_step, remove_stock_files


class Run:
    """`stock` has the methods of `trainer` as they are without the mixin."""

    def __init__(self, trainer: Any, stock: Any, trial: Any, scratch: Path) -> None:
        self._trainer, self._stock, self._args, self.scratch = trainer, stock, trainer.args, scratch
        options = dict(trainer.checkpoint_options)
        self.root = os.fspath(options.pop("root", self._args.output_dir))
        if (below := os.path.relpath(stock._get_output_dir(trial), self._args.output_dir)) != ".":
            self.root = os.path.join(self.root, below)  # a trial of a search
        self._limit = 0 if "keep_last" in options else max(self._args.save_total_limit or 0, 0)
        if self._limit:  # one place is left to `_kept`
            options["keep_last"] = max(self._limit - (self._args.metric_for_best_model is not None), 1)
        options |= {"name": "checkpoint-{step}", "on_save": partial(self._saved, options.get("on_save"))}
        self.checkpointer = TrainerCheckpointer(self.root, **options)
        self._load = partial(sk.load, **settings_of(trainer))
        self._steps: list[int] = []  # that led to the current one
        self._files: dict[str, str] | None = None  # that every step has
        self.start: Start | None = None
        #: After a resume: the wrapped model with the loader, and the best checkpoint.
        self.prepared: Any = None
        self.best: str | None = None

    def path(self, step: int) -> str:
        return os.path.join(self.root, f"checkpoint-{step}")

    def step_at(self, path: str | None) -> int | None:
        """Return the number of the step at `path`, if that is in this run."""
        number = _number_in(path or "")
        return number if path and number is not None and _resolved(path) == _resolved(self.path(number)) else None

    def _warn(self, *message: Any) -> None:
        if self._trainer.is_world_process_zero():
            log.warning(*message)

    def _state(self, with_optimizer: bool) -> dict[str, Any]:
        trainer = self._trainer
        if self._files is None:
            processor = save_processor(trainer, self.scratch / "processor")
            self._files = describe(trainer.model, str(self.scratch)) | processor
        state = {
            "model": adapter_state(trainer.model, self._files, getattr(trainer.optimizer, "state", ())) or trainer.model
        }
        if with_optimizer:
            state |= {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler, "rng": sk.RNG()}
            state["scaler"] = [trainer.accelerator.scaler.state_dict()] if trainer.accelerator.scaler else []
        return state

    def save(self, write_files: Callable[[str], None]) -> None:
        """Save the current step. `write_files` has the Trainer write its small files under a folder."""
        trainer, args = self._trainer, self._args
        step, is_best = trainer.state.global_step, trainer.state.best_global_step == trainer.state.global_step
        wait_for_pending()  # the last save may still read its files
        shutil.rmtree(self.scratch / "step", ignore_errors=True)
        (folder := self.scratch / "step" / f"checkpoint-{step}").mkdir(parents=True)
        write_files(str(folder.parent))
        if is_best:  # the Trainer has put the scratch folder there
            trainer.state.best_model_checkpoint = self.path(step)
            trainer.state.save_to_json(str(folder / TRAINER_STATE))
        state = self._state(trainer.optimizer is not None and not args.save_only_model)
        schedule = self.start.schedule if self.start else self.schedule(trainer.get_train_dataloader())
        position = position_at(trainer.state.epoch or 0, schedule, args.gradient_accumulation_steps, args.world_size)
        self._steps = [*(each for each in self._steps if each < step), step]
        self.checkpointer.save(
            step,
            state | {"position": position._asdict()},
            metric=trainer.state.best_metric if is_best else None,
            files=(self._files or {}) | files_in(folder) if trainer.is_world_process_zero() else None,
            keep=self._kept(),
        )
        if trainer.wait_before_on_save or self._readers():
            self.checkpointer.wait()

    def _kept(self) -> list[int]:
        """The best step counts towards `save_total_limit`. If it is among the latest, one more of those stays."""
        best = self.step_at(self._trainer.state.best_model_checkpoint)
        latest = self._steps[-self._limit :] if self._limit else []
        return [*(latest[:-1][:1] if best is None or best in latest else ()), *([] if best is None else [best])]

    def _readers(self) -> list[str]:
        callbacks = self._trainer.callback_handler.callbacks if self._trainer.wait_before_on_save is None else ()
        return [type(each).__name__ for each in callbacks if reads_checkpoint(each)]

    def _saved(self, on_save: Callable[[Any], object] | None, metrics: Any) -> None:
        if self._args.should_save:
            remove_stock_files(self.path(metrics.step))
        if on_save:
            on_save(metrics)

    def schedule(self, dataloader: Any) -> Schedule:
        schedule = Schedule(*self._stock.set_initial_training_values(self._args, dataloader))
        if not self._trainer.accelerator.split_batches:
            return schedule
        return schedule._replace(batch=self._trainer._train_batch_size * self._args.gradient_accumulation_steps)

    def begin(self, dataloader: Any, resume_from: str | bool | None) -> Schedule:
        """Resume if asked to, and return the length of the run."""
        self.start = Start(self.schedule(dataloader))
        if resume_from:
            step = self._visit(resume_from, partial(self._resume, self.start.schedule, dataloader))
            if self.prepared is None:
                self._check_fresh()
            self._steps = [] if step is None else [each for each in self.checkpointer.listed() if each <= step]
        for name in self._readers() if self._args.save_strategy != "no" else ():
            advice = "If it does not, set wait_before_on_save = False in the Trainer's class."
            self._warn("Training waits for each save, since %s.on_save may read the checkpoint. %s", name, advice)
        return self.start.schedule

    def load_best(self) -> None:
        def load(found: FoundStep) -> None:
            open_step(found, self._load).load(self._state(False), self._trainer.model)

        self._visit(self._trainer.state.best_model_checkpoint, load)

    def remove_last(self) -> None:
        """With `save_total_limit=1`, a run that has reached its end leaves only its best step."""
        state = self._trainer.state
        is_other = self.step_at(state.best_model_checkpoint) not in (None, state.global_step)
        if self._limit == 1 and is_other and state.global_step >= state.max_steps:
            self.checkpointer.remove(state.global_step)

    def _visit(self, path: str | bool, load: Callable[[FoundStep], None]) -> int | None:
        """Call `load` with the checkpoint at `path`, or with the newest. Return its step if it is one of this run."""
        step = self.step_at(path) if isinstance(path, str) else None
        if isinstance(path, str) and step is None:
            load(found_at(path, self._load))
            return None
        return self.checkpointer.restore_with(load, step)

    def _check_fresh(self) -> None:
        folders = (each for each in Path(self._args.output_dir).glob("checkpoint-*/") if any(each.iterdir()))
        others = {_number_in(str(each)) or 0: str(each) for each in folders if self.step_at(str(each)) is None}
        if max(others, default=0):
            raise sk.NotFoundError(
                f"{self.root} has no checkpoint, but output_dir has. To go on from there, pass "
                f"resume_from_checkpoint={others[max(others)]!r} once."
            )
        self._warn("%s has no checkpoint, so training starts at step 0.", self.root)

    def _resume(self, schedule: Schedule, dataloader: Any, found: FoundStep) -> None:
        trainer, args, step = self._trainer, self._args, open_step(found, self._load)
        saved = transformers.TrainerState.load_from_json(step.files[TRAINER_STATE])
        position = step.position or stock_position(
            saved.epoch or 0, saved.global_step, schedule, args.gradient_accumulation_steps, args.world_size
        )
        by_epochs = args.num_train_epochs if args.max_steps < 0 else 0
        start = resume(position, saved.global_step, schedule, args.world_size, by_epochs, self._has_fixed_order())
        if self.prepared is None:
            self.prepared = self._stock._prepare_for_training(start.schedule.steps, dataloader, None)
        elif trainer._created_lr_scheduler:  # it was made for a step that turned out to be damaged
            trainer.lr_scheduler = None
            trainer.callback_handler.lr_scheduler = trainer.create_scheduler(start.schedule.steps)
        step.load(state := self._state(step.has_optimizer), trainer.model)
        self.start, self.best = start, self._find_best(saved.best_model_checkpoint, found.path)

        (folder := self.scratch / "resumed").mkdir()
        saved.best_model_checkpoint = None  # the Trainer would look for it on the local disk
        saved.save_to_json(str(folder / TRAINER_STATE))
        for name in step.files.keys() - {TRAINER_STATE}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(os.path.abspath(step.files[name]))
        if step.position and step.has_optimizer:
            self._stock._save_rng_state(str(folder))  # the Trainer takes it back once it has skipped the batches
            if state["scaler"] and trainer.accelerator.scaler:
                trainer.accelerator.scaler.load_state_dict(state["scaler"][0])
        trainer._load_optimizer_and_scheduler(str(folder))  # neither is there, but a subclass's own files may be
        if trainer.accelerator.scaler:
            trainer._load_scaler(str(folder))
        if start.warning and not args.ignore_data_skip:
            self._warn("%s", start.warning)
        if not step.has_optimizer:
            self._warn("%s has only the model, so the optimizer and its schedule start afresh.", found.path)

    def _has_fixed_order(self) -> bool:
        trainer, methods = self._trainer, ("_get_train_sampler", "get_train_dataloader")
        is_stock = all(getattr(type(trainer), name) is getattr(transformers.Trainer, name) for name in methods)
        is_stream = isinstance(trainer.train_dataset, torch.utils.data.IterableDataset)
        return is_stock and not is_stream and self._args.train_sampling_strategy in ("random", "sequential")

    def _find_best(self, best: str | None, resumed: str) -> str | None:
        """Return where the best checkpoint is now. The run may have been moved, or have begun in another folder."""
        if best is None or (number := _number_in(best)) is None:
            return None
        if number in self.checkpointer.listed():  # which is empty after a resume from outside the run
            return self.path(number)
        for path in (os.path.join(os.path.dirname(resumed.rstrip("/")), f"checkpoint-{number}"), best):
            if self.step_at(path) is None and (os.path.isdir(path) or "://" in path):
                return path
        self._warn("The best checkpoint, %s, is gone. Only a better one will be loaded at the end.", best)
        return None


def _number_in(path: str) -> int | None:
    match = re.search(r"(?:^|/)checkpoint-(0|[1-9][0-9]{0,17})/*\Z", path)
    return int(match[1]) if match else None


def _resolved(path: str) -> str:
    return path.rstrip("/") if "://" in path else os.path.realpath(os.path.expanduser(path))
