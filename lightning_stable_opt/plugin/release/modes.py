"""The modes: each is a way from one backward's gradients to the optimizer's step."""

import math
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_stable_opt._messages import warn
from lightning_stable_opt.backward import collectors
from lightning_stable_opt.backward.ddp import Order
from lightning_stable_opt.backward.graph import Survey
from lightning_stable_opt.backward.guard import Guard, Use
from lightning_stable_opt.backward.repeating import Measurement
from lightning_stable_opt.kernels.spec import Clipping
from lightning_stable_opt.optim.norms import clip_factor
from lightning_stable_opt.optim.update import Policy
from lightning_stable_opt.plugin import scaling
from lightning_stable_opt.plugin.release.context import StepContext
from lightning_stable_opt.plugin.release.decision import Decision, decide, flags
from lightning_stable_opt.plugin.release.observations import Problem
from lightning_stable_opt.plugin.release.watching import BackwardWatcher, HookWatcher
from lightning_stable_opt.plugin.timeline import Phase, Run
from lightning_stable_opt.torch_private import unobserved

if TYPE_CHECKING:
    from lightning_stable_opt.plugin.release.session import Session


def mode_for(context: StepContext, decision: Decision) -> type["Mode"]:
    if decision.mode != "released":
        return Compressed if decision.mode == "compressed" else Mode
    if decision.has_room and not (context.frees_micro_batches or context.approximations):
        return Watched
    return TwoPass if context.needs_two_passes else Released


class Mode:
    """The ordinary one, in which the gradients stay on the parameters."""

    def __init__(
        self, context: StepContext, decision: Decision, order: Order | None, session: "Session"
    ) -> None:
        """The gradients are averaged over ranks if there is an `order` for that."""
        self.context, self._decision, self._order, self._session = context, decision, order, session
        self.overflowed: Tensor | bool | None = None  # what the scaler must be told, if it sees no gradients
        self.watching = ExitStack()  # closed at the step, or where none comes

    def backward(self, run: Run, loss: Tensor | None) -> None:
        """`run` is Lightning's backward. There is no `loss` where it only has to close a window."""
        context, reporter = self.context, self._session.reporter
        reporter.defer(context, self._decision.reasons)
        self._leave_state_rule()
        run()
        reporter.saw(collectors.bytes_on(context.params))
        if context.last:
            self._average()

    def another_backward(self, graph: Survey) -> None:
        """Under manual optimization, an unmarked one comes before the step."""

    def clip(self, run: Run, algorithm: str, limit: float) -> None:
        run()

    def before_step(self, steps: bool) -> None:
        """The mode's last call. Unless it `steps`, the optimizer has been skipped."""

    def _collector(self, sink: collectors.Sink) -> collectors.Collector:
        if self._order is not None and self._session.ddp is not None:
            return self._session.ddp.reducer(self._order, sink)
        return collectors.Bundler(sink, self.context.observations.units, self.context.gradient_bytes)

    def _leave_state_rule(self) -> None:
        if self._session.one_passes.inside_window:
            self._session.one_passes.drop_windows()
            self._session.reporter.too_late(
                "Gradient release had to stop with some of a step's micro-batches in the optimizer's state."
            )

    def _average(self) -> None:
        if self._order is not None:
            collectors.drain(self.context.params, self._collector(collectors.put_back))


class Compressed(Mode):
    """The gradients outlast one backward, so `Compression` keeps them and takes the step's events."""

    def backward(self, run: Run, loss: Tensor | None) -> None:
        context, session = self.context, self._session
        self._leave_state_rule()
        session.reporter.saw(session.compression.collect(context, run, session.trimmer))
        if session.ddp is not None and session.timeline.syncs:
            session.compression.average(context, session.ddp)

    def before_step(self, steps: bool) -> None:
        self._session.reporter.saw(self._session.compression.bytes_at_step(self.context))
        self._session.reporter.speak(self.context)


class Released(Mode):
    """Steps each parameter inside backward. Lightning's clipping and the scaler then find no gradients."""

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
            self._release(run, loss, self._policy())

    def _policy(self, clipping: Clipping | None = None) -> Policy:
        if (clip := self.context.clip) and clip[0] == "value":
            clipping = (clipping or Clipping())._replace(limit=clip[1])
        return Policy(clipping, not self.context.last, self._session.timeline.judges_gradients)

    def _release(self, run: Run, loss: Tensor | None, policy: Policy) -> None:
        context, session, params = self.context, self._session, self.context.sized
        update = context.stepper.begin_update(policy)
        shared = context.observations.sharing_a_version
        sink = collectors.hiding_writes(self._sink(update.step), shared)
        on_complete, watcher = session.released.add, None
        if self._decision.watches:
            watcher = BackwardWatcher(context, session.released, self._order is not None)
            run, on_complete = partial(watcher.run, run, loss), watcher.note_complete
            sink = unobserved()(sink)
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


class TwoPass(Released):
    """For `two_pass=True`: a first backward finds the norm and any overflow, and a second one steps."""

    def _step_in(self, run: Run, loss: Tensor | None) -> None:
        assert loss is not None, "only accumulation leaves a window to close"
        context = self.context
        unscale = None if (factor := scaling.unscale_factor(context.trainer)) is None else float(factor)
        self._first = Measurement(unscale, with_report=self._session.timeline.judges_gradients)
        trainable = [param for param in context.sized if param.requires_grad]
        undo_side_effects = context.snapshot()
        measure = partial(torch.autograd.backward, loss, retain_graph=True, inputs=trainable)
        collectors.collect(measure, trainable, self._collector(self._first), context.held)
        norm, clipping = self._first.norm(trainable), Clipping()
        if unscale is not None:
            self.overflowed, clipping = self._first.overflowed(), Clipping(unscale=unscale)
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


class Watched(Mode):
    """For a step that needs watching, where there is room for all its gradients.

    They stay until the optimizer's step, so whatever is found can still be deferred exactly. They are then
    freed one by one as state is created.
    """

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
        self._guard.discard([use.param])
        if self._session.timeline.phase is Phase.BACKWARD:
            self.context.observations.read_late.add(id(use.param))
        else:
            self.context.observations.note_gradient_use(use.place)

    def clip(self, run: Run, algorithm: str, limit: float) -> None:
        if (algorithm, limit) != self.context.clip:
            self.context.observations.note(Problem.GRADIENT_USE, "a call of clip_gradients")
        with unobserved():
            run()

    def before_step(self, steps: bool) -> None:
        self._hooks.conclude()
        # Without the graph, since the gradients that are now on the parameters are this step's own.
        context, reporter = self.context.with_graph(None), self._session.reporter
        decided = decide(context, flags(context))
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
