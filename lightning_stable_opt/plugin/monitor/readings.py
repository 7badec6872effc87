"""Getting each optimizer step's numbers: from the step itself if possible, else by an extra read."""

import math
from collections.abc import Callable
from typing import NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.update import Stepper, Update, Wanted, is_releasing, stepper_of
from lightning_stable_opt.plugin import compat, scaling, user_hooks
from lightning_stable_opt.plugin.timeline import Role, Run, Subscriber, Timeline
from lightning_stable_opt.torch_private import unscales_in_its_step


class Reading(NamedTuple):
    """One step of one optimizer."""

    step: int  # as the loggers count
    number: int  # the optimizer's place in the Trainer
    gradients: Report  # unscaled, and from before any clipping
    update: Report | None  # None for another project's optimizer
    ratio: str | None  # what the update's RATIO column holds: "rms" or "trust_ratio"
    scaled: bool  # whether a gradient scaler is at work, under which overflow is routine


class Readings(Subscriber):
    ROLE = Role.MONITOR

    def __init__(
        self, trainer: Trainer, on_reading: Callable[[Reading], None], on_loss: Callable[[Tensor, bool], None]
    ) -> None:
        self._trainer, self._timeline = trainer, Timeline.of(trainer)
        self._on_reading, self._on_loss = on_reading, on_loss
        self._early: dict[Optimizer, Report] = {}
        self._last_read: dict[Optimizer, Update] = {}
        self._due: set[Optimizer] = set()
        self._steppers: set[Stepper] = set()
        self._timeline.subscribe(self)

    @property
    def wanted(self) -> Wanted:
        return Wanted.SIZES if compat.writes_row(self._trainer) else Wanted.NORMS

    def note_loss(self, loss: Tensor, rejected: bool) -> None:
        """Also look for new steppers, because a callback may swap the optimizers."""
        self._on_loss(loss, rejected)
        for optimizer in self._trainer.optimizers:
            if (stepper := stepper_of(optimizer)) is not None and stepper not in self._steppers:
                self._steppers.add(stepper)
                stepper.readers.add(self)
                self._last_read[optimizer] = stepper.latest

    def before_step(self, optimizer: Optimizer) -> None:
        self._due.add(optimizer)
        if not isinstance(optimizer, FusedOptimizer) or self._may_be_edited(optimizer):
            self._measure_early(optimizer)

    def _may_be_edited(self, optimizer: Optimizer) -> bool:
        hooks = () if is_releasing(optimizer) else user_hooks.hooks_around(self._trainer, optimizer)
        return any(
            hook.when is user_hooks.When.BEFORE_STEP or hook.name == "optimizer_step" for hook in hooks
        )

    def step_left_out(self, optimizer: Optimizer, gradients: Report | None) -> None:
        """For a step that `SkipSpikes` prevents. It has no gradients if its loss was the cause."""
        self._early.pop(optimizer, None)
        self._hand_on(optimizer, gradients or Report.join([]), None)

    def end_batch(self) -> list[int]:
        """Return the numbers of the optimizers whose step the gradient scaler left out."""
        skipped = [number for number, each in enumerate(self._trainer.optimizers) if each in self._due]
        self._due.clear()
        self._early.clear()
        return skipped

    def close(self) -> None:
        self._timeline.unsubscribe(self)
        for stepper in self._steppers:
            stepper.readers.discard(self)

    def around_clip(self, run: Run, optimizer: Optimizer, algorithm: str, limit: float) -> None:
        self._measure_early(optimizer)
        run()

    def _measure_early(self, optimizer: Optimizer) -> None:
        if optimizer not in self._early and not is_releasing(optimizer):
            self._early[optimizer] = self._measure(optimizer)

    def _measure(self, optimizer: Optimizer) -> Report:
        backend = optimizer.backend if isinstance(optimizer, FusedOptimizer) else "auto"
        report = self._timeline.measure(optimizer, backend)
        if scaling.scaler_of(self._trainer) is not None and unscales_in_its_step(optimizer):
            # Lightning leaves unscaling to such an optimizer's own step.
            scaling.unscaled(report, self._trainer)
            report.stats.nan_to_num_(math.inf, math.inf)  # as for any step that the scaler leaves out
        return report

    def after_arithmetic(self, optimizer: Optimizer) -> None:
        # A subclass's step fires the hook once for itself and once for its parent's.
        if optimizer not in self._due and self._trainer.lightning_module.automatic_optimization:
            return
        stepper, early = stepper_of(optimizer), self._early.pop(optimizer, None)
        released = (
            stepper is not None
            and not stepper.reports_updates
            and stepper.latest is not self._last_read.get(optimizer)
        )
        found = stepper.latest.report() if stepper and (stepper.reports_updates or released) else None
        update = found if stepper and stepper.reports_updates else None
        if stepper is not None:
            self._last_read[optimizer] = stepper.latest
        gradients = early or found or self._measure(optimizer)
        if released and not gradients.params and scaling.scaler_of(self._trainer) is not None:
            return  # a fused optimizer's step is called even where the scaler leaves it out
        self._hand_on(optimizer, gradients, update)

    def _hand_on(self, optimizer: Optimizer, gradients: Report, update: Report | None) -> None:
        self._due.discard(optimizer)
        if not gradients.params:
            gradients, update = Report([], gradients.stats.to(self._trainer.strategy.root_device)), None
        number = self._trainer.optimizers.index(optimizer)
        scaled = scaling.scaler_of(self._trainer) is not None
        self._on_reading(
            Reading(
                compat.logged_step(self._trainer),
                number,
                gradients,
                update,
                ratio_name(optimizer),
                scaled,
            )
        )


def ratio_name(optimizer: Optimizer) -> str | None:
    stepper = stepper_of(optimizer)
    return stepper.ratio_name() if stepper else None


def reports_updates(optimizer: Optimizer) -> bool:
    stepper = stepper_of(optimizer)
    return stepper is not None and stepper.reports_updates
