"""Each optimizer's `OnePass` during a fit with `exact=False`, and what checkpoints keep of it."""

from collections.abc import Container
from operator import is_

from torch.optim import Optimizer

from lightning_stable_opt._messages import warn
from lightning_stable_opt.kernels.spec import Clipping
from lightning_stable_opt.optim.one_pass import OnePass
from lightning_stable_opt.plugin import compat, scaling
from lightning_stable_opt.plugin.release.context import StepContext


class OnePasses:
    def __init__(self) -> None:
        self._has_warned = False
        self._names: dict[Optimizer, list[str]] = {}
        self._by_optimizer: dict[Optimizer, OnePass] = {}
        self.saved: dict[str, list[float]] = {}  # by parameter name, since groups may change on resume

    def begin(self, context: StepContext, reached: Container[int]) -> OnePass:
        trainer, one_pass = context.trainer, self._for(context)
        limit = context.clip[1] if context.clip and context.clips_by_norm else None
        if (unscale := scaling.unscale_factor(trainer)) is not None:
            context.stepper.skips.expect()
        may_wait = trainer.strategy.root_device.type == "cpu" or compat.writes_row(trainer)
        if context.accumulates and context.clip and limit is None and context.options.compress is None:
            self._warn("Each micro-batch is clipped by value by itself, which is an approximation.")
        elif may_wait and not self._has_warned and one_pass.clips_most_micro_batches():
            self._warn(
                "Most micro-batches are being clipped, each by itself, so a small one counts as much as a "
                "large one."
            )
        size = compat.micro_batches_in_step(trainer)
        by_value = Clipping(limit=context.clip[1] / size) if context.clip and limit is None else None
        one_pass.begin(limit, reached, unscale, context.last, size, by_value)
        return one_pass

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            remedy = "GradientRelease(exact=False, compress=True) clips their sum"
            warn(f"{problem} {remedy}, and takes one more byte for each parameter.")

    def _for(self, context: StepContext) -> OnePass:
        """It is made anew when a callback adds parameters."""
        params, found = context.sized, self._by_optimizer.get(context.optimizer)
        if found is None or len(found.params) != len(params) or not all(map(is_, found.params, params)):
            self.saved = self.state()
            # Not from the model: during a step, FSDP2 has put other tensors in the parameters' places.
            names = self._names[context.optimizer] = list(map(context.stepper.names.of, params))
            is_ours = context.stepper.reports_updates
            backend = getattr(context.optimizer, "backend", "auto") if is_ours else "auto"
            found = self._by_optimizer[context.optimizer] = OnePass(params, backend)
            found.load([self.saved.get(name) for name in names])
        return found

    @property
    def inside_window(self) -> bool:
        return any(each.window is not None for each in self._by_optimizer.values())

    def drop_windows(self) -> None:
        """For a step that is deferred after all. What the state has taken in stays there."""
        for each in self._by_optimizer.values():
            each.window = None

    def state(self) -> dict[str, list[float]]:
        return self.saved | {
            name: row
            for optimizer, each in self._by_optimizer.items()
            for name, row in zip(self._names[optimizer], each.state(), strict=True)
            if name
        }
