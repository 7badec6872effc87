"""Gradient release for the length of one fit: it stands around Lightning's backward and decides each time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_stable_opt.backward import collectors, ddp, engine, graph, handle, two_pass
from lightning_stable_opt.kernels.spec import Clipping
from lightning_stable_opt.optim.update import Stepper, is_releasing, stepper_of
from lightning_stable_opt.plugin import compat, scaling, strategies
from lightning_stable_opt.plugin.patches import Patches
from lightning_stable_opt.plugin.release import deferral
from lightning_stable_opt.plugin.release.deferral import Options, Situation
from lightning_stable_opt.plugin.release.interrupts import InterruptHold
from lightning_stable_opt.plugin.release.status import Reporter

_Collectors = Callable[[collectors.Sink], collectors.Collector]
_marks: list[Stepper | None] = []  # of the `releasing` blocks that are open


@contextmanager
def marking(optimizer: Optimizer) -> Iterator[None]:
    _marks.append(stepper_of(optimizer))
    try:
        yield
    finally:
        _marks.pop()


class Session:
    def __init__(self, trainer: Trainer, options: Options, owner: object) -> None:
        self.reporter = Reporter()
        self.interrupts = InterruptHold()
        self._trainer = trainer
        self._options = options
        self._owner = owner
        self._ddp: strategies.Unwrapped | None = None
        self._prepared: set[int] = set()
        self._marked: set[int] = set()  # optimizers whose coming step had a marked backward
        self._overflowed: bool | None = None  # what a measuring pass found, until the scaler is told
        self._patches = Patches()
        precision = trainer.precision_plugin
        self._patches.wrap(precision, "backward", self._backward)
        self._patches.wrap(precision, "clip_gradients", self._clip)
        self._patches.wrap(precision, "teardown", self._teardown)
        if (scaler := scaling.scaler_of(trainer)) is not None:
            self._patches.wrap(scaler, "unscale_", self._unscale)

    def start(self) -> None:
        """Once the optimizers exist: refuse or defer on what is known already, and say how things stand."""
        trainer = self._trainer
        for optimizer in trainer.optimizers:
            if handle.is_registered(optimizer):
                raise RuntimeError(
                    "This optimizer already has hooks from register_gradient_release, which would step in "
                    "every backward. Under a Trainer, use the GradientRelease callback alone."
                )
        released = []
        for optimizer in trainer.optimizers:
            situation = Situation(trainer, optimizer, self._options)
            if (stepper := stepper_of(optimizer)) is not None:
                self._prepare(situation, stepper)
                self.reporter.uses(stepper.backend_name())
            if cause := self._highest(deferral.first_cause(situation)):
                self.reporter.deferred(situation, deferral.explain(cause, situation))
            else:
                released.append(situation)
        if released and strategies.has_ddp_wrapper(trainer.strategy):
            self._ddp = strategies.Unwrapped(trainer, self._patches)
        if released:
            self.reporter.released(released[0], self._ddp)
            self.reporter.announce(released[0].manual)

    def before_step(self, optimizer: Optimizer) -> None:
        """Under manual optimization, notice a step that no marked backward came before."""
        situation = Situation(self._trainer, optimizer, self._options)
        if id(optimizer) in self._marked:
            self._marked.remove(id(optimizer))
        elif situation.manual and not deferral.first_cause(situation):
            self.reporter.deferred(situation, deferral.UNMARKED)
            self.reporter.saw_gradients_on(situation.params)

    def end_training(self) -> None:
        if self._ddp is not None:
            self._ddp.broadcast_buffers()

    def close(self) -> None:
        self._patches.remove()
        self.interrupts.end(deliver=False)
        for optimizer in self._trainer.optimizers:
            if (stepper := stepper_of(optimizer)) is not None:
                stepper.latest.abort()

    def _teardown(self, original: Callable[[], None]) -> None:
        self.close()  # reached also when the Tuner fails while it has the callbacks stripped
        original()

    def _backward(self, original: Callable[..., None], loss: Tensor, *args: object, **kwargs: object) -> None:
        run = partial(original, loss, *args, **kwargs)
        optimizer = self._optimizer_to_release()
        if optimizer is None:
            return run()
        situation = Situation(self._trainer, optimizer, self._options)
        stepper = stepper_of(optimizer)
        if stepper is not None and is_releasing(optimizer):
            stepper.latest.finish()  # no step() closed the last update, as when the scaler skipped it
        last = not compat.is_accumulating(self._trainer)
        if not (last or situation.accumulates_in_moments):
            return run()
        situation.graph = graph.survey(loss)
        params, cause = situation.params, deferral.first_cause(situation)
        new_collector: _Collectors = collectors.Bundler
        if self._ddp is not None:
            device = self._trainer.strategy.root_device
            cause, order = ddp.agree(cause, params, situation.graph.arrivals, self._ddp.group, device)
            new_collector = partial(ddp.Reducer, order, self._ddp.group)
        elif not strategies.has_ddp_wrapper(self._trainer.strategy):
            cause = self._highest(cause)
        if cause:
            self.reporter.deferred(situation, deferral.explain(cause, situation))
            run()
            self.reporter.saw_gradients_on(params)
        else:
            assert stepper is not None
            self._release(situation, stepper, loss, run, new_collector, last)
        if self._ddp is not None and last:
            if cause:
                engine.drain(params, new_collector(ddp.put_back))
            self._ddp.average_others(params)
        return None

    def _optimizer_to_release(self) -> Optimizer | None:
        optimizers = self._trainer.optimizers
        if self._trainer.lightning_module.automatic_optimization:
            return optimizers[0]
        marked = [each for each in optimizers if (stepper := stepper_of(each)) and stepper in _marks]
        if len(marked) > 1:
            raise RuntimeError("A backward can release for one optimizer only: do not nest releasing().")
        if marked and (stepper := stepper_of(marked[0])) and stepper.latest.half_done:
            raise RuntimeError(
                "A marked backward has already stepped this optimizer, and optimizer.step() has not been "
                "called since. Mark only the last backward before each step."
            )
        self._marked.update(map(id, marked))
        return marked[0] if marked else None

    def _release(
        self,
        situation: Situation,
        stepper: Stepper,
        loss: Tensor,
        run: Callable[[], None],
        new_collector: _Collectors,
        last: bool,
    ) -> None:
        assert situation.graph is not None
        self._prepare(situation, stepper)
        self.reporter.released(situation, self._ddp)
        params, clip = [param for param in situation.params if not is_lazy(param)], situation.clip
        clipping = Clipping(limit=clip[1]) if clip and clip[0] == "value" else None
        norm = None
        if situation.needs_two_passes:
            clipping, norm = self._measure(situation, loss, new_collector, clipping or Clipping())
        if self._owner in compat.callbacks_of(self._trainer):  # else no batch end would hand the interrupt on
            self.interrupts.begin()
        update = stepper.begin_update(clipping, moments_only=not last)
        if self._overflowed:
            return
        self.reporter.saw(engine.collect(run, params, new_collector(update.step), situation.graph.borrowed))
        if norm is not None:
            two_pass.check_repeated(norm, update.report().norms()[1])
        if not last:
            update.finish()

    def _measure(
        self, situation: Situation, loss: Tensor, new_collector: _Collectors, clipping: Clipping
    ) -> tuple[Clipping, Tensor]:
        """Run the first of two passes. Returns how the second must load gradients, and their norm."""
        scaler = scaling.scaler_of(self._trainer)
        unscale = None if scaler is None else scaling.unscale_factor(scaler)
        measurement = two_pass.Measurement(unscale)
        trainable = [param for param in situation.trainable if not is_lazy(param)]
        run = partial(torch.autograd.backward, loss, retain_graph=True, inputs=trainable)
        undo_side_effects = two_pass.snapshot(
            self._trainer.lightning_module, self._trainer.strategy.root_device
        )
        engine.collect(run, trainable, new_collector(measurement), held=())
        norm = measurement.norm(trainable)
        if unscale is not None:
            self._overflowed = measurement.overflowed()
            clipping = clipping._replace(unscale=unscale)
        if not self._overflowed:  # else there is no second pass, and the first stands for the ordinary one
            undo_side_effects()
        if situation.clip is not None and situation.clips_by_norm:
            clipping = clipping._replace(factor=two_pass.clip_factor(norm, situation.clip[1]))
        return clipping, norm

    def _unscale(self, original: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        overflowed, self._overflowed = self._overflowed, None
        if overflowed is None:
            return original(optimizer)
        with scaling.stand_in_gradient(optimizer, overflowed, self._trainer.strategy.root_device):
            return original(optimizer)

    def _clip(
        self,
        original: Callable[..., None],
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: str = "norm",
    ) -> None:
        if not is_releasing(optimizer):
            return original(optimizer, clip_val, gradient_clip_algorithm)
        asked = ("value" if gradient_clip_algorithm == "value" else "norm", clip_val)
        if clip_val > 0 and asked != Situation(self._trainer, optimizer, self._options).clip:
            raise RuntimeError(
                "clip_gradients was called after gradient release had taken this step, unclipped. Clip with "
                "Trainer(gradient_clip_val=...), or do not mark this backward or hook as safe to release."
            )
        return None

    def _prepare(self, situation: Situation, stepper: Stepper) -> None:
        trainable = set(map(id, situation.trainable))
        if not trainable <= self._prepared:
            collectors.prepare(self._trainer.lightning_module, situation.optimizer, stepper)
            self._prepared |= trainable

    def _highest(self, cause: int) -> int:
        """Ranks that disagreed would run different collectives, so they decide together."""
        strategy = self._trainer.strategy
        if self._trainer.world_size == 1 or not strategies.is_supported(strategy):
            return cause
        return ddp.largest([cause], None, strategy.root_device)[0]
