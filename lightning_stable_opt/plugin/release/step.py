"""One step that may be released, from its backward until the optimizer's arithmetic is due.

A step that needs watching is an ordinary one where memory allows: its gradients stay until the optimizer's
step, so whatever is found can still be deferred exactly. They are then freed one by one as state is created.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_stable_opt import torch_private
from lightning_stable_opt._messages import warn
from lightning_stable_opt.backward import collectors, ddp, engine, two_pass
from lightning_stable_opt.backward.graph import survey
from lightning_stable_opt.backward.guard import Guard
from lightning_stable_opt.backward.watch import Watch
from lightning_stable_opt.kernels.spec import Clipping
from lightning_stable_opt.optim.one_pass import OnePass
from lightning_stable_opt.plugin import compat, scaling
from lightning_stable_opt.plugin.release.situation import Situation
from lightning_stable_opt.plugin.user_hooks import When

NewCollector = Callable[[collectors.Sink], collectors.Collector]


class Step:
    def __init__(
        self,
        situation: Situation,
        guard: Guard,
        loss: Tensor,
        run: Callable[[], None],
        new_collector: NewCollector,
    ) -> None:
        """`run` is Lightning's backward for `loss`."""
        self.situation = situation
        self.holds = False  # whether the gradients are still on the parameters, and no weight has moved
        self.in_backward = False
        self.overflowed: Tensor | bool | None = (
            None  # what the scaler must be told, if it cannot see the gradients
        )
        self._guard, self._loss, self._run, self._new_collector = guard, loss, run, new_collector
        self._params = [param for param in situation.params if not is_lazy(param)]
        self._options = _options_of(situation.optimizer)
        self._watch: Watch | None = None
        self._afterwards: Watch | None = None
        self._watching = ExitStack()

    def hold(self, replicated: bool) -> None:
        """Run an ordinary backward, and watch it and the user's code that follows."""
        situation, guard = self.situation, self._guard
        self.holds = guard.present_too = guard.before_step = True
        watch = self._watch = self._new_watch(replicated)
        run, undo = self._run, None
        if situation.needs_two_passes:
            run, undo = partial(torch.autograd.backward, self._loss, retain_graph=True), self._snapshot()
        with engine.hooked(self._params, self._note_complete):
            self._backward(run)
        self._learn(stepped=False)
        if undo is not None:
            self._rehearse(undo, watch)
        if replicated:
            engine.drain(self._params, self._new_collector(ddp.put_back))
        for param in self._params:
            guard.add(param)
        self.watch_until_the_step()

    def watch_until_the_step(self) -> None:
        """Where the user has code that runs now, note any use of a weight or of its state."""
        situation = self.situation
        early = [hook.name for hook in situation.hooks if hook.when is When.BEFORE_STEP]
        if situation.unvouched(*early, "optimizer_step", *["training_step"] * situation.manual):
            states = (situation.optimizer.state.get(param, {}) for param in situation.trainable)
            kept = [value for state in states for value in state.values() if isinstance(value, Tensor)]
            tensors = situation.trainable + kept
            self._afterwards = Watch(situation.findings.extents_of(tensors, "with state"), tensors)
            self._watching.enter_context(self._afterwards.observer())

    def _rehearse(self, undo: Callable[[], None], watch: Watch) -> None:
        """See whether a second backward gives the first one's gradients."""
        findings = self.situation.findings
        findings.generators.update(watch.generators)
        redo = self._snapshot()

        def undo_all() -> None:
            undo()
            for generator, state in watch.generators.items():
                generator.set_state(state)

        with self._guard.paused():
            again = partial(
                torch.autograd.backward, self._loss, inputs=[p for p in self._params if p.requires_grad]
            )
            findings.unrepeatable = not two_pass.repeats_exactly(
                again, self._params, undo_all, redo, self.situation.held
            )

    def release(
        self, last: bool, watched: bool, hold_all: bool, replicated: bool, one_pass: OnePass | None
    ) -> int:
        """Step inside backward. Returns the peak of live gradient bytes."""
        situation, clip = self.situation, self.situation.clip
        parts = compat.micro_batches_in_step(situation.trainer) if one_pass else 1
        clipping = Clipping(limit=clip[1] / parts) if clip and clip[0] == "value" else None
        norm = None
        if situation.needs_two_passes:
            clipping, norm = self._measure(clipping or Clipping())
        update = situation.stepper.begin_update(clipping, not last and one_pass is None, one_pass)
        if self.overflowed:
            return 0
        shared = situation.findings.sharing_a_version
        sink = collectors.hiding_writes(update.step, shared)
        if watched:
            self._watch, sink = self._new_watch(replicated), _unobserved(sink)
        self._guard.before_step = True
        held = set(map(id, self._params)) if hold_all else situation.held
        collector = self._new_collector(situation.findings.trimmer.around(sink))
        peak = engine.collect(
            partial(self._backward, self._run), self._params, collector, held, self._note_complete
        )
        update.end_backward()
        if one_pass is not None and situation.scaled:
            self.overflowed = one_pass.overflowed
        torch.autograd.graph.increment_version([param for param in self._params if id(param) in shared])
        self._learn(stepped=last and not hold_all)
        if norm is not None:
            two_pass.check_repeated(norm, update.report().norms()[1])
        if not last:
            update.finish()
        return 0 if hold_all else peak

    def _measure(self, clipping: Clipping) -> tuple[Clipping, Tensor]:
        """Run the first of two passes. Returns how the second must load gradients, and their norm."""
        situation, scaler = self.situation, scaling.scaler_of(self.situation.trainer)
        unscale = None if scaler is None else scaling.unscale_factor(scaler)
        measurement = two_pass.Measurement(unscale)
        trainable = [param for param in self._params if param.requires_grad]
        run = partial(torch.autograd.backward, self._loss, retain_graph=True, inputs=trainable)
        undo_side_effects = self._snapshot()
        engine.collect(run, trainable, self._new_collector(measurement), situation.held)
        norm = measurement.norm(trainable)
        if unscale is not None:
            self.overflowed = measurement.overflowed()
            clipping = clipping._replace(unscale=unscale)
        if not self.overflowed:  # else there is no second pass, and the first stands for the ordinary one
            undo_side_effects()
        if situation.clip is not None and situation.clips_by_norm:
            clipping = clipping._replace(factor=two_pass.clip_factor(norm, situation.clip[1]))
        return clipping, norm

    def _snapshot(self) -> Callable[[], None]:
        trainer = self.situation.trainer
        return two_pass.snapshot(
            trainer.lightning_module, trainer.strategy.root_device, self.situation.findings.generators
        )

    def _new_watch(self, replicated: bool) -> Watch:
        graph = self.situation.graph
        assert graph is not None
        self.situation.findings.note_watched(self.situation.optimizer, graph)
        reached = set(map(id, graph.arrivals))
        return Watch(self.situation.weights, (p for p in self._params if replicated and id(p) not in reached))

    def _backward(self, run: Callable[[], None]) -> None:
        # An observer would make a compiled block recompute in eager mode.
        watch = None if self.situation.graph and self.situation.graph.compiled else self._watch
        self.in_backward = True
        with watch.around_backward(self._loss) if watch else nullcontext():
            run()
        self.in_backward = False

    def _note_complete(self, param: Tensor) -> None:
        self._guard.add(param)
        if self._watch is not None:
            self._watch.note_complete(param)

    def _learn(self, stepped: bool) -> None:
        """`stepped` says that weights were moved while the backward was watched."""
        if (watch := self._watch) is None:
            return
        findings, names = self.situation.findings, self.situation.stepper.names
        if stepped and (
            missed := [param for key, param in watch.used.items() if key not in self.situation.held]
        ):
            warn(
                f"Backward read {names.describe(missed[0])} after gradient release had stepped it, so this "
                "one step differs from an ordinary one. From now on that weight waits until backward ends.",
                on_any_rank=True,
            )
        findings.read_late.update(watch.used)
        watch.used.clear()
        if watch.repeated:
            findings.in_parts = names.describe(watch.repeated[0])

    def note_another_backward(self, loss: Tensor) -> None:
        """One that follows the marked backward, and so would add to gradients that have been stepped."""
        ours, situation = set(map(id, self._params)), self.situation
        for leaf in survey(loss, situation.weights).arrivals if self.holds else ():
            if id(leaf) in ours:
                situation.findings.in_parts = situation.stepper.names.describe(leaf)

    def stop_watching(self) -> str:
        """Returns what the user's code did, since backward, that release does not allow."""
        self._watching.close()
        self._guard.present_too = self._guard.before_step = False
        if _options_of(self.situation.optimizer) != self._options:
            return "the rate or another option changes"
        used = next(iter(self._afterwards.used.values()), None) if self._afterwards else None
        if used is None:
            return ""
        is_weight = any(used is param for param in self._params)
        return "code uses " + (
            self.situation.stepper.names.describe(used) if is_weight else "the optimizer's state"
        )

    def step_held(self) -> None:
        """Step one tensor at a time, so that each gradient makes room for the next tensor's state."""
        self.holds = False
        engine.drain(self._params, collectors.Bundler(self.situation.stepper.begin_update().step))


def _unobserved(sink: collectors.Sink) -> collectors.Sink:
    def call(params: list[Tensor], grads: list[Tensor]) -> None:
        with torch_private.unobserved():
            sink(params, grads)

    return call


def _options_of(optimizer: Optimizer) -> list[object]:
    """A tensor counts by its version, since reading it could wait for a device."""
    values = (value for group in optimizer.param_groups for value in group.values())
    numbers = (each for value in values for each in (value if isinstance(value, tuple) else (value,)))
    return [
        (id(each), torch_private.version_of(each)) if isinstance(each, Tensor) else each
        for each in numbers
        if isinstance(each, Tensor | int | float)
    ]
