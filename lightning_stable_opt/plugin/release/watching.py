"""Watching one step for what neither the reading of hooks nor the walk over the graph can see."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt._messages import warn
from lightning_stable_opt.backward.graph import keeping_formulas
from lightning_stable_opt.backward.guard import Guard
from lightning_stable_opt.plugin.release.context import StepContext
from lightning_stable_opt.plugin.release.observations import Problem
from lightning_stable_opt.plugin.user_hooks import When
from lightning_stable_opt.torch_private import OperatorObserver, version_of


class BackwardWatcher:
    """Notes each weight that is used once its gradient is complete, when release would have stepped it."""

    def __init__(self, context: StepContext, guard: Guard, replicated: bool) -> None:
        assert context.graph is not None
        context.observations.note_watched(context.optimizer, context.graph)
        self.generators: dict[torch.Generator, Tensor] = {}  # each with its state before backward used it
        self._context, self._guard, self._is_compiled = context, guard, context.graph.compiled
        # Under DDP another rank's gradient can step these at any time.
        self._unreached = context.ids - set(map(id, context.graph.arrivals)) if replicated else set()
        self._complete: set[int] = set()
        self._used: dict[int, Tensor] = {}
        self._repeated: list[Tensor] = []  # whose gradient came in several parts, or with a graph of its own

    def run(self, backward: Callable[[], object], loss: Tensor | None) -> object:
        if loss is None or self._is_compiled:  # an observer would make a block recompute in eager mode
            return backward()
        with keeping_formulas(loss), OperatorObserver(self._observe):
            return backward()

    def note_complete(self, param: Tensor) -> None:
        self._guard.add(param)
        if id(param) in self._complete or (param.grad is not None and param.grad.requires_grad):
            self._repeated.append(param)
        self._complete.add(id(param))

    def _observe(self, argument: object) -> None:
        if isinstance(argument, torch.Generator) and argument not in self.generators:
            self.generators[argument] = argument.get_state()
        for weight in self._context.weights.touched_by(argument):
            if id(weight) in self._complete or id(weight) in self._unreached:
                self._used[id(weight)] = weight

    def conclude(self, stepped: bool) -> None:
        """`stepped` says that weights were moved while the backward was watched."""
        context = self._context
        if stepped and (missed := [param for key, param in self._used.items() if key not in context.held]):
            warn(
                f"Backward read {context.stepper.names.describe(missed[0])} after gradient release had "
                "stepped it, so this one step differs from an ordinary one. From now on that weight waits "
                "until backward ends.",
                on_any_rank=True,
            )
        context.observations.read_late.update(self._used)
        if self._repeated:
            context.observations.note(Problem.IN_PARTS, context.stepper.names.describe(self._repeated[0]))


class HookWatcher:
    """Notes whether the user's code uses a weight or its state, or changes an option, before the step."""

    def __init__(self, context: StepContext) -> None:
        self._context, self._options = context, _options_of(context.optimizer)
        self._used: list[Tensor] = []

    def start(self, watching: ExitStack) -> None:
        """Call this when backward has ended."""
        context = self._context
        early = [hook.name for hook in context.hooks if hook.when is When.BEFORE_STEP]
        if context.unvouched(*early, "optimizer_step", *["training_step"] * context.manual):
            states = (context.optimizer.state.get(param, {}) for param in context.trainable)
            kept = [value for state in states for value in state.values() if isinstance(value, Tensor)]
            watched = context.observations.extents_of(context.trainable + kept, "with state")
            watching.enter_context(OperatorObserver(lambda each: self._used.extend(watched.touched_by(each))))

    def conclude(self) -> str:
        """Returns what the code did that release does not allow."""
        context, problem = self._context, ""
        if _options_of(context.optimizer) != self._options:
            problem = "the rate or another option changes"
        elif self._used and id(self._used[0]) in context.ids:
            problem = f"code uses {context.stepper.names.describe(self._used[0])}"
        elif self._used:
            problem = "code uses the optimizer's state"
        if problem:
            context.observations.note(Problem.EARLY_USE, problem)
        return problem


def _options_of(optimizer: Optimizer) -> list[object]:
    """A tensor counts by its version, since reading it could wait for a device."""
    values = (value for group in optimizer.param_groups for value in group.values())
    numbers = (each for value in values for each in (value if isinstance(value, tuple) else (value,)))
    return [
        (id(each), version_of(each)) if isinstance(each, Tensor) else each
        for each in numbers
        if isinstance(each, Tensor | int | float)
    ]
