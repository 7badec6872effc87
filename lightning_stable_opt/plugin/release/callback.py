"""The callback that turns gradient release on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_stable_opt._messages import explain_lack_of_memory, is_lack_of_memory, warn
from lightning_stable_opt.optim import checks
from lightning_stable_opt.optim.checkpoint import HALF_DONE_WARNING
from lightning_stable_opt.optim.parameters import unwrapped
from lightning_stable_opt.plugin import restoring, strategies, user_hooks
from lightning_stable_opt.plugin.compat import Callback, callbacks_of, plain_attributes, set_callbacks
from lightning_stable_opt.plugin.monitor.callback import GradNormMonitor
from lightning_stable_opt.plugin.release.context import Options
from lightning_stable_opt.plugin.release.session import Session, marks
from lightning_stable_opt.plugin.release.status import ReleaseStatus

_KEY = "lightning_stable_opt_release"  # in a checkpoint
_MOST_COPIES = 16  # that a callback which has not trained keeps track of
_PICKLED = "this object has not trained. It was pickled, as under ddp_spawn, and a copy keeps its own status."


class GradientRelease(Callback):
    """Step each parameter inside backward and free its gradient, without changing the trained weights.

    Where a setting makes that unsafe, the step is deferred to the optimizer's ordinary one, and one warning
    names every cause and its remedy. The gradients are then still freed ahead of the next forward.

    The optimizer may be ours, torch's, or any other that gives the same result one tensor at a time.

    Args:
        exact: False saves memory with any optimizer, hooks, clipping, accumulation and precision. The model
            then trains about as well, but not bit for bit.
        compress: Under `exact=False`, whether to keep gradients in 8 bits until the step. None does so
            where they could not be released, and under clipping by norm with accumulation.
        strict: Raise where a step would be deferred.
        two_pass: Release also with clipping by norm or 16-mixed precision, by running backward twice.
        optimizer_accumulation: With gradient accumulation, add each micro-batch to StableAdamW's moments and
            free it. This keeps the saving, but is an approximation.
        log_norms: Add a `GradNormMonitor`, unless the Trainer has one.
        harmless_hooks: Hooks that look as if they used gradients, but do not, and so need not turn
            release off. Each is a name such as "on_after_backward", or "Class.hook".
    """

    def __init__(
        self,
        *,
        exact: bool = True,
        compress: bool | None = None,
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
            checks.flag("exact", exact),
            None if compress is None else checks.flag("compress", compress),
        )
        if compress and exact:
            raise ValueError("compress=True rounds the gradients, so it needs exact=False.")
        if not exact and (two_pass or optimizer_accumulation):
            other = "two_pass" if two_pass else "optimizer_accumulation"
            raise ValueError(f"Choose either exact=False or {other}=True. They solve the same problem.")
        self._log_norms = checks.flag("log_norms", log_norms)
        self._monitor: GradNormMonitor | None = None
        self._session: Session | None = None
        self._last_status = ReleaseStatus()
        self._last_record: dict[str, object] = {}
        self._copies: list[GradientRelease] = []

    @property
    def status(self) -> ReleaseStatus:
        """Whether release is on and why not, the back end, the saving, and the peak of live gradients."""
        if self._session is not None:
            return self._session.reporter.status
        # Some libraries train with a deep copy of the callbacks that they were given.
        statuses = (self._last_status, *(each.status for each in reversed(self._copies)))
        return next((each for each in statuses if each.backend is not None), self._last_status)

    @staticmethod
    @contextmanager
    def releasing(optimizer: Optimizer) -> Iterator[None]:
        """Under manual optimization, mark the last backward before `optimizer.step()`, which must follow.

        Without the callback, or with an optimizer that cannot release, this does nothing.
        """
        marks.append(unwrapped(optimizer))
        try:
            yield
        finally:
            marks.pop()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategies.refuse_unsupported(trainer)
        if sum(isinstance(callback, GradientRelease) for callback in callbacks_of(trainer)) > 1:
            raise ValueError("The Trainer has more than one GradientRelease callback. Keep one.")
        self._close(trainer)
        restoring.mend_resume(trainer)
        self._session = Session(trainer, self._options, owner=self)
        if self._log_norms and not any(isinstance(each, GradNormMonitor) for each in callbacks_of(trainer)):
            # Ahead of the callbacks that may monitor the norms.
            self._monitor = GradNormMonitor()
            set_callbacks(trainer, [self._monitor, *callbacks_of(trainer)])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session is not None:
            self._session.start()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object
    ) -> None:
        if self._session is not None:
            self._session.end_batch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session is not None and self._session.ddp is not None:
            self._session.ddp.broadcast_buffers()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Not as `state_dict`, with which Lightning would ask for this callback on every resume.
        checkpoint[_KEY] = self._last_record if self._session is None else self._session.record()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._session is not None:
            record = checkpoint.get(_KEY) or {}
            if record.get("half_done"):
                warn(HALF_DONE_WARNING)
            if record.get("inside_window"):
                warn(
                    "This checkpoint was saved between two micro-batches of a step. Under gradient release "
                    "the optimizer's state holds some already, so the first step will not be the same. "
                    "Resume from a checkpoint saved after a step to repeat the run exactly."
                )
            self._session.resume(record)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        is_explained = any(hasattr(each, "explains_lack_of_memory") for each in callbacks_of(trainer))
        if is_lack_of_memory(exception) and not is_explained:
            how = self.status.reason or f"the step was {self.status.mode}."
            pointer = "Add the callback lightning_stable_opt.MemoryReport() to learn what fills the peak."
            explain_lack_of_memory(exception, f"Gradient release: {how} {pointer}")
        self._close(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(trainer)

    def _close(self, trainer: Trainer) -> None:
        if self._session is not None:
            self._last_status, self._last_record = self.status, self._session.record()
            self._session.close()
        set_callbacks(trainer, [each for each in callbacks_of(trainer) if each is not self._monitor])
        self._session = self._monitor = None

    def __deepcopy__(self, memo: dict[int, object]) -> "GradientRelease":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(deepcopy(self._plain_state(), memo))
        if self.status.backend is None:
            self._copies = [*self._copies[-_MOST_COPIES:], twin]
        return twin

    def __getstate__(self) -> dict[str, object]:
        state = self._plain_state()
        if self._last_status.backend is None:
            self._last_status = ReleaseStatus(reason=_PICKLED, reasons=(_PICKLED,))
        return state

    def _plain_state(self) -> dict[str, object]:
        """Plain values, so that a library can keep its callbacks in a file that loads with `weights_only`."""
        plain = {"_options": self._options._asdict(), "_last_status": asdict(self.status), "_last_record": {}}
        return plain_attributes(self) | plain | {"_session": None, "_monitor": None, "_copies": []}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update({"_last_record": {}, "_copies": []} | saved)
        options, status = saved["_options"], saved["_last_status"]
        if isinstance(options, dict):  # version 0.1.0 kept the objects
            self._options, self._last_status = Options(**options), ReleaseStatus()
            self._last_status.__setstate__(status)


torch.serialization.add_safe_globals([GradientRelease])
