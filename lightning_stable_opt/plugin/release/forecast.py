"""What other settings of `GradientRelease` would do with this Trainer. `MemoryReport` advises from it."""

from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def stepper_for_now(optimizer: Optimizer) -> Iterator[Stepper]:
    had_one = stepper_of(optimizer) is not None
    try:
        yield adapter.adapt(optimizer, in_trainer=True)
    finally:
        if not had_one:
            adapter.restore(optimizer)


def untried_modes(trainer: Trainer, survey: Survey | None) -> Iterator[tuple[bool, str]]:
    """Each value of `exact` with its mode, which counts as "ordinary" if gradients persist all the same."""
    present = next((each for each in callbacks_of(trainer) if isinstance(each, GradientRelease)), None)
    if present and not (present._options.exact and present.status.reasons):
        return
    optimizer, checker = trainer.optimizers[0], HookChecker(trainer, ())
    for exact in [False] if present else [True, False]:
        with stepper_for_now(optimizer) as stepper:
            options = Options(False, False, False, (), exact)
            context = StepContext(trainer, optimizer, stepper, options, checker, Observations(), graph=survey)
            mode = decision.decide(context, decision.flags(context)).mode
            persist = mode == "released" and context.accumulates and not context.frees_micro_batches
        yield exact, "ordinary" if persist else mode
