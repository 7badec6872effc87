"""The callback that logs what the optimizers' steps report."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Protocol

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_stable_opt.optim import checks
from lightning_stable_opt.optim.stableadamw import SPIKE_RMS
from lightning_stable_opt.plugin import compat, strategies
from lightning_stable_opt.plugin.compat import Callback, callbacks_of, plain_attributes
from lightning_stable_opt.plugin.monitor import metrics
from lightning_stable_opt.plugin.monitor.attribution import Spike, find_spikes
from lightning_stable_opt.plugin.monitor.history import Histories
from lightning_stable_opt.plugin.monitor.outputs import Outputs
from lightning_stable_opt.plugin.monitor.steps import StepRecord, on_host
from lightning_stable_opt.plugin.timeline import Timeline

_MOST_WAITING = 200  # steps; each holds 72 bytes a tensor, so they are read even if none is logged


def log(module: LightningModule, values: Mapping[str, Tensor | float], prefix: str = "") -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):  # Lightning would copy it to the device, and wait for that
            value = torch.full((), value, dtype=torch.float32, device=module.device)
        module.log(prefix + name, value, on_step=True, on_epoch=False, batch_size=1)


class Work(Protocol):
    def end_batch(self, had_loss: bool) -> None: ...
    def state(self) -> dict: ...
    def close(self, together: bool) -> None: ...  # after an error, the ranks need not be together


class HistoryCallback(Callback):
    """The base of the monitor and `SkipSpikes`. Between fits it holds only plain values, and so pickles."""

    _work: Work | None = None
    _saved: dict | None = None
    _tolerance = 1.0  # which an earlier release's pickle lacks

    def __init__(self, *, tolerance: float = 1.0) -> None:
        self._tolerance = checks.number(-math.inf)("tolerance", tolerance)
        if self._tolerance <= 0:
            raise ValueError(f"tolerance must be above 0, got {tolerance!r}")

    def _begin(self, trainer: Trainer, saved: dict) -> Work | None:
        raise NotImplementedError

    def _place_in(self, checkpoint: dict) -> tuple[dict, str]:
        """Not in `state_dict`, with which Lightning would ask for this callback on every resume."""
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            strategies.refuse_unsupported(trainer)
            Timeline.of(trainer)
            ours = (each for each in callbacks_of(trainer) if isinstance(each, HistoryCallback))
            if sum(each._place_in({}) == self._place_in({}) for each in ours) > 1:
                raise ValueError(f"Two {type(self).__name__} callbacks would log the same keys. Keep one.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(together=False)
        self._saved = self._saved if trainer.global_step else None
        self._work = self._begin(trainer, self._state())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if self._work is not None and not trainer.barebones:
            self._work.end_batch(had_loss=bool(outputs) or not pl_module.automatic_optimization)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(together=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(together=False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        holder, key = self._place_in(checkpoint)
        holder[key] = self._state()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        if trainer.state.fn == "fit":
            holder, key = self._place_in(checkpoint)
            self._saved = holder.get(key)

    def _state(self) -> dict:
        return self._work.state() if self._work else self._saved or {}

    def _close(self, together: bool) -> None:
        work, self._work = self._work, None
        if work is not None:
            work.close(together)
            self._saved = work.state()

    def __getstate__(self) -> dict[str, object]:
        return plain_attributes(self) | {"_work": None, "_saved": self._state()}


class GradNormMonitor(HistoryCallback):
    """Log gradient norms and the optimizer's diagnostics, and name the batch and layer behind a spike.

    It works with any optimizer, released or not. A spike is a loss or a gradient norm far above the run's
    recent ones. It gives a warning, a record in `spikes`, and a line in `spikes.jsonl` beside the logs.

    It logs `l1_norm` and `l2_norm` of the whole accumulated gradient, unscaled and before clipping, and
    `l2_norm_max`, `spikes`, `weight_norm` and `update_ratio`. docs/metrics.md lists all keys.

    Args:
        per_layer: True logs each module that has parameters. A number merges modules below that depth.
        spike_threshold: Warn once if a tensor's update RMS exceeds this and the loss then spikes. Below the
            default, the RMS alone is enough. None never warns.
        prefix: The start of every key.
        tolerance: A factor on how far above the usual a spike must be.
    """

    def __init__(
        self,
        *,
        per_layer: bool | int = False,
        spike_threshold: float | None = SPIKE_RMS,
        prefix: str = "gradient_norms",
        tolerance: float = 1.0,
    ) -> None:
        super().__init__(tolerance=tolerance)
        if not isinstance(per_layer, int) or per_layer < 0:
            raise ValueError(f"per_layer must be True, False or a module depth from 1 up, got {per_layer!r}")
        if not isinstance(prefix, str) or not re.fullmatch(r"\w[\w./ -]*", prefix):
            raise ValueError(f"prefix must be a name of letters, digits, spaces and _ . / -, got {prefix!r}")
        self._per_layer = per_layer
        self._spike_threshold = checks.optional(checks.number())("spike_threshold", spike_threshold)
        self._prefix = prefix.rstrip("/")

    @property
    def spikes(self) -> list[Spike]:
        """Those of this run, up to the last logged row and from before a resume, in order."""
        if isinstance(self._work, _Recorder):
            return list(self._work.spikes)
        return [Spike(**fields) for fields in self._state().get("spikes", ())]

    def _begin(self, trainer: Trainer, saved: dict) -> Work | None:
        return None if trainer.barebones else _Recorder(trainer, self, saved)  # that cannot log

    def _place_in(self, checkpoint: dict) -> tuple[dict, str]:
        return checkpoint.setdefault("lightning_stable_opt_monitor", {}), self._prefix


class _Recorder:
    """The monitor's work during one fit. Rows wait on the device until a step is logged."""

    def __init__(self, trainer: Trainer, monitor: GradNormMonitor, saved: dict) -> None:
        per_layer, prefix, self._tolerance = monitor._per_layer, monitor._prefix, monitor._tolerance
        self.spikes = [Spike(**fields) for fields in saved.get("spikes", ())]
        self._trainer, self._prefix = trainer, f"{prefix}/"
        self._record = Timeline.of(trainer).shared(StepRecord)
        self._histories = Histories(saved, self._record.layers, self._tolerance)
        self._outputs = Outputs(trainer, monitor._spike_threshold)
        self._outputs.add_charts(prefix, bool(per_layer))
        self._by_layer: metrics.LayerMetrics | None = None
        if per_layer and trainer.is_global_zero:
            self._by_layer = metrics.LayerMetrics(self._record.layers, per_layer)
            # Loggers keep no order, and `plot` needs the model's.
            self._outputs.folders.write("layers.json", json.dumps(self._by_layer.labels(), indent=0), "w")
        self._queue = self._record.new_queue()
        self._totals = metrics.Totals()  # of the rows that were read since the last logged step
        self._has_totals = False  # whether any have been logged
        self._unlogged_step: int | None = None  # the latest, where it came after the last logged one

    def end_batch(self, had_loss: bool) -> None:
        trainer, row, values = self._trainer, self._record.row, {}
        if self._queue and (row.readings or row.unstepped):
            # On every step, though few are written: callbacks that monitor a key fail if it is missing.
            values = metrics.norms(row, trainer.optimizers, math.inf if had_loss else 0.0)
            self._unlogged_step = row.batch.step
        most = _MOST_WAITING * row.batch.micro_batches
        if compat.writes_row(trainer):
            readings = list({each.optimizer: each for each in row.readings}.values())
            self._empty_queue(together=True)
            sizes = metrics.sizes_of(trainer.optimizers, readings)
            values |= self._take_totals() | metrics.size_values(sizes.values())
            self._unlogged_step = None
            if self._by_layer:
                self._log_now(self._by_layer.take(readings, sizes))
        elif row.readings and not self._has_totals:  # for those callbacks too
            values |= metrics.Totals().add([row]).take(len(self.spikes))
        elif len(self._queue) >= most and not compat.is_accumulating(trainer):
            self._empty_queue(together=True)
        self._has_totals |= "l2_norm_max" in values
        log(trainer.lightning_module, values, self._prefix)

    def close(self, together: bool) -> None:
        self._empty_queue(together)
        if self._unlogged_step is not None and self._trainer.log_every_n_steps:  # type: ignore[attr-defined]
            # The last steps matter most where they are what ended the run.
            peaks = self._by_layer.take([], {}) if self._by_layer else {}
            self._log_now(self._take_totals() | peaks, self._unlogged_step)

    def state(self) -> dict[str, object]:
        """With the rows that still wait, judged on a copy: a save on a signal must not need other ranks."""
        histories = Histories(self._histories.state(), self._record.layers, self._tolerance)
        findings = find_spikes(histories, on_host(self._queue), self._trainer.global_rank, pooled=False)
        spikes = self.spikes + [each.spike for each in findings]
        return histories.state() | {"spikes": list(map(asdict, spikes))}

    def _empty_queue(self, together: bool) -> None:
        rows, pooled = on_host(self._queue), together and self._trainer.world_size > 1
        self._queue.clear()
        findings = find_spikes(self._histories, rows, self._trainer.global_rank, pooled)
        self.spikes += [each.spike for each in findings]
        self._outputs.announce(findings, pooled)
        self._outputs.warn_of_rms(rows, findings, self._record.layers)
        self._totals.add(rows)
        if self._by_layer:
            self._by_layer.add_peaks(rows)

    def _take_totals(self) -> dict[str, float]:
        return {name: float(each) for name, each in self._totals.take(len(self.spikes)).items()}

    def _log_now(self, values: dict[str, float], step: int | None = None) -> None:
        compat.log_now(self._trainer, {self._prefix + name: each for name, each in values.items()}, step)


torch.serialization.add_safe_globals([GradNormMonitor])
