"""What other settings of `GradientRelease` would do with this Trainer. `MemoryReport` advises from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_stable_opt.backward.graph import Survey
from lightning_stable_opt.optim import adapter
from lightning_stable_opt.optim.update import Stepper, stepper_of
from lightning_stable_opt.plugin.compat import callbacks_of
from lightning_stable_opt.plugin.release import decision
from lightning_stable_opt.plugin.release.callback import GradientRelease
from lightning_stable_opt.plugin.release.context import Options, StepContext
from lightning_stable_opt.plugin.release.observations import Observations
from lightning_stable_opt.plugin.user_hooks import HookChecker


class Forecast(NamedTuple):
    exact: bool
    mode: str  # as in `status`, but "ordinary" also where gradients persist between micro-batches


@contextmanager
def _stepper(optimizer: Optimizer) -> Iterator[Stepper]:
    had_one = stepper_of(optimizer) is not None
    try:
        yield adapter.adapt(optimizer, in_trainer=True)
    finally:
        if not had_one:
            adapter.restore(optimizer)


def state_to_come(optimizers: list[Optimizer]) -> Iterator[tuple[Optimizer, float]]:
    for optimizer in optimizers:
        with _stepper(optimizer) as stepper:
            yield optimizer, stepper.state_to_come()


def for_untried_settings(trainer: Trainer, survey: Survey | None) -> list[Forecast]:
    callback = next((each for each in callbacks_of(trainer) if isinstance(each, GradientRelease)), None)

    def forecast(exact: bool) -> Forecast:
        options, optimizer = Options(False, False, False, (), exact), trainer.optimizers[0]
        with _stepper(optimizer) as stepper:
            checker = HookChecker(trainer, ())
            context = StepContext(trainer, optimizer, stepper, options, checker, Observations(), graph=survey)
            mode = decision.decide(context, decision.flags(context)).mode
            persist = mode == "released" and context.accumulates and not context.frees_micro_batches
            return Forecast(exact, "ordinary" if persist else mode)

    if callback is None:
        return [forecast(True), forecast(False)]
    return [forecast(False)] if callback._options.exact and callback.status.reasons else []
