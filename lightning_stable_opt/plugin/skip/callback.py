"""The callback that leaves spikes out."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_stable_opt.plugin import strategies
from lightning_stable_opt.plugin.compat import Callback, callbacks_of, plain_attributes
from lightning_stable_opt.plugin.skip.skipper import Skipper
from lightning_stable_opt.plugin.timeline import Timeline

_KEY = "lightning_stable_opt_skips"  # in a checkpoint


class SkipSpikes(Callback):
    """Leave out a batch whose loss is not finite, or is far above the run's recent ones, on all ranks.

    The loss is judged before backward, so this works under gradient release. Where the gradients are held
    until the step, a step whose gradient norm spikes is left out too. Weights, optimizer state and batch
    norm's statistics stay as they were; the schedule and `global_step` go on. Under accumulation only the
    bad micro-batch is dropped.

    After five steps of spikes in a row, the data is taken to have changed, and training goes on at the new
    level. The count so far is logged as `skipped_spikes`. On a GPU, each micro-batch waits for its loss.
    """

    def __init__(self) -> None:
        self._skipper: Skipper | None = None
        self._saved: dict[str, Any] = {}  # the history and the count, between fits

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategies.refuse_unsupported(trainer)
        if sum(isinstance(callback, SkipSpikes) for callback in callbacks_of(trainer)) > 1:
            raise ValueError("The Trainer has more than one SkipSpikes callback. Keep one.")
        Timeline.of(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        self._skipper = Skipper(trainer, self._saved if trainer.global_step else {})

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if self._skipper is not None and not trainer.barebones:
            count = float(self._skipper.count)
            pl_module.log("skipped_spikes", count, on_step=True, on_epoch=False, batch_size=1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Not as `state_dict`, with which Lightning would ask for this callback on every resume.
        checkpoint[_KEY] = self._state()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            self._saved = checkpoint.get(_KEY, {})

    def _state(self) -> dict[str, Any]:
        return self._saved if self._skipper is None else self._skipper.state()

    def _close(self) -> None:
        self._saved = self._state()
        if self._skipper is not None:
            self._skipper.close()
        self._skipper = None

    def __getstate__(self) -> dict[str, object]:
        return plain_attributes(self) | {"_skipper": None, "_saved": self._state()}


torch.serialization.add_safe_globals([SkipSpikes])
