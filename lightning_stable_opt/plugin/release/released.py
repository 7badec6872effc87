"""The mode that steps each parameter inside backward.

Lightning's clipping and the gradient scaler still run afterwards, and find no gradients.
"""

from functools import partial

import torch
from torch import Tensor

from lightning_stable_opt import torch_private
from lightning_stable_opt.backward import collectors
from lightning_stable_opt.kernels.spec import Clipping
from lightning_stable_opt.optim.update import Policy
from lightning_stable_opt.plugin import scaling
from lightning_stable_opt.plugin.release.mode import Mode
from lightning_stable_opt.plugin.release.watching import BackwardWatcher, HookWatcher
from lightning_stable_opt.plugin.timeline import Run


class Released(Mode):
    _overflowed: Tensor | bool | None = None  # what the scaler must be told, since it sees no gradients

    def backward(self, run: Run, loss: Tensor | None) -> None:
        context, resources = self.context, self._resources
        self._hooks = HookWatcher(context)
        resources.hold_interrupts()
        self._step_in(run, loss)
        if context.last:
            self._hooks.start()
        else:
            context.stepper.latest.finish()

    def _step_in(self, run: Run, loss: Tensor | None) -> None:
        context = self.context
        if context.approximations:
            one_pass = self._resources.one_passes.begin(context, self._route.reached)
            self._release(run, loss, one_pass)
            self._overflowed = one_pass.overflowed if context.scaled else None
        else:
            self._release(run, loss, self._policy(self._by_value()))

    def _by_value(self) -> Clipping | None:
        clip = self.context.clip
        return Clipping(limit=clip[1]) if clip and clip[0] == "value" else None

    def _policy(self, clipping: Clipping | None) -> Policy:
        return Policy(clipping, not self.context.last, self._resources.timeline.judges_gradients)

    def _release(self, run: Run, loss: Tensor | None, policy: Policy) -> None:
        context, resources, params = self.context, self._resources, self.context.sized
        update = context.stepper.begin_update(policy)
        shared = context.observations.sharing_a_version
        sink = collectors.hiding_writes(self._sink(update.step), shared)
        on_complete, watcher = resources.guard.add, None
        if self._decision.watches:
            watcher = BackwardWatcher(context, self._route.replicas is not None)
            run, sink = partial(watcher.run, run, loss), _unobserved(sink)

            def on_complete(param: Tensor) -> None:
                resources.guard.add(param)
                watcher.note_complete(param)

        holds_all = self._decision.has_room
        held = context.ids if holds_all else context.held
        collector = self._route.new_collector(resources.trimmer.around(sink))
        peak = collectors.collect(run, params, collector, held, on_complete)
        policy.end_backward(update)
        if shared:
            torch.autograd.graph.increment_version([param for param in params if id(param) in shared])
        if watcher is not None:
            watcher.conclude(stepped=context.last and not holds_all)
        resources.reporter.saw(0 if holds_all else peak)

    def _sink(self, step: collectors.Sink) -> collectors.Sink:
        return step

    def unscale(self, run: Run) -> None:
        overflowed, self._overflowed = self._overflowed, None
        if overflowed is None:
            run()
            return
        device = self.context.trainer.strategy.root_device
        with scaling.stand_in_gradient(self.context.optimizer, overflowed, device):
            run()

    def clip(self, run: Run, algorithm: str, limit: float) -> None:
        if (algorithm, limit) != self.context.clip:
            raise RuntimeError(
                "clip_gradients was called after gradient release had taken this step, unclipped. Clip "
                "with Trainer(gradient_clip_val=...), or do not mark this backward or hook as safe."
            )

    def before_scaled_step(self) -> None:
        if self._overflowed is not None and (scaler := scaling.scaler_of(self.context.trainer)) is not None:
            scaler.unscale_(self.context.optimizer)  # which Lightning leaves out for a fused optimizer

    def before_step(self, steps: bool) -> None:
        context, reporter = self.context, self._resources.reporter
        if problem := self._hooks.conclude():
            reporter.too_late(f"{problem[0].upper()}{problem[1:]} after gradient release has taken the step.")
        if not steps:
            context.stepper.latest.finish()
        reporter.speak(context)

    def abort(self) -> None:
        self._hooks.stop()


def _unobserved(sink: collectors.Sink) -> collectors.Sink:
    def call(params: list[Tensor], grads: list[Tensor]) -> None:
        with torch_private.unobserved():
            sink(params, grads)

    return call
