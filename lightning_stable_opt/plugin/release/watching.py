"""Watching one step for what neither the reading of hooks nor the walk over the graph can see."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext

from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt import torch_private
from lightning_stable_opt._messages import warn
from lightning_stable_opt.backward.watch import Watch
from lightning_stable_opt.plugin.release.context import StepContext
from lightning_stable_opt.plugin.release.observations import Problem
from lightning_stable_opt.plugin.user_hooks import When


class BackwardWatcher(Watch):
    def __init__(self, context: StepContext, replicated: bool) -> None:
        assert context.graph is not None
        context.observations.note_watched(context.optimizer, context.graph)
        reached = set(map(id, context.graph.arrivals))
        super().__init__(context.weights, (p for p in context.params if replicated and id(p) not in reached))
        self._context, self._is_compiled = context, context.graph.compiled

    def run(self, backward: Callable[[], object], loss: Tensor | None) -> None:
        # An observer would make a compiled block recompute in eager mode.
        with nullcontext() if loss is None or self._is_compiled else self.around_backward(loss):
            backward()

    def conclude(self, stepped: bool) -> None:
        """`stepped` says that weights were moved while the backward was watched."""
        context = self._context
        if stepped and (missed := [param for key, param in self.used.items() if key not in context.held]):
            warn(
                f"Backward read {context.stepper.names.describe(missed[0])} after gradient release had "
                "stepped it, so this one step differs from an ordinary one. From now on that weight waits "
                "until backward ends.",
                on_any_rank=True,
            )
        context.observations.read_late.update(self.used)
        if self.repeated:
            context.observations.note(Problem.IN_PARTS, context.stepper.names.describe(self.repeated[0]))


class HookWatcher:
    """Notes whether the user's code uses a weight or its state, or changes an option, before the step."""

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._options = _options_of(context.optimizer)
        self._watch: Watch | None = None
        self._watching = ExitStack()

    def start(self) -> None:
        """Call this when backward has ended."""
        context = self._context
        early = [hook.name for hook in context.hooks if hook.when is When.BEFORE_STEP]
        if context.unvouched(*early, "optimizer_step", *["training_step"] * context.manual):
            states = (context.optimizer.state.get(param, {}) for param in context.trainable)
            kept = [value for state in states for value in state.values() if isinstance(value, Tensor)]
            tensors = context.trainable + kept
            self._watch = Watch(context.observations.extents_of(tensors, "with state"), tensors)
            self._watching.enter_context(self._watch.observer())

    def stop(self) -> None:
        self._watching.close()

    def conclude(self) -> str:
        """Returns what the code did that release does not allow."""
        self.stop()
        context, problem = self._context, ""
        used = next(iter(self._watch.used.values()), None) if self._watch else None
        if _options_of(context.optimizer) != self._options:
            problem = "the rate or another option changes"
        elif used is not None:
            is_weight = any(used is param for param in context.params)
            problem = "code uses " + (
                context.stepper.names.describe(used) if is_weight else "the optimizer's state"
            )
        if problem:
            context.observations.note(Problem.EARLY_USE, problem)
        return problem


def _options_of(optimizer: Optimizer) -> list[object]:
    """A tensor counts by its version, since reading it could wait for a device."""
    values = (value for group in optimizer.param_groups for value in group.values())
    numbers = (each for value in values for each in (value if isinstance(value, tuple) else (value,)))
    return [
        (id(each), torch_private.version_of(each)) if isinstance(each, Tensor) else each
        for each in numbers
        if isinstance(each, Tensor | int | float)
    ]
