"""The callback that turns gradient release on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from lightning_stable_opt.optim import checks
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.plugin import overrides, sharded_resume, strategies
from lightning_stable_opt.plugin.compat import Callback
from lightning_stable_opt.plugin.monitor.callback import GradNormMonitor
from lightning_stable_opt.plugin.release.deferral import Options
from lightning_stable_opt.plugin.release.session import Session
from lightning_stable_opt.plugin.release.status import ReleaseStatus


class GradientRelease(Callback):
    """Step each parameter inside backward and free its gradient, without changing the trained weights.

    Where a setting makes that unsafe, the step is deferred to the optimizer's ordinary one, and one warning
    names the cause and the remedy.

    Args:
        strict: Raise where a step would be deferred.
        two_pass: Release also with clipping by norm or 16-mixed precision, by running backward twice.
        optimizer_accumulation: With gradient accumulation, add each micro-batch to StableAdamW's moments and
            free it. This keeps the saving, but is an approximation.
        log_norms: Add a `GradNormMonitor`, unless the Trainer has one.
        harmless_hooks: Overridden hooks that neither read nor change gradients or learning rates, and so
            need not turn release off. Each is a name such as "on_after_backward", or "Class.hook".
    """

    def __init__(
        self,
        *,
        strict: bool = False,
        two_pass: bool = False,
        optimizer_accumulation: bool = False,
        log_norms: bool = True,
        harmless_hooks: Sequence[str] = (),
    ) -> None:
        hooks = (harmless_hooks,) if isinstance(harmless_hooks, str) else tuple(harmless_hooks)
        for hook in hooks:
            if str(hook).split(".")[-1] not in overrides.HOOK_NAMES:
                raise ValueError(f"harmless_hooks takes {', '.join(overrides.HOOK_NAMES)}; got {hook!r}")
        self._options = Options(
            checks.flag("strict", strict),
            checks.flag("two_pass", two_pass),
            checks.flag("optimizer_accumulation", optimizer_accumulation),
            hooks,
        )
        self._log_norms = checks.flag("log_norms", log_norms)
        self._monitor: GradNormMonitor | None = None
        self._session: Session | None = None
        self._last_status = ReleaseStatus()

    @property
    def status(self) -> ReleaseStatus:
        """Whether release is on and why not, the back end, the saving, and the peak of live gradients."""
        return self._last_status if self._session is None else self._session.reporter.status

    @staticmethod
    @contextmanager
    def releasing(optimizer: Optimizer) -> Iterator[None]:
        """Under manual optimization, mark the last backward before `optimizer.step()`, which must follow.

        Without the callback, or with an optimizer that cannot release, this does nothing.
        """
        if not isinstance(optimizer, FusedOptimizer):
            yield
            return
        optimizer._ledger.marked = True
        try:
            yield
        finally:
            optimizer._ledger.marked = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        strategies.refuse_unsupported(trainer)
        if sum(isinstance(callback, GradientRelease) for callback in trainer.callbacks) > 1:
            raise ValueError("The Trainer has more than one GradientRelease callback. Keep one.")
        sharded_resume.mend_resume(trainer)
        self._close(trainer)
        self._session = Session(trainer, self._options, owner=self)
        if self._log_norms and not any(isinstance(each, GradNormMonitor) for each in trainer.callbacks):
            # Ahead of the callbacks that may monitor the norms. A new list, as Lightning is walking this one.
            self._monitor = GradNormMonitor()
            trainer.callbacks = [self._monitor, *trainer.callbacks]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._session is not None:
            self._session.start()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if self._session is not None:
            self._session.before_step(optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._session is not None:
            self._session.interrupts.end(deliver=True)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._session is not None:
            self._session.end_training()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(trainer)

    def _close(self, trainer: Any) -> None:
        if self._session is not None:
            self._last_status = self.status
            self._session.close()
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self._monitor]
        self._session = self._monitor = None
