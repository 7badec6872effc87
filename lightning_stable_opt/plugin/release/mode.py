"""A mode is the way from one backward's gradients to the optimizer's step. `Mode` itself is the ordinary."""

from collections.abc import Callable, Container
from typing import NamedTuple

from torch import Tensor

from lightning_stable_opt.backward import collectors, ddp
from lightning_stable_opt.backward.graph import Survey
from lightning_stable_opt.backward.guard import Guard
from lightning_stable_opt.backward.heap import Trimmer
from lightning_stable_opt.plugin.release.compressed import Compression
from lightning_stable_opt.plugin.release.context import StepContext
from lightning_stable_opt.plugin.release.decision import Decision
from lightning_stable_opt.plugin.release.inexact import OnePasses
from lightning_stable_opt.plugin.release.status import Reporter
from lightning_stable_opt.plugin.strategies import DDPReplacement
from lightning_stable_opt.plugin.timeline import Run, Timeline


class Resources(NamedTuple):
    """What lasts for the whole fit."""

    timeline: Timeline
    reporter: Reporter
    guard: Guard
    trimmer: Trimmer
    one_passes: OnePasses
    compression: Compression
    hold_interrupts: Callable[[], None]


class Route(NamedTuple):
    """How this backward's gradients get from their hooks to a sink."""

    new_collector: Callable[[collectors.Sink], collectors.Collector]
    reached: Container[int]  # ids of the parameters that will get a gradient, on any rank
    replicas: DDPReplacement | None  # if the collector averages over ranks


class Mode:
    def __init__(self, context: StepContext, decision: Decision, route: Route, resources: Resources) -> None:
        self.context = context
        self._decision, self._route, self._resources = decision, route, resources

    def backward(self, run: Run, loss: Tensor | None) -> None:
        """`run` is Lightning's backward. There is no `loss` where it only has to close a window."""
        context, reporter = self.context, self._resources.reporter
        reporter.defer(context, self._decision.reasons)
        self._leave_state_rule()
        run()
        reporter.saw_gradients_on(context.params)
        if context.last:
            self._average()

    def another_backward(self, graph: Survey) -> None:
        """Under manual optimization, an unmarked one comes before the step."""

    def unscale(self, run: Run) -> None:
        run()

    def clip(self, run: Run, algorithm: str, limit: float) -> None:
        run()

    def before_scaled_step(self) -> None:
        pass

    def before_step(self, steps: bool) -> None:
        """The mode's last call. Unless it `steps`, the optimizer has been skipped."""

    def abort(self) -> None:
        """The last call where no step comes."""

    def _leave_state_rule(self) -> None:
        if self._resources.one_passes.inside_window:
            self._resources.one_passes.drop_windows()
            self._resources.reporter.too_late(
                "Gradient release had to stop with some of a step's micro-batches in the optimizer's state."
            )

    def _average(self) -> None:
        if self._route.replicas:
            collectors.drain(self.context.params, self._route.new_collector(ddp.put_back))


class Compressed(Mode):
    """The gradients outlast one backward, so `Compression` keeps them and takes the step's events."""

    def backward(self, run: Run, loss: Tensor | None) -> None:
        context, resources, replicas = self.context, self._resources, self._route.replicas
        self._leave_state_rule()
        resources.reporter.saw(resources.compression.collect(context, run, resources.trimmer))
        if replicas is not None and resources.timeline.syncs:
            resources.compression.average(context, replicas)

    def before_step(self, steps: bool) -> None:
        self._resources.reporter.saw(self._resources.compression.bytes_at_step(self.context))
        self._resources.reporter.speak(self.context)
