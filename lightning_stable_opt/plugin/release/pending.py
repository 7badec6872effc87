"""What happens between a released backward and the optimizer's arithmetic.

Lightning's clipping and the gradient scaler still run there, and find no gradients. So may the user's code.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt import torch_private
from lightning_stable_opt._messages import warn
from lightning_stable_opt.backward.guard import Guard
from lightning_stable_opt.optim.parameters import unwrapped
from lightning_stable_opt.optim.update import is_releasing, stepper_of
from lightning_stable_opt.plugin import compat, scaling
from lightning_stable_opt.plugin.patches import Patches
from lightning_stable_opt.plugin.release import deferral
from lightning_stable_opt.plugin.release.findings import Findings
from lightning_stable_opt.plugin.release.interrupts import InterruptHold
from lightning_stable_opt.plugin.release.status import Reporter
from lightning_stable_opt.plugin.release.step import Step


class PendingSteps:
    def __init__(
        self,
        trainer: Trainer,
        owner: object,
        strict: bool,
        reporter: Reporter,
        findings: Findings,
        patches: Patches,
    ) -> None:
        self.steps: dict[Optimizer, Step] = {}  # from each one's backward until its arithmetic
        self.guard = Guard(self._note_gradient_use)
        self.interrupts = InterruptHold()
        self.inside_step = False  # whether an optimizer's step is what runs the closure
        self.cleared_early = False  # whether a deferred step's gradients were freed ahead of this forward
        self._trainer, self._owner, self._strict = trainer, owner, strict
        self._reporter, self._findings = reporter, findings
        self._hooks = ExitStack()
        patches.wrap(trainer.precision_plugin, "clip_gradients", self._clip)
        patches.wrap(trainer.precision_plugin, "optimizer_step", self._optimizer_step)
        if (scaler := scaling.scaler_of(trainer)) is not None:
            patches.wrap(scaler, "unscale_", self._unscale)
            patches.wrap(scaler, "step", self._scaled_step)

    def follow(self, optimizer: Optimizer) -> None:
        self._hooks.enter_context(optimizer.register_step_pre_hook(self._step_begins))
        self._hooks.enter_context(optimizer.register_step_post_hook(self._step_ends))

    def close(self) -> None:
        self._hooks.close()
        self.guard.close()
        self.interrupts.end(deliver=False)
        while self.steps:
            self.steps.popitem()[1].stop_watching()

    def hold_interrupts(self) -> None:
        if self._owner in compat.callbacks_of(self._trainer):  # else no batch end would hand one on
            self.interrupts.begin()

    def _optimizer_step(
        self, original: Callable[..., object], optimizer: Optimizer, *args: object, **kwargs: object
    ) -> object:
        self.inside_step = True
        try:
            result = original(optimizer, *args, **kwargs)
        finally:
            self.inside_step = False
        self._finish(optimizer, steps=False)  # if the scaler has skipped the step
        return result

    def _step_begins(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        self.inside_step = True
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._finish(optimizer, steps=True)
            return None

        def closure_then_finish() -> object:
            self.guard.pause(False)
            loss = closure()
            self._finish(optimizer, steps=True)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_finish, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_finish}

    def _step_ends(self, *_: object) -> None:
        self.inside_step = False
        self.guard.pause(False)

    def _finish(self, optimizer: Optimizer, steps: bool) -> None:
        """The last moment before the optimizer's own arithmetic, if it `steps`."""
        self.guard.pause(steps)
        if (step := self.steps.pop(optimizer, None)) is None:
            return
        situation = step.situation
        if problem := step.stop_watching():
            self._findings.early_use = problem
            if not step.holds:
                self._too_late(
                    f"{problem[0].upper()}{problem[1:]} after gradient release has taken the step."
                )
        if step.holds:
            situation.graph = None  # the gradients on the parameters are this step's own
            if any(flags := deferral.flags(situation)):
                self.guard.discard(situation.params)
                self._reporter.saw_gradients_on(situation.params)
                self._reporter.defer(situation, flags)
                return
            if steps:
                self.hold_interrupts()
                step.step_held()
            else:
                for param in situation.params:
                    param.grad = None
        if not steps:
            situation.stepper.latest.finish()
        self._reporter.speak(situation)

    def abandon(self, optimizer: Optimizer) -> None:
        """End a step whose `optimizer.step()` never came."""
        if (step := self.steps.pop(optimizer, None)) is not None:
            step.stop_watching()
        if (stepper := stepper_of(optimizer)) is not None and is_releasing(optimizer):
            stepper.latest.finish()

    def note_uncleared(self) -> None:
        """Under manual optimization, the ordinary run would add this step's gradients to the last one's."""
        if not self._findings.gradient_use:
            self._findings.gradient_use = "training_step, which calls no zero_grad between two steps,"
            self._too_late("The last step's gradients were not cleared, and gradient release had freed them.")

    def _note_gradient_use(self, param: Tensor, place: str) -> None:
        step = next((step for step in self.steps.values() if step.holds), None)
        if step is not None and step.in_backward:
            self._findings.read_late.add(id(param))
        elif self.cleared_early:
            if not self._findings.reads_last_gradients:
                self._findings.reads_last_gradients = True
                self._too_late(f"Code in {place} reached for the last step's gradient, which had been freed.")
        elif not self._findings.gradient_use:
            self._findings.gradient_use = place
            self._findings.reads_last_gradients = True
            if step is None:
                self._too_late(f"Code in {place} reached for a gradient that gradient release had freed.")

    def _too_late(self, what: str) -> None:
        if self._strict:
            raise RuntimeError(f"{what} With strict=True that is an error.")
        warn(
            f"{what} This one step differs from an ordinary one; from now on gradients are kept.",
            on_any_rank=True,
        )

    def _scaled_step(
        self, original: Callable[..., object], optimizer: Optimizer, *args: object, **kwargs: object
    ) -> object:
        step, scaler = self.steps.get(optimizer), scaling.scaler_of(self._trainer)
        if step is not None and scaler is not None and step.overflowed is not None:
            scaler.unscale_(optimizer)  # which Lightning leaves out for a fused optimizer
        self.guard.pause(True)
        return original(optimizer, *args, **kwargs)

    def _unscale(self, original: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        with self.guard.paused(), ExitStack() as stack:
            if (step := self.steps.get(optimizer)) is not None and step.overflowed is not None:
                device = self._trainer.strategy.root_device
                stack.enter_context(scaling.stand_in_gradient(optimizer, step.overflowed, device))
                step.overflowed = None
            original(optimizer)

    def _clip(
        self,
        original: Callable[..., None],
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: str = "norm",
    ) -> None:
        step = self.steps.get(unwrapped(optimizer))
        asked = ("value" if gradient_clip_algorithm == "value" else "norm", clip_val)
        if step is not None and clip_val > 0 and asked != step.situation.clip:
            if not step.holds:
                raise RuntimeError(
                    "clip_gradients was called after gradient release had taken this step, unclipped. Clip "
                    "with Trainer(gradient_clip_val=...), or do not mark this backward or hook as safe."
                )
            self._findings.gradient_use = "a call of clip_gradients"
        if step is None or step.holds:
            with self.guard.paused(), torch_private.unobserved() if step else nullcontext():
                original(optimizer, clip_val, gradient_clip_algorithm)
