"""The mode of `two_pass=True`: a first backward finds the norm and any overflow, and a second one steps."""

import math
from functools import partial

import torch
from torch import Tensor

from lightning_stable_opt._messages import warn
from lightning_stable_opt.backward import collectors
from lightning_stable_opt.backward.repeating import Measurement
from lightning_stable_opt.kernels.spec import Clipping
from lightning_stable_opt.optim.norms import clip_factor
from lightning_stable_opt.plugin import scaling
from lightning_stable_opt.plugin.release.observations import Problem
from lightning_stable_opt.plugin.release.released import Released
from lightning_stable_opt.plugin.timeline import Run


class TwoPass(Released):
    def _step_in(self, run: Run, loss: Tensor | None) -> None:
        assert loss is not None, "only accumulation leaves a window to close"
        context = self.context
        unscale = None if (factor := scaling.unscale_factor(context.trainer)) is None else float(factor)
        self._first = Measurement(unscale, with_report=self._session.timeline.judges_gradients)
        trainable = [param for param in context.sized if param.requires_grad]
        undo_side_effects = context.snapshot()
        measure = partial(torch.autograd.backward, loss, retain_graph=True, inputs=trainable)
        collectors.collect(measure, trainable, self._collector(self._first), context.held)
        norm, clipping = self._first.norm(trainable), self._by_value() or Clipping()
        if unscale is not None:
            self.overflowed = self._first.overflowed()
            clipping = clipping._replace(unscale=unscale)
        # Without a second pass, the first one's side effects stand for those of the ordinary backward.
        if self.overflowed:
            context.stepper.begin_update()
        elif not self._is_left_out(norm):
            undo_side_effects()
            if context.clip is not None and context.clips_by_norm:
                clipping = clipping._replace(factor=float(clip_factor(norm, context.clip[1])))
            self._release(run, loss, self._policy(clipping))
            _check_repeated(float(norm), float(context.stepper.latest.report().norms()[1]))

    def _is_left_out(self, norm: Tensor) -> bool:
        context, timeline = self.context, self._session.timeline
        spreads_nan = bool(norm.isnan()) and context.clips_by_norm and not context.stepper.skips_nonfinite
        if spreads_nan and not timeline.judges_gradients:
            warn(
                f"A gradient of step {context.trainer.global_step} was NaN, and clipping by norm would have "
                "spread it to every weight. With two_pass=True that step was left out, so the run differs "
                "from an ordinary one. Check the loss and the data."
            )
        if not (spreads_nan or timeline.judges_gradients):
            return False
        return timeline.judge(context.optimizer, self._first.report(), rejected=spreads_nan)

    def _sink(self, step: collectors.Sink) -> collectors.Sink:
        """A hook of the user's runs in both passes, and may keep state where we cannot restore it."""

        def checked(params: list[Tensor], grads: list[Tensor]) -> None:
            for param, grad in zip(params, grads, strict=True):
                if not self._first.is_norm_of(param, grad) and observations.note(Problem.UNREPEATABLE, ""):
                    name = self.context.stepper.names.describe(param)
                    self._session.reporter.too_late(
                        f"With two_pass=True, a hook gave {name} two different gradients."
                    )
            step(params, grads)

        observations = self.context.observations
        return checked if self.context.checker.backward_hooks else step


def _check_repeated(before: float, after: float) -> None:
    """Raise if the two backwards' norms differ by more than low precision explains."""
    if math.isfinite(before) and not math.isclose(before, after, rel_tol=0.05, abs_tol=1e-6):
        raise RuntimeError(
            f"With two_pass=True the gradient norm was {before:.4g} in the first backward and {after:.4g} in "
            "the second. Some operation's backward cannot be repeated, as when a fused kernel overwrites "
            "what it saved. This step is spoilt: resume from a checkpoint with two_pass=False."
        )
