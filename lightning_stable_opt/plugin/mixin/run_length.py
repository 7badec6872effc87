"""What a schedule needs to know from the Trainer."""

import math

from lightning.pytorch import Trainer

from lightning_stable_opt.config.schema import NamedSchedule, RunLength, Schedule
from lightning_stable_opt.plugin.compat import callbacks_of


def describe_run(trainer: Trainer | None, schedule: Schedule | None) -> RunLength:
    if trainer is None:
        return RunLength()
    if not isinstance(schedule, NamedSchedule):
        # Asking for the length makes Lightning set the data up early, so it is not done needlessly.
        return RunLength(world_size=trainer.world_size, accumulation=trainer.accumulate_grad_batches)

    estimate = trainer.estimated_stepping_batches
    # Lightning gives infinity for an endless run, and -1 for data of unknown length.
    total = int(estimate) if 0 <= estimate < math.inf else None
    if trainer.train_dataloader is None and any(duration.unit == "ep" for duration in schedule.durations):
        trainer.fit_loop.setup_data()  # The estimate skips this where only max_steps is set.

    epoch_steps: tuple[int, ...] = ()
    if trainer.train_dataloader is not None and 0 < trainer.num_training_batches < math.inf:
        epoch_steps = tuple(
            math.ceil(trainer.num_training_batches / n) for n in _accumulation_by_epoch(trainer)
        )
        if trainer.max_epochs and trainer.max_epochs > 0:
            # The estimate assumes that accumulation never changes.
            total = RunLength(epoch_steps=epoch_steps).steps_in(trainer.max_epochs)
            total = total if trainer.max_steps == -1 else min(total, trainer.max_steps)
    return RunLength(total, epoch_steps, trainer.world_size, trainer.accumulate_grad_batches)


def _accumulation_by_epoch(trainer: Trainer) -> list[int]:
    for callback in callbacks_of(trainer):
        # `GradientAccumulationScheduler`, from either of Lightning's namespaces.
        if hasattr(callback, "get_accumulate_grad_batches") and hasattr(callback, "epochs"):
            return [callback.get_accumulate_grad_batches(epoch) for epoch in range(max(callback.epochs) + 1)]
    return [trainer.accumulate_grad_batches]
