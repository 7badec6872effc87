"""A mode is the way from one backward's gradients to the optimizer's step. `Mode` itself is the ordinary."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_stable_opt.backward import collectors
from lightning_stable_opt.backward.ddp import Order
from lightning_stable_opt.backward.graph import Survey
from lightning_stable_opt.plugin.release.context import StepContext
from lightning_stable_opt.plugin.release.decision import Decision
from lightning_stable_opt.plugin.timeline import Run

if TYPE_CHECKING:
    from lightning_stable_opt.plugin.release.session import Session


class Mode:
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
