"""The callback that logs what the optimizers' steps report."""

import re
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_stable_opt.optim import checks
from lightning_stable_opt.optim.stableadamw import SPIKE_RMS
from lightning_stable_opt.plugin import strategies
from lightning_stable_opt.plugin.compat import Callback, callbacks_of, plain_attributes
from lightning_stable_opt.plugin.monitor.recorder import Recorder
from lightning_stable_opt.plugin.monitor.spikes import Spike
from lightning_stable_opt.plugin.timeline import Timeline

_KEY = "lightning_stable_opt_monitor"  # in a checkpoint


class GradNormMonitor(Callback):
    """Log gradient norms and the optimizer's diagnostics, and name the batch and layer behind a spike.

    It works with any optimizer, released or not. A spike is a loss or a gradient norm far above the run's
    recent ones. It gives a warning, a record in `spikes`, and a line in `spikes.jsonl` beside the logs.

    Norms are those of the whole accumulated gradient, unscaled and before clipping. Under `prefix`:

    ==================================== =============================================================
    l1_norm, l2_norm                     of the logged step
    l2_norm_max, rms_max                 the largest since the last row
    trust_ratio_min, trust_ratio_max     LARS's extremes since the last row
    clipped_share                        the share of tensor updates clipped since the last row
    skipped_tensors                      non-finite tensors skipped since the last row
    spikes                               how many the run has had
    weight_norm                          the L2 norm of the trainable weights
    update_ratio                         the logged step's update over that, for our own optimizers
    optimizer_N/l1_norm, .../l2_norm     where there are several optimizers
    layers/NAME/l1_norm, .../l2_norm     with `per_layer`; likewise l2_norm_max, rms, trust_ratio,
                                         weight_norm and update_ratio
    ==================================== =============================================================

    Args:
        per_layer: True logs each module that has parameters. A number merges modules below that depth.
        spike_threshold: Warn once if a tensor's update RMS exceeds this. None never does.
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
        self._saved: dict[str, Any] = {}  # the history and the spikes, between fits

    @property
    def spikes(self) -> list[Spike]:
        """Those of this run, up to the last logged row and from before a resume, in order."""
        if self._recorder is not None:
            return list(self._recorder.detector.spikes)
        return [Spike(**fields) for fields in self._saved.get("spikes", ())]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategies.refuse_unsupported(trainer)
        Timeline.of(trainer)
        prefixes = [each._prefix for each in callbacks_of(trainer) if isinstance(each, GradNormMonitor)]
        if prefixes.count(self._prefix) > 1:
            raise ValueError(f"Two GradNormMonitor callbacks have the prefix {self._prefix!r}. Keep one.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(together=False)
        if trainer.global_step == 0:
            self._saved = {}
        if not trainer.barebones:  # which rules out all logging
            self._recorder = Recorder(
                trainer, self._per_layer, self._spike_threshold, self._prefix, self._saved
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if self._recorder is not None:
            self._recorder.detector.batches.begin(batch, batch_idx)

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
        self._close(together=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(together=False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Not as `state_dict`, with which Lightning would ask for this callback on every resume.
        checkpoint.setdefault(_KEY, {})[self._prefix] = self._state()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            self._saved = checkpoint.get(_KEY, {}).get(self._prefix, {})

    def _state(self) -> dict[str, Any]:
        return self._saved if self._recorder is None else self._recorder.detector.state()

    def _close(self, together: bool) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.close(together)
            self._saved = recorder.detector.state()

    def __getstate__(self) -> dict[str, object]:
        return plain_attributes(self) | {"_recorder": None, "_saved": self._state()}

    def __setstate__(self, saved: dict[str, object]) -> None:
        vars(self).update({"_saved": {}} | saved)


torch.serialization.add_safe_globals([GradNormMonitor])
