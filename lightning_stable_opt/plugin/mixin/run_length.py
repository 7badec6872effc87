"""What a schedule needs to know from the Trainer."""

import math
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_stable_opt.config.schema import Batching, Config, NamedSchedule, RunLength
from lightning_stable_opt.plugin.compat import callbacks_of


class Start(NamedTuple):
    """Where the schedules begin, as the Trainer counts. Only `reset_time` moves it."""

    global_step: int = 0
    epoch: int = 0


def steps_per_update(trainer: Trainer, config: Config) -> int:
    """Under manual optimization, `global_step` counts the step of each optimizer."""
    return 1 if trainer.lightning_module.automatic_optimization else len(config.entries)


def describe_run(trainer: Trainer | None, config: Config, start: Start, has_data: bool = False) -> RunLength:
    """The part of the run that follows `start`. With `has_data`, the training data is already set up."""
    if trainer is None:
        return RunLength()
    schedules = [entry.scheduler for entry in config.entries if entry.scheduler is not None]
    named = [each for each in schedules if isinstance(each, NamedSchedule)]
    lengthless = any(each.needs_length for each in schedules if not isinstance(each, NamedSchedule))
    if not (named or lengthless or has_data):
        # Asking for the length makes Lightning set the data up early, so it is not done needlessly.
        return RunLength(world_size=trainer.world_size, accumulation=trainer.accumulate_grad_batches)

    in_epochs = lengthless or any(duration.unit == "ep" for each in named for duration in each.durations)
    epochs = trainer.max_epochs if trainer.max_epochs is not None and trainer.max_epochs >= 0 else None
    if trainer.train_dataloader is None and (in_epochs or epochs is not None):
        trainer.fit_loop.setup_data()
    epoch_steps: tuple[int, ...] = ()
    if trainer.train_dataloader is not None and trainer.num_training_batches < math.inf:
        epoch_steps = tuple(
            math.ceil(trainer.num_training_batches / n) for n in accumulation_by_epoch(trainer)
        )

    # Lightning's own estimate assumes one optimizer, and that accumulation never changes.
    per_update = steps_per_update(trainer, config)
    limits = [] if trainer.max_steps == -1 else [math.ceil(trainer.max_steps / per_update)]
    if epochs is not None and epoch_steps:
        limits.append(RunLength(epoch_steps=epoch_steps).steps_in(max(epochs, 1)))
    total = max(0, min(limits) - start.global_step // per_update) if limits else None
    epoch_steps = epoch_steps[min(start.epoch, len(epoch_steps) - 1) :] if any(epoch_steps) else ()
    epochs = None if epochs is None else max(0, epochs - start.epoch)
    if total is not None and epoch_steps and trainer.max_steps != -1:
        until_max_steps = math.ceil(total / epoch_steps[-1])
        epochs = until_max_steps if epochs is None else min(epochs, until_max_steps)
    batching = Batching()
    if trainer.lightning_module.automatic_optimization:
        batches = int(trainer.num_training_batches) if epoch_steps else None
        batching = Batching(batches, tuple(accumulation_by_epoch(trainer)))
    sizes = trainer.world_size, trainer.accumulate_grad_batches
    return RunLength(
        total, epoch_steps, *sizes, epochs, batching, start.global_step // per_update, start.epoch
    )


def accumulation_by_epoch(trainer: Trainer) -> list[int]:
    for callback in callbacks_of(trainer):
        # `GradientAccumulationScheduler`, from either of Lightning's namespaces.
        if hasattr(callback, "get_accumulate_grad_batches") and hasattr(callback, "epochs"):
            return [callback.get_accumulate_grad_batches(epoch) for epoch in range(max(callback.epochs) + 1)]
    return [trainer.accumulate_grad_batches]
