"""The callback that measures one step's memory."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt._messages import explain_lack_of_memory, inform, is_lack_of_memory, mib
from lightning_stable_opt.backward import graph
from lightning_stable_opt.backward.aliasing import Extents
from lightning_stable_opt.optim.parameters import parts_of
from lightning_stable_opt.plugin import compat, strategies
from lightning_stable_opt.plugin.compat import Callback, plain_attributes
from lightning_stable_opt.plugin.log_folders import LogFolders
from lightning_stable_opt.plugin.memory.advice import Advisor
from lightning_stable_opt.plugin.memory.summary import MemoryUse, Summary, beyond_tensors
from lightning_stable_opt.plugin.memory.trace import Trace
from lightning_stable_opt.plugin.release import forecast
from lightning_stable_opt.plugin.timeline import Phase, Role, Run, Subscriber, Timeline
from lightning_stable_opt.torch_private import OperatorRecorder, saved_tensors, tensors_in

_T = TypeVar("_T")
_MOST_STEPS = 32  # to wait for a typical one; a gradient scaler may skip the first 16 steps


class MemoryReport(Callback):
    """Measure one step early in the run, and print what fills its peak and which changes would lower it.

    The step is the first that follows another and has all its micro-batches. Until then training is
    slower, and afterwards it is as without this callback. If memory runs out, the error carries the report.
    """

    explains_lack_of_memory = True

    def __init__(self) -> None:
        self._result: tuple | None = None  # plain, so that a pickle loads with `weights_only`
        self._text = ""
        self._measurement: _Measurement | None = None

    @property
    def result(self) -> MemoryUse | None:
        """None until the step has been measured."""
        return None if self._result is None else MemoryUse(*self._result)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            strategies.refuse_unsupported(trainer)
            Timeline.of(trainer)
            self._result, self._text = None, ""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measurement = _Measurement(trainer)

    def on_train_batch_end(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        if self._measurement is not None and self._measurement.end_batch():
            inform(self._finish(self._measurement))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._measurement is not None:
            inform(self._finish(self._measurement, "The run ended early. A typical step may need more."))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if is_lack_of_memory(exception):
            weights = mib(sum(each.nbytes for each in tensors_in(list(pl_module.parameters()))))
            text = f"No step has been measured. The weights take {weights}."
            if self._measurement is not None:
                with suppress(MemoryError, RuntimeError):  # there may be no room even for the report
                    text = self._finish(self._measurement, "This is the step so far, with the state to come.")
            elif self._text:
                text = f"This earlier step did fit. A longer batch has more activations.\n{self._text}"
            stage = "validation" if trainer.evaluating or trainer.sanity_checking else "training"
            explain_lack_of_memory(exception, f"Memory ran out in {stage}. {text}")
        self._measurement = None

    def _finish(self, measurement: "_Measurement", caveat: str = "") -> str:
        self._measurement = None
        self._result, self._text = measurement.finish(caveat)
        return self._text

    def __getstate__(self) -> dict[str, object]:
        return plain_attributes(self) | {"_measurement": None}


class _Measurement(Subscriber):
    """Records every step until one is typical. Any of them may be the one that runs out of memory."""

    ROLE = Role.MEMORY

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._timeline = trainer, Timeline.of(trainer)
        self._folders = LogFolders(trainer)
        self._trace = Trace(trainer.lightning_module, trainer.strategy.root_device, self._phase)
        self._survey: graph.Survey | None = None  # of the latest loss
        self._stepped: set[Optimizer] = set()  # since the trace was restarted
        self._restarts = self._batches = self._batch_size = 0  # `_batches` too counts from the restart
        self._is_recording = False
        self._timeline.subscribe(self)

    def batch_start(self, batch: object) -> None:
        trainer = self._trainer
        if self._stepped.issuperset(trainer.optimizers):
            self._trace.restart()
            self._stepped, self._batches, self._restarts = set(), 0, self._restarts + 1
        self._trace.take_stock(parts_of(trainer.optimizers), compat.callbacks_of(trainer))
        self._batches += 1
        rows = next((len(each) for each in tensors_in(batch) if each.ndim > 1), 0)
        self._batch_size = getattr(trainer.train_dataloader, "batch_size", None) or rows

    def end_batch(self) -> bool:
        """Returns whether the measurement is over."""
        trainer, window = self._trainer, self._trainer.accumulate_grad_batches
        is_whole = self._batches >= min(window, trainer.num_training_batches)
        is_typical = self._restarts and is_whole and self._stepped.issuperset(trainer.optimizers)
        return bool(is_typical) or max(self._restarts, self._batches / window) >= _MOST_STEPS

    def _phase(self) -> Phase:
        """Under manual optimization, a batch may have another forward after a backward or a step."""
        is_manual, phase = not self._trainer.lightning_module.automatic_optimization, self._timeline.phase
        return Phase.FORWARD if is_manual and phase not in (Phase.BACKWARD, Phase.STEPPING) else phase

    def around_step(self, run: Callable[[], _T]) -> _T:
        was, self._is_recording = self._is_recording, True
        try:
            with nullcontext() if was else OperatorRecorder(self._trace.record):
                return run()
        finally:
            self._is_recording = was

    around_forward = around_step

    def around_backward(self, run: Run, loss: Tensor) -> None:
        self._survey = graph.survey(loss, Extents([]))
        if self._survey.compiled:  # such code shows its activations only through the graph
            self._trace.record("", [list(saved_tensors(node)) for node in graph.nodes_of(loss)], ())
        start = self._trace.now
        with graph.keeping_formulas(loss):
            self.around_step(run)
        self._trace.end_backward(start)

    def after_arithmetic(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)

    def finish(self, caveat: str) -> tuple[tuple, str]:
        """The fields of a `MemoryUse`, and the table."""
        trainer, trace, optimizers = self._trainer, self._trace, parts_of(self._trainer.optimizers)
        self._timeline.unsubscribe(self)
        trace.take_stock(optimizers, compat.callbacks_of(trainer))
        modes = dict(forecast.untried_modes(trainer, self._survey))
        for optimizer in () if self._restarts or self._stepped else optimizers:
            with forecast.stepper_for_now(optimizer) as stepper:
                trace.add_missing(optimizer, stepper.state_to_come(), gradients=bool(modes))
        summary = Summary(trace)
        advice = Advisor(trainer, trace).advise(summary.peak, modes, self._batch_size)
        sizes = {"peak": summary.peak, **summary.parts}
        if trainer.is_global_zero:
            self._folders.write("memory.json", summary.curves(), "w")
            compat.log_now(trainer, {f"memory/{name}": size for name, size in sizes.items()})
        caveats = [beyond_tensors(trainer.strategy.root_device, summary.peak), caveat]
        if self._survey and self._survey.compiled:
            caveats += ["Compiled code hides its temporaries, and which of its modules hold what."]
        table = summary.table(compat.logged_step(trainer), caveats, advice)
        return (*sizes.values(), summary.largest, tuple(advice)), table


torch.serialization.add_safe_globals([MemoryReport])
