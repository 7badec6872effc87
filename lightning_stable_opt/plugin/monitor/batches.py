"""Where training stands when a loss arrives."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_stable_opt.optim import shards
from lightning_stable_opt.plugin import compat


class Batch(NamedTuple):
    step: int  # as the loggers count
    epoch: int
    batch_idx: int
    micro_batches: int  # in a full step; Lightning has divided the loss by this
    slack: float  # how many times noisier than the others an epoch's short last batch is


class Batches:
    def __init__(self, trainer: Trainer) -> None:
        self.current = Batch(0, 0, 0, 1, 1.0)
        self._trainer = trainer
        self._usual_size = 0
        self._losses = 0

    def begin(self, batch: object, batch_idx: int) -> None:
        trainer = self._trainer
        self._usual_size = self._usual_size or _size(batch)
        size = _size(batch) if trainer.is_last_batch else 0
        slack = math.sqrt(self._usual_size / size) if 0 < size < self._usual_size else 1.0
        step = compat.logged_step(trainer)
        self.current = Batch(step, trainer.current_epoch, batch_idx, trainer.accumulate_grad_batches, slack)
        self._losses = 0

    def number_loss(self) -> int | None:
        """Count a backward. Each of a batch's losses has a history of its own, as a GAN's two need.

        None where an optimizer evaluates the batch again, as in a line search.
        """
        self._losses += 1
        repeated = self._losses > 1 and self._trainer.lightning_module.automatic_optimization
        return None if repeated else self._losses - 1


def as_number(loss: Tensor) -> Tensor:
    loss = shards.whole(loss.detach())
    return loss.float().mean() if loss.ndim else loss


def _size(batch: object) -> int:
    """The length of its first tensor, or 0."""
    if isinstance(batch, Tensor):
        return batch.size(0) if batch.ndim else 0
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(_size, parts)), 0)
