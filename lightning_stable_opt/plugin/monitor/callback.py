"""The callback that logs what the optimizers' steps report."""

import re

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_stable_opt.optim import checks
from lightning_stable_opt.optim.stableadamw import SPIKE_RMS
from lightning_stable_opt.plugin import strategies
from lightning_stable_opt.plugin.compat import Callback, callbacks_of, plain_attributes
from lightning_stable_opt.plugin.monitor.recorder import Recorder


class GradNormMonitor(Callback):
    """Log gradient norms and the optimizer's diagnostics, with any optimizer, released or not.

    Norms are those of the whole accumulated gradient, unscaled and before clipping. Under `prefix`:

    ==================================== =============================================================
    l1_norm, l2_norm                     of the logged step
    l2_norm_max, rms_max                 the largest since the last row
    trust_ratio_min, trust_ratio_max     LARS's extremes since the last row
    clipped_share                        the share of tensor updates clipped since the last row
    skipped_tensors                      non-finite tensors skipped since the last row
    optimizer_N/l1_norm, .../l2_norm     where there are several optimizers
    layers/NAME/l1_norm, .../l2_norm     with `per_layer`; also .../rms or .../trust_ratio
    ==================================== =============================================================

    Args:
        per_layer: True logs each module that has parameters. A number merges modules below that depth.
        spike_threshold: Warn when a tensor's update RMS exceeds this. None never does.
        prefix: The start of every key.
    """

    def __init__(
        self,
        *,
        per_layer: bool | int = False,
        spike_threshold: float | None = SPIKE_RMS,
        prefix: str = "gradient_norms",
    ) -> None:
        if not isinstance(per_layer, int) or per_layer < 0:
            raise ValueError(f"per_layer must be True, False or a module depth from 1 up, got {per_layer!r}")
        if not isinstance(prefix, str) or not re.fullmatch(r"\w[\w./ -]*", prefix):
            raise ValueError(f"prefix must be a name of letters, digits, spaces and _ . / -, got {prefix!r}")
        self._per_layer = per_layer
        self._spike_threshold = checks.optional(checks.number())("spike_threshold", spike_threshold)
        self._prefix = prefix.rstrip("/")
        self._recorder: Recorder | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategies.refuse_unsupported(trainer)
        prefixes = [each._prefix for each in callbacks_of(trainer) if isinstance(each, GradNormMonitor)]
        if prefixes.count(self._prefix) > 1:
            raise ValueError(f"Two GradNormMonitor callbacks have the prefix {self._prefix!r}. Keep one.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        if not trainer.barebones:  # which rules out all logging
            self._recorder = Recorder(trainer, self._per_layer, self._spike_threshold, self._prefix)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if self._recorder is not None:
            self._recorder.readings.begin_batch()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._recorder is not None:
            self._recorder.readings.before_step(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if self._recorder is not None:
            self._recorder.end_batch(had_loss=bool(outputs) or not pl_module.automatic_optimization)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.close()

    def __getstate__(self) -> dict[str, object]:
        return plain_attributes(self) | {"_recorder": None}


torch.serialization.add_safe_globals([GradNormMonitor])
