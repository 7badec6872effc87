"""The mode of a step that needs watching, where there is room for all its gradients.

They stay until the optimizer's step, so whatever is found can still be deferred exactly. They are then freed
one by one as state is created.
"""

from functools import partial

import torch
from torch import Tensor

from lightning_stable_opt import torch_private
from lightning_stable_opt._messages import warn
from lightning_stable_opt.backward import collectors
from lightning_stable_opt.backward.graph import Survey
from lightning_stable_opt.backward.guard import Guard, Use
from lightning_stable_opt.backward.repeating import Measurement
from lightning_stable_opt.plugin.release import decision
from lightning_stable_opt.plugin.release.mode import Mode
from lightning_stable_opt.plugin.release.observations import Problem
from lightning_stable_opt.plugin.release.watching import BackwardWatcher, HookWatcher
from lightning_stable_opt.plugin.timeline import Phase, Run


class Watched(Mode):
    def backward(self, run: Run, loss: Tensor | None) -> None:
        context, timeline = self.context, self._session.timeline
        guard = self._guard = Guard(self._gradient_used, timeline.is_stepping, if_present=True)
        self.watching.callback(guard.close)
        self._hooks = HookWatcher(context)
        watcher = BackwardWatcher(context, guard, self._order is not None)
        undo = None
        if context.needs_two_passes and loss is not None:
            run, undo = partial(torch.autograd.backward, loss, retain_graph=True), context.snapshot()
        with collectors.hooked(context.sized, watcher.note_complete):
            watcher.run(run, loss)
        watcher.conclude(stepped=False)
        if undo is not None and loss is not None:
            guard.discard(context.sized)
            self._rehearse(loss, undo, watcher)
        self._average()
        for param in context.sized:
            guard.add(param)
        self._hooks.start(self.watching)

    def _rehearse(self, loss: Tensor, undo: Run, watcher: BackwardWatcher) -> None:
        """See whether a second backward gives the first one's gradients, which stay."""
        context, params, again = self.context, self.context.sized, Measurement(None)
        context.observations.generators.update(watcher.generators)
        first, redo = [param.grad for param in params], context.snapshot()
        collectors.put_back(params, [None] * len(params))
        undo()
        for generator, state in watcher.generators.items():
            generator.set_state(state)
        backward = partial(torch.autograd.backward, loss, inputs=[p for p in params if p.requires_grad])
        try:
            collectors.collect(backward, params, collectors.Bundler(again), context.held)
            repeats = all(again.is_norm_of(p, g) for p, g in zip(params, first, strict=True) if g is not None)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # as selective checkpointing does
            repeats = False
        finally:
            redo()
            collectors.put_back(params, first)
        if not repeats:
            context.observations.note(Problem.UNREPEATABLE, "")
            if hooks := ", ".join(hook.owner for hook in context.checker.backward_hooks):
                warn(
                    f"To try two_pass=True, the first backward ran twice, with its hooks ({hooks}). "
                    "If they keep state, this run differs from an ordinary one: start it without two_pass."
                )

    def another_backward(self, graph: Survey) -> None:
        context = self.context
        for leaf in graph.arrivals:
            if id(leaf) in context.ids:
                context.observations.note(Problem.IN_PARTS, context.stepper.names.describe(leaf))

    def _gradient_used(self, use: Use) -> None:
        if use.moves:
            return
        observations = self.context.observations
        self._guard.discard([use.param])
        if self._session.timeline.phase is Phase.BACKWARD:
            observations.read_late.add(id(use.param))
        else:
            observations.note_gradient_use(use.place)

    def clip(self, run: Run, algorithm: str, limit: float) -> None:
        if (algorithm, limit) != self.context.clip:
            self.context.observations.note(Problem.GRADIENT_USE, "a call of clip_gradients")
        with torch_private.unobserved():
            run()

    def before_step(self, steps: bool) -> None:
        self._hooks.conclude()
        # Without the graph, since the gradients that are now on the parameters are this step's own.
        context, reporter = self.context.with_graph(None), self._session.reporter
        decided = decision.decide(context, decision.flags(context))
        if decided.mode != "released":
            # Compression has no reason to give, and begins with the next step.
            if decided.reasons:
                reporter.saw(collectors.bytes_on(context.params))
                reporter.defer(context, decided.reasons)
            return
        if steps:
            self._session.hold_interrupts()
            collectors.drain(context.sized, collectors.Bundler(context.stepper.begin_update().step))
        else:
            collectors.put_back(context.params, [None] * len(context.params))
        for param in context.sized:
            self._session.released.add(param)
        reporter.speak(context)
