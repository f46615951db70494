"""Where the Trainer is in its data, and how a run goes on from there when its global batch has changed."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple


class Schedule(NamedTuple):
    """What `Trainer.set_initial_training_values` returns. `batch` is the samples of one step, over all ranks."""

    epochs: int
    steps_per_epoch: int
    examples: int
    samples: int
    batch: int
    batches_per_epoch: int
    steps: int

    @property
    def is_stream(self) -> bool:
        return self.epochs == sys.maxsize


class Position(NamedTuple):
    """The whole epochs that are done, and the samples of the next. `batch` is 0 if `samples` is an estimate."""

    epoch: int
    samples: int
    batch: int
    world_size: int


class Start(NamedTuple):
    """The epoch to begin with, the steps of it to skip, and what is not as in an unbroken run."""

    schedule: Schedule
    epoch: int = 0
    skipped: int = 0
    warning: str = ""


def position_at(epoch: float, schedule: Schedule, accumulation: int, world_size: int) -> Position:
    """`epoch` is that of the `TrainerState`, which counts the batches of an epoch as a fraction."""
    done, batches = divmod(round(epoch * schedule.batches_per_epoch), schedule.batches_per_epoch)
    return Position(done, batches // accumulation * schedule.batch, schedule.batch, world_size)


def stock_position(epoch: float, step: int, schedule: Schedule, accumulation: int, world_size: int) -> Position:
    """The stock Trainer does not store its global batch. It is taken as unchanged if the step fits the epoch."""
    done, steps = divmod(step, schedule.steps_per_epoch)
    if schedule.is_stream:
        return Position(0, step * schedule.batch, 0, world_size)
    if math.isclose(epoch, done + steps * accumulation / schedule.batches_per_epoch):
        return Position(done, steps * schedule.batch, schedule.batch, world_size)
    return Position(int(epoch), int(epoch % 1 * schedule.examples), 0, world_size)


def resume(position: Position, step: int, schedule: Schedule, world_size: int, by_epochs: float, fixed: bool) -> Start:
    """Return how to go on after `step`.

    Args:
        by_epochs: The epochs that the run is to last, or 0 if it lasts a number of steps.
        fixed: Whether the order of the samples is the same for any batch and world size.
    """
    skipped, repeated = divmod(position.samples, schedule.batch)
    passed = position.epoch * schedule.steps_per_epoch + skipped
    if passed != step and not schedule.is_stream:  # some steps had another batch
        steps = step + math.ceil(by_epochs * schedule.steps_per_epoch) - passed if by_epochs else schedule.steps
        steps = max(steps, step)
        schedule = schedule._replace(steps=steps, epochs=math.ceil((passed + steps - step) / schedule.steps_per_epoch))
    lines = []
    if schedule.is_stream and not position.batch:
        text = "The stock Trainer stores no data position. If the global batch has changed, this one is NOT exact."
        return Start(schedule, schedule.epochs if step >= schedule.steps else 0, skipped, text)
    if position.batch != schedule.batch:
        was = f"was {position.batch}" if position.batch else "or the dataset has changed"
        lines.append(f"The global batch {was}, and is now {schedule.batch}. The run now ends at step {schedule.steps}.")
    if not fixed and (position.batch, position.world_size) != (schedule.batch, world_size):
        lines.append(
            "The order of this data may depend on the batch and the world size, so the data position is NOT exact: "
            "samples of this epoch may be repeated or left out."
        )
    elif not position.batch:
        lines.append(
            "The stock Trainer stores no data position, so this one is NOT exact, by up to one of its batches."
        )
    elif repeated:
        lines.append(f"The data position is NOT exact: {repeated} samples are repeated, and none is left out.")
    elif lines:
        lines.append("No sample is repeated or left out.")
    # The stock loop would take one more step in a run that has ended.
    return Start(schedule, schedule.epochs if step >= schedule.steps else position.epoch, skipped, " ".join(lines))
