"""The callback that turns gradient release on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_stable_opt.optim import checks
from lightning_stable_opt.plugin import sharded_resume, strategies, user_hooks
from lightning_stable_opt.plugin.compat import Callback, callbacks_of, set_callbacks
from lightning_stable_opt.plugin.monitor.callback import GradNormMonitor
from lightning_stable_opt.plugin.release.deferral import Options
from lightning_stable_opt.plugin.release.session import Session, marking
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
            if str(hook).split(".")[-1] not in user_hooks.HOOK_NAMES:
                raise ValueError(f"harmless_hooks takes {', '.join(user_hooks.HOOK_NAMES)}; got {hook!r}")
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
        with marking(optimizer):
            yield

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategies.refuse_unsupported(trainer)
        if sum(isinstance(callback, GradientRelease) for callback in callbacks_of(trainer)) > 1:
            raise ValueError("The Trainer has more than one GradientRelease callback. Keep one.")
        sharded_resume.mend_resume(trainer)
        self._close(trainer)
        self._session = Session(trainer, self._options, owner=self)
        if self._log_norms and not any(isinstance(each, GradNormMonitor) for each in callbacks_of(trainer)):
            # Ahead of the callbacks that may monitor the norms.
            self._monitor = GradNormMonitor()
            set_callbacks(trainer, [self._monitor, *callbacks_of(trainer)])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session is not None:
            self._session.start()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._session is not None:
            self._session.before_step(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object
    ) -> None:
        if self._session is not None:
            self._session.interrupts.end(deliver=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session is not None:
            self._session.end_training()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(trainer)

    def _close(self, trainer: Trainer) -> None:
        if self._session is not None:
            self._last_status = self.status
            self._session.close()
        set_callbacks(trainer, [each for each in callbacks_of(trainer) if each is not self._monitor])
        self._session = self._monitor = None
