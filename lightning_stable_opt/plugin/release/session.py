"""Gradient release for one fit: for each backward it has a mode decided, and hands it the step's events."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import sub
from typing import TypeVar

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt.backward import collectors, ddp, graph, handle
from lightning_stable_opt.backward.aliasing import Extents
from lightning_stable_opt.backward.guard import Guard, Use
from lightning_stable_opt.backward.heap import Trimmer
from lightning_stable_opt.optim import adapter
from lightning_stable_opt.optim.parameters import parameters_in, plain_name
from lightning_stable_opt.optim.update import Stepper, is_releasing, stepper_of
from lightning_stable_opt.plugin import compat, scaling, strategies
from lightning_stable_opt.plugin.release import decision
from lightning_stable_opt.plugin.release.compressed import Compression
from lightning_stable_opt.plugin.release.context import Options, StepContext
from lightning_stable_opt.plugin.release.decision import Decision
from lightning_stable_opt.plugin.release.inexact import OnePasses
from lightning_stable_opt.plugin.release.interrupts import InterruptHold
from lightning_stable_opt.plugin.release.modes import Mode, Released, Watched, mode_for
from lightning_stable_opt.plugin.release.observations import Observations, Problem
from lightning_stable_opt.plugin.release.status import Reporter
from lightning_stable_opt.plugin.timeline import Role, Run, Subscriber, Timeline
from lightning_stable_opt.plugin.user_hooks import HookChecker, When
from lightning_stable_opt.torch_private import gradient_of, set_gradient

_T = TypeVar("_T")
marks: list[Optimizer] = []  # of the `releasing` blocks that are open


class Session(Subscriber):
    ROLE = Role.RELEASE

    def __init__(self, trainer: Trainer, options: Options, owner: object) -> None:
        self._trainer, self._options, self._owner = trainer, options, owner
        self.timeline = Timeline.of(trainer)
        self._observations = Observations()
        self.reporter = Reporter(options.strict)
        self._checker = HookChecker(trainer, options.harmless_hooks)
        self.one_passes, self.trimmer, self._interrupts = OnePasses(), Trimmer(), InterruptHold()
        self.released = Guard(self._released_gradient_used, self.timeline.is_stepping)
        self._cleared = Guard(self._cleared_gradient_used, self.timeline.is_stepping)
        self.compression = Compression(self.timeline)
        self._modes: dict[Optimizer, Mode] = {}  # from each one's backward until its step
        self._steppers: dict[Optimizer, Stepper] = {}
        self._prepared: set[int] = set()
        self.ddp: strategies.DDPReplacement | None = None
        self._flags_elsewhere = [0] * len(decision.CAUSES)  # that only other ranks had at the start
        self._batches = 0
        self._has_tables = True  # in the latest graph that was walked
        self.timeline.subscribe(self)
        self.timeline.subscribe(self.compression)

    def start(self) -> None:
        """Once the optimizers exist: find what is known already, and take over from DDP's wrapper."""
        trainer = self._trainer
        if not handle.registered.isdisjoint(trainer.optimizers):
            raise RuntimeError(
                "This optimizer already has hooks from register_gradient_release, which would step in "
                "every backward. Under a Trainer, use the GradientRelease callback alone."
            )
        likely = []
        for context in map(self._context, trainer.optimizers):
            flags = strategies.on_any_rank(self._trainer, own := decision.flags(context))
            self._flags_elsewhere = list(map(sub, flags, own))
            decided = decision.decide(context, flags)
            if decided.mode == "ordinary":
                self.reporter.note(context, decided)
            else:
                likely.append((context, decided))
        if likely and strategies.has_ddp_wrapper(trainer.strategy):
            self.ddp = strategies.DDPReplacement(trainer)
            self.timeline.subscribe(self.ddp)
        for context, decided in likely[:1]:
            if context.manual and decided.mode != "compressed":
                decided = Decision("ordinary", (decision.UNMARKED.message,))
            self.reporter.note(context, decided, self.ddp)

    def batch_start(self, batch: object) -> None:
        self._batches += 1
        if self._batches == 1:  # since `on_fit_start`, the user's hooks may have wrapped the optimizer
            self.start()

    def around_forward(self, run: Callable[[], _T]) -> _T:
        trainer = self._trainer
        begins_window = self.timeline.batch_idx % trainer.accumulate_grad_batches == 0
        mode = self.reporter.status.mode
        # Under accumulation the codes are there in every other forward, so clearing them early gains nothing.
        holds = mode == "ordinary" or (mode == "compressed" and trainer.accumulate_grad_batches == 1)
        if holds and begins_window and trainer.lightning_module.automatic_optimization:
            self._clear_last_gradients(self._context(trainer.optimizers[0]))
        return run()

    def note_loss(self, loss: Tensor, rejected: bool) -> None:
        for optimizer in self._trainer.optimizers:
            if stepper_of(optimizer) is None:
                self._context(optimizer)  # now, so that a monitor finds its stepper before the backward

    def around_backward(self, run: Run, loss: Tensor | None) -> None:
        optimizers = self._optimizers_to_take()
        inside_step = self.timeline.in_step or compat.is_accumulating(self._trainer)
        contexts = [self._context(each, inside_step) for each in optimizers]
        waiting = [mode for optimizer, mode in self._modes.items() if optimizer not in optimizers]
        weights = next((each.weights for each in contexts if self._decides(each)), None)
        walked = loss if weights or waiting or self._has_tables else None
        with ExitStack() as hooks:
            survey = graph.survey(walked, weights or Extents(()), hooks)
            self._has_tables = self._has_tables if walked is None else bool(survey.tables)
            for mode in waiting:
                mode.another_backward(survey)
            for context in contexts:
                run = partial(self._backward, context, survey, run, loss)
            run()
        if self.ddp is not None and not compat.is_accumulating(self._trainer):
            self.ddp.average_others([param for each in optimizers for param in parameters_in(each)])

    def close_window(self) -> None:
        """The earlier micro-batches must still be averaged, or stepped from the state."""
        automatic = self._trainer.lightning_module.automatic_optimization
        if automatic and (self.ddp is not None or self.one_passes.inside_window):
            self.around_backward(lambda: None, None)

    def around_unscale(self, run: Run, optimizer: Optimizer) -> None:
        if (mode := self._modes.get(optimizer)) is None or mode.overflowed is None:
            run()
        else:
            overflowed, mode.overflowed = mode.overflowed, None
            scaling.unscale_with(run, self._trainer, optimizer, overflowed)

    def around_clip(self, run: Run, optimizer: Optimizer, algorithm: str, limit: float) -> None:
        self._modes[optimizer].clip(run, algorithm, limit) if optimizer in self._modes else run()

    def before_scaled_step(self, optimizer: Optimizer) -> None:
        mode, scaler = self._modes.get(optimizer), scaling.scaler_of(self._trainer)
        if mode is not None and mode.overflowed is not None and scaler is not None:
            scaler.unscale_(optimizer)  # which Lightning leaves out for a fused optimizer

    def step_accepted(self, optimizer: Optimizer, gradients: object) -> None:
        """Under manual optimization, notice a step that no marked backward came before."""
        if optimizer in self._modes or self._trainer.lightning_module.automatic_optimization:
            return
        if not (context := self._context(optimizer)).must_compress:
            causes = (each for each in decision.CAUSES if each is decision.UNMARKED or each.applies(context))
            self.reporter.defer(context, decision.explain(causes, context))
            self.reporter.saw(collectors.bytes_on(context.params))

    def before_arithmetic(self, optimizer: Optimizer, steps: bool = True) -> None:
        if (mode := self._modes.pop(optimizer, None)) is not None:
            mode.watching.close()
            mode.before_step(steps)

    def step_end(self, optimizer: Optimizer) -> None:
        self.before_arithmetic(optimizer, steps=False)

    def end_batch(self) -> None:
        self._interrupts.end(deliver=True)
        if self._batches != 1 or self._trainer.lightning_module.automatic_optimization:
            return
        # A manual loop may pass Lightning's backward or its step by, and so would never be told.
        context = self._context(self._trainer.optimizers[0])
        if context.training_step_names("backward") and not context.training_step_names("manual_backward"):
            self.reporter.defer(context, (decision.BYPASSED,))
        elif not (self.reporter.status.active or context.training_step_names("releasing")):
            self.reporter.speak(context)

    def loop_end(self) -> None:
        self.released.close()
        self._cleared.close()
        self._interrupts.end(deliver=False)
        while self._modes:
            self._modes.popitem()[1].watching.close()
        for optimizer, stepper in self._steppers.items():
            stepper.latest.abort()
            adapter.restore(optimizer)
        self._prepared.clear()

    def close(self) -> None:
        for subscriber in filter(None, (self, self.compression, self.ddp)):
            self.timeline.unsubscribe(subscriber)
        self.loop_end()

    def record(self) -> dict[str, object]:
        """What a checkpoint keeps, in plain values. Our own optimizers mark a half-done step themselves."""
        found, status = self._observations, self.reporter.status
        named, steppers = self._trainer.lightning_module.named_parameters(), self._steppers.values()
        # A run that compresses because of a problem must go on so, or its resume would have other bits.
        problems = found.problems if status.mode == "compressed" else {}
        return {
            "version": 2,
            "active": status.active,
            "half_done": any(each.latest.half_done and not each.reports_updates for each in steppers),
            "inside_window": self.one_passes.inside_window,
            "one_pass": self.one_passes.state(),
            "read_late": [plain_name(name) for name, param in named if id(param) in found.read_late],
            "keeps_old_rule": found.keeps_old_rule,
            "problems": {problem.name: detail for problem, detail in problems.items()},
        }

    def resume(self, record: dict) -> None:
        """The record is empty for a run without the callback. Version 1 is from before compression."""
        found, named = self._observations, self._trainer.lightning_module.named_parameters()
        found.read_late |= {id(p) for name, p in named if plain_name(name) in record.get("read_late", ())}
        found.problems |= {Problem[name]: detail for name, detail in record.get("problems", {}).items()}
        found.had_all_gradients = not record.get("active")
        found.keeps_old_rule = record.get("keeps_old_rule", bool(record))
        self.one_passes.saved = record.get("one_pass", {})

    def _context(self, optimizer: Optimizer, inside_step: bool = True) -> StepContext:
        """This also takes on what is new, since a callback may swap optimizers or unfreeze parameters."""
        stepper = self._steppers.get(optimizer)
        # In the first batch a trial that raised is repeated, since the user's hooks may have enabled it.
        if stepper is None or stepper is not stepper_of(optimizer) or self._batches <= 1:
            stepper = self._steppers[optimizer] = adapter.adapt(optimizer, in_trainer=True)
        context = StepContext(
            self._trainer, optimizer, stepper, self._options, self._checker, self._observations, inside_step
        )
        if not (stepper.has_had_hooks and self._prepared.issuperset(map(id, context.trainable))):
            collectors.prepare(self._trainer.lightning_module, optimizer, stepper)
            self._observations.note_parameters(self._trainer.lightning_module, context.params)
            self._prepared.update(map(id, context.trainable))
        return context

    def _optimizers_to_take(self) -> list[Optimizer]:
        """Those whose gradients this backward may take off the parameters."""
        optimizers = self._trainer.optimizers
        if self._trainer.lightning_module.automatic_optimization:
            return optimizers[:1]
        marked = [each for each in optimizers if each in marks]
        if len(marked) > 1:
            raise RuntimeError("A backward can release for one optimizer only: do not nest releasing().")
        if marked and type(self._modes.get(marked[0])) in (Watched, Released):
            raise RuntimeError(
                "A marked backward has already stepped this optimizer, and optimizer.step() has not been "
                "called since. Mark only the last backward before each step."
            )
        self._observations.has_marks |= bool(marked)
        takes_all = not self._options.exact and self._context(optimizers[0]).must_compress
        if takes_all:  # but for those that `toggle_optimizer` has frozen
            return [each for each in optimizers if any(param.requires_grad for param in parameters_in(each))]
        return marked

    def _decides(self, context: StepContext) -> bool:
        """Only a backward that ends in a collective needs the ranks to agree anew."""
        goes_on = context.must_compress and self.reporter.status.mode == "compressed"
        return context.last or ((context.frees_micro_batches or context.may_compress) and not goes_on)

    def _backward(self, context: StepContext, survey: graph.Survey, run: Run, loss: Tensor | None) -> None:
        self._end_last_step(context, context.manual or (loss is not None and self.timeline.window.kept == 1))
        before, keeps = collectors.bytes_on(context.params), False
        if self._decides(context):
            context = context.with_graph(survey)
            decided, order = self._decide(context, survey)
            if decided.mode != "compressed":
                self.compression.restore(context.params)
            mode = mode_for(context, decided)(context, decided, order, self)
            self._modes[context.optimizer], keeps = mode, decided.mode == "ordinary"
            mode.backward(run, loss)
            if not context.last:
                del self._modes[context.optimizer]
        elif context.must_compress:
            self.reporter.saw(self.compression.collect(context, run, self.trimmer))
        else:
            keeps = True
            run()
        made = survey.peak_bytes(context.ids, keeps and not before)
        self.reporter.saw(before + self.compression.store.nbytes + made)

    def _decide(self, context: StepContext, survey: graph.Survey) -> tuple[Decision, ddp.Order | None]:
        if not context.must_compress and self._observations.needs_watching(context.optimizer, survey):
            self._checker.find_backward_hooks(again=self.reporter.status.mode == "released")
        if context.frees_micro_batches and (hook := decision.calls_closure(context)):
            self._observations.note(Problem.CALLS_CLOSURE, hook)  # which only a step's last micro-batch shows
        flags, order = self._agree(context, survey)
        decided = decision.decide(context, flags)
        if decided.mode != "ordinary":
            self.reporter.note(context, decided, self.ddp)
            if context.sharded:
                self._observations.note_watched(context.optimizer, survey)
        return decided, order

    def _end_last_step(self, context: StepContext, begins_window: bool) -> None:
        if (mode := self._modes.pop(context.optimizer, None)) is not None:  # its step never came
            mode.watching.close()
        if is_releasing(context.optimizer):
            context.stepper.latest.finish()
        self._cleared.discard(context.params)
        if not (self.released.discard(context.params) and begins_window and mode is None):
            return
        # The ordinary run would add this step's gradients to the last one's.
        what = "The last step's gradients were not cleared, and gradient release had freed them."
        if self.timeline.batch_idx % self._trainer.accumulate_grad_batches:
            self.reporter.too_late(what, "change accumulate_grad_batches only at a multiple of the new value")
        elif self._observations.note(Problem.GRADIENT_USE, "a loop with no zero_grad between its steps"):
            self.reporter.too_late(what)

    def _agree(self, context: StepContext, survey: graph.Survey) -> tuple[list[int], ddp.Order | None]:
        """Ranks that disagreed would run different collectives, so they decide together."""
        flags = decision.flags(context)
        if self.ddp is not None:
            own_code = survey.has_functions or bool(self._checker.backward_hooks)
            facts = survey.arrivals, context.held, own_code, survey.compiled
            return ddp.agree(flags, context.params, self.ddp.ranks, self.ddp.bucket_bytes, *facts)
        if strategies.has_ddp_wrapper(self._trainer.strategy):
            flags = list(map(max, flags, self._flags_elsewhere))
            if decision.decide(context, flags).mode != "ordinary":
                flags[decision.CAUSES.index(decision.STILL_WRAPPED)] = 1
            return flags, None
        return strategies.on_any_rank(self._trainer, flags), None

    def _clear_last_gradients(self, context: StepContext) -> None:
        """Lightning clears them only after the forward, when memory is at its peak."""
        if (
            any(hook.when is When.BEFORE_CLEARING for hook in self._checker.suspects(context.hooks))
            or Problem.READS_LAST_GRADIENTS in self._observations.problems
            or not strategies.is_supported(self._trainer.strategy)
        ):
            return
        held = [param for param in context.params if gradient_of(param) is not None]
        for param in held + self.compression.clear(context.params):
            set_gradient(param, None)
            self._cleared.add(param)

    def hold_interrupts(self) -> None:
        if self._owner in compat.callbacks_of(self._trainer):  # else no batch end would hand one on
            self._interrupts.begin()

    def _released_gradient_used(self, use: Use) -> None:
        self.released.discard(use.params)
        # Before the step, clearing a gradient would have cancelled its update.
        is_due = any(id(use.param) in mode.context.ids for mode in self._modes.values())
        is_due |= self.one_passes.inside_window
        is_missed = gradient_of(use.param) is None and (is_due or not use.clears)
        if is_missed and self._observations.note_gradient_use(place := use.place):
            self.reporter.too_late(f"Code in {place} reached for a gradient that gradient release had freed.")

    def _cleared_gradient_used(self, use: Use) -> None:
        self._cleared.discard(use.params)
        if not use.clears and self._observations.note(Problem.READS_LAST_GRADIENTS, use.place):
            what = f"Code in {use.place} reached for the last step's gradient, which had been freed."
            self.reporter.too_late(what)
