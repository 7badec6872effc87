"""The mode that steps each parameter inside backward.

Lightning's clipping and the gradient scaler still run afterwards, and find no gradients.
"""

from functools import partial

import torch
from torch import Tensor

from lightning_stable_opt.backward import collectors
from lightning_stable_opt.kernels.spec import Clipping
from lightning_stable_opt.optim.update import Policy
from lightning_stable_opt.plugin.release.mode import Mode
from lightning_stable_opt.plugin.release.watching import BackwardWatcher, HookWatcher
from lightning_stable_opt.plugin.timeline import Run
from lightning_stable_opt.torch_private import unobserved


class Released(Mode):
    def backward(self, run: Run, loss: Tensor | None) -> None:
        context, session = self.context, self._session
        self._hooks = HookWatcher(context)
        session.hold_interrupts()
        self._step_in(run, loss)
        if context.last:
            self._hooks.start(self.watching)
        else:
            context.stepper.latest.finish()

    def _step_in(self, run: Run, loss: Tensor | None) -> None:
        context = self.context
        if context.approximations:
            # A graph hides shards, and under DDP another rank may reach more.
            reached = context.params if context.sharded or not context.graph else context.graph.arrivals
            ids = self._order.reached if self._order else set(map(id, reached))
            one_pass = self._session.one_passes.begin(context, ids)
            self._release(run, loss, one_pass)
            self.overflowed = one_pass.overflowed if context.scaled else None
        else:
            self._release(run, loss, self._policy(self._by_value()))

    def _by_value(self) -> Clipping | None:
        clip = self.context.clip
        return Clipping(limit=clip[1]) if clip and clip[0] == "value" else None

    def _policy(self, clipping: Clipping | None) -> Policy:
        return Policy(clipping, not self.context.last, self._session.timeline.judges_gradients)

    def _release(self, run: Run, loss: Tensor | None, policy: Policy) -> None:
        context, session, params = self.context, self._session, self.context.sized
        update = context.stepper.begin_update(policy)
        shared = context.observations.sharing_a_version
        sink = collectors.hiding_writes(self._sink(update.step), shared)
        on_complete, watcher = session.released.add, None
        if self._decision.watches:
            watcher = BackwardWatcher(context, session.released, self._order is not None)
            run, sink, on_complete = (
                partial(watcher.run, run, loss),
                unobserved()(sink),
                watcher.note_complete,
            )
        holds_all = self._decision.has_room
        held = context.ids if holds_all else context.held
        collector = self._collector(session.trimmer.around(sink))
        peak = collectors.collect(run, params, collector, held, on_complete)
        policy.end_backward(update)
        if shared:
            torch.autograd.graph.increment_version([param for param in params if id(param) in shared])
        if watcher is not None:
            watcher.conclude(stepped=context.last and not holds_all)
        session.reporter.saw(0 if holds_all else peak)

    def _sink(self, step: collectors.Sink) -> collectors.Sink:
        return step

    def clip(self, run: Run, algorithm: str, limit: float) -> None:
        if (algorithm, limit) != self.context.clip:
            raise RuntimeError(
                "clip_gradients was called after gradient release had taken this step, unclipped. Clip "
                "with Trainer(gradient_clip_val=...), or do not mark this backward or hook as safe."
            )

    def before_step(self, steps: bool) -> None:
        context, reporter = self.context, self._session.reporter
        if problem := self._hooks.conclude():
            reporter.too_late(f"{problem[0].upper()}{problem[1:]} after gradient release has taken the step.")
        if not steps:
            context.stepper.latest.finish()
        reporter.speak(context)
