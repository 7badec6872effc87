"""Gradient release for the length of one fit: it stands around Lightning's backward and decides each time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import sub

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt.backward import aliasing, collectors, ddp, engine, graph, groups, handle
from lightning_stable_opt.optim import adapter
from lightning_stable_opt.optim.parameters import unwrapped
from lightning_stable_opt.optim.update import Stepper
from lightning_stable_opt.plugin import compat, strategies
from lightning_stable_opt.plugin.patches import Patches
from lightning_stable_opt.plugin.release import deferral, savings
from lightning_stable_opt.plugin.release.findings import Findings
from lightning_stable_opt.plugin.release.inexact import OnePasses
from lightning_stable_opt.plugin.release.pending import PendingSteps
from lightning_stable_opt.plugin.release.situation import Options, Situation
from lightning_stable_opt.plugin.release.status import Reporter
from lightning_stable_opt.plugin.release.step import NewCollector, Step
from lightning_stable_opt.plugin.user_hooks import Judge, When
from lightning_stable_opt.torch_private import gradient_of, set_gradient

_marks: list[Optimizer] = []  # of the `releasing` blocks that are open


@contextmanager
def marking(optimizer: Optimizer) -> Iterator[None]:
    _marks.append(unwrapped(optimizer))
    try:
        yield
    finally:
        _marks.pop()


class Session:
    def __init__(self, trainer: Trainer, options: Options, owner: object) -> None:
        self.reporter = Reporter()
        self.findings = Findings()
        self._trainer, self._options = trainer, options
        self._patches = Patches()
        self._pending = PendingSteps(
            trainer, owner, options.strict, self.reporter, self.findings, self._patches
        )
        self._one_passes = OnePasses()
        self._judge = Judge(trainer, options.harmless_hooks)
        self._ddp: strategies.Unwrapped | None = None
        self._flags_elsewhere = [0] * len(deferral.CAUSES)  # that only other ranks had at the start
        self._steppers: dict[Optimizer, Stepper] = {}
        self._prepared: set[int] = set()
        self._marked: set[Optimizer] = set()  # those whose coming step had a marked backward
        self._begins_window = False
        self._patches.wrap(trainer.precision_plugin, "backward", self._backward)
        self._patches.wrap(trainer.precision_plugin, "teardown", self._teardown)
        self._patches.wrap(trainer.strategy, "training_step", self._forward)

    def start(self) -> None:
        """Once the optimizers exist: find what is known already, and take over from DDP's wrapper."""
        trainer = self._trainer
        if any(map(handle.is_registered, trainer.optimizers)):
            raise RuntimeError(
                "This optimizer already has hooks from register_gradient_release, which would step in "
                "every backward. Under a Trainer, use the GradientRelease callback alone."
            )
        likely = []
        for optimizer in trainer.optimizers:
            situation = self._situation(optimizer)
            flags = self._on_any_rank(own := deferral.flags(situation))
            self._flags_elsewhere = list(map(sub, flags, own))
            likely += [] if any(flags) else [situation]
            if any(flags) or situation.manual:
                flags = flags if any(flags) else deferral.also(flags, deferral.UNMARKED)
                self.reporter.deferred(situation, deferral.explain(flags, situation))
        if likely and strategies.has_ddp_wrapper(trainer.strategy):
            self._ddp = strategies.Unwrapped(trainer, self._patches)
        if likely and not likely[0].manual:
            self.reporter.released(likely[0], self._ddp)

    def begin_batch(self, batch_idx: int) -> None:
        self._begins_window = batch_idx % self._trainer.accumulate_grad_batches == 0

    def before_step(self, optimizer: Optimizer) -> None:
        """Under manual optimization, notice a step that no marked backward came before."""
        if optimizer in self._marked:
            self._marked.remove(optimizer)
        elif not self._trainer.lightning_module.automatic_optimization:
            situation = self._situation(optimizer)
            self.reporter.defer(situation, deferral.also(deferral.flags(situation), deferral.UNMARKED))
            self.reporter.saw_gradients_on(situation.params)

    def end_batch(self) -> None:
        self._begins_window = False
        self._pending.interrupts.end(deliver=True)

    def end_training(self) -> None:
        if self._ddp is not None:
            self._ddp.broadcast_buffers()

    def record(self) -> dict[str, object]:
        """What a checkpoint keeps, in plain values. Our own optimizers mark a half-done step themselves."""
        return {
            "version": 1,
            "active": self.reporter.status.active,
            "half_done": any(
                each.latest.half_done and not each.reports_updates for each in self._steppers.values()
            ),
            "inside_window": self._one_passes.inside_window,
            "one_pass": self._one_passes.state(),
            "read_late": self.findings.late_names(self._trainer.lightning_module),
        }

    def resume(self, record: dict) -> None:
        self._one_passes.load(record.get("one_pass", {}))
        self.findings.had_all_gradients = not record.get("active")
        self.findings.add_late_names(self._trainer.lightning_module, record.get("read_late", []))

    def close(self) -> None:
        self._patches.remove()
        self._pending.close()
        for optimizer, stepper in self._steppers.items():
            stepper.latest.abort()
            adapter.restore(optimizer)

    def _teardown(self, original: Callable[[], None]) -> None:
        self.close()  # reached also when the Tuner fails while it has the callbacks stripped
        original()

    def _situation(self, optimizer: Optimizer) -> Situation:
        """This also takes on what is new, since a callback may swap optimizers or unfreeze parameters."""
        model = self._trainer.lightning_module
        if optimizer not in self._steppers:
            self._steppers[optimizer] = adapter.adapt(optimizer, in_trainer=True)
            if not self._steppers[optimizer].obstacle:
                self._pending.follow(optimizer)
        stepper = self._steppers[optimizer]
        situation = Situation(
            self._trainer,
            optimizer,
            stepper,
            self._options,
            self._judge,
            self.findings,
            self._pending.inside_step,
        )
        if not self._prepared.issuperset(map(id, situation.trainable)):
            collectors.prepare(model, optimizer, stepper)
            self.findings.sharing_a_version = aliasing.sharing_a_version(model)
            self.findings.units |= collectors.units_of(model, situation.params)
            self._prepared.update(map(id, situation.trainable))
        return situation

    def _clear_last_gradients(self, situation: Situation) -> None:
        """Lightning clears them only after the forward, when memory is at its peak."""
        is_read = any(hook.when is When.BEFORE_CLEARING for hook in self._judge.suspects(situation.hooks))
        if (
            is_read
            or self.findings.reads_last_gradients
            or not strategies.is_supported(self._trainer.strategy)
        ):
            return
        self._pending.cleared_early = True
        for param in situation.params:
            if gradient_of(param) is not None:
                set_gradient(param, None)
                self._pending.guard.add(param)

    def _forward(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        trainer = self._trainer
        automatic = trainer.lightning_module.automatic_optimization
        if self._begins_window and automatic and not self.reporter.status.active:
            self._clear_last_gradients(self._situation(trainer.optimizers[0]))
        loss = original(*args, **kwargs)
        if loss is None and self._one_passes.inside_window and not compat.is_accumulating(trainer):
            self._backward(lambda _: None, torch.zeros(()))  # the earlier micro-batches must still be stepped
        return loss

    def _backward(self, original: Callable[..., None], loss: Tensor, *args: object, **kwargs: object) -> None:
        run = partial(original, loss, *args, **kwargs)
        self._pending.cleared_early = False
        if (optimizer := self._optimizer_to_release()) is None:
            for step in self._pending.steps.values():
                step.note_another_backward(loss)
            run()
            if self._ddp is not None:
                self._ddp.average_others([])
            return
        situation = self._situation(optimizer)
        if self._pending.guard.discard(situation.params) and situation.manual:
            self._pending.note_uncleared()
        self._pending.abandon(optimizer)
        last = not compat.is_accumulating(self._trainer)
        if not (last or situation.frees_micro_batches):
            run()
            return
        survey = situation.graph = graph.survey(loss, situation.weights)
        situation.inside_step |= not last
        if watched := self.findings.needs_watching(optimizer, survey):
            self._judge.find_backward_hooks(again=self.reporter.status.active)
        flags, new_collector, reached = self._agree(situation)
        if any(flags):
            self.reporter.defer(situation, flags)
            self._one_passes.drop_windows()
            run()
            self.reporter.saw_gradients_on(situation.params)
            if self._ddp is not None and last:
                engine.drain(situation.params, new_collector(ddp.put_back))
        else:
            self._release(
                Step(situation, self._pending.guard, loss, run, new_collector), last, watched, reached
            )
        if self._ddp is not None and last:
            self._ddp.average_others(situation.params)

    def _agree(self, situation: Situation) -> tuple[list[int], NewCollector, set[int]]:
        """Ranks that disagreed would run different collectives, so they decide together.

        Also returns the ids of the parameters that will get a gradient. A graph hides those of shards.
        """
        assert situation.graph is not None
        flags = deferral.flags(situation)
        reached = set(map(id, situation.params if situation.sharded else situation.graph.arrivals))
        if self._ddp is not None:
            own_code = situation.graph.has_functions or bool(self._judge.backward_hooks)
            voters, size = self._ddp.voters, self._ddp.bucket_bytes
            flags, order = ddp.agree(
                flags, situation.params, voters, size, situation.graph.arrivals, situation.held, own_code
            )
            return flags, partial(ddp.Reducer, order, self._ddp.group), order.reached
        bundler = partial(collectors.Bundler, units=self.findings.units)
        if not strategies.has_ddp_wrapper(self._trainer.strategy):
            return self._on_any_rank(flags), bundler, reached
        flags = list(map(max, flags, self._flags_elsewhere))
        return flags if any(flags) else deferral.also(flags, deferral.STILL_WRAPPED), bundler, reached

    def _on_any_rank(self, flags: list[int]) -> list[int]:
        strategy = self._trainer.strategy
        if self._trainer.world_size == 1 or not strategies.is_supported(strategy):
            return flags
        assert dist.group.WORLD is not None
        return groups.voters(dist.group.WORLD, strategy.root_device).largest(flags)

    def _optimizer_to_release(self) -> Optimizer | None:
        optimizers = self._trainer.optimizers
        if self._trainer.lightning_module.automatic_optimization:
            return optimizers[0]
        marked = [each for each in optimizers if each in _marks]
        if len(marked) > 1:
            raise RuntimeError("A backward can release for one optimizer only: do not nest releasing().")
        if marked and marked[0] in self._pending.steps:
            raise RuntimeError(
                "A marked backward has already stepped this optimizer, and optimizer.step() has not been "
                "called since. Mark only the last backward before each step."
            )
        self._marked.update(marked)
        return marked[0] if marked else None

    def _release(self, step: Step, last: bool, watched: bool, reached: set[int]) -> None:
        situation, replicated = step.situation, self._ddp is not None
        self._pending.steps[situation.optimizer] = step
        # Shards are stepped with collectives, so no rank can wait and see by itself.
        if watched and situation.sharded and situation.graph is not None:
            watched = False
            self.findings.note_watched(situation.optimizer, situation.graph)
        may_hold = watched and savings.may_hold_gradients(situation)
        self.reporter.released(situation, self._ddp)
        if may_hold and not (situation.frees_micro_batches or situation.approximations):
            step.hold(replicated)
            return
        self._pending.hold_interrupts()
        one_pass = self._one_passes.begin(situation, reached, last) if situation.approximations else None
        self.reporter.saw(step.release(last, watched, may_hold, replicated, one_pass))
        if not last:
            del self._pending.steps[situation.optimizer]
            step.stop_watching()
        else:
            step.watch_until_the_step()
